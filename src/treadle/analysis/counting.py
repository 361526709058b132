"""Count the iterations of a loop nest, and the elements that they touch, with NumPy.

Loops that no guard, bound or index ties together are counted separately, so a tiled nest of any
size takes little work. What is still too large is sampled.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from treadle.arith.evaluate import evaluate
from treadle.ir.expr import Address, Expr, Var

Numbers = NDArray[np.int64]

# The most iterations that are enumerated at once, and how many once the whole budget is spent.
_MOST_LISTED, _FEW_LISTED, _BUDGET = 1 << 20, 1 << 12, 1 << 24


class DependsOnData(Exception):
    """A value that only a real call would show."""


def value(expr: Expr, known: Mapping[Var, Numbers]) -> Numbers:
    def value_of(node: Expr) -> Numbers:
        if isinstance(node, Var) and node in known:
            return known[node]
        if isinstance(node, Address):
            return np.zeros(1, np.int64)
        raise DependsOnData

    return evaluate([expr], value_of)[0]


def iterations_of(counts: Numbers, most: int) -> tuple[Numbers, Numbers, float]:
    """Enumerate or sample loops: each iteration's loop and number, and their common weight."""
    ends = np.cumsum(np.maximum(counts, 0))
    total = int(ends[-1]) if len(ends) else 0
    if total <= most:
        chosen = np.arange(total)
    else:
        # Stratified sampling. The seed makes an explanation the same every time.
        places = (np.arange(most) + np.random.default_rng(0).random(most)) * (total / most)
        chosen = np.minimum(places.astype(np.int64), total - 1)
    loops = np.searchsorted(ends, chosen, side="right")
    return loops, chosen - ends[loops] + counts[loops], max(total / most, 1.0)


@dataclass
class Space:
    """Loops from the outside in, and the guards that their iterations must pass."""

    loops: list[tuple[Var, Expr]] = field(default_factory=list)
    guards: list[Expr] = field(default_factory=list)


@dataclass(frozen=True)
class Part:
    """The iterations of some loops, and the distinct values that they give some of the indices."""

    iterations: float
    dimensions: tuple[int, ...]
    # A row for each distinct value, and a column for each dimension.
    points: Numbers
    is_exact: bool


class Counter:
    def __init__(self, sizes: Mapping[Var, int], most_listed: int = _MOST_LISTED) -> None:
        self._sizes = {var: np.array([size]) for var, size in sizes.items()}
        self._most_listed, self._spent = most_listed, 0
        # Each key keeps its expressions alive, since they are known by their serials.
        self._known: dict[object, tuple[object, Part]] = {}

    def number(self, expr: Expr) -> int:
        return int(value(expr, self._sizes)[0])

    def affords(self, count: float) -> bool:
        """Whether there is time left to mark this many elements, which is then spent."""
        if count > _FEW_LISTED and self._spent + count / 8 > _BUDGET:
            return False
        self._spent += int(count / 8)
        return True

    def parts(self, space: Space, indices: Sequence[Expr]) -> list[Part]:
        """Factor the space into independent parts, whose product is the space."""
        leaders: dict[Var, Var] = {var: var for var, _ in space.loops}

        def leader(variables: Iterable[Var]) -> Var | None:
            """Tie these variables together."""
            found = []
            for var in (each for each in variables if each in leaders):
                while leaders[var] is not var:
                    var = leaders[var]  # noqa: PLW2901
                found.append(var)
            leaders.update(dict.fromkeys(found, found[0]) if found else {})
            return found[0] if found else None

        for var, extent in space.loops:
            leader([var, *extent.variables])
        for expr in (*space.guards, *indices):
            leader(expr.variables)
        groups: dict[Var | None, tuple[Space, dict[int, Expr]]] = {}

        def group(variables: Iterable[Var]) -> tuple[Space, dict[int, Expr]]:
            return groups.setdefault(leader(variables), (Space(), {}))

        for var, extent in space.loops:
            group([var])[0].loops.append((var, extent))
        for guard in space.guards:
            group(guard.variables)[0].guards.append(guard)
        for dimension, index in enumerate(indices):
            group(index.variables)[1][dimension] = index
        return [self._part(*each) for each in groups.values()]

    def _part(self, space: Space, indices: Mapping[int, Expr]) -> Part:
        key = (
            tuple((var.serial, extent.serial) for var, extent in space.loops),
            tuple(guard.serial for guard in space.guards),
            tuple((dimension, index.serial) for dimension, index in indices.items()),
        )
        if key not in self._known:
            self._known[key] = (space, indices), self._listed(space, indices)
        return self._known[key][1]

    def _listed(self, space: Space, indices: Mapping[int, Expr]) -> Part:
        if len(space.loops) == 1 and not space.guards and not indices:
            return Part(
                max(self.number(space.loops[0][1]), 0), (), np.zeros((1, 0), np.int64), True
            )
        most = self._most_listed if self._spent < _BUDGET else _FEW_LISTED
        own: dict[Var, Numbers] = {}
        count, weight, waiting = 1, 1.0, list(space.guards)

        def column(expr: Expr) -> Numbers:
            return np.broadcast_to(value(expr, self._sizes | own), count)

        for at in range(len(space.loops) + 1):
            later = {var for var, _ in space.loops[at:]}
            for guard in (each for each in waiting if later.isdisjoint(each.variables)):
                passes = column(guard)
                own, count = {var: each[passes] for var, each in own.items()}, int(passes.sum())
            waiting = [each for each in waiting if not later.isdisjoint(each.variables)]
            if later:
                var, extent = space.loops[at]
                outer, numbers, share = iterations_of(column(extent), most)
                own = {each: values[outer] for each, values in own.items()} | {var: numbers}
                count, weight = len(numbers), weight * share
                self._spent += count
        points = distinct([column(index) for index in indices.values()], count)
        return Part(count * weight, tuple(indices), points, weight == 1)


def distinct(columns: Sequence[Numbers], count: int) -> Numbers:
    """The different rows among `count` of them."""
    if not columns or not count:
        return np.zeros((min(count, 1), len(columns)), np.int64)
    lows = [int(column.min()) for column in columns]
    moved = tuple(column - low for column, low in zip(columns, lows, strict=True))
    spans = [int(column.max()) + 1 for column in moved]
    if math.prod(spans) >= 2**62:
        return np.unique(np.stack(columns, 1), axis=0)
    # Sorting is many times faster than the hashing of np.unique.
    flat = np.sort(np.ravel_multi_index(moved, spans))
    rows: Numbers = np.stack(np.unravel_index(flat[np.diff(flat, prepend=-1) > 0], spans), 1)
    return rows + np.array(lows, np.int64)


def crossed(parts: Sequence[Part], rank: int) -> tuple[Numbers, ...]:
    """A NumPy index of every combination of the parts' points."""
    index: dict[int, Numbers] = {}
    placed = [part for part in parts if part.dimensions]
    for position, part in enumerate(placed):
        shape = [-1 if at == position else 1 for at in range(len(placed))]
        for column, dimension in enumerate(part.dimensions):
            index[dimension] = part.points[:, column].reshape(shape)
    return tuple(index[dimension] for dimension in range(rank))
