"""matmul on the CPU. Sizes are symbolic, so one kernel handles all shapes with the same tiles."""

from dataclasses import dataclass, replace
from typing import Any

from treadle import te
from treadle.ops.cpu.product import Product, Tiles, choose_tiles, tile_choices
from treadle.ops.problems import ACTIVATIONS, Choices, Matmul, Program
from treadle.ops.sizes import capacities_of, floor_pow2
from treadle.ops.stacks import Stacks
from treadle.target import Target
from treadle.target.cpu import Capacities

# Each row of a panel is in another page, and the hardware prefetcher does not cross pages.
_ROWS_AHEAD = 8
_FEW_ROWS = 96
# Odd, or the panels of a piece of the depth would all fall in the same sets of the cache.
_PACKED_PIECE = 65
# No more rows of b than the hardware prefetcher can track at once.
_UNPACKED_PIECE = 8
_LONG_PIECE = 1024


@dataclass(frozen=True)
class Plan:
    # With its sizes left out.
    problem: Matmul
    tiles: Tiles


def _in_pieces(problem: Matmul, machine: Capacities, tiles: Tiles) -> Tiles:
    """With few rows, reading b takes much of the time, and long pieces of its rows go fastest."""
    is_packed = problem.rows > tiles.rows
    depth = _PACKED_PIECE if is_packed else _UNPACKED_PIECE
    spare = problem.batch * problem.columns // (machine.cores * tiles.columns)
    # Beside the packed piece, the cache holds the accumulators and the piece being prefetched.
    fitting = machine.cache // 4 // (depth - 1) // tiles.columns
    panels = floor_pow2(min(spare, fitting))
    pieces = replace(tiles, panels=panels, row_parts=1, depth=depth, is_packed=is_packed)
    return pieces if panels > tiles.panels else tiles


def plan(problem: Matmul, target: Target) -> Plan:
    machine = capacities_of(target, problem.dtype)
    tiles = choose_tiles(machine, problem.batch, problem.rows, problem.depth, problem.columns)
    is_far = problem.depth * problem.columns > 4 * machine.cache
    if is_far and problem.rows <= _FEW_ROWS and not problem.b_is_transposed:
        tiles = _in_pieces(problem, machine, tiles)
    if not tiles.depth and problem.depth * tiles.columns > 4 * machine.cache:
        # Even one panel would be a large copy.
        tiles = replace(tiles, depth=_LONG_PIECE)
    return Plan(replace(problem, batch=0, rows=0, depth=0, columns=0, stack=()), tiles)


def choices(problem: Matmul, target: Target) -> Choices:
    depths = [0, _UNPACKED_PIECE, 33, _PACKED_PIECE, 129, 257, _LONG_PIECE]
    tiles = tile_choices(capacities_of(target, problem.dtype))
    return {**tiles, "tiles.depth": depths, "tiles.is_packed": [True, False]}


def program(plan: Plan) -> Program:
    kind, dtype = plan.problem, plan.problem.dtype
    rows, depth, columns = map(te.size_var, ("rows", "depth", "columns"))
    stacks = Stacks(kind.dimensions)
    batch = stacks.batch

    def operand(name: str, sides: tuple[Any, Any], is_transposed: bool) -> Any:
        step = -1 if is_transposed else 1
        tensor = te.placeholder((*stacks.shape(name), *sides[::step]), dtype, name)
        return tensor, lambda n, *at: tensor[*stacks.indices(name, n), *at[::step]]

    a, read_a = operand("a", (rows, depth), kind.a_is_transposed)
    b, read_b = operand("b", (depth, columns), kind.b_is_transposed)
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
    if plan.tiles.is_packed and not kind.b_is_transposed:
        # Along the rows of b, which is how memory is read fastest.
        packing.reorder(k, panel)
        packing.vectorize(lane)
        if product.piece is None:
            packing.prefetch(b, k, _ROWS_AHEAD)
        else:
            s[product.tile].prefetch(b, product.piece, 1)
    return Program(s, [a, b, *[bias] * kind.has_bias, *stacks.scalars, out])
