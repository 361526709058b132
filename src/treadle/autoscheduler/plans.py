"""Plans: the cost model's best choices, or those with one choice replaced by a runner-up."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from treadle.schedule.stage import Stage

Option = TypeVar("Option")

_MOST_RUNNERS_UP = 16
# Runners-up of one choice tend to be alike, so each counts as this much slower than the last.
_FOR_VARIETY = 0.02
# A choice that governs less of the time than this is not worth a trial.
_LEAST_SHARE = 0.03


class Departure(NamedTuple):
    kind: str
    # A declared stage's position, or the name of one that the schedule made.
    stage: int | str
    rank: int


class Chooser:
    def __init__(self, stages: Sequence[Stage], departure: Departure | None = None) -> None:
        self._positions = {stage: at for at, stage in enumerate(stages)}
        self._departure = departure
        # The cycles of the best option, and of the runner-up.
        self._prices: dict[Departure, tuple[float, float]] = {}

    def pick(self, kind: str, stage: Stage, ranked: Sequence[tuple[float, Option]]) -> Option:
        """`ranked` has each option after its cycles, the best first."""
        place, chosen = self._positions.get(stage, stage.name), ranked[0][1]
        for rank, (cycles, option) in enumerate(ranked[1 : _MOST_RUNNERS_UP + 1], 1):
            self._prices[departure := Departure(kind, place, rank)] = ranked[0][0], cycles
            chosen = option if departure == self._departure else chosen
        return chosen

    def departures(self) -> list[Departure]:
        """The most promising first."""
        total = max((best for best, _ in self._prices.values()), default=1)

        def loss(departure: Departure) -> float:
            best, own = self._prices[departure]
            return (own - best) / total + _FOR_VARIETY * departure.rank * total / best

        found = [e for e, (best, _) in self._prices.items() if best > _LEAST_SHARE * total]
        return sorted(found, key=loss)
