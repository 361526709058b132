"""softmax on a GPU."""

import math
from dataclasses import dataclass
from typing import Any

from treadle import te
from treadle.ops.gpu.rows import RowGroup, Rows, row_group_for, row_groups_for
from treadle.ops.gpu.threads import WARP, bind, sizes
from treadle.ops.problems import Choices, Program, Softmax
from treadle.ops.sizes import ceil_pow2
from treadle.target import Target

_BLOCK = 256


@dataclass(frozen=True)
class Plan:
    dtype: str
    # Along the last axis a group of threads takes a row. Otherwise a block takes adjacent columns.
    row_group: RowGroup | None
    columns: int | None


def plan(problem: Softmax, target: Target) -> Plan:
    if problem.inner > 1:
        return Plan(problem.dtype, None, min(ceil_pow2(problem.inner), WARP))
    return Plan(problem.dtype, row_group_for(problem.dtype, problem.length, target), None)


def choices(problem: Softmax, target: Target) -> Choices:
    if problem.inner > 1:
        return {"columns": [WARP >> power for power in range(4)]}
    return {"team": row_groups_for(problem.dtype, problem.length, target)}


def program(plan: Plan) -> Program:
    if plan.row_group is None:
        return _down_columns(plan.dtype, plan.columns or WARP)
    count, length = sizes("rows length")
    x = te.placeholder((count, length), plan.dtype, name="x")
    rows = Rows(plan.row_group, count, length)
    held = rows.read(x, -math.inf)
    peak = rows.reduce("peak", te.max, lambda at: held[at])
    powers = rows.each("powers", lambda at: te.exp(held[at] - peak[at[0]]))
    total = rows.reduce("total", te.sum, lambda at: powers[at])
    scale: Any = te.compute((count,), lambda i: 1 / total[i], name="scale")
    out: Any = te.compute(rows.shape, lambda i, j: powers[rows.place(i, j)] * scale[i], name="out")
    return Program(rows.schedule(out, scale), [x, out])


def _down_columns(dtype: str, columns: int) -> Program:
    rows, length, inner = sizes("rows length inner")
    x = te.placeholder((rows, length, inner), dtype, name="x")
    j, k = (te.reduce_axis((0, length), name=name) for name in "jk")
    peak: Any = te.compute((rows, inner), lambda i, c: te.max(x[i, j, c], axis=j), name="peak")
    total: Any = te.compute(
        (rows, inner), lambda i, c: te.sum(te.exp(x[i, k, c] - peak[i, c]), axis=k), name="total"
    )
    out: Any = te.compute(
        x.shape, lambda i, p, c: te.exp(x[i, p, c] - peak[i, c]) / total[i, c], name="out"
    )

    s = te.create_schedule(out.op)
    row, position, column = out.op.axis
    outer, share = s[out].split(position, _BLOCK // columns)
    group, column = s[out].split(column, columns)
    s[out].reorder(row, group, share, column, outer)
    bind(s[out], block_x=s[out].fuse(row, group), thread_y=share, thread_x=column)
    for stage, axis in ((peak, j), (total, k)):
        s[stage].compute_at(s[out], column)
        bind(s[stage], thread_y=s[stage].split(axis, _BLOCK // columns)[1])
    return Program(s, [x, out])
