"""Questions to isl, under a budget. This is the only module that sees its sets being built."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import islpy as isl

from treadle.proof.algebra import Algebra, Recipe, factors_of
from treadle.proof.budget import GIVING_UP, ISL_OPERATIONS, Budget, OutOfBudget
from treadle.proof.terms import (
    Atom,
    Fidelity,
    Form,
    Formula,
    Junction,
    Point,
    Symbol,
    closure,
    conjuncts,
    every,
)

SET = isl.dim_type.set
# How often the consequences of products are drawn from those drawn before.
_ROUNDS_OF_LEMMAS = 3


def _integer(value: isl.Val) -> int:
    return int(value.to_str())


class Solver:
    """One for each function, since an isl context serves one thread."""

    def __init__(self, algebra: Algebra, budget: Budget) -> None:
        self.algebra, self.budget = algebra, budget
        self.context = isl.Context()
        self.context.set_max_operations(ISL_OPERATIONS)
        self.value = functools.cache(lambda number: isl.Val(str(number), self.context))

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Around each question, which isl gives up on after so many operations."""
        self.context.reset_operations()
        try:
            yield
        except isl.Error as error:
            if "maximal number of operations" not in str(error):
                raise
            self.context.reset_operations()
            self.budget.spend(GIVING_UP)
            raise OutOfBudget from None

    def example(self, facts: Sequence[Formula]) -> Point | None:
        """A point at which all of `facts` hold, as far as the laws of their symbols can tell."""
        with self.asking():
            space = Space(self, closure(facts))
            return space.search(space.universe, [*facts, *space.laws])

    def region(
        self, facts: Sequence[Formula], covers: Sequence[tuple[Formula, Collection[Symbol]]]
    ) -> "Region":
        """Where `facts` hold, and no cover does for any value of its own steps."""
        own = [
            [each for each in closure([formula]) if not each.steps.isdisjoint(steps)]
            for formula, steps in covers
        ]
        hidden = {symbol for symbols in own for symbol in symbols}
        mentioned = closure([*facts, *(formula for formula, _ in covers)])
        # The sizes come first, so that the rest is projected out in one piece.
        shown = sorted((e for e in mentioned if e not in hidden), key=lambda e: not is_sized(e))
        with self.asking():
            space = Space(self, shown)
            left = space.set_of(every([*facts, *space.laws]))
            for (formula, _), symbols in zip(covers, own, strict=True):
                if left.is_empty():
                    break
                wider = Space(self, [*shown, *symbols])
                covered = wider.set_of(every([formula, *(each.law for each in symbols)]))
                left = left.subtract(covered.project_out(SET, len(shown), len(symbols)))
        return Region(space, left)


def is_sized(symbol: Symbol) -> bool:
    """Whether it is a size, or a function of sizes that no law pins down."""
    is_free = symbol.recipe is None or symbol.own_fidelity is Fidelity.SIZED
    return is_free and not symbol.steps


