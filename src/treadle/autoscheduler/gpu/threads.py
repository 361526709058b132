"""Splitting loops, binding them to threads, and choosing the width of vector accesses."""

import math
from collections.abc import Iterable, Sequence

from treadle.autoscheduler.accesses import Access
from treadle.autoscheduler.graph import Graph, Node
from treadle.ir.expr import IntImm
from treadle.ir.kernel import VECTOR_BYTES
from treadle.schedule.stage import Stage
from treadle.tensor.axis import IterVar, thread_axis

BLOCK = 256


def ceil_pow2(count: float) -> int:
    return 1 << max(math.ceil(count) - 1, 0).bit_length()


def bind(stage: Stage, **loops: IterVar) -> None:
    """Takes keywords such as `block_x` and `thread_y`."""
    for name, loop in loops.items():
        stage.bind(loop, thread_axis(name.replace("_", "Idx.")))


def split_into(stage: Stage, loop: IterVar, *extents: int) -> list[IterVar]:
    """Split a loop into an outer loop, and one inner loop for each extent."""
    loops = []
    for at in range(len(extents)):
        outer, loop = stage.split(loop, math.prod(extents[at:]))
        loops.append(outer)
    return [*loops, loop]


def fused(stage: Stage, loops: Sequence[IterVar]) -> IterVar:
    return loops[0] if len(loops) == 1 else stage.fuse(*loops)


def is_aligned(access: Access, axes: Sequence[int], extents: Sequence[int], lanes: int) -> bool:
    """Whether each `lanes` elements along these fused axes are one aligned vector, or one value."""
    offset, run, inner = access.offset, 1, []
    for axis in reversed(axes):
        if run % lanes == 0:
            break
        inner.append(axis)
        if access.stride(axis) != (run if access.stride(axes[-1]) else 0):
            return False
        run *= extents[axis]
    if not access.stride(axes[-1]):
        return True
    rest = [step for axis, step in offset.steps.items() if axis not in inner]
    is_known = not (offset.symbolic or access.is_guarded or access.indices[-1].is_opaque)
    return is_known and all(each % lanes == 0 for each in (*rest, offset.low, offset.high))


def vector_lanes(node: Node, graph: Graph, axes: Sequence[int], reads: Iterable[Access]) -> int:
    """How many neighbours along these fused axes a thread should take, so that it moves vectors."""
    reads, outputs = list(reads), node.stage.origin_op.outputs
    tensors = [*outputs, *(each.tensor for each in reads)]
    lanes = VECTOR_BYTES // max(2, *(each.dtype.bytes for each in tensors))
    is_plain = not any(each.dtype.lanes > 1 or each in graph.unit_strides for each in tensors)
    is_whole = len(axes) == node.rank or (axes and node.extents[axes[-1]] % lanes == 0)
    if not (axes and is_plain and is_whole and axes[-1] == node.rank - 1) or node.has_calls:
        return 1
    are_constant = all(isinstance(n, IntImm) for each in tensors for n in each.shape[1:])
    are_aligned = all(is_aligned(each, axes, node.extents, lanes) for each in reads)
    return lanes if are_constant and are_aligned else 1
