"""The statements that stand for a tile: the intrinsic where it is full, and a tail elsewhere."""

from collections.abc import Mapping, Sequence

from treadle.arith.facts import inequalities, negation
from treadle.arith.linear import Linear
from treadle.arith.simplify import at_least_zero, divide, linear, minimum, simplify
from treadle.errors import warn
from treadle.ir.expr import ONE, TRUE, ZERO, Address, Binary, Expr, Indexable, IntImm, Load, Op, Var
from treadle.ir.ops import conjunction, const
from treadle.ir.stmt import NOTHING, If, Stmt, block
from treadle.ir.walk import post_order
from treadle.lowering.handwritten import Context, adopt
from treadle.lowering.placement import thread_loops
from treadle.lowering.storage import Storage
from treadle.lowering.tensorize.demands import demands_of, scope_fault
from treadle.lowering.tensorize.neutral import neutral_padding
from treadle.lowering.tensorize.padding import Scratch, across_a_warp
from treadle.lowering.tensorize.pattern import Fit, Pattern
from treadle.lowering.tensorize.tile import Tile, threads_of
from treadle.lowering.views import BufferView
from treadle.lowering.writers import on_one_thread
from treadle.tensor.buffers import DeclaredBuffer
from treadle.tensor.operation import Tensor

Views = dict[DeclaredBuffer, BufferView]


