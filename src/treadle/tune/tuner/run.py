"""The loop of one `tune` call: it keeps the workers busy, and reports each result as it arrives."""

import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from treadle.errors import warn
from treadle.runtime import files
from treadle.runtime.device import cpu
from treadle.tune import staleness
from treadle.tune.callback import Callback, Listener, LogWriter, in_units, log_to_file
from treadle.tune.cluster import NoWorkersError
from treadle.tune.job import Outcome
from treadle.tune.machines import machine_of
from treadle.tune.measure import Measurer, measuring
from treadle.tune.settings import MeasureOption
from treadle.tune.strategy import Strategy
from treadle.tune.trials import MeasureInput, MeasureResult, Record

logger = logging.getLogger("treadle.tune")


@dataclass(eq=False)
class _MachineSearch:
    """The search on one kind of machine."""

    tuner: Strategy
    # Trials so far, those from the log included.
    count: int = 0
    pending: dict[Future[Outcome], MeasureInput] = field(default_factory=dict)
    # For a tuner that is not streaming: results that it has not asked for yet, or not been given.
    known: dict[int, Record] = field(default_factory=dict)
    unreported: list[Record] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)
    is_over: bool = False

    def track_best(self, trial: MeasureInput, result: MeasureResult) -> None:
        tuner = self.tuner
        # The best of an earlier call may come again from the log.
        is_best = tuner.best_config is not None and tuner.best_config.index == trial.config.index
        if result.seconds < tuner.best_seconds or (
            is_best and result.seconds == tuner.best_seconds
        ):
            tuner.best_config, tuner.best_measure_pair = trial.config, (trial, result)
            tuner.best_seconds, tuner.best_iter = result.seconds, self.count
            tuner.best_flops = tuner.task.flop / max(result.seconds, 1e-12)

    def trials_left(self) -> int:
        """How many more trials may start."""
        tuner, started = self.tuner, self.count + len(self.pending)
        last = tuner.n_trial
        if tuner.early_stopping is not None:
            up_to_best = tuner.best_iter + (tuner.best_config is not None)
            last = min(last, up_to_best + tuner.early_stopping)
        return 0 if self.is_over else max(last - started, 0)


