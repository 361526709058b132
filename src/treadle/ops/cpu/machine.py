"""What the schedules need to know of a processor."""

from dataclasses import dataclass

import numpy as np

from treadle.runtime.thread_pool import usable_cpus
from treadle.target import CACHE_LINE, Target, host_caches, processor_of


@dataclass(frozen=True)
class Machine:
    # Elements in one vector register.
    lanes: int
    registers: int
    # Elements in a cache line.
    line: int
    # Elements that fit a core's own cache, and the one that all share.
    cache: int
    shared_cache: int
    cores: int

    @staticmethod
    def of(target: Target, dtype: str) -> "Machine":
        processor, size = processor_of(target), np.dtype(dtype).itemsize
        registers = 32 if processor.features & {"avx512f", "neon"} else 16
        sizes = processor.vector_bytes, CACHE_LINE, host_caches().private, host_caches().shared
        lanes, line, cache, shared_cache = (each // size for each in sizes)
        return Machine(lanes, registers, line, cache, shared_cache, usable_cpus())


def ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


def floor_pow2(most: int) -> int:
    """The greatest that is at most `most`, and at least one. Rounding lets shapes share kernels."""
    return 1 << max(most.bit_length() - 1, 0)
