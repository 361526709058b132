"""Formulas that read as mathematics, under the default schedule, against NumPy."""

import itertools

import numpy as np
import pytest

import treadle
from treadle import te, tir
from treadle.errors import ExpressionError


def run(formula, *arrays, symbolic=False):
    """With `symbolic`, each distinct size above 1 is a variable."""
    sizes = {n: te.var(f"n{n}") for a in arrays for n in a.shape if n > 1 and symbolic}
    inputs = [te.placeholder([sizes.get(n, n) for n in a.shape], a.dtype) for a in arrays]
    constant = formula(*[te.placeholder(a.shape, a.dtype) for a in arrays])
    result = formula(*inputs)
    out = np.full([int(n) for n in constant.shape], 77, result.dtype)
    treadle.build(te.create_schedule(result.op), [*inputs, result])(*arrays, out)
    return out


def assert_same(actual, expected, rtol=1e-5):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=rtol)


def axis(end, begin=0):
    return te.reduce_axis((begin, end))


def log_softmax(x):
    k = axis(x.shape[1])

    def element(i, j):
        top = te.max(x[i, k], axis=k)
        return x[i, j] - top - te.log(te.sum(te.exp(x[i, k] - top), axis=k))

    return te.compute(x.shape, element)


@pytest.mark.parametrize("symbolic", [False, True])
def test_reductions_nest_and_each_is_computed_once_for_the_axes_it_uses(rng, symbolic):
    x = rng.normal(size=(5, 7))
    assert_same(run(log_softmax, x, symbolic=symbolic), x - np.log(np.exp(x).sum(1))[:, None])
    stages = te.create_schedule(log_softmax(te.placeholder((5, 7))).op).stages
    assert [len(stage.op.shape) for stage in stages] == [2, 1, 1, 2]


def test_an_inner_reduction_may_use_the_outer_axis(rng):
    def nearest(x, c):
        d, k = axis(x.shape[1]), axis(c.shape[0], 1)
        far = lambda i: te.sum((x[i, d] - c[k, d]) ** 2, axis=d)  # noqa: E731
        return te.compute(x.shape[:1], lambda i: te.argmin(far(i), axis=k))

    x, c = rng.normal(size=(9, 3)), rng.normal(size=(5, 3))
    expected = ((x[:, None] - c[1:]) ** 2).sum(-1).argmin(1) + 1
    assert_same(run(nearest, x, c, symbolic=True), expected)


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_triangular_range_may_hold_a_reduction(rng, symbolic):
    def formula(x):
        def element(i):
            k, d = axis(i + 1), axis(x.shape[1])
            return te.max(te.sum(x[i - k, d] * x[k, d], axis=d), axis=k)

        return te.compute(x.shape[:1], element)

    x = rng.normal(size=(6, 4))
    expected = [max(x[i - k] @ x[k] for k in range(i + 1)) for i in range(6)]
    assert_same(run(formula, x, symbolic=symbolic), expected)


@pytest.mark.slow
def test_a_range_from_data_may_hold_a_reduction(rng):
    def formula(starts, columns, x):
        def element(i, j):
            k, d = axis(starts[i + 1], starts[i]), axis(x.shape[1])
            weight = te.exp(te.sum(x[i, d] * x[columns[k], d], axis=d))
            return te.sum(weight * x[columns[k], j], axis=k) / te.sum(weight, axis=k, init=1.0)

        return te.compute(x.shape, element)

    starts, columns = np.int32([0, 2, 2, 5, 6]), np.int32([1, 3, 0, 1, 2, 2])
    x = rng.normal(size=(4, 3))
    rows = [x[columns[a:b]] for a, b in itertools.pairwise(starts)]
    weights = [np.exp(row @ own) for row, own in zip(rows, x, strict=True)]
    expected = [w @ row / (1 + w.sum()) for w, row in zip(weights, rows, strict=True)]
    assert_same(run(formula, starts, columns, x), expected)


