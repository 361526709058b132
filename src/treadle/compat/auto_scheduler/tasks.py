"""A workload on a target, as a task of the tuner, and the inputs and results of its trials."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from treadle import tune
from treadle.autoscheduler import plan_count
from treadle.compat.auto_scheduler import workloads
from treadle.compat.auto_scheduler.workloads import ComputeDAG, State
from treadle.compat.targets import Target
from treadle.errors import TargetError, TuningError
from treadle.forking import cached_property
from treadle.ir.expr import FloatImm

# The name of the template in a log. Its one argument is the workload's key.
TEMPLATE, KNOB = "auto_scheduler", "plan"


def _template(dag: ComputeDAG) -> tune.Template:
    def schedule(workload_key: str) -> Any:
        config, target = tune.get_config(), Target.current()
        config.define_knob(KNOB, list(range(plan_count(dag.tensors, target))))
        return dag.apply_steps_from_state(State(config[KNOB].val, target))

    return tune.Template(TEMPLATE, schedule)


class Task:
    """What a record is of. Its workload is declared only when `compute_dag` is read."""

    def __init__(self, workload_key: str, target: Any, inputs: Mapping[str, Any] | None = None):
        self.workload_key, self.target, self.task_inputs = workload_key, target, dict(inputs or {})
        # A log may name a target that Treadle lacks, and that stays a string.
        with contextlib.suppress(TargetError):
            self.target = Target(target)

    @cached_property
    def compute_dag(self) -> ComputeDAG:
        return ComputeDAG(self.workload_key)

    @property
    def target_host(self) -> Any:
        return Target(self.target).host

    @property
    def task_input_names(self) -> list[str]:
        return list(self.task_inputs)

    def for_the_tuner(self) -> tune.Task:
        dag, target = self.compute_dag, Target(self.target)
        names = {each.name for each in dag.tensors}
        inputs = {name: each for name, each in self.task_inputs.items() if name in names}
        return tune.create(_template(dag), (self.workload_key,), target, inputs=inputs or None)


class MeasureInput:
    def __init__(self, task: Task, state: State, trial: tune.MeasureInput | None = None) -> None:
        self.task, self.state, self._trial = task, state, trial

    def for_the_tuner(self) -> tune.MeasureInput:
        if self.state.is_foreign:
            raise TuningError("a record that TVM wrote cannot be measured or saved by Treadle")
        if self._trial is None:
            task, plan = self.task.for_the_tuner(), self.state.plan
            entity = tune.space.OtherOptionEntity(plan)
            config = tune.ConfigEntity(-1 if plan is None else plan, None, {KNOB: entity})
            self._trial = tune.MeasureInput(task.target, task, config)
        return self._trial


class MeasureResult:
    """`costs` has the seconds of each repeat, as constants with a `.value`."""

    def __init__(
        self,
        costs: Sequence[Any],
        error_no: int,
        error_msg: str,
        all_cost: float,
        timestamp: float,
        *,
        measured: tune.MeasureResult | None = None,
    ) -> None:
        seconds = [float(getattr(each, "value", each)) for each in costs]
        self.costs = [FloatImm("float64", each) for each in seconds]
        self.error_no, self.error_msg = int(error_no), error_msg
        self.all_cost, self.timestamp = all_cost, timestamp
        figures = seconds, self.error_no, all_cost, timestamp
        self.measured = measured or tune.MeasureResult(*figures, message=error_msg)

    def __repr__(self) -> str:
        return repr(self.measured)


Record = tuple[MeasureInput, MeasureResult]


def as_result(measured: tune.MeasureResult) -> MeasureResult:
    costs, error_no, all_cost, timestamp = measured
    return MeasureResult(costs, error_no, measured.message, all_cost, timestamp, measured=measured)


def as_record(task: Task, trial: tune.MeasureInput, measured: tune.MeasureResult) -> Record:
    state = State(trial.config[KNOB].val, task.target)
    return MeasureInput(task, state, trial), as_result(measured)


def is_of(task: Task, workload_key: str | None, target: Any) -> bool:
    """Targets match by their kind. None matches anything."""
    keys = map(workloads.parts_of, (task.workload_key, workload_key or task.workload_key))
    kinds = (
        str(each).split()[0] for each in (task.target, Target(target) if target else task.target)
    )
    return len(set(keys)) == len(set(kinds)) == 1
