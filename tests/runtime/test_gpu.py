"""Devices, their arrays, and calling, timing and saving GPU modules."""

import copy
import dataclasses
import gc
import itertools
import os
import pickle
import stat
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyopencl
import pytest
from support.common import line, matmul, whole
from support.gpu_modules import (
    DTYPES,
    build,
    check_echo,
    check_mirror,
    check_reverse,
    poisoned_on,
    sample_functions,
)
from support.paths import TESTS

import treadle
from treadle import nd, te
from treadle.errors import AllocationError, ArgumentError, DeviceError, LimitError, TargetError
from treadle.runtime import benchmark, opencl_backend
from treadle.runtime.device import backend_of

SIMULATOR, OPENCL = treadle.simulator(), treadle.opencl()


@pytest.fixture(scope="module")
def modules():
    return {target: build(sample_functions(), target) for target in ("cuda", "opencl")}


@pytest.fixture
def device(gpu):
    return gpu[1]


@pytest.fixture
def module(gpu, modules):
    return modules[gpu[0]]


def run_script(script):
    return subprocess.run(
        [sys.executable, "-c", script],
        cwd=TESTS,
        capture_output=True,
        text=True,
        check=False,
        timeout=300,
    )


def test_a_device_describes_itself(device):
    assert device.exist and device.sync() is None and treadle.device(device.device_type) == device
    assert treadle.runtime.enabled(repr(device).removesuffix("(0)"))
    assert device.device_name and "\0" not in device.device_name
    assert device.warp_size == (1 if device == OPENCL else 32) and float(device.compute_version) > 1
    assert 256 <= device.max_threads_per_block <= 1024
    assert device.max_shared_memory_per_block >= 16 << 10


def test_the_simulator_is_a_device_of_its_own():
    assert repr(treadle.device("simulator")) == "simulator(0)"
    assert len({SIMULATOR, treadle.cuda(), treadle.device("cuda"), treadle.cpu()}) == 3


@pytest.mark.parametrize(
    ("absent", "reason"),
    [
        (treadle.cuda(99), r"treadle\.simulator\(\)"),
        (treadle.opencl(99), r"no such OpenCL device.*opencl\(0\) is"),
        (treadle.opencl(-1), "no such OpenCL device"),
        (treadle.simulator(1), "only one"),
        (treadle.device("nvptx"), "cannot run kernels"),
    ],
    ids=str,
)
def test_using_an_absent_device_says_why(absent, reason):
    assert absent.exist is False
    uses = [absent.sync, lambda: absent.warp_size, lambda: nd.array([1]).copyto(absent)]
    for use in uses:
        with pytest.raises(TargetError, match=f"(?s)test_gpu.*not available.*{reason}"):
            use()
    with pytest.raises(TargetError, match="whole number, not '0'"):
        treadle.cuda("0")


@pytest.mark.slow
def test_without_the_extras():
    ended = run_script("""
import sys, numpy as np, treadle
assert not {"pyopencl", "cuda"} & set(sys.modules)
sys.modules["cuda"] = sys.modules["pyopencl"] = None
from support.gpu_modules import build, check_mirror, sample_functions
module = build(sample_functions()[:1], "cuda")
check_mirror(module, treadle.simulator(), np.random.default_rng(0))
assert "mirror" in repr(module) and build(sample_functions()[:1], "opencl").imported_modules
print([treadle.device(n).exist or treadle.runtime.enabled(n) for n in ("cuda", "opencl")])
(code,) = module.imported_modules
for use in treadle.cuda().sync, treadle.opencl().sync, lambda: code.get_source("ptx"):
    try:
        use()
    except treadle.TreadleError as error:
        print(error.hint.partition("pip install ")[2].split()[0])
""")
    assert ended.stdout.split("\n") == [
        "[False, False]",
        '".[cuda]"',
        '".[opencl]"',
        '".[cuda]"',
        "",
    ], ended.stderr


