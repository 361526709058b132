"""Targets: which machine to compile for, and what that machine can do."""

from __future__ import annotations

import contextlib
import functools
import platform
import re
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from treadle import forking  # noqa: F401  Its handlers must be there before any thread loads LLVM.
from treadle.errors import TargetError

__all__ = ["Target", "TargetKind", "cuda"]

CACHE_LINE = 64

_V1 = frozenset({"sse2"})
_V2 = _V1 | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"}
_AVX = _V2 | {"avx"}
_V3 = _AVX | {"avx2", "fma", "f16c", "bmi", "bmi2"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# LLVM aborts the process on a processor that it does not know, so only these names reach it.
_X86_PROCESSORS = {
    name: features
    for features, names in [
        (_V1, "generic x86-64 core2 penryn"),
        (_V2, "x86-64-v2 nehalem corei7 westmere silvermont goldmont tremont"),
        (_AVX, "sandybridge corei7-avx ivybridge core-avx-i"),
        (_V3, "x86-64-v3 haswell core-avx2 broadwell skylake alderlake raptorlake meteorlake"),
        (_V3, "arrowlake lunarlake sierraforest znver1 znver2 znver3"),
        (_V4, "x86-64-v4 skylake-avx512 skx cascadelake cooperlake cannonlake icelake-client"),
        (_V4, "icelake-server tigerlake rocketlake sapphirerapids emeraldrapids graniterapids"),
        (_V4, "znver4 znver5"),
    ]
    for name in names.split()
}


@dataclass(frozen=True)
class TargetKind:
    """A family of targets, with the limits that all its members share."""

    name: str
    max_num_threads: int
    thread_warp_size: int

    @property
    def is_cpu(self) -> bool:
        return self.name in ("llvm", "c")

    def __str__(self) -> str:
        return self.name


_KINDS = {
    kind.name: kind
    for kind in (
        TargetKind("llvm", 1, 1),
        TargetKind("c", 1, 1),
        TargetKind("cuda", 1024, 32),
        TargetKind("opencl", 256, 1),
    )
}
_HOST_ALIASES = ("stackvm", "cpu")


@dataclass(frozen=True)
class Processor:
    """A CPU in LLVM's terms."""

    name: str
    features: frozenset[str]
    disabled: frozenset[str]

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or not _host_is_x86()

    @property
    def has_slow_masked_stores(self) -> bool:
        """Whether one takes as long as a dozen whole stores."""
        return self.name.startswith("znver") and "avx512f" not in self.features

    def masks_lanes(self, bits: int, scattered: bool) -> bool:
        """Whether one instruction can load or store some lanes of this width, and skip the rest."""
        if "avx512bw" in self.features:
            return bits >= 32 or not scattered
        return "avx" in self.features and bits >= 32 and not scattered

    @property
    def missing_on_host(self) -> list[str]:
        """The features that keep this machine from running code built for this processor."""
        return sorted(self.features - host_processor().features)


@dataclass(frozen=True)
class Caches:
    """Sizes in bytes."""

    private: int
    shared: int


@functools.cache
def host_caches() -> Caches:
    """The second and the last level of this machine's caches, or typical sizes if it is silent."""
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            kibibytes = int((cache / "size").read_text().strip().removesuffix("K"))
            sizes[int((cache / "level").read_text())] = kibibytes << 10
    return Caches(sizes.get(2, 1 << 20), sizes.get(3, 32 << 20))


def _host_is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


@functools.cache
def host_processor() -> Processor:
    import llvmlite.binding as llvm  # Loading LLVM would double the time of `import treadle`.

    present = llvm.get_host_cpu_features()
    enabled = frozenset(name for name, on in present.items() if on)
    return Processor(llvm.get_host_cpu_name(), enabled, frozenset(present) - enabled)


def _processor(name: str, attributes: str) -> Processor:
    host = host_processor()
    if name in ("native", host.name):
        name, features = host.name, set(host.features)
    elif _host_is_x86() and name in _X86_PROCESSORS:
        features = set(_X86_PROCESSORS[name])
    else:
        known = ", ".join(sorted(_X86_PROCESSORS)) if _host_is_x86() else host.name
        raise TargetError(
            f"unknown processor -mcpu={name}",
            hint=f'plain "llvm" means this machine; the other choices are {known}',
        )
    # The name may imply extras that the host lacks, and one of those would crash the process.
    disabled = set(host.disabled) if features <= host.features else set()
    for attribute in filter(None, attributes.split(",")):
        feature = attribute.lstrip("+-")
        if feature not in host.features | host.disabled:
            raise TargetError(f"unknown processor feature {attribute!r} in -mattr")
        if not attribute.startswith("-"):
            features.add(feature)
            disabled.discard(feature)
        elif feature in ("64bit", "sse", "sse2", "neon", "fp-armv8"):
            raise TargetError(f"-mattr cannot turn off {feature}: every kernel needs it")
        else:
            # LLVM also turns off whatever builds on a feature.
            lost = {feature} | (_V4 - _V2 if feature in _AVX else set())
            features -= lost
            disabled.add(feature)
    return Processor(name, frozenset(features), frozenset(disabled))


_entered: ContextVar[tuple[Target, ...]] = ContextVar("entered targets", default=())


class Target:
    """A machine to compile for, such as "llvm" (this machine) or "llvm -mcpu=skylake-avx512"."""

    def __init__(self, target: str | Target, host: str | Target | None = None) -> None:
        if not isinstance(target, str | Target):
            raise TargetError(f'a target is a string such as "llvm", not {type(target).__name__}')
        name, *options = str(target).split() or [""]
        name = "llvm" if name in _HOST_ALIASES else name
        if name not in _KINDS:
            raise TargetError(f"unknown target {name!r}", hint=f"use one of {', '.join(_KINDS)}")
        for option in options:
            if not option.startswith("-"):
                raise TargetError(
                    f"cannot read {option!r} in the target {str(target)!r}",
                    hint='options look like "llvm -mcpu=core-avx2"',
                )
        self._text = " ".join([name, *options])
        self.kind = _KINDS[name]
        self.attrs = dict(option.lstrip("-").partition("=")[::2] for option in options)
        inherited = target.host if isinstance(target, Target) else None
        self.host: Target | None = inherited if host is None else Target(host)

    @property
    def max_num_threads(self) -> int:
        return self.kind.max_num_threads

    @property
    def thread_warp_size(self) -> int:
        return self.kind.thread_warp_size

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        """The target of the innermost enclosing `with Target(...)`."""
        if entered := _entered.get():
            return entered[-1]
        if allow_none:
            return None
        raise TargetError("there is no current target", hint='use `with Target("llvm"):`')

    def __enter__(self) -> Target:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Target({self._text!r})"


def processor_of(target: Target) -> Processor:
    """The CPU that an "llvm" target describes."""
    architecture = target.attrs.get("mtriple", "").partition("-")[0]
    native = ("x86_64", "amd64") if _host_is_x86() else ("aarch64", "arm64")
    if architecture and architecture not in native:
        raise TargetError(
            f"cannot compile for {target.attrs['mtriple']}: cross-compilation is not supported",
            hint="leave out -mtriple to compile for this machine",
        )
    return _processor(target.attrs.get("mcpu", "native"), target.attrs.get("mattr", ""))


@dataclass(frozen=True)
class Gpu:
    """What a build may assume of a GPU. A launch is checked against the real device too."""

    threads_per_block: int
    block_limits: tuple[int, int, int]
    grid_limits: tuple[int, int, int]
    shared_bytes: int
    # Beyond this, a kernel must ask for its shared memory at the launch.
    static_shared_bytes: int
    has_shuffles: bool
    aligns_vectors: bool
    # Such as 80 for sm_80. None for OpenCL.
    capability: int | None = None


DEFAULT_ARCH = "sm_80"
# The most shared memory that a block can ask for, in KiB, by compute capability.
_SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 88: 99, 89: 99, 90: 227, 120: 99, 121: 99}
_MOST_SHARED_KIB = 227


def gpu_of(target: Target, default_arch: str = DEFAULT_ARCH) -> Gpu:
    """The GPU that a "cuda" or "opencl" target describes."""
    if target.kind.name == "opencl":
        # Devices differ widely, so only what no GPU can run is refused ahead of the launch.
        shared, grid = _MOST_SHARED_KIB << 10, 2**31 - 1
        return Gpu(1024, (1024, 1024, 1024), (grid, grid, grid), shared, shared, False, False)
    arch = target.attrs.get("arch", default_arch)
    if not (match := re.fullmatch(r"sm_([0-9]{2,3})[af]?", arch)):
        raise TargetError(f"unknown CUDA architecture {arch!r}", hint="write it as in -arch=sm_80")
    capability = int(match[1])
    shared = _SHARED_KIB.get(capability, _MOST_SHARED_KIB if capability > 90 else 48) << 10
    grid_limits = 2**31 - 1, 65535, 65535
    return Gpu(1024, (1024, 1024, 64), grid_limits, shared, 48 << 10, True, True, capability)


def cuda(arch: str | None = None) -> Target:
    """The CUDA target, for an architecture such as "sm_80" if one is given."""
    return Target(f"cuda -arch={arch}" if arch else "cuda")
