"""`te.scatter`, and equalities written by hand, against NumPy's `ufunc.at`."""

import random

import numpy as np
import pytest
import scipy.sparse
from support.common import check, poisoned, run, whole

import treadle
from treadle import te
from treadle.errors import CheckError, ExpressionError, ScheduleError
from treadle.ir.stmt import For
from treadle.ir.walk import bodies
from treadle.schedule.gpu_default import bind_thread_per_element
from treadle.tensor.axis import AxisKind, axis_over
from treadle.tensor.scatter import scattered, solved_axes

REDUCERS = {"sum": (te.sum, np.add), "min": (te.min, np.minimum), "max": (te.max, np.maximum)}
OUT_OF_RANGE = r"y would be written at the index (-1|11) at .* has the size 11"


def answer(reducer, shape, index, values):
    dtype = values.dtype
    ends = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    out = np.full(shape, {"sum": 0, "max": ends[0], "min": ends[1]}[reducer], dtype)
    with np.errstate(invalid="ignore"):
        REDUCERS[reducer][1].at(out, index, values)
    return out


def rows(terms=70, count=11, width=6, reducer="sum", dtype="float32", index="int32"):
    at = te.placeholder((terms,), index, "at")
    m = te.placeholder((terms, width), dtype, "m")
    y = te.scatter(
        (count, width), m.shape, lambda e, j: ((at[e], j), m[e, j]), REDUCERS[reducer][0], "y"
    )
    return te.create_schedule(y.op), [at, m, y]


def data(terms=70, reducer="sum", dtype="float32", index="int32"):
    """Rows 9 and 10 get no term."""
    rng = np.random.default_rng(terms)
    at, m = rng.integers(0, 9, terms).astype(index), whole(rng, terms, 6, dtype=dtype)
    if reducer != "sum" and m.dtype.kind == "f" and terms:
        m[3, 2], m[5, 1] = np.nan, -np.inf
    return [at, m], answer(reducer, (11, 6), at, m)


def iterations(s, args):
    """How often the busiest statement runs."""

    def most(stmt):
        own = int(stmt.extent) if isinstance(stmt, For) else 1
        return own * max(map(most, bodies(stmt)), default=1)

    return most(treadle.lower(s, args)._function.body)


def by_columns(s, y):
    s[y].parallel(y.op.axis[1])


def by_owners(s, y):
    (i, j), (e,) = y.op.axis, y.op.reduce_axis
    outer, inner = s[y].split(i, nparts=2)
    s[y].reorder(outer, e, inner, j)
    s[y].parallel(outer)
    s[y].vectorize(j)


def by_copies(s, y):
    copies = s.rfactor(y, s[y].split(y.op.reduce_axis[0], 32)[0])
    s[copies].parallel(copies.op.axis[0])


def by_cache(s, y):
    s[y].split(y.op.axis[0], 4)
    s.cache_write(y, "global")


FORMS = [lambda s, y: None, by_columns, by_owners, by_copies, by_cache]


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("reducer", ["sum", "max"])
def test_each_form_is_right_linear_and_checked(form, reducer):
    s, args = rows(reducer=reducer)
    form(s, args[-1])
    assert iterations(s, args) <= 2 * 70 * 6
    (at, m), expected = data(reducer=reducer)
    kernel = check(s, args, [at, m], expected)
    for bad in (-1, 11):
        at[69] = bad
        with pytest.raises(CheckError, match=OUT_OF_RANGE):
            run(kernel, [at, m], expected)


@pytest.mark.parametrize("index", ["int32", "int64"])
@pytest.mark.parametrize("form", FORMS)
def test_all_that_is_safe_is_proved(form, index):
    s, args = rows(te.var("terms"), index=index)
    form(s, args[-1])
    assert "0 refuted, 0 unknown" in str(treadle.verify(s, args))


@pytest.mark.parametrize("index", ["int8", "uint8", "uint16", "uint32", "int64", "uint64"])
def test_index_dtypes(index):
    x = te.placeholder((500,), index, "x")
    y = te.scatter((300,), x.shape, lambda i: (x[i], 1))
    values = np.random.default_rng(0).integers(0, min(np.iinfo(index).max + 1, 300), 500)
    expected = np.bincount(values, minlength=300).astype("int32")
    check(te.create_schedule(y.op), [x, y], [values.astype(index)], expected)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS[:4])
def test_symbolic_and_empty_sizes(form):
    s, args = rows(te.var("e"), te.var("n"), te.var("f"), "min")
    form(s, args[-1])
    kernel = treadle.build(s, args)
    for terms in (0, 70):
        inputs, expected = data(terms, "min")
        np.testing.assert_array_equal(run(kernel, inputs, expected), expected)


