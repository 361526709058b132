"""Infer each stage's memory scope, and which GPU threads share its region."""

from collections.abc import Iterator, Sequence

from treadle.arith.facts import Facts
from treadle.arith.simplify import simplify
from treadle.errors import ScheduleError
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Expr
from treadle.ir.memory import BLOCK_AXES, GLOBAL, LOCAL, SHARED, THREAD_AXES, Scope, Sharing, Thread
from treadle.lowering.nest import Loop, Nest, Placement, Read
from treadle.lowering.stages import LoweredStage


def enclosing(nest: Nest, level: int) -> Iterator[tuple[Nest, int]]:
    """Each nest around a point, innermost first, with how many of its loops enclose the point."""
    while True:
        yield nest, level
        if nest.host is None:
            return
        nest, level = nest.host, nest.placement.level


def is_inside(read: Read, host: Nest | None, level: int) -> bool:
    return any(nest is host and depth >= level for nest, depth in enclosing(read.nest, read.level))


def thread_loops(host: Nest | None, level: int) -> list[Loop]:
    """The loops bound to thread axes that enclose a point."""
    around = [] if host is None else enclosing(host, level)
    loops = [
        loop for nest, depth in around for loop in (*nest.placement.owners, *nest.loops[:depth])
    ]
    return [loop for loop in loops if loop.thread is not None]


class Placer:
    def __init__(self, stages: Sequence[LoweredStage], facts: Facts) -> None:
        self._facts = facts
        self._on_gpu = any(stage.plan.launched for stage in stages)
        self._has_threads = any(
            options.thread is not None
            for stage in stages
            for options in stage.plan.options.values()
        )

    def place(self, stage: LoweredStage, host: Nest | None, reads: Sequence[Read]) -> Placement:
        if host is None or stage.attach_point is None:
            return Placement(None, 0, self._root_scope(stage), self._facts)
        level = stage.attach_point.position + 1
        facts = host.facts_at(level)
        if not self._has_threads:
            return Placement(host, level, stage.plan.scope or GLOBAL, facts)
        scope = GLOBAL if stage.home else self._scope(stage, host, level)
        own = {thread for thread in Thread if scope.spans(thread)}
        reducing = [stage.plan.options_of(leaf) for leaf in stage.plan.leaves if leaf.reduces]
        own.update(each.launched for each in reducing if each.launched is not None)
        around, owners = thread_loops(host, level), []
        twins: dict[Loop, Loop] = {}
        taken = own | {loop.thread for loop in around}
        for axis in (*BLOCK_AXES, *THREAD_AXES) if reads else ():
            loops = [] if axis in taken else [_reading_loop(read, axis) for read in reads]
            if not loops or (loop := loops[0]) is None:
                continue
            extent = _fixed_extent(loop, facts)
            if extent is not None and all(e and _fixed_extent(e, facts) is extent for e in loops):
                twins |= {each: loop for each in loops if each}
                owners.append(loop)
                facts = facts.within(loop.var, extent, is_entered=False)
        common = own | (_needed_by_readers(host, reads) - {loop.thread for loop in owners})
        return Placement(host, level, scope, facts, frozenset(common), tuple(owners), twins)

    def _root_scope(self, stage: LoweredStage) -> Scope:
        scope = stage.plan.scope or GLOBAL
        if scope.sharing is not Sharing.GRID and stage.plan.launched:
            reason = "the caller receives it" if stage.whole else "later kernels read it"
            remedy = f'cache_write({stage.name}, "{scope.name}")' if stage.whole else "compute_at"
            raise ScheduleError(
                f"{stage.name} cannot be in {scope.name} memory: {reason}, and that memory ends "
                "with the kernel",
                source=stage.op.source,
                hint=f'give it the scope "global", or use {remedy} to keep it inside one kernel',
            )
        return scope

    def _scope(self, stage: LoweredStage, host: Nest, level: int) -> Scope:
        threads = {loop.thread for loop in thread_loops(host, level)}
        in_kernel = self._on_gpu and (
            bool(threads - {Thread.VIRTUAL})
            or host.scope.sharing is not Sharing.GRID
            or any(nest.stage.is_persistent for nest, _ in enclosing(host, 0))
        )
        scope = stage.plan.scope
        if scope is None:
            if not threads and not in_kernel:
                return GLOBAL
            return SHARED if all(thread and thread.is_block for thread in threads) else LOCAL
        if scope.sharing is Sharing.GRID and in_kernel:
            # Blocks cannot wait for each other, so each block or thread has a slice of its own.
            is_private = threads.intersection(THREAD_AXES) and not stage.plan.launched
            return Scope(scope.name, Sharing.THREAD if is_private else Sharing.BLOCK)
        return scope


def _fixed_extent(loop: Loop, facts: Facts) -> Expr | None:
    """The loop's extent, if it depends only on arguments."""
    extent = simplify(loop.extent, facts)
    is_fixed = not extent.has_loads and all(var.dtype is not INDEX for var in extent.variables)
    return extent if is_fixed else None


def _reading_loop(read: Read, axis: Thread) -> Loop | None:
    """The enclosing loop bound to `axis`, if only the threads in its range perform the read."""
    for nest, depth in enclosing(read.nest, read.level):
        for loop in (*nest.loops[:depth], *nest.placement.owners):
            if loop.thread is axis:
                return loop
        if axis in nest.placement.common_along:
            return None
    return None


def _needed_by_readers(host: Nest, reads: Sequence[Read]) -> set[Thread]:
    """The axes along which a reader runs on every thread, whatever the host's guards."""
    common: set[Thread] = set()
    for reader in {read.nest for read in reads}:
        for nest, _ in enclosing(reader, 0):
            if nest is host:
                break
            common |= nest.placement.active_along
    return common
