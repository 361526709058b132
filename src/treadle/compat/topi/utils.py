"""`topi.utils`: constant shapes, flat indices, `traverse_inline`, and argument checks."""

import functools
import numbers
import operator
from collections.abc import Callable, Iterable
from typing import Any

import treadle.arith.simplify as algebra
from treadle import te
from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index
from treadle.compat.topi import tags
from treadle.errors import ExpressionError
from treadle.ir.expr import Expr, IntImm, Operand
from treadle.ir.walk import deep_recursion
from treadle.tensor.operation import producers_first

__all__ = [
    "equal_const_int",
    "get_const_int",
    "get_const_tuple",
    "prod",
    "ravel_index",
    "simplify",
    "traverse_inline",
    "unravel_index",
]


def simplify(expr: Any) -> Any:
    """The constant that an integer expression always is, if there is one, or else itself."""
    value = expr.as_expr() if isinstance(expr, Operand) else expr
    if not isinstance(value, Expr) or not value.dtype.is_integer or not value.operands:
        return value
    with deep_recursion():
        simple = algebra.simplify(to_index(value), Facts())
    return te.const(simple.value) if isinstance(simple, IntImm) else value


def _plain(size: Any) -> Any:
    size = simplify(size)
    return int(size) if isinstance(size, IntImm | numbers.Integral) else size


def get_const_int(expr: Any) -> int:
    if not isinstance(value := _plain(expr), int):
        raise ExpressionError(f"{expr} is not a constant integer")
    return value


def get_const_tuple(in_tuple: Iterable[Any]) -> tuple[Any, ...]:
    """Python ints, and any symbolic size as it is."""
    return tuple(map(_plain, in_tuple))


def equal_const_int(expr: Any, value: int) -> bool:
    return isinstance(size := _plain(expr), int) and size == value


def prod(x: Iterable[Any]) -> Any:
    return functools.reduce(operator.mul, x, te.const(1))


def ravel_index(indices: Iterable[Any], shape: Iterable[Any]) -> Any:
    """The position of an element, in row-major order."""
    flat = None
    for index, size in zip(indices, shape, strict=True):
        flat = index if flat is None else flat * size + index
    return 0 if flat is None else flat


def unravel_index(idx: Any, shape: Iterable[Any]) -> list[Any]:
    """The indices of the element at a position."""
    sizes, indices = list(shape), []
    for size in reversed(sizes[1:]):
        indices.append(idx % size)
        idx //= size
    return [idx, *reversed(indices)][: len(sizes)]


def traverse_inline(s: te.Schedule, final_op: Any, callback: Callable[[Any], Any]) -> None:
    """Inline the injective stages that lead to `final_op`, and call back on each that is met."""
    reached = {final_op}
    order = producers_first([final_op])
    for op in reversed(order):
        if op in reached and tags.is_injective(op.tag):
            if op not in s.outputs:
                s[op].compute_inline()
            reached.update(
                each.op for each in op.input_tensors if isinstance(each.op, te.ComputeOp)
            )
    for op in order:
        if op in reached:
            callback(op)


def check_tensor(given: object, function: str, rank: int | None = None) -> None:
    if not isinstance(given, te.Tensor):
        raise ExpressionError(f"topi.{function} takes a tensor, not {given!r}")
    if rank is not None and given.ndim != rank:
        raise ExpressionError(
            f"topi.{function} takes {rank} dimensions, but {given.name} has {given.ndim}"
        )


def dimension(axis: Any, rank: int, name: str) -> int:
    """An axis that may count from the end."""
    if not -rank <= (position := get_const_int(axis)) < rank:
        raise ExpressionError(f"{name} has {rank} dimensions, so it has no axis {position}")
    return position % rank


def differ(first: Any, second: Any) -> bool:
    """Whether two sizes may be unequal."""
    return not equal_const_int(first - second, 0)


def declare(shape: Iterable[Any], formula: Callable[..., Any], name: str, tag: str = "") -> Any:
    """A compute whose axes are called ax0, ax1 and so on."""
    sizes = list(shape)
    names = [f"ax{position}" for position in range(len(sizes))]
    return te.compute(sizes, formula, name, tag, varargs_names=names)
