"""Vectors, ragged loops, symbolic sizes and names on a GPU."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from support.common import sparse_product, whole
from support.gpu import bind, build, call, check, draw, fetch_together, source_of, spread

from treadle import te


@pytest.mark.parametrize("n", [32, 37])
def test_vectorized_copy_from_an_odd_offset(runner, rng, n):
    """Vector lanes need neither an aligned source nor a length they divide."""
    tape = te.placeholder((n + 3,), name="tape")
    clip = te.compute((n,), lambda i: tape[i + 3], name="clip")
    s = te.create_schedule(clip.op)
    rest, lanes = s[clip].split(clip.op.axis[0], factor=4)
    s[clip].vectorize(lanes)
    spread(s[clip], rest, 4)
    x = draw(rng, n + 3)
    check(runner, s, [tape, clip], [x], x[3:])


@pytest.mark.slow
def test_segment_sums_with_spare_threads(runner, rng):
    """A thread past the last segment does not read the offsets that bound its loop."""
    count = 5
    starts = te.placeholder((count + 1,), "int32", name="starts")
    items = te.placeholder((20,), name="items")

    def segment(i):
        k = te.reduce_axis((0, starts[i + 1] - starts[i]), name="k")
        return te.sum(items[starts[i] + k], axis=k)

    sums = te.compute((count,), segment, name="sums")
    s = te.create_schedule(sums.op)
    spread(s[sums], sums.op.axis[0], 4)
    cuts, x = np.sort(rng.integers(0, 21, count + 1)).astype("int32"), draw(rng, 20)
    want = np.array([x[a:b].sum() for a, b in itertools.pairwise(cuts)], "float32")
    check(runner, s, [starts, items, sums], [cuts, x], want)


def test_symbolic_length_of_zero_launches_nothing(runner, rng):
    """An empty input is a no-op, and the function still works afterwards."""
    n = te.var("n")
    queue = te.placeholder((n,), name="queue")
    halved = te.compute((n,), lambda i: queue[i] * 0.5, name="halved")
    s = te.create_schedule(halved.op)
    spread(s[halved], halved.op.axis[0], 8)
    func = build(runner, s, [queue, halved])
    for length in (0, 11):
        x = draw(rng, length)
        call(func, runner[1], [x], x * 0.5)


def test_tensors_named_after_device_language_keywords(runner, rng):
    """Tensor names may be keywords of OpenCL C or CUDA C++."""
    a = te.placeholder((12,), name="kernel")
    b = te.placeholder((12,), name="class")
    c = te.compute((12,), lambda i: a[i] - b[i], name="global")
    s = te.create_schedule(c.op)
    spread(s[c], c.op.axis[0], 4)
    x, y = draw(rng, 12), draw(rng, 12)
    check(runner, s, [a, b, c], [x, y], x - y)


def scaled_rows(shape, dtype, lanes):
    x = te.placeholder(shape, dtype, name="x")
    y = te.compute(shape, lambda i, j: x[i, j] + x[i, j], name="y")
    s = te.create_schedule(y.op)
    rest, inner = s[y].split(y.op.axis[1], lanes)
    spread(s[y], rest, 4)
    s[y].vectorize(inner)
    return s, [x, y]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "lanes"),
    [("float32", 4), ("float16", 8), ("bfloat16", 8), ("int8", 16), ("float64", 4)],
)
def test_rows_move_in_16_bytes_when_the_launch_finds_them_aligned(runner, rng, dtype, lanes):
    module = build(runner, *scaled_rows((3, te.var("n")), dtype, lanes))
    for length in (80, 37, 2):
        values = whole(rng, 3, length).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
        call(module, runner[1], [values], values + values)
    if runner[0] == "cuda":
        ptx = module.imported_modules[0].get_source("ptx")
        for access in ("ld", "st"):
            assert re.search(rf"{access}\.global[.\w]*\.(v4\.[fbu]32|v2\.[fbu]64)", ptx)


@pytest.mark.slow
def test_a_vector_dtype(runner, rng):
    x = te.placeholder((5, 9), "float32x4", name="x")
    k = te.reduce_axis((0, 9), name="k")
    y = te.compute((5,), lambda i: te.sum(x[i, k] * 2, axis=k), name="y")
    s = te.create_schedule(y.op)
    staged = s.cache_read(x, "shared", [y])
    bind(s[y], (y.op.axis[0], "blockIdx.x"), (k, "threadIdx.x"))
    s[staged].compute_at(s[y], y.op.axis[0])
    fetch_together(s[staged], 4)
    values = draw(rng, 5, 9, 4)
    check(runner, s, [x, y], [values], values.sum(1) * 2)


def test_a_symbolic_grid_taller_than_one_launch(runner, rng):
    x = te.placeholder((te.var("n"), 2), name="x")
    y = te.compute(x.shape, lambda i, j: x[i, j] + i, name="y")
    s = te.create_schedule(y.op)
    bind(s[y], (y.op.axis[0], "blockIdx.z"), (y.op.axis[1], "blockIdx.y"))
    module = build(runner, s, [x, y])
    for rows in (3, 65537):
        values = whole(rng, rows, 2)
        call(module, runner[1], [values], values + np.arange(rows, dtype="float32")[:, None])


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "blocks"), [(53, 27), (53, 40), (5, 27)])
def test_uneven_row_blocks_stay_inside_the_row_pointer(runner, rng, rows, blocks):
    matrix = scipy.sparse.random(rows, rows, 0.3, "csr", "float32", random_state=3)
    s, args = sparse_product(matrix, 24)
    stage = s[args[-1]]
    row_block, step = stage.split(stage.op.axis[0], nparts=blocks)
    column_block, thread = stage.split(stage.op.axis[1], 16)
    stage.reorder(column_block, row_block, thread, step)
    bind(stage, (column_block, "blockIdx.y"), (row_block, "blockIdx.x"), (thread, "threadIdx.x"))
    x = draw(rng, rows, 24)
    check(runner, s, args, [matrix.indptr, matrix.indices, matrix.data, x], matrix @ x)


def test_a_padded_row_is_loaded_in_vectors(runner, rng):
    x = te.placeholder((3, 16), name="x")
    y = te.compute((5, 16), lambda i, j: te.if_then_else(te.all(i > 0, i < 4), x[i - 1, j], 0.0))
    s = te.create_schedule(y.op)
    rest, lanes = s[y].split(y.op.axis[1], 4)
    bind(s[y], (y.op.axis[0], "threadIdx.y"), (rest, "threadIdx.x"))
    s[y].vectorize(lanes)
    values = draw(rng, 3, 16)
    source = source_of(check(runner, s, [x, y], [values], np.pad(values, [(1, 1), (0, 0)])))
    assert re.search(r"float4\*\)&x\[|vload4\(.*x", source)
