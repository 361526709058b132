"""Match an intrinsic's pattern against a tile, up to commutativity and index algebra.

A match pairs the pattern's axes with the tile's, each placeholder with a view of a buffer, and each
free variable with a value that is fixed within the tile.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from treadle.arith.facts import inequalities
from treadle.arith.indexing import to_index
from treadle.arith.linear import Linear
from treadle.arith.simplify import linear, simplify
from treadle.ir.calls import Extern
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import COMPARISONS, ZERO, Binary, Call, Cast, Expr, Indexable, Load, Op, Var
from treadle.ir.memory import Buffer
from treadle.ir.walk import certain_loads, loads, rewrite, substitute
from treadle.lowering.contraction import spellings
from treadle.lowering.tensorize.tile import Tile

_COMMUTATIVE = frozenset({Op.ADD, Op.MUL, Op.MIN, Op.MAX, Op.AND, Op.OR, Op.XOR, Op.EQ, Op.NE})
_MIRRORED = {Op.LT: Op.GT, Op.GT: Op.LT, Op.LE: Op.GE, Op.GE: Op.LE}
# A longer chain of one operation is compared as it is bracketed.
_LONGEST_CHAIN = 6
_MOST_TRIES = 50_000


@dataclass(frozen=True)
class Place:
    """Where a placeholder lies: its element (i, ...) is at `start + i * matrix[0] + ...`."""

    buffer: Buffer
    start: list[Linear]
    matrix: list[list[int]]


@dataclass(frozen=True)
class Match:
    values: Mapping[Var, Expr] = field(default_factory=dict)
    places: Mapping[Indexable, Place] = field(default_factory=dict)
    # Each load of the pattern, with the stage's load that it stands for.
    pairs: tuple[tuple[Load, Load], ...] = ()
    # Forms that must be zero, and have too many unknowns so far.
    open_forms: tuple[tuple[Linear, Expr, Expr], ...] = ()


Pairs = Sequence[tuple[Expr, Expr]]


def ideal(expr: Expr) -> Expr:
    """An integer as an index, as if it could not wrap."""

    def uncast(node: Expr) -> Expr:
        match node:
            case Cast(Cast(position)) if node.dtype is INDEX and position.dtype is INDEX:
                return position if node.value.dtype.bits >= 32 else node
        return node

    return rewrite(to_index(expr), uncast)


class Matcher:
    """`differing` keeps the innermost two parts that failed to match, the pattern's first."""

    def __init__(self, tile: Tile, unknowns: set[Var], formula: Sequence[Expr]) -> None:
        self._tile, self._facts, self._unknowns = tile, tile.facts, unknowns
        self._safe = {simplify(load, tile.facts) for load in certain_loads(formula)}
        self._safe.update(loads(list(tile.extents.values())))
        self.differing: tuple[Expr, Expr] | None = None
        self._progress, self._tries = (-1, -1), 0

    def matches(self, pairs: Pairs, start: Match) -> Iterator[Match]:
        for match in self._all(pairs, start, 0):
            if (closed := self._closed(match)) is not None:
                yield closed

    def _is_fixed(self, value: Expr) -> bool:
        """Whether it can be evaluated once, ahead of the tile."""
        is_safe = all(simplify(e, self._facts) in self._safe for e in certain_loads([value]))
        return is_safe and not self._tile.varies(value)

    def _all(self, pairs: Pairs, match: Match, depth: int) -> Iterator[Match]:
        if not pairs:
            yield match
            return
        for further in self._one(*pairs[0], match, depth):
            yield from self._all(pairs[1:], further, depth)

    def _one(self, pattern: Expr, actual: Expr, match: Match, depth: int) -> Iterator[Match]:
        found, self._tries = False, self._tries + 1
        if self._tries > _MOST_TRIES:
            raise self._tile.refusal(
                f"no match was found in {_MOST_TRIES:,} comparisons",
                "write the pattern's operands in the stage's order, with fewer free variables",
            )
        for further in self._ways(pattern, actual, match, depth + 1):
            found = True
            yield further
        # The parts of a sum of positions mean nothing by themselves.
        if not found and pattern.dtype is not INDEX and (len(match.pairs), depth) > self._progress:
            self.differing, self._progress = (pattern, actual), (len(match.pairs), depth)

    def _ways(self, pattern: Expr, actual: Expr, match: Match, depth: int) -> Iterator[Match]:
        is_plain = not pattern.has_loads and not pattern.has_calls
        if is_plain and _compares_integers(pattern) and _compares_integers(actual):
            yield from self._comparison(pattern, actual, match)
        elif pattern.dtype is not actual.dtype:
            return
        elif isinstance(pattern, Var) and pattern in self._unknowns and pattern.dtype is not INDEX:
            value = simplify(actual, self._facts)
            if self._is_fixed(value) and match.values.get(pattern, value) is value:
                yield replace(match, values={**match.values, pattern: value})
        elif isinstance(pattern, Load):
            yield from self._load(pattern, actual, match, depth) if isinstance(actual, Load) else ()
        elif is_plain and simplify(pattern, self._facts) is simplify(actual, self._facts):
            yield match
        else:
            if is_plain and pattern.dtype.is_integer and pattern.dtype.lanes == 1:
                gap = self._form(pattern) - self._form(actual)
                yield from self._solved(gap, pattern, actual, match)
            for pairs in _operand_pairings(pattern, actual):
                yield from self._all(pairs, match, depth)

    def _form(self, expr: Expr) -> Linear:
        if isinstance(expr, Cast) and expr.value.dtype is INDEX and expr.value in self._unknowns:
            return Linear.of(expr.value)
        return linear(ideal(expr), self._facts)

    def _comparison(self, pattern: Expr, actual: Expr, match: Match) -> Iterator[Match]:
        assert isinstance(pattern, Binary) and isinstance(actual, Binary)
        if pattern.op is not actual.op and not {pattern.op, actual.op} <= _MIRRORED.keys():
            return
        wanted, given = (
            Binary(Op.EQ if e.op is Op.NE else e.op, self._form(e.a).expr(), self._form(e.b).expr())
            for e in (pattern, actual)
        )
        if simplify(wanted, self._facts) is simplify(given, self._facts):
            yield match
            return
        form = inequalities(wanted)[0]
        gaps = [(form - e, form.reduced() - e.reduced()) for e in inequalities(given)]
        for gap in {gap.expr().serial: gap for pair in gaps for gap in pair}.values():
            yield from self._solved(gap, pattern, actual, match)

    def _known(self, form: Linear, match: Match) -> Linear:
        return linear(substitute(form.expr(), match.values), self._facts)

    def _solved(self, gap: Linear, pattern: Expr, actual: Expr, match: Match) -> Iterator[Match]:
        """The match in which `gap` is zero."""
        gap = self._known(gap, match)
        unknown = gap.variables & self._unknowns
        if not unknown:
            if self._facts.proves(gap) and self._facts.proves(-gap):
                yield match
            return
        moving = [atom for atom in gap.terms if self._tile.varies(atom)]
        if moving and all(atom.variables.isdisjoint(unknown) for atom in moving):
            return  # No value that is fixed within the tile can cancel these.
        var = min(unknown, key=lambda var: var.serial)
        scale, rest = gap.terms.get(var, 0), gap.without(var)
        if len(unknown) > 1 or rest.mentions(var):
            yield replace(match, open_forms=(*match.open_forms, (gap, pattern, actual)))
        elif not any(each % scale for each in (rest.constant, *rest.terms.values())):
            value = Linear({a: -n // scale for a, n in rest.terms.items()}, -rest.constant // scale)
            if self._is_fixed(value.expr()):
                yield replace(match, values={**match.values, var: value.expr()})

    def _closed(self, match: Match) -> Match | None:
        """Solve what was left open. An unknown that nothing decides is zero."""
        while match.open_forms:
            forms, closed = match.open_forms, replace(match, open_forms=())
            for gap, pattern, actual in forms:
                if (further := next(self._solved(gap, pattern, actual, closed), None)) is None:
                    self.differing = pattern, actual
                    return None
                closed = further
            if len(closed.open_forms) == len(forms):
                gap = closed.open_forms[0][0]
                # The one with the smallest factor is left, since it can take up any remainder.
                weights = {
                    var: abs(gap.terms.get(var, 0)) for var in gap.variables & self._unknowns
                }
                last = max(weights, key=lambda var: (weights[var] != 1, weights[var], var.serial))
                closed = replace(closed, values={**closed.values, last: ZERO})
            match = closed
        return match

    def _load(self, pattern: Load, actual: Load, match: Match, depth: int) -> Iterator[Match]:
        """Match two loads. Loads within the indices are matched first, and then substituted."""
        inner, candidates = _outermost_loads(pattern), _outermost_loads(actual)
        for chosen in itertools.product(candidates, repeat=len(inner)):
            pairs = list(zip(inner, chosen, strict=True))
            wanted = [linear(_respelt(index, pairs), self._facts) for index in pattern.indices]
            for further in self._all(pairs, match, depth):
                paired = replace(further, pairs=(*further.pairs, (pattern, actual)))
                yield from self._placed(pattern, actual, wanted, paired)

    def _placed(
        self, pattern: Load, actual: Load, wanted: list[Linear], match: Match
    ) -> Iterator[Match]:
        given, buffer = [linear(index, self._facts) for index in actual.indices], actual.source
        assert isinstance(buffer, Buffer)
        place = match.places.get(pattern.source)
        if place is not None and place.buffer is not buffer:
            return
        matrix = self._matrix(wanted, given) if place is None else place.matrix
        start = [
            index
            - sum((form * row[at] for form, row in zip(wanted, matrix, strict=True)), Linear.of(0))
            for at, index in enumerate(given)
        ]
        if place is None:
            if all(self._is_fixed(each.expr()) for each in start):
                yield replace(
                    match, places={**match.places, pattern.source: Place(buffer, start, matrix)}
                )
        else:
            found = [match]
            for new, old in zip(start, place.start, strict=True):
                found = [
                    m for each in found for m in self._solved(new - old, pattern, actual, each)
                ]
            yield from found

    def _matrix(self, wanted: list[Linear], given: list[Linear]) -> list[list[int]]:
        """Infer each row from a term unique to each index, or else align the last dimensions."""
        matrix = []
        for at, form in enumerate(wanted):
            others = [other for other in wanted if other is not form]
            own = [
                a
                for a in form.terms
                if self._tile.varies(a) and all(a not in o.terms for o in others)
            ]
            aligned = at + len(given) - len(wanted)
            row = [int(column == aligned) for column in range(len(given))]
            matrix.append(
                [e.terms.get(own[0], 0) // form.terms[own[0]] for e in given] if own else row
            )
        return matrix


def _respelt(index: Expr, pairs: Pairs) -> Expr:
    spelling = {load.serial: other for load, other in pairs}
    return rewrite(index, before=lambda node: spelling.get(node.serial))


def _compares_integers(expr: Expr) -> bool:
    is_comparison = isinstance(expr, Binary) and expr.op in COMPARISONS
    return is_comparison and expr.operands[0].dtype in ("index", "int32", "int64")


def _outermost_loads(load: Load) -> list[Load]:
    found = loads(load.indices)
    nested = {each for outer in found for each in loads(outer.indices)}
    return [each for each in found if each not in nested]


def _chain(expr: Expr, op: Op) -> list[Expr]:
    if isinstance(expr, Binary) and expr.op is op and expr.depth < 4 * _LONGEST_CHAIN:
        return _chain(expr.a, op) + _chain(expr.b, op)
    return [expr]


def _operand_pairings(pattern: Expr, actual: Expr) -> Iterator[Pairs]:
    """The ways in which two operations could be the same. Float sums keep their brackets."""
    for declared in spellings(actual):
        yield from _operand_pairings(pattern, declared)
    if type(pattern) is not type(actual) or len(pattern.operands) != len(actual.operands):
        return
    if isinstance(pattern, Binary) and isinstance(actual, Binary):
        if _MIRRORED.get(pattern.op) is actual.op:
            yield [(pattern.a, actual.b), (pattern.b, actual.a)]
        if pattern.op is not actual.op:
            return
        if pattern.op in _COMMUTATIVE:
            left, right = _chain(pattern, pattern.op), _chain(actual, actual.op)
            rounds = pattern.dtype.is_float and pattern.op in (Op.ADD, Op.MUL)
            if rounds or pattern.op in COMPARISONS or not len(left) == len(right) <= _LONGEST_CHAIN:
                left, right = list(pattern.operands), list(actual.operands)
            yield from (list(zip(left, e, strict=True)) for e in itertools.permutations(right))
            return
    is_named = isinstance(pattern, Call | Extern) and isinstance(actual, Call | Extern)
    if is_named and getattr(pattern, "name", None) != getattr(actual, "name", None):
        return
    if pattern.operands or pattern is actual:
        yield list(zip(pattern.operands, actual.operands, strict=True))
