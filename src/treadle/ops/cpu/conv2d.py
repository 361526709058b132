"""conv2d on the CPU: `oplib`'s formula, which the automatic scheduler tiles."""

from dataclasses import dataclass, replace
from typing import Any

from treadle import oplib, te
from treadle.ops.cpu.automatic import Formula, ranks, scheduled
from treadle.ops.problems import ACTIVATIONS, Choices, Conv2d, Program
from treadle.target import Target

_TYPICAL_BATCH = 8


@dataclass(frozen=True)
class Plan:
    # With a typical batch. All its other sizes are compiled in, and so is a batch of 1.
    problem: Conv2d
    target: str
    # Among the scheduler's plans.
    rank: int = 0


def plan(problem: Conv2d, target: Target) -> Plan:
    return Plan(replace(problem, batch=1 if problem.batch == 1 else _TYPICAL_BATCH), str(target))


def choices(problem: Conv2d, target: Target) -> Choices:
    return ranks(_formula(plan(problem, target).problem), str(target))


def program(plan: Plan) -> Program:
    return scheduled(_formula(plan.problem), plan.target, plan.rank)


def _formula(kind: Conv2d) -> Formula:
    batch: Any = 1 if kind.batch == 1 else te.size_var("batch")
    x = te.placeholder((batch, kind.channels, kind.height, kind.width), kind.dtype, "x")
    weight = te.placeholder((kind.filters, kind.channels, *kind.window), kind.dtype, "weight")
    bias = [te.placeholder((kind.filters,), kind.dtype, "bias")] * kind.has_bias
    geometry = kind.stride, kind.padding, kind.dilation
    out = total = oplib.conv2d(x, weight, bias[0] if bias else None, *geometry)
    if kind.activation is not None:
        out = te.compute(total.shape, lambda *at: ACTIVATIONS[kind.activation](total[at]), "out")
    return [x, weight, *bias, out], {} if kind.batch == 1 else {batch: kind.batch}
