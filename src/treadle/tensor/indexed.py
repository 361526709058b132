"""Convert a compute operation's indices to the index dtype, for scheduling and lowering."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence

from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index, with_indices
from treadle.arith.linear import Linear
from treadle.arith.simplify import linear, simplify
from treadle.errors import ExpressionError
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Cast, Expr, IntImm, Var
from treadle.ir.ops import cast
from treadle.ir.walk import deep_recursion, substitution
from treadle.tensor.axis import AxisVar, IterVar, Range
from treadle.tensor.operation import ComputeOp
from treadle.tensor.reduction import Reduce


def position_of(axis: IterVar) -> Expr:
    """An axis as it appears in an index."""
    return Cast(INDEX, axis.var)


def variable_binding(values: Mapping[Var, Expr]) -> Callable[[Expr], Expr]:
    """A function that substitutes values for variables. Integer values are given as indices."""
    mapping: dict[Expr, Expr] = {}
    for var, value in values.items():
        mapping[var] = cast(value, var.dtype)
        mapping |= {Cast(INDEX, var): value} if value.dtype is INDEX else {}
    return substitution(mapping)


def axis_binding(values: Mapping[IterVar, Expr]) -> Callable[[Expr], Expr]:
    """A function that substitutes index expressions for axes."""
    return variable_binding({axis.var: value for axis, value in values.items()})


def index_range(span: Range) -> Range:
    return Range(simplify(to_index(span.min), Facts()), simplify(to_index(span.extent), Facts()))


def root_ranges(op: ComputeOp) -> dict[IterVar, Range]:
    """The range of each of the operation's own axes, spatial first, as indices."""
    declared = [axis.dom for axis in op.axis if axis.dom]
    declared += [] if op.reduction is None else op.reduction.ranges
    with deep_recursion():
        return dict(zip(op.axis + op.reduce_axis, map(index_range, declared), strict=True))


def _check_axes(op: ComputeOp) -> None:
    own = {axis.var for axis in op.axis + op.reduce_axis}
    foreign = {var for each in op.body for var in each.variables - own if isinstance(var, AxisVar)}
    if foreign:
        var = min(foreign, key=lambda var: var.serial)
        raise ExpressionError(
            f"{op.name} uses the axis {var.name} (made at {var.source}), which is neither one of "
            "its indices nor an axis that it reduces over",
            source=op.source,
            hint=f"reduce over it, as in te.sum(..., axis={var.name})",
        )


def _strides(shapes: Sequence[Sequence[Expr]]) -> set[int]:
    """The constant sizes, and the products that flatten an index."""
    found: set[int] = set()
    for shape in shapes:
        sizes = [size.value for size in reversed(shape) if isinstance(size, IntImm)]
        found.update(sizes, itertools.accumulate(sizes, operator.mul))
    return found


def indexed(op: ComputeOp) -> ComputeOp:
    """`op` with all its index arithmetic in the index dtype."""
    if op.has_typed_indices:
        return op
    _check_axes(op)
    ranges = root_ranges(op)
    shapes = [op.shape, *(tensor.shape for tensor in op.input_tensors)]
    positions = {var for shape in shapes for size in shape for var in size.variables}
    positions.update(axis.var for axis in ranges)
    offsets = {axis: Linear.of(position_of(axis)) - Linear.of(ranges[axis].min) for axis in ranges}
    facts = Facts().given(offsets.values())
    facts = facts.given(Linear.of(ranges[axis].extent) - 1 - offsets[axis] for axis in ranges)
    with deep_recursion():
        body = [with_indices(each, positions, facts, _strides(shapes)) for each in op.body]
        if isinstance(first := body[0], Reduce):
            bounds = first.operands[: 2 * len(first.axis)]
            typed = [linear(to_index(bound), Facts()).expr() for bound in bounds]
            body = list(first.with_operands([*typed, *first.operands[len(typed) :]]).outputs())
    return op.with_body(body, has_typed_indices=True)
