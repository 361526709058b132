"""Unroll loops that index small private buffers, since registers cannot be indexed dynamically."""

from dataclasses import replace

from treadle.ir.calls import Builtin
from treadle.ir.expr import Indexable, IntImm
from treadle.ir.kernel import is_warp_call
from treadle.ir.memory import Buffer, Sharing
from treadle.ir.stmt import For, LoopKind, Stmt, Store
from treadle.ir.walk import all_expressions, calls, loads, map_bodies, statements
from treadle.passes.unroll import code_size

# A thread has no more registers than this.
_MOST_ELEMENTS = 256
_MOST_OPERATIONS = 8192


def _could_be_registers(buffer: Indexable) -> bool:
    if not isinstance(buffer, Buffer) or buffer.scope.sharing is not Sharing.THREAD:
        return False
    count = buffer.element_count
    return isinstance(count, IntImm) and count.value <= _MOST_ELEMENTS


def _picks_registers(stmt: For) -> bool:
    places = [(each.source, each.indices) for each in loads(all_expressions(stmt))]
    places += [(each.buffer, each.indices) for each in statements(stmt) if isinstance(each, Store)]
    picks = any(
        _could_be_registers(buffer) and any(stmt.var in index.variables for index in indices)
        for buffer, indices in places
    )
    for call in filter(is_warp_call, calls(all_expressions(stmt))):
        fragments = call.operands if call.name == Builtin.MMA else call.operands[:5]
        picks = picks or any(stmt.var in each.variables for each in fragments)
    return picks


def unroll_over_registers(stmt: Stmt) -> Stmt:
    stmt = map_bodies(stmt, unroll_over_registers)
    if not isinstance(stmt, For) or stmt.kind is not LoopKind.SERIAL:
        return stmt
    unrolled = replace(stmt, kind=LoopKind.UNROLLED)
    is_short = isinstance(stmt.extent, IntImm) and stmt.extent.value <= _MOST_ELEMENTS
    is_worthwhile = is_short and _picks_registers(stmt) and code_size(unrolled) <= _MOST_OPERATIONS
    return unrolled if is_worthwhile else stmt


def unroll_only_over_registers(stmt: Stmt) -> Stmt:
    """Undo other unrolling in a tail, whose guarded copies cost more to compile than they save."""
    stmt = map_bodies(stmt, unroll_only_over_registers)
    if isinstance(stmt, For) and stmt.kind is LoopKind.UNROLLED and not _picks_registers(stmt):
        return replace(stmt, kind=LoopKind.SERIAL)
    return stmt
