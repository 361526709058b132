"""Decide whether a fault can happen: syntactically, by a guess, or with isl."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from treadle.forking import cached_property
from treadle.ir.calls import Extern
from treadle.ir.expr import Expr, Load, Var
from treadle.ir.walk import loads
from treadle.proof.algebra import Renaming, loop_symbol
from treadle.proof.budget import Budget, OutOfBudget
from treadle.proof.meaning import Loop
from treadle.proof.model import Model
from treadle.proof.terms import (
    FALSE,
    Fidelity,
    Form,
    Formula,
    Known,
    Symbol,
    closure,
    conjuncts,
    every,
    fidelity_of,
    mentioning,
    negated,
    not_negative,
)

if TYPE_CHECKING:
    from treadle.proof.solver import Region, Solver


@dataclass(frozen=True)
class Cover:
    """A store or a barrier that prevents a fault, if it holds for some value of `loop_vars`."""

    formula: Formula
    loop_vars: frozenset[Symbol]
    # Likely values of those. They spare isl a projection, which products would prevent.
    guesses: Sequence[Mapping[Symbol, Form]] = ()


@dataclass(frozen=True)
class Doubt:
    reason: str
    is_about_data: bool = False


@dataclass(frozen=True)
class Fault:
    """Exactly where an obligation fails."""

    region: Region
    # Unless it is exact, the region has functions of the sizes that only a call can compute.
    is_exact: bool


Finding = Fault | Doubt | None
Guessed = list[tuple[Cover, list[Formula]]]
NOT_TRIED = Doubt("verifying is turned off")
OVER_BUDGET = Doubt("the proof would take too long")


def data_behind(things: Iterable[Form | Formula]) -> list[str]:
    """The names of the data that `things` depend on."""
    names: dict[str, None] = {}
    seen: set[Symbol] = set()
    pending = [symbol for each in things for symbol in each.symbols][::-1]
    while pending:
        symbol = pending.pop()
        if symbol not in seen and symbol.fidelity is Fidelity.DATA:
            seen.add(symbol)
            pending += [each for part in symbol.parts for each in part.symbols]
            match symbol.origin if symbol.own_fidelity is Fidelity.DATA else None:
                case Load(source):
                    names[f"{source.name}[...]"] = None
                case Extern(name=name) | Var(name=name):
                    names[name] = None
                case Expr() as node:
                    names |= dict.fromkeys(f"{each.source.name}[...]" for each in loads([node]))
    return list(names)


def doubt_about(things: Sequence[Form | Formula]) -> Doubt:
    if fidelity_of(things) is not Fidelity.DATA:
        return Doubt("an index or a condition is not affine")
    names = ", ".join(data_behind(things)) or "values that only the run has"
    return Doubt(f"it depends on {names}", is_about_data=True)


class Prover:
    def __init__(self, model: Model, tries: bool) -> None:
        self.model, self.algebra, self.tries = model, model.algebra, tries
        self.budget = Budget(len(model.accesses))
        self._is_possible: dict[frozenset[Formula], bool] = {}

    @cached_property
    def solver(self) -> Solver:
        from treadle.proof.solver import Solver  # Many programs never need isl.

        return Solver(self.algebra, self.budget)

    def within_budget(
        self, attempt: Callable[[], Finding], about: Sequence[Form | Formula]
    ) -> Finding:
        if not self.tries:
            return NOT_TRIED
        is_on_data = fidelity_of(about) is Fidelity.DATA
        self.budget.renew(is_on_data)
        try:
            return attempt()
        except OutOfBudget:
            return doubt_about(about) if is_on_data else OVER_BUDGET

    def twins(self, loops: Iterable[Loop]) -> dict[Symbol, Form]:
        """Fresh variables, for a second iteration of these loops."""
        return {e.var: Form.of(loop_symbol(e.var.name, e.var.high)) for e in loops}

    def is_possible(self, facts: Iterable[Formula]) -> bool:
        if (formula := every(facts)) is FALSE:
            return False
        key = frozenset(parts := conjuncts(formula))
        if key not in self._is_possible:
            self._is_possible[key] = self.solver.example(parts) is not None
        return self._is_possible[key]

    def _guessed(self, cover: Cover) -> Iterator[Formula]:
        for guess in cover.guesses:
            ends = [end for var, value in guess.items() for end in (value, -value + var.high)]
            formula = Renaming(self.algebra, guess).formula(cover.formula)
            yield every([*map(not_negative, ends), formula])

    def find(
        self, facts: Sequence[Formula], covers: Iterable[Cover] = (), shown: Sequence[Form] = ()
    ) -> Finding:
        """Whether `facts` can hold where none of `covers` does. A witness will need `shown`."""
        tried = self.open_covers(facts, covers)
        return None if tried is None else self.settle(facts, tried, shown)

    def open_covers(self, facts: Sequence[Formula], covers: Iterable[Cover]) -> Guessed | None:
        """Each cover with its guessed instances, or None if one holds syntactically."""
        if FALSE in facts:
            return None
        known, tried = Known(facts), []
        for cover in covers:
            self.budget.spend()
            if cover.formula is not FALSE:
                tried.append((cover, guessed := list(self._guessed(cover))))
                if any(map(known.implies, guessed)):
                    return None
        return tried

    def settle(
        self, facts: Sequence[Formula], tried: Guessed, shown: Sequence[Form] = ()
    ) -> Finding:
        """The same as `find`, for what the syntactic test leaves open."""
        if not self.is_possible([*facts, *(negated(e) for _, guessed in tried for e in guessed)]):
            return None
        affine = [cover for cover, _ in tried if _is_affine(cover)]
        mentioned: list[Form | Formula] = [*facts, *(cover.formula for cover, _ in tried)]
        fidelity = fidelity_of(mentioned)
        if fidelity > Fidelity.SIZED and not affine:
            return doubt_about(mentioned)
        exact = [each for form in shown for each in form.symbols if not each.fidelity]
        region = self.solver.region(
            [*facts, *map(mentioning, exact)], [(each.formula, each.loop_vars) for each in affine]
        )
        if region.is_empty():
            return None
        if fidelity > Fidelity.SIZED:
            return doubt_about(mentioned)
        return Fault(region, fidelity is Fidelity.EXACT)


def _is_affine(cover: Cover) -> bool:
    own = (e for e in closure([cover.formula]) if not e.loop_vars.isdisjoint(cover.loop_vars))
    return all(each.own_fidelity is Fidelity.EXACT for each in own)
