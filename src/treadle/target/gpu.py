"""The description of a GPU: its launch limits, shared memory and multiprocessors."""

import re
from dataclasses import dataclass

from treadle.errors import TargetError

DEFAULT_ARCH = "sm_80"
# The most shared memory that a block can ask for, in KiB, by compute capability.
_SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 88: 99, 89: 99, 90: 227, 120: 99, 121: 99}
_MOST_SHARED_KIB = 227
# The multiprocessors of a well-known GPU of each capability, such as the A100 and the H100.
_MULTIPROCESSORS = {75: 40, 80: 108, 86: 82, 87: 16, 89: 128, 90: 132, 100: 148, 120: 170}


@dataclass(frozen=True)
class Gpu:
    """What a build may assume of a GPU. A launch is checked against the real device too."""

    threads_per_block: int
    block_limits: tuple[int, int, int]
    grid_limits: tuple[int, int, int]
    shared_bytes: int
    # Beyond this, a kernel must use dynamic shared memory.
    static_shared_bytes: int
    has_shuffles: bool
    aligns_vectors: bool
    # Such as 80 for sm_80. None for OpenCL.
    capability: int | None = None
    # The default is for a target that names no GPU.
    multiprocessors: int = 128


def opencl_gpu() -> Gpu:
    """Devices differ widely, so only what no GPU can run is refused ahead of the launch."""
    shared, grid = _MOST_SHARED_KIB << 10, 2**31 - 1
    return Gpu(1024, (1024, 1024, 1024), (grid, grid, grid), shared, shared, False, False)


def cuda_gpu(arch: str | None) -> Gpu:
    """The GPU of `-arch=arch`. Without one it has the limits of `DEFAULT_ARCH`."""
    if not (match := re.fullmatch(r"sm_([0-9]{2,3})[af]?", DEFAULT_ARCH if arch is None else arch)):
        raise TargetError(f"unknown CUDA architecture {arch!r}", hint="write it as in -arch=sm_80")
    capability = int(match[1])
    shared = _SHARED_KIB.get(capability, _MOST_SHARED_KIB if capability > 90 else 48) << 10
    count = _MULTIPROCESSORS.get(capability if arch else 0, Gpu.multiprocessors)
    grid = 2**31 - 1, 65535, 65535
    return Gpu(1024, (1024, 1024, 64), grid, shared, 48 << 10, True, True, capability, count)
