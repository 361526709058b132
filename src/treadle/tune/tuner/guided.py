"""A search that measures the candidates that a cost model predicts to be fastest.

Lowering takes milliseconds, so there are two models. One that sees only the knobs picks from many
variations of the fastest so far. Its picks are lowered, and the full model chooses among them.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from treadle.tune.locks import machine_lock
from treadle.tune.record import records_in
from treadle.tune.settings import checked_count
from treadle.tune.task import Task
from treadle.tune.tuner.base import Search
from treadle.tune.tuner.diversity import Diversity
from treadle.tune.tuner.model import XGBoostCostModel, speed_of

# For each candidate that is measured: how many trials may be parents, how many children each
# generation has, and how many are lowered, with and without the advice of the first model.
_PARENTS, _BRED, _PICKED, _UNSCREENED = 8, 12, 2, 2
_GENERATIONS = 2
# Bonuses and a penalty on predicted scores, as fractions of the best speed.
_NOVELTY, _PROBES_NOVELTY, _COPY_PENALTY = 1.0, 4.0, 0.2
# The last fraction of a search, in which novelty counts for nothing.
_SETTLING = 0.2
# The fractions of a plan that explore, so that the model sees where it is wrong.
_RANDOM, _PROBING = 1 / 16, 1 / 4
# How many mutations each probe is chosen from.
_NEAR_STEPS, _FAR_STEPS = 3, 8
# How many plans at the start are random, and how many draws may replace what fails to lower.
_RANDOM_PLANS, _DRAWS = 2, 8


class XGBTuner(Search):
    """After some random trials, it fits its model anew for each `plan_size` of them.

    `feature_type="knob"` leaves out the loop nest, and `loss_type` is "reg" or "rank". The
    optimizer, the ratio and the interval are accepted for AutoTVM scripts, and ignored.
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
        self._knob_model = XGBoostCostModel(task, "knob", loss_type, num_threads, seed=number)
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
        """Random candidates that lower. The others are put off until nothing else is left."""
        found: list[int] = []
        for _ in range(_DRAWS):
            drawn = list(itertools.islice(self.unvisited(), max(count - len(found), 0)))
            # If the search is interrupted here, they must stay available.
            self._spare += drawn
            rows = self.cost_model.rows(drawn)
            for index, row in zip(drawn, rows, strict=True):
                (self._refused if row is None else found).append(index)
                self._spare.remove(index)
        return found

    def _varied(self, parents: Sequence[int], count: int) -> list[int]:
        children = []
        for _ in range(count):
            # Faster parents come first, and are likelier to be picked.
            child, other = (parents[int(len(parents) * self.rng.random() ** 2)] for _ in range(2))
            child = self.crossed(child, other) if self.rng.random() < 0.3 else child
            for _ in range(self.rng.choice((1, 1, 1, 2, 2, 3))):
                child = self.space.mutated(child, self.rng)
            children.append(child)
        return [each for each in dict.fromkeys(children) if self.is_new(each)]

    def _diversity(self) -> Diversity:
        """The novelty bonus falls to zero near the end, so that the last trials exploit."""
        left = self.ttl / self.n_trial if self.n_trial else 1
        bonus = _NOVELTY * min(max(left - _SETTLING, 0) / _SETTLING, 1)
        return Diversity(self.space, self.visited, self._knob_model.influences(), bonus)

    def _shortlist(self, size: int, diversity: Diversity) -> list[int]:
        wild = [self.rng.randrange(self.space.range_length) for _ in range(_BRED * size // 4)]
        pool = list(filter(self.is_new, wild))
        if not (fastest := self.fastest(_PARENTS * size)):
            return pool
        speeds = [speed_of(self.times[each]) / speed_of(self.times[fastest[0]]) for each in fastest]
        parents, picks = diversity.pick(fastest, speeds, size), list[int]()
        for _ in range(_GENERATIONS):
            pool = list(dict.fromkeys(pool + self._varied(parents + picks, _BRED * size)))
            picks = diversity.pick(pool, self._knob_model.predict(pool), _PICKED * size)
        self._knob_model.forget_all_but(self.times)
        # The knobs alone cannot tell what a value that was never tried is worth.
        return picks + self._varied(fastest[:1] + parents, _UNSCREENED * size)

    def _guided(self, size: int) -> list[int]:
        """It locks the machine as a build does, to disturb no timing. Workers lock their own."""
        xs, ys, model = self.xs, self.ys, self.cost_model
        seen = {self._nest_features(each) for each in model.rows(xs)}
        with machine_lock(is_exclusive=False):
            for each in (self._knob_model, model) if any(ys) else ():
                each.fit(xs, ys)
            diversity, waiting = self._diversity(), filter(self.is_new, self._runners_up)
            pool = list(dict.fromkeys([*self._shortlist(size, diversity), *waiting]))
        nests = [self._nest_features(each) for each in model.rows(pool)]
        with machine_lock(is_exclusive=False):
            scores = model.predict(pool)
            # Knobs that make no difference to the loop nest must not fill a plan with its copies.
            for at, nest in enumerate(nests):
                scores[at] -= _COPY_PENALTY * bool(nest and nest in seen)
                seen.add(nest)
            self._runners_up = diversity.pick(pool, scores, _BRED * size)
        model.forget_all_but([*self.visited, *self._runners_up])
        return self._runners_up[:size]

    def _redrawn(self, index: int, influences: Sequence[float], count: int) -> list[int]:
        """Copies of a configuration with one knob redrawn, more often an important one."""
        dims, positions = self.space.dims, self.space.point2knob(index)
        weights = [x * math.log(n) for x, n in zip(influences, dims, strict=True)]
        return [
            self.space.knob2point(
                [*positions[:at], self.rng.randrange(dims[at]), *positions[at + 1 :]]
            )
            for at in (self.rng.choices(range(len(dims)), weights, k=count) if any(weights) else ())
        ]

    def _probes(self, count: int) -> list[int]:
        """Mutations of the fastest, chosen mostly for novelty, since the model may be wrong."""
        steps, influences = [], self._knob_model.influences()
        for best in self.fastest(1):
            steps += [self.space.mutated(best, self.rng) for _ in range(_NEAR_STEPS * count)]
            steps += self._redrawn(best, influences, _FAR_STEPS * count)
        pool = list(filter(self.is_new, dict.fromkeys(steps)))
        diversity = Diversity(self.space, self.visited, influences, _PROBES_NOVELTY)
        return diversity.pick(pool, self.cost_model.predict(pool), count)

    def _nest_features(self, row: Any) -> bytes:
        return b"" if row is None else bytes(row[self.cost_model.knob_width :].tobytes())

    def has_next(self) -> bool:
        self._refused = [each for each in self._refused if each not in self.visited]
        return super().has_next() or bool(self._refused)

    def plan(self) -> None:
        self.cost_model.featurize = self.featurize
        try:
            self._plan()
        finally:
            # Those workers end with the search.
            self.cost_model.featurize = None

    def _plan(self) -> None:
        size = max(self.plan_size, self.slots)
        has_learnt = len(self.times) > (_RANDOM_PLANS - 0.5) * self.plan_size and self.fastest(1)
        if has_learnt or self.cost_model.base_model is not None:
            wild, probes = (int(size * each + self.rng.random()) for each in (_RANDOM, _PROBING))
            self.schedule(self._guided(max(size - wild - probes, 0)))
            self.schedule(self._probes(probes))
        self.schedule(self._random(size - len(self.planned)))
        if not self.planned:
            self.schedule(self._refused[:size])
