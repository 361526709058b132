"""Math, division and logic functions, on expressions and on whole tensors."""

import functools
from collections.abc import Callable

import treadle.ir.expr as ir
from treadle.arith.evaluate import fold_constant
from treadle.errors import ExpressionError
from treadle.ir.dtypes import BOOL, FLOAT64, as_dtype
from treadle.ir.expr import FALSE, Call, Expr, ExprLike, FloatImm, Op, Select
from treadle.ir.ops import (
    absolute,
    as_condition,
    as_count,
    as_expr,
    as_operand,
    binary,
    broadcast,
    cast,
    conjunction,
    const,
    unify,
)
from treadle.ir.weak import weaken
from treadle.tensor.whole import on_tensors

# The functions that both `te` and `tir` export.
__all__ = [
    "abs",
    "acos",
    "acosh",
    "all",
    "any",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "ceil",
    "cos",
    "cosh",
    "div",
    "erf",
    "exp",
    "floor",
    "floordiv",
    "floormod",
    "fmod",
    "if_then_else",
    "indexdiv",
    "indexmod",
    "isfinite",
    "isinf",
    "isnan",
    "log",
    "log2",
    "log10",
    "nearbyint",
    "popcount",
    "power",
    "round",
    "rsqrt",
    "sigmoid",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
    "truncdiv",
    "truncmod",
]

Unary = Callable[..., Expr]


def _named(name: str, doc: str) -> Callable[[Unary], Unary]:
    def rename(function: Unary) -> Unary:
        function.__name__, function.__qualname__, function.__doc__ = name, name, doc
        return on_tensors(function)

    return rename


def _real_function(name: str) -> Unary:
    @_named(name, f"The {name} of x. An integer x gives a weak float.")
    def function(x: ExprLike) -> Expr:
        value = as_operand(x)
        if not value.dtype.is_float:
            value = weaken(value)
        return Call(value.dtype, name, [value])

    return function


def _rounding(name: str, rule: str) -> Unary:
    @_named(name, f"x rounded {rule}, in the dtype of x.")
    def function(x: ExprLike) -> Expr:
        value = as_operand(x)
        if not value.dtype.is_float:
            return value
        if not isinstance(value, FloatImm):
            return Call(value.dtype, name, [value])
        # A constant stays one, so that it can be a size.
        rounded = fold_constant(Call(FLOAT64, name, [cast(value, FLOAT64)]))
        return weaken(rounded) if value.is_weak else cast(rounded, value.dtype)

    return function


def _classification(name: str, of_integers: bool) -> Unary:
    @_named(name, f"Whether x is {name.removeprefix('is')}.")
    def function(x: ExprLike) -> Expr:
        value = as_expr(x)
        dtype = BOOL.with_lanes(value.dtype.lanes)
        return Call(dtype, name, [value]) if value.dtype.is_float else const(of_integers, dtype)

    return function


exp, log, log2, log10 = map(_real_function, ("exp", "log", "log2", "log10"))
sqrt, sigmoid, erf = map(_real_function, ("sqrt", "sigmoid", "erf"))
sin, cos, tan = map(_real_function, ("sin", "cos", "tan"))
sinh, cosh, tanh = map(_real_function, ("sinh", "cosh", "tanh"))
asin, acos, atan = map(_real_function, ("asin", "acos", "atan"))
asinh, acosh, atanh = map(_real_function, ("asinh", "acosh", "atanh"))
floor = _rounding("floor", "down")
ceil = _rounding("ceil", "up")
trunc = _rounding("trunc", "towards zero")
round = _rounding("round", "to the nearest whole number, halves away from zero")
nearbyint = _rounding("nearbyint", "to the nearest whole number, halves to even")
isnan = _classification("isnan", False)
isinf = _classification("isinf", False)
isfinite = _classification("isfinite", True)


@on_tensors
def rsqrt(x: ExprLike) -> Expr:
    """1 / sqrt(x)."""
    return binary(Op.DIV, 1, sqrt(x))


@on_tensors
def abs(x: ExprLike) -> Expr:
    """The magnitude of x. The least value of a signed integer wraps to itself."""
    return absolute(x)


