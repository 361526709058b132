"""topi's elementwise operators, which broadcast as in NumPy."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from treadle import te, tir
from treadle.compat.topi import tags
from treadle.compat.topi.utils import check_tensor, declare
from treadle.errors import ExpressionError
from treadle.ir.expr import Op
from treadle.ir.ops import as_operand, binary, negative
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
    **{
        f"{kind}_{op.name.lower()}": op for kind in ("bitwise", "logical") for op in (Op.AND, Op.OR)
    },
}
_MATH = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor isfinite isinf isnan log log2
    log10 round rsqrt sigmoid sin sinh sqrt tan tanh trunc
"""
# The names before 0.5.
_OLD_NAMES = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "pow": "power"}


def _apply(name: str, formula: Callable[..., Any], *operands: Any, tag: str = tags.ELEMWISE) -> Any:
    if not any(isinstance(each, te.Tensor) for each in operands):
        return formula(*map(as_operand, operands))
    return elementwise(name, formula, *operands, tag=tag)


def _unary(formula: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: _apply("compute", formula, x)


def _binary(name: str, formula: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda lhs, rhs: _apply(f"T_{name}", formula, lhs, rhs, tag=tags.BROADCAST)


def _floor_divide(a: Any, b: Any) -> Any:
    quotient = tir.div(a, b)
    return tir.floor(quotient) if quotient.dtype.is_float else tir.floordiv(a, b)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _unary(getattr(tir, name)) for name in _MATH.split()},
    **{name: _binary(name, functools.partial(binary, op)) for name, op in _OPERATORS.items()},
    "divide": _binary("divide", tir.div),
    "floor_divide": _binary("floor_divide", _floor_divide),
    "floor_mod": _binary("floor_mod", lambda a, b: a - _floor_divide(a, b) * b),
    "identity": _unary(as_operand),
    "logical_not": _unary(operator.invert),
    "mod": _binary("mod", tir.fmod),
    "negative": _unary(negative),
    "power": _binary("power", tir.power),
}
for _name, _function in _FUNCTIONS.items():
    _function.__name__ = _function.__qualname__ = _name
_FUNCTIONS |= {f"broadcast_{old}": _FUNCTIONS[new] for old, new in _OLD_NAMES.items()}
globals().update(_FUNCTIONS)

__all__ = ["cast", "clip", "elemwise_sum", "full", "full_like", "where", *_FUNCTIONS]  # noqa: PLE0604


def cast(x: Any, dtype: object) -> Any:
    return _apply("compute", lambda value: value.astype(dtype), x)


def clip(x: Any, a_min: float, a_max: float) -> Any:
    def clipped(value: Any) -> Any:
        least, greatest = (tir.const(each, value.dtype) for each in (a_min, a_max))
        return tir.max(tir.min(value, greatest), least)

    return _apply("compute", clipped, x)


def where(condition: Any, x: Any, y: Any) -> Any:
    def chosen(test: Any, yes: Any, no: Any) -> Any:
        return tir.Select(as_operand(test).astype("bool"), yes, no)

    return _apply("T_where", chosen, condition, x, y, tag=tags.BROADCAST)


def elemwise_sum(xs: Sequence[Any]) -> Any:
    if not xs:
        raise ExpressionError("topi.elemwise_sum needs at least one tensor")
    return _apply("T_elemwise_sum", lambda *terms: functools.reduce(operator.add, terms), *xs)


def full(shape: Any, dtype: object, fill_value: Any) -> Any:
    return declare(shape, lambda *_: tir.const(fill_value, dtype), "T_full", tags.ELEMWISE)


def full_like(x: Any, fill_value: Any) -> Any:
    check_tensor(x, "full_like")
    return full(x.shape, x.dtype, fill_value)
