"""Compiling CUDA source with NVRTC, which needs neither a GPU nor a driver."""

import functools
import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle import cache
from treadle.errors import DeviceError, TargetError
from treadle.forking import safe_lock

INSTALL = (
    'run pip install ".[cuda]" in a clone of Treadle, or ".[cuda12]" if the driver or PyTorch is '
    "for CUDA 12"
)
_LONGEST_LOG = 4000


@dataclass(frozen=True)
class CudaBinary:
    ptx: str
    cubin: bytes
    # Warnings, and ptxas's figures for each kernel: registers, stack, spills and shared memory.
    log: str


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc  # An extra, and slow to import.

        nvrtc.nvrtcVersion()  # The first call loads the library.
    except (ImportError, RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise TargetError(f"compiling CUDA needs NVRTC: {reason}", hint=INSTALL) from error
    return nvrtc


def _call(function: str, *arguments: object) -> list[Any]:
    """What an NVRTC function gives beside its status."""
    status, *results = getattr(_nvrtc(), function)(*arguments)
    if status:
        raise DeviceError(f"{function} failed with {status.name}")
    return list(results)


def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


def architectures() -> list[int]:
    """The architectures that NVRTC compiles for, such as 80 for sm_80."""
    return list(_call("nvrtcGetSupportedArchs")[0])


def _output(program: object, what: str) -> bytes:
    (size,) = _call(f"nvrtcGet{what}Size", program)
    data = bytearray(size)
    _call(f"nvrtcGet{what}", program, data)
    return bytes(data)


def _text(program: object, what: str) -> str:
    return _output(program, what).rstrip(b"\0").decode(errors="replace")


@functools.cache
def _header_directories() -> tuple[str, ...]:
    from cuda import pathfinder

    runtime, cccl = map(pathfinder.find_nvidia_header_directory, ("cudart", "cccl"))
    if runtime is None or not Path(runtime, "cuda_fp16.h").exists():
        raise TargetError("cannot find CUDA's headers, such as cuda_fp16.h", hint=INSTALL)
    # In CUDA 12 the folder crt/, which mma.h needs, is in the compiler's own package.
    has_crt = Path(runtime, "crt", "mma.h").exists()
    compiler = None if has_crt else pathfinder.find_nvidia_header_directory("nvcc")
    return tuple(filter(None, (runtime, cccl, compiler)))


def _stamp(path: str) -> tuple[str, int, int]:
    """What changes when a file is replaced."""
    try:
        facts = os.stat(path)
    except OSError:
        return path, -1, -1
    return path, facts.st_size, facts.st_mtime_ns


@functools.cache
def _compiler_key() -> tuple[object, ...]:
    """NVRTC gives only its major and minor version, so the key includes its file's stamp."""
    from cuda import pathfinder

    library = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    return cache.fingerprint(__file__), version(), library and _stamp(library)


@functools.cache
def _headers_key(directories: tuple[str, ...]) -> str:
    walks = (found for top in directories for found in os.walk(top))
    paths = {os.path.join(folder, name) for folder, _, names in walks for name in names}
    return hashlib.sha256(ascii(list(map(_stamp, sorted(paths)))).encode()).hexdigest()


def _unknown_architecture(arch: str) -> TargetError:
    major, minor = version()
    return TargetError(
        f"NVRTC {major}.{minor} cannot compile for {arch}",
        hint=f"use one of {', '.join(f'sm_{each}' for each in architectures())}",
    )


@functools.lru_cache(maxsize=256)
def compile_cuda(source: str, arch: str, more_options: tuple[str, ...] = ()) -> CudaBinary:
    """Machine code for an architecture such as "sm_80", and the PTX that it was made from."""
    match = re.fullmatch(r"sm_([0-9]+)[af]?", arch)
    if match is None or int(match[1]) not in architectures():
        raise _unknown_architecture(arch)
    options = [f"--gpu-architecture={arch}", "--std=c++17", "--ptxas-options=--verbose"]
    # The source calls fma explicitly. Further fusing could give one element two different values.
    options += [] if any("-fmad" in each for each in more_options) else ["--fmad=false"]
    directories = _header_directories() if "#include" in source else ()
    options += [f"--include-path={directory}" for directory in directories]
    if more_options or re.search(r"#\s*include\s*(?!\s*<\w)", source):
        # These may bring in files that no key would cover.
        return CudaBinary(*_compile(source, arch, [*options, *more_options]))
    key = "nvrtc", _compiler_key(), _headers_key(directories), tuple(options), source
    return CudaBinary(*cache.remembered(key, lambda: _compile(source, arch, options)))


def _compile(source: str, arch: str, options: list[str]) -> tuple[str, bytes, str]:
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"kernels.cu", 0, [], [])
    try:
        encoded = [os.fsencode(option) for option in options]
        with safe_lock():  # NVRTC has locks of its own, which a forked child must not inherit.
            (status,) = _nvrtc().nvrtcCompileProgram(program, len(encoded), encoded)
        log = _text(program, "ProgramLog")
        # Only some architectures have the variants "a" and "f", and NVRTC does not list them.
        if status and re.search("--nv_arch|--gpu-architecture", log):
            raise _unknown_architecture(arch)
        if status:
            raise DeviceError(
                f"NVRTC cannot compile the kernels for {arch} ({status.name}):\n"
                f"{log[:_LONGEST_LOG].rstrip()}",
                hint="imported_modules[0].get_source() gives the text that these lines refer to",
            )
        return _text(program, "PTX"), _output(program, "CUBIN"), log
    finally:
        _call("nvrtcDestroyProgram", program)
