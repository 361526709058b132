"""Built modules."""

from collections.abc import Callable
from typing import Any

from treadle.codegen.llvm.entry import CompiledModule, EntryPoint
from treadle.errors import ArgumentError, TargetError
from treadle.runtime import ask_python, files, thread_pool
from treadle.runtime.benchmark import BenchmarkResult, Timing
from treadle.runtime.device import Device, require
from treadle.runtime.device_module import DeviceModule
from treadle.runtime.jit import LoadedCode, compiler_routines
from treadle.runtime.kernel import CpuKernel, Kernel


class Module:
    """What `treadle.build` returns. Calling it calls its first kernel."""

    entry_name = "__tvm_main__"
    type_key = "llvm"

    def __init__(self, compiled: CompiledModule) -> None:
        self._code = compiled.code
        loaded = self._load(compiled)
        self._kernels = {
            entry.name: self._new_kernel(compiled, entry, loaded) for entry in compiled.entries
        }
        self._entry = self._kernels[compiled.entries[0].name]
        self.imported_modules: list[DeviceModule] = []

    def _load(self, compiled: CompiledModule) -> LoadedCode:
        entries, code, imports = compiled.entries, compiled.code, {}
        if any(entry.is_parallel for entry in entries):
            imports.update(thread_pool.symbols())
        if any(entry.python_calls for entry in entries):
            imports.update(ask_python.symbols())
        if code.attachments:
            imports.update(compiler_routines(code.object_file))
        try:
            return LoadedCode(code.object_file, [entry.symbol for entry in entries], imports)
        except RuntimeError as error:
            if not code.attachments:
                raise
            lines = ", ".join(dict.fromkeys(str(each.source) for each in code.attachments))
            raise TargetError(
                f"the LLVM code from {lines} needs a runtime routine that this process lacks",
                hint="compute 16-bit floats in float32, or load a library that has the routine "
                "with ctypes.CDLL(path, ctypes.RTLD_GLOBAL)",
            ) from error

    def _new_kernel(self, compiled: CompiledModule, entry: EntryPoint, code: LoadedCode) -> Kernel:
        return CpuKernel(compiled, entry, code)

    def __call__(self, *args: Any) -> None:
        self._entry(*args)

    def get_function(self, name: str) -> Kernel:
        if name not in self._kernels and name != self.entry_name:
            raise ArgumentError(
                f"this module has no function {name!r}", hint=f"it has {', '.join(self._kernels)}"
            )
        return self._kernels.get(name, self._entry)

    __getitem__ = get_function

    def _format_hint(self, choices: str) -> str:
        elsewhere = "; the device's code is in imported_modules[0]" if self.imported_modules else ""
        return f"use {choices}{elsewhere}"

    def get_source(self, fmt: str = "") -> str:
        """The optimised LLVM IR ("ll", the default) or the assembly ("asm")."""
        if fmt not in ("", "ll", "asm", "s"):
            raise ArgumentError(
                f"unknown source format {fmt!r}", hint=self._format_hint('"ll" or "asm"')
            )
        return self._code.optimised_ir if fmt in ("", "ll") else self._code.assembly()

    def save(self, file_name: files.Path, fmt: str = "") -> None:
        """Write the host code as an object file ("o"), LLVM IR ("ll") or assembly ("s").

        Without `fmt` the file's suffix chooses.
        """
        hint = self._format_hint(".o, .ll or .s")
        fmt = files.chosen_format(file_name, fmt, ("o", "obj", "ll", "s", "asm"), hint)
        is_binary = fmt in ("o", "obj")
        files.write(file_name, self._code.object_file if is_binary else self.get_source(fmt))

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
        kernel._check_device(require(dev))
        timing = Timing(number, repeat, min_repeat_ms)
        return lambda *args: kernel._benchmark(args, dev, timing)

    def __repr__(self) -> str:
        return f"<treadle module with {', '.join(self._kernels)}>"
