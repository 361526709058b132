"""The sizes that the CPU schedules are fitted to, and ways to round them."""

import numpy as np

from treadle.runtime.thread_pool import usable_cpus
from treadle.target import Target
from treadle.target.cpu import Capacities


def capacities_of(target: Target, dtype: str) -> Capacities:
    return target.processor.capacities(np.dtype(dtype).itemsize, usable_cpus())


def ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


def floor_pow2(most: int) -> int:
    """The greatest power of two up to `most`, or one. Rounding lets shapes share kernels."""
    return 1 << max(most.bit_length() - 1, 0)
