"""Calling an exported library as C does, from nothing but its manual page."""

import ctypes
import subprocess
from enum import IntEnum

import numpy as np
import pytest

import treadle
from treadle import te

needs_compiler = pytest.mark.usefixtures("c_compiler")
Status = IntEnum(
    "Status",
    "OK NULL_POINTER WRONG_DTYPE WRONG_DEVICE WRONG_SHAPE WRONG_LAYOUT OVERLAP WRONG_PROCESSOR "
    "BAD_ENVIRONMENT NEEDS_PYTHON NO_DRIVER DRIVER_ERROR OUT_OF_MEMORY CHECK_FAILED",
    start=0,
)
_WORDS = ctypes.POINTER(ctypes.c_int64)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim")),
        *((name, ctypes.c_uint8) for name in ("code", "bits")),
        ("lanes", ctypes.c_uint16),
        *((name, _WORDS) for name in ("shape", "strides")),
        ("byte_offset", ctypes.c_uint64),
    )


def tensor(array, **changes):
    """A pointer to a DLTensor for a NumPy array."""
    code = (
        4 if array.dtype.name == "bfloat16" else {"i": 0, "u": 1, "f": 2, "b": 6}[array.dtype.kind]
    )
    made = Tensor(array.ctypes.data, 1, 0, array.ndim, code, 8 * array.itemsize, 1)
    for name, value in {"shape": array.shape, **changes}.items():
        is_words = isinstance(value, tuple)
        setattr(made, name, (ctypes.c_int64 * len(value))(*value) if is_words else value)
    pointer = ctypes.pointer(made)
    pointer.array = array
    return pointer


def scalar(value, dtype):
    array = np.array(value, dtype)
    is_half = array.dtype.name.endswith("float16")
    array = array.view(np.uint16) if is_half else array
    return np.ctypeslib.as_ctypes_type(array.dtype)(array.item())


def call(function, *args):
    """The status and the message."""
    error = ctypes.create_string_buffer(b"#" * 1040)
    status = function(*(tensor(x) if isinstance(x, np.ndarray) else x for x in args), error)
    assert error.raw[1024:1040] == b"#" * 16 and bool(error.value) == bool(status)
    return Status(status), error.value.decode(errors="replace")


def library(module, folder, name="library"):
    module.export_library(folder / f"{name}.so")
    return ctypes.CDLL(str(folder / f"{name}.so"))


def execute(*command, **options):
    """What a program prints. It must succeed, and have no complaint."""
    ended = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, timeout=120, **options
    )
    assert (ended.returncode, ended.stderr) == (0, ""), ended.stdout
    return ended.stdout


def scaled_sum(name="add", factor=1, target="llvm", **options):
    """c = a + factor * b at any length, in parallel. On a GPU it has a temporary."""
    n = te.var("n")
    a, b = (te.placeholder((n,), name=each) for each in "ab")
    scaled = te.compute((n,), lambda i: factor * b[i], name="scaled")
    c = te.compute((n,), lambda i: a[i] + scaled[i], name="c")
    s = te.create_schedule(c.op)
    for each in scaled, c:
        outer, inner = s[each].split(each.op.axis[0], 16)
        if target.startswith("llvm"):
            s[each].parallel(outer)
            s[each].vectorize(inner)
        else:
            s[each].bind(outer, te.thread_axis("blockIdx.x"))
            s[each].bind(inner, te.thread_axis("threadIdx.x"))
    return treadle.build(s, [a, b, c], target, name=name, **options)


def check_sum(function, rng, factor=1, device=None):
    device = device or treadle.cpu()
    a, b = rng.integers(-99, 99, (2, 1009)).astype("float32")
    c = treadle.nd.array(np.full_like(a, np.nan), device)
    function(treadle.nd.array(a, device), treadle.nd.array(b, device), c)
    np.testing.assert_array_equal(c.numpy(), a + factor * b)


def gather(target="llvm", name="gather", **options):
    """out = table[picks], whose bounds only a test at run time can keep."""
    n, m = te.var("n"), te.var("m")
    table, picks = te.placeholder((m,), name="table"), te.placeholder((n,), "int32", name="picks")
    out = te.compute((n,), lambda i: table[picks[i]], name="out")
    s = te.create_schedule(out.op)
    if not str(target).startswith("llvm"):
        s[out].bind(out.op.axis[0], te.thread_axis("blockIdx.x"))
    return treadle.build(s, [table, picks, out], target, name=name, **options)
