"""Calls under a CUDA graph's capture, and times on the GPU's clock."""

import gc

import numpy as np
import pytest
from scipy import sparse, special
from support.common import poisoned, whole
from support.gpu import spread
from support.gpu_modules import build, poisoned_on, sample_functions
from support.mock_graphs import GAP_SECONDS, KERNEL_SECONDS
from support.mock_scenarios import on_mock_driver, with_libraries
from support.mock_status import Code, Status

import treadle
from treadle import nd, ops, te
from treadle.errors import ArgumentError, CheckError, DeviceError

GPU = treadle.cuda(0)


def mirror():
    return build(sample_functions()[:1], "cuda")


def gather(**options):
    table, picks = te.placeholder((5,), name="table"), te.placeholder((3,), "int32", name="picks")
    out = te.compute((3,), lambda i: table[picks[i]], name="out")
    s = te.create_schedule(out.op)
    spread(s[out], out.op.axis[0], 2)
    return treadle.build(s, [table, picks, out], "cuda", **options)


@with_libraries
def test_cold_and_warm_calls_are_captured(mock, rng, torch, *_):
    kernel, halve, x = mirror(), treadle.jit(lambda x: x / 2), whole(rng, 14)
    with torch.using(mock.new_stream()) as stream:
        given, out = torch.array(x), torch.array(poisoned(x))
        part, odd = given.view(lambda a: a[::2]), torch.array(poisoned(x[::2]))
        for _ in ("cold", "warm"):
            with mock.capturing(stream) as graph:
                kernel(given, out)
                kernel(part, odd)
                result = ops.softmax(half := halve(out))
            assert (half.read().view("uint8") == 0xEE).all(), "it ran during the capture"
            for x in (whole(rng, 14), whole(rng, 14)):
                given.fill(x)
                mock.replay(graph, stream)
                expected = special.softmax((x + 2 * x[::-1]) / 2)
                np.testing.assert_allclose(result.read(), expected, rtol=1e-5)
                np.testing.assert_array_equal(odd.read(), x[::2] + 2 * x[::2][::-1])


@with_libraries
def test_a_graph_keeps_the_modules_and_arrays_that_it_uses(mock, rng, torch, *_):
    kernel, x, gpu = mirror(), whole(rng, 9), mock.gpus[0]
    given, out = nd.array(x, GPU), poisoned_on(GPU, 9)
    kernel(given, out)
    with torch.using(mock.new_stream()) as stream:
        with mock.capturing(stream) as graph:
            kernel(given, middle := nd.empty(9, "float32", GPU))
            out.copyfrom(middle)
        blocks = {given.memory.address, middle.memory.address}
        del kernel, given, middle
        gc.collect()
        GPU.sync()
        others = [poisoned_on(GPU, 9) for _ in range(3)]
        out.copyfrom(others[0])
        mock.replay(graph, stream)
        np.testing.assert_array_equal(out.numpy(), x + 2 * x[::-1])
        assert all((each.numpy() == 91).all() for each in others)
    with mock.in_context():
        mock.cuGraphDestroy(graph)
        mock.cuCtxSynchronize()
    GPU.sync()
    assert not gpu.modules
    assert {each.memory.address for each in [poisoned_on(GPU, 9) for _ in "ab"]} == blocks


@with_libraries
def test_a_sparse_matrix_of_ours_joins_a_capture(mock, rng, torch, *_):
    matrix, x = sparse.csr_array(np.tril(whole(rng, 4, 4))), whole(rng, 4, 3)
    ours = ops.csr(matrix, GPU)
    with torch.using(mock.new_stream()) as stream:
        given = torch.array(x)
        with mock.capturing(stream) as graph:
            result = ops.spmm(ours, given)
        mock.replay(graph, stream)
        np.testing.assert_array_equal(result.read(), matrix @ x)


