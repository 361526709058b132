"""Calling kernels: arrays of every kind, wrong arguments, modules and threads."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.common import line, matmul, poisoned, run, whole

import treadle
from treadle import te
from treadle.errors import AllocationError, ArgumentError, TargetError
from treadle.target import Target
from treadle.target.cpu import host_processor


def mirrored_sum(dtype="float32", name="mirror"):
    """out = left + reversed right, which goes wrong if `out` overlaps `right`."""
    n = te.var("n")
    left, right = (te.placeholder((n, 3), dtype, name=each) for each in ("left", "right"))
    out = te.compute((n, 3), lambda i, j: left[i, j] + right[n - 1 - i, j], name="out")
    s = te.create_schedule(out.op)
    s[out].parallel(out.op.axis[0])
    s[out].vectorize(out.op.axis[1])
    return treadle.lower(s, [left, right, out], name=name)


@pytest.fixture(scope="module")
def mirror():
    return treadle.build(mirrored_sum())


class Exporter:
    """Another library's array, which speaks only DLPack, and only its first version."""

    def __init__(self, array, device=(1, 0)):
        self._array, self._device = array, device

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()

    def __dlpack_device__(self):
        return self._device


def misaligned(array):
    copy = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, "uint8"), 1)
    copy[...] = array
    return copy


def strided(array):
    return np.repeat(array[::-1], 2, axis=1)[::-1, ::2]


@pytest.mark.parametrize("layout", [np.copy, np.asfortranarray, misaligned, strided])
@pytest.mark.parametrize("wrap", [np.asarray, Exporter, treadle.nd.from_dlpack, np.ma.MaskedArray])
def test_any_array_in_any_layout(mirror, rng, layout, wrap):
    x, y = whole(rng, 2, 37, 3)
    out = layout(poisoned(x))
    mirror(wrap(layout(x)), wrap(layout(y)), wrap(out))
    np.testing.assert_array_equal(out, x + y[::-1])


@pytest.mark.parametrize("shift", [0, 2])
def test_an_input_may_overlap_an_output(mirror, rng, shift):
    x, memory = whole(rng, 37, 3), whole(rng, 39, 3)
    expected = x + memory[:37][::-1]
    mirror(x, memory[:37], memory[shift : shift + 37])
    np.testing.assert_array_equal(memory[shift : shift + 37], expected)


def test_outputs_may_interleave_but_not_overlap():
    first, second = te.compute((4,), lambda i: (i, -i), name="pair")
    kernel = treadle.build(te.create_schedule(first.op), [first, second])
    memory = np.full(8, 91, "int32")
    with pytest.raises(ArgumentError, match=r"pair\.v1.*shares memory.*pair\.v0"):
        kernel(memory[:4], memory[3:7])
    kernel(memory[::2], memory[1::2])
    assert memory.tolist() == [0, 0, 1, -1, 2, -2, 3, -3]


def test_a_wrong_argument_is_refused_before_anything_is_written(mirror):
    x, out = np.ones((4, 3), "float32"), np.full((4, 3), 91, "float32")
    for args, message in [
        ((x, out), r"takes 3 arguments \(left, right, out\), but got 2"),
        ((x, x.ravel(), out), r"argument 2 \(right\) of mirror .* shape \(n, 3\), not \(12,\)"),
        ((x, x[:3], out), "dimension 0 must be 4, since n is dimension 0 of left"),
        ((x, x[:, :2], out), "dimension 1 must be 3"),
        ((x.astype("float64"), x, out), r"\(left\).* dtype float32, not float64"),
        ((x.astype(">f4"), x, out), "dtype float32, not >f4"),
        ((x.tolist(), x, out), "must be an array, not list"),
        ((x, Exporter(x, (2, 0)), out), r"\(right\).* is on cuda\(0\)"),
        ((x, x, np.broadcast_to(out, (4, 3))), r"\(out\).* read-only"),
    ]:
        with pytest.raises(ArgumentError, match=f"{line(1)}: .*{message}"):
            mirror(*args)
        assert (out == 91).all()


