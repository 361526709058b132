"""Diversity-aware selection: candidates with high scores that are unlike those already tried.

A model is surest near the best so far, so by itself it would vary only the knobs that matter least.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from treadle.tune.space import ConfigSpace

# Two configurations that differ in knobs of a tenth of the influence have a likeness of e**-2.
_SHARPNESS = 20.0
_MOST_COMPARED = 2000


class Diversity:
    """`influences` has each knob's importance. A wholly novel candidate gains all of `bonus`."""

    def __init__(
        self, space: ConfigSpace, tried: Iterable[int], influences: Sequence[float], bonus: float
    ) -> None:
        self._space, self._bonus = space, bonus
        self._weights = _SHARPNESS * np.array(influences)
        self._tried = self._positions(list(tried)[-_MOST_COMPARED:])

    def _positions(self, indices: Sequence[int]) -> Any:
        # A position may not fit 64 bits, and only equality matters.
        rows = [[hash(x) for x in self._space.point2knob(each)] for each in indices]
        return np.array(rows, np.int64).reshape(len(rows), len(self._weights))

    def _likeness(self, many: Any, one: Any) -> Any:
        return np.exp(-np.einsum("ij,j->i", many != one, self._weights))

    def pick(self, indices: Sequence[int], scores: Any, count: int) -> list[int]:
        """The best by score plus novelty. Each pick lowers the novelty of those like it."""
        positions, scores = self._positions(indices), np.array(scores, np.float64)
        crowds = np.array([self._likeness(self._tried, each).sum() for each in positions])
        picked = []
        for _ in range(min(count, int(np.count_nonzero(scores > -np.inf)))):
            best = int(np.argmax(scores + self._bonus / np.sqrt(1 + crowds)))
            picked.append(indices[best])
            crowds += self._likeness(positions, positions[best])
            scores[best] = -np.inf
        return picked