def test_opencl_platforms_that_are_missing_broken_or_many(monkeypatch):
    real = pyopencl.get_platforms()[0].get_devices()[0]

    class Named:
        def __init__(self, name, kind):
            self.name, self.type = name, kind

        def __getattr__(self, name):
            return getattr(real, name)

    def broken():
        raise pyopencl.LogicError("PLATFORM_NOT_FOUND_KHR")

    monkeypatch.setattr(opencl_backend, "_all_devices", opencl_backend._all_devices.__wrapped__)
    for platforms in (broken, lambda: [SimpleNamespace(get_devices=broken)]):
        monkeypatch.setattr(pyopencl, "get_platforms", platforms)
        assert not OPENCL.exist and not treadle.runtime.enabled("opencl")
        with pytest.raises(TargetError, match=r'(?s)no OpenCL platform.*install "pyopencl\[pocl'):
            OPENCL.sync()
    kinds = pyopencl.device_type
    lists = lambda: [Named("slow", kinds.CPU)], broken, lambda: [Named("fast", kinds.GPU)]
    monkeypatch.setattr(
        pyopencl, "get_platforms", lambda: [SimpleNamespace(get_devices=each) for each in lists]
    )
    assert [treadle.opencl(at).device_name for at in (0, 1)] == ["fast", "slow"]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (5, 7)])
def test_arrays_of_every_dtype(device, rng, shape):
    for dtype in DTYPES:
        x = np.abs(np.asarray(whole(rng, *shape))).astype(dtype).T
        array = nd.array(x, device)
        assert (array.shape, array.dtype, array.device) == (x.shape, dtype, device)
        for result in (array.numpy(), array.copyto(device).asnumpy(), np.asarray(array)):
            assert (result.shape, result.dtype) == (x.shape, x.dtype) and (result == x).all()


def test_copies_between_any_two_devices(device, rng):
    for other in (treadle.cpu(), SIMULATOR, OPENCL):
        x = whole(rng, 6, 4)
        for first, second in ((device, other), (other, device)):
            source, narrow = nd.array(x, first), nd.empty((6, 4), "int8", second)
            copies = [source.copyto(second), nd.array(source, second), source.copyto(narrow)]
            source[:] = x[::-1] + 1
            assert copies[2] is narrow and (source.numpy() == x[::-1] + 1).all()
            assert all(each.device == second and (each.numpy() == x).all() for each in copies)
            with pytest.raises(ArgumentError, match=r"shape \(6, 4\) into one of shape \(4, 6\)"):
                source.copyto(nd.empty((4, 6), device=second))


def test_an_array_of_vectors_prints_copies_and_pickles(device, rng):
    x = whole(rng, 3, 4)
    array = nd.empty(3, "float32x4", device).copyfrom(x)
    assert repr(array) == f"<treadle.nd.NDArray shape=(3,), {device}>\n{x!r}"
    assert str(array) == str(x) and isinstance(array, nd.NDArray)
    twins = [copy.copy(array), copy.deepcopy(array), pickle.loads(pickle.dumps(array))]
    array[:] = x + 1
    for twin in twins:
        assert (twin.shape, twin.dtype, twin.device) == ((3,), "float32x4", device)
        np.testing.assert_array_equal(twin.numpy(), x)


def test_a_device_array_is_never_taken_for_host_memory(device):
    array, out = nd.array(np.ones((2, 2), "float32"), device), np.full((2, 2), 91, "float32")
    refused = [partial(np.from_dlpack, device="cpu", copy=False), partial(np.asarray, copy=False)]
    for share in refused + [np.from_dlpack, nd.NDArray.to_dlpack] * (device != treadle.cuda()):
        with pytest.raises(ArgumentError, match=r"(?s)share.*\.numpy\(\)"):
            share(array)
    assert nd.from_dlpack(array).device == device
    assert (np.from_dlpack(array, device="cpu") == 1).all()
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(array)[:] = 0
    kernel = treadle.build(*matmul(2, 2, 2))
    with pytest.raises(ArgumentError, match=r"(?s)\(b\) .* built for the CPU.*copyto"):
        kernel(out.copy(), array, out)
    with pytest.raises(ArgumentError, match="built for the CPU"):
        kernel.time_evaluator(kernel.entry_name, device)
    assert (out == 91).all()