def test_scalar_arguments(rng):
    n, scale, flag = te.size_var("n"), te.var("scale", "float64"), te.var("flag", "int8")
    data = te.placeholder((2 * n,), "float64", name="data")
    out = te.compute((n,), lambda i: data[2 * i] * scale + flag, name="out")
    kernel = treadle.build(te.create_schedule(out.op), [scale, out, n, data, flag])
    x, result = whole(rng, 10, dtype="float64"), np.full(5, np.nan)
    kernel(np.float32(0.5), result, np.int64(5), x, True)
    np.testing.assert_array_equal(result, x[::2] * 0.5 + 1)
    for args, message in [
        ((1, result, 4, x, 0), r"\(out\).* must be 4"),
        ((1, result, -5, x, 0), "is a size, so it cannot be -5"),
        ((1, result, 5.0, x, 0), "must be an integer, not float"),
        ((x, result, 5, x, 0), "must be a number, not ndarray"),
        ((1, result, 5, x, 200), "200, which does not fit int8"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            kernel(*args)


def test_a_dimension_too_large_for_its_variable():
    out = te.compute((te.var("n"), 0), lambda i, j: i, name="out")
    with pytest.raises(ArgumentError, match="too large for n"):
        treadle.build(te.create_schedule(out.op), [out])(np.zeros((2**31, 0), "int32"))


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("side", [2**17, 2**31 - 1])
def test_an_allocation_that_fails(side, attached):
    n, picks = te.var("n"), te.placeholder((2,), "int32", name="picks")
    cube = te.compute((n, n, n), lambda i, j, k: i + j + k, name="cube")
    k = te.reduce_axis((0, 2), name="k")
    out = te.compute((4,), lambda i: te.sum(cube(*[picks[k]] * 3), axis=k), name="out")
    s = te.create_schedule(out.op)
    if attached:
        s[cube].compute_at(s[out], out.op.axis[0])
        s[out].parallel(out.op.axis[0])
    kernel, chosen = treadle.build(s, [n, picks, out]), np.int32([1, 2])
    with pytest.raises(AllocationError, match=f"{line(1)}: .*bytes.* cube .*{line(-8)}"):
        kernel(side, chosen, np.zeros(4, "int32"))
    assert run(kernel, [3, chosen], np.zeros(4, "int32")).tolist() == [9] * 4


def test_a_constant_size_that_overflows_64_bits():
    picks = te.placeholder((2,), "int64", name="picks")
    square = te.compute((2**32, 2**32), lambda i, j: i + j, name="square")
    out = te.compute((), lambda: square[picks[0], picks[1]], name="out")
    kernel = treadle.build(te.create_schedule(out.op), [picks, out])
    with pytest.raises(AllocationError, match="square"):
        kernel(np.int64([1, 2]), np.zeros((), "int64"))


def test_ndarrays(rng):
    x = rng.random((2, 3))
    array = treadle.nd.array(x)
    assert (array.shape, array.dtype, array.device) == ((2, 3), "float64", treadle.cpu())
    assert not np.shares_memory(x, np.asarray(array))
    assert not np.shares_memory(array.numpy(), np.from_dlpack(array))
    assert np.shares_memory(np.asarray(array), np.from_dlpack(array))
    narrow = treadle.nd.empty((2, 3), "int8")
    narrow[:] = x * 100
    np.testing.assert_array_equal(narrow.copyto(treadle.cpu()).asnumpy(), (x * 100).astype("int8"))
    for call in (lambda: array[0], lambda: array.copyfrom(x.T), lambda: treadle.nd.array(["a"])):
        with pytest.raises(ArgumentError):
            call()
    with pytest.raises(AllocationError):
        treadle.nd.empty((2**30, 2**30))


@pytest.mark.parametrize("size", [0, 3, 2**19, 2**21 + 1])
def test_an_ndarray_starts_on_a_cache_line(size):
    for _ in range(20):
        data = np.asarray(treadle.nd.empty(size, "uint8"))
        data[:] = 1
        assert data.sum() == size and (size == 0 or data.ctypes.data % 64 == 0)


def test_bfloat16_passes_through_dlpack(rng):
    x = whole(rng, 5, 3, dtype="bfloat16")
    out = treadle.nd.empty((5, 3), "bfloat16")
    treadle.build(mirrored_sum("bfloat16"))(x, treadle.nd.array(x).to_dlpack(), Exporter(out))
    assert (out.numpy() == x + x[::-1]).all()


def test_a_dlpack_array_holds_its_memory_for_as_long_as_it_lives():
    x = np.arange(5.0)
    alive, array = weakref.ref(x), treadle.nd.from_dlpack(x.__dlpack__())
    del x
    assert alive() is not None and array.numpy().tolist() == [0, 1, 2, 3, 4]
    del array
    assert alive() is None


def test_devices():
    assert treadle.device("llvm -mcpu=core-avx2") == treadle.cpu(0) and treadle.cpu().exist
    assert [each.device_type for each in (treadle.cuda(), treadle.opencl())] == [2, 4]
    for name in ("rocm", "metal", "vulkan"):
        assert not treadle.device(name).exist and not treadle.runtime.enabled(name)
    with pytest.raises(TargetError, match=r"metal\(0\)"):
        treadle.nd.array([1], treadle.device("metal"))


@pytest.mark.slow
def test_a_module_of_several_functions(rng):
    names = ["free", 'a "b"\n%ç', "a__b____"]
    module = treadle.build([mirrored_sum(name=name) for name in names])
    assert module and module.imported_modules == [] and module[module.entry_name] is module["free"]
    assert "define" in module.get_source() and ".text" in module.get_source("asm")
    with pytest.raises(ArgumentError, match="no function 'other'"):
        module.get_function("other")
    kernels, x = [module[name] for name in names], whole(rng, 5, 3)
    del module
    gc.collect()
    for kernel in kernels:
        np.testing.assert_array_equal(run(kernel, [x, x], x), x + x[::-1])
    with pytest.raises(ArgumentError, match="both called mirror"):
        treadle.build([mirrored_sum(), mirrored_sum()])


def test_the_time_evaluator_writes_the_outputs(mirror, rng):
    x, out = whole(rng, 5, 3), strided(np.full((5, 3), np.nan, "float32"))
    timer = mirror.time_evaluator(mirror.entry_name, treadle.cpu(), 2, repeat=3, min_repeat_ms=1)
    result = timer(x, x, out)
    np.testing.assert_array_equal(out, x + x[::-1])
    assert len(result.results) == 3 and 0 < result.min <= result.median <= result.max
    assert (result.mean, result.std) == pytest.approx(
        (np.mean(result.results), np.std(result.results))
    )


def test_code_for_another_processor_is_shown_but_not_run():
    if "sse2" not in host_processor().features or "avx512f" in host_processor().features:
        pytest.skip("needs an x86 processor without AVX-512")
    s, args = matmul(16, 16, 16)
    s[args[2]].vectorize(args[2].op.axis[1])
    with Target("llvm -mcpu=skylake-avx512"):
        module = treadle.build(s, args)
    assert "zmm" in module.get_source("asm")
    with pytest.raises(TargetError, match=r"lacks .*avx512f"):
        module(*np.zeros((3, 16, 16), "float32"))


def test_building_and_calling_from_several_threads(mirror):
    def work(size):
        x, own = whole(np.random.default_rng(size), size, 3), treadle.build(mirrored_sum())
        return all((run(f, [x, x], x) == x + x[::-1]).all() for f in [mirror, own] * 100)

    limit = sys.getrecursionlimit()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [1, 100, 1009, 5000]))
    assert sys.getrecursionlimit() == limit


