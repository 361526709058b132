"""What spmm and sddmm share: a group of threads that lies along the width of a dense row."""

from typing import Any

from treadle import te
from treadle.ops.gpu.threads import WARP, ceil_pow2, lanes_of, pieces
from treadle.ops.problems import Sparse

BLOCK = 128


def group_for(problem: Sparse) -> tuple[int, int]:
    """Its threads, and the adjacent elements that each loads. A narrow row takes part of a warp."""
    widest = lanes_of(problem.dtype)
    lanes = widest if problem.width % widest == 0 else 1
    return min(ceil_pow2(pieces(problem.width, lanes)), WARP), lanes


def halvings(most: int) -> list[int]:
    return [most >> power for power in range(most.bit_length())]


def matrix(dtype: str, index_dtype: str, rows: Any) -> list[Any]:
    entries = te.size_var("entries", index_dtype)
    return [
        te.placeholder((rows + 1,), index_dtype, name="starts"),
        te.placeholder((entries,), index_dtype, name="columns"),
        te.placeholder((entries,), dtype, name="values"),
    ]
