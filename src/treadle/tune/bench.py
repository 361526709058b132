"""What a worker process does: it lowers, builds, checks and times candidates."""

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
from treadle.runtime.device import CPU, CUDA, SIMULATOR, Device, backend_of, cpu, require
from treadle.runtime.gpu_module import GpuModule
from treadle.runtime.module import Module
from treadle.runtime.thread_pool import usable_cpus
from treadle.tune import pickling, samples
from treadle.tune.config import ConfigEntity
from treadle.tune.fingerprints import Fingerprint, fingerprint_of
from treadle.tune.inputs import arguments, made_up
from treadle.tune.job import Job, Outcome, Phase
from treadle.tune.locks import turn
from treadle.tune.machines import machine_of
from treadle.tune.reference import ByCompiler, ByHand
from treadle.tune.samples import Judge, Sample, Stand
from treadle.tune.settings import LocalRunner
from treadle.tune.space import ConfigSpace
from treadle.tune.task import Program
from treadle.tune.timing import costs_of, one_call
from treadle.tune.trials import MeasureErrorNo

_LONGEST_MESSAGE = 600
# The unscheduled form of hand-written code may take this many times a candidate's limit.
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
    # With no line of the user's to blame, it names the worker's own.
    is_ours = os.path.dirname(error.source.file) == os.path.dirname(__file__)
    return str(error).removeprefix(f"{error.source}: " * is_ours)[:_LONGEST_MESSAGE]


@contextlib.contextmanager
def _failing_as(error_no: MeasureErrorNo, preface: str = "") -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise _Failure(error_no, preface + _described(error)) from error


def _card_name(device: Device | None) -> str | None:
    """The same in every process, whichever cards each can see."""
    if device is None or device.device_type in (CPU, SIMULATOR):
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "") if device.device_type == CUDA else ""
    numbers = dict(enumerate(filter(None, visible.replace(" ", "").split(","))))
    return f"{device.device_type} {numbers.get(device.device_id, device.device_id)}"


@dataclass
class _Check:
    """What the candidates of one signature run on, and are judged by."""

    sample: Sample
    stand: Stand
    judge: Judge
    # That of the sample. None stands for the one that the knobs' first values declare.
    program: Program | None
    is_lenient: bool = False


