"""Declaring tensors and building expressions."""

import numpy as np
import pytest
from support.common import check, line, whole

import treadle
from treadle import te, tir


def of(dtype):
    return te.var("x", dtype)


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("int8", 1, "int32"),
        ("uint8", 1, "int32"),
        ("float16", 1.0, "float16"),
        ("int64", 1.0, "float32"),
        ("float32", np.float64(1), "float64"),
        ("float16", np.float32(1), "float32"),
        ("int8", np.int8(1), "int8"),
        ("int32", np.int64(1), "int64"),
        ("int32", np.float16(1), "float16"),
        ("float16", 1, "float16"),
        ("int64", "float16", "float16"),
        ("int32", "uint32", "uint32"),
        ("int64", "uint32", "int64"),
        ("bool", "bool", "bool"),
        ("int32", 2**40, "int64"),
        ("float16", "bfloat16", "float32"),
        ("float32x4", 1, "float32x4"),
        ("int", "float", "float32"),
    ],
)
def test_promotion(left, right, expected):
    other = of(right) if isinstance(right, str) else right
    assert (of(left) + other).dtype == (other + of(left)).dtype == expected


def test_shape_entries_stand_in_for_ints():
    data = te.placeholder((4, 6.9), np.float64, name="data")
    assert tuple(data.shape) == data.shape == (4, 6) and data.dtype == "float64"
    assert data.shape[0] < 5 and data.shape[0] * data.shape[1] == 24
    assert {4: "found"}[data.shape[0]] == "found"
    assert list(range(data.shape[0])) == [0, 1, 2, 3]
    assert isinstance(data.shape[1], tir.IntImm) and data.shape[1].value == 6


def test_sizes_from_numpy_and_from_rounding():
    assert te.placeholder((np.prod((2, 3)), np.float32(4.5))).shape == (6, 4)
    assert te.placeholder(np.array([4, 2])).shape == (4, 2)
    side = te.placeholder(np.array(7)).shape[0]
    assert te.placeholder(te.ceil(side / 2.0).astype("int32")).shape == (4,)
    assert f"{side:3d}" == "  7"


def test_a_narrow_size_is_read_from_a_shape(rng):
    data = te.placeholder((te.var("n", "uint8"),), name="data")
    out, x = data + 1, whole(rng, 200)
    check(te.create_schedule(out.op), [data, out], [x], x + 1)


def test_a_scalar_tensor_takes_part_in_comparisons():
    data, k = te.placeholder((3,), name="data"), te.reduce_axis((0, 3))
    top = te.compute((), lambda: te.max(data[k], axis=k), name="top")
    outs = te.compute((3,), lambda i: (data[i] == top, top != data[i], top == 5, top > 5))
    x = np.float32([1, 5, 2])
    expected = x == 5, x != 5, np.full(3, True), np.full(3, False)
    check(te.create_schedule(outs[0].op), [data, *outs], [x], *expected)


def test_a_size_does_not_wrap():
    side = te.placeholder(65536).shape[0]
    assert te.placeholder(side * side).shape == (2**32,)


def test_equality_has_two_faces():
    n, m = te.var("n"), te.var("n")
    assert n == n and n != m and n not in [m, None, "n"]
    assert str(tir.Select(n == m, 1, 2)) == "if_then_else(n == n_1, 1, 2)"
    assert n.equal(n).dtype == "bool"
    with pytest.raises(ValueError, match=r"te\.all"):
        _ = 0 <= n < m


def test_the_three_ways_to_load_agree():
    data, i = te.placeholder((3, 4), name="data"), te.var("i")
    assert data[i, 1] is data[i][1] is data(i, 1)
    assert data.op.output(0) == data and data.ndim == 2
    assert isinstance(data.op, te.PlaceholderOp) and isinstance(data, te.Tensor)


def test_axes_take_their_names_from_the_formula():
    out = te.compute((2, 3, 4), lambda row, *rest: row + rest[1])
    assert [axis.var.name for axis in out.op.axis] == ["row", "i0", "i1"]
    assert (out.op.axis[1].dom.min, out.op.axis[1].dom.extent, out.dtype) == (0, 3, "int32")


