"""A plain GPU schedule: what is cheap is inlined, and each other element gets a thread."""

from treadle.autoscheduler.graph import Graph
from treadle.autoscheduler.scatter import schedule_scatter_for_gpu
from treadle.schedule.schedule import Schedule
from treadle.tensor.axis import thread_axis
from treadle.tensor.nesting import RAGGED
from treadle.tensor.scan import ScanOp

_THREADS = 256


def schedule_for_gpu(schedule: Schedule) -> None:
    graph = Graph(schedule, {})
    for stage, reason in reversed(graph.inlined.items()):
        stage.compute_inline()
        schedule.reasons.append((stage.origin_op, f"it is inlined: {reason}"))
    for node in reversed(graph.scatters):
        schedule.reasons.append((node.stage.origin_op, schedule_scatter_for_gpu(node, graph)))
    scans = [each.op for each in schedule.stages if isinstance(each.op, ScanOp)]
    updates = {tensor.op for op in scans for tensor in op.update}
    for stage in (each.stage for each in reversed(graph.nodes) if each.op.tag != RAGGED):
        axes = stage.op.axis[stage.op in updates :]
        block, thread = stage.split(axes[0] if len(axes) == 1 else stage.fuse(*axes), _THREADS)
        stage.bind(block, thread_axis("blockIdx.x"))
        stage.bind(thread, thread_axis("threadIdx.x"))
        schedule.reasons.append((stage.origin_op, "each of its elements has a thread"))
