"""Prefetching the rows that the processor cannot foresee.

Hardware follows streams and strides. It cannot follow a loop that picks rows of a large table by
loaded indices, as a sparse product does.
"""

from collections.abc import Iterator
from dataclasses import replace

from treadle.arith.linear import Linear
from treadle.ir.expr import Binary, Expr, IntImm, Load, Op, index_constant
from treadle.ir.memory import Buffer
from treadle.ir.stmt import For, Let, LoopKind, Prefetch, Stmt, block
from treadle.ir.walk import (
    all_expressions,
    load_rewriter,
    loads,
    map_bodies,
    statements,
    substitute,
    written_buffers,
)

CACHE_LINE = 64
# A smaller table stays in a core's own caches.
_SMALLEST_TABLE_BYTES = 2 << 20
# About as many misses as a core can have in flight.
_LINES_AHEAD = 32
_MOST_LINES_PER_STEP = 16


def prefetch_rows(stmt: Stmt) -> Stmt:
    """Needs flat offsets, and vector loops that are still loops."""
    if not isinstance(stmt, For):
        return map_bodies(stmt, prefetch_rows)
    if stmt.kind is LoopKind.VECTORIZED:
        return stmt
    inner = list(statements(stmt.body))
    if any(isinstance(each, For) and each.kind is not LoopKind.VECTORIZED for each in inner):
        return map_bodies(stmt, prefetch_rows)
    if any(isinstance(each, Prefetch | Let) for each in inner):
        return stmt
    lines = {
        (id(buffer), offset.serial): (buffer, offset)
        for vector in inner
        if isinstance(vector, For)
        for buffer, offset in _lines(stmt, vector)
    }
    if not 0 < len(lines) <= _MOST_LINES_PER_STEP:
        return stmt
    steps = index_constant(max(_LINES_AHEAD // len(lines), 2))
    speculate = load_rewriter(lambda load: Load(load.source, load.indices, speculative=True))
    later = {stmt.var: Binary(Op.ADD, stmt.var, steps)}
    hints = [Prefetch(b, (speculate(substitute(offset, later)),)) for b, offset in lines.values()]
    return replace(stmt, body=block([*hints, stmt.body]))


def _lines(loop: For, vector: For) -> Iterator[tuple[Buffer, Expr]]:
    """An offset in each cache line that one step of `loop` reads unforeseeably."""
    written = written_buffers(loop)
    for load in loads(all_expressions(vector)):
        buffer, offset = load.source, Linear.of(load.indices[0])
        first = offset.without(vector.var)
        if not isinstance(buffer, Buffer) or not isinstance(vector.extent, IntImm):
            continue
        count, size = buffer.element_count, buffer.dtype.bytes
        if (
            offset.terms.get(vector.var) != 1
            or first.mentions(vector.var)
            or (isinstance(count, IntImm) and count.value * size < _SMALLEST_TABLE_BYTES)
            or not written.isdisjoint(each.source for each in loads([load]))
            or not any(atom.has_loads and loop.var in atom.variables for atom in first.terms)
        ):
            continue
        per_line = CACHE_LINE // size
        for lane in range(0, vector.extent.value, per_line):
            yield buffer, (first + lane).expr()
        if any(scale % per_line for scale in (*first.terms.values(), first.constant)):
            yield buffer, (first + vector.extent.value - 1).expr()
