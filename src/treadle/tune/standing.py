"""Whether a logged trial still holds for its template, which may have been edited since."""

import enum
from collections.abc import Callable, Iterable, Sequence

from treadle.tune.config import ConfigEntity
from treadle.tune.fingerprints import Fingerprint
from treadle.tune.space import ConfigSpace
from treadle.tune.trials import MeasureErrorNo, MeasureInput, MeasureResult, Record

# What the template declares now for each configuration. None if it raises or declines.
Declarer = Callable[[Sequence[ConfigEntity]], Iterable[Fingerprint | None]]


class Standing(enum.Enum):
    CURRENT = enum.auto()
    # Its values suit the formula, but its time is that of another schedule.
    RESCHEDULED = enum.auto()
    STALE = enum.auto()


def standing_of(logged: Fingerprint, declared: Fingerprint | None) -> Standing:
    if declared is None or declared.formula != logged.formula:
        return Standing.STALE
    return Standing.CURRENT if declared == logged else Standing.RESCHEDULED


def _needs_a_look(result: MeasureResult) -> bool:
    """A template that hung or died is not run again just to see whether it still does."""
    return result.fingerprint is not None or result.error_no == MeasureErrorNo.INSTANTIATION_ERROR


def current(records: Sequence[Record], space: ConfigSpace, declare: Declarer) -> list[Record]:
    """The trials of one task whose results still hold, under the numbers that they have now.

    Those of an older release, and AutoTVM's, have no fingerprint. They are taken to be of the same
    formula as the first trial that has one, or else of the present formula.
    """
    offered = [
        (trial._replace(config=space.get(index)), result)
        for trial, result in records
        if (index := space.index_of(trial.config)) is not None
    ]
    configs = {x.config.index: x.config for x, result in offered if _needs_a_look(result)}
    declared = dict(zip(configs, declare(list(configs.values())), strict=True))
    marked = (
        standing_of(result.fingerprint, declared[trial.config.index])
        for trial, result in offered
        if result.fingerprint is not None
    )
    trusts_unmarked = next(marked, Standing.CURRENT) is Standing.CURRENT

    def holds(trial: MeasureInput, result: MeasureResult) -> bool:
        if _needs_a_look(result):
            return result.fingerprint == declared[trial.config.index]
        # It was built, so its fingerprint was left out because the fault lay in the inputs.
        if result.error_no == MeasureErrorNo.RUNTIME_DEVICE and trial.task.edition is not None:
            return False
        # Older releases called some accurate answers wrong.
        return trusts_unmarked and result.error_no != MeasureErrorNo.WRONG_ANSWER

    return [record for record in offered if holds(*record)]
