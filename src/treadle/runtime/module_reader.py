"""Reading saved modules.

A module is linked into the process from its package, which has been checked, and never from the
file around it. So a foreign file's constructors never run, and a path can be loaded afresh.
"""

import ctypes
import gzip
import io
import itertools
import os
import re
import tarfile
import zlib
from dataclasses import replace

from treadle.codegen.llvm.imports import symbol_address
from treadle.errors import ArgumentError, TargetError
from treadle.runtime import files
from treadle.runtime.device_module import DeviceFile
from treadle.runtime.execution_engine import compiler_routines
from treadle.runtime.gpu_module import GpuModule
from treadle.runtime.module import RUNTIME_SYMBOLS, Module
from treadle.runtime.saved_code import SavedCode
from treadle.runtime.shipping import elf, package
from treadle.runtime.shipping.elf import Elf, Unreadable

_CUDA_MACHINE = 190
_GZIP, _TAR_MAGIC_AT = b"\x1f\x8b", 257
_TEXT_FORMATS = ("ptx", "cu", "cl")
_AGAIN = "build the kernel again, and write it with export_library as .so, .o or .tar"
_openings = itertools.count(1)


def _foreign(data: bytes) -> Unreadable:
    if re.search(rb"__tvm_|TVMBackend|TVMFunc|TVMFFI", data):
        return Unreadable("was built by TVM, whose binaries Treadle cannot run")
    return Unreadable("is not a module that Treadle saved" if data else "is empty")


def _packages_in(data: bytes) -> list[package.Package]:
    file = Elf(data)
    elf.verify_checksum(data, file.header)
    sections = [each.data for each in file.sections if each.name == package.SECTION]
    found = package.unpack(b"".join(sections))
    if any(Elf(x.compiled.code.object_file).header.machine != file.header.machine for x in found):
        raise package.WrongMachine("was linked for another kind of processor")
    return found


def _members(data: bytes) -> list[bytes]:
    """Nothing is extracted to the disk."""
    try:
        data = gzip.decompress(data) if data.startswith(_GZIP) else data
        if not data.startswith(b"ustar", _TAR_MAGIC_AT):
            raise _foreign(data)
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            streams = (archive.extractfile(each) for each in archive if each.isfile())
            found = [each.read() for each in streams if each is not None]
            # tarfile takes a short or a bad header for the end.
            end = data[archive.offset :]
            if len(end) < 2 * tarfile.BLOCKSIZE or end.strip(b"\0"):
                raise tarfile.ReadError("it has no proper end")
            return found
    except (tarfile.TarError, EOFError, OSError, ValueError, zlib.error) as error:
        raise Unreadable("is cut short or damaged: it is not a whole tar file") from error


def _packages(data: bytes) -> list[package.Package]:
    members = [data] if data.startswith(elf.MAGIC) else _members(data)
    found = [each for x in members if x.startswith(elf.MAGIC) for each in _packages_in(x)]
    if not found:
        raise _foreign(b"".join(members) or data)
    return found


def _open_afresh(name: str) -> ctypes.CDLL:
    """dlopen caches libraries by name, so each call spells the path differently."""
    folder, base = os.path.split(os.path.realpath(name))
    detour = "".join("./" if bit == "1" else "/" for bit in f"{next(_openings):b}")
    return ctypes.CDLL(f"{folder}/{detour}{base}")


def _imports(object_file: bytes, name: str, is_library: bool) -> dict[str, int]:
    """The C functions that kernels call come from the process, or were linked into the library."""
    found = compiler_routines(object_file)
    known = *RUNTIME_SYMBOLS, *found
    missing = [x for x in Elf(object_file).needed() if x not in known and not symbol_address(x)]
    if not missing:
        return found
    try:
        library = _open_afresh(name) if is_library else None
        addresses = {each: at for each in missing if (at := symbol_address(each, library))}
        if len(addresses) == len(missing):
            return found | addresses
        reason = "this process does not define it"
    except OSError as error:
        reason = f"opening it as a library failed ({error})"
    raise TargetError(
        f"cannot load {name!r}: it calls {', '.join(missing)}, and {reason}",
        hint="load what defines it first, with ctypes.CDLL(path, ctypes.RTLD_GLOBAL), or link "
        "that into a .so with export_library's addons or options",
    )


def _module(name: str, data: bytes) -> Module:
    packages, modules = _packages(data), []
    is_library = data.startswith(elf.MAGIC) and Elf(data).header.kind == elf.SHARED_LIBRARY
    for compiled, code in packages:
        contents, processor = compiled.code.object_file, compiled.code.processor
        saved = SavedCode(contents, processor, _imports(contents, name, is_library))
        linked = replace(compiled, code=saved)
        modules.append(Module(linked) if code is None else GpuModule(linked, code))
    for other in modules[1:]:
        modules[0]._adopt(other)
        modules[0].imported_modules += other.imported_modules
    return modules[0]


def _device_text(name: str, fmt: str, data: bytes) -> DeviceFile:
    text = data.decode(errors="replace")
    if not re.search(r"\.entry|__global__|__kernel", text):
        raise Unreadable("holds no GPU kernel")
    if text.count("{") != text.count("}") or not text.rstrip().endswith("}"):
        raise Unreadable("is cut short or damaged: its last function does not end")
    return DeviceFile(name, fmt, data)


def load(path: files.Path, fmt: str) -> Module | DeviceFile:
    name, data = files.name_of(path), files.read(path)
    fmt = fmt or os.path.splitext(name)[1].removeprefix(".")
    try:
        if data.startswith(elf.MAGIC):
            if Elf(data).header.machine == _CUDA_MACHINE:
                return DeviceFile(name, "cubin", data)
        elif fmt in _TEXT_FORMATS:
            return _device_text(name, fmt, data)
        elif fmt in ("ll", "s", "asm", "c", "h"):
            raise Unreadable("is source text, with no record of how its kernels are called")
        return _module(name, data)
    except package.WrongMachine as error:
        raise TargetError(
            f"cannot load {name!r}: it {error}",
            hint='build it on this machine, or for a target that both have, such as "llvm '
            '-mcpu=x86-64-v2"',
        ) from None
    except Unreadable as error:
        hint = "upgrade Treadle" if isinstance(error, package.TooNew) else _AGAIN
        raise ArgumentError(f"cannot load {name!r}: it {error}", hint=hint) from None
