"""conv2d on the CPU: a GEMM of the filters and image patches, which are gathered when packed."""

import math
from dataclasses import dataclass, replace
from typing import Any

from treadle import te
from treadle.ops.cpu.product import Product, Tiles, choose_tiles, tile_choices
from treadle.ops.problems import ACTIVATIONS, Choices, Conv2d, Program
from treadle.ops.sizes import capacities_of
from treadle.target import Target


@dataclass(frozen=True)
class Plan:
    # With its batch, channels and filters left out. The image's sides are compiled in.
    problem: Conv2d
    tiles: Tiles


def plan(problem: Conv2d, target: Target) -> Plan:
    depth, pixels = problem.channels * math.prod(problem.window), math.prod(problem.output_size)
    machine = capacities_of(target, problem.dtype)
    tiles = choose_tiles(machine, problem.batch, problem.filters, depth, pixels)
    return Plan(replace(problem, batch=0, channels=0, filters=0), tiles)


def choices(problem: Conv2d, target: Target) -> Choices:
    return tile_choices(capacities_of(target, problem.dtype))


def program(plan: Plan) -> Program:
    kind, dtype = plan.problem, plan.problem.dtype
    batch, channels, filters = map(te.size_var, ("batch", "channels", "filters"))
    height, width = kind.output_size
    x = te.placeholder((batch, channels, kind.height, kind.width), dtype, "x")
    weight = te.placeholder((filters, channels, *kind.window), dtype, "weight")
    bias = te.placeholder((filters,), dtype, "bias")

    def window(n: Any, pixel: Any, channel: Any, *taps: Any) -> Any:
        row, column = (
            at * kind.stride[side] + taps[side] * kind.dilation[side] - kind.padding[side]
            for side, at in enumerate((pixel // width, pixel % width))
        )
        is_inside = te.all(row >= 0, row < kind.height, column >= 0, column < kind.width)
        return te.if_then_else(is_inside, x[n, channel, row, column], te.const(0, dtype))

    depths = {"channel": channels, "dy": kind.window[0], "dx": kind.window[1]}
    sizes = batch, filters, height * width
    product = Product(sizes, depths, lambda _, *at: weight[at], window, plan.tiles)

    def result(n: Any, f: Any, row: Any, column: Any) -> Any:
        total = product[n, f, row * width + column]
        return ACTIVATIONS[kind.activation](total + bias[f] if kind.has_bias else total)

    out = te.compute((batch, filters, height, width), result, name="out")

    s = te.create_schedule(out.op)
    n, f, row, column = out.op.axis
    product.schedule(s, out, (n, f, s[out].fuse(row, column)))
    if math.prod(kind.window) <= 9:
        for tap in product.tile.op.reduce_axis[1:]:
            s[product.tile].unroll(tap)
    _, _, channel, dy, dx, lane = product.packed.op.axis
    # Which lanes are padding is the same for every channel.
    s[product.packed].reorder(dy, dx, channel)
    s[product.packed].vectorize(lane)
    return Program(s, [x, weight, *[bias] * kind.has_bias, out])
