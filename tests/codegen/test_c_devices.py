"""Exported GPU libraries, called as C does: CUDA on a mock driver, and OpenCL for real.

A driver stays once it is loaded, so these run in a process of their own.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from ctypes import c_void_p
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from support.c_caller import (
    Status,
    call,
    gather,
    library,
    needs_compiler,
    scalar,
    scaled_sum,
    tensor,
)
from support.gpu_modules import DTYPES, build, sample_functions
from support.mock_cuda import MockDriver, compile_stub
from support.mock_status import Code

from treadle.runtime.simulator import Simulator

pytestmark = needs_compiler
STREAM = 0x7770
VALUES = [True, -128, -30000, -(2**31), -(2**63), 255, 65535, 2**32 - 1, 2**64 - 1]
VALUES += [-0.1, 3e38, 1 / 3, 1e300]


class LibraryDriver(MockDriver):
    def begin(self, module, folder):
        """A fresh driver, and a fresh library whose kernels it can run."""
        self.reset()
        self.streams.add(STREAM)
        self._thread.code = module.imported_modules[0]._code
        return library(module, folder)


class OnCuda:
    """Arrays that a C program would have from cudaMalloc."""

    def __init__(self, mock, index=0):
        self.gpu, self._index, self.queue = mock.gpus[index], index, c_void_p(STREAM)

    def put(self, array, **changes):
        memory = Simulator().allocate(array.nbytes)
        memory.upload(np.frombuffer(array.tobytes(), np.uint8))
        self.gpu.memories[memory.address] = memory
        place = {"data": memory.address, "device_type": 2, "device_id": self._index}
        return tensor(array, **place | changes)

    def get(self, given):
        self.gpu.wait_for(STREAM)
        array = np.empty_like(given.array)
        self.gpu.memories[given[0].data].download(array.view(np.uint8))
        return array


class OnOpenCl:
    def __init__(self, **options):
        self._queue = cl.CommandQueue(
            cl.Context(cl.get_platforms()[0].get_devices()[:1]), **options
        )
        self.queue, self._buffers = c_void_p(self._queue.int_ptr), {}

    def put(self, array, **changes):
        buffer = cl.Buffer(self._queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array)
        self._buffers[buffer.int_ptr] = buffer
        return tensor(array, **{"data": buffer.int_ptr, "device_type": 4} | changes)

    def get(self, given):
        array = np.empty_like(given.array)
        cl.enqueue_copy(self._queue, array, self._buffers[given[0].data])
        return array


def output(place, size, dtype="float32"):
    return place.put(np.full(size, 91, dtype))


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    """Its libraries find the OpenCL loader that pyopencl uses."""
    folder = tmp_path_factory.mktemp("drivers")
    loader = re.search(r"/\S*libOpenCL\S*", Path("/proc/self/maps").read_text())[0]
    (folder / "libOpenCL.so.1").symlink_to(loader)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LD_LIBRARY_PATH", str(folder), prepend=":")
            pool.submit(int).result()
        yield pool, folder


_scenarios = {}


@functools.cache
def _mock(folder):
    return LibraryDriver(compile_stub(folder))


def _play(name, drivers, folder):
    mock = _mock(drivers)
    _scenarios[name](mock, folder, np.random.default_rng(7))
    assert (mock.violations, mock.contexts) == ([], [])


def apart(scenario):
    _scenarios[scenario.__name__] = scenario

    def test(worker, tmp_path):
        pool, drivers = worker
        pool.submit(_play, scenario.__name__, drivers, tmp_path).result()

    return test


def check_sum(lib, place, rng, size=100):
    a, b = rng.random((2, size), "float32")
    c = output(place, size)
    status, text = call(lib.treadle_add, place.put(a), place.put(b), c, place.queue)
    if status == Status.OK:
        np.testing.assert_array_equal(place.get(c), a + b)
    return status, text


def check_samples(lib, place, rng, long):
    x, out = rng.random(37, "float32"), output(place, 37)
    assert call(lib.treadle_mirror, place.put(x), out, place.queue)[0] == Status.OK
    np.testing.assert_array_equal(place.get(out), x + 2 * x[::-1])
    outs = [output(place, 1, dtype) for dtype in [*DTYPES, "int64"]]
    assert call(lib.treadle_echo, *map(scalar, VALUES, DTYPES), *outs, place.queue)[0] == Status.OK
    for out, value in zip(map(place.get, outs), [*VALUES, -(2**40) - 1], strict=True):
        assert out.tobytes() == np.array(value, out.dtype).tobytes()
    x, out = rng.random(long, "float32"), output(place, long)
    assert call(lib.treadle_reverse, 1, 64, place.put(x), out, place.queue)[0] == Status.OK
    np.testing.assert_array_equal(place.get(out), x[::-1])


@pytest.mark.parametrize(("target", "kind"), [("cuda -arch=sm_80", 2), ("opencl", 4)])
def test_a_library_opens_without_a_driver_and_says_so_when_called(tmp_path, target, kind):
    name = {2: "libcuda.so.1", 4: "libOpenCL.so.1"}[kind]
    with contextlib.suppress(OSError):
        ctypes.CDLL(name)
        pytest.skip(f"this machine has {name}")
    lib = library(scaled_sum(target=target), tmp_path)
    given = [tensor(each, device_type=kind) for each in np.zeros((3, 5), "float32")]
    for _ in range(2):
        status, text = call(lib.treadle_add, *given, None)
        assert status == Status.NO_DRIVER and re.match(f"no .* was found: .*{name}", text)


@apart
def test_cuda_kernels_run_on_the_callers_stream(mock, folder, rng):
    lib = mock.begin(build(sample_functions(), "cuda -arch=sm_80"), folder)
    assert not mock.calls
    check_samples(lib, OnCuda(mock), rng, long=20_000)
    assert set(mock.gpus[0].clocks) == {STREAM} and "cuStreamSynchronize" not in mock.calls
    assert mock.calls.count("cuInit") == mock.calls.count("cuModuleLoadData") == 1
    later = OnCuda(mock, 1)
    status, text = call(lib.treadle_mirror, output(later, 4), output(later, 4), None)
    assert status == Status.DRIVER_ERROR
    assert text.endswith("CUDA_ERROR_INVALID_VALUE (1); the library has code for sm_80")


@apart
def test_each_gpu_gets_its_own_cubin_once(mock, folder, rng):
    lib = mock.begin(scaled_sum(target="cuda"), folder)
    mock.gpus[2].capability = (12, 1)
    for gpu in mock.gpus:
        gpu.has_pools = False
    for index in 0, 1, 2, 0:
        place = OnCuda(mock, index)
        before = len(place.gpu.memories)
        assert check_sum(lib, place, rng) == (Status.OK, "")
        assert len(place.gpu.memories) == before + 3, "the temporary is left"
    assert [name[:-1] for name in mock.loaded] == ["sm_8", "sm_9", "sm_12"]
    with ThreadPoolExecutor(3) as pool:
        places = [OnCuda(mock, index) for index in range(3)]
        assert {*pool.map(check_sum, [lib] * 3, places, rng.spawn(3))} == {(Status.OK, "")}


@apart
def test_tensors_in_the_wrong_place_never_reach_the_driver(mock, folder, rng):
    lib = mock.begin(scaled_sum(target="cuda -arch=sm_80"), folder)
    place, x = OnCuda(mock), rng.random(8, "float32")
    a, b = place.put(x), place.put(x)
    for c, status, text in [
        (x, Status.WRONG_DEVICE, "must be on a CUDA GPU, not on a device of type 1"),
        (
            place.put(x, device_id=1),
            Status.WRONG_DEVICE,
            "1, but argument 1 (a) of add is on device 0",
        ),
        (place.put(x, byte_offset=2), Status.WRONG_LAYOUT, "must start at a multiple of 4 bytes"),
        (b, Status.OVERLAP, "shares memory with argument 2"),
    ]:
        found = call(lib.treadle_add, a, b, c, None)
        assert found[0] == status and text in found[1] and not mock.calls
    for index in -1, 3, 64:
        given = [place.put(x, device_id=index) for _ in range(3)]
        found = call(lib.treadle_add, *given, None)
        assert found == (Status.WRONG_DEVICE, f"there is no CUDA GPU with the id {index}")
    empty = [tensor(x[:0], data=None, device_type=2) for _ in range(3)]
    assert (
        call(lib.treadle_add, *empty, None)[0] == Status.OK and "cuLaunchKernel" not in mock.calls
    )


@apart
def test_a_failure_of_the_driver_is_returned_and_the_next_call_works(mock, folder, rng):
    lib = mock.begin(scaled_sum(target="cuda -arch=sm_80"), folder)
    place = OnCuda(mock)
    for name, code, status, text in [
        ("cuInit", Code.NO_DEVICE, Status.NO_DRIVER, r"cuInit failed with \w+NO_DEVICE \(100\)"),
        ("cuDevicePrimaryCtxRetain", 12345, Status.DRIVER_ERROR, r"an unknown error \(12345\)"),
        ("cuCtxPushCurrent", Code.UNKNOWN, Status.DRIVER_ERROR, "cuCtxPushCurrent failed"),
        ("cuDeviceGetAttribute", Code.UNKNOWN, Status.DRIVER_ERROR, "cuDeviceGetAttribute failed"),
        ("cuModuleLoadData", Code.OUT_OF_MEMORY, Status.DRIVER_ERROR, "OUT_OF_MEMORY"),
        ("cuModuleGetFunction", Code.NOT_FOUND, Status.DRIVER_ERROR, "NOT_FOUND"),
        ("cuMemAllocAsync", Code.OUT_OF_MEMORY, Status.OUT_OF_MEMORY, "400 bytes for scaled"),
        ("cuMemAllocAsync", Code.ILLEGAL_ADDRESS, Status.DRIVER_ERROR, "ADDRESS.*, for scaled"),
        (
            "cuLaunchKernel",
            Code.LAUNCH_OUT_OF_RESOURCES,
            Status.DRIVER_ERROR,
            r"\(701\), for scaled",
        ),
    ]:
        mock.failures, before = {name: code}, len(place.gpu.memories)
        found = check_sum(lib, place, rng)
        place.gpu.wait_for(STREAM)
        assert found[0] == status and re.search(text, found[1]), found
        assert not mock.contexts and len(place.gpu.memories) == before + 3
    mock.failures = {}
    assert check_sum(lib, place, rng)[0] == Status.OK and len(mock.loaded) == 1


@apart
def test_opencl_kernels_run_on_the_callers_queue(mock, folder, rng):
    module = build(sample_functions(), "opencl")
    module.import_module(scaled_sum(target="opencl"))
    lib, place, x = library(module, folder), OnOpenCl(), rng.random(8, "float32")
    check_samples(lib, place, rng, long=300)
    for each in place, OnOpenCl(), place:
        assert check_sum(lib, each, rng) == (Status.OK, "")
    a, b, c = (place.put(x) for _ in range(3))
    unordered = OnOpenCl(properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
    for last, queue, status, text in [
        (c, None, Status.NULL_POINTER, "the command queue is null"),
        (c, unordered.queue, Status.WRONG_DEVICE, "must run in order"),
        (a, place.queue, Status.OVERLAP, "shares memory with argument 1"),
        (place.put(x, byte_offset=4), place.queue, Status.WRONG_LAYOUT, "must be 0 in a buffer"),
        (
            place.put(x[:7], shape=(8,)),
            place.queue,
            Status.WRONG_SHAPE,
            "32 bytes, but its buffer has 28",
        ),
    ]:
        found = call(lib.treadle_add, a, b, last, queue)
        assert found[0] == status and text in found[1]
    status, text = call(lib.treadle_reverse, 1, 2**20, a, c, place.queue)
    assert status == Status.DRIVER_ERROR and text.startswith("clEnqueueNDRangeKernel failed")


@apart
def test_a_checked_build_reports_from_the_device(mock, folder, rng):
    cuda = mock.begin(gather("cuda -arch=sm_80", checked=True), folder)
    opencl = library(gather("opencl", checked=True), folder, "opencl")
    table, good = rng.random(9, "float32"), rng.integers(0, 9, 20, "int32")
    bad = np.where(np.arange(20) == 13, np.int32(4321), good)
    for lib, place in (cuda, OnCuda(mock)), (opencl, OnOpenCl()):
        out, given = output(place, 20), place.put(table)
        status, text = call(lib.treadle_gather, given, place.put(bad), out, place.queue)
        assert status == Status.CHECK_FAILED and re.search("table.*4321", text)
        assert call(lib.treadle_gather, given, place.put(good), out, place.queue)[0] == Status.OK
        np.testing.assert_array_equal(place.get(out), table[good])


@apart
def test_a_default_build_reports_at_its_wait(mock, folder, rng):
    cuda = mock.begin(gather("cuda -arch=sm_80"), folder)
    module = gather("opencl")
    opencl = library(module, folder, "opencl")
    assert "treadle_gather_wait(int32_t device_id, void *queue," in module.get_source("h")
    table, good = rng.random(9, "float32"), rng.integers(0, 9, 20, "int32")
    bad = np.where(np.arange(20) == 13, np.int32(-4321), good)
    for lib, place in (cuda, OnCuda(mock)), (opencl, OnOpenCl()), (opencl, OnOpenCl()):
        out, given = output(place, 20), place.put(table)
        assert call(lib.treadle_gather_wait, 0, place.queue)[0] == Status.OK
        for _ in range(2):
            mock.calls.clear()
            assert call(lib.treadle_gather, given, place.put(bad), out, place.queue)[0] == Status.OK
            assert "cuStreamSynchronize" not in mock.calls
            status, text = call(lib.treadle_gather_wait, 0, place.queue)
            assert status == Status.CHECK_FAILED and re.search(r"table\[-4321\].*\(9,\)", text)
        assert call(lib.treadle_gather, given, place.put(good), out, place.queue)[0] == Status.OK
        assert call(lib.treadle_gather_wait, 0, place.queue)[0] == Status.OK
        np.testing.assert_array_equal(place.get(out), table[good])
