"""Python and NumPy functions refuse symbolic values, and the error says what to write instead."""

import copy
import functools
import math
import re
import types

import numpy as np
import pytest
import scipy.special
from support.common import check, whole

import treadle
from treadle import te, tir

n, m, flag, alpha = te.var("n"), te.var("m"), te.var("flag"), te.var("alpha", "float32")
x, other = te.placeholder((n,), name="x"), te.placeholder((m,), name="other")
labels = te.placeholder((n,), "int32", name="labels")
top, low = te.placeholder((), name="top"), te.placeholder((), name="low")
k, p = te.reduce_axis((0, n), name="k"), te.reduce_axis((0, n), name="p")
EDGES, WEIGHTS = {0, 3}, {(0, 0): 2.0}
settings = types.SimpleNamespace(weights={0: 9.0})
table = np.arange(12.0).reshape(3, 4)


def assert_refused(formula, advice):
    """The error gives the advice, at the line of the formula."""
    with pytest.raises(treadle.errors.ExpressionError) as caught:
        te.compute((n, n), formula)
    assert re.search(re.escape(advice), caught.value.hint)
    assert caught.value.source.file == __file__
    assert caught.value.source.line == formula.__code__.co_firstlineno


@pytest.mark.parametrize(
    "formula",
    [
        lambda i, j: 9.0 if i == 0 else x[i],
        lambda i, j: 9.0 if 0 != i else x[i],  # noqa: SIM300
        lambda i, j: 1.0 if i == j else 0.0,
        lambda i, j: 1.0 if i == n - 1 else 0.0,
        lambda i, j: 1.0 if i % 2 == np.int64(0) else 0.0,
        lambda i, j: 1.0 if np.int64(0) == i else 0.0,
        lambda i, j: 1.0 if (i, j) == (0, 0) else 0.0,
        lambda i, j: te.if_then_else(i == 0 or i == 3, 9.0, x[i]),
        lambda i, j: te.if_then_else(i != 0 and j > 0, 9.0, x[i]),
        lambda i, j: te.if_then_else(not i == 0, 9.0, x[i]),  # noqa: SIM201
        lambda i, j: te.if_then_else(i == j == 0, 9.0, x[i]),
        lambda i, j: te.if_then_else(any(i == each for each in EDGES), 9.0, x[i]),
        lambda i, j: i in (0, 3),
        lambda i, j: i not in [j, n],
        lambda i, j: i in range(2),
        lambda i, j: i in {0, 3},
        lambda i, j: i % 4 in EDGES,
        lambda i, j: labels[i] in {0, n},
        lambda i, j: [5, 7].index(i),
        lambda i, j: {0: 9.0}.get(i, x[i]),
        lambda i, j: {0: 9.0}[i],
        lambda i, j: {0: x[j]}[i + 1],
        lambda i, j: {0: 9.0, 1: 8.0}[i],
        lambda i, j: WEIGHTS.get((i, j), 1.0),
        lambda i, j: settings.weights.get(labels[i], 1.0),
        lambda i, j: x[i] if x[i] != 0 else 9.0,
        lambda i, j: 0.0 if x[i] != x[i] else x[i],
        lambda i, j: 1.0 if x[0] == x[1] else 0.0,
        lambda i, j: 1.0 if x[i] == top else 0.0,
        lambda i, j: 1.0 if top == 0 else 0.0,
        lambda i, j: 1.0 if top == low else 0.0,
        lambda i, j: 1.0 if top > 0 else 0.0,
        lambda i, j: 1.0 if flag == 0 else 0.0,
        lambda i, j: 1.0 if alpha == 0.5 else 0.0,
        lambda i, j: te.sum(0.0 if k == i else x[k], axis=k),
        lambda i, j: te.sum(0.0 if k == p else x[k], axis=[k, p]),
        lambda i, j: te.sum(x[k], axis=k, where=k in (0, 1)),
        lambda i, j: te.comm_reducer(lambda a, b: a if b == 0 else b, lambda t: 0)(k, axis=k),
    ],
)
def test_python_cannot_decide_an_equality_that_only_the_kernel_can(formula):
    assert_refused(formula, "te.if_then_else")


def test_a_term_that_is_written_ahead_of_its_compute_is_refused_too():
    for test in (k == 0, x[k] == 0, x[k] != x[p], top == 0):
        with pytest.raises(treadle.TreadleError, match="if_then_else"):
            bool(test)


