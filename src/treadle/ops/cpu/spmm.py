"""A sparse matrix times a dense one. A strip of each row of the result is summed in registers."""

from typing import Any

from treadle import te
from treadle.ops.cpu.sparse import Plan, matrix_of, plan
from treadle.ops.problems import Program

__all__ = ["plan", "program"]


def program(plan: Plan) -> Program:
    rows, count, entries = (te.size_var(name, "int64") for name in ("rows", "count", "entries"))
    starts, columns, values = matrix_of(plan, rows, entries)
    x = te.placeholder((count, plan.width), plan.dtype, "x")

    def element(row: Any, feature: Any) -> Any:
        entry = te.reduce_axis((starts[row], starts[row + 1]), "entry")
        return te.sum(values[entry] * x[columns[entry], feature], axis=entry)

    out = te.compute((rows, plan.width), element, "out")

    s = te.create_schedule(out.op)
    task, row = s[out].split(out.op.axis[0], plan.rows_per_task)
    strip, lane = s[out].split(out.op.axis[1], min(plan.lanes * plan.vectors, max(plan.width, 1)))
    s[out].reorder(task, row, strip, out.op.reduce_axis[0], lane)
    s[out].vectorize(lane)
    if plan.is_parallel:
        s[out].parallel(task)
    return Program(s, [starts, columns, values, x, out])
