"""The device code of one GPU module: its kernels, their source and any saved binaries."""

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
    # NVRTC's output when the module was saved: cubins by architecture, and the PTX of the first.
    cubins: Mapping[str, bytes] = field(default_factory=dict)
    ptx: str = ""