class Bench:
    """Each public method answers a request. `tell` lets the tuner know what a death would mean."""

    def __init__(self, tell: Callable[[str, Any], None]) -> None:
        self._tell, self._busy = tell, 0.0
        self._samples: dict[str, Sample] = {}
        self._check: _Check | None = None
        self._card: str | None = None

    def answer(self, method: str, args: Sequence[Any]) -> tuple[str, Any]:
        self._busy = 0
        try:
            return "done", getattr(self, method)(*args)
        except _Failure as failure:
            # A card that has faulted refuses all further work of this process.
            is_spent = self._card is not None and isinstance(failure.__cause__, DeviceError)
            outcome = Outcome(failure.args[0], failure.args[1], seconds=self._busy)
            return "last" if is_spent else "done", outcome
        except TreadleError as error:
            return "error", (error.message, error.hint)

    @contextlib.contextmanager
    def _turn(self, phase: Phase, limit: float | None, is_alone: bool = False) -> Iterator[None]:
        """The limit starts after the wait. Its signal ends the process, whatever that is doing."""
        with turn(is_alone, self._card):
            self._tell("phase", phase)
            start = time.perf_counter()
            _set_alarm(limit or 0)
            try:
                yield
            finally:
                _set_alarm(0)
                self._busy += time.perf_counter() - start

    def start(self, packed: bytes) -> str | None:
        """Take on a job, and name the machine that will time it."""
        with turn(False):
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
            self._card = _card_name(self._job.device)
            return self._job.device and machine_of(require(self._job.device))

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
        with self._turn(Phase.BUILDING, self._job.builder.timeout):
            with _failing_as(MeasureErrorNo.INSTANTIATION_ERROR):
                program = self._job.task.accepted(ConfigEntity.from_json_dict(config))
            self._tell("fingerprint", fingerprint_of(program))
            return program, self._compiled(program, self._job.device)

    @contextlib.contextmanager
    def _referring(self, program: Program) -> Iterator[ByHand | ByCompiler]:
        is_by_hand = self._job.task.template.reference is not None
        is_trusted = is_by_hand or samples.always_ends(program[1])
        limit = None if is_trusted else self._runner.timeout * _REFERENCE_LIMIT
        on_device = functools.partial(self._compiled, program, self._job.device or cpu())
        with self._turn(Phase.RUNNING, limit):
            yield (
                ByHand(self._job, program)
                if is_by_hand
                else ByCompiler(self._job, program, on_device)
            )

    def _bad_inputs(self, error: TreadleError, program: Program) -> _Failure:
        """The candidate is not at fault, so a search that resumes is to try it again."""
        self._tell("fingerprint", None)
        advice = "the inputs that were given fail a run-time test of the kernel"
        if names := made_up(self._job.inputs, program[1]):
            advice = (
                f"the kernel fails a run-time test on random values of {', '.join(names)}, so "
                "give valid ones with inputs="
            )
        return _Failure(MeasureErrorNo.RUNTIME_DEVICE, f"{advice}: {_described(error)}")

    def _sample(self, program: Program) -> Sample:
        runner, args = self._runner, program[1]
        avoids_ties = any(len(each.source) > 1 for each in samples.reductions(args))
        with self._referring(program) as reference:
            with _failing_as(MeasureErrorNo.COMPILE_HOST):
                function = lower(*program)._function
            # A negative number is no index, and its logarithm would leave nothing to compare.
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
            self._turn(Phase.BUILDING, self._job.builder.timeout),
            _failing_as(MeasureErrorNo.INSTANTIATION_ERROR),
        ):
            return self._job.task.instantiate(ConfigSpace())

    def first_sample(self) -> Sample:
        """That of the program that the knobs' first values declare."""
        return self._sample(self._first_program())

    def adopt(self, sample: Sample) -> None:
        self._samples = {sample.signature: sample}

    def _check_for(self, program: Program) -> _Check:
        """A candidate whose arguments have other shapes, as for a packed layout, has its own."""
        signature = samples.signature(program[1])
        if self._check is None or self._check.sample.signature != signature:
            adopted = self._samples.get(signature)
            sample = adopted or self._sample(program)
            with self._turn(Phase.RUNNING, None), _failing_as(MeasureErrorNo.RUNTIME_DEVICE):
                stand = Stand(sample.arguments, self._job.device or cpu())
                self._check = _Check(sample, stand, Judge(sample), None if adopted else program)
        return self._check

    def _measured(self, program: Program, module: Module, check: _Check, best: float) -> Outcome:
        stand, runner = check.stand, self._runner
        with self._turn(Phase.RUNNING, None, is_alone=True):
            with _failing_as(MeasureErrorNo.RUNTIME_DEVICE):
                stand.reset()
                _set_alarm(runner.timeout)
                first = one_call(module, stand.device, stand.arrays)
                _set_alarm(0)
            for at in check.sample.expected:
                if fault := check.judge.fault(at, program[1][at].name, stand.arrays[at].numpy()):
                    raise _Failure(MeasureErrorNo.WRONG_ANSWER, fault)
            with _failing_as(MeasureErrorNo.RUNTIME_DEVICE):
                asked = 4 * runner.repeat * max(runner.min_repeat_ms, 0) / 1e3
                _set_alarm(runner.timeout + asked)
                costs = costs_of(module, stand.device, stand.arrays, runner, first, best)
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
        # Finding how far rounding can go takes several more runs, so it waits until it matters.
        with self._referring(check.program or self._first_program()) as reference:
            check.judge, check.is_lenient = reference.lenient_judge(check.sample), True
        return self._measured(program, module, check, best)

    def export(self, config: Any, path: str) -> Outcome:
        """Build a candidate for a runner of the user's own."""
        (_, args), module = self._built(config)
        with self._turn(Phase.BUILDING, None), _failing_as(MeasureErrorNo.COMPILE_HOST):
            module.export_library(path)
        shapes = [[getattr(n, "value", str(n)) for n in getattr(x, "shape", ())] for x in args]
        info = tuple((tuple(shape), str(x.dtype)) for shape, x in zip(shapes, args, strict=True))
        return Outcome(MeasureErrorNo.NO_ERROR, seconds=self._busy, arg_info=info)

    def fingerprints(self, configs: Sequence[Any]) -> list[Fingerprint | None]:
        found = []
        with self._turn(Phase.BUILDING, None):
            for config in configs:
                _set_alarm(self._job.builder.timeout)
                found.append(self._job.task.fingerprint(ConfigEntity.from_json_dict(config)))
        return found

    def features(self, candidates: Sequence[tuple[Any, Any]]) -> list[Any]:
        """For each pair of a template's arguments and a configuration. None if it is refused."""
        found: list[Any] = []
        for args, config in candidates:
            task = self._job.task if args is None else self._job.task.with_args(args)
            found.append(None)
            limit = self._job.builder.timeout
            with self._turn(Phase.BUILDING, limit), contextlib.suppress(Exception, SystemExit):
                program = task.accepted(ConfigEntity.from_json_dict(config))
                machine = task.target.processor.capacities(1, usable_cpus())
                found[-1] = features_of(lower(*program)._function, machine)
        return found
