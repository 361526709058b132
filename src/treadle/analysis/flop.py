"""Count the arithmetic of a program, to show its speed as GFLOP/s."""

import math
from collections.abc import Iterable

from treadle.errors import TuningError
from treadle.ir.expr import Binary, Expr, IntImm, Load
from treadle.ir.walk import post_order
from treadle.schedule.schedule import Schedule
from treadle.tensor.operation import ComputeOp, PlaceholderOp, producers_first

_HINT = "state the work with cfg.add_flop"


def _operations(roots: Iterable[Expr]) -> int:
    """The operations on values, as opposed to those on indices."""
    nodes = post_order(roots, lambda node: () if isinstance(node, Load) else node.operands)
    return sum(
        node.dtype.lanes
        for node in nodes
        if isinstance(node, Binary) and (node.has_loads or node.dtype.is_float)
    )


def _iterations(op: ComputeOp) -> int:
    extents = [axis.dom.extent for axis in op.axis + op.reduce_axis if axis.dom]
    if not all(isinstance(each, IntImm) for each in extents):
        raise TuningError(f"the work of {op.name} depends on its arguments", hint=_HINT)
    return math.prod(map(int, extents))


def compute_flop(sch: Schedule) -> int:
    """The operations of the unscheduled program."""
    total = 0
    for op in producers_first(sch.outputs):
        if not isinstance(op, ComputeOp | PlaceholderOp):
            raise TuningError(f"the work of {op.name} cannot be counted", hint=_HINT)
        if isinstance(op, ComputeOp) and (reduction := op.reduction) is not None:
            combining = sum(isinstance(x, Binary) for x in post_order(reduction.combiner.results))
            total += _iterations(op) * (_operations(reduction.source) + combining)
        elif isinstance(op, ComputeOp) and (each := _operations(op.body)):
            total += _iterations(op) * each
    if not total:
        raise TuningError("the program does no arithmetic", hint=_HINT)
    return total
