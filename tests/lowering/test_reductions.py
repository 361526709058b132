"""Reductions, and the schedules that reorder and factor them."""

import itertools

import numpy as np
import pytest
import scipy.sparse
from support.common import check, run, sparse_product, whole

import treadle
from treadle import te, tir
from treadle.errors import ScheduleError


def test_rfactor_twice_keeps_tail_guards_and_the_condition(rng):
    """Factoring a factored stage again keeps both uneven tails and the `where` clause."""
    data = te.placeholder((3, 59), name="data")
    pos = te.reduce_axis((0, 59), name="pos")
    total = te.compute(
        (3,), lambda row: te.sum(data[row, pos], axis=pos, where=pos % 4 != 1), name="total"
    )
    s = te.create_schedule(total.op)
    _, lane = s[total].split(pos, factor=6)
    partial = s.rfactor(total, lane)
    _, step = s[partial].split(s[partial].op.reduce_axis[0], factor=3)
    s.rfactor(partial, step)
    x = whole(rng, 3, 59)
    check(s, [data, total], [x], x[:, np.arange(59) % 4 != 1].sum(axis=1))


def test_rfactor_after_an_output_axis_was_split(rng):
    """rfactor still works when an output axis of the same stage has already been split."""
    data = te.placeholder((10, 6, 5), name="data")
    a = te.reduce_axis((0, 6), name="a")
    b = te.reduce_axis((0, 5), name="b")
    total = te.compute((10,), lambda row: te.sum(data[row, a, b], axis=[a, b]), name="total")
    s = te.create_schedule(total.op)
    s[total].split(total.op.axis[0], factor=4)
    s.rfactor(total, b)
    x = whole(rng, 10, 6, 5)
    check(s, [data, total], [x], x.sum(axis=(1, 2)))


def test_rfactor_of_a_reducer_that_cannot_merge_partials_is_refused(rng):
    """A fold that squares its right operand runs in order, but may not be factored."""
    add_square = te.comm_reducer(lambda acc, v: acc + v * v, lambda t: tir.const(0, t))
    data = te.placeholder((4, 12), name="data")
    sample = te.reduce_axis((0, 12), name="sample")
    energy = te.compute((4,), lambda row: add_square(data[row, sample], axis=sample), name="energy")
    s = te.create_schedule(energy.op)
    outer, _ = s[energy].split(sample, factor=4)
    x = whole(rng, 4, 12)
    check(s, [data, energy], [x], (x * x).sum(axis=1))
    with pytest.raises(treadle.TreadleError, match=r"energy|sample"):
        s.rfactor(energy, outer)
        treadle.build(s, [data, energy], target="llvm")


def test_parallel_over_a_reduction_axis_is_refused(rng):
    """Threads may share a reduction through rfactor, but not by racing on one accumulator."""
    data = te.placeholder((2, 4000), name="data")
    sample = te.reduce_axis((0, 4000), name="sample")
    total = te.compute((2,), lambda row: te.sum(data[row, sample], axis=sample), name="total")
    s = te.create_schedule(total.op)
    partial = s.rfactor(total, s[total].split(sample, nparts=4)[0])
    s[partial].parallel(s[partial].op.axis[0])
    x = whole(rng, 2, 4000)
    check(s, [data, total], [x], x.sum(axis=1))
    s = te.create_schedule(total.op)
    with pytest.raises(treadle.TreadleError, match="sample"):
        s[total].parallel(sample)
        treadle.build(s, [data, total], target="llvm")


def test_reduction_that_starts_at_the_output_index(rng):
    """A reduce axis whose lower bound is an output index survives splits of both axes."""
    data = te.placeholder((19,), name="data")

    def rest_of(start):
        pos = te.reduce_axis((start, 19), name="pos")
        return te.sum(data[pos], axis=pos)

    suffix = te.compute((19,), rest_of, name="suffix")
    s = te.create_schedule(suffix.op)
    s[suffix].split(suffix.op.axis[0], factor=4)
    s[suffix].split(suffix.op.reduce_axis[0], factor=3)
    x = whole(rng, 19)
    check(s, [data, suffix], [x], x[::-1].cumsum()[::-1].copy())


