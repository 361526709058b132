"""Long sums keep their small terms, and a 16-bit sum rounds once."""

import math

import numpy as np
import pytest
import scipy.special
from support.common import poisoned, run
from support.gpu import bind, build, spread

import treadle
from treadle import ops, te, tir
from treadle.compat.topi import nn
from treadle.errors import ScheduleError

HALVES = ["float16", "bfloat16"]
# A few roundings of float32, which is what NumPy's pairwise sum makes.
CLOSE = 5e-7


def row_sums(shape, dtype="float32", reducer=te.sum, **options):
    x, k = te.placeholder(shape, dtype, "x"), te.reduce_axis((0, shape[1]), "k")
    y = te.compute(shape[:1], lambda i: reducer(x[i, k], axis=k, **options), name="y")
    return te.create_schedule(y.op), x, y


def exact(values, axis=-1):
    return values.astype("float64").sum(axis)


def on_device(runner, s, args, values, like):
    result = treadle.nd.array(poisoned(like), runner[1])
    build(runner, s, args)(treadle.nd.array(values, runner[1]), result)
    return result.numpy()


def untouched(s, y, i, k):
    pass


def in_vectors(s, y, i, k):
    outer, lane = s[y].split(i, 4)
    s[y].reorder(outer, k, lane)
    s[y].vectorize(lane)


def rows_in_parallel_inside(s, y, i, k):
    chunk, step = s[y].split(k, 100)
    s[y].reorder(chunk, i, step)
    s[y].parallel(i)


def fused_with_the_rows(s, y, i, k):
    s[y].split(s[y].fuse(i, k), 7)


def factored_twice(s, y, i, k):
    partial = s.rfactor(y, s[y].split(k, 24)[1])
    assert partial.dtype == "float32" and s[y].op.output(0).dtype == y.dtype
    s.rfactor(y, s[y].split(s[y].op.reduce_axis[0], 5)[0])


def cached(s, y, i, k):
    cache = s.cache_write(y, "local")
    s[cache].compute_at(s[y], s[y].split(s[y].op.axis[0], 2)[0])
    s[cache].reorder(k, cache.op.axis[0])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "schedule",
    [untouched, in_vectors, rows_in_parallel_inside, fused_with_the_rows, factored_twice, cached],
)
def test_a_16_bit_sum_rounds_once_under_any_schedule(rng, dtype, schedule):
    values = rng.integers(0, 9, (7, 4099)).astype(dtype)
    s, x, y = row_sums((7, te.var("n")), dtype, init=3)
    schedule(s, y, y.op.axis[0], y.op.reduce_axis[0])
    expected = (exact(values) + 3).astype(dtype)
    np.testing.assert_array_equal(run(treadle.build(s, [x, y]), [values], expected), expected)


def a_thread_for_each_row(s, x, y, i, k):
    spread(s[y], i, 4)


def across_threads(s, x, y, i, k):
    bind(s[y], (i, "blockIdx.x"), (s[y].split(k, 48)[1], "threadIdx.x"))


def threads_inside(s, x, y, i, k):
    block, thread = spread(s[y], i, 4)
    s[y].reorder(block, k, thread)


def a_launch_for_each_chunk(s, x, y, i, k):
    copy = s.cache_read(x, "global", [y])
    chunk, step = s[y].split(k, 1000)
    s[y].reorder(chunk, i, step)
    s[copy].compute_at(s[y], chunk)
    spread(s[y], i, 4)
    spread(s[copy], copy.op.axis[1], 64)


@pytest.mark.slow
@pytest.mark.parametrize(
    "schedule", [a_thread_for_each_row, across_threads, threads_inside, a_launch_for_each_chunk]
)
def test_a_16_bit_sum_rounds_once_on_a_gpu(rng, gpu, schedule):
    values = rng.integers(0, 9, (7, 4099)).astype("float16")
    s, x, y = row_sums(values.shape, "float16", init=3)
    schedule(s, x, y, y.op.axis[0], y.op.reduce_axis[0])
    expected = (exact(values) + 3).astype("float16")
    np.testing.assert_array_equal(on_device(gpu, s, [x, y], values, expected), expected)


def test_a_16_bit_accumulator_may_leave_its_range_on_the_way():
    values = np.float16([[60000, 60000, -60000]])
    s, x, y = row_sums(values.shape, "float16")
    assert run(treadle.build(s, [x, y]), [values], values[:, 0]) == 60000