class TileCalls:
    """Each method takes the ordinary loops that it replaces."""

    def __init__(self, tile: Tile, elements: Sequence[Load], storage: Storage) -> None:
        self._tile, self._storage, self._facts = tile, storage, tile.outer_facts
        self._intrinsic = intrinsic = tile.request.intrinsic
        self.level, self.threads = tile.level, threads_of(intrinsic)
        self._tensors = dict(
            zip(intrinsic.buffers, (*intrinsic.inputs, *intrinsic.op.outputs), strict=True)
        )
        self._outputs = intrinsic.buffers[len(intrinsic.inputs) :]
        self._fit = self._chosen(Pattern(tile, elements))
        views = self._views(intrinsic.buffers, self._fit.values).values()
        # Ordinary loops cannot reach into a fragment.
        self._has_fragments = intrinsic.needs_a_warp and any(
            v.buffer.scope.holds_fragments for v in views
        )
        self._pads = tile.request.pads or self._has_fragments

    def _views(self, buffers: Sequence[DeclaredBuffer], values: Mapping[Var, Expr]) -> Views:
        return {b: self._fit.view(self._tensors[b], values, b in self._outputs) for b in buffers}

    def _chosen(self, pattern: Pattern) -> Fit:
        """The first fit that the declarations allow."""
        faults = []
        for fit in pattern.fits():
            self._fit = fit
            views = self._views(self._intrinsic.buffers, fit.values)
            found = [fault for pair in views.items() if (fault := scope_fault(*pair))]
            found += demands_of(views, fit.values, self._facts, self._intrinsic.needs_a_warp).broken
            found += [fault for view in views.values() if (fault := self._fragment_fault(view))]
            if not found:
                return fit
            faults.append(found[0])
        raise pattern.mismatch(*faults[0])

    def _fragment_fault(self, view: BufferView) -> tuple[str, str] | None:
        if not view.buffer.scope.holds_fragments:
            return None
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
                else f"{nest.unit.name} has an init"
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
        # The totals are set already, so a first tile that is partial just adds to them.
        first = self._call(intrinsic.body, ordinary, overwrites=True)
        return If(conjunction(Binary(Op.LT, e.var, ONE) for e in outer), first, later)

    def on_one_thread(self, ordinary: Stmt) -> Stmt:
        spanned = [axis for axis in self.threads if self._tile.nest.scope.spans(axis)]
        return on_one_thread(ordinary, spanned, {})

    def _call(self, code: Stmt, ordinary: Stmt, overwrites: bool, is_reset: bool = False) -> Stmt:
        tile, facts = self._tile, self._facts
        guards = tile.spatial_guards + ([] if is_reset else tile.reduce_guards)
        buffers = self._outputs if is_reset else self._intrinsic.buffers
        values, tests = self._true_lengths(guards, is_reset)
        views = self._views(buffers, values)
        demands = demands_of(views, values, facts, self._intrinsic.needs_a_warp)
        tests += [at_least_zero(form, facts) for view in views.values() for form in view.fits()]
        is_full = conjunction(simplify(each, facts) for each in (*tests, *demands.tests))
        full = self._adopted(code, views, demands.values)
        if is_full is TRUE:
            return full
        tail = NOTHING if self._has_fragments else self.on_one_thread(ordinary)
        if self._pads:
            tail = self._padded(code, buffers, guards, overwrites, tail)
        if self._intrinsic.needs_a_warp:
            # As two guards, which partitioning can settle. The tail has barriers.
            return block([If(is_full, full), If(negation(is_full), tail)])
        return If(is_full, full, tail)

    def _true_lengths(
        self, guards: Sequence[Expr], is_reset: bool
    ) -> tuple[dict[Var, Expr], list[Expr]]:
        """The values with each symbolic length cut to its guards, and the tests of a full tile."""
        tile, facts, values = self._tile, self._facts, dict(self._fit.values)
        lengths = {loop.var: var for var, loop in self._fit.lengths.items()}
        tests = []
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
                tests.append(tile.somewhere(guard))
            else:
                tests.append(tile.everywhere(guard))
        return values, tests + self._has_points(is_reset)

    def _has_points(self, is_reset: bool) -> list[Expr]:
        axes = [loop for loop in self._tile.axes if not (is_reset and loop.axis.reduces)]
        return [Binary(Op.GT, loop.extent, ZERO) for loop in axes]

    def _adopted(self, code: Stmt, views: Views, values: Mapping[Var, Expr]) -> Stmt:
        intrinsic, around = self._intrinsic, thread_loops(self._tile.nest, self._tile.level)
        threads = frozenset(e.options.launched for e in around if e.options.launched) or None
        named: dict[Indexable, BufferView] = dict(views.items())
        stmt = adopt(
            code, Context(named, values, self._facts, threads), intrinsic.name, intrinsic.source
        )
        return across_a_warp(lambda _: stmt) if intrinsic.needs_a_warp else stmt

    def _padded(
        self,
        code: Stmt,
        buffers: Sequence[DeclaredBuffer],
        guards: Sequence[Expr],
        overwrites: bool,
        ordinary: Stmt,
    ) -> Stmt:
        tile, fit, is_reset = self._tile, self._fit, buffers is self._outputs
        tests = [*map(tile.somewhere, guards), *self._has_points(is_reset)]
        cuts = [] if is_reset else [guard for guard in tile.reduce_guards if tile.varies(guard)]
        padding = self._neutral(cuts) if cuts else {}
        if padding is None:
            tests += map(tile.everywhere, cuts)
        scratch, views = (
            Scratch(tile, guards, self._stage_formula()),
            self._views(buffers, fit.values),
        )
        for declared, view in list(views.items()):
            pairs = [pair for pair in fit.pairs if pair[0].source is self._tensors[declared]]
            fits = [at_least_zero(form, self._facts) for form in view.fits()]
            if view.buffer.scope.holds_fragments and self._has_fragments:
                continue
            if any(index.has_loads for wanted, _ in pairs for index in wanted.indices):
                tests += fits  # A table, whose entries are picked by data.
            elif self._needs_scratch(declared, view, pairs, guards):
                strides = (
                    declared.strides if all(isinstance(e, IntImm) for e in declared.strides) else ()
                )
                views[declared] = scratch.stand_in(
                    view, tuple(Linear.of(int(e)).expr() for e in strides) or None
                )
                held = views[declared].buffer
                if not (view.is_writable and overwrites):
                    value = (padding or {}).get(self._tensors[declared], const(0, held.dtype))
                    scratch.fill(held, pairs, value)
                if view.is_writable:
                    scratch.drain(held, *pairs[0])
        demands = demands_of(views, fit.values, self._facts, self._intrinsic.needs_a_warp)
        padded = scratch.around(self._adopted(code, views, demands.values))
        # Scratch is aligned, and is not declared yet where this is tested.
        own = [test for test in demands.tests if not _tests_an_address(test)]
        can_pad = conjunction(simplify(each, self._facts) for each in (*tests, *own))
        is_idle_otherwise = (
            padding is not None
            and not own
            and len(tests) == len(guards) + len(self._has_points(is_reset))
        )
        needs_start = overwrites and not is_reset and tile.nest.reduction is not None
        return (
            If(can_pad, padded)
            if is_idle_otherwise and not needs_start
            else If(can_pad, padded, ordinary)
        )

    def _stage_formula(self) -> list[Expr]:
        nest = self._tile.nest
        reduction = nest.reduction
        return [self._tile.lowered(each) for each in (reduction.source if reduction else nest.body)]

    def _needs_scratch(
        self,
        declared: DeclaredBuffer,
        view: BufferView,
        pairs: Sequence[tuple[Load, Load]],
        guards: Sequence[Expr],
    ) -> bool:
        """Whether the tile's end can cut this operand, or its storage can."""
        facts, tile = self._facts, self._tile
        own = {var for _, actual in pairs for var in actual.variables} & tile.extents.keys()
        for guard in guards:
            if guard.variables & own:
                return True
            facts = facts.assuming(tile.somewhere(guard))
        has_tests = bool(
            demands_of(
                {declared: view}, self._fit.values, facts, self._intrinsic.needs_a_warp
            ).tests
        )
        return has_tests or not all(facts.proves(form) for form in view.fits())

    def _neutral(self, cuts: Sequence[Expr]) -> dict[Indexable, Expr] | None:
        tile, reduction = self._tile, self._tile.nest.reduction
        assert reduction is not None
        axes = [[var for var in tile.extents if var in guard.variables] for guard in cuts]
        padding = None
        if all(len(each) == 1 for each in axes) and self._intrinsic.op.body[0].condition is TRUE:  # type: ignore[attr-defined]
            terms = [simplify(each, tile.facts) for each in self._fit.formula]
            padding = neutral_padding(reduction.combiner, terms, {e[0] for e in axes}, tile.extents)
        if self._has_fragments:
            self._check_zeros(cuts, padding)
        elif padding is None:
            warn(
                f"the last steps of the reduction of {tile.nest.unit.name} run as ordinary loops: "
                f"no padding makes the extra terms of {self._intrinsic.name} neutral",
                source=tile.request.source,
                hint='leave out tail="pad", or give the intrinsic a symbolic length',
            )
        return padding

    def _check_zeros(self, cuts: Sequence[Expr], padding: Mapping[Indexable, Expr] | None) -> None:
        """A fragment is padded where it is loaded: with zeros, past the end of its tensor."""
        tile = self._tile
        is_zero = padding is not None and not any(padding.values())
        for wanted, actual in self._fit.pairs:
            ends = [
                linear(form.expr(), tile.facts).reduced().expr()
                for form in self._storage.limits(actual)
            ]
            for guard in cuts:
                if isinstance(wanted.source, Tensor) and wanted.source in self._intrinsic.inputs:
                    is_cut = any(inequalities(guard)[0].reduced().expr() is end for end in ends)
                    if not is_zero or not (is_cut or not actual.source.scope.holds_fragments):  # type: ignore[attr-defined]
                        raise tile.refusal(
                            f"the reduction ends inside a fragment of {actual.source.name}, where "
                            "that tensor goes on, so the extra terms would not be zero",
                            "slice the operand to the reduction's range in a te.compute of its own",
                        )


def _tests_an_address(test: Expr) -> bool:
    return any(isinstance(node, Address) for node in post_order([test]))
