"""The simplifier. It does algebra on indices, and on other values only folds constants."""

import math
from collections.abc import Iterable
from typing import Any

from treadle.arith.facts import Facts, inequalities, is_index_comparison, negation
from treadle.arith.linear import Linear, factors, product
from treadle.arith.order import sort_key
from treadle.ir.dtypes import INDEX, UINT64, DType
from treadle.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Binary,
    Cast,
    Expr,
    IntImm,
    Op,
    Select,
    Var,
    index_constant,
)
from treadle.ir.ops import cast, fold
from treadle.ir.walk import post_order

_WIDENABLE = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.FLOORDIV, Op.FLOORMOD, Op.MIN, Op.MAX})


def simplify(expr: Expr, facts: Facts) -> Expr:
    done = facts.simplified
    if (known := done.get(expr.serial)) is not None:
        return known

    def parts(node: Expr) -> Iterable[Expr]:
        if node.serial in done:
            return ()
        if node.dtype is INDEX and (outer := facts.about(node.variables)) is not facts:
            done[node.serial] = simplify(node, outer)
            return ()
        # Simplifying a whole sum at once avoids building its partial sums.
        return Linear.of(node).terms if _is_sum(node) else node.operands

    for node in post_order([expr], parts):
        if node.serial in done:
            continue
        if _is_sum(node):
            done[node.serial] = _simplify_sum(node, facts).expr()
        elif all(done[each.serial] is each for each in node.operands):
            done[node.serial] = _simplify_node(node, facts)
        else:
            rebuilt = node.with_operands([done[each.serial] for each in node.operands])
            done[node.serial] = _simplify_node(rebuilt, facts)
    return done[expr.serial]


def _is_sum(node: Expr) -> bool:
    return node.dtype is INDEX and isinstance(node, Binary) and node.op in (Op.ADD, Op.SUB)


def linear(expr: Expr, facts: Facts) -> Linear:
    """The simplified linear form of an index expression."""
    return Linear.of(simplify(expr, facts))


def _simplify_sum(node: Expr, facts: Facts) -> Linear:
    form = Linear.of(node)
    parts = [linear(atom, facts) * scale for atom, scale in form.terms.items()]
    return recombine(Linear.total(parts) + form.constant, facts)


def _simplify_node(node: Expr, facts: Facts) -> Expr:
    match node:
        case Var() if node.dtype is INDEX:
            return _atom(node, facts).expr()
        case Binary(op, a, b) if node.dtype is INDEX:
            return apply(op, Linear.of(a), Linear.of(b), facts).expr()
        case Binary() if is_index_comparison(node):
            return _compare(node, facts)
        case Binary(Op.XOR, a, b) if b is TRUE and is_index_comparison(a):
            return negation(a)
        case Binary(op, a, b):
            return fold(op, a, b)
        case Select(IntImm() as condition, yes, no):
            return yes if condition.value else no
        case Select(_, yes, no) if yes is no:
            return yes
        case Cast(value) if node.dtype is INDEX:
            return _widened(value, facts, {}).expr()
        case Cast(Cast(value) as inner) if inner.dtype is INDEX and value.dtype is node.dtype:
            return value
        case Cast(value):
            return cast(value, node.dtype)
    return node


def _atom(atom: Expr, facts: Facts) -> Linear:
    form = Linear.of(atom)
    least, greatest = facts.range_of(form)
    return Linear.of(least) if least == greatest else form


def fits(form: Linear, dtype: DType, facts: Facts) -> bool:
    least, greatest = dtype.limits
    return facts.proves(form - least) and facts.proves(-form + greatest)


def _widened(value: Expr, facts: Facts, memo: dict[int, Linear]) -> Linear:
    """A value cast to an index. Its arithmetic becomes index algebra where it cannot wrap."""
    if isinstance(value, IntImm):
        return Linear.of(INDEX.wrap(value.value))
    if value.serial not in memo:
        ideal = None
        match value:
            case _ if not value.dtype.is_integer or value.dtype is UINT64:
                pass
            case Cast(position) if position.dtype is INDEX:
                ideal = Linear.of(position)
            case Binary(op, a, b) if op in _WIDENABLE and not value.has_loads:
                ideal = apply(op, _widened(a, facts, memo), _widened(b, facts, memo), facts)
        if ideal is None or not fits(ideal, value.dtype, facts):
            ideal = _atom(Cast(INDEX, value), facts)
        memo[value.serial] = ideal
    return memo[value.serial]


def _compare(node: Binary, facts: Facts) -> Expr:
    if node.op is Op.NE:
        equal = _compare(Binary(Op.EQ, node.a, node.b), facts)
        return fold(Op.XOR, equal, TRUE) if isinstance(equal, IntImm) else node
    forms = inequalities(node)
    if all(facts.proves(form) for form in forms):
        return TRUE
    if any(facts.proves(-form - 1) for form in forms):
        return FALSE
    return node if node.op is Op.EQ else at_least_zero(forms[0], facts)


def at_least_zero(form: Linear, facts: Facts) -> Expr:
    """`form >= 0` as a person would write it, with what varies on the left."""
    form = form.reduced()
    if not form.terms:
        return TRUE if form.constant >= 0 else FALSE
    is_lower_bound = form.terms[facts.innermost(form)] > 0
    gap = form if is_lower_bound else -form - 1
    left = Linear({atom: scale for atom, scale in gap.terms.items() if scale > 0})
    return Binary(Op.GE if is_lower_bound else Op.LT, left.expr(), (left - gap).expr())


