"""The accesses to a buffer, and which thread makes each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from treadle.arith.facts import Facts, negation
from treadle.arith.linear import Linear
from treadle.arith.simplify import divide, linear
from treadle.ir.expr import Expr, IntImm, Var
from treadle.ir.memory import Buffer
from treadle.ir.stmt import Block, For, If, Stmt, block
from treadle.ir.walk import bodies, map_bodies
from treadle.passes.flatten import flat_offset


def facts_in_bodies(stmt: Stmt, facts: Facts) -> list[Facts]:
    """What is known in each of `bodies(stmt)`."""
    match stmt:
        case For(var, extent):
            return [facts.within(var, extent)]
        case If(condition, _, None):
            return [facts.assuming(condition)]
        case If(condition):
            return [facts.assuming(condition), facts.assuming(negation(condition))]
    return [facts] * len(bodies(stmt))


def with_bodies(stmt: Stmt, parts: Sequence[Stmt]) -> Stmt:
    """`stmt` with these in the place of `bodies(stmt)`."""
    if isinstance(stmt, Block):
        return block(parts, stmt.buffers)
    if isinstance(stmt, If) and stmt.otherwise is not None:
        return replace(stmt, body=parts[0], otherwise=parts[1])
    return map_bodies(stmt, lambda _: parts[0])


def map_with_facts(stmt: Stmt, facts: Facts, change: Callable[[Stmt, Facts], Stmt]) -> Stmt:
    """`stmt` with each of its bodies changed, given what is known there."""
    pairs = zip(bodies(stmt), facts_in_bodies(stmt, facts), strict=True)
    return with_bodies(stmt, [change(body, inner) for body, inner in pairs])


def with_facts(root: Stmt, facts: Facts) -> Iterator[tuple[Stmt, Facts]]:
    """Every statement, outermost first, with what is known where it starts."""
    pending = [(root, facts)]
    while pending:
        stmt, facts = pending.pop()
        yield stmt, facts
        pending += reversed(list(zip(bodies(stmt), facts_in_bodies(stmt, facts), strict=True)))


@dataclass(frozen=True, order=True)
class CyclicLayout:
    """Elements dealt out to `threads` threads in turn, `run` at a time, along one dimension.

    Dimension -1 is the position in compact rows.
    """

    dimension: int
    run: int
    threads: int

    def split(self, buffer: Buffer, indices: Sequence[Expr], facts: Facts) -> tuple[Linear, Linear]:
        """The thread that an element goes to, and its place among those of that thread."""
        position = _coordinate(buffer, indices, self.dimension, facts)
        runs, within_run = divide(position, Linear.of(self.run), facts)
        turn, thread = divide(runs, Linear.of(self.threads), facts)
        return thread, turn * self.run + within_run


def _coordinate(buffer: Buffer, indices: Sequence[Expr], dimension: int, facts: Facts) -> Linear:
    if dimension >= 0:
        return linear(indices[dimension], facts)
    return linear(flat_offset(replace(buffer, strides=None), indices, facts), facts)


def may_overrun(buffer: Buffer, indices: Sequence[Expr], facts: Facts) -> bool:
    """Hand-written code may step past the end of a row, into the next."""
    if not buffer.shape or not isinstance(buffer.shape[-1], IntImm):
        return False
    return not facts.proves(Linear.of(buffer.shape[-1]) - 1 - Linear.of(indices[-1]))


def deals(buffer: Buffer, indices: Sequence[Expr], thread: Var, facts: Facts) -> set[CyclicLayout]:
    """The deals under which this access touches only the elements of the thread that makes it."""
    found, count = set(), facts.greatest(Linear.of(thread)) + 1
    is_flat = (
        len(indices) != len(buffer.shape)
        or len(indices) <= 1
        or may_overrun(buffer, indices, facts)
    )
    for dimension in range(-1, 0 if is_flat else len(indices)):
        run = _coordinate(buffer, indices, dimension, facts).terms.get(thread, 0)
        layout = CyclicLayout(dimension, run, count)
        if run > 0 and layout.split(buffer, indices, facts)[0].expr() is thread:
            found.add(layout)
    return found
