"""spmm on the CPU. A strip of each row of the result is accumulated in registers.

Where each row of `x` is read many times, it pays to pack a strip of it first: the copy is aligned,
and may fit a cache that `x` overflows.
"""

from dataclasses import dataclass
from typing import Any

from treadle import te
from treadle.ops.problems import Choices, Program, Sparse, csr_placeholders
from treadle.ops.sizes import capacities_of, ceil_divide, floor_pow2
from treadle.target import Target

# How often a row must be read for packing it to pay.
_LEAST_USES = 16


@dataclass(frozen=True)
class Plan:
    dtype: str
    index_dtype: str
    width: int
    strip: int
    # "none", "shared" for one copy of a strip, or "private" for a copy in each task.
    packing: str
    rows_per_task: int
    # With private copies, among how many tasks the rows are divided.
    row_parts: int
    is_parallel: bool


def plan(problem: Sparse, target: Target) -> Plan:
    machine, count, width = capacities_of(target, problem.dtype), problem.count, problem.width
    strip, packing = machine.lanes * machine.registers // 2, "none"
    uses, parts = problem.entries // count, ceil_divide(machine.cores, ceil_divide(width, strip))
    fitting = floor_pow2(machine.shared_cache // 2 // count)
    # Unless it is aligned to a cache line, such a row costs two misses instead of one.
    is_one_far_line = width == machine.line and count * width > machine.shared_cache // 4
    is_better = fitting <= width // 3 or is_one_far_line
    if uses >= _LEAST_USES and machine.line <= fitting and is_better:
        strip, packing = min(strip, fitting), "shared"
    elif uses >= 2 * _LEAST_USES * parts and width >= strip and count * strip <= 2 * machine.cache:
        packing = "private"
    layout = min(strip, width), packing, 32, parts if packing == "private" else 1
    return Plan(problem.dtype, problem.index_dtype, width, *layout, problem.is_worth_threads)


def choices(problem: Sparse, target: Target) -> Choices:
    lanes = capacities_of(target, problem.dtype).lanes
    return {
        "strip": [min(lanes * count, problem.width) for count in (1, 2, 3, 4, 6, 8, 12, 16, 24)],
        "packing": ["none", "shared", "private"],
        "rows_per_task": [1, 8, 32, 256],
        "row_parts": [2**power for power in range(7)],
        "is_parallel": [True, False],
    }


def program(plan: Plan) -> Program:
    rows, count, entries = (te.size_var(name, "int64") for name in ("rows", "count", "entries"))
    starts, columns, values = csr_placeholders(plan, rows, entries)
    x, strip = te.placeholder((count, plan.width), plan.dtype, "x"), plan.strip
    strips, is_packed = ceil_divide(plan.width, strip), plan.packing != "none"

    def padded(at: Any, row: Any, lane: Any) -> Any:
        feature = at * strip + lane
        return te.if_then_else(feature < plan.width, x[row, feature], te.const(0, plan.dtype))

    packed = te.compute((strips, count, strip), padded, "packed")

    def element(row: Any, at: Any, lane: Any) -> Any:
        entry = te.reduce_axis((starts[row], starts[row + 1]), "entry")
        column = columns[entry]
        picked = packed[at, column, lane] if is_packed else padded(at, column, lane)
        return te.sum(values[entry] * picked, axis=entry)

    total = te.compute((rows, strips, strip), element, "total")
    out = te.compute((rows, plan.width), lambda i, j: total[i, j // strip, j % strip], "out")

    s = te.create_schedule(out.op)
    at, lane = s[out].split(out.op.axis[1], strip)
    if plan.packing == "private":
        part, row = s[out].split(out.op.axis[0], nparts=plan.row_parts)
        s[out].reorder(at, part, row, lane)
        task = s[out].fuse(at, part)
    else:
        task, row = s[out].split(out.op.axis[0], plan.rows_per_task)
        s[out].reorder(*((at, task, row) if is_packed else (task, row, at)), lane)
    s[out].vectorize(lane)
    s[total].compute_at(s[out], row if is_packed else at)
    s[total].reorder(*total.op.reduce_axis, total.op.axis[2])
    s[total].vectorize(total.op.axis[2])
    if is_packed:
        s[packed].compute_at(s[out], task if plan.packing == "private" else at)
        s[packed].vectorize(packed.op.axis[2])
    if plan.is_parallel:
        s[out].parallel(task)
        if plan.packing == "shared":
            s[packed].parallel(packed.op.axis[1])
    return Program(s, [starts, columns, values, x, out])
