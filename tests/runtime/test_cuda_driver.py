"""The CUDA backend, through the real cuda-bindings and NVRTC, on the mock driver."""

import gc
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
from support.gpu_modules import (
    build,
    check_echo,
    check_mirror,
    check_reverse,
    poisoned_on,
    sample_functions,
)
from support.mock_cuda import TOOLKIT, MockGpu
from support.mock_scenarios import on_mock_driver
from support.mock_status import Code
from support.paths import TESTS

import treadle
from treadle import te
from treadle.codegen import nvrtc
from treadle.errors import (
    AllocationError,
    ArgumentError,
    DeviceError,
    LimitError,
    TargetError,
    TreadleError,
)
from treadle.runtime.cuda_backend import arch_for
from treadle.runtime.device import default_arch
from treadle.runtime.gpu_module import GpuModule
from treadle.target.gpu import DEFAULT_ARCH

GPU = treadle.cuda(0)


def sample(target="cuda"):
    return build(sample_functions(), target)


@on_mock_driver
def test_gpus_describe_themselves_without_a_context(mock, rng):
    assert [treadle.cuda(at).exist for at in range(-1, 4)] == [
        False,
        True,
        True,
        TOOLKIT < 13,
        False,
    ]
    assert (GPU.device_name, GPU.compute_version, GPU.warp_size) == ("Mock GPU 0", "8.6", 32)
    assert (GPU.max_threads_per_block, GPU.max_thread_dimensions) == (1024, [1024, 1024, 64])
    assert treadle.cuda(1).max_shared_memory_per_block == 227 << 10
    assert default_arch() == "sm_86" and treadle.runtime.enabled("cuda -arch=sm_80")
    assert not treadle.runtime.enabled("nvptx") and not treadle.device("nvptx").exist
    assert ".target sm_86" in sample().imported_modules[0].get_source("ptx")
    assert "cuDevicePrimaryCtxRetain" not in mock.calls


@on_mock_driver
def test_an_absent_gpu_says_why(mock, rng):
    for index, settings, reason in [
        (3, {}, "no such GPU, as the driver sees 3"),
        (0, {"gpus": [MockGpu((6, 1))]}, r"Mock GPU 0 has compute capability 6\.1"),
        (0, {"gpus": []}, r"cuInit failed with CUDA_ERROR_NO_DEVICE \(mock no_device\)"),
        (0, {"version": 1000 * TOOLKIT - 960}, rf"driver is for CUDA {TOOLKIT - 1}\.4.*cuda12"),
    ]:
        mock.reset()
        vars(mock).update(settings)
        assert not treadle.cuda(index).exist
        with pytest.raises(TargetError, match=rf"(?s)cuda\({index}\).*{reason}.*\.simulator\(\)"):
            treadle.nd.empty(3, device=treadle.cuda(index))
    assert default_arch() == DEFAULT_ARCH


@on_mock_driver
def test_one_module_runs_on_two_gpus_and_the_simulator(mock, rng):
    module = sample()
    assert mock.calls == []
    for device in [GPU, treadle.cuda(1), treadle.simulator()] * 2:
        for size in (0, 1, 37):
            check_mirror(module, device, rng, size)
        check_echo(module, device)
    assert mock.loaded == ["sm_86", "sm_90"]
    x = treadle.nd.array(rng.random(5, "float32"), GPU)
    moved = x.copyto(GPU).copyto(treadle.cuda(1))
    np.testing.assert_array_equal(moved.copyfrom(moved).numpy(), x.numpy())
    with pytest.raises(ArgumentError, match=r"\(out\).* on cuda\(1\), but data is on cuda\(0\)"):
        module(x, moved)
    del module
    gc.collect()
    for index in (0, 1):
        treadle.cuda(index).sync()
    assert not any(gpu.modules for gpu in mock.gpus)


@on_mock_driver
def test_an_architecture_that_the_gpu_cannot_run_is_replaced(mock, rng):
    module = sample("cuda -arch=sm_80")
    for index in (0, 1):
        check_mirror(module, treadle.cuda(index), rng)
    assert mock.loaded == ["sm_80", "sm_90"]


@on_mock_driver
def test_a_loaded_module_needs_nvrtc_only_for_another_architecture(mock, rng):
    with tempfile.TemporaryDirectory() as folder:
        sample("cuda -arch=sm_80").save(f"{folder}/sample.o")
        module = treadle.runtime.load_module(f"{folder}/sample.o")
    with patch.object(nvrtc, "compile_cuda", None):
        check_mirror(module, GPU, rng)
    check_mirror(module, treadle.cuda(1), rng)
    assert mock.loaded == ["sm_80", "sm_90"]


