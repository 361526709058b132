"""The dataflow rewrites behind cache_read, cache_write and rfactor."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index
from treadle.arith.intervals import extreme
from treadle.arith.linear import Linear
from treadle.arith.simplify import linear, maximum, simplify
from treadle.errors import ScheduleError
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import ONE, TRUE, ZERO, Binary, Expr, IntImm, Load, Op, Select, Var
from treadle.ir.ops import cast, conjunction
from treadle.schedule.legality import extent_dependences
from treadle.schedule.reducer_laws import grouping_counterexample, order_counterexample
from treadle.schedule.relations import (
    AxisMap,
    Relation,
    Split,
    all_extents,
    offsets_from_leaves,
    offsets_from_roots,
    tail_guards,
)
from treadle.schedule.stage import Stage
from treadle.tensor.axis import AxisKind, IterVar, Range, axis_over, new_axis
from treadle.tensor.indexed import axis_binding, indexed, position_of, root_ranges
from treadle.tensor.operation import ComputeOp, Operation, Origin, Tensor
from treadle.tensor.reduction import Reduce


def _copies(axes: Sequence[IterVar]) -> list[IterVar]:
    return [IterVar(axis.name, axis.kind, axis.dom, axis.dtype) for axis in axes]


def _positions(old: Sequence[IterVar], new: Sequence[IterVar]) -> AxisMap:
    return {axis: position_of(other) for axis, other in zip(old, new, strict=True)}


def _origin(stage: Stage, bind: Callable[[Expr], Expr]) -> Origin:
    """The origin of a new stage, where `bind` gives the axes of `stage` in terms of its own."""
    origin = stage.op.origin or Origin(stage.origin_op, tuple(map(position_of, stage.op.axis)))
    return replace(origin, coordinates=tuple(map(bind, origin.coordinates)))


def _size_facts(op: Operation) -> Facts:
    return Facts().given(linear(to_index(size), Facts()) for size in op.shape)


def _loop_extents(op: ComputeOp, stage: Stage) -> AxisMap:
    roots = {axis: span.extent for axis, span in root_ranges(op).items()}
    return all_extents(stage.plan.relations, roots, _size_facts(op))


def _refuse_mixed_loops(stage: Stage, primitive: str) -> None:
    for loop in stage.plan.leaves:
        if loop.is_mixed:
            raise ScheduleError(
                f"{primitive} cannot divide {stage.name}: its loop {loop.name} fuses a spatial "
                "axis with a reduction axis",
                hint=f"call {primitive} before that fuse",
            )


def read_cache(tensor: Tensor, producer: Stage, name: str) -> ComputeOp:
    axes = [axis_over(f"ax{at}", AxisKind.SPATIAL, size) for at, size in enumerate(tensor.shape)]
    origin = Origin(tensor.op, tuple(map(position_of, axes)), tensor.value_index)
    if isinstance(producer.op, ComputeOp):
        origin = _origin(producer, axis_binding(_positions(producer.op.axis, axes)))
    body = Load(tensor, [position_of(axis) for axis in axes])
    return ComputeOp(name, axes, [body], origin=origin, has_typed_indices=True)


def _clamped_offsets(relations: Sequence[Relation], extents: AxisMap, loops: AxisMap) -> AxisMap:
    """As `offsets_from_leaves`, but an iteration past the end of a split repeats the last."""
    offsets = dict(loops)
    for relation in reversed(relations):
        offsets = offsets_from_leaves([relation], extents, offsets)
        if isinstance(relation, Split) and relation.parent in offsets:
            last = Binary(Op.SUB, extents[relation.parent], ONE)
            offsets[relation.parent] = Binary(Op.MIN, offsets[relation.parent], last)
    return offsets


def write_cache(stage: Stage, name: str, padded: bool) -> tuple[ComputeOp, ComputeOp]:
    """The cache, laid out as the stage's spatial loops, and the copy that the stage becomes."""
    op, relations = indexed(stage.op), stage.plan.relations
    _refuse_mixed_loops(stage, "cache_write")
    extents = _loop_extents(op, stage)
    loops = [loop for loop in stage.plan.leaves if not loop.reduces]
    axes = [new_axis(f"{loop.name}.c", AxisKind.SPATIAL, extents[loop]) for loop in loops]
    resolve = _clamped_offsets if padded else offsets_from_leaves
    offsets = resolve(relations, extents, _positions(loops, axes))
    values = {axis: offsets[axis] for axis in op.axis}
    # An iteration past the end of a dimension that a schedule made may still map to a declared
    # element, so no guard would stop it. It is clamped to the last iteration instead.
    for axis in () if padded else op.axis:
        is_guarded = op.origin is None or any(e is position_of(axis) for e in op.origin.coordinates)
        if not is_guarded and all(axis is not loop for loop in loops):
            values[axis] = Binary(Op.MIN, values[axis], Binary(Op.SUB, extents[axis], ONE))
    bind = axis_binding(values)
    body = [bind(each) for each in op.body]
    origin = None if padded else _origin(stage, bind)
    cache = ComputeOp(name, axes, body, op.tag, op.attrs, origin=origin, has_typed_indices=True)
    places = offsets_from_roots(relations, extents, _positions(op.axis, op.axis))
    copy = [Load(tensor, [places[loop] for loop in loops]) for tensor in cache.outputs]
    return cache, op.with_body(copy)