@pytest.mark.parametrize("form", ["where", "select"])
def test_an_equality_by_hand_is_solved_and_skips_what_is_outside(form):
    at, v = te.placeholder((90,), "int64", "at"), te.placeholder((90,), name="v")
    k = te.reduce_axis((0, 90))

    def total(i):
        if form == "where":
            return te.sum(v[k], axis=k, where=at[k] == i)
        return te.sum(te.if_then_else(i == at[k], v[k], 0), axis=k)

    y = te.compute((20,), total)
    s, rng = te.create_schedule(y.op), np.random.default_rng(1)
    assert list(solved_axes(y.op)) == y.op.axis and iterations(s, [at, v, y]) == 90
    index, values = rng.integers(-5, 25, 90), whole(rng, 90)
    index[:3] = 2**32 + 1, 2**63 - 1, -(2**63)
    inside = (index >= 0) & (index < 20)
    check(s, [at, v, y], [index, values], answer("sum", 20, index[inside], values[inside]))


@pytest.mark.parametrize(("dtype", "count"), [("float16", 3000), ("float32", 2**24 + 64)])
def test_a_long_sum_keeps_counting(dtype, count):
    first = te.placeholder((1,), "int32", "first")
    y = te.scatter((2,), (count,), lambda i: (first[0], te.const(1, dtype)))
    check(te.create_schedule(y.op), [first, y], [np.int32([1])], np.array([0, count], dtype))


def test_a_reducer_of_ones_own_keeps_the_order():
    last = te.comm_reducer(lambda _, new: new, lambda t: te.const(-1, t))
    at = te.placeholder((40,), "int32", "at")
    y = te.scatter((9,), at.shape, lambda i: (at[i], i), last)
    index, expected = np.random.default_rng(2).integers(0, 8, 40, "int32"), np.full(9, -1, "int32")
    np.maximum.at(expected, index, np.arange(40, dtype="int32"))
    check(te.create_schedule(y.op), [at, y], [index], expected)


def transposed_product():
    """The transpose of a CSR matrix times features, without its negative entries."""
    matrix = scipy.sparse.random(12, 9, 0.3, "csr", "float32", np.random.default_rng(3))
    matrix.data = whole(np.random.default_rng(3), matrix.nnz)
    features = whole(np.random.default_rng(4), 12, 5)
    arrays = [matrix.indptr, np.where(matrix.data > 0, matrix.indices, 99), matrix.data, features]
    starts, columns, weights, x = args = [te.placeholder(e.shape, e.dtype) for e in arrays]
    row = te.reduce_axis((0, 12), "row")
    k = te.reduce_axis((starts[row], starts[row + 1]), "k")
    i, j = (axis_over(n, AxisKind.SPATIAL, te.const(size)) for n, size in [("i", 9), ("j", 5)])
    y = scattered(
        "y", [i, j], [row, k], [columns[k], j.var], weights[k] * x[row, j], weights[k] > 0
    )
    return [*args, y], arrays, matrix.maximum(0).T @ features


def test_bounds_from_data_and_a_condition_that_guards_the_index():
    args, arrays, expected = transposed_product()
    check(te.create_schedule(args[-1].op), args, arrays, expected)


def test_a_nested_reduction_is_computed_once_for_each_term():
    x, at = te.placeholder((30, 4), name="x"), te.placeholder((4,), "int32", "at")
    k = te.reduce_axis((0, 4))
    y = te.scatter((4,), (30,), lambda i: (te.argmax(x[i, k], k), te.sum(x[i, at[k]], axis=k)))
    assert [tuple(map(int, each.shape)) for each in y.op.input_tensors] == [(30,), (30,)]
    values, index = whole(np.random.default_rng(5), 30, 4), np.int32([3, 3, 0, 1])
    expected = answer("sum", 4, values.argmax(1), values[:, index].sum(1))
    check(te.create_schedule(y.op), [x, at, y], [values, index], expected)


