"""Tensors, and the operations that produce them."""

from __future__ import annotations

import functools
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from treadle.errors import ExpressionError, Source, user_source
from treadle.forking import cached_property
from treadle.ir.callers import user_frame
from treadle.ir.dtypes import DType, as_dtype
from treadle.ir.equality import in_formula
from treadle.ir.expr import ZERO, Expr, Immutable, Indexable, IntImm, Load, Op, Operand, Symbolic
from treadle.ir.misuse import no_truth
from treadle.ir.ops import as_count, as_expr, binary, cast, negative
from treadle.ir.printer import format_shape
from treadle.ir.walk import loads
from treadle.tensor.arguments import not_an_integer
from treadle.tensor.axis import AxisKind, IterVar, axis_over
from treadle.tensor.reduction import Reduce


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


def _tensor_operator(op: Op, name: str, reflected: bool = False) -> Any:
    def method(self: Tensor, other: Any) -> Tensor | Expr:
        operands = (other, self) if reflected else (self, other)
        if not self.shape and isinstance(other, Operand):
            return binary(op, *operands)
        return elementwise(name, functools.partial(binary, op), *operands)

    return method


class Tensor(Indexable, Immutable, Symbolic):
    """One output of an operation. Index it to read an element."""

    def __init__(self, op: Operation, value_index: int, dtype: DType) -> None:
        self.op, self.value_index = op, value_index
        self.name, self.shape, self.dtype = op.name, op.shape, dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __call__(self, *indices: Any) -> Expr:
        if len(indices) != self.ndim:
            raise ExpressionError(
                f"{self.name} has the shape {format_shape(self.shape)}, so it takes "
                f"{self.ndim} indices, not {len(indices)}"
            )
        return Load(self, [self._index(index) for index in indices])

    def _index(self, given: Any) -> Expr:
        if given is None or given is Ellipsis or isinstance(given, slice):
            raise ExpressionError(
                f"{self.name} cannot be sliced", hint="declare the slice with te.compute"
            )
        index = as_count(given)
        if index.dtype.is_float or index.dtype.lanes > 1:
            raise not_an_integer(f"an index of {self.name}", index)
        return index

    def __getitem__(self, indices: Any) -> Any:
        return TensorSlice(self, ())[indices]

    def __iter__(self) -> NoReturn:
        raise ExpressionError(f"{self.name} is one tensor, and cannot be unpacked or iterated over")

    __add__, __radd__ = _tensor_operator(Op.ADD, "T_add"), _tensor_operator(Op.ADD, "T_add", True)
    __sub__, __rsub__ = (
        _tensor_operator(Op.SUB, "T_subtract"),
        _tensor_operator(Op.SUB, "T_subtract", True),
    )
    __mul__, __rmul__ = (
        _tensor_operator(Op.MUL, "T_multiply"),
        _tensor_operator(Op.MUL, "T_multiply", True),
    )
    __truediv__, __rtruediv__ = (
        _tensor_operator(Op.DIV, "T_divide"),
        _tensor_operator(Op.DIV, "T_divide", True),
    )
    __floordiv__ = _tensor_operator(Op.FLOORDIV, "T_floor_divide")
    __rfloordiv__ = _tensor_operator(Op.FLOORDIV, "T_floor_divide", True)
    __mod__, __rmod__ = (
        _tensor_operator(Op.FLOORMOD, "T_mod"),
        _tensor_operator(Op.FLOORMOD, "T_mod", True),
    )

    __lt__, __le__ = _tensor_operator(Op.LT, "T_less"), _tensor_operator(Op.LE, "T_less_equal")
    __gt__, __ge__ = (
        _tensor_operator(Op.GT, "T_greater"),
        _tensor_operator(Op.GE, "T_greater_equal"),
    )
    __pow__ = __rpow__ = Operand.__pow__

    # Tensors compare by identity. A scalar tensor also compares with a number, and in a formula
    # with another scalar tensor.
    def __eq__(self, other: Any) -> Any:
        return self() == other if self._meets_number(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return self() != other if self._meets_number(other) else NotImplemented

    def _meets_number(self, other: object) -> bool:
        is_scalar = isinstance(other, Tensor) and not other.shape and other is not self
        is_number = isinstance(other, numbers.Real) or (is_scalar and in_formula.get())
        return is_number and not self.shape

    def __bool__(self) -> bool:
        """True, for `if bias:`. But a comparison, as in `max(A, B)`, has no truth value."""
        is_condition = self.dtype.is_bool and (not self.shape or self.op.tag == "broadcast")
        if is_condition and (frame := user_frame(sys._getframe(1))):
            raise no_truth(f"the tensor {self.name}", frame)
        return True

    __hash__ = object.__hash__

    def __neg__(self) -> Tensor:
        return elementwise("T_negative", negative, self)

    def astype(self, dtype: object) -> Tensor:
        return elementwise("T_cast", lambda value: cast(value, as_dtype(dtype)), self)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, shape={format_shape(self.shape)}, dtype={self.dtype!r})"


class TensorSlice(Operand):
    """A partly indexed tensor: the `A[i]` of `A[i][j]`."""

    def __init__(self, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.tensor, self.indices = tensor, indices

    def __getitem__(self, more: Any) -> Any:
        indices = self.indices + (tuple(more) if isinstance(more, tuple | list) else (more,))
        if len(indices) < self.tensor.ndim:
            return TensorSlice(self.tensor, indices)
        return self.tensor(*indices)

    def __iter__(self) -> NoReturn:
        self.tensor.__iter__()

    def as_expr(self) -> Expr:
        return self.tensor(*self.indices)

    def __repr__(self) -> str:
        return f"{self.tensor.name}{list(self.indices)}"


def _is_one(size: Expr) -> bool:
    return isinstance(size, IntImm) and size.value == 1


def _broadcast_shape(tensors: Sequence[Tensor]) -> list[Expr]:
    shape = []
    for position in range(-max(tensor.ndim for tensor in tensors), 0):
        sizes = [tensor.shape[position] for tensor in tensors if tensor.ndim >= -position]
        wide = [size for size in sizes if not _is_one(size)] or sizes
        if any(size != wide[0] for size in wide):
            described = " with ".join(f"{t.name} {format_shape(t.shape)}" for t in tensors)
            raise ExpressionError(
                f"cannot broadcast {described}",
                hint="each pair of sizes must be the same number or variable, or one must be 1",
            )
        shape.append(wide[0])
    return shape


def elementwise(
    name: str, formula: Callable[..., Expr], *operands: Any, tag: str = "broadcast"
) -> Tensor:
    """Apply `formula` to each element of tensors and scalars, which broadcast as in NumPy."""
    shape = _broadcast_shape([each for each in operands if isinstance(each, Tensor)])
    axes = [axis_over(f"ax{at}", AxisKind.SPATIAL, size) for at, size in enumerate(shape)]

    def element(operand: Any) -> Any:
        if not isinstance(operand, Tensor):
            return operand
        own = zip(axes[len(axes) - operand.ndim :], operand.shape, strict=True)
        return operand(*[ZERO if _is_one(size) else axis for axis, size in own])

    body = as_expr(formula(*map(element, operands)))
    return ComputeOp(name, axes, [body], tag=tag).output(0)