def test_a_condition_guards_the_reductions_under_it(rng):
    def formula(x, ids):
        k = axis(x.shape[1])

        def element(i):
            picked = te.if_then_else(ids[i] >= 0, te.sum(x[ids[i], k], axis=k), 0.0)
            return picked + te.if_then_else(i > 0, te.max(x[i - 1, k], axis=k), 5.0)

        return te.compute(ids.shape, element)

    x, ids = rng.normal(size=(4, 3)), np.int32([2, -100_000, 0, -1])
    expected = np.where(ids >= 0, x.sum(1)[ids.clip(0)], 0) + np.r_[5, x.max(1)[:-1]]
    assert_same(run(formula, x, ids), expected)


def test_a_reduction_that_its_own_condition_tests_has_one_stage():
    x, k = te.placeholder((4, 3)), axis(3)
    y = te.compute((4,), lambda i: te.if_then_else((s := te.sum(x[i, k], axis=k)) > 0, s, 0))
    assert len(y.op.input_tensors) == 1


def test_hand_written_code_refuses_a_reduction():
    x, k = te.placeholder((4,)), axis(4)
    y = te.extern((1,), [x], lambda a, b: b[0].vstore([0], te.sum(a[0].vload([k]), axis=k) + 1))
    with pytest.raises(ExpressionError, match="cannot hold a reduction"):
        treadle.lower(te.create_schedule(y.op), [x, y])


def test_a_size_is_a_float_where_one_is_needed(rng):
    def formula(x):
        (n,) = x.shape
        return te.compute(x.shape, lambda i: x[i] * n**-0.5 + i / n + x[i] * (1 / n) + n**-1)

    x = rng.normal(size=7)
    expected = x / 7**0.5 + np.arange(7) / 7 + x / 7 + 1 / 7
    assert_same(run(formula, x, symbolic=True), expected, 1e-14)


@pytest.mark.slow
@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 2.0, 1.7, 40])
def test_powers_of_floats(rng, exponent):
    x = rng.uniform(0.5, 2, 9).astype("float32")
    assert_same(run(lambda x: x**exponent, x), x.astype(float) ** exponent)


@pytest.mark.slow
def test_powers_of_integers(rng):
    a, b = rng.integers(-9, 9, 40, "int32"), rng.integers(0, 40, 40, "int32")
    np.testing.assert_array_equal(run(lambda a, b: a**b + a**3 + 2**b, a, b), a**b + a**3 + 2**b)
    bases = np.int32([1, -1, -1, 5])
    assert run(lambda a, b: a**b, bases, np.int32([-3, -3, -2, -1])).tolist() == [1, -1, 1, 0]


SLICES = [
    np.s_[1:],
    np.s_[:, ::-1],
    np.s_[-3:, 1:-1:2],
    np.s_[..., None, 2],
    np.s_[None, -1, 4:0:-3],
    np.s_[2],
    np.s_[-2],
]


@pytest.mark.parametrize("where", SLICES, ids=str)
def test_slices(rng, where):
    x = rng.normal(size=(5, 7))
    assert_same(run(lambda x: x[where], x, symbolic=True), x[where])


def test_every_slice_of_a_constant_size_is_pythons():
    x, ends = te.placeholder((4,)), [None, *range(-6, 7)]
    for part in itertools.starmap(slice, itertools.product(ends, ends, [1, 2, -1, -3])):
        op, expected = x[part].op, range(4)[part]
        assert int(op.shape[0]) == len(expected), part
        index = str(op.body[0].indices[0])
        assert [eval(index, {"ax0": at}) for at in range(len(expected))] == list(expected), part


def test_functions_take_whole_tensors(rng):
    def formula(x, y):
        kept = te.if_then_else(te.all(x > 0, ~(y > 1)), te.exp(x), te.max(abs(y), 0.5, x))
        return (kept - te.sum(x, axis=0) / te.max(x, axis=-1, keepdims=True) + x[0] * 2).T

    x, y = rng.normal(size=(4, 3)), rng.normal(size=3)
    kept = np.where((x > 0) & ~(y > 1), np.exp(x), np.maximum(np.maximum(abs(y), 0.5), x))
    assert_same(run(formula, x, y), (kept - x.sum(0) / x.max(-1, keepdims=True) + x[0] * 2).T)
    assert run(lambda x: te.sum(x > 0), x) == (x > 0).sum()