def test_hand_written_code_is_refused_too():
    ib, flags = tir.ir_builder.create(), tir.decl_buffer((4,), "int32")
    first, second = te.thread_axis("threadIdx.x"), te.thread_axis("threadIdx.y")
    with pytest.raises(treadle.TreadleError, match="if_scope"):
        bool(first == 0)
    with ib.for_range(0, 4) as i, ib.for_range(1, 4) as j:
        named = ib.let("named", flags[0])
        for test in (i == 0, i != j, named == 0, first == second, flag == 1):
            with pytest.raises(treadle.TreadleError, match="if_scope"):
                bool(test)


def test_shapes_compare_as_formulas_everywhere():
    def formula(*at):
        assert x.shape == labels.shape != other.shape and x.shape[0] == n and n + 1 == n + 1
        assert n != 1 and n not in (1, m) and n not in EDGES and {n: 1, m: 2}[x.shape[0]] == 1
        return 0.0

    formula()
    te.compute((n,), formula)


def test_axes_are_found_in_lists():
    def formula(i, j):
        position = [i, j].index(j)
        assert k in [p, k] and k not in [p] and [p, k].index(k) == position == 1
        assert {i: 1}[i] == {1 + j: 1}[1 + j] == 1
        assert {i: "row", j: "column"}[j] == "column" and i == i
        return te.sum(x[k] * x[p] * x[i], axis=[k, p])

    out = te.compute((n, n), formula)
    row, column = out.op.axis
    stage = te.create_schedule(out.op)[out]
    outer, inner = stage.split(k, 4)
    assert row in out.op.axis and k not in out.op.axis and row != column and row != -1
    assert list(stage.leaf_iter_vars).index(inner) == 3 and outer != inner
    assert [each.var for each in out.op.axis].index(column.var) == 1
    assert out.op.body[0] != 0 and copy.deepcopy(out.op.axis) == out.op.axis


def test_a_formula_may_keep_a_memo(rng):
    data, memo = te.placeholder((5,), name="data"), {}

    @functools.cache
    def square(i):
        if i not in memo:
            memo[i] = data[i]
        return memo[i] * memo.get(i)

    out, values = te.compute((4,), lambda i: square(i) + square(i + 1) + square(i)), whole(rng, 5)
    expected = 2 * values[:4] ** 2 + values[1:] ** 2
    check(te.create_schedule(out.op), [data, out], [values], expected)


