"""Tensors, and the operations that produce them."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from treadle.errors import ExpressionError, Source, user_source
from treadle.forking import cached_property
from treadle.ir import misuse, tracing
from treadle.ir.callers import user_frame
from treadle.ir.dtypes import DType
from treadle.ir.equality import in_formula, varies
from treadle.ir.expr import Expr, Immutable, Load, Op, Operand
from treadle.ir.misuse import no_truth
from treadle.ir.ops import as_count, as_expr, binary
from treadle.ir.printer import format_shape
from treadle.ir.walk import loads
from treadle.tensor.arguments import not_an_integer
from treadle.tensor.axis import AxisKind, IterVar, axis_over
from treadle.tensor.einsum import matmul
from treadle.tensor.nesting import is_one_reduction, lift_reductions
from treadle.tensor.reduction import Reduce
from treadle.tensor.whole import Formula, WholeTensor, elementwise, sliced, wrapped


class Operation(Immutable):
    """The producer of one or more tensors of the same shape."""

    def __init__(
        self,
        name: str,
        shape: tuple[Expr, ...],
        dtypes: Sequence[DType],
        tag: str = "",
        attrs: Mapping[str, Any] | None = None,
        source: Source | None = None,
    ) -> None:
        self.name, self.shape, self.tag, self.attrs = str(name), shape, tag, dict(attrs or {})
        self.source = source or user_source()
        self.outputs = tuple(Tensor(self, index, dtype) for index, dtype in enumerate(dtypes))
        # The outputs that were returned to the user.
        self.results = self.outputs
        for tensor in self.outputs if len(dtypes) > 1 else ():
            tensor.name = f"{self.name}.v{tensor.value_index}"

    @property
    def num_outputs(self) -> int:
        return len(self.outputs)

    def output(self, index: int) -> Tensor:
        if not 0 <= index < self.num_outputs:
            raise ExpressionError(f"{self.name} has no output {index}: it has {self.num_outputs}")
        return self.outputs[index]

    @property
    def input_tensors(self) -> list[Tensor]:
        return []

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class PlaceholderOp(Operation):
    """An input, which the caller supplies."""

    @property
    def dtype(self) -> DType:
        return self.outputs[0].dtype


@dataclass(frozen=True, eq=False)
class Origin:
    """For a cache or an rfactor stage: the declared tensor's element that each element feeds.

    Lowering uses it to keep the stage from computing more than the declared program does.
    """

    op: Operation
    coordinates: tuple[Expr, ...]
    # The outputs of a scan or of hand-written code may differ in shape.
    output: int = 0


class ComputeOp(Operation):
    """An operation that computes each element from a formula of its indices."""

    def __init__(
        self,
        name: str,
        axis: Sequence[IterVar],
        body: Sequence[Expr],
        tag: str = "",
        attrs: Mapping[str, Any] | None = None,
        source: Source | None = None,
        origin: Origin | None = None,
        has_typed_indices: bool = False,
    ) -> None:
        self.axis, self.body, self.origin = list(axis), list(body), origin
        self.has_typed_indices = has_typed_indices
        shape = tuple(each.dom.extent for each in axis if each.dom)
        super().__init__(name, shape, [each.dtype for each in body], tag, attrs, source)

    @property
    def reduction(self) -> Reduce | None:
        return self.body[0] if isinstance(self.body[0], Reduce) else None

    @property
    def reduce_axis(self) -> list[IterVar]:
        return [] if self.reduction is None else list(self.reduction.axis)

    @cached_property
    def _inputs(self) -> list[Tensor]:
        sources = dict.fromkeys(load.source for load in loads(self.body))
        return [source for source in sources if isinstance(source, Tensor)]

    @property
    def input_tensors(self) -> list[Tensor]:
        """The tensors read, each once: left to right, and an index before what it indexes."""
        return list(self._inputs)

    def with_body(self, body: Sequence[Expr], has_typed_indices: bool = False) -> ComputeOp:
        typed = has_typed_indices or self.has_typed_indices
        details = self.tag, self.attrs, self.source, self.origin
        return ComputeOp(self.name, self.axis, body, *details, has_typed_indices=typed)


def producers_first(outputs: Sequence[Operation]) -> list[Operation]:
    order: list[Operation] = []
    seen: set[Operation] = set()
    pending = [(op, False) for op in reversed(outputs)]
    while pending:
        op, expanded = pending.pop()
        if expanded:
            order.append(op)
        elif op not in seen:
            seen.add(op)
            pending.append((op, True))
            pending += [(tensor.op, False) for tensor in reversed(op.input_tensors)]
    return order


def declared_op(
    name: str,
    axes: Sequence[IterVar],
    results: Sequence[Expr],
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> ComputeOp:
    """The operation of a formula as the user wrote it. A nested reduction gets its own."""
    body = lift_reductions(name, axes, results, lambda *parts: ComputeOp(*parts).outputs)
    chosen = list(range(len(body)))
    if is_one_reduction(body):
        # Outputs that the user leaves out are still needed to compute the others.
        reductions = [each for each in body if isinstance(each, Reduce)]
        body, chosen = list(reductions[0].outputs()), [each.value_index for each in reductions]
    op = ComputeOp(name, axes, body, tag, attrs)
    op.results = tuple(map(op.output, chosen))
    return op


class Tensor(WholeTensor, Immutable):
    """One output of an operation. Index it to read an element."""

    def __init__(self, op: Operation, value_index: int, dtype: DType) -> None:
        self.op, self.value_index = op, value_index
        self.name, self.shape, self.dtype = op.name, op.shape, dtype

    @staticmethod
    def declare(name: str, shape: Sequence[Expr], formula: Formula, tag: str) -> Tensor:
        axes = [axis_over(f"ax{at}", AxisKind.SPATIAL, size) for at, size in enumerate(shape)]
        return declared_op(name, axes, [as_expr(formula(*axes))], tag).results[0]

    def __call__(self, *indices: Any) -> Expr:
        if len(indices) != self.ndim:
            raise self._wrong_rank(len(indices))
        return Load(self, [self._index(at, index) for at, index in enumerate(indices)])

    def _wrong_rank(self, count: int) -> ExpressionError:
        return ExpressionError(
            f"{self.name} has the shape {format_shape(self.shape)}, so it takes {self.ndim} "
            f"indices, not {count}"
        )

    def _index(self, dimension: int, given: Any) -> Expr:
        if isinstance(given, WholeTensor) and given.shape:
            raise ExpressionError(
                f"{self.name} cannot be indexed by the whole tensor {given.name}",
                hint=f"use treadle.oplib.take, or {self.name}[{given.name}[i]] in a te.compute",
            )
        index = as_count(given)
        if index.dtype.is_float or index.dtype.lanes > 1:
            raise not_an_integer(f"an index of {self.name}", index)
        is_from_the_end = isinstance(given, int) and given < 0 and tracing.current.get()
        return wrapped(self, dimension, index) if is_from_the_end else index

    def __getitem__(self, given: Any) -> Any:
        indices = tuple(given) if isinstance(given, tuple | list) else (given,)
        if isinstance(given, list) and tracing.current.get() and not in_formula.get():
            raise ExpressionError(
                f"{self.name} cannot be indexed by a list", hint="use treadle.oplib.take"
            )
        if any(each is None or each is Ellipsis or isinstance(each, slice) for each in indices):
            return sliced(self, indices)
        return TensorSlice(self, indices) if len(indices) < self.ndim else self(*indices)

    def __iter__(self) -> NoReturn:
        raise ExpressionError(f"{self.name} is one tensor, and cannot be unpacked or iterated over")

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    # Tensors compare by identity, so that lists of them work. With a number, or a scalar tensor in
    # a formula, the elements are compared. In a `jit` function they always are.
    def __eq__(self, other: Any) -> Any:
        return self._compare(Op.EQ, other)

    def __ne__(self, other: Any) -> Any:
        return self._compare(Op.NE, other)

    def _compare(self, op: Op, other: Any) -> Any:
        is_scalar = isinstance(other, Tensor) and not other.shape and other is not self
        if not self.shape and (isinstance(other, numbers.Real) or (is_scalar and in_formula.get())):
            return self() == other if op is Op.EQ else self() != other
        is_traced = tracing.current.get() and user_frame(sys._getframe(2))
        if is_traced and isinstance(other, numbers.Real | Tensor | Operand):
            name = "T_equal" if op is Op.EQ else "T_not_equal"
            return elementwise(name, lambda a, b: binary(op, a, b), self, other)
        return NotImplemented

    def __bool__(self) -> bool:
        """True, for `if bias:`. But a comparison, as in `max(A, B)`, has no truth value."""
        is_condition = self.dtype.is_bool and (not self.shape or self.op.tag == "broadcast")
        if is_condition and (frame := user_frame(sys._getframe(1))):
            raise no_truth(f"the tensor {self.name}", frame)
        return True

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, shape={format_shape(self.shape)}, dtype={self.dtype!r})"


misuse.explain_methods(Tensor, "a te tensor", misuse.TENSOR_METHODS)


class TensorSlice(Tensor):
    """A partly indexed tensor: the `A[i]` of `A[i][j]`, or a row such as `A[0]`.

    Its elements are read from the tensor itself. It gets a stage only if its `op` is asked for.
    """

    def __init__(self, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.tensor, self.indices = tensor, indices
        self.name, self.dtype, self.value_index = tensor.name, tensor.dtype, 0

    @property
    def shape(self) -> tuple[Expr, ...]:  # type: ignore[override]
        indices = [self.tensor._index(at, each) for at, each in enumerate(self.indices)]
        if any(varies(var) for index in indices for var in index.variables):
            raise self.tensor._wrong_rank(len(indices))
        return self.tensor.shape[len(indices) :]

    @cached_property
    def op(self) -> Operation:
        op = self.declare("T_slice", self.shape, self, "injective").op
        op.outputs = op.results = (self,)
        return op

    def __call__(self, *indices: Any) -> Expr:
        first = [
            wrapped(self.tensor, at, as_count(each)) if isinstance(each, int) and each < 0 else each
            for at, each in enumerate(self.indices)
        ]
        return self.tensor(*first, *indices)

    def __getitem__(self, more: Any) -> Any:
        return self.tensor[
            self.indices + (tuple(more) if isinstance(more, tuple | list) else (more,))
        ]

    def __repr__(self) -> str:
        return f"{self.tensor.name}{list(self.indices)}"
