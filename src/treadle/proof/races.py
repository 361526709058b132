"""Prove that no two threads or parallel iterations access one element, unless both only read it.

It is no race if a barrier separates them, if both are atomic, or if both store the same value.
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
from treadle.proof.model import Access, Event, Sync
from treadle.proof.order import Iteration, comes_before, common_loops, value_of
from treadle.proof.prover import OVER_BUDGET, Cover, Doubt, Fault, Finding, Prover
from treadle.proof.report import Kind, Obligation, Witness
from treadle.proof.results import Failure, Result, describe, escapes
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


def prove_race_free(places: Places, concurrent: Sequence[Loop], prover: Prover) -> Result:
    """`places` has the accesses that `concurrent` make to one buffer, of which some write."""
    first = next(iter(places))
    kernel, loop = first.kernel, concurrent[0]
    who = f"threads of {kernel.stage}" if kernel else f"iterations of {loop.var.name}"
    claim = f"no two {who} race on {first.buffer.name}"
    source = next(each.source for each in places if each.writes)
    obligation = Obligation(Kind.RACES, source, lambda: claim)
    result = Result(obligation, list(places), concurrent=concurrent)
    mentioned = [thing for each in places for thing in (*each.facts, *each.index)]
    result.obligation.depends_on_data = fidelity_of(mentioned) is Fidelity.DATA
    _Search(places, concurrent, prover, result, who).run()
    return result


@dataclass(frozen=True)
class _Conflict:
    """Two accesses to one element, where `second` is in the iteration `twins`."""

    first: Access
    second: Access
    twins: dict[Symbol, Form]
    facts: list[Formula]
    may_sync: bool


class _Search:
    def __init__(
        self, places: Places, concurrent: Sequence[Loop], prover: Prover, result: Result, who: str
    ) -> None:
        self._places, self._concurrent, self._prover = places, concurrent, prover
        self._result, self._who = result, who
        kernel = next(iter(places)).kernel
        syncs = kernel.syncs if kernel else []
        self._barriers = [each for each in syncs if isinstance(each.stmt, Barrier)]
        self._sure: dict[Access, list[Sync]] = {}
        self._with_barriers = {loop for each in self._barriers for loop in each.loops}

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
            if first.is_opaque or second.is_opaque:
                result.doubt(escapes(first if first.is_opaque else second))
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
        doubts = [self._judged(conflict) for conflict in self._conflicts(first, second)]
        return next(filter(None, doubts), None)

    def _conflicts(self, first: Access, second: Access) -> Iterator[_Conflict]:
        """`first` is not later in the text."""
        threads = [loop for loop in self._concurrent if loop.is_within_block]
        if not self._barriers:
            yield self._conflict(first, second, self._concurrent, [])
            return
        if blocks := [loop for loop in self._concurrent if loop not in threads]:
            yield self._conflict(first, second, blocks, [])
        if not threads:
            return
        passed = {each: self._sure_barriers(each) for each in (first, second)}
        lockstep = self._lockstep_loops(first, second)
        if not any(first.time < e.time < second.time for each in passed.values() for e in each):
            yield self._conflict(first, second, threads, lockstep, may_sync=True)
        for depth, loop in enumerate(lockstep):
            for a, b in dict.fromkeys([(first, second), (second, first)]):
                after = [each for each in passed[a] if each.time > a.time]
                before = [each for each in passed[b] if each.time < b.time]
                if not any(loop in each.loops for each in after + before):
                    yield self._conflict(a, b, threads, lockstep[:depth], loop, may_sync=True)

    def _lockstep_loops(self, first: Access, second: Access) -> list[Loop]:
        """The kernel's loops around both that hold a barrier, and so run in lockstep."""
        common = common_loops(first, second)
        inside = common[common.index(self._concurrent[-1]) + 1 :]
        return [each for each in inside if each in self._with_barriers]

    def _sure_barriers(self, access: Access) -> list[Sync]:
        """Those that a thread which makes `access` is sure to reach in the same iteration."""
        if access not in self._sure:
            known = Known(access.facts)
            self._sure[access] = [e for e in self._barriers if all(map(known.implies, e.facts))]
        return self._sure[access]

    def _conflict(
        self,
        first: Access,
        second: Access,
        apart: Sequence[Loop],
        together: Sequence[Loop],
        later: Loop | None = None,
        may_sync: bool = False,
    ) -> _Conflict:
        """They differ in one of `apart`, and agree outside those and in `together`."""
        inside = second.loops[second.loops.index(apart[0]) :]
        twins = self._prover.twins(loop for loop in inside if loop not in together)
        renamed = Renaming(self._prover.algebra, twins)
        pairs = zip(self._places[first], self._places[second], strict=True)
        facts = [is_zero(a - renamed.form(b)) for a, b in pairs]
        gaps = [twins[loop.var] - Form.of(loop.var) for loop in apart]
        if first is second and later is None:
            facts.append(some(not_negative(gap - 1) for gap in gaps))
        else:
            facts.append(some(negated(is_zero(gap)) for gap in gaps))
        if later is not None:
            facts.append(not_negative(twins[later.var] - Form.of(later.var) - 1))
        facts += [*first.facts, *map(renamed.formula, second.facts)]
        return _Conflict(first, second, twins, facts, may_sync)

    def _separating_barriers(self, conflict: _Conflict) -> Iterator[Cover]:
        first, second, twins = conflict.first, conflict.second, conflict.twins
        for barrier in sorted(self._barriers, key=lambda each: each.time < first.time):
            start = barrier.loops.index(next(e for e in self._concurrent if e.is_within_block))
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

    def _judged(self, conflict: _Conflict) -> Doubt | None:
        prover, first, second = self._prover, conflict.first, conflict.second

        def find(*more: Formula) -> Finding:
            covers = self._separating_barriers(conflict) if conflict.may_sync else ()
            return prover.find([*conflict.facts, *more], covers, first.index)

        finding = find() if prover.is_possible(conflict.facts) else None
        if finding is not None and not (first.reads or second.reads):
            finding = self._differing_stores(conflict, finding, find)
        if not isinstance(finding, Fault):
            return finding

        def witness(point: Point) -> Witness:
            run = Run(prover.model, point)
            return run.witness(first, run.loop_values(second.loops, conflict.twins))

        other = "itself" if first is second else describe(second)
        reason = f"two {self._who} race: {describe(first)} conflicts with {other}"
        if conflict.may_sync and first.stmt is not second.stmt:
            reason += ", with no barrier between"
        self._result.failures.append(Failure(finding, reason, witness))
        return None

    def _differing_stores(
        self, conflict: _Conflict, finding: Finding, find: Callable[[Formula], Finding]
    ) -> Finding:
        """Two stores race only in a run where their values are seen to differ."""
        first, second = conflict.first, conflict.second
        unsure = Doubt("two threads store to one element, and their values may differ")
        if not isinstance(first.stmt, Store) or not isinstance(second.stmt, Store):
            return unsure
        if first.call is not None or second.call is not None:
            return unsure
        renamed = Renaming(self._prover.algebra, conflict.twins)
        one = first.meaning.number(first.stmt.value)
        other = renamed.form(second.meaning.number(second.stmt.value))
        differ = negated(_Congruence().of(one, other))
        if (narrower := find(differ)) is None or isinstance(finding, Doubt):
            return narrower and finding
        fault = narrower if isinstance(narrower, Fault) else finding
        assert isinstance(fault, Fault)
        if fault.is_exact and not (fidelity_of([one, other]) and _mention_sizes([one, other])):
            point = fault.region.least_point(self._prover.model.nonempty)
            run = Run(self._prover.model, point, invents_data=True)
            values = run.value(one), run.value(other)
            if None not in values and values[0] != values[1]:
                return fault
        return Doubt(unsure.reason, fidelity_of([one, other]) is Fidelity.DATA)


def _mention_sizes(values: Sequence[Form]) -> bool:
    """Values that mention sizes may differ in one run, and agree at other sizes."""
    seen: set[Symbol] = set()
    pending = [symbol for value in values for symbol in value.symbols]
    while pending:
        if (symbol := pending.pop()) not in seen and not isinstance(symbol.origin, Load):
            seen.add(symbol)
            pending += [each for part in symbol.parts for each in part.symbols]
    return any(each.recipe is None and not each.loop_vars for each in seen)


def _beside(barrier: Sync, own: Iteration, event: Event, values: Iteration) -> dict[Symbol, Form]:
    """Guess that the barrier is in the iteration of `event`, and in the first of other loops."""
    return {
        own[loop.var].symbols[0]: value_of(loop, values) if loop in event.loops else Form()
        for loop in barrier.loops
        if loop.var in own
    }


class _Congruence:
    """Conditions under which two values are the same: they apply one function to equal parts."""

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
