"""What `tvm.autotvm` has that `treadle.tune` lacks, or spells another way."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

from treadle import tune
from treadle.compat import building, devices
from treadle.compat.targets import Target
from treadle.compat.unsupported import refusal
from treadle.runtime.device import Device
from treadle.runtime.module import Module
from treadle.tune import dispatch, settings
from treadle.tune.task import Program, Task

# Scripts listen to this logger, for a line on each trial.
logging.getLogger("treadle.tune").parent = logging.getLogger("autotvm")


class LocalBuilder(settings.LocalBuilder):
    """It builds as `tvm.build` does, so a target may name a processor that this machine is not."""

    def build(self, program: Program, target: Any) -> Module:
        return building.build(*program, target, **self.build_kwargs)


class LocalRunner(settings.LocalRunner):
    """Its default device is the script's, which may be the simulator."""

    def __init__(self, *args: Any, module_loader: None = None, **options: Any) -> None:
        super().__init__(*args, **options)

    def device_for(self, target: Any) -> Device:
        return self.device or devices.device(str(target))


def _as_before_0_5(measure_func: Any = "local", **options: Any) -> Any:
    """One way to measure, and the settings of the builder and the runner as keywords."""
    if measure_func not in ("local", "local-nofork"):
        raise refusal("tvm.autotvm.RPCRunner")
    if options.pop("replay_db", None) is not None:
        raise refusal("tvm.autotvm.database")
    workers = options.pop("parallel_num", options.pop("n_parallel", 1))
    own = {name: options.pop(name) for name in ("build_func", "do_fork") if name in options}
    runner = LocalRunner(**{"number": 1, "repeat": 1, "timeout": 60, **options})
    return tune.measure_option(LocalBuilder(runner.timeout, workers, **own), runner)


@functools.wraps(settings.measure_option)
def measure_option(builder: Any = "local", runner: Any = "local", **options: Any) -> Any:
    if options.keys() - {"client", "machine", "patience"}:
        return _as_before_0_5(**{"measure_func": builder, **options})
    builder = LocalBuilder() if builder == "local" else builder
    return tune.measure_option(builder, LocalRunner() if runner == "local" else runner, **options)


def create(
    task_name: Any = None,
    args: Sequence[Any] = (),
    target: Any = "llvm",
    target_host: Any = None,
    template_key: str | None = None,
    *,
    func_name: Any = None,
    inputs: Any = None,
) -> Task:
    """The task of a template's name, or as before 0.7, of its function."""
    chosen = Target(target, target_host or None)
    return tune.create(task_name or func_name, args, chosen, inputs=inputs)


def tophub_context(target: Any, extra_files: Any = None) -> Any:
    """The logs in `extra_files`. TVM's own are for its schedules, so none is fetched."""
    return tune.apply_history_best(extra_files)


class _GlobalScope:
    in_tuning = False
    cuda_target_arch = None

    @property
    def silent(self) -> bool:
        """Whether a template that was never tuned gives no warning."""
        return dispatch.ROOT.silent

    @silent.setter
    def silent(self, value: bool) -> None:
        dispatch.ROOT.silent = value


GLOBAL_SCOPE = _GlobalScope()
