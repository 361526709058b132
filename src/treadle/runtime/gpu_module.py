"""Modules whose kernels run on a GPU or the simulator."""

from collections.abc import Sequence
from typing import Any

from treadle.codegen.device_code import DeviceCode
from treadle.codegen.llvm.entry import CompiledModule, EntryPoint
from treadle.errors import ArgumentError, warn
from treadle.runtime.backend import Backend, Memory
from treadle.runtime.benchmark import BenchmarkResult, Timing, seconds_to
from treadle.runtime.device import CPU, SIMULATOR, Device, backend_of
from treadle.runtime.device_module import DeviceModule
from treadle.runtime.execution_engine import LoadedCode
from treadle.runtime.gpu_arguments import GpuArguments, devices_for
from treadle.runtime.host_call import call_host
from treadle.runtime.kernel import Kernel
from treadle.runtime.launches import LoadedKernels
from treadle.runtime.libraries import call_untraced
from treadle.runtime.module import Module
from treadle.runtime.reports import Report, raise_failures

_SIMULATED = "the simulator ran the kernel once, and its time means nothing"


class GpuKernel(Kernel):
    """A call returns once its launches are queued, on the device that its arrays are on."""

    def __init__(
        self, compiled: CompiledModule, entry: EntryPoint, code: LoadedCode, kernels: LoadedKernels
    ) -> None:
        super().__init__(compiled, entry, code)
        self._address, self._kernels = code.address(entry.symbol), kernels
        self._target_kind = kernels.code.target.kind.name
        self._python_calls = entry.python_calls
        self._reports: dict[Backend, Report] = {}
        self._can_run = not self._processor.missing_on_host

    def __call__(self, *args: Any) -> None:
        call_untraced(self._convert_and_run, args)

    def _convert_and_run(self, args: Sequence[Any]) -> None:
        with GpuArguments(self.name, self._parameters, args, self._target_kind) as arguments:
            self._run(arguments)
        if arguments.waits:
            raise_failures(arguments.backend)

    def _run(self, arguments: GpuArguments) -> None:
        if not self._can_run:
            self._refuse_to_run()
        backend = arguments.backend
        kernels = self._kernels.on(arguments.device, backend)

        def report(first_status: int) -> Memory:
            if backend not in self._reports:
                made = Report(backend, self.name, self._failures[first_status - 1 :])
                self._reports.setdefault(backend, made)
            # We cannot see PyTorch synchronise, so each call also raises a failure known by then.
            self._reports[backend].raise_if_known()
            return self._reports[backend].memory

        try:
            failure = call_host(self._address, arguments, kernels, self._python_calls, report)
        finally:
            if backend in self._reports:
                self._reports[backend].expect()
        if failure is not None:
            raise arguments.error(self._failures[failure[0] - 1], failure[1])

    def _check_device(self, device: Device) -> None:
        if device.device_type == CPU or backend_of(device).target_kind != self._target_kind:
            raise ArgumentError(
                f"{self.name} was built for {self._target_kind}, so it cannot be timed on {device}",
                hint=f"use {devices_for(self._target_kind)}",
            )

    def _benchmark(self, args: Sequence[Any], device: Device, timing: Timing) -> BenchmarkResult:
        with GpuArguments(self.name, self._parameters, args, self._target_kind) as arguments:
            return self._measure(arguments, device, timing)

    def _measure(self, arguments: GpuArguments, device: Device, timing: Timing) -> BenchmarkResult:
        if arguments.device != device:
            raise ArgumentError(
                f"time_evaluator was given {device}, but the arguments of {self.name} are on "
                f"{arguments.device}",
                hint=f"give it treadle.{arguments.device}, or move the arrays",
            )

        def run(number: int) -> None:
            for _ in range(number):
                self._run(arguments)
            device.sync()

        if device.device_type != SIMULATOR:
            run(1)
            return timing.measure(run)
        seconds = seconds_to(run, 1)
        warn(_SIMULATED, hint="time it on a GPU, as treadle.cuda()")
        return BenchmarkResult((seconds,) * timing.repeat, _SIMULATED)


class GpuModule(Module):
    """The host code, with the device's code as `imported_modules[0]`."""

    def __init__(self, compiled: CompiledModule, code: DeviceCode) -> None:
        self._device_kernels = LoadedKernels(code)
        super().__init__(compiled)
        self._parts = [(compiled, code)]
        self.imported_modules.append(DeviceModule(code))

    def _new_kernel(self, compiled: CompiledModule, entry: EntryPoint, code: LoadedCode) -> Kernel:
        return GpuKernel(compiled, entry, code, self._device_kernels)
