"""The regions that one tile of a stage reads of its producers."""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

from treadle.arith.indexing import to_index
from treadle.autoscheduler.accesses import Index
from treadle.autoscheduler.graph import Node
from treadle.tensor.operation import Tensor

Sizes = tuple[int, ...]


class Span(NamedTuple):
    """One dimension of a region: how it moves from tile to tile, and its ends in the first."""

    steps: frozenset[tuple[object, float]]
    low: float
    high: float


_WHOLE = Span(frozenset(), -math.inf, math.inf)
Region = list[Span]


def _reach(index: Index, spans: Sequence[Span]) -> Span:
    if index.is_opaque or any(spans[axis] is _WHOLE for axis in index.steps):
        return _WHOLE
    steps: dict[object, float] = dict(index.symbolic)
    low, high = index.low, index.high
    for axis, step in index.steps.items():
        span = spans[axis]
        ends = span.low * step, span.high * step
        low, high = low + min(ends), high + max(ends)
        for key, each in span.steps:
            steps[key] = steps.get(key, 0) + each * step
    return Span(frozenset(steps.items()), low, high)


def _union(first: Span, second: Span) -> Span:
    if first.steps != second.steps or _WHOLE in (first, second):
        return _WHOLE
    return Span(first.steps, min(first.low, second.low), max(first.high, second.high))


def sizes_of(region: Region, shape: Sequence[int]) -> Sizes:
    return tuple(int(min(e.high - e.low + 1, n)) for e, n in zip(region, shape, strict=True))


def _bounded(region: Region, shape: Sequence[int]) -> Region:
    return [
        Span(frozenset(), 0, n - 1) if e is _WHOLE else e
        for e, n in zip(region, shape, strict=True)
    ]


class Reads:
    """What one tile of the root stage reads of each tensor, as more members join the group."""

    def __init__(self, root: Node, sizes: Sizes) -> None:
        self.regions: dict[Tensor, Region] = {}
        # An upper bound of the elements, which is far below the region's if data picks them.
        self.counts: dict[Tensor, float] = {}
        # Those that data picks from, whose elements are not read in any order that reuses them.
        self.gathered: frozenset[Tensor] = frozenset()
        moving = [size < extent for size, extent in zip(sizes, root.extents, strict=False)]
        self.add(
            root,
            [
                Span(frozenset({(at, 1.0)} if moving[at] else ()), 0, n - 1)
                for at, n in enumerate(sizes)
            ],
        )

    def add(self, node: Node, region: Region) -> None:
        spans = [*region, *(Span(frozenset(), 0, node.extents[e] - 1) for e in node.reduce_axes)]
        sizes = dict(enumerate(sizes_of(spans, node.extents)))
        for access in node.accesses:
            reach, tensor = [_reach(index, spans) for index in access.indices], access.tensor
            self.regions[tensor] = list(map(_union, self.regions.get(tensor, reach), reach))
            self.gathered |= {tensor for index in access.indices[:1] if index.is_opaque}
            self.counts[tensor] = self.counts.get(tensor, 0) + access.distinct(sizes)

    def plus(self, node: Node, region: Region) -> "Reads":
        more = copy.copy(self)
        more.regions, more.counts = dict(self.regions), dict(self.counts)
        more.add(node, region)
        return more

    def of(self, node: Node) -> Region:
        own = [self.regions[e] for e in node.stage.origin_op.outputs if e in self.regions]
        region = own[0]
        for other in own[1:]:
            region = list(map(_union, region, other))
        return _bounded(region, node.extents[: node.rank])


def partitions(region: Region, node: Node, root: Node, tile: Sizes) -> bool:
    """Whether each element of the stage lies in the region of exactly one tile."""
    moving = {at for at, size in enumerate(tile) if size < root.extents[at]}
    for span, size in zip(region, node.op.shape, strict=True):
        if not span.steps:
            continue
        (axis, step), *more = span.steps
        if more or not isinstance(axis, int) or axis not in moving:
            return False
        is_alike = to_index(size) is to_index(root.op.shape[axis])
        if not is_alike or (step, span.low, span.high) != (1, 0, tile[axis] - 1):
            return False
        moving.remove(axis)
    # A symbolic axis that is not tiled has no loop over tiles either.
    return not moving
