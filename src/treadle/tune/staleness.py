"""Whether a logged trial is still valid for its template, which may have been edited since."""

import enum
from collections.abc import Callable, Iterable, Sequence

from treadle.tune.config import ConfigEntity
from treadle.tune.fingerprints import Fingerprint
from treadle.tune.space import ConfigSpace
from treadle.tune.trials import MeasureErrorNo, MeasureInput, MeasureResult, Record

# Gives each configuration's present fingerprint, or None if the template raises or declines.
Declarer = Callable[[Sequence[ConfigEntity]], Iterable[Fingerprint | None]]


class Staleness(enum.Enum):
    CURRENT = enum.auto()
    # The formula is the same, but the time was measured with another schedule.
    RESCHEDULED = enum.auto()
    STALE = enum.auto()


def staleness_of(logged: Fingerprint, declared: Fingerprint | None) -> Staleness:
    if declared is None or declared.formula != logged.formula:
        return Staleness.STALE
    return Staleness.CURRENT if declared == logged else Staleness.RESCHEDULED


def _needs_recheck(result: MeasureResult) -> bool:
    """A template that hung or died is not run again just to see whether it still does."""
    return result.fingerprint is not None or result.error_no == MeasureErrorNo.INSTANTIATION_ERROR


def current(records: Sequence[Record], space: ConfigSpace, declare: Declarer) -> list[Record]:
    """The trials of one task that are still valid, with their present indices.

    Those of an older release, and AutoTVM's, have no fingerprint. They are taken to be of the same
    formula as the first trial that has one, or else of the present formula.
    """
    offered = [
        (trial._replace(config=space.get(index)), result)
        for trial, result in records
        if (index := space.index_of(trial.config)) is not None
    ]
    configs = {x.config.index: x.config for x, result in offered if _needs_recheck(result)}
    declared = dict(zip(configs, declare(list(configs.values())), strict=True))
    marked = (
        staleness_of(result.fingerprint, declared[trial.config.index])
        for trial, result in offered
        if result.fingerprint is not None
    )
    trusts_unmarked = next(marked, Staleness.CURRENT) is Staleness.CURRENT

    def holds(trial: MeasureInput, result: MeasureResult) -> bool:
        if _needs_recheck(result):
            return result.fingerprint == declared[trial.config.index]
        # It was built, so its fingerprint was left out because the fault lay in the inputs.
        if result.error_no == MeasureErrorNo.RUNTIME_DEVICE and trial.task.edition is not None:
            return False
        # Older releases called some accurate answers wrong.
        return trusts_unmarked and result.error_no != MeasureErrorNo.WRONG_ANSWER

    return [record for record in offered if holds(*record)]
