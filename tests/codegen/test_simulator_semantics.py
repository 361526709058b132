"""The simulator on kernels built by hand, which do what no schedule makes them do."""

import itertools
import re
import signal
import threading

import numpy as np
import pytest

from treadle import te
from treadle.codegen.device_code import DeviceCode
from treadle.errors import AllocationError, DeviceError, Source
from treadle.ir.dtypes import INDEX, as_dtype
from treadle.ir.expr import ONE, ZERO, Load, Ramp, Select, Shuffle, Var, index_constant
from treadle.ir.kernel import DeviceKernel
from treadle.ir.memory import BLOCK_AXES, GLOBAL, LOCAL, SHARED, THREAD_AXES, Buffer
from treadle.ir.ops import cast
from treadle.ir.stmt import NOTHING, Barrier, Block, For, If, Let, Store
from treadle.ir.walk import written_buffers
from treadle.runtime.backend import LaunchShape
from treadle.runtime.simulator import Simulator, backend
from treadle.target import cuda

SOURCE = Source("model.py", 12)
bx, by, bz, tx, ty, tz = (Var(axis, INDEX) for axis in (*BLOCK_AXES, *THREAD_AXES))
i, j, n = (Var(name, INDEX) for name in "ijn")


@pytest.fixture(autouse=True, params=["quick", "optimised"])
def code_quality(request, monkeypatch):
    if request.param == "optimised":
        monkeypatch.setattr(backend, "STORES_WORTH_OPTIMISING", 0)


def index(value):
    return index_constant(value) if isinstance(value, int) else cast(value, INDEX)


def buffer(name, *shape, dtype="float32", scope=GLOBAL, strides=None):
    strides = strides and tuple(map(index, strides))
    return Buffer(name, tuple(map(index, shape)), as_dtype(dtype), SOURCE, scope, strides)


def get(source, offset):
    return Load(source, [index(offset)])


def put(target, offset, value):
    return Store(target, (index(offset),), cast(value, target.dtype))


def copy(target, to, source, start, lanes):
    to, start = (Ramp(index(each), ONE, lanes) for each in (to, start))
    return Store(target, (to,), Load(source, [start]))


def steps(*stmts, private=()):
    return Block(stmts, tuple(private))


def loop(var, extent, *stmts):
    return For(var, index(extent), steps(*stmts))


def shuffled(value, lane, use):
    got = Var("got", value.dtype)
    return Let(got, Shuffle(value, index(lane)), use(got))


SHUFFLE = shuffled(tx, 0, lambda _: NOTHING)


def on_device(array):
    memory = Simulator().allocate(array.nbytes)
    memory.upload(array.reshape(-1).view(np.uint8))
    return memory


def on_host(memory, dtype="float32"):
    data = np.zeros(memory.size, np.uint8)
    memory.download(data)
    return data.view(dtype)


class Kernel:
    """A call takes arrays, which it updates, or device memory, and then the scalars."""

    def __init__(self, buffers, *stmts, shared=(), scalars=(), offsets=None):
        body, ones = steps(*stmts), (ONE, ONE, ONE)
        self.kernel = DeviceKernel(
            name="result_kernel",
            stage="result",
            source=SOURCE,
            buffers=tuple(buffers),
            written=frozenset(written_buffers(body) & set(buffers)),
            scalars=tuple(scalars),
            indices=dict(zip((*BLOCK_AXES, *THREAD_AXES), (bx, by, bz, tx, ty, tz), strict=True)),
            grid=ones,
            block=ones,
            shared=tuple(shared),
            dynamic_offsets=offsets and tuple(map(index, offsets)),
            shared_bytes=ZERO,
            body=body,
        )
        (self.launch,) = Simulator().load(DeviceCode(cuda(), (self.kernel,), "", ("result",)))

    def __call__(self, *args, grid=(1,), block=(1,), dynamic=0):
        arrays, numbers = args[: len(self.kernel.buffers)], args[len(self.kernel.buffers) :]
        memories = [on_device(x) if isinstance(x, np.ndarray) else x for x in arrays]
        scalars = [v.dtype.numpy.type(x) for v, x in zip(self.kernel.scalars, numbers, strict=True)]
        self.launch(LaunchShape((*grid, 1, 1)[:3], (*block, 1, 1)[:3], dynamic), memories, scalars)
        for array, memory in zip(arrays, memories, strict=True):
            if array is not memory:
                array[...] = on_host(memory, array.dtype).reshape(array.shape)

    def fault(self, *args, **shape):
        with pytest.raises(DeviceError) as caught:
            self(*args, **shape)
        assert str(caught.value).startswith("model.py:12: in the kernel of result, ")
        assert caught.value.hint
        return caught.value.message