def test_custom_reducers_that_round_have_float32_accumulators(rng):
    product = te.comm_reducer(lambda a, b: a * b, lambda t: tir.const(1, t))
    values = rng.uniform(0.98, 1.02, (3, 3000)).astype("float16")
    s, x, y = row_sums(values.shape, "float16", product)
    result = run(treadle.build(s, [x, y]), [values], values[:, 0])
    np.testing.assert_allclose(result, values.astype("float64").prod(1), rtol=2**-10)


def test_a_maximum_is_factored_in_its_own_dtype():
    s, _, y = row_sums((3, 100), "float16", te.max)
    assert s.rfactor(y, s[y].split(y.op.reduce_axis[0], 8)[1]).dtype == "float16"


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2**-10), ("float32", CLOSE)])
def test_the_sums_in_a_tuple_are_accurate(rng, dtype, tolerance):
    moments = te.comm_reducer(
        lambda a, b: (b[0] + a[0], a[1] + b[1] * b[1], te.max(a[2], b[2])),
        lambda *kinds: [tir.const(0, each) for each in kinds],
    )
    values = rng.uniform(0, 0.1, 1_000_003).astype(dtype)
    x, k = te.placeholder(values.shape, dtype, "x"), te.reduce_axis((0, len(values)), "k")
    outs = te.compute((), lambda: moments((x[k],) * 3, axis=k), name="moments")
    kernel = treadle.build(te.create_schedule(outs[0].op), [x, *outs])
    expected = exact(values), exact(values.astype("float64") ** 2), values.max()
    np.testing.assert_allclose(run(kernel, [values], *[values[0]] * 3), expected, rtol=tolerance)


def test_more_ones_than_float32_can_count():
    length = 2**25
    k = te.reduce_axis((0, length), "k")
    one = te.placeholder((), name="one")
    total = te.compute((), lambda: te.sum(one(), axis=k), name="total")
    kernel = treadle.build(te.create_schedule(total.op), [one, total])
    assert run(kernel, [np.ones((), "float32")], np.float32(0)) == length


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1_000_003), (1_000_003, 1), (333_331, 3), (1009, 1013)])
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_a_sum_of_squares_over_two_axes(rng, shape, is_symbolic):
    values = rng.random(shape, "float32")
    x = te.placeholder(list(map(te.var, "mn")) if is_symbolic else shape, name="x")
    p, q = (te.reduce_axis((0, size)) for size in x.shape)
    total = te.compute((), lambda: te.sum(x[p, q] * x[p, q], axis=[p, q]), name="total")
    result = run(treadle.build(te.create_schedule(total.op), [x, total]), [values], np.float32(0))
    np.testing.assert_allclose(result, (values.astype("float64") ** 2).sum(), rtol=CLOSE)


def test_spatial_loops_change_no_bit_of_a_long_sum(rng):
    values, results = rng.random((11, 100_003), "float32"), []
    for lanes in (None, 4):
        s, x, y = row_sums((11, te.var("n")))
        if lanes:
            outer, lane = s[y].split(y.op.axis[0], lanes)
            s[y].parallel(outer)
            s[y].vectorize(lane)
        results.append(run(treadle.build(s, [x, y]), [values], values[:, 0]))
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], exact(values), rtol=CLOSE)


def test_a_producer_inside_the_reduce_loop_costs_no_accuracy():
    values = np.full((2, 200_003), 0.1, "float32")
    s, x, y = row_sums(values.shape)
    s[s.cache_read(x, "local", [y])].compute_at(s[y], y.op.reduce_axis[0])
    result = run(treadle.build(s, [x, y]), [values], values[:, 0])
    np.testing.assert_allclose(result, exact(values), rtol=CLOSE)


def test_ragged_rows_of_any_length():
    lengths = [0, 1, 31, 32, 33, 64, 0, 200_003]
    starts, values = np.cumsum([0, *lengths], dtype="int32"), np.full(sum(lengths), 0.1, "float32")
    ends, x = te.placeholder(starts.shape, "int32", "ends"), te.placeholder(values.shape, name="x")

    def row(i):
        k = te.reduce_axis((ends[i], ends[i + 1]), "k")
        return te.sum(x[k], axis=k)

    y, expected = te.compute((len(lengths),), row, name="y"), np.float32(lengths) * values[0]
    result = run(treadle.build(te.create_schedule(y.op), [ends, x, y]), [starts, values], expected)
    np.testing.assert_allclose(result, expected, rtol=CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [a_thread_for_each_row, across_threads])
