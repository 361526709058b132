"""Each rule takes the formulas that it is for, and the answer stays NumPy's."""

import numpy as np
import pytest
import scipy.special
from support.common import check, run, whole

import treadle
from autoscheduler.formulas import RULES, centred, numpy_centred
from treadle import oplib, te
from treadle.autoscheduler import plan_count
from treadle.errors import ArgumentError, ScheduleError

TARGETS = ["llvm -mcpu=haswell -num-cores=2", "llvm -mcpu=skylake-avx512 -num-cores=8"]


def reasons(schedule):
    return "\n".join(reason for _, reason in schedule.reasons)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", RULES)
def test_the_rule_applies(name, target):
    formula, _, shapes, words = RULES[name]
    inputs = [te.placeholder(each) for each in shapes]
    assert words in reasons(treadle.autoschedule([*inputs, formula(*inputs)], target)[0])


@pytest.mark.slow
@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize("name", RULES)
def test_the_answer_is_numpys(name, is_symbolic, rng):
    """A plan for any processor is an ordinary schedule, so this one can run it."""
    formula, twin, shapes, _ = RULES[name]
    arrays, n = [whole(rng, *each) for each in shapes], te.size_var("n")
    longest = max(shapes[0])
    inputs = [te.placeholder([n if is_symbolic and e == longest else e for e in s]) for s in shapes]
    s, args = treadle.autoschedule([*inputs, formula(*inputs)], TARGETS[not is_symbolic])
    check(s, args, arrays, np.asarray((twin or formula)(*arrays)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float16", "int8", "int64"])
def test_a_product_in_other_dtypes(dtype, rng):
    a, b = (rng.integers(-3, 4, each).astype(dtype) for each in [(37, 70), (70, 101)])
    assert (treadle.jit(lambda a, b: a @ b)(a, b) == a @ b).all()


@pytest.mark.slow
def test_the_runners_up_differ_and_give_the_same_answer(rng):
    x, w = arrays = whole(rng, 45, 70), whole(rng, 70, 153)
    inputs = [te.placeholder(each.shape) for each in arrays]
    args, scripts = [*inputs, centred(inputs[0] @ inputs[1])], set()
    for plan in range(6):
        s, _ = treadle.autoschedule(args, plan=plan)
        scripts.add(s.script())
        check(s, args, arrays, numpy_centred(x @ w))
    assert len(scripts) > 3
    with pytest.raises(ArgumentError, match="plan must be a whole number up to"):
        treadle.autoschedule(args, plan=plan_count(args))


@pytest.mark.slow
def test_long_sums_keep_their_digits_and_their_bits_on_any_cores(rng):
    a, b = rng.random((2, 100_003, 24), "float32")
    x, y = te.placeholder(a.shape), te.placeholder(b.shape)
    for result, exact in (x.T @ y, a.T.astype("float64") @ b), (te.sum(x), a.sum(dtype="float64")):
        like = np.asarray(exact, "float32")
        few, many = (
            run(treadle.build(*treadle.autoschedule([x, y, result], target)), [a, b], like)
            for target in (f"llvm -mcpu=haswell -num-cores={n}" for n in (1, 16))
        )
        np.testing.assert_allclose(few, exact, 3e-6)
        assert (few == many).all()


def test_a_reducer_of_the_users_keeps_its_order(rng):
    last_best = te.comm_reducer(
        lambda a, b: [
            te.if_then_else(b[1] >= a[1], new, old) for old, new in zip(a, b, strict=True)
        ],
        lambda *_: (-1, -99.0),
    )
    x, k, data = te.placeholder((5, 999)), te.reduce_axis((0, 999)), whole(rng, 5, 999)
    at, best = te.compute((5,), lambda i: last_best((k, x[i, k]), axis=k))
    expected = 998 - data[:, ::-1].argmax(1).astype("int32")
    check(*treadle.autoschedule([x, at, best]), [data], expected, data.max(1))


@pytest.mark.slow
def test_nan_and_infinities_come_out_as_they_do_unscheduled(rng):
    x = rng.standard_normal((37, 1021), "float32")
    x[3, 1020], x[5, 0], x[7, 500], x[9] = np.nan, np.inf, -np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(treadle.jit(oplib.softmax)(x), scipy.special.softmax(x, 1), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [1021, 0])
def test_a_result_that_others_read_is_written_from_their_tiles(columns, rng):
    x = te.placeholder((301, n := te.size_var("n")))
    total = te.sum(x, axis=1, keepdims=True)
    s, args = treadle.autoschedule([x, total, x - total], TARGETS[0], sizes={n: 4096})
    assert "write_through=True" in s.script()
    data = whole(rng, 301, columns)
    check(s, args, [data], sums := data.sum(1, keepdims=True), data - sums)


def test_tiles_that_overlap_cannot_be_written_through():
    x = te.placeholder((20,))
    doubled = x * 2
    pair = te.compute((19,), lambda i: doubled[i] + doubled[i + 1])
    s = te.create_schedule([pair.op, doubled.op])
    s[doubled].compute_at(s[pair], pair.op.axis[0], write_through=True)
    with pytest.raises(ScheduleError, match="do not partition it"):
        treadle.lower(s, [x, doubled, pair])


def test_bad_arguments():
    x = te.placeholder((te.var("n"),))
    for args, options, words in [
        (x, {}, "takes a list"),
        ([x], {}, "no computed tensor"),
        ([x, x * 2], {"sizes": {"n": 5}}, "sizes must give"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            treadle.autoschedule(args, **options)


@pytest.mark.slow
def test_a_large_call_is_planned_for_its_sizes(rng):
    w, product = whole(rng, 512, 300), treadle.jit(lambda x, w: x @ w)
    for rows in (2, 3, 1, 5, 900, 2000, 20):
        x = whole(rng, rows, 512)
        assert (product(x, w) == x @ w).all()
    # Constant, short, one row, and long.
    assert product.compilations == 4
    assert "pack" in product.schedule(whole(rng, 900, 512), w)
    assert "pack" not in product.schedule(x[:1], w)


@pytest.mark.slow
def test_a_range_that_starts_at_another_reduction_axis(rng):
    @treadle.jit
    def band(x):
        row = te.reduce_axis((0, x.shape[0]))
        column = te.reduce_axis((row, row + 64))
        return te.compute((), lambda: te.sum(x[row, column], axis=[row, column]))

    x = whole(rng, 200, 300)
    assert band(x) == np.triu(np.tril(x, 63)).sum()


@pytest.mark.slow
def test_a_sum_of_unknown_length_keeps_its_digits():
    @treadle.jit
    def leading(x, count):
        return te.compute(
            x.shape[1:], lambda j: te.sum(x[(k := te.reduce_axis((0, count[0]))), j], axis=k)
        )

    x = np.full((500_000, 17), 0.1, "float32")
    columns = treadle.jit(lambda a: te.sum(a, axis=0), dynamic=True)
    columns(np.ones((256, 1024), "float32"))
    for found in leading(x, np.array([len(x)], "int32")), columns(x):
        np.testing.assert_allclose(found, x.sum(0, "float64"), 1e-4)
