"""The checks. Each takes its answers from NumPy, and has sizes that fill no tile."""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from treadle import intrinsics, ops, te
from treadle.cli.selftest.place import Place, agree, bind
from treadle.errors import ArgumentError, CheckError
from treadle.frontend.function import jit
from treadle.ir.dtypes import as_dtype
from treadle.runtime import load_module
from treadle.runtime.module import Module

_GPUS = "cuda", "opencl", "simulator"
_ALL = "cpu", *_GPUS
_FLOAT32, _FLOAT16 = 2e-5, 4e-3


class Check(NamedTuple):
    run: Callable[[Place], None]
    kinds: tuple[str, ...]


CHECKS: dict[str, Check] = {}


def _check(name: str, *kinds: str) -> Callable[[Callable[[Place], None]], None]:
    return lambda run: CHECKS.update({name: Check(run, kinds or _ALL)})


@contextmanager
def _raising(kind: type[Exception], what: str) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise AssertionError(f"{what} raised no {kind.__name__}")


def _mirror(place: Place) -> Module:
    """`y = x + step + reversed(x)`: two kernels and a temporary."""
    n, step = te.var("n"), te.var("step", "float32")
    x = te.placeholder((n,), name="x")
    raised = te.compute((n,), lambda i: x[i] + step, name="raised")
    y = te.compute((n,), lambda i: raised[i] + x[n - 1 - i], name="y")
    return place.elementwise([x, step, y])


def _whole(place: Place, *shape: int) -> Any:
    """Floats whose sums are exact."""
    return place.rng.integers(-9, 10, shape).astype("float32")


@_check("arguments")
def _arguments(place: Place) -> None:
    kernel = _mirror(place)
    for size in (1, 0, 1009):
        x, out = _whole(place, size), place.blank(size)
        kernel(given := place.array(x), 0.5, out)
        agree(f"{size} elements", out, x + 0.5 + x[::-1])
    kernel(given, 1.0, given)
    agree("an input that is the output", given, x + 1 + x[::-1])
    with _raising(ArgumentError, "a wrong shape"):
        kernel(given, 1.0, place.blank(5))

    dtypes = ["int8", "uint16", "int32", "int64", "float16", "bfloat16", "float32"]
    # An OpenCL device need not have float64.
    dtypes += ["float64"] * (place.target.kind.name != "opencl")
    inputs = [te.placeholder((37,), each, f"x_{each}") for each in dtypes]
    scalars = [te.var(f"by_{each}", each) for each in dtypes]
    results = [x * by for x, by in zip(inputs, scalars, strict=True)]
    values = [np.abs(_whole(place, 37)).astype(as_dtype(each).numpy) for each in dtypes]
    outs, factors = [place.array(each) for each in values], range(2, 2 + len(dtypes))
    place.elementwise([*inputs, *scalars, *results])(*map(place.array, values), *factors, *outs)
    for dtype, x, factor, out in zip(dtypes, values, factors, outs, strict=True):
        agree(dtype, out.numpy().astype("float64"), x.astype("float64") * factor)

    table, picks = te.placeholder((5,), name="table"), te.placeholder((3,), "int32", "picks")
    gather = place.elementwise([table, picks, te.compute((3,), lambda i: table[picks[i]])])
    with _raising(CheckError, "an index out of bounds"):
        gather(place.blank(5), place.array(np.array([4, 1 << 20, 0], "int32")), place.blank(3))
        place.device.sync()


@_check("streams")
def _streams(place: Place) -> None:
    """Calls from several threads run in order, though nothing waits and arrays are dropped."""
    kernel, x = _mirror(place), _whole(place, 4099)

    def chain(step: int) -> None:
        # It is exact, since the values only double.
        array, expected = place.array(x), x
        for _ in range(12):
            kernel(array, float(step), array := place.blank(len(x)) if step % 2 else array)
            expected = expected + step + expected[::-1]
        agree(f"the calls of thread {step}", array, expected)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(chain, range(3)))


@_check("reductions")
def _reductions(place: Place) -> None:
    values = _whole(place, 7, 1009)
    # Part of a warp, and several warps that are not whole.
    for threads, reducer, expected in (8, te.max, values.max(1)), (80, te.sum, values.sum(1)):
        x, k = te.placeholder(values.shape, name="x"), te.reduce_axis((0, 1009), "k")
        y = te.compute((7,), lambda i: reducer(x[i, k], axis=k), name="y")  # noqa: B023
        s = te.create_schedule(y.op)
        inner = s[y].split(k, threads)[1]
        if place.is_cpu:
            s.rfactor(y, inner)
            s[y].parallel(s[y].op.axis[0])
        else:
            bind(s[y], blockIdx_x=y.op.axis[0], threadIdx_x=inner)
        place.build(s, [x, y])(place.array(values), out := place.blank(7))
        agree(f"a reduction in {threads} parts", out, expected)
    many = _whole(place, 20011)
    total, best = jit(lambda x: (te.sum(x), te.argmax(x)))(place.array(many))
    agree("a sum with one output", total, many.sum())
    agree("argmax", best, many.argmax())


