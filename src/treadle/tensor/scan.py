"""`te.scan`: a recurrence, in which each row of a state is computed from earlier rows."""

from collections.abc import Mapping, Sequence
from typing import Any

from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index
from treadle.arith.linear import Linear
from treadle.arith.simplify import linear
from treadle.errors import ExpressionError
from treadle.ir.expr import TRUE, IntImm, Op
from treadle.ir.ops import binary, cast
from treadle.ir.printer import format_shape
from treadle.ir.walk import certain_loads, deep_recursion
from treadle.tensor.arguments import as_list
from treadle.tensor.axis import AxisKind, IterVar, Range, counting_dtype
from treadle.tensor.indexed import indexed, position_of, root_ranges
from treadle.tensor.operation import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first
from treadle.tensor.sizes import is_same_size
from treadle.tensor.tags import resolved_tag


class ScanOp(Operation):
    """`init` gives each state's first rows, and `update` the rest, along `scan_axis`."""

    def __init__(
        self,
        name: str,
        parts: tuple[list[Tensor], list[Tensor], list[Tensor]],
        inputs: list[Tensor],
        tag: str,
        attrs: Mapping[str, Any] | None,
    ) -> None:
        self.init, self.update, self.state_placeholder = parts
        self.inputs, states = inputs, self.state_placeholder
        super().__init__(name, states[0].shape, [each.dtype for each in states], tag, attrs)
        for tensor, state in zip(self.outputs, states, strict=True):
            tensor.shape = state.shape
        dtype = counting_dtype(self.init[0].shape[0], self.shape[0])
        first, end = cast(self.init[0].shape[0], dtype), cast(self.shape[0], dtype)
        span = Range(first, binary(Op.SUB, end, first))
        self.scan_axis = IterVar(f"{self.name}.idx", AxisKind.SPATIAL, span, dtype)

    @property
    def input_tensors(self) -> list[Tensor]:
        return list(dict.fromkeys([*self.init, *self.update]))


def _tensors(given: Any, role: str, name: str) -> list[Tensor]:
    tensors = as_list(given)
    if not all(isinstance(each, Tensor) for each in tensors):
        raise ExpressionError(f"the {role} of {name} must be a tensor or a list of them")
    return tensors


def _check_shapes(op_name: str, *parts: Sequence[Tensor]) -> None:
    inits, updates, states = parts
    if not states or not len(inits) == len(updates) == len(states):
        raise ExpressionError(
            f"{op_name} has {len(states)} states, {len(inits)} inits and {len(updates)} updates",
            hint="give one init and one update for each state",
        )
    for init, update, state in zip(*parts, strict=True):
        if not isinstance(state.op, PlaceholderOp) or not state.shape or states.count(state) > 1:
            raise ExpressionError(
                f"the state {state.name} of {op_name} must be a placeholder of its own, whose "
                "first dimension is time"
            )
        rest = state.shape[1:]
        wanted = [(each, (*states[0].shape[:1], *rest)) for each in (state, update)]
        for tensor, shape in [*wanted, (init, (*inits[0].shape[:1], *rest))]:
            fits = tensor.ndim == state.ndim and all(map(is_same_size, tensor.shape, shape))
            if not fits or tensor.dtype != state.dtype:
                raise ExpressionError(
                    f"in {op_name}, {tensor.name} must be {state.dtype} of shape "
                    f"{format_shape(shape)}, not {tensor.dtype} of shape "
                    f"{format_shape(tensor.shape)}",
                    hint="all states have the same rows, and an init differs only in having fewer",
                )
    first, end = inits[0].shape[0], states[0].shape[0]
    if isinstance(first, IntImm) and isinstance(end, IntImm) and first.value > end.value:
        raise ExpressionError(f"{inits[0].name} has {first} rows, but {op_name} has only {end}")


def _check_causality(op: ScanOp) -> None:
    """Refuse a read that certainly touches a row which is not computed yet, or does not exist."""
    states = {state.op: state for state in op.state_placeholder}
    for init in op.init:
        if early := [each for each in producers_first([init.op]) if each in states]:
            raise ExpressionError(
                f"the init {init.name} of {op.name} reads the state {early[0].name}",
                hint="compute the first rows from the inputs alone",
            )
    for update, (ahead, state) in _row_offsets(op, 1).items():
        if ahead >= 0:
            row = f"t + {ahead}" if ahead else "t"
            raise ExpressionError(
                f"row t of the update {update.name} reads row {row} of {state.name}, which "
                f"{op.name} has not computed yet",
                hint=f"read only earlier rows, as in {state.name}[t - 1, ...]",
            )
    for update, (ahead, state) in _row_offsets(op, -1).items():
        first = op.init[0].shape[0]
        if isinstance(first, IntImm) and first.value + ahead < 0:
            raise ExpressionError(
                f"row t of the update {update.name} reads row t - {-ahead} of {state.name}, which "
                f"does not exist at the first time step, t = {first}",
                hint=f"give the init {-ahead} rows, or guard the read with te.if_then_else",
            )


def _row_offsets(op: ScanOp, sign: int) -> dict[Tensor, tuple[int, Tensor]]:
    """For each update: an offset d, and a state whose row t + d its row t certainly reads.

    The offset is the greatest such one if `sign` is 1, and the least if it is -1.
    """
    offsets: dict[Operation, tuple[int, Tensor]] = {e.op: (0, e) for e in op.state_placeholder}
    for cell in producers_first([each.op for each in op.update]):
        if not isinstance(cell, ComputeOp) or not cell.axis:
            continue
        if not any(tensor.op in offsets for tensor in cell.input_tensors):
            continue
        time, typed = Linear.of(position_of(cell.axis[0])), indexed(cell)
        if typed.reduction is not None and typed.reduction.condition is not TRUE:
            continue
        for load in certain_loads(
            typed.body if typed.reduction is None else typed.reduction.source
        ):
            if isinstance(load.source, Tensor) and load.source.op in offsets and load.indices:
                gap = _furthest(typed, linear(load.indices[0], Facts()), sign) - time
                ahead, state = offsets[load.source.op]
                ahead += gap.constant
                if not gap.terms and (
                    cell not in offsets or sign * ahead > sign * offsets[cell][0]
                ):
                    offsets[cell] = ahead, state
    return {update: offsets[update.op] for update in op.update if update.op in offsets}


def _furthest(op: ComputeOp, row: Linear, sign: int) -> Linear:
    """The maximum of `row` over the reduction axes if `sign` is 1, or its minimum if -1."""
    ranges = root_ranges(op)
    for axis in reversed(op.reduce_axis):
        scale, span = row.terms.get(position_of(axis), 0), ranges[axis]
        last = linear(to_index(span.extent), Facts()) - 1
        end = Linear.of(span.min) + last * int(scale * sign > 0)
        row = row.without(position_of(axis)) + end * scale
    return row


def scan(
    init: Any,
    update: Any,
    state_placeholder: Any,
    inputs: Any = None,
    name: str = "scan",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """Declare a recurrence along the first dimension, and return the state (a list for several).

    `init` gives the first rows. `update` gives the rest, and reads earlier rows of
    `state_placeholder`.
    """
    parts = (
        _tensors(init, "init", name),
        _tensors(update, "update", name),
        _tensors(state_placeholder, "state_placeholder", name),
    )
    _check_shapes(name, *parts)
    given = _tensors([] if inputs is None else inputs, "inputs", name)
    op = ScanOp(name, parts, given, resolved_tag(tag), attrs)
    with deep_recursion():
        _check_causality(op)
    return op.output(0) if op.num_outputs == 1 else list(op.outputs)
