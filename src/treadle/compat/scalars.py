"""The scalar functions that TVM has and Treadle lacks, or spells as operators."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from treadle import tir
from treadle.errors import ExpressionError
from treadle.ir.dtypes import as_dtype
from treadle.ir.expr import Call, Expr, ExprLike, Indexable
from treadle.ir.ops import as_condition, as_expr, as_operand, unify
from treadle.ir.weak import weaken
from treadle.tensor.whole import on_tensors

__all__ = [
    "add",
    "atan2",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "cast",
    "ceildiv",
    "copysign",
    "divide",
    "exp2",
    "exp10",
    "hypot",
    "infinity",
    "ldexp",
    "likely",
    "log1p",
    "multiply",
    "nextafter",
    "pow",
    "rsqrt",
    "select",
    "shift_left",
    "shift_right",
    "subtract",
]


def _on_expressions(function: Any) -> Any:
    def apply(first: Any, *rest: Any) -> Any:
        return function(first if isinstance(first, Indexable) else as_operand(first), *rest)

    return apply


add, subtract, multiply = map(_on_expressions, (operator.add, operator.sub, operator.mul))
divide, bitwise_not = map(_on_expressions, (operator.truediv, operator.invert))
bitwise_and, bitwise_or = map(_on_expressions, (operator.and_, operator.or_))
bitwise_xor = _on_expressions(operator.xor)
shift_left, shift_right = map(_on_expressions, (operator.lshift, operator.rshift))
cast = _on_expressions(lambda value, dtype: value.astype(dtype))
pow = tir.power


def _c_call(name: str, floats: Sequence[Expr], *integers: Expr) -> Expr:
    """For CPUs and CUDA, whose names for these are the same."""
    first = floats[0]
    # The function must be chosen now, before the dtype of a weakly typed result is known.
    is_weak = first.is_weak or not first.dtype.is_float
    wide, suffix = ("float64", "") if is_weak or first.dtype == "float64" else ("float32", "f")
    arguments = [each.astype(wide) for each in floats]
    result = tir.call_pure_extern(wide, name + suffix, *arguments, *integers)
    return weaken(result) if is_weak else result.astype(first.dtype)


def _from_the_c_library(name: str) -> Any:
    def function(*operands: Any) -> Expr:
        return _c_call(name, unify(*operands) if len(operands) == 2 else [as_operand(*operands)])

    return function


atan2, copysign, hypot, log1p = map(_from_the_c_library, ("atan2", "copysign", "hypot", "log1p"))


def nextafter(x1: ExprLike, x2: ExprLike) -> Expr:
    """The step depends on the dtype, so the result is never weak."""
    pair = [as_expr(e if e.dtype.is_float else weaken(e)) for e in unify(x1, x2)]
    return _c_call("nextafter", pair)


@on_tensors
def rsqrt(x: ExprLike) -> Expr:
    """A call, so that a lowering rule can replace it. `treadle.te.rsqrt` is a division."""
    root = tir.sqrt(x)
    return Call(root.dtype, "rsqrt", root.operands)


def select(cond: ExprLike, t: ExprLike, f: ExprLike) -> Expr:
    return tir.Select(cond, t, f)


def likely(cond: ExprLike) -> Expr:
    return as_condition(cond)


def ceildiv(lhs: ExprLike, rhs: ExprLike) -> Expr:
    return tir.floordiv(add(lhs, rhs) - 1, rhs)


def _power_of(base: int, x: ExprLike) -> Expr:
    exponent = as_operand(x)
    return tir.power(base if exponent.dtype.is_float else float(base), exponent)


def exp2(x: ExprLike) -> Expr:
    return _power_of(2, x)


def exp10(x: ExprLike) -> Expr:
    return _power_of(10, x)


def ldexp(x1: ExprLike, x2: ExprLike) -> Expr:
    return _c_call("ldexp", [as_operand(x1)], as_expr(x2).astype("int32"))


def infinity(dtype: object) -> Expr:
    if not as_dtype(dtype).is_float:
        raise ExpressionError(f"{dtype} has no infinity", hint="use tir.max_value")
    return tir.const(math.inf, dtype)