def blank(*shape, dtype="float32"):
    return np.full(shape, 91, dtype)


# Running


def test_every_thread_of_every_block_runs_with_its_own_indices():
    out = buffer("out", n, dtype="int64")
    block, thread = (bz * 3 + by) * 2 + bx, (tz * 7 + ty) * 5 + tx
    digits = ((((bz * 10 + by) * 10 + bx) * 10 + tz) * 10 + ty) * 10 + tx
    kernel = Kernel([out], put(out, block * 105 + thread, digits), scalars=[n])
    result = blank(4, 3, 2, 3, 7, 5, dtype="int64")
    kernel(result, result.size, grid=(2, 3, 4), block=(5, 7, 3))
    expected = np.tensordot(10 ** np.arange(6)[::-1], np.indices(result.shape), 1)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(("blocks", "threads"), [(70_000, 1), (3, 1024), (2, 33)])
def test_a_barrier_shows_each_thread_what_the_others_stored(rng, blocks, threads):
    total = Var("total", INDEX)
    x, out, tile = buffer("x", total), buffer("out", total), buffer("tile", n, scope=SHARED)
    body = (
        put(tile, tx, get(x, bx * n + tx)),
        Barrier(),
        put(out, bx * n + tx, get(tile, n - 1 - tx)),
    )
    kernel = Kernel([x, out], *body, shared=[tile], scalars=[total, n])
    data, result = rng.random((blocks, threads), "float32"), blank(blocks, threads)
    kernel(data, result, data.size, threads, grid=(blocks,), block=(threads,))
    np.testing.assert_array_equal(result, data[:, ::-1])


def test_variables_and_private_buffers_outlive_barriers(rng):
    x, out, mine = buffer("x", 4), buffer("out", 4), buffer("mine", 1, scope=LOCAL)
    kept, is_odd = Var("kept", "float32"), Var("is_odd", "bool")
    add = put(mine, 0, get(mine, 0) + Select(is_odd, kept, -kept) * (i * 10 + j))
    nest = loop(i, n, loop(j, i - 1, Barrier(), add), Barrier())
    body = steps(put(mine, 0, 0), nest, nest, put(out, tx, get(mine, 0)), private=[mine])
    kernel = Kernel([x, out], Let(kept, get(x, tx), Let(is_odd, tx % 2 > 0, body)), scalars=[n])
    data, result = rng.integers(1, 9, 4).astype("float32"), blank(4)
    kernel(data, result, 5, block=(4,))
    weight = 2 * sum(a * 10 + b for a in range(5) for b in range(a - 1))
    np.testing.assert_array_equal(result, data * [-1, 1, -1, 1] * weight)


def test_empty_kernels_and_buffers():
    Kernel([], NOTHING)(block=(40,))
    x, out = buffer("x", n), buffer("out", 2)
    kernel = Kernel([x, out], put(out, tx, Select(tx < n, get(x, tx), 5.0)), scalars=[n])
    result = blank(2)
    kernel(blank(0), result, 0, grid=(0,), block=(2,))
    assert result.tolist() == [91, 91]
    kernel(blank(0), result, 0, block=(2,))
    assert result.tolist() == [5, 5]


