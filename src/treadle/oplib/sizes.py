"""Arithmetic on sizes that may be symbolic, and flat indices."""

from collections.abc import Iterable
from typing import Any

from treadle import te
from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index
from treadle.arith.simplify import simplify
from treadle.errors import ExpressionError
from treadle.ir.expr import IntImm
from treadle.ir.ops import as_expr
from treadle.ir.tracing import known
from treadle.ir.walk import deep_recursion


def constant(size: Any) -> int | None:
    """The value that an integer expression always has. This adds no guard under `jit`."""
    with deep_recursion():
        simple = simplify(to_index(as_expr(size)), Facts())
    return simple.value if isinstance(simple, IntImm) else None


def provided(condition: Any, size: Any) -> Any:
    """`size`, or -1 where the condition fails. No array has that size, so the call is refused."""
    return te.if_then_else(condition, size, -1)


def exact_quotient(size: Any, divisor: Any, message: str) -> Any:
    """`size // divisor`, which must leave no remainder."""
    remainder = as_expr(size) % divisor
    value = constant(remainder)
    is_exact = known(remainder.equal(0)) if value is None else value == 0
    if is_exact is False:
        raise ExpressionError(message)
    quotient = as_expr(size) // divisor
    return quotient if is_exact else provided(remainder.equal(0), quotient)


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
