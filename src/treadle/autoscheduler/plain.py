"""A plain schedule: inline what is read once, and spread each other stage over threads."""

from treadle.ir.walk import loads
from treadle.schedule.schedule import Schedule
from treadle.schedule.stage import Stage
from treadle.tensor.axis import thread_axis
from treadle.tensor.nesting import RAGGED
from treadle.tensor.operation import ComputeOp
from treadle.tensor.scan import ScanOp

_THREADS = 256


def schedule_plainly(schedule: Schedule, on_cpu: bool) -> None:
    scans = [each.op for each in schedule.stages if isinstance(each.op, ScanOp)]
    rows = {tensor.op for op in scans for tensor in (*op.init, *op.update)}
    for stage in schedule.stages:
        if not isinstance(stage.op, ComputeOp) or stage.op.tag == RAGGED:
            continue
        readers = schedule.graph.readers(stage)
        bodies = [e for each in readers if isinstance(each.op, ComputeOp) for e in each.op.body]
        reads = [each for each in loads(bodies) if each.source in stage.op.outputs]
        is_kept = stage.op in schedule.outputs or stage.op in rows or stage.op.reduction is not None
        if not is_kept and len(reads) == 1 and all(isinstance(e.op, ComputeOp) for e in readers):
            stage.compute_inline()
        else:
            _spread(stage, stage.op.axis[stage.op in rows :], on_cpu)


def _spread(stage: Stage, axes: list, on_cpu: bool) -> None:  # type: ignore[type-arg]
    if not on_cpu:
        block, thread = stage.split(stage.fuse(*axes), _THREADS)
        stage.bind(block, thread_axis("blockIdx.x"))
        stage.bind(thread, thread_axis("threadIdx.x"))
    elif axes and stage.op.reduction is None:
        stage.vectorize(axes[-1])
