"""Stencils and transpositions: a block computes a tile, from regions in shared memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.autoscheduler.accesses import Access
from treadle.autoscheduler.gpu.threads import BLOCK, bind, fused
from treadle.autoscheduler.graph import Graph, Node
from treadle.autoscheduler.regions import Reads, Region
from treadle.autoscheduler.vectorization import reorder
from treadle.ir.kernel import WARP_SIZE
from treadle.schedule.stage import Stage
from treadle.tensor.axis import IterVar
from treadle.tensor.operation import Tensor

_HEIGHT = BLOCK // WARP_SIZE
# More would leave room for too few blocks on a multiprocessor.
_MOST_SHARED_BYTES = 40 << 10
# A window is small enough to unroll, and so large that the first cache would be the bottleneck.
_MOST_TERMS, _LEAST_REUSE = 128, 12


@dataclass(frozen=True)
class Tiles:
    root: Node
    # The axis of a tile's rows. Its columns are the last.
    down: int
    shape: tuple[int, int]
    members: list[Node]
    # The inputs that are copied, each with whether the root reads it down its columns.
    staged: dict[Tensor, bool]


def _turning_axis(node: Node, access: Access) -> int | None:
    last = node.rank - 1
    if abs(access.stride(last) or 0) < WARP_SIZE // 4 or any(e.scattered for e in access.indices):
        return None
    return next((at for at in range(last) if access.stride(at) == 1 and node.extents[at] > 2), None)


def _is_local(region: Region, node_is_exact: Sequence[bool]) -> bool:
    """Whether its size is the same whatever the symbolic sizes are."""
    return all(span.steps or exact for span, exact in zip(region, node_is_exact, strict=False))


def tiles_of(root: Node, candidates: Sequence[Node], graph: Graph) -> Tiles | None:
    if root.rank < 2 or root.terms > _MOST_TERMS or any(root.needs) or root.extents[-1] < 16:
        return None
    turned = {e.tensor: at for e in root.accesses if (at := _turning_axis(root, e)) is not None}
    down = next(iter(turned.values()), root.rank - 2)
    shape = WARP_SIZE, WARP_SIZE * (1 if turned or root.extents[-1] <= WARP_SIZE else 2)
    if root.extents[down] < 3:
        return None
    sizes = {down: shape[0], root.rank - 1: shape[1]}
    tile = tuple(sizes.get(at, 1) for at in range(root.rank))
    # Every axis is taken to move, since a symbolic one may be longer than its estimate.
    moving = Node(
        **{
            **vars(root),
            "extents": [2 * n + 64 for n in root.extents[: root.rank]] + root.extents[root.rank :],
        }
    )
    reads, inside, room = Reads(moving, tile), [root], _MOST_SHARED_BYTES
    for node in (each for each in candidates if all(e in inside for e in each.readers)):
        region = reads.of(node)
        spans = [int(each.high - each.low + 1) for each in region]
        size = math.prod(spans) * node.element_bytes
        keys = {key for span in region for key, _ in span.steps}
        covers = all(at in keys or n == 1 for at, n in enumerate(root.extents[: root.rank]))
        is_small = node.terms <= _MOST_TERMS and not any(node.needs) and size <= room
        is_plane = node.rank >= 2 and spans[-1] >= WARP_SIZE // 2
        is_reused = any(
            reads.counts[e] > 1.5 * math.prod(spans)
            for e in node.stage.origin_op.outputs
            if e in reads.counts
        )
        is_reused = is_reused or math.prod(spans) > math.prod(tile)
        if (
            covers
            and is_small
            and is_plane
            and is_reused
            and not node.is_pinned
            and _is_local(region, node.is_exact)
        ):
            reads.add(node, region)
            inside.append(node)
            room -= size
    staged = {}
    for tensor in dict.fromkeys(each.tensor for each in root.accesses):
        region = reads.regions[tensor]
        count = math.prod(each.high - each.low + 1 for each in region)
        own = [each for each in root.accesses if each.tensor is tensor]
        uses = len(own) * root.terms * math.prod(tile) / count
        is_turned = turned.get(tensor) == down and all(_turning_axis(root, e) == down for e in own)
        is_window = uses >= _LEAST_REUSE and all(
            e.stride(root.rank - 1) == 1 and down in e.axes for e in own
        )
        is_outside = graph.node_of.get(tensor.op) not in inside and tensor.ndim >= 2
        fits = count * tensor.dtype.bytes <= room
        if is_outside and fits and (is_turned or is_window) and _readers(tensor, root, graph):
            staged[tensor] = is_turned
            room -= int(count) * tensor.dtype.bytes
    return Tiles(root, down, shape, inside[1:], staged) if staged or inside[1:] else None


def _readers(tensor: Tensor, root: Node, graph: Graph) -> list[Stage]:
    """The stages through which the root reads it. None if one of them also serves another stage."""
    stages, own = graph.schedule.graph, {root.stage}
    through = [root.stage]
    for stage in reversed(stages.stages):
        if stage in graph.inlined and not own.isdisjoint(stages.readers(stage)):
            through.append(stage)
            own.add(stage)
    if any(not own.issuperset(stages.readers(each)) for each in through[1:]):
        return []
    return [each for each in through if tensor in each.op.input_tensors]


def _spread(stage: Stage, down: IterVar, along: IterVar) -> list[IterVar]:
    """A warp takes each row."""
    (bands, y), (blocks, x) = stage.split(down, _HEIGHT), stage.split(along, WARP_SIZE)
    reorder(stage, [bands, blocks, y, x])
    bind(stage, thread_y=y, thread_x=x)
    return [bands, blocks, y, x]


def _unroll_window(node: Node) -> None:
    for at, axis in zip(node.reduce_axes, node.stage.op.reduce_axis, strict=True):
        if node.is_exact[at] and at == len(node.extents) - 1:
            node.stage.unroll(axis)


def schedule_tiles(found: Tiles, graph: Graph) -> str:
    root, stage = found.root, found.root.stage
    *axes, last = stage.op.axis
    rows, row = stage.split(axes[found.down], found.shape[0])
    columns, column = stage.split(last, found.shape[1])
    outer = [*(e for at, e in enumerate(axes) if at != found.down), rows, columns]
    reorder(stage, [*outer, row, column])
    bind(stage, block_x=(block := fused(stage, outer)))
    _spread(stage, row, column)
    _unroll_window(root)
    shared = [each.stage for each in found.members]
    for tensor in found.staged:
        readers = [each.origin_op for each in _readers(tensor, root, graph)]
        shared.append(graph.schedule[graph.schedule.cache_read(tensor, "shared", readers)])
    strides = {}
    for own, (tensor, is_turned) in zip(
        shared[len(found.members) :], found.staged.items(), strict=True
    ):
        access = next(each for each in root.accesses if each.tensor is tensor)
        dimensions = [
            next((at for at, e in enumerate(access.indices) if axis in e.axes), 0)
            for axis in (found.down, root.rank - 1)
        ]
        strides[own] = dimensions[::-1] if is_turned else dimensions
        if is_turned:
            # A column then lies in all the banks.
            own.storage_align(own.op.axis[dimensions[1]], 2, 1)
    for own in shared:
        own.compute_at(stage, block)
        own.set_scope("shared")
        down, along = strides.get(own, (-2, -1))
        if down == along:
            down, along = -2, -1
        plane = [own.op.axis[down], own.op.axis[along]]
        reorder(own, [*(e for e in own.op.axis if all(e is not p for p in plane)), *plane])
        _spread(own, *plane)
    for node in found.members:
        _unroll_window(node)
    names = ", ".join(e.name for e in (*found.members, *found.staged))
    return f"a block takes a tile of {found.shape[0]} x {found.shape[1]}, with {names} in shared memory"
