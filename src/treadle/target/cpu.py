"""The description of a CPU: its instruction set, caches and cores."""

from __future__ import annotations

import contextlib
import functools
import platform
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from treadle.errors import TargetError

CACHE_LINE = 64
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")

_V1 = frozenset({"sse2"})
_V2 = _V1 | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"}
_AVX = _V2 | {"avx"}
_V3 = _AVX | {"avx2", "fma", "f16c", "bmi", "bmi2"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_ALDER_LAKE = _V3 | {"avxvnni", "gfni"}
_ARROW_LAKE = _ALDER_LAKE | {"avxifma", "avxneconvert", "avxvnniint8"}
_CANNON_LAKE = _V4 | {"avx512ifma", "avx512vbmi"}
_ICE_LAKE = _CANNON_LAKE | {"avx512vnni", "avx512vbmi2", "avx512bitalg", "avx512vpopcntdq", "gfni"}
_ZEN4 = _ICE_LAKE | {"avx512bf16"}
# LLVM infers these from some CPU names. They are off unless listed, so the code is more portable.
_RARE = frozenset({"sse4a", "vpclmulqdq", "gfni", "avxvnni", "avxvnniint16", "avx512vp2intersect"})
_TYPICAL_CORES = 8


class Caches(NamedTuple):
    """Sizes in bytes: of one core's L2 cache, and of the last level."""

    private: int = 1 << 20
    shared: int = 32 << 20


# LLVM aborts the process on a processor that it does not know, so only these names reach it.
# The cache sizes are typical of each family, in KiB and MiB.
_X86_PROCESSORS = {
    name: (features, Caches(private << 10, shared << 20))
    for features, private, shared, names in [
        (_V1, 1024, 32, "generic x86-64 core2 penryn"),
        (_V2, 1024, 32, "x86-64-v2"),
        (_V3, 1024, 32, "x86-64-v3"),
        (_V4, 1024, 32, "x86-64-v4 skylake-avx512 skx"),
        (_V2, 256, 8, "nehalem corei7 westmere silvermont goldmont tremont"),
        (_AVX, 256, 8, "sandybridge corei7-avx ivybridge core-avx-i"),
        (_V3, 256, 8, "haswell core-avx2 broadwell skylake"),
        (_ALDER_LAKE, 1280, 24, "alderlake raptorlake meteorlake"),
        (_ARROW_LAKE, 2048, 24, "arrowlake lunarlake sierraforest"),
        (_V4 | {"avx512vnni"}, 1024, 32, "cascadelake"),
        (_V4 | {"avx512vnni", "avx512bf16"}, 1024, 32, "cooperlake"),
        (_CANNON_LAKE, 256, 8, "cannonlake"),
        (_ICE_LAKE, 512, 8, "icelake-client tigerlake rocketlake"),
        (_ICE_LAKE, 1280, 48, "icelake-server"),
        (_ZEN4 | {"avx512fp16", "avxvnni"}, 2048, 64, "sapphirerapids emeraldrapids graniterapids"),
        (_V3, 512, 8, "znver1"),
        (_V3, 512, 16, "znver2"),
        (_V3, 512, 32, "znver3"),
        (_ZEN4, 1024, 32, "znver4"),
        (_ZEN4 | {"avxvnni"}, 1024, 32, "znver5"),
    ]
    for name in names.split()
}


class Capacities(NamedTuple):
    """A processor's sizes, counted in elements of one dtype."""

    lanes: int
    line: int
    cache: int
    shared_cache: int
    registers: int
    cores: int


@dataclass(frozen=True)
class Processor:
    """A CPU. Two are equal if LLVM generates the same code for them."""

    # In LLVM's spelling.
    name: str
    features: frozenset[str]
    disabled: frozenset[str]
    caches: Caches = field(default=Caches(), compare=False)
    # None for this machine, where it is whatever the process may use at the time.
    cores: int | None = field(default=None, compare=False)

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 32 if self.features & {"avx512f", "neon"} else 16

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or not IS_X86

    @property
    def has_slow_masked_stores(self) -> bool:
        """Whether a masked store takes as long as a dozen ordinary ones."""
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

    def capacities(self, element_bytes: int, usable_cpus: int) -> Capacities:
        sizes = self.vector_bytes, CACHE_LINE, *self.caches
        lanes, line, cache, shared = (each // element_bytes for each in sizes)
        return Capacities(lanes, line, cache, shared, self.registers, self.cores or usable_cpus)


@functools.cache
def host_caches() -> Caches:
    """This machine's caches, or typical ones if it does not report them."""
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            kibibytes = int((cache / "size").read_text().strip().removesuffix("K"))
            sizes[int((cache / "level").read_text())] = kibibytes << 10
    return Caches(sizes.get(2, Caches().private), sizes.get(3, Caches().shared))


@functools.cache
def host_processor() -> Processor:
    import llvmlite.binding as llvm  # Loading LLVM would double the time of `import treadle`.

    present = llvm.get_host_cpu_features()
    enabled = frozenset(name for name, on in present.items() if on)
    return Processor(llvm.get_host_cpu_name(), enabled, frozenset(present) - enabled)


def processor_named(name: str, attributes: str) -> Processor:
    """The processor of `-mcpu=name -mattr=attributes`. Only "native" depends on this machine."""
    if IS_X86 and name in _X86_PROCESSORS:
        features, caches = _X86_PROCESSORS[name]
        processor = Processor(name, features, _RARE - features, caches, _TYPICAL_CORES)
    elif name in ("native", host_processor().name):
        processor = replace(host_processor(), caches=host_caches())
    else:
        known = ", ".join(sorted(_X86_PROCESSORS)) if IS_X86 else host_processor().name
        raise TargetError(
            f"unknown processor -mcpu={name}",
            hint=f'plain "llvm" means this machine; the other choices are {known}',
        )
    return functools.reduce(_with_attribute, filter(None, attributes.split(",")), processor)


def _with_attribute(processor: Processor, attribute: str) -> Processor:
    feature, features, disabled = attribute.lstrip("+-"), processor.features, processor.disabled
    # LLVM lists every feature of the architecture here, whichever the host has.
    if feature not in host_processor().features | host_processor().disabled:
        raise TargetError(f"unknown processor feature {attribute!r} in -mattr")
    if not attribute.startswith("-"):
        return replace(processor, features=features | {feature}, disabled=disabled - {feature})
    if feature in ("64bit", "sse", "sse2", "neon", "fp-armv8"):
        raise TargetError(f"-mattr cannot turn off {feature}: every kernel needs it")
    # LLVM also turns off whatever builds on a feature.
    lost = {feature}
    if feature in _AVX:
        lost |= (_V3 - _V2) | {each for each in features if each.startswith("avx")}
    elif feature in ("avx2", "avx512f"):
        lost |= {each for each in features if each.startswith("avx512")}
    return replace(processor, features=features - lost, disabled=disabled | {feature})
