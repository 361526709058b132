"""Legality checks for loop orders and thread bindings."""

from collections.abc import Sequence

from treadle.errors import LimitError, ScheduleError
from treadle.ir.memory import Thread
from treadle.schedule.plan import Plan
from treadle.schedule.reducer_laws import grouping_counterexample, order_counterexample
from treadle.schedule.relations import Relation, Split, ends, leaves_under
from treadle.tensor.axis import IterVar
from treadle.tensor.indexed import root_ranges
from treadle.tensor.operation import ComputeOp
from treadle.tensor.reduction import Reduce
from treadle.tensor.scatter import can_be_atomic

MOST_LANES = 256


def extent_dependences(
    op: ComputeOp, relations: Sequence[Relation]
) -> dict[IterVar, list[IterVar]]:
    """For every axis, the operation's own axes whose values its extent needs."""
    depends_on: dict[IterVar, list[IterVar]] = {}
    start_depends_on: dict[IterVar, list[IterVar]] = {}
    for axis, span in root_ranges(op).items():
        for table, bound in ((depends_on, span.extent), (start_depends_on, span.min)):
            direct = [other for other in start_depends_on if other.var in bound.variables]
            table[axis] = direct + [each for other in direct for each in start_depends_on[other]]
    for relation in relations:
        consumed, made = ends(relation)
        for axis in made:
            depends_on[axis] = [each for source in consumed for each in depends_on[source]]
        if isinstance(relation, Split):
            depends_on[relation.inner if relation.sizes_inner else relation.outer] = []
    return depends_on


def misplaced_loop(
    op: ComputeOp, relations: Sequence[Relation], leaves: Sequence[IterVar]
) -> tuple[IterVar, IterVar, IterVar] | None:
    """A loop whose extent depends on an axis, that axis, and a loop of it that is not outside."""
    if op.reduction is None:
        return None
    depends_on, under = extent_dependences(op, relations), leaves_under(relations, leaves)
    for position, loop in enumerate(leaves):
        for needed in depends_on[loop]:
            for inner in leaves[position:]:
                if inner in under[needed]:
                    return loop, needed, inner
    return None


def check_reduction_order(
    op: ComputeOp, before: Sequence[IterVar], after: Sequence[IterVar]
) -> None:
    """Refuse to reorder a reduction's loops unless its reducer is commutative."""
    old, new = ([axis for axis in order if axis.reduces] for order in (before, after))
    moved = [(was, now) for was, now in zip(old, new, strict=True) if was is not now]
    if op.reduction is None or not moved:
        return
    if counterexample := order_counterexample(op.reduction.combiner):
        was, now = moved[0]
        raise ScheduleError(
            f"{now.name} cannot move outside {was.name} in {op.name}: the reducer "
            f"{op.reduction.combiner.name} is not commutative ({counterexample})",
            hint=f"keep {was.name} outside {now.name}",
        )


def check_binding(op: ComputeOp, plan: Plan, axis: IterVar, thread: Thread) -> None:
    """Refuse to bind `axis` to a block or thread axis where that would change the answer."""
    for other in plan.leaves:
        if plan.options_of(other).launched is thread:
            raise ScheduleError(
                f"{axis.name} of {op.name} cannot be bound to {thread}: {other.name} was bound to "
                f"it at {plan.options_of(other).source}, and one index cannot count two loops",
                hint="bind it to another axis, or fuse the two loops and bind the result",
            )
    if op.reduction is None or not axis.reduces:
        return
    if axis.is_mixed and not can_be_atomic(op):
        raise ScheduleError(
            f"{axis.name} of {op.name} cannot be bound to {thread}: it fuses a spatial axis with "
            "a reduction axis, so its threads would race on some accumulators",
            hint="bind the two kinds of axis apart, or use rfactor to make the reduction spatial",
        )
    _check_any_order(op.reduction, f"{op.name} cannot be reduced across {thread}", axis, "unbound")


def _check_any_order(reduction: Reduce, refusal: str, axis: IterVar, remedy: str) -> None:
    combiner = reduction.combiner
    start = f"{refusal}: the reducer {combiner.name}"
    if found := grouping_counterexample(combiner, bool(reduction.init), True):
        raise ScheduleError(
            f"{start} cannot merge partial results ({found})",
            hint="that needs an associative fcombine, and an fidentity that changes nothing",
        )
    if found := order_counterexample(combiner):
        raise ScheduleError(
            f"{start} is not commutative ({found})", hint=f"leave {axis.name} {remedy}"
        )


def check_lanes(op: ComputeOp, axis: IterVar, lanes: int) -> None:
    """Refuse to give each lane of a vector its own share of the terms along `axis`."""
    refusal = f"{axis.name} of {op.name} cannot be reduced in lanes"
    if op.reduction is None or not axis.reduces or axis.is_mixed:
        raise ScheduleError(f"{refusal}: it is not a reduction loop", hint="use vectorize")
    if lanes > MOST_LANES:
        raise LimitError(f"{refusal}: {lanes} lanes are more than the limit, {MOST_LANES}")
    for later, span in zip(op.reduce_axis, op.reduction.ranges, strict=True):
        if any(e.var in span.min.variables | span.extent.variables for e in op.reduce_axis):
            raise ScheduleError(
                f"{refusal}: the bounds of {later.name} depend on another reduction axis",
                hint="split the last reduction loop, and rfactor its inner piece",
            )
    _check_any_order(op.reduction, refusal, axis, "serial")
