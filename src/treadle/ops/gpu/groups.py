"""Helpers for spmm and sddmm on a GPU, where a group of threads spans the width of a dense row."""

from treadle.ops.gpu.threads import WARP, lanes_of
from treadle.ops.problems import Sparse
from treadle.ops.sizes import ceil_divide, ceil_pow2

BLOCK = 128


def group_for(problem: Sparse) -> tuple[int, int]:
    """A group's threads (at most a warp), and the adjacent elements that each one loads."""
    widest = lanes_of(problem.dtype)
    lanes = widest if problem.width % widest == 0 else 1
    return min(ceil_pow2(ceil_divide(problem.width, lanes)), WARP), lanes


def halvings(most: int) -> list[int]:
    return [most >> power for power in range(most.bit_length())]
