"""The interface that CUDA, OpenCL and the simulator each implement for arrays and modules."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.codegen.device_code import DeviceCode
from treadle.errors import DeviceError, TargetError
from treadle.ir.kernel import DeviceKernel

Bytes = NDArray[np.uint8]


class Unavailable(TargetError):
    """Why a device cannot be opened."""

    def __init__(self, reason: str, hint: str | None = None) -> None:
        super().__init__(reason, hint=hint)


class DeviceTaken(DeviceError):
    """The device admits one process at a time, and another has it."""


class Memory(ABC):
    """Bytes on a device, which are freed with this object."""

    # What goes in a DLTensor: an address, or a handle that is a multiple of 16. It is never zero,
    # and two live objects have the same only if one of them is borrowed.
    address: int
    size: int
    # Whether it is another library's, so that it may overlap other memory in any way.
    is_borrowed = False
    # If it is borrowed for one call, the stream that its library is using. Otherwise it belongs
    # to the default stream.
    stream: int | None = None
    # False for what a call takes on another stream, which is that stream's until the call ends.
    is_lasting = True
    # Its bytes, if the host can look at them while kernels run.
    host_view: Bytes | None = None

    @abstractmethod
    def upload(self, data: Bytes) -> None:
        """Overwrite all of it with `size` contiguous bytes."""

    @abstractmethod
    def download(self, into: Bytes) -> None:
        """Wait for the kernels launched so far, and read all of it."""

    @abstractmethod
    def copy_from(self, other: Any) -> None:
        """Overwrite all of it with memory of the same size on the same device."""

    def release(self) -> None:  # noqa: B027
        """Called when nothing will use it again. Unlike a finaliser, this may raise."""


@dataclass(frozen=True)
class LaunchShape:
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    # Zero unless the kernel has dynamic offsets.
    dynamic_shared_bytes: int


FEWER_RESOURCES = "bind fewer threads to a block, or give each a smaller local tile"


def describe_launch(kernel: DeviceKernel, shape: LaunchShape) -> str:
    grid, block = (" x ".join(map(str, extents)) for extents in (shape.grid, shape.block))
    return f"{kernel.stage} (declared at {kernel.source}) as {grid} blocks of {block} threads"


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
    # Whether only one process at a time can use it.
    is_exclusive: bool = False


class Backend(ABC):
    """One device. Whatever goes wrong on it is raised as a `TreadleError`."""

    # The kind of target whose modules it runs.
    target_kind: str
    properties: Properties

    @abstractmethod
    def allocate(self, size: int) -> Memory:
        """Memory that nothing has written. `size` may be zero. Raises `AllocationError`."""

    def allocate_report(self, size: int) -> Memory:
        """Zeroed memory for the report of a failed check. It must not wait for queued kernels."""
        memory = self.allocate(size)
        memory.upload(np.zeros(size, np.uint8))
        return memory

    @abstractmethod
    def load(self, code: DeviceCode) -> Sequence[Launcher]:
        """A launcher for each of the kernels, in order."""

    @abstractmethod
    def sync(self) -> None:
        """Wait for the kernels launched so far."""

    def keep_for_graph(self, things: Iterable[object]) -> None:  # noqa: B027
        """Inside `ordered`: if the work is being captured, keep these as long as its graph."""

    def seconds_of(self, work: Callable[[], None]) -> float | None:
        """Wait for the kernels that `work` launches, and give their time on the device's clock.

        None if the device cannot tell.
        """
        work()
        self.sync()
        return None

    def ordered(
        self, streams: Sequence[int] = (), uses_own: bool = True, waits: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """A context whose queued work is ordered with the caller's work on its own streams.

        `streams` are those of the libraries whose arrays it uses, and `uses_own` says whether it
        uses any other array. With `waits` it has finished at the end. Only CUDA has streams.
        """
        return contextlib.nullcontext()