@pytest.mark.parametrize(
    ("wanted", "capability", "chosen"),
    [
        (None, (12, 0), "sm_120"),
        ("sm_89", (8, 6), "sm_86"),
        ("sm_80", (8, 7), "sm_87"),
        ("sm_90a", (9, 0), "sm_90a"),
        ("sm_100a", (10, 3), "sm_103"),
        ("sm_100f", (10, 3), "sm_100f"),
    ],
)
def test_which_cubins_a_gpu_runs(wanted, capability, chosen):
    assert arch_for(wanted, *capability) == chosen


@on_mock_driver
def test_shared_memory_up_to_the_limit_of_each_gpu(mock, rng):
    module, most = sample(), (99 << 10) // 4
    check_reverse(module, GPU, rng, most)
    check_reverse(module, treadle.cuda(1), rng, most + 1)
    with pytest.raises(LimitError, match=r"101,380 bytes .* staged, but cuda\(0\) allows 101,376"):
        check_reverse(module, GPU, rng, most + 1)


@on_mock_driver
def test_each_thread_gets_its_own_context_back(mock, rng):
    module = sample()

    def work(size):
        theirs = [0x1001] * (size % 2)
        mock.contexts[:] = theirs
        for _ in range(5):
            check_mirror(module, GPU, np.random.default_rng(size), size)
        return mock.contexts == theirs

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(30, 38)))
    assert mock.loaded == ["sm_86"] and mock.calls.count("cuDevicePrimaryCtxRetain") == 1


@on_mock_driver
def test_a_repeated_call_only_queues_work(mock, rng):
    module, x = sample(), rng.random(37, "float32")
    given, outs = (
        [treadle.nd.array(x * k, GPU) for k in (1, 2)],
        [poisoned_on(GPU, 37) for _ in "ab"],
    )
    module(given[0], outs[0])
    mock.calls.clear()
    module(given[1], outs[1])
    queued = "cuMemAllocFromPoolAsync", "cuLaunchKernel", "cuLaunchKernel", "cuMemFreeAsync"
    assert mock.calls == ["cuCtxPushCurrent", *queued, "cuCtxPopCurrent"]
    for k, out in enumerate(outs, 1):
        np.testing.assert_array_equal(out.numpy(), (x + 2 * x[::-1]) * k)


@on_mock_driver
def test_memory_and_modules_outlive_the_kernels_that_use_them(mock, rng):
    mock.gpus[0].capacity = 16 << 10
    x, out = rng.random(1000, "float32"), poisoned_on(GPU, 1000)
    module = sample()
    module(treadle.nd.array(x, GPU), out)
    assert list(mock.gpus[0].memories) == [out.memory.address]
    module["pair"](poisoned_on(GPU, 3, "int32"), poisoned_on(GPU, 3, "int32"))
    mock.calls.clear()
    del module
    gc.collect()
    assert not {"cuCtxSynchronize", "cuModuleUnload"} & set(mock.calls)
    GPU.sync()
    assert not mock.gpus[0].modules
    np.testing.assert_array_equal(out.numpy(), x + 2 * x[::-1])