def test_cache_write_of_rows_with_data_dependent_lengths(rng):
    """A ragged row sum, with empty rows, can be cached and attached to an uneven split."""
    starts = te.placeholder((8,), "int32", name="starts")
    values = te.placeholder((20,), name="values")

    def row_sum(row):
        entry = te.reduce_axis((0, starts[row + 1] - starts[row]), name="entry")
        return te.sum(values[starts[row] + entry], axis=entry)

    sums = te.compute((7,), row_sum, name="sums")
    s = te.create_schedule(sums.op)
    local = s.cache_write(sums, "local")
    outer, _ = s[sums].split(s[sums].op.axis[0], factor=3)
    s[local].compute_at(s[sums], outer)
    cuts, x = np.array([0, 4, 4, 9, 10, 10, 17, 20], "int32"), whole(rng, 20)
    want = np.array([x[lo:hi].sum() for lo, hi in itertools.pairwise(cuts)])
    check(s, [starts, values, sums], [cuts, x], want)


def test_argmax_with_inlined_source_and_uneven_rfactor_keeps_the_first_tie(rng):
    """A two-value reduction over an inlined stage, factored in order, picks the same winner."""
    first_best = te.comm_reducer(
        lambda a, b: (tir.Select(b[1] > a[1], b[0], a[0]), tir.Select(b[1] > a[1], b[1], a[1])),
        lambda where, what: (tir.const(-1, where), te.min_value(what)),
    )
    data = te.placeholder((6, 29), name="data")
    score = te.compute(data.shape, lambda r, c: data[r, c] - 50, name="score")
    col = te.reduce_axis((0, 29), name="col")
    at, best = te.compute(
        (6,), lambda r: first_best((col.var, score[r, col]), axis=col), name="top"
    )
    s = te.create_schedule(at.op)
    s[score].compute_inline()
    s.rfactor(at, s[at].split(col, factor=8)[0])
    x = rng.integers(0, 6, (6, 29)).astype("float32")
    check(s, [data, at, best], [x], x.argmax(axis=1).astype("int32"), x.max(axis=1) - 50)


def test_max_reduction_returns_nan_wherever_it_sits(rng):
    """A NaN anywhere in a row makes its maximum NaN, in whatever order the row is visited."""
    data = te.placeholder((11, 10), name="data")
    col = te.reduce_axis((0, 10), name="col")
    peak = te.compute((11,), lambda row: te.max(data[row, col], axis=col), name="peak")
    s = te.create_schedule(peak.op)
    outer, inner = s[peak].split(col, factor=4)
    s[peak].reorder(inner, outer)
    x = whole(rng, 11, 10)
    np.fill_diagonal(x, np.nan)
    check(s, [data, peak], [x], x.max(axis=1))


def test_init_is_applied_once(rng):
    data, bias = te.placeholder((5, 13), name="data"), te.placeholder((5,), name="bias")
    k = te.reduce_axis((0, 13), name="k")
    total = te.compute((5,), lambda i: te.sum(data[i, k], axis=k, init=bias[i]), name="total")
    s = te.create_schedule(total.op)
    s.rfactor(total, s[total].split(k, 4)[1], factor_axis=-1)
    x, b = whole(rng, 5, 13), whole(rng, 5)
    check(s, [data, bias, total], [x, b], x.sum(axis=1) + b)


def test_float_extremes_start_from_the_infinities():
    data = te.placeholder((2, te.var("n")), name="data")
    k = te.reduce_axis((0, data.shape[1]), name="k")
    high = te.compute((2,), lambda i: te.max(data[i, k], axis=k), name="high")
    low = te.compute((2,), lambda i: te.min(data[i, k], axis=k), name="low")
    s = te.create_schedule([high.op, low.op])
    ends = np.float32([-np.inf, np.inf])
    check(s, [data, high, low], [np.stack([ends] * 3, axis=1)], ends, ends)
    check(s, [data, high, low], [np.zeros((2, 0), "float32")], ends[[0, 0]], ends[[1, 1]])


