"""What the sparse schedules share. Only the width is compiled in, so a kernel serves any graph."""

from dataclasses import dataclass
from typing import Any

from treadle import te
from treadle.ops.cpu.machine import Machine
from treadle.ops.problems import Sparse
from treadle.target import Target

_LEAST_PARALLEL_WORK = 1 << 15


@dataclass(frozen=True)
class Plan:
    dtype: str
    index_dtype: str
    width: int
    lanes: int
    # How many vectors of totals stay in registers.
    vectors: int
    rows_per_task: int
    is_parallel: bool


def plan(problem: Sparse, target: Target) -> Plan:
    machine = Machine.of(target, problem.dtype)
    is_parallel = (problem.entries + problem.rows) * problem.width >= _LEAST_PARALLEL_WORK
    layout = problem.width, machine.lanes, machine.registers // 2
    return Plan(problem.dtype, problem.index_dtype, *layout, 32, is_parallel)


def matrix_of(plan: Plan, rows: Any, entries: Any) -> tuple[te.Tensor, te.Tensor, te.Tensor]:
    starts = te.placeholder((rows + 1,), plan.index_dtype, "starts")
    columns = te.placeholder((entries,), plan.index_dtype, "columns")
    return starts, columns, te.placeholder((entries,), plan.dtype, "values")
