"""The package: a checksummed zip archive in every saved file, with all that loading needs.

docs/shipping.md gives the layout. Every later release must read what an earlier one wrote.
"""

import hashlib
import io
import json
import platform
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from treadle.codegen.device_code import DeviceCode
from treadle.codegen.llvm.entry import CompiledModule
from treadle.errors import TreadleError
from treadle.runtime.saved_code import SavedCode
from treadle.runtime.shipping import records
from treadle.runtime.shipping.elf import Unreadable
from treadle.target import Target
from treadle.target.cpu import Processor, host_processor

FORMAT_VERSION = 2
SECTION = b".treadle"
_MAGIC = b"\x89treadle"
# The magic, a checksum of all that follows, the version, and the length of the archive.
_FRAME = struct.Struct("<8s32sQQ")
_CHECKED_FROM = 40


class Package(NamedTuple):
    """The code of `compiled` is a `SavedCode`."""

    compiled: CompiledModule
    device_code: DeviceCode | None


class TooNew(Unreadable):
    """It comes from a later release."""


class WrongMachine(Unreadable):
    """It is sound, but not for this machine."""


def _machine() -> str:
    return f"{platform.machine()} {sys.platform}"


def pack(package: Package) -> bytes:
    compiled, code = package
    processor = compiled.code.processor
    manifest: dict[str, object] = {
        "machine": _machine(),
        "processor": processor.name,
        "features": sorted(processor.features),
    }
    members = {
        "host.o": compiled.code.object_file,
        "functions.json": records.dump((compiled.entries, compiled.failures)),
    }
    if code is not None:
        manifest["device"] = {
            "target": str(code.target),
            "symbols": code.symbols,
            "cubins": list(code.cubins),
        }
        members |= {f"{arch}.cubin": cubin for arch, cubin in code.cubins.items()}
        members |= {"source": code.source.encode(), "ptx": code.ptx.encode()}
        members["kernels.json"] = records.dump(code.kernels)
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in {"manifest.json": json.dumps(manifest).encode(), **members}.items():
            # A ZipInfo has a fixed date, so saving twice gives the same bytes.
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return framed(stream.getvalue(), FORMAT_VERSION)


def framed(archive: bytes, version: int) -> bytes:
    checked = _FRAME.pack(b"", b"", version, len(archive))[_CHECKED_FROM:] + archive
    return _MAGIC + hashlib.sha256(checked).digest() + checked


def _archives(section: bytes) -> Iterator[bytes]:
    """A linker puts the packages of several objects one after another."""
    while section := section.lstrip(b"\0"):
        magic, digest, version, length = _FRAME.unpack_from(section.ljust(_FRAME.size, b"\0"))
        end = _FRAME.size + length
        if magic != _MAGIC or hashlib.sha256(section[_CHECKED_FROM:end]).digest() != digest:
            raise Unreadable("is damaged: the checksum of its kernels does not match")
        if version > FORMAT_VERSION:
            raise TooNew(
                f"has the format version {version}, and this release reads up to {FORMAT_VERSION}"
            )
        yield section[_FRAME.size : end]
        section = section[end:]


def _processor(manifest: dict[str, Any]) -> Processor:
    if manifest["machine"] != _machine():
        raise WrongMachine(f"was built for {manifest['machine']}, and this is {_machine()}")
    processor = Processor(manifest["processor"], frozenset(manifest["features"]), frozenset())
    if missing := processor.missing_on_host:
        raise WrongMachine(
            f"was built for the processor {processor.name}, and this {host_processor().name} lacks "
            + ", ".join(missing)
        )
    return processor


def _read(archive: zipfile.ZipFile) -> Package:
    manifest = json.loads(archive.read("manifest.json"))
    code = SavedCode(archive.read("host.o"), _processor(manifest))
    compiled = CompiledModule(code, *records.load(archive.read("functions.json")))
    if (device := manifest.get("device")) is None:
        return Package(compiled, None)
    device_code = DeviceCode(
        Target(device["target"]),
        records.load(archive.read("kernels.json")),
        archive.read("source").decode(),
        tuple(device["symbols"]),
        cubins={arch: archive.read(f"{arch}.cubin") for arch in device["cubins"]},
        ptx=archive.read("ptx").decode(),
    )
    return Package(compiled, device_code)


def unpack(section: bytes) -> list[Package]:
    """Nothing in the packages is run, or even linked."""
    try:
        return [_read(zipfile.ZipFile(io.BytesIO(each))) for each in _archives(section)]
    except (zipfile.BadZipFile, zlib.error, LookupError, TypeError, ValueError, TreadleError) as e:
        # The checksum was right, so this is what its writer meant.
        raise TooNew(f"holds something that this release does not know ({e!r})") from e
