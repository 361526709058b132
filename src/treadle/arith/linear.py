"""Linear forms: a constant plus integer multiples of atoms.

An atom is any index expression that is not itself a sum or a constant multiple.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable

from treadle.arith.order import sort_key
from treadle.ir.expr import Binary, Expr, IntImm, Op, Var, index_constant

# Multiplying out more pairs of terms than this would cost more than it could cancel.
_LARGEST_EXPANSION = 16


class Linear:
    """An immutable linear form."""

    __slots__ = ("_expr", "_key", "constant", "terms")

    def __init__(self, terms: dict[Expr, int], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant
        self._expr: Expr | None = None
        self._key: frozenset[tuple[Expr, int]] | None = None

    @staticmethod
    def of(expr: Expr | int) -> Linear:
        if isinstance(expr, int):
            return Linear({}, expr)
        if expr.form is None:
            expr.form = Linear._parse(expr)
        form: Linear = expr.form
        return form

    @staticmethod
    def _parse(expr: Expr) -> Linear:
        terms: dict[Expr, int] = {}
        constant, scales, pending = 0, {expr.serial: 1}, [(-expr.serial, expr)]
        while pending:
            # Newest first: a node is newer than its operands, so its scale is final when popped.
            node = heapq.heappop(pending)[1]
            scale, parts = scales[node.serial], _summands(node)
            if isinstance(node, IntImm):
                constant += scale * node.value
            elif scale and not parts:
                terms[node] = scale
            for part, factor in parts:
                if part.serial not in scales:
                    heapq.heappush(pending, (-part.serial, part))
                scales[part.serial] = scales.get(part.serial, 0) + scale * factor
        if len(terms) > 1:
            terms = {atom: terms[atom] for atom in sorted(terms, key=sort_key, reverse=True)}
        return Linear(terms, constant)

    @staticmethod
    def total(forms: Iterable[Linear]) -> Linear:
        terms: dict[Expr, int] = {}
        constant = 0
        for form in forms:
            constant += form.constant
            if not terms:
                terms.update(form.terms)
                continue
            for atom, scale in form.terms.items():
                if total := terms.get(atom, 0) + scale:
                    terms[atom] = total
                else:
                    del terms[atom]
        return Linear(terms, constant)

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other)
        return Linear.total((self, other))

    def __neg__(self) -> Linear:
        return self * -1

    def __sub__(self, other: Linear | int) -> Linear:
        return self + -other

    def __mul__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            if other == 1:
                return self
            terms = {atom: scale * other for atom, scale in self.terms.items()} if other else {}
            return Linear(terms, self.constant * other)
        if len(self.terms) * len(other.terms) > _LARGEST_EXPANSION:
            return Linear({Binary(Op.MUL, self.expr(), other.expr()): 1})
        total = self * other.constant + Linear(other.terms) * self.constant
        for left, left_scale in self.terms.items():
            for right, right_scale in other.terms.items():
                total += product([*factors(left), *factors(right)]) * (left_scale * right_scale)
        return total

    def without(self, atom: Expr) -> Linear:
        return Linear({a: scale for a, scale in self.terms.items() if a is not atom}, self.constant)

    def mentions(self, var: Var) -> bool:
        return any(var in atom.variables for atom in self.terms)

    @property
    def variables(self) -> set[Var]:
        return {var for atom in self.terms for var in atom.variables}

    @property
    def key(self) -> frozenset[tuple[Expr, int]]:
        """Equal for forms that differ only in their constant."""
        if self._key is None:
            self._key = frozenset(self.terms.items())
        return self._key

    def reduced(self) -> Linear:
        """The form with the smallest coefficients that is >= 0 exactly when this one is."""
        divisor = math.gcd(*self.terms.values())
        if divisor <= 1:
            return self
        terms = {atom: scale // divisor for atom, scale in self.terms.items()}
        return Linear(terms, self.constant // divisor)

    def expr(self) -> Expr:
        """The canonical expression: large strides first, subtractions and the constant last."""
        if self._expr is None:
            self._expr = self._build()
        return self._expr

    def _build(self) -> Expr:
        terms = sorted(self.terms.items(), key=lambda t: (t[1] < 0, -abs(t[1]), sort_key(t[0])))
        total: Expr | None = None
        constant = self.constant
        if not terms or terms[0][1] < 0:
            total, constant = index_constant(constant), 0
        for atom, scale in terms:
            term = atom if abs(scale) == 1 else Binary(Op.MUL, atom, index_constant(abs(scale)))
            total = term if total is None else Binary(Op.ADD if scale > 0 else Op.SUB, total, term)
        assert total is not None
        if constant:
            return Binary(Op.ADD if constant > 0 else Op.SUB, total, index_constant(abs(constant)))
        return total

    def __repr__(self) -> str:
        return repr(self.expr())


def _summands(node: Expr) -> tuple[tuple[Expr, int], ...]:
    match node:
        case Binary(Op.ADD | Op.SUB as op, a, b):
            return (a, 1), (b, 1 if op is Op.ADD else -1)
        case Binary(Op.MUL, a, IntImm(value=factor)):
            return ((a, factor),)
    return ()


def factors(atom: Expr) -> list[Expr]:
    """The atoms that multiply to `atom`. A long product is left whole."""
    found: list[Expr] = []
    rest = atom
    while isinstance(rest, Binary) and rest.op is Op.MUL and not isinstance(rest.b, IntImm):
        found.append(rest.b)
        rest = rest.a
    return [rest, *found[::-1]] if len(found) < 8 else [atom]


def product(atoms: Iterable[Expr]) -> Linear:
    total: Expr | None = None
    for atom in sorted(atoms, key=sort_key):
        total = atom if total is None else Binary(Op.MUL, total, atom)
    return Linear.of(1 if total is None else total)
