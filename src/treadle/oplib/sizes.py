"""Arithmetic on sizes that may be symbolic, and flat indices."""

from collections.abc import Iterable, Sequence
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
from treadle.oplib.stages import is_constant, stage
from treadle.tensor.operation import Tensor
from treadle.tensor.sizes import is_same_size


def constant(size: Any) -> int | None:
    """The value that an integer expression always has. This adds no guard under `jit`."""
    with deep_recursion():
        simple = simplify(to_index(as_expr(size)), Facts())
    return simple.value if isinstance(simple, IntImm) else None


def provided(condition: Any, x: Tensor, shape: Iterable[Any] | None = None) -> Tensor:
    """`x`, for calls whose sizes meet a condition.

    For other sizes its reads are out of bounds, which the verifier turns into a check at the call.
    """

    def element(first: Any, *rest: Any) -> Any:
        return x(te.if_then_else(condition, first, -1), *rest)

    return stage(f"{x.name}_checked", x.shape if shape is None else shape, element, "injective")


def agreeing(operands: Sequence[Any], labels: Sequence[Sequence[Any]]) -> list[Any]:
    """The operands, for calls in which dimensions of one label have one size.

    It is the constant among them, or else the first. A size of 1, and the label None, are free.
    """
    sizes: dict[Any, list[Any]] = {}
    for x, own in zip(operands, labels, strict=True):
        for at, label in enumerate(own):
            if label is not None and not is_constant(x.shape[at], 1):
                sizes.setdefault(label, []).append(x.shape[at])
    common = {label: min(each, key=lambda e: bool(e.variables)) for label, each in sizes.items()}

    def view(x: Any, own: Sequence[Any]) -> Any:
        wanted = {
            at: common[e] for at, e in enumerate(own) if e in common and x.shape[at].variables
        }
        changed = {at: e for at, e in wanted.items() if not is_same_size(x.shape[at], e)}
        tests = [x.shape[at].equal(size) for at, size in changed.items()]
        if not tests:
            return x
        return provided(te.all(*tests), x, [changed.get(at, e) for at, e in enumerate(x.shape)])

    return list(map(view, operands, labels))


def divided(x: Tensor, size: Any, divisor: Any, message: str) -> tuple[Tensor, Any]:
    """`size // divisor`, which must be exact, and the tensor to read in place of `x`."""
    remainder = as_expr(size) % divisor
    value = constant(remainder)
    is_exact = known(remainder.equal(0)) if value is None else value == 0
    if is_exact is False:
        raise ExpressionError(message)
    return x if is_exact else provided(remainder.equal(0), x), as_expr(size) // divisor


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
