"""Warp memory: one buffer for each row of threads along x, kept in the threads' registers.

That needs a lane pattern: a cyclic layout in which every thread writes only its own elements, and
all the threads of a row read the same register. Without one the buffer goes to shared memory.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import divide, simplify
from treadle.ir.expr import Binary, Expr, IntImm, Load, Op, Shuffle, Var, index_constant
from treadle.ir.kernel import WARP_SIZE
from treadle.ir.memory import LOCAL, SHARED, THREAD_AXES, Buffer, Sharing, Thread
from treadle.ir.stmt import Block, Let, Stmt, Store, While, block
from treadle.ir.walk import (
    all_expressions,
    certain_loads,
    expressions,
    load_rewriter,
    loads,
    map_bodies,
    map_expressions,
    pointers,
    replace_buffers,
    statements,
)
from treadle.passes.gpu.accesses import CyclicLayout, cyclic_layouts
from treadle.passes.gpu.launch_config import LaunchConfig
from treadle.passes.gpu.memory import declared_in_order
from treadle.passes.gpu.uniform_barriers import clamped, zero_filled
from treadle.passes.remarks import Topic, remark
from treadle.passes.traversal import map_with_facts, with_facts


@dataclass(frozen=True)
class _Pattern:
    layout: CyclicLayout
    registers: Buffer

    def place(self, buffer: Buffer, indices: Sequence[Expr], facts: Facts) -> tuple[Expr, Load]:
        """Which thread of the row holds an element, and where."""
        thread, slot = self.layout.split(buffer, indices, facts)
        own = [slot.expr()]
        if (at := self.layout.dimension) >= 0:
            own = [*indices[:at], *own, *indices[at + 1 :]]
        return thread.expr(), Load(self.registers, own)


def place_warp_memory(body: Stmt, config: LaunchConfig) -> Stmt:
    buffers = [each for each in declared_in_order(body) if each.scope.sharing is Sharing.WARP]
    addressed = {each.element.source for each in pointers(all_expressions(body))}
    buffers = [b for b in buffers if not (b.scope.holds_fragments and b in addressed)]
    if not buffers:
        return body
    if Thread.THREAD_X not in config.indices:
        return replace_buffers(body, {buffer: replace(buffer, scope=LOCAL) for buffer in buffers})
    patterns = {
        buffer: found
        for buffer in buffers
        if buffer not in addressed and (found := _pattern(buffer, body, config))
    }
    for buffer in buffers:
        if buffer in patterns:
            remark(
                Topic.STORAGE, buffer, "is kept in the registers of its row, and read by shuffles"
            )
        else:
            cause, hint = _obstacle(config, buffer in addressed)
            remark(Topic.SLOW_STORAGE, buffer, f"is kept in shared memory, because {cause}", hint)
    body = _Shuffler(patterns, config).visit(body, config.facts)
    rows = [axis for axis in THREAD_AXES[:0:-1] if axis in config.indices]
    twins = {each: each.stacked([config.extent(axis) for axis in rows]) for each in buffers}
    twins = {old: replace(new, scope=SHARED) for old, new in twins.items() if old not in patterns}
    return replace_buffers(_reads_first(body, twins), twins, *map(config.index, rows))


def _obstacle(config: LaunchConfig, is_addressed: bool) -> tuple[str, str]:
    """Why a buffer has no lane pattern, and what would help."""
    if is_addressed:
        return "a call is given its address", "pass the call values, or use shared scope"
    if not config.gpu.has_shuffles:
        return "the target has no shuffles", "use shared scope, or build for CUDA"
    if not _rows_fit_warps(config):
        return "a row of threads is not sure to lie within one warp", "bind 32 threads along x"
    return (
        "the threads of a row do not write regular shares of it and read the same register",
        "bind a loop of it to threadIdx.x, and read it at indices that the row agrees on",
    )


def _reads_first(stmt: Stmt, buffers: Collection[Buffer]) -> Stmt:
    """A warp reads together and then writes. In shared memory, a barrier must fit between."""
    if not isinstance(stmt, Store) or stmt.buffer not in buffers:
        return map_bodies(stmt, lambda body: _reads_first(body, buffers))
    own = Load(stmt.buffer, stmt.indices)
    if all(load is own for load in loads([stmt.value]) if load.source is stmt.buffer):
        return stmt
    value = Var(f"{stmt.buffer.name}.next", stmt.value.dtype, stmt.buffer.source)
    return Let(value, stmt.value, replace(stmt, value=value))


def _rows_fit_warps(config: LaunchConfig) -> bool:
    shape = config.block_shape
    if not config.gpu.has_shuffles or shape is None:
        return False
    return WARP_SIZE % shape[0] == 0 or shape[0] * shape[1] * shape[2] <= WARP_SIZE


def _registers(buffer: Buffer, layout: CyclicLayout) -> Buffer | None:
    shape = list(buffer.shape)
    if layout.dimension < 0:
        shape = [replace(buffer, strides=None).element_count]
    size = shape[max(layout.dimension, 0)]
    if not isinstance(size, IntImm) or not isinstance(buffer.element_count, IntImm):
        return None
    cycles = -(-size.value // (layout.run * layout.threads))
    shape[max(layout.dimension, 0)] = index_constant(cycles * layout.run)
    return replace(buffer, shape=tuple(shape), scope=LOCAL, strides=None)


def _pattern(buffer: Buffer, body: Stmt, config: LaunchConfig) -> _Pattern | None:
    if not _rows_fit_warps(config):
        return None
    x, found = config.indices[Thread.THREAD_X], list(with_facts(body, config.facts))
    writes = [
        cyclic_layouts(buffer, stmt.indices, x, facts)
        for stmt, facts in found
        if isinstance(stmt, Store) and stmt.buffer is buffer
    ]
    differing = {x, *(each.var for each in statements(body) if isinstance(each, Let))}

    def can_read(pattern: _Pattern, stmt: Stmt, facts: Facts) -> bool:
        certain = certain_loads(expressions(stmt))
        for load in loads(expressions(stmt)):
            if load.source is buffer:
                thread, register = pattern.place(buffer, load.indices, facts)
                is_common = not any(
                    index.has_loads or index.variables & differing for index in register.indices
                )
                # A shuffle is made whichever way a choice goes, and so are the loads of its lane.
                is_safe = not thread.has_loads or any(load is each for each in certain)
                # The condition of a while loop has no place for a shuffle.
                if thread is not x and (isinstance(stmt, While) or not (is_common and is_safe)):
                    return False
        return True

    for layout in sorted(set.intersection(*writes)) if writes else ():
        if (registers := _registers(buffer, layout)) is not None:
            pattern = _Pattern(layout, registers)
            if all(can_read(pattern, stmt, facts) for stmt, facts in found):
                return pattern
    return None


class _Shuffler:
    def __init__(self, patterns: dict[Buffer, _Pattern], config: LaunchConfig) -> None:
        self._patterns, self._x = patterns, config.indices[Thread.THREAD_X]
        lane = divide(config.position(THREAD_AXES)[0], Linear.of(WARP_SIZE), config.facts)[1]
        self._first_lane = (lane - Linear.of(self._x)).expr()

    def visit(self, stmt: Stmt, facts: Facts) -> Stmt:
        stmt = map_with_facts(stmt, facts, self.visit)
        if isinstance(stmt, Block):
            own = [
                self._patterns[each].registers for each in stmt.buffers if each in self._patterns
            ]
            others = [each for each in stmt.buffers if each not in self._patterns]
            # Every lane offers its register to a shuffle, also one that holds no element.
            return block([*map(zero_filled, own), *stmt.stmts], others + own)
        shuffles: list[tuple[Var, Expr]] = []

        def read(load: Load) -> Expr:
            if not isinstance(load.source, Buffer) or load.source not in self._patterns:
                return load
            thread, register = self._patterns[load.source].place(load.source, load.indices, facts)
            if thread is self._x:
                return register
            lane = simplify(Binary(Op.ADD, self._first_lane, thread), facts)
            var = Var(f"{load.source.name}.value", load.dtype, load.source.source)
            shuffles.append((var, Shuffle(clamped(register), lane)))
            return var

        stmt = map_expressions(stmt, load_rewriter(read))
        if isinstance(stmt, Store) and stmt.buffer in self._patterns:
            pattern = self._patterns[stmt.buffer]
            place = pattern.place(stmt.buffer, stmt.indices, facts)[1]
            stmt = Store(pattern.registers, place.indices, stmt.value)
        for var, shuffle in reversed(shuffles):
            stmt = Let(var, shuffle, stmt)
        return stmt
