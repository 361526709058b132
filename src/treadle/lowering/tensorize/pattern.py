"""Find how an intrinsic's pattern maps onto a tile, or report the mismatch."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index, with_indices
from treadle.arith.linear import Linear
from treadle.arith.simplify import linear, simplify
from treadle.errors import ScheduleError
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import ONE, TRUE, ZERO, Binary, Expr, Indexable, Load, Op, Var
from treadle.ir.printer import format_shape
from treadle.ir.walk import rewrite, substitute, substitution
from treadle.lowering.contraction import spellings
from treadle.lowering.nest import Loop
from treadle.lowering.placement import enclosing
from treadle.lowering.tensorize.match import Match, Matcher, Place
from treadle.lowering.tensorize.tile import Tile
from treadle.lowering.views import BufferView
from treadle.schedule.reducer_laws import order_counterexample
from treadle.tensor.axis import AxisVar, IterVar
from treadle.tensor.indexed import axis_binding, root_ranges, variable_binding
from treadle.tensor.reduction import Combiner, Reduce


@dataclass(frozen=True)
class Fit:
    """One way for an intrinsic to compute a whole tile."""

    # The pattern's free variables, and the axes around the tile.
    values: Mapping[Var, Expr]
    places: Mapping[Indexable, Place]
    pairs: Sequence[tuple[Load, Load]]
    # The variables that are just the length of one of the tile's axes.
    lengths: Mapping[Var, Loop]
    # The pattern's terms or results, at the tile's points.
    formula: Sequence[Expr]
    applies_init: bool

    def view(self, tensor: Indexable, values: Mapping[Var, Expr], is_output: bool) -> BufferView:
        place, bind = self.places[tensor], variable_binding(values)
        shape = [linear(bind(to_index(size)), Facts()) for size in tensor.shape]
        return BufferView(place.buffer, shape, place.start, place.matrix, is_output)


def _same_reducer(first: Combiner, second: Combiner) -> bool:
    if [var.dtype for var in first.totals] != [var.dtype for var in second.totals]:
        return False
    results = [*first.combine(second.totals, second.terms), *first.identity]
    return all(a is b for a, b in zip(results, [*second.results, *second.identity], strict=True))


class Pattern:
    """An intrinsic's pattern, to fit to `tile`. `elements` are the outputs that the tile stores."""

    def __init__(self, tile: Tile, elements: Sequence[Load]) -> None:
        self._tile, self._elements, self._op = tile, elements, tile.request.intrinsic.op
        op, nest = self._op, tile.nest
        self._ranges, self._fixed = root_ranges(op), tile.enclosing_values()
        sizes = [size for tensor in (*op.input_tensors, *op.outputs) for size in tensor.shape]
        used = {var for expr in (*op.body, *sizes) for var in expr.variables}
        self._typed = [with_indices(each, used, Facts()) for each in op.body]
        free = sorted(used - {axis.var for axis in self._ranges}, key=lambda var: var.serial)
        for var in free:
            if isinstance(var, AxisVar) and var not in self._fixed:
                raise tile.refusal(
                    f"its pattern uses the axis {var.name} (made at {var.source}), which is not a "
                    "loop around the tile",
                    "use one that is, or a te.var, which the match gives a value",
                )
        # Fresh ones, since the stage's formula may use the same variables.
        self._unknowns = {
            var: Var(
                var.name, INDEX if var.dtype.is_integer and var.dtype.lanes == 1 else var.dtype
            )
            for var in free
            if var not in self._fixed
        }
        self._check_reducers()
        self._actual = [tile.lowered(each) for each in _terms(nest.body)]
        if (own := nest.reduction) is not None and (wanted := op.reduction) is not None:
            is_conditional = wanted.condition is not TRUE
            condition = tile.lowered if is_conditional else tile.take_conditions
            self._actual.append(condition(own.condition))
        init = [] if own is None else [tile.lowered(each) for each in own.init]
        self._matcher = Matcher(tile, set(self._unknowns.values()), self._actual + init)

    def _check_reducers(self) -> None:
        wanted, own = self._op.reduction, self._tile.nest.reduction
        if len(self._op.body) != len(self._elements):
            raise self.mismatch(f"it has {len(self._op.body)} results, not {len(self._elements)}")
        if wanted is None and own is None:
            return
        if wanted is None or own is None:
            raise self.mismatch("only one of the two is a reduction")
        if not _same_reducer(wanted.combiner, own.combiner):
            is_widened = _same_reducer(wanted.combiner.accumulating, own.combiner)
            hint = 'make the pattern sum in float32, as in te.sum(term.astype("float32"), axis=k)'
            raise self.mismatch(
                f"it reduces {wanted.dtype} by {wanted.combiner.name}, and the stage {own.dtype} "
                f"by {own.combiner.name}",
                f"{hint}: rfactor keeps partial sums in float32" if is_widened else None,
            )

    def fits(self) -> Iterator[Fit]:
        """Each way in which the pattern fits. Raises if there is none."""
        has_pairing = has_fit = False
        for pairing in self._pairings():
            bind = self._binding(pairing)
            extents = [
                (bind(span.extent), pairing[axis].extent if axis in pairing else ONE)
                for axis, span in self._ranges.items()
            ]
            for start in self._matcher.matches(extents, Match()):
                has_pairing = True
                for fit in self._fits(pairing, bind, start):
                    has_fit = True
                    yield fit
        if not has_pairing:
            raise self._wrong_extents()
        if not has_fit:
            raise self._wrong_formula()

    def _pairings(self) -> Iterator[dict[IterVar, Loop]]:
        """Each way to give every axis of the tile to an axis of the pattern, of the same kind."""
        choices = []
        for reduces in (False, True):
            loops = [loop for loop in self._tile.axes if loop.axis.reduces == reduces]
            axes = [
                a for a, r in self._ranges.items() if a.reduces == reduces and r.extent is not ONE
            ]
            reduction = self._op.reduction
            keeps_order = (
                reduces and reduction is not None and order_counterexample(reduction.combiner)
            )
            orders = (itertools.combinations if keeps_order else itertools.permutations)(
                axes, len(loops)
            )
            choices.append([dict(zip(order, loops, strict=True)) for order in orders])
        for spatial, reducing in itertools.product(*choices):
            yield spatial | reducing

    def _binding(self, pairing: Mapping[IterVar, Loop]) -> Callable[[Expr], Expr]:
        positions: dict[IterVar, Expr] = {}
        for axis, span in self._ranges.items():
            offset = pairing[axis].var if axis in pairing else ZERO
            positions[axis] = Binary(Op.ADD, axis_binding(positions)(span.min), offset)
        at_point, known = axis_binding(positions), variable_binding(self._fixed | self._unknowns)
        return lambda expr: known(at_point(expr))

    def _fits(
        self, pairing: Mapping[IterVar, Loop], bind: Callable[[Expr], Expr], start: Match
    ) -> Iterator[Fit]:
        op, typed, tile = self._op, self._typed[0], self._tile
        formula = [bind(each) for each in _terms(self._typed)]
        wanted = [*formula, *([bind(typed.condition)] if isinstance(typed, Reduce) else [])]
        pairs = list(zip(wanted, self._actual, strict=True))
        own_init = () if (own := tile.nest.reduction) is None else own.init
        init = typed.init if isinstance(typed, Reduce) else ()
        if init and own is not None and not own_init:
            self._matcher.differing = init[0], own.combiner.identity[0]
            return
        pairs += [(bind(a), tile.lowered(b)) for a, b in zip(init, own_init, strict=False)]
        here = [bind(to_index(axis.var)) for axis in op.axis]
        pairs += [(Load(t, here), e) for t, e in zip(op.outputs, self._elements, strict=True)]
        in_formula = {var for expr, _ in pairs for var in expr.variables}
        extents = [bind(span.extent) for span in self._ranges.values()]
        lengths = {
            var: pairing[axis]
            for axis, extent in zip(self._ranges, extents, strict=True)
            for var, unknown in self._unknowns.items()
            if extent is unknown and axis in pairing and unknown not in in_formula
            if sum(unknown in each.variables for each in extents) == 1
        }
        for match in self._matcher.matches(pairs, start):
            solved = self._with_defaults(match, in_formula)
            known = substitution(solved)
            places = {
                tensor: Place(
                    p.buffer, [linear(known(e.expr()), tile.facts) for e in p.start], p.matrix
                )
                for tensor, p in match.places.items()
            }
            values = {var: solved[each] for var, each in self._unknowns.items() if each in solved}
            loads = [
                (Load(a.source, [known(index) for index in a.indices]), b) for a, b in match.pairs
            ]
            terms = [known(each) for each in formula]
            applies_init = len(init) == len(own_init)
            yield Fit(self._fixed | values, places, loads, lengths, terms, applies_init)

    def _with_defaults(self, match: Match, in_formula: set[Var]) -> dict[Var, Expr]:
        """A free offset is zero, and a free size is all that is left of its buffer."""
        solved = dict(match.values)
        for unknown in self._unknowns.values():
            if unknown in in_formula and unknown.dtype is INDEX:
                solved.setdefault(unknown, ZERO)
        for tensor, place in match.places.items():
            for size, row in zip(tensor.shape, place.matrix, strict=True):
                if isinstance(size, Var) and size in self._unknowns and 1 in row:
                    at = row.index(1)
                    left = Linear.of(place.buffer.shape[at]) - place.start[at]
                    solved.setdefault(self._unknowns[size], substitute(left.expr(), solved))
        return solved

    def _wrong_extents(self) -> ScheduleError:
        def shown(axes: list[tuple[IterVar, Expr]]) -> str:
            spatial, reducing = (
                [n for a, n in axes if a.reduces == kind] for kind in (False, True)
            )
            return format_shape(spatial) + (
                f" and reduces over {format_shape(reducing)}" * bool(reducing)
            )

        wanted = shown([(axis, span.extent) for axis, span in self._ranges.items()])
        loops = ", ".join(loop.axis.name for loop in self._tile.nest.loops[self._tile.level :])
        given = shown([(loop.axis, loop.extent) for loop in self._tile.axes])
        return self.mismatch(
            f"it has the shape {wanted}, but the tile of {loops} has the shape {given}",
            "split each axis by the intrinsic's extent, and reorder those pieces innermost",
        )

    def _wrong_formula(self) -> ScheduleError:
        if self._matcher.differing is None:
            return self.mismatch("the formulas differ")
        wanted, given = map(self._shown, self._matcher.differing)
        detail = f" ({wanted.dtype} against {given.dtype})" * (wanted.dtype is not given.dtype)
        return self.mismatch(f"where it has {wanted}, the stage has {given}{detail}")

    def _labels(self) -> dict[Var, Var]:
        """For each loop in scope, a variable whose name also says its stage."""
        return {
            var: Var(f"{nest.stage.name}:{var.name}", INDEX)
            for nest, _ in enclosing(self._tile.nest, 0)
            for var in nest.offsets.values()
        }

    def _shown(self, expr: Expr) -> Expr:
        return simplify(substitute(_unfused(expr), self._labels()), Facts())

    def mismatch(self, reason: str, hint: str | None = None) -> ScheduleError:
        """An error that shows both formulas, and whose loop each variable is."""
        nest, op, labels = self._tile.nest, self._op, self._labels()
        label = substitution(labels)
        outer = variable_binding({var: label(value) for var, value in self._fixed.items()})
        wanted = [simplify(outer(each), Facts()) for each in self._typed]
        terms = map(_unfused, _terms(nest.body))
        given = [simplify(label(self._tile.expand(each)), Facts()) for each in terms]
        used = {var for expr in (*wanted, *given) for var in expr.variables}
        owners = ", ".join(
            f"{labels[var].name} is the loop {var.name} of {owner.stage.name}"
            for owner, _ in enclosing(nest, 0)
            for var in owner.offsets.values()
            if labels[var] in used
        )
        results = ", ".join(map(str, wanted[: None if op.reduction is None else 1]))
        text = ", ".join(map(str, given))
        if nest.reduction is not None:
            text = f"{nest.reduction.combiner.name}({text})"
        lines = [
            reason,
            f"  the intrinsic: {op.name}{list(op.axis)} = {results}",
            f"  the stage:     {nest.stage.name} = {text}",
            *([f"  {owners}"] if owners else []),
        ]
        return self._tile.refusal(
            "\n".join(lines), hint or "change the pattern to compute what the stage does"
        )


def _unfused(expr: Expr) -> Expr:
    return rewrite(expr, lambda node: next(spellings(node), node))


def _terms(body: Sequence[Expr]) -> Sequence[Expr]:
    return body[0].source if isinstance(body[0], Reduce) else body