def test_shuffles_carry_every_dtype_within_each_warp(rng):
    names = [
        "bool",
        "int8",
        "uint16",
        "int32",
        "uint64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
    ]
    pairs = [(buffer("x", 40, dtype=name), buffer("out", 40, dtype=name)) for name in names]
    me = ty * 8 + tx
    lane = Select(me < 32, (me + 5) % 32, 39 - me)
    body = [shuffled(get(x, me), lane, lambda got, out=out: put(out, me, got)) for x, out in pairs]
    inputs = [(rng.random(40) * 120 // 1 * rng.integers(0, 2, 40)) for _ in names]
    inputs = [each.astype(x.dtype.numpy) for each, (x, _) in zip(inputs, pairs, strict=True)]
    results = [np.ones_like(each) for each in inputs]
    Kernel([*dict(pairs), *dict(pairs).values()], *body)(*inputs, *results, block=(8, 5))
    for given, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result, np.r_[np.roll(given[:32], -5), given[:31:-1]])


def test_warps_shuffle_without_waiting_for_each_other():
    out, mine = buffer("out", 96, dtype="int64"), buffer("mine", 1, dtype="int64", scope=LOCAL)
    rotate = shuffled(get(mine, 0), (tx + 1) % 32, lambda got: put(mine, 0, got))
    body = put(mine, 0, tx), loop(i, tx // 32, rotate), Barrier(), put(out, tx, get(mine, 0))
    result = blank(3, 32, dtype="int64")
    Kernel([out], steps(*body, private=[mine]))(result, block=(96,))
    expected = [np.roll(np.arange(32) + 32 * warp, -warp) for warp in range(3)]
    np.testing.assert_array_equal(result, expected)


@pytest.mark.slow
def test_ctrl_c_stops_a_thread_that_would_run_for_ever():
    out = buffer("out", 1)
    kernel = Kernel([out], loop(i, n, put(out, 0, get(out, 0) + 1)), scalars=[n])
    result = blank(1)
    kernel(result, 1)
    threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            kernel(result, 2**62)
    finally:
        signal.signal(signal.SIGINT, previous)
    kernel(result, 2)
    assert result == 94


# Bounds


@pytest.mark.parametrize(
    ("scope", "called"), [(GLOBAL, "global"), (SHARED, "shared"), (LOCAL, "private")]
)
def test_an_access_out_of_bounds_is_named_by_its_indices(scope, called):
    table, out = buffer("table", 3, 5, scope=scope, strides=(8, 1)), buffer("out", 1)
    body = steps(put(table, i, 7), put(out, 0, get(table, j)), private=[table] * (scope is LOCAL))
    kernel = Kernel(
        [out, table][: 1 + (scope is GLOBAL)],
        If((by > 0) & (tx > 1), body),
        shared=[table] * (scope is SHARED),
        scalars=[i, j],
    )
    arrays, shape = [blank(1), blank(24)][: 1 + (scope is GLOBAL)], {"grid": (1, 2), "block": (3,)}
    for store, load, deed in [
        (24, 0, "writes table[3, 0]"),
        (0, 26, "reads table[3, 2]"),
        (0, -1, "reads table[-1, 7]"),
        (2**32, 0, "writes table[536870912, 0]"),
    ]:
        message = kernel.fault(*arrays, store, load, **shape)
        assert f"thread 2 of block (0, 1) {deed} in {called} memory" in message
        assert "out of bounds: the shape is (3, 5)" in message
    kernel(*arrays, 20, 20, **shape)
    assert arrays[0] == 7


def test_memory_smaller_than_its_buffer_is_refused():
    out = buffer("out", 8)
    assert "out needs 32 bytes, but has 28" in Kernel([out], put(out, 7, 1)).fault(blank(7))


def test_only_the_loads_that_are_chosen_are_checked():
    x, out = buffer("x", 4), buffer("out", 1)
    far, mode = get(x, n), Var("mode", INDEX)
    ways = [
        Select(i > 0, far, 0.0),
        Select(i <= 0, 0.0, far),
        cast((i > 0) & (far > 0), x.dtype),
        cast((i <= 0) | (far > 0), x.dtype),
        Select(i > 0, get(x, Select(far > 0, 0, 1)), 0.0),
        Select(i < 0, far, 0.0) + Select(i > 0, far + 1, 0.0),
    ]
    choice = sum(Select(mode.equal(at), way, 0.0) for at, way in enumerate(ways))
    kernel = Kernel([x, out], put(out, 0, choice), scalars=[mode, i, n])
    for at in range(len(ways)):
        result = blank(1)
        kernel(blank(4), result, at, 0, 2**40)
        assert result == (at == 3)
        assert "reads x[4]" in kernel.fault(blank(4), result, at, 1, 4)


def test_a_load_that_is_not_chosen_neither_races_nor_needs_a_store():
    out, tile = buffer("out", 2), buffer("tile", 3, scope=SHARED)
    value = Select(n > 0, get(tile, 1 - tx) + get(tile, 2), get(tile, tx))
    kernel = Kernel([out], put(tile, tx, tx), put(out, tx, value), shared=[tile], scalars=[n])
    result = blank(2)
    kernel(result, 0, block=(2,))
    assert result.tolist() == [0, 1]
    assert "race" in kernel.fault(result, 1, block=(2,))


def test_choices_that_share_their_arms_do_not_multiply(rng):
    x, out, depth = buffer("x", n), buffer("out", 1), 80
    value = get(x, 0)
    for level in range(1, depth):
        value = Select(level < j, te.max(value, get(x, level)), te.min(value, 2.0))
    kernel = Kernel([x, out], put(out, 0, value), scalars=[n, j])
    data, result = rng.random(50, "float32"), blank(1)
    kernel(data, result, 50, 50)
    assert result == data.max()
    assert "reads x[50]" in kernel.fault(data, result, 50, 52)


# Vectors and dynamic shared memory


@pytest.mark.parametrize(("dtype", "lanes"), [("float32", 4), ("float16", 2), ("int8", 8)])
def test_vectors_must_be_aligned_and_inside(rng, dtype, lanes):
    x, out = (buffer(name, 3 * lanes - 1, dtype=dtype) for name in ("x", "out"))
    kernel = Kernel([x, out], copy(out, i, x, j, lanes), scalars=[i, j])
    data, result = (
        rng.integers(0, 50, 3 * lanes - 1).astype(dtype),
        blank(3 * lanes - 1, dtype=dtype),
    )
    kernel(data, result, lanes, 0)
    np.testing.assert_array_equal(result, np.r_[[91] * lanes, data[:lanes], [91] * (lanes - 1)])
    half = lanes // 2
    assert f"reads x[{half}] in global memory as a misaligned" in kernel.fault(
        data, result, 0, half
    )
    assert "writes out[1] in global memory as a misaligned" in kernel.fault(data, result, 1, 0)
    message = kernel.fault(data, result, 0, 2 * lanes)
    assert f"reads x[{3 * lanes - 1}]" in message and "out of bounds" in message


def test_dynamic_shared_buffers_at_one_offset_share_their_bytes(rng):
    x, out = buffer("x", 8), buffer("out", 4)
    near, far = (buffer(name, 4, scope=SHARED) for name in ("near", "far"))
    body = copy(near, 0, x, 0, 4), copy(far, 0, x, 4, 4), copy(out, 0, near, 0, 4)
    kernel = Kernel([x, out], *body, shared=[near, far], offsets=[0, 0])
    kernel(data := rng.random(8, "float32"), result := blank(4), dynamic=16)
    np.testing.assert_array_equal(result, data[4:])


def test_dynamic_shared_buffers_lie_at_their_offsets(rng):
    x, out = buffer("x", 4), buffer("out", 4)
    near, far = (buffer(name, 4, scope=SHARED) for name in ("near", "far"))
    body = copy(near, 0, x, 0, 4), copy(far, 0, near, 0, 4), copy(out, 0, far, 0, 4)
    kernel = Kernel([x, out], *body, shared=[near, far], scalars=[n], offsets=[0, n * 4])
    data, result = rng.random(4, "float32"), blank(4)
    kernel(data, result, 4, dynamic=32)
    np.testing.assert_array_equal(result, data)
    assert "has 16 bytes, and starts at byte 24" in kernel.fault(data, result, 6, dynamic=64)
    assert "far is out of bounds" in kernel.fault(data, result, 8, dynamic=32)


# Races

IDLE, LOAD = -2, -1
# By block, phase, thread and step. In each, the last access alone looks innocent.
SUBTLE_RACES = [
    {(0, 0, 0, 0): LOAD, (0, 0, 1, 0): LOAD, (0, 0, 0, 1): 1},
    {(0, 0, 0, 0): LOAD, (0, 0, 1, 0): LOAD, (0, 0, 1, 1): 1},
    {(0, 0, 0, 0): 1, (0, 0, 1, 0): 1, (0, 0, 0, 1): LOAD},
    {(0, 0, 0, 0): 0, (0, 0, 0, 1): 1, (0, 0, 1, 1): 1},
    {(0, 0, 0, 0): 0, (0, 1, 0, 0): 1, (0, 2, 0, 0): 1, (1, 0, 0, 0): 1},
    {(0, 0, 0, 0): LOAD, (1, 0, 0, 0): LOAD, (1, 1, 0, 0): 1},
    {(0, 0, 0, 0): 1, (1, 0, 0, 0): 1, (1, 1, 0, 0): 0},
]


def random_deeds(rng, shape):
    """Crowding them into a corner makes threads meet themselves and each other."""
    corner, count = rng.integers(1, np.array(shape) + 1), rng.integers(2, 6)
    return {tuple(rng.integers(0, corner)): rng.choice([LOAD, 0, 0, 1]) for _ in range(count)}


def races_by_definition(scripts, is_shared):
    """`scripts[block, phase, thread, step]` is idle, a load, or a value to store."""
    deeds = [(*place[:3], deed) for place, deed in np.ndenumerate(scripts) if deed != IDLE]
    for one, other in itertools.combinations(deeds, 2):
        if one[0] == other[0]:
            is_unordered = one[1] == other[1] and one[2] != other[2]
        else:
            is_unordered = not is_shared
        if is_unordered and one[3] != other[3]:
            return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("scope", [SHARED, GLOBAL], ids=["shared", "global"])
def test_races_are_exactly_those_of_the_definition(rng, scope):
    shape, is_shared = (3, 3, 3, 2), scope is SHARED
    script, cell = buffer("script", *shape, dtype="int32"), buffer("cell", 1, scope=scope)
    deed = get(script, ((bx * 3 + i) * 3 + tx) * 2 + j)
    load = If(deed.equal(LOAD), Let(Var("seen", "float32"), get(cell, 0), NOTHING))
    # With a shuffle the threads take turns step by step, and without one they run whole phases.
    step = If(deed >= 0, put(cell, 0, deed), load), If(n > 0, SHUFFLE)
    phases = loop(i, 3, Barrier(), loop(j, 2, *step))
    if is_shared:
        kernel = Kernel([script], put(cell, 0, 0), phases, shared=[cell], scalars=[n])
    else:
        kernel = Kernel([script, cell], phases, scalars=[n])
    outcomes = []
    for deeds in [*SUBTLE_RACES, *(random_deeds(rng, shape) for _ in range(300))]:
        scripts = np.full(shape, IDLE, "int32")
        for place, what in deeds.items():
            scripts[place] = what
        arrays = [scripts, np.zeros(1, "float32")][: 2 - is_shared]
        outcomes.append(races_by_definition(scripts, is_shared))
        for shuffles in (0, 1):
            if outcomes[-1]:
                assert "race" in kernel.fault(*arrays, shuffles, grid=(3,), block=(3,)), deeds
            else:
                kernel(*arrays, shuffles, grid=(3,), block=(3,))
    assert 0.15 < np.mean(outcomes) < 0.85


@pytest.mark.parametrize("writer", [0, 20, 39])
def test_a_store_by_one_of_many_readers_races_with_another(writer):
    cell = buffer("cell", 1)
    seen = Var("seen", "float32")
    body = Let(
        seen, get(cell, 0), shuffled(seen, 0, lambda x: If(tx.equal(n), put(cell, 0, x + 1)))
    )
    message = Kernel([cell], body, scalars=[n]).fault(blank(1), writer, block=(40,))
    assert "race" in message and "cell[0]" in message
    threads = re.findall(r"thread (\d+) of block 0", message)
    assert len(set(threads)) == 2 and str(writer) in threads


@pytest.mark.parametrize(("writer", "reader"), [(3, 9), (9, 3), (40, 3)])
def test_a_shuffle_does_not_order_memory(writer, reader):
    out, cell = buffer("out", 1), buffer("cell", 1, scope=SHARED)
    store = shuffled(tx, 0, lambda _: If(tx.equal(i), put(cell, 0, 1)))
    load = shuffled(tx, 0, lambda _: If(tx.equal(j), put(out, 0, get(cell, 0))))
    kernel = Kernel([out], store, load, shared=[cell], scalars=[i, j])
    assert (
        f"race: thread {reader} of block 0 reads cell[0] in shared memory, "
        f"and thread {writer} of block 0 writes it, with no barrier"
    ) in kernel.fault(blank(1), writer, reader, block=(64,))


@pytest.mark.parametrize(("writer", "reader"), [(1, 4), (4, 1)])
def test_barriers_do_not_order_blocks_but_launches_do(writer, reader):
    cell, out = buffer("cell", 1), buffer("out", 1)
    store = If(bx.equal(i) & tx.equal(1), put(cell, 0, 5))
    load = If(bx.equal(j) & tx.equal(0), put(out, 0, get(cell, 0)))
    kernel = Kernel([cell, out], Barrier(), store, Barrier(), load, scalars=[i, j])
    memory, result, shape = Simulator().allocate(4), blank(1), {"grid": (6,), "block": (2,)}
    assert (
        f"race: thread 0 of block {reader} reads cell[0] in global memory, "
        f"and thread 1 of block {writer} writes it"
    ) in kernel.fault(memory, result, writer, reader, **shape)
    kernel(memory, result, writer, -1, **shape)
    kernel(memory, result, -1, reader, **shape)
    assert result == 5


def test_stores_agree_by_their_bits():
    x, out = buffer("x", 2), buffer("out", 1)
    kernel, result = Kernel([x, out], put(out, 0, get(x, tx))), blank(1)
    kernel(np.float32([np.nan, np.nan]), result, block=(2,))
    assert np.isnan(result)
    assert "another value" in kernel.fault(np.float32([0.0, -0.0]), result, block=(2,))


# Memory that nothing wrote


def test_a_private_buffer_is_fresh_at_each_entry():
    out, mine = buffer("out", 2), buffer("mine", 2, scope=LOCAL)
    body = steps(If(i < n, put(mine, 1, i)), put(out, i, get(mine, 1)), private=[mine])
    kernel, result = Kernel([out], loop(i, 2, body), scalars=[n]), blank(2)
    assert "reads mine[1] in private memory, which nothing wrote" in kernel.fault(result, 1)
    kernel(result, 2)
    assert result.tolist() == [0, 1]


def test_shared_memory_is_fresh_for_each_block():
    out, tile = buffer("out", 2), buffer("tile", 1, scope=SHARED)
    body = If(bx < 1, put(tile, 0, 1)), Barrier(), put(out, bx, get(tile, 0))
    message = Kernel([out], *body, shared=[tile]).fault(blank(2), grid=(2,))
    assert "block 1 reads tile[0] in shared memory, which nothing wrote" in message


def test_global_memory_remembers_what_was_written():
    x, out = buffer("x", 4), buffer("out", 4)
    kernel = Kernel([x, out], put(out, tx, get(x, tx) + 1))
    first, second, result = Simulator().allocate(16), Simulator().allocate(16), blank(4)
    assert "reads x[0] in global memory, which nothing wrote" in kernel.fault(first, result)
    kernel(blank(4), first, block=(3,))
    second.upload(np.zeros(16, np.uint8))
    second.copy_from(first)
    np.testing.assert_array_equal(on_host(second), [92, 92, 92, np.nan])
    assert "thread 3 of block 0 reads x[3]" in kernel.fault(second, result, block=(4,))
    kernel(blank(4), first, block=(4,))
    assert np.isnan(on_host(second)[3])
    second.copy_from(first)
    kernel(second, result, block=(4,))
    assert result.tolist() == [93] * 4


def test_an_output_that_is_read_first_must_have_been_written():
    out = buffer("out", 64)
    kernel = Kernel([out], put(out, bx * 8 + tx, get(out, bx * 8 + tx) + 1))
    message = kernel.fault(Simulator().allocate(256), grid=(8,), block=(8,))
    assert "thread 0 of block 0 reads out[0] in global memory, which nothing wrote" in message


def test_allocation():
    empty = [Simulator().allocate(0) for _ in range(3)]
    assert len({each.address for each in empty}) == 3
    assert all(each.address % 16 == 0 for each in empty)
    with pytest.raises(AllocationError, match="4,611,686,018,427,38"):
        Simulator().allocate(2**62)


# Barriers and shuffles that only some threads reach


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (If(tx < 32, Barrier()), "0 to 31 stopped at barrier 1 of 1; threads 32 to 39 finished"),
        (If(tx > 0, Barrier()), "thread 0 finished; threads 1 to 39 stopped at barrier 1 of 1"),
        (
            If(tx % 2 < 1, Barrier(), Barrier()),
            "0, 2, 4 and 17 more stopped at barrier 1 of 2; threads 1, 3, 5 and 17 more stopped at "
            "barrier 2 of 2",
        ),
        (
            loop(i, 3, loop(j, 2, If(j.equal(tx // 39), Barrier()))),
            "0 to 38 stopped at barrier 1 of 1 with i = 0, j = 0; thread 39 stopped at barrier 1 "
            "of 1 with i = 0, j = 1",
        ),
        (loop(i, tx // 20 + 1, Barrier()), "0 to 19 finished; threads 20 to 39 stopped"),
    ],
)
def test_a_barrier_needs_the_whole_block_at_one_place_and_iteration(body, words):
    message = Kernel([], If(bx > 0, body)).fault(grid=(2,), block=(40,))
    assert "only some threads of block 1 reach a barrier" in message and words in message


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (If(tx < 35, SHUFFLE), "32 to 34 stopped at shuffle 1 of 1; threads 35 to 39 finished"),
        (steps(If(tx < 39, SHUFFLE), Barrier()), "thread 39 stopped at barrier 1 of 1"),
        (If(tx < 36, SHUFFLE, SHUFFLE), "36 to 39 stopped at shuffle 2 of 2"),
        (
            loop(i, 2, If(i.equal(tx // 36), SHUFFLE)),
            "36 to 39 stopped at shuffle 1 of 1 with i = 1",
        ),
    ],
)
def test_a_shuffle_needs_the_whole_warp_at_one_place_and_iteration(body, words):
    message = Kernel([], body).fault(block=(40,))
    assert "only some threads of warp 1 of block 0 reach a shuffle" in message and words in message


def test_a_shuffle_needs_a_lane_that_exists():
    kernel = Kernel([], shuffled(tx, n, lambda _: NOTHING), scalars=[n])
    kernel(7, block=(40,))
    for lane, thread, last in [(8, 32, 7), (32, 0, 31), (-1, 0, 31)]:
        assert (
            f"thread {thread} of block 0 shuffles from lane {lane}, which does not exist: "
            f"its warp has lanes 0 to {last}"
        ) in kernel.fault(lane, block=(40,))
