"""Insert prefetches for the accesses that a hardware prefetcher cannot predict.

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
from treadle.ir.expr import Indexable, IntImm
from treadle.ir.memory import Buffer
from treadle.ir.stmt import Block, For, If, Let, LoopKind, Prefetch, Stmt, Store, block
from treadle.ir.walk import all_expressions, loads, map_bodies, statements
from treadle.passes.prefetch_common import (
    exceeds,
    if_larger,
    is_innermost,
    later,
    line_offsets,
    own_buffers,
    span_of,
)
from treadle.passes.prefetch_rows import prefetch_rows
from treadle.target.cpu import CACHE_LINE, Caches

# About as many misses as a core can have in flight.
_LINES_AHEAD = 32
_MOST_LINES_AT_ONCE = 16
_SHORT_ROW_LINES = 3
# Prefetch distances, in iterations.
_LEAST_DISTANCE, _OUTPUT_DISTANCE = 8, 4


def insert_prefetches(stmt: Stmt, caches: Caches, around: Sequence[For] = ()) -> Stmt:
    """Needs flat offsets, and vector loops that are still loops."""
    if not isinstance(stmt, For):
        done = map_bodies(stmt, lambda body: insert_prefetches(body, caches, around))
        if isinstance(stmt, Block) and isinstance(done, Block):
            return block([*_streaming_outputs(stmt, caches, around), *done.stmts], done.buffers)
        return done
    if stmt.kind is LoopKind.VECTORIZED:
        return stmt
    if not is_innermost(stmt):
        body = insert_prefetches(stmt.body, caches, [*around, stmt])
        return prefetch_rows(replace(stmt, body=body), caches)
    hints = [*_gathered_rows(stmt, caches), *_next_tiles(stmt, caches, around)]
    hints += _next_rows(stmt, caches, around)
    if len(hints) == 1 and isinstance(check := hints[0], If):
        # The size check is made once, outside the loop.
        fetching = replace(stmt, body=block([check.body, stmt.body]))
        return replace(check, body=fetching, otherwise=stmt)
    return replace(stmt, body=block([*hints, stmt.body]))


def _gathered_rows(loop: For, caches: Caches) -> list[Stmt]:
    inner = list(statements(loop.body))
    if any(isinstance(each, Prefetch | Let) for each in inner):
        return []
    own = own_buffers(loop)
    # The pieces of one row, which unrolling has separated, as its first and last offsets.
    rows: dict[tuple[Buffer, object], tuple[Linear, Linear]] = {}
    for vector in (each for each in inner if isinstance(each, For)):
        for load in loads(all_expressions(vector)):
            table, picks = load.source, loads(load.indices)
            if (
                isinstance(table, Buffer)
                and exceeds(table, caches.private, if_symbolic=True)
                and any(loop.var in pick.variables for pick in picks)
                and own.isdisjoint([table, *(pick.source for pick in picks)])
                and (span := span_of(load.indices[0], vector)) is not None
            ):
                ends = [span[0], span[0] + span[1] - 1, *rows.get((table, span[0].key), ())]
                ends.sort(key=lambda end: end.constant)
                rows[table, span[0].key] = ends[0], ends[-1]
    lengths = {key: last.constant - first.constant + 1 for key, (first, last) in rows.items()}
    size = sum(length * table.dtype.bytes for (table, _), length in lengths.items())
    if size > _MOST_LINES_AT_ONCE * CACHE_LINE:
        return []
    lines = {key: line_offsets(key[0], rows[key][0], length) for key, length in lengths.items()}
    ahead = max(_LINES_AHEAD // max(sum(map(len, lines.values())), 1), _LEAST_DISTANCE)
    hints: list[Stmt] = []
    for (table, _), offsets in lines.items():
        # Short rows that come from a near cache overlap enough in the hardware alone.
        least = caches.private if len(offsets) > _SHORT_ROW_LINES else caches.shared // 4
        fetches = [Prefetch(table, (later(each.expr(), loop, ahead),)) for each in offsets]
        hints += if_larger(table, least, fetches)
    return hints


def _streaming_outputs(stmt: Block, caches: Caches, around: Sequence[For]) -> Iterator[Prefetch]:
    """Non-temporal prefetches of a large output, so that it does not evict a gathered table."""
    loops = [each for each in stmt.stmts if isinstance(each, For)]
    long = [e for e in around if not isinstance(e.extent, IntImm) or e.extent > _OUTPUT_DISTANCE]
    if not long or not any(is_innermost(each) and _gathered_rows(each, caches) for each in loops):
        return
    for vector in loops:
        store = vector.body
        if vector.kind is not LoopKind.VECTORIZED or not isinstance(store, Store):
            continue
        span = span_of(store.indices[0], vector)
        if span is not None and exceeds(store.buffer, caches.shared, if_symbolic=False):
            for line in line_offsets(store.buffer, *span):
                ahead = later(line.expr(), long[-1], _OUTPUT_DISTANCE)
                yield Prefetch(store.buffer, (ahead,), is_transient=True)


def _next_tiles(loop: For, caches: Caches, around: Sequence[For]) -> Iterator[Prefetch]:
    """While `loop` reads whole rows side by side, fetch the rows of the next tile in one sweep."""
    if not around:
        return
    lanes = {each.var for each in statements(loop.body) if isinstance(each, For | Let)}
    own = own_buffers(loop)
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
        actual = [*starts, linear(later(starts[0].expr(), around[-1], 1), Facts())]
        is_tile = all(a.expr() is b.expr() for a, b in zip(actual, expected, strict=True))
        if is_tile and exceeds(buffer, caches.private, if_symbolic=True):
            yield Prefetch(buffer, ((following + Linear.of(loop.var) * rows).expr(),))


def _next_rows(loop: For, caches: Caches, around: Sequence[For]) -> Iterator[Prefetch]:
    """The same for rows of integers that are read by vectors, as quantised weights are.

    They take so much work for each line that the loads no longer run ahead. Floats need no help.
    """
    vectors = [e for e in statements(loop.body) if isinstance(e, For)]
    if any(isinstance(each, Prefetch | Let | If) for each in statements(loop.body)):
        return
    own = own_buffers(loop)
    streams: dict[tuple[Indexable, object], dict[int, Linear]] = defaultdict(dict)
    for vector in vectors:
        for load in loads(all_expressions(vector)):
            form = Linear.of(load.indices[0])
            if (
                load.source not in own
                and form.terms.get(vector.var) == 1
                and not form.expr().has_loads
            ):
                start = form.without(vector.var)
                streams[load.source, start.key][start.constant] = start
    for (buffer, _), found in streams.items():
        starts = [found[each] for each in sorted(found)]
        first, rows, step = starts[0], len(starts), starts[0].terms.get(loop.var, 0)
        if not isinstance(buffer, Buffer) or buffer.dtype.is_float or rows < 2 or step < 2:
            continue
        length = starts[1].constant - first.constant
        is_even = all(e.constant == first.constant + at * length for at, e in enumerate(starts))
        bands = [at for at, e in enumerate(around) if first.terms.get(e.var) == rows * length]
        if not (is_even and bands and length > step and exceeds(buffer, caches.private, True)):
            continue
        inner = [each.var for each in (*around[bands[-1] + 1 :], loop)]
        along = Linear({var: first.terms[var] for var in inner if var in first.terms})
        line = CACHE_LINE // buffer.dtype.bytes
        for offset in range(0, rows * step, line):
            yield Prefetch(buffer, ((first + along * (rows - 1) + rows * length + offset).expr(),))
