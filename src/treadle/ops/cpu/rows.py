"""Row reductions on the CPU. A task takes whole rows, so later passes find them in cache."""

from dataclasses import dataclass
from typing import Any

from treadle import te
from treadle.ops.problems import Choices
from treadle.ops.sizes import floor_pow2
from treadle.target.cpu import Capacities

# Enough independent accumulators to hide the latency of an addition.
_VECTORS = 4
_LEAST_PARALLEL_ELEMENTS = 1 << 14
# Beyond this many terms in each lane, rounding piles up.
_MOST_PLAIN_TERMS = 128


def _factored(s: te.Schedule, stage: Any, axis: Any, place: int) -> Any:
    made: Any = s.rfactor(stage.op.output(0), axis, factor_axis=place)
    return s[made if isinstance(made, te.Tensor) else made[0]]


def in_lanes(stage: Any, is_long: bool) -> None:
    """A reduction that is left innermost is summed in runs, which keeps a long one accurate."""
    if not is_long:
        stage.reorder(*stage.op.reduce_axis, stage.op.axis[-1])
    stage.vectorize(stage.op.axis[-1])


@dataclass(frozen=True)
class Rows:
    lanes: int
    is_parallel: bool
    # How many rows a task takes, so that they share what is read for each column.
    together: int = 1
    # If so, runs of a row are summed separately, so that rounding cannot pile up.
    is_long: bool = False

    @staticmethod
    def chosen(machine: Capacities, elements: int, length: int, terms: int = 0) -> "Rows":
        """`length` elements are adjacent. `terms` is given if each lane sums a column."""
        lanes = machine.lanes * min(_VECTORS, floor_pow2(length // (4 * machine.lanes)))
        is_long = (terms or length // lanes) > _MOST_PLAIN_TERMS
        return Rows(lanes, elements >= _LEAST_PARALLEL_ELEMENTS, is_long=is_long)

    @staticmethod
    def choices(machine: Capacities) -> Choices:
        lanes = [machine.lanes << power for power in range(4)]
        return {"rows.lanes": lanes, "rows.is_parallel": [True, False]}

    def schedule(self, s: te.Schedule, out: Any) -> None:
        """Every other stage of `s` has one value for each row, or one for each element."""
        task, row = s[out].split(out.op.axis[0], self.together)
        vector, lane = s[out].split(out.op.axis[1], self.lanes)
        s[out].vectorize(lane)
        s[out].reorder(vector, row)
        s[out].unroll(row)
        if self.is_parallel:
            s[out].parallel(task)
        for stage in [e for e in s.stages if isinstance(e.op, te.ComputeOp) and e.op != out.op]:
            stage.compute_at(s[out], task)
            if stage.op.reduce_axis and self.is_long:
                stage.vectorize_reduction(stage.op.reduce_axis[0], self.lanes)
            elif stage.op.reduce_axis:
                self._reduce_in_lanes(s, stage)
            elif len(stage.op.axis) > 1:
                stage.vectorize(stage.split(stage.op.axis[1], self.lanes)[1])

    def _reduce_in_lanes(self, s: te.Schedule, stage: Any) -> None:
        """The lanes are then folded in quarters, since one by one each would wait for the last."""
        lanes, partials = self.lanes, []
        while lanes > 1:
            lane = stage.split(stage.op.reduce_axis[0], lanes)[1]
            partials.append(_factored(s, stage, lane, 1))
            lanes //= 4
        for partial in partials:
            partial.compute_at(stage, stage.op.axis[0])
            in_lanes(partial, False)
