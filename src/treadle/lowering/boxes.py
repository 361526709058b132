"""Rectangular regions with symbolic bounds, and their union."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index
from treadle.arith.linear import Linear
from treadle.arith.simplify import linear, maximum, minimum
from treadle.ir.expr import Expr

# A bound with more unrelated cases, or nested deeper, costs more to compute than it saves.
_MOST_CASES = 8
_DEEPEST = 24


@dataclass(frozen=True, eq=False)
class Interval:
    """From `low` to `high`, both included."""

    low: Linear
    high: Linear

    @property
    def extent(self) -> Linear:
        return self.high - self.low + 1


Box = list[Interval]
# Per dimension, the least and the greatest index read, where they are known.
Reach = list[tuple[Linear | None, Linear | None]]


def whole_box(shape: tuple[Expr, ...], facts: Facts) -> Box:
    return [Interval(Linear.of(0), linear(to_index(size), facts) - 1) for size in shape]


class Extreme:
    """The least or the greatest of many bounds, any of which may be unknown."""

    def __init__(self, upper: bool) -> None:
        self._upper, self._known = upper, True
        self._cases: dict[frozenset[tuple[Expr, int]], Linear] = {}

    def add(self, bound: Linear | None) -> None:
        if bound is None:
            self._known = False
            return
        best = self._cases.setdefault(bound.key, bound)
        if (bound.constant > best.constant) == self._upper:
            self._cases[bound.key] = bound

    def result(self, facts: Facts) -> Linear | None:
        if not self._known or not 0 < len(self._cases) <= _MOST_CASES:
            return None
        pick = functools.partial(maximum if self._upper else minimum, facts=facts)
        bound = functools.reduce(pick, self._cases.values())
        return bound if all(atom.depth <= _DEEPEST for atom in bound.terms) else None


def union(reaches: Collection[Reach], facts: Facts) -> Reach:
    """The bounding box of several reads of one tensor."""
    total = []
    for spans in zip(*reaches, strict=True):
        lows, highs = Extreme(False), Extreme(True)
        for low, high in spans:
            lows.add(low)
            highs.add(high)
        total.append((lows.result(facts), highs.result(facts)))
    return total
