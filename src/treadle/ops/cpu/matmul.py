"""A matrix product. Its sizes are symbolic, so one kernel serves all shapes with the same tiles."""

from dataclasses import dataclass, replace
from typing import Any

from treadle import te
from treadle.ops.cpu.machine import Machine
from treadle.ops.cpu.product import Product, Tiles, choose_tiles
from treadle.ops.problems import ACTIVATIONS, Matmul, Program
from treadle.target import Target

# Each row of a panel lies in another page, where the processor does not look by itself.
_ROWS_AHEAD = 8


@dataclass(frozen=True)
class Plan:
    # With its sizes left out.
    problem: Matmul
    tiles: Tiles


def plan(problem: Matmul, target: Target) -> Plan:
    sizes = problem.batch, problem.rows, problem.depth, problem.columns
    tiles = choose_tiles(Machine.of(target, problem.dtype), *sizes)
    return Plan(replace(problem, batch=0, rows=0, depth=0, columns=0), tiles)


def program(plan: Plan) -> Program:
    kind, dtype = plan.problem, plan.problem.dtype
    rows, depth, columns = map(te.size_var, ("rows", "depth", "columns"))
    batch = te.size_var("batch") if kind.a_is_batched or kind.b_is_batched else 1

    def operand(name: str, sides: tuple[Any, Any], is_batched: bool, is_transposed: bool) -> Any:
        step = -1 if is_transposed else 1
        tensor = te.placeholder((batch if is_batched else 1, *sides[::step]), dtype, name)
        return tensor, lambda n, *at: tensor[n if is_batched else 0, *at[::step]]

    a, read_a = operand("a", (rows, depth), kind.a_is_batched, kind.a_is_transposed)
    b, read_b = operand("b", (depth, columns), kind.b_is_batched, kind.b_is_transposed)
    bias = te.placeholder((columns,), dtype, "bias")

    def padded(n: Any, j: Any, k: Any) -> Any:
        return te.if_then_else(j < columns, read_b(n, k, j), te.const(0, dtype))

    product = Product((batch, rows, columns), {"k": depth}, read_a, padded, plan.tiles)
    activation = ACTIVATIONS[kind.activation]
    out = te.compute(
        (batch, rows, columns),
        lambda n, i, j: activation(
            product[n, i, j] + bias[j] if kind.has_bias else product[n, i, j]
        ),
        name="out",
    )

    s = te.create_schedule(out.op)
    product.schedule(s, out, out.op.axis)
    packing = s[product.packed]
    _, panel, k, lane = product.packed.op.axis
    if not kind.b_is_transposed:
        # Along the rows of b, which is how memory is read fastest.
        packing.reorder(k, panel)
        packing.vectorize(lane)
        packing.prefetch(b, k, _ROWS_AHEAD)
    return Program(s, [a, b, *[bias] * kind.has_bias, out])
