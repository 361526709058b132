"""A prover of index inequalities, from the loops and guards around a point in the program.

It is sound but incomplete: a failed proof only leaves a guard in place.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

from treadle.arith.linear import Linear
from treadle.arith.order import sort_key
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import TRUE, Binary, Cast, Expr, IntImm, Load, Op, Select, SizeVar, Var
from treadle.ir.ops import conjuncts
from treadle.ir.walk import certain_loads

Range = tuple[int, int]
_ANYTHING: Range = INDEX.limits
# The most elimination steps that one query may take.
_FUEL = 150
# A longer form gets only a quick bound. Each split adds a term and a guard, so proofs multiply.
MOST_TERMS = 12
_OPPOSITE = {Op.LT: Op.GE, Op.LE: Op.GT, Op.GT: Op.LE, Op.GE: Op.LT, Op.EQ: Op.NE, Op.NE: Op.EQ}


def is_index_comparison(expr: Expr) -> bool:
    return isinstance(expr, Binary) and expr.op in _OPPOSITE and expr.a.dtype is INDEX


def inequalities(condition: Expr) -> list[Linear]:
    """Forms that are all >= 0 wherever `condition` holds."""
    found = []
    for part in conjuncts(condition):
        if isinstance(part, Binary) and is_index_comparison(part):
            gap = Linear.of(part.b) - Linear.of(part.a)
            found += {
                Op.LT: [gap - 1],
                Op.LE: [gap],
                Op.GT: [-gap - 1],
                Op.GE: [-gap],
                Op.EQ: [gap, -gap],
                Op.NE: [],
            }[part.op]
    return found


def negation(condition: Expr, depth: int = 16) -> Expr:
    """`not condition`, pushed down into comparisons of indices."""
    match condition:
        case Binary(op, a, b) if is_index_comparison(condition):
            return Binary(_OPPOSITE[op], a, b)
        case Binary(Op.XOR, a, b) if b is TRUE:
            return a
        case Binary(Op.OR, a, b) if depth:
            return Binary(Op.AND, negation(a, depth - 1), negation(b, depth - 1))
    return Binary(Op.XOR, condition, TRUE)


class Facts:
    """An immutable set of inequalities.

    Each is indexed by its innermost atom, so a proof eliminates atoms from the inside out.
    """

    def __init__(self) -> None:
        self._depths: dict[Var, int] = {}
        self._ranks: dict[Expr, tuple[int, int, tuple[Any, ...]]] = {}
        self._limits: dict[Expr, Range] = {}
        self._constraints: dict[Expr, tuple[Linear, ...]] = {}
        self._evaluated: frozenset[Load] = frozenset()
        self._ranges: dict[Expr, Range] = {}
        self._minima: dict[frozenset[tuple[Expr, int]], int] = {}
        self._fuel = 0
        # These facts add nothing to the parent's about loops shallower than `_newest`.
        self._parent: Facts | None = None
        self._newest = 0
        # The answers of `about`, by depth.
        self._outer: dict[int, Facts] = {}
        # Cached results of `within`. Passes enter the same loops many times, and reuse proofs.
        self._loops: dict[tuple[Var, int, bool], Facts] = {}
        # The simplifier's cache, valid under exactly these facts.
        self.simplified: dict[int, Expr] = {}

    def _copy(self) -> Facts:
        facts = Facts()
        facts._depths, facts._ranks, facts._evaluated = self._depths, self._ranks, self._evaluated
        facts._limits, facts._constraints = dict(self._limits), dict(self._constraints)
        facts._parent, facts._newest = self, len(self._depths) + 1
        return facts

    def about(self, variables: Iterable[Var]) -> Facts:
        """The outermost ancestor that knows as much about `variables`, to share its caches."""
        depths = self._depths
        depth = max([depths.get(var, 0) for var in variables], default=0)
        if self._parent is None or depth >= self._newest:
            return self
        if depth not in self._outer:
            facts = self._parent
            while facts._parent is not None and depth < facts._newest:
                facts = facts._outer.get(depth, facts._parent)
            self._outer[depth] = facts
        return self._outer[depth]

    def within(self, var: Var, extent: Expr, is_entered: bool = True) -> Facts:
        """The facts inside a loop of `var` from 0 to `extent`.

        Without `is_entered`, the loop may be empty: what does not mention `var` also holds outside.
        """
        key = var, extent.serial, is_entered
        if key in self._loops:
            return self._loops[key]
        count = Linear.of(extent)
        facts = self._loops[key] = self._copy()
        facts._depths, facts._ranks = {**self._depths, var: len(self._depths) + 1}, {}
        facts._limits[var] = (0, max(self.greatest(count) - 1, 0))
        if count.terms:
            facts._add(count - 1 - Linear.of(var))
        if count.terms and is_entered:
            if not self.proves(count - 1):
                facts._add(count - 1)
            facts._note_loads(extent)
        return facts

    def assuming(self, condition: Expr) -> Facts:
        """The facts in code that runs only if `condition` holds."""
        forms = inequalities(condition)
        if not forms:
            return self
        facts = self.given(forms)
        facts._note_loads(condition)
        return facts

    def given(self, forms: Iterable[Linear]) -> Facts:
        """These facts, and that each form is >= 0."""
        facts = self._copy()
        for form in forms:
            facts._add(form)
        return facts

    def _note_loads(self, expr: Expr) -> None:
        if expr.has_loads:
            self._evaluated = self._evaluated.union(certain_loads([expr]))

    def _add(self, form: Linear) -> None:
        form = form.reduced()
        if not form.terms:
            return
        self._ranges.clear()
        self._minima.clear()
        atom = self.innermost(form)
        self._newest = min(self._newest, self._rank(atom)[0])
        if len(form.terms) > 1:
            self._constraints[atom] = (*self._constraints.get(atom, ()), form)
            return
        least, greatest = self._limits.get(atom, _ANYTHING)
        if form.terms[atom] > 0:
            self._limits[atom] = (max(least, -form.constant), greatest)
        else:
            self._limits[atom] = (least, min(greatest, form.constant))
        if isinstance(atom, Binary) and atom.op is Op.MUL and self._limits[atom][0] > 0:
            for factor in (Linear.of(atom.a), Linear.of(atom.b)):
                if self.proves(factor):
                    self._add(factor - 1)
        match atom:
            # Inside the outer loop of a split, the axis that was split is not empty.
            case Binary(Op.FLOORDIV, a, IntImm(value=divisor)) if divisor > 0:
                if self._limits[atom][0] > max(least, 0):
                    self._add(Linear.of(a) - divisor * self._limits[atom][0])

    def depth(self, var: Var) -> int:
        """How many loops enclose the body of the loop of `var`; 0 if it is no loop variable."""
        return self._depths.get(var, 0)

    def innermost(self, form: Linear) -> Expr:
        if len(form.terms) == 1:
            return next(iter(form.terms))
        return max(form.terms, key=self._rank)

    def _rank(self, atom: Expr) -> tuple[int, int, tuple[Any, ...]]:
        if (rank := self._ranks.get(atom)) is None:
            depth = max([self._depths.get(var, 0) for var in atom.variables], default=0)
            rank = self._ranks[atom] = depth, atom.depth, sort_key(atom)
        return rank

    def proves(self, form: Linear) -> bool:
        """Whether `form >= 0` is certain."""
        least, greatest = self.range_of(form)
        return least >= 0 or (greatest >= 0 and self.least(form) >= 0)

    def in_bounds(self, load: Load) -> bool:
        if len(load.indices) != len(load.source.shape) or load.dtype is not load.source.dtype:
            return False
        for index, size in zip(load.indices, load.source.shape, strict=True):
            position = Linear.of(index)
            if not (self.proves(position) and self.proves(Linear.of(size) - 1 - position)):
                return False
        return True

    def can_evaluate(self, expr: Expr) -> bool:
        """Whether evaluating `expr` here is sure to stay inside every buffer."""
        return all(
            load in self._evaluated or self.in_bounds(load) for load in certain_loads([expr])
        )

    def greatest(self, form: Linear) -> int:
        return -self.least(-form)

    def least(self, form: Linear) -> int:
        self._fuel = _FUEL
        return self._least(form)

    def _least(self, form: Linear) -> int:
        if not form.terms:
            return form.constant
        if len(form.terms) > MOST_TERMS:
            return self._quick_least(form)
        key = form.key
        if key not in self._minima:
            if (outer := self.about(form.variables)) is not self:
                outer._fuel = self._fuel
                self._minima[key] = outer._least(form) - form.constant
                self._fuel = outer._fuel
                return self._minima[key] + form.constant
            variable_part = Linear(form.terms)
            best = self.range_of(variable_part)[0]
            self._fuel -= 1
            if self._fuel < 0:
                return best + form.constant
            self._minima[key] = max(best, *self._eliminations(variable_part))
        return self._minima[key] + form.constant

    def _quick_least(self, form: Linear) -> int:
        """A lower bound from the range of each atom, or from a fact with the very same terms."""
        facts = self._constraints.get(self.innermost(form), ())
        stated = [form.constant - fact.constant for fact in facts if fact.key == form.key]
        return max([self.range_of(form)[0], *stated])

    def _eliminations(self, form: Linear) -> list[int]:
        """Lower bounds of `form`, one from each way to eliminate its innermost atom."""
        atom = self.innermost(form)
        scale, rest = form.terms[atom], form.without(atom)
        bounds = [scale * self._atom_range(atom)[scale < 0] + self._least(rest)]
        for fact in (*self._constraints.get(atom, ()), *self._implied_by(atom)):
            weight = fact.terms.get(atom, 0)
            if weight * scale > 0:
                common = math.gcd(weight, scale)
                stretch = abs(weight) // common
                combined = form * stretch - fact * (abs(scale) // common)
                bounds.append(-(-self._least(combined) // stretch))
        match atom:
            case Binary(Op.MIN | Op.MAX, a, b) | Select(_, a, b):
                bounds.append(min([self._least(rest + Linear.of(each) * scale) for each in (a, b)]))
        return bounds

    def _implied_by(self, atom: Expr) -> Iterator[Linear]:
        """The inequalities implied by the operator at the root of `atom`."""
        if not isinstance(atom, Binary):
            return
        value, a, b = Linear.of(atom), Linear.of(atom.a), Linear.of(atom.b)
        if atom.op is Op.MIN:
            yield from (a - value, b - value)
        elif atom.op is Op.MAX:
            yield from (value - a, value - b)
        elif atom.op is Op.FLOORDIV and not b.terms and b.constant > 0:
            yield from (a - value * b.constant, (value + 1) * b.constant - 1 - a)
        elif atom.op in (Op.FLOORDIV, Op.FLOORMOD):
            if self.range_of(a)[0] >= 0 and self.range_of(b)[0] >= 0:
                yield a - value
            if atom.op is Op.FLOORMOD and self.range_of(b)[0] > 0:
                yield b - 1 - value

    def range_of(self, form: Linear) -> Range:
        """Quick constant bounds, which ignore how the atoms are related."""
        least = greatest = form.constant
        for atom, scale in form.terms.items():
            limits = self._atom_range(atom)
            least += scale * limits[scale < 0]
            greatest += scale * limits[scale > 0]
        return least, greatest

    def _atom_range(self, atom: Expr) -> Range:
        if (known := self._ranges.get(atom)) is None:
            if (outer := self.about(atom.variables)) is not self:
                known = self._ranges[atom] = outer._atom_range(atom)
                return known
            least, greatest = self._natural_range(atom)
            low, high = self._limits.get(atom, _ANYTHING)
            known = self._ranges[atom] = max(least, low), min(greatest, high)
        return known

    def _natural_range(self, atom: Expr) -> Range:
        match atom:
            case Cast(value) if not value.dtype.is_float and value.dtype != "uint64":
                least, greatest = value.dtype.limits
                return (0 if isinstance(value, SizeVar) else least), greatest
            case Select(_, yes, no):
                first, second = self.range_of(Linear.of(yes)), self.range_of(Linear.of(no))
                return min(first[0], second[0]), max(first[1], second[1])
            case Binary(op, a, b):
                return _combined(op, self.range_of(Linear.of(a)), self.range_of(Linear.of(b)))
        return _ANYTHING


def _combined(op: Op, a: Range, b: Range) -> Range:
    if op is Op.MUL:
        corners = [x * y for x in a for y in b]
        return min(corners), max(corners)
    if op is Op.MIN or op is Op.MAX:
        pick = min if op is Op.MIN else max
        return pick(a[0], b[0]), pick(a[1], b[1])
    if op is Op.FLOORDIV and b[0] >= 0:
        # Division by zero gives zero.
        corners = [x // max(y, 1) for x in a for y in b] + [0] * (b[0] == 0)
        return min(corners), max(corners)
    if op is Op.FLOORMOD:
        return min(b[0] + 1, 0), max(b[1] - 1, 0)
    if op in (Op.FLOORDIV, Op.TRUNCDIV, Op.TRUNCMOD):
        largest = max(abs(a[0]), abs(a[1]))
        return -largest, largest
    return _ANYTHING
