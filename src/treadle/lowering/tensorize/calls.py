"""Generate a tensorized tile: the intrinsic for a full tile, and a fallback for a partial one."""

from collections.abc import Mapping, Sequence
from functools import partial

from treadle.arith.facts import inequalities, negation
from treadle.arith.linear import Linear
from treadle.arith.simplify import at_least_zero, divide, minimum, simplify
from treadle.ir.expr import ONE, TRUE, ZERO, Binary, Expr, Indexable, Load, Op, Var
from treadle.ir.ops import conjunction, conjuncts
from treadle.ir.stmt import NOTHING, If, Stmt, block
from treadle.lowering.contraction import contracted_code
from treadle.lowering.handwritten import Context, normalize
from treadle.lowering.placement import thread_loops
from treadle.lowering.storage import Storage
from treadle.lowering.store_predicates import on_one_thread
from treadle.lowering.tensorize.footprints import footprints_of
from treadle.lowering.tensorize.pattern import Fit, Pattern
from treadle.lowering.tensorize.requirements import Views, requirements_of, scope_fault
from treadle.lowering.tensorize.scratch import across_a_warp
from treadle.lowering.tensorize.tail import PaddedTail
from treadle.lowering.tensorize.tile import Tile, threads_of
from treadle.lowering.views import BufferView
from treadle.tensor.buffers import DeclaredBuffer


