"""Sharing memory with other libraries through DLPack.

NumPy's own importer knows no bfloat16, and makes arrays from older exporters read-only.
"""

import ctypes
import functools
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.errors import ArgumentError, ExpressionError
from treadle.ir.dtypes import DType, as_dtype
from treadle.runtime.device import CPU, Device

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}
_CODES = {kind: code for code, kind in _KINDS.items()}
_BFLOAT = 4
_PINNED_HOST_MEMORY = 3
_READ_ONLY, _IS_A_COPY = 1, 2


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


def type_code(dtype: DType) -> int:
    return _BFLOAT if dtype.scalar == "bfloat16" else _CODES[dtype.kind]


class Described:
    """A compact array, and as `tensor` the bytes of its DLTensor, which point into this object."""

    __slots__ = ("_sizes", "shape", "tensor")

    def __init__(self, address: int, device: Device, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape, self._sizes = shape, (ctypes.c_int64 * len(shape))(*shape)
        place = address, device.device_type, device.device_id
        element = type_code(dtype), 8 * dtype.scalar.bytes, dtype.lanes
        self.tensor = bytes(_Tensor(*place, len(shape), *element, self._sizes))


@functools.cache
def _scalar_fields(dtype: DType) -> bytes:
    """All of a scalar's DLTensor but its address."""
    tensor = _Tensor(0, CPU, 0, 0, type_code(dtype), 8 * dtype.scalar.bytes, dtype.lanes)
    return bytes(tensor)[_Tensor.data.size :]


def scalar_tensor(value: ctypes.Array[ctypes.c_char], dtype: DType) -> bytes:
    """The DLTensor of one value on the CPU. It points into `value`."""
    return struct.pack("P", ctypes.addressof(value)) + _scalar_fields(dtype)


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_exporter(value: object) -> bool:
    return hasattr(value, "__dlpack__") or type(value).__name__ == "PyCapsule"


def _open(capsule: object, what: str) -> tuple[_Tensor, int]:
    name = _capsule_name(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), 0
    if name != b"dltensor_versioned":
        raise ArgumentError(f"{what} is not a DLPack capsule, or is one that was already used")
    managed = _Versioned.from_address(_capsule_pointer(capsule, name))
    if managed.version[0] != 1:
        raise ArgumentError(f"{what} has DLPack version {managed.version[0]}, which is unknown")
    return managed.tensor, managed.flags


class _Borrowed:
    """Lends NumPy a capsule's memory. Dropping the capsule gives the memory back."""

    def __init__(self, capsule: object, interface: dict[str, Any]) -> None:
        self._capsule, self.__array_interface__ = capsule, interface


def _require_host(device_type: int, device_id: int, what: str) -> None:
    if device_type not in (CPU, _PINNED_HOST_MEMORY):
        raise ArgumentError(
            f"{what} is on {Device(int(device_type), device_id)}, not on the CPU",
            hint="copy it to the CPU first",
        )


def _capsule_of(exporter: Any, what: str) -> object:
    if not hasattr(exporter, "__dlpack__"):
        return exporter
    if hasattr(exporter, "__dlpack_device__"):
        device_type, device_id = exporter.__dlpack_device__()
        _require_host(device_type, device_id, what)
    try:
        try:
            return exporter.__dlpack__(max_version=(1, 0))
        except TypeError:  # An exporter from before DLPack 1.0.
            return exporter.__dlpack__()
    except (BufferError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"{what} cannot share its memory: {error}") from error


def view(exporter: object, what: str) -> NDArray[Any]:
    """A NumPy array on the memory of `exporter`. `what` names it in an error."""
    capsule = _capsule_of(exporter, what)
    tensor, flags = _open(capsule, what)
    _require_host(tensor.device_type, tensor.device_id, what)
    kind = _KINDS.get(tensor.code, f"DLPack type {tensor.code} of width ")
    name = kind if kind == "bool" else f"{kind}{tensor.bits}"
    try:
        dtype = as_dtype(name).numpy
    except ExpressionError:
        raise ArgumentError(f"{what} has the dtype {name}, which no kernel takes") from None
    lanes = [tensor.lanes] if tensor.lanes > 1 else []
    shape = (*tensor.shape[: tensor.ndim], *lanes)
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = None
    if tensor.strides:
        steps = [step * tensor.lanes for step in tensor.strides[: tensor.ndim]] + [1] * len(lanes)
        strides = tuple(step * dtype.itemsize for step in steps)
    interface = {
        "version": 3,
        "shape": shape,
        "strides": strides,
        "typestr": f"=u{dtype.itemsize}",
        # Writing to a copy would lose the result.
        "data": (tensor.data + tensor.byte_offset, bool(flags & (_READ_ONLY | _IS_A_COPY))),
    }
    return np.asarray(_Borrowed(capsule, interface)).view(dtype)


def export(array: NDArray[Any], **options: Any) -> object:
    """A capsule that shares the memory of `array`."""
    if array.dtype.name != "bfloat16":
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _open(capsule, "the array")[0].code = _BFLOAT
    return capsule
