"""layer_norm on the CPU, with the mean and the variance from one pass.

That pass measures from a guess at the mean, or else a large mean would swamp the variance. The
guess is the mean of an eighth of the row, which cannot be more than sqrt(7) deviations out.
"""

from dataclasses import dataclass, replace
from typing import Any

from treadle import te
from treadle.ops.cpu.rows import Rows
from treadle.ops.problems import Choices, LayerNorm, Program, sums
from treadle.ops.sizes import capacities_of, floor_pow2
from treadle.target import Target

_MOST_ROWS_TOGETHER = 4


@dataclass(frozen=True)
class Plan:
    # With its sizes left out.
    problem: LayerNorm
    rows: Rows


def plan(problem: LayerNorm, target: Target) -> Plan:
    machine, elements = capacities_of(target, problem.dtype), problem.rows * problem.length
    rows = Rows.chosen(machine, elements, problem.length)
    if (problem.has_weight or problem.has_bias) and 4 * problem.length > machine.cache:
        # One row, in and out, would push the weight and the bias out of the cache.
        most = min(_MOST_ROWS_TOGETHER, problem.rows // (2 * machine.cores))
        rows = replace(rows, together=floor_pow2(most))
    return Plan(replace(problem, rows=0, length=0), rows)


def choices(problem: LayerNorm, target: Target) -> Choices:
    return {**Rows.choices(capacities_of(target, problem.dtype)), "rows.together": [1, 2, 4, 8]}


def program(plan: Plan) -> Program:
    kind, dtype = plan.problem, plan.problem.dtype
    rows, length, eps = te.size_var("rows"), te.size_var("length"), te.var("eps", dtype)
    x = te.placeholder((rows, length), dtype, "x")
    weight, bias = (te.placeholder((length,), dtype, name) for name in ("weight", "bias"))
    few, share = (length + 7) // 8, 1 / length.astype(dtype)
    j, k = te.reduce_axis((0, few), "j"), te.reduce_axis((0, length), "k")

    sample = te.compute((rows,), lambda i: te.sum(x[i, j] - x[i, 0], axis=j), "sample")
    guess = te.compute((rows,), lambda i: x[i, 0] + sample[i] / few.astype(dtype), "guess")

    def moments(i: Any) -> Any:
        distance = x[i, k] - guess[i]
        return sums((distance, distance * distance), axis=k)

    total, squares = te.compute((rows,), moments, "moments")

    def inverse_deviation(i: Any) -> Any:
        variance = squares[i] * share - (total[i] * share) * (total[i] * share)
        return te.rsqrt(te.max(variance, te.const(0, dtype)) + eps)

    scale = te.compute((rows,), inverse_deviation, "scale")
    # The guess and its error are subtracted separately, since their sum would be rounded.
    shift = te.compute((rows,), lambda i: -total[i] * share * scale[i], "shift")

    def normalised(i: Any, j: Any) -> Any:
        value = (x[i, j] - guess[i]) * scale[i] + shift[i]
        value = value * weight[j] if kind.has_weight else value
        return value + bias[j] if kind.has_bias else value

    out = te.compute(x.shape, normalised, "out")
    s = te.create_schedule(out.op)
    plan.rows.schedule(s, out)
    return Program(s, [x, *[weight] * kind.has_weight, *[bias] * kind.has_bias, eps, out])