@_check("shared memory", *_GPUS)
def _shared_memory(place: Place) -> None:
    # The second needs more than the 48 KiB that a CUDA kernel gets without asking.
    for rows, columns in (32, 32), (128, 100):
        if 4 * rows * columns > place.device.max_shared_memory_per_block:
            continue
        x = te.placeholder((211, 157), name="x")
        y = te.compute((157, 211), lambda i, j: x[j, i], name="y")  # noqa: B023
        s = te.create_schedule(y.op)
        staged: Any = s.cache_read(x, "shared", [y])
        i_block, j_block, i, j = s[y].tile(y.op.axis[0], y.op.axis[1], columns, rows)
        bind(s[y], blockIdx_y=i_block, blockIdx_x=j_block)
        s[staged].compute_at(s[y], j_block)
        for stage, loops in (s[y], (i, j)), (s[staged], staged.op.axis):
            bind(stage, threadIdx_x=stage.split(stage.fuse(*loops), 128)[1])
        values = place.normal(211, 157)
        place.build(s, [x, y])(place.array(values), out := place.blank(157, 211))
        agree(f"a transposition in tiles of {rows} x {columns}", out, values.T)


@_check("tensor cores", "cuda", "simulator")
def _tensor_cores(place: Place) -> None:
    a, b = te.placeholder((37, 50), "float16", "a"), te.placeholder((50, 40), "float16", "b")
    k = te.reduce_axis((0, 50), name="k")

    def element(i: Any, j: Any) -> Any:
        return te.sum(a[i, k].astype("float32") * b[k, j].astype("float32"), axis=k)

    s = te.create_schedule((c := te.compute((37, 40), element, name="c")).op)
    fragments: dict[str, Any] = {
        e.name: s.cache_read(e, f"wmma.matrix_{e.name}", [c]) for e in (a, b)
    }
    totals: Any = s.cache_write(c, "wmma.accumulator")
    i_block, j_block, i, _ = s[c].tile(c.op.axis[0], c.op.axis[1], 16, 16)
    bind(s[c], blockIdx_y=i_block, blockIdx_x=j_block)
    s[c].tensorize(i, intrinsics.wmma_store())
    s[totals].compute_at(s[c], j_block)
    k_outer, k_inner = s[totals].split(k, 16)
    s[totals].reorder(k_outer, *totals.op.axis, k_inner)
    s[totals].tensorize(totals.op.axis[0], intrinsics.wmma_multiply())
    for operand, fragment in fragments.items():
        s[fragment].compute_at(s[totals], k_outer)
        s[fragment].tensorize(fragment.op.axis[0], intrinsics.wmma_load(operand))
    left, right = _whole(place, 37, 50), _whole(place, 50, 40)
    arrays = [place.array(each.astype("float16")) for each in (left, right)]
    place.build(s, [a, b, c])(*arrays, out := place.blank(37, 40))
    agree("a product by wmma", out, left @ right)


def _softmax(x: Any, gain: Any) -> Any:
    power = te.exp((x - te.max(x, axis=1, keepdims=True)) * gain)
    return power / te.sum(power, axis=1, keepdims=True)


def _layer(x: Any, w: Any) -> Any:
    return te.tanh(x @ w)


@_check("jit")
def _jit(place: Place) -> None:
    softmax = jit(_softmax)
    # A second call like the first takes the fast path, and a new size is compiled as a symbol.
    for rows, gain in (5, 1.0), (5, 0.5), (9, 2.0):
        x = place.normal(rows, 301)
        power = np.exp(x.astype("float64") * gain)
        agree("softmax", softmax(place.array(x), gain), power / power.sum(1)[:, None], _FLOAT32)
    for dtype, tolerance in ("float32", _FLOAT32), ("float16", _FLOAT16):
        x, w = place.normal(67, 48, dtype=dtype), place.normal(48, 80, dtype=dtype) / 8
        expected = np.tanh(x.astype("float64") @ w.astype("float64"))
        result = jit(_layer)(place.array(x), place.array(w))
        agree(f"a {dtype} product", result, expected, tolerance)


def _layer_gradients(x: Any, w: Any, head: Any) -> tuple[Any, Any]:
    x, w = x.astype("float64"), w.astype("float64")
    inner = head * (1 - np.tanh(x @ w) ** 2)
    return inner @ w.T, x.T @ inner