def test_a_kernel_releases_the_gil():
    """Another thread sees the output half written, which it could not if it had to wait."""
    k = te.reduce_axis((0, 50_000), name="k")
    out = te.compute((400,), lambda i: te.max(te.sin(k + i), axis=k), name="out")
    kernel, result = treadle.build(te.create_schedule(out.op), [out]), np.zeros(400, "float32")
    for _ in range(20):
        result[:] = 0
        caller = threading.Thread(target=kernel, args=[result])
        caller.start()
        overlapped = False
        while caller.is_alive():
            overlapped |= bool(result[0] != 0 and result[-1] == 0)
        if overlapped:
            return
    pytest.fail("no Python code ran during the kernel")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_builds_and_calls(mirror, rng):
    x = whole(rng, 1000, 3)
    run(mirror, [x, x], x)
    if (child := os.fork()) == 0:
        status = 1
        try:
            kernels = mirror, treadle.build(mirrored_sum())
            status = int(any((run(f, [x, x], x) != x + x[::-1]).any() for f in kernels))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_a_bad_thread_count_is_named(mirror, monkeypatch):
    monkeypatch.setenv("TREADLE_NUM_THREADS", "many")
    with pytest.raises(treadle.TreadleError, match=r"TREADLE_NUM_THREADS .* 'many'"):
        mirror(*np.zeros((3, 2, 3), "float32"))


@pytest.mark.slow
def test_importing_loads_no_scipy():
    script = "import sys, treadle; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
