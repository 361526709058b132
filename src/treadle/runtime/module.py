"""Built modules, and the kernels in them."""

from __future__ import annotations

import math
import numbers
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.codegen.llvm.entry import CompiledModule, EntryPoint
from treadle.errors import ArgumentError, InternalError, TargetError, TreadleError
from treadle.runtime import thread_pool
from treadle.runtime.arguments import Arguments
from treadle.runtime.device import Device, require
from treadle.runtime.fast_call import BAD_THREAD_COUNT, NEEDS_CONVERSION, NativeCall, native_call
from treadle.runtime.jit import LoadedCode


@dataclass(frozen=True)
class BenchmarkResult:
    """Seconds per call: one figure for each repeat."""

    results: tuple[float, ...]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.results)

    @property
    def median(self) -> float:
        return statistics.median(self.results)

    @property
    def min(self) -> float:
        return min(self.results)

    @property
    def max(self) -> float:
        return max(self.results)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.results)

    def __str__(self) -> str:
        names = ("mean", "median", "min", "max", "std")
        return ", ".join(f"{name} {getattr(self, name) * 1e3:.4g} ms" for name in names)


class Kernel:
    """A compiled function. Call it with the arguments that it was built with, outputs included."""

    def __init__(self, compiled: CompiledModule, entry: EntryPoint, code: LoadedCode) -> None:
        self.name, self._parameters = entry.name, entry.parameters
        self._failures, self._code = compiled.failures, code
        self._processor = compiled.code.processor
        configure = thread_pool.symbols()["treadle_pool_configure"] if entry.is_parallel else 0
        self._native: NativeCall = native_call(
            code.address(entry.symbol), entry.parameters, configure
        )
        self._takes_scalars = any(each.shape is None for each in entry.parameters)
        if self._processor.missing_on_host:
            self._native = self._refuse_to_run

    def _refuse_to_run(self, *_: object) -> None:
        raise TargetError(
            f"{self.name} was built for {self._processor.name}, and this machine lacks "
            f"{', '.join(self._processor.missing_on_host)}",
            hint='build for "llvm", which means this machine',
        )

    def __call__(self, *args: Any) -> None:
        # The native call takes a scalar as an array, so only `Arguments` may decide what is one.
        failure = (NEEDS_CONVERSION, 0) if self._takes_scalars else self._native(*args)
        if failure is None:
            return
        if failure[0] != NEEDS_CONVERSION:
            raise self._error(Arguments(self.name, self._parameters, args), *failure)
        self._run(args).write_back()

    def _run(self, args: Sequence[Any]) -> Arguments:
        arguments = Arguments(self.name, self._parameters, args)
        failure = self._native(*arguments.arrays)
        if failure is not None and failure[0] == NEEDS_CONVERSION:
            arguments.separate()
            failure = self._native(*arguments.arrays)
        if failure is not None:
            raise self._error(arguments, *failure)
        return arguments

    def _error(self, arguments: Arguments, status: int, detail: int) -> Exception:
        if status == BAD_THREAD_COUNT:
            return TreadleError(
                "TREADLE_NUM_THREADS must be a whole number of at least 1, not "
                f"{os.environ.get('TREADLE_NUM_THREADS')!r}",
                hint="unset it to use every CPU that this process may run on",
            )
        if status == NEEDS_CONVERSION:
            return InternalError(f"{self.name} refused arguments that were already converted")
        return arguments.error(self._failures[status - 1], detail)

    def _benchmark(
        self, args: Sequence[Any], number: int, repeat: int, least_seconds: float
    ) -> BenchmarkResult:
        arguments = self._run(args)
        results: list[float] = []
        while len(results) < repeat:
            start = time.perf_counter()
            for _ in range(number):
                if failure := self._native(*arguments.arrays):
                    raise self._error(arguments, *failure)
            elapsed = time.perf_counter() - start
            if elapsed >= least_seconds:
                results.append(elapsed / number)
            else:
                number = math.ceil(number * 1.2 * least_seconds / max(elapsed, 1e-7))
        arguments.write_back()
        return BenchmarkResult(tuple(results))

    def __repr__(self) -> str:
        return f"<treadle kernel {self.name}({', '.join(p.name for p in self._parameters)})>"


class Module:
    """What `treadle.build` returns. Calling it calls its first kernel."""

    entry_name = "__tvm_main__"
    type_key = "llvm"

    def __init__(self, compiled: CompiledModule) -> None:
        self._code = compiled.code
        is_parallel = any(entry.is_parallel for entry in compiled.entries)
        symbols = [entry.symbol for entry in compiled.entries]
        loaded = LoadedCode(
            self._code.object_file, symbols, thread_pool.symbols() if is_parallel else {}
        )
        self._kernels = {entry.name: Kernel(compiled, entry, loaded) for entry in compiled.entries}
        self._entry = self._kernels[compiled.entries[0].name]
        self.imported_modules: list[Module] = []

    def __call__(self, *args: Any) -> None:
        self._entry(*args)

    def get_function(self, name: str) -> Kernel:
        if name not in self._kernels and name != self.entry_name:
            raise ArgumentError(
                f"this module has no function {name!r}", hint=f"it has {', '.join(self._kernels)}"
            )
        return self._kernels.get(name, self._entry)

    __getitem__ = get_function

    def get_source(self, fmt: str = "") -> str:
        """The optimised LLVM IR ("ll", the default) or the assembly ("asm")."""
        if fmt not in ("", "ll", "asm", "s"):
            raise ArgumentError(f"unknown source format {fmt!r}", hint='use "ll" or "asm"')
        return self._code.optimised_ir if fmt in ("", "ll") else self._code.assembly()

    def time_evaluator(
        self,
        func_name: str,
        dev: Device,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
    ) -> Callable[..., BenchmarkResult]:
        """A function that takes the kernel's arguments, runs it once to warm up, and times it.

        Each repeat makes `number` calls, or as many more as it takes to last `min_repeat_ms`.
        """
        kernel = self.get_function(func_name)
        require(dev)
        for name, count in (("number", number), ("repeat", repeat)):
            if not hasattr(count, "__index__") or count < 1:
                raise ArgumentError(f"{name} must be a whole number of at least 1, not {count!r}")
        if not isinstance(min_repeat_ms, numbers.Real) or not math.isfinite(min_repeat_ms):
            raise ArgumentError(f"min_repeat_ms must be a number, not {min_repeat_ms!r}")
        return lambda *args: kernel._benchmark(args, number, repeat, min_repeat_ms / 1e3)

    def __repr__(self) -> str:
        return f"<treadle module with {', '.join(self._kernels)}>"