def test_a_long_sum_on_a_gpu_needs_no_float64_and_keeps_infinities(runner, schedule):
    values = np.full((5, 100_003), 0.1, "float32")
    values[1, 5], values[2, 70], values[3, [5, 7000]] = math.inf, math.nan, [math.inf, -math.inf]
    s, x, y = row_sums((5, te.var("n")))
    schedule(s, x, y, y.op.axis[0], y.op.reduce_axis[0])
    assert "float64" not in str(treadle.lower(s, [x, y]))
    with np.errstate(invalid="ignore"):
        expected = exact(values)
    result = on_device(runner, s, [x, y], values, values[:, 0])
    np.testing.assert_allclose(result, expected, rtol=CLOSE)


def half_sum_of_eight():
    piece, k = te.placeholder((8,), "float16", "piece"), te.reduce_axis((0, 8), "k")
    pattern = te.compute((1,), lambda _: te.sum(piece[k], axis=k), name="pattern")

    def code(ins, outs):
        def store(start):
            return outs[0].vstore([0], sum((ins[0].vload([at]) for at in range(8)), start))

        zero = tir.const(0, "float16")
        return store(zero), outs[0].vstore([0], zero), store(outs[0].vload([0]))

    return te.decl_tensor_intrin(pattern.op, code, default_buffer_params={"offset_factor": 1})


def test_an_intrinsic_accumulates_as_its_pattern_says():
    s, x, y = row_sums((1, 4096), "float16")
    s[y].tensorize(s[y].split(y.op.reduce_axis[0], 8)[1], half_sum_of_eight())
    assert run(treadle.build(s, [x, y]), [np.ones((1, 4096), "float16")], np.float16([0])) == 2048


def test_a_16_bit_pattern_on_partial_sums_is_told_what_to_write():
    s, x, y = row_sums((1, 64), "float16")
    partial = s.rfactor(y, s[y].split(y.op.reduce_axis[0], 8)[0])
    s[partial].tensorize(partial.op.reduce_axis[0], half_sum_of_eight())
    with pytest.raises(ScheduleError, match=r'astype\("float32"\).*rfactor keeps'):
        treadle.lower(s, [x, y])


@pytest.mark.parametrize("layer", ["softmax", "log_softmax"])
def test_a_16_bit_softmax_of_a_row_whose_sum_overflows(layer):
    values = np.zeros((1, 70_001), "float16")
    x = te.placeholder(values.shape, "float16", "x")
    y = getattr(nn, layer)(x)
    expected = getattr(scipy.special, layer)(values.astype("float64"), 1).astype("float16")
    result = run(treadle.build(te.create_schedule(y.op), [x, y]), [values], values)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["cpu", "opencl"])
def test_the_operators_sum_long_rows(rng, place):
    def call(operator, *arrays, **options):
        device = getattr(treadle, place)(0)
        return operator(*(treadle.nd.array(each, device) for each in arrays), **options).numpy()

    row = np.full((1, 1 << 20), -0.1, "float32")
    row[0, 0] = 0
    for logits, axis in ((row, 1), (row.reshape(-1, 4), 0)):
        expected = scipy.special.softmax(logits.astype("float64"), axis)
        np.testing.assert_allclose(call(ops.softmax, logits, axis=axis), expected, rtol=2e-6)
    row = rng.random((1, 1 << 18), "float32")
    wide = row.astype("float64")
    np.testing.assert_allclose(call(ops.matmul, row, row.reshape(-1, 1)), wide @ wide.T, rtol=2e-6)
    expected = (wide - wide.mean()) / np.sqrt(wide.var() + 1e-5)
    np.testing.assert_allclose(call(ops.layer_norm, row), expected, atol=2e-6)


def test_a_cache_of_a_cache_whose_split_overshoots(rng):
    """The extra iteration of the last split stands for a real element, which no guard rules out."""
    values = rng.integers(0, 9, (19, 5)).astype("float32")
    s, x, y = row_sums(values.shape)
    s[y].split(y.op.axis[0], 3)
    first = s.cache_write(y, "local")
    s.cache_write(first, "local")
    s[first].split(s[first].op.axis[1], 2)
    s.cache_write(first, "local")
    result = run(treadle.build(s, [x, y]), [values], values[:, 0])
    np.testing.assert_array_equal(result, values.sum(1))
