"""Rectangular regions with symbolic bounds, and their union."""

import functools
from collections.abc import Collection, Iterable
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


def _extreme(bounds: Iterable[Linear | None], upper: bool, facts: Facts) -> Linear | None:
    """The least or the greatest of some bounds. None if any is unknown, or if it is too costly."""
    cases: dict[frozenset[tuple[Expr, int]], Linear] = {}
    for bound in bounds:
        if bound is None:
            return None
        if (bound.constant > cases.setdefault(bound.key, bound).constant) == upper:
            cases[bound.key] = bound
    if not 0 < len(cases) <= _MOST_CASES:
        return None
    pick = functools.partial(maximum if upper else minimum, facts=facts)
    result = functools.reduce(pick, cases.values())
    return result if all(atom.depth <= _DEEPEST for atom in result.terms) else None


def union(reaches: Collection[Reach], facts: Facts) -> Reach:
    """The bounding box of several reads of one tensor."""
    box = []
    for spans in zip(*reaches, strict=True):
        lows, highs = zip(*spans, strict=True)
        box.append((_extreme(lows, False, facts), _extreme(highs, True, facts)))
    return box
