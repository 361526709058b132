"""Running kernels: arrays, devices and modules."""

from treadle.runtime.benchmark import BenchmarkResult
from treadle.runtime.device import Device, enabled
from treadle.runtime.device_module import DeviceModule
from treadle.runtime.kernel import Kernel
from treadle.runtime.loading import load_module
from treadle.runtime.module import Module
from treadle.runtime.ndarray import NDArray
from treadle.runtime.registry import remove_global_func

__all__ = [
    "BenchmarkResult",
    "Device",
    "DeviceModule",
    "Kernel",
    "Module",
    "NDArray",
    "enabled",
    "load_module",
    "remove_global_func",
]
