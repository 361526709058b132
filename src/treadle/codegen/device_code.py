"""The kernels of one GPU module."""

from dataclasses import dataclass

from treadle.ir.kernel import DeviceKernel
from treadle.target import Target


@dataclass(frozen=True, eq=False)
class DeviceCode:
    target: Target
    kernels: tuple[DeviceKernel, ...]
    # CUDA C++ or OpenCL C, and what each kernel is called in it.
    source: str
    symbols: tuple[str, ...]
