"""Replace bound loops by the thread and block indices."""

from dataclasses import replace

from treadle.errors import ScheduleError, warn
from treadle.ir.expr import Binary, Expr, Op, Var
from treadle.ir.memory import Thread
from treadle.ir.stmt import NOTHING, For, If, LoopKind, Prefetch, Stmt
from treadle.ir.walk import loads, map_bodies, map_expressions, statements, substitution
from treadle.passes.gpu.cooperative_fetch import bound_loop_reason
from treadle.passes.gpu.launch_config import LaunchConfig
from treadle.passes.remarks import Topic, remark


def _refuse_unknown_size(body: Stmt, axis: Thread, stage: str) -> None:
    loops = [each for each in statements(body) if isinstance(each, For) and each.thread is axis]
    loop = next((each for each in loops if each.extent.has_loads), loops[0])
    loop = loop if loop.extent.has_loads else next((e for e in loops if e.extent.variables), loop)
    read = [load.source.name for load in loads([loop.extent])]
    name, hint = loop.var.name, "launch the most threads that can be needed, and guard them"
    subject = f"the extent of {axis}"
    if name != axis:
        subject = f"{name} is bound to {axis}, but its extent"
        hint = f"split {name} by a fixed factor, and bind the piece of that length"
    raise ScheduleError(
        f"the kernel of {stage} cannot be launched: {subject}, "
        f"{loop.extent}, depends on {read[0] if read else 'a value'} in device memory",
        source=loop.source,
        hint=hint,
    )


def bind_threads(body: Stmt, config: LaunchConfig) -> Stmt:
    """Also drops what only a CPU uses: prefetches and parallel loops."""

    def visit(stmt: Stmt, indices: dict[Var, Expr]) -> Stmt:
        bound = substitution(indices)
        stmt = map_expressions(stmt, bound)
        if isinstance(stmt, Prefetch):
            return NOTHING
        if isinstance(stmt, For) and stmt.thread not in (None, Thread.VIRTUAL):
            assert stmt.thread is not None
            if not config.is_launched(stmt.thread):
                _refuse_unknown_size(body, stmt.thread, config.stage)
            index = config.index(stmt.thread)
            inner = visit(stmt.body, {**indices, stmt.var: index})
            return If(Binary(Op.LT, index, stmt.extent), inner, reason=bound_loop_reason(stmt))
        if isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL:
            why, hint = "parallel means the threads of a CPU", "bind it to blockIdx or threadIdx"
            warn(f"{stmt.var.name} runs serially, because {why}", source=stmt.source, hint=hint)
            remark(Topic.SERIAL, stmt, why, hint)
            stmt = replace(stmt, kind=LoopKind.SERIAL)
        return map_bodies(stmt, lambda inner: visit(inner, indices))

    return visit(body, {})
