"""Other libraries' arrays and streams on a GPU. The mock driver reports every race."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from support.common import poisoned, whole
from support.gpu import spread
from support.gpu_modules import DTYPES, build, poisoned_on, sample_functions
from support.mock_libraries import MANAGED
from support.mock_scenarios import WAITS, streams_used, with_libraries
from support.mock_status import LEGACY_STREAM, Code

import treadle
from treadle import nd, ops, te, tir
from treadle.errors import AllocationError, ArgumentError, CheckError, DeviceError

GPU = treadle.cuda(0)


def mirror():
    """Two launches and a temporary."""
    return build(sample_functions()[:1], "cuda")


def mirrored(x):
    return x + 2 * x[::-1]


@cache
def flip(dtype, rank):
    """Reverses the first axis."""
    x = te.placeholder([te.var(f"n{at}") for at in range(rank)], dtype, name="x")
    y = te.compute(x.shape, lambda *at: x[x.shape[0] - 1 - at[0], *at[1:]], name="y")
    s = te.create_schedule(y.op)
    spread(s[y], s[y].fuse(*y.op.axis), 8)
    return treadle.build(s, [x, y], "cuda")


def address(array):
    return array.data.ctypes.data


@with_libraries
def test_the_mock_finds_a_race_between_streams(mock, rng, torch, cupy, jax, other):
    array = torch.array(whole(rng, 5))
    with torch.using(mock.new_stream()):
        array.read()
    assert "races with stream 0x1" in mock.violations.pop()


@with_libraries
def test_a_kernel_runs_on_the_callers_stream_without_a_copy(mock, rng, torch, cupy, jax, other):
    kernel = mirror()
    for library in (torch, cupy):
        for stream in (LEGACY_STREAM, mock.new_stream(), mock.new_stream()):
            with library.using(stream):
                x = whole(rng, 37)
                given, out = library.array(x), library.array(poisoned(x))
                mock.calls.clear()
                kernel(given, out)
                assert mock.launches[-1][2][::2] == [address(given), address(out)]
                assert streams_used(mock) == {stream}
                assert not [call for call in mock.calls if "Event" in call or "Memcpy" in call]
                assert WAITS.isdisjoint(mock.calls) and not mock.gpus[0].pooled
                del given
                np.testing.assert_array_equal(out.read(), mirrored(x))


@with_libraries
def test_streams_share_no_temporary_and_do_not_wait(mock, rng, torch, cupy, jax, other):
    kernel, pending = mirror(), []
    streams = [LEGACY_STREAM, mock.new_stream(), mock.new_stream()]
    for stream in streams * 3:
        with torch.using(stream):
            x = whole(rng, 37)
            pending.append((stream, x, out := torch.array(poisoned(x))))
            kernel(torch.array(x), out)
    assert all(set(mock.gpus[0].clock(stream)) == {stream} for stream in streams)
    for stream, x, out in pending:
        with torch.using(stream):
            np.testing.assert_array_equal(out.read(), mirrored(x))


@with_libraries
def test_any_two_kinds_of_array_in_one_call(mock, rng, torch, cupy, jax, other):
    kernel = mirror()
    own = type("Own", (), {"array": lambda x: nd.array(x, GPU)})
    for has_pools in (True, False):
        device = int(not has_pools)
        mock.gpus[device].has_pools = has_pools
        with torch.using(mock.new_stream()), cupy.using(mock.new_stream()):
            for source in (torch, cupy, jax, other, own):
                for target in (torch, cupy, other, own):
                    x = whole(rng, 21)
                    given, out = (
                        nd.array(values, treadle.cuda(device))
                        if library is own
                        else library.array(values, device)
                        for library, values in ((source, x), (target, poisoned(x)))
                    )
                    kernel(given, out)
                    del given
                    first = next((x for x in (source, target) if x in (torch, cupy)), torch)
                    assert streams_used(mock) == {first.stream if has_pools else LEGACY_STREAM}
                    result = out.numpy() if target is own else out.read()
                    np.testing.assert_array_equal(result, mirrored(x))


@with_libraries
def test_memory_is_not_reused_while_another_stream_has_it(mock, rng, torch, cupy, jax, other):
    kernel, x = mirror(), whole(rng, 37)
    given = nd.array(x, GPU)
    with torch.using(mock.new_stream()):
        out = torch.array(poisoned(x))
        kernel(given, out)
        side = torch.stream
    block = given.memory.address
    del given
    assert poisoned_on(GPU, 37).memory.address == block
    shared = other.from_dlpack(nd.array(x, GPU)).fill(x + 1)
    assert address(shared) == block
    del shared
    assert poisoned_on(GPU, 37).memory.address != block
    GPU.sync()
    assert poisoned_on(GPU, 37).memory.address == block
    with torch.using(side):
        kernel(out, again := torch.array(poisoned(x)))
        del kernel
        gc.collect()
        GPU.sync()
        assert not mock.gpus[0].modules
        np.testing.assert_array_equal(again.read(), mirrored(mirrored(x)))


@with_libraries
def test_each_thread_keeps_to_its_own_stream(mock, rng, torch, cupy, jax, other):
    kernel, x = mirror(), whole(rng, 9)
    kernel(nd.array(x, GPU), out := poisoned_on(GPU, 9))
    streams = treadle.runtime.device.backend_of(GPU).streams
    with streams.on(mock.new_stream(), [], waits=False), ThreadPoolExecutor(1) as pool:
        pool.submit(kernel, out, out).result()
    assert streams_used(mock) == {LEGACY_STREAM}
    np.testing.assert_array_equal(out.numpy(), mirrored(mirrored(x)))


@with_libraries
def test_arrays_pass_both_ways_in_every_dtype(mock, rng, torch, cupy, jax, other):
    for dtype in DTYPES:
        for shape in [(), (0, 3), (3, 5)]:
            x = np.asarray(np.abs(whole(rng, *shape)) % 3).astype(dtype)
            theirs = other.array(x, device=1)
            ours = nd.from_dlpack(theirs)
            assert (ours.shape, ours.dtype, ours.device) == (shape, dtype, treadle.cuda(1))
            np.testing.assert_array_equal(ours.numpy(), x, strict=True)
            back = other.from_dlpack(ours.copyfrom(poisoned(x)))
            assert back.device == 1 and (not x.size or address(back) == address(theirs))
            del ours, theirs
            np.testing.assert_array_equal(back.read(), poisoned(x), strict=True)
    for dtype in ("bool", "bfloat16"):
        x = (whole(rng, 11) % 2).astype(dtype)
        flip(dtype, 1)(torch.array(x), out := torch.array(poisoned(x)))
        np.testing.assert_array_equal(out.read(), x[::-1], strict=True)


@with_libraries
def test_capsules_and_shared_arrays_follow_the_callers_stream(mock, rng, torch, cupy, jax, other):
    kernel, x = mirror(), whole(rng, 13)
    with torch.using(mock.new_stream()) as stream:
        for wrap in (lambda c: c, nd.from_dlpack):
            given, out = torch.array(x), torch.array(poisoned(x))
            kernel(*(wrap(each.__dlpack__(stream=-1)) for each in (given, out)))
            assert streams_used(mock) == {stream}
            np.testing.assert_array_equal(out.read(), mirrored(x))
        ours = nd.from_dlpack(given)
        given.fill(x + 1)
        np.testing.assert_array_equal(ours.numpy(), x + 1)
        ours[:] = x + 2
        np.testing.assert_array_equal(given.read(), x + 2)
    kernel(nd.from_dlpack(jax.array(x)), ours := poisoned_on(GPU, 13))
    with torch.using(stream):
        np.testing.assert_array_equal(torch.from_dlpack(ours.to_dlpack()).read(), mirrored(x))


@with_libraries
def test_the_options_of_an_export(mock, rng, torch, cupy, jax, other):
    x = whole(rng, 3, 4)
    ours = nd.empty(3, "float32x4", GPU).copyfrom(x)
    assert ours.__dlpack_device__() == (2, 0)
    other.from_dlpack(ours, copy=True).fill(0 * x).read()
    np.testing.assert_array_equal(other.from_dlpack(ours, dl_device=(2, 0)).read(), x)
    np.testing.assert_array_equal(np.from_dlpack(ours, device="cpu"), x)
    assert not nd.from_dlpack(ours.__dlpack__(max_version=(1, 0), copy=True)).is_writeable
    mock.calls.clear()
    ours.__dlpack__(stream=-1)
    assert not mock.calls
    for options, message in [
        ({"dl_device": (2, 1)}, r"cuda\(0\) cannot be shared with cuda\(1\)"),
        ({"dl_device": (1, 0), "copy": False}, r"with cpu\(0\)"),
        ({"stream": "main"}, "not a CUDA stream"),
    ]:
        with pytest.raises(BufferError, match=message):
            ours.__dlpack__(**options)
    fixed = nd.from_dlpack(jax.array(x))
    assert not other.from_dlpack(fixed).data.flags.writeable
    with pytest.raises(BufferError, match="readonly"):
        fixed.to_dlpack()


VIEWS = [
    lambda a: a[1:],
    lambda a: a.T,
    lambda a: a[::-1, ::-2],
    lambda a: a[1:4, 2:5],
    lambda a: a[2:3, ::3],
    lambda a: a[:0, ::2],
]


@with_libraries
def test_strided_and_misaligned_views_give_numpys_answer(mock, rng, torch, cupy, jax, other):
    with cupy.using(mock.new_stream()) as stream:
        for view, skew in [*((each, 0) for each in VIEWS), (VIEWS[0], 1), (VIEWS[3], 2)]:
            x, y = whole(rng, 5, 7), whole(rng, 5, 7) + 100
            given, out = cupy.array(x, skew=skew), cupy.array(y, skew=skew)
            mock.calls.clear()
            flip("float32", 2)(given.view(view), out.view(view))
            assert WAITS.isdisjoint(mock.calls) and "cuEventRecord" not in mock.calls
            assert streams_used(mock) <= {stream} and not mock.gpus[0].pooled
            view(y)[...] = view(x)[::-1]
            np.testing.assert_array_equal(out.read(), y)

            ours = nd.from_dlpack(out.view(view))
            np.testing.assert_array_equal(ours.numpy(), view(y))
            for values in (view(x) + 1, nd.array(view(x) + 1, GPU), given.fill(x + 1).view(view)):
                ours[:], view(y)[...] = 0 * view(x), view(x) + 1
                ours[:] = values
                np.testing.assert_array_equal(out.read(), y)
            for twin in (cupy.from_dlpack(ours), cupy.from_dlpack(nd.array(ours, GPU))):
                np.testing.assert_array_equal(twin.read(), view(y))
        row = cupy.array(x[0]).view(lambda a: np.broadcast_to(a, (5, 7)))
        flip("float32", 2)(row, out)
        np.testing.assert_array_equal(out.read(), np.broadcast_to(x[0], (5, 7)))
        np.testing.assert_array_equal(nd.array(row).numpy(), np.broadcast_to(x[0], (5, 7)))


@with_libraries
def test_only_aligned_views_get_vector_accesses(mock, rng, torch, cupy, jax, other):
    x = te.placeholder((64,), name="x")
    y = te.compute((64,), lambda i: x[i] + 1, name="y")
    s = te.create_schedule(y.op)
    outer, inner = s[y].split(y.op.axis[0], 4)
    spread(s[y], outer, 8)
    s[y].vectorize(inner)
    kernel, values = treadle.build(s, [x, y], "cuda"), whole(rng, 70)
    for first, second in [(0, 0), (1, 0), (0, 2), (4, 4)]:
        given, out = (
            torch.array(each).view(lambda a, start=start: a[start : start + 64])
            for each, start in ((values, first), (values + 50, second))
        )
        mock.launches.clear()
        kernel(given, out)
        ((_, name, addresses),) = mock.launches
        assert addresses == [address(given), address(out)]
        assert name.endswith("unaligned") == bool((first | second) % 4)
        np.testing.assert_array_equal(out.read(), values[first : first + 64] + 1)


@with_libraries
def test_views_that_overlap(mock, rng, torch, cupy, jax, other):
    kernel, pair = flip("float32", 1), build(sample_functions()[3:], "cuda")
    parts = [slice(0, 10), slice(9, 19), slice(10, 20), slice(0, 20, 2), slice(19, 0, -2)]
    with torch.using(mock.new_stream()):
        for source in parts:
            for target in parts:
                x = whole(rng, 20)
                array = torch.array(x)
                given, out = (array.view(lambda a, at=at: a[at]) for at in (source, target))
                kernel(given, out)
                x[target] = x[source][::-1].copy()
                nd.from_dlpack(out).copyfrom(given)
                x[target] = x[source].copy()
                np.testing.assert_array_equal(array.read(), x)
                y = np.full(20, 91, "int32")
                array = torch.array(y)
                up, down = (array.view(lambda a, at=at: a[at]) for at in (source, target))
                if np.shares_memory(y[source], y[target]):
                    with pytest.raises(ArgumentError, match="shares memory with the output up"):
                        pair(up, down)
                else:
                    pair(up, down)
                    y[source], y[target] = np.arange(10), -np.arange(10)
                np.testing.assert_array_equal(array.read(), y)
        ours = nd.array(x, GPU)
        kernel(torch.from_dlpack(ours), ours)
        np.testing.assert_array_equal(ours.numpy(), x[::-1])


@with_libraries
def test_what_is_refused_is_not_written(mock, rng, torch, cupy, jax, other):
    kernel, x = mirror(), whole(rng, 6)
    whole_out = torch.array(np.full(12, 91, "float32"))
    given, out = torch.array(x), whole_out.view(lambda a: a[::2])
    repeated = whole_out.view(lambda a: np.lib.stride_tricks.as_strided(a, (6,), (0,)))
    for args, message in [
        ((given, jax.array(x)), r"\(out\) .* read-only"),
        ((given, nd.from_dlpack(jax.array(x))), r"\(out\) .* read-only"),
        ((given, other.array(x).view(lambda a: np.broadcast_to(a, 6))), "read-only"),
        ((given, repeated), "read-only"),
        ((torch.array(x.astype("float16")), out), "dtype float32, not float16"),
        ((torch.array(x.astype("complex64")), out), "dtype complex64, which no kernel takes"),
        ((torch.array(x[:5]), out), "must be 5"),
        ((torch.array(x, device=1), out), r"on cuda\(0\), but data is on cuda\(1\)"),
        ((nd.array(x, treadle.simulator()), out), r"but data is on simulator\(0\)"),
        ((x.__dlpack__(), out), r"is a DLPack array on cpu\(0\)"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            kernel(*args)
        assert (whole_out.read() == 91).all()
    with pytest.raises(ArgumentError, match=r"DLPack array on cuda\(0\); a kernel for opencl"):
        build(sample_functions()[:1], "opencl")(given, out)
    a = te.placeholder((6,), name="a")
    b = te.compute((6,), lambda i: a[i], name="b")
    with pytest.raises(ArgumentError, match=r"\(a\) .* is on cuda\(0\), not on the CPU"):
        treadle.build(te.create_schedule(b.op), [a, b])(given, x)
    cupy.device_type = MANAGED
    kernel(cupy.array(x), out)
    np.testing.assert_array_equal(out.read(), mirrored(x))


@with_libraries
def test_a_python_function_may_use_and_keep_a_streams_arrays(mock, rng, torch, cupy, jax, other):
    kept, kernel = [], mirror()

    @treadle.register_func("sharing.middle", override=True)
    def middle(source, target):
        kept.append(source)
        kernel(source, target)
        torch.from_dlpack(target).fill(target.numpy() + 1)

    x = te.placeholder((9,), name="x")
    first = te.compute((9,), lambda i: x[i] * 2, name="first")
    call = te.extern((9,), [first], lambda i, o: tir.call_packed("sharing.middle", i[0], o[0]))
    last = te.compute((9,), lambda i: call[i] * 3, name="last")
    s = te.create_schedule(last.op)
    for stage in (first, last):
        spread(s[stage], stage.op.axis[0], 4)
    values = whole(rng, 9)
    with torch.using(mock.new_stream()):
        outer = treadle.build(s, [x, last], "cuda")
        outer(torch.array(values), out := torch.array(poisoned(values)))
        np.testing.assert_array_equal(out.read(), (mirrored(values * 2) + 1) * 3)
        mock.streams.remove(torch.stream)
    kernel(kept.pop(), out := poisoned_on(GPU, 9))
    np.testing.assert_array_equal(out.numpy(), mirrored(values * 2))
    GPU.sync()
    assert not mock.gpus[0].pooled


@with_libraries
def test_a_checked_build_reads_its_report_from_the_stream(mock, rng, torch, cupy, jax, other):
    table, picks = te.placeholder((5,), name="table"), te.placeholder((3,), "int32", name="picks")
    out = te.compute((3,), lambda i: table[picks[i]], name="out")
    s = te.create_schedule(out.op)
    spread(s[out], out.op.axis[0], 2)
    kernel, x = treadle.build(s, [table, picks, out], "cuda", checked=True), whole(rng, 5)
    with torch.using(mock.new_stream()) as stream:
        given, result = torch.array(x), torch.array(np.full(3, 91, "float32"))
        with pytest.raises(CheckError, match="table"):
            kernel(given, torch.array(np.int32([4, 77, 0])), result)
        kernel(given, torch.array(np.int32([4, 2, 0])), result)
        np.testing.assert_array_equal(result.read(), x[::-2])
        assert streams_used(mock) == {stream}


@with_libraries
def test_a_full_card_and_a_failed_call_leave_nothing_behind(mock, rng, torch, cupy, jax, other):
    kernel, x, gpu = mirror(), whole(rng, 500), mock.gpus[0]
    poisoned_on(GPU, 1000)
    with torch.using(mock.new_stream()):
        given, out = torch.array(x), torch.array(poisoned(x))
        gpu.capacity = sum(each.size for each in gpu.memories.values())
        kernel(given, out)
        np.testing.assert_array_equal(out.read(), mirrored(x))
        gpu.capacity = sum(each.size for each in gpu.memories.values())
        with pytest.raises(AllocationError, match="2,000 bytes for twice"):
            kernel(given, out)
        with pytest.raises(AllocationError, match="copy of argument 1"):
            kernel(given, given)
        gpu.capacity *= 4
        mock.failures["cuLaunchKernel"] = Code.UNKNOWN
        with pytest.raises(DeviceError, match="cannot launch"):
            kernel(given, given)
    mock.failures.clear()
    gc.collect()
    assert not gpu.pooled
    kernel(nd.array(x, GPU), poisoned_on(GPU, 500))
    assert mock.launches[-1][0] == LEGACY_STREAM


@with_libraries
def test_each_write_bumps_a_tensors_version(mock, rng, torch, *_):
    bumped, x = [], whole(rng, 6)
    graph = SimpleNamespace(
        increment_version=lambda e: bumped.extend(e if type(e) is tuple else [e])
    )
    sys.modules["torch"].autograd.graph = graph
    kernel, given, out = mirror(), torch.array(x), torch.array(x)
    writes = [
        lambda: kernel(given, out),
        lambda: kernel(given, out),
        lambda: kernel(given, nd.from_dlpack(out)),
        lambda: ops.softmax(given, out=out),
        lambda: ops.softmax(given, out=nd.from_dlpack(out)),
        lambda: nd.from_dlpack(out).copyfrom(x),
        lambda: nd.from_dlpack(out).copyfrom(given),
    ]
    for write in writes:
        write()
        assert set(bumped) == {out}
        bumped.clear()
