"""One call of `tune`: it keeps the workers busy, and passes each result on as it arrives."""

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
from treadle.tune import standing
from treadle.tune.callback import Callback, Listener, LogWriter, in_units
from treadle.tune.cluster import NoWorkersError
from treadle.tune.job import Outcome
from treadle.tune.machines import machine_of
from treadle.tune.measure import Measurer, measuring
from treadle.tune.settings import MeasureOption
from treadle.tune.strategy import Strategy
from treadle.tune.trials import MeasureInput, MeasureResult, Record

logger = logging.getLogger("treadle.tune")


@dataclass(eq=False)
class _Lane:
    """The search on one kind of machine."""

    tuner: Strategy
    # Trials so far, and how many of them came from the log.
    count: int = 0
    resumed: int = 0
    pending: dict[Future[Outcome], MeasureInput] = field(default_factory=dict)
    # For a tuner that is not streaming: results that it has yet to ask for, and to hear.
    known: dict[int, Record] = field(default_factory=dict)
    unheard: list[Record] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)
    is_over: bool = False

    def note(self, trial: MeasureInput, result: MeasureResult) -> None:
        tuner = self.tuner
        # The best of an earlier call may come again from the log.
        is_best = tuner.best_config is not None and tuner.best_config.index == trial.config.index
        if result.seconds < tuner.best_seconds or (
            is_best and result.seconds == tuner.best_seconds
        ):
            tuner.best_config, tuner.best_measure_pair = trial.config, (trial, result)
            tuner.best_seconds, tuner.best_iter = result.seconds, self.count
            tuner.best_flops = tuner.task.flop / max(result.seconds, 1e-12)

    def room(self) -> int:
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
        self._log = None if log is None else LogWriter(log)
        # A result reaches the log before any other callback can fail.
        writers = [each for each in callbacks if isinstance(each, LogWriter)]
        self._writers = [*filter(None, [self._log]), *(x for x in writers if x != self._log)]
        self._callbacks: list[Callback] = [
            *self._writers,
            *(x for x in callbacks if x not in writers),
        ]
        self._si_prefix = si_prefix
        in_units(0, si_prefix)
        self._lanes: list[_Lane] = []

    def _earlier(self, records: Sequence[Record], tuner: Strategy) -> dict[int, Record]:
        """The trials of a tuner's task and machine that still hold, by their present numbers."""
        task = tuner.task
        ours = task.workload, str(task.target), tuner.machine
        own = [(x, y) for x, y in records if (x.task.workload, str(x.target), y.machine) == ours]
        declare = functools.partial(self._measurer.fingerprints, tuner.machine)
        current = standing.current(own, task.config_space, declare)
        tuner.outdated += len(own) - len(current)
        return {x.config.index: (MeasureInput(task.target, task, x.config), y) for x, y in current}

    @staticmethod
    def _warn_of_unchecked(lane: _Lane) -> None:
        results = [result for _, result in lane.known.values()]
        if count := sum(not each.error_no and each.fingerprint is None for each in results):
            warn(
                f"{count:,} trials of {lane.tuner.task.name} are taken as done, but they are from "
                "an older release, which did not log their formula",
                hint="if the template has been edited since, start a new log",
            )

    def _lane(self, machine: str | None, logs: Sequence[list[Record]]) -> _Lane:
        tuner = self._tuner.for_machine(machine)
        tuner.outdated = 0
        lane, counted = _Lane(tuner), self._earlier(logs[0], tuner) if self._log else {}
        tuner.n_trial, tuner.early_stopping, tuner.best_iter = self._trials, self._early_stopping, 0
        others = [record for each in (tuner.history, *logs[bool(self._log) :]) for record in each]
        lane.known = self._earlier(others, tuner)
        for record in lane.known.values():
            lane.note(*record)
        tuner.best_iter = -(tuner.best_config is not None)
        for record in counted.values():
            lane.note(*record)
            lane.count = lane.resumed = lane.count + 1
        lane.known |= counted
        self._warn_of_unchecked(lane)
        tuner.ttl = max(self._trials - lane.count, 0)
        if tuner.is_streaming:
            lane.unheard, lane.known = list(lane.known.values()), {}
            self._tell(lane)
        wait = self._wait_for
        tuner.featurize = functools.partial(self._measurer.features, machine, wait=wait)
        return lane

    @staticmethod
    def _tell(lane: _Lane) -> None:
        heard, lane.unheard = lane.unheard, []
        if heard:
            lane.tuner.update([each[0] for each in heard], [each[1] for each in heard])

    def _fill(self, lane: _Lane) -> None:
        tuner, task = lane.tuner, lane.tuner.task
        tuner.slots = max(self._measurer.jobs.slots[tuner.machine], 1)
        while tuner.is_streaming or not lane.pending:
            self._tell(lane)
            wanted = min(lane.room(), tuner.slots - len(lane.pending))
            if wanted < 1 or not tuner.has_next() or not (batch := tuner.next_batch(wanted)):
                return
            for config in batch:
                if config.index in lane.known:
                    lane.unheard.append(lane.known.pop(config.index))
                    continue
                trial = MeasureInput(task.target, task, config)
                answer = self._measurer.submit(tuner.machine, trial, tuner.best_seconds)
                lane.pending[answer] = trial

    def _deliver(self, lane: _Lane, trial: MeasureInput, outcome: Outcome) -> None:
        tuner, result = lane.tuner, self._measurer.result(lane.tuner.machine, trial, outcome)
        lane.note(trial, result)
        lane.count += 1
        tuner.ttl = max(tuner.n_trial - lane.count, 0)
        lane.unheard.append((trial, result))
        lane.failures.update([result.message or f"error {result.error_no}"] * bool(result.error_no))
        if tuner.is_streaming:
            self._tell(lane)
        speeds = tuner.task.flop / max(result.seconds, 1e-12), tuner.best_flops
        now, best = (in_units(each, self._si_prefix) for each in speeds)
        line = "No: %d\t%sFLOPS: %.2f/%.2f\tresult: %s\t%s"
        logger.debug(line, lane.count, self._si_prefix, now, best, result, trial.config)
        for callback in self._callbacks:
            callback(tuner, [trial], [result])

    def _abandon(self, lane: _Lane, error: NoWorkersError) -> None:
        """The other kinds of machine go on."""
        if all(each.is_over for each in self._lanes if each is not lane):
            raise error
        lane.is_over = True
        self._withdraw(lane)
        warn(f"{error.message}, so its search ends after {lane.count} trials", hint=error.hint)

    @staticmethod
    def _withdraw(lane: _Lane) -> None:
        lane.tuner.withdraw([each.config for each in lane.pending.values()])
        for answer in lane.pending:
            answer.cancel()
        lane.pending = {}

    def _collect(self, awaited: Sequence[Future[Any]] = ()) -> None:
        """Wait for something to finish, and pass on what has."""
        is_ordered = self._measurer.jobs.keeps_order
        next_up = [x for lane in self._lanes for x in list(lane.pending)[: is_ordered or None]]
        futures.wait([*next_up, *awaited], 1, futures.FIRST_COMPLETED)
        self._measurer.pass_on_complaints()
        for lane in self._lanes:
            for answer in list(lane.pending):
                if not answer.done() and is_ordered:
                    break
                if answer.done() and isinstance(error := answer.exception(), NoWorkersError):
                    self._abandon(lane, error)
                    break
                if answer.done():
                    outcome = answer.result()
                    self._deliver(lane, lane.pending.pop(answer), outcome)

    def _wait_for(self, answers: Sequence[Future[Any]]) -> None:
        while awaited := [each for each in answers if not each.done()]:
            self._collect(awaited)

    def _drive(self) -> None:
        while True:
            for lane in self._lanes:
                try:
                    self._fill(lane)
                except NoWorkersError as error:
                    if not lane.is_over:
                        self._abandon(lane, error)
            if not any(lane.pending for lane in self._lanes):
                return
            self._collect()

    def _keep_finished(self) -> None:
        for lane in self._lanes:
            for answer in [x for x in lane.pending if x.done() and x.exception() is None]:
                self._deliver(lane, lane.pending.pop(answer), answer.result())

    def search(self, option: MeasureOption) -> None:
        logs = [each.open() for each in self._writers]
        listeners = [each for each in self._callbacks if isinstance(each, Listener)]
        with contextlib.ExitStack() as stack:
            self._measurer: Measurer = stack.enter_context(measuring(self._tuner.task, option))
            # The tuner that the user holds is for this machine, if the cluster has its like.
            here = machine_of(cpu())
            for machine in sorted(self._measurer.jobs.machines, key=lambda each: each != here):
                self._lanes.append(lane := self._lane(machine, logs))
                stack.callback(setattr, lane.tuner, "featurize", None)
                stack.callback(self._withdraw, lane)
            for each in listeners:
                each.begin([lane.tuner for lane in self._lanes])
                stack.callback(each.end)
            try:
                self._drive()
            except KeyboardInterrupt:
                self._keep_finished()
                raise
        for lane in self._lanes:
            if lane.failures and lane.tuner.best_config is None:
                message, count = lane.failures.most_common(1)[0]
                hint = "if the program itself rounds badly, give rtol= or reference="
                warn(
                    f"all {lane.failures.total()} candidates failed, {count} thus: {message}",
                    hint=hint if message.endswith("elements differ") else None,
                )
