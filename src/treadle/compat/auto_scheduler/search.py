"""`SearchTask` and the searches, which time the plans in order until trials or plans run out."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

from treadle import tune
from treadle.compat import autotvm, building
from treadle.compat.auto_scheduler import records, workloads
from treadle.compat.auto_scheduler.options import PreloadMeasuredStates, SketchPolicy, TuningOptions
from treadle.compat.auto_scheduler.tasks import KNOB, Record, Task, as_record, is_of
from treadle.compat.auto_scheduler.workloads import ComputeDAG, State
from treadle.compat.targets import Target
from treadle.errors import LogError, TuningError
from treadle.oplib.checks import check_choice
from treadle.runtime import files
from treadle.runtime.device import SIMULATOR
from treadle.tune.task import Program
from treadle.tune.templates import Call
from treadle.tune.tuner.base import Tuner

__all__ = ["SearchTask", "TaskScheduler", "auto_schedule", "create_task"]

# In seconds. The simulator is thousands of times slower than the GPU that a time limit was set for.
_SIMULATED_TIMEOUT = 3600


def _for_the_tuner(found: Sequence[Record]) -> list[Any]:
    return [(x.for_the_tuner(), y.measured) for x, y in found if not x.state.is_foreign]


def _search(
    task: "SearchTask", options: Any, policy: Any, trials: int | None = None
) -> Tuner | None:
    """The tuner, after its trials. By default their number is that of the options."""
    if not isinstance(options, TuningOptions):
        raise TuningError(f"expected auto_scheduler.TuningOptions, not {options!r}")
    if not isinstance(policy, SketchPolicy | None):
        raise TuningError(f"the search policy must be a SketchPolicy or None, not {policy!r}")
    if options.num_measure_trials <= 1:
        return None
    policy, trials = policy or SketchPolicy(task), trials or options.num_measure_trials
    writers = [e for e in options.measure_callbacks if isinstance(e, records.RecordToFile)]
    logs = [records.records_if_any(each.filename) for each in policy.init_search_callbacks]
    tuner, runner = tune.GridSearchTuner(task.for_the_tuner()), copy.copy(options.runner)
    for log in (*logs, *(each.open() for each in writers)):
        tuner.load_history(_for_the_tuner(log))
    if runner.device_for(task.target).device_type == SIMULATOR:
        # Its times rank nothing, so one plan is checked, in one call.
        trials, runner.timeout = 1, max(runner.timeout, _SIMULATED_TIMEOUT)
        runner.number, runner.repeat, runner.min_repeat_ms = 1, 1, 0

    def report(_: Any, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        pairs = [as_record(task, *each) for each in zip(inputs, results, strict=True)]
        # A result reaches the log before any other callback can fail.
        for each in dict.fromkeys([*writers, *options.measure_callbacks]):
            each.callback(policy, *map(list, zip(*pairs, strict=True)))

    bars = [tune.callback.progress_bar(prefix=task.desc)] * bool(options.verbose)
    option = autotvm.measure_option(options.builder.for_the_tuner, runner)
    tuner.tune(trials, option, options.early_stopping, [report, *bars])
    return tuner


class SearchTask(Task):
    """A workload's function or name with its `args`, or else a `compute_dag`, on a target."""

    def __init__(
        self,
        func: Any = None,
        args: Sequence[Any] | None = None,
        compute_dag: ComputeDAG | None = None,
        workload_key: str | None = None,
        target: Any = None,
        target_host: Any = None,
        hardware_params: Any = None,
        layout_rewrite_option: Any = None,
        task_inputs: Mapping[str, Any] | None = None,
        task_inputs_overwrite: bool = False,
        task_inputs_save_to_file: bool = False,
        desc: str = "",
    ) -> None:
        if isinstance(func, ComputeDAG):  # In 0.7: (dag, workload_key, target, target_host).
            given: Any = func, args, compute_dag or target, workload_key or target_host, None
            compute_dag, workload_key, target, target_host, func = given
        if target is None or (func is None and workload_key is None and compute_dag is None):
            raise TuningError(
                "a SearchTask needs a workload and a target",
                hint='write SearchTask(func=matmul, args=(128, 128), target="llvm")',
            )
        if func is not None:
            workload_key = workloads.make_workload_key(func, () if args is None else args)
            compute_dag = ComputeDAG(workloads.workload_named(func)(*args or ()))
        if not isinstance(task_inputs, Mapping | None):
            raise TuningError("task_inputs must be a dictionary of arrays, by their tensors' names")
        self.compute_dag = compute_dag or ComputeDAG(workload_key)
        key = workload_key or self.compute_dag.workload_key()
        super().__init__(key, Target(target, target_host or None), task_inputs)
        self.hardware_params, self.layout_rewrite_option = hardware_params, layout_rewrite_option
        self.desc = desc

    def tune(
        self,
        tuning_options: TuningOptions,
        search_policy: Any = None,
        adaptive_training: Any = None,
    ) -> None:
        _search(self, tuning_options, search_policy)

    def _best_state(self, log_file: files.Path) -> State:
        found = [e for e in records.load_records(log_file) if not e[1].error_no]
        found = [e for e in found if is_of(e[0].task, self.workload_key, self.target)]
        if ours := _for_the_tuner(found):
            task = self.for_the_tuner()
            with self.target:
                call = Call(task.template, task.args)
                if best := tune.ApplyHistoryBest(ours).best_record(self.target, call):
                    return State(best[0].config[KNOB].val, self.target)
        if len(ours) < len(found):
            return State(0, self.target, is_foreign=True)
        raise LogError(
            f"Cannot find any valid schedule for {self.workload_key} on {self.target.kind} in "
            f"{files.name_of(log_file)}",
            hint="tune it first, with at least 2 trials and measure_callbacks=[RecordToFile(log)]",
        )

    def apply_best(
        self,
        log_file: files.Path,
        include_compatible: bool = False,
        layout_rewrite_option: Any = None,
    ) -> Program:
        """The schedule of the fastest plan in a log, and the arguments."""
        return self.compute_dag.apply_steps_from_state(self._best_state(log_file))

    def print_best(self, log_file: files.Path, print_mode: str = "schedule") -> str:
        """The Python that makes that schedule, or with "cuda" the source of its kernels."""
        check_choice(print_mode, "print_mode", "schedule", "cuda")
        if print_mode == "cuda" and self.target.kind.name != "cuda":
            raise TuningError(f'print_mode="cuda" needs a task for CUDA, not for {self.target}')
        schedule, args = self.apply_best(log_file)
        if print_mode == "schedule":
            return schedule.script()
        return str(building.build(schedule, args, self.target).imported_modules[0].get_source())


