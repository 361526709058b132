"""Products of 16-bit floats on tensor cores: each warp takes a part of its block's tile."""

import math

from treadle import intrinsics
from treadle.autoscheduler.gpu.products import Product, Side, one_axis, tile_loops
from treadle.autoscheduler.gpu.threads import bind, fused, split_into
from treadle.autoscheduler.graph import Graph, Node
from treadle.autoscheduler.plans import Chooser
from treadle.autoscheduler.vectorization import reorder
from treadle.ir.dtypes import FLOAT32
from treadle.ir.expr import Binary, Cast, Op
from treadle.ir.kernel import VECTOR_BYTES, WARP_SIZE
from treadle.schedule.stage import Stage
from treadle.target.gpu import Gpu
from treadle.tensor.axis import IterVar
from treadle.tensor.indexed import indexed

_FRAGMENT, _DEPTH = 16, 32
# The compute capability from which tensor cores take each dtype.
_SINCE = {"float16": 70, "bfloat16": 80}
# The warps along a block's rows and columns, and each warp's rows and columns.
_SHAPES = [((2, 2), (64, 32)), ((2, 2), (32, 32)), ((2, 2), (16, 16))]


def operand_dtype(product: Product, gpu: Gpu) -> str | None:
    """That of both operands, if tensor cores can take the product."""
    node, reduction = product.node, indexed(product.node.op).reduction
    assert reduction is not None
    match reduction.source[0]:
        case Binary(Op.MUL, Cast(a), Cast(b)) if a.dtype is b.dtype and reduction.dtype is FLOAT32:
            is_sum = node.may_reorder and reduction.combiner.plain_sums and not reduction.init
            sides = product.rows, product.columns
            is_plain = all(each.operands == 1 for each in sides)
            is_deep = node.terms >= _FRAGMENT
            has_cores = (gpu.capability or 0) >= _SINCE.get(str(a.dtype), math.inf)
            return str(a.dtype) if is_sum and is_plain and is_deep and has_cores else None
    return None


def _share(stage: Stage, loop: IterVar, warps: tuple[int, int], lanes: int) -> None:
    """Among all the threads of the block."""
    if lanes > 1:
        loop, lane = stage.split(loop, lanes)
        stage.vectorize(lane)
    _, z, y, x = split_into(stage, loop, *warps, WARP_SIZE)
    bind(stage, thread_z=z, thread_y=y, thread_x=x)


def _fragments(stage: Stage) -> tuple[list[IterVar], list[IterVar]]:
    """The loops over fragments, and those within one."""
    *_, rows, columns = stage.op.axis
    *outer, row, column = stage.tile(rows, columns, _FRAGMENT, _FRAGMENT)
    for each in outer:
        stage.unroll(each)
    return outer, [row, column]


def schedule_on_tensor_cores(
    product: Product, root: Node, dtype: str, graph: Graph, gpu: Gpu, chooser: Chooser
) -> str:
    node, schedule, sides = product.node, graph.schedule, (product.rows, product.columns)

    def cycles(warps: tuple[int, int], part: tuple[int, int]) -> float:
        shape = [a * b for a, b in zip(warps, part, strict=True)]
        waves = -(-product.blocks(shape) // (2 * gpu.multiprocessors))
        return waves * node.terms * (math.prod(shape) / 1024 + sum(shape) / 16)

    warps, part = chooser.pick("tiles", node.stage, sorted((cycles(*e), e) for e in _SHAPES))
    pieces = list(zip(warps, part, strict=True))
    one_axis(product, graph)
    _, rows, columns = tile_loops(node, product, *pieces)
    node.stage.reorder(*(loop for pair in zip(rows, columns, strict=True) for loop in pair))
    tiles = schedule.cache_write(node.stage.origin_op.output(0), "wmma.accumulator", padded=True)
    sums = schedule[tiles]
    batch, own = sums.op.axis[:-6], sums.op.axis[-6:]
    (depth,), operands = sums.op.reduce_axis, []
    for at, side in enumerate(sides):
        outer = [e for axis, e in zip(product.batch, batch, strict=True) if axis in side.used]
        is_along = product.runs_along_terms(side)
        plane = [own[4 + at], depth] if is_along else [depth, own[4 + at]]
        axes = [*outer, own[at], own[2 + at], *plane]
        shared = schedule.pack(tiles, axes, narrow=True)
        fragment = schedule.cache_read(shared, f"wmma.matrix_{'ab'[at]}", [tiles])
        operands.append((side, shared, fragment, is_along))
    staging = schedule[schedule.cache_read(tiles, "shared", [node.stage.origin_op])]
    if root is not node:
        node.stage.compute_inline()

    host = root.stage
    batch, rows, columns = tile_loops(root, product, *([a * b] for a, b in pieces))
    reorder(host, [*batch, rows[0], columns[0], rows[1], columns[1]])
    bind(host, block_x=(block := fused(host, [*batch, rows[0], columns[0]])))
    _share(host, host.fuse(rows[1], columns[1]), warps, 1)

    staging.compute_at(host, block)
    # The warps' tiles side by side then lie in different banks.
    staging.storage_align(staging.op.axis[-3], 32, part[1] % 32)
    bind(staging, thread_z=staging.op.axis[-4], thread_y=staging.op.axis[-3])
    staging.tensorize(_fragments(staging)[1][0], intrinsics.wmma_store())

    sums.compute_at(staging, staging.op.axis[-3])
    outer, inner = _fragments(sums)
    step, turn, term = split_into(sums, depth, _DEPTH // _FRAGMENT, _FRAGMENT)
    sums.reorder(step, turn, *outer, *inner, term)
    # The first operand is transposed if its terms come first, and the second if they come last.
    flags = [is_along == bool(at) for at, (*_, is_along) in enumerate(operands)]
    sums.tensorize(inner[0], intrinsics.wmma_multiply(dtype, "float32", *flags))
    for at, (side, shared, fragment, is_along) in enumerate(operands):
        stage = schedule[fragment]
        stage.compute_at(sums, turn)
        stage.tensorize(_fragments(stage)[1][0], intrinsics.wmma_load("ab"[at], dtype, flags[at]))
        schedule[shared].compute_at(sums, step)
        _fetch(
            schedule[shared],
            product,
            side,
            graph,
            [*node.reduce_axes] if is_along else side.axes,
            warps,
        )
    shape = " x ".join(str(a * b) for a, b in pieces)
    return f"it is a product of {dtype} values, so tensor cores take tiles of {shape}"


def _fetch(
    stage: Stage,
    product: Product,
    side: Side,
    graph: Graph,
    along: list[int],
    warps: tuple[int, int],
) -> None:
    lanes = VECTOR_BYTES // 2
    stage.set_scope("shared")
    # The rows of a fragment then lie in different banks.
    stage.storage_align(stage.op.axis[-2], 2 * lanes, lanes)
    is_aligned = product.is_aligned(side, graph, along, lanes)
    _share(stage, stage.fuse(*stage.op.axis[-3:]), warps, lanes if is_aligned else 1)
    # Single elements of the next tile would take too many registers.
    if is_aligned:
        stage.double_buffer()
