"""`apply_history_best`: a dispatch context that answers with a log's fastest configurations."""

import contextlib
from collections import Counter
from typing import Any

from treadle.errors import TargetError, warn
from treadle.runtime.device import device
from treadle.target import Target
from treadle.tune.choosing import Choice, Chooser, TrialGroup
from treadle.tune.config import Config
from treadle.tune.dispatch import DispatchContext, Key, key_of
from treadle.tune.machines import machine_of, model_of
from treadle.tune.plain import model_option
from treadle.tune.record import records_in
from treadle.tune.trials import Record


class ApplyHistoryBest(DispatchContext):
    """The fastest trial without an error, of each workload on each kind of target.

    `records` is a log's path, an open log, an iterable of trials, or a list of those. Times are
    compared only within one machine: the one whose name contains `machine`, or else the one most
    like this. Trials whose target has the `-model=` that is asked for come before all others.
    A trial of another formula, or with a value that is no longer offered, is ignored.
    """

    def __init__(self, records: Any, machine: str | None = None) -> None:
        self._machine = machine
        # Each trial is under no model, and also under its target's if that names one.
        self._groups: dict[tuple[Key, str | None], dict[str | None, TrialGroup]] = {}
        self._trials: Counter[str | None] = Counter()
        self._chosen: dict[Key, Config] = {}
        self._warned: set[Key] = set()
        self.load(records)

    def load(self, records: Any) -> None:
        """Add more trials."""
        for trial, result in records_in(records):
            is_wanted = self._machine is None or self._machine in (result.machine or "")
            if result.error_no or not is_wanted:
                continue
            self._trials[result.machine] += 1
            key = key_of(trial.target, trial.task.workload)
            for model in {None, model_option(trial.target)}:
                groups = self._groups.setdefault((key, model), {})
                groups.setdefault(result.machine, TrialGroup()).add((trial, result))
        self._bump_token()

    def _nearest_first(
        self, key: Key, model: str | None
    ) -> tuple[list[str | None], list[str | None]]:
        """The machines with this one's processor or GPU, and the others."""
        machines = sorted(self._groups[key, model], key=lambda each: -self._trials[each])
        if len(machines) == 1:
            return machines, []
        here = ""
        with contextlib.suppress(TargetError):
            here = machine_of(device(key[0]))
        alike: list[str | None] = [x for x in machines if x and model_of(x) == model_of(here)]
        return sorted(alike, key=lambda x: x != here), [x for x in machines if x not in alike]

    def _choice(self, target: Any, workload: Any) -> Choice | None:
        key = key_of(target, workload)
        if (key, None) not in self._groups:
            return None
        chooser, model = Chooser(target, workload), model_option(target or Target.current())
        for each in dict.fromkeys([model, None]):
            if (key, each) in self._groups and (choice := self._nearest(chooser, key, each)):
                return choice
        if key not in self._warned:
            self._warned.add(key)
            warn(
                f"the log's trials of {key[1]} are not used, because the template has changed "
                f"since they were made: {chooser.reason}",
                hint="tune it again; the same log will do",
            )
        return None

    def _nearest(self, chooser: Chooser, key: Key, model: str | None) -> Choice | None:
        alike, others = self._nearest_first(key, model)
        for machine in (*alike, *others):
            if (choice := chooser.choose(self._groups[key, model][machine])) is None:
                continue
            if machine in others:
                warn(
                    f"{key[1]} was tuned on other machines than this one, and the result of "
                    f"{machine or 'an unnamed one'} is used",
                    hint=f"choose with machine=, among: {'; '.join(filter(None, others))}",
                )
            return choice
        return None

    def best_record(self, target: Any, workload: Any) -> Record | None:
        choice = self._choice(target, workload)
        return choice and choice.record

    def _query_inside(self, target: Any, workload: Any) -> Config | None:
        if (chosen := self._chosen.get(key_of(target, workload))) is not None:
            return chosen
        if (choice := self._choice(target, workload)) is None:
            return None
        choice.config.cost = choice.record[1].seconds
        return choice.config

    def update(self, target: Any, workload: Any, cfg: Config) -> None:
        self._chosen[key_of(target, workload)] = cfg
        self._bump_token()


apply_history_best = ApplyHistoryBest
