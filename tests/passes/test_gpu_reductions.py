"""Reductions across threads."""

import numpy as np
import pytest
import scipy.sparse
from support.common import sparse_product, whole
from support.gpu import bind, build, call, check, draw, source_of

import treadle
from treadle import te, tir


def test_max_of_negative_values_across_thirteen_threads(runner, rng):
    """Lanes that a non-power-of-two reduction lacks contribute nothing, not zero."""
    debt = te.placeholder((6, 13), name="debt")
    k = te.reduce_axis((0, 13), name="k")
    least = te.compute((6,), lambda i: te.max(debt[i, k], axis=k), name="least")
    s = te.create_schedule(least.op)
    block, row = s[least].split(least.op.axis[0], factor=3)
    bind(s[least], (block, "blockIdx.x"), (row, "threadIdx.y"), (k, "threadIdx.x"))
    x = draw(rng, 6, 13) - 2
    check(runner, s, [debt, least], [x], x.max(1))


def test_rfactor_reduction_with_spare_rows_in_the_last_block(runner, rng):
    """Thread rows past the end of the output neither load nor store."""
    rows = 5
    grid = te.placeholder((rows, 19), name="grid")
    k = te.reduce_axis((0, 19), name="k")
    total = te.compute((rows,), lambda i: te.sum(grid[i, k], axis=k), name="total")
    s = te.create_schedule(total.op)
    partial = s.rfactor(total, s[total].split(k, factor=8)[1])
    block, row = s[total].split(s[total].op.axis[0], factor=4)
    bind(s[total], (block, "blockIdx.x"), (row, "threadIdx.y"))
    lanes = te.thread_axis("threadIdx.x")
    s[total].bind(s[total].op.reduce_axis[0], lanes)
    s[partial].compute_at(s[total], s[total].op.reduce_axis[0])
    s[total].set_store_predicate(lanes.var.equal(0))
    x = draw(rng, rows, 19)
    check(runner, s, [grid, total], [x], x.sum(1))


def test_every_thread_reuses_the_value_reduced_across_threads(runner, rng):
    """A row sum reduced across threads is seen by all of them when they normalise the row."""
    logits = te.placeholder((3, 20), name="logits")
    k = te.reduce_axis((0, 20), name="k")
    mass = te.compute((3,), lambda i: te.sum(te.exp(logits[i, k]), axis=k), name="mass")
    probs = te.compute((3, 20), lambda i, j: te.exp(logits[i, j]) / mass[i], name="probs")
    s = te.create_schedule(probs.op)
    partial = s.rfactor(mass, s[mass].split(k, factor=8)[1])
    lanes = te.thread_axis("threadIdx.x")
    bind(s[probs], (probs.op.axis[0], "blockIdx.x"))
    s[probs].bind(s[probs].split(probs.op.axis[1], factor=8)[1], lanes)
    s[mass].compute_at(s[probs], probs.op.axis[0])
    s[mass].bind(s[mass].op.reduce_axis[0], lanes)
    s[partial].compute_at(s[mass], s[mass].op.reduce_axis[0])
    x = draw(rng, 3, 20)
    check(runner, s, [logits, probs], [x], np.exp(x) / np.exp(x).sum(1, keepdims=True))


def test_reduction_across_threads_repeated_in_an_unrolled_loop(runner, rng):
    """Each unrolled copy of a reduction across threads gets its own row's result."""
    grid = te.placeholder((6, 16), name="grid")
    k = te.reduce_axis((0, 16), name="k")
    total = te.compute((6,), lambda i: te.sum(grid[i, k], axis=k), name="total")
    s = te.create_schedule(total.op)
    block, row = s[total].split(total.op.axis[0], factor=3)
    lanes = te.thread_axis("threadIdx.x")
    bind(s[total], (block, "blockIdx.x"))
    s[total].bind(k, lanes)
    s[total].set_store_predicate(lanes.var.equal(0))
    s[total].unroll(row)
    s[total].pragma(block, "unroll_explicit", 1)
    x = draw(rng, 6, 16)
    check(runner, s, [grid, total], [x], x.sum(1))


def row_sums(shape, tags, dtype="float32", init=None):
    """The last axes of `shape` are reduced. Each axis is bound to its tag."""
    x = te.placeholder(shape, dtype, name="x")
    ks = [te.reduce_axis((0, size), name="k") for size in shape[1:]]
    y = te.compute(shape[:1], lambda i: te.sum(x[(i, *ks)], axis=ks, init=init), name="y")
    s = te.create_schedule(y.op)
    bind(s[y], *zip([*y.op.axis, *ks], tags, strict=True))
    return s, [x, y]


SHAPES = [
    ((5, 32), "yx", False),
    ((3, 8), "yx", False),
    ((3, 7), "yx", False),
    ((5, 13), "yx", True),
    ((3, 33), "yx", True),
    ((2, 64), "yx", True),
    ((2, 224), "zx", True),
    ((1, 1000), "yx", True),
    ((4, 24), "xy", True),
    ((3, 30), "xy", True),
    ((40, 5), "xy", True),
    ((3, 5, 4), "zyx", True),
    ((3, 5, 4), "yxz", True),
]


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "axes", "needs_shared"), SHAPES)
def test_any_shape_of_block_reduces(runner, rng, shape, axes, needs_shared):
    values = whole(rng, *shape, dtype="int32")
    s, args = row_sums(shape, [f"threadIdx.{axis}" for axis in axes], "int32", init=100)
    expected = values.reshape(shape[0], -1).sum(1, dtype="int32") + 100
    source = source_of(check(runner, s, args, [values], expected))
    if runner[0] == "cuda":
        assert ("__shared__" in source) == needs_shared


