"""Questions about sizes that may be symbolic, and NumPy's rule for broadcasting."""

from collections.abc import Sequence

from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index
from treadle.arith.simplify import simplify
from treadle.errors import ExpressionError
from treadle.ir.expr import Expr, Indexable, IntImm
from treadle.ir.ops import as_expr
from treadle.ir.printer import format_shape
from treadle.ir.tracing import known


def is_same_size(first: Expr | int, second: Expr | int) -> bool:
    """Whether they are the same formula, or equal in the call that `jit` is tracing."""
    a, b = as_expr(first), as_expr(second)
    if isinstance(a, IntImm) and isinstance(b, IntImm):
        return a.value == b.value
    is_same = a is b or simplify(to_index(a), Facts()) is simplify(to_index(b), Facts())
    return is_same or bool(known(a.equal(b)))


def broadcast_size(sizes: Sequence[Expr]) -> tuple[Expr, list[bool]] | None:
    """The common size, and which of `sizes` are stretched from 1. None if they do not fit."""
    constant_ones_last = sorted(sizes, key=lambda e: isinstance(e, IntImm) and e.value == 1)
    common = constant_ones_last[0]
    for size in constant_ones_last[1:]:
        if isinstance(size, IntImm) and size.value == 1:
            break
        if not is_same_size(size, common) and not is_same_size(size, 1):
            if not is_same_size(common, 1):
                return None
            common = size
    is_one = [isinstance(size, IntImm) and size.value == 1 for size in sizes]
    return common, [
        one or not is_same_size(e, common) for e, one in zip(sizes, is_one, strict=True)
    ]


def broadcast_shape(tensors: Sequence[Indexable]) -> tuple[list[Expr], list[list[bool]]]:
    """The common shape, and for each tensor which of its dimensions are stretched from 1."""
    shape, stretched = [], [list[bool]() for _ in tensors]
    for at in range(-max(len(each.shape) for each in tensors), 0):
        holders = [number for number, each in enumerate(tensors) if len(each.shape) >= -at]
        if (found := broadcast_size([tensors[number].shape[at] for number in holders])) is None:
            described = " with ".join(f"{t.name} {format_shape(t.shape)}" for t in tensors)
            raise ExpressionError(
                f"cannot broadcast {described}",
                hint="each pair of sizes must be the same number or variable, or one must be 1",
            )
        shape.append(found[0])
        for number, is_stretched in zip(holders, found[1], strict=True):
            stretched[number].append(is_stretched)
    return shape, stretched
