"""What the sparse schedules share. Only the width is compiled in, so a kernel serves any graph."""

from typing import Any

from treadle import te
from treadle.ops.problems import Sparse

_LEAST_PARALLEL_WORK = 1 << 15


def is_parallel(problem: Sparse) -> bool:
    return (problem.entries + problem.rows) * problem.width >= _LEAST_PARALLEL_WORK


def matrix_of(plan: Any, rows: Any, entries: Any) -> tuple[te.Tensor, te.Tensor, te.Tensor]:
    starts = te.placeholder((rows + 1,), plan.index_dtype, "starts")
    columns = te.placeholder((entries,), plan.index_dtype, "columns")
    return starts, columns, te.placeholder((entries,), plan.dtype, "values")
