"""softmax on the CPU, with one exponential for each element."""

import math
from dataclasses import dataclass
from typing import Any

from treadle import te
from treadle.ops.cpu.decay import decay
from treadle.ops.cpu.rows import Rows, in_lanes
from treadle.ops.problems import Choices, Program, Softmax
from treadle.ops.sizes import capacities_of
from treadle.target import Target

# One instruction, where `te.max` takes three to propagate NaN. Here the exponential does that.
_greatest = te.comm_reducer(
    lambda a, b: te.if_then_else(a > b, a, b), lambda dtype: te.const(-math.inf, dtype), "greatest"
)


@dataclass(frozen=True)
class Plan:
    dtype: str
    has_inner: bool
    rows: Rows


def plan(problem: Softmax, target: Target) -> Plan:
    elements, has_inner = problem.rows * problem.length * problem.inner, problem.inner > 1
    adjacent = problem.inner if has_inner else problem.length
    machine, terms = capacities_of(target, problem.dtype), problem.length if has_inner else 0
    return Plan(problem.dtype, has_inner, Rows.chosen(machine, elements, adjacent, terms))


def choices(problem: Softmax, target: Target) -> Choices:
    return Rows.choices(capacities_of(target, problem.dtype))


def program(plan: Plan) -> Program:
    rows, length = te.size_var("rows"), te.size_var("length")
    inner = [te.size_var("inner")] * plan.has_inner
    x = te.placeholder((rows, length, *inner), plan.dtype, "x")

    def across(reducer: Any, tensor: te.Tensor, name: str) -> Any:
        k = te.reduce_axis((0, length), "k")
        return te.compute((rows, *inner), lambda i, *at: reducer(tensor[i, k, *at], axis=k), name)

    peak = across(_greatest, x, "peak")
    power = te.compute(x.shape, lambda i, j, *at: decay(x[i, j, *at] - peak[i, *at]), "power")
    total = across(te.sum, power, "total")
    scale = te.compute(total.shape, lambda *at: 1 / total[at], "scale")
    out = te.compute(x.shape, lambda i, j, *at: power[i, j, *at] * scale[i, *at], "out")

    s = te.create_schedule(out.op)
    if not plan.has_inner:
        plan.rows.schedule(s, out)
        return Program(s, [x, out])
    # Neighbouring columns are independent, and so are the lanes.
    i, j, column = out.op.axis
    strip, lane = s[out].split(column, plan.rows.lanes)
    s[out].reorder(i, strip, j, lane)
    task = s[out].fuse(i, strip)
    s[out].vectorize(lane)
    for each in (peak, power, total, scale):
        s[each].compute_at(s[out], task)
        in_lanes(s[each], plan.rows.is_long and each is total)
    if plan.rows.is_parallel:
        s[out].parallel(task)
    return Program(s, [x, out])
