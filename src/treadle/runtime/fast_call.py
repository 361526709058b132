"""Wraps a CPU or CUDA kernel as a built-in Python function, through `fast_call.ll`."""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle.codegen.signature import Parameter, type_code
from treadle.runtime.device import CPU, CUDA
from treadle.runtime.dlpack import exchange_functions
from treadle.runtime.execution_engine import keep_forever, python_extension
from treadle.runtime.libraries import mark_written
from treadle.runtime.ndarray import DeviceArray, NDArray

NativeCall = Callable[..., tuple[int, bytes] | None]
NEEDS_CONVERSION, BAD_THREAD_COUNT = -1, -2

_METH_FASTCALL = 0x80
_INPUT, _OUTPUT, _SCALAR = range(3)
_COMPACT = -2


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _Libraries(ctypes.Structure):
    """What the native code knows of NumPy, of our own arrays and, once it is in use, of PyTorch."""

    _fields_ = (
        ("array_type", ctypes.py_object),
        ("wrapper_type", ctypes.py_object),
        ("mark_written", ctypes.py_object),
        ("tensor_type", ctypes.py_object),
        ("parameter_type", ctypes.py_object),
        ("read_tensor", ctypes.c_void_p),
        ("requires_grad", ctypes.py_object),
        ("is_neg", ctypes.py_object),
        ("is_grad_enabled", ctypes.py_object),
        ("increment_version", ctypes.py_object),
        ("storage_offset", ctypes.py_object),
        ("device_array_type", ctypes.py_object),
        ("own", ctypes.py_object),
        ("work_stream", ctypes.c_void_p),
    )


_libraries = _Libraries(np.ndarray, NDArray, mark_written, device_array_type=DeviceArray, own="own")
keep_forever(_libraries)
WORK_STREAM_SLOT = ctypes.addressof(_libraries) + _Libraries.work_stream.offset
_noticed: list[type] = []
_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def notice_pytorch() -> None:
    """Let later calls take PyTorch's tensors directly, if it is loaded and has the exchange API."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "nn") or _noticed == [torch.Tensor]:
        return
    _noticed[:] = [torch.Tensor]
    if (functions := exchange_functions(torch.Tensor)) is not None:
        _libraries.requires_grad, _libraries.is_neg = "requires_grad", torch.Tensor.is_neg
        _libraries.storage_offset = torch.Tensor.storage_offset
        _libraries.is_grad_enabled = torch.is_grad_enabled
        # The public function, which only forwards to the private one, takes thrice as long.
        public = torch.autograd.graph.increment_version
        _libraries.increment_version = getattr(torch._C, "_increment_version", public)
        # These come last, since the native code uses the others once it knows the types.
        _libraries.read_tensor, _libraries.work_stream = functions
        _libraries.tensor_type, _libraries.parameter_type = torch.Tensor, torch.nn.Parameter


@functools.cache
def _methods() -> list[_MethodDef]:
    head = f"%Head = type {{ [{object.__basicsize__ - 8} x i8], ptr }}\n"
    source = head + Path(__file__).with_suffix(".ll").read_text(encoding="utf-8")
    source = source.replace("SWAPPED_ORDER", str(ord(">" if sys.byteorder == "little" else "<")))
    addresses = python_extension(source, "treadle_fast_call", "treadle_call_key")
    methods = [_MethodDef(b"kernel", address, _METH_FASTCALL, None) for address in addresses]
    # The functions made from them point into them, and may be freed last of all.
    keep_forever(methods)
    return methods


def _expected(parameter: Parameter, device_type: int) -> bytes:
    dtype, unit_stride = parameter.dtype, parameter.unit_stride
    role = _SCALAR if parameter.shape is None else _OUTPUT if parameter.is_output else _INPUT
    element = id(dtype.numpy.type), dtype.scalar.bytes, type_code(dtype), 8 * dtype.scalar.bytes, 1
    layout = _COMPACT if unit_stride is None else unit_stride
    place = CPU if role == _SCALAR else device_type
    return struct.pack("PqBBHiiiq", *element, role, layout, dtype.lanes, place)


def _wrapped(
    address: int, parameters: Sequence[Parameter], configure: int, is_trusted: bool, device: int
) -> NativeCall:
    pointers = address, configure, ctypes.addressof(_libraries)
    table = struct.pack("PPPqqq", *pointers, len(parameters), is_trusted, device)
    table += b"".join(_expected(each, device) for each in parameters)
    call: NativeCall = _new_function(_methods()[0], table, None)
    return call


def native_call(
    address: int, parameters: Sequence[Parameter], configure_pool: int, checks_overlaps: bool
) -> NativeCall:
    """A function that runs the kernel at `address`, and returns None or (status, detail)."""
    return _wrapped(address, parameters, configure_pool, not checks_overlaps, CPU)


def cuda_call(caller: int, parameters: Sequence[Parameter]) -> NativeCall:
    """The same for arrays on a CUDA GPU. `caller` is the address of a `cuda_launch.Caller`."""
    return _wrapped(caller, parameters, 0, False, CUDA)


def call_key() -> Callable[..., bytes | None]:
    """A function that gives the types, layouts and constants of its arguments as a key."""
    table = struct.pack("P", ctypes.addressof(_libraries))
    key: Callable[..., bytes | None] = _new_function(_methods()[1], table, None)
    return key
