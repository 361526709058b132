"""Find a loop-invariant condition under which an inequality holds in every iteration."""

import itertools
from collections.abc import Iterator, Sequence

from treadle.arith.facts import Facts
from treadle.arith.intervals import extreme
from treadle.arith.linear import Linear
from treadle.arith.simplify import linear
from treadle.ir.expr import Binary, Expr, Op, Var
from treadle.ir.walk import post_order, substitute

# It holds if any one of its forms is >= 0.
Clause = tuple[Linear, ...]
_MOST_ALTERNATIVES, _MOST_ENDS = 6, 3


def in_every_iteration(
    clauses: Sequence[Clause], guards: Sequence[Linear], var: Var, extent: Expr, facts: Facts
) -> list[Clause] | None:
    """Clauses that imply `clauses` wherever all `guards` are >= 0, or None if there are none.

    `facts` hold outside the loop.
    """
    # A stride or a divisor is seldom negative, so the condition simply asks that it is not.
    signs = _factors([form for clause in clauses for form in clause], var, facts)
    facts = facts.given(signs)
    found: list[Clause] = [(each,) for each in signs]
    ranges = list(_ranges(guards, var, extent))
    for clause in clauses:
        bounds = [each for form in clause for each in _least(form, var, ranges, facts)]
        if any(map(facts.proves, bounds)):
            continue
        possible = {each.expr().serial: each for each in bounds if not facts.proves(-each - 1)}
        if not bounds:
            return None
        # Those with the fewest loop variables are the likeliest to survive the loops outside.
        ranked = sorted(
            possible.values(), key=lambda form: sum(facts.depth(v) > 0 for v in form.variables)
        )
        found.append(tuple(ranked[:_MOST_ALTERNATIVES]))
    return found


def _factors(forms: Sequence[Linear], var: Var, facts: Facts) -> list[Linear]:
    """What multiplies or divides `var`, and may be negative."""
    found: dict[int, Linear] = {}
    atoms = [atom for form in forms for atom in form.terms if var in atom.variables]
    for node in post_order(atoms, lambda node: node.operands if type(node) is Binary else ()):
        if isinstance(node, Binary) and var in node.variables:
            sides = {Op.MUL: node.operands, Op.FLOORDIV: [node.b], Op.FLOORMOD: [node.b]}
            for side in sides.get(node.op, ()):
                if var not in side.variables and not facts.proves(Linear.of(side)):
                    found[side.serial] = Linear.of(side)
    return list(found.values())


def _ranges(guards: Sequence[Linear], var: Var, extent: Expr) -> Iterator[tuple[Linear, Linear]]:
    """Ranges, as (first, count), that each cover the iterations in which the guards hold."""
    firsts, ends = [Linear.of(0)], _minimands(Linear.of(extent))
    for guard in guards:
        scale, rest = guard.terms.get(var), guard.without(var)
        if scale == 1 and not rest.mentions(var):
            firsts.append(-rest)
        elif scale == -1 and not rest.mentions(var):
            ends.append(rest + 1)
    for first, end in itertools.product(firsts[:_MOST_ENDS], ends[:_MOST_ENDS]):
        yield first, end - first


def _minimands(form: Linear) -> list[Linear]:
    """Forms whose minimum is `form`."""
    for atom, scale in form.terms.items():
        if isinstance(atom, Binary) and atom.op is (Op.MIN if scale > 0 else Op.MAX):
            return [form.without(atom) + Linear.of(each) * scale for each in atom.operands]
    return [form]


def _least(
    form: Linear, var: Var, ranges: Sequence[tuple[Linear, Linear]], facts: Facts
) -> Iterator[Linear]:
    """Lower bounds of `form` over the loop."""
    if not form.mentions(var):
        yield form
        return
    for first, count in ranges:
        inner = facts.within(var, count.expr(), is_entered=False)
        moved = linear(substitute(form.expr(), {var: (first + Linear.of(var)).expr()}), inner)
        for each in (moved, *_without_remainders(moved, inner)):
            if (bound := extreme(each, {var: count.expr()}, inner, upper=False)) is not None:
                yield linear(bound.expr(), facts)


def _without_remainders(form: Linear, facts: Facts) -> Iterator[Linear]:
    """A remainder is also at most its dividend, which is the better bound if that is small."""
    for atom, scale in form.terms.items():
        match atom:
            case Binary(Op.FLOORMOD, dividend) if scale < 0 and facts.proves(Linear.of(dividend)):
                yield form.without(atom) + Linear.of(dividend) * scale
