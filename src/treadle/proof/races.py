"""No two threads, or steps of a parallel loop, touch one element unless both only read it.

A barrier between them excuses it, and so do atomics, and stores of the same value.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from treadle.ir.expr import Load
from treadle.ir.stmt import Barrier, Store
from treadle.proof.algebra import Renaming
from treadle.proof.layout import Places
from treadle.proof.meaning import Loop
from treadle.proof.model import Access, Event, Wait
from treadle.proof.order import Steps, comes_before, common_loops, step_of
from treadle.proof.prover import OVER_BUDGET, Cover, Doubt, Fault, Finding, Prover
from treadle.proof.report import Kind, Obligation, Witness
from treadle.proof.results import Failure, Result, lent, spelt
from treadle.proof.terms import (
    FALSE,
    Fidelity,
    Form,
    Formula,
    Known,
    Point,
    Symbol,
    every,
    fidelity_of,
    is_zero,
    negated,
    not_negative,
    some,
)
from treadle.proof.witness import Run

# Races on one buffer that are followed up.
_MOST_FAULTS = 16


def prove_race_free(places: Places, rivals: Sequence[Loop], prover: Prover) -> Result:
    """`places` has the accesses that `rivals` make to one buffer, of which some write."""
    first = next(iter(places))
    who = f"threads of {first.kernel.stage}" if first.kernel else f"steps of {rivals[0].step.name}"
    claim = f"no two {who} race on {first.buffer.name}"
    source = next(each.source for each in places if each.writes)
    result = Result(Obligation(Kind.RACES, source, lambda: claim), list(places), rivals=rivals)
    mentioned = [thing for each in places for thing in (*each.facts, *each.index)]
    result.obligation.depends_on_data = fidelity_of(mentioned) is Fidelity.DATA
    _Search(places, rivals, prover, result, who).run()
    return result


@dataclass(frozen=True)
class _Meeting:
    """Two accesses to one element, where `second` has the steps `twins`."""

    first: Access
    second: Access
    twins: dict[Symbol, Form]
    facts: list[Formula]
    may_be_parted: bool


class _Search:
    def __init__(
        self, places: Places, rivals: Sequence[Loop], prover: Prover, result: Result, who: str
    ) -> None:
        self._places, self._rivals, self._prover = places, rivals, prover
        self._result, self._who = result, who
        kernel = next(iter(places)).kernel
        waits = kernel.waits if kernel else []
        self._barriers = [each for each in waits if isinstance(each.stmt, Barrier)]
        self._sure: dict[Access, list[Wait]] = {}
        self._waiting = {loop for each in self._barriers for loop in each.loops}

    def _distinct(self) -> list[Access]:
        times = [each.time for each in self._barriers]
        found: dict[object, Access] = {}
        for each in self._places:
            phase = bisect.bisect(times, each.time)
            kind = each.reads, each.writes, each.call is None
            stmt = each.stmt if each.writes else None
            found.setdefault((each.loops, each.facts, self._places[each], phase, kind, stmt), each)
        return list(found.values())

    def run(self) -> None:
        accesses, result = self._distinct(), self._result
        writers = [each for each in accesses if each.writes]
        pairs = (
            (writer, other) if writer.time <= other.time else (other, writer)
            for at, writer in enumerate(writers)
            for other in (*writers[at:], *(each for each in accesses if not each.writes))
            if not (writer.is_atomic and other.is_atomic)
        )
        for first, second in pairs:
            if first.is_blind or second.is_blind:
                result.doubt(lent(first if first.is_blind else second))
                continue
            about: list[Form | Formula] = [*first.facts, *first.index, *second.facts, *second.index]
            doubt = self._prover.within_budget(partial(self._pair, first, second), about)
            if isinstance(doubt, Doubt):
                result.doubt(doubt)
            if len(result.failures) > _MOST_FAULTS or self._prover.budget.is_spent:
                if next(pairs, None) is not None:
                    result.doubt(OVER_BUDGET)
                return

    def _pair(self, first: Access, second: Access) -> Doubt | None:
        """Faults go to the result."""
        self._prover.budget.spend()
        doubts = [self._judged(meeting) for meeting in self._meetings(first, second)]
        return next(filter(None, doubts), None)

    def _meetings(self, first: Access, second: Access) -> Iterator[_Meeting]:
        """`first` is not later in the text."""
        threads = [loop for loop in self._rivals if loop.is_within_block]
        if not self._barriers:
            yield self._meeting(first, second, self._rivals, [])
            return
        if blocks := [loop for loop in self._rivals if loop not in threads]:
            yield self._meeting(first, second, blocks, [])
        if not threads:
            return
        passed = {each: self._sure_barriers(each) for each in (first, second)}
        timed = self._timed(first, second)
        if not any(first.time < e.time < second.time for each in passed.values() for e in each):
            yield self._meeting(first, second, threads, timed, may_be_parted=True)
        for depth, loop in enumerate(timed):
            for a, b in dict.fromkeys([(first, second), (second, first)]):
                after = [each for each in passed[a] if each.time > a.time]
                before = [each for each in passed[b] if each.time < b.time]
                if not any(loop in each.loops for each in after + before):
                    yield self._meeting(a, b, threads, timed[:depth], loop, may_be_parted=True)

    def _timed(self, first: Access, second: Access) -> list[Loop]:
        """The kernel's loops around both that hold a barrier, and so keep threads in step."""
        common = common_loops(first, second)
        inside = common[common.index(self._rivals[-1]) + 1 :]
        return [each for each in inside if each in self._waiting]

    def _sure_barriers(self, access: Access) -> list[Wait]:
        """Those that a thread which makes `access` is sure to reach in the same steps."""
        if access not in self._sure:
            known = Known(access.facts)
            self._sure[access] = [e for e in self._barriers if all(map(known.implies, e.facts))]
        return self._sure[access]

    def _meeting(
        self,
        first: Access,
        second: Access,
        apart: Sequence[Loop],
        together: Sequence[Loop],
        later: Loop | None = None,
        may_be_parted: bool = False,
    ) -> _Meeting:
        """They differ in one of `apart`, and agree outside those and in `together`."""
        inside = second.loops[second.loops.index(apart[0]) :]
        twins = self._prover.twins(loop for loop in inside if loop not in together)
        renamed = Renaming(self._prover.algebra, twins)
        pairs = zip(self._places[first], self._places[second], strict=True)
        facts = [is_zero(a - renamed.form(b)) for a, b in pairs]
        gaps = [twins[loop.step] - Form.of(loop.step) for loop in apart]
        if first is second and later is None:
            facts.append(some(not_negative(gap - 1) for gap in gaps))
        else:
            facts.append(some(negated(is_zero(gap)) for gap in gaps))
        if later is not None:
            facts.append(not_negative(twins[later.step] - Form.of(later.step) - 1))
        facts += [*first.facts, *map(renamed.formula, second.facts)]
        return _Meeting(first, second, twins, facts, may_be_parted)

    def _partings(self, meeting: _Meeting) -> Iterator[Cover]:
        first, second, twins = meeting.first, meeting.second, meeting.twins
        for barrier in sorted(self._barriers, key=lambda each: each.time < first.time):
            start = barrier.loops.index(next(e for e in self._rivals if e.is_within_block))
            own = self._prover.twins(barrier.loops[start:])
            renamed = Renaming(self._prover.algebra, own)
            between = [
                comes_before(first, {}, barrier, own),
                comes_before(barrier, own, second, twins),
            ]
            if FALSE not in between:
                guesses = [_beside(barrier, own, *each) for each in ((first, {}), (second, twins))]
                formula = every([*between, *map(renamed.formula, barrier.facts)])
                yield Cover(formula, frozenset(guesses[0]), guesses)

    def _judged(self, meeting: _Meeting) -> Doubt | None:
        prover, first, second = self._prover, meeting.first, meeting.second

        def find(*more: Formula) -> Finding:
            covers = self._partings(meeting) if meeting.may_be_parted else ()
            return prover.find([*meeting.facts, *more], covers, first.index)

        finding = find() if prover.is_possible(meeting.facts) else None
        if finding is not None and not (first.reads or second.reads):
            finding = self._differing_stores(meeting, finding, find)
        if not isinstance(finding, Fault):
            return finding

        def witness(point: Point) -> Witness:
            run = Run(prover.model, point)
            return run.witness(first, run.steps(second.loops, meeting.twins))

        other = "itself" if first is second else spelt(second)
        reason = f"two {self._who} race: {spelt(first)} meets {other}"
        if meeting.may_be_parted and first.stmt is not second.stmt:
            reason += ", with no barrier between"
        self._result.failures.append(Failure(finding, reason, witness))
        return None

    def _differing_stores(
        self, meeting: _Meeting, finding: Finding, find: Callable[[Formula], Finding]
    ) -> Finding:
        """Two stores race only in a run where their values are seen to differ."""
        first, second = meeting.first, meeting.second
        unsure = Doubt("two threads store to one element, and their values may differ")
        if not isinstance(first.stmt, Store) or not isinstance(second.stmt, Store):
            return unsure
        if first.call is not None or second.call is not None:
            return unsure
        renamed = Renaming(self._prover.algebra, meeting.twins)
        one = first.meaning.number(first.stmt.value)
        other = renamed.form(second.meaning.number(second.stmt.value))
        differ = negated(_Likeness().of(one, other))
        if (narrower := find(differ)) is None or isinstance(finding, Doubt):
            return narrower and finding
        fault = narrower if isinstance(narrower, Fault) else finding
        assert isinstance(fault, Fault)
        if fault.is_exact and not (fidelity_of([one, other]) and _mention_sizes([one, other])):
            point = fault.region.least_point(self._prover.model.wishes)
            run = Run(self._prover.model, point, invents_data=True)
            values = run.value(one), run.value(other)
            if None not in values and values[0] != values[1]:
                return fault
        return Doubt(unsure.reason, fidelity_of([one, other]) is Fidelity.DATA)


