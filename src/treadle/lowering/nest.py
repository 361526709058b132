"""A stage's loop nest: its loops, guards and reads, once its region is known."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import at_least_zero, linear, simplify
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import TRUE, Binary, Expr, IntImm, Load, Op, Var
from treadle.ir.memory import Scope, Thread
from treadle.ir.stmt import LoopKind
from treadle.ir.walk import loads, substitution
from treadle.lowering.boxes import Box, Interval
from treadle.lowering.limits import check_pieces, check_resplits
from treadle.lowering.stages import LoweredStage
from treadle.schedule.plan import LoopOptions, Tensorization
from treadle.schedule.relations import (
    AxisMap,
    all_extents,
    leaves_under,
    offsets_from_leaves,
    tail_guards,
)
from treadle.tensor.axis import IterVar
from treadle.tensor.indexed import axis_binding
from treadle.tensor.reduction import Reduce


@dataclass(frozen=True, eq=False)
class RegionRange:
    """One dimension of a region. Its elements are computed only inside every one of `clips`."""

    start: Expr
    extent: Expr
    clips: tuple[Interval, ...] = ()
    # How much of the extent one iteration needs, if that changes from one to the next.
    needed: Expr | None = None


@dataclass(frozen=True, eq=False)
class Loop:
    axis: IterVar
    var: Var
    extent: Expr
    options: LoopOptions

    @property
    def thread(self) -> Thread | None:
        return None if self.options.thread is None else self.options.thread.thread


@dataclass(frozen=True, eq=False)
class Placement:
    """Where a stage is computed, in which memory scope, and for which threads."""

    host: Nest | None
    # How many of the host's loops enclose it.
    level: int
    scope: Scope
    # The facts at the attach point.
    facts: Facts
    # The threads along these axes all compute, or share, one region.
    common_along: frozenset[Thread] = frozenset()
    # Bound loops of consumers, inside the attach point. Each thread computes only what it reads.
    owners: tuple[Loop, ...] = ()
    # Maps each reader's loop on the same thread axis as one of `owners` to that owner.
    twins: Mapping[Loop, Loop] = field(default_factory=dict)

    @property
    def active_along(self) -> frozenset[Thread]:
        """The thread axes along which it must run even where its host's guards are false."""
        return self.common_along.union(loop.thread for loop in self.owners if loop.thread)


@dataclass(frozen=True, eq=False)
class Read:
    """A load in terms of the offsets of its nest, made inside the first `level` loops."""

    load: Load
    nest: Nest
    level: int