def test_input_tensors_are_in_order_of_first_visit():
    x, val = te.placeholder((5, 5), name="x"), te.placeholder(9, name="val")
    idx, ptr = te.placeholder(9, "int32", name="idx"), te.placeholder(6, "int32", name="ptr")

    def cell(r, f):
        k = te.reduce_axis((0, ptr[r + 1] - ptr[r]))
        return te.sum(val[ptr[r] + k] * x[idx[ptr[r] + k], f], axis=k)

    assert te.compute((5, 5), cell).op.input_tensors == [ptr, val, idx, x]


def test_a_load_that_cannot_matter_is_still_an_input():
    flags = te.placeholder(3, "bool", name="flags")
    assert te.compute(3, lambda i: flags[i] | True).op.input_tensors == [flags]


def test_whole_tensors_broadcast(rng):
    a, b = te.placeholder((3, 1), name="a"), te.placeholder((4,), name="b")
    out = 1 - (a + b) * 2
    x, y = whole(rng, 3, 1), whole(rng, 4)
    check(te.create_schedule(out.op), [a, b, out], [x, y], 1 - (x + y) * 2)


def test_tuple_outputs_share_a_stage(rng):
    data = te.placeholder((7,), name="data")
    low, high = te.compute((7,), lambda i: (te.min(data[i], 0, 3), data[i] > 0), name="parts")
    s = te.create_schedule(low.op)
    assert s[low] is s[high] and high.value_index == 1
    assert len(s.cache_write([low, high], "local")) == 2
    x = whole(rng, 7)
    check(s, [data, low, high], [x], np.minimum(x, 0), x > 0)


def test_vector_dtypes(rng):
    data = te.placeholder((5,), "float32x4", name="data")
    out = te.compute((5,), lambda i: te.max(data[i] * 2, i), name="out")
    s = te.create_schedule(out.op)
    s[out].vectorize(out.op.axis[0])
    x, result = whole(rng, 5, 4), treadle.nd.empty((5,), "float32x4")
    treadle.build(s, [data, out])(x, result)
    assert result.shape == (5,)
    np.testing.assert_array_equal(result.numpy(), np.maximum(x * 2, np.arange(5)[:, None]))


data, n, k = te.placeholder((4, 4), name="data"), te.var("n"), te.reduce_axis((0, 4), name="k")
MISTAKES = [
    (line(), r"ambiguous.*\nhint: use //", lambda: n / 2),
    (line(), "needs integers", lambda: data[0, 0] // 2),
    (line(), "power needs floats", lambda: te.power(n, 2)),
    (line(), "300 does not fit uint8", lambda: tir.const(300, "uint8")),
    (line(), "does not fit float16", lambda: tir.const(1e6, "float16")),
    (line(), "unknown dtype 'flaot32'", lambda: te.placeholder(3, "flaot32")),
    (line(), "size -1", lambda: te.placeholder((-1,))),
    (line(), "takes 2 indices, not 3", lambda: data[0, 0, 0]),
    (line(), "takes 2 indices, not 1", lambda: data[k] + 1),
    (line(), "index of data must be an integer", lambda: data[0.5, 0]),
    (line(), "cannot be sliced at k", lambda: data[1:, k]),
    (line(), "2 dimensions, but its formula takes 1", lambda: te.compute((4, 4), lambda i: i)),
    (line(), "returns nothing", lambda: te.compute((4,), lambda i: None)),
    (line(), "axis k twice", lambda: te.sum(data[k, 0], axis=[k, k])),
    (line(), "cannot reduce over 1", lambda: te.max(data[0, 0], axis=1)),
    (line(), "missing.*axis", lambda: te.sum(data[0, 0], where=n > 0)),
    (line(), "missing.*axis", lambda: te.sum(data[0, 0])),
    (line(), "must take 2", lambda: te.comm_reducer(lambda x: x, lambda t: 0)(k, axis=k)),
    (line(), "index the tensor", lambda: te.compute((4,), lambda i: data[i, 0] + data)),
    (line(), "2 indices, and got more", lambda: data[0][0][0]),
    (line(), "must be a pair", lambda: te.reduce_axis(4)),
    (line(), "must be a bool", lambda: te.if_then_else(n, 1, 2)),
    (line(), "cannot broadcast data", lambda: data + te.placeholder(3)),
    (line(), "cannot use it as a number", lambda: range(n)),
]


@pytest.mark.parametrize(("where", "message", "mistake"), MISTAKES, ids=[m[1] for m in MISTAKES])
def test_a_mistake_is_explained_at_its_line(where, message, mistake):
    with pytest.raises(treadle.TreadleError, match=message) as caught:
        mistake()
    assert str(caught.value).startswith(where + ":")
