"""Array libraries on a mock GPU, which use streams and DLPack as PyTorch, CuPy and JAX do.

Their work is queued and checked for races like any other. Each frees memory in stream order: once
an array has gone, the library overwrites it on the stream that it was made on.
"""

import contextlib
import ctypes
import sys
import weakref
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from numpy.lib.array_utils import byte_bounds

from support.mock_status import LEGACY_STREAM
from treadle.ir.dtypes import as_dtype
from treadle.runtime import dlpack
from treadle.runtime.device import Device

CPU, CUDA, MANAGED = 1, 2, 13
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
_API_NAME = b"dlpack_exchange_api"


def capsule_fields(capsule):
    """The device type, the device, the rank and the dtype of its DLTensor, as in dlpack.h."""
    is_versioned = "versioned" in repr(capsule)
    start = _pointer(capsule, b"dltensor_versioned" if is_versioned else b"dltensor")
    return (ctypes.c_int32 * 4).from_address(start + 32 * is_versioned + 8)


class Array:
    """`data` lies in the mock GPU's memory."""

    requires_grad, is_cuda, is_cpu = False, True, False

    def __init__(self, library, data, device):
        self.library, self.data, self.device = library, data, device

    def is_neg(self):
        return False

    def storage_offset(self):
        return 0

    def new_empty(self, shape, dtype):
        return self.library.empty(shape, dtype=dtype, device=self.device)

    def view(self, change):
        return type(self)(self.library, change(self.data), self.device)

    def _queue(self, writes, run):
        spans = [(*byte_bounds(self.data), writes)] if self.data.size else []
        self.library.mock.gpus[self.device].enqueue(self.library.stream, spans, run)

    def fill(self, values):
        # A queued command does not keep an array alive.
        data = np.asarray(SimpleNamespace(__array_interface__=self._bits.__array_interface__))
        bits = np.array(values, self.data.dtype).view(data.dtype)
        self._queue(True, lambda: np.copyto(data, bits))
        return self

    def read(self):
        self._queue(False, lambda: None)
        self.library.mock.gpus[self.device].wait_for(self.library.stream)
        return self.data.copy()

    @property
    def _bits(self):
        return self.data.view("uint16") if self.data.dtype == "bfloat16" else self.data

    def __dlpack_device__(self):
        return self.library.device_type, self.device

    def __dlpack__(self, *, stream=None, max_version=None):
        library = self.library
        assert stream != 0, "DLPack forbids this number"
        if library.current_gpu not in (None, self.device):
            raise BufferError("Can't export tensors on a different CUDA device index")
        if stream != -1:
            gpu = library.mock.gpus[self.device]
            gpu.learn(stream or LEGACY_STREAM, gpu.clock(library.stream))
        capsule = self._bits.__dlpack__(max_version=max_version if library.has_flags else None)
        fields = capsule_fields(capsule)
        fields[:2] = self.__dlpack_device__()
        fields[3] += 3 * (self.data.dtype == "bfloat16")
        return capsule


class Library:
    """One that Treadle does not know. It works on a stream of its own."""

    has_flags, current_gpu, device_type = True, None, CUDA

    def __init__(self, mock):
        self.mock, self.stream = mock, mock.new_stream()
        self.array_type = type("Array", (Array,), {})

    def array(self, values, device=0, skew=0):
        """`skew` is how many bytes after an aligned address it starts."""
        gpu = self.mock.gpus[device]
        memory, stream = gpu.allocate(values.nbytes + skew + 1), self.stream
        span = memory.address, memory.address + memory.size, True
        raw = np.asarray(SimpleNamespace(__array_interface__=memory.data.__array_interface__))
        weakref.finalize(raw, self._reuse, gpu, stream, span, memory)
        data = np.ndarray(values.shape, values.dtype, raw, skew)
        return self.array_type(self, data, device).fill(values)

    def empty(self, *shape, dtype, device):
        shape = shape[0] if isinstance(shape[0], tuple) else shape
        return self.array(np.full(shape, 91, dtype), device)

    def _reuse(self, gpu, stream, span, memory):
        gpu.enqueue(stream, [span], lambda: memory.data.fill(0xEE))

    def from_dlpack(self, exporter, **options):
        capsule = exporter
        if hasattr(exporter, "__dlpack__"):
            capsule = exporter.__dlpack__(stream=self.stream, max_version=(1, 0), **options)
        fields = capsule_fields(capsule)
        (device_type, device), is_bfloat = fields[:2], fields[3] & 0xFF == 4
        assert device_type == CUDA
        fields[:2], fields[3] = (CPU, 0), fields[3] - 3 * is_bfloat
        data = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **options: capsule))
        data = data.view("bfloat16") if is_bfloat else data
        # NumPy makes what comes from an older capsule read-only.
        return self.array_type(self, data, device)

    @contextlib.contextmanager
    def using(self, stream):
        with patch.object(self, "stream", stream):
            yield stream

    def _handle(self):
        return 0 if self.stream == LEGACY_STREAM else self.stream


