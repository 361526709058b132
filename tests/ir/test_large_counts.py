"""Arithmetic on sizes is exact where it is used as a value, and other int32 arithmetic wraps."""

import numpy as np
import pytest

import treadle
from treadle import te, tir
from treadle.errors import ArgumentError

ROWS, COLUMNS = 65536, 32769
DATA = np.int32([5, -7, 2**31 - 1, 0, 123456789])
STEPS = np.arange(len(DATA))

# Of (element, index, rows, columns), for te and for NumPy in 64 bits alike.
COUNTS = {
    "divisor": lambda v, i, r, c: 3.0 / (r * c),
    "test": lambda v, i, r, c: r * c > 0,
    "flat test": lambda v, i, r, c: (i + r - 2) * c + 1 < r * c,
    "test of data": lambda v, i, r, c: v < r * c,
    "quotient": lambda v, i, r, c: (r * c + i) // 7,
    "remainder": lambda v, i, r, c: (r * c - i) % 1000,
    "remainder of data": lambda v, i, r, c: (v % (r * c)) * 1.0,
    "shift": lambda v, i, r, c: r * c >> 4,
    "bytes": lambda v, i, r, c: (r * c * 4096) * 1.0,
    "multiple": lambda v, i, r, c: (r * 40000) * 1.0,
    "less data": lambda v, i, r, c: (r * c - v) * 1.0,
    "wide": lambda v, i, r, c: (r * c + i) + np.int64(1),
    "flat index": lambda v, i, r, c: ((r - i) * c + i) * 1.0,
}


def declared(formula, rows=None, columns=None):
    """The image is there for its shape."""
    rows, columns = rows or te.var("rows"), columns or te.var("columns")
    image = te.placeholder((rows, columns), "int8", name="image")
    data = te.placeholder(DATA.shape, "int32", name="data")
    out = te.compute(DATA.shape, lambda i: formula(data[i], i, *image.shape), name="out")
    return te.create_schedule(out.op), [image, data, out]


def called(schedule, args):
    """No page of the image is touched, so it takes no memory."""
    result = np.full(DATA.shape, 91).astype(args[-1].dtype)
    treadle.build(schedule, args)(np.zeros((ROWS, COLUMNS), "int8"), DATA, result)
    return result


def assert_exact(result, formula):
    expected = np.broadcast_to(formula(DATA.astype("int64"), STEPS, ROWS, COLUMNS), DATA.shape)
    np.testing.assert_allclose(result, expected, rtol=2e-7 if result.dtype.kind == "f" else 0)


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [None, 4])
@pytest.mark.parametrize("name", COUNTS)
def test_a_count_past_2_to_the_31(name, lanes):
    s, args = declared(COUNTS[name])
    if lanes:
        s[args[-1]].vectorize(s[args[-1]].split(args[-1].op.axis[0], lanes)[1])
    assert_exact(called(s, args), COUNTS[name])


@pytest.mark.parametrize("name", ["divisor", "test", "quotient", "test of data", "wide"])
def test_a_count_of_constant_sizes(name):
    assert_exact(called(*declared(COUNTS[name], ROWS, COLUMNS)), COUNTS[name])


def test_a_count_passes_through_a_choice():
    def formula(v, i, r, c):
        return te.if_then_else(v > 0, te.max(r * c, v), te.abs(0 - r * c)).astype("float64")

    assert (called(*declared(formula)) == ROWS * COLUMNS).all()


def test_a_count_that_cannot_be_stored_is_refused_at_the_call():
    schedule, args = declared(lambda v, i, r, c: r * c)
    with pytest.raises(ArgumentError, match=r"(?s)used as an int32.*2147549184.*int64"):
        called(schedule, args)
    result = np.zeros(DATA.shape, "int32")
    treadle.build(schedule, args)(np.zeros((7, 3), "int8"), DATA, result)
    assert (result == 21).all()


def test_a_flat_index_at_a_constant_stride():
    image = te.placeholder((ROWS, COLUMNS), "int8", name="image")
    out = te.compute((ROWS,), lambda i: (i * COLUMNS + 40000).astype("int64") + image[i, 0] // 200)
    result = np.zeros(ROWS, "int64")
    kernel = treadle.build(te.create_schedule(out.op), [image, out])
    kernel(np.zeros((ROWS, COLUMNS), "int8"), result)
    np.testing.assert_array_equal(result, np.arange(ROWS) * COLUMNS + 40000)


def test_an_axis_over_a_product_counts_past_2_to_the_31():
    rows, columns = te.var("rows"), te.var("columns")
    flat = te.compute((rows * columns,), lambda i: i // columns, name="flat")
    k = te.reduce_axis((rows * columns - 3, rows * columns), name="k")
    last = te.compute((), lambda: te.sum(k.astype("int64") + flat[k], axis=k), name="last")
    s, result = te.create_schedule(last.op), np.zeros((), "int64")
    s[flat].compute_inline()
    treadle.build(s, [rows, columns, last])(ROWS, COLUMNS, result)
    assert result == 3 * ROWS * COLUMNS - 6 + 3 * (ROWS - 1)


def test_sizes_that_are_scalar_arguments_on_a_gpu(gpu):
    rows, columns = te.var("rows"), te.var("columns")
    out = te.compute((4,), lambda i: (rows * columns + i).astype("int64"), name="out")
    s = te.create_schedule(out.op)
    s[out].bind(out.op.axis[0], te.thread_axis("threadIdx.x"))
    result = treadle.nd.array(np.zeros(4, "int64"), gpu[1])
    treadle.build(s, [rows, columns, out], gpu[0])(ROWS, COLUMNS, result)
    np.testing.assert_array_equal(result.numpy(), ROWS * COLUMNS + np.arange(4))


def test_a_count_in_hand_written_code():
    rows, columns = te.var("rows"), te.var("columns")

    def write(ins, outs):
        ib = tir.ir_builder.create()
        out, count = ib.buffer_ptr(outs[0]), ib.let("count", rows * columns)
        with ib.for_range(count - 3, count) as i, ib.if_scope(count > 0):
            out[i - count + 3] = i.astype("int64")
        return ib.get()

    out, result = te.extern((3,), [], write, dtype="int64"), np.zeros(3, "int64")
    treadle.build(te.create_schedule(out.op), [rows, columns, out])(ROWS, COLUMNS, result)
    np.testing.assert_array_equal(result, ROWS * COLUMNS + np.arange(-3, 0))


@pytest.mark.parametrize(
    "formula",
    [
        lambda v, i, r, c: ((i * c + r) * 1103515245 + 12345) % 251,
        lambda v, i, r, c: (i * 1103515245 + 12345) % (c * 2),
        lambda v, i, r, c: (v * c) // 3,
        lambda v, i, r, c: (v * v + i) // 3,
    ],
)
def test_a_hash_still_wraps(formula):
    expected = formula(DATA, STEPS.astype("int32"), np.int32(ROWS), np.int32(COLUMNS))
    np.testing.assert_array_equal(called(*declared(formula)), expected)


def test_a_test_against_a_count_protects_a_load():
    rows, columns = te.size_var("rows"), te.size_var("columns")
    table = te.placeholder((rows * columns,), name="table")
    picks = te.placeholder((5,), "int32", name="picks")

    def picked(i):
        return te.if_then_else((picks[i] >= 0) & (picks[i] < rows * columns), table[picks[i]], 0.0)

    out = te.compute((5,), picked, name="out")
    report = treadle.verify(te.create_schedule(out.op), [rows, columns, table, picks, out])
    assert not report.unknown and not report.refuted
