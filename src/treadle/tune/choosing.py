"""Choosing the fastest of some trials that still suits their template."""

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
from treadle.tune.standing import Standing, standing_of
from treadle.tune.templates import Call, Template, template_named
from treadle.tune.trials import Record


class Choice(NamedTuple):
    record: Record
    config: ConfigEntity


class Rivals:
    """The sound trials of one workload on one machine, in the order of their log."""

    fastest: Record

    def __init__(self) -> None:
        self.records: list[Record] = []
        # By template and edition. A search may run the template for every trial, so it is kept.
        self.winners: dict[tuple[Template, str], list[Record]] = {}

    def add(self, record: Record) -> None:
        if not self.records or record[1].seconds < self.fastest[1].seconds:
            self.fastest = record
        self.records.append(record)
        self.winners.clear()


class _NotOffered(BaseException):
    """No handler in a template is to catch it."""


class _Guarded(ConfigEntity):
    """Logged values, which stop the template before it reads one that it does not offer."""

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

    `reason` says what was wrong with the first trial that it turned down.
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

    def _standing(self, config: ConfigEntity, record: Record) -> Standing:
        assert self._call is not None
        try:
            made = self._call.run(config)
        except Exception as error:
            self.reason = self.reason or f"it now raises {type(error).__name__} for those values"
            return Standing.STALE
        if not config.valid():
            self.reason = self.reason or "it now declines those values"
            return Standing.STALE
        logged = record[1].fingerprint
        declared = logged and fingerprint_of(made, self._call.args)
        if logged is None or declared is None:
            return Standing.CURRENT
        standing = standing_of(logged, declared)
        if standing is Standing.STALE:
            self.reason = self.reason or "its formula is another"
        return standing

    def _at_once(self, record: Record) -> Choice | None:
        """For a template that is as it was, this one run is all that is needed."""
        config = _Guarded(record[0].config)
        with contextlib.suppress(_NotOffered):
            standing = self._standing(config, record)
            space, config.space = config.space, None
            is_offered = space is not None and space.index_of(record[0].config) is not None
            if standing is Standing.CURRENT and is_offered:
                return Choice(record, config)
        self.reason = ""
        return None

    def _offered(self, space: ConfigSpace, records: Sequence[Record]) -> list[Choice]:
        """A knob that is new takes its first value."""
        choices = []
        for record in records:
            if (index := space.index_of(record[0].config, may_lack_knobs=True)) is not None:
                choices.append(Choice(record, space.get(index)))
            elif not self.reason:
                self.reason = space.objection_to(record[0].config)
        return choices

    def _by_search(self, space: ConfigSpace, records: Sequence[Record]) -> Choice | None:
        choices = self._offered(space, records)
        # As when a search resumes, trials without a fingerprint go with the first that has one.
        first = next((each for each in choices if each.record[1].fingerprint), None)
        if first is not None and self._standing(first.config, first.record) is Standing.STALE:
            choices = [each for each in choices if each.record[1].fingerprint]
        second_best = None
        for choice in sorted(choices, key=lambda each: each.record[1].seconds):
            standing = self._standing(choice.config, choice.record)
            is_whole = space.index_of(choice.record[0].config) is not None
            if standing is Standing.CURRENT and is_whole:
                return choice
            if standing is not Standing.STALE:
                second_best = second_best or choice
        return second_best

    def choose(self, rivals: Rivals) -> Choice | None:
        """The fastest that is current, or else the fastest whose formula and values still fit.

        Without a template that can be run, the fastest is taken on trust.
        """
        records, fastest = rivals.records, rivals.fastest
        if self._call is None:
            return Choice(fastest, fastest[0].config)
        is_mixed = fastest[1].fingerprint is None and any(x.fingerprint for _, x in records)
        with self._target or contextlib.nullcontext():
            if not is_mixed and (choice := self._at_once(fastest)):
                return choice
            try:
                made = self._call.run(space := ConfigSpace())
            except Exception:
                if self._target is None:
                    raise
                # The log's form of the arguments has lost their types.
                return Choice(fastest, fastest[0].config)
            key = self._call.template, edition_of(space, fingerprint_of(made, self._call.args))
            choice = self._by_search(space, rivals.winners.get(key, records))
            rivals.winners[key] = [] if choice is None else [choice.record]
            return choice
