"""Work on whole rows, one at a time, so that each pass after the first finds its row in cache."""

from dataclasses import dataclass
from typing import Any

from treadle import te
from treadle.ops.cpu.machine import Machine, power_of_two

# Enough independent totals to hide the latency of an addition.
_VECTORS = 4
_LEAST_PARALLEL_ELEMENTS = 1 << 14


@dataclass(frozen=True)
class Rows:
    lanes: int
    is_parallel: bool

    @staticmethod
    def chosen(machine: Machine, elements: int, length: int) -> "Rows":
        lanes = machine.lanes * min(_VECTORS, power_of_two(length // (4 * machine.lanes)))
        return Rows(lanes, elements >= _LEAST_PARALLEL_ELEMENTS)

    def schedule(self, s: te.Schedule, out: Any) -> None:
        """Every other stage of `s` has one value for each row, or one for each element."""
        row = out.op.axis[0]
        for stage in [each for each in s.stages if isinstance(each.op, te.ComputeOp)]:
            tensor = stage.op.output(0)
            if stage.op.reduce_axis:
                lane = stage.split(stage.op.reduce_axis[0], self.lanes)[1]
                partial = s[s.rfactor(tensor, lane, factor_axis=1)]
                partial.reorder(partial.op.reduce_axis[0], partial.op.axis[1])
                partial.vectorize(partial.op.axis[1])
                partial.compute_at(s[out], row)
            elif tensor.ndim > 1:
                stage.vectorize(stage.split(stage.op.axis[1], self.lanes)[1])
            if tensor != out:
                stage.compute_at(s[out], row)
        if self.is_parallel:
            s[out].parallel(row)
