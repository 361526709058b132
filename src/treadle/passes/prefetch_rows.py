"""Insert prefetches in a loop that sweeps each row several times, as softmax does.

Only the first sweep over a row waits for memory, and memory is idle during the others. So the
busiest of those fetches the row: the next one if it comes later, and this one if it comes earlier.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from treadle.arith.linear import Linear
from treadle.ir.expr import FALSE, TRUE, Call, IntImm, Op, index_constant
from treadle.ir.memory import Buffer
from treadle.ir.ops import fold
from treadle.ir.stmt import For, If, Let, LoopKind, Prefetch, Stmt, Store, block
from treadle.ir.walk import (
    all_expressions,
    bodies,
    declared_buffers,
    loads,
    map_bodies,
    post_order,
    statements,
)
from treadle.passes.prefetch_common import exceeds, is_innermost, later, span_of
from treadle.target.cpu import CACHE_LINE, Caches

# In arithmetic operations, for a call such as exp.
_COST_OF_A_CALL = 12
_CHEAP_CALLS = {"fma": 2, "negative": 0}


class _Stream(NamedTuple):
    """The consecutive elements that a sweep reads or writes, `stride` at a time."""

    buffer: Buffer
    start: Linear
    stride: int


def _streams(sweep: For, row: For) -> Iterator[_Stream]:
    own = {each.var for each in statements(row.body) if isinstance(each, For | Let)}
    for vector in (each for each in statements(sweep.body) if isinstance(each, For)):
        places = [(each.source, each.indices[0]) for each in loads(all_expressions(vector))]
        places += [(e.buffer, e.indices[0]) for e in statements(vector) if isinstance(e, Store)]
        for buffer, offset in places:
            span = None if offset.has_loads else span_of(offset, vector)
            if span is None or not isinstance(buffer, Buffer):
                continue
            start, stride = span[0].without(sweep.var), span[0].terms.get(sweep.var, 0)
            is_dense = CACHE_LINE // 2 <= stride * buffer.dtype.bytes <= 8 * CACHE_LINE
            if is_dense and start.mentions(row.var) and own.isdisjoint(start.variables):
                yield _Stream(buffer, start, stride)


def _cost(sweep: For) -> int:
    values = (node for node in post_order(all_expressions(sweep.body)) if node.dtype.is_float)
    return sum(
        _CHEAP_CALLS.get(e.name, _COST_OF_A_CALL) if isinstance(e, Call) else 1 for e in values
    )


def _fetching(sweep: For, streams: list[_Stream], caches: Caches) -> Stmt:
    hints = [
        Prefetch(buffer, ((start + Linear.of(sweep.var) * stride + line).expr(),))
        for buffer, start, stride in streams
        for line in range(0, stride, CACHE_LINE // buffer.dtype.bytes)
    ]
    widest = max(each.stride * each.buffer.dtype.bytes for each in streams)
    fits = fold(Op.LE, sweep.extent, index_constant(caches.private // 2 // widest))
    if fits is FALSE:
        return sweep
    why = "a row is fetched early only if it will stay in the cache"
    fetch = block(hints) if fits is TRUE else If(fits, block(hints), reason=why)
    return replace(sweep, body=block([fetch, sweep.body]))


def _outermost(stmt: Stmt) -> Iterator[For]:
    if not isinstance(stmt, For):
        yield from (loop for body in bodies(stmt) for loop in _outermost(body))
    elif stmt.kind is not LoopKind.VECTORIZED:
        yield stmt


def _width(sweep: For) -> int:
    """The lanes of one iteration."""
    loops = (each for each in statements(sweep.body) if isinstance(each, For))
    return max((e.extent.value for e in loops if isinstance(e.extent, IntImm)), default=0)


def _is_as_long(first: For, second: For) -> bool:
    a, b = first.extent, second.extent
    if not (isinstance(a, IntImm) and isinstance(b, IntImm)):
        return a.variables == b.variables
    widths = _width(first), _width(second)
    return abs(a.value * widths[0] - b.value * widths[1]) < max(widths)


def prefetch_rows(row: For, caches: Caches) -> For:
    sweeps = [each for each in _outermost(row.body) if is_innermost(each) and _width(each)]
    if len(sweeps) < 2:
        return row
    seen: set[object] = set()
    own, fetched = declared_buffers(row), defaultdict[For, list[_Stream]](list)
    for at, sweep in enumerate(sweeps):
        others = [each for each in sweeps if each is not sweep and _is_as_long(each, sweep)]
        for found in _streams(sweep, row) if others else ():
            busiest = max(others, key=_cost)
            stream = found._replace(stride=max(found.stride * _width(busiest) // _width(sweep), 1))
            key = stream.buffer, stream.start.key
            is_far = exceeds(stream.buffer, caches.private, if_symbolic=True)
            if key not in seen and is_far and stream.buffer not in own:
                seen.add(key)
                following = stream._replace(start=Linear.of(later(stream.start.expr(), row, 1)))
                fetched[busiest].append(following if sweeps.index(busiest) > at else stream)

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For):
            return _fetching(stmt, fetched[stmt], caches) if stmt in fetched else stmt
        return map_bodies(stmt, visit)

    return replace(row, body=visit(row.body)) if fetched else row
