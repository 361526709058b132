"""Simplify indices, delete the guards that are proved, and turn guards into loop bounds."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.arith.facts import Facts, inequalities, negation
from treadle.arith.intervals import extreme
from treadle.arith.linear import Linear
from treadle.arith.simplify import divide, linear, maximum, minimum, simplify
from treadle.ir.expr import FALSE, ONE, TRUE, Binary, Expr, Op, Var
from treadle.ir.memory import Buffer
from treadle.ir.ops import conjunction, conjuncts
from treadle.ir.stmt import (
    NOTHING,
    AllReduce,
    Block,
    For,
    If,
    Let,
    LoopKind,
    OnDevice,
    Stmt,
    While,
    block,
    guarded,
)
from treadle.ir.walk import (
    loads,
    map_bodies,
    map_expressions,
    statements,
    substitute_in,
    written_buffers,
)
from treadle.passes.reasons import under

# How many guards in a row may shorten one loop.
_MOST_GUARDS = 6


def facts_of_arguments(params: Sequence[Buffer | Var]) -> Facts:
    """No array has a negative size."""
    sizes = {
        size.serial: size for each in params if isinstance(each, Buffer) for size in each.shape
    }
    return Facts().given(map(Linear.of, sizes.values()))


def simplify_statement(stmt: Stmt, facts: Facts, trim: bool = False) -> Stmt:
    """With `trim`, a loop also drops the iterations that its guards always skip."""
    match stmt:
        case Block():
            return block(
                [simplify_statement(each, facts, trim) for each in stmt.stmts], stmt.buffers
            )
        case For():
            loop = replace(stmt, extent=simplify(stmt.extent, facts))
            loop, implied = _trimmed(loop, facts) if trim else (loop, [])
            if facts.proves(-Linear.of(loop.extent)):
                return NOTHING
            inner = facts.within(loop.var, loop.extent)
            # An extent that many guards went into is too long to prove them from.
            inner = inner.given(implied) if len(implied) > 2 else inner
            body = simplify_statement(loop.body, inner, trim)
            # In a loop of one iteration, simplifying has replaced the variable by zero.
            is_single = loop.extent is ONE and loop.thread is None
            return body if is_single or body is NOTHING else replace(loop, body=body)
        case If(condition, body, None):
            kept = []
            for part in conjuncts(condition):
                simplified = simplify(part, facts)
                if simplified is FALSE:
                    return NOTHING
                if simplified is not TRUE:
                    # An unproven guard stays, so a weak prover costs speed and never correctness.
                    kept.append(simplified)
                    facts = facts.assuming(simplified)
            body = simplify_statement(body, facts, trim)
            return NOTHING if body is NOTHING else guarded(kept, body, stmt.reason)
        case If(condition, body, Stmt() as otherwise):
            # Parts that have become alike are tested once.
            condition = conjunction(conjuncts(simplify(condition, facts)))
            if condition is TRUE or condition is FALSE:
                return simplify_statement(body if condition is TRUE else otherwise, facts, trim)
            body = simplify_statement(body, facts.assuming(condition), trim)
            otherwise = simplify_statement(otherwise, facts.assuming(negation(condition)), trim)
            return If(condition, body, None if otherwise is NOTHING else otherwise, stmt.reason)
        case While(condition, body):
            return While(simplify(condition, facts), simplify_statement(body, facts, trim))
        case Let(var, value, body):
            return Let(var, simplify(value, facts), simplify_statement(body, facts, trim))
        case OnDevice() | AllReduce():
            body = simplify_statement(stmt.body, facts, trim)
            if body is NOTHING:
                return NOTHING
            stmt = replace(stmt, body=body)
    return map_expressions(stmt, lambda expr: simplify(expr, facts))


def tighten(stmt: Stmt, facts: Facts) -> Stmt:
    return simplify_statement(stmt, facts, trim=True)


def drop_implied_guards(stmt: Stmt, facts: Facts) -> Stmt:
    """In a chain of nested guards, delete each one that the guards inside it imply."""
    guards = []
    while isinstance(stmt, If) and stmt.otherwise is None and not stmt.condition.has_loads:
        guards.append(stmt)
        stmt = stmt.body
    kept: list[If] = []
    for guard in reversed(guards):
        if not kept or simplify(guard.condition, facts) is not TRUE:
            kept.append(guard)
            facts = facts.assuming(guard.condition)
    inner = facts.within(stmt.var, stmt.extent) if isinstance(stmt, For) else facts
    return under(kept[::-1], map_bodies(stmt, lambda body: drop_implied_guards(body, inner)))


def can_hoist(form: Linear, loop: For, facts: Facts) -> bool:
    """Whether the loads in `form` are safe where `facts` hold, and invariant in `loop`."""
    expr = form.expr()
    if not expr.has_loads:
        return True
    sources = {load.source for load in loads([expr])}
    return facts.can_evaluate(expr) and sources.isdisjoint(written_buffers(loop))


def iterations_where(forms: Sequence[Linear], loop: For, facts: Facts) -> tuple[Linear, Linear]:
    """The first iteration of `loop`, and one past the last, at which every form is >= 0."""
    begin, end = Linear.of(0), Linear.of(loop.extent)
    for form in forms:
        scale = form.terms[loop.var]
        limit = divide(form.without(loop.var), Linear.of(abs(scale)), facts)[0]
        if scale > 0:
            begin = maximum(begin, -limit, facts)
        else:
            end = minimum(end, limit + 1, facts)
    return begin, end


def is_solvable(form: Linear, loop: For, facts: Facts) -> bool:
    rest = form.without(loop.var)
    return loop.var in form.terms and not rest.mentions(loop.var) and can_hoist(rest, loop, facts)


def part_of(loop: For, begin: Linear, end: Linear) -> For:
    """The iterations of `loop` from `begin` to `end`, counted from zero."""
    body = loop.body
    if begin.terms or begin.constant:
        body = substitute_in(body, {loop.var: Binary(Op.ADD, loop.var, begin.expr())})
    return replace(loop, extent=(end - begin).expr(), body=body)


def _trimmed(loop: For, facts: Facts) -> tuple[For, list[Linear]]:
    """`loop` without its empty iterations, and the forms that are >= 0 in the rest."""
    if loop.thread is not None or not any(isinstance(each, If) for each in statements(loop.body)):
        return loop, []
    inner = facts.within(loop.var, loop.extent)
    forms = [
        form
        for form in _necessary(loop.body, loop.var, inner)
        if is_solvable(form, loop, facts) and not inner.proves(form)
    ]
    if loop.kind in (LoopKind.VECTORIZED, LoopKind.UNROLLED):
        # These loops are only fast at a constant extent.
        forms = [form for form in forms if len(form.terms) == 1]
    if not forms:
        return loop, []
    begin, end = iterations_where(forms, loop, facts)
    return part_of(loop, begin, end), [form + begin * form.terms[loop.var] for form in forms]


def _necessary(stmt: Stmt, var: Var, facts: Facts) -> list[Linear]:
    """Forms about `var` that are >= 0 whenever `stmt` does anything."""
    loops: list[For] = []
    guards: list[tuple[Linear, int]] = []
    while isinstance(stmt, For) or (isinstance(stmt, If) and stmt.otherwise is None):
        if isinstance(stmt, For):
            loops.append(stmt)
        elif var in stmt.condition.variables:
            guards += [(form, len(loops)) for form in inequalities(stmt.condition)]
        stmt = stmt.body
    if loops and len(guards) > _MOST_GUARDS:
        # Each split of a loop adds a guard. The shortest are of the splits nearest to `var`.
        guards = sorted(guards, key=lambda guard: len(guard[0].terms))[:_MOST_GUARDS]
    if not isinstance(stmt, Block):
        del loops[max([depth for _, depth in guards], default=0) :]
    extents: dict[Var, Expr] = {}
    inside = [facts]
    for loop in loops:
        extents[loop.var] = simplify(loop.extent, inside[-1])
        inside.append(inside[-1].within(loop.var, extents[loop.var]))
    found = [(linear(form.expr(), inside[depth]), depth) for form, depth in guards]
    if isinstance(stmt, Block) and stmt.stmts:
        found += [(form, len(loops)) for form in _common(stmt.stmts, var, inside[-1])]
    best = [extreme(form, extents, inside[depth], upper=True) for form, depth in found]
    return [form for form in best if form is not None]


def _common(stmts: Sequence[Stmt], var: Var, facts: Facts) -> list[Linear]:
    """What is necessary for any of these statements to do anything."""
    common = {form.key: form for form in _necessary(stmts[-1], var, facts)}
    for each in stmts[:-1]:
        found = _necessary(each, var, facts) if common else []
        common = {
            form.key: form + max(common[form.key].constant - form.constant, 0)
            for form in found
            if form.key in common
        }
    return list(common.values())