@pytest.mark.parametrize("shape", [2**50, (2**40, 2**40), (2**70, 0), (1,) * 65])
def test_an_array_too_large_for_the_device(device, shape):
    with pytest.raises(AllocationError, match=rf"{line(1)}: .* bytes on {str(device)[:4]}"):
        nd.empty(shape, device=device)


def test_temporaries_scalars_and_dynamic_shared_memory(module, device, rng):
    for size in (0, 1, 37, 1000, 37):
        check_mirror(module, device, rng, size)
        check_reverse(module, device, rng, size)
    check_reverse(module, device, rng, min(device.max_shared_memory_per_block, 60 << 10) // 4)
    check_echo(module, device)


def test_a_schedule_with_vectors_and_scalars(gpu, rng):
    target, device = gpu
    n, scale = te.size_var("n"), te.var("scale", "float32")
    data = te.placeholder((n,), "float32x4", name="data")
    out = te.compute((n,), lambda i: data[n - 1 - i] * scale, name="out")
    s = te.create_schedule(out.op)
    s[out].bind(out.op.axis[0], te.thread_axis("threadIdx.x"))
    kernel, x = treadle.build(s, [scale, data, n, out], target), whole(rng, 5, 4) + 0.5
    for value, rounded in [(0.0, 0.0), (-0.0, -0.0), (3, 3.0), (1e39, np.inf)]:
        array = nd.empty(5, "float32x4", device).copyfrom(x)
        kernel(value, array, 5, array)
        assert array.numpy().tobytes() == (x[::-1] * rounded).tobytes()
    with pytest.raises(ArgumentError, match="is a size, so it cannot be -5"):
        kernel(1.0, array, -5, array)
    size = device.max_threads_per_block + 1
    array = nd.array(np.ones((size, 4), "float32"), device)
    with pytest.raises(LimitError, match=f"{line(1)}: out .*{line(-12)}.* {size:,} threads"):
        kernel(1.0, array, size, array)


def test_an_input_may_be_an_output_but_two_outputs_may_not_be_one(module, device, rng):
    x = rng.random(100, "float32")
    array = nd.array(x, device)
    module(array, array)
    np.testing.assert_array_equal(array.numpy(), x + 2 * x[::-1])
    both = poisoned_on(device, 4, "int32")
    with pytest.raises(ArgumentError, match=r"\(down\) of pair shares memory with the output up"):
        module["pair"](both, both)
    assert (both.numpy() == 91).all()
    module["pair"](*[nd.empty(0, "int32", device)] * 2)


def test_a_wrong_argument_is_refused_before_anything_is_written(module, device):
    x, out = np.ones(4, "float32"), poisoned_on(device, 4)
    other = SIMULATOR if device == OPENCL else OPENCL
    for args, message in [
        ((out,), "takes 2 arguments"),
        ((x, out), r"\(data\) of mirror is a NumPy array.*hint: pass treadle\.nd\.array"),
        ((nd.array(x), out), r"\(data\) of mirror is on cpu\(0\)"),
        ((nd.array(x, other), out), rf"\(data\) of mirror is on {str(other)[:6]}"),
        ((out, nd.array(x, other)), rf"\(out\) of mirror is on {str(other)[:6]}"),
        ((None, out), "NoneType"),
        ((x.__dlpack__(), out), "is a DLPack array"),
        ((nd.array([1.0] * 4, device), out), "dtype float32, not float64"),
        ((nd.array(x[:3], device), out), "must be 3, since n is dimension 0 of data"),
        ((nd.empty(4, "float32x2", device), out), r"shape \(n,\), not \(4, 2\)"),
    ]:
        with pytest.raises(ArgumentError, match=f"(?s){line(1)}: .*{message}"):
            module(*args)
        assert (out.numpy() == 91).all()


def test_a_launch_beyond_the_device_is_refused(module, device):
    threads, shared = device.max_threads_per_block, device.max_shared_memory_per_block
    cases = [
        (2, threads, 5, rf"{2 * threads:,} threads in a block \({threads} x 1 x 2\).* {threads:,}"),
        (1, 64, shared // 4 + 1, f"{shared + 4:,} bytes of shared memory for staged.* {shared:,}"),
    ]
    if device != OPENCL:
        cases.append((65, 1, 5, r"65 threads along threadIdx\.z.* allows 64"))
    for rows, columns, size, message in cases:
        data, out = poisoned_on(device, size), nd.array(np.zeros(size, "float32"), device)
        pattern = rf"(?s)out \(declared at \w+\.py:\d+\) needs {message}\nhint: split"
        with pytest.raises(LimitError, match=pattern):
            module["reverse"](rows, columns, data, out)
        assert not out.numpy().any()


@pytest.mark.slow
def test_calls_from_several_threads_load_the_code_once(gpu, monkeypatch):
    target, device = gpu
    backend, loads = backend_of(device), []
    load = backend.load
    monkeypatch.setattr(backend, "load", lambda code: loads.append(code) or load(code))
    kernels = {"mirror": build(sample_functions(), target)["mirror"]}
    gc.collect()
    assert not loads

    def work(size):
        for _ in range(25):
            check_mirror(kernels, device, np.random.default_rng(size), size)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, [1, 50, 51, 300]))
    finally:
        sys.setswitchinterval(interval)
    assert len(loads) == 1