def exchange_api(read, work_stream):
    """A `__dlpack_c_exchange_api__` of version 1, and what it points to, from two C functions."""
    addresses = [ctypes.cast(each, ctypes.c_void_p).value for each in (read, work_stream)]
    table = (ctypes.c_uint64 * 7)(1, 0, 0, 0, 0, *addresses)
    return _new_capsule(ctypes.addressof(table), _API_NAME, None), (table, read, work_stream)


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
def _read_tensor(array, out):
    data, device = array.data, Device(*array.__dlpack_device__())
    strides = tuple(each // data.itemsize for each in data.strides)
    # PyTorch has no complex DLTensor that a kernel takes, no negative stride, and no empty storage.
    is_usual = data.dtype.kind != "c" and min(strides, default=0) >= 0 and data.size
    dtype = as_dtype(data.dtype if is_usual else "bool")
    address = data.ctypes.data if is_usual else 0
    array.described = dlpack.Described(address, device, data.shape, dtype, strides)
    ctypes.memmove(out, array.described.tensor, len(array.described.tensor))
    return 0


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
def _work_stream(device_type, device, out):
    out[0] = sys.modules["torch"].cuda.current_stream(device).cuda_stream
    return 0


_EXCHANGE_API, _kept = exchange_api(_read_tensor, _work_stream)


@contextlib.contextmanager
def libraries(mock):
    """PyTorch, CuPy and JAX as loaded modules, and one more library."""
    torch, cupy, jax, other = (Library(mock) for _ in range(4))
    torch.stream = cupy.stream = LEGACY_STREAM
    torch.current_gpu, jax.has_flags = 0, False
    torch.array_type.__dlpack_c_exchange_api__ = _EXCHANGE_API
    torch_cuda = SimpleNamespace(
        is_initialized=lambda: True,
        current_stream=lambda gpu: SimpleNamespace(cuda_stream=torch._handle()),
        device=lambda gpu: patch.object(torch, "current_gpu", gpu),
    )
    cupy_cuda = SimpleNamespace(get_current_stream=lambda gpu: SimpleNamespace(ptr=cupy._handle()))
    unwrapped = {
        f"is_{e}": lambda _: False for e in ("functorch_wrapped_tensor", "legacy_batchedtensor")
    }
    modules = {
        "torch": SimpleNamespace(
            Tensor=torch.array_type,
            cuda=torch_cuda,
            float32="float32",
            empty=torch.empty,
            nn=SimpleNamespace(Parameter=torch.array_type),
            is_autocast_enabled=lambda _: False,
            is_grad_enabled=lambda: True,
            autograd=SimpleNamespace(
                forward_ad=SimpleNamespace(_current_level=-1),
                graph=SimpleNamespace(increment_version=lambda _: None),
            ),
            _C=SimpleNamespace(_functorch=SimpleNamespace(**unwrapped)),
        ),
        "cupy": SimpleNamespace(ndarray=cupy.array_type, cuda=cupy_cuda),
        "jax": SimpleNamespace(Array=jax.array_type),
    }
    sys.modules.update(modules)
    try:
        yield torch, cupy, jax, other
    finally:
        for name in modules:
            del sys.modules[name]
