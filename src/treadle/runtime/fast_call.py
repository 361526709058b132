"""Wraps a CPU kernel as a built-in Python function, through `fast_call.ll`."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from treadle.codegen.signature import Parameter, type_code
from treadle.runtime.execution_engine import keep_forever, python_extension
from treadle.runtime.libraries import mark_written
from treadle.runtime.ndarray import NDArray

NativeCall = Callable[..., tuple[int, bytes] | None]
NEEDS_CONVERSION, BAD_THREAD_COUNT = -1, -2

_METH_FASTCALL = 0x80
_C_CONTIGUOUS, _WRITEABLE = 0x1, 0x400


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@functools.cache
def _method() -> _MethodDef:
    head = f"%Head = type {{ [{object.__basicsize__ - 8} x i8], ptr }}\n"
    source = head + Path(__file__).with_suffix(".ll").read_text(encoding="utf-8")
    method = _MethodDef(
        b"kernel", python_extension(source, "treadle_fast_call"), _METH_FASTCALL, None
    )
    # The functions made from it point into it, and may be freed last of all.
    keep_forever((method, mark_written))
    return method


def _expected(parameter: Parameter) -> bytes:
    dtype = parameter.dtype
    flags = _C_CONTIGUOUS | (_WRITEABLE if parameter.is_output else 0)
    # NumPy keeps one descriptor for each of these dtypes, so its address identifies the dtype.
    descriptor, size = id(dtype.numpy), dtype.scalar.bytes
    return struct.pack("PqiBBH", descriptor, size, flags, type_code(dtype), 8 * size, 1)


def native_call(address: int, parameters: Sequence[Parameter], configure_pool: int) -> NativeCall:
    """A function that runs the kernel at `address`, and returns None or (status, detail)."""
    types = id(np.ndarray), id(NDArray)
    header = struct.pack(
        "PPPPqP", address, configure_pool, *types, len(parameters), id(mark_written)
    )
    call: NativeCall = _new_function(_method(), header + b"".join(map(_expected, parameters)), None)
    return call
