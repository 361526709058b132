"""GPU modules built by hand, to test the runtime apart from lowering."""

import functools

import numpy as np

import treadle
from support.device_kernels import BLOCK, X, buffer, index, kernel, load, store
from treadle.codegen.c.source import device_code
from treadle.codegen.llvm.entry import compile_host
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import ZERO, Var
from treadle.ir.kernel import Launch
from treadle.ir.memory import SHARED
from treadle.ir.stmt import Barrier, Block, For, Function, If, Let
from treadle.runtime.gpu_module import GpuModule
from treadle.target import Target
from treadle.target.cpu import host_processor

DTYPES = [
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64"),
]


def build(functions, target):
    compiled, kernels = compile_host(functions, host_processor())
    return GpuModule(compiled, device_code(kernels, Target(target)))


def launch(*args, **fields):
    return Launch(kernel(*args, **fields))


def function(name, inputs, outputs, *body, temporaries=()):
    return Function(name, (*inputs, *outputs), frozenset(outputs), Block(body, tuple(temporaries)))


def _mirror():
    """out = 2 * data reversed + data, through a temporary."""
    n = Var("n")
    data, twice, out = (buffer(name, n) for name in ("data", "twice", "out"))
    every, at = {"blocks": (index(n) + 7) // 8, "threads": 8, "scalars": [n]}, BLOCK * 8 + X
    first = store(twice, at, load(data, at) * 2)
    second = store(out, index(n) - 1 - at, load(twice, at) + load(data, index(n) - 1 - at))
    return function(
        "mirror",
        [data],
        [out],
        launch([data, twice], If(at < index(n), first), **every),
        launch([data, twice, out], If(at < index(n), second), **every),
        temporaries=[twice],
    )


def _echo():
    """Writes each of its scalars, and an index, into an array of its own."""
    scalars = [Var(f"a_{dtype}", dtype) for dtype in DTYPES]
    wide = Var("wide", INDEX)
    outs = [buffer(f"out_{dtype}", 1, dtype) for dtype in [*DTYPES, "int64"]]
    values = [*scalars, wide.astype("int64")]
    stores = [store(out, 0, value) for out, value in zip(outs, values, strict=True)]
    body = Let(wide, index(-(2**40) - 1), launch(outs, *stores, scalars=[*scalars, wide]))
    return function("echo", scalars, outs, body)


def _reverse():
    """Reverses in one block of `rows` x `columns` threads, through shared memory."""
    n, rows, columns, step = Var("n"), Var("rows"), Var("columns"), Var("step", INDEX)
    data, out, staged = buffer("data", n), buffer("out", n), buffer("staged", n, scope=SHARED)
    at, steps = step * index(columns) + X, (index(n) + index(columns) - 1) // index(columns)

    def each(target, value):
        return For(step, steps, If(at < index(n), store(target, at, value)))

    reversing = launch(
        [data, out],
        each(staged, load(data, at)),
        Barrier(),
        each(out, load(staged, index(n) - 1 - at)),
        block=(index(columns), index(1), index(rows)),
        scalars=[n, rows, columns],
        shared=[staged],
        dynamic_offsets=(ZERO,),
        shared_bytes=index(n) * 4,
    )
    return function("reverse", [rows, columns, data], [out], reversing)


def _pair():
    n = Var("n")
    up, down = buffer("up", n, "int32"), buffer("down", n, "int32")
    stores = store(up, BLOCK, BLOCK.astype("int32")), store(down, BLOCK, -BLOCK.astype("int32"))
    return function("pair", [], [up, down], launch([up, down], *stores, blocks=n, scalars=[n]))


@functools.cache
def sample_functions():
    return [_mirror(), _echo(), _reverse(), _pair()]


def poisoned_on(device, shape, dtype="float32"):
    return treadle.nd.array(np.full(shape, 91, dtype), device)


def check_mirror(module, device, rng, size=37):
    x, out = rng.random(size, "float32"), poisoned_on(device, size)
    module["mirror"](treadle.nd.array(x, device), out)
    np.testing.assert_array_equal(out.numpy(), x + 2 * x[::-1])


def check_echo(module, device):
    values = [True, -128, -30000, -(2**31), -(2**63), 255, 65535, 2**32 - 1, 2**64 - 1]
    values += [-0.1, 3e38, 1 / 3, 1e300]
    outs = [treadle.nd.array(np.zeros(1, dtype), device) for dtype in [*DTYPES, "int64"]]
    module["echo"](*values, *outs)
    for out, value in zip(outs, [*values, -(2**40) - 1], strict=True):
        assert out.numpy().tobytes() == np.array(value, out.dtype.numpy).tobytes(), out.dtype


def check_reverse(module, device, rng, size):
    x, out = rng.random(size, "float32"), poisoned_on(device, size)
    module["reverse"](1, 64, treadle.nd.array(x, device), out)
    np.testing.assert_array_equal(out.numpy(), x[::-1])
