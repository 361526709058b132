"""The interface between a search algorithm and the loop that measures its candidates."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

from treadle.errors import TuningError
from treadle.tune.config import ConfigEntity
from treadle.tune.record import records_in
from treadle.tune.task import Task
from treadle.tune.trials import Candidate, MeasureInput, MeasureResult, Record


class Strategy:
    """Proposes candidates for one kind of machine, and keeps the best result so far."""

    # Whether it can propose more while results are pending, and accept results it did not ask for.
    is_streaming = False
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **named: Any) -> Self:
        tuner = super().__new__(cls)
        tuner._arguments = args, named
        return tuner

    def __init__(self, task: Task, **kwargs: Any) -> None:
        if not isinstance(task, Task):
            raise TuningError(
                f"a tuner needs a task, not {task!r}", hint="make one with tune.create(name, args)"
            )
        self.task, self.space, self.param = task, task.config_space, kwargs
        self.machine: str | None = None
        self.by_machine: dict[str | None, Strategy] = {}
        self.history: list[Record] = []
        # The number of trials in the present call of `tune`, and how many of them are left.
        self.n_trial = self.ttl = 0
        # How many earlier trials it ignored, since the template or its inputs had changed.
        self.outdated = 0
        self.early_stopping: int | None = None
        # During a search: how many candidates can be pending, and what computes their features.
        self.slots = 1
        self.featurize: Callable[[Sequence[Candidate]], list[Any]] | None = None
        Strategy.reset(self)

    def reset(self) -> None:
        """Forget the best so far."""
        self.best_config: ConfigEntity | None = None
        self.best_measure_pair: Record | None = None
        self.best_seconds, self.best_flops, self.best_iter = math.inf, 0.0, 0

    def has_next(self) -> bool:
        raise NotImplementedError

    def next_batch(self, batch_size: int) -> list[ConfigEntity]:
        raise NotImplementedError

    def update(self, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        """Receive the results of some candidates."""

    def withdraw(self, configs: Sequence[ConfigEntity]) -> None:
        """Take back candidates that were still unmeasured when the search ended."""

    def load_history(self, data_set: Any, min_seed_records: int = 16) -> None:
        """Load a log or its trials. Those of this task on this machine are not repeated."""
        self.history += records_in(data_set)

    def for_machine(self, machine: str | None) -> "Strategy":
        if machine not in self.by_machine:
            tuner = self
            if self.by_machine:
                tuner = type(self)(*self._arguments[0], **self._arguments[1])
                if self.history:
                    tuner.load_history(self.history)
            self.by_machine[machine], tuner.machine = tuner, machine
        return self.by_machine[machine]
