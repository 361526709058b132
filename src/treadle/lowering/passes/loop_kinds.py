"""Settling how each loop runs on a CPU."""

from dataclasses import replace

from treadle.errors import ScheduleError, warn
from treadle.ir.memory import Thread
from treadle.ir.stmt import For, LoopKind, OnDevice, Stmt
from treadle.ir.walk import all_expressions, map_bodies, post_order, statements


def _can_widen(loop: For) -> bool:
    """A body that already has vectors or threads of its own cannot take on lanes."""
    taken = (LoopKind.VECTORIZED, LoopKind.PARALLEL)
    if any(isinstance(each, For) and each.kind in taken for each in statements(loop.body)):
        return False
    return all(node.dtype.lanes == 1 for node in post_order(all_expressions(loop.body)))


def settle_loop_kinds(stmt: Stmt, parallel: For | None = None) -> Stmt:
    """Leave no thread binding, and no parallel or vector loop inside another."""
    if isinstance(stmt, OnDevice):
        bound = [each for each in statements(stmt) if isinstance(each, For) and each.thread]
        loop = next((each for each in bound if each.source), bound[0])
        raise ScheduleError(
            f"{loop.var.name} of {stmt.stage} is bound to {loop.thread}, but a CPU has no such "
            "threads",
            source=loop.source,
            hint='use parallel on a CPU, or build for "cuda" or "opencl"',
        )
    if not isinstance(stmt, For):
        return map_bodies(stmt, lambda body: settle_loop_kinds(body, parallel))
    loop = stmt
    if loop.thread is not None and loop.thread is not Thread.VIRTUAL:
        raise ScheduleError(
            f"{loop.var.name} is bound to {loop.thread}, but a CPU has no such threads",
            source=loop.source,
            hint="use parallel on a CPU",
        )
    if loop.kind is LoopKind.PARALLEL and parallel is not None:
        warn(
            f"{loop.var.name} runs serially, because it is inside the parallel loop "
            f"{parallel.var.name} ({parallel.source})",
            source=loop.source,
            hint="fuse the loops to share out the steps of both",
        )
        loop = replace(loop, kind=LoopKind.SERIAL)
    outermost = loop if loop.kind is LoopKind.PARALLEL else parallel
    loop = replace(loop, body=settle_loop_kinds(loop.body, outermost))
    if loop.thread is not None or (loop.kind is LoopKind.VECTORIZED and not _can_widen(loop)):
        return replace(loop, kind=LoopKind.SERIAL, thread=None)
    return loop