def test_a_symbolic_number_of_threads_reduces(runner, rng):
    module = build(runner, *row_sums((3, te.var("n")), ["blockIdx.x", "threadIdx.x"]))
    for length in (0, 1, 37):
        values = whole(rng, 3, length)
        call(module, runner[1], [values], values.sum(1))


@pytest.mark.slow
@pytest.mark.parametrize("threads", [16, 45])
def test_argmax_across_threads_keeps_the_first_of_tied_threads(runner, rng, threads):
    argmax = te.comm_reducer(
        lambda best, new: [
            tir.Select(new[1] > best[1], n, b) for n, b in zip(new, best, strict=True)
        ],
        lambda index, value: (tir.const(-1, index), te.min_value(value)),
    )
    x = te.placeholder((7, threads), name="x")
    k = te.reduce_axis((0, threads), name="k")
    where, what = te.compute((7,), lambda i: argmax((k, x[i, k]), axis=k), name="top")
    s = te.create_schedule(where.op)
    block, row = s[where].split(where.op.axis[0], 3)
    bind(s[where], (block, "blockIdx.x"), (row, "threadIdx.y"), (k, "threadIdx.x"))
    values = rng.integers(0, 4, (7, threads)).astype("float32")
    check(runner, s, [x, where, what], [values], values.argmax(1).astype("int32"), values.max(1))


@pytest.mark.slow
def test_a_spatial_loop_inside_the_bound_reduction_loop(runner, rng):
    x = te.placeholder((21, 10), name="x")
    k = te.reduce_axis((0, 21), name="k")
    y = te.compute((10,), lambda j: te.max(x[k, j], axis=k), name="y")
    s = te.create_schedule(y.op)
    block, inner = s[y].split(y.op.axis[0], 4)
    chunk, lane = s[y].split(k, 8)
    s[y].reorder(block, chunk, lane, inner)
    bind(s[y], (block, "blockIdx.x"), (lane, "threadIdx.x"))
    s[y].vectorize(inner)
    values = draw(rng, 21, 10)
    check(runner, s, [x, y], [values], values.max(0))


def test_reductions_attached_inside_the_thread_loop_use_the_threads_past_its_end(runner, rng):
    x = te.placeholder((3, 40), name="x")
    k = te.reduce_axis((0, 40), name="k")
    mean = te.compute((3,), lambda i: te.sum(x[i, k] / 40, axis=k), name="mean")
    y = te.compute((3, 5), lambda i, j: x[i, j] - mean[i], name="y")
    s = te.create_schedule(y.op)
    bind(s[y], (y.op.axis[0], "blockIdx.x"), (y.op.axis[1], "threadIdx.x"))
    s[mean].compute_at(s[y], y.op.axis[1])
    bind(s[mean], (k, "threadIdx.x"))
    values = draw(rng, 3, 40)
    check(runner, s, [x, y], [values], values[:, :5] - values.mean(1, keepdims=True))


@pytest.mark.slow
def test_sparse_rows_reduced_across_threads(runner, rng):
    matrix = scipy.sparse.random(9, 70, 0.4, "csr", "float32", random_state=3)
    s, args = sparse_product(matrix, 2)
    stage = s[args[-1]]
    block, row = stage.split(stage.op.axis[0], 4)
    lane = stage.split(stage.op.reduce_axis[0], 16)[1]
    bind(stage, (block, "blockIdx.x"), (row, "threadIdx.y"), (lane, "threadIdx.x"))
    x = draw(rng, 70, 2)
    check(runner, s, args, [matrix.indptr, matrix.indices, matrix.data, x], matrix @ x)


def test_the_store_predicate_picks_the_thread_that_stores(runner, rng):
    s, args = row_sums((4, 16), ["blockIdx.x", "threadIdx.x"])
    s[args[1]].set_store_predicate(te.thread_axis("threadIdx.x").var.equal(5))
    assert "threadIdx.x >= 5" in str(treadle.lower(s, args))
    values = draw(rng, 4, 16)
    check(runner, s, args, [values], values.sum(1))


def test_virtual_threads_each_reduce_across_the_rows_of_a_block(runner, rng):
    x, k = te.placeholder((4, 64), name="x"), te.reduce_axis((0, 4), name="k")
    y = te.compute((64,), lambda j: te.sum(x[k, j], axis=k), name="y")
    s = te.create_schedule(y.op)
    virtual, lane = s[y].split(y.op.axis[0], 32)
    bind(s[y], (virtual, "vthread"), (lane, "threadIdx.x"), (k, "threadIdx.y"))
    values = draw(rng, 4, 64)
    check(runner, s, [x, y], [values], values.sum(0))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [37, te.var("n")])
def test_a_store_predicate_may_repeat_the_guard_of_the_rows(rng, rows):
    x, k = te.placeholder((rows, 32), name="x"), te.reduce_axis((0, 32), name="k")
    y = te.compute((rows,), lambda i: te.sum(x[i, k], axis=k), name="y")
    s = te.create_schedule(y.op)
    block, row, lane = map(te.thread_axis, ["blockIdx.x", "threadIdx.y", "threadIdx.x"])
    for loop, axis in zip([*s[y].split(y.op.axis[0], 8), k], [block, row, lane], strict=True):
        s[y].bind(loop, axis)
    s[y].set_store_predicate(te.all(lane.equal(0), block * 8 + row < rows, y.op.axis[0] < rows))
    values = draw(rng, 37, 32)
    check(("cuda", treadle.simulator()), s, [x, y], [values], values.sum(1))