def test_the_time_evaluator(module, device, rng):
    x, out = rng.random(9, "float32"), poisoned_on(device, 9)
    timer = module.time_evaluator(module.entry_name, device, 2, repeat=3, min_repeat_ms=1)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        result = timer(nd.array(x, device), out)
    np.testing.assert_array_equal(out.numpy(), x + 2 * x[::-1])
    assert len(result.results) == 3 and result.min > 0
    assert len(seen) == ("means nothing" in str(result)) == (device == SIMULATOR)
    for wrong in (treadle.cpu(), SIMULATOR if device == OPENCL else OPENCL):
        with pytest.raises(ArgumentError, match="cannot be timed on"):
            module.time_evaluator("mirror", wrong)


def test_opencl_is_timed_on_the_devices_clock(modules, monkeypatch):
    hours = itertools.count(0, 3600)
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(perf_counter=lambda: next(hours)))
    timer = modules["opencl"].time_evaluator("mirror", OPENCL, number=2)
    result = timer(poisoned_on(OPENCL, 9), poisoned_on(OPENCL, 9))
    assert 0 < result.mean < 600 and not result.caveat


def test_the_simulator_is_timed_on_one_run(monkeypatch):
    backend, launches = backend_of(SIMULATOR), []
    monkeypatch.setattr(backend, "load", lambda code: [lambda *args: launches.append(args)])
    timer = build(sample_functions()[-1:], "cuda").time_evaluator("pair", SIMULATOR, 10, 4, 50)
    with pytest.warns(treadle.TreadleWarning, match=f"{line(1)}: .*means nothing"):
        result = timer(*(poisoned_on(SIMULATOR, 3, "int32") for _ in "ab"))
    assert len(launches) == 1 and len(result.results) == 4


def test_opencl_keeps_its_warnings_and_reports_its_errors(modules, capfd):
    code = modules["opencl"].imported_modules[0]._code
    # PoCL would get other text for kernels with barriers.
    code = dataclasses.replace(code, kernels=code.kernels[:1], symbols=code.symbols[:1])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        noisy = dataclasses.replace(code, source=f"#warning {os.urandom(4).hex()}\n{code.source}")
        assert len(backend_of(OPENCL).load(noisy)) == len(code.kernels)
    assert capfd.readouterr() == ("", "")
    with pytest.raises(DeviceError, match=r"(?s)could not build.*no_such_type"):
        backend_of(OPENCL).load(dataclasses.replace(code, source="no_such_type x;"))


