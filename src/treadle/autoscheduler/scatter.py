"""The rule for a scatter, which is computed whole at the root.

Threads share the axes that it keeps, or private copies of a small output, or the scattered axis.
Only the copies change the order of the terms, and their number follows from the sizes alone.
"""

import math

from treadle.autoscheduler import costs
from treadle.autoscheduler.costs import Machine
from treadle.autoscheduler.graph import Graph, Node
from treadle.autoscheduler.vectorization import reorder
from treadle.schedule.gpu_default import bind_thread_per_element
from treadle.tensor.axis import IterVar
from treadle.tensor.nesting import RAGGED
from treadle.tensor.scatter import can_be_atomic, solved_axes

_ENOUGH_TASKS = 8
_MOST_COPIES, _MOST_GPU_COPIES = 64, 256
# A copy should stay in any second-level cache, and take many more updates than it has elements.
_LARGEST_COPY_BYTES = 256 << 10
_UPDATES_PER_ELEMENT = 16
# A thread needs rows of this many bytes for the hardware to prefetch them.
_SHORTEST_RUN = 1024
# A thread that keeps only some of the indices mispredicts about half of its branches.
_SCANNING_CYCLES = 8
# A typical number, since the target's must not decide the order of the terms.
_LANES = 8


def _kept_axes(node: Node) -> tuple[list[int], list[int]]:
    """The kept axes that go outside the terms, and the contiguous ones that go inside."""
    assert node.op.reduction is not None
    used = {var for e in node.op.reduction.ranges for var in e.min.variables | e.extent.variables}
    last = max(node.scattered | {at for at, e in enumerate(node.op.axis) if e.var in used})
    return [at for at in range(last + 1) if at not in node.scattered], [*range(last + 1, node.rank)]


def _count(node: Node, axes: list[int]) -> int:
    return math.prod(node.extents[at] for at in axes)