def create_task(
    func: Any, args: Any, target: Any, target_host: Any = None, hardware_params: Any = None
) -> SearchTask:
    """`SearchTask` in 0.7."""
    return SearchTask(func, args, None, None, target, target_host, hardware_params)


def auto_schedule(
    task: SearchTask, search_policy: Any = None, tuning_options: TuningOptions | None = None
) -> Program:
    """The search of 0.7, which gives its best schedule. Unmeasured, that is the first plan."""
    if not isinstance(task, SearchTask):
        raise TuningError(f"auto_schedule takes a task, not {task!r}", hint="use create_task")
    tuner = _search(task, tuning_options or TuningOptions(), search_policy)
    best = tuner.best_config if tuner else None
    state = State(0 if best is None else best[KNOB].val, task.target)
    return task.compute_dag.apply_steps_from_state(state)


class TaskScheduler:
    """Shares the trials equally among several tasks, whatever the strategy."""

    def __init__(
        self,
        tasks: Sequence[SearchTask],
        task_weights: Any = None,
        objective_func: Any = None,
        strategy: str = "gradient",
        load_model_file: Any = None,
        load_log_file: files.Path | None = None,
        **options: Any,
    ) -> None:
        self.tasks, self.load_log_file = list(tasks), load_log_file
        if not self.tasks or not all(isinstance(each, SearchTask) for each in self.tasks):
            raise TuningError(f"a TaskScheduler takes a list of SearchTask, not {tasks!r}")
        self.best_costs = [math.inf] * len(self.tasks)

    def tune(
        self, tune_option: TuningOptions, search_policy: Any = "default", **options: Any
    ) -> None:
        share = math.ceil(getattr(tune_option, "num_measure_trials", 0) / len(self.tasks))
        logs = [PreloadMeasuredStates(self.load_log_file)] if self.load_log_file else []
        for at, task in enumerate(self.tasks):
            is_listed = isinstance(search_policy, list)
            policy = (
                search_policy[at] if is_listed else SketchPolicy(task, init_search_callbacks=logs)
            )
            if tuner := _search(task, tune_option, policy, share):
                self.best_costs[at] = tuner.best_seconds
