"""Arrays that expose a kernel's stray reads and writes."""

import ctypes
import mmap

import numpy as np

GUARD_BYTES = 256
PROT_NONE = 0

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class GuardedArray:
    """A copy of `data` in pages of its own, between two pages that crash when touched.

    It lies `gap` bytes from one of those. All the bytes around it are guard bytes.
    """

    def __init__(self, data, *, at_end, gap=0):
        page = mmap.PAGESIZE
        usable = (data.nbytes + 2 * gap) // page * page + page
        whole = np.frombuffer(mmap.mmap(-1, usable + 2 * page), "uint8")
        for offset in (0, page + usable):
            if _mprotect(whole.ctypes.data + offset, page, PROT_NONE):
                raise OSError(ctypes.get_errno(), "mprotect failed")
        self._bytes = whole[page:-page]
        # Varied, so that copying from one guard to another shows.
        self._bytes[:] = np.random.default_rng(whole.ctypes.data).integers(2, 255, usable, "uint8")
        self._start = usable - gap - data.nbytes if at_end else gap
        self.array = np.ndarray(data.shape, data.dtype, whole, page + self._start)
        self.array[...] = data
        self._before = self._bytes.copy()

    def changed_offsets(self):
        """The bytes that changed, counted from the array's first."""
        return np.flatnonzero(self._bytes != self._before) - self._start

    def stray_offsets(self):
        changed = self.changed_offsets()
        return changed[(changed < 0) | (changed >= self.array.nbytes)]


def guarded_input(data, rng):
    return GuardedArray(data, at_end=rng.random() < 0.7)


def poison_for(expected):
    """An array that differs from `expected` in every element."""
    if expected.dtype.kind == "f":
        return np.where(np.isnan(expected), 1234, np.nan).astype(expected.dtype)
    return np.asarray(~expected)


def guarded_output(expected, rng):
    """A poisoned array, whose alignment varies."""
    gap = GUARD_BYTES + expected.itemsize * rng.randrange(16)
    return GuardedArray(poison_for(expected), at_end=rng.random() < 0.5, gap=gap)
