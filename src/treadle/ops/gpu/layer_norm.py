"""layer_norm on a GPU.

Both moments are taken about a guess at the mean, so a large mean costs no accuracy. The guess is
itself measured from the row's first element, which makes it exact for a constant row.
"""

from dataclasses import dataclass
from typing import Any

from treadle import te
from treadle.ops.gpu.rows import RowGroup, Rows, row_group_for, row_groups_for
from treadle.ops.gpu.threads import sizes
from treadle.ops.problems import Choices, LayerNorm, Program, sums
from treadle.target import Target


@dataclass(frozen=True)
class Plan:
    dtype: str
    row_group: RowGroup
    has_weight: bool
    has_bias: bool


def plan(problem: LayerNorm, target: Target) -> Plan:
    row_group = row_group_for(problem.dtype, problem.length, target)
    return Plan(problem.dtype, row_group, problem.has_weight, problem.has_bias)


def choices(problem: LayerNorm, target: Target) -> Choices:
    return {"team": row_groups_for(problem.dtype, problem.length, target)}


def program(plan: Plan) -> Program:
    count, length = sizes("rows length")
    x = te.placeholder((count, length), plan.dtype, name="x")
    weight, bias = (te.placeholder((length,), plan.dtype, name=n) for n in ("weight", "bias"))
    eps, terms = te.var("eps", plan.dtype), length.astype(plan.dtype)
    rows = Rows(plan.row_group, count, length)
    held = rows.read(x, 0)
    first: Any = te.compute((count,), lambda i: x[i, 0], name="first")

    def distance(at: tuple[Any, ...], origin: Any) -> Any:
        offset = held[at] - origin[at[0]]
        return te.if_then_else(rows.is_inside(at), offset, te.const(0, plan.dtype))

    def moments(at: tuple[Any, ...]) -> Any:
        offset = distance(at, guess)
        return offset, offset * offset

    rough = rows.reduce("rough", te.sum, lambda at: distance(at, first))
    guess: Any = te.compute((count,), lambda i: first[i] + rough[i] / terms, name="guess")
    total, squares = rows.reduce("moments", sums, moments)
    shift: Any = te.compute((count,), lambda i: total[i] / terms, name="shift")

    def inverse_deviation(i: Any) -> Any:
        variance = squares[i] / terms - shift[i] * shift[i]
        return te.rsqrt(te.max(variance, te.const(0, plan.dtype)) + eps)

    scale: Any = te.compute((count,), inverse_deviation, name="scale")

    def normalised(i: Any, j: Any) -> Any:
        value = (held[rows.place(i, j)] - guess[i] - shift[i]) * scale[i]
        value = value * weight[j] if plan.has_weight else value
        return value + bias[j] if plan.has_bias else value

    out: Any = te.compute(rows.shape, normalised, name="out")
    args: list[Any] = [x, *[weight] * plan.has_weight, *[bias] * plan.has_bias, eps, out]
    return Program(rows.schedule(out, first, guess, shift, scale), args)