class Space:
    """Sets with one dimension for each of `symbols`."""

    def __init__(self, solver: Solver, symbols: Sequence[Symbol]) -> None:
        self.solver, self.symbols = solver, symbols
        self._positions = {symbol: at for at, symbol in enumerate(symbols)}
        space = isl.Space.set_alloc(solver.context, 0, len(symbols))
        self._local = isl.LocalSpace.from_space(space)
        self.universe = isl.BasicSet.universe(space)
        self._products = [each for each in symbols if each.recipe is Recipe.PRODUCT]

    @property
    def laws(self) -> list[Formula]:
        return [symbol.law for symbol in self.symbols]

    def _constraint(self, atom: Atom) -> isl.Constraint:
        value = self.solver.value
        new = isl.Constraint.alloc_equality if atom.is_equality else isl.Constraint.alloc_inequality
        constraint = new(self._local).set_constant_val(value(atom.form.constant))
        for symbol, scale in atom.form.terms:
            constraint = constraint.set_coefficient_val(SET, self._positions[symbol], value(scale))
        return constraint

    def _narrowed(
        self, piece: isl.BasicSet, formulas: Sequence[Formula]
    ) -> tuple[isl.BasicSet, list[Junction]]:
        """`piece` under the atoms of `formulas`, and their choices, which are left open."""
        choices = []
        for part in dict.fromkeys(part for each in formulas for part in conjuncts(each)):
            if isinstance(part, Atom):
                piece = piece.add_constraint(self._constraint(part))
            else:
                choices.append(part)
        return piece, choices

    def set_of(self, formula: Formula) -> isl.Set:
        pieces = isl.Set.empty(self.universe.get_space())
        pending: list[tuple[isl.BasicSet, list[Formula]]] = [(self.universe, [formula])]
        while pending:
            self.solver.budget.spend()
            piece, choices = self._narrowed(*pending.pop())
            if piece.is_empty():
                continue
            if choices:
                pending += [(piece, [arm, *choices[1:]]) for arm in choices[0].parts]
            else:
                pieces = pieces.union(piece.to_set())
        return pieces

    def sample(self, piece: isl.BasicSet) -> Point | None:
        self.solver.budget.spend()
        point = piece.sample_point()
        if point.is_void():
            return None
        return {e: _integer(point.get_coordinate_val(SET, at)) for at, e in enumerate(self.symbols)}

    def search(
        self, piece: isl.BasicSet, formulas: Sequence[Formula], rounds: int = _ROUNDS_OF_LEMMAS
    ) -> Point | None:
        """A choice is opened only when a sample breaks it, which leaves most of them shut."""
        piece, choices = self._narrowed(piece, formulas)
        if (point := self.sample(piece)) is None:
            return None
        broken = next((each for each in choices if not each.at(point)), None)
        if broken is None and not self._has_true_products(point):
            if not rounds:
                return point
            if lemmas := [each for each in self._lemmas(piece) if not each.at(point)]:
                return self.search(piece, [*choices, *lemmas], rounds - 1)
            broken = next(iter(choices), None)
        if broken is None:
            return point
        rest = [each for each in choices if each is not broken]
        for arm in broken.parts:
            if (found := self.search(piece, [arm, *rest], rounds)) is not None:
                return found
        return None

    def _has_true_products(self, point: Point) -> bool:
        return all(
            point[each] == functools.reduce(int.__mul__, [point[f] for f in factors_of(each)])
            for each in self._products
        )

    def _lemmas(self, piece: isl.BasicSet) -> Iterator[Atom]:
        """Linear facts about products: each bound on a factor, times each fact about the others."""
        algebra = self.solver.algebra
        factors = [Form.of(factor) for each in self._products for factor in factors_of(each)]
        divisors = [e.parts[1] for e in self.symbols if e.recipe is Recipe.QUOTIENT]
        factors += [each for each in divisors if isinstance(each, Form) and len(each.terms) > 1]
        known = {tuple(factors_of(each)) for each in self._products}
        for factor in dict.fromkeys(factors):
            self.solver.budget.spend()
            others = [
                each
                for each in self.symbols
                if all(_merged(each, part) in known for part in factor.symbols)
            ]
            if not others:
                continue
            signs = self._bounds(piece, factor)
            for fact in self._facts_about(piece, others):
                if fact.is_equality:
                    yield Atom(algebra.product(fact.form, factor), True)
                else:
                    yield from (Atom(algebra.product(fact.form, sign)) for sign in signs)

    def _bounds(self, piece: isl.BasicSet, form: Form) -> list[Form]:
        """The distances of `form` from its least and its greatest value."""
        distances = []
        for side in (form, -form):
            most = piece.max_val(self._constraint(Atom(side)).get_aff())
            distances += [-side + _integer(most)] if most.is_int() else []
        return distances

    def _facts_about(self, piece: isl.BasicSet, symbols: Sequence[Symbol]) -> Iterator[Atom]:
        piece = piece.remove_divs()
        for at in reversed(range(len(self.symbols))):
            if self.symbols[at] not in symbols:
                piece = piece.remove_dims(SET, at, 1)
        for constraint in piece.get_constraints():
            form = Form.of(_integer(constraint.get_constant_val()))
            for at, symbol in enumerate(symbols):
                form += Form.of(symbol) * _integer(constraint.get_coefficient_val(SET, at))
            yield Atom(form, constraint.is_equality())

    def least(self, piece: isl.BasicSet, wishes: Sequence[Formula]) -> Point:
        """A point that is easy to read: it has what it can of `wishes`, and then small values."""
        for wish in wishes:
            if not (narrower := self._narrowed(piece, [wish])[0]).is_empty():
                piece = narrower
        for symbol in self.symbols:
            value = Form.of(symbol)
            if not (narrower := self._narrowed(piece, [Atom(value)])[0]).is_empty():
                piece, value = narrower, -value
            ends = self._bounds(piece, value)[:1]
            piece = self._narrowed(piece, [Atom(each, True) for each in ends])[0]
        point = self.sample(piece)
        assert point is not None
        return point


def _merged(first: Symbol, second: Symbol) -> tuple[Symbol, ...]:
    return tuple(sorted(factors_of(first) + factors_of(second), key=lambda each: each.number))


@dataclass(frozen=True)
class Region:
    space: Space
    points: isl.Set

    def is_empty(self) -> bool:
        with self.space.solver.asking():
            return all(self.space.search(e, []) is None for e in self.points.get_basic_sets())

    def least_point(self, wishes: Sequence[Formula]) -> Point:
        known = set(self.space.symbols)
        wishes = [wish for wish in wishes if known.issuperset(wish.symbols)]
        with self.space.solver.asking():
            pieces = [each for each in self.points.get_basic_sets() if not each.is_empty()]
            points = [self.space.least(each, wishes) for each in pieces[:4]]
        return min(
            points, key=lambda p: ([not wish.at(p) for wish in wishes], [*map(abs, p.values())])
        )