def apply(op: Op, a: Linear, b: Linear, facts: Facts) -> Linear:
    """`a op b`, simplified."""
    match op:
        case Op.ADD:
            return recombine(a + b, facts)
        case Op.SUB:
            return recombine(a - b, facts)
        case Op.MUL:
            return a * b
        case Op.MIN:
            return minimum(a, b, facts)
        case Op.MAX:
            return maximum(a, b, facts)
        case Op.FLOORDIV:
            return divide(a, b, facts)[0]
        case Op.FLOORMOD:
            return divide(a, b, facts)[1]
        case Op.TRUNCDIV | Op.TRUNCMOD if facts.proves(a) and facts.proves(b):
            return divide(a, b, facts)[op is Op.TRUNCMOD]
    return Linear.of(fold(op, a.expr(), b.expr()))


def minimum(a: Linear, b: Linear, facts: Facts) -> Linear:
    if facts.proves(b - a):
        return a
    return b if facts.proves(a - b) else _symmetric(Op.MIN, a, b)


def maximum(a: Linear, b: Linear, facts: Facts) -> Linear:
    if facts.proves(a - b):
        return a
    return b if facts.proves(b - a) else _symmetric(Op.MAX, a, b)


def _symmetric(op: Op, a: Linear, b: Linear) -> Linear:
    def order(form: Linear) -> tuple[bool, list[tuple[Any, int]], int]:
        terms = sorted((sort_key(atom), scale) for atom, scale in form.terms.items())
        return not terms, terms, form.constant

    first, second = sorted((a, b), key=order)
    return Linear.of(Binary(op, first.expr(), second.expr()))


def ceil_divide(a: Linear, b: Linear, facts: Facts) -> Linear:
    return divide(a + b - 1, b, facts)[0]


def divide(a: Linear, b: Linear, facts: Facts) -> tuple[Linear, Linear]:
    """The quotient, rounded down, and the remainder."""
    if b.terms:
        return _divide_by_symbol(a, b, facts)
    divisor = b.constant
    if divisor == 0:
        return Linear.of(0), Linear.of(0)
    if divisor < 0:
        quotient, remainder = divide(-a, -b, facts)
        return quotient, -remainder
    whole, rest = _multiples(a, divisor)
    least, greatest = facts.least(rest), facts.greatest(rest)
    if least // divisor == greatest // divisor:
        return whole + least // divisor, rest - least // divisor * divisor
    # (4x + y) // 8 is x // 2 when 0 <= y < 4.
    for common in sorted({math.gcd(scale, divisor) for scale in rest.terms.values()} - {1})[::-1]:
        coarse, fine = _multiples(rest, common)
        if facts.proves(fine) and facts.proves(-fine + common - 1):
            quotient, remainder = divide(coarse, Linear.of(divisor // common), facts)
            return whole + quotient, remainder * common + fine
    remainder = _atom(Binary(Op.FLOORMOD, rest.expr(), index_constant(divisor)), facts)
    match list(rest.terms.items()):
        case [(Binary(Op.FLOORDIV, inner, IntImm(value=first)), 1)] if first > 0:
            merged = Linear.of(inner) + rest.constant * first
            return whole + divide(merged, Linear.of(first * divisor), facts)[0], remainder
    quotient = _atom(Binary(Op.FLOORDIV, rest.expr(), index_constant(divisor)), facts)
    return whole + quotient, remainder


def _multiples(form: Linear, divisor: int) -> tuple[Linear, Linear]:
    """`whole` and `rest` such that form == whole * divisor + rest."""
    terms = {atom: scale // divisor for atom, scale in form.terms.items() if scale % divisor == 0}
    whole = Linear(terms, form.constant // divisor)
    return whole, form - whole * divisor


def _divide_by_symbol(a: Linear, b: Linear, facts: Facts) -> tuple[Linear, Linear]:
    whole, divisor = Linear.of(0), b.expr()
    if facts.proves(b - 1):
        for atom, scale in a.terms.items():
            parts = factors(atom)
            for position, part in enumerate(parts):
                if part is divisor:
                    whole += product(parts[:position] + parts[position + 1 :]) * scale
                    break
    rest = a - whole * b
    if rest.expr() is ZERO or (facts.proves(rest) and facts.proves(b - 1 - rest)):
        return whole, rest
    quotient, remainder = (Binary(op, rest.expr(), divisor) for op in (Op.FLOORDIV, Op.FLOORMOD))
    return whole + _atom(quotient, facts), _atom(remainder, facts)


def recombine(form: Linear, facts: Facts) -> Linear:
    """Undo a fuse: x // c * c + x % c is x."""
    if len(form.terms) < 2:
        return form
    for atom, scale in form.terms.items():
        if isinstance(atom, Binary) and atom.op is Op.FLOORMOD and isinstance(atom.b, IntImm):
            dividend, divisor = Linear.of(atom.a), atom.b.value
            quotient = divide(dividend, Linear.of(divisor), facts)[0]
            if divisor > 0 and _divisions(quotient) and _divisions(quotient) <= _divisions(form):
                merged = form.without(atom) + (dividend - quotient * divisor) * scale
                if _divisions(quotient).isdisjoint(merged.terms):
                    return recombine(merged, facts)
    return form


def _divisions(form: Linear) -> set[Expr]:
    return {atom for atom in form.terms if isinstance(atom, Binary) and atom.op is Op.FLOORDIV}
