"""`tir.decl_buffer`: the buffers that tensor intrinsics and hand-written kernels declare."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from treadle.errors import ExpressionError, user_source
from treadle.ir.calls import Pointer
from treadle.ir.dtypes import HANDLE, DType, as_dtype
from treadle.ir.expr import Expr, Immutable, Indexable, Load, Op, Ramp, Var, note_sizes
from treadle.ir.memory import GLOBAL, Buffer, Scope
from treadle.ir.ops import as_count, binary, broadcast, const, meet
from treadle.ir.printer import format_shape
from treadle.ir.stmt import Stmt, Store
from treadle.tensor.arguments import as_list, not_an_integer
from treadle.tensor.declare import as_shape

_ACCESS = {"r": 1, "w": 2, "rw": 3, "wr": 3}


class DataVar(Var):
    """A buffer's `data`: the base address of the storage that it is a view of."""

    __slots__ = ("buffer",)
    buffer: DeclaredBuffer


class RawMemory(Indexable):
    """A buffer's memory as a flat array from its first element on, ignoring its strides."""

    def __init__(self, buffer: DeclaredBuffer) -> None:
        self.buffer, self.name, self.shape, self.dtype = buffer, buffer.name, (), buffer.dtype


class DeclaredBuffer(Buffer, Immutable):
    """A declared layout for a region of a tensor. Its variables are bound where it is used."""

    READ, WRITE = 1, 2

    def __init__(self, name: str, shape: tuple[Expr, ...], dtype: DType, scope: str = "") -> None:
        super().__init__(name, shape, dtype, user_source(), Scope.named(scope) if scope else GLOBAL)
        self.strides: tuple[Expr, ...] = ()
        self.has_scope = bool(scope)
        self.data = DataVar(name, HANDLE)
        self.data.buffer = self
        self.elem_offset: Expr = const(0)
        self.offset_factor = 0
        # In bytes, if the author asked for one.
        self.alignment: int | None = None
        self.broadcasts = False
        self._raw = RawMemory(self)

    @property
    def data_alignment(self) -> int:
        return self.alignment or 64

    def access_ptr(
        self,
        access_mask: str | int,
        ptr_type: str = "handle",
        content_lanes: int = 1,
        offset: Any = 0,
        extent: Any = None,
    ) -> Expr:
        """The address `offset` elements, or vectors of `content_lanes`, past the first."""
        mask = _ACCESS.get(access_mask) if isinstance(access_mask, str) else access_mask
        if mask not in (1, 2, 3):
            raise ExpressionError(
                f"unknown access mask {access_mask!r} for {self.name}", hint='use "r", "w" or "rw"'
            )
        index = self._index(binary(Op.MUL, offset, content_lanes))
        return Pointer(Load(self._raw, [index]), mask != 2, mask != 1)

    def _index(self, given: Any) -> Expr:
        index = as_count(given)
        if not index.dtype.is_integer and not index.dtype.is_bool:
            raise not_an_integer(f"an index of {self.name}", index)
        return index

    def element(self, where: Any, dtype: object = None) -> Load:
        """One element, or as many neighbours along the last dimension as `dtype` has lanes."""
        indices = [self._index(each) for each in as_list(where)]
        if len(indices) not in (1, len(self.shape)):
            raise ExpressionError(
                f"{self.name} has the shape {format_shape(self.shape)}, so it takes "
                f"{len(self.shape)} indices or one flat index, not {len(indices)}"
            )
        if any(each.dtype.lanes > 1 for each in indices[:-1]):
            raise ExpressionError(f"only the last index of {self.name} can be a vector")
        load = Load(self, indices)
        wanted = load.dtype if dtype is None else as_dtype(dtype)
        if wanted is load.dtype:
            return load
        if wanted.scalar is not load.dtype or not indices:
            raise ExpressionError(
                f"{self.name} holds {self.dtype}, so it cannot be accessed as {wanted}",
                hint="convert the value with .astype, or with tir.reinterpret",
            )
        lanes = Ramp(indices[-1], const(1, indices[-1].dtype), wanted.lanes)
        return Load(self, [*indices[:-1], lanes])

    def vload(self, begin: Any, dtype: object = None) -> Expr:
        """The element at `begin`, or a vector of `dtype` that starts there."""
        return self.element(begin, dtype)

    def vstore(self, begin: Any, value: Any) -> Stmt:
        """A statement that stores an element at `begin`, or a vector that starts there."""
        kind = numbers.Real if self.dtype.is_float else numbers.Integral
        if isinstance(value, kind) and isinstance(value, numbers.Integral) != self.dtype.is_float:
            value = const(value, self.dtype)
        value, place = meet(value, self.dtype), self.element(begin)
        if value.dtype is place.dtype.scalar:
            value = broadcast(value, place.dtype.lanes)
        return Store(self, self.element(begin, value.dtype).indices, value)

    def __getitem__(self, where: Any) -> Expr:
        return self.element(where)

    __iter__ = None


def _integer(given: Any, what: str) -> Expr:
    value = as_count(given)
    if not value.dtype.is_integer or value.dtype.lanes > 1 or value.has_loads:
        raise ExpressionError(f"{what} must be a whole number or a te.var, not {given!r}")
    return value


def decl_buffer(
    shape: Any,
    dtype: object = None,
    name: str = "buffer",
    data: Var | None = None,
    strides: Sequence[Any] | None = None,
    elem_offset: Any = None,
    scope: str = "",
    data_alignment: int = -1,
    offset_factor: int = 0,
    buffer_type: str = "",
) -> DeclaredBuffer:
    """Declare the layout that an intrinsic or a kernel requires of a tensor.

    Without `strides` the region must be compact, and without `offset_factor` or `elem_offset` it
    must be at the start of its storage. These count elements; `data_alignment` counts bytes.
    """
    element = as_dtype("float32" if dtype is None else dtype)
    buffer = DeclaredBuffer(str(name), as_shape(shape, name), element, scope)
    if strides is not None and len(strides):
        if len(strides) != len(buffer.shape):
            raise ExpressionError(
                f"{name} has {len(buffer.shape)} dimensions, but {len(strides)} strides"
            )
        buffer.strides = tuple(_integer(each, f"a stride of {name}") for each in strides)
    if not isinstance(offset_factor, numbers.Integral) or offset_factor < 0:
        raise ExpressionError(
            f"the offset_factor of {name} must be 0 or more, not {offset_factor!r}"
        )
    buffer.offset_factor = int(offset_factor)
    if elem_offset is not None:
        buffer.elem_offset = _integer(elem_offset, f"the elem_offset of {name}")
    elif offset_factor:
        buffer.elem_offset = Var(f"{name}.elem_offset")
    note_sizes([*buffer.strides, buffer.elem_offset])
    is_number = isinstance(data_alignment, numbers.Integral)
    if not is_number or (data_alignment > 0 and data_alignment & data_alignment - 1):
        raise ExpressionError(
            f"the data_alignment of {name} must be a power of two, not {data_alignment!r}"
        )
    buffer.alignment = int(data_alignment) if data_alignment > 0 else None
    if buffer_type not in ("", "auto_broadcast"):
        raise ExpressionError(f"unknown buffer_type {buffer_type!r}", hint='use "auto_broadcast"')
    buffer.broadcasts = bool(buffer_type)
    if data is not None:
        if not isinstance(data, DataVar) or data.buffer.dtype is not element:
            raise ExpressionError(f"the data of {name} must be that of another {element} buffer")
        buffer.data = data
    return buffer
