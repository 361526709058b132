"""`te.scatter`, and the equalities that make a reduction a scatter.

A scatter is an ordinary reduction under the condition `index == axis` for each scattered axis.
Lowering solves that for the axis, so it visits each term once.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.arith.indexing import to_index
from treadle.errors import ExpressionError
from treadle.ir import callers, tracing
from treadle.ir.dtypes import INDEX
from treadle.ir.equality import declaring_formula
from treadle.ir.expr import Binary, Call, Cast, Expr, Op, Select, Var
from treadle.ir.ops import as_count, as_expr, cast, conjunction, conjuncts, const
from treadle.ir.printer import format_shape
from treadle.ir.walk import deep_recursion, substitution
from treadle.tensor.arguments import as_list, not_an_integer
from treadle.tensor.axis import AxisKind, AxisVar, IterVar, axis_over
from treadle.tensor.declare import as_shape, axis_names
from treadle.tensor.indexed import position_of
from treadle.tensor.nesting import lift_reductions
from treadle.tensor.operation import ComputeOp, declared_op
from treadle.tensor.reduction import CommReducer, Reduce, sum_reducer
from treadle.tensor.tags import resolved_tag

# A call of this name gives its first operand, an index. With a size as its second, it is an error
# for the index to lie outside it. It stands only on the left of a scatter's equality.
SCATTERED = "scattered"


def scatter(
    shape: Any,
    domain: Any,
    fcompute: Callable[..., Any],
    reducer: CommReducer = sum_reducer,
    name: str = "scatter",
) -> Any:
    """Declare a tensor that reduces values at indices from data.

    For each point of the shape `domain`, `fcompute` returns `(index, value)`. An element that no
    point reaches holds the reducer's identity. An index outside `shape` is an error at run time.
    """
    if name == "scatter" and tracing.current.get():
        name = callers.assigned_name(callers.user_frame(sys._getframe(1))) or name
    if not isinstance(reducer, CommReducer):
        raise ExpressionError(
            f"{name} cannot reduce with {getattr(reducer, '__name__', reducer)!r}",
            hint="use te.sum, te.min, te.max, or a reducer from te.comm_reducer",
        )
    sizes, extents = as_shape(shape, name), as_shape(domain, f"the domain of {name}")
    names = axis_names(fcompute, len(extents), f"the domain of {name}", None)
    points = [axis_over(n, AxisKind.REDUCE, size) for n, size in zip(names, extents, strict=True)]
    with declaring_formula():
        result = fcompute(*[axis.var for axis in points])
    if not isinstance(result, tuple | list) or len(result) != 2 or any(e is None for e in result):
        raise ExpressionError(
            f"the formula of {name} must return a pair (index, value)",
            hint="with several dimensions, write lambda e, j: ((rows[e], j), values[e, j])",
        )
    indices = [as_count(each) for each in as_list(result[0])]
    if len(indices) != len(sizes):
        raise ExpressionError(
            f"{name} has the shape {format_shape(sizes)}, so it takes {len(sizes)} indices, "
            f"not {len(indices)}"
        )
    axes, renamed = [], dict[Var, Expr]()
    for at, (index, size) in enumerate(zip(indices, sizes, strict=True)):
        if index.dtype.is_float or index.dtype.lanes > 1:
            raise not_an_integer(f"an index of {name}", index)
        kept = next((e for e in points if e.var is index and _has_extent(e, size)), None)
        points = [each for each in points if each is not kept]
        axes.append(axis_over(f"ax{at}" if kept is None else kept.name, AxisKind.SPATIAL, size))
        renamed |= {} if kept is None else {kept.var: cast(axes[-1].var, kept.dtype)}
    rename = substitution(renamed)
    values = tuple(rename(as_expr(each)) for each in as_list(result[1]))
    value = values if isinstance(result[1], tuple | list) else values[0]
    indices = list(map(rename, indices))
    return scattered(name, axes, points, indices, value, None, reducer, resolved_tag(""))


def _has_extent(axis: IterVar, size: Expr) -> bool:
    return axis.dom is not None and to_index(axis.dom.extent) is to_index(size)


def scattered(
    name: str,
    axes: Sequence[IterVar],
    reduce_axes: Sequence[IterVar],
    indices: Sequence[Expr],
    value: Any,
    where: Any = None,
    reducer: CommReducer = sum_reducer,
    tag: str = "",
) -> Any:
    """A tensor over `axes` that reduces `value` at `indices`, for the terms where `where` holds.

    A dimension whose index is its own axis's variable is kept. The bounds, `where` and the indices
    may use the kept axes. The indices are evaluated and checked only where `where` holds.
    """
    running = list(reduce_axes) or [axis_over("once", AxisKind.REDUCE, const(1))]
    values = [as_expr(each) for each in as_list(value)]
    # Nested reductions are lifted first, or their stages would have the scattered axes too.
    together = CommReducer(lambda a, _: a, lambda *types: [const(0, t) for t in types], name)
    parts = together((*values, *indices), axis=running, where=where)
    lifted = lift_reductions(name, axes, parts, lambda *parts: ComputeOp(*parts).outputs)[0]
    assert isinstance(lifted, Reduce)
    values, indices = list(lifted.source[: len(values)]), lifted.source[len(values) :]
    with deep_recursion():
        tests = [
            equality(to_index(index), position_of(axis), to_index(axis.dom.extent))
            for axis, index in zip(axes, indices, strict=True)
            if axis.dom and index is not axis.var
        ]
    terms = tuple(values) if isinstance(value, tuple | list) else values[0]
    combiner = as_list(reducer(terms, axis=running))[0].combiner
    condition = conjunction([*conjuncts(lifted.condition), *tests])
    body = Reduce(combiner, running, lifted.ranges, values, (), condition).outputs()
    results = declared_op(name, axes, body, tag).results
    return results[0] if len(results) == 1 else results


def equality(index: Expr, position: Expr, size: Expr | None) -> Expr:
    operands = [index] if size is None else [index, size]
    return Binary(Op.EQ, Call(INDEX, SCATTERED, operands), position)


@dataclass(frozen=True, eq=False)
class Equality:
    """`index == position`, both indices. The position is a spatial axis, or its pieces."""

    index: Expr
    position: Expr
    # The size that the index must lie in. An equality that was written by hand has none.
    size: Expr | None


def marked_equality(test: Expr) -> Equality | None:
    """The parts of what `equality` made."""
    match test:
        case Binary(Op.EQ, Call(name, (index, *size)), position) if name == SCATTERED:
            return Equality(index, position, size[0] if size else None)
    return None


def _written_equality(test: Expr, spatial: set[AxisVar]) -> Equality | None:
    if not isinstance(test, Binary) or test.op is not Op.EQ or not test.a.dtype.is_integer:
        return None
    for index, other in ((test.a, test.b), (test.b, test.a)):
        side = other
        while isinstance(side, Cast) and side.dtype.is_integer and side.dtype.bits >= 32:
            side = side.value
        is_position = isinstance(side, AxisVar) or side.dtype is INDEX
        axes = {var for var in side.variables if isinstance(var, AxisVar)}
        if is_position and axes and axes <= spatial and index.has_loads and not side.has_loads:
            return Equality(cast(index, INDEX), cast(side, INDEX), None)
    return None


@dataclass(frozen=True, eq=False)
class Scatter:
    """A reduction as a scatter."""

    # With the equalities in its condition, in the form that `equality` gives.
    reduction: Reduce
    # The spatial axes that are solved, each with its equality.
    solved: dict[IterVar, Equality]
    # The rest of the condition.
    where: Expr
    # Whether it comes from `te.scatter`.
    is_checked: bool


def _selection(reduction: Reduce) -> tuple[list[Expr], list[Expr]]:
    """The terms and the parts of the condition. A term that is else the identity is conditional."""
    tests = conjuncts(reduction.condition)
    term, combiner = reduction.source[0], reduction.combiner
    inner = term.value if isinstance(term, Cast) else term
    if combiner.is_built_in and isinstance(inner, Select) and not reduction.init:
        condition, yes, no = inner.operands
        if cast(no, term.dtype) is combiner.identity[0]:
            return [cast(yes, term.dtype)], [*tests, *conjuncts(condition)]
    return list(reduction.source), tests


def as_scatter(op: object) -> Scatter | None:
    """The operation as a scatter, if it is from `te.scatter` or has such an equality by hand."""
    if not isinstance(op, ComputeOp) or (reduction := op.reduction) is None:
        return None
    is_checked = any(map(marked_equality, conjuncts(reduction.condition)))
    if not is_checked and (not reduction.combiner.is_built_in or reduction.has_calls):
        return None
    terms, tests = _selection(reduction)
    if is_checked:
        terms, tests = list(reduction.source), conjuncts(reduction.condition)
    spatial, reducing = {e.var for e in op.axis}, {e.var for e in reduction.axis}
    # An axis cannot be solved if it must be known before its index is.
    needed = {var for e in reduction.operands[: 2 * len(reduction.axis)] for var in e.variables}
    solved: dict[IterVar, Equality] = {}
    condition, rest = [], []
    for test in tests:
        found = marked_equality(test)
        if not is_checked and not reducing.isdisjoint(test.variables):
            found = _written_equality(test, spatial)
        needed |= (found.index if found else test).variables
        axes = [e for e in op.axis if found and e.var in found.position.variables]
        if found and axes and all(axis.var not in needed for axis in axes):
            solved |= dict.fromkeys(axes, found)
            condition.append(equality(found.index, found.position, found.size))
        else:
            condition.append(test)
            rest.append(Binary(Op.EQ, found.index, found.position) if found else test)
        needed |= test.variables
    if not solved and not is_checked:
        return None
    parts = reduction.combiner, reduction.axis, reduction.ranges, terms, reduction.init
    return Scatter(Reduce(*parts, conjunction(condition)), solved, conjunction(rest), is_checked)


def solved_axes(op: object) -> dict[IterVar, Expr]:
    """The scattered axes of an operation, each with the index that it equals."""
    found = as_scatter(op)
    return {axis: each.index for axis, each in found.solved.items()} if found else {}


def can_be_atomic(op: object) -> bool:
    """Whether it is a scatter whose terms GPU threads can combine by atomic updates."""
    found = as_scatter(op)
    if found is None:
        return False
    return found.reduction.combiner.is_built_in and found.reduction.dtype.lanes == 1
