"""Report each guard and barrier: why it is there, and what the passes did with it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from treadle.explanation.owners import Site
from treadle.explanation.reports import GuardReport
from treadle.explanation.study import Study
from treadle.ir.expr import IntImm
from treadle.ir.stmt import Barrier, For, If, Store
from treadle.lowering.stages import LoweredStage
from treadle.passes.reasons import Reason

_BY_HAND = "it is written by hand"


def _key(site: Site) -> Hashable:
    """The same for every copy that the passes make of one guard."""
    assert isinstance(site.stmt, If)
    reason = site.stmt.reason
    is_of_a_stage = isinstance(reason, Reason) and isinstance(reason.subject, LoweredStage)
    return id(reason) if is_of_a_stage else (str(reason), site.owner)


def _guards(sites: Iterable[Site]) -> list[Site]:
    return [site for site in sites if isinstance(site.stmt, If)]


def _around_every_store(sites: Iterable[Site]) -> set[Hashable]:
    """The guards that some statement never runs without."""
    around: dict[Site | None, frozenset[Hashable]] = {None: frozenset()}
    always: dict[Hashable, frozenset[Hashable]] = {}
    for site in sites:
        keys = around[site] = around[site.parent]
        if isinstance(site.stmt, If):
            around[site] = keys | {_key(site)}
        elif isinstance(site.stmt, Store):
            statement = site.stmt.buffer, site.stmt.value.has_loads
            always[statement] = always.get(statement, keys) & keys
    return set().union(*always.values())


class GuardReporter:
    def __init__(self, study: Study) -> None:
        self._study, self._words = study, study.words
        self._fates: dict[Hashable, str] = {}
        self.guards = defaultdict[LoweredStage | None, dict[tuple[str, str], GuardReport]](dict)
        self.barriers: dict[LoweredStage | None, dict[str, None]] = defaultdict(dict)
        added = self._follow_the_passes()
        for site in _guards(study.sites):
            self._add(site, self._fates.get(_key(site), ""))
        for site in added:
            self._add(site, f"added for {study.target}")
        for site in study.sites if study.trace.refusal else study.final_sites:
            if isinstance(site.stmt, Barrier):
                self._add_barrier(site, site.stmt)

    def _follow_the_passes(self) -> list[Site]:
        """Record each guard's fate. Returns those that the passes add and keep, as first added."""
        study, before, body = self._study, self._study.sites, self._study.function.body
        own = {_key(site) for site in _guards(before)}
        present, added = own, dict[Hashable, Site]()
        for title, function in study.trace.steps:
            if function.body is body:
                continue
            body, after = function.body, list(study.owners.sites(function.body))
            found = {_key(site): site for site in reversed(_guards(after))}
            if title.startswith("partitioning"):
                for key in _around_every_store(before) - _around_every_store(after):
                    self._fates[key] = "full tiles run without it"
            for key in present - found.keys():
                self._fates[key] = _removal(title)
            added = {key: found[key] for key in reversed(found) if key not in own} | added
            before, present = after, set(found)
        return [site for key, site in added.items() if key in present]

    def _add(self, site: Site, fate: str) -> None:
        assert isinstance(site.stmt, If)
        condition, reason = self._words.text(site.stmt.condition), str(site.stmt.reason)
        # Hand-written guards have nothing to tell them apart by, once passes have changed them.
        report = GuardReport(condition, reason or _BY_HAND, fate if reason else "")
        self.guards[site.owner].setdefault((condition, reason), report)

    def _add_barrier(self, site: Site, barrier: Barrier) -> None:
        loops = [each.stmt for each in site.path() if isinstance(each.stmt, For)]
        names = [
            self._words.loop(loop.var)
            for loop in loops
            if loop.thread is None
            and not (isinstance(loop.extent, IntImm) and loop.extent.value < 2)
        ]
        place = f"in each iteration of {names[-1]}" if names else "once"
        subject = barrier.reason.subject if isinstance(barrier.reason, Reason) else None
        things = subject if isinstance(subject, frozenset) else [subject]
        for owner in {self._study.owners.of(each) or site.owner for each in things}:
            self.barriers[owner][f"{place}: {barrier.reason or _BY_HAND}"] = None


def _removal(title: str) -> str:
    if title.startswith("partitioning"):
        return "never evaluated: the edge gets loops of its own"
    if title.startswith("trimming"):
        return "never evaluated: it becomes a loop bound"
    return f"never evaluated: it is removed by {title}"
