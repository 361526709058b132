"""Compiled functions, and calling those that run on the CPU."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn, Self

from treadle.codegen.llvm.entry import CompiledModule, EntryPoint
from treadle.errors import ArgumentError, InternalError, TargetError, TreadleError
from treadle.runtime import ask_python, thread_pool
from treadle.runtime.arguments import CpuArguments
from treadle.runtime.benchmark import BenchmarkResult, Timing
from treadle.runtime.device import CPU, Device
from treadle.runtime.execution_engine import LoadedCode
from treadle.runtime.fast_call import (
    BAD_THREAD_COUNT,
    NEEDS_CONVERSION,
    NativeCall,
    native_call,
    notice_pytorch,
)
from treadle.runtime.libraries import call_untraced


class Kernel(ABC):
    """A compiled function. Call it with the arguments that it was built with, outputs included."""

    # The fast path. It returns None if it has run the kernel.
    _native: NativeCall

    def __init__(self, compiled: CompiledModule, entry: EntryPoint, code: LoadedCode) -> None:
        self.name, self._parameters = entry.name, entry.parameters
        self._failures, self._code = compiled.failures, code
        self._processor = compiled.code.processor

    def __call__(self, *args: Any) -> None:
        if (failure := self._native(*args)) is not None:
            call_untraced(self._recover, args, failure)

    @abstractmethod
    def _recover(self, args: Sequence[Any], failure: tuple[int, bytes]) -> None:
        """Convert the arguments that the native call has declined, or raise its failure."""

    @abstractmethod
    def _check_device(self, device: Device) -> None:
        """Refuse a kind of device that the kernel cannot run on."""

    @abstractmethod
    def _benchmark(self, args: Sequence[Any], device: Device, timing: Timing) -> BenchmarkResult:
        """Warm up, and then time calls that really write the outputs."""

    def _refuse_to_run(self, *_: object) -> None:
        raise TargetError(
            f"{self.name} was built for {self._processor.name}, and this machine lacks "
            f"{', '.join(self._processor.missing_on_host)}",
            hint='build for "llvm", which means this machine',
        )

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            f"{self.name} is machine code in this process, so it cannot be pickled",
            hint="write its module with export_library, and read that with load_module",
        )

    def __repr__(self) -> str:
        return f"<treadle kernel {self.name}({', '.join(p.name for p in self._parameters)})>"


class CpuKernel(Kernel):
    def __init__(self, compiled: CompiledModule, entry: EntryPoint, code: LoadedCode) -> None:
        super().__init__(compiled, entry, code)
        configure = thread_pool.symbols()["treadle_pool_configure"] if entry.is_parallel else 0
        taken = entry.parameters + [ask_python.CONTEXT_PARAMETER] * bool(entry.python_calls)

        def wrapped(checks_overlaps: bool) -> NativeCall:
            if self._processor.missing_on_host:
                return self._refuse_to_run
            native = native_call(code.address(entry.symbol), taken, configure, checks_overlaps)
            return ask_python.with_callbacks(native, entry) if entry.python_calls else native

        # The second is for arguments that `CpuArguments.separate` has been through.
        self._native, self._separated = wrapped(True), wrapped(False)

    def _recover(self, args: Sequence[Any], failure: tuple[int, bytes]) -> None:
        if failure[0] != NEEDS_CONVERSION:
            raise self._error(CpuArguments(self.name, self._parameters, args), *failure)
        notice_pytorch()
        self._run(args).write_back()

    def _run(self, args: Sequence[Any]) -> CpuArguments:
        arguments = CpuArguments(self.name, self._parameters, args)
        failure = self._native(*arguments.arrays)
        if failure is not None and failure[0] == NEEDS_CONVERSION:
            arguments.separate()
            failure = self._separated(*arguments.arrays)
        if failure is not None:
            raise self._error(arguments, *failure)
        return arguments

    def _error(self, arguments: CpuArguments, status: int, detail: bytes) -> Exception:
        if status == BAD_THREAD_COUNT:
            return TreadleError(
                "TREADLE_NUM_THREADS must be a whole number of at least 1, not "
                f"{os.environ.get('TREADLE_NUM_THREADS')!r}",
                hint="unset it to use every CPU that this process may run on",
            )
        if status == NEEDS_CONVERSION:
            return InternalError(f"{self.name} refused arguments that were already converted")
        error = arguments.error(self._failures[status - 1], detail)
        if not isinstance(error, ArgumentError):
            arguments.mark_written()
        return error

    def _check_device(self, device: Device) -> None:
        if device.device_type != CPU:
            raise ArgumentError(
                f"{self.name} was built for the CPU, so it cannot be timed on {device}",
                hint="use treadle.cpu()",
            )

    def _benchmark(self, args: Sequence[Any], device: Device, timing: Timing) -> BenchmarkResult:
        arguments = self._run(args)

        def run(number: int) -> None:
            for _ in range(number):
                if failure := self._separated(*arguments.arrays):
                    raise self._error(arguments, *failure)

        result = timing.measure(run)
        arguments.write_back()
        return result
