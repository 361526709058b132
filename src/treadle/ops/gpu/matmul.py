"""matmul on a GPU. All its sizes are symbolic."""

from dataclasses import dataclass, replace
from typing import Any

from treadle import te
from treadle.ops.gpu.product import Factor, Product, Tiles, tile_choices, tiles_for
from treadle.ops.gpu.threads import sizes
from treadle.ops.problems import ACTIVATIONS, Choices, Matmul, Program
from treadle.ops.stacks import Stacks
from treadle.target import Target


@dataclass(frozen=True)
class Plan:
    # With its sizes left out.
    problem: Matmul
    tiles: Tiles


def plan(problem: Matmul, target: Target) -> Plan:
    extents = problem.batch, problem.rows, problem.columns, problem.depth
    tiles = tiles_for(target.gpu, problem.dtype, *extents)
    return Plan(replace(problem, batch=0, rows=0, depth=0, columns=0, stack=()), tiles)


def choices(problem: Matmul, target: Target) -> Choices:
    return tile_choices(problem.dtype)


def program(plan: Plan) -> Program:
    kind = plan.problem
    (rows, depth, columns), stacks = sizes("rows depth columns"), Stacks(kind.dimensions)
    batch = stacks.batch if kind.dimensions else te.size_var("batch")

    def operand(name: str, extent: Any, ends_in_depth: bool) -> tuple[Any, Factor]:
        sides = (extent, depth) if ends_in_depth else (depth, extent)
        tensor = te.placeholder((*stacks.shape(name), *sides), kind.dtype, name=name)

        def element(n: Any, i: Any, k: Any) -> Any:
            return tensor(*stacks.indices(name, n), *((i, k) if ends_in_depth else (k, i)))

        return tensor, Factor(name, extent, element, ends_in_depth)

    a, left = operand("a", rows, not kind.a_is_transposed)
    b, right = operand("b", columns, kind.b_is_transposed)
    bias = te.placeholder((columns,), kind.dtype, name="bias")
    product = Product(plan.tiles, batch, depth, left, right)

    def finished(n: Any, i: Any, j: Any) -> Any:
        total = product(n, i, j)
        return ACTIVATIONS[kind.activation](total + bias[j] if kind.has_bias else total)

    out: Any = te.compute((batch, rows, columns), finished, name="out")
    s = te.create_schedule(out.op)
    product.schedule(s, out, *out.op.axis)
    return Program(s, [a, b, *[bias] * kind.has_bias, *stacks.scalars, out])
