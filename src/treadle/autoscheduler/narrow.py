"""Sums of narrow values: take their terms in pairs, or all that share a word of an operand."""

import itertools
import math

from treadle.autoscheduler.costs import Machine
from treadle.autoscheduler.graph import Graph, Node
from treadle.ir.equality import varies
from treadle.ir.expr import TRUE
from treadle.schedule.packing import operands_along
from treadle.schedule.term_groups import narrow_factors
from treadle.tensor.axis import IterVar
from treadle.tensor.indexed import indexed

_FEWEST_TERMS, _MOST_USES = 8, 16


def _axes(node: Node, count: int) -> list[int]:
    """Those whose terms can be grouped so."""
    reduction = indexed(node.op).reduction
    if reduction is None or not node.may_reorder or reduction.combiner.plain_sums != [0]:
        return []
    is_ragged = any(varies(e) for span in reduction.ranges for e in (span.min, span.extent))
    if is_ragged or reduction.condition is not TRUE or node.is_in_scan:
        return []
    return [
        at
        for at in node.reduce_axes
        if node.extents[at] >= max(_FEWEST_TERMS, count)
        and (len(node.reduce_axes) == 1 or (node.is_exact[at] and node.extents[at] % count == 0))
    ]


def pair_terms(node: Node, graph: Graph, machine: Machine) -> str | None:
    """Use the dot-product instructions, if the term is a product that they can take."""
    if not (axes := _axes(node, 2)):
        return None
    (term,) = indexed(node.op).body[0].source  # type: ignore[attr-defined]
    if term.dtype not in machine.dot_dtypes or narrow_factors(term) is None:
        return None
    _group(node, graph, max(reversed(axes), key=node.extents.__getitem__), 2)
    return "its terms are products of 16-bit values, so one instruction takes a pair of them"


def _group(node: Node, graph: Graph, axis: int, count: int) -> IterVar:
    tensor = node.stage.origin_op.output(0)
    return graph.schedule.group_terms(tensor, node.op.reduce_axis[axis - node.rank], count)


def unpack_words(node: Node, graph: Graph, machine: Machine) -> str | None:
    """Group the terms that share an element of an operand, as 4-bit weights share a byte."""
    for access, axis in itertools.product(node.accesses, node.reduce_axes):
        count = 1 / (access.stride(axis) or 1)
        is_packed = access.tensor.dtype.is_integer and axis in node.valued_axes
        uses = math.prod(n for at, n in enumerate(node.extents) if at not in access.axes)
        # With many uses it is unpacked once into panels, and a tile needs a register for each term.
        fits = count <= machine.registers // 8 or uses <= _MOST_USES
        if is_packed and fits and count in (2, 4, 8, 16) and axis in _axes(node, int(count)):
            group = _group(node, graph, axis, int(count))
            shared = [
                e for e in node.accesses if e.stride(axis) == 1 and e.axes < access.axes | e.axes
            ]
            for each in shared[:1]:
                # Its neighbours are now in different terms, so they are parted once, up front.
                axes = [*(node.op.axis[at] for at in sorted(each.axes) if at < node.rank), group]
                if operands_along(node.stage.op, group.var, [e.var for e in axes]):
                    graph.schedule.pack(node.stage.origin_op.output(0), axes)
            return (
                f"each element of {access.tensor.name} holds {count:.0f} terms, which go together"
            )
    return None