class Run:
    def __init__(
        self,
        tuner: Strategy,
        trials: int,
        early_stopping: int | None,
        callbacks: Sequence[Callback],
        log: files.Path | None,
        si_prefix: str,
    ) -> None:
        self._tuner, self._trials, self._early_stopping = tuner, trials, early_stopping
        self._log = None if log is None else log_to_file(log)
        # A result reaches the log before any other callback can fail.
        writers = [each for each in callbacks if isinstance(each, LogWriter)]
        self._writers = [*filter(None, [self._log]), *(x for x in writers if x != self._log)]
        self._callbacks: list[Callback] = [
            *self._writers,
            *(x for x in callbacks if x not in writers),
        ]
        self._si_prefix = si_prefix
        in_units(0, si_prefix)
        self._searches: list[_MachineSearch] = []

    def _earlier(self, records: Sequence[Record], tuner: Strategy) -> dict[int, Record]:
        """The valid trials of a tuner's task and machine, by present index."""
        task = tuner.task
        ours = task.workload, str(task.target), tuner.machine
        own = [(x, y) for x, y in records if (x.task.workload, str(x.target), y.machine) == ours]
        declare = functools.partial(self._measurer.fingerprints, tuner.machine)
        current = staleness.current(own, task.config_space, declare)
        tuner.outdated += len(own) - len(current)
        return {x.config.index: (MeasureInput(task.target, task, x.config), y) for x, y in current}

    @staticmethod
    def _warn_of_unchecked(search: _MachineSearch) -> None:
        results = [result for _, result in search.known.values()]
        if count := sum(not each.error_no and each.fingerprint is None for each in results):
            warn(
                f"{count:,} trials of {search.tuner.task.name} are taken as done, but they are "
                "from an older release, which did not log their formula",
                hint="if the template has been edited since, start a new log",
            )

    def _start_search(self, machine: str | None, logs: Sequence[list[Record]]) -> _MachineSearch:
        tuner = self._tuner.for_machine(machine)
        tuner.outdated = 0
        search, counted = _MachineSearch(tuner), self._earlier(logs[0], tuner) if self._log else {}
        tuner.n_trial, tuner.early_stopping, tuner.best_iter = self._trials, self._early_stopping, 0
        others = [record for each in (tuner.history, *logs[bool(self._log) :]) for record in each]
        search.known = self._earlier(others, tuner)
        for record in search.known.values():
            search.track_best(*record)
        tuner.best_iter = -(tuner.best_config is not None)
        for record in counted.values():
            search.track_best(*record)
            search.count += 1
        search.known |= counted
        self._warn_of_unchecked(search)
        tuner.ttl = max(self._trials - search.count, 0)
        if tuner.is_streaming:
            search.unreported, search.known = list(search.known.values()), {}
            self._report(search)
        tuner.featurize = functools.partial(self._measurer.features, machine, wait=self._wait_for)
        return search

    @staticmethod
    def _report(search: _MachineSearch) -> None:
        records, search.unreported = search.unreported, []
        if records:
            search.tuner.update([each[0] for each in records], [each[1] for each in records])

    def _fill(self, search: _MachineSearch) -> None:
        tuner, task = search.tuner, search.tuner.task
        tuner.slots = max(self._measurer.jobs.slots[tuner.machine], 1)
        while tuner.is_streaming or not search.pending:
            self._report(search)
            wanted = min(search.trials_left(), tuner.slots - len(search.pending))
            if wanted < 1 or not tuner.has_next() or not (batch := tuner.next_batch(wanted)):
                return
            for config in batch:
                if config.index in search.known:
                    search.unreported.append(search.known.pop(config.index))
                    continue
                trial = MeasureInput(task.target, task, config)
                answer = self._measurer.submit(tuner.machine, trial, tuner.best_seconds)
                search.pending[answer] = trial

    def _deliver(self, search: _MachineSearch, trial: MeasureInput, outcome: Outcome) -> None:
        tuner, result = search.tuner, self._measurer.result(search.tuner.machine, trial, outcome)
        search.track_best(trial, result)
        search.count += 1
        tuner.ttl = max(tuner.n_trial - search.count, 0)
        search.unreported.append((trial, result))
        search.failures.update(
            [result.message or f"error {result.error_no}"] * bool(result.error_no)
        )
        if tuner.is_streaming:
            self._report(search)
        speeds = tuner.task.flop / max(result.seconds, 1e-12), tuner.best_flops
        now, best = (in_units(each, self._si_prefix) for each in speeds)
        line = "No: %d\t%sFLOPS: %.2f/%.2f\tresult: %s\t%s"
        logger.debug(line, search.count, self._si_prefix, now, best, result, trial.config)
        for callback in self._callbacks:
            callback(tuner, [trial], [result])

    def _abandon(self, search: _MachineSearch, error: NoWorkersError) -> None:
        """End the search on one kind of machine. The other kinds go on."""
        if all(each.is_over for each in self._searches if each is not search):
            raise error
        search.is_over = True
        self._withdraw(search)
        warn(f"{error.message}, so its search ends after {search.count} trials", hint=error.hint)

    @staticmethod
    def _withdraw(search: _MachineSearch) -> None:
        search.tuner.withdraw([each.config for each in search.pending.values()])
        for answer in search.pending:
            answer.cancel()
        search.pending = {}

    def _collect(self, awaited: Sequence[Future[Any]] = ()) -> None:
        """Wait for something to finish, and pass on what has."""
        is_ordered = self._measurer.jobs.keeps_order
        next_up = [
            x for search in self._searches for x in list(search.pending)[: is_ordered or None]
        ]
        futures.wait([*next_up, *awaited], 1, futures.FIRST_COMPLETED)
        self._measurer.forward_warnings()
        for search in self._searches:
            for answer in list(search.pending):
                if not answer.done() and is_ordered:
                    break
                if answer.done() and isinstance(error := answer.exception(), NoWorkersError):
                    self._abandon(search, error)
                    break
                if answer.done():
                    outcome = answer.result()
                    self._deliver(search, search.pending.pop(answer), outcome)

    def _wait_for(self, answers: Sequence[Future[Any]]) -> None:
        while awaited := [each for each in answers if not each.done()]:
            self._collect(awaited)

    def _drive(self) -> None:
        while True:
            for search in self._searches:
                try:
                    self._fill(search)
                except NoWorkersError as error:
                    if not search.is_over:
                        self._abandon(search, error)
            if not any(search.pending for search in self._searches):
                return
            self._collect()

    def _keep_finished(self) -> None:
        for search in self._searches:
            for answer in [x for x in search.pending if x.done() and x.exception() is None]:
                self._deliver(search, search.pending.pop(answer), answer.result())

    def execute(self, option: MeasureOption) -> None:
        logs = [each.open() for each in self._writers]
        listeners = [each for each in self._callbacks if isinstance(each, Listener)]
        with contextlib.ExitStack() as stack:
            self._measurer: Measurer = stack.enter_context(measuring(self._tuner.task, option))
            # The tuner that the user holds gets this kind of machine, if the cluster has one.
            here = machine_of(cpu())
            for machine in sorted(self._measurer.jobs.machines, key=lambda each: each != here):
                self._searches.append(search := self._start_search(machine, logs))
                stack.callback(setattr, search.tuner, "featurize", None)
                stack.callback(self._withdraw, search)
            for each in listeners:
                each.begin([search.tuner for search in self._searches])
                stack.callback(each.end)
            try:
                self._drive()
            except KeyboardInterrupt:
                self._keep_finished()
                raise
        for search in self._searches:
            if search.failures and search.tuner.best_config is None:
                message, count = search.failures.most_common(1)[0]
                hint = "if the program itself rounds badly, give rtol= or reference="
                warn(
                    f"all {search.failures.total()} candidates failed, "
                    f"{count} with this error: {message}",
                    hint=hint if message.endswith("elements differ") else None,
                )
