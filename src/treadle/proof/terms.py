"""Linear forms over integer symbols, and formulas over those. This is all that isl is told."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import ClassVar


class Fidelity(IntEnum):
    """How much of a symbol's meaning its axiom leaves out."""

    EXACT = 0
    # It is not affine, but the sizes decide it, so a call can compute it.
    SIZED = 1
    NON_AFFINE = 2
    DATA = 3


_numbers = itertools.count()


@dataclass(eq=False, slots=True)
class Symbol:
    """A size, a loop variable, or the function `recipe` of `parts`."""

    name: str
    low: int
    high: int
    recipe: Hashable = None
    parts: tuple[Form | Formula, ...] = ()
    # The loop variables that its value depends on. A loop variable depends on itself.
    loop_vars: frozenset[Symbol] = frozenset()
    own_fidelity: Fidelity = Fidelity.EXACT
    # The worst of its own and its parts'.
    fidelity: Fidelity = Fidelity.EXACT
    # What always holds of it. Whatever its parts are, some value satisfies this.
    axiom: Formula = field(default_factory=lambda: TRUE)
    # The variable or the node that it stands for, if there is one.
    origin: object = None
    number: int = field(default_factory=_numbers.__next__)

    def __repr__(self) -> str:
        return f"{self.name}#{self.number}"


Point = Mapping[Symbol, int]


@dataclass(frozen=True, slots=True)
class Form:
    """A sum of multiples of symbols, in the order of their numbers, and a constant."""

    terms: tuple[tuple[Symbol, int], ...] = ()
    constant: int = 0

    @staticmethod
    def of(value: Symbol | int) -> Form:
        return Form((), value) if isinstance(value, int) else Form(((value, 1),))

    def __add__(self, other: Form | int) -> Form:
        if isinstance(other, int):
            return Form(self.terms, self.constant + other)
        if not (self.terms and other.terms):
            return Form(self.terms or other.terms, self.constant + other.constant)
        scales = dict(self.terms)
        for symbol, scale in other.terms:
            scales[symbol] = scales.get(symbol, 0) + scale
        terms = sorted([e for e in scales.items() if e[1]], key=lambda term: term[0].number)
        return Form(tuple(terms), self.constant + other.constant)

    def __mul__(self, factor: int) -> Form:
        terms = [(symbol, scale * factor) for symbol, scale in self.terms if factor]
        return Form(tuple(terms), self.constant * factor)

    def __neg__(self) -> Form:
        return self * -1

    def __sub__(self, other: Form | int) -> Form:
        return self + -other

    @property
    def symbols(self) -> list[Symbol]:
        return [symbol for symbol, _ in self.terms]

    @property
    def lone_symbol(self) -> Symbol | None:
        is_lone = len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant
        return self.terms[0][0] if is_lone else None

    @property
    def limits(self) -> tuple[int, int]:
        low = high = self.constant
        for symbol, scale in self.terms:
            low += scale * (symbol.low if scale > 0 else symbol.high)
            high += scale * (symbol.high if scale > 0 else symbol.low)
        return low, high

    def at(self, point: Point) -> int:
        return self.constant + sum([scale * point[symbol] for symbol, scale in self.terms])


@dataclass(frozen=True, slots=True)
class Atom:
    """`form >= 0`, or `form == 0`."""

    form: Form
    is_equality: bool = False
    size: ClassVar[int] = 1

    @property
    def symbols(self) -> list[Symbol]:
        return self.form.symbols

    def at(self, point: Point) -> bool:
        return self.form.at(point) == 0 if self.is_equality else self.form.at(point) >= 0


@dataclass(frozen=True, slots=True)
class Junction:
    """All of `parts`, or any of them."""

    needs_all: bool
    parts: tuple[Formula, ...]
    # How many atoms it has.
    size: int = field(default=0, compare=False)
    _hash: int = field(default=0, compare=False)

    def __hash__(self) -> int:
        return self._hash

    @property
    def symbols(self) -> list[Symbol]:
        return [symbol for part in self.parts for symbol in part.symbols]

    def at(self, point: Point) -> bool:
        return (all if self.needs_all else any)(part.at(point) for part in self.parts)