def test_a_saved_module_still_checks(tmp_path):
    treadle.build(*rows()).export_library(tmp_path / "rows.o")
    kernel, ((at, m), expected) = treadle.runtime.load_module(tmp_path / "rows.o"), data()
    np.testing.assert_array_equal(run(kernel, [at, m], expected), expected)
    with pytest.raises(CheckError, match="has the size 11"):
        run(kernel, [at + 3, m], expected)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        (lambda i: i, {}, "must return a pair"),
        (lambda i: ((i, i), 1), {}, "takes 1 indices, not 2"),
        (lambda i: (i * 0.5, 1), {}, "an index of scatter"),
        (lambda i, j: (i, 1), {}, "the domain of scatter has 1 dimensions"),
        (lambda i: (i, 1), {"reducer": max}, "cannot reduce with 'max'"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(ExpressionError, match=message):
        te.scatter((4,), (8,), formula, **options)


def shuffle_loops(rng, stage, on_gpu):
    for _ in range(rng.randrange(6)):
        loops = stage.leaf_iter_vars
        at = rng.randrange(len(loops))
        match rng.choice(["factor", "nparts", "fuse", "reorder", "reorder"]):
            case "fuse":
                stage.fuse(*loops[at : at + 2])
            case "reorder":
                stage.reorder(*rng.sample(loops, len(loops)))
            case how:
                stage.split(loops[at], **{how: rng.choice([1, 2, 3, 4, 7])})
    loops = [each for each in stage.leaf_iter_vars if on_gpu or not each.reduces]
    if on_gpu:
        for loop, name in zip(
            rng.sample(loops, min(len(loops), 2)), ["blockIdx.x", "threadIdx.x"], strict=False
        ):
            stage.bind(loop, te.thread_axis(name))
    elif loops:
        rng.choice([stage.parallel, stage.vectorize, lambda _: None])(rng.choice(loops))


def random_case(seed, on_gpu):
    """Two scattered dimensions or one, with a producer and a consumer that reads a part."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    reducer, dtype = (
        rng.choice(list(REDUCERS)),
        rng.choice(["float32", "float16", "int16", "int64"]),
    )
    terms = rng.choice([13, 80])
    size = rng.choice([terms, te.var("terms")])
    at, m = te.placeholder((size, 5), "int16", "at"), te.placeholder((size, 5), dtype, "m")
    half = te.compute(at.shape, lambda e, j: at[e, j] // 2, name="half")
    index, values = (
        numbers.integers(0, 14, (terms, 5), "int16"),
        whole(numbers, terms, 5, dtype=dtype),
    )
    where = rng.choice(
        [
            lambda h, e, j: (h[e, 0], j),
            lambda h, e, j: (h[e, j], j),
            lambda h, e, j: (h[e, j], h[e, 1] % 5),
            lambda h, e, j: (e % 7, 4 - j),
        ]
    )
    y = te.scatter(
        (7, 5), m.shape, lambda e, j: (where(half, e, j), m[e, j]), REDUCERS[reducer][0], "y"
    )
    z = te.compute((5, 5), lambda i, j: y[i + 1, j], name="z")
    expected = answer(reducer, (7, 5), where(index // 2, *np.indices(index.shape)), values)[1:6]
    s, stages = te.create_schedule(z.op), [y]
    if rng.random() < 0.3:
        stages.append(
            s.rfactor(y, rng.choice(s[y].split(y.op.reduce_axis[0], 6)), rng.randrange(3))
        )
    elif rng.random() < 0.3:
        s[y].split(rng.choice(y.op.axis), 3)
        stages.append(s.cache_write(y, "global"))
    for each in stages:
        if on_gpu and each is not stages[-1]:
            bind_thread_per_element(s[each])
        else:
            shuffle_loops(rng, s[each], on_gpu)
    if on_gpu:
        bind_thread_per_element(s[z])
    elif rng.random() < 0.3:
        s[y].compute_at(s[z], rng.choice(z.op.axis))
    if half in s and (on_gpu or rng.random() < 0.5):
        s[half].compute_inline()
    elif half in s and rng.random() < 0.7:
        s[half].compute_at(s[stages[-1]], rng.choice(s[stages[-1]].leaf_iter_vars))
    return s, [at, m, z], [index, values], expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::treadle.errors.TreadleWarning")
@pytest.mark.parametrize("seed", range(40))
def test_random_schedules(seed):
    check(*random_case(seed, False))


def on_device(gpu, s, args, inputs, expected):
    target, device = gpu
    arrays = [treadle.nd.array(each, device) for each in (*inputs, poisoned(expected))]
    treadle.build(s, args, target)(*arrays)
    np.testing.assert_array_equal(arrays[-1].numpy(), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reducer", "dtype"),
    [
        ("sum", "float32"),
        ("sum", "float16"),
        ("sum", "int8"),
        ("max", "float32"),
        ("max", "uint32"),
        ("min", "float64"),
        ("min", "int64"),
    ],
)
def test_atomic_updates(runner, reducer, dtype):
    s, args = rows(reducer=reducer, dtype=dtype)
    bind_thread_per_element(s[args[-1]])
    assert f"atomic_{reducer.replace('sum', 'add')}" in str(treadle.lower(s, args))
    on_device(runner, s, args, *data(70, reducer, dtype))


@pytest.mark.slow
def test_a_gpu_with_no_terms_and_with_a_bad_index(gpu):
    s, args = rows(te.var("terms"), reducer="max")
    bind_thread_per_element(s[args[-1]])
    on_device(gpu, s, args, *data(0, "max"))
    (at, m), expected = data()
    at[7] = 11
    with pytest.raises(CheckError, match=OUT_OF_RANGE):
        on_device(gpu, s, args, [at, m], expected)


@pytest.mark.slow
def test_bounds_from_data_on_a_gpu(gpu):
    args, arrays, expected = transposed_product()
    s = te.create_schedule(args[-1].op)
    bind_thread_per_element(s[args[-1]])
    on_device(gpu, s, args, arrays, expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_gpu_schedules(seed):
    on_device(("cuda", treadle.simulator()), *random_case(seed, True))


def test_atomic_updates_need_a_kernel_of_their_own():
    _, (at, m, y) = rows()
    z = te.compute(y.shape, lambda i, j: y[i, j] + 1, name="z")
    s = te.create_schedule(z.op)
    s[z].bind(z.op.axis[0], te.thread_axis("blockIdx.y"))
    s[y].compute_at(s[z], z.op.axis[0])
    s[y].bind(y.op.reduce_axis[0], te.thread_axis("blockIdx.x"))
    with pytest.raises(ScheduleError, match="kernel of their own"):
        treadle.lower(s, [at, m, z])
