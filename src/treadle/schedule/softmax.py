"""Two ways to take a sum that a softmax weighs, with one division at its end.

The numerators lie between 0 and 1 and their total is at least 1, so only values
within a row's length of the largest float can overflow.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import ceil_divide, simplify
from treadle.ir.expr import TRUE, ZERO, Binary, Call, Expr, FloatImm, Load, Op, Select
from treadle.ir.ops import const
from treadle.schedule.masks import Skip, skipped_terms
from treadle.tensor.axis import AxisKind, IterVar, Range, new_axis
from treadle.tensor.indexed import axis_binding, position_of
from treadle.tensor.operation import ComputeOp, Operation, Tensor
from treadle.tensor.reduction import Reduce, comm_reducer

Formulas = dict[Operation, ComputeOp]


@dataclass(frozen=True)
class Weighted:
    """The parts of `sum(exp(score - top) / total * value)`, in the axes of its operation."""

    op: ComputeOp
    reduction: Reduce
    score: Expr
    power: Expr
    value: Expr
    total: Expr
    top: Reduce


def _formula_at(load: Expr, formulas: Formulas) -> Expr:
    """The formula of the element that it loads, if that is known."""
    if isinstance(load, Load) and isinstance(load.source, Tensor) and load.source.op in formulas:
        op = formulas[load.source.op]
        bind = axis_binding(dict(zip(op.axis, load.indices, strict=True)))
        return bind(op.body[load.source.value_index])
    return load


def _plain(reduction: Expr, name: str) -> Reduce | None:
    if not isinstance(reduction, Reduce) or reduction.init or reduction.condition is not TRUE:
        return None
    is_it = reduction.combiner.is_built_in and reduction.combiner.name == name
    return reduction if is_it and len(reduction.axis) == 1 and reduction.dtype.bits > 16 else None


def _reducing(load: Expr, name: str, term: Expr, like: Reduce, formulas: Formulas) -> Reduce | None:
    """Its formula, if `load` is the sum or the maximum of `term` over the range of `like`."""
    own = _plain(_formula_at(load, formulas), name)
    if own is None or like.axis[0].var in load.variables:
        return None
    found = axis_binding({own.axis[0]: position_of(like.axis[0])})(own.source[0])
    pairs = zip((found, *own.operands[:2]), (term, *like.operands[:2]), strict=True)
    return own if all(simplify(a, Facts()) is simplify(b, Facts()) for a, b in pairs) else None


def weighted_by_softmax(op: ComputeOp, formulas: Formulas) -> Weighted | None:
    """`op` and `formulas` have typed indices."""
    whole = _plain(op.body[0], "sum")
    if whole is None or not isinstance(term := whole.source[0], Binary) or term.op is not Op.MUL:
        return None
    for weight, value in term.operands, term.operands[::-1]:
        match _formula_at(weight, formulas):
            case Binary(Op.DIV, power, total):
                pass
            case _:
                continue
        match _formula_at(power, formulas):
            case Call("exp", (Binary(Op.SUB, score, shift),)):
                top = _reducing(shift, "max", score, whole, formulas)
                if top is not None and _reducing(total, "sum", power, whole, formulas) is not None:
                    return Weighted(op, whole, score, power, value, total, top)
    return None


def _stage(like: ComputeOp, name: str, axes: Sequence[IterVar], *body: Expr) -> ComputeOp:
    """It has spatial axes of its own, in place of `axes`."""
    own = [IterVar(each.name, AxisKind.SPATIAL, each.dom, each.dtype) for each in axes]
    bind = axis_binding(dict(zip(axes, map(position_of, own), strict=True)))
    details: dict[str, Any] = {"source": like.source, "has_typed_indices": True}
    return ComputeOp(f"{like.name}.{name}", own, [*map(bind, body)], **details)


def _element(op: ComputeOp, axes: Sequence[IterVar], output: int = 0) -> Expr:
    return Load(op.output(output), [*map(position_of, axes)])


def _quotient(found: Weighted, weighted: Expr, total: Expr) -> Expr:
    """With no keys, it is an empty sum."""
    has_keys = simplify(Binary(Op.GT, found.reduction.ranges[0].extent, ZERO), Facts())
    divisor = total if has_keys is TRUE else Select(has_keys, total, const(1, total.dtype))
    return Binary(Op.DIV, weighted, divisor)


def divided_last(found: Weighted) -> list[ComputeOp]:
    """The sum with the softmax's numerators, and then the formula that divides that."""
    op, whole = found.op, found.reduction
    terms = [Binary(Op.MUL, found.power, found.value)]
    sums = _stage(op, "sum", op.axis, Reduce(whole.combiner, whole.axis, whole.ranges, terms))
    return [sums, op.with_body([_quotient(found, _element(sums, op.axis), found.total)])]


