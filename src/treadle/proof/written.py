"""No element of a temporary is read before it is written."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from treadle.ir.memory import Sharing
from treadle.proof.algebra import Renaming
from treadle.proof.inverse import guess_steps
from treadle.proof.meaning import Loop
from treadle.proof.model import Access
from treadle.proof.order import comes_before, common_loops
from treadle.proof.prover import Cover, Doubt, Fault, Prover
from treadle.proof.report import Kind, Obligation
from treadle.proof.results import Failure, Result, lent, spelt
from treadle.proof.terms import Fidelity, Form, Formula, every, fidelity_of, is_zero
from treadle.proof.witness import Run

Places = Mapping[Access, tuple[Form, ...]]


def prove_written(places: Places, prover: Prover) -> list[Result]:
    """`places` has the accesses to one allocation, in the order of the text."""
    made = {(each.time, each.facts, places[each]) for each in places if each.reads}
    # An update is never the first store, unless its own read is at fault.
    stores = [
        each
        for each in places
        if not each.reads and not each.is_blind
        if (each.time - 1, each.facts, places[each]) not in made
    ]
    by_place: dict[tuple[Form, ...], list[Access]] = defaultdict(list)
    for each in stores:
        by_place[places[each]].append(each)
    blind = next((each for each in places if each.is_blind and each.writes), None)
    reads = [each for each in places if each.reads]
    return [_read(each, by_place[places[each]], stores, blind, places, prover) for each in reads]


def _read(
    read: Access,
    alike: Sequence[Access],
    stores: Sequence[Access],
    blind: Access | None,
    places: Places,
    prover: Prover,
) -> Result:
    def claim() -> str:
        return f"{spelt(read)} finds a value"

    result = Result(Obligation(Kind.INITIALISATION, read.source, claim), [read])
    result.obligation.depends_on_data = fidelity_of([*read.facts, *read.index]) is Fidelity.DATA
    if read.is_blind:
        result.doubt(lent(read))
        return result

    def covers() -> Iterator[Cover]:
        earlier = (each for group in (alike, stores) for each in group if each.time < read.time)
        seen: set[Access] = set()
        for store in earlier:
            if store not in seen:
                seen.add(store)
                yield _cover(store, read, places, prover, [])
        assert read.home is not None
        for store in stores:
            common = common_loops(store, read)[read.home.depth :]
            if carrying := [loop for loop in common if loop.thread is None]:
                yield _cover(store, read, places, prover, carrying)

    facts = [*read.facts, *_in_bounds(read, places[read], prover)]
    finding = prover.within_budget(lambda: prover.find(facts, covers(), read.index))
    if finding is not None and blind is not None:
        finding = lent(blind)
    if isinstance(finding, Doubt):
        result.doubt(finding)
    elif isinstance(finding, Fault):
        reason = f"{spelt(read)} comes before anything is stored there"
        failure = Failure(finding, reason, lambda point: Run(prover.model, point).witness(read))
        result.failures.append(failure)
    return result


def _in_bounds(read: Access, place: Sequence[Form], prover: Prover) -> list[Formula]:
    """That is an obligation of its own."""
    buffer, at_least = read.buffer, prover.algebra.at_least
    shape = buffer.shape if place is read.index else [buffer.element_count]
    if len(shape) != len(place):
        shape = [buffer.element_count]
    sizes = [prover.model.outside.number(size) for size in shape]
    pairs = zip(place, sizes, strict=True)
    return [end for index, size in pairs for end in (at_least(index), at_least(size - 1, index))]


def _cover(
    store: Access, read: Access, places: Places, prover: Prover, carrying: Sequence[Loop]
) -> Cover:
    """That `store` has reached the element: in this step, or an earlier one of `carrying`."""
    assert read.home is not None
    common, is_shared = common_loops(store, read), read.buffer.scope.sharing >= Sharing.BLOCK
    # Whether another thread's store is sure to come first is a question of races.
    threads = [
        loop
        for depth, loop in enumerate(common)
        if loop.thread and (depth >= read.home.depth or (is_shared and loop.is_within_block))
    ]
    twins = prover.twins([*threads, *carrying])
    renamed = Renaming(prover.algebra, twins)
    index = [renamed.form(each) for each in places[store]]
    own = [loop.step for loop in store.loops[len(common) :]]
    steps = frozenset([*own, *(twin.symbols[0] for twin in twins.values())])
    parts = [is_zero(a - b) for a, b in zip(index, places[read], strict=True)]
    parts += [renamed.formula(fact) for fact in store.facts]
    if carrying:
        parts.append(comes_before(store, twins, read, {}))
    alike = {twin.symbols[0]: Form.of(step) for step, twin in twins.items()}
    # A stage's initial store has the same loops as its update.
    by_name = {loop.step.name: Form.of(loop.step) for loop in read.loops}
    alike |= {step: by_name.get(step.name, Form()) for step in own}
    defaults = {twin.symbols[0]: Form.of(step) for step, twin in twins.items()}
    guess = guess_steps(index, places[read], steps, defaults, prover.algebra)
    return Cover(every(parts), steps, [guess] if carrying or guess == alike else [alike, guess])
