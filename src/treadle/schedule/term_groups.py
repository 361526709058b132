"""The rewrites behind `group_terms` and `fuse_terms`, which give a reduction new axes."""

import functools
import math
from collections.abc import Sequence

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import divide, maximum, simplify
from treadle.errors import ScheduleError
from treadle.ir.dtypes import FLOAT32, INT32, as_dtype
from treadle.ir.equality import varies
from treadle.ir.expr import TRUE, ZERO, Binary, Call, Cast, Expr, IntImm, Load, Op, Select
from treadle.ir.ops import cast, const
from treadle.ir.pairs import DOT, pair
from treadle.ir.walk import load_rewriter, post_order
from treadle.tensor.axis import AxisKind, IterVar, Range, new_axis
from treadle.tensor.indexed import axis_binding, indexed, position_of, root_ranges
from treadle.tensor.operation import ComputeOp, Tensor
from treadle.tensor.reduction import Reduce

_INT16, _BFLOAT16 = as_dtype("int16"), as_dtype("bfloat16")
# A longer formula is better stored than computed again as it is paired.
_MOST_NODES = 4


def _limits(value: Expr) -> tuple[int, int]:
    """Of an integer, such as a byte less its zero point, or a nibble."""
    low, high = value.dtype.limits
    match value:
        case IntImm(value=number):
            return number, number
        case Cast(inner) if inner.dtype.is_integer:
            own = _limits(inner)
        case Select(_, a, b):
            own = min(_limits(a)[0], _limits(b)[0]), max(_limits(a)[1], _limits(b)[1])
        case Binary(Op.AND, _, IntImm(value=mask)) if mask >= 0:
            own = 0, mask
        case Binary(Op.SHR, inner, _):
            own = min(_limits(inner)[0], 0), max(_limits(inner)[1], 0)
        case Binary(Op.ADD | Op.SUB as op, a, b):
            (a0, a1), (b0, b1) = _limits(a), _limits(b)
            own = (a0 + b0, a1 + b1) if op is Op.ADD else (a0 - b1, a1 - b0)
        case _:
            return low, high
    return own if low <= own[0] and own[1] <= high else (low, high)


def _through_casts(load: Load) -> Expr:
    """A wide element of an elementwise stage, as the formula of narrow ones that it is."""
    source = load.source
    if (
        not isinstance(source, Tensor)
        or load.dtype.bytes < 4
        or not isinstance(source.op, ComputeOp)
    ):
        return load
    is_short = sum(each.has_loads for each in post_order(source.op.body)) <= _MOST_NODES
    if source.op.reduction is not None or not is_short:
        return load
    op = indexed(source.op)
    bind = axis_binding(dict(zip(op.axis, load.indices, strict=True)))
    return load_rewriter(_through_casts)(bind(op.body[source.value_index]))


def narrow_factors(term: Expr) -> list[Expr] | None:
    """The two 16-bit values of which `term` is the exact product."""
    term = load_rewriter(_through_casts)(term)
    if not isinstance(term, Binary) or term.op is not Op.MUL:
        return None
    if term.dtype is FLOAT32:
        inner = [
            e.value for e in term.operands if isinstance(e, Cast) and e.value.dtype is _BFLOAT16
        ]
        return inner if len(inner) == 2 else None
    if term.dtype is INT32 and all(
        -(2**15) <= n < 2**15 for e in term.operands for n in _limits(e)
    ):
        values = (e.value if isinstance(e, Cast) else e for e in term.operands)
        return [cast(each, _INT16) for each in values]
    return None


def _total(terms: Sequence[Expr]) -> Expr:
    return functools.reduce(functools.partial(Binary, Op.ADD), terms)


def grouped(declared: ComputeOp, axis: IterVar, count: int) -> tuple[ComputeOp, IterVar]:
    """The new operation, and its axis that counts the groups."""
    op = indexed(declared)
    old, ranges = op.reduction, root_ranges(op)
    if old is None or not old.combiner.is_built_in or old.combiner.plain_sums != [0]:
        raise ScheduleError(f"group_terms needs a te.sum, which {op.name} is not")
    if all(axis is not each for each in old.axis):
        names = ", ".join(each.name for each in old.axis)
        raise ScheduleError(f"{axis!r} is no reduction axis of {op.name}", hint=f"use {names}")
    if old.condition is not TRUE or any(
        varies(e) for span in old.ranges for e in (span.min, span.extent)
    ):
        raise ScheduleError(
            f"the terms of {op.name} cannot be grouped: it has a where=, or a range that varies"
        )
    span, dtype = ranges[axis], old.combiner.accumulating.terms[0].dtype
    facts = Facts().given([Linear.of(span.extent)])
    groups, rest = divide(Linear.of(span.extent), Linear.of(count), facts)
    size = groups.expr()
    group = new_axis(f"{axis.name}.group", AxisKind.REDUCE, size)
    facts = facts.given([Linear.of(position_of(group)), groups - 1 - Linear.of(position_of(group))])

    def at(first: Linear, offset: int, value: Expr) -> Expr:
        position = Linear.of(span.min) + first * count + offset
        return simplify(axis_binding({axis: position.expr()})(value), facts)

    (term,), own = old.source, Linear.of(position_of(group))
    if count == 2 and (factors := narrow_factors(term)) is not None:
        step: Expr = Call(dtype, DOT, [pair(at(own, 0, e), at(own, 1, e)) for e in factors])
    else:
        step = _total([cast(at(own, offset, term), dtype) for offset in range(count)])
    init, leftovers = list(old.init), []
    for offset in range(min(Facts().greatest(rest), count - 1)):
        is_there = simplify(Binary(Op.LT, IntImm(ZERO.dtype, offset), rest.expr()), Facts())
        last = cast(
            axis_binding({axis: (Linear.of(span.min) + groups * count + offset).expr()})(term),
            dtype,
        )
        leftovers.append(last if is_there is TRUE else Select(is_there, last, const(0, dtype)))
    if leftovers and len(old.axis) > 1:
        raise ScheduleError(
            f"{op.name} has several reduction axes, so {count} must divide {axis.name}'s length"
        )
    if leftovers:
        init = [cast(_total([*(cast(each, dtype) for each in init), *leftovers]), old.dtype)]
    axes = [group if each is axis else each for each in old.axis]
    spans = [Range(ZERO, size) if each is axis else ranges[each] for each in old.axis]
    return op.with_body([Reduce(old.combiner, axes, spans, [step], init)]), group


def with_one_axis(declared: ComputeOp) -> ComputeOp:
    op = indexed(declared)
    if (old := op.reduction) is None or any(
        varies(each) for each in old.operands[: 2 * len(old.axis)]
    ):
        raise ScheduleError(
            f"fuse_terms needs a reduction with fixed ranges, which {op.name} is not"
        )
    ranges, facts = root_ranges(op), Facts()
    extents = [maximum(Linear.of(ranges[each].extent), Linear.of(0), facts) for each in old.axis]
    count = math.prod(extents, start=Linear.of(1)).expr()
    axis = new_axis(".".join([*(each.name for each in old.axis), "fused"]), AxisKind.REDUCE, count)
    rest, values = Linear.of(position_of(axis)), {}
    for each, extent in reversed(list(zip(old.axis, extents, strict=True))):
        rest, own = (rest, rest) if each is old.axis[0] else divide(rest, extent, facts)
        values[each] = (Linear.of(ranges[each].min) + own).expr()
    *terms, condition = map(axis_binding(values), (*old.source, old.condition))
    return op.with_body(
        Reduce(old.combiner, [axis], [Range(ZERO, count)], terms, old.init, condition).outputs()
    )
