"""matmul on the CPU: a plain formula, which the automatic scheduler tiles."""

from dataclasses import dataclass, replace
from typing import Any

from treadle import te
from treadle.ops.cpu.automatic import Formula, ranks, scheduled, typical
from treadle.ops.problems import ACTIVATIONS, Choices, Matmul, Program
from treadle.ops.stacks import Stacks
from treadle.target import Target


@dataclass(frozen=True)
class Plan:
    # With typical sizes. A size of 1 is compiled in.
    problem: Matmul
    target: str
    # Among the scheduler's plans.
    rank: int = 0
    # Whether the matrices' sizes are compiled in.
    is_exact: bool = False


# The first problem that a call has had under each plan.
_firsts: dict[Plan, Matmul] = {}
_LEAST_EXACT_FLOP = 1 << 21


def plan(problem: Matmul, target: Target) -> Plan:
    sizes = {e: typical(getattr(problem, e)) for e in ("batch", "rows", "depth", "columns")}
    stack = tuple(map(typical, problem.stack))
    return Plan(replace(problem, stack=stack, **sizes), str(target))  # type: ignore[arg-type]


def for_call(plan: Plan, problem: Matmul) -> Plan:
    """As in `jit`, sizes start as constants, and become symbolic when they change."""
    if (
        plan.rank
        or problem.flop < _LEAST_EXACT_FLOP
        or _firsts.setdefault(plan, problem) != problem
    ):
        return plan
    sizes = {"rows": problem.rows, "depth": problem.depth, "columns": problem.columns}
    return replace(plan, problem=replace(plan.problem, **sizes), is_exact=True)  # type: ignore[arg-type]


def choices(problem: Matmul, target: Target) -> Choices:
    return ranks(_formula(plan(problem, target).problem), str(target))


def program(plan: Plan) -> Program:
    return scheduled(_formula(plan.problem, plan.is_exact), plan.target, plan.rank)


def _formula(kind: Matmul, is_exact: bool = False) -> Formula:
    stacks = Stacks(kind.dimensions)
    sizes = dict(zip(stacks.sizes, kind.stack or (kind.batch,), strict=False))

    def size(name: str) -> Any:
        if is_exact or getattr(kind, name) == 1:
            return getattr(kind, name)
        sizes[var := te.size_var(name)] = getattr(kind, name)
        return var

    def operand(name: str, sides: tuple[Any, Any], is_transposed: bool) -> Any:
        step = -1 if is_transposed else 1
        tensor = te.placeholder((*stacks.shape(name), *sides[::step]), kind.dtype, name)
        return tensor, lambda n, *at: tensor[*stacks.indices(name, n), *at[::step]]

    rows, depth, columns = map(size, ("rows", "depth", "columns"))
    a, left = operand("a", (rows, depth), kind.a_is_transposed)
    b, right = operand("b", (depth, columns), kind.b_is_transposed)
    bias, k = te.placeholder((columns,), kind.dtype, "bias"), te.reduce_axis((0, depth), "k")

    def element(n: Any, i: Any, j: Any) -> Any:
        total = te.sum(left(n, i, k) * right(n, k, j), axis=k)
        return ACTIVATIONS[kind.activation](total + bias[j] if kind.has_bias else total)

    out = te.compute((stacks.batch, rows, columns), element, name="out")
    return [a, b, *[bias] * kind.has_bias, *stacks.scalars, out], sizes