def _mention_sizes(values: Sequence[Form]) -> bool:
    """Then they may differ in one run, and agree at other sizes."""
    seen: set[Symbol] = set()
    pending = [symbol for value in values for symbol in value.symbols]
    while pending:
        if (symbol := pending.pop()) not in seen and not isinstance(symbol.origin, Load):
            seen.add(symbol)
            pending += [each for part in symbol.parts for each in part.symbols]
    return any(each.recipe is None and not each.steps for each in seen)


def _beside(barrier: Wait, own: Steps, event: Event, steps: Steps) -> dict[Symbol, Form]:
    """The barrier's steps where they are those of `event`, and its first in other loops."""
    return {
        own[loop.step].symbols[0]: step_of(loop, steps) if loop in event.loops else Form()
        for loop in barrier.loops
        if loop.step in own
    }


class _Likeness:
    """Conditions under which two values are the same: they are made alike from the same parts."""

    def __init__(self) -> None:
        self._known: dict[tuple[Symbol, Symbol], Formula] = {}

    def of(self, a: Form, b: Form) -> Formula:
        is_alike = [scale for _, scale in a.terms] == [scale for _, scale in b.terms]
        if fidelity_of([a, b]) <= Fidelity.SIZED or not is_alike or a.constant != b.constant:
            return is_zero(a - b)
        parts = [self._symbols(x, y) for x, y in zip(a.symbols, b.symbols, strict=True)]
        return every(parts)

    def _symbols(self, a: Symbol, b: Symbol) -> Formula:
        if a.recipe is None or a.recipe != b.recipe or len(a.parts) != len(b.parts) or a is b:
            return is_zero(Form.of(a) - Form.of(b))
        if (a, b) not in self._known:
            parts: list[Formula] = []
            for x, y in zip(a.parts, b.parts, strict=True):
                if isinstance(x, Form) and isinstance(y, Form):
                    parts.append(self.of(x, y))
                elif not isinstance(x, Form) and not isinstance(y, Form) and x != y:
                    parts.append(some([every([x, y]), every([negated(x), negated(y)])]))
            self._known[a, b] = every(parts)
        return self._known[a, b]
