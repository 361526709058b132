"""Splitting, fusing, reordering and annotating loops keeps the answer at every size."""

import itertools
import re

import numpy as np
import pytest
import scipy.sparse
from support.common import after_passes, check, matmul, run, sparse_product, whole

import treadle
from treadle import te, tir
from treadle.ir.printer import format_function


def test_nested_uneven_splits_visit_each_point_once(rng):
    """Splitting an inner loop again, unevenly or past its extent, neither skips nor repeats."""
    data = te.placeholder((13, 23), name="data")
    col = te.reduce_axis((0, 23), name="col")
    total = te.compute((13,), lambda row: te.sum(data[row, col], axis=col), name="total")
    s = te.create_schedule(total.op)
    row_a, rest = s[total].split(total.op.axis[0], factor=3)
    row_b, row_c = s[total].split(rest, factor=5)
    col_a, rest = s[total].split(col, factor=7)
    col_b, col_c = s[total].split(rest, nparts=3)
    s[total].reorder(col_c, row_c, col_a, row_b, col_b, row_a)
    x = whole(rng, 13, 23)
    check(s, [data, total], [x], x.sum(axis=1))


def test_fusing_an_axis_of_length_zero(rng):
    """An empty tensor can be fused and split, and summing over its empty axis gives zeros."""
    data = te.placeholder((5, 0), name="data")
    doubled = te.compute((5, 0), lambda r, c: data[r, c] * 2, name="doubled")
    col = te.reduce_axis((0, 0), name="col")
    total = te.compute((5,), lambda r: te.sum(doubled[r, col], axis=col), name="total")
    s = te.create_schedule(total.op)
    s[doubled].split(s[doubled].fuse(*doubled.op.axis), factor=4)
    x = whole(rng, 5, 0)
    check(s, [data, doubled, total], [x], x * 2, x.sum(axis=1))


def test_vectorized_guarded_load_with_a_tail(rng):
    """Vector lanes that a condition or a tail turns off do not load, however far off they point."""
    table = te.placeholder((16,), name="table")
    slot = te.placeholder((27,), "int32", name="slot")
    out = te.compute(
        (27,), lambda i: tir.if_then_else(slot[i] < 16, table[slot[i]], -1.0), name="out"
    )
    s = te.create_schedule(out.op)
    s[out].vectorize(s[out].split(out.op.axis[0], factor=8)[1])
    x, picks = whole(rng, 16), rng.integers(0, 16, 27).astype("int32")
    picks[::3] = 2_000_000_000
    check(s, [table, slot, out], [x, picks], np.where(picks < 16, x[picks % 16], np.float32(-1)))


def test_vectorize_an_axis_of_symbolic_length(rng):
    """A loop whose length is known only at run time can be marked for vectorizing."""
    data = te.placeholder((te.var("length"),), name="data")
    out = te.compute(data.shape, lambda i: data[i] * 2 + 1, name="out")
    s = te.create_schedule(out.op)
    s[out].vectorize(out.op.axis[0])
    for length in (1, 21):
        x = whole(rng, length)
        check(s, [data, out], [x], x * 2 + 1)


@pytest.mark.slow
@pytest.mark.parametrize("symbolic", [False, True])
def test_register_tiles_at_every_remainder(rng, symbolic):
    def build(*sizes):
        s, (a, b, c) = matmul(*sizes)
        tile = s.cache_write(c, "local")
        io, jo, ii, ji = s[c].tile(*c.op.axis, 3, 8)
        s[c].parallel(outer := s[c].fuse(io, jo))
        s[c].unroll(ii)
        s[c].vectorize(ji)
        s[tile].compute_at(s[c], outer)
        s[tile].reorder(*s[tile].op.reduce_axis, *s[tile].op.axis)
        s[tile].unroll(s[tile].op.axis[0])
        s[tile].vectorize(s[tile].op.axis[1])
        return treadle.build(s, [a, b, c])

    shapes = [(0, 3, 5), (4, 0, 9), (1, 1, 1), (7, 5, 23), (6, 4, 16)]
    if symbolic:
        shapes += itertools.product(range(1, 8), [3], range(1, 18))
        general = build(*map(te.var, "mkn"))
    for m, k, n in shapes:
        x, y = whole(rng, m, k), whole(rng, k, n)
        kernel = general if symbolic else build(m, k, n)
        np.testing.assert_array_equal(run(kernel, [x, y], x @ y), x @ y)