class Nest:
    """The loop nest of one stage.

    Every axis has a fresh variable, its offset from the start of its range. Formulas are kept in
    the offsets of the operation's own axes, whose ranges are simplest. `expand` rewrites them in
    terms of the loops.
    """

    def __init__(
        self,
        stage: LoweredStage,
        body: Sequence[Expr],
        region: Sequence[RegionRange],
        origin_box: Box,
        placement: Placement,
    ) -> None:
        self.stage, self.windows, self.placement = stage, region, placement
        self.scope, self.host = placement.scope, placement.host
        plan, op, outer_facts = stage.plan, stage.op, placement.facts
        self.leaves_under = leaves_under(plan.relations, plan.leaves)
        self.offsets = {axis: Var(axis.name, INDEX, op.source) for axis in self.leaves_under}
        self.roots = op.axis + op.reduce_axis

        facts, root_extents = outer_facts, {}
        values: AxisMap = {}
        ranges = body[0].ranges if isinstance(body[0], Reduce) else ()
        # Other stages keep loops of constant length, since a schedule may bind or unroll those.
        spans = [
            (e.start, e.needed if plan.reads_whole and e.needed is not None else e.extent)
            for e in region
        ]
        spans += [(each.min, each.extent) for each in ranges]
        for axis, (start, extent) in zip(self.roots, spans, strict=True):
            bind = axis_binding(values)
            values[axis] = Binary(Op.ADD, bind(start), self.offsets[axis])
            root_extents[axis] = simplify(bind(extent), outer_facts)
            # The initial store runs even where a reduction has no terms.
            facts = facts.within(self.offsets[axis], root_extents[axis], is_entered=False)
        bind = axis_binding(values)
        self.body, self.positions = [bind(each) for each in body], values
        check_resplits(stage)
        self.extents = all_extents(plan.relations, root_extents, outer_facts)
        for axis in self.roots:
            check_pieces(stage, axis, [self.extents[leaf] for leaf in self.leaves_under[axis]])

        clips = "what this iteration reads", f"the needed part of {stage.name}"
        clipped = [
            (values[axis], clip, what)
            for axis, span in zip(op.axis, region, strict=True)
            for clip, what in zip(span.clips, clips, strict=False)
        ]
        if op.origin is not None:
            what = f"the needed part of {op.origin.op.name}"
            pairs = zip(op.origin.coordinates, origin_box, strict=True)
            clipped += [(bind(position), clip, what) for position, clip in pairs]
        # Each guard, with the edge that the region would cross without it.
        self.edges = list(_clip_guards(clipped, facts))
        self.domain_guards = [guard for guard, _ in self.edges]

        self.expand = self.expansion({leaf: self.offsets[leaf] for leaf in plan.leaves})
        self.loops = [
            Loop(leaf, self.offsets[leaf], self.expand(self.extents[leaf]), self._options(leaf))
            for leaf in plan.leaves
        ]
        self._facts = [outer_facts]

    def _options(self, axis: IterVar) -> LoopOptions:
        """A loop's options. It stays bound only if its threads share one buffer, or it reduces."""
        options = self.stage.plan.options_of(axis)
        if axis.reduces and options.kind is LoopKind.VECTORIZED and not self._has_lanes(axis):
            return replace(options, kind=LoopKind.SERIAL)
        if options.thread is None or (thread := options.thread.thread) is None:
            return options
        if options.launched is not None if axis.reduces else self.scope.spans(thread):
            return options
        return replace(options, kind=LoopKind.SERIAL, thread=None)

    def _has_lanes(self, axis: IterVar) -> bool:
        """Whether the loop that `vectorize_reduction` made is still fit to be the lanes."""
        plan = self.stage.plan
        is_plain = not (plan.launched or self.stage.is_tensorized) and not any(
            each.is_mixed for each in plan.leaves
        )
        return is_plain and plan.leaves[-1] is axis and isinstance(self.extents[axis], IntImm)

    @property
    def lane_loop(self) -> Loop | None:
        """The innermost loop, if it reduces in the lanes of a vector."""
        last = self.loops[-1] if self.loops else None
        is_lanes = last and last.axis.reduces and last.options.kind is LoopKind.VECTORIZED
        return last if is_lanes else None

    def launched(self, reduces: bool) -> set[Thread]:
        """The block and thread axes that the reduction loops, or the spatial ones, are bound to."""
        options = [loop.options for loop in self.loops if loop.axis.reduces == reduces]
        return {each.launched for each in options if each.launched is not None}

    @property
    def reduction(self) -> Reduce | None:
        return self.body[0] if isinstance(self.body[0], Reduce) else None

    @property
    def mixes_axes(self) -> bool:
        """Whether some loop runs over a spatial and a reduction axis at once."""
        return any(loop.axis.is_mixed for loop in self.loops)

    @property
    def init_level(self) -> int:
        """How many of the loops enclose a reduction's initial store."""
        reducing = [at for at, loop in enumerate(self.loops) if loop.axis.reduces]
        return min(reducing, default=len(self.loops))

    @property
    def tensorization(self) -> tuple[int, Tensorization] | None:
        """How many loops enclose the tile of an intrinsic, and the intrinsic."""
        requests = enumerate(loop.options.tensorization for loop in self.loops)
        return next(((level, each) for level, each in requests if each is not None), None)

    def fixed_axes(self, level: int) -> AxisMap:
        """The value of each axis that the first `level` loops decide."""
        plan, fixed = self.stage.plan, self._wholly_within([e.axis for e in self.loops[:level]])
        known = {leaf: self.offsets[leaf] for leaf in plan.leaves}
        values = offsets_from_leaves(plan.relations, self.extents, known) | self.positions
        return {axis: self.expand(values[axis]) for axis in fixed}

    def expansion(self, known: Mapping[IterVar, Expr]) -> Callable[[Expr], Expr]:
        """A function that rewrites the offsets of the operation's axes in terms of `known`."""
        offsets = offsets_from_leaves(self.stage.plan.relations, self.extents, known)
        values = {self.offsets[axis]: offsets[axis] for axis in self.roots if axis not in known}
        # A ragged axis's pieces have extents that mention the axes before it.
        for _ in self.roots:
            if all(value.variables.isdisjoint(values) for value in values.values()):
                break
            resolve = substitution(values)
            values = {var: resolve(value) for var, value in values.items()}
        return substitution(values)

    def tail_guards(self, varying: Collection[IterVar] = ()) -> list[tuple[IterVar, Expr]]:
        """The guards of the splits, in terms of the loops, or of `running(varying)`."""
        relations, whole = self.stage.plan.relations, self._wholly_within(varying)
        known = {axis: self.offsets[axis] for axis in (*self.stage.plan.leaves, *whole)}
        offsets = offsets_from_leaves(relations, self.extents, known)
        expand = self.expansion(known)
        guards = tail_guards(relations, self.extents, offsets)
        return [(axis, expand(guard)) for axis, guard in guards if axis not in known]

    def _wholly_within(self, leaves: Collection[IterVar]) -> list[IterVar]:
        return [axis for axis, under in self.leaves_under.items() if under.issubset(leaves)]

    def facts_at(self, level: int) -> Facts:
        """What is known inside the first `level` loops. Guards are left out."""
        for loop in self.loops[len(self._facts) - 1 : level]:
            outer = self._facts[-1]
            # A producer may run on threads for which a bound loop is empty.
            is_entered = loop.options.launched is None
            self._facts.append(outer.within(loop.var, simplify(loop.extent, outer), is_entered))
        return self._facts[level]

    def reads(self) -> Iterator[Read]:
        reduction, innermost = self.reduction, len(self.loops)
        if reduction is None:
            yield from (Read(load, self, innermost) for load in loads(self.body))
            return
        for load in loads([*reduction.source, reduction.condition]):
            yield Read(load, self, innermost)
        yield from (Read(load, self, self.init_level) for load in loads(reduction.init))
        # An extent is read by its loop, or by the tail guard in the innermost of its pieces.
        positions = {loop.axis: at for at, loop in enumerate(self.loops)}
        for axis, extent in self.extents.items():
            level = max(positions[leaf] for leaf in self.leaves_under[axis])
            yield from (Read(load, self, level) for load in loads([extent]))

    def running(self, leaves: Collection[IterVar]) -> tuple[Callable[[Expr], Expr], list[Loop]]:
        """An expansion, and the loops that it mentions, for when only `leaves` vary.

        An axis replaces its loops if they all vary: its range is exact, and theirs may overshoot.
        """
        varying = self._wholly_within(leaves)
        known = {axis: self.offsets[axis] for axis in (*self.stage.plan.leaves, *varying)}
        expand = self.expansion(known)
        loops: dict[IterVar, Loop] = {}
        for root in self.roots:
            mentioned = expand(self.offsets[root]).variables
            for axis in varying:
                if self.offsets[axis] in mentioned and axis not in loops:
                    extent = expand(self.extents[axis])
                    loops[axis] = Loop(axis, self.offsets[axis], extent, LoopOptions())
        return expand, list(loops.values())


def _clip_guards(
    clipped: Sequence[tuple[Expr, Interval, str]], facts: Facts
) -> Iterator[tuple[Expr, str]]:
    for value, interval, what in clipped:
        position = linear(value, facts)
        for form, edge in ((position - interval.low, "start"), (interval.high - position, "end")):
            guard = simplify(at_least_zero(Linear.of(simplify(form.expr(), facts)), facts), facts)
            if guard is not TRUE:
                yield guard, f"the {edge} of {what}"
