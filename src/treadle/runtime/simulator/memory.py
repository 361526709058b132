"""The simulator's global memory, which tracks which of its bytes have been written."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.errors import AllocationError
from treadle.ir.kernel import MOST_ALIGNMENT
from treadle.runtime.backend import Bytes, Memory

WRITTEN = 0xFF


def zeros(count: int, dtype: type[np.generic], purpose: str) -> NDArray[Any]:
    """An array whose pages cost nothing until they are touched."""
    try:
        return np.zeros(count, dtype)
    except (MemoryError, ValueError, OverflowError):
        size = count * np.dtype(dtype).itemsize
        raise AllocationError(
            f"the simulator cannot allocate {size:,} bytes for {purpose}",
            hint="simulate a smaller size",
        ) from None


class SimulatedMemory(Memory):
    def __init__(self, size: int) -> None:
        # The slack also gives an empty array an address of its own.
        raw = zeros(size + MOST_ALIGNMENT, np.uint8, "an array")
        start = -raw.ctypes.data % MOST_ALIGNMENT
        self.data: Bytes = raw[start : start + size]
        self.address, self.size = raw.ctypes.data + start, size
        # For each byte, `WRITTEN` or zero. None once all of them are written.
        self.marks: Bytes | None = zeros(size, np.uint8, "an array") if size else None

    def upload(self, data: Bytes) -> None:
        self.data[:] = data
        self.marks = None

    def download(self, into: Bytes) -> None:
        marks = self.marks
        # Where nothing was written every bit is set, which makes a NaN of any float.
        into[:] = self.data if marks is None else self.data | ~marks

    def copy_from(self, other: Any) -> None:
        self.data[:] = other.data
        self.marks = None if other.marks is None else other.marks.copy()

    def drop_full_marks(self) -> None:
        marks = self.marks
        if marks is not None and marks[-1] == WRITTEN and marks.min() == WRITTEN:
            self.marks = None