def last_nonzero_of(data):
    last = te.comm_reducer(lambda a, b: tir.Select(b != 0, b, a), lambda t: tir.const(0, t), "last")
    a, b = te.reduce_axis((0, 5), name="a"), te.reduce_axis((0, 3), name="b")
    out = te.compute((8,), lambda i: last(data[i, a, b], axis=[a, b]), name="out")
    return te.create_schedule(out.op), out, a, b


def test_a_reducer_that_is_not_commutative_keeps_its_order(rng):
    data = te.placeholder((8, 5, 3), "int32", name="data")
    s, out, a, b = last_nonzero_of(data)
    outer, inner = s[out].split(a, 2)
    with pytest.raises(ScheduleError, match=r"b cannot move outside a.inner.*not commutative"):
        s[out].reorder(b, inner)
    with pytest.raises(ScheduleError, match=r"(?s)not commutative.*a.outer"):
        s.rfactor(out, inner)
    s.rfactor(out, outer)
    x = whole(rng, 8, 5, 3, dtype="int32") * (rng.random((8, 5, 3)) < 0.4)
    expected = np.int32([[0, *row[row != 0]][-1] for row in x.reshape(8, -1)])
    check(s, [data, out], [x], expected)


def test_rfactor_needs_a_true_identity():
    from_one = te.comm_reducer(lambda a, b: a + b, lambda t: tir.const(1, t), "from_one")
    data, k = te.placeholder((8,), name="data"), te.reduce_axis((0, 8), name="k")
    total = te.compute((), lambda: from_one(data[k], axis=k), name="total")
    with pytest.raises(ScheduleError, match=r"(?s)from_one.*fidentity"):
        te.create_schedule(total.op).rfactor(total, k)


def test_a_tuple_reducer_reads_all_old_accumulators_first(rng):
    step = te.comm_reducer(lambda t, x: (t[1] + x[0], t[0] - x[1]), lambda a, b: (0, 1))
    data, k = te.placeholder((6,), "int32", name="data"), te.reduce_axis((0, 6), name="k")
    second = te.compute((), lambda: step((data[k], k), axis=k)[1], name="second")
    x, totals = whole(rng, 6, dtype="int32"), (0, 1)
    for position, value in enumerate(x):
        totals = totals[1] + value, totals[0] - position
    check(te.create_schedule(second.op), [data, second], [x], np.int32(totals[1]))


def test_the_axes_that_rfactor_leaves():
    data = te.placeholder((3, 10, 7), name="data")
    a, b = te.reduce_axis((0, 10), name="a"), te.reduce_axis((0, 7), name="b")
    total = te.compute((3,), lambda i: te.sum(data[i, a, b], axis=[a, b]), name="total")
    s = te.create_schedule(total.op)
    partial = s.rfactor(total, s[total].split(a, 4)[1], 1)
    assert (partial.name, partial.shape) == ("total.rf", (3, 4))
    assert [(k.name, k.dom.extent) for k in partial.op.reduce_axis] == [("b", 7), ("a.outer", 3)]
    assert s[total].op.reduce_axis[0].dom.extent == 4
    assert s[total].op.axis[0] is not total.op.axis[0]


def test_a_ragged_loop_stays_inside_the_axis_it_depends_on():
    s, args = sparse_product(scipy.sparse.eye(5, format="csr"), 4)
    stage, (row, _), (k,) = s[args[-1]], args[-1].op.axis, args[-1].op.reduce_axis
    with pytest.raises(ScheduleError, match="k cannot move outside row"):
        stage.reorder(k, row)
    with pytest.raises(ScheduleError, match="k depend on row"):
        stage.fuse(*stage.leaf_iter_vars)
    with pytest.raises(ScheduleError, match=r"(?s)no fixed bound.*split k"):
        s.rfactor(args[-1], k)
    with pytest.raises(ScheduleError, match="no fixed bound"):
        s.rfactor(args[-1], stage.split(k, nparts=35)[1])