@pytest.mark.parametrize(
    ("a", "b"),
    [((3, 4), (4, 5)), ((4,), (4, 5)), ((2, 3, 4), (4,)), ((4,), (4,)), ((2, 1, 3, 4), (6, 4, 1))],
)
def test_products(rng, a, b):
    a, b = rng.normal(size=a), rng.normal(size=b)
    assert_same(run(lambda a, b: a @ b, a, b, symbolic=True), a @ b)


def test_a_product_of_halves_rounds_once(rng):
    a, b = rng.integers(-60, 60, (2, 6, 6)).astype("float16")
    exact = (a.astype("float32") @ b.astype("float32")).astype("float16")
    np.testing.assert_array_equal(run(lambda a, b: a @ b, a, b), exact)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ii", [(3, 3)]),
        ("ii->i", [(3, 3)]),
        ("ba", [(2, 3)]),
        ("i, j -> ij", [(2,), (3,)]),
        ("...ij,...jk", [(4, 1, 2, 3), (5, 3, 2)]),
        ("ij,ij->j", [(1, 3), (4, 3)]),
        ("ab,bc,cd,d,->a", [(5, 4), (4, 6), (6, 3), (3,), ()]),
    ],
)
def test_einsum(rng, subscripts, shapes):
    arrays = [rng.normal(size=shape) for shape in shapes]
    actual = run(lambda *e: te.einsum(subscripts, *e), *arrays)
    assert_same(actual, np.einsum(subscripts, *arrays))


def test_einsum_multiplies_in_the_cheap_order():
    a, b, v = te.placeholder((50, 50)), te.placeholder((50, 50)), te.placeholder((50,))
    stages = te.create_schedule(te.einsum("ij,jk,k->i", a, b, v).op).stages
    assert [len(e.op.shape) for e in stages if isinstance(e.op, te.ComputeOp)] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_an_arg_reduction_gives_the_first_extreme_or_nan_in_any_order(rng, name):
    x = rng.integers(0, 3, (12, 10)).astype("float32")
    x[0], x[1], x[2, [3, 6]], x[3] = np.inf, -np.inf, np.nan, np.nan
    assert run(getattr(te, name), x) == getattr(np, name)(x)
    data, k = te.placeholder(x.shape), axis(10)
    y = te.compute((12,), lambda i: getattr(te, name)(data[i, k], axis=k))
    s, out = te.create_schedule(y.op), np.empty(12, "int32")
    s.rfactor(y, s[y].split(k, 4)[1])
    treadle.build(s, [data, y])(x, out)
    np.testing.assert_array_equal(out, getattr(np, name)(x, 1))


def test_dtypes_of_pytorch():
    torch = pytest.importorskip("torch")
    x = te.placeholder((2,), torch.bfloat16)
    assert (x.dtype, x.astype(torch.int64).dtype) == ("bfloat16", "int64")
    assert tir.const(1, torch.bool).dtype == np.bool_
    assert x.dtype == torch.bfloat16 and x.dtype != torch.float16
    with pytest.raises(ExpressionError, match=r"unknown dtype torch\.complex64"):
        x.astype(torch.complex64)


x = te.placeholder((3, 4), name="x")


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ("the inner sizes 4 and 3 differ", lambda: x @ x),
        ("the inner sizes 4 and 1 differ", lambda: x @ x[:1]),
        ("@ takes tensors", lambda: x @ 2),
        ("cannot read the subscripts", lambda: te.einsum("i+j", x)),
        ("names 2 operands, not 1", lambda: te.einsum("ij,jk", x)),
        ("do not fit x", lambda: te.einsum("ijk", x)),
        ("equal sizes in dimension 0 of x", lambda: te.einsum("ii", x)),
        ("each label of the result", lambda: te.einsum("ij->k", x)),
        ("takes 2 indices, not 3", lambda: x[:, :, :]),
        ("index 4 is outside dimension 1", lambda: x[:, 4]),
        ("other than 0", lambda: x[::0]),
        ("cannot use the axis 2", lambda: te.sum(x, axis=2)),
        ("oplib.take", lambda: x[x.astype("int32"), 0]),
    ],
)
def test_a_mistake_is_explained(message, mistake):
    with pytest.raises(ExpressionError, match=message):
        mistake()
