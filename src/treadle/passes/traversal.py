"""Walks that the passes share: a statement's own accesses, and the facts in its bodies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from treadle.arith.facts import Facts, negation
from treadle.ir.expr import Load
from treadle.ir.stmt import Block, For, If, Stmt, Store, block
from treadle.ir.walk import bodies, expressions, loaded_values, map_bodies, pointers


def accesses_of(stmt: Stmt) -> list[tuple[Load, bool]]:
    """The elements that `stmt` itself loads or stores, each with whether it stores."""
    stored = [(Load(stmt.buffer, stmt.indices), True)] if isinstance(stmt, Store) else []
    return [(load, False) for load in loaded_values(expressions(stmt))] + stored


def written_elements(stmt: Stmt) -> list[Load]:
    """The elements that `stmt` itself stores to, or passes to a call that writes."""
    stored = [Load(stmt.buffer, stmt.indices)] if isinstance(stmt, Store) else []
    return stored + [each.element for each in pointers(expressions(stmt)) if each.writes]


def bodies_with_facts(stmt: Stmt, facts: Facts) -> list[tuple[Stmt, Facts]]:
    """Each of `bodies(stmt)`, with what is known in it."""
    match stmt:
        case For(var, extent, body):
            return [(body, facts.within(var, extent))]
        case If(condition, body, None):
            return [(body, facts.assuming(condition))]
        case If(condition, yes, Stmt() as no):
            return [(yes, facts.assuming(condition)), (no, facts.assuming(negation(condition)))]
    return [(body, facts) for body in bodies(stmt)]


def with_bodies(stmt: Stmt, parts: Sequence[Stmt]) -> Stmt:
    """`stmt` with these in the place of `bodies(stmt)`."""
    if isinstance(stmt, Block):
        return block(parts, stmt.buffers)
    if isinstance(stmt, If) and stmt.otherwise is not None:
        return replace(stmt, body=parts[0], otherwise=parts[1])
    return map_bodies(stmt, lambda _: parts[0])


def map_with_facts(stmt: Stmt, facts: Facts, change: Callable[[Stmt, Facts], Stmt]) -> Stmt:
    """`stmt` with each of its bodies changed, given what is known there."""
    pairs = bodies_with_facts(stmt, facts)
    return with_bodies(stmt, [change(body, inner) for body, inner in pairs])


def with_facts(root: Stmt, facts: Facts) -> Iterator[tuple[Stmt, Facts]]:
    """Every statement, outermost first, with what is known where it starts."""
    pending = [(root, facts)]
    while pending:
        stmt, facts = pending.pop()
        yield stmt, facts
        pending += reversed(bodies_with_facts(stmt, facts))
