"""A genetic search, which breeds each candidate as it is needed."""

import itertools

from treadle.errors import TuningError
from treadle.tune.settings import checked_amount, checked_count
from treadle.tune.task import Task
from treadle.tune.tuner.base import Search

_TOURNAMENT, _ATTEMPTS = 3, 100


class GATuner(Search):
    """Starts with `pop_size` random candidates, and then breeds from the `pop_size` fastest.

    One parent in four is among the `elite_num` fastest. A child takes each knob from either
    parent, and then mutates `mutation_prob` times the number of knobs on average, or until it is
    new.
    """

    def __init__(
        self,
        task: Task,
        pop_size: int = 32,
        elite_num: int = 3,
        mutation_prob: float = 0.1,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(task, seed)
        self.elite_num = checked_count(elite_num, "elite_num", 0)
        self.mutation_prob = checked_amount(mutation_prob, "mutation_prob", may_be_zero=True)
        if self.mutation_prob > 1:
            raise TuningError(f"mutation_prob must be from 0 to 1, not {mutation_prob}")
        self.schedule(itertools.islice(self.unvisited(), checked_count(pop_size, "pop_size")))
        self.pop_size = len(self.planned)
        self.genes = [self.space.point2knob(each) for each in self.planned]

    def _parent(self, ranked: list[int]) -> int:
        if self.elite_num and self.rng.random() < 0.25:
            return self.rng.choice(ranked[: self.elite_num])
        return ranked[min(self.rng.randrange(len(ranked)) for _ in range(_TOURNAMENT))]

    def plan(self) -> None:
        if not (ranked := self.fastest(self.pop_size)):
            return
        child = self.crossed(self._parent(ranked), self._parent(ranked))
        for _ in self.space.space_map:
            if self.rng.random() < self.mutation_prob:
                child = self.space.mutated(child, self.rng)
        for _ in range(_ATTEMPTS):
            if self.is_new(child):
                self.schedule([child])
                return
            child = self.space.mutated(child, self.rng)
