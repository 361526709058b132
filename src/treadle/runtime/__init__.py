"""Running kernels: arrays, devices and modules."""

from treadle.runtime.device import Device, enabled
from treadle.runtime.module import BenchmarkResult, Kernel, Module
from treadle.runtime.ndarray import NDArray

__all__ = ["BenchmarkResult", "Device", "Kernel", "Module", "NDArray", "enabled"]