@with_libraries
def test_nothing_that_is_dropped_ruins_a_capture(mock, rng, torch, cupy, jax, other):
    x, gpu = whole(rng, 5), mock.gpus[0]
    kernel, large = gather(), nd.empty(gpu.capacity // 2, "uint8", GPU)
    kernel(nd.array(x, GPU), nd.array(np.int32([1, 2, 3]), GPU), poisoned_on(GPU, 3))
    GPU.sync()
    lent, borrowed = other.from_dlpack(nd.array(x, GPU)), nd.from_dlpack(other.array(x))
    with torch.using(mock.new_stream()) as stream, mock.capturing(stream):
        (cycle := [kernel, large, lent, borrowed]).append(cycle)
        del kernel, large, lent, borrowed, cycle
        gc.collect()
        nd.empty(5000, "uint8", GPU)
    for _ in range(2):
        GPU.sync()
    assert not gpu.modules and all(each.size < 6000 for each in gpu.memories.values())


@with_libraries
def test_a_replay_reports_a_failed_check(mock, rng, torch, *_):
    with torch.using(mock.new_stream()) as stream:
        picks, out = torch.array(np.int32([1, 2, 3])), torch.array(whole(rng, 3))
        table = torch.array(whole(rng, 5))
        with mock.capturing(stream) as graph:
            gather()(table, picks, out)
        GPU.sync()
        picks.fill(np.int32([1, 9, 3]))
        mock.replay(graph, stream)
        with pytest.raises(CheckError, match=r"table\[9\]"):
            GPU.sync()


@with_libraries
def test_what_a_graph_cannot_hold_says_so(mock, rng, torch, *_):
    mock.gpus[1].has_pools, x = False, whole(rng, 5)
    ours, stream = nd.array(x, GPU), mock.new_stream()
    with torch.using(stream):
        with mock.capturing(stream):
            for copy in (ours.numpy, lambda: ours.copyfrom(x)):
                with pytest.raises(DeviceError, match="cannot hold a copy to or from the host"):
                    copy()
        arrays = torch.array(x), torch.array(np.int32([1, 2, 3])), torch.array(x[:3])
        refused = pytest.raises(DeviceError, match=r"(?s)CAPTURE_UNSUPPORTED.*checked=True")
        with pytest.raises(Status), mock.capturing(stream), refused:
            gather(checked=True)(*arrays)
        arrays = torch.array(x, device=1), torch.array(x, device=1)
        mock.contexts.append(mock.context_of(1))
        mock.cuStreamBeginCapture(stream, 0)
        with pytest.raises(DeviceError, match="no stream-ordered memory pools"):
            mirror()(*arrays)
        mock.cuStreamEndCapture(stream, [0])
        mock.contexts.pop()


@on_mock_driver
def test_times_are_the_gpus_without_the_hosts_gaps(mock, rng):
    module, gpu = mirror(), mock.gpus[0]
    x, out = poisoned_on(GPU, 5), poisoned_on(GPU, 5)
    for number, least_ms, calls in [(3, 0, 6), (260, 0, 520), (1, 0.1, None)]:
        gpu.time = 0
        result = module.time_evaluator("mirror", GPU, number, 2, least_ms)(x, out)
        assert result.results == pytest.approx([2 * KERNEL_SECONDS] * 2, 1e-4) and not result.caveat
        if calls:
            # The clock has a whole number of gaps besides.
            kernels = round(gpu.time / KERNEL_SECONDS) - 2 * (1 + calls)
            assert kernels > 0 and kernels % round(GAP_SECONDS / KERNEL_SECONDS) == 0
    assert not (gpu.graphs or gpu.events or gpu.pooled) and len(mock.streams) == 1
    assert (out.numpy() == 273).all()
    with pytest.raises(ArgumentError, match=r"given cuda\(1\), but .* on cuda\(0\)"):
        module.time_evaluator("mirror", treadle.cuda(1))(x, out)
    mock.failures["cuEventRecordWithFlags"] = Code.UNKNOWN
    with pytest.raises(DeviceError, match="cuEventRecordWithFlags"):
        module.time_evaluator("mirror", GPU)(x, out)
    assert not (gpu.graphs or gpu.events or gpu.captures)


@on_mock_driver
def test_a_call_that_waits_is_timed_between_events_and_says_so(mock, rng):
    arrays = poisoned_on(GPU, 5), nd.array(np.int32([1, 2, 3]), GPU), poisoned_on(GPU, 3)
    result = gather(checked=True).time_evaluator("default_function", GPU, number=2)(*arrays)
    assert GAP_SECONDS < result.mean < 20 * GAP_SECONDS and "waited for the host" in str(result)
