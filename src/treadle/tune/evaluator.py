"""The request handlers of a worker process, which lower, build, check and time candidates."""

import contextlib
import functools
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.analysis.features import features_of
from treadle.driver import options
from treadle.driver.lower import lower
from treadle.errors import ArgumentError, CheckError, DeviceError, TreadleError, TuningError
from treadle.runtime import registry
from treadle.runtime.backend import DeviceTaken
from treadle.runtime.device import CPU, CUDA, SIMULATOR, Device, backend_of, cpu, require
from treadle.runtime.gpu_module import GpuModule
from treadle.runtime.module import Module
from treadle.runtime.thread_pool import usable_cpus
from treadle.tune import pickling, samples
from treadle.tune.config import ConfigEntity
from treadle.tune.fingerprints import Fingerprint, fingerprint_of
from treadle.tune.inputs import arguments, generated_inputs
from treadle.tune.job import Job, Outcome, Phase
from treadle.tune.locks import machine_lock
from treadle.tune.machines import machine_of
from treadle.tune.reference import CompiledReference, UserReference
from treadle.tune.samples import Comparator, DeviceArguments, Sample
from treadle.tune.settings import LocalRunner
from treadle.tune.space import ConfigSpace
from treadle.tune.task import Program
from treadle.tune.timing import costs_of, one_call
from treadle.tune.trials import MeasureErrorNo

_LONGEST_MESSAGE = 600
# A reference that has hand-written code may run for this many times a candidate's time limit.
_REFERENCE_LIMIT = 10
# Scripts write "no limit" as a vast number, which the system's timer would refuse.
_LONGEST_ALARM = 1e8


class _Failure(Exception):
    """Its arguments are an error number and a message."""


def _set_alarm(seconds: float) -> None:
    """Zero clears it."""
    signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_ALARM))


def _described(error: BaseException) -> str:
    if not isinstance(error, TreadleError):
        return f"{type(error).__name__}: {error}"[:_LONGEST_MESSAGE]
    # With no user code on the stack, the error points at the worker's code, which is no help.
    is_ours = os.path.dirname(error.source.file) == os.path.dirname(__file__)
    return str(error).removeprefix(f"{error.source}: " * is_ours)[:_LONGEST_MESSAGE]


@contextlib.contextmanager
def _failing_as(error_no: MeasureErrorNo, preface: str = "") -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise _Failure(error_no, preface + _described(error)) from error


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _gpu_name(device: Device | None) -> str | None:
    """A name for the GPU that is the same in every process, whichever GPUs each can see."""
    if device is None or device.device_type in (CPU, SIMULATOR):
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "") if device.device_type == CUDA else ""
    numbers = dict(enumerate(filter(None, visible.replace(" ", "").split(","))))
    return f"{device.device_type} {numbers.get(device.device_id, device.device_id)}"


@dataclass
class _Check:
    """The inputs and the expected outputs for the candidates of one signature."""

    sample: Sample
    placed: DeviceArguments
    comparator: Comparator
    # The program that the sample came from. None is the one with each knob at its first value.
    program: Program | None
    is_lenient: bool = False