class TileCalls:
    """The intrinsic's calls for one stage. Each method takes the ordinary loops to replace."""

    def __init__(self, tile: Tile, elements: Sequence[Load], storage: Storage) -> None:
        self._tile, self._storage, self._facts = tile, storage, tile.outer_facts
        self._intrinsic = intrinsic = tile.request.intrinsic
        self.level, self.threads = tile.level, threads_of(intrinsic)
        self._outputs = intrinsic.buffers[len(intrinsic.inputs) :]
        self._fit = self._chosen(Pattern(tile, elements))
        views = self._views(intrinsic.buffers, self._fit.values).values()
        # Ordinary loops cannot reach into a fragment.
        self._has_fragments = intrinsic.needs_a_warp and any(
            v.buffer.scope.holds_fragments for v in views
        )
        self._pads = tile.request.pads or self._has_fragments

    def _views(self, buffers: Sequence[DeclaredBuffer], values: Mapping[Var, Expr]) -> Views:
        return {
            b: self._fit.view(self._intrinsic.tensor_of(b), values, b in self._outputs)
            for b in buffers
        }

    def _chosen(self, pattern: Pattern) -> Fit:
        """The first fit that the declarations allow."""
        faults = []
        for fit in pattern.fits():
            self._fit = fit
            views = self._views(self._intrinsic.buffers, fit.values)
            found = [fault for pair in views.items() if (fault := scope_fault(*pair))]
            found += requirements_of(
                views, fit.values, self._facts, self._intrinsic.needs_a_warp
            ).violations
            found += [fault for view in views.values() if (fault := self._fragment_fault(view))]
            if not found:
                return fit
            faults.append(found[0])
        raise pattern.mismatch(*faults[0])

    def _fragment_fault(self, view: BufferView) -> tuple[str, str] | None:
        if not view.buffer.scope.holds_fragments:
            return None
        rank, count = len(view.start), len(view.matrix)
        identity = [[int(at == rank - count + row) for at in range(rank)] for row in range(count)]
        if view.matrix != identity:
            return (
                f"it would have to transpose or stride through a fragment of {view.buffer.name}",
                "give the pattern's indices the order that the stage's have",
            )
        for start, size, span in zip(view.start, view.buffer.shape, view.spans, strict=True):
            if any(
                divide(e, span, self._facts)[1].expr() is not ZERO for e in (start, Linear.of(size))
            ):
                return (
                    f"its tile is not a whole fragment of {view.buffer.name}",
                    f"tensorize {view.buffer.name} with tiles of the same shape and position",
                )
        return None

    def whole(self, ordinary: Stmt) -> Stmt:
        """A tile with no reduction loop outside it."""
        assert self._intrinsic.body is not None
        return self._call(self._intrinsic.body, ordinary, overwrites=True)

    @property
    def is_one_call(self) -> bool:
        """Whether the body alone computes the tile, from its start to its end."""
        nest = self._tile.nest
        is_inside = nest.reduction is None or nest.init_level >= self._tile.level
        return is_inside and self._intrinsic.body is not None and self._fit.applies_init

    def reset(self, ordinary: Stmt) -> Stmt:
        reduction, reset = self._tile.nest.reduction, self._intrinsic.reduce_init
        assert reduction is not None
        if reset is not None and self._fit.applies_init:
            return self._call(reset, ordinary, overwrites=True, is_reset=True)
        if not self._has_fragments:
            return self.on_one_thread(ordinary)
        if self._intrinsic.body is None or not self._fit.applies_init:
            raise self._tile.refusal(
                "nothing gives its fragments their starting value",
                "return (body, reset, update), and add any init in a later stage",
            )
        return NOTHING

    def update(self, ordinary: Stmt) -> Stmt:
        intrinsic, nest = self._intrinsic, self._tile.nest
        outer = [loop for loop in nest.loops[: self._tile.level] if loop.axis.reduces]
        if intrinsic.reduce_update is None:
            cause = (
                f"the reduction loop {outer[0].axis.name} is outside the tile"
                if outer
                else f"{nest.stage.name} has an init"
            )
            raise self._tile.refusal(
                f"{cause}, and the intrinsic can only overwrite its output",
                "return (body, reset, update) from its function, or tensorize the whole reduction",
            )
        later = self._call(intrinsic.reduce_update, ordinary, overwrites=False)
        if (
            intrinsic.reduce_init is not None
            or intrinsic.body is None
            or not self._fit.applies_init
        ):
            return later
        # The accumulators are already initialized, so a partial first tile just adds to them.
        first = self._call(intrinsic.body, ordinary, overwrites=True)
        is_first = conjunction(Binary(Op.LT, e.var, ONE) for e in outer)
        return If(is_first, first, later, "the first tile sets the accumulators, and others add")

    def on_one_thread(self, ordinary: Stmt) -> Stmt:
        spanned = [axis for axis in self.threads if self._tile.nest.scope.spans(axis)]
        return on_one_thread(ordinary, spanned, {})

    def _call(self, code: Stmt, ordinary: Stmt, overwrites: bool, is_reset: bool = False) -> Stmt:
        tile, facts = self._tile, self._facts
        guards = tile.spatial_guards + ([] if is_reset else tile.reduce_guards)
        buffers = self._outputs if is_reset else self._intrinsic.buffers
        values, checks = self._true_lengths(guards, is_reset)
        views = self._views(buffers, values)
        requirements = requirements_of(views, values, facts, self._intrinsic.needs_a_warp)
        checks += [at_least_zero(form, facts) for view in views.values() for form in view.fits()]
        is_full = conjunction(simplify(each, facts) for each in (*checks, *requirements.checks))
        is_full = conjunction(conjuncts(is_full))
        full = self._normalized(code, views, requirements.values)
        if is_full is TRUE:
            return full
        tail = NOTHING if self._has_fragments else self.on_one_thread(ordinary)
        if self._pads and self._has_fixed_shape(buffers):
            padded = PaddedTail(tile, self._fit, self._storage, guards, is_reset)
            whole, call = self._views(buffers, self._fit.values), partial(self._normalized, code)
            tail = padded.statement(whole, call, overwrites, tail)
        reason = "the intrinsic takes only a full tile, laid out as it declares"
        if self._intrinsic.needs_a_warp:
            # As two guards, which partitioning can settle. The tail has barriers.
            return block(
                [If(is_full, full, None, reason), If(negation(is_full), tail, None, reason)]
            )
        return If(is_full, full, tail, reason)

    def _has_fixed_shape(self, buffers: Sequence[DeclaredBuffer]) -> bool:
        """Whether scratch buffers for it can be allocated outside the loops."""
        views = self._views(buffers, self._fit.values).values()
        sizes = [size.expr() for view in views for size in view.shape]
        return not any(
            size.has_loads or any(map(self._facts.depth, size.variables)) for size in sizes
        )

    def _true_lengths(
        self, guards: Sequence[Expr], is_reset: bool
    ) -> tuple[dict[Var, Expr], list[Expr]]:
        """The values with symbolic lengths clamped by `guards`, and the full-tile conditions."""
        tile, facts, values = self._tile, self._facts, dict(self._fit.values)
        lengths = {loop.var: var for var, loop in self._fit.lengths.items()}
        checks = []
        for guard in guards:
            axes = [var for var in tile.extents if var in guard.variables]
            form = inequalities(guard)[0] if len(axes) == 1 and axes[0] in lengths else Linear.of(0)
            if (
                axes
                and form.terms.get(axes[0]) == -1
                and not form.without(axes[0]).mentions(axes[0])
            ):
                length = lengths[axes[0]]
                values[length] = minimum(
                    Linear.of(values[length]), form.without(axes[0]) + 1, facts
                ).expr()
                checks.append(tile.somewhere(guard))
            else:
                checks.append(tile.everywhere(guard))
        return values, checks + tile.lengths_are_positive(is_reset)

    def _normalized(self, code: Stmt, views: Views, values: Mapping[Var, Expr]) -> Stmt:
        intrinsic, around = self._intrinsic, thread_loops(self._tile.nest, self._tile.level)
        threads = frozenset(e.options.launched for e in around if e.options.launched) or None
        named: dict[Indexable, BufferView] = dict(views.items())
        footprints = footprints_of(intrinsic, code, views, values)
        context = Context(named, values, self._facts, threads, footprints=footprints)
        stmt = contracted_code(normalize(code, context, intrinsic.name, intrinsic.source))
        return across_a_warp(lambda _: stmt) if intrinsic.needs_a_warp else stmt
