"""`Module`: built kernels, and the methods to call, time, inspect and save them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Self

from treadle.codegen.device_code import DeviceCode
from treadle.codegen.llvm.entry import CompiledModule, EntryPoint
from treadle.codegen.llvm.python_frame import ASK_PYTHON
from treadle.errors import ArgumentError, TargetError
from treadle.runtime import ask_python, files, thread_pool
from treadle.runtime.benchmark import BenchmarkResult, Timing
from treadle.runtime.device import Device, require
from treadle.runtime.device_module import DeviceModule
from treadle.runtime.execution_engine import LoadedCode, compiler_routines
from treadle.runtime.kernel import CpuKernel, Kernel
from treadle.runtime.saved_code import SavedCode

# What loading a module supplies to its code.
RUNTIME_SYMBOLS = (*thread_pool.EXPORTS, ASK_PYTHON)


class Module:
    """What `treadle.build` and `load_module` return. Calling it calls its first kernel."""

    entry_name = "__tvm_main__"
    type_key = "llvm"

    def __init__(self, compiled: CompiledModule) -> None:
        self._code = compiled.code
        loaded = self._load(compiled)
        self._kernels = {
            entry.name: self._new_kernel(compiled, entry, loaded) for entry in compiled.entries
        }
        self._entry = self._kernels[compiled.entries[0].name]
        # The code of this module's own build, and of each module that it has imported.
        self._parts: list[tuple[CompiledModule, DeviceCode | None]] = [(compiled, None)]
        self.imported_modules: list[DeviceModule | Module] = []

    def _load(self, compiled: CompiledModule) -> LoadedCode:
        entries, code = compiled.entries, compiled.code
        imports = dict(code.imports) if isinstance(code, SavedCode) else {}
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

    def get_function(self, name: str, query_imports: bool = False) -> Kernel:
        """The functions of imported modules are found with or without `query_imports`."""
        if name not in self._kernels and name != self.entry_name:
            raise ArgumentError(
                f"this module has no function {name!r}", hint=f"it has {', '.join(self._kernels)}"
            )
        return self._kernels.get(name, self._entry)

    __getitem__ = get_function

    def __contains__(self, name: object) -> bool:
        return name in self._kernels or name == self.entry_name

    def import_module(self, module: DeviceModule | Module) -> None:
        """Take in the functions of another module, to call them and to export them with these.

        A GPU module holds its device's code, so a device's module is only checked against that.
        """
        if isinstance(module, Module):
            self._adopt(module)
            self.imported_modules.append(module)
        elif not isinstance(module, DeviceModule):
            raise ArgumentError(f"import_module takes a module, not {type(module).__name__}")
        elif not any(module._is_code_of(DeviceModule(code)) for _, code in self._parts if code):
            raise ArgumentError(
                f"{module} is not the device code that {self} was built with",
                hint="save both from one build, and leave them unedited; or skip import_module, "
                "since a GPU module holds its own device code",
            )

    def _adopt(self, other: Module) -> None:
        if shared := [name for name in other._kernels if name in self._kernels]:
            raise ArgumentError(
                f"both modules have a function called {shared[0]}",
                hint="give each call to build its own name=",
            )
        self._kernels |= other._kernels
        self._parts += other._parts

    def _format_hint(self, choices: str) -> str:
        elsewhere = "; the device's code is in imported_modules[0]" if self._parts[0][1] else ""
        return f"use {choices}{elsewhere}"

    def get_source(self, fmt: str = "") -> str:
        """The optimised LLVM IR ("ll", the default), the assembly ("asm") or the C header ("h")."""
        if fmt == "h":
            from treadle.runtime.shipping import export  # Most programs never save a module.

            return export.header_text(self._parts)
        if fmt not in ("", "ll", "asm", "s"):
            raise ArgumentError(
                f"unknown source format {fmt!r}", hint=self._format_hint('"ll", "asm" or "h"')
            )
        if isinstance(self._code, SavedCode):
            raise ArgumentError(
                "a module from a file has its machine code, but not the text of it",
                hint=self._format_hint("the module that build gave"),
            )
        return self._code.optimised_ir if fmt in ("", "ll") else self._code.assembly()

    def save(self, file_name: files.Path, fmt: str = "") -> None:
        """Write an object file ("o"), a shared library ("so"), an archive ("tar") or the C header
        ("h"); or, for reading, the host's LLVM IR ("ll") or assembly ("s").

        Without `fmt` the file's suffix chooses.
        """
        from treadle.runtime.shipping import export

        hint = self._format_hint(".so, .o, .tar, .h, .ll or .s")
        fmt = files.chosen_format(file_name, fmt, (*export.FORMATS, "h", "ll", "s", "asm"), hint)
        if fmt in export.FORMATS:
            export.save(self._parts, file_name, fmt)
        else:
            files.write(file_name, self.get_source(fmt))

    def export_library(
        self,
        file_name: files.Path,
        fcompile: Callable[..., object] | None = None,
        addons: Iterable[files.Path] | None = None,
        workspace_dir: files.Path | None = None,
        **kwargs: Any,
    ) -> None:
        """Write a .so, .o or .tar, for `load_module` and for C. Only a .so needs a linker.

        That takes more files to link as `addons`, flags as `options`, and a compiler as `cc`. Or
        `fcompile(output, objects, **kwargs)` does the linking. The objects that it is given stay in
        `workspace_dir`, if that is set.
        """
        from treadle.runtime.shipping import export

        export.export(self._parts, file_name, fcompile, addons, workspace_dir, kwargs)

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

    def __deepcopy__(self, memo: object = None) -> Self:
        """The code is shared, but what one copy imports does not reach the other."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._kernels, twin._parts = dict(self._kernels), list(self._parts)
        twin.imported_modules = list(self.imported_modules)
        return twin

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        self._entry.__reduce__()

    def __repr__(self) -> str:
        return f"<treadle module with {', '.join(self._kernels)}>"
