"""Contractions: a block computes a tile of the result, from tiles of the operands in shared memory.

All the axes that only one operand uses are fused into the rows, and the other's into the columns,
so a convolution is an implicit product of matrices.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.arith.indexing import to_index
from treadle.autoscheduler.accesses import Access, Index
from treadle.autoscheduler.gpu.threads import (
    BLOCK,
    bind,
    fused,
    is_aligned,
    split_into,
    vector_lanes,
)
from treadle.autoscheduler.graph import Graph, Node
from treadle.autoscheduler.plans import Chooser
from treadle.autoscheduler.vectorization import reorder
from treadle.ir.equality import varies
from treadle.ir.expr import ONE, TRUE, IntImm
from treadle.ir.kernel import VECTOR_BYTES, WARP_SIZE
from treadle.ir.walk import loads
from treadle.schedule.packing import operands_along
from treadle.schedule.schedule import Schedule
from treadle.schedule.stage import Stage
from treadle.target.gpu import Gpu
from treadle.tensor.arguments import as_list
from treadle.tensor.axis import IterVar
from treadle.tensor.indexed import indexed
from treadle.tensor.operation import Tensor

# A block has this many threads along each side, and takes about this many terms at a time.
_SIDE, _DEPTH = 16, 16
_FEWEST_ROWS, _FEWEST_TERMS = 8, 8
# The elements in a sector, which is what a warp reads of each row when it fetches along the terms.
_RUN = 8
# A register tile adds its terms one by one, so a longer float32 sum is split.
_LONGEST_SUM = 8192
_MOST_PARTS = 256
# An operand is repacked by a kernel of its own only if this many blocks read each of its tiles.
_FEWEST_READERS = 16


@dataclass(frozen=True)
class Side:
    """The rows or the columns: their axes, the accesses along them, and all the axes of those."""

    axes: list[int]
    accesses: list[Access]
    used: frozenset[int]
    operands: int


@dataclass(frozen=True)
class Product:
    node: Node
    batch: list[int]
    rows: Side
    columns: Side

    def count(self, axes: Sequence[int]) -> int:
        return math.prod(self.node.extents[at] for at in axes)

    def blocks(self, shape: Sequence[int]) -> int:
        sides = zip((self.rows, self.columns), shape, strict=True)
        return self.count(self.batch) * math.prod(-(-self.count(e.axes) // n) for e, n in sides)

    def runs_along_terms(self, side: Side) -> bool:
        """Whether its operand is contiguous along the terms, and not along the side."""
        sizes = dict(enumerate(self.node.extents))
        access = max(side.accesses, key=lambda each: each.distinct(sizes))
        step, length = abs(access.stride(side.axes[-1]) or 0), self.node.extents[side.axes[-1]]
        is_near = step in (1, 2) and (length >= _RUN or length >= self.node.extents[-1])
        return not is_near and any(
            0 < abs(access.stride(at) or 0) <= 1 for at in self.node.reduce_axes
        )

    def short_run(self, side: Side) -> int:
        """How many terms lie together, if that is part of a sector and the side goes on from there.

        A filter's window does so in a transposed convolution. The answer is 0 for other operands.
        """
        node, run = self.node, 1
        if len(side.accesses) > 1 or not all(node.is_exact[at] for at in side.used):
            return 0
        for at in reversed(node.reduce_axes):
            if node.extents[at] > 1 and abs(side.accesses[0].stride(at) or 0) != run:
                break
            run *= node.extents[at]
        goes_on = side.accesses[0].stride(side.axes[-1]) == run
        return run if goes_on and 1 < run < min(node.terms, WARP_SIZE) and run % _RUN else 0

    def is_aligned(self, side: Side, graph: Graph, axes: Sequence[int], lanes: int) -> bool:
        node = self.node
        tensors = [each.tensor for each in side.accesses]
        is_plain = all(isinstance(n, IntImm) for e in tensors for n in e.shape[1:]) and not any(
            each in graph.unit_strides for each in tensors
        )
        is_whole = all(node.is_exact[at] for at in axes) and self.count(axes) % lanes == 0
        return (
            is_plain
            and is_whole
            and all(is_aligned(e, axes, node.extents, lanes) for e in side.accesses)
        )


def product_of(node: Node) -> Product | None:
    op = indexed(node.op)
    reduction = op.reduction
    if reduction is None or reduction.condition is not TRUE or op.origin or op.num_outputs > 1:
        return None
    if node.terms < _FEWEST_TERMS or any(
        varies(e) for span in reduction.ranges for e in (span.min, span.extent)
    ):
        return None
    spatial = [at for at in range(node.rank) if node.extents[at] > 1]
    reads = [each for each in node.accesses if not each.axes.isdisjoint(node.reduce_axes)]
    users = {at: frozenset(e for e in reads if at in e.axes) for at in spatial}
    if not spatial or not users[spatial[-1]]:
        return None
    # The columns have the last axis, so that neighbouring threads write neighbouring results.
    right = users[spatial[-1]]
    left = frozenset[Access]().union(*(e for e in users.values() if e.isdisjoint(right)))
    axes, sides = op.axis + op.reduce_axis, []
    units = {at for at, n in enumerate(node.extents) if n == 1}
    for own, other in (left, right), (right, left):
        along = [at for at in spatial if users[at] & own and not users[at] & other]
        # Regions cannot be inferred through a division by a symbolic size.
        along = along[max((e for e, at in enumerate(along) if not node.is_exact[at]), default=0) :]
        if math.prod(node.extents[at] for at in along) < _FEWEST_ROWS:
            return None
        accesses = [each for each in node.accesses if not each.axes.isdisjoint(along)]
        used = frozenset(units).union(along, node.reduce_axes, *(each.axes for each in accesses))
        variables = {axes[at].var for at in along}
        operands = {
            e for var in variables for e in operands_along(op, var, [axes[at].var for at in used])
        }
        if not {e for e in loads(reduction.source) if e.variables & variables} <= set(
            loads(operands)
        ):
            return None
        sides.append(Side(along, accesses, used, len(operands)))
    rows, columns = sides
    if not rows.used.isdisjoint(columns.axes) or not columns.used.isdisjoint(rows.axes):
        return None
    if not 0 < rows.operands <= 2 or not 0 < columns.operands <= 2:
        return None
    return Product(
        node, [at for at in range(node.rank) if at not in rows.axes + columns.axes], *sides
    )


def epilogue_axes(root: Node, node: Node) -> list[int] | None:
    """The axis of `root` for each of those of `node`, if it is the elementwise epilogue."""
    own = [each for each in root.accesses if each.tensor.op is node.stage.origin_op]
    if node.readers != [root] or node.is_pinned or root.reduce_axes or len(own) != 1:
        return None
    long = [at for at in range(root.rank) if not (root.is_exact[at] and root.extents[at] == 1)]
    found = []
    for index, size in zip(own[0].indices, node.op.shape, strict=True):
        axis = next(iter(index.steps), -1)
        is_plain = index == Index({axis: 1}) and to_index(size) is to_index(root.op.shape[axis])
        if not is_plain and to_index(size) is not ONE:
            return None
        found.append(axis if axis in long else -1)
    return found if [each for each in found if each >= 0] == long else None


def tile_loops(
    root: Node, product: Product, rows: Sequence[int], columns: Sequence[int]
) -> tuple[list[IterVar], list[IterVar], list[IterVar]]:
    """The loops over the batch, and the pieces of the rows and of the columns, in that order."""
    stage, axes = root.stage, root.stage.op.axis
    places = range(root.rank) if root is product.node else epilogue_axes(root, product.node) or ()
    sides = [[places[at] for at in side.axes] for side in (product.rows, product.columns)]
    batch = [axis for at, axis in enumerate(axes) if at not in sides[0] + sides[1]]
    reorder(stage, [*batch, *(axes[at] for at in sides[0] + sides[1])])
    first, second = (
        split_into(stage, fused(stage, [axes[at] for at in side]), *sizes)
        for side, sizes in zip(sides, (rows, columns), strict=True)
    )
    return batch, first, second


def parts_of(product: Product, blocks: int, gpu: Gpu) -> int:
    """Into how many parts the terms are split: to fill the GPU, and to keep a sum's digits."""
    node = product.node
    parts = min(gpu.multiprocessors // blocks, node.terms // (16 * _DEPTH))
    # Halving the terms does not pay for the second kernel.
    parts = parts if parts > 2 else 1
    parts = max(parts, -(-node.terms // _LONGEST_SUM) * node.is_float32_sum)
    return min(parts, _MOST_PARTS) if node.may_reorder and parts > 1 else 1


def _tile_shapes(product: Product, gpu: Gpu) -> list[tuple[float, tuple[int, int]]]:
    """Large tiles need fewer loads for each term, and small ones waste less and fill a GPU."""
    node, found = product.node, []
    sides = [e for e in (128, 64, 32, 16) if e * node.value_bytes <= 512]
    operands = product.rows.operands, product.columns.operands
    for shape in ((a, b) for a in sides for b in sides):
        rows, columns = (each // _SIDE for each in shape)
        if rows * columns * max(node.operations, 1) > 256 or (
            rows * columns > 32 and sum(operands) > 2
        ):
            continue
        blocks = product.blocks(shape)
        parts = parts_of(product, blocks, gpu)
        waves = -(-blocks * parts // gpu.multiprocessors)
        step = rows * columns * max(node.operations, 1) + 1.5 * (rows + columns) + 4
        found.append(
            (waves * (node.terms / parts * step + 20 * rows * columns * parts**0.5), shape)
        )
    return sorted(found) or [(math.prod(node.extents), (_SIDE, _SIDE))]


def one_axis(product: Product, graph: Graph) -> None:
    node = product.node
    if len(node.reduce_axes) > 1:
        graph.schedule.fuse_terms(node.stage.origin_op.output(0))


def schedule_product(product: Product, root: Node, graph: Graph, gpu: Gpu, chooser: Chooser) -> str:
    """`root` is the contraction itself, or the elementwise stage that finishes it."""
    node, schedule, sides = product.node, graph.schedule, (product.rows, product.columns)
    shape = chooser.pick("tiles", node.stage, _tile_shapes(product, gpu))
    widest = VECTOR_BYTES // max(node.value_bytes, 4)
    others = [
        e for e in root.accesses if root is not node and e.tensor.op is not node.stage.origin_op
    ]
    stores_vectors = vector_lanes(root, graph, [root.rank - 1], others) > 1
    lanes = [
        min(shape[0] // _SIDE, widest),
        min(shape[1] // _SIDE, widest if stores_vectors else 1),
    ]
    # A thread's vectors lie 16 apart, so that neighbouring threads have neighbouring ones.
    pieces = [(size // _SIDE // own, _SIDE, own) for size, own in zip(shape, lanes, strict=True)]
    one_axis(product, graph)
    tile_loops(node, product, *pieces)
    tiles = schedule.cache_write(node.stage.origin_op.output(0), "local", padded=True)
    sums, packs = schedule[tiles], []
    own = sums.op.axis
    for at, (blocks, *inner) in enumerate((own[-8:-4], own[-4:])):
        outer = [e for axis, e in zip(product.batch, own, strict=False) if axis in sides[at].used]
        made = schedule.pack(tiles, [*outer, blocks, *sums.op.reduce_axis, *inner])
        packs += [(at, each) for each in as_list(made)]
    if root is not node:
        node.stage.compute_inline()
    if (parts := parts_of(product, product.blocks(shape), gpu)) > 1:
        # The partial sums are a kernel of their own.
        size = -(-node.terms // (parts * _DEPTH)) * _DEPTH
        host = schedule[schedule.rfactor(tiles, sums.split(sums.op.reduce_axis[0], size)[0])]
        _add_parts(sums, root.stage, tile_loops(root, product, *pieces))
        sums = schedule[schedule.cache_write(host.origin_op.output(0), "local")]
        batch, rows, columns = host.op.axis[:-8], host.op.axis[-8:-4], host.op.axis[-4:]
    else:
        host = root.stage
        batch, rows, columns = tile_loops(root, product, *pieces)
    outer = [*batch, rows[0], columns[0]]
    reorder(host, [*outer, rows[2], columns[2], rows[1], rows[3], columns[1], columns[3]])
    bind(host, block_x=fused(host, outer), thread_y=rows[2], thread_x=columns[2])
    for loop in rows[1], rows[3], columns[1]:
        host.unroll(loop)
    host.vectorize(columns[3])
    sums.compute_at(host, columns[2])
    step, term = sums.split(sums.op.reduce_axis[0], _DEPTH)
    sums.reorder(step, term, *sums.op.axis)
    sums.unroll(term)
    repacks = ""
    for at, packed in packs:
        tensor = packed
        run = product.short_run(sides[at]) if parts == 1 else 0
        is_repacked = (
            run > 0 and product.count(sides[1 - at].axes) >= _FEWEST_READERS * shape[1 - at]
        )
        if is_repacked:
            _repack(schedule, packed, run)
            repacks = f". A kernel first repacks an operand whose terms lie in runs of {run}"
            tensor = schedule.cache_read(packed, "shared", [sums.origin_op])
        private = schedule[schedule.cache_read(tensor, "local", [sums.origin_op])]
        private.compute_at(sums, term)
        private.vectorize(private.op.axis[-1])
        schedule[tensor].compute_at(sums, step)
        is_aligned = product.is_aligned(sides[at], graph, sides[at].axes, lanes[at])
        # The last tile's indices are clamped, so it cannot load vectors.
        count = product.count(sides[at].axes)
        by_vectors = (
            lanes[at] > 1 and is_aligned and (count % shape[at] == 0 or count > 16 * shape[at])
        )
        if is_repacked:
            _fetch(schedule[tensor], False, lanes[at] > 1)
        else:
            _fetch(schedule[tensor], product.runs_along_terms(sides[at]), by_vectors)
        # The largest tile has no registers to spare for the next one's values.
        if math.prod(shape) < 128 * 128:
            schedule[tensor].double_buffer()
    split = f", and {parts} blocks share each tile's terms" * (parts > 1)
    return (
        f"it is a contraction: a block takes a tile of {shape[0]} x {shape[1]} in its registers, "
        f"from tiles of the operands in shared memory{split}{repacks}"
    )


def _add_parts(sums: Stage, root: Stage, loops: Sequence[Sequence[IterVar]]) -> None:
    """Each thread of the root adds up the parts of a few rows and columns."""
    batch, (*bands, row), (*strips, lane) = loops
    root.reorder(*batch, *bands, *strips, row, lane)
    block, thread = root.split(root.fuse(*batch, *bands, *strips), BLOCK)
    bind(root, block_x=block, thread_x=thread)
    root.unroll(row)
    root.vectorize(lane)
    sums.compute_at(root, thread)
    sums.reorder(*sums.op.reduce_axis, *sums.op.axis)
    sums.vectorize(sums.op.axis[-1])


def _repack(schedule: Schedule, packed: Tensor, run: int) -> None:
    """A kernel of its own packs the operand: a block transposes one run of terms of one tile."""
    staged, stage = schedule[schedule.cache_write(packed, "shared")], schedule[packed]
    *tiles, terms = stage.op.axis[:-3]
    runs, term = stage.split(terms, run)
    block = stage.fuse(*tiles, runs)
    _, thread = stage.split(stage.fuse(term, *stage.op.axis[-3:]), BLOCK)
    bind(stage, block_x=block, thread_x=thread)
    staged.compute_at(stage, block)
    term, *own = staged.op.axis[-4:]
    staged.reorder(*own, term)
    bind(staged, thread_x=staged.split(staged.fuse(*own, term), BLOCK)[1])

    def banks(stride: int) -> int:
        return len({(at % run * stride + at // run) % WARP_SIZE for at in range(WARP_SIZE)})

    staged.storage_align(term, WARP_SIZE, max(range(WARP_SIZE), key=banks))


def _fetch(stage: Stage, is_along_terms: bool, by_vectors: bool) -> None:
    """All the threads fetch a tile together, along the dimension that is contiguous."""
    depth, *own = stage.op.axis[-4:]
    stage.set_scope("shared")
    if is_along_terms:
        runs, run = stage.split(depth, _RUN)
        stage.reorder(runs, *own, run)
        loop = stage.fuse(runs, *own, run)
        # The stores are transposed. This puts those of a warp in different banks.
        lanes = VECTOR_BYTES // max(stage.op.outputs[0].dtype.bytes, 4)
        stage.storage_align(depth, 2 * lanes, lanes)
    elif by_vectors:
        loop = stage.fuse(depth, *own[:-1])
        stage.vectorize(own[-1])
    else:
        loop = stage.fuse(depth, *own)
    outer, y, x = split_into(stage, loop, _SIDE, _SIDE)
    bind(stage, thread_y=y, thread_x=x)
    stage.unroll(outer)
