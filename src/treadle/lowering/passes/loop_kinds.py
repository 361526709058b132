"""Settling how each loop runs on a CPU."""

from dataclasses import replace

from treadle.errors import ScheduleError, warn
from treadle.ir.memory import Thread
from treadle.ir.stmt import NOTHING, Barrier, For, LoopKind, OnDevice, Stmt, Store, While
from treadle.ir.walk import (
    all_expressions,
    declared_buffers,
    expressions,
    map_bodies,
    post_order,
    statements,
)


def _can_widen(loop: For) -> bool:
    """A body that already has vectors, threads or calls of its own cannot take on lanes."""
    taken = (LoopKind.VECTORIZED, LoopKind.PARALLEL)
    if any(isinstance(each, For) and each.kind in taken for each in statements(loop.body)):
        return False
    own, exprs = declared_buffers(loop), all_expressions(loop.body)
    for stmt in statements(loop.body):
        # Hand-written code may gather all its steps in one element.
        is_shared = isinstance(stmt, Store) and stmt.buffer not in own
        if isinstance(stmt, While) or (is_shared and not _moves_with(stmt, loop)):
            return False
    return not any(e.has_calls for e in exprs) and all(
        e.dtype.lanes == 1 for e in post_order(exprs)
    )


def _moves_with(store: Stmt, loop: For) -> bool:
    return any(loop.var in index.variables for index in expressions(store)[:-1])


def settle_loop_kinds(stmt: Stmt, parallel: For | None = None) -> Stmt:
    """Leave no thread binding, and no parallel or vector loop inside another."""
    if isinstance(stmt, OnDevice):
        bound = [each for each in statements(stmt) if isinstance(each, For) and each.thread]
        if not bound:
            return settle_loop_kinds(stmt.body, parallel)
        loop = next((each for each in bound if each.source), bound[0])
        raise ScheduleError(
            f"{loop.var.name} of {stmt.stage} is bound to {loop.thread}, but a CPU has no such "
            "threads",
            source=loop.source,
            hint='use parallel on a CPU, or build for "cuda" or "opencl"',
        )
    if isinstance(stmt, Barrier):
        return NOTHING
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
