"""Lemmas about products, for isl: the product of two non-negative forms is non-negative.

To isl a product is just another unknown. When it finds a point that gets a product wrong, it is
given the instances of this lemma that the point violates.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from treadle.proof.algebra import MODEST, MOST_MONOMIALS, Algebra, Recipe, factors_of
from treadle.proof.terms import Atom, Form, Formula, Point, Symbol, not_negative, some

_MOST_LEMMAS_AT_ONCE = 4

# Bounds on one factor, and likely facts about what it multiplies.
Sides = tuple[list[Form], list[Form]]


def _merged(first: Symbol, second: Symbol) -> tuple[Symbol, ...]:
    return tuple(sorted(factors_of(first) + factors_of(second), key=lambda each: each.number))


def _upright(symbol: Symbol) -> Form:
    """A maximum is stored as a negated minimum, so this gives the maximum back."""
    return Form.of(symbol) * (-1 if symbol.high <= 0 else 1)


def _atoms(formulas: Iterable[Formula]) -> Iterator[Atom]:
    for formula in formulas:
        yield from [formula] if isinstance(formula, Atom) else _atoms(formula.parts)


class Products:
    """The products among `symbols`. It makes only lemmas that need no other products."""

    def __init__(self, symbols: Sequence[Symbol], asked: Sequence[Formula], algebra: Algebra):
        self._symbols, self._asked, self._algebra = symbols, asked, algebra
        self._products = [each for each in symbols if each.recipe is Recipe.PRODUCT]
        self._candidates: list[Sides] | None = None

    def _sides(self) -> Iterator[Sides]:
        factors = [_upright(factor) for each in self._products for factor in factors_of(each)]
        divisors = [each.parts[1] for each in self._symbols if each.recipe is Recipe.QUOTIENT]
        factors += [each for each in divisors if isinstance(each, Form) and each.terms]
        known = {tuple(factors_of(each)) for each in self._products}
        stated = list(dict.fromkeys(each.form for each in _atoms(self._asked)))
        for factor in dict.fromkeys(factors):
            others = [
                each
                for each in self._symbols
                if all(_merged(each, part) in known for part in factor.symbols)
            ]
            facts = [form for form in stated if set(others).issuperset(form.symbols)]
            facts = [e for e in facts if len(e.terms) * len(factor.terms) <= MOST_MONOMIALS]
            for first, second in itertools.permutations(map(_upright, others), 2):
                facts += [first - second - 1, first - second]
            facts += [bound for each in others for bound in _bounds(_upright(each))]
            yield _bounds(factor), [e for e in dict.fromkeys(facts) if any(dict(e.terms).values())]

    def lemmas_against(self, point: Point) -> list[Formula]:
        if all(point[e] == math.prod(point[f] for f in factors_of(e)) for e in self._products):
            return []
        if self._candidates is None:
            self._candidates = list(self._sides())
        return list(itertools.islice(self._broken(self._candidates, point), _MOST_LEMMAS_AT_ONCE))

    def _broken(self, candidates: Sequence[Sides], point: Point) -> Iterator[Formula]:
        for bounds, facts in candidates:
            factor, product = Form(bounds[0].terms), self._algebra.product
            value = factor.at(point)
            # By how much the point overstates the factor's product with each symbol.
            excess = {
                symbol: product(factor, Form.of(symbol)).at(point) - value * point[symbol]
                for symbol in dict.fromkeys(each for fact in facts for each in fact.symbols)
            }
            for fact in facts if any(excess.values()) else ():
                error, level = fact.at(excess) - fact.constant, fact.at(point)
                for bound in bounds if error and level >= 0 else ():
                    sign, height = 1 if bound.terms == factor.terms else -1, bound.at(point)
                    if height >= 0 and height * level + sign * error < 0:
                        escapes = [not_negative(-each - 1) for each in (bound, fact)]
                        yield some([*escapes, Atom(product(bound, fact))])
                        break


def _bounds(form: Form) -> list[Form]:
    low, high = form.limits
    near = [form - 1, form, -form]
    return near + [-form + high] * (high < MODEST) + [form - low] * (low > 1)
