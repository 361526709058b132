"""The kernels of one GPU module."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from treadle.ir.kernel import DeviceKernel
from treadle.target import Target


@dataclass(frozen=True, eq=False)
class DeviceCode:
    target: Target
    kernels: tuple[DeviceKernel, ...]
    # CUDA C++ or OpenCL C, and what each kernel is called in it.
    source: str
    symbols: tuple[str, ...]
    # What NVRTC made of the source when it was saved: cubins by architecture, and the first's PTX.
    cubins: Mapping[str, bytes] = field(default_factory=dict)
    ptx: str = ""
