"""conv2d on a GPU, as an implicit GEMM of the weights and the image's patches.

The geometry is compiled in, so that finding a patch divides only by constants.
"""

from dataclasses import dataclass, replace
from typing import Any

from treadle import te
from treadle.ops.gpu.product import Factor, Product, Tiles, tile_choices, tiles_for
from treadle.ops.gpu.threads import sizes
from treadle.ops.problems import ACTIVATIONS, Choices, Conv2d, Program
from treadle.target import Target


@dataclass(frozen=True)
class Plan:
    # Its batch, channels and filters are zero, since those are symbolic.
    layer: Conv2d
    tiles: Tiles


def plan(problem: Conv2d, target: Target) -> Plan:
    height, width = problem.output_size
    depth = problem.channels * problem.window[0] * problem.window[1]
    tiles = tiles_for(
        target.gpu, problem.dtype, problem.batch, problem.filters, height * width, depth
    )
    return Plan(replace(problem, batch=0, channels=0, filters=0), tiles)


def choices(problem: Conv2d, target: Target) -> Choices:
    return tile_choices(problem.dtype)


def program(plan: Plan) -> Program:
    layer = plan.layer
    batch, channels, filters = sizes("batch channels filters")
    (height, width), (tall, wide) = layer.output_size, layer.window
    x = te.placeholder((batch, channels, layer.height, layer.width), layer.dtype, name="x")
    weight = te.placeholder((filters, channels, tall, wide), layer.dtype, name="weight")
    bias = te.placeholder((filters,), layer.dtype, name="bias")

    def tap(k: Any) -> tuple[Any, Any, Any]:
        return k // (tall * wide), k // wide % tall, k % wide

    def patch(n: Any, pixel: Any, k: Any) -> Any:
        channel, down, across = tap(k)
        row = pixel // width * layer.stride[0] + down * layer.dilation[0] - layer.padding[0]
        column = pixel % width * layer.stride[1] + across * layer.dilation[1] - layer.padding[1]
        if layer.padding == (0, 0):
            return x[n, channel, row, column]
        is_inside = te.all(row >= 0, row < layer.height, column >= 0, column < layer.width)
        return te.if_then_else(is_inside, x[n, channel, row, column], te.const(0, layer.dtype))

    weights = Factor("weight", filters, lambda _, f, k: weight(f, *tap(k)), True)
    patches = Factor("x", height * width, patch, False)
    product = Product(plan.tiles, batch, channels * tall * wide, weights, patches)

    def finished(n: Any, f: Any, row: Any, column: Any) -> Any:
        total = product(n, f, row * width + column)
        return ACTIVATIONS[layer.activation](total + bias[f] if layer.has_bias else total)

    out: Any = te.compute((batch, filters, height, width), finished, name="out")
    s = te.create_schedule(out.op)
    n, f, row, column = out.op.axis
    product.schedule(s, out, n, f, s[out].fuse(row, column))
    return Program(s, [x, weight, *[bias] * layer.has_bias, out])
