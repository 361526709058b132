"""Using the fastest configurations of a log."""

import contextlib
from collections import Counter
from typing import Any

from treadle.errors import TargetError, warn
from treadle.runtime.device import device
from treadle.tune.config import Config
from treadle.tune.dispatch import DispatchContext, Key, key_of
from treadle.tune.machines import machine_of, model_of
from treadle.tune.record import records_in
from treadle.tune.trials import Record


class ApplyHistoryBest(DispatchContext):
    """The fastest trial without an error, of each workload on each kind of target.

    `records` is a log's path, an open log, an iterable of trials, or a list of those. Only the
    times of one machine are compared: that which `machine` is part of the name of, or else the one
    most like this.
    """

    def __init__(self, records: Any, machine: str | None = None) -> None:
        self._machine = machine
        self._best: dict[Key, dict[str | None, Record]] = {}
        self._trials: Counter[str | None] = Counter()
        self._chosen: dict[Key, Config] = {}
        self.load(records)

    def load(self, records: Any) -> None:
        """Take in more trials."""
        for trial, result in records_in(records):
            is_wanted = self._machine is None or self._machine in (result.machine or "")
            if result.error_no or not is_wanted:
                continue
            self._trials[result.machine] += 1
            best = self._best.setdefault(key_of(trial.target, trial.task.workload), {})
            if result.machine not in best or result.seconds < best[result.machine][1].seconds:
                best[result.machine] = trial, result
        self._note_change()

    def _nearest(self, key: Key) -> str | None:
        machines = sorted(self._best[key], key=lambda each: -self._trials[each])
        if len(machines) == 1:
            return machines[0]
        here = ""
        with contextlib.suppress(TargetError):
            here = machine_of(device(key[0]))
        alike = [each for each in machines if each and model_of(each) == model_of(here)]
        if alike:
            return here if here in alike else alike[0]
        warn(
            f"{key[1]} was tuned on other machines than this one, and the result of "
            f"{machines[0] or 'an unnamed one'} is used",
            hint=f"choose with machine=, among: {'; '.join(filter(None, machines))}",
        )
        return machines[0]

    def best_record(self, target: Any, workload: Any) -> Record | None:
        key = key_of(target, workload)
        return self._best[key][self._nearest(key)] if key in self._best else None

    def _query_inside(self, target: Any, workload: Any) -> Config | None:
        if (chosen := self._chosen.get(key_of(target, workload))) is not None:
            return chosen
        if (record := self.best_record(target, workload)) is None:
            return None
        record[0].config.cost = record[1].seconds
        return record[0].config

    def update(self, target: Any, workload: Any, cfg: Config) -> None:
        self._chosen[key_of(target, workload)] = cfg
        self._note_change()


apply_history_best = ApplyHistoryBest
