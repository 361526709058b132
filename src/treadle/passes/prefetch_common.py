"""Helpers that the prefetching passes share."""

from collections.abc import Sequence

from treadle.arith.linear import Linear
from treadle.ir.expr import TRUE, Binary, Expr, Indexable, IntImm, Load, Op, index_constant
from treadle.ir.memory import Buffer
from treadle.ir.ops import fold
from treadle.ir.stmt import For, If, LoopKind, Stmt, block
from treadle.ir.walk import declared_buffers, load_rewriter, statements, substitute, written_buffers
from treadle.target.cpu import CACHE_LINE


def is_innermost(loop: For) -> bool:
    inner = (each for each in statements(loop.body) if isinstance(each, For))
    return all(each.kind is LoopKind.VECTORIZED for each in inner)


def own_buffers(loop: For) -> set[Indexable]:
    """The buffers that the loop declares or writes, which cannot be prefetched ahead of it."""
    return written_buffers(loop).union(declared_buffers(loop))


def exceeds(buffer: Buffer, size: int, if_symbolic: bool) -> bool:
    count = buffer.element_count
    return count.value * buffer.dtype.bytes > size if isinstance(count, IntImm) else if_symbolic


def later(offset: Expr, loop: For, ahead: int) -> Expr:
    """`offset`, `ahead` iterations later. Its loads may overrun, so they are speculative."""
    moved = substitute(offset, {loop.var: Binary(Op.ADD, loop.var, index_constant(ahead))})
    return load_rewriter(lambda load: Load(load.source, load.indices, speculative=True))(moved)


def span_of(offset: Expr, vector: For) -> tuple[Linear, int] | None:
    """The first element of a vector loop's access and their count, if it is contiguous."""
    form = Linear.of(offset)
    first = form.without(vector.var)
    is_contiguous = form.terms.get(vector.var) == 1 and not first.mentions(vector.var)
    return (first, int(vector.extent)) if is_contiguous else None


def line_offsets(buffer: Buffer, first: Linear, count: int) -> list[Linear]:
    """One offset in each cache line of `count` elements, which need not be aligned."""
    lanes = {*range(0, count, CACHE_LINE // buffer.dtype.bytes), count - 1}
    return [first + lane for lane in sorted(lanes)]


def if_larger(buffer: Buffer, size: int, hints: Sequence[Stmt]) -> list[Stmt]:
    """`hints`, if `buffer` has more than `size` bytes. A symbolic size is checked at run time."""
    if not hints or not exceeds(buffer, size, if_symbolic=True):
        return []
    is_large = fold(Op.GT, buffer.element_count, index_constant(size // buffer.dtype.bytes))
    reason = f"prefetching pays only if {buffer.name} overflows a cache"
    return list(hints) if is_large is TRUE else [If(is_large, block(hints), reason=reason)]
