"""The base classes of all tuners."""

import math
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from treadle.errors import TuningError
from treadle.runtime import files
from treadle.tune.callback import Callback
from treadle.tune.config import ConfigEntity
from treadle.tune.measure import checked_option
from treadle.tune.settings import MeasureOption, checked_count
from treadle.tune.space import shuffled
from treadle.tune.strategy import Strategy
from treadle.tune.task import Task
from treadle.tune.trials import MeasureInput, MeasureResult
from treadle.tune.tuner.run import Run


class Tuner(Strategy):
    """A search on one kind of machine. Yours needs `has_next` and `next_batch`, and may `update`.

    On a cluster of several kinds, each other kind gets a tuner of its own, made with the same
    arguments. `by_machine` has them all.
    """

    def tune(
        self,
        n_trial: int,
        measure_option: MeasureOption | None = None,
        early_stopping: int | None = None,
        callbacks: Iterable[Callback] = (),
        si_prefix: str = "G",
        *,
        log: files.Path | None = None,
    ) -> None:
        """Make `n_trial` trials, or stop once `early_stopping` in a row have found nothing better.

        Results are appended to `log`, and the trials that it holds already count among the
        `n_trial`. A callback gets (tuner, inputs, results) as results arrive.
        """
        trials = checked_count(n_trial, "n_trial", 0)
        if early_stopping is not None and early_stopping != math.inf:
            early_stopping = checked_count(early_stopping, "early_stopping", 0)
        listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks or None]
        if not all(callable(each) for each in listed if each is not None):
            raise TuningError(f"callbacks must be a list of functions, not {callbacks!r}")
        run = Run(self, trials, early_stopping or None, list(filter(None, listed)), log, si_prefix)
        run.execute(checked_option(measure_option))


class Search(Tuner):
    """A tuner that proposes each configuration at most once. `seed` fixes its random choices."""

    is_streaming = True

    def __init__(self, task: Task, seed: int | None = None) -> None:
        super().__init__(task)
        self.rng = random.Random(random.getrandbits(64) if seed is None else seed)
        self.visited: set[int] = set()
        # Seconds by index. They are infinite for a failure.
        self.times: dict[int, float] = {}
        # To be proposed next. They count as visited.
        self.planned: deque[int] = deque()
        self._rest = self.space.valid_among(shuffled(0, self.space.range_length, self.rng))
        self._spare: deque[int] = deque()

    def unvisited(self) -> Iterator[int]:
        """Yields the indices that have not been visited, and consumes each one that it yields."""
        while self._has_spare():
            yield self._spare.popleft()

    def _has_spare(self) -> bool:
        while not self._spare or self._spare[0] in self.visited:
            if self._spare:
                self._spare.popleft()
            elif (index := next(self._rest, None)) is not None:
                self._spare.append(index)
            else:
                return False
        return True

    def is_new(self, index: int) -> bool:
        return index not in self.visited and self.space.is_index_valid(index)

    def schedule(self, indices: Iterable[int]) -> None:
        for index in indices:
            if index not in self.visited:
                self.visited.add(index)
                self.planned.append(index)

    def plan(self) -> None:
        """Schedule some indices. If it schedules none, the next that is left is taken."""

    def has_next(self) -> bool:
        while self.planned and self.planned[0] in self.times:
            self.planned.popleft()
        return bool(self.planned) or self._has_spare()

    def next_batch(self, batch_size: int) -> list[ConfigEntity]:
        batch: list[ConfigEntity] = []
        while len(batch) < batch_size and self.has_next():
            if not self.planned:
                self.plan()
            if not self.planned:
                self.schedule([next(self.unvisited())])
            batch.append(self.space.get(self.planned.popleft()))
        return batch

    def update(self, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        for trial, result in zip(inputs, results, strict=True):
            self.visited.add(trial.config.index)
            self.times[trial.config.index] = result.seconds

    def withdraw(self, configs: Sequence[ConfigEntity]) -> None:
        self.planned.extendleft(each.index for each in reversed(configs))

    def fastest(self, count: int) -> list[int]:
        passed = [index for index, seconds in self.times.items() if seconds < math.inf]
        return sorted(passed, key=self.times.__getitem__)[:count]

    def crossed(self, first: int, second: int) -> int:
        """Uniform crossover: each knob's value comes from either parent."""
        pairs = zip(self.space.point2knob(first), self.space.point2knob(second), strict=True)
        return self.space.knob2point([self.rng.choice(pair) for pair in pairs])