def _term_cycles(node: Node) -> float:
    vectors = -(-_count(node, _kept_axes(node)[1]) // _LANES)
    return 1 + vectors * (1 + node.operations / costs.ISSUE_WIDTH)


def _cycles(node: Node) -> float:
    updates = _count(node, _kept_axes(node)[0]) * node.terms * _term_cycles(node)
    return updates + math.prod(node.extents[: node.rank]) / _LANES


def _copies(node: Node, most: int) -> int:
    """How many private copies of the output would cost little to clear and to merge."""
    is_ragged = any(each.tensor.op.tag == RAGGED for each in node.accesses)
    is_small = all(node.is_exact[at] for at in node.scattered) and (
        math.prod(node.extents[: node.rank]) * node.element_bytes <= _LARGEST_COPY_BYTES
    )
    if not (node.may_reorder and is_small) or node.is_in_scan or is_ragged:
        return 0
    return min(node.terms // (_UPDATES_PER_ELEMENT * _count(node, [*node.scattered])), most)


def _fixed_axes(node: Node) -> list[int]:
    """The reduction axes whose lengths follow from the sizes."""
    assert node.op.reduction is not None
    pairs = zip(node.reduce_axes, node.op.reduction.ranges, strict=True)
    return [at for at, span in pairs if not node.needs[at] and not span.extent.has_loads]


def factor_scatter(node: Node, graph: Graph) -> str | None:
    """Give the scatter a producer of private copies if that pays, and say why."""
    copies = min(_copies(node, _MOST_COPIES), int(_cycles(node) / costs.LAUNCH_CYCLES))
    axes = _fixed_axes(node)
    if copies < 4 or not axes or _count(node, _kept_axes(node)[0]) >= _ENOUGH_TASKS:
        return None
    at = max(axes, key=lambda at: min(node.extents[at], copies))
    copies = 1 << min(copies, node.extents[at]).bit_length() - 1
    stage, before = node.stage, list(node.stage.op.reduce_axis)
    blocks, _ = stage.split(before[at - node.rank], nparts=copies)
    partial = graph.schedule[graph.schedule.rfactor(stage.origin_op.output(0), blocks)]
    # rfactor puts the rest of the split axis last, where it would not walk along rows.
    loops = set(partial.op.reduce_axis)
    (rest,) = loops.difference(before)
    reorder(partial, [axis if axis in loops else rest for axis in before])
    return f"its output is small, so {copies} blocks of its terms each have a private copy"


def schedule_scatter(node: Node, machine: Machine) -> str:
    """Order the loops, share them among threads, and say how."""
    stage, (outside, inside) = node.stage, _kept_axes(node)
    axes = stage.op.axis
    outer, inner = [axes[at] for at in outside], [axes[at] for at in inside]
    solved = [axes[at] for at in sorted(node.scattered)]
    terms = [loop for loop in stage.leaf_iter_vars if loop.reduces]
    tasks, row = _count(node, outside), _count(node, inside) * node.element_bytes
    is_large = math.prod(node.extents[: node.rank]) * node.element_bytes > machine.l2_bytes
    is_parallel = machine.cores > 1 and _cycles(node) > 3 * costs.LAUNCH_CYCLES
    if not is_parallel or node.has_calls:
        is_parallel, how = False, "it has too little work to pay for threads"
    elif tasks >= _ENOUGH_TASKS or tasks % machine.cores == 0 or stage.op.origin is not None:
        how = f"threads share {_names(outer)}"
    elif row >= machine.cores * _SHORTEST_RUN and node.extents[inside[0]] >= machine.cores:
        how = f"threads share {inner[0].name}, which it keeps"
        piece, inner[0] = stage.split(inner[0], nparts=machine.cores)
        outer.append(piece)
    elif is_large or _term_cycles(node) >= _SCANNING_CYCLES:
        widest = max(range(len(solved)), key=lambda at: node.extents[sorted(node.scattered)[at]])
        how = f"each thread scans the indices, and keeps those in its part of {solved[widest].name}"
        piece, solved[widest] = stage.split(solved[widest], nparts=machine.cores)
        outer.append(piece)
    elif tasks > 1:
        how = f"threads share {_names(outer)}"
    else:
        is_parallel, how = False, "threads would spend longer on its indices than they save"
    reorder(stage, [*outer, *terms, *solved, *inner])
    if is_parallel:
        stage.parallel(stage.fuse(*outer) if len(outer) > 1 else outer[0])
    used = {var for index in solved_axes(node.op).values() for var in index.variables}
    if inner and node.extents[inside[-1]] > 1 and node.op.axis[-1].var not in used:
        stage.vectorize(inner[-1])
        how += f"; {inner[-1].name} is vectorized"
    return f"it is a scatter, which visits each term once: {how}"


def _names(loops: list[IterVar]) -> str:
    return " and ".join(loop.name for loop in loops)


def schedule_scatter_for_gpu(node: Node, graph: Graph) -> str:
    stage, axes = node.stage, _fixed_axes(node)
    if not can_be_atomic(stage.op):
        bind_thread_per_element(stage)
        return "its reducer has no atomic update, so each element has a thread that scans the terms"
    reason = "each of its terms has a thread, which updates an element atomically"
    copies = _copies(node, _MOST_GPU_COPIES)
    if copies >= 4 and axes:
        # Neighbouring threads read neighbouring terms, and update different copies.
        at = max(reversed(axes), key=lambda at: min(node.extents[at], copies))
        copies = 1 << min(copies, node.extents[at]).bit_length() - 1
        _, lanes = stage.split(stage.op.reduce_axis[at - node.rank], copies)
        partial = graph.schedule.rfactor(stage.origin_op.output(0), lanes)
        bind_thread_per_element(graph.schedule[partial])
        reason += f" in one of {copies} copies, since its output is small"
    bind_thread_per_element(stage)
    return reason
