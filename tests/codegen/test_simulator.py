"""The simulator accepts the kernels that the compiler builds, and reports faults put into them."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
from support.common import line, matmul, poisoned, whole

import treadle
from treadle import te, tir
from treadle.errors import DeviceError
from treadle.ir.expr import Load, Ramp, Shuffle, index_constant
from treadle.ir.stmt import NOTHING, Barrier, For, If, Let, Store
from treadle.ir.walk import map_bodies, statements
from treadle.runtime.simulator import Simulator, backend


def bind(stage, **loops):
    for name, loop in loops.items():
        stage.bind(loop, te.thread_axis(name.replace("_", "Idx.")))


def spread(stage, loop, threads):
    block, thread = stage.split(loop, threads)
    bind(stage, block_x=block, thread_x=thread)
    return block


def simulate(schedule, args, inputs, expected):
    kernel, device = treadle.build(schedule, args, "cuda"), treadle.simulator()
    result = treadle.nd.array(poisoned(expected), device)
    kernel(*(treadle.nd.array(each, device) for each in inputs), result)
    np.testing.assert_array_equal(result.numpy(), expected)


def damaged(body, is_victim, damage, which):
    """`body` with the `which`th of its victims replaced by what `damage` makes of it."""
    count = sum(map(is_victim, statements(body)))
    chosen, seen = range(count)[which], itertools.count()

    def visit(stmt):
        is_chosen = is_victim(stmt) and next(seen) == chosen
        return damage(stmt) if is_chosen else map_bodies(stmt, visit)

    return visit(body)


@pytest.fixture
def report(monkeypatch):
    """The error of a case whose first kernel is damaged on its way to the simulator."""

    def run(case, is_victim, damage=lambda _: NOTHING, which=0):
        def load_damaged(simulator, code):
            first, *rest = code.kernels
            first = replace(first, body=damaged(first.body, is_victim, damage, which))
            return load(simulator, replace(code, kernels=(first, *rest)))

        load = Simulator.load
        with monkeypatch.context() as patch, pytest.raises(DeviceError) as caught:
            patch.setattr(Simulator, "load", load_damaged)
            simulate(*case)
        assert caught.value.hint
        return str(caught.value)

    return run


def is_barrier(stmt):
    return isinstance(stmt, Barrier)


def is_guard(stmt):
    return isinstance(stmt, If)


def is_shuffle(stmt):
    return isinstance(stmt, Let) and isinstance(stmt.value, Shuffle)


def is_vector_copy(stmt):
    return isinstance(stmt, Store) and isinstance(stmt.indices[0], Ramp)


def stores_to(name):
    return lambda stmt: isinstance(stmt, Store) and stmt.buffer.name == name


def unguarded(guard):
    return guard.body


def mirror(rng):
    """Each block reverses a row through shared memory."""
    x = te.placeholder((3, 40), name="x")
    flipped = te.compute(x.shape, lambda i, j: x[i, 39 - j], name="flipped")
    s = te.create_schedule(flipped.op)
    row = s.cache_read(x, "shared", [flipped])
    bind(s[flipped], block_x=flipped.op.axis[0], thread_x=flipped.op.axis[1])
    s[row].compute_at(s[flipped], flipped.op.axis[0])
    bind(s[row], thread_x=row.op.axis[1])
    data = whole(rng, 3, 40)
    return s, [x, flipped], [data], data[:, ::-1]


def tiled_product(rng):
    s, (a, b, c) = matmul(8, 12, 8)
    tiles = [s.cache_read(each, "shared", [c]) for each in (a, b)]
    total = s.cache_write(c, "local")
    by, bx, ty, tx = s[c].tile(*c.op.axis, 4, 4)
    bind(s[c], block_y=by, block_x=bx, thread_y=ty, thread_x=tx)
    s[total].compute_at(s[c], tx)
    chunk, _ = s[total].split(s[total].op.reduce_axis[0], 4)
    for tile in tiles:
        s[tile].compute_at(s[total], chunk)
        bind(s[tile], thread_y=tile.op.axis[0], thread_x=tile.op.axis[1])
    left, right = whole(rng, 8, 12), whole(rng, 12, 8)
    return s, [a, b, c], [left, right], left @ right


def ragged_rows(rng):
    """Five rows, in blocks of four."""
    x = te.placeholder((5, 3), name="x")
    doubled = te.compute(x.shape, lambda i, j: x[i, j] * 2, name="doubled")
    s = te.create_schedule(doubled.op)
    spread(s[doubled], doubled.op.axis[0], 4)
    data = whole(rng, 5, 3)
    return s, [x, doubled], [data], data * 2


def row_sums(rng, threads=32):
    x = te.placeholder((2, threads), name="x")
    k = te.reduce_axis((0, threads), name="k")
    total = te.compute((2,), lambda i: te.sum(x[i, k], axis=k), name="total")
    s = te.create_schedule(total.op)
    bind(s[total], block_x=total.op.axis[0], thread_x=k)
    data = whole(rng, 2, threads)
    return s, [x, total], [data], data.sum(1)


def long_row_sums(rng):
    return row_sums(rng, threads=96)


def vector_copy(rng):
    x = te.placeholder((64,), name="x")
    twin = te.compute(x.shape, lambda i: x[i], name="twin")
    s = te.create_schedule(twin.op)
    rest, lanes = s[twin].split(twin.op.axis[0], 4)
    s[twin].vectorize(lanes)
    spread(s[twin], rest, 8)
    data = whole(rng, 64)
    return s, [x, twin], [data], data


def two_kernels(rng):
    x = te.placeholder((16,), name="x")
    lifted = te.compute(x.shape, lambda i: x[i] + 1, name="lifted")
    flipped = te.compute(x.shape, lambda i: lifted[15 - i], name="flipped")
    s = te.create_schedule(flipped.op)
    for each in (lifted, flipped):
        spread(s[each], each.op.axis[0], 4)
    data = whole(rng, 16)
    return s, [x, flipped], [data], data[::-1] + 1


@pytest.mark.parametrize(
    "case", [mirror, tiled_product, ragged_rows, row_sums, long_row_sums, vector_copy, two_kernels]
)
def test_undamaged_kernels_pass(rng, case):
    simulate(*case(rng))


def test_a_missing_barrier_before_the_loads_is_a_race(rng, report):
    text = report(mirror(rng), is_barrier)
    assert "in the kernel of flipped, there is a race" in text
    assert "thread 0 of block 0 reads x.shared[0, 39] in shared memory" in text
    assert "thread 39 of block 0 writes it" in text


@pytest.mark.parametrize("which", [0, 1])
def test_each_barrier_of_a_tiled_product_is_needed(rng, report, which):
    text = report(tiled_product(rng), is_barrier, which=which)
    assert re.search(r"kernel of c, there is a race: .* [ab]\.shared\[\d, \d\] in shared", text)
    assert len(set(re.findall(r"thread (\(\d, \d\)) of block \(0, 0\)", text))) == 2


@pytest.mark.slow
def test_a_missing_barrier_between_warps_is_a_race(rng, report):
    text = report(long_row_sums(rng), is_barrier)
    assert "there is a race" in text and "shared memory" in text
    assert len({int(each) // 32 for each in re.findall(r"thread (\d+) of block 0", text)}) == 2


def test_a_missing_guard_is_out_of_bounds(rng, report):
    text = report(ragged_rows(rng), is_guard, unguarded)
    assert "thread 1 of block 1 reads x[5, 0] in global memory, which is out of bounds" in text
    assert "the shape is (5, 3)" in text


def test_a_loop_that_runs_too_far_makes_threads_collide(rng, report):
    def lengthened(loop):
        store = replace(loop.body, value=loop.var.astype("float32"))
        return replace(loop, extent=loop.extent + 1, body=store)

    text = report(ragged_rows(rng), lambda stmt: isinstance(stmt, For), lengthened)
    assert "thread 1 of block 0 writes doubled[1, 0] in global memory" in text
    assert "thread 0 of block 0 writes another value to it" in text


@pytest.mark.parametrize("side", ["reads x", "writes twin"])
def test_a_shifted_vector_is_misaligned(rng, report, side):
    def shift(lanes):
        return Ramp(lanes.base + 1, lanes.stride, lanes.dtype.lanes)

    def shifted(copy):
        if side == "reads x":
            return replace(copy, value=Load(copy.value.source, [shift(*copy.value.indices)]))
        return replace(copy, indices=(shift(*copy.indices),))

    text = report(vector_copy(rng), is_vector_copy, shifted)
    assert f"thread 0 of block 0 {side}[1] in global memory as a misaligned vector" in text
    assert "has 16 bytes, and starts at byte 4" in text


@pytest.mark.parametrize(
    ("case", "lost", "words"),
    [
        (tiled_product, "c.local", "reads c.local[0, 0] in private memory"),
        (mirror, "x.shared", "thread 0 of block 0 reads x.shared[0, 39] in shared memory"),
        (two_kernels, "lifted", "flipped, thread 0 of block 0 reads lifted[15] in global memory"),
    ],
)
def test_a_missing_store_leaves_memory_that_nothing_wrote(rng, report, case, lost, words):
    assert f"{words}, which nothing wrote" in report(case(rng), stores_to(lost))


def test_a_barrier_under_the_guard_of_a_tail_is_reached_by_only_some(rng, report):
    text = report(ragged_rows(rng), is_guard, lambda guard: replace(guard, body=Barrier()))
    assert "only some threads of block 1 reach a barrier" in text
    assert "thread 0 stopped at barrier 1 of 1; threads 1 to 3 finished" in text


def test_a_shuffle_under_a_guard_is_reached_by_only_some(rng, report):
    def skipped_by_some(let):
        return If(let.value.lane < 16, let, Let(let.var, let.value.value, let.body))

    text = report(row_sums(rng), is_shuffle, skipped_by_some)
    assert "only some threads of warp 0 of block 0 reach a shuffle" in text


def test_a_shuffle_from_beyond_the_warp(rng, report):
    def too_far(let):
        return replace(let, value=Shuffle(let.value.value, index_constant(13)))

    text = report(row_sums(rng, threads=13), is_shuffle, too_far)
    assert "thread 0 of block 0 shuffles from lane 13, which does not exist" in text


def test_a_users_own_faults_are_reported_at_their_line_and_the_module_works_on(rng):
    table, picks = te.placeholder((6, 2), name="table"), te.placeholder((4,), "int32", "picks")
    rows, where = te.compute((4, 2), lambda i, j: table[picks[i], j], name="rows"), line()
    s = te.create_schedule(rows.op)
    bind(s[rows], block_x=rows.op.axis[0], thread_x=rows.op.axis[1])
    kernel = treadle.build(s, [table, picks, rows], "cuda", verify=False)
    device, data = treadle.simulator(), whole(rng, 6, 2)
    filled, result = treadle.nd.array(data, device), treadle.nd.empty((4, 2), "float32", device)
    good, bad = (treadle.nd.array(np.int32([5, 0, last, 2]), device) for last in (3, 4000))
    assert np.isnan(result.numpy()).all()

    with pytest.raises(DeviceError, match=rf"{where}: .*block 2 reads table\[4000, 0\].*bounds"):
        kernel(filled, bad, result)
    with pytest.raises(DeviceError, match=r"(?s)table\[5, 0\].*nothing wrote.*nd\.empty"):
        kernel(treadle.nd.empty((6, 2), "float32", device), good, result)
    kernel(filled, good, result)
    np.testing.assert_array_equal(result.numpy(), data[[5, 0, 3, 2]])


@pytest.mark.slow
@pytest.mark.parametrize("optimised", [False, True])
def test_values_are_those_of_the_cpu(rng, monkeypatch, optimised):
    monkeypatch.setattr(backend, "STORES_WORTH_OPTIMISING", 0 if optimised else 2**62)
    x, m = te.placeholder((256,), name="x"), te.placeholder((256,), "int32", name="m")

    def formulas(i):
        half, brain = x[i].astype("float16"), x[i].astype("bfloat16")
        functions = (te.exp, te.log, te.tanh, te.erf, te.sigmoid, te.sin, te.round, te.rsqrt)
        return (
            *(function(x[i]) for function in functions),
            *(half * half, brain / brain + brain, x[i].astype("float64").astype("float16")),
            *(x[i].astype("uint8"), te.max(x[i], 0), m[i] // (m[i] % 3), m[i] << m[i] % 40),
            *(te.popcount(m[i]), tir.Select(x[i] < 0, m[i] > 0, te.isnan(x[i]))),
        )

    outputs = te.compute(x.shape, formulas, name="out")
    special = [np.nan, np.inf, -np.inf, -0.0, 1e-40, 7e4]
    inputs = [
        np.float32([*special, *rng.normal(0, 5, 250)]),
        rng.integers(-(2**31), 2**31, 256).astype("int32"),
    ]
    s, results = te.create_schedule(outputs[0].op), []
    for target, device in (("llvm", treadle.cpu()), ("cuda", treadle.simulator())):
        if target == "cuda":
            spread(s[outputs[0]], outputs[0].op.axis[0], 64)
        arrays = [treadle.nd.empty((256,), each.dtype, device) for each in outputs]
        kernel = treadle.build(s, [x, m, *outputs], target)
        kernel(*(treadle.nd.array(each, device) for each in inputs), *arrays)
        results.append([each.numpy().astype("float64") for each in arrays])
    np.testing.assert_array_equal(*results)
