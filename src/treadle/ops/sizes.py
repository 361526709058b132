"""The machine's capacities, and rounding sizes, for the operators' schedules."""

from typing import Any

import numpy as np

from treadle.runtime.thread_pool import usable_cpus
from treadle.target import Target
from treadle.target.cpu import Capacities


def capacities_of(target: Target, dtype: str) -> Capacities:
    return target.processor.capacities(np.dtype(dtype).itemsize, usable_cpus())


def ceil_divide(a: Any, b: int) -> Any:
    """For an integer, or a symbolic size."""
    return (a + (b - 1)) // b


def ceil_pow2(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def floor_pow2(most: int) -> int:
    """The greatest power of two up to `most`, or one. Rounding lets shapes share kernels."""
    return 1 << max(most.bit_length() - 1, 0)