@on_mock_driver
def test_spare_memory_is_bounded_and_given_up_when_the_gpu_is_full(mock, rng):
    gpu = mock.gpus[0]
    for size in [*range(256, 40_000, 256), *range(1 << 20, 5 << 20, 1 << 19)]:
        treadle.nd.empty(size, "uint8", GPU)
        assert len(gpu.memories) <= 64
        assert sum(each.size for each in gpu.memories.values()) <= gpu.capacity // 16
    assert gpu.memories
    everything = treadle.nd.empty(gpu.capacity, "uint8", GPU)
    with pytest.raises(AllocationError, match=r"12 bytes on cuda\(0\)"):
        treadle.nd.empty(3, "float32", GPU)
    del everything
    x = poisoned_on(GPU, gpu.capacity // 8)
    out = x.copyto(GPU)
    with pytest.raises(AllocationError, match="33,554,432 bytes for twice"):
        sample()(x, out)
    with pytest.raises(AllocationError, match=r"copy of argument 1 \(data\)"):
        sample()(x, x)


@on_mock_driver
def test_every_call_of_the_driver_is_checked(mock, rng):
    functions = sample_functions()
    (parts,) = build([functions[0], functions[2]], "cuda")._parts

    def program():
        mock.gpus[0].capacity = 8 << 10
        module, x = GpuModule(*parts), treadle.nd.array(np.ones(200, "float32"), GPU)
        module(x, x)
        module(x, out := treadle.nd.empty(200, "float32", GPU))
        x.numpy()
        del x, out, module
        GPU.sync()

    program()
    calls = list(mock.calls)
    assert {"cuMemFree", "cuModuleUnload", "cuMemcpyDtoDAsync", "cuFuncSetAttribute"} <= set(calls)
    for position, name in enumerate(calls):
        mock.reset()
        mock.failures[position] = Code.UNKNOWN
        message = rf"{name} failed with CUDA_ERROR_UNKNOWN \(mock unknown\)"
        with pytest.raises((DeviceError, TargetError), match=message):
            program()
        assert len(mock.contexts) == (name == "cuCtxPopCurrent"), name
        mock._thread.mode = 0
        assert not mock.violations, mock.violations[0]
    mock.contexts.clear()


@on_mock_driver
def test_failures_come_with_their_stage_and_a_way_out(mock, rng):
    module, x = sample(), poisoned_on(GPU, 20)
    out = x.copyto(GPU)
    for status, message in [
        (Code.LAUNCH_OUT_OF_RESOURCES, r"(?s)twice \(declared at .*3 x 1 x 1 blocks of 8.*fewer"),
        (801, r"CUDA_ERROR_NOT_SUPPORTED \(status 801\)"),
        (123456, "cuLaunchKernel failed.*123456"),
    ]:
        mock.failures["cuLaunchKernel"] = status
        with pytest.raises(DeviceError, match=message):
            module(x, out)
    mock.failures.clear()
    check_mirror(module, GPU, rng)
    mock.gpus[0].fault = Code.ILLEGAL_ADDRESS
    for wait in (GPU.sync, out.numpy):
        with pytest.raises(DeviceError, match=r"(?s)ILLEGAL_ADDRESS.*treadle\.simulator\(\)"):
            wait()


@on_mock_driver
def test_what_waits_to_be_freed_is_bounded(mock, rng):
    gpu, (parts,) = mock.gpus[0], build(sample_functions()[3:], "cuda")._parts
    outs = [poisoned_on(GPU, 3, "int32") for _ in "ab"]
    for _ in range(70):
        GpuModule(*parts)(*outs)
    assert len(gpu.modules) < 10 and mock.calls.count("cuCtxSynchronize") == 1
    # Exported arrays wait too, even those that are larger than the cache or fill the GPU.
    for size in [1 << 20] * 8 + [gpu.capacity // 3] * 4:
        treadle.nd.empty(size, "uint8", GPU).to_dlpack()
        assert sum(each.size for each in gpu.memories.values()) <= size + gpu.capacity // 8
    GPU.sync()
    treadle.nd.empty(1 << 20, "uint8", GPU).to_dlpack()
    treadle.nd.empty(gpu.capacity - 1024, "uint8", GPU)


@on_mock_driver
def test_a_launch_that_is_too_large_names_its_limit(mock, rng):
    module, x = sample(), poisoned_on(GPU, 20)
    out = x.copyto(GPU)
    for rows, columns, message in [
        (65, 1, "65 threads along threadIdx.z, but cuda"),
        (2, 600, r"1,200 threads in a block \(600 x 1 x 2\)"),
    ] * 2:
        with pytest.raises(LimitError, match=message):
            module["reverse"](rows, columns, x, out)


@on_mock_driver
def test_a_child_forked_after_a_build_for_an_architecture_can_use_the_gpu(mock, rng):
    x = te.placeholder((64,), name="x")
    y = te.compute((64,), lambda i: 2 * x[i], name="y")
    s = te.create_schedule(y.op)
    s[y].bind(y.op.axis[0], te.thread_axis("threadIdx.x"))
    treadle.build(s, [x, y], "cuda -arch=sm_86").imported_modules[0].get_source("ptx")
    assert mock.calls == []
    if (child := os.fork()) == 0:
        try:
            os._exit(int((poisoned_on(GPU, 3).numpy() != 91).any()))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@on_mock_driver
def test_a_forked_child_leaves_the_driver_alone(mock, rng):
    module, large = sample(), treadle.nd.empty(32 << 20, "uint8", GPU)
    module(*(small := [poisoned_on(GPU, 5) for _ in "ab"]))
    if (child := os.fork()) == 0:
        status = 1
        try:
            mock.calls.clear()
            assert not GPU.exist
            with pytest.raises(DeviceError, match=r"(?s)forked.*spawn"):
                large.numpy()
            with pytest.raises(TreadleError, match="forked"):
                module(*small)
            check_mirror(module, treadle.simulator(), rng)
            del module, large
            gc.collect()
            status = len(mock.calls)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_nothing_calls_the_driver_at_exit(driver_stub):
    script = f"""
import os, treadle
from support.mock_cuda import MockDriver
mock = MockDriver({driver_stub!r})
treadle.kept = treadle.nd.empty(32 << 20, "uint8", treadle.cuda())
class Loud(list):
    def append(self, name, leave=os._exit):
        leave(3)
mock.calls = Loud()
"""
    command = [sys.executable, "-c", script]
    ended = subprocess.run(command, cwd=TESTS, capture_output=True, check=False)
    assert (ended.returncode, ended.stderr) == (0, b"")