def test_two_scalar_tensors_are_compared_by_value_in_a_formula():
    out = te.compute((1,), lambda _: te.if_then_else(top == low, 1, 2))
    same = [np.array(3, "float32")] * 2
    check(te.create_schedule(out.op), [top, low, out], same, np.int32([1]))
    assert top != low and top not in [low] and top


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        (lambda i, j: np.exp(x[i]), "te.exp(x)"),
        (lambda i, j: np.sqrt(n), "te.sqrt(x)"),
        (lambda i, j: np.abs(x[i]), "te.abs(x)"),
        (lambda i, j: np.arctan(k), "te.atan(x)"),
        (lambda i, j: np.clip(x[i], 0, 1), "te.min(te.max("),
        (lambda i, j: np.clip(0.5, x[i], 1), "te.min(te.max("),
        (lambda i, j: np.where(x[i] > 0, x[i], 0), "te.if_then_else"),
        (lambda i, j: np.where(i == 0, 1, 0), "te.if_then_else"),
        (lambda i, j: np.maximum(0, x[i]), "te.max(a, b)"),
        (lambda i, j: np.max([x[i], x[j]]), "te.max(a, b)"),
        (lambda i, j: np.sum(x[k]), "te.sum(x[k], axis=k)"),
        (lambda i, j: np.mean([x[i], x[j]]), "(a + b) / 2"),
        (lambda i, j: np.std([x[i], x[j]]), "treadle.oplib"),
        (lambda i, j: np.exp([x[i], x[j]]), "te.exp(x) on each"),
        (lambda i, j: np.isnan([x[i], 0.0]), "te.isnan(x)"),
        (lambda i, j: np.zeros(n), "te.compute"),
        (lambda i, j: np.ones((n, 3)), "te.compute"),
        (lambda i, j: np.arange(n), "te.reduce_axis"),
        (lambda i, j: te.exp(np.array(x[i])), "without np.array"),
        (lambda i, j: x[i].exp(), "te.exp(x)"),
        (lambda i, j: k.float(), '.astype("float32")'),
        (lambda i, j: x[k].sum(), "te.sum(x[k], axis=k)"),
        (lambda i, j: x.sum(), "te.sum(x, axis=...)"),
        (lambda i, j: x.exp()[i], "te.exp(x)"),
        (lambda i, j: x.mean(), "treadle.oplib.mean("),
        (lambda i, j: x.reshape(2, -1), "treadle.oplib.reshape("),
        (lambda i, j: np.sum(x), "te.sum(x[k], axis=k)"),
        (lambda i, j: np.round(x[i]), "te.nearbyint"),
        (lambda i, j: np.gcd(i, 2), "te's own functions"),
        (lambda i, j: np.exp(x)[i], "te.exp(x)"),
        (lambda i, j: np.float32(x[i]), '.astype("float32")'),
        (lambda i, j: np.float64(i), '.astype("float64")'),
        (lambda i, j: scipy.special.erf(x[i]), "te.erf(x)"),
        (lambda i, j: table[i], "te.placeholder"),
        (lambda i, j: table[0, j + 1], "te.placeholder"),
        (lambda i, j: table[labels[i]][j], "te.placeholder"),
        (lambda i, j: table[k], "te.placeholder"),
        (lambda i, j: table[n - 1], "te.placeholder"),
        (lambda i, j: table[i : i + 2], "te.placeholder"),
        (lambda i, j: np.take(table, i), "te.placeholder"),
        (lambda i, j: table * x[i], "te.placeholder"),
        (lambda i, j: x[i] * table, "te.placeholder"),
        (lambda i, j: [1.0, 2.0][i], "te.placeholder"),
        (lambda i, j: math.exp(x[i]), "te.exp(x)"),
        (lambda i, j: math.floor(x[i]), "te.floor(x)"),
        (lambda i, j: math.trunc(x[i]), "te.trunc(x)"),
        (lambda i, j: float(x[i]), '.astype("float32")'),
        (lambda i, j: int(x[i]), '.astype("int32")'),
        (lambda i, j: max(x[i], 0), "use te.max(a, b)"),
        (lambda i, j: min(x[i], 0), "use te.min(a, b)"),
        (lambda i, j: max(x, labels)[i], "use te.max(a, b)"),
        (lambda i, j: sum(x[each] for each in range(n)), "te.reduce_axis"),
    ],
)
def test_a_function_that_is_not_ours_names_what_to_write(formula, advice):
    assert_refused(formula, advice)


def test_a_method_that_is_explained_is_still_missing():
    assert not hasattr(x[0], "exp") and not hasattr(x, "sum") and getattr(k, "item", 7) == 7


@pytest.mark.parametrize("scalar", [np.float32(2), np.float64(2), np.array(2, "float32")])
def test_a_numpy_scalar_on_the_left_works(rng, scalar):
    def formula(v):
        return scalar * v, scalar - v, scalar / (v + 0.5), scalar < v, scalar >= v, scalar != v

    data, values = te.placeholder((9,), name="data"), whole(rng, 9)
    outs, expected = te.compute((9,), lambda i: formula(data[i])), formula(values)
    assert [each.dtype for each in outs] == [each.dtype.name for each in expected]
    check(te.create_schedule(outs[0].op), [data, *outs], [values], *expected)
    assert (scalar - data).op.name == "T_subtract" and data not in [table, scalar]


def test_numpy_may_hold_expressions(rng):
    data, values = te.placeholder((9,), name="data"), whole(rng, 9)
    out = te.compute((8,), lambda i: np.dot([data[i], data[i + 1]], [1, -1]))
    check(te.create_schedule(out.op), [data, out], [values], values[:-1] - values[1:])
    assert np.prod((n, m)) is n * m and np.shape(x) == (n,) and np.ndim(x[0]) == 0


def test_numpy_takes_a_constant_size_as_a_number():
    shape = te.placeholder((2, 4)).shape
    assert np.zeros(shape).shape == (2, 4) and np.prod(shape) == 8
    assert np.sqrt(shape[1]) == math.sqrt(shape[1]) == table[0, shape[0]] == 2
    assert np.repeat(table, shape[0]).size == 24
