"""Layer normalisation. The variance is taken about the mean, so a large mean costs no accuracy."""

from dataclasses import dataclass, replace
from typing import Any

from treadle import te
from treadle.ops.cpu.machine import Machine
from treadle.ops.cpu.rows import Rows
from treadle.ops.problems import LayerNorm, Program
from treadle.target import Target


@dataclass(frozen=True)
class Plan:
    # With its sizes left out.
    problem: LayerNorm
    rows: Rows


def plan(problem: LayerNorm, target: Target) -> Plan:
    machine, elements = Machine.of(target, problem.dtype), problem.rows * problem.length
    return Plan(replace(problem, rows=0, length=0), Rows.chosen(machine, elements, problem.length))


def program(plan: Plan) -> Program:
    kind, dtype = plan.problem, plan.problem.dtype
    rows, length, eps = te.size_var("rows"), te.size_var("length"), te.var("eps", dtype)
    x = te.placeholder((rows, length), dtype, "x")
    weight, bias = (te.placeholder((length,), dtype, name) for name in ("weight", "bias"))
    j, k = (te.reduce_axis((0, length), name) for name in "jk")

    total = te.compute((rows,), lambda i: te.sum(x[i, j], axis=j), "total")
    mean = te.compute((rows,), lambda i: total[i] / length.astype(dtype), "mean")
    squares = te.compute(
        (rows,), lambda i: te.sum((x[i, k] - mean[i]) * (x[i, k] - mean[i]), axis=k), "squares"
    )
    scale = te.compute(
        (rows,), lambda i: te.rsqrt(squares[i] / length.astype(dtype) + eps), "scale"
    )

    def normalised(i: Any, j: Any) -> Any:
        value = (x[i, j] - mean[i]) * scale[i]
        value = value * weight[j] if kind.has_weight else value
        return value + bias[j] if kind.has_bias else value

    out = te.compute(x.shape, normalised, "out")
    s = te.create_schedule(out.op)
    plan.rows.schedule(s, out)
    return Program(s, [x, *[weight] * kind.has_weight, *[bias] * kind.has_bias, eps, out])
