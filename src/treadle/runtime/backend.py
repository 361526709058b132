"""What a CUDA card, an OpenCL device and the simulator each provide to arrays and modules."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.codegen.device_code import DeviceCode

Bytes = NDArray[np.uint8]


class Memory(ABC):
    """Bytes on a device, which are freed with this object."""

    # What goes in a DLTensor: an address, or a handle that is a multiple of 16.
    address: int
    size: int

    @abstractmethod
    def upload(self, data: Bytes) -> None:
        """Overwrite all of it with `size` contiguous bytes."""

    @abstractmethod
    def download(self, into: Bytes) -> None:
        """Wait for the kernels launched so far, and read all of it."""

    @abstractmethod
    def copy_from(self, other: Any) -> None:
        """Overwrite all of it with memory of the same size on the same device."""


@dataclass(frozen=True)
class LaunchShape:
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    # Zero unless the kernel has dynamic offsets.
    dynamic_shared_bytes: int


# Takes the kernel's buffers and then its scalars, each scalar as the NumPy type of its dtype.
Launcher = Callable[[LaunchShape, Sequence[Memory], Sequence[np.generic]], None]


@dataclass(frozen=True)
class Properties:
    name: str
    max_threads_per_block: int
    max_thread_dimensions: tuple[int, int, int]
    max_shared_memory_per_block: int
    warp_size: int
    compute_version: str


class Backend(ABC):
    """One device. Whatever goes wrong on it is raised as a `TreadleError`."""

    # The kind of target whose modules it runs.
    target_kind: str
    properties: Properties

    @abstractmethod
    def allocate(self, size: int) -> Memory:
        """Memory that nothing has written. `size` may be zero. Raises `AllocationError`."""

    @abstractmethod
    def load(self, code: DeviceCode) -> Sequence[Launcher]:
        """A launcher for each of the kernels, in order."""

    @abstractmethod
    def sync(self) -> None:
        """Wait for the kernels launched so far."""
