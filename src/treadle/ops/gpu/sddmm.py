"""sddmm on a GPU. Every block takes the same number of entries, so long rows are balanced.

Each thread first finds the row of one entry. Groups of threads then share each dot product.
"""

from dataclasses import dataclass
from typing import Any

from treadle import te
from treadle.ops.gpu.groups import BLOCK, group_for, halvings
from treadle.ops.gpu.threads import bind, sizes, split_into
from treadle.ops.problems import Choices, Program, Sparse, csr_placeholders
from treadle.ops.sizes import ceil_divide
from treadle.target import Target


@dataclass(frozen=True)
class Plan:
    dtype: str
    index_dtype: str
    width: int
    threads: int
    lanes: int
    # The steps of the binary search for an entry's row, enough for 2 ** row_bits rows.
    row_bits: int


def plan(problem: Sparse, target: Target) -> Plan:
    row_bits = min(8 * ceil_divide(max(problem.rows.bit_length(), 16), 8), 31)
    return Plan(problem.dtype, problem.index_dtype, problem.width, *group_for(problem), row_bits)


def choices(problem: Sparse, target: Target) -> Choices:
    return {"threads": halvings(group_for(problem)[0])}


def program(plan: Plan) -> Program:
    (rows, count), width = sizes("rows count"), plan.width
    starts, columns, values = csr_placeholders(plan, rows, te.size_var("entries", plan.index_dtype))
    left = te.placeholder((rows, width), plan.dtype, name="left")
    right = te.placeholder((count, width), plan.dtype, name="right")

    def last_row_started_by(entry: Any) -> Any:
        found = te.const(0, "int32")
        for bit in reversed(range(plan.row_bits)):
            guess = te.min(found + (1 << bit), rows)
            found = te.if_then_else(starts[guess] <= entry, guess, found)
        return found

    row: Any = te.compute(values.shape, last_row_started_by, name="row")
    k = te.reduce_axis((0, width), name="k")
    dot: Any = te.compute(
        values.shape, lambda e: te.sum(left[row[e], k] * right[columns[e], k], axis=k), name="dot"
    )
    out: Any = te.compute(values.shape, lambda e: values[e] * dot[e], name="out")

    s = te.create_schedule(out.op)
    groups = BLOCK // plan.threads
    block, _, group = split_into(s[out], out.op.axis[0], plan.threads, groups)
    bind(s[out], block_x=block, thread_y=group)
    s[row].compute_at(s[out], block)
    y, x = s[row].split(row.op.axis[0], plan.threads)
    bind(s[row], thread_y=y, thread_x=x)

    _, thread, lane = split_into(s[dot], k, plan.threads, plan.lanes)
    partial = s.rfactor(dot, s[dot].fuse(thread, lane))
    thread, lane = s[dot].split(s[dot].op.reduce_axis[0], plan.lanes)
    s[dot].compute_at(s[out], group)
    bind(s[dot], thread_x=thread)
    s[partial].compute_at(s[dot], thread)
    lanes, entry = s[partial].op.axis
    s[partial].reorder(entry, *s[partial].op.reduce_axis, lanes)
    s[partial].vectorize(lanes)
    return Program(s, [starts, columns, values, left, right, out])
