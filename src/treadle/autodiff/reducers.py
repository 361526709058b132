"""The adjoints of a reduction's terms."""

from collections.abc import Sequence

from treadle.arith.linear import Linear
from treadle.arith.simplify import divide, maximum
from treadle.autodiff import loops as nests
from treadle.autodiff.derivatives import Flow, backpropagate
from treadle.autodiff.loops import Fold, Loops, bound_of, facts_in, loops_over, stages, where
from treadle.ir.dtypes import FLOAT32, INDEX, INT32, INT64
from treadle.ir.expr import FALSE, TRUE, Binary, Expr, IntImm, Load, Op, Select, Var
from treadle.ir.ops import cast, conjunction, conjuncts, const, max_value
from treadle.ir.walk import substitution
from treadle.tensor.indexed import indexed
from treadle.tensor.operation import ComputeOp, PlaceholderOp, Tensor
from treadle.tensor.reduction import Combiner, Reduce, min_reducer
from treadle.tensor.scan import ScanOp
from treadle.tensor.scatter import marked_equality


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


def is_general(reduction: Reduce | Fold | None) -> bool:
    """Whether it is a reduction, but no sum, minimum or maximum."""
    return reduction is not None and not (
        is_sum(reduction.combiner) or is_extreme(reduction.combiner)
    )


def is_hit(term: Expr, result: Expr) -> Expr:
    return Binary(Op.OR, cast(term, result.dtype).equal(result), Binary(Op.NE, term, term))


def tie_count(fold: Fold, at: int, best: Expr) -> Expr:
    """How many terms equal the minimum or maximum that is the result `at`."""
    one = const(1, best.dtype if best.dtype.bits > 16 else FLOAT32)
    term, *init = (where(is_hit(e[at], best), one) for e in (fold.terms, fold.init) if e)
    combiner = nests.reduction(fold.loops, one, []).combiner
    return fold._replace(combiner=combiner, terms=[term], init=init).results()[0]


def share(adjoint: Expr, ties: Expr) -> Expr:
    """An empty reduction has no ties, and must not give a second derivative NaN."""
    count = Binary(Op.MAX, ties, const(1, ties.dtype))
    return cast(cast(adjoint, ties.dtype) / count, adjoint.dtype)


def rank(loops: Loops) -> Expr:
    """How many iterations come before this one."""
    total = Linear.of(0)
    for var, extent in loops.items():
        total = total * Linear.of(extent) + Linear.of(var)
    return total.expr()


def first_hit(fold: Fold, best: Expr) -> Expr:
    """The `rank` of the first term that equals the minimum or maximum."""
    is_small = all(isinstance(e, IntImm) and e.value < 1000 for e in fold.loops.values())
    dtype = INT32 if is_small and len(fold.loops) <= 3 else INT64
    term = Select(is_hit(fold.terms[0], best), cast(rank(fold.loops), dtype), max_value(dtype))
    found: Expr = nests.reduction(fold.loops, term, [fold.condition], min_reducer)
    return found


def _unmarked(test: Expr) -> Expr:
    found = marked_equality(test)
    return test if found is None else Binary(Op.EQ, found.index, found.position)


def as_scan(op: ComputeOp) -> tuple[Tensor, ...] | None:
    """The same values from a scan, which keeps each accumulator. None if no size bounds it."""
    (spatial, reducing, values), reduction = nests.opened(op), indexed(op).reduction
    assert reduction is not None
    fold = Fold.of(reduction, reducing, values)
    time, loops = Var("step", INDEX), spatial | reducing
    rest, count, digits, tests = Linear.of(time) - 1, Linear.of(1), {}, list[Expr]()
    for at, (var, extent) in reversed(list(enumerate(reducing.items()))):
        if (most := bound_of(Linear.of(extent), loops, True)) is None:
            return None
        most = maximum(most, Linear.of(0), facts_in({}))
        rest, digit = divide(rest, most, facts_in({})) if at else (rest, rest)
        digits[var], count = digit.expr(), count * most
        tests = [Binary(Op.LT, var, extent)] * (most.expr() is not extent) + tests
    steps, combiner = {time: (count + 1).expr()} | spatial, fold.combiner
    start = [*(fold.init or combiner.identity)]
    first = stages(f"{op.name}.start", loops_over([const(1)]) | spatial, start)
    shape = tuple(e.dom.extent for e in nests.spatial_axes(steps, None).values() if e.dom)
    states = [PlaceholderOp(f"{op.name}.state", shape, [e.dtype]).output(0) for e in first]
    before = [Load(each, [(Linear.of(time) - 1).expr(), *spatial]) for each in states]
    test = conjunction([*tests, *map(_unmarked, conjuncts(fold.condition))])
    after = combiner.combine(before, fold.terms)
    chosen = [a if test is TRUE else Select(test, a, b) for a, b in zip(after, before, strict=True)]
    update = stages(f"{op.name}.step", steps, [*map(substitution(digits), chosen)])
    scan = ScanOp(f"{op.name}.steps", ([*first], [*update], states), [], "", None)
    return stages(op.name, spatial, [Load(each, [count.expr(), *spatial]) for each in scan.outputs])


def _flows_between(
    fold: Fold,
    before: Sequence[Expr] | None,
    values: Sequence[Expr],
    after: Sequence[Expr],
    heads: Sequence[Flow | None],
) -> list[tuple[Expr, Flow]]:
    terms: list[Expr] = [Var("term", each.dtype) for each in values]
    combine = fold.combiner.combine
    whole = combine(terms if before is None else combine(before, terms), after)
    roots = [(result, head) for result, head in zip(whole, heads, strict=True) if head]
    bind = substitution(dict(zip(terms, values, strict=True)))
    found = backpropagate(roots, lambda node: any(node is each for each in terms))
    return [(bind(term), Flow(bind(guard), bind(value))) for term, (guard, value) in found]


def init_flows(fold: Fold, heads: Sequence[Flow | None]) -> list[tuple[Expr, Flow]]:
    """For any reducer: the init meets all the terms."""
    return _flows_between(fold, None, fold.init, fold._replace(init=[]).results(), heads)


def term_flows(fold: Fold, heads: Sequence[Flow | None]) -> list[tuple[Expr, Flow]]:
    """For any reducer, with no scan: each term meets all those before it, and all after it."""

    def part(order: Op, init: list[Expr]) -> tuple[Reduce, ...]:
        others = {var: Var(var.name, INDEX) for var in fold.loops}
        bind = substitution({**others})
        test: Expr = FALSE
        for var, other in reversed(others.items()):
            test = Binary(order, other, var) | (other.equal(var) & test)
        loops = {others[var]: bind(extent) for var, extent in fold.loops.items()}
        condition = conjunction([test, *conjuncts(bind(fold.condition))])
        return Fold(fold.combiner, loops, [*map(bind, fold.terms)], init, condition).results()

    return _flows_between(fold, part(Op.LT, fold.init), fold.terms, part(Op.GT, []), heads)
