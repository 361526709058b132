"""Stencils and transpositions: a block computes a tile, from regions in shared memory."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.autoscheduler.accesses import Access
from treadle.autoscheduler.gpu.threads import BLOCK, bind, fused
from treadle.autoscheduler.graph import Graph, Node
from treadle.autoscheduler.regions import Reads, Region
from treadle.autoscheduler.vectorization import reorder
from treadle.ir.expr import Load
from treadle.ir.kernel import WARP_SIZE
from treadle.ir.walk import loads
from treadle.schedule.stage import Stage
from treadle.tensor.axis import IterVar
from treadle.tensor.indexed import indexed, position_of
from treadle.tensor.operation import Tensor

_HEIGHT = BLOCK // WARP_SIZE
# More would leave room for too few blocks on a multiprocessor, and OpenCL promises no more.
_MOST_SHARED_BYTES = 32 << 10
# A window is small enough to unroll, and so large that the first cache would be the bottleneck.
_MOST_TERMS, _LEAST_REUSE = 128, 12
_FEWEST_COLUMNS = 16


@dataclass(frozen=True)
class Tiles:
    root: Node
    # The axis of a tile's rows. Its columns are the last.
    down: int
    shape: tuple[int, int]
    # If neighbouring threads read this far apart, a warp spans as many rows, in the banks between.
    step: int
    members: list[Node]
    staged: list[Tensor]


def _turning_axis(node: Node, access: Access) -> int | None:
    """The axis along which it is contiguous, if it is far from that along the last."""
    last = node.rank - 1
    if abs(access.stride(last) or 0) < WARP_SIZE // 4 or any(e.scattered for e in access.indices):
        return None
    return next((at for at in range(last) if access.stride(at) == 1 and node.extents[at] > 2), None)


def _plane_axis(node: Node, access: Access) -> int | None:
    """For a window that skips columns: the nearest axis that is a dimension by itself."""
    if access.stride(node.rank - 1) not in (2, 4) or node.terms == 1:
        return None
    alone = [at for e in access.indices[:-1] if [*e.steps.values()] == [1] for at in e.steps]
    return max((at for at in alone if at < node.rank and node.extents[at] >= 4), default=None)


def _elements(region: Region) -> float:
    return math.prod(each.high - each.low + 1 for each in region)


def _is_worth_sharing(node: Node, region: Region, reads: Reads, root: Node) -> bool:
    """Whether its region is a small plane that moves with the tile, and is read more than once."""
    keys = {key for span in region for key, _ in span.steps}
    moves = all(at in keys or n == 1 for at, n in enumerate(root.extents[: root.rank]))
    is_fixed = all(span.steps or exact for span, exact in zip(region, node.is_exact, strict=False))
    if not (moves and is_fixed and node.rank >= 2) or node.is_pinned or any(node.needs):
        return False
    uses = sum(reads.counts.get(each, 0) for each in node.stage.origin_op.outputs)
    has_halo = any(e.high - e.low + 1 not in (1, WARP_SIZE, 2 * WARP_SIZE) for e in region[-2:])
    is_wide = region[-1].high - region[-1].low >= _FEWEST_COLUMNS
    return is_wide and node.terms <= _MOST_TERMS and (has_halo or uses > 1.5 * _elements(region))


def tiles_of(root: Node, candidates: Sequence[Node], graph: Graph) -> Tiles | None:
    if root.rank < 2 or root.terms > _MOST_TERMS or any(root.needs):
        return None
    last, step = root.rank - 1, 1
    turned = [at for each in root.accesses if (at := _turning_axis(root, each)) is not None]
    spread = [(at, e) for e in root.accesses if (at := _plane_axis(root, e)) is not None]
    if turned:
        down, shape = turned[0], (WARP_SIZE, WARP_SIZE)
    elif spread:
        down, step = spread[0][0], int(spread[0][1].stride(last) or 1)
        shape = _HEIGHT * step, 2 * WARP_SIZE // step
    else:
        down, shape = last - 1, (WARP_SIZE, WARP_SIZE << (root.extents[last] > WARP_SIZE))
    if root.extents[down] < 3 or root.extents[last] < _FEWEST_COLUMNS:
        return None
    tile = tuple({down: shape[0], last: shape[1]}.get(at, 1) for at in range(root.rank))
    # Every axis is taken to move, since a symbolic one may be longer than its estimate.
    longer = copy.copy(root)
    longer.extents = [n + 2 * WARP_SIZE * (at < root.rank) for at, n in enumerate(root.extents)]
    reads, inside, room = Reads(longer, tile), [root], _MOST_SHARED_BYTES
    for node in (each for each in candidates if all(e in inside for e in each.readers)):
        size = _elements(region := reads.of(node)) * node.element_bytes
        if step == 1 and size <= room and _is_worth_sharing(node, region, reads, root):
            reads.add(node, region)
            inside.append(node)
            room -= int(size)
    staged = []
    for tensor in dict.fromkeys(each.tensor for each in root.accesses):
        count, own = (
            _elements(reads.regions[tensor]),
            [e for e in root.accesses if e.tensor is tensor],
        )
        is_reused = len(own) * root.terms * math.prod(tile) >= _LEAST_REUSE * count
        gains = all(
            down in (_turning_axis(root, each), _plane_axis(root, each))
            or (is_reused and each.stride(last) == 1 and down in each.axes)
            for each in own
        )
        is_outside = graph.node_of.get(tensor.op) not in inside and tensor.ndim >= 2
        fits = count * tensor.dtype.bytes <= room and all(root.is_exact[root.rank :])
        if gains and is_outside and fits and _carrier(tensor, root, graph) is not None:
            staged.append(tensor)
            room -= int(count) * tensor.dtype.bytes
    return Tiles(root, down, shape, step, inside[1:], staged) if staged or inside[1:] else None


def _readers(tensor: Tensor, root: Node, graph: Graph) -> list[Stage]:
    """The stages through which the root reads it. There are none if one also serves another."""
    stages, own = graph.schedule.graph, {root.stage: None}
    for stage in reversed(stages.stages):
        if stage in graph.inlined and not own.keys().isdisjoint(stages.readers(stage)):
            own[stage] = None
    direct = [each for each in own if tensor in each.op.input_tensors]
    between = stages.downstream(direct).intersection(own) - {root.stage}
    return direct if all(e in own for each in between for e in stages.readers(each)) else []


def _carrier(tensor: Tensor, root: Node, graph: Graph) -> Tensor | None:
    """The tensor, or else an inlined stage of its layout, that can be copied for the root alone."""
    carriers = [tensor]
    for stage in reversed(graph.inlined):
        own = [*map(position_of, stage.op.axis)]
        in_place = {Load(each, own) for each in carriers if each.ndim == len(own)}
        if (reads := loads(indexed(stage.op).body)) and in_place.issuperset(reads):
            carriers.append(stage.origin_op.output(0))
    return next((each for each in carriers if _readers(each, root, graph)), None)


def _spread(stage: Stage, down: IterVar, along: IterVar, step: int = 1) -> None:
    """A warp takes each row, or `step` short ones."""
    (bands, y), (blocks, x) = (
        stage.split(down, _HEIGHT * step),
        stage.split(along, WARP_SIZE // step),
    )
    reorder(stage, [bands, blocks, y, x])
    if step > 1:
        y, row = stage.split(y, step)
        x = stage.fuse(row, x)
    bind(stage, thread_y=y, thread_x=x)


def _share(stage: Stage, home: tuple[Stage, IterVar], plane: Sequence[int]) -> None:
    stage.compute_at(*home)
    stage.set_scope("shared")
    axes = [stage.op.axis[at] for at in plane]
    reorder(stage, [*(e for e in stage.op.axis if all(e is not own for own in axes)), *axes])
    _spread(stage, *axes)


def schedule_tiles(found: Tiles, graph: Graph) -> str:
    root, stage, schedule = found.root, found.root.stage, graph.schedule
    *axes, last = stage.op.axis
    rows, row = stage.split(axes[found.down], found.shape[0])
    columns, column = stage.split(last, found.shape[1])
    outer = [*(e for at, e in enumerate(axes) if at != found.down), rows, columns]
    reorder(stage, [*outer, row, column])
    bind(stage, block_x=(block := fused(stage, outer)))
    _spread(stage, row, column, found.step)
    for tensor in found.staged:
        carrier = _carrier(tensor, root, graph) or tensor
        readers = [each.origin_op for each in _readers(carrier, root, graph)]
        own = schedule[schedule.cache_read(carrier, "shared", readers)]
        access = next(each for each in root.accesses if each.tensor is tensor)
        down, along = (
            next((at for at, e in enumerate(access.indices) if axis in e.axes), 0)
            for axis in (found.down, root.rank - 1)
        )
        is_turned = _turning_axis(root, access) is not None
        plane = (-2, -1) if down == along else (along, down) if is_turned else (down, along)
        if is_turned or found.step > 1:
            # With an odd stride, the rows that a warp reads lie in different banks.
            own.storage_align(own.op.axis[plane[0]], 2, 1)
        _share(own, (stage, block), plane)
    for node in found.members:
        _share(node.stage, (stage, block), (-2, -1))
    for node in (root, *found.members):
        if node.reduce_axes and node.is_exact[-1]:
            node.stage.unroll(node.stage.op.reduce_axis[-1])
    names = ", ".join([*(e.name for e in found.members), *(e.name for e in found.staged)])
    shape = " x ".join(map(str, found.shape))
    return f"a block takes a tile of {shape}, with {names} in shared memory"