class Evaluator:
    """Each public method handles a request.

    `notify` reports progress to the tuner, so that it can tell in which phase a worker crashed.
    """

    def __init__(self, notify: Callable[[str, Any], None]) -> None:
        self._notify, self._busy = notify, 0.0
        self._samples: dict[str, Sample] = {}
        self._check: _Check | None = None
        self._gpu: str | None = None

    def answer(self, method: str, args: Sequence[Any]) -> tuple[str, Any]:
        self._busy = 0
        try:
            return "done", getattr(self, method)(*args)
        except _Failure as failure:
            if isinstance(taken := _root_cause(failure), DeviceTaken):
                # The candidate is not at fault, so no log may say that it was tried.
                return "error", (taken.message, taken.hint)
            # A GPU that has faulted refuses all further work of this process.
            must_exit = self._gpu is not None and isinstance(failure.__cause__, DeviceError)
            outcome = Outcome(failure.args[0], failure.args[1], seconds=self._busy)
            return "last" if must_exit else "done", outcome
        except TreadleError as error:
            return "error", (error.message, error.hint)

    @contextlib.contextmanager
    def _phase(
        self, phase: Phase, limit: float | None, is_exclusive: bool = False
    ) -> Iterator[None]:
        """Lock the machine, and then start the time limit. Its signal kills the process."""
        with machine_lock(is_exclusive, self._gpu):
            self._notify("phase", phase)
            start = time.perf_counter()
            _set_alarm(limit or 0)
            try:
                yield
            finally:
                _set_alarm(0)
                self._busy += time.perf_counter() - start

    def start(self, packed: bytes) -> str | None:
        """Load a job, and return the name of the machine that will time it."""
        with machine_lock(False):
            try:
                self._job: Job = pickling.unpack(packed)
            except Exception as error:
                raise TuningError(
                    f"a worker process cannot load the template ({_described(error)})",
                    hint="install what the template imports, wherever workers run",
                ) from None
            for name, function in self._job.functions.items():
                with contextlib.suppress(Exception):
                    registry.register_func(name, pickling.unpack(function), override=True)
            options.defaults.verify, options.defaults.checked = self._job.verifies, False
            self._gpu = _gpu_name(self._job.device)
            return self._job.device and machine_of(require(self._job.device))

    def is_exclusive(self) -> bool:
        """Whether the job's device admits only one process."""
        device = self._job.device
        return device is not None and require(device)._properties.is_exclusive

    @property
    def _runner(self) -> LocalRunner:
        return self._job.runner or LocalRunner()

    def _compiled(self, program: Program, device: Device | None) -> Module:
        with _failing_as(MeasureErrorNo.COMPILE_HOST):
            module = self._job.builder.build(program, self._job.task.target)
        if isinstance(module, GpuModule) and device is not None:
            with _failing_as(MeasureErrorNo.COMPILE_DEVICE):
                module._device_kernels.on(device, backend_of(device))
        return module

    def _built(self, config: Any) -> tuple[Program, Module]:
        with self._phase(Phase.BUILDING, self._job.builder.timeout):
            with _failing_as(MeasureErrorNo.INSTANTIATION_ERROR):
                program = self._job.task.accepted(ConfigEntity.from_json_dict(config))
            self._notify("fingerprint", fingerprint_of(program))
            return program, self._compiled(program, self._job.device)

    @contextlib.contextmanager
    def _reference(self, program: Program) -> Iterator[UserReference | CompiledReference]:
        is_given = self._job.task.template.reference is not None
        is_trusted = is_given or samples.always_terminates(program[1])
        limit = None if is_trusted else self._runner.timeout * _REFERENCE_LIMIT
        on_device = functools.partial(self._compiled, program, self._job.device or cpu())
        with self._phase(Phase.RUNNING, limit):
            yield (
                UserReference(self._job, program)
                if is_given
                else CompiledReference(self._job, program, on_device)
            )

    def _bad_inputs(self, error: TreadleError, program: Program) -> _Failure:
        """The candidate is not at fault, so a resumed search must try it again."""
        self._notify("fingerprint", None)
        advice = "the inputs that were given fail a run-time check of the kernel"
        if names := generated_inputs(self._job.inputs, program[1]):
            advice = (
                f"the kernel fails a run-time check on random values of {', '.join(names)}, so "
                "give valid ones with inputs="
            )
        return _Failure(MeasureErrorNo.RUNTIME_DEVICE, f"{advice}: {_described(error)}")

    def _sample(self, program: Program) -> Sample:
        runner, args = self._runner, program[1]
        avoids_ties = any(len(each.source) > 1 for each in samples.reductions(args))
        with self._reference(program) as reference:
            with _failing_as(MeasureErrorNo.COMPILE_HOST):
                function = lower(*program)._function
            # Retry with positive inputs if a negative one is a bad index, or gives a NaN.
            for is_signed in (True, False):
                values = arguments(self._job.inputs, args, function, is_signed, avoids_ties)
                try:
                    expected = reference.expected(values)
                except (CheckError, ArgumentError) as error:
                    if is_signed:
                        continue
                    raise self._bad_inputs(error, program) from error
                except TuningError:
                    raise
                except TreadleError as error:
                    preface = "the unscheduled program fails, so the template needs a reference=: "
                    raise _Failure(
                        MeasureErrorNo.RUNTIME_DEVICE, preface + _described(error)
                    ) from error
                if all(map(samples.is_finite, expected.values())):
                    break
        rtol = reference.tolerance if runner.rtol is None else runner.rtol
        return Sample(samples.signature(args), values, expected, rtol, runner.atol)

    def _first_program(self) -> Program:
        with (
            self._phase(Phase.BUILDING, self._job.builder.timeout),
            _failing_as(MeasureErrorNo.INSTANTIATION_ERROR),
        ):
            return self._job.task.instantiate(ConfigSpace())

    def first_sample(self) -> Sample:
        """The sample of the program with each knob at its first value."""
        return self._sample(self._first_program())

    def adopt(self, sample: Sample) -> None:
        self._samples = {sample.signature: sample}

    def _check_for(self, program: Program) -> _Check:
        """A candidate whose arguments have other shapes, as for a packed layout, gets its own."""
        signature = samples.signature(program[1])
        if self._check is None or self._check.sample.signature != signature:
            adopted = self._samples.get(signature)
            sample = adopted or self._sample(program)
            with self._phase(Phase.RUNNING, None), _failing_as(MeasureErrorNo.RUNTIME_DEVICE):
                placed = DeviceArguments(sample.arguments, self._job.device or cpu())
                self._check = _Check(
                    sample, placed, Comparator(sample), None if adopted else program
                )
        return self._check

    def _measured(self, program: Program, module: Module, check: _Check, best: float) -> Outcome:
        placed, runner = check.placed, self._runner
        with self._phase(Phase.RUNNING, None, is_exclusive=True):
            with _failing_as(MeasureErrorNo.RUNTIME_DEVICE):
                placed.reset()
                _set_alarm(runner.timeout)
                first = one_call(module, placed.device, placed.arrays)
                _set_alarm(0)
            for at in check.sample.expected:
                if fault := check.comparator.fault(
                    at, program[1][at].name, placed.arrays[at].numpy()
                ):
                    raise _Failure(MeasureErrorNo.WRONG_ANSWER, fault)
            with _failing_as(MeasureErrorNo.RUNTIME_DEVICE):
                asked = 4 * runner.repeat * max(runner.min_repeat_ms, 0) / 1e3
                _set_alarm(runner.timeout + asked)
                costs = costs_of(module, placed.device, placed.arrays, runner, first, best)
                _set_alarm(0)
            time.sleep(runner.cooldown_interval)
        return Outcome(MeasureErrorNo.NO_ERROR, costs=costs, seconds=self._busy)

    def trial(self, config: Any, best: float) -> Outcome:
        program, module = self._built(config)
        check = self._check_for(program)
        try:
            return self._measured(program, module, check, best)
        except _Failure as failure:
            # Only the compiler's reference shows that the inputs are valid.
            is_unproved = self._job.task.template.reference is not None
            if is_unproved and isinstance(cause := failure.__cause__, CheckError | ArgumentError):
                raise self._bad_inputs(cause, program) from cause
            if failure.args[0] != MeasureErrorNo.WRONG_ANSWER or check.is_lenient:
                raise
        # Measuring the rounding error takes several more runs, so it waits for a first mismatch.
        with self._reference(check.program or self._first_program()) as reference:
            check.comparator, check.is_lenient = reference.lenient_comparator(check.sample), True
        return self._measured(program, module, check, best)

    def export(self, config: Any, path: str) -> Outcome:
        """Build a candidate and save it, for a user-defined `Runner`."""
        (_, args), module = self._built(config)
        with self._phase(Phase.BUILDING, None), _failing_as(MeasureErrorNo.COMPILE_HOST):
            module.export_library(path)
        shapes = [[getattr(n, "value", str(n)) for n in getattr(x, "shape", ())] for x in args]
        info = tuple((tuple(shape), str(x.dtype)) for shape, x in zip(shapes, args, strict=True))
        return Outcome(MeasureErrorNo.NO_ERROR, seconds=self._busy, arg_info=info)

    def fingerprints(self, configs: Sequence[Any]) -> list[Fingerprint | None]:
        found = []
        with self._phase(Phase.BUILDING, None):
            for config in configs:
                _set_alarm(self._job.builder.timeout)
                found.append(self._job.task.fingerprint(ConfigEntity.from_json_dict(config)))
        return found

    def features(self, candidates: Sequence[tuple[Any, Any]]) -> list[Any]:
        """The cost model's features for each (arguments, configuration), or None if refused."""
        found: list[Any] = []
        for args, config in candidates:
            task = self._job.task if args is None else self._job.task.with_args(args)
            found.append(None)
            limit = self._job.builder.timeout
            with self._phase(Phase.BUILDING, limit), contextlib.suppress(Exception, SystemExit):
                program = task.accepted(ConfigEntity.from_json_dict(config))
                machine = task.target.processor.capacities(1, usable_cpus())
                found[-1] = features_of(lower(*program)._function, machine)
        return found