@pytest.mark.parametrize("attached", [False, True])
def test_a_bound_that_only_the_tail_guard_reads(attached):
    data = te.placeholder((4,), "int32", name="data")
    lengths = data + 1

    def count(i):
        k = te.reduce_axis((0, te.max(1, te.min(lengths[i], 8))), name="k")
        return te.sum(1 + 0 * lengths[0] if attached else 1, axis=k)

    out = te.compute((4,), count, name="out")
    s = te.create_schedule(out.op)
    s[out].split(out.op.reduce_axis[0], 8)
    if attached:
        s[lengths].compute_at(s[out], out.op.axis[0])
    check(s, [data, out], [np.int32([0, 1, 2, 30])], np.int32([1, 2, 3, 8]))


@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("start", [-np.inf, -1e30])
def test_an_identity_must_survive_empty_partials(rng, start, masked):
    def merge(a, b):
        top = te.max(a[0], b[0])
        return top, a[1] * te.exp(a[0] - top) + b[1] * te.exp(b[0] - top)

    online = te.comm_reducer(merge, lambda *_: (start, 0.0), "online")
    data, k = te.placeholder((8,), name="data"), te.reduce_axis((0, 8), name="k")
    mass = te.compute((), lambda: online((data[k], 1.0), k, k >= 5 if masked else None)[1], "mass")
    s = te.create_schedule(mass.op)
    outer, _ = s[mass].split(k, 4)
    if masked and np.isinf(start):
        with pytest.raises(ScheduleError, match="nan"):
            s.rfactor(mass, outer)
    else:
        s.rfactor(mass, outer)
    x = rng.random(8, "float32")
    seen = x[5 * masked :]
    result = run(treadle.build(s, [data, mass]), [x], x[0])
    np.testing.assert_allclose(result, np.exp(seen - seen.max()).sum(), rtol=1e-5)


def test_unsigned_bounds_beyond_int32():
    ends = te.placeholder((2,), "uint32", name="ends")
    k = te.reduce_axis((ends[0], ends[1]), name="k")
    total = te.compute((), lambda: te.sum(k.astype("int64"), axis=k), name="total")
    given = np.uint32([2**31 - 1, 2**31 + 1])
    check(te.create_schedule(total.op), [ends, total], [given], np.int64(2**32 - 1))


def test_an_empty_reduction_still_has_a_guarded_and_computed_init(rng):
    """That a reduction has terms must not be used to prove anything about its initial store."""
    data = te.placeholder((9,), name="data")
    start = data * 2

    def rest(i):
        k = te.reduce_axis((i + 1, 9), name="k")
        return te.sum(data[k], axis=k, init=te.if_then_else(i > 0, start[i], 0.0))

    sums = te.compute((9,), rest, name="sums")
    out = sums + 1
    s = te.create_schedule(out.op)
    s[sums].compute_at(s[out], s[out].split(out.op.axis[0], 4)[0])
    assert "+ i < 9:" in str(treadle.lower(s, [data, out]))
    x = whole(rng, 9)
    check(
        s,
        [data, out],
        [x],
        np.float32([x[i + 1 :].sum() + 2 * x[i] * (i > 0) + 1 for i in range(9)]),
    )


def test_a_spatial_piece_fused_with_a_reduction_axis(rng):
    data, bias = te.placeholder((7, 3), name="data"), te.placeholder((7,), name="bias")
    k = te.reduce_axis((0, 3), name="k")
    total = te.compute((7,), lambda i: te.sum(data[i, k], axis=k, init=bias[i]), name="total")
    s = te.create_schedule(total.op)
    outer, inner = s[total].split(total.op.axis[0], 4)
    s[total].split(s[total].fuse(inner, k), 5)
    s[s.cache_read(bias, "local", total)].compute_at(s[total], outer)
    x, b = whole(rng, 7, 3), whole(rng, 7)
    check(s, [data, bias, total], [x, b], x.sum(axis=1) + b)
