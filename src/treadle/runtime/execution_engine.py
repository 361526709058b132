"""Loading machine code into this process."""

import ctypes
import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import llvmlite.binding as llvm

from treadle.codegen.llvm.imports import symbol_address
from treadle.codegen.llvm.machine import NativeCode, initialise
from treadle.target.cpu import host_processor

_LIBRARIES_PER_ENGINE = 16
_serials = itertools.count()


@functools.lru_cache(maxsize=1)
def _engine(generation: int) -> Any:
    """An engine keeps 10 KB of each library that it unloads, so it is replaced now and then."""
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
        serial = next(_serials)
        self._engine = _engine(serial // _LIBRARIES_PER_ENGINE)
        self._library = builder.link(self._engine, f"treadle{serial}")

    def address(self, name: str) -> int:
        return int(self._library[name])


def _addresses(names: Iterable[str], library: ctypes.CDLL) -> dict[str, int]:
    return {name: address for name in names if (address := symbol_address(name, library))}


def compiler_routines(object_file: bytes) -> dict[str, int]:
    """The libgcc routines, such as `__powisf2`, that the code may call. LLVM links libgcc too."""
    try:
        library = ctypes.CDLL("libgcc_s.so.1")
    except OSError:
        return {}
    names = {each.decode() for each in re.findall(rb"(__[a-z]+[0-9]?)\0", object_file)}
    return _addresses(names, library)


def keep_forever(thing: object) -> None:
    """Keep an object from being freed, even as the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def python_extension(source: str, *names: str) -> list[int]:
    """The addresses of functions in LLVM IR that may use CPython's API."""
    imports = _addresses(re.findall(r'@"?(_?Py\w+)', source), ctypes.pythonapi)
    code = LoadedCode(NativeCode(source, host_processor()).object_file, names, imports)
    keep_forever(code)
    return [code.address(name) for name in names]
