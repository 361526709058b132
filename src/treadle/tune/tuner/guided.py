"""A search that measures what a model expects to be fastest.

Lowering takes milliseconds, so there are two models. One that sees only the knobs picks from many
variations of the fastest so far. Its picks are lowered, and the full model chooses among them.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.tune.record import records_in
from treadle.tune.settings import checked_count
from treadle.tune.task import Task
from treadle.tune.tuner.base import Search
from treadle.tune.tuner.model import XGBoostCostModel, speed_of

# For each candidate that is measured: how many are bred, and how many lowered.
_BRED, _LOWERED = 16, 3
_GENERATIONS, _PARENTS = 3, 12
# The share of each plan that is random, so that the model meets what it is wrong about.
_EXPLORATION = 0.1
_RANDOM_PLANS, _DRAWS = 2, 8


class XGBTuner(Search):
    """After some random trials, it fits its model anew for each `plan_size` of them.

    `feature_type="knob"` leaves out the loop nest, and `loss_type` is "reg" or "rank". The
    optimizer, the ratio and the interval are for old scripts, and change nothing.
    """

    def __init__(
        self,
        task: Task,
        plan_size: int = 16,
        feature_type: str = "itervar",
        loss_type: str = "reg",
        num_threads: int | None = None,
        optimizer: Any = "sa",
        diversity_filter_ratio: float | None = None,
        log_interval: int = 50,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(task, seed)
        self.plan_size, number = checked_count(plan_size, "plan_size"), self.rng.getrandbits(30)
        self.cost_model = XGBoostCostModel(task, feature_type, loss_type, num_threads, seed=number)
        self._rough = XGBoostCostModel(task, "knob", loss_type, num_threads, seed=number)
        # Lowered but not measured, best first.
        self._runners_up: list[int] = []
        self._refused: list[int] = []

    @property
    def xs(self) -> list[int]:
        return list(self.times)

    @property
    def ys(self) -> list[float]:
        return [(self.task.flop or 1) * speed_of(each) for each in self.times.values()]

    def load_history(self, data_set: Any, min_seed_records: int = 16) -> None:
        """The model also learns from this template's trials with other arguments or machines."""
        super().load_history(records_in(data_set))
        base = self.cost_model.spawn_base_model()
        if base.fit_log(self.history, min_seed_records=min_seed_records):
            self.cost_model.load_basemodel(base)

    def _random(self, count: int) -> list[int]:
        """Some that lower. Those that do not are put off until nothing else is left."""
        found: list[int] = []
        for _ in range(_DRAWS):
            drawn = list(itertools.islice(self.unvisited(), count - len(found)))
            # If the search ends here, they are still to be had.
            self._spare += drawn
            rows = self.cost_model.rows(drawn)
            for index, row in zip(drawn, rows, strict=True):
                (self._refused if row is None else found).append(index)
                self._spare.remove(index)
        return found

    def _varied(self, parents: Sequence[int], count: int) -> list[int]:
        children = []
        for _ in range(count):
            # The nearer the front, the likelier.
            child, other = (parents[int(len(parents) * self.rng.random() ** 2)] for _ in range(2))
            child = self.crossed(child, other) if self.rng.random() < 0.3 else child
            for _ in range(self.rng.choice((1, 1, 1, 2, 2, 3))):
                child = self.space.mutated(child, self.rng)
            children.append(child)
        return [each for each in dict.fromkeys(children) if self.is_new(each)]

    @staticmethod
    def _ranked(model: XGBoostCostModel, indices: Sequence[int]) -> list[int]:
        indices = list(dict.fromkeys(indices))
        scores = model.predict(indices) if indices else np.zeros(0)
        return [indices[at] for at in np.argsort(-scores, kind="stable") if scores[at] > -math.inf]

    def _shortlist(self, size: int) -> list[int]:
        wild = [self.rng.randrange(self.space.range_length) for _ in range(_BRED * size // 4)]
        pool, fastest = list(filter(self.is_new, wild)), self.fastest(_PARENTS)
        if not fastest:
            return pool
        self._rough.fit(self.xs, self.ys)
        for _ in range(_GENERATIONS):
            pool = self._ranked(
                self._rough, pool + self._varied(fastest + pool[:size], _BRED * size)
            )
        self._rough.forget_all_but(self.times)
        # The knobs alone cannot tell what a value that was never tried is worth.
        return pool[: (_LOWERED - 1) * size] + self._varied(fastest, size)

    def _guided(self, size: int) -> list[int]:
        if self.fastest(1):
            self.cost_model.fit(self.xs, self.ys)
        waiting = filter(self.is_new, self._runners_up)
        ranked = self._ranked(self.cost_model, [*self._shortlist(size), *waiting])
        chosen, seen = [], {x.tobytes() for x in self._nests(self.times)}
        # Knobs that make no difference to the loop nest must not fill a plan with its copies.
        for index, nest in zip(ranked, self._nests(ranked), strict=True):
            if len(chosen) < size and (not nest.size or nest.tobytes() not in seen):
                chosen.append(index)
                seen.add(nest.tobytes())
        chosen += [each for each in ranked if each not in chosen][: size - len(chosen)]
        self._runners_up = ranked[: _BRED * size]
        self.cost_model.forget_all_but([*self.visited, *self._runners_up])
        return chosen

    def _nests(self, indices: Any) -> list[Any]:
        rows = self.cost_model.rows(list(indices))
        return [each[self.cost_model.knob_width :] for each in rows if each is not None]

    def has_next(self) -> bool:
        self._refused = [each for each in self._refused if each not in self.visited]
        return super().has_next() or bool(self._refused)

    def plan(self) -> None:
        self.cost_model.featurize = self.featurize
        size = max(self.plan_size, self.slots)
        has_learnt = len(self.times) > (_RANDOM_PLANS - 0.5) * self.plan_size and self.fastest(1)
        if has_learnt or self.cost_model.base_model is not None:
            exploring = int(size * _EXPLORATION + self.rng.random())
            self.schedule(self._guided(size - exploring))
        self.schedule(self._random(size - len(self.planned)))
        if not self.planned:
            self.schedule(self._refused[:size])
