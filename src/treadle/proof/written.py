"""Prove that no element of a temporary is read before it is written."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from treadle.proof.algebra import Renaming, loop_symbol
from treadle.proof.budget import OutOfBudget
from treadle.proof.inverse import guess_iteration
from treadle.proof.layout import Places
from treadle.proof.meaning import Loop
from treadle.proof.model import Access
from treadle.proof.order import comes_before, common_loops
from treadle.proof.prover import Cover, Doubt, Fault, Finding, Prover
from treadle.proof.report import Kind, Obligation
from treadle.proof.results import Failure, Result, describe, escapes
from treadle.proof.terms import (
    FALSE,
    Fidelity,
    Form,
    Formula,
    every,
    fidelity_of,
    is_zero,
    loop_vars_in,
)
from treadle.proof.witness import Run


class Allocation:
    """`places` has the accesses to one allocation, in the order of the text."""

    def __init__(self, places: Places, prover: Prover) -> None:
        self._places, self._prover = dict(places), prover
        made = {(each.time, each.facts, places[each]) for each in places if each.reads}
        # An update is never the first store, unless its own read is at fault.
        self._stores = [
            each
            for each in places
            if not each.reads and not each.is_opaque
            if (each.time - 1, each.facts, places[each]) not in made
        ]
        self._by_place: dict[tuple[Form, ...], list[Access]] = defaultdict(list)
        for each in self._stores:
            self._by_place[places[each]].append(each)
        self._opaque = next((each for each in places if each.is_opaque and each.writes), None)
        self._is_full: dict[object, bool] = {}
        first = next(iter(places))
        is_by_dimensions = len(places[first]) == len(first.buffer.shape) != 1
        shape = first.buffer.shape if is_by_dimensions else [first.buffer.element_count]
        self._shape = [prover.model.outside.number(size) for size in shape]

    def prove(self) -> list[Result]:
        return [self._result(each) for each in list(self._places) if each.reads]

    def _result(self, read: Access) -> Result:
        kind, prover = Kind.INITIALISATION, self._prover
        obligation = Obligation(kind, read.source, lambda: f"{describe(read)} finds a value")
        result = Result(obligation, [read])
        about: list[Form | Formula] = [*read.facts, *read.index]
        result.obligation.depends_on_data = fidelity_of(about) is Fidelity.DATA
        finding: Finding = escapes(read)
        if not read.is_opaque:
            finding = prover.within_budget(lambda: self._find(read), about)
        if finding is not None and self._opaque is not None:
            finding = escapes(self._opaque)
        if isinstance(finding, Doubt):
            result.doubt(finding)
        elif isinstance(finding, Fault):
            reason = f"{describe(read)} comes before anything is stored there"
            failure = Failure(finding, reason, lambda at: Run(prover.model, at).witness(read))
            result.failures.append(failure)
        return result

    def _find(self, read: Access) -> Finding:
        prover, facts = self._prover, self._facts(read)
        tried = prover.open_covers(facts, self._earlier(read))
        if tried is None or self._finds_all(read):
            return None
        assert read.home is not None
        carried = [
            self._cover(store, read, carrying)
            for store in self._stores
            for common in [common_loops(store, read)[read.home.depth :]]
            if (carrying := [loop for loop in common if loop.thread is None and loop.stmt])
        ]
        more = prover.open_covers(facts, carried)
        return None if more is None else prover.settle(facts, tried + more, read.index)

    def _facts(self, read: Access) -> list[Formula]:
        """That it is in bounds is an obligation of its own."""
        at_least = self._prover.algebra.at_least
        pairs = zip(self._places[read], self._shape, strict=True)
        inside = [e for at, size in pairs for e in (at_least(at), at_least(size - 1, at))]
        return [*read.facts, *inside]

    def _earlier(self, read: Access) -> Iterator[Cover]:
        """The stores ahead of it in the same iteration. The likeliest come first."""
        alike = self._by_place.get(self._places[read], [])
        for store in itertools.chain(alike, (each for each in self._stores if each not in alike)):
            if store.time < read.time:
                yield self._cover(store, read, [])

    def _finds_all(self, read: Access) -> bool:
        """Whether the whole buffer is written by then, which settles many reads at once."""
        earlier = [each for each in self._stores if each.time < read.time]
        if not earlier:
            return False
        loops = read.loops[: max(len(common_loops(each, read)) for each in earlier)]
        outer = frozenset(loop.var for loop in loops)
        facts = tuple(
            fact
            for fact in read.facts
            if loop_vars_in([fact]) <= outer and any(fact in each.facts for each in earlier)
        )
        key = len(earlier), loops, facts
        if key not in self._is_full:
            ends = [size.limits[1] - 1 for size in self._shape]
            element = tuple(Form.of(loop_symbol("element", e)) if e > 0 else Form() for e in ends)
            anywhere = replace(read, loops=loops, facts=facts)
            self._places[anywhere], self._is_full[key] = element, False
            with contextlib.suppress(OutOfBudget):
                self._is_full[key] = not self._prover.find(
                    self._facts(anywhere), self._earlier(anywhere)
                )
            self._prover.budget.renew()
        return self._is_full[key]

    def _cover(self, store: Access, read: Access, carrying: Sequence[Loop]) -> Cover:
        """That `store` wrote the element in this iteration, or an earlier one of `carrying`."""
        assert read.home is not None
        algebra, element = self._prover.algebra, self._places[read]
        common = common_loops(store, read)
        # Whether another thread's store is sure to come first is a question of races.
        threads = [loop for loop in read.concurrent if loop.thread and loop in common]
        twins = self._prover.twins([*threads, *carrying])
        renamed = Renaming(algebra, twins)
        index = [renamed.form(each) for each in self._places[store]]
        parts = [is_zero(a - b) for a, b in zip(index, element, strict=True)]
        if FALSE in parts:
            return Cover(FALSE, frozenset())
        parts += [renamed.formula(fact) for fact in store.facts]
        if carrying:
            parts.append(comes_before(store, twins, read, {}))
        same_thread = {twin.symbols[0]: Form.of(var) for var, twin in twins.items()}
        # A stage's initial store has loops like those of its update.
        by_name = {loop.var.name: Form.of(loop.var) for loop in read.loops}
        own = [loop.var for loop in store.loops[len(common) :]]
        alike = same_thread | {var: by_name.get(var.name, Form()) for var in own}
        guesses = [guess_iteration(index, element, alike, same_thread, algebra)]
        if not carrying and alike not in guesses and all(var.name in by_name for var in own):
            guesses.insert(0, alike)
        return Cover(every(parts), frozenset(alike), guesses)
