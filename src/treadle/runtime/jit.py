"""Loading machine code into this process."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import llvmlite.binding as llvm

from treadle.codegen.llvm.machine import initialise

_serials = itertools.count()


@functools.cache
def _engine() -> Any:
    initialise()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


class LoadedCode:
    """An object file, linked against this process. Its code lives as long as this object."""

    def __init__(
        self, object_file: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None
    ) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(object_file).add_current_process()
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        self._library = builder.link(_engine(), f"treadle{next(_serials)}")

    def address(self, name: str) -> int:
        return int(self._library[name])
