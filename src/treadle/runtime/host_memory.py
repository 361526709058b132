"""Memory for arrays on the CPU."""

import contextlib
import itertools
import mmap

import numpy as np
from numpy.typing import NDArray

from treadle.target.cpu import CACHE_LINE

_HUGE_PAGE = 2 << 20
# From here on, a kernel that sweeps an array in small pages keeps missing the TLB.
_SMALLEST_HUGE_ARRAY = 512 << 10
# Arrays start at different places in a page, or their elements would compete for cache sets.
_STAGGERS = itertools.cycle(range(0, 16 * 17 * CACHE_LINE, 17 * CACHE_LINE))


def allocate(count: int) -> NDArray[np.uint8]:
    """`count` bytes that start on a cache line, in huge pages if they are many."""
    if count < _SMALLEST_HUGE_ARRAY or not hasattr(mmap, "MADV_HUGEPAGE"):
        raw = np.empty(count + CACHE_LINE, np.uint8)
        start = -raw.ctypes.data % CACHE_LINE
    else:
        stagger = next(_STAGGERS)
        pages = -(-(count + stagger) // _HUGE_PAGE) + 1
        region = mmap.mmap(-1, pages * _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(OSError):  # Not every kernel has them.
            region.madvise(mmap.MADV_HUGEPAGE)
        raw = np.frombuffer(region, np.uint8)
        start = -raw.ctypes.data % _HUGE_PAGE + stagger
    return raw[start : start + count]
