"""Interleave virtual threads, by sinking each one's loop to the innermost statements."""

from dataclasses import replace

from treadle.ir.expr import Expr, Indexable, IntImm, Var
from treadle.ir.memory import Buffer, Thread
from treadle.ir.stmt import AllReduce, Block, For, If, LoopKind, Stmt, block
from treadle.ir.walk import (
    all_expressions,
    bodies,
    declared_buffers,
    expressions,
    loads,
    map_bodies,
    replace_buffers,
    written_buffers,
)
from treadle.passes.reasons import under
from treadle.passes.remarks import Topic, remark
from treadle.passes.traversal import written_elements


def interleave_virtual_threads(stmt: Stmt) -> Stmt:
    stmt = map_bodies(stmt, interleave_virtual_threads)
    if not isinstance(stmt, For) or stmt.thread is not Thread.VIRTUAL:
        return stmt
    if not isinstance(stmt.extent, IntImm):
        return replace(stmt, kind=LoopKind.SERIAL, thread=None)
    loop = replace(stmt, kind=LoopKind.UNROLLED, thread=None)
    twins = {buffer: buffer.stacked([loop.extent]) for buffer in _differing(loop.body, loop.var)}
    body = replace_buffers(loop.body, twins, loop.var)
    return _sink(loop, body, [], declared_buffers(loop) - twins.keys())


def _differing(body: Stmt, var: Var) -> list[Buffer]:
    """The buffers declared in `body` whose contents differ between virtual threads."""
    declared = declared_buffers(body)
    found: dict[Indexable, Buffer] = {}

    def visit(stmt: Stmt, differs: bool) -> None:
        own = expressions(stmt)
        differs = differs or any(var in expr.variables for expr in own)
        differs = differs or any(load.source in found for load in loads(own))
        written = loads(stmt.terms) if isinstance(stmt, AllReduce) else written_elements(stmt)
        for buffer in (each.source for each in written if differs):
            if isinstance(buffer, Buffer) and buffer in declared:
                found[buffer] = buffer
        for each in bodies(stmt):
            visit(each, differs)

    count = -1
    while count < len(found):
        count = len(found)
        visit(body, False)
    return list(found.values())


def _sink(loop: For, stmt: Stmt, guards: list[If], common: set[Buffer]) -> Stmt:
    """`guards` mention the virtual thread. `common` buffers are filled once for them all."""
    written = written_buffers(stmt)
    has_other_effects = not written and any(expr.has_calls for expr in all_expressions(stmt))
    is_common = not guards and common >= written and not has_other_effects
    if is_common and not any(loop.var in expr.variables for expr in all_expressions(stmt)):
        for buffer in written:
            remark(Topic.COMMON, (loop.var, buffer))
        return stmt
    is_same = not any(loop.var in expr.variables for expr in expressions(stmt))
    # A load may need the guards around it, and a guard that loads may change with the body.
    is_movable = is_same and not (guards and any(expr.has_loads for expr in expressions(stmt)))
    match stmt:
        case Block(stmts, buffers):
            return block([_sink(loop, each, guards, common) for each in stmts], buffers)
        case If(condition, body, None) if not is_movable and _is_stable(condition, body):
            return _sink(loop, body, [*guards, stmt], common)
        case For(kind=LoopKind.SERIAL | LoopKind.UNROLLED) | If() if is_movable:
            return map_bodies(stmt, lambda body: _sink(loop, body, guards, common))
    return replace(loop, body=under(guards, stmt))


def _is_stable(condition: Expr, body: Stmt) -> bool:
    return written_buffers(body).isdisjoint(load.source for load in loads([condition]))
