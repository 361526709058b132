"""Symbolic interval analysis: bounds of an index as loop variables run over their ranges."""

from collections.abc import Mapping

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import apply, divide, maximum, minimum
from treadle.ir.expr import Binary, Expr, Op, Select, Var

# A larger constant bound of an opaque value comes from the width of its dtype, and is of no use.
_MEANINGFUL = 1 << 16


def extreme(form: Linear, extents: Mapping[Var, Expr], facts: Facts, upper: bool) -> Linear | None:
    """A bound of `form` that mentions no variable of `extents`, or None if there is none.

    `facts` must hold inside those loops. Variables are eliminated innermost first, so that an
    extent which depends on an outer variable can cancel against it.
    """
    bound: Linear | None = _without_idle(form, extents, upper)
    while bound is not None and (running := bound.variables.intersection(extents)):
        var = max(running, key=facts.depth)
        bound = _Eliminator(var, Linear.of(extents[var]) - 1, facts).bound(bound, upper)
    return bound


def _without_idle(form: Linear, extents: Mapping[Var, Expr], upper: bool) -> Linear:
    """Set to zero, all at once, the variables whose extreme is at zero."""
    idle = {atom for atom, scale in form.terms.items() if atom in extents and (scale > 0) != upper}
    if len(idle) < 2:
        return form
    rest = Linear({a: scale for a, scale in form.terms.items() if a not in idle}, form.constant)
    # Eliminating another variable may bring in an extent that cancels against one of them.
    return rest if rest.variables.isdisjoint(extents) else form


class _Eliminator:
    """Bounds expressions over 0 <= var <= last."""

    def __init__(self, var: Var, last: Linear, facts: Facts) -> None:
        self._var, self._last, self._facts = var, last, facts
        self._memo: dict[tuple[int, bool], Linear | None] = {}

    def bound(self, form: Linear, upper: bool) -> Linear | None:
        parts = [Linear.of(form.constant)]
        for atom, scale in form.terms.items():
            part = self._atom(atom, upper == (scale > 0))
            if part is None:
                return None
            parts.append(part * scale)
        return Linear.total(parts)

    def _of(self, expr: Expr, upper: bool) -> Linear | None:
        return self.bound(Linear.of(expr), upper)

    def _atom(self, atom: Expr, upper: bool) -> Linear | None:
        if self._var not in atom.variables:
            return Linear.of(atom)
        if atom is self._var:
            return self._last if upper else Linear.of(0)
        key = atom.serial, upper
        if key not in self._memo:
            bound = self._structural(atom, upper)
            if bound is None:
                limit = self._facts.range_of(Linear.of(atom))[upper]
                bound = Linear.of(limit) if abs(limit) < _MEANINGFUL else None
            self._memo[key] = bound
        return self._memo[key]

    def _structural(self, atom: Expr, upper: bool) -> Linear | None:
        facts = self._facts
        match atom:
            case Binary(Op.MIN | Op.MAX as op, a, b):
                first, second = self._of(a, upper), self._of(b, upper)
                if first is not None and second is not None:
                    return apply(op, first, second, facts)
                return (first or second) if upper == (op is Op.MIN) else None
            case Select(_, a, b):
                first, second = self._of(a, upper), self._of(b, upper)
                if first is not None and second is not None:
                    return (maximum if upper else minimum)(first, second, facts)
            case Binary(Op.MUL, a, b):
                return self._product(a, b, upper)
            case Binary(Op.FLOORDIV | Op.FLOORMOD as op, a, b) if self._var not in b.variables:
                divisor = Linear.of(b)
                if not facts.proves(divisor):
                    return None
                if op is Op.FLOORMOD:
                    return self._remainder(a, divisor, upper)
                dividend = self._of(a, upper)
                return dividend and divide(dividend, divisor, facts)[0]
        return None

    def _product(self, a: Expr, b: Expr, upper: bool) -> Linear | None:
        for fixed, varying in ((a, b), (b, a)):
            if self._var not in fixed.variables and self._facts.proves(Linear.of(fixed)):
                bound = self._of(varying, upper)
                return bound and bound * Linear.of(fixed)
        first, second = self._of(a, upper), self._of(b, upper)
        if first is None or second is None:
            return None
        sides = [Linear.of(a), Linear.of(b)] if upper else [first, second]
        return first * second if all(map(self._facts.proves, sides)) else None

    def _remainder(self, dividend: Expr, divisor: Linear, upper: bool) -> Linear:
        low, high = self._of(dividend, False), self._of(dividend, True)
        if low is not None and high is not None:
            first, last = divide(low, divisor, self._facts), divide(high, divisor, self._facts)
            if first[0].expr() is last[0].expr():
                return (last if upper else first)[1]
        return maximum(divisor - 1, Linear.of(0), self._facts) if upper else Linear.of(0)
