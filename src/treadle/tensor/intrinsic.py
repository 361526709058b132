"""Tensor intrinsics: a small compute pattern, and the code that implements it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.errors import ExpressionError, Source, user_source
from treadle.ir.equality import declaring_formula
from treadle.ir.expr import Expr, Immutable, IntImm, Var
from treadle.ir.kernel import is_warp_call
from treadle.ir.stmt import Stmt
from treadle.ir.walk import all_expressions, calls, loads
from treadle.tensor.arguments import as_list
from treadle.tensor.buffers import DataVar, DeclaredBuffer, RawMemory, decl_buffer
from treadle.tensor.extern import check_fits
from treadle.tensor.operation import ComputeOp, Operation, PlaceholderOp, Tensor
from treadle.tensor.statements import as_statement


@dataclass(frozen=True, eq=False, repr=False)
class TensorIntrin(Immutable):
    """A tensor intrinsic, made by `te.decl_tensor_intrin` and used by `stage.tensorize`."""

    name: str
    op: ComputeOp
    inputs: list[Tensor]
    # The buffers of the inputs, and then those of the outputs.
    buffers: list[DeclaredBuffer]
    scalar_params: list[Var]
    body: Stmt | None
    reduce_init: Stmt | None
    reduce_update: Stmt | None
    source: Source
    # If it comes from `treadle.intrinsics`: the function that made it, and its arguments.
    recipe: tuple[str, dict[str, object]] | None = None

    @property
    def shape(self) -> tuple[Expr | int, ...]:
        """The shape of the tile that it writes."""
        return tuple(size.value if isinstance(size, IntImm) else size for size in self.op.shape)

    def tensor_of(self, buffer: DeclaredBuffer) -> Tensor:
        return [*self.inputs, *self.op.outputs][self.buffers.index(buffer)]

    @property
    def parts(self) -> list[Stmt]:
        return [each for each in (self.body, self.reduce_init, self.reduce_update) if each]

    @property
    def needs_a_warp(self) -> bool:
        """Whether the 32 threads of a warp run it together."""
        made = calls(expr for part in self.parts for expr in all_expressions(part))
        return any(map(is_warp_call, made))

    def __repr__(self) -> str:
        return f"TensorIntrin({self.name!r}, {self.op.body[0]})"


def _parts(given: Any, op: ComputeOp, name: str) -> list[Stmt | None]:
    parts = as_list(given)
    if len(parts) not in (1, 3) or all(each is None for each in parts[::2]):
        raise ExpressionError(
            f"the function of {name} must return one statement, or (body, reset, update)"
        )
    if op.reduction is None and parts[0] is None:
        raise ExpressionError(f"{name} has no reduction, so its function must return a body")
    what = f"what the function of {name} returns"
    return [None if each is None else as_statement(each, what) for each in [*parts, None, None][:3]]


def _check_reset(reset: Stmt, inputs: Sequence[DeclaredBuffer], name: str) -> None:
    exprs = all_expressions(reset)
    used = [e.source.buffer if isinstance(e.source, RawMemory) else e.source for e in loads(exprs)]
    used += [var.buffer for expr in exprs for var in expr.variables if isinstance(var, DataVar)]
    for buffer in inputs:
        if buffer in used:
            raise ExpressionError(
                f"the reset of {name} uses the input {buffer.name}, but runs before any is ready",
                hint="let the reset touch only the outputs",
            )


def decl_tensor_intrin(
    op: Operation | Tensor,
    fcompute: Callable[..., Any],
    name: str = "tensor_intrin",
    binds: Mapping[Tensor, DeclaredBuffer] | None = None,
    scalar_params: Sequence[Var] | None = None,
    default_buffer_params: Mapping[str, Any] | None = None,
) -> TensorIntrin:
    """Declare a tensor intrinsic whose pattern is `op`, a small compute over placeholders.

    `fcompute(ins, outs)` gets buffers, and `scalar_params` too if it has a third parameter. It
    returns one statement, or (body, reset, update) for a reduction.
    """
    op = op.op if isinstance(op, Tensor) else op
    if not isinstance(op, ComputeOp):
        raise ExpressionError(f"the pattern of {name} must be a te.compute, not {op!r}")
    for tensor in op.input_tensors:
        if not isinstance(tensor.op, PlaceholderOp):
            raise ExpressionError(
                f"the pattern of {name} reads {tensor.name}, which is not a placeholder",
                hint="write the whole pattern as one te.compute",
            )
    params = [getattr(each, "var", each) for each in scalar_params or ()]
    if not all(isinstance(each, Var) for each in params):
        raise ExpressionError(f"the scalar_params of {name} must be variables, not {params}")
    binds, allowed = binds or {}, list(inspect.signature(decl_buffer).parameters)[3:]
    if unknown := [each for each in default_buffer_params or () if each not in allowed]:
        raise ExpressionError(
            f"default_buffer_params cannot set {unknown[0]!r}", hint=f"use {', '.join(allowed)}"
        )
    buffers = [
        check_fits(binds[each], each.name, each.shape, each.dtype)
        if each in binds
        else decl_buffer(each.shape, each.dtype, each.name, **(default_buffer_params or {}))
        for each in (*op.input_tensors, *op.outputs)
    ]
    count = len(op.input_tensors)
    given: list[Any] = [buffers[:count], buffers[count:], params]
    try:
        inspect.signature(fcompute).bind(*given[:2])
        takes_params = bool(params) and len(inspect.signature(fcompute).parameters) > 2
    except TypeError:
        takes_params = True
    with declaring_formula():
        body, reset, update = _parts(fcompute(*given[: 2 + takes_params]), op, name)
    if reset is not None:
        _check_reset(reset, buffers[:count], name)
    return TensorIntrin(
        str(name), op, op.input_tensors, buffers, params, body, reset, update, user_source()
    )
