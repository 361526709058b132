"""Modules whose kernels run on a GPU or the simulator."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.codegen.device_code import DeviceCode
from treadle.codegen.llvm.entry import CompiledModule, EntryPoint
from treadle.errors import ArgumentError, warn
from treadle.forking import safe_lock
from treadle.runtime import fast_call
from treadle.runtime.backend import Backend
from treadle.runtime.benchmark import BenchmarkResult, Timing
from treadle.runtime.cuda_backend import CudaBackend
from treadle.runtime.cuda_launch import Binding, Caller, CudaLauncher
from treadle.runtime.cuda_launch_code import DRIVER_FAILED
from treadle.runtime.cuda_timing import GraphStopwatch
from treadle.runtime.device import CPU, SIMULATOR, Device, backend_of
from treadle.runtime.device_module import DeviceModule
from treadle.runtime.execution_engine import LoadedCode
from treadle.runtime.gpu_arguments import GpuArguments, devices_for
from treadle.runtime.host_call import Outcome, call_host
from treadle.runtime.kernel import Kernel
from treadle.runtime.launches import LoadedKernel, LoadedKernels
from treadle.runtime.module import Module
from treadle.runtime.reports import Report, raise_failures

_SIMULATED = "the simulator ran the kernel once, and its time means nothing"
_WITH_HOST = "this includes the time in which the GPU waited for the host"
_adding = safe_lock()


class _OnDevice(NamedTuple):
    """What one function has on one device."""

    kernels: Sequence[LoadedKernel]
    report: Report | None
    # None where the host code's device table is Python's.
    binding: Binding | None


def _decline(*_: Any) -> Outcome:
    return fast_call.NEEDS_CONVERSION, b""


class GpuKernel(Kernel):
    """A call returns once its launches are queued, on the device that its arrays are on."""

    def __init__(
        self, compiled: CompiledModule, entry: EntryPoint, code: LoadedCode, kernels: LoadedKernels
    ) -> None:
        super().__init__(compiled, entry, code)
        self._address, self._kernels = code.address(entry.symbol), kernels
        self._target_kind = kernels.code.target.kind.name
        self._python_calls, self._defers_checks = entry.python_calls, entry.defers_checks
        self._devices: dict[Backend, _OnDevice] = {}
        # There is a fast path once the function is on a CUDA GPU.
        self._caller: Caller | None = None
        self._native = _decline

    def _load(self, device: Device) -> _OnDevice:
        backend = backend_of(device)
        if (loaded := self._devices.get(backend)) is not None:
            return loaded
        if self._processor.missing_on_host:
            self._refuse_to_run()
        kernels, binding = self._kernels.on(device, backend), None
        report = Report(backend, self, self.name, self._failures) if self._defers_checks else None
        if isinstance(backend, CudaBackend) and backend.has_pools and not self._python_calls:
            launchers = [e.launcher for e in kernels if isinstance(e.launcher, CudaLauncher)]
            binding = Binding(backend.native, self._address, launchers, report)
        with _adding:
            loaded = self._devices.setdefault(backend, _OnDevice(kernels, report, binding))
            if loaded.binding is not None:
                if self._caller is None:
                    self._caller = Caller(fast_call.WORK_STREAM_SLOT)
                    self._native = fast_call.cuda_call(self._caller.address, self._parameters)
                self._caller.add(device.device_id, loaded.binding)
        return loaded

    def _recover(self, args: Sequence[Any], failure: tuple[int, bytes]) -> None:
        fast_call.notice_pytorch()
        with GpuArguments(self.name, self._parameters, args, self._target_kind) as arguments:
            if failure[0] != fast_call.NEEDS_CONVERSION:
                self._raise(arguments, failure)
            self._run(arguments)
        if arguments.waits:
            raise_failures(arguments.backend)

    def _run(self, arguments: GpuArguments) -> None:
        backend = arguments.backend
        kernels, report, binding = self._load(arguments.device)
        if report is not None:
            # We cannot see PyTorch synchronise, so each call also raises a failure known by then.
            report.raise_if_known()
        backend.keep_for_graph([self, *arguments.lasting])
        try:
            if not isinstance(backend, CudaBackend):
                failure = call_host(self._address, arguments, kernels, self._python_calls, report)
            elif binding is not None:
                failure = binding.run(arguments.tensors, backend.streams.current)
            else:
                with backend.native.calling_python():
                    calls = self._python_calls
                    failure = call_host(self._address, arguments, kernels, calls, report)
        finally:
            if report is not None:
                report.expect()
        self._raise(arguments, failure)

    def _raise(self, arguments: GpuArguments, failure: Outcome) -> None:
        if failure is None:
            return
        status, detail = failure
        if status != DRIVER_FAILED:
            raise arguments.error(self._failures[status - 1], detail)
        kernels, _, binding = self._load(arguments.device)
        assert binding is not None
        error, launch = binding.failure(detail)
        if launch is not None:
            # The driver refuses a launch that is too large, but does not say which limit it breaks.
            kernels[launch[0]].check(launch[1])
        raise error

    def _check_device(self, device: Device) -> None:
        if device.device_type == CPU or backend_of(device).target_kind != self._target_kind:
            raise ArgumentError(
                f"{self.name} was built for {self._target_kind}, so it cannot be timed on {device}",
                hint=f"use {devices_for(self._target_kind)}",
            )

    def _benchmark(self, args: Sequence[Any], device: Device, timing: Timing) -> BenchmarkResult:
        with GpuArguments(self.name, self._parameters, args, self._target_kind) as arguments:
            if arguments.device != device:
                raise ArgumentError(
                    f"time_evaluator was given {device}, but the arguments of {self.name} are on "
                    f"{arguments.device}",
                    hint=f"give it treadle.{arguments.device}, or move the arrays",
                )
            start = time.perf_counter()
            self._run(arguments)
            device.sync()
            if device.device_type == SIMULATOR:
                warn(_SIMULATED, hint="time it on a GPU, as treadle.cuda()")
                return BenchmarkResult((time.perf_counter() - start,) * timing.repeat, _SIMULATED)
            result = self._measure(arguments, timing)
            device.sync()
            return result

    def _measure(self, arguments: GpuArguments, timing: Timing) -> BenchmarkResult:
        backend, binding = arguments.backend, self._load(arguments.device).binding
        is_cuda = isinstance(backend, CudaBackend)
        if isinstance(backend, CudaBackend) and binding is not None and not binding.waits:
            with contextlib.ExitStack() as cleanup:
                stopwatch = GraphStopwatch(
                    backend.context,
                    backend.streams.current,
                    cleanup,
                    lambda stream: self._raise(arguments, binding.run(arguments.tensors, stream)),
                )
                return timing.measure(stopwatch.seconds)

        def call(number: int) -> None:
            for _ in range(number):
                self._run(arguments)

        def run(number: int) -> float | None:
            if self._python_calls:
                # What such a function does on the host is a part of the work.
                call(number)
                backend.sync()
                return None
            return backend.seconds_of(lambda: call(number))

        return timing.measure(run, _WITH_HOST * bool(is_cuda or self._python_calls))


class GpuModule(Module):
    """The host code, with the device's code as `imported_modules[0]`."""

    def __init__(self, compiled: CompiledModule, code: DeviceCode) -> None:
        self._device_kernels = LoadedKernels(code)
        super().__init__(compiled)
        self._parts = [(compiled, code)]
        self.imported_modules.append(DeviceModule(code))

    def _new_kernel(self, compiled: CompiledModule, entry: EntryPoint, code: LoadedCode) -> Kernel:
        return GpuKernel(compiled, entry, code, self._device_kernels)
