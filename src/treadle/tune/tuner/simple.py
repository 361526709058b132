"""Grid search and random search."""

from abc import abstractmethod
from collections.abc import Iterator

from treadle.errors import TuningError
from treadle.tune.space import shuffled
from treadle.tune.task import Task
from treadle.tune.tuner.base import Search


class _OverRange(Search):
    """`range_idx` is the first and the last index to try."""

    @abstractmethod
    def _order(self) -> Iterator[int]: ...

    def __init__(
        self, task: Task, range_idx: tuple[int, int] | None = None, *, seed: int | None = None
    ) -> None:
        super().__init__(task, seed)
        length = self.space.range_length
        match (0, length - 1) if range_idx is None else range_idx:
            case [first, last] if 0 <= first <= last < length:
                self.begin_idx, self.end_idx = int(first), int(last) + 1
            case _:
                raise TuningError(
                    f"range_idx must be a first and a last index from 0 to {length - 1}, "
                    f"not {range_idx!r}"
                )
        self.range_length = self.end_idx - self.begin_idx
        self._rest = self.space.valid_among(self._order())

    # What these were called up to TVM 0.10.
    index_offset = property(lambda self: self.begin_idx)
    counter = property(lambda self: len(self.visited))

    @property
    def visited_max(self) -> int:
        return self.space.subrange_length(self.begin_idx, self.end_idx)


class GridSearchTuner(_OverRange):
    """Tries the configurations in order, from the first to the last index of `range_idx`."""

    def _order(self) -> Iterator[int]:
        return iter(range(self.begin_idx, self.end_idx))

    @property
    def index(self) -> int:
        """The index of the next configuration."""
        return (self.planned or self._spare)[0] if self.has_next() else self.end_idx


class RandomTuner(_OverRange):
    """Tries the configurations in random order, from the first to the last of `range_idx`."""

    def _order(self) -> Iterator[int]:
        return shuffled(self.begin_idx, self.end_idx, self.rng)
