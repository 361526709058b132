"""Queries to isl, under a budget. Only this module builds isl sets from formulas."""

import contextlib
import functools
import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import islpy as isl

from treadle.proof.algebra import Algebra, Recipe
from treadle.proof.budget import GIVING_UP, ISL_OPERATIONS, Budget, OutOfBudget
from treadle.proof.products import Products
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
    negated,
)

SET = isl.dim_type.set
_MANY_QUOTIENTS = 16


class _ThreadState(threading.local):
    """An isl context belongs to one thread. It is reused, since islpy never frees one."""

    def __init__(self) -> None:
        self.context = isl.Context()


_this_thread = _ThreadState()


def _integer(value: isl.Val) -> int:
    # Even this needs an allocation, which isl refuses once its operations are used up.
    if not (text := value.to_str()):
        raise OutOfBudget
    return int(text)


class Solver:
    """One for each function."""

    def __init__(self, algebra: Algebra, budget: Budget) -> None:
        self.algebra, self.budget = algebra, budget
        self.context = _this_thread.context
        self.value = functools.cache(lambda number: isl.Val(str(number), self.context))

    @contextlib.contextmanager
    def asking(self, symbols: Sequence[Symbol] = ()) -> Iterator[None]:
        """Wraps each query, so that isl gives up after a fixed number of operations."""
        # With many quotients, an operation is mostly a step of a slow basis reduction.
        is_slow = sum(each.recipe is Recipe.QUOTIENT for each in symbols) > _MANY_QUOTIENTS
        self.context.set_max_operations(max(ISL_OPERATIONS // (10 if is_slow else 1), 1))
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
        """A point at which all of `facts` hold, as far as the axioms of their symbols can tell.

        The last facts are the likeliest to matter, so their disjunctions are split first.
        """
        with self.asking(symbols := closure(facts)):
            space = Space(self, symbols)
            return space.search(space.universe, [*facts[::-1], *space.axioms[::-1]])

    def region(
        self, facts: Sequence[Formula], covers: Sequence[tuple[Formula, Collection[Symbol]]]
    ) -> "Region":
        """Where `facts` hold, and no cover does for any value of its own loop variables."""
        own = [
            [each for each in closure([formula]) if not each.loop_vars.isdisjoint(loop_vars)]
            for formula, loop_vars in covers
        ]
        hidden = {symbol for symbols in own for symbol in symbols}
        mentioned = closure([*facts, *(formula for formula, _ in covers)])
        # The sizes come first, so that the rest is projected out in one piece.
        shown = sorted((e for e in mentioned if e not in hidden), key=lambda e: not is_sized(e))
        with self.asking(mentioned):
            space = Space(self, shown)
            left = space.set_of(every([*facts, *space.axioms]))
            for (formula, _), symbols in zip(covers, own, strict=True):
                if left.is_empty():
                    break
                wider = Space(self, [*shown, *symbols])
                covered = wider.set_of(every([formula, *(each.axiom for each in symbols)]))
                left = left.subtract(covered.project_out(SET, len(shown), len(symbols)))
        return Region(space, left)


def is_sized(symbol: Symbol) -> bool:
    """Whether it is a size, or a function of sizes that no axiom pins down."""
    is_free = symbol.recipe is None or symbol.own_fidelity is Fidelity.SIZED
    return is_free and not symbol.loop_vars


class Space:
    """Sets with one dimension for each of `symbols`."""

    def __init__(self, solver: Solver, symbols: Sequence[Symbol]) -> None:
        self.solver, self.symbols = solver, symbols
        self._positions = {symbol: at for at, symbol in enumerate(symbols)}
        space = isl.Space.set_alloc(solver.context, 0, len(symbols))
        self._local = isl.LocalSpace.from_space(space)
        self.universe = isl.BasicSet.universe(space)
        # isl counts a pivot as one operation, however large its table is.
        self._cost = 1 + len(symbols) ** 2 // 300

    @property
    def axioms(self) -> list[Formula]:
        return [symbol.axiom for symbol in self.symbols]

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
        """`piece` under the atoms of `formulas`, and their disjunctions, which are not split."""
        parts = dict.fromkeys(part for each in formulas for part in conjuncts(each))
        if atoms := [part for part in parts if isinstance(part, Atom)]:
            piece = piece.intersect(self._where(atoms))
        return piece, [part for part in parts if not isinstance(part, Atom)]

    def _where(self, atoms: Sequence[Atom]) -> isl.BasicSet:
        """From one matrix in PolyLib's format, since islpy leaks memory at each operation."""
        lines = [f"{len(atoms)} {len(self.symbols) + 2}"]
        for atom in atoms:
            scales = [0] * len(self.symbols)
            for symbol, scale in atom.form.terms:
                scales[self._positions[symbol]] = scale
            row = [int(not atom.is_equality), *scales, atom.form.constant]
            lines.append(" ".join(map(str, row)))
        # The reader would report running out of operations as a syntax error.
        context = self.solver.context
        limit = context.get_max_operations()
        context.set_max_operations(0)
        try:
            return isl.BasicSet.read_from_str(context, "\n".join(lines))
        finally:
            context.set_max_operations(limit)

    def set_of(self, formula: Formula) -> isl.Set:
        pieces = isl.Set.empty(self.universe.get_space())
        pending: list[tuple[isl.BasicSet, list[Formula]]] = [(self.universe, [formula])]
        while pending:
            self.solver.budget.spend(self._cost)
            piece, choices = self._narrowed(*pending.pop())
            if piece.is_empty():
                continue
            if choices:
                pending += [(piece, [arm, *choices[1:]]) for arm in choices[0].parts]
            else:
                pieces = pieces.union(piece.to_set())
        return pieces

    def sample(self, piece: isl.BasicSet) -> Point | None:
        self.solver.budget.spend(self._cost)
        point = piece.sample_point()
        if point.is_void():
            return None
        return {e: _integer(point.get_coordinate_val(SET, at)) for at, e in enumerate(self.symbols)}

    def search(self, piece: isl.BasicSet, formulas: Sequence[Formula]) -> Point | None:
        """A point of `piece` at which `formulas` hold.

        A disjunction is split only when a sample violates it, so most are never split.
        """
        products = Products(self.symbols, [*formulas, *self.axioms], self.solver.algebra)
        pending = [(piece, formulas)]
        while pending:
            piece, choices = self._narrowed(*pending.pop())
            if (point := self.sample(piece)) is None:
                continue
            broken = [each for each in choices if not each.at(point)]
            if not broken:
                if not (lemmas := products.lemmas_against(point)):
                    return point
                pending.append((piece, [*choices, *lemmas]))
                continue
            chosen = broken[0]
            rest = [each for each in choices if each is not chosen]
            # The arms are kept apart, so that no case is searched twice.
            for at in reversed(range(len(chosen.parts))):
                atoms = [each for each in chosen.parts[:at] if isinstance(each, Atom)]
                passed = [negated(each) for each in atoms if not each.is_equality]
                pending.append((piece, [chosen.parts[at], *passed, *rest]))
        return None

    def least(self, piece: isl.BasicSet, preferred: Sequence[Formula]) -> Point:
        """A readable point: it meets what it can of `preferred`, and has small values."""
        for fact in preferred:
            if not (narrower := self._narrowed(piece, [fact])[0]).is_empty():
                piece = narrower
        for symbol in (each for each in self.symbols if each.recipe is None):
            value = Form.of(symbol)
            if not (narrower := self._narrowed(piece, [Atom(value)])[0]).is_empty():
                piece, value = narrower, -value
            most = _integer(piece.max_val(self._constraint(Atom(value)).get_aff()))
            piece = piece.add_constraint(self._constraint(Atom(value - most, True)))
        point = self.sample(piece)
        assert point is not None
        return point


@dataclass(frozen=True)
class Region:
    space: Space
    points: isl.Set

    def is_empty(self) -> bool:
        with self.space.solver.asking():
            return all(self.space.search(e, []) is None for e in self.points.get_basic_sets())

    def least_point(self, preferred: Sequence[Formula]) -> Point:
        known = set(self.space.symbols)
        preferred = [fact for fact in preferred if known.issuperset(fact.symbols)]
        with self.space.solver.asking():
            pieces = [each for each in self.points.get_basic_sets() if not each.is_empty()]
            points = [self.space.least(each, preferred) for each in pieces[:4]]
        return min(
            points, key=lambda p: ([not fact.at(p) for fact in preferred], [*map(abs, p.values())])
        )
