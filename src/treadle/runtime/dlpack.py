"""Sharing memory with other libraries through DLPack.

NumPy's own importer knows no bfloat16, and makes arrays from older exporters read-only.
"""

import contextlib
import ctypes
import functools
import struct
import sys
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.codegen.signature import type_code
from treadle.errors import ArgumentError, ExpressionError
from treadle.forking import safe_lock
from treadle.ir.dtypes import DType, as_dtype
from treadle.runtime import libraries
from treadle.runtime.device import CPU, CUDA, Device
from treadle.runtime.execution_engine import keep_forever
from treadle.runtime.strided import Layout, compact_strides

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
# Pinned memory is the CPU's, and managed memory a GPU's.
_OWNING_DEVICES = {3: CPU, 13: CUDA}
# As a stream: the producer need not order anything.
NO_STREAM = -1
_READ_ONLY, _IS_A_COPY = 1, 2
_VERSIONED = b"dltensor_versioned"
_USED_NAMES = {b"dltensor": b"used_dltensor", _VERSIONED: b"used_dltensor_versioned"}
# A capsule points at its name, and reads it when it is freed.
keep_forever(tuple(_USED_NAMES.values()))
_consuming = safe_lock()
# It keeps the GIL, as the destructor of a capsule would.
_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
# Whether two layouts overlap is a knapsack problem, and NumPy gives up after this many tries.
_MOST_OVERLAP_WORK: Any = 1 << 20
# An address that is never read, and from which no stride reaches zero.
_ANYWHERE = 1 << 62


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Described:
    """An array, and as `tensor` the bytes of its DLTensor, which point into this object."""

    __slots__ = ("_layout", "shape", "tensor")

    def __init__(
        self,
        address: int,
        device: Device,
        shape: tuple[int, ...],
        dtype: DType,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        """`strides` count elements. Without them it is compact."""
        self.shape = shape
        self._layout, fields = _array_fields(
            device.device_type, device.device_id, shape, dtype, strides
        )
        self.tensor = address.to_bytes(_Tensor.data.size, sys.byteorder) + fields


@functools.lru_cache(maxsize=1024)
def _array_fields(
    kind: int, number: int, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None
) -> tuple[object, bytes]:
    """All of an array's DLTensor but its address, after the object that it points into."""
    words = ctypes.c_int64 * len(shape)
    layout = words(*shape), words(*(compact_strides(shape, 1) if strides is None else strides))
    element = type_code(dtype), 8 * dtype.scalar.bytes, dtype.lanes
    tensor = _Tensor(0, kind, number, len(shape), *element, *layout)
    return layout, bytes(tensor)[_Tensor.data.size :]


@functools.cache
def _scalar_fields(dtype: DType) -> bytes:
    """All of a scalar's DLTensor but its address."""
    tensor = _Tensor(0, CPU, 0, 0, type_code(dtype), 8 * dtype.scalar.bytes, dtype.lanes)
    return bytes(tensor)[_Tensor.data.size :]


def scalar_tensor(value: ctypes.Array[ctypes.c_char], dtype: DType) -> bytes:
    """The DLTensor of one value on the CPU. It points into `value`."""
    return struct.pack("P", ctypes.addressof(value)) + _scalar_fields(dtype)


class _Unversioned(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("manager", ctypes.c_void_p), ("deleter", _Deleter))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", _Deleter),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_rename_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)


class _ExchangeApi(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("previous", ctypes.c_void_p),
        ("allocate", ctypes.c_void_p),
        ("export", ctypes.c_void_p),
        ("adopt", ctypes.c_void_p),
        ("read", ctypes.c_void_p),
        ("work_stream", ctypes.c_void_p),
    )


def exchange_functions(array_type: type) -> tuple[int, int] | None:
    """A library's C functions that fill a DLTensor from an array, and give the current stream."""
    capsule = getattr(array_type, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return None
    api = _ExchangeApi.from_address(_capsule_pointer(capsule, _capsule_name(capsule)))
    return (api.read, api.work_stream) if api.version[0] == 1 and api.read else None


def is_exporter(value: object) -> bool:
    is_array = hasattr(value, "__dlpack__") and not isinstance(value, type)
    return is_array or type(value).__name__ == "PyCapsule"


def _open(capsule: object, what: str) -> _Unversioned | _Versioned:
    name = _capsule_name(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if name == b"dltensor":
        return _Unversioned.from_address(_capsule_pointer(capsule, name))
    if name != _VERSIONED:
        raise ArgumentError(
            f"{what} is not a DLPack capsule, or is one that was already used",
            hint="a capsule can be used only once: pass the array itself, or keep what "
            "treadle.nd.from_dlpack gives",
        )
    managed = _Versioned.from_address(_capsule_pointer(capsule, name))
    if managed.version[0] != 1:
        raise ArgumentError(f"{what} has DLPack version {managed.version[0]}, which is unknown")
    return managed


class _Consumed:
    """The tensor of a capsule, which nobody else can take now. It is deleted with this object."""

    __slots__ = ("_address", "_deleter")

    def __init__(self, capsule: object, managed: _Unversioned | _Versioned) -> None:
        _rename_capsule(capsule, _USED_NAMES[_capsule_name(capsule)])
        self._address, self._deleter = ctypes.addressof(managed), managed.deleter

    def __del__(self) -> None:
        if self._deleter:
            self._deleter(self._address)


class Borrowed(NamedTuple):
    """An array that passes between libraries. Dropping its owner gives the memory back."""

    owner: object
    device: Device
    # A vector's lanes are its last dimension.
    layout: Layout
    dtype: DType
    is_writeable: bool


def _device(device_type: int, device_id: int) -> Device:
    kind = _OWNING_DEVICES.get(device_type, int(device_type))
    return Device(kind, 0 if kind == CPU else int(device_id))


def _not_shared(what: str, error: Exception) -> ArgumentError:
    return ArgumentError(f"{what} cannot share its memory: {error}")


def device_of(exporter: Any, what: str) -> Device:
    if not hasattr(exporter, "__dlpack__"):
        tensor = _open(exporter, what).tensor
        return _device(tensor.device_type, tensor.device_id)
    try:
        has_device = hasattr(exporter, "__dlpack_device__")
        return _device(*exporter.__dlpack_device__()) if has_device else Device(CPU)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise _not_shared(what, error) from error


def _capsule_of(exporter: Any, what: str, **options: int) -> object:
    if not hasattr(exporter, "__dlpack__"):
        return exporter
    with libraries.exporting(exporter, what) as array:
        try:
            try:
                return array.__dlpack__(max_version=(1, 0), **options)
            except TypeError:  # An exporter from before DLPack 1.0.
                return array.__dlpack__(**options)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise _not_shared(what, error) from error


def _dtype_of(tensor: _Tensor, what: str) -> DType:
    kind = _KINDS.get(tensor.code, f"DLPack type {tensor.code} of width ")
    name = "bool" if (kind, tensor.bits) == ("bool", 8) else f"{kind}{tensor.bits}"
    with contextlib.suppress(ExpressionError):
        if 8 * as_dtype(name).bytes == tensor.bits:
            return as_dtype(name)
    raise ArgumentError(f"{what} has the dtype {name}, which no kernel takes")


def _layout_of(tensor: _Tensor, dtype: DType, what: str) -> Layout:
    lanes = [tensor.lanes] if tensor.lanes > 1 else []
    shape = (*tensor.shape[: tensor.ndim], *lanes)
    if tensor.strides:
        outer = (each * tensor.lanes * dtype.bytes for each in tensor.strides[: tensor.ndim])
        strides = (*outer, *[dtype.bytes] * len(lanes))
    else:
        strides = compact_strides(shape, dtype.bytes)
    if not tensor.data and 0 not in shape:
        raise ArgumentError(f"{what} has a shape but no memory", hint="pass a real array")
    return Layout((tensor.data or 0) + tensor.byte_offset, shape, strides, dtype.bytes)


def borrow(exporter: object, device: Device, what: str, **options: int) -> Borrowed:
    """The memory of `exporter`, which is on `device`. `what` names it in an error."""
    capsule = _capsule_of(exporter, what, **options)
    with _consuming:
        managed = _open(capsule, what)
        tensor, flags = managed.tensor, managed.flags if isinstance(managed, _Versioned) else 0
        _require_on(device, _device(tensor.device_type, tensor.device_id), what)
        dtype = _dtype_of(tensor, what)
        layout = _layout_of(tensor, dtype, what)
        owner = _Consumed(capsule, managed)
    # Writing to a copy would lose the result, and so would writing twice to one place.
    is_fixed = flags & (_READ_ONLY | _IS_A_COPY) or overlaps_itself(layout)
    is_writeable = not (is_fixed or libraries.is_immutable(exporter))
    return Borrowed(owner, device, layout, dtype, is_writeable)


def _require_on(wanted: Device, device: Device, what: str) -> None:
    if device != wanted:
        place = "the CPU" if wanted.device_type == CPU else wanted
        raise ArgumentError(
            f"{what} is on {device}, not on {place}", hint=f"copy it to {place} first"
        )


class _Interface:
    """An `__array_interface__` for memory that lasts as long as `owner`."""

    def __init__(
        self, owner: object, layout: Layout, is_writeable: bool, exporter: object = None
    ) -> None:
        # `libraries.mark_written` looks for the exporter.
        self._owner, self.exporter = owner, exporter
        self.__array_interface__ = {
            "version": 3,
            "shape": layout.shape,
            "strides": layout.strides,
            "typestr": f"=u{layout.item_size}",
            "data": (layout.address, not is_writeable),
        }


def view(exporter: object, what: str) -> NDArray[Any]:
    """A NumPy array on the memory of `exporter`. `what` names it in an error."""
    _require_on(Device(CPU), device_of(exporter, what), what)
    owner, _, layout, dtype, is_writeable = borrow(exporter, Device(CPU), what)
    if 0 in layout.shape:
        return np.empty(layout.shape, dtype.numpy)
    return np.asarray(_Interface(owner, layout, is_writeable, exporter)).view(dtype.numpy)


def share_bytes(first: Layout, second: Layout) -> bool:
    """NumPy works this out from the addresses alone, so they may be a device's."""
    one, other = (np.asarray(_Interface(None, each, False)) for each in (first, second))
    return np.shares_memory(one, other)


def overlaps_itself(layout: Layout) -> bool:
    """Whether two of its elements share a byte, as in a broadcast array or a sliding window."""
    if layout.is_nested:
        return False
    rest = np.asarray(_Interface(None, replace(layout, address=_ANYWHERE), False))
    # Any two such elements can be moved so that, where their indices first differ, one is zero.
    while rest.ndim:
        try:
            if np.shares_memory(rest[:1], rest[1:], _MOST_OVERLAP_WORK):
                return True
        except np.exceptions.TooHardError:
            return True
        rest = rest[0, ...]
    return False


def export(array: NDArray[Any], **options: Any) -> object:
    """A capsule that shares the memory of `array`."""
    if array.dtype.name != "bfloat16":
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _open(capsule, "the array").tensor.code = type_code(as_dtype(array.dtype))
    return capsule


def export_from_device(
    array: Borrowed, max_version: tuple[int, int] | None, is_a_copy: bool
) -> object:
    """NumPy makes the capsule, since its deleter is safe in any thread. It never reads the data."""
    lent = _Interface(array.owner, array.layout, array.is_writeable)
    capsule = np.asarray(lent).__dlpack__(max_version=max_version)
    managed = _open(capsule, "the array")
    tensor = managed.tensor
    tensor.code = type_code(array.dtype)
    tensor.device_type, tensor.device_id = array.device.device_type, array.device.device_id
    if is_a_copy and isinstance(managed, _Versioned):
        managed.flags |= _IS_A_COPY
    return capsule
