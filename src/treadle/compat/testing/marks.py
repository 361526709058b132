"""`tvm.testing.requires_*`: decorators that skip a test unless this machine can run it."""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

from treadle.compat import devices
from treadle.compat.about import llvm_version_major
from treadle.compat.contrib import nvcc
from treadle.compat.testing.checks import load_pytest
from treadle.errors import TargetError
from treadle.runtime.device import Device
from treadle.target.cpu import host_processor

_DEFAULT_TARGETS = "llvm;cuda;opencl"
_ABSENT = """
    aarch64_sme aarch64_sve adreno_clml aprofile_aem_fvp arm_dot corstone300 cublas cudagraph cudnn
    hexagon hipblas libtorch matrixcore metal micro mrvl nccl nvptx openclml rocm rpc vitis_ai
    vulkan x86_amx
"""


def listed_targets() -> list[str]:
    """Those that TVM_TEST_TARGETS names, or else all of Treadle's."""
    given = os.environ.get("TVM_TEST_TARGETS") or _DEFAULT_TARGETS
    return list(dict.fromkeys(filter(None, map(str.strip, given.split(";")))))


def kind_of(target: Any) -> str:
    return str(target).strip().partition(" ")[0]


def device_enabled(target: Any) -> bool:
    """Whether tests can run on a target, and TVM_TEST_TARGETS allows its device."""
    if not devices.enabled(target):
        return False
    allowed = (devices.device(each) for each in listed_targets() if devices.enabled(each))
    return not os.environ.get("TVM_TEST_TARGETS") or devices.device(target) in allowed


def enabled_targets() -> list[tuple[str, Device]]:
    return [(each, devices.device(each)) for each in listed_targets() if device_enabled(each)]


class Requirement:
    """A decorator, bare or called, that skips a test unless this machine has something."""

    def __init__(self, name: str, is_met: Callable[[], bool], *labels: str) -> None:
        self._name, self._is_met, self._labels = name, is_met, labels

    def marks(self, support_required: str = "compile-and-run") -> list[Any]:
        mark = load_pytest().mark
        # Kernels for a GPU are built without one.
        only_builds = support_required == "compile-only" and "gpu" in self._labels
        lacks = support_required != "optional" and not only_builds and not self._is_met()
        labels = [getattr(mark, each) for each in self._labels]
        return [*labels, mark.skipif(lacks, reason=f"{self._name} is not available")]

    def __call__(self, func: Any = None, *, support_required: str = "compile-and-run") -> Any:
        if func is None:
            return functools.partial(self, support_required=support_required)
        for mark in self.marks(support_required):
            func = mark(func)
        return func


def _has_gpu(least: tuple[int, int] = (0, 0)) -> bool:
    if not device_enabled("cuda"):
        return False
    return nvcc.parse_compute_version(devices.cuda().compute_version) >= least


def _has_nvrtc(least: tuple[int, int]) -> bool:
    try:
        return nvcc.get_cuda_version() >= least
    except TargetError:
        return False


def _has_feature(name: str) -> Callable[[], bool]:
    return lambda: name in host_processor().features


def requires_cuda_compute_version(major_version: int, minor_version: int = 0) -> Requirement:
    name = f"CUDA {major_version}.{minor_version}"
    return Requirement(name, lambda: _has_gpu((major_version, minor_version)), "gpu", "cuda")


def requires_nvcc_version(major_version: int, minor_version: int = 0, *_: int) -> Requirement:
    wanted = major_version, minor_version
    return Requirement(f"NVRTC {wanted}", lambda: _has_gpu() and _has_nvrtc(wanted), "gpu", "cuda")


def requires_llvm_minimum_version(major_version: int) -> Requirement:
    return Requirement(f"LLVM {major_version}", lambda: llvm_version_major() >= major_version)


def requires_package(*packages: str) -> Requirement:
    return Requirement(" and ".join(packages), lambda: all(map(importlib.util.find_spec, packages)))


def skip_if_32bit(reason: str) -> Requirement:
    """Treadle runs only on 64 bits."""
    return Requirement("64 bits", lambda: True)


_REQUIREMENTS = {
    **{f"requires_{name}": Requirement(name, lambda: False) for name in _ABSENT.split()},
    "requires_cuda": Requirement("CUDA", _has_gpu, "gpu", "cuda"),
    "requires_gpu": Requirement("a GPU", lambda: _has_gpu() or device_enabled("opencl"), "gpu"),
    "requires_llvm": Requirement("LLVM", lambda: device_enabled("llvm"), "llvm"),
    "requires_opencl": Requirement("OpenCL", lambda: device_enabled("opencl"), "gpu", "opencl"),
    "requires_tensorcore": Requirement(
        "a GPU with tensor cores", lambda: _has_gpu((7, 0)), "gpu", "cuda", "tensorcore"
    ),
    "requires_x86": Requirement("x86", _has_feature("sse2")),
    "requires_x86_avx512": Requirement("AVX-512", _has_feature("avx512bw")),
    "requires_x86_vnni": Requirement("VNNI", _has_feature("avx512vnni")),
    "skip_if_wheel_test": Requirement("a source build", lambda: "WHEEL_TEST" not in os.environ),
    "slow": Requirement("time for slow tests", lambda: not os.environ.get("SKIP_SLOW_TESTS")),
    "uses_gpu": Requirement("nothing", lambda: True, "gpu"),
}
globals().update(_REQUIREMENTS)

LABELS = sorted({label for each in _REQUIREMENTS.values() for label in each._labels})
__all__ = [  # noqa: PLE0604
    "device_enabled",
    "enabled_targets",
    "requires_cuda_compute_version",
    "requires_llvm_minimum_version",
    "requires_nvcc_version",
    "requires_package",
    "skip_if_32bit",
    *_REQUIREMENTS,
]
