"""Elementwise operators with NumPy's meaning, beyond those that tensors have themselves."""

import functools
import math
import operator
from typing import Any

from treadle import te
from treadle.ir.dtypes import BOOL, INT32, INT64
from treadle.ir.expr import Expr, FloatImm, Op
from treadle.ir.ops import as_operand, binary, cast, const, unify
from treadle.oplib.checks import require
from treadle.oplib.stages import Formula, pointwise, scalar, working


def _alike(function: str, a: Any, b: Any) -> tuple[Expr, Expr]:
    """Both in one dtype. A Python int takes that of an integer operand."""

    def adopted(value: Any, other: Any) -> Any:
        if isinstance(value, int) and isinstance(other, Expr) and other.dtype.is_integer:
            return scalar(value, other.dtype, f"an operand of {function}")
        return value

    return unify(adopted(a, b), adopted(b, a))


def _truth(value: Any) -> Expr:
    return cast(as_operand(value), BOOL)


def where(condition: Any, x: Any, y: Any) -> Any:
    """`x` where the condition is true or not zero, and `y` elsewhere."""

    def chosen(test: Any, yes: Any, no: Any) -> Any:
        return te.if_then_else(_truth(test), *_alike("where", yes, no))

    return pointwise("where", chosen, condition=condition, x=x, y=y)


def _limited(op: Op, value: Expr, limit: Expr) -> Any:
    """As in `torch.clamp`, a value that equals its limit takes the whole gradient."""
    if not value.dtype.is_float:
        return binary(op, value, limit)
    is_beyond = value < limit if op is Op.MAX else value > limit
    is_number = isinstance(limit, FloatImm) and not math.isnan(limit.value)
    return te.if_then_else(is_beyond if is_number else is_beyond | te.isnan(limit), limit, value)


def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """`a`, raised to `a_min` and then lowered to `a_max`. Either may be None."""
    require(a_min is None or min is None, "clip is given both a_min and min")
    require(a_max is None or max is None, "clip is given both a_max and max")
    given = {"a_min": min if a_min is None else a_min, "a_max": max if a_max is None else a_max}
    bounds = {name: each for name, each in given.items() if each is not None}

    def clipped(value: Any, *limits: Any) -> Any:
        value = as_operand(value)
        for name, limit in zip(bounds, limits, strict=True):
            if isinstance(limit, int) and value.dtype.is_integer:
                least, greatest = value.dtype.limits
                if limit < least if name == "a_min" else limit > greatest:
                    continue
            value = _limited(Op.MAX if name == "a_min" else Op.MIN, *_alike("clip", value, limit))
        return value

    return pointwise("clip", clipped, a=a, **bounds)


def sign(x: Any) -> Any:
    """-1, 0 or 1, and NaN for NaN."""

    def formula(given: Any) -> Any:
        value = as_operand(given)
        other = te.if_then_else(value < 0, cast(-1, value.dtype), te.abs(value))
        return te.if_then_else(value > 0, const(1, value.dtype), other)

    return pointwise("sign", formula, x=x)


def _float_divmod(a: Any, b: Any) -> tuple[Any, Any]:
    """Python's `divmod`. Flooring `a / b` is wrong where the quotient rounds up to an integer."""
    rest, zero = te.fmod(a, b), const(0, a.dtype)
    is_across = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    near = (a - rest) / b - cast(is_across, a.dtype)
    whole = te.floor(near) + cast(near - te.floor(near) > 0.5, a.dtype)
    # A zero has the sign of the true quotient, or of the divisor.
    quotient = te.if_then_else(near.equal(0), zero * (a / b), whole)
    rest = te.if_then_else(rest.equal(0), te.if_then_else(b < 0, -(zero - rest), rest + zero), rest)
    return te.if_then_else(b.equal(0), a / b, quotient), te.if_then_else(is_across, rest + b, rest)


def _divided(name: str, op: Op, x1: Any, x2: Any) -> Any:
    def formula(left: Any, right: Any) -> Any:
        a, b = _alike(name, left, right)
        if not a.dtype.is_float:
            return binary(op, a, b)
        wide = working(a.dtype)
        return cast(_float_divmod(cast(a, wide), cast(b, wide))[op is Op.FLOORMOD], a.dtype)

    return pointwise(name, formula, x1=x1, x2=x2)


def floor_divide(x1: Any, x2: Any) -> Any:
    """`x1 // x2`, for floats too. An integer divided by zero gives 0."""
    return _divided("floor_divide", Op.FLOORDIV, x1, x2)


def remainder(x1: Any, x2: Any) -> Any:
    """`x1 % x2`, with the sign of `x2`, for floats too. An integer modulo zero gives 0."""
    return _divided("remainder", Op.FLOORMOD, x1, x2)


def _logical(name: str, combine: Formula, **operands: Any) -> Any:
    return pointwise(name, lambda *values: combine(*map(_truth, values)), **operands)


def logical_and(x1: Any, x2: Any) -> Any:
    return _logical("logical_and", operator.and_, x1=x1, x2=x2)


def logical_or(x1: Any, x2: Any) -> Any:
    return _logical("logical_or", operator.or_, x1=x1, x2=x2)


def logical_xor(x1: Any, x2: Any) -> Any:
    return _logical("logical_xor", functools.partial(binary, Op.XOR), x1=x1, x2=x2)


def logical_not(x: Any) -> Any:
    return _logical("logical_not", operator.invert, x=x)


def fixed_point_multiply(x: Any, multiplier: Any, shift: Any) -> Any:
    """x * multiplier * 2 ** (shift - 31) for 32-bit integers, with halves rounded up."""

    def formula(*given: Any) -> Any:
        operands = [as_operand(each) for each in given]
        require(
            all(each.dtype.is_integer for each in operands), "fixed_point_multiply takes integers"
        )
        value, factor, places = (cast(each, INT64) for each in operands)
        require((places > -32) & (places < 31), "shift of fixed_point_multiply must be -31 to 30")
        dropped = 31 - places
        return cast((value * factor + (const(1, INT64) << dropped - 1)) >> dropped, INT32)

    return pointwise("fixed_point_multiply", formula, x=x, multiplier=multiplier, shift=shift)