@_check("gradients")
def _gradients(place: Place) -> None:
    values = place.normal(19, 23), place.normal(23, 29) / 5, place.normal(19, 29)
    backward = jit(lambda x, w, head: tuple(te.gradient(_layer(x, w), [x, w], head)))
    found = backward(*map(place.array, values))
    for name, got, expected in zip("xw", found, _layer_gradients(*values), strict=True):
        agree(f"the gradient of {name}", got, expected, _FLOAT32)

    def scattered(table: Any, picks: Any, head: Any) -> Any:
        rows = te.compute(head.shape, lambda i, j: table[picks[i], j])
        return te.gradient(rows, [table], head)[0]

    table, picks, head = _whole(place, 7, 5), place.rng.integers(0, 7, 300), _whole(place, 300, 5)
    np.add.at(sums := np.zeros_like(table), picks, head)
    agree("the gradient of a gather", jit(scattered)(*map(place.array, (table, picks, head))), sums)


@_check("operators")
def _operators(place: Place) -> None:
    dense = _whole(place, 41, 33)
    matrix = scipy.sparse.csr_array(_whole(place, 29, 41) * (place.rng.random((29, 41)) < 0.2))
    agree("spmm", ops.spmm(ops.csr(matrix, place.device), place.array(dense)), matrix @ dense)


@_check("saving and loading")
def _saving(place: Place) -> None:
    x, out = _whole(place, 101), place.blank(101)
    with tempfile.TemporaryDirectory() as folder:
        _mirror(place).export_library(f"{folder}/mirror.tar")
        load_module(f"{folder}/mirror.tar")(place.array(x), 2.0, out)
    agree("the loaded module", out, x + 2 + x[::-1])


@_check("timing", "cpu", "cuda", "opencl")
def _timing(place: Place) -> None:
    kernel, x, out = _mirror(place), _whole(place, 1009), place.blank(1009)
    timer = kernel.time_evaluator(kernel.entry_name, place.device, number=5, repeat=2)
    result = timer(place.array(x), 1.0, out)
    agree("the timed calls", out, x + 1 + x[::-1])
    if not 1e-8 < result.min < 0.1:
        raise AssertionError(f"a small call cannot take this long: {result}")


@_check("PyTorch", "cpu", "cuda")
def _pytorch(place: Place) -> None:
    torch, device = place.torch()
    kernel, x = _mirror(place), _whole(place, 203)
    given, out = (torch.from_numpy(x.copy()).to(device) for _ in "ab")
    for view in (slice(None), slice(None), slice(1, None), slice(None, None, 2)):
        kernel(given[view], 1.0, out[view])
        agree(f"the view {view}", out[view], x[view] + 1 + x[view][::-1])
    *values, head = place.normal(19, 23), place.normal(23, 29) / 5, place.normal(19, 29)
    leaves = [torch.from_numpy(each).to(device).requires_grad_() for each in values]
    found = torch.autograd.grad(jit(_layer)(*leaves), leaves, torch.from_numpy(head).to(device))
    for got, expected in zip(found, _layer_gradients(values[0], values[1], head), strict=True):
        agree("autograd", got, expected, _FLOAT32)


@_check("PyTorch's streams", "cuda")
def _pytorch_streams(place: Place) -> None:
    torch, device = place.torch()
    kernel, halve, x = _mirror(place), jit(lambda x: x / 2), _whole(place, 1009)
    source = torch.from_numpy(x).to(device)
    busy = torch.from_numpy(place.normal(1024, 1024)).to(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        # The first round compiles, and the others take the fast path.
        for step in range(3):
            # On any other stream, Treadle's kernels would overtake these.
            for _ in range(20):
                busy @ busy
            given, ours = source + step, place.blank(len(x))
            kernel(halve(given), 1.0, out := torch.empty_like(given))
            kernel(out, 0.0, ours)
            expected = (x + x[::-1]) / 2 + step + 1
            agree("a call on another stream", out, expected)
            agree("a call that also has our array", ours, 2 * expected)


@_check("CUDA graphs", "cuda")
def _graphs(place: Place) -> None:
    torch, device = place.torch()
    kernel, halve, x = _mirror(place), jit(lambda x: x / 2), _whole(place, 1009)
    given, out = (torch.from_numpy(x.copy()).to(device) for _ in "ab")
    with torch.cuda.device(device):
        # One has run before, and the other is compiled and loaded during the capture.
        kernel(given, 1.0, out)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream(device)):
            kernel(given, 1.0, out)
            result = halve(out)
        del kernel, halve
        place.device.sync()
        for x in (_whole(place, 1009), _whole(place, 1009)):
            given.copy_(torch.from_numpy(x))
            graph.replay()
            agree("a replay", result, (x + 1 + x[::-1]) / 2)