def test_a_symbolic_factor_may_turn_out_zero_or_negative(rng):
    factor = te.var("factor")
    data = te.placeholder((11,), name="data")
    out = te.compute((11,), lambda i: data[i] + 1, name="out")
    s = te.create_schedule(out.op)
    s[out].vectorize(s[out].split(out.op.axis[0], factor)[1])
    kernel, x = treadle.build(s, [factor, data, out]), whole(rng, 11)
    for value in (-3, 0, 1, 4, 2**31 - 1):
        np.testing.assert_array_equal(run(kernel, [value, x], x), x + 1)


def test_fusing_two_loops_of_negative_length_runs_nothing():
    n = te.var("n")
    data = te.placeholder((n,), name="data")
    a, b = te.reduce_axis((3, n), name="a"), te.reduce_axis((4, n), name="b")
    count = te.compute((), lambda: te.sum(tir.const(1), axis=[a, b]), name="count")
    s = te.create_schedule(count.op)
    s[count].fuse(a, b)
    for size, expected in ((1, 0), (6, 6)):
        check(s, [data, count], [np.zeros(size, "float32")], np.int32(expected))


def test_rebase_gives_the_same_loop(rng):
    data = te.placeholder((19,), name="data")
    k = te.reduce_axis((5, 16), name="k")
    total = te.compute((), lambda: te.sum(data[k], axis=k), name="total")
    s = te.create_schedule(total.op)
    s[total].split(s[total].rebase(k), 4)
    x = whole(rng, 19)
    check(s, [data, total], [x], x[5:16].sum())


def test_fuse_takes_a_reversed_pair_or_nothing(rng):
    data = te.placeholder((3, 5), name="data")
    out = te.compute((3, 5), lambda i, j: data[i, j] * i, name="out")
    s = te.create_schedule(out.op)
    fused = s[out].fuse(*reversed(out.op.axis))
    unit = s[out].fuse()
    assert s[out].leaf_iter_vars == [unit, fused]
    assert fused.name == "i.j.fused"
    x = whole(rng, 3, 5)
    check(s, [data, out], [x], x * np.float32([[0], [1], [2]]))


def test_a_nested_parallel_loop_runs_serially(rng):
    s, args = matmul(5, 3, 7)
    for axis in args[2].op.axis:
        s[args[2]].parallel(axis)
    x, y = whole(rng, 5, 3), whole(rng, 3, 7)
    with pytest.warns(treadle.TreadleWarning, match="j runs serially.* i "):
        check(s, args, [x, y], x @ y)


def test_a_vectorized_reduction_axis_runs_serially(rng):
    s, args = matmul(5, 16, 7)
    with pytest.warns(treadle.TreadleWarning, match="(?s)k of c.*vectorize_reduction"):
        s[args[2]].vectorize(args[2].op.reduce_axis[0])
    x, y = whole(rng, 5, 16), whole(rng, 16, 7)
    check(s, args, [x, y], x @ y)


def test_pragmas(rng):
    s, args = matmul(5, 3, 8)
    stage, (i, j) = s[args[2]], args[2].op.axis
    stage.pragma(i, "auto_unroll_max_step", 4)
    stage.pragma(i, "unroll_explicit", 1)
    stage.pragma(j, "vectorize")
    with pytest.warns(treadle.TreadleWarning, match="no_such_thing"):
        stage.pragma(i, "no_such_thing")
    text = str(treadle.lower(s, args))
    assert "i in range(5)" in text and "j in vectorized(8)" in text and "k in unrolled(3)" in text
    x, y = whole(rng, 5, 3), whole(rng, 3, 8)
    check(s, args, [x, y], x @ y)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 100, 127, 128])
def test_sparse_rows_on_vectors_and_threads(rng, width, tiny_caches):
    """The table is prefetched, which looks past the last entry."""
    matrix = scipy.sparse.random(253, 6000, 0.002, "csr", "float32", random_state=3)
    matrix.data = whole(rng, matrix.nnz)
    s, args = sparse_product(matrix, width)
    product = args[-1]
    block, row = s[product].split(product.op.axis[0], 48)
    chunk, lane = s[product].split(product.op.axis[1], 32)
    s[product].reorder(block, row, chunk, product.op.reduce_axis[0], lane)
    s[product].vectorize(lane)
    s[product].parallel(block)
    x = whole(rng, 6000, width)
    kernel = check(s, args, [matrix.indptr, matrix.indices, matrix.data, x], matrix @ x)
    assert ("llvm.prefetch" in kernel.get_source()) == (width > 1)


