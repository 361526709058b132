"""The adjoints of a reduction's terms."""

from collections.abc import Sequence

from treadle.arith.linear import Linear
from treadle.arith.simplify import divide, maximum
from treadle.autodiff import loops as nests
from treadle.autodiff.derivatives import Flow, backpropagate
from treadle.autodiff.loops import Loops, bound_of, facts_in, loops_over, stages, where
from treadle.errors import ExpressionError
from treadle.ir.dtypes import FLOAT32, INDEX
from treadle.ir.expr import TRUE, ZERO, Binary, Expr, Load, Op, Select, Var
from treadle.ir.ops import cast, conjunction, const
from treadle.ir.walk import substitution
from treadle.tensor.axis import AxisKind
from treadle.tensor.indexed import axis_binding, indexed, position_of
from treadle.tensor.operation import ComputeOp, PlaceholderOp, Tensor
from treadle.tensor.reduction import Combiner, Reduce, sum_reducer
from treadle.tensor.scan import ScanOp


def _is_operation(combiner: Combiner, *ops: Op) -> bool:
    """Whether each result is such an operation on its own accumulator and term."""
    parts = zip(combiner.totals, combiner.terms, combiner.results, strict=True)
    return all(
        any(result is Binary(op, *pair) for op in ops for pair in ((total, term), (term, total)))
        for total, term, result in parts
    )


def is_sum(combiner: Combiner) -> bool:
    return _is_operation(combiner, Op.ADD)


def is_extreme(combiner: Combiner) -> bool:
    return _is_operation(combiner, Op.MIN, Op.MAX)


def is_hit(term: Expr, result: Expr) -> Expr:
    return Binary(Op.OR, term.equal(result), Binary(Op.NE, term, term))


def tie_count(result: Tensor, reduction: Reduce) -> Tensor:
    """How many terms equal each minimum or maximum."""
    op, at = result.op, result.value_index
    assert isinstance(op, ComputeOp)
    one = const(1, result.dtype if result.dtype.bits > 16 else FLOAT32)
    best = Load(result, [*map(position_of, op.axis)])
    term, *init = (
        where(is_hit(cast(each[at], result.dtype), best), one)
        for each in (reduction.source, reduction.init)
        if each
    )
    combiner = sum_reducer(one, axis=reduction.axis).combiner
    body = Reduce(combiner, reduction.axis, reduction.ranges, [term], init, reduction.condition)
    return ComputeOp(f"{op.name}.ties", op.axis, [body], has_typed_indices=True).output(0)


def as_scan(op: ComputeOp) -> tuple[Tensor, ...] | None:
    """The same values from a scan, which keeps each accumulator. None if no size bounds it."""
    (spatial, reducing, values), typed = nests.opened(op), indexed(op).body[0]
    reduction = axis_binding(values)(typed)
    assert isinstance(reduction, Reduce)
    time, loops = Var("step", INDEX), spatial | reducing
    rest, count, digits, tests = Linear.of(time) - 1, Linear.of(1), {}, list[Expr]()
    for at, (var, extent) in reversed(list(enumerate(reducing.items()))):
        if (most := bound_of(Linear.of(extent), loops, True)) is None:
            return None
        most = maximum(most, Linear.of(0), facts_in({}))
        rest, digit = divide(rest, most, facts_in({})) if at else (rest, rest)
        digits[var], count = digit.expr(), count * most
        tests = [Binary(Op.LT, var, extent)] * (most.expr() is not extent) + tests
    steps, combiner = {time: (count + 1).expr()} | spatial, reduction.combiner
    start = [*(reduction.init or combiner.identity)]
    first = stages(f"{op.name}.start", loops_over([const(1)]) | spatial, start)
    shape = tuple(e.dom.extent for e in nests.spatial_axes(steps, None).values() if e.dom)
    states = [PlaceholderOp(f"{op.name}.state", shape, [e.dtype]).output(0) for e in first]
    before = [Load(each, [(Linear.of(time) - 1).expr(), *spatial]) for each in states]
    test, after = (
        conjunction([*tests, reduction.condition]),
        combiner.combine(before, reduction.source),
    )
    chosen = [a if test is TRUE else Select(test, a, b) for a, b in zip(after, before, strict=True)]
    update = stages(f"{op.name}.step", steps, [*map(substitution(digits), chosen)])
    scan = ScanOp(f"{op.name}.steps", ([*first], [*update], states), [], "", None)
    return stages(op.name, spatial, [Load(each, [count.expr(), *spatial]) for each in scan.outputs])


def ragged_flows(
    op: ComputeOp, reduction: Reduce, loops: Loops, heads: Sequence[Flow | None]
) -> list[tuple[Expr, Flow]]:
    """For any reducer over bounds from data: each term meets all those before it, and after it."""
    if len(loops) != 1 or reduction.init:
        raise ExpressionError(
            f"the reducer {reduction.combiner.name} of {op.name} can be differentiated over bounds "
            "from data only along one axis, and with no init",
            source=op.source,
            hint="reduce one axis at a time",
        )
    ((var, extent),), combiner = loops.items(), reduction.combiner

    def part(first: Linear, count: Linear) -> tuple[Reduce, ...]:
        (axis,) = nests.axes_for({var: count.expr()}, AxisKind.REDUCE, {}).values()
        bind = substitution({var: (first + Linear.of(position_of(axis))).expr()})
        assert axis.dom is not None
        terms, test = [*map(bind, reduction.source)], bind(reduction.condition)
        return Reduce(combiner, [axis], [axis.dom], terms, (), test).outputs()

    here = Linear.of(var)
    before, after = part(Linear.of(ZERO), here), part(here + 1, Linear.of(extent) - here - 1)
    terms = [Var("term", each.dtype) for each in reduction.source]
    whole = combiner.combine(combiner.combine(before, terms), after)
    roots = [(result, head) for result, head in zip(whole, heads, strict=True) if head]
    bind = substitution(dict(zip(terms, reduction.source, strict=True)))
    found = backpropagate(roots, lambda node: any(node is each for each in terms))
    return [(bind(term), Flow(bind(guard), bind(value))) for term, (guard, value) in found]
