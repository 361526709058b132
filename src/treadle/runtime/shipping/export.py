"""Writing modules as .o, .so, .tar and .h files."""

import contextlib
import io
import os
import re
import tarfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from treadle.codegen import nvrtc
from treadle.codegen.device_code import DeviceCode
from treadle.codegen.library import header
from treadle.codegen.library.abi import c_names
from treadle.codegen.library.functions import compile_interface
from treadle.codegen.library.processor import needed_features
from treadle.codegen.llvm.entry import CompiledModule
from treadle.errors import ArgumentError, DeviceError, TargetError, warn
from treadle.runtime import drafts, files, thread_pool
from treadle.runtime.device import default_arch
from treadle.runtime.saved_code import SavedCode
from treadle.runtime.shipping import elf, linker, package
from treadle.runtime.shipping.merge import data_file, merge

FORMATS = ("so", "o", "obj", "tar")
# What one call of `build` made.
Part = tuple[CompiledModule, DeviceCode | None]
# A cubin runs on the later GPUs of its own generation. These are the first of each.
_GENERATIONS = ("sm_75", "sm_80", "sm_90", "sm_100", "sm_120")


def _with_binaries(code: DeviceCode) -> DeviceCode:
    """PTX alone would not do, since a driver rejects it from an NVRTC newer than itself."""
    if code.target.kind.name != "cuda" or code.cubins:
        return code
    try:
        nvrtc.version()
    except TargetError as error:
        warn(
            f"the saved module has no cubins, so only Python can run it: {error.message}",
            hint=error.hint,
        )
        return code
    chosen = code.target.attrs.get("arch")
    first = nvrtc.compile_cuda(code.source, arch := chosen or default_arch())
    cubins = {arch: first.cubin}
    for other in () if chosen else _GENERATIONS:
        # The kernels may use what an older GPU lacks.
        with contextlib.suppress(DeviceError, TargetError):
            cubins[other] = nvrtc.compile_cuda(code.source, other).cubin
    return replace(code, cubins=cubins, ptx=first.ptx)


def _packaged(compiled: CompiledModule, code: DeviceCode | None) -> package.Package:
    native = compiled.code
    if not native.object_file.startswith(elf.MAGIC):
        raise TargetError("modules can be saved only where object files are ELF, as on Linux")
    if not isinstance(native, SavedCode):
        processor = replace(native.processor, features=needed_features(native))
        compiled = replace(compiled, code=SavedCode(native.object_file, processor))
    return package.Package(compiled, code and _with_binaries(code))


def _names(parts: Sequence[Part]) -> tuple[list[str], list[str]]:
    """The symbols of the C functions, and of the entry points behind them."""
    public = [name for compiled, _ in parts for name in c_names(compiled.entries)]
    entries = [entry.symbol for compiled, _ in parts for entry in compiled.entries]
    name, count = Counter(public + entries).most_common(1)[0]
    if count > 1:
        raise ArgumentError(
            f"two of the imported modules would both define {name} in C",
            hint="give each function its own name=, of letters, digits and underscores",
        )
    return public, entries


def object_file(parts: Sequence[Part]) -> bytes:
    """The kernels, their C interface, the thread pool, and the packages that Python loads."""
    names, objects = _names(parts), []
    for part in parts:
        packaged = _packaged(*part)
        kernels, interface = packaged.compiled.code.object_file, compile_interface(*packaged)
        images = data_file(kernels, b".rodata", interface.data)
        contents = data_file(kernels, package.SECTION, {"own.package": package.pack(packaged)})
        objects.append(merge([kernels, interface.object_file, images, contents], *names))
    if any(entry.is_parallel for compiled, _ in parts for entry in compiled.entries):
        objects.append(thread_pool.object_file(for_library=True))
    return elf.with_checksum(merge(objects, *names))


def header_text(parts: Sequence[Part]) -> str:
    _names(parts)
    declared: list[str] = []
    for compiled, code in parts:
        declared += header.declarations(compiled.entries, code.target.kind.name if code else "")
    return header.header(declared)


def _tar(parts: Sequence[Part]) -> bytes:
    """It has no padding after its end, so that cutting off any of it shows."""
    members = {"module.o": object_file(parts), "module.h": header_text(parts).encode()}
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, data in members.items():
            facts = tarfile.TarInfo(name)
            facts.size = len(data)
            archive.addfile(facts, io.BytesIO(data))
        end = stream.tell() + 2 * tarfile.BLOCKSIZE
    return stream.getvalue()[:end]


def _link(parts: Sequence[Part], workspace: files.Path | None, link: Callable[[str], None]) -> None:
    with drafts.temporary_folder() as folder:
        own = os.path.join(folder if workspace is None else files.name_of(workspace), "module.o")
        files.write(own, object_file(parts))
        link(own)


def _run_fcompile(
    fcompile: Callable[..., object], name: str, objects: list[str], options: dict[str, Any]
) -> None:
    """`fcompile` may read the suffix or fail half way, so it writes a temporary of that name."""
    with drafts.temporary_folder() as folder:
        draft = os.path.join(folder, os.path.basename(name))
        fcompile(draft, objects, **options)
        if not os.path.isfile(draft):
            raise ArgumentError(f"fcompile made no file, so {name!r} is not written")
        files.write(name, files.read(draft), is_program=True)


def save(parts: Sequence[Part], file_name: files.Path, fmt: str) -> None:
    if fmt == "so":
        _link(parts, None, lambda own: linker.create_shared(file_name, [own]))
    else:
        files.write(file_name, _tar(parts) if fmt == "tar" else object_file(parts))


def export(
    parts: Sequence[Part],
    file_name: files.Path,
    fcompile: Callable[..., object] | None,
    addons: Iterable[files.Path] | None,
    workspace: files.Path | None,
    options: dict[str, Any],
) -> None:
    name, more = files.name_of(file_name), linker.listed(addons)
    if fcompile is not None:
        if not callable(fcompile):
            raise ArgumentError(f"fcompile must be a function, not {fcompile!r}")
        _link(parts, workspace, lambda own: _run_fcompile(fcompile, name, [own, *more], options))
    elif unknown := sorted(options.keys() - {"cc", "options"}):
        raise ArgumentError(f"export_library has no option {unknown[0]}", hint="use cc or options")
    elif re.search(r"\.so(\.[0-9]+)*\Z", name):
        _link(parts, workspace, lambda own: linker.create_shared(name, [own, *more], **options))
    else:
        fmt = files.chosen_format(name, "", FORMATS, "use .so, .o or .tar")
        if more or any(options.values()):
            raise ArgumentError(
                f"{name!r} is made without a linker, so it takes no addons, cc or options",
                hint="export a .so",
            )
        save(parts, name, fmt)
