"""Final GPU kernels built by hand, to test code generation apart from lowering."""

import numpy as np
import pytest

import treadle
from support.devices import GPUS, HOST_CPP
from support.host_cuda import HOST
from treadle.arith.facts import Facts
from treadle.arith.simplify import simplify
from treadle.codegen.c.source import device_code
from treadle.errors import user_source
from treadle.ir.dtypes import INDEX, as_dtype
from treadle.ir.expr import ZERO, Expr, IntImm, Load, Var, index_constant
from treadle.ir.kernel import DeviceKernel
from treadle.ir.memory import GLOBAL, Buffer, Thread
from treadle.ir.stmt import Store, block
from treadle.ir.walk import substitute, written_buffers
from treadle.runtime.backend import LaunchShape
from treadle.runtime.device import backend_of
from treadle.target import Target

BLOCK = Var("block", INDEX)
X, Y = Var("x", INDEX), Var("y", INDEX)
RUNNERS = [HOST_CPP, *GPUS]


def backend_named(name):
    if name == "cuda" and not treadle.cuda().exist:
        pytest.skip("needs a CUDA GPU")
    return HOST if name == "host" else backend_of(treadle.device(name))


def index(value):
    return value.astype(INDEX) if isinstance(value, Expr) else index_constant(value)


def buffer(name, size, dtype="float32", scope=GLOBAL):
    return Buffer(name, (index(size),), as_dtype(dtype), user_source(), scope)


def load(source, offset, speculative=False):
    return Load(source, [offset if isinstance(offset, Expr) else index(offset)], speculative)


def store(target, offset, value):
    return Store(target, (offset if isinstance(offset, Expr) else index(offset),), value)


def kernel(buffers, *body, blocks=1, threads=(1, 1), scalars=(), shared=(), **fields):
    """A kernel over BLOCK, X and Y. `fields` override those of the DeviceKernel."""
    body = block(body)
    x, y = threads if isinstance(threads, tuple) else (threads, 1)
    usual = {
        "name": "main_kernel",
        "stage": buffers[-1].name,
        "source": user_source(),
        "buffers": tuple(buffers),
        "written": frozenset(written_buffers(body) & set(buffers)),
        "scalars": tuple(scalars),
        "indices": {Thread.BLOCK_X: BLOCK, Thread.THREAD_X: X, Thread.THREAD_Y: Y},
        "grid": tuple(map(index, (blocks, 1, 1))),
        "block": tuple(map(index, (x, y, 1))),
        "shared": tuple(shared),
        "dynamic_offsets": None,
        "shared_bytes": ZERO,
        "body": body,
    }
    return DeviceKernel(**usual | fields)


def source_of(*kernels, target="cuda"):
    return device_code(kernels, Target(target)).source


class Program:
    """Kernels that are compiled together for a backend. Each is called as `program[name](...)`."""

    def __init__(self, kernels, backend):
        self._backend, self._kernels = backend, {each.name: each for each in kernels}
        code = device_code(kernels, Target(backend.target_kind))
        self._launchers = dict(zip(self._kernels, backend.load(code), strict=True))

    def __getitem__(self, name):
        return lambda *arguments: self._run(self._kernels[name], arguments)

    def _run(self, kernel, arguments):
        """Takes NumPy arrays, which are written in place, and then the scalars."""
        arrays, numbers = arguments[: len(kernel.buffers)], arguments[len(kernel.buffers) :]
        scalars = {v: v.dtype.numpy.type(n) for v, n in zip(kernel.scalars, numbers, strict=True)}
        sizes = {var: IntImm(var.dtype, n) for var, n in scalars.items() if var.dtype.is_integer}
        *extents, shared_bytes = (
            int(simplify(substitute(each, sizes), Facts()))
            for each in (*kernel.grid, *kernel.block, kernel.shared_bytes)
        )
        dynamic_bytes = 0 if kernel.dynamic_offsets is None else shared_bytes
        shape = LaunchShape(tuple(extents[:3]), tuple(extents[3:]), dynamic_bytes)
        memories = [self._backend.allocate(array.nbytes) for array in arrays]
        for memory, array in zip(memories, arrays, strict=True):
            memory.upload(array.reshape(-1).view(np.uint8))
        self._launchers[kernel.name](shape, memories, list(scalars.values()))
        for memory, array in zip(memories, arrays, strict=True):
            memory.download(array.reshape(-1).view(np.uint8))