def _check_factorable(op: ComputeOp, reduction: Reduce, axis: IterVar, outermost: IterVar) -> None:
    combiner = reduction.combiner
    start = f"{op.name} cannot be factored over {axis.name}: the reducer {combiner.name}"
    is_full = all(isinstance(each.extent, IntImm) and each.extent > 0 for each in reduction.ranges)
    may_start_empty = reduction.condition is not TRUE or not is_full
    if found := grouping_counterexample(combiner, bool(reduction.init), may_start_empty):
        raise ScheduleError(
            f"{start} cannot merge partial results ({found})",
            hint="rfactor needs an associative fcombine, and an fidentity that changes nothing",
        )
    if axis is not outermost and (found := order_counterexample(combiner)):
        raise ScheduleError(
            f"{start} is not commutative ({found})",
            hint=f"factor the outermost reduction loop, {outermost.name}, which keeps the order",
        )


def _fixed_bound(op: ComputeOp, axis: IterVar, extent: Expr) -> Expr:
    """An upper bound of a loop's extent, over all values of the axes outside it."""
    facts, extents = _size_facts(op), {}
    values: AxisMap = {}
    for root, span in root_ranges(op).items():
        var, bind = Var(root.name, INDEX), axis_binding(values)
        extents[var] = simplify(bind(span.extent), facts)
        values[root] = Binary(Op.ADD, bind(span.min), var)
        facts = facts.within(var, extents[var], is_entered=False)
    bound = extreme(linear(axis_binding(values)(extent), facts), extents, facts, upper=True)
    if bound is None or bound.expr().has_loads:
        raise ScheduleError(
            f"{op.name} cannot be factored over {axis.name}: the length of that loop has no fixed "
            "bound, so it cannot be a dimension",
            hint=f"split {axis.name}, and factor the piece of fixed length",
        )
    return maximum(bound, Linear.of(0), _size_facts(op)).expr()


def _leftover_order(op: ComputeOp, stage: Stage, loops: list[IterVar]) -> list[IterVar]:
    """Unsplit axes first, unless the reducer or the loops' bounds need the present order."""
    assert op.reduction is not None
    depends_on = extent_dependences(op, stage.plan.relations)
    nested = any(needed.reduces for loop in loops for needed in depends_on[loop]) or any(
        axis.var in span.min.variables for span in op.reduction.ranges for axis in op.reduce_axis
    )
    if nested or order_counterexample(op.reduction.combiner):
        return loops
    whole = [axis for axis in op.reduce_axis if any(axis is loop for loop in loops)]
    return whole + [loop for loop in loops if all(loop is not axis for axis in whole)]


