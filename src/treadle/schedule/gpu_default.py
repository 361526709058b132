"""The default GPU schedule, for stages that the compiler adds by itself."""

from treadle.schedule.stage import Stage
from treadle.tensor.axis import thread_axis

_THREADS = 256


def bind_thread_per_element(stage: Stage) -> None:
    """One thread for each element."""
    block, thread = stage.split(stage.fuse(*stage.op.axis), _THREADS)
    stage.bind(block, thread_axis("blockIdx.x"))
    stage.bind(thread, thread_axis("threadIdx.x"))
