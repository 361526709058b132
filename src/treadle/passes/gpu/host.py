"""The host code of a GPU function, which may only loop, allocate and launch kernels."""

from collections.abc import Callable
from dataclasses import replace

from treadle.arith.facts import Facts
from treadle.errors import ScheduleError
from treadle.ir.calls import Callee
from treadle.ir.memory import Buffer, Sharing
from treadle.ir.stmt import NOTHING, Block, For, Function, LoopKind, OnDevice, Stmt, Store
from treadle.ir.walk import (
    all_expressions,
    bodies,
    calls,
    expressions,
    loaded_values,
    map_bodies,
    pointers,
    statements,
)
from treadle.passes.gpu.launch_alignment import settle_alignments
from treadle.passes.simplify import facts_of_arguments


def _host_statements(root: Stmt) -> list[Stmt]:
    found, pending = [], [root]
    while pending:
        stmt = pending.pop()
        if not isinstance(stmt, OnDevice):
            found.append(stmt)
            pending += bodies(stmt)[::-1]
    return found


def _refuse_unbound(buffer: Buffer) -> None:
    name = buffer.name
    bind = 'bind a loop of it to te.thread_axis("blockIdx.x") or "threadIdx.x"'
    if not buffer.shape:
        bind += " (fuse() gives a scalar a loop)"
    raise ScheduleError(
        f"{name} is written outside every kernel, where no loop is bound to a block or thread axis",
        source=buffer.source,
        hint=f"{bind}, or put it inside its reader's kernel with compute_inline or compute_at. "
        "In a scan, bind the init and the update. In hand-written code, put every store inside a "
        "thread_extent",
    )


def _check_host(root: Stmt) -> None:
    stmts = _host_statements(root)
    for stmt in reversed(stmts):
        is_python = all(each.callee is Callee.PYTHON for each in calls(expressions(stmt)))
        addressed = (
            [] if is_python else [e.element.source for e in pointers(expressions(stmt)) if e.writes]
        )
        for buffer in [stmt.buffer] if isinstance(stmt, Store) else addressed:
            if isinstance(buffer, Buffer) and buffer.scope.sharing is Sharing.GRID:
                _refuse_unbound(buffer)
    for stmt in stmts:
        for buffer in stmt.buffers if isinstance(stmt, Block) else ():
            if buffer.scope.sharing is not Sharing.GRID:
                raise ScheduleError(
                    f"{buffer.name} is in {buffer.scope.name} memory, which exists only inside a "
                    "kernel, but it is computed outside its reader's kernel",
                    source=buffer.source,
                    hint="use compute_at with a loop of its reader, inside every loop at which a "
                    "stage in global memory is computed",
                )
    for stmt in stmts:
        kernels = [each for each in statements(stmt) if isinstance(each, OnDevice)]
        if kernels and (read := loaded_values(expressions(stmt))):
            what = "a condition or value"
            if isinstance(stmt, For):
                what = f"the extent of {stmt.var.name}"
            raise ScheduleError(
                f"the launches of {kernels[0].stage} depend on {read[0].source.name}, which is "
                f"in device memory: {what} reads it, outside every kernel",
                source=kernels[0].source,
                hint="move what reads it, and every stage attached there, under a bound loop",
            )


def legalise_host(function: Function) -> Function:
    """Refuse what a host cannot do, drop what means nothing there, and test addresses there."""
    _check_host(function.body)

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, OnDevice):
            return settle_alignments(stmt)
        has_kernels = any(isinstance(each, OnDevice) for each in statements(stmt))
        if not has_kernels and not any(expr.has_calls for expr in all_expressions(stmt)):
            return NOTHING
        if isinstance(stmt, For):
            stmt = replace(stmt, kind=LoopKind.SERIAL, thread=None)
        return map_bodies(stmt, visit)

    return replace(function, body=visit(function.body))


def map_kernels(function: Function, change: Callable[[OnDevice, Facts], Stmt]) -> Function:
    """`function` with `change` applied to each kernel in order, given the facts around it."""

    def visit(stmt: Stmt, facts: Facts) -> Stmt:
        if isinstance(stmt, OnDevice):
            return change(stmt, facts)
        inner = facts.within(stmt.var, stmt.extent) if isinstance(stmt, For) else facts
        return map_bodies(stmt, lambda body: visit(body, inner))

    return replace(function, body=visit(function.body, facts_of_arguments(function.params)))
