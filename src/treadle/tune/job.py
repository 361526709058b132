"""The messages between a tuner and its workers: the job, and the outcome of each request."""

import contextlib
import copy
import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.driver import options
from treadle.errors import TuningError
from treadle.runtime import registry
from treadle.runtime.device import Device
from treadle.tune import pickling
from treadle.tune.fingerprints import Fingerprint
from treadle.tune.inputs import Given, portable
from treadle.tune.settings import LocalBuilder, LocalRunner, MeasureOption, Runner
from treadle.tune.task import Task
from treadle.tune.trials import MeasureErrorNo


class Phase(enum.StrEnum):
    STARTING = "starting"
    BUILDING = "building"
    RUNNING = "running"


class Outcome(NamedTuple):
    error_no: MeasureErrorNo
    message: str = ""
    costs: tuple[float, ...] = ()
    # The time that the worker spent, less its waits for locks.
    seconds: float = 0
    arg_info: tuple[tuple[Any, str], ...] | None = None
    fingerprint: Fingerprint | None = None


@dataclass(frozen=True)
class Job:
    task: Task
    inputs: Given
    builder: LocalBuilder
    # None if nothing is to be run.
    runner: LocalRunner | None
    device: Device | None
    verifies: bool
    # The functions from `register_func`, each pickled separately.
    functions: dict[str, bytes]


def packed_job(task: Task, option: MeasureOption, runs: bool) -> bytes:
    template, runner, task = task.template, option["runner"], copy.copy(task)
    builder, timer, given = copy.copy(option["builder"]), None, None
    if isinstance(runner, Runner):
        builder.build_kwargs = runner.get_build_kwargs() | builder.build_kwargs
    if runs and isinstance(runner, LocalRunner):
        sources = runner.ref_input, task.inputs, template.inputs
        given = next((each for each in sources if each is not None), None)
        given = given(*task.args) if callable(given) else given
        timer = copy.copy(runner)
        timer.ref_input = None
    task.inputs, task.template = None, copy.copy(template)
    task.template.inputs = None
    functions = {}
    for name, function in registry.registered().items():
        with contextlib.suppress(TuningError):  # Skip one that cannot be pickled: most are unused.
            functions[name] = pickling.pack(function, template)
    device = None if timer is None else timer.device_for(task.target)
    verifies = options.defaults.verify
    job = Job(task, portable(given), builder, timer, device, verifies, functions)
    return pickling.pack(job, template)