@pytest.mark.parametrize("count", [1, 5, 600])
def test_a_table_of_symbolic_size_gets_one_prefetch_for_each_line(rng, count, tiny_caches):
    """Its rows are 256 bytes, in eight unrolled pieces, and may lie in five lines."""
    picks = te.placeholder((40,), "int32", name="picks")
    table, k = te.placeholder((te.var("count"), 64), name="table"), te.reduce_axis((0, 40))
    total = te.compute((64,), lambda j: te.sum(table[picks[k], j], axis=k), name="total")
    s = te.create_schedule(total.op)
    piece, lane = s[total].split(total.op.axis[0], 8)
    s[total].reorder(k, piece, lane)
    s[total].unroll(piece)
    s[total].vectorize(lane)
    chosen, rows = rng.integers(0, count, 40).astype("int32"), whole(rng, count, 64)
    check(s, [picks, table, total], [chosen, rows], rows[chosen].sum(0))
    text = format_function(after_passes(s))
    assert text.count("prefetch(") == 5 and text.count("if count * 64 >") == 1
    assert text.index("if count * 64 >") < text.index("for rv")


@pytest.mark.parametrize("size", [24, te.var("n")], ids=str)
def test_rows_that_are_swept_twice_are_fetched_in_the_other_sweep(rng, size, tiny_caches):
    x = te.placeholder((9, size), name="x")
    square = te.compute(x.shape, lambda i, j: x[i, j] * x[i, j], name="square")
    out = te.compute(x.shape, lambda i, j: square[i, j] - square[i, j] * 3, name="out")
    s = te.create_schedule(out.op)
    s[square].compute_at(s[out], out.op.axis[0])
    for each in (square, out):
        s[each].vectorize(s[each].split(each.op.axis[1], 8)[1])
    values = whole(rng, 9, 24)
    check(s, [x, out], [values], -2 * values**2)
    text = format_function(after_passes(s, [x, out]))
    assert re.findall(r"prefetch\((\w+).*?(i \+ 1|\+ 24|\]\))", text) == [
        ("out", "])"),
        ("x", "+ 24" if isinstance(size, int) else "i + 1"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("size", [37, te.var("n")], ids=str)
def test_the_next_tile_of_rows_is_prefetched(rng, size, tiny_caches):
    s, args = matmul(size, size, 8)
    stage, (i, j), (k,) = s[args[2]], args[2].op.axis, args[2].op.reduce_axis
    _, row = stage.split(i, 4)
    stage.reorder(k, row, j)
    stage.unroll(row)
    stage.vectorize(j)
    x, y = whole(rng, 37, 37), whole(rng, 37, 8)
    assert "llvm.prefetch" in check(s, args, [x, y], x @ y).get_source()


@pytest.mark.slow
def test_each_lane_may_have_its_own_row_length(rng):
    matrix = scipy.sparse.random(37, 20, 0.15, "csr", "float32", random_state=1)
    matrix.data = whole(rng, matrix.nnz)
    s, args = sparse_product(matrix, 3)
    s[args[-1]].vectorize(s[args[-1]].split(args[-1].op.axis[0], 8)[1])
    x = whole(rng, 20, 3)
    check(s, args, [matrix.indptr, matrix.indices, matrix.data, x], matrix @ x)


def test_prefetch_names_what_a_later_iteration_reads(rng):
    s, (a, b, c) = matmul(9, 40, 3)
    s[c].prefetch(a, c.op.axis[0], 2)
    assert "prefetch(a[i + 2, a.ahead1 * 16])" in str(treadle.lower(s, [a, b, c]))
    x, y = whole(rng, 9, 40), whole(rng, 40, 3)
    assert "llvm.prefetch" in check(s, [a, b, c], [x, y], x @ y).get_source()


@pytest.mark.parametrize("rows", [0, 1, 7, 40])
def test_a_long_prefetch_is_spread_through_the_iteration(rng, rows):
    s, (a, b, c) = matmul(te.var("rows"), 70, 160)
    piece, k = s[c].split(c.op.reduce_axis[0], 10)
    s[c].reorder(piece, c.op.axis[0], k, c.op.axis[1])
    s[c].prefetch(b, piece, 1)
    x, y = whole(rng, rows, 70), whole(rng, 70, 160)
    check(s, [a, b, c], [x, y], x @ y)
    text = format_function(after_passes(s, [a, b, c]))
    assert text.count("prefetch(") == 1
    assert text.index("for k.inner") < text.index("prefetch(") < text.rindex("for j")