def factor_reduction(
    stage: Stage, axis: IterVar, dimension: int
) -> tuple[ComputeOp, list[IterVar], ComputeOp]:
    """The rfactor operation, its reduction loops in order, and the operation that merges it."""
    op, relations = indexed(stage.op), stage.plan.relations
    reduction = op.reduction
    assert reduction is not None
    _refuse_mixed_loops(stage, "rfactor")
    loops = [loop for loop in stage.plan.leaves if loop.reduces]
    _check_factorable(op, reduction, axis, loops[0])
    extents, ranges = _loop_extents(op, stage), root_ranges(op)
    count = _fixed_bound(op, axis, extents[axis])
    spatial, factored = _copies(op.axis), new_axis(axis.name, AxisKind.SPATIAL, count)

    # A split loop needs a range to become an axis. Its real range is in the reduction.
    leftovers = [loop for loop in loops if loop is not axis]
    renamed = {
        loop: loop if loop in ranges else new_axis(loop.name, AxisKind.REDUCE, extents[loop])
        for loop in leftovers
    }
    known = {axis: position_of(factored)} | _positions(leftovers, list(renamed.values()))
    offsets = offsets_from_leaves(relations, extents, known)
    values = _positions(op.axis, spatial)
    for root in op.reduce_axis:
        if root not in renamed:
            values[root] = Binary(Op.ADD, ranges[root].min, offsets[root])
    for _ in op.reduce_axis:  # The bounds of one axis may mention the axes before it.
        bind = axis_binding(values)
        values = {root: bind(value) for root, value in values.items()}
    bind = axis_binding(values)

    guards = [guard for _, guard in tail_guards(relations, extents, offsets)]
    if count is not extents[axis]:
        guards.append(Binary(Op.LT, position_of(factored), extents[axis]))
    guards = _outermost_first([bind(guard) for guard in guards], [factored, *renamed.values()])
    order = _leftover_order(op, stage, leftovers)
    spans = []
    for position, loop in enumerate(order):
        start = bind(ranges[loop].min) if loop in ranges else ZERO
        inner: set[Var] = {renamed[each].var for each in order[position:]}
        spans.append(
            Range(
                *(_guarded_bound(b, guards, inner, spatial) for b in (start, bind(extents[loop])))
            )
        )
    # The partial results keep the accumulator dtype, so only the final merge rounds to 16 bits.
    combiner = reduction.combiner.accumulating
    terms = zip(reduction.source, combiner.terms, strict=True)
    partial_body = Reduce(
        combiner,
        [renamed[loop] for loop in order],
        spans,
        [cast(bind(source), term.dtype) for source, term in terms],
        condition=conjunction([*guards, bind(reduction.condition)]),
    )
    partial = ComputeOp(
        f"{op.name}.rf",
        [*spatial[:dimension], factored, *spatial[dimension:]],
        partial_body.outputs(),
        origin=_origin(stage, bind),
        has_typed_indices=True,
    )
    # Which of two tied terms wins depends on the order, so a custom reducer keeps it.
    loop_order = order if reduction.combiner.is_built_in else leftovers
    return partial, [renamed[loop] for loop in loop_order], _merge(op, partial, dimension)


def _outermost_first(guards: list[Expr], loops: Sequence[IterVar]) -> list[Expr]:
    """Guards in an order in which each guards the loads of those after it."""

    def rank(guard: Expr) -> tuple[bool, int]:
        return guard.has_loads, sum(loop.var in guard.variables for loop in loops)

    return sorted(guards, key=rank)


def _guarded_bound(
    bound: Expr, guards: list[Expr], inner: set[Var], spatial: list[IterVar]
) -> Expr:
    """A loop bound that loads only where the reduction loops outside it are within range."""
    pieces = bound.variables - {axis.var for axis in spatial}
    outer = [
        guard
        for guard in guards
        if inner.isdisjoint(guard.variables) and not pieces.isdisjoint(guard.variables)
    ]
    condition = conjunction(outer)
    return bound if condition is TRUE or not bound.has_loads else Select(condition, bound, ZERO)


def _merge(op: ComputeOp, partial: ComputeOp, dimension: int) -> ComputeOp:
    assert op.reduction is not None
    axes, count = _copies(op.axis), partial.shape[dimension]
    across = axis_over(f"{partial.axis[dimension].name}.v", AxisKind.REDUCE, count)
    indices = [position_of(axis) for axis in (*axes[:dimension], across, *axes[dimension:])]
    bind = axis_binding(_positions(op.axis, axes))
    merged = Reduce(
        op.reduction.combiner,
        [across],
        [Range(ZERO, to_index(count))],
        [Load(tensor, indices) for tensor in partial.outputs],
        [bind(each) for each in op.reduction.init],
    )
    origin = op.origin and Origin(op.origin.op, tuple(map(bind, op.origin.coordinates)))
    details = op.tag, op.attrs, op.source, origin
    return ComputeOp(op.name, axes, merged.outputs(), *details, has_typed_indices=True)
