"""Elementwise stages and reductions: a group of threads takes each row, with its statistics.

The threads along x are those whose elements are adjacent: a row's own if its terms are, and else
those of neighbouring rows. A group of one thread is the plain elementwise kernel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.autoscheduler.gpu.threads import (
    BLOCK,
    bind,
    ceil_pow2,
    fused,
    split_into,
    vector_lanes,
)
from treadle.autoscheduler.graph import Graph, Node
from treadle.autoscheduler.plans import Chooser
from treadle.autoscheduler.regions import Reads, partitions, sizes_of
from treadle.autoscheduler.vectorization import reorder
from treadle.ir.kernel import WARP_SIZE
from treadle.target.gpu import Gpu

# The threads that keep one multiprocessor busy, and the terms that make a thread worth having.
_RESIDENT, _TERMS_PER_THREAD = 1024, 8
_MOST_PARTS = 1024


def _strides(node: Node, axis: int) -> list[float]:
    """Along `axis`, of the accesses that read the most."""
    sizes = dict(enumerate(node.extents))
    most = max((each.distinct(sizes) for each in node.accesses), default=0)
    found = (each.stride(axis) for each in node.accesses if each.distinct(sizes) * 2 >= most)
    return [math.inf if each is None else abs(each) for each in found if each != 0]


def _nearest(node: Node, axes: Sequence[int]) -> float:
    return min((e for at in axes if node.extents[at] > 1 for e in _strides(node, at)), default=99)


def runs_along(node: Node) -> bool:
    """Whether a reduction's terms lie closer together than its results' first terms do."""
    # Windows a step or two apart share their sectors anyway, if there are enough of them.
    spatial = [at for at in range(node.rank) if node.extents[at] * WARP_SIZE > min(node.terms, 512)]
    across = _nearest(node, spatial)
    return node.terms > 2 and across > 2 and _nearest(node, node.reduce_axes) < across


def _group_sizes(node: Node, rows: int, gpu: Gpu) -> list[int]:
    """How many threads may share a row's terms, the best first."""
    if not node.may_reorder or not node.reduce_axes:
        return [1]
    wanted = gpu.multiprocessors * _RESIDENT / rows
    if runs_along(node):
        best = min(ceil_pow2(node.terms), WARP_SIZE)
        most = min(node.terms / _TERMS_PER_THREAD, BLOCK)
        best = max(best, ceil_pow2(min(max(wanted, node.terms / 32), most)))
    else:
        best = ceil_pow2(min(wanted, node.terms / _TERMS_PER_THREAD / 2, WARP_SIZE))
    return [each for each in (best, best // 2, best * 2) if 1 <= each <= max(best, WARP_SIZE)]


def split_terms(node: Node, graph: Graph, gpu: Gpu) -> str | None:
    """Give a reduction with few outputs a producer of partial results, which fill the GPU."""
    reduction, rows = node.op.reduction, math.prod(node.extents[: node.rank])
    if reduction is None or not node.may_reorder or not node.reduce_axes or any(node.needs):
        return None
    threads = _group_sizes(node, rows, gpu)[0]
    wanted = gpu.multiprocessors * _RESIDENT // (rows * threads)
    parts = min(wanted, node.terms // (threads * _TERMS_PER_THREAD), _MOST_PARTS)
    if parts < 4 or node.terms < 32 * threads or any(e.extent.has_loads for e in reduction.ranges):
        return None
    stage, outer = node.stage, []
    for at, axis in zip(node.reduce_axes, stage.op.reduce_axis, strict=True):
        if parts <= node.extents[at] or at == len(node.extents) - 1:
            size = ceil_pow2(node.extents[at] / parts)
            outer.append(stage.split(axis, size)[0])
            break
        outer.append(axis)
        parts //= node.extents[at]
    graph.schedule.rfactor(stage.origin_op.output(0), fused(stage, outer))
    return "it has few outputs, so blocks share its terms, and a second kernel merges them"


@dataclass(frozen=True)
class Rows:
    root: Node
    # The root's axes that count the rows, and the producers that have one element for each row.
    axes: list[int]
    members: list[Node]


def rows_of(root: Node, candidates: Sequence[Node]) -> Rows:
    """The rows that the most producers share."""
    options = [Rows(root, list(range(root.rank)), [])]
    own = [
        e.axes for e in root.accesses if any(e.tensor.op is c.stage.origin_op for c in candidates)
    ]
    for used in dict.fromkeys(own):
        axes = [at for at in range(root.rank) if at in used or root.extents[at] == 1]
        if root.op.reduction is not None and len(axes) < root.rank:
            continue
        tile = tuple(1 if at in axes else n for at, n in enumerate(root.extents[: root.rank]))
        reads, inside, rows = Reads(root, tile), [root], math.prod(root.extents[e] for e in axes)
        for node in (each for each in candidates if all(e in inside for e in each.readers)):
            region, shape = reads.of(node), node.extents[: node.rank]
            is_one = math.prod(sizes_of(region, shape)) == 1 and rows <= math.prod(shape)
            is_fixed = all(node.is_exact[at] or span.steps for at, span in enumerate(region))
            if is_one and is_fixed and (not node.is_pinned or partitions(region, node, root, tile)):
                reads.add(node, region)
                inside.append(node)
        options.append(Rows(root, axes, inside[1:]))
    return max(options, key=lambda each: len(each.members))


def _share_terms(node: Node, count: int, thread: str) -> None:
    stage, axes = node.stage, list(node.reduce_axes)
    if count == 1 or not axes or not node.may_reorder:
        return
    assert node.op.reduction is not None
    loops = dict(zip(axes, stage.op.reduce_axis, strict=True))
    if any(node.needs) or any(each.extent.has_loads for each in node.op.reduction.ranges):
        axes = axes[-1:]
    else:
        axes.sort(key=lambda at: -_nearest(node, [at]))
        reorder(stage, [loops[at] for at in axes])
    bind(stage, **{thread: stage.split(fused(stage, [loops[at] for at in axes]), count)[1]})


def schedule_rows(found: Rows, graph: Graph, gpu: Gpu, chooser: Chooser) -> str:
    root, stage = found.root, found.root.stage
    reductions = [each for each in (root, *found.members) if each.reduce_axes]
    rows, axes = math.prod(root.extents[at] for at in found.axes), stage.op.axis
    own = [at for at in range(root.rank) if at not in found.axes]
    if not reductions and not own:
        return _schedule_elements(found, graph)
    lead = max(reductions or [root], key=lambda each: each.terms)
    sizes = _group_sizes(lead, rows, gpu)
    is_along = runs_along(lead) or (bool(own) and own[-1] == root.rank - 1)
    if own:
        least = min(
            ceil_pow2(math.prod(root.extents[at] for at in own)), WARP_SIZE if is_along else 8
        )
        sizes = list(dict.fromkeys(max(each, least) for each in sizes))
    work = math.prod(lead.extents)
    count = chooser.pick(
        "threads", stage, [(work * (1 + at / 10), e) for at, e in enumerate(sizes)]
    )
    if not is_along:
        count = min(count, WARP_SIZE)
    height = max(BLOCK // count, 1) if is_along else max(BLOCK // count, WARP_SIZE // 2)
    height = min(height, ceil_pow2(rows))
    across, along = ("thread_y", "thread_x") if is_along and count > 1 else ("thread_x", "thread_y")
    reorder(stage, [axes[at] for at in (*found.axes, *own)])
    block, row = stage.split(fused(stage, [axes[at] for at in found.axes]), height)
    bind(stage, block_x=block, **{across: row})
    if own and count > 1:
        lanes = vector_lanes(root, graph, own, root.accesses) if is_along else 1
        _, thread, lane = split_into(stage, fused(stage, [axes[at] for at in own]), count, lanes)
        bind(stage, **{along: thread})
        stage.vectorize(lane)
    for node in found.members:
        node.stage.compute_at(stage, row)
    for node in reductions:
        _share_terms(node, count, along)
    if count == 1:
        return "each of its elements has a thread, which takes all its terms"
    how = "adjacent terms" if is_along else "terms, and neighbouring rows have neighbouring threads"
    return f"{count} threads share each row's {how}"


def _schedule_elements(found: Rows, graph: Graph) -> str:
    root, stage = found.root, found.root.stage
    lanes = 1 if found.members else vector_lanes(root, graph, found.axes, root.accesses)
    if lanes == 1:
        block, thread = stage.split(fused(stage, stage.op.axis), BLOCK)
    else:
        block, thread, lane = split_into(stage, fused(stage, stage.op.axis), BLOCK, lanes)
        stage.vectorize(lane)
    bind(stage, block_x=block, thread_x=thread)
    for node in found.members:
        node.stage.compute_at(stage, thread)
    if lanes == 1:
        return "each of its elements has a thread"
    return f"each thread takes a vector of {lanes} elements"
