"""A tile: the iteration space of the loops that an intrinsic replaces."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from treadle.arith.facts import inequalities, is_index_comparison
from treadle.arith.intervals import extreme
from treadle.arith.linear import Linear
from treadle.arith.simplify import at_least_zero, linear, simplify
from treadle.errors import ScheduleError
from treadle.ir.expr import FALSE, ONE, TRUE, ZERO, Binary, Expr, IntImm, Op, Var, index_constant
from treadle.ir.memory import THREAD_AXES, Thread
from treadle.ir.ops import conjunction, conjuncts
from treadle.ir.stmt import For, block
from treadle.ir.walk import loads, statements, substitution
from treadle.lowering.nest import Loop, Nest
from treadle.lowering.placement import enclosing
from treadle.lowering.storage import Storage
from treadle.schedule.plan import Tensorization
from treadle.tensor.intrinsic import TensorIntrin


class Tile:
    """`axes` are its dimensions, and `facts` hold at each of its points."""

    def __init__(
        self,
        nest: Nest,
        level: int,
        request: Tensorization,
        storage: Storage,
        producers: Sequence[Nest],
    ) -> None:
        """`producers` are the stages attached to the loops that the intrinsic replaces."""
        self.nest, self.level, self.request, self._storage = nest, level, request, storage
        self._check_replaceable(producers)
        self.outer_facts = self.facts = nest.facts_at(level)
        inside = [loop.axis for loop in nest.loops[level:]]
        unmerged, loops = nest.running(inside)
        loops = [replace(loop, extent=self._in_buffers(loop.extent)) for loop in loops]
        for loop in loops:
            if any(other.var in loop.extent.variables for other in loops):
                raise self.refusal(f"the length of {loop.axis.name} changes within the tile")
        offsets = [linear(unmerged(nest.offsets[root]), self.facts) for root in nest.roots]
        self.axes, merge = _merged(loops, offsets)
        self.expand: Callable[[Expr], Expr] = lambda expr: merge(unmerged(expr))
        self.extents = {loop.var: loop.extent for loop in self.axes}
        for var, extent in self.extents.items():
            self.facts = self.facts.within(var, extent, is_entered=False)
        tails = [(axis.reduces, merge(guard)) for axis, guard in nest.tail_guards(inside)]
        spatial = [guard for reduces, guard in tails if not reduces]
        self.spatial_guards = self._guards([*spatial, *map(self.expand, nest.domain_guards)])
        self.reduce_guards = self._guards([guard for reduces, guard in tails if reduces])

    def _in_buffers(self, expr: Expr) -> Expr:
        return simplify(self._storage.in_buffers(expr), self.facts)

    def _guards(self, guards: Sequence[Expr]) -> list[Expr]:
        return [part for guard in guards for part in conjuncts(self._in_buffers(guard))]

    def lowered(self, expr: Expr) -> Expr:
        """A part of the stage's formula, in real buffers and the tile's variables."""
        return self._storage.in_buffers(self.expand(expr))

    def take_conditions(self, condition: Expr) -> Expr:
        """Make guards of the parts of a `where` that only cut the tile, and return the others."""
        others = []
        for part in conjuncts(self.lowered(condition)):
            is_cut = is_index_comparison(part) and len(inequalities(part)) == 1
            if not self.varies(part) or (is_cut and not any(map(self.varies, loads([part])))):
                self.reduce_guards += conjuncts(simplify(part, self.facts))
            else:
                others.append(part)
        return conjunction(others)

    def varies(self, expr: Expr) -> bool:
        return not expr.variables.isdisjoint(self.extents)

    def everywhere(self, guard: Expr) -> Expr:
        """A condition under which `guard` holds at every point."""
        return self._bounded(guard, upper=False)

    def somewhere(self, guard: Expr) -> Expr:
        """A condition that holds if `guard` does at any point."""
        return self._bounded(guard, upper=True)

    def lengths_are_positive(self, only_spatial: bool) -> list[Expr]:
        axes = [loop for loop in self.axes if not (only_spatial and loop.axis.reduces)]
        return [Binary(Op.GT, loop.extent, ZERO) for loop in axes]

    def _bounded(self, guard: Expr, upper: bool) -> Expr:
        if not self.varies(guard):
            return guard
        bound = extreme(inequalities(guard)[0], self.extents, self.facts, upper)
        if bound is None:
            return TRUE if upper else FALSE
        return at_least_zero(bound, self.outer_facts)

    def enclosing_values(self) -> dict[Var, Expr]:
        """The value of each axis that is fixed within the tile."""
        values: dict[Var, Expr] = {}
        for nest, depth in enclosing(self.nest, self.level):
            for axis, value in nest.fixed_axes(depth).items():
                values.setdefault(axis.var, self._storage.in_buffers(value))
            for loop in (*nest.loops[:depth], *nest.placement.owners):
                if loop.options.thread is not None:
                    values.setdefault(loop.options.thread.var, loop.var)
        return values

    def refusal(self, reason: str, hint: str | None = None) -> ScheduleError:
        intrinsic, loop = self.request.intrinsic, self.nest.loops[self.level]
        return ScheduleError(
            f"{self.nest.stage.name} cannot be tensorized at {loop.axis.name} with "
            f"{intrinsic.name} (declared at {intrinsic.source}): {reason}",
            source=self.request.source,
            hint=hint,
        )

    def _check_replaceable(self, producers: Sequence[Nest]) -> None:
        """Refuse loops that a single call cannot replace."""
        first = self.nest.loops[self.level].axis.name
        for producer in producers:
            raise self.refusal(
                f"{producer.stage.name} is computed inside the loops that it replaces",
                f"compute {producer.stage.name} at a loop outside {first}, or inline it",
            )
        for position, loop in enumerate(self.nest.loops):
            name, thread = loop.axis.name, loop.options.launched
            if thread is not None and position >= self.level:
                raise self.refusal(
                    f"it would replace {name}, which is bound to {thread}",
                    f"bind a loop outside {first}",
                )
            if thread is not None and loop.axis.reduces:
                raise self.refusal(
                    f"{name} reduces across {thread}",
                    "use rfactor, and tensorize the partial results",
                )
            if thread in threads_of(self.request.intrinsic):
                raise self.refusal(
                    f"the threads along {thread} run it together, but {name} is bound to that axis",
                    f"bind {name} to threadIdx.y or threadIdx.z",
                )
            if position < self.level and loop.axis.is_mixed:
                raise self.refusal(
                    f"{name} fuses a spatial axis with a reduction axis",
                    "keep them in separate loops",
                )


def threads_of(intrinsic: TensorIntrin) -> set[Thread]:
    """The axes along which threads run the intrinsic together."""
    loops = [each for each in statements(block(intrinsic.parts)) if isinstance(each, For)]
    own = {loop.thread for loop in loops if loop.thread in THREAD_AXES}
    return {axis for axis in own if axis} | ({Thread.THREAD_X} if intrinsic.needs_a_warp else set())


def _merged(
    loops: Sequence[Loop], offsets: Sequence[Linear]
) -> tuple[list[Loop], Callable[[Expr], Expr]]:
    """Drop loops of extent 1, and merge two loops that together count through one range."""
    mapping: dict[Var, Expr] = {loop.var: ZERO for loop in loops if loop.extent is ONE}
    axes = [loop for loop in loops if loop.var not in mapping]

    def continues(outer: Loop, inner: Loop) -> bool:
        if not isinstance(inner.extent, IntImm) or not isinstance(outer.extent, IntImm):
            return False
        return outer is not inner and all(
            form.terms.get(outer.var, 0) == form.terms.get(inner.var, 0) * inner.extent.value
            and not any(
                form.without(outer.var).without(inner.var).mentions(each.var)
                for each in (outer, inner)
            )
            for form in offsets
        )

    while pair := next(((a, b) for a in axes for b in axes if continues(a, b)), None):
        outer, inner = pair
        # The inner variable now runs over both, which is the same wherever they appear together.
        mapping[outer.var] = ZERO
        extent = index_constant(int(outer.extent) * int(inner.extent))
        axes = [replace(e, extent=extent) if e is inner else e for e in axes if e is not outer]
    return axes, substitution(mapping)
