"""Guess the iteration in which a store writes an element, by inverting its mixed-radix indices.

A wrong guess proves nothing and does no harm, since the proof checks it.
"""

from collections.abc import Collection, Mapping, Sequence

from treadle.proof.algebra import Algebra, Recipe, factors_of
from treadle.proof.terms import Form, Symbol


def guess_iteration(
    index: Sequence[Form],
    element: Sequence[Form],
    loop_vars: Collection[Symbol],
    defaults: Mapping[Symbol, Form],
    algebra: Algebra,
) -> dict[Symbol, Form]:
    """A loop variable that the indices leave open gets its default, or zero."""
    inverter = _Inverter(frozenset(loop_vars), algebra)
    pending = list(zip(index, element, strict=True))
    while pending:
        pending.sort(key=lambda equation: -len(inverter.digits(equation[0])[0]))
        pending += inverter.solve(*pending.pop())
    return {var: inverter.values.get(var) or defaults.get(var, Form()) for var in loop_vars}


class _Inverter:
    def __init__(self, loop_vars: frozenset[Symbol], algebra: Algebra) -> None:
        self._loop_vars, self._algebra = loop_vars, algebra
        # Of loop variables, and of their quotients.
        self.values: dict[Symbol, Form] = {}

    def _is_open(self, symbol: Symbol) -> bool:
        return symbol not in self.values and not self._loop_vars.isdisjoint(symbol.loop_vars)

    def digits(self, form: Form) -> tuple[dict[Symbol, Form], Form]:
        """The weight of each symbol that is still open, and the rest of `form`."""
        weights: dict[Symbol, Form] = {}
        rest = Form.of(form.constant)
        for symbol, scale in form.terms:
            factors, weight = factors_of(symbol), Form.of(scale)
            digit = next(filter(self._is_open, reversed(factors)), None)
            if digit is not None:
                factors.remove(digit)
            for each in factors:
                weight = self._algebra.product(weight, self.values.get(each) or Form.of(each))
            if digit is None:
                rest += weight
            else:
                weights[digit] = weights.get(digit, Form()) + weight
        return weights, rest

    def solve(self, form: Form, target: Form) -> list[tuple[Form, Form]]:
        """Gives the equations that follow, for the operands of quotients and remainders."""
        weights, rest = self.digits(form)
        left, found = target - rest, []
        ranked = sorted(weights.items(), key=lambda item: _magnitude(item[1]), reverse=True)
        for position, (digit, weight) in enumerate(ranked, 1):
            self.values[digit] = self._algebra.quotient(left, weight)
            if position < len(ranked):
                left = self._algebra.remainder(left, weight)
            found.append(digit)
        return [equation for digit in found for equation in self._undone(digit)]

    def _undone(self, digit: Symbol) -> list[tuple[Form, Form]]:
        if digit.recipe not in (Recipe.QUOTIENT, Recipe.REMAINDER):
            return []
        whole, divisor = (part for part in digit.parts if isinstance(part, Form))
        quotient = self._algebra.quotient(whole, divisor)
        if not divisor.terms:
            # Its remainder is linear, and gives an equation of its own if it is used.
            return []
        remainder = self._algebra.remainder(whole, divisor)
        parts = [
            self.values.get(each.symbols[0]) if each.terms else each
            for each in (quotient, remainder)
        ]
        if parts[0] is None or parts[1] is None:
            return []
        return [(whole, self._algebra.product(parts[0], divisor) + parts[1])]


def _magnitude(weight: Form) -> tuple[int, int]:
    degrees = [(len(factors_of(symbol)), abs(scale)) for symbol, scale in weight.terms]
    return max(degrees, default=(0, abs(weight.constant)))
