"""The default GPU schedule, for stages that the compiler adds by itself."""

from treadle.schedule.legality import extent_dependences
from treadle.schedule.stage import Stage
from treadle.tensor.axis import IterVar, thread_axis
from treadle.tensor.indexed import root_ranges
from treadle.tensor.scatter import can_be_atomic, solved_axes

_THREADS = 256


def _terms(stage: Stage) -> list[IterVar]:
    """Move a scatter's loops of fixed length outermost, with the kept axes varying fastest."""
    op, solved = stage.op, solved_axes(stage.op)
    needs, ranges = extent_dependences(op, ()), root_ranges(op)
    fixed = [e for e in op.reduce_axis if not needs[e] and not ranges[e].extent.has_loads]
    fixed = fixed or [stage.split(op.reduce_axis[0], nparts=_THREADS)[0]]
    loops = dict.fromkeys([*fixed, *(axis for axis in op.axis if axis not in solved)])
    stage.reorder(*loops, *(loop for loop in stage.plan.leaves if loop not in loops))
    return list(loops)


def bind_thread_per_element(stage: Stage) -> None:
    """One thread for each element, or for each term of a scatter."""
    loops = _terms(stage) if can_be_atomic(stage.op) else stage.op.axis
    block, thread = stage.split(stage.fuse(*loops), _THREADS)
    stage.bind(block, thread_axis("blockIdx.x"))
    stage.bind(thread, thread_axis("threadIdx.x"))