@on_tensors
def popcount(x: ExprLike) -> Expr:
    """The number of bits that are set in x."""
    value = as_expr(x)
    if not value.dtype.is_integer:
        raise ExpressionError(f"popcount needs an integer, but {value} is {value.dtype}")
    return Call(value.dtype, "popcount", [value])


@on_tensors
def reinterpret(dtype: object, x: ExprLike) -> Expr:
    """The bits of x, read as another dtype of the same width."""
    value, wanted = as_expr(x), as_dtype(dtype)
    if wanted.bits * wanted.lanes != value.dtype.bits * value.dtype.lanes:
        raise ExpressionError(f"cannot reinterpret {value.dtype} as {wanted}: their widths differ")
    return Call(wanted, "reinterpret", [value])


@on_tensors
def power(x: ExprLike, y: ExprLike) -> Expr:
    """x to the power y."""
    base, exponent = unify(x, y)
    if not base.dtype.is_float:
        raise ExpressionError(
            f"power needs floats, but its operands are {base.dtype}",
            hint='convert one with .astype("float32"), or multiply',
        )
    return Call(base.dtype, "power", [base, exponent])


@on_tensors
def fmod(x: ExprLike, y: ExprLike) -> Expr:
    """The remainder of x / y, with the sign of x."""
    a, b = unify(x, y)
    return Call(a.dtype, "fmod", [a, b]) if a.dtype.is_float else truncmod(a, b)


@on_tensors
def div(a: ExprLike, b: ExprLike) -> Expr:
    """a / b as in C: integers round towards zero."""
    return binary(Op.DIV if unify(a, b)[0].dtype.is_float else Op.TRUNCDIV, a, b)


@on_tensors
def truncdiv(a: ExprLike, b: ExprLike) -> Expr:
    """The integer quotient, rounded towards zero."""
    return binary(Op.TRUNCDIV, a, b)


@on_tensors
def truncmod(a: ExprLike, b: ExprLike) -> Expr:
    """The integer remainder, with the sign of a."""
    return binary(Op.TRUNCMOD, a, b)


@on_tensors
def floordiv(a: ExprLike, b: ExprLike) -> Expr:
    """a // b."""
    return binary(Op.FLOORDIV, a, b)


@on_tensors
def floormod(a: ExprLike, b: ExprLike) -> Expr:
    """a % b."""
    return binary(Op.FLOORMOD, a, b)


indexdiv, indexmod = floordiv, floormod


@on_tensors
def all(*conditions: ExprLike) -> Expr:
    """Whether every condition holds. It short-circuits, so each can guard the loads after it."""
    return conjunction(map(as_condition, conditions))


@on_tensors
def any(*conditions: ExprLike) -> Expr:
    """Whether some condition holds. It short-circuits, so each can guard the loads after it."""
    start: Expr = FALSE
    return functools.reduce(functools.partial(binary, Op.OR), map(as_condition, conditions), start)


@on_tensors
def if_then_else(cond: ExprLike, t: ExprLike, f: ExprLike) -> Expr:
    """t where cond holds, and f elsewhere. Loads in the arm not chosen may be out of bounds."""
    return Select(cond, t, f)


def Ramp(base: ExprLike, stride: ExprLike, lanes: int) -> Expr:
    """The vector base, base + stride, base + 2 * stride, ..."""
    first, step = unify(as_count(base), as_count(stride))
    if not first.dtype.is_integer or first.dtype.lanes > 1:
        raise ExpressionError(f"a Ramp needs integers, but its operands are {first.dtype}")
    return first if _lanes(lanes) == 1 else ir.Ramp(first, step, int(lanes))


def Broadcast(value: ExprLike, lanes: int) -> Expr:
    """A scalar in every lane."""
    scalar = as_operand(value)
    if scalar.dtype.lanes > 1:
        raise ExpressionError(f"only a scalar can be broadcast, and {scalar} is {scalar.dtype}")
    return broadcast(scalar, _lanes(lanes))


def _lanes(given: int) -> int:
    return as_dtype(f"boolx{given}").lanes
