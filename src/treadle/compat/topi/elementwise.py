"""topi's elementwise operators, which broadcast as in NumPy."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle import oplib, te, tir
from treadle.compat import scalars
from treadle.compat.topi import tags
from treadle.compat.topi.utils import as_compute, check_tensor, labelled, pinned
from treadle.errors import ExpressionError
from treadle.ir.expr import Op
from treadle.ir.ops import as_operand, binary, negative
from treadle.oplib import arithmetic
from treadle.tensor.declare import as_shape
from treadle.tensor.sizes import broadcast_size, is_same_size
from treadle.tensor.whole import elementwise

_OPERATORS = {
    "add": Op.ADD,
    "subtract": Op.SUB,
    "multiply": Op.MUL,
    "maximum": Op.MAX,
    "minimum": Op.MIN,
    "less": Op.LT,
    "less_equal": Op.LE,
    "greater": Op.GT,
    "greater_equal": Op.GE,
    "equal": Op.EQ,
    "not_equal": Op.NE,
    "left_shift": Op.SHL,
    "right_shift": Op.SHR,
    "bitwise_and": Op.AND,
    "bitwise_or": Op.OR,
    "bitwise_xor": Op.XOR,
}
_MATH = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor isfinite isinf isnan log log2
    log10 round sigmoid sin sinh sqrt tan tanh trunc
"""
# The names before 0.5.
_OLD_NAMES = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "pow": "power"}


def _apply(name: str, formula: Callable[..., Any], *operands: Any, tag: str = tags.ELEMWISE) -> Any:
    if not any(isinstance(each, te.Tensor) for each in operands):
        return formula(*map(as_operand, operands))
    return elementwise(name, formula, *operands, tag=tag)


def _ceil_log2(x: Any) -> Any:
    if x.dtype.is_float or x.dtype.is_bool:
        return tir.ceil(tir.log2(x.astype("float64"))).astype(x.dtype)
    # A logarithm rounds large integers, so count the powers of two below x.
    powers = (1 << at for at in range(int(np.iinfo(x.dtype.numpy).max).bit_length()))
    below = [(x > tir.const(each, x.dtype)).astype(x.dtype) for each in powers]
    return functools.reduce(operator.add, below)


def _unary(formula: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: _apply("compute", formula, x)


def _binary(name: str, formula: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda lhs, rhs: _apply(f"T_{name}", formula, *pinned([lhs, rhs]), tag=tags.BROADCAST)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _unary(getattr(tir, name)) for name in _MATH.split()},
    **{name: _binary(name, functools.partial(binary, op)) for name, op in _OPERATORS.items()},
    "divide": _binary("divide", tir.div),
    "floor_divide": _binary("floor_divide", oplib.floor_divide),
    "floor_mod": _binary("floor_mod", oplib.remainder),
    "identity": _unary(as_operand),
    "bitwise_not": lambda data: _apply("T_bitwise_not", operator.invert, data),
    "logical_and": _binary("logical_and", oplib.logical_and),
    "logical_or": _binary("logical_or", oplib.logical_or),
    "logical_xor": _binary("logical_xor", oplib.logical_xor),
    "logical_not": lambda data: _apply("T_logical_not", oplib.logical_not, data),
    "rsqrt": _unary(scalars.rsqrt),
    "ceil_log2": _unary(_ceil_log2),
    "sign": _unary(oplib.sign),
    "trunc_divide": _binary("trunc_divide", lambda a, b: tir.trunc(tir.div(a, b))),
    "trunc_mod": _binary("trunc_mod", tir.fmod),
    **{f"fast_{name}": _unary(getattr(tir, name)) for name in ("erf", "exp", "tanh")},
    "mod": _binary("mod", tir.fmod),
    "negative": _unary(negative),
    "power": _binary("power", tir.power),
}
for _name, _function in _FUNCTIONS.items():
    _function.__name__ = _function.__qualname__ = _name
_FUNCTIONS |= {f"broadcast_{old}": _FUNCTIONS[new] for old, new in _OLD_NAMES.items()}
globals().update(_FUNCTIONS)

__all__ = [  # noqa: PLE0604
    "fixed_point_multiply",
    "reinterpret",
    "cast",
    "clip",
    "elemwise_sum",
    "full",
    "full_like",
    "where",
    *_FUNCTIONS,
]


def cast(x: Any, dtype: object, span: Any = None) -> Any:
    return _apply("compute", lambda value: value.astype(dtype), x)


def reinterpret(x: Any, dtype: object) -> Any:
    return _apply("tensor", lambda value: tir.reinterpret(dtype, value), x)


def fixed_point_multiply(x: Any, multiplier: Any, shift: Any) -> Any:
    return as_compute(arithmetic.fixed_point_multiply(x, multiplier, shift))


def _as_integer(bound: Any) -> Any:
    if not isinstance(bound, float) or math.isnan(bound):
        return bound
    return int(min(max(bound, -(2.0**64)), 2.0**64))


def clip(x: Any, a_min: Any, a_max: Any) -> Any:
    """The result has the dtype of `x`, whatever those of the bounds."""

    def clipped(value: Any) -> Any:
        # A float bound would take a large integer through float32.
        bounds = map(_as_integer, (a_min, a_max)) if value.dtype.is_integer else (a_min, a_max)
        return oplib.clip(value, *bounds).astype(value.dtype)

    return _apply("compute", clipped, x)


def where(condition: Any, x: Any, y: Any) -> Any:
    ranks = [getattr(each, "ndim", 0) for each in (condition, x)]
    if ranks[0] == 1 < ranks[1] and is_same_size(condition.shape[0], x.shape[0]):
        # Before 0.8 a vector chose whole rows. Where it also broadcasts, it does that.
        is_broadcast = broadcast_size([condition.shape[0], x.shape[-1]]) is not None
        condition = condition if is_broadcast else oplib.expand_dims(condition, range(1, ranks[1]))
    return _apply("T_where", oplib.where, *pinned([condition, x, y]), tag=tags.BROADCAST)


def elemwise_sum(xs: Sequence[Any]) -> Any:
    if not isinstance(xs, Sequence) or not xs:
        raise ExpressionError("topi.elemwise_sum needs a list of at least one tensor")
    return _apply("T_elemwise_sum", lambda *terms: functools.reduce(operator.add, terms), *xs)


def full(shape: Any, dtype: object, fill_value: Any) -> Any:
    return labelled(oplib.full(as_shape(shape, "topi.full"), fill_value, dtype), "T_full")


def full_like(x: Any, fill_value: Any) -> Any:
    check_tensor(x, "full_like")
    return full(x.shape, x.dtype, fill_value)
