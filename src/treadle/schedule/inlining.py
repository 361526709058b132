"""`AutoInlineInjective`: inline every elementwise intermediate stage."""

from treadle.errors import ScheduleError
from treadle.schedule.schedule import Schedule
from treadle.schedule.stage import Stage
from treadle.tensor.operation import ComputeOp


def _reduces(stage: Stage) -> bool:
    return isinstance(stage.op, ComputeOp) and stage.op.reduction is not None


def _is_free(stage: Stage, schedule: Schedule) -> bool:
    """Whether it is an elementwise intermediate that has not been scheduled."""
    plan, graph = stage.plan, schedule.graph
    hosts = [each.plan.attachment.host for each in graph.stages if each.plan.attachment]
    return (
        isinstance(stage.op, ComputeOp)
        and not _reduces(stage)
        and stage.origin_op not in (*schedule.outputs, *hosts)
        and not (plan.relations or plan.options or plan.attachment or plan.inlined_at)
        # A scan and hand-written code need their operands in memory.
        and all(isinstance(each.op, ComputeOp) for each in graph.readers(stage))
        and not any(_reduces(each) and each.plan.inlined_at for each in graph.producers(stage))
    )


def inline_injective(sch: Schedule) -> None:
    """Inline each stage that has no reduction, is not an output, and is not scheduled yet."""
    if not isinstance(sch, Schedule):
        raise ScheduleError(f"AutoInlineInjective takes a schedule, not {sch!r}")
    for stage in sch.stages:
        if _is_free(stage, sch):
            stage.compute_inline()
