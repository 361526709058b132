"""Warm calls reach the CUDA driver through native code alone, and decline what it cannot do."""

import contextlib
import sys

import numpy as np
import pytest
from support.common import poisoned, whole
from support.gpu_modules import build, check_echo, poisoned_on, sample_functions
from support.mock_scenarios import on_mock_driver, streams_used, with_libraries
from support.mock_status import LEGACY_STREAM, Code

import treadle
from treadle import nd, te
from treadle.errors import AllocationError, ArgumentError, CheckError, DeviceError

GPU = treadle.cuda(0)


@contextlib.contextmanager
def runtime_functions():
    """The names of the functions of `treadle.runtime` that run meanwhile."""
    names = set()

    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith("treadle.runtime"):
            caller = frame.f_back
            while caller and not caller.f_globals["__name__"].startswith("support"):
                caller = caller.f_back
            # The mocks use Treadle too.
            if caller.f_globals["__name__"] == "support.mock_scenarios":
                names.add(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(None)


def mirror():
    return build(sample_functions()[:1], "cuda")


@with_libraries
def test_a_warm_call_on_tensors_runs_no_python(mock, rng, torch, *_):
    kernel = mirror()
    for device, stream in [(0, LEGACY_STREAM), (1, mock.new_stream()), (0, mock.new_stream())]:
        with torch.using(stream):
            for size in (5, 37):
                x = whole(rng, size)
                given, out = torch.array(x, device), torch.array(poisoned(x), device)
                with runtime_functions() as names:
                    kernel(given, out)
                np.testing.assert_array_equal(out.read(), x + 2 * x[::-1])
            assert names == {"__call__"} and streams_used(mock) == {stream}


@on_mock_driver
def test_a_warm_call_on_our_own_arrays_and_scalars_runs_no_python(mock, rng):
    module, x = build(sample_functions(), "cuda"), rng.random(50, "float32")
    for columns in (8, 16):
        given, out = nd.array(x, GPU), poisoned_on(GPU, 50)
        with runtime_functions() as names:
            module["reverse"](1, columns, given, out)
        np.testing.assert_array_equal(out.numpy(), x[::-1])
    assert names == {"__call__", "get_function"}
    for _ in range(2):
        check_echo(module, GPU)


@with_libraries
def test_a_warm_kernel_still_checks_and_converts(mock, rng, torch, cupy, jax, other):
    kernel, x = mirror(), whole(rng, 6)
    for device in (1, 0):
        kernel(given := torch.array(x, device), out := torch.array(x, device))
    for args, message in [
        ((torch.array(x, device=1), out), r"on cuda\(0\), but data is on cuda\(1\)"),
        ((nd.array(x, treadle.simulator()), out), r"but data is on simulator\(0\)"),
        ((x, out), "is a NumPy array"),
        ((nd.array(x), out), r"is on cpu\(0\)"),
        ((torch.array(x.astype("int32")), out), "float32, not int32"),
        ((torch.array(x[:5]), out), "must be 5"),
        ((given,), "takes 2 arguments"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            kernel(*args)
    for source in (torch.array(x, skew=2), torch.array(np.repeat(x, 2)).view(lambda a: a[::2])):
        kernel(source, out.fill(poisoned(x)))
        np.testing.assert_array_equal(out.read(), x + 2 * x[::-1])
    kernel(given, given)
    np.testing.assert_array_equal(given.read(), x + 2 * x[::-1])
    for library in (torch, cupy):
        with library.using(mock.new_stream()) as stream:
            mock.launches.clear()
            kernel(nd.array(x, GPU), ours := poisoned_on(GPU, 6))
            assert streams_used(mock) == {stream}
        np.testing.assert_array_equal(ours.numpy(), x + 2 * x[::-1])


@on_mock_driver
def test_a_temporary_takes_the_room_of_spare_memory(mock, rng):
    kernel, gpu = mirror(), mock.gpus[0]
    given, out = poisoned_on(GPU, 1000), poisoned_on(GPU, 1000)
    kernel(given, out)
    poisoned_on(GPU, 1100)
    gpu.capacity = sum(each.size for each in gpu.memories.values())
    kernel(given, out)
    assert "cuMemFree" in mock.calls and (out.numpy() == 273).all()
    gpu.capacity = sum(each.size for each in gpu.memories.values())
    with pytest.raises(AllocationError, match="4,000 bytes for twice"):
        kernel(given, out)
    mock.failures["cuMemAllocFromPoolAsync"] = Code.ILLEGAL_ADDRESS
    with pytest.raises(DeviceError, match=r"(?s)ILLEGAL_ADDRESS.*simulator"):
        kernel(given, out)


@with_libraries
def test_a_warm_jit_call_runs_none_of_the_runtimes_python(mock, rng, torch, *_):
    step = treadle.jit(lambda w, grad, rate: (w - rate * grad, te.sum(grad)))
    w, grad = whole(rng, 3, 5), whole(rng, 3, 5)
    for device in (0, 1):
        with torch.using(mock.new_stream()) as stream:
            given = torch.array(w, device), torch.array(grad, device)
            for rate in (0.5, 2.0):
                with runtime_functions() as names:
                    stepped, total = step(*given, rate)
                assert stepped.device == device and total.read() == grad.sum()
                np.testing.assert_array_equal(stepped.read(), w - rate * grad)
            assert not names and streams_used(mock) == {stream}
    assert "cuEventRecord" not in mock.calls
    for rate in (0.5, 2.0, 4.0):
        stepped, _ = step(ours := nd.array(w, GPU), nd.array(grad, GPU), rate)
        np.testing.assert_array_equal(stepped.numpy(), w - rate * grad)
        step(ours, nd.array(grad, GPU), rate, out=(ours, None))
        np.testing.assert_array_equal(ours.numpy(), w - rate * grad)


@with_libraries
def test_a_failed_check_outlives_its_function(mock, rng, torch, *_):
    gather = treadle.jit(lambda table, picks: te.compute(picks.shape, lambda i: table[picks[i]]))
    table = torch.array(whole(rng, 5))
    gather(table, torch.array(np.int32([4, 2, 0])))
    GPU.sync()
    gather(table, torch.array(np.int32([4, 77, 0])))
    del gather
    with pytest.raises(CheckError, match=r"table\[77\]"):
        GPU.sync()
    GPU.sync()