def _finite(top: Expr) -> Expr:
    """What to subtract from scores. Where all are -inf, their powers must be 0, and not NaN."""
    return Select(Binary(Op.EQ, top, const(-math.inf, top.dtype)), const(0, top.dtype), top)


def _merged(a: Sequence[Expr], b: Sequence[Expr]) -> tuple[Expr, ...]:
    top = Binary(Op.MAX, a[0], b[0])
    first, second = (Call(top.dtype, "exp", [e[0] - _finite(top)]) for e in (a, b))
    return top, a[1] * first + b[1] * second, a[2] * first + b[2] * second


_online = comm_reducer(
    _merged, lambda top, *sums: (const(-math.inf, top), *(const(0, e) for e in sums)), "softmax"
)


def online(
    found: Weighted, size: int, row: IterVar, formulas: Formulas
) -> tuple[list[ComputeOp], Skip | None] | None:
    """The online softmax (Milakov and Gimelshein, 2018), over tiles of `size` keys.

    Gives its stages, which end with the running sums and the new formula, and the tiles to skip.
    """
    op, whole, (span,), (given,) = (
        found.op,
        found.reduction,
        found.reduction.ranges,
        found.reduction.axis,
    )
    if span.min is not ZERO or not span.extent.variables.isdisjoint(e.var for e in op.axis):
        return None
    count, key = Linear.of(span.extent), new_axis(given.name, AxisKind.REDUCE, span.extent)
    as_key = axis_binding({given: position_of(key)})
    score, value = as_key(found.score), as_key(found.value)
    tile = new_axis("tile", AxisKind.REDUCE, ceil_divide(count, Linear.of(size), Facts()).expr())
    start = Linear.of(position_of(tile)) * size
    length = Linear.of(size) if not count.terms and count.constant % size == 0 else None
    part = Range(
        start.expr(),
        length.expr() if length else Binary(Op.MIN, (count - start).expr(), Linear.of(size).expr()),
    )
    shared = [each for each in op.axis if each.var in score.variables]
    tops = _stage(op, "top", [*shared, tile], Reduce(found.top.combiner, [key], [part], [score]))
    own_tile = Binary(Op.FLOORDIV, position_of(key), Linear.of(size).expr())
    shift = _finite(Load(tops.output(0), [*map(position_of, shared), own_tile]))
    powers = _stage(
        op, "power", [*shared, key], Call(score.dtype, "exp", [Binary(Op.SUB, score, shift)])
    )
    power = _element(powers, [*shared, key])
    totals = _stage(op, "total", [*shared, tile], Reduce(whole.combiner, [key], [part], [power]))
    term = Binary(Op.MUL, power, value)
    sums = _stage(op, "sum", [*op.axis, tile], Reduce(whole.combiner, [key], [part], [term]))
    terms = (
        *(_element(e, [*shared, tile]) for e in (tops, totals)),
        _element(sums, [*op.axis, tile]),
    )
    tiles = Range(ZERO, ceil_divide(count, Linear.of(size), Facts()).expr())
    body = Reduce(_online(terms, tile)[0].combiner, [tile], [tiles], terms).outputs()
    running = _stage(op, "running", op.axis, *body)
    result = _quotient(found, _element(running, op.axis, 2), _element(running, op.axis, 1))
    stages = [tops, powers, totals, sums, running, op.with_body([result])]

    unshifted = Binary(Op.MUL, Call(score.dtype, "exp", [score]), value)
    skip = skipped_terms(unshifted, key, row, formulas, True)
    if skip is None or not (isinstance(skip.term, FloatImm) and skip.term.value == 0):
        return stages, None
    rename = axis_binding(dict(zip(op.axis, map(position_of, running.axis), strict=True)))
    forms = []
    for form in skip.forms:
        scale = form.terms[position_of(key)]
        widest = form.without(position_of(key)) + (start + (size - 1) * (scale > 0)) * scale
        forms.append(Linear.of(rename(widest.expr())))
    finite = dict.fromkeys(map(rename, skip.finite))
    ranges = skip.ranges | {key: span}
    return stages, replace(skip, axis=tile, forms=forms, finite=finite, ranges=ranges)