@pytest.mark.slow
def test_opencl_is_refused_in_a_forked_child_and_ends_cleanly():
    ended = run_script("""
import os, signal, sys, warnings, treadle
from support.gpu_modules import build, poisoned_on, sample_functions
warnings.simplefilter("ignore", DeprecationWarning)
device, module = treadle.opencl(), build(sample_functions(), "opencl")
x = poisoned_on(device, 1 << 20)
module(x, x)
if (child := os.fork()) == 0:
    signal.alarm(60)
    try:
        x.numpy()
    except treadle.TreadleError as error:
        print(device.exist, "spawn" in error.hint)
    sys.exit(0)
print(os.waitpid(child, 0)[1])
module(x, x)
""")
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "False True\n0\n", "")


@pytest.mark.slow
def test_sources_and_files(modules, tmp_path):
    (cuda,), (opencl,) = (modules[target].imported_modules for target in ("cuda", "opencl"))
    assert (modules["cuda"].type_key, cuda.type_key, opencl.type_key) == ("llvm", "cuda", "opencl")
    host = treadle.build(*matmul(2, 2, 2))
    for owner, name, mark in [
        (cuda, "a.cu", b"__global__"),
        (cuda, "a.ptx", b".entry"),
        (cuda, "a.cubin", b"\x7fELF"),
        (opencl, "a.cl", b"kernel void"),
        *((each, "a.o", b"treadle_kernel_") for each in (host, modules["cuda"])),
        *((each, "a.ll", b"define") for each in (host, modules["opencl"])),
        (modules["cuda"], "a.s", b".text"),
    ]:
        path, fmt = tmp_path / name, name[2:]
        owner.save(path)
        owner.save(str(tmp_path / "plain"), fmt)
        assert mark in path.read_bytes() and path.read_bytes() == (tmp_path / "plain").read_bytes()
        assert fmt in ("o", "cubin") or path.read_text() == owner.get_source(fmt)
    assert cuda.get_source() == cuda.get_source("cu") and len(list(tmp_path.iterdir())) == 8
    for owner, fmt in [(cuda, "cl"), (cuda, "cubin"), (opencl, "ptx"), (modules["cuda"], "ptx")]:
        with pytest.raises(ArgumentError, match=f"format '{fmt}'"):
            owner.get_source(fmt)


def test_a_save_that_fails_destroys_nothing(modules, tmp_path, monkeypatch):
    host, old = modules["cuda"], tmp_path / "old.ptx"
    old.write_text("precious")
    (tmp_path / "folder.o").mkdir()
    too_old = build(sample_functions()[-1:], "cuda -arch=sm_10")
    for save, path, message in [
        (host.save, old, r"(?s)no format 'ptx'.*imported_modules\[0\]"),
        (modules["opencl"].imported_modules[0].save, old, r"(?s)no format 'ptx'.*use \.cl"),
        (too_old.imported_modules[0].save, old, "sm_10"),
        (host.save, tmp_path / "bare", "no suffix"),
        (host.save, tmp_path / "missing" / "a.o", "No such file"),
        (host.save, tmp_path / "folder.o", "Is a directory"),
        (host.save, tmp_path / "nul\0.o", "null"),
        (host.save, 1, "not int"),
    ]:
        with pytest.raises(treadle.TreadleError, match=message):
            save(path)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full_disk)
    with pytest.raises(ArgumentError, match="No space left"):
        host.save(old, "o")
    assert old.read_text() == "precious" and len(list(tmp_path.iterdir())) == 2


def test_saving_follows_a_link_and_keeps_the_mode(modules, tmp_path):
    real, link = tmp_path / "real", tmp_path / "link.ll"
    real.touch(0o600)
    link.symlink_to(real)
    modules["cuda"].save(link)
    assert link.is_symlink() and real.read_text() == modules["cuda"].get_source()
    assert stat.S_IMODE(real.stat().st_mode) == 0o600
