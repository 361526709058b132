"""Non-linear arithmetic. Each result is an interned symbol, with an axiom that constrains it."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum, auto

from treadle.ir.dtypes import INDEX
from treadle.proof.terms import (
    FALSE,
    TRUE,
    Atom,
    Fidelity,
    Form,
    Formula,
    Junction,
    Symbol,
    closure,
    every,
    fidelity_of,
    is_zero,
    loop_vars_in,
    mentioning,
    negated,
    not_negative,
    some,
    within,
)

Limits = tuple[int, int]
Part = Form | Formula
# Each minimum in a comparison doubles its atoms.
_MOST_MINIMA_OPENED = 4
# A larger product is not multiplied out.
_HIGHEST_DEGREE, MOST_MONOMIALS = 5, 48
# isl can take minutes over quotients of quotients, within its budget of operations.
_DEEPEST_QUOTIENT = 6
_BEYOND_ANY_DTYPE = 1 << 65
# Limits beyond this are kept from isl, whose search they would make very slow.
MODEST = 1 << 24


class Recipe(Enum):
    PRODUCT = auto()
    QUOTIENT = auto()
    REMAINDER = auto()
    MINIMUM = auto()
    CHOICE = auto()
    WRAPPED = auto()


def size_symbol(name: str, limits: Limits, origin: object) -> Symbol:
    symbol = Symbol(name, *limits, origin=origin)
    symbol.axiom = within(symbol, MODEST)
    return symbol


def loop_symbol(name: str, last: int) -> Symbol:
    symbol = size_symbol(name, (0, min(last, INDEX.limits[1])), None)
    symbol.loop_vars = frozenset({symbol})
    return symbol


def factors_of(symbol: Symbol) -> list[Symbol]:
    if symbol.recipe is not Recipe.PRODUCT:
        return [symbol]
    return [part.symbols[0] for part in symbol.parts]


def _corners(a: Limits, b: Limits) -> Limits:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


class Algebra:
    def __init__(self) -> None:
        self._made: dict[Hashable, Symbol] = {}
        # How many exact quotients nest in each symbol.
        self._nesting: dict[Symbol, int] = {}
        self._comparisons: dict[tuple[Form, int], Formula] = {}

    def _quotients_in(self, parts: Sequence[Part]) -> int:
        return max([self._nesting.get(e, 0) for part in parts for e in part.symbols], default=0)

    def apply(
        self,
        recipe: Hashable,
        parts: Sequence[Part],
        limits: Limits,
        fidelity: Fidelity,
        origin: object = None,
        axiom: Callable[[Form], Formula] | None = None,
    ) -> Form:
        """The function `recipe` of `parts`. Only its limits and its `axiom` are known of it."""
        if limits[0] == limits[1]:
            return Form.of(limits[0])
        key = recipe, *parts
        if (symbol := self._made.get(key)) is None:
            loop_vars = loop_vars_in(parts)
            if fidelity is Fidelity.SIZED and (loop_vars or fidelity_of(parts) > fidelity):
                fidelity = Fidelity.NON_AFFINE
            worst = max(fidelity, fidelity_of(parts))
            name = recipe.name.lower() if isinstance(recipe, Recipe) else "value"
            symbol = Symbol(name, *limits, recipe, tuple(parts), loop_vars, fidelity, worst)
            # A symbol that is not exact also has its limits as an axiom.
            own = TRUE if fidelity is Fidelity.EXACT else within(symbol, MODEST)
            symbol.axiom = own if axiom is None else every([own, axiom(Form.of(symbol))])
            symbol.origin, self._made[key] = origin, symbol
            if axiom is not None:
                self._nesting[symbol] = self._quotients_in(parts) + (recipe is Recipe.QUOTIENT)
        return Form.of(symbol)

    def product(self, a: Form, b: Form) -> Form:
        degree = sum(max([len(factors_of(e)) for e in side.symbols], default=0) for side in (a, b))
        is_large = degree > _HIGHEST_DEGREE or len(a.terms) * len(b.terms) > MOST_MONOMIALS
        if is_large and a.terms and b.terms:
            low, high = _corners(a.limits, b.limits)
            limits = max(low, -_BEYOND_ANY_DTYPE), min(high, _BEYOND_ANY_DTYPE)
            return self.apply("polynomial", [a, b], limits, Fidelity.NON_AFFINE)
        total = b * a.constant + Form(a.terms) * b.constant
        for left, left_scale in a.terms:
            for right, right_scale in b.terms:
                total += self._monomial(left, right) * (left_scale * right_scale)
        return total

    def _monomial(self, left: Symbol, right: Symbol) -> Form:
        factors = sorted(factors_of(left) + factors_of(right), key=lambda each: each.number)
        limits = _corners((left.low, left.high), (right.low, right.high))

        def mention(_: Form) -> Formula:
            """A question about a product is also about its factors, and what each multiplies."""
            rests = [factors[:at] + factors[at + 1 :] for at in range(len(factors))]
            lesser = [functools.reduce(self.product, map(Form.of, each)) for each in rests]
            return every(mentioning(symbol) for each in lesser for symbol in each.symbols)

        parts = [Form.of(each) for each in factors]
        return self.apply(Recipe.PRODUCT, parts, limits, Fidelity.SIZED, axiom=mention)

    def quotient(self, a: Form, b: Form) -> Form:
        """Rounded down. Division by zero gives zero."""
        if b.terms:
            return self._symbolic_quotient(a, b)
        divisor = b.constant
        if divisor <= 0:
            return self.quotient(-a, -b) if divisor else Form()
        whole = [(symbol, scale // divisor) for symbol, scale in a.terms if scale % divisor == 0]
        rest = Form(tuple(term for term in a.terms if term[1] % divisor), a.constant % divisor)
        low, high = rest.limits

        def axiom(value: Form) -> Formula:
            left = rest - value * divisor
            return every([Atom(left), Atom(-left + divisor - 1)])

        limits = low // divisor, high // divisor
        if self._quotients_in([rest]) < _DEEPEST_QUOTIENT:
            part = self.apply(Recipe.QUOTIENT, [rest, b], limits, Fidelity.EXACT, axiom=axiom)
        else:
            part = self.apply("deep quotient", [rest, b], limits, Fidelity.NON_AFFINE)
        return Form(tuple(whole), a.constant // divisor) + part

    def _symbolic_quotient(self, a: Form, b: Form) -> Form:
        (low, high), least = a.limits, b.limits[0]
        largest = max(-low, high)
        limits = (min(low, 0), max(high, 0)) if least >= 0 else (-largest, largest)

        def axiom(value: Form) -> Formula:
            left = a - self.product(value, b)
            divides = every([not_negative(left), not_negative(b - 1 - left)])
            return some([divides, every([is_zero(b), is_zero(value)]), not_negative(-b - 1)])

        return self.apply(Recipe.QUOTIENT, [a, b], limits, Fidelity.SIZED, axiom=axiom)

    def remainder(self, a: Form, b: Form) -> Form:
        if not b.terms and b.constant > 0 and self._quotients_in([a]) >= _DEEPEST_QUOTIENT:
            return self.apply("deep remainder", [a, b], (0, b.constant - 1), Fidelity.NON_AFFINE)
        if not b.terms:
            return a - self.quotient(a, b) * b.constant if b.constant else Form()
        low, high = b.limits

        def axiom(value: Form) -> Formula:
            left = a - self.product(self.quotient(a, b), b)
            divides = every([not_negative(b - 1), is_zero(value - left)])
            return some([divides, every([is_zero(b), is_zero(value)]), not_negative(-b - 1)])

        limits = min(low + 1, 0), max(high - 1, 0)
        return self.apply(Recipe.REMAINDER, [a, b], limits, Fidelity.SIZED, axiom=axiom)

    def minimum(self, a: Form, b: Form) -> Form:
        low, high = (b - a).limits
        if low >= 0 or high <= 0:
            return a if low >= 0 else b

        def axiom(value: Form) -> Formula:
            is_one = some([Atom(value - a), Atom(value - b)])
            return every([Atom(a - value), Atom(b - value), is_one])

        limits = min(a.limits[0], b.limits[0]), min(a.limits[1], b.limits[1])
        return self.apply(Recipe.MINIMUM, [a, b], limits, Fidelity.EXACT, axiom=axiom)

    def maximum(self, a: Form, b: Form) -> Form:
        return -self.minimum(-a, -b)

    def choice(self, condition: Formula, yes: Form, no: Form, limits: Limits | None = None) -> Form:
        if condition is TRUE or condition is FALSE or yes == no:
            return yes if condition is TRUE else no

        def axiom(value: Form) -> Formula:
            arms = (condition, yes), (negated(condition), no)
            return some(every([test, Atom(value - arm, True)]) for test, arm in arms)

        limits = limits or (min(yes.limits[0], no.limits[0]), max(yes.limits[1], no.limits[1]))
        return self.apply(Recipe.CHOICE, [condition, yes, no], limits, Fidelity.EXACT, axiom=axiom)

    def wrapped(self, value: Form, limits: Limits) -> Form:
        """`value` as an integer dtype with these limits holds it."""
        (low, high), (least, greatest) = value.limits, limits
        if least <= low and high <= greatest:
            return value
        if greatest < 1 << 16 or not value.terms:
            return self.remainder(value - least, Form.of(greatest - least + 1)) + least
        period = greatest - least + 1
        if least - period <= low and high <= greatest + period:
            below = self.choice(not_negative(value - least), value, value + period)
            return self.choice(not_negative(-value + greatest), below, value - period, limits)

        def axiom(held: Form) -> Formula:
            overflows = [not_negative(-value + least - 1), not_negative(value - greatest - 1)]
            ranges = [within(each) for each in closure([value]) if each.recipe is None]
            return every([*ranges, some([is_zero(held - value), *overflows])])

        parts = [value, Form.of(least), Form.of(greatest)]
        return self.apply(Recipe.WRAPPED, parts, limits, Fidelity.NON_AFFINE, axiom=axiom)

    def at_least(self, a: Form, b: Form | int = 0) -> Formula:
        """`a >= b`. A comparison with a minimum is split into one for each operand."""
        return self._opened(a - b, _MOST_MINIMA_OPENED)

    def _opened(self, form: Form, depth: int) -> Formula:
        # The guards of a partitioned loop are renamed again for each read that a store may cover.
        if (formula := self._comparisons.get((form, depth))) is None:
            formula = self._comparisons[form, depth] = self._open(form, depth)
        return formula

    def _open(self, form: Form, depth: int) -> Formula:
        plain = not_negative(form)
        for symbol, scale in form.terms if depth and isinstance(plain, Atom) else ():
            if symbol.recipe is Recipe.MINIMUM:
                rest = form - Form.of(symbol) * scale
                arms = [rest + part * scale for part in symbol.parts if isinstance(part, Form)]
                return (every if scale > 0 else some)(self._opened(arm, depth - 1) for arm in arms)
        return plain

    def remade(self, symbol: Symbol, parts: Sequence[Part]) -> Form:
        """The same function of other parts."""
        forms = [part for part in parts if isinstance(part, Form)]
        match symbol.recipe:
            case Recipe.PRODUCT:
                return functools.reduce(self.product, forms)
            case Recipe.QUOTIENT:
                return self.quotient(*forms)
            case Recipe.REMAINDER:
                return self.remainder(*forms)
            case Recipe.MINIMUM:
                return self.minimum(*forms)
            case Recipe.CHOICE if not isinstance(parts[0], Form):
                return self.choice(parts[0], forms[0], forms[1])
            case Recipe.WRAPPED:
                return self.wrapped(forms[0], (symbol.low, symbol.high))
        limits = symbol.low, symbol.high
        return self.apply(symbol.recipe, parts, limits, symbol.own_fidelity, symbol.origin)


class Renaming:
    """Substitutes values for some loop variables, in everything that depends on them.

    What was simplified using a variable's limits stays so. Its new value must be within them.
    """

    def __init__(self, algebra: Algebra, values: Mapping[Symbol, Form]) -> None:
        self._algebra, self._loop_vars, self._values = algebra, frozenset(values), dict(values)

    def form(self, form: Form) -> Form:
        kept = [term for term in form.terms if self._loop_vars.isdisjoint(term[0].loop_vars)]
        if len(kept) == len(form.terms):
            return form
        total = Form(tuple(kept), form.constant)
        for symbol, scale in form.terms:
            if not self._loop_vars.isdisjoint(symbol.loop_vars):
                total += self._value(symbol) * scale
        return total

    def _value(self, symbol: Symbol) -> Form:
        if symbol not in self._values:
            parts: list[Part] = [
                self.form(part) if isinstance(part, Form) else self.formula(part)
                for part in symbol.parts
            ]
            self._values[symbol] = self._algebra.remade(symbol, parts)
        return self._values[symbol]

    def formula(self, formula: Formula) -> Formula:
        if isinstance(formula, Junction):
            parts = [self.formula(part) for part in formula.parts]
            return every(parts) if formula.needs_all else some(parts)
        if (form := self.form(formula.form)) is formula.form:
            return formula
        return is_zero(form) if formula.is_equality else self._algebra.at_least(form)
