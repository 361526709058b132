"""`tvm.contrib.nvcc`: compiling CUDA with NVRTC in place of nvcc, and querying a GPU's features."""

import re
from typing import Any

from treadle.codegen import nvrtc
from treadle.compat import devices
from treadle.errors import ArgumentError, TargetError, warn
from treadle.runtime import files
from treadle.runtime.device import default_arch
from treadle.target import Target

__all__ = [
    "compile_cuda",
    "get_cuda_version",
    "get_target_compute_version",
    "have_bf16",
    "have_fp8",
    "have_fp16",
    "have_int8",
    "have_tensorcore",
    "parse_compute_version",
]

# The options of nvcc that NVRTC has too. The others are for the host's compiler or the linker.
_SHARED_OPTION = re.compile(
    r"-[DUI].|--?(use_fast_math|lineinfo)$|--?(fmad|ftz|maxrregcount|prec-div|prec-sqrt)="
)


def _words(given: Any) -> list[str]:
    return given.split() if isinstance(given, str) else [str(each) for each in given or ()]


def _named_arch(target: Any) -> str | None:
    target = Target.current() if target is None else Target(target)
    return None if target is None else target.attrs.get("arch")


def _architecture(arch: Any) -> str:
    """`arch` may also be a list, such as ["-gencode", "arch=compute_80,code=sm_80"]."""
    if not arch:
        return _named_arch(None) or default_arch()
    if not (match := re.search(r"(?:sm|compute)_([0-9]+)([af]?)", " ".join(_words(arch)))):
        raise TargetError(f"unknown CUDA architecture {arch!r}", hint='write it as in "sm_80"')
    if int(match[1]) < (oldest := min(nvrtc.architectures())):
        warn(f"NVRTC no longer compiles for sm_{match[1]}, so this code is for sm_{oldest}")
        return f"sm_{oldest}"
    return f"sm_{match[1]}{match[2]}"


def compile_cuda(
    code: str,
    target_format: str | None = "ptx",
    arch: Any = None,
    options: Any = None,
    path_target: files.Path | None = None,
    *,
    target: str | None = None,
) -> bytearray:
    """PTX or a cubin. A "fatbin" is the cubin, which a driver loads in the same way."""
    chosen = target or target_format or "ptx"
    if chosen not in ("ptx", "cubin", "fatbin"):
        raise ArgumentError(f"unknown CUDA format {chosen!r}", hint='use "ptx" or "cubin"')
    kept = tuple(filter(_SHARED_OPTION.match, _words(options)))
    binary = nvrtc.compile_cuda(str(code), _architecture(arch), kept)
    data = binary.ptx.encode() if chosen == "ptx" else binary.cubin
    if path_target is not None:
        files.write(path_target, data)
    return bytearray(data)


def get_cuda_version(cuda_path: str | None = None) -> tuple[int, int]:
    """The version of NVRTC."""
    return nvrtc.version()


def get_target_compute_version(target: Any = None) -> str:
    """The compute version of the target's -arch, or else of the first GPU."""
    if match := re.fullmatch(r"sm_([0-9]+)([0-9])[af]?", _named_arch(target) or ""):
        return f"{match[1]}.{match[2]}"
    return devices.cuda().compute_version


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    if not (match := re.match(r"([0-9]+)\.([0-9]+)", str(compute_version))):
        raise ArgumentError(f'a compute version looks like "8.0", not {compute_version!r}')
    return int(match[1]), int(match[2])


def have_fp16(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (5, 3)


def have_int8(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (6, 1)


def have_bf16(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (8, 0)


def have_fp8(compute_version: str) -> bool:
    """Treadle has no 8-bit floats, whatever the GPU has."""
    return False


def have_tensorcore(compute_version: str | None = None, target: Any = None) -> bool:
    if compute_version is None and not (_named_arch(target) or devices.cuda().exist):
        return False
    return parse_compute_version(compute_version or get_target_compute_version(target)) >= (7, 0)
