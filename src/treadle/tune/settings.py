"""The builder, runner and `measure_option`: how and where candidates are built and timed."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from treadle.errors import TuningError
from treadle.runtime.benchmark import Timing
from treadle.runtime.device import Device, device
from treadle.runtime.module import Module
from treadle.target import Target
from treadle.tune.task import Program, Task
from treadle.tune.trials import MeasureInput, MeasureResult


def checked_amount(given: Any, name: str, may_be_zero: bool = False) -> float:
    is_number = isinstance(given, numbers.Real) and math.isfinite(given)
    if not is_number or given < 0 or (given == 0 and not may_be_zero):
        least = "of at least 0" if may_be_zero else "above 0"
        raise TuningError(f"{name} must be a number {least}, not {given!r}")
    return float(given)


def checked_count(given: Any, name: str, least: int = 1) -> int:
    is_whole = hasattr(given, "__index__") or (isinstance(given, float) and given.is_integer())
    if not is_whole or given < least:
        raise TuningError(f"{name} must be a whole number of at least {least}, not {given!r}")
    return int(given)


class LocalBuilder:
    """Builds in `n_parallel` processes, one for each core by default, within `timeout` seconds.

    `build_kwargs` go to `treadle.build`, which otherwise has its defaults.
    The other parameters are accepted for AutoTVM scripts.
    """

    def __init__(
        self,
        timeout: float = 10,
        n_parallel: int | None = None,
        build_kwargs: Mapping[str, Any] | str | None = None,
        build_func: Any = "default",
        do_fork: bool = False,
        runtime: None = None,
    ) -> None:
        if isinstance(build_kwargs, str):  # `build_func` came third before 0.8.
            build_kwargs, build_func = None, build_kwargs
        if build_func != "default" or runtime is not None:
            raise TuningError(
                "build_func and runtime are not supported: a candidate runs where it is built",
                hint="to tune for another machine, run a Dask worker on it",
            )
        self.timeout = checked_amount(timeout, "timeout")
        self.n_parallel = None if n_parallel is None else checked_count(n_parallel, "n_parallel")
        self.build_kwargs = dict(build_kwargs or {})

    def build(self, program: Program, target: Target | str) -> Module:
        from treadle.driver.build import build  # Reading a log must not load the compiler.

        return build(*program, target, **self.build_kwargs)


class BuildResult(NamedTuple):
    """What a `Runner` is given. `filename` is for `load_module`, until the runner returns."""

    filename: str | None
    # The shape and the dtype of each argument.
    arg_info: tuple[tuple[Any, str], ...] | None
    error: str | None
    time_cost: float


class Runner:
    """The base of a runner of your own, which gets only the candidates that were built."""

    def __init__(self, timeout: float = 5, n_parallel: int | None = None) -> None:
        self.timeout, self.n_parallel = checked_amount(timeout, "timeout"), n_parallel

    def set_task(self, task: Task) -> None:
        self.task = task

    def get_build_kwargs(self) -> dict[str, Any]:
        """Extra keyword arguments for `treadle.build`."""
        return {}

    def run(
        self, measure_inputs: Sequence[MeasureInput], build_results: Sequence[BuildResult]
    ) -> list[MeasureResult]:
        raise NotImplementedError


class LocalRunner:
    """Checks a candidate, and times `repeat` runs of `number` calls, within `timeout` seconds.

    A run makes more calls if it needs them to last `min_repeat_ms`. An output may be off by `rtol`
    times its size, plus `atol`; both follow from the program by default. `check_correctness`
    changes nothing, since every candidate is checked.
    """

    def __init__(
        self,
        timeout: float = 10,
        number: int = 4,
        repeat: int = 3,
        min_repeat_ms: float = 0,
        cooldown_interval: float = 0,
        enable_cpu_cache_flush: bool = False,
        *,
        device: Device | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        check_correctness: bool = True,
    ) -> None:
        Timing(number, repeat, min_repeat_ms)
        if not isinstance(device, Device | None):
            raise TuningError(f"expected a device such as treadle.cuda(1), not {device!r}")
        self.timeout = checked_amount(timeout, "timeout")
        self.number, self.repeat, self.min_repeat_ms = number, repeat, min_repeat_ms
        self.cooldown_interval = checked_amount(cooldown_interval, "cooldown_interval", True)
        self.enable_cpu_cache_flush, self.device = enable_cpu_cache_flush, device
        self.rtol = None if rtol is None else checked_amount(rtol, "rtol", True)
        self.atol = None if atol is None else checked_amount(atol, "atol", True)
        # Inputs that take the place of the task's.
        self.ref_input: Any = None

    def device_for(self, target: Target) -> Device:
        return self.device or device(target)


class MeasureOption(TypedDict):
    builder: LocalBuilder
    runner: LocalRunner | Runner
    client: Any
    machine: str | None
    patience: float


def measure_option(
    builder: LocalBuilder | str = "local",
    runner: LocalRunner | Runner | str = "local",
    *,
    client: Any = None,
    machine: str | None = None,
    patience: float = 120,
) -> MeasureOption:
    """The settings of a search. `client` is a `distributed.Client`, or a scheduler's address.

    `machine` selects the workers whose processor or GPU has that text in its name. With no
    worker left, a search waits `patience` seconds for one.
    """
    builder = LocalBuilder() if builder == "local" else builder
    runner = LocalRunner() if runner == "local" else runner
    if not isinstance(builder, LocalBuilder):
        raise TuningError(f'the builder must be "local" or a LocalBuilder, not {builder!r}')
    if not isinstance(runner, LocalRunner | Runner):
        raise TuningError(f'the runner must be "local", a LocalRunner or a Runner, not {runner!r}')
    if client is not None and not isinstance(client, str) and not hasattr(client, "nthreads"):
        raise TuningError(f"expected a distributed.Client or an address, not {client!r}")
    if client is not None and isinstance(runner, Runner):
        raise TuningError("a runner of your own runs in this process, so it cannot use a cluster")
    patience = checked_amount(patience, "patience")
    return MeasureOption(
        builder=builder, runner=runner, client=client, machine=machine, patience=patience
    )
