"""Let temporaries that are never alive together share one allocation, and so stay in the cache."""

from dataclasses import replace

from treadle.ir.expr import IntImm
from treadle.ir.memory import Buffer
from treadle.ir.stmt import Block, Prefetch, Stmt, block
from treadle.ir.walk import (
    all_expressions,
    map_bodies,
    pointers,
    replace_buffers,
    statements,
    used_buffers,
)

# A smaller one may live in registers, or is not worth the trouble.
_LEAST_BYTES = 4096


def _holds(large: Buffer, small: Buffer) -> bool:
    """Whether `small` fits, and fills enough of `large` to keep it alive for."""
    room, count = large.element_count, small.element_count
    if isinstance(room, IntImm) and isinstance(count, IntImm):
        return large.dtype is small.dtype and count.value <= room.value <= 2 * count.value
    return large.dtype is small.dtype and room is count


def reuse_storage(stmt: Stmt) -> Stmt:
    """Needs flat offsets."""
    stmt = map_bodies(stmt, reuse_storage)
    if not isinstance(stmt, Block):
        return stmt
    large = {
        each
        for each in stmt.buffers
        if not isinstance(count := each.element_count, IntImm)
        or count.value * each.dtype.bytes >= _LEAST_BYTES
    }
    if len(large) < 2:
        return stmt
    # Foreign code may keep an address.
    large -= {each.element.source for each in pointers(all_expressions(stmt))}
    large -= {each.buffer for each in statements(stmt) if isinstance(each, Prefetch)}
    uses = [[each for each in used_buffers(part) if each in large] for part in stmt.stmts]
    last = {buffer: at for at, used in enumerate(uses) for buffer in used}
    homes: dict[Buffer, Buffer] = {}
    free: list[Buffer] = []
    for at, used in enumerate(uses):
        for buffer in (each for each in used if each not in homes):
            homes[buffer] = next((each for each in free[::-1] if _holds(each, buffer)), buffer)
            free = [each for each in free if each is not homes[buffer]]
        free = [*free[-8:], *(homes[each] for each in used if last[each] == at)]
    moves = {old: new for old, new in homes.items() if new is not old}
    kept = [each for each in stmt.buffers if each not in moves]
    return block([replace_buffers(replace(stmt, buffers=()), moves)], kept) if moves else stmt
