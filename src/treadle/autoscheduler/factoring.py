"""Split a long reduction into fixed blocks: for threads, and so that a sum keeps its digits."""

import math

from treadle.autoscheduler import costs
from treadle.autoscheduler.costs import Machine
from treadle.autoscheduler.graph import Graph, Node
from treadle.autoscheduler.vectorization import (
    LONGEST_PLAIN_SUM,
    Vectorization,
    is_too_long_for_a_tile,
)
from treadle.tensor.nesting import RAGGED

# The blocks do not depend on the number of cores, so neither do the bits of the result.
_ENOUGH_TASKS = 16
_BLOCK_TERMS = 1 << 14
# A task needs rows of this many bytes for the hardware to prefetch them.
_SHORTEST_RUN = 2048


def factor(node: Node, chosen: Vectorization, graph: Graph, machine: Machine) -> str | None:
    """Give the stage a producer of partial results if that pays, and say why."""
    is_ragged = node.op.tag == RAGGED or any(e.tensor.op.tag == RAGGED for e in node.accesses)
    if (
        not node.may_reorder
        or node.is_in_scan
        or is_ragged
        or any(node.needs)
        or not node.reduce_axes
    ):
        return None
    assert node.op.reduction is not None
    if any(each.extent.has_loads for each in node.op.reduction.ranges):
        return None
    outputs = math.prod(node.extents[: node.rank])
    runs_down = bool(chosen.axes) and chosen.axes[-1] < node.rank
    if runs_down:
        width = math.prod(node.extents[each] for each in chosen.axes)
        tasks = outputs // width * max(width * node.value_bytes // _SHORTEST_RUN, 1)
        terms = LONGEST_PLAIN_SUM
    else:
        tasks, terms = outputs, _BLOCK_TERMS
    is_slow = chosen.cycles > 3 * costs.LAUNCH_CYCLES and node.terms >= 2 * terms
    if is_slow and tasks < _ENOUGH_TASKS:
        reason = "it has few outputs, so threads share its terms in fixed blocks"
    elif runs_down and is_too_long_for_a_tile(node):
        reason = "it is a long sum, so blocks of it are summed from zero"
    else:
        return None
    # The outermost axis that has more than one block of terms inside it.
    inner, axis = 1, node.rank
    for axis in reversed(node.reduce_axes):
        if inner * node.extents[axis] > terms:
            break
        inner *= node.extents[axis]
    stage, outer = node.stage, list(node.stage.op.reduce_axis[: axis - node.rank])
    blocks = stage.split(stage.op.reduce_axis[axis - node.rank], max(terms // inner, 1))[0]
    graph.schedule.rfactor(
        stage.origin_op.output(0), stage.fuse(*outer, blocks) if outer else blocks
    )
    return reason
