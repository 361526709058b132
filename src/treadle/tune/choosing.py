"""Choosing the fastest logged trial that is still valid for its template."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from treadle.errors import TreadleError
from treadle.target import Target
from treadle.tune.config import ConfigEntity
from treadle.tune.entities import Entity
from treadle.tune.fingerprints import edition_of, fingerprint_of
from treadle.tune.knobs import Knob
from treadle.tune.plain import deserialize_args
from treadle.tune.space import ConfigSpace
from treadle.tune.staleness import Staleness, staleness_of
from treadle.tune.templates import Call, Template, template_named
from treadle.tune.trials import Record


class Choice(NamedTuple):
    record: Record
    config: ConfigEntity


class TrialGroup:
    """The successful trials of one workload on one machine, in the order of their log."""

    fastest: Record

    def __init__(self) -> None:
        self.records: list[Record] = []
        # Cached by template and edition, since choosing may run the template for every trial.
        self.winners: dict[tuple[Template, str], list[Record]] = {}

    def add(self, record: Record) -> None:
        if not self.records or record[1].seconds < self.fastest[1].seconds:
            self.fastest = record
        self.records.append(record)
        self.winners.clear()


class _NotOffered(BaseException):
    """A BaseException, so that no `except Exception` in a template catches it."""


class _Guarded(ConfigEntity):
    """A logged configuration. It stops the template at a knob that no longer offers its value."""

    def __init__(self, logged: ConfigEntity) -> None:
        super().__init__(logged.index, logged.code_hash, logged._entity_map)
        self.space: ConfigSpace | None = ConfigSpace()

    def _define(self, name: str, kind: type[Entity], make: Callable[[], Knob]) -> None:
        if self.space is not None:
            self.space._define(name, kind, make)
            if name not in self or self.space.space_map[name].position(self[name]) is None:
                raise _NotOffered
        super()._define(name, kind, make)

    def multi_filter(self, filter: Callable[[Mapping[str, Any]], Any]) -> None:
        if self.space is not None:
            self.space.multi_filter(filter)


class Chooser:
    """Runs a template on logged values, to see which are still right for it.

    `reason` says what was wrong with the first trial that it rejected.
    """

    def __init__(self, target: Any, workload: Any) -> None:
        self._call: Call | None = workload if isinstance(workload, Call) else None
        self._target: Target | None = None
        self.reason = ""
        if self._call is None:
            # A log may be read without its template, or name a target that Treadle lacks.
            with contextlib.suppress(TreadleError):
                self._target = Target(target or Target.current() or "llvm")
                self._call = Call(template_named(workload[0]), deserialize_args(workload[1:]))

    def _staleness(self, config: ConfigEntity, record: Record) -> Staleness:
        assert self._call is not None
        try:
            made = self._call.run(config)
        except Exception as error:
            self.reason = self.reason or f"it now raises {type(error).__name__} for those values"
            return Staleness.STALE
        if not config.valid():
            self.reason = self.reason or "it now declines those values"
            return Staleness.STALE
        logged = record[1].fingerprint
        declared = logged and fingerprint_of(made, self._call.args)
        if logged is None or declared is None:
            return Staleness.CURRENT
        staleness = staleness_of(logged, declared)
        if staleness is Staleness.STALE:
            self.reason = self.reason or "its formula has changed"
        return staleness

    def _if_unchanged(self, record: Record) -> Choice | None:
        """The fast path: one run shows that the template has not changed since this trial."""
        config = _Guarded(record[0].config)
        with contextlib.suppress(_NotOffered):
            staleness = self._staleness(config, record)
            space, config.space = config.space, None
            is_offered = space is not None and space.index_of(record[0].config) is not None
            if staleness is Staleness.CURRENT and is_offered:
                return Choice(record, config)
        self.reason = ""
        return None

    def _offered(self, space: ConfigSpace, records: Sequence[Record]) -> list[Choice]:
        """The trials whose values are still in the space. A new knob takes its first value."""
        choices = []
        for record in records:
            if (index := space.index_of(record[0].config, may_lack_knobs=True)) is not None:
                choices.append(Choice(record, space.get(index)))
            elif not self.reason:
                self.reason = space.why_absent(record[0].config)
        return choices

    def _by_search(self, space: ConfigSpace, records: Sequence[Record]) -> Choice | None:
        choices = self._offered(space, records)
        # As on resuming, trials with no fingerprint are stale if the first with one is stale.
        first = next((each for each in choices if each.record[1].fingerprint), None)
        if first is not None and self._staleness(first.config, first.record) is Staleness.STALE:
            choices = [each for each in choices if each.record[1].fingerprint]
        second_best = None
        for choice in sorted(choices, key=lambda each: each.record[1].seconds):
            staleness = self._staleness(choice.config, choice.record)
            is_whole = space.index_of(choice.record[0].config) is not None
            if staleness is Staleness.CURRENT and is_whole:
                return choice
            if staleness is not Staleness.STALE:
                second_best = second_best or choice
        return second_best

    def choose(self, group: TrialGroup) -> Choice | None:
        """The fastest that is current, or else the fastest whose formula and values still fit.

        Without a template that can be run, the fastest is taken on trust.
        """
        records, fastest = group.records, group.fastest
        if self._call is None:
            return Choice(fastest, fastest[0].config)
        is_mixed = fastest[1].fingerprint is None and any(x.fingerprint for _, x in records)
        with self._target or contextlib.nullcontext():
            if not is_mixed and (choice := self._if_unchanged(fastest)):
                return choice
            try:
                made = self._call.run(space := ConfigSpace())
            except Exception:
                if self._target is None:
                    raise
                # The log's form of the arguments has lost their types.
                return Choice(fastest, fastest[0].config)
            key = self._call.template, edition_of(space, fingerprint_of(made, self._call.args))
            choice = self._by_search(space, group.winners.get(key, records))
            group.winners[key] = [] if choice is None else [choice.record]
            return choice