Formula = Atom | Junction
TRUE: Junction = Junction(True, ())
FALSE: Junction = Junction(False, ())


def _joined(needs_all: bool, formulas: Iterable[Formula]) -> Formula:
    parts: dict[Formula, None] = {}
    for each in formulas:
        if isinstance(each, Junction) and each.needs_all == needs_all:
            parts.update(dict.fromkeys(each.parts))
        elif each is TRUE or each is FALSE:
            return each
        else:
            parts[each] = None
    if len(parts) < 2:
        return next(iter(parts), TRUE if needs_all else FALSE)
    return Junction(needs_all, tuple(parts), sum(e.size for e in parts), hash((*parts,)))


def every(formulas: Iterable[Formula]) -> Formula:
    return _joined(True, formulas)


def some(formulas: Iterable[Formula]) -> Formula:
    return _joined(False, formulas)


def conjuncts(formula: Formula) -> tuple[Formula, ...]:
    return formula.parts if isinstance(formula, Junction) and formula.needs_all else (formula,)


def not_negative(form: Form) -> Formula:
    low, high = form.limits
    if low >= 0 or high < 0:
        return TRUE if low >= 0 else FALSE
    common = math.gcd(*[scale for _, scale in form.terms])
    if common > 1:
        terms = tuple((symbol, scale // common) for symbol, scale in form.terms)
        form = Form(terms, form.constant // common)
    return Atom(form)


def is_zero(form: Form) -> Formula:
    low, high = form.limits
    if low > 0 or high < 0 or low == high:
        return TRUE if low == high == 0 else FALSE
    return Atom(form if form.terms[0][1] > 0 else -form, True)


def negated(formula: Formula) -> Formula:
    if isinstance(formula, Junction):
        return _joined(not formula.needs_all, [negated(part) for part in formula.parts])
    below = not_negative(-formula.form - 1)
    return some([below, not_negative(formula.form - 1)]) if formula.is_equality else below


def within(symbol: Symbol, reach: float = math.inf) -> Formula:
    """The limits of a symbol, which `not_negative` would take for granted, up to `reach`."""
    value = Form.of(symbol)
    ends = [value - symbol.low, -value + symbol.high]
    return every(Atom(end) for end in ends if abs(end.constant) <= reach)


def mentioning(symbol: Symbol) -> Formula:
    """It always holds, and brings `symbol` into a question."""
    return Atom(Form(((symbol, 0),)))


def closure(things: Iterable[Form | Formula]) -> list[Symbol]:
    """The symbols in `things`, and those in their axioms, in the order of their numbers."""
    found: set[Symbol] = set()
    pending = [symbol for each in things for symbol in each.symbols]
    while pending:
        if (symbol := pending.pop()) not in found:
            found.add(symbol)
            pending += symbol.axiom.symbols
    return sorted(found, key=lambda symbol: symbol.number)


def fidelity_of(things: Iterable[Form | Formula]) -> Fidelity:
    return max([s.fidelity for each in things for s in each.symbols], default=Fidelity.EXACT)


def loop_vars_in(things: Iterable[Form | Formula]) -> frozenset[Symbol]:
    return frozenset().union(*[symbol.loop_vars for each in things for symbol in each.symbols])


class Known:
    """What some facts imply syntactically, which answers most queries without isl."""

    def __init__(self, facts: Iterable[Formula]) -> None:
        self._junctions: set[Formula] = set()
        # For each sum of terms, the least constant that is known to lift it to zero.
        self._slack: dict[tuple[tuple[Symbol, int], ...], int] = {}
        for fact in (part for each in facts for part in conjuncts(each)):
            if isinstance(fact, Junction):
                self._junctions.add(fact)
                continue
            for form in (fact.form, -fact.form) if fact.is_equality else (fact.form,):
                known = self._slack.get(form.terms, form.constant)
                self._slack[form.terms] = min(form.constant, known)

    def implies(self, goal: Formula) -> bool:
        if isinstance(goal, Junction):
            test = all if goal.needs_all else any
            return goal in self._junctions or test(map(self.implies, goal.parts))
        forms = (goal.form, -goal.form) if goal.is_equality else (goal.form,)
        return all(self._slack.get(form.terms, math.inf) <= form.constant for form in forms)
