"""Lower a scan to a loop over time, with its cell attached to that loop.

The cell is the update and every other stage that depends on the state. The init and the update
write directly into the scan's result, which the state placeholder also refers to.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import minimum
from treadle.errors import ScheduleError
from treadle.ir.expr import ZERO, Load
from treadle.ir.memory import Sharing
from treadle.lowering.boxes import Box, Interval, whole_box
from treadle.lowering.stages import AttachPoint, Home, LoweredStage
from treadle.schedule.gpu_default import bind_thread_per_element
from treadle.schedule.schedule import Schedule
from treadle.schedule.stage import Stage
from treadle.tensor.axis import AxisKind, axis_over
from treadle.tensor.indexed import position_of
from treadle.tensor.operation import ComputeOp, Tensor
from treadle.tensor.scan import ScanOp


def time_loop(op: ScanOp, updates: Sequence[Tensor]) -> ComputeOp:
    """The loop over time. It stores nothing, and asks for a row of each update."""
    rows = [Load(each, [position_of(op.scan_axis), *[ZERO] * (each.ndim - 1)]) for each in updates]
    return ComputeOp(op.name, [op.scan_axis], rows, source=op.source, has_typed_indices=True)


def rows_of(home: Home, op: ComputeOp, facts: Facts) -> Box:
    """The part of the state that an init or an update fills."""
    scan = home.scan
    first, end = (whole_box(e[:1], facts)[0].high + 1 for e in (scan.init[0].shape, scan.shape))
    rows = Interval(Linear.of(0), minimum(first, end, facts) - 1)
    return [rows if home.is_init else Interval(first, end - 1), *whole_box(op.shape[1:], facts)]


class ScanPlacer:
    def __init__(
        self,
        schedule: Schedule,
        stages: Mapping[Stage, LoweredStage],
        readers: Mapping[Stage, list[Stage]],
        arguments: Collection[Tensor],
        on_gpu: bool,
    ) -> None:
        self._schedule, self._stages, self._readers = schedule, stages, readers
        self._arguments, self._on_gpu = arguments, on_gpu

    def place(self, stage: Stage) -> list[LoweredStage]:
        """Attach the scan's cell. Returns the copies that must come just before it."""
        op, host = stage.op, self._stages[stage]
        host.is_persistent = self._on_gpu and bool(stage.plan.env_threads)
        in_time_loop = AttachPoint(host, len(stage.plan.leaves) - 1, op.source)
        cell = self._cell(stage)
        copies: list[LoweredStage] = []
        rows: list[Tensor] = []
        for tensors, is_init in ((op.init, True), (op.update, False)):
            for tensor, result in zip(tensors, op.outputs, strict=True):
                own = self._own_stage(tensor, tensors, stage, [] if is_init else cell)
                lowered = own or _copy(tensor, result, is_init, self._on_gpu)
                copies += [] if own else [lowered]
                results = (
                    [op.outputs[tensors.index(e)] for e in lowered.tensors] if own else [result]
                )
                lowered.home = Home(op, tuple(results), is_init)
                lowered.plan = replace(lowered.plan, scope=None, alignments={})
                lowered.inlined = False
                lowered.attach_point = None if is_init else in_time_loop
                if is_init and own and host.is_persistent:
                    lowered.attach_point = AttachPoint(host, -1, op.source)
                rows += [] if is_init else [tensor if own else lowered.tensors[0]]
        host.op = time_loop(op, rows)
        for member in cell + (self._helpers(stage, cell) if host.is_persistent else []):
            lowered = self._stages[member]
            # Outside the innermost time loop, the rows that it reads are not all computed.
            point = lowered.attach_point
            if lowered.at_root or (member in cell and point is not None and point.host is host):
                lowered.attach_point = in_time_loop
        return copies

    def _cell(self, scan: Stage) -> list[Stage]:
        """The stages that depend on the state. They exist only within a time step."""
        schedule, cell = self._schedule, []
        reached = {schedule[state] for state in scan.op.state_placeholder if state in schedule}
        for stage in schedule.stages:
            if stage is not scan and not reached.isdisjoint(schedule.graph.producers(stage)):
                reached.add(stage)
                cell.append(stage)
        for stage in cell:
            is_argument = any(each in self._arguments for each in stage.origin_op.outputs)
            is_kept = is_argument or stage.origin_op in schedule.outputs
            if is_kept or not isinstance(stage.op, ComputeOp):
                cause = "be an argument or a result" if is_kept else "be a scan or hand-written"
                raise ScheduleError(
                    f"{stage.name} depends on the state of {scan.name}, so it exists only within "
                    f"one time step, and cannot {cause}",
                    source=stage.op.source,
                    hint=f"outside the scan, read the tensor that te.scan returns. To keep "
                    f"{stage.name}, make it one more state",
                )
        return cell

    def _helpers(self, scan: Stage, cell: list[Stage]) -> list[Stage]:
        """Unattached stages in shared or private memory that only the cell reads."""
        inside = {*cell, *(self._schedule[each] for each in scan.op.update)}
        found = []
        for stage in reversed(self._schedule.stages):
            readers, scope = self._readers[stage], stage.plan.scope
            if stage in self._stages and readers and inside.issuperset(readers):
                is_short_lived = scope is not None and scope.sharing is not Sharing.GRID
                found += [stage] if is_short_lived else []
                inside.update([stage] if is_short_lived or not self._stages[stage].at_root else [])
        return found

    def _own_stage(
        self, tensor: Tensor, group: Sequence[Tensor], scan: Stage, cell: list[Stage]
    ) -> LoweredStage | None:
        """The stage of an init or an update, if nothing else needs it stored elsewhere."""
        stage = self._schedule[tensor]
        if not isinstance(stage.op, ComputeOp) or stage.origin_op in self._schedule.outputs:
            return None
        uses = [*scan.op.init, *scan.op.update]
        is_only_here = all(
            each in group and uses.count(each) == 1 and each not in self._arguments
            for each in stage.origin_op.outputs
        )
        is_private = all(reader is scan or reader in cell for reader in self._readers[stage])
        # Only a stage of the cell reads nothing but rows that are finished.
        is_private = is_private and (stage in cell or self._readers[stage] == [scan])
        return self._stages[stage] if is_only_here and is_private else None


def _copy(tensor: Tensor, result: Tensor, is_init: bool, on_gpu: bool) -> LoweredStage:
    axes = [axis_over(f"ax{at}", AxisKind.SPATIAL, size) for at, size in enumerate(tensor.shape)]
    name = f"{result.name}.{'init' if is_init else 'update'}"
    body = [Load(tensor, [position_of(axis) for axis in axes])]
    op = ComputeOp(name, axes, body, source=result.op.source, has_typed_indices=True)
    stage = Schedule([op])[op]
    if on_gpu:
        bind_thread_per_element(stage)
    return LoweredStage(op, stage.plan, op.outputs, op)
