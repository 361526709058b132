"""Legalise loop kinds for a CPU: a parallel or vector loop that cannot be one turns serial."""

from dataclasses import replace

from treadle.errors import ScheduleError, warn
from treadle.ir.memory import Thread
from treadle.ir.stmt import NOTHING, Barrier, For, LoopKind, OnDevice, Stmt, Store, While
from treadle.ir.walk import (
    all_expressions,
    calls,
    declared_buffers,
    expressions,
    map_bodies,
    post_order,
    statements,
)
from treadle.passes.remarks import Topic, remark


def _obstacle(loop: For) -> str | None:
    """Why `loop` cannot be vectorized, such as vectors, threads or calls in its body."""
    for each in statements(loop.body):
        if isinstance(each, For) and each.kind in (LoopKind.VECTORIZED, LoopKind.PARALLEL):
            return f"it holds the {each.kind} loop {each.var.name}"
    own, exprs = declared_buffers(loop), all_expressions(loop.body)
    for stmt in statements(loop.body):
        if isinstance(stmt, While):
            return "it holds a while loop"
        # Hand-written code may accumulate all its iterations in one element.
        if isinstance(stmt, Store) and stmt.buffer not in own and not _moves_with(stmt, loop):
            return f"all its iterations write the same element of {stmt.buffer.name}"
    if any(each.has_calls for each in exprs):
        return f"it calls {next((each.name for each in calls(exprs)), 'foreign code')}"
    wide = next((each for each in post_order(exprs) if each.dtype.lanes > 1), None)
    return None if wide is None else f"its values are {wide.dtype} vectors already"


def _moves_with(store: Stmt, loop: For) -> bool:
    return any(loop.var in index.variables for index in expressions(store)[:-1])


def legalise_loop_kinds(stmt: Stmt, parallel: For | None = None) -> Stmt:
    """Leave no thread binding, and no parallel or vector loop inside another."""
    if isinstance(stmt, OnDevice):
        bound = [each for each in statements(stmt) if isinstance(each, For) and each.thread]
        if not bound:
            return legalise_loop_kinds(stmt.body, parallel)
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
        return map_bodies(stmt, lambda body: legalise_loop_kinds(body, parallel))
    loop = stmt
    if loop.thread is not None and loop.thread is not Thread.VIRTUAL:
        raise ScheduleError(
            f"{loop.var.name} is bound to {loop.thread}, but a CPU has no such threads",
            source=loop.source,
            hint="use parallel on a CPU",
        )
    if loop.kind is LoopKind.PARALLEL and parallel is not None:
        hint = "fuse the loops to run both in parallel"
        warn(
            f"{loop.var.name} runs serially, because it is inside the parallel loop "
            f"{parallel.var.name} ({parallel.source})",
            source=loop.source,
            hint=hint,
        )
        remark(Topic.SERIAL, loop, f"it is inside the parallel loop {parallel.var.name}", hint)
        loop = replace(loop, kind=LoopKind.SERIAL)
    outermost = loop if loop.kind is LoopKind.PARALLEL else parallel
    loop = replace(loop, body=legalise_loop_kinds(loop.body, outermost))
    obstacle = _obstacle(loop) if loop.kind is LoopKind.VECTORIZED else None
    if obstacle is not None:
        remark(Topic.SCALAR, loop, obstacle)
    if loop.thread is not None or obstacle is not None:
        return replace(loop, kind=LoopKind.SERIAL, thread=None)
    return loop
