"""Run a partial tile by calling the intrinsic on padded copies of its operands."""

from collections.abc import Callable, Mapping, Sequence

from treadle.arith.facts import inequalities
from treadle.arith.linear import Linear
from treadle.arith.simplify import at_least_zero, linear, simplify
from treadle.errors import warn
from treadle.ir.expr import TRUE, Address, Expr, Indexable, IntImm, Load, Var, index_constant
from treadle.ir.memory import Buffer
from treadle.ir.ops import conjunction, const
from treadle.ir.stmt import If, Stmt
from treadle.ir.walk import post_order
from treadle.lowering.storage import Storage
from treadle.lowering.tensorize.neutral import neutral_padding
from treadle.lowering.tensorize.pattern import Fit
from treadle.lowering.tensorize.requirements import Views, requirements_of
from treadle.lowering.tensorize.scratch import Scratch
from treadle.lowering.tensorize.tile import Tile
from treadle.lowering.views import BufferView
from treadle.tensor.buffers import DeclaredBuffer

Padding = dict[Indexable, Expr]


class PaddedTail:
    """The padded form of one of an intrinsic's statements, for a tile that `guards` clip."""

    def __init__(
        self, tile: Tile, fit: Fit, storage: Storage, guards: Sequence[Expr], is_reset: bool
    ) -> None:
        self._tile, self._fit, self._storage, self._guards = tile, fit, storage, guards
        self._intrinsic, self._is_reset = tile.request.intrinsic, is_reset
        self._takes_a_warp = self._intrinsic.needs_a_warp

    def statement(
        self,
        views: Views,
        call: Callable[[Views, Mapping[Var, Expr]], Stmt],
        overwrites: bool,
        ordinary: Stmt,
    ) -> Stmt:
        """`ordinary` runs a tile that no padding can complete."""
        tile, fit = self._tile, self._fit
        cuts = [] if self._is_reset else list(filter(tile.varies, tile.reduce_guards))
        padding = self._neutral(cuts) if cuts else {}
        checks = list(map(tile.everywhere, cuts)) if padding is None else []
        scratch, views = Scratch(tile, self._guards), dict(views)
        for declared, view in views.items():
            tensor = self._intrinsic.tensor_of(declared)
            pairs = [pair for pair in fit.pairs if pair[0].source is tensor]
            if any(index.has_loads for wanted, _ in pairs for index in wanted.indices):
                # A lookup table, indexed by data. It is not copied, so the tile must not clip it.
                direct = {
                    var
                    for wanted, _ in pairs
                    for index in wanted.indices
                    for atom in Linear.of(index).terms
                    for var in (() if atom.has_loads else atom.variables & tile.extents.keys())
                }
                checks += [tile.everywhere(e) for e in self._guards if e.variables & direct]
                checks += [at_least_zero(form, tile.outer_facts) for form in view.fits()]
            elif self._needs_scratch(declared, view, pairs):
                views[declared] = scratch.stand_in(view, _fixed_strides(declared))
                held = views[declared].buffer
                if not (view.is_writable and overwrites):
                    scratch.fill(held, pairs, (padding or {}).get(tensor, const(0, held.dtype)))
                if view.is_writable:
                    scratch.drain(held, *pairs[0])
        requirements = requirements_of(views, fit.values, tile.outer_facts, self._takes_a_warp)
        # Scratch is aligned, and is not declared yet where this is checked.
        checks += [check for check in requirements.checks if not _checks_an_address(check)]
        has_points = [
            *map(tile.somewhere, self._guards),
            *tile.lengths_are_positive(self._is_reset),
        ]
        can_pad = conjunction(simplify(each, tile.outer_facts) for each in (*has_points, *checks))
        # A reduction that has no terms still has a starting value.
        has_more = checks or (overwrites and not self._is_reset and tile.nest.reduction is not None)
        padded = scratch.around(call(views, requirements.values))
        reason = "padding can complete this partial tile"
        return If(can_pad, padded, ordinary if has_more else None, reason)

    def _needs_scratch(
        self, declared: DeclaredBuffer, view: BufferView, pairs: Sequence[tuple[Load, Load]]
    ) -> bool:
        """Whether the end of the tile, or of the buffer, can clip this operand."""
        if self._takes_a_warp and view.buffer.scope.holds_fragments:
            return False
        tile, facts = self._tile, self._tile.outer_facts
        own = {var for _, actual in pairs for var in actual.variables} & tile.extents.keys()
        for guard in self._guards:
            if guard.variables & own:
                return True
            facts = facts.assuming(tile.somewhere(guard))
        checks = requirements_of(
            {declared: view}, self._fit.values, facts, self._takes_a_warp
        ).checks
        return bool(checks) or not all(map(facts.proves, view.fits()))

    def _neutral(self, cuts: Sequence[Expr]) -> Padding | None:
        tile, own, wanted = self._tile, self._tile.nest.reduction, self._intrinsic.op.reduction
        assert own is not None and wanted is not None
        axes = [[var for var in tile.extents if var in guard.variables] for guard in cuts]
        padding = None
        if all(len(each) == 1 for each in axes) and wanted.condition is TRUE:
            terms = [simplify(each, tile.facts) for each in self._fit.formula]
            padding = neutral_padding(own.combiner, terms, {e[0] for e in axes}, tile.extents)
        if self._takes_a_warp:
            self._check_zeros(cuts, padding)
        if padding is None:
            warn(
                f"the tail of the reduction of {tile.nest.stage.name} runs as ordinary loops: "
                f"no padding makes the extra terms of {self._intrinsic.name} neutral",
                source=tile.request.source,
                hint='leave out tail="pad", or give the intrinsic a symbolic length',
            )
        return padding

    def _check_zeros(self, cuts: Sequence[Expr], padding: Padding | None) -> None:
        """A fragment is padded where it is loaded: with zeros, past the end of its tensor."""
        is_zero = padding is not None and not any(padding.values())
        for wanted, actual in self._fit.pairs:
            buffer = actual.source
            if wanted.source not in self._intrinsic.inputs or not isinstance(buffer, Buffer):
                continue
            ends = {self._end(form) for form in self._storage.limits(actual)}
            is_cut = all(self._end(inequalities(guard)[0]) in ends for guard in cuts)
            if buffer.scope.holds_fragments and not (is_zero and is_cut):
                raise self._tile.refusal(
                    f"the reduction ends inside a fragment of {buffer.name}, where that tensor "
                    "goes on, so the extra terms would not be zero",
                    "slice the operand to the reduction's range in a te.compute of its own",
                )

    def _end(self, form: Linear) -> int:
        return linear(form.expr(), self._tile.facts).reduced().expr().serial


def _fixed_strides(declared: DeclaredBuffer) -> tuple[Expr, ...] | None:
    strides = [index_constant(e.value) for e in declared.strides if isinstance(e, IntImm)]
    return tuple(strides) if strides and len(strides) == len(declared.strides) else None


def _checks_an_address(check: Expr) -> bool:
    return any(isinstance(node, Address) for node in post_order([check]))
