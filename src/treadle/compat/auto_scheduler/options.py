"""The settings of a search. Those that steer TVM's evolutionary search have nothing to steer."""

import enum
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle import tune
from treadle.compat import autotvm, building, devices
from treadle.compat.auto_scheduler.records import PythonBasedMeasureCallback
from treadle.compat.auto_scheduler.tasks import MeasureInput, MeasureResult, as_result
from treadle.errors import TreadleError, TuningError
from treadle.runtime import files
from treadle.runtime.device import Device
from treadle.tune.measure import create_measure_batch
from treadle.tune.settings import checked_count

__all__ = [
    "EmptyPolicy",
    "HardwareParams",
    "LayoutRewriteOption",
    "LocalBuilder",
    "LocalRPCMeasureContext",
    "LocalRunner",
    "PreloadMeasuredStates",
    "RandomModel",
    "SketchPolicy",
    "TuningOptions",
    "XGBModel",
]


class BuildResult(NamedTuple):
    error_no: int
    error_msg: str
    time_cost: float


class LocalBuilder:
    def __init__(
        self, timeout: float = 15, n_parallel: int | None = None, build_func: Any = "default"
    ) -> None:
        self.for_the_tuner = autotvm.LocalBuilder(timeout, n_parallel, build_func=build_func)
        self.timeout, self.n_parallel = timeout, n_parallel

    def build(self, measure_inputs: Sequence[MeasureInput], verbose: int = 1) -> list[BuildResult]:
        """Whether each input builds. A runner builds it again, where it runs."""
        results = []
        for each in measure_inputs:
            start, error_no, message = time.monotonic(), tune.MeasureErrorNo.NO_ERROR, ""
            try:
                schedule, args = each.task.compute_dag.apply_steps_from_state(each.state)
                building.build(schedule, args, each.task.target)
            except TreadleError as error:
                error_no, message = tune.MeasureErrorNo.COMPILE_HOST, str(error)
            results.append(BuildResult(error_no, message, time.monotonic() - start))
        return results


class LocalRunner(autotvm.LocalRunner):
    """`device` is the number of a GPU."""

    def __init__(
        self,
        timeout: float = 10,
        number: int = 3,
        repeat: int = 1,
        min_repeat_ms: float = 100,
        cooldown_interval: float = 0.0,
        enable_cpu_cache_flush: bool = False,
        device: int = 0,
    ) -> None:
        timing = number, repeat, min_repeat_ms, cooldown_interval, enable_cpu_cache_flush
        super().__init__(timeout, *timing)
        self._device_id = checked_count(device, "device", 0)

    def device_for(self, target: Any) -> Device:
        return devices.device(str(target), self._device_id)

    def run(
        self, measure_inputs: Sequence[MeasureInput], build_results: Any, verbose: int = 1
    ) -> list[MeasureResult]:
        option = autotvm.measure_option(autotvm.LocalBuilder(n_parallel=1), self)
        trials = [each.for_the_tuner() for each in measure_inputs]
        return [as_result(*create_measure_batch(each.task, option)([each])) for each in trials]


class LocalRPCMeasureContext:
    """Holds a `runner`. Candidates run in worker processes anyway, so there is no RPC."""

    def __init__(
        self,
        priority: int = 1,
        n_parallel: int = 1,
        timeout: float = 10,
        number: int = 3,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        *rest: Any,
        **options: Any,
    ) -> None:
        self.runner = LocalRunner(timeout, number, repeat, min_repeat_ms, *rest, **options)


class TuningOptions:
    """With at most one trial, nothing is measured."""

    def __init__(
        self,
        num_measure_trials: int = 0,
        early_stopping: int | None = None,
        num_measures_per_round: int = 64,
        verbose: int = 1,
        builder: Any = "local",
        runner: Any = "local",
        measure_callbacks: Sequence[PythonBasedMeasureCallback] | None = None,
    ) -> None:
        self.num_measure_trials = checked_count(num_measure_trials, "num_measure_trials", 0)
        self.early_stopping = None if early_stopping == -1 else early_stopping
        self.num_measures_per_round, self.verbose = num_measures_per_round, verbose
        self.builder = LocalBuilder() if builder == "local" else builder
        self.runner = LocalRunner() if runner == "local" else runner
        for name, kind in (("builder", LocalBuilder), ("runner", LocalRunner)):
            if not isinstance(given := getattr(self, name), kind):
                raise TuningError(f'the {name} must be "local" or a {kind.__name__}, not {given!r}')
        self.measure_callbacks = _list_of(PythonBasedMeasureCallback, measure_callbacks)


def _list_of(kind: type, given: Any) -> list[Any]:
    if isinstance(given, list | tuple | None) and all(isinstance(e, kind) for e in given or ()):
        return list(given or ())
    raise TuningError(f"the callbacks must be a list of {kind.__name__}, not {given!r}")


@dataclass(frozen=True)
class PreloadMeasuredStates:
    """A log whose trials are not repeated."""

    filename: files.Path = "auto_scheduler_tuning.json"


class SketchPolicy:
    """The plans are few, and are tried in the order of `autoschedule`'s own model."""

    def __init__(
        self,
        task: Any,
        program_cost_model: Any = None,
        params: Any = None,
        seed: int | None = None,
        verbose: int = 1,
        init_search_callbacks: Sequence[PreloadMeasuredStates] | None = None,
    ) -> None:
        self.search_task = task
        self.init_search_callbacks = _list_of(PreloadMeasuredStates, init_search_callbacks)


class EmptyPolicy(SketchPolicy):
    def __init__(self, task: Any, init_search_callbacks: Any = None) -> None:
        super().__init__(task, init_search_callbacks=init_search_callbacks)


class RandomModel:
    """A cost model for `SketchPolicy`, which consults none. So there is nothing to learn."""

    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    def update(self, inputs: Any, results: Any) -> None:
        pass

    def update_from_file(self, file_name: files.Path, n_lines: int | None = None) -> None:
        pass


class XGBModel(RandomModel):
    pass


class HardwareParams(NamedTuple):
    """Kept on the task. The machine is read from the target."""

    num_cores: int | None = None
    vector_unit_bytes: int | None = None
    cache_line_bytes: int | None = None
    max_shared_memory_per_block: int | None = None
    max_local_memory_per_block: int | None = None
    max_threads_per_block: int | None = None
    max_vthread_extent: int | None = None
    warp_size: int | None = None
    target: Any = None
    target_host: Any = None


class LayoutRewriteOption(enum.IntEnum):
    """Under each, a kernel may pack an operand, and the arguments keep their shapes."""

    NO_REWRITE = 0
    INSERT_TRANSFORM_STAGE = 1
    REWRITE_FOR_PRE_TRANSFORMED = 2
