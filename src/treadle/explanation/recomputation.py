"""Count how often each element of a stage is computed."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from treadle.analysis.counting import Counter, DependsOnData, Part, Space, crossed
from treadle.arith.indexing import to_index
from treadle.explanation.owners import Site
from treadle.explanation.reports import Loss
from treadle.explanation.study import Study
from treadle.explanation.words import amount, times
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import FALSE, ONE, ZERO, Binary, Expr, Load, Op, Select, Var, index_constant
from treadle.ir.memory import Thread
from treadle.ir.ops import conjuncts
from treadle.ir.stmt import For, If, OnDevice
from treadle.ir.walk import loads, post_order, substitute
from treadle.lowering.nest import Nest
from treadle.lowering.record import Layout
from treadle.lowering.stages import LoweredStage
from treadle.lowering.windows import slide_of
from treadle.passes.remarks import Topic
from treadle.passes.traversal import written_elements
from treadle.tensor.indexed import axis_binding

# Less than this is the ordinary price of a halo.
_WORTH_REPORTING = 1.1
_LARGEST_MAP = 1 << 24

Rename = Callable[[Expr], Expr]
Frame = tuple[For | If | OnDevice, ...]


@dataclass(frozen=True)
class Work:
    computed: float
    distinct: float
    is_exact: bool = True
    # Whether choices in a formula may skip some.
    is_upper_bound: bool = False

    @property
    def repeats(self) -> float:
        return self.computed / self.distinct if self.distinct else 1.0


class WorkReporter:
    """Counts in the code as it was before simplifying, where every loop still has its variable."""

    def __init__(self, study: Study, layout: Layout) -> None:
        self._study, self._uses = study, study.inlined_uses
        self._nests, self._counter = layout.regions.nests, Counter(study.sizes)
        self.losses: list[Loss] = []
        self._frames: dict[LoweredStage | None, Frame] = {}
        self._find_frames(study.owners.sites(study.record.steps[-2][1]))
        self._indices = {axis: Var(str(axis), INDEX) for axis in Thread}
        self._bound = {
            loop.var: axis
            for nest in self._nests.values()
            for loop in nest.loops
            if (axis := loop.options.launched) is not None
        }
        self._common = set[tuple[Var, LoweredStage | None]]()
        for each in study.remarks[Topic.COMMON]:
            assert isinstance(each.subject, tuple)
            self._common.add((each.subject[0], study.owners.of(each.subject[1])))
        self._has_choices = functools.cache(_has_choices)
        self._space = functools.cache(self._new_space)

    def _find_frames(self, sites: Iterable[Site]) -> None:
        """The loops and guards around the first write of each stage."""
        frames: dict[Site | None, Frame] = {None: ()}
        for site in sites:
            stmt, frames[site] = site.stmt, frames[site.parent]
            is_single = isinstance(stmt, For) and stmt.extent is ONE and stmt.thread is None
            if isinstance(stmt, For | If | OnDevice) and not is_single:
                frames[site] += (stmt,)
            if written_elements(stmt):
                self._frames.setdefault(site.owner, frames[site])

    def report(self, stage: LoweredStage) -> tuple[float | None, str]:
        """The factor, and the words for it."""
        nest = self._nests.get(stage)
        if nest is not None and (nest.host is None or stage.home is not None):
            return 1.0, ""
        if nest is None and not stage.inlined:
            return None, ""
        try:
            work = self._inlined(stage) if nest is None else self._attached(nest)
        except DependsOnData:
            return None, "how often each element is computed depends on data"
        is_copy = all(isinstance(each, Load) for each in stage.op.body)
        verb = "computed" if not is_copy else "read" if stage.inlined else "copied"
        about = "up to " if work.is_upper_bound else "" if work.is_exact else "about "
        if not work.computed:
            return work.repeats, f"no element is {verb}"
        if work.repeats <= 1 and work.is_exact:
            return work.repeats, f"each element is {verb} once"
        about = about or "about " * (times(work.repeats) == "once")
        text = (
            f"each element is {verb} {about}{times(work.repeats)}: "
            f"{times(round(work.computed))} for {amount(round(work.distinct), 'element')}"
        )
        # A copy has no arithmetic.
        if work.repeats >= _WORTH_REPORTING and any(map(_has_arithmetic, stage.op.body)):
            name = self._study.words.stage(stage)
            hint = "compute it at a loop further out, or use larger tiles"
            if stage.inlined:
                hint = "store it, with compute_at or compute_root"
            self.losses.append(Loss("recomputation", name, text, hint, work.repeats))
        return work.repeats, text

    def _attached(self, nest: Nest) -> Work:
        space, rename = self._space(nest, with_terms=False)
        indices = [rename(nest.positions[axis]) for axis in nest.stage.op.axis]
        if (slide := slide_of(nest)) is not None:
            # After the first iteration it computes only the new rows of its window.
            axis = nest.stage.op.axis[slide.dimension]
            kept = Binary(Op.SUB, nest.extents[axis], index_constant(slide.step))
            is_new = Binary(Op.GE, nest.offsets[axis], kept)
            test = Binary(Op.OR, Binary(Op.EQ, slide.var, ZERO), is_new)
            space = Space(space.loops, [*space.guards, rename(test)])
        return self._total([self._counter.parts(space, indices)], len(indices))

    def _inlined(self, stage: LoweredStage) -> Work:
        uses, is_conditional = [], False
        for reader, element in dict.fromkeys(
            (r, Load(stage.tensors[0], e.indices)) for t in stage.tensors for r, e in self._uses[t]
        ):
            nest, reduction = self._nests[reader], reader.op.reduction
            if reduction is not None:
                bounds = [*reduction.operands[: 2 * len(reduction.axis)], *reduction.init]
                if any(load.source in self._uses for load in loads(bounds)):
                    raise DependsOnData
            space, rename = self._space(nest, with_terms=True)
            bind = axis_binding(nest.positions)
            indices = [rename(bind(index)) for index in element.indices]
            inside = [
                test
                for index, size in zip(indices, map(to_index, stage.op.shape), strict=True)
                for test in (Binary(Op.GE, index, ZERO), Binary(Op.LT, index, size))
            ]
            uses.append(self._counter.parts(Space(space.loops, space.guards + inside), indices))
            is_conditional = is_conditional or self._has_choices(nest)
        work = self._total(uses, len(stage.op.axis))
        return Work(work.computed, work.distinct, work.is_exact, is_conditional)

    def _new_space(self, nest: Nest, with_terms: bool) -> tuple[Space, Rename]:
        """Each computation of an element, or of a term. The renaming is for the nest's formulas."""
        stage, own = nest.stage, set(nest.offsets.values())
        # A stage that was found to have no elements is not in the code.
        space = Space(guards=[] if stage in self._frames else [FALSE])
        # Along these axes the threads share out the work, so they do not repeat it.
        sharing = {axis for axis in Thread if nest.scope.spans(axis)} | nest.launched(reduces=True)
        indices: dict[Thread | None, Var] = {}
        # The loops that pick out one thread belong to no stage.
        choosing: dict[Var, Expr] = {}
        for stmt in self._frames.get(stage, ()):
            if isinstance(stmt, OnDevice):
                extents = {axis: extent for axis, extent in stmt.extents if axis not in sharing}
                indices = {axis: self._indices[axis] for axis in extents}
                space.loops += zip(indices.values(), extents.values(), strict=True)
                continue
            owner = self._study.owners.of(stmt.reason if isinstance(stmt, If) else stmt.var)
            if owner is stage:
                continue
            if isinstance(stmt, If):
                is_outside = owner is not None or not stmt.condition.variables.isdisjoint(choosing)
                space.guards += conjuncts(stmt.condition) if is_outside else []
            elif stmt.thread in indices:
                choosing |= {} if owner else {stmt.var: indices[stmt.thread]}
                space.guards.append(Binary(Op.LT, stmt.var, stmt.extent))
            elif owner and stmt.var not in self._bound and (stmt.var, stage) not in self._common:
                space.loops.append((stmt.var, stmt.extent))
        axes = nest.roots if with_terms else stage.op.axis
        space.loops += [(nest.offsets[axis], nest.extents[axis]) for axis in axes]
        space.guards += nest.domain_guards
        if with_terms and nest.reduction is not None:
            space.guards += conjuncts(nest.reduction.condition)
        running = own | {var for var, _ in space.loops}

        def rename(expr: Expr) -> Expr:
            """A bound loop is its thread's index, and a loop that is not counted is at zero."""
            others = [var for var in expr.variables - running if self._study.owners.of(var)]
            values: dict[Var, Expr] = {v: indices.get(self._bound.get(v), ZERO) for v in others}
            return substitute(expr, values | choosing)

        loops = [(var, rename(extent)) for var, extent in space.loops]
        return Space(loops, list(map(rename, space.guards))), rename

    def _total(self, uses: Sequence[Sequence[Part]], rank: int) -> Work:
        """Each use has the parts of one space."""
        uses = [parts for parts in uses if all(part.iterations for part in parts)]
        computed = sum(math.prod(part.iterations for part in parts) for parts in uses)
        is_exact = all(part.is_exact for parts in uses for part in parts)
        if not uses or not rank:
            return Work(computed, min(computed, 1), is_exact)
        if len(uses) == 1:
            return Work(computed, math.prod(map(_reached, uses[0])), is_exact)
        indices = [crossed(parts, rank) for parts in uses]
        lows = [min(int(index[at].min()) for index in indices) for at in range(rank)]
        highs = [max(int(index[at].max()) for index in indices) for at in range(rank)]
        shape = [high - low + 1 for low, high in zip(lows, highs, strict=True)]
        if (
            not is_exact
            or not self._counter.affords(min(computed, len(uses) * math.prod(shape)))
            or math.prod(shape) > _LARGEST_MAP
        ):
            return Work(computed, min(math.prod(shape), computed), False)
        reached = np.zeros(shape, bool)
        for index in indices:
            reached[tuple(at - low for at, low in zip(index, lows, strict=True))] = True
        return Work(computed, int(reached.sum()))


def _has_choices(nest: Nest) -> bool:
    return any(isinstance(each, Select) for each in post_order(nest.body))


def _reached(part: Part) -> float:
    """How many distinct points it has. A sample is taken to fill its box."""
    if part.is_exact:
        return len(part.points)
    return min(math.prod(map(float, np.ptp(part.points, axis=0) + 1)), part.iterations)


def _has_arithmetic(formula: Expr) -> bool:
    """Padding and other choices among loads cost little to repeat."""
    nodes = post_order([formula], lambda n: n.operands[1:] if isinstance(n, Select) else ())
    return any(node.operands and not isinstance(node, Load | Select) for node in nodes)
