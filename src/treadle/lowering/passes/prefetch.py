"""Prefetching what the processor cannot foresee.

Hardware follows a stream once it has started. It cannot follow a loop that picks rows of a table
by loaded indices, as a sparse product does. And it starts afresh on each row of each tile, when a
loop reads a few rows side by side, as a dense product does.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import linear
from treadle.ir.expr import Binary, Expr, Indexable, IntImm, Load, Op, index_constant
from treadle.ir.memory import Buffer
from treadle.ir.stmt import Block, For, Let, LoopKind, Prefetch, Stmt, Store, block
from treadle.ir.walk import (
    all_expressions,
    declared_buffers,
    load_rewriter,
    loads,
    map_bodies,
    statements,
    substitute,
    written_buffers,
)
from treadle.target import CACHE_LINE, Caches

# About as many misses as a core can have in flight.
_LINES_AHEAD = 32
_MOST_LINES_PER_STEP = 16
_OUTPUT_STEPS_AHEAD = 4


def insert_prefetches(stmt: Stmt, caches: Caches, around: Sequence[For] = ()) -> Stmt:
    """Needs flat offsets, and vector loops that are still loops."""
    if not isinstance(stmt, For):
        done = map_bodies(stmt, lambda body: insert_prefetches(body, caches, around))
        if isinstance(stmt, Block) and isinstance(done, Block):
            return block([*_passing_outputs(stmt, caches, around), *done.stmts], done.buffers)
        return done
    if stmt.kind is LoopKind.VECTORIZED:
        return stmt
    if not _is_innermost(stmt):
        return replace(stmt, body=insert_prefetches(stmt.body, caches, [*around, stmt]))
    hints = [*_picked_rows(stmt, caches), *_next_tiles(stmt, caches, around)]
    return replace(stmt, body=block([*hints, stmt.body]))


def _is_innermost(loop: For) -> bool:
    inner = (each for each in statements(loop.body) if isinstance(each, For))
    return all(each.kind is LoopKind.VECTORIZED for each in inner)


def _own_buffers(loop: For) -> set[Indexable]:
    """What the loop fills for itself, which does not exist yet where a prefetch would stand."""
    return written_buffers(loop).union(declared_buffers(loop))


def _exceeds(buffer: Buffer, size: int, if_symbolic: bool) -> bool:
    count = buffer.element_count
    return count.value * buffer.dtype.bytes > size if isinstance(count, IntImm) else if_symbolic


def _later(offset: Expr, loop: For, steps: int) -> Expr:
    """An offset some steps on, which may be past the end of what its indices are loaded from."""
    moved = substitute(offset, {loop.var: Binary(Op.ADD, loop.var, index_constant(steps))})
    return load_rewriter(lambda load: Load(load.source, load.indices, speculative=True))(moved)


def _lines(buffer: Buffer, offset: Expr, vector: For) -> list[Linear]:
    """An offset in each cache line of a vector loop's access, if that is contiguous."""
    form = Linear.of(offset)
    first, per_line = form.without(vector.var), CACHE_LINE // buffer.dtype.bytes
    if form.terms.get(vector.var) != 1 or first.mentions(vector.var):
        return []
    lines = [first + lane for lane in range(0, int(vector.extent), per_line)]
    straddles = any(scale % per_line for scale in (*first.terms.values(), first.constant))
    return [*lines, first + int(vector.extent) - 1] if straddles else lines


def _picked_rows(loop: For, caches: Caches) -> list[Prefetch]:
    inner = list(statements(loop.body))
    if any(isinstance(each, Prefetch | Let) for each in inner):
        return []
    own = _own_buffers(loop)
    rows: dict[Load, None] = {}
    count = 0
    for vector in (each for each in inner if isinstance(each, For)):
        for load in loads(all_expressions(vector)):
            table, picks = load.source, loads(load.indices)
            if (
                isinstance(table, Buffer)
                and _exceeds(table, caches.private, if_symbolic=True)
                and any(loop.var in pick.variables for pick in picks)
                and own.isdisjoint([table, *(pick.source for pick in picks)])
            ):
                lines = _lines(table, load.indices[0], vector)
                count += len(lines)
                if not _exceeds(table, caches.shared // 4, if_symbolic=True):
                    # From a near cache, the first line is enough to start the hardware on the rest.
                    lines = lines[:1]
                rows.update(dict.fromkeys(Load(table, [line.expr()]) for line in lines))
    if not 0 < count <= _MOST_LINES_PER_STEP:
        return []
    return [
        Prefetch(row.source, (_later(row.indices[0], loop, _LINES_AHEAD // count),))
        for row in rows
        if isinstance(row.source, Buffer)
    ]


def _passing_outputs(stmt: Block, caches: Caches, around: Sequence[For]) -> Iterator[Prefetch]:
    """Keep an output that cannot stay in the cache from evicting a table whose rows are picked."""
    loops = [each for each in stmt.stmts if isinstance(each, For)]
    long = [e for e in around if not isinstance(e.extent, IntImm) or e.extent > _OUTPUT_STEPS_AHEAD]
    if not long or not any(_is_innermost(each) and _picked_rows(each, caches) for each in loops):
        return
    for vector in loops:
        store = vector.body
        if vector.kind is not LoopKind.VECTORIZED or not isinstance(store, Store):
            continue
        if _exceeds(store.buffer, caches.shared, if_symbolic=False):
            for line in _lines(store.buffer, store.indices[0], vector):
                ahead = _later(line.expr(), long[-1], _OUTPUT_STEPS_AHEAD)
                yield Prefetch(store.buffer, (ahead,), is_transient=True)


def _next_tiles(loop: For, caches: Caches, around: Sequence[For]) -> Iterator[Prefetch]:
    """While `loop` reads whole rows side by side, fetch the rows of the next tile in one sweep."""
    if not around:
        return
    lanes = {each.var for each in statements(loop.body) if isinstance(each, For | Let)}
    own = _own_buffers(loop)
    streams: dict[Indexable, list[Linear]] = defaultdict(list)
    for load in loads(all_expressions(loop.body)):
        form = Linear.of(load.indices[0])
        start = form.without(loop.var)
        is_plain = not load.indices[0].has_loads and start.variables.isdisjoint({loop.var, *lanes})
        if is_plain and load.source not in own and form.terms.get(loop.var) == 1:
            streams[load.source].append(start)
    length = Linear.of(loop.extent)
    for buffer, starts in streams.items():
        rows = len(starts)
        if not isinstance(buffer, Buffer) or not 1 < rows <= CACHE_LINE // buffer.dtype.bytes:
            continue
        following = starts[0] + length * rows
        expected = [starts[0] + length * row for row in range(rows)] + [following]
        actual = [*starts, linear(_later(starts[0].expr(), around[-1], 1), Facts())]
        is_tile = all(a.expr() is b.expr() for a, b in zip(actual, expected, strict=True))
        if is_tile and _exceeds(buffer, caches.private, if_symbolic=True):
            yield Prefetch(buffer, ((following + Linear.of(loop.var) * rows).expr(),))
