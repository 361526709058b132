"""What the ways of prefetching share."""

from collections.abc import Sequence

from treadle.arith.linear import Linear
from treadle.ir.expr import TRUE, Binary, Expr, Indexable, IntImm, Load, Op, index_constant
from treadle.ir.memory import Buffer
from treadle.ir.ops import fold
from treadle.ir.stmt import For, If, LoopKind, Stmt, block
from treadle.ir.walk import (
    declared_buffers,
    load_rewriter,
    statements,
    substitute,
    written_buffers,
)
from treadle.target.cpu import CACHE_LINE


def is_innermost(loop: For) -> bool:
    inner = (each for each in statements(loop.body) if isinstance(each, For))
    return all(each.kind is LoopKind.VECTORIZED for each in inner)


def own_buffers(loop: For) -> set[Indexable]:
    """What the loop fills for itself, which does not exist yet where a prefetch would stand."""
    return written_buffers(loop).union(declared_buffers(loop))


def exceeds(buffer: Buffer, size: int, if_symbolic: bool) -> bool:
    count = buffer.element_count
    return count.value * buffer.dtype.bytes > size if isinstance(count, IntImm) else if_symbolic


def later(offset: Expr, loop: For, steps: int) -> Expr:
    """An offset some steps on, which may be past the end of what its indices are loaded from."""
    moved = substitute(offset, {loop.var: Binary(Op.ADD, loop.var, index_constant(steps))})
    return load_rewriter(lambda load: Load(load.source, load.indices, speculative=True))(moved)


def span_of(offset: Expr, vector: For) -> tuple[Linear, int] | None:
    """The first element of a vector loop's access and their count, if it is contiguous."""
    form = Linear.of(offset)
    first = form.without(vector.var)
    is_contiguous = form.terms.get(vector.var) == 1 and not first.mentions(vector.var)
    return (first, int(vector.extent)) if is_contiguous else None


def line_offsets(buffer: Buffer, first: Linear, count: int) -> list[Linear]:
    """An offset in each cache line of so many elements, which may start anywhere in the first."""
    lanes = {*range(0, count, CACHE_LINE // buffer.dtype.bytes), count - 1}
    return [first + lane for lane in sorted(lanes)]


def if_larger(buffer: Buffer, size: int, hints: Sequence[Stmt]) -> list[Stmt]:
    """A buffer of symbolic size is measured as the kernel runs."""
    if not hints or not exceeds(buffer, size, if_symbolic=True):
        return []
    test = fold(Op.GT, buffer.element_count, index_constant(size // buffer.dtype.bytes))
    reason = f"prefetching pays only if {buffer.name} overflows a cache"
    return list(hints) if test is TRUE else [If(test, block(hints), reason=reason)]
