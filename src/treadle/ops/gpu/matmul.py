"""matmul on a GPU. All its sizes are symbolic."""

from dataclasses import dataclass
from typing import Any

from treadle import te
from treadle.ops.gpu.product import Factor, Product, Tiles, tile_choices, tiles_for
from treadle.ops.gpu.threads import sizes
from treadle.ops.problems import ACTIVATIONS, Choices, Matmul, Program
from treadle.ops.stacks import Stacks
from treadle.target import Target


@dataclass(frozen=True)
class Plan:
    dtype: str
    tiles: Tiles
    # The operands that have each dimension of the batch.
    holders: tuple[str, ...]
    a_is_transposed: bool
    b_is_transposed: bool
    has_bias: bool
    activation: str | None


def plan(problem: Matmul, target: Target) -> Plan:
    return Plan(
        problem.dtype,
        tiles_for(
            target.gpu, problem.dtype, problem.batch, problem.rows, problem.columns, problem.depth
        ),
        problem.dimensions,
        problem.a_is_transposed,
        problem.b_is_transposed,
        problem.has_bias,
        problem.activation,
    )


def choices(problem: Matmul, target: Target) -> Choices:
    return tile_choices(problem.dtype)


def program(plan: Plan) -> Program:
    (rows, depth, columns), stacks = sizes("rows depth columns"), Stacks(plan.holders)
    batch = stacks.batch if plan.holders else te.size_var("batch")

    def operand(name: str, extent: Any, ends_in_depth: bool) -> tuple[Any, Factor]:
        sides = (extent, depth) if ends_in_depth else (depth, extent)
        tensor = te.placeholder((*stacks.shape(name), *sides), plan.dtype, name=name)

        def element(n: Any, i: Any, k: Any) -> Any:
            return tensor(*stacks.indices(name, n), *((i, k) if ends_in_depth else (k, i)))

        return tensor, Factor(name, extent, element, ends_in_depth)

    a, left = operand("a", rows, not plan.a_is_transposed)
    b, right = operand("b", columns, plan.b_is_transposed)
    bias = te.placeholder((columns,), plan.dtype, name="bias")
    product = Product(plan.tiles, batch, depth, left, right)

    def finished(n: Any, i: Any, j: Any) -> Any:
        total = product(n, i, j)
        return ACTIVATIONS[plan.activation](total + bias[j] if plan.has_bias else total)

    out: Any = te.compute((batch, rows, columns), finished, name="out")
    s = te.create_schedule(out.op)
    product.schedule(s, out, *out.op.axis)
    return Program(s, [a, b, *[bias] * plan.has_bias, *stacks.scalars, out])
