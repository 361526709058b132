"""Modules for the target "c"."""

import os
from collections.abc import Callable

from treadle.codegen.c.functions import c_source
from treadle.codegen.llvm.entry import CompiledModule
from treadle.forking import cached_property
from treadle.ir.stmt import Function
from treadle.runtime import files
from treadle.runtime.module import Module

_C_FORMATS = ("c", "cc", "cpp")


class CModule(Module):
    """Its source is C. It runs through LLVM like any other, so it needs no C compiler."""

    type_key = "c"

    def __init__(self, compiled: CompiledModule, functions: Callable[[], list[Function]]) -> None:
        """`functions` runs the pipeline for C. Few modules are ever asked for their text."""
        super().__init__(compiled)
        self._functions = functions

    @cached_property
    def _c_source(self) -> str:
        return c_source(self._functions())

    def get_source(self, fmt: str = "") -> str:
        """The C text ("c", the default), or the LLVM IR ("ll") or assembly ("asm") that runs."""
        return self._c_source if fmt in ("", *_C_FORMATS) else super().get_source(fmt)

    def save(self, file_name: files.Path, fmt: str = "") -> None:
        """Write the C text ("c", "cc" or "cpp"), or any format that a CPU module has."""
        is_named = isinstance(file_name, str | os.PathLike)
        suffix = os.path.splitext(file_name)[1].removeprefix(".") if is_named else ""
        if (fmt or suffix) in _C_FORMATS:
            files.write(file_name, self._c_source)
        else:
            super().save(file_name, fmt)
