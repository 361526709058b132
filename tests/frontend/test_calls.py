"""Calling a jit function: kinds of array, scalars, constants, results and mistakes."""

import copy
import pickle
import threading
import tracemalloc
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest

import treadle
from treadle import te
from treadle.errors import ArgumentError, CheckError, TreadleError


@treadle.jit
def rms_norm(x, weight, eps=1e-6):
    rows, n = x.shape
    k = te.reduce_axis((0, n))
    scale = te.compute((rows,), lambda i: te.rsqrt(te.sum(x[i, k] * x[i, k], axis=k) / n + eps))
    return te.compute(x.shape, lambda i, j: x[i, j] * scale[i] * weight[j])


def numpy_rms_norm(x, weight, eps=1e-6):
    return x / np.sqrt((x * x).mean(1, keepdims=True) + eps) * weight


@treadle.jit
def axpy(a, x, y):
    return a * x + y


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=tolerance, atol=tolerance)


def normal(rng, *shape):
    return rng.standard_normal(shape, "float32")


def test_each_way_of_passing_the_arguments_twice(rng):
    for _ in range(2):  # The second round takes the fast path.
        x, w, eps = normal(rng, 3, 5), normal(rng, 5), rng.random()
        assert_close(rms_norm(x, w), numpy_rms_norm(x, w))
        assert_close(rms_norm(x, w, eps), numpy_rms_norm(x, w, eps))
        assert_close(rms_norm(eps=eps, weight=w, x=x), numpy_rms_norm(x, w, eps))
        out = np.empty_like(x)
        assert rms_norm(x, out=out, weight=w) is out
        assert_close(out, numpy_rms_norm(x, w))


@pytest.mark.parametrize("library", ["torch", "jax.numpy", "treadle.nd"])
def test_the_result_is_of_the_callers_kind(rng, library):
    module = pytest.importorskip(library)
    make = module.array if library == "treadle.nd" else module.asarray
    for _ in range(3):
        x, y = normal(rng, 7), normal(rng, 7)
        result = axpy(2.0, make(x), y)
        assert type(result) is type(make(x))
        assert_close(result, 2 * x + y)


def test_any_dlpack_array_is_taken(rng):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x = normal(rng, 7)
    assert_close(np.from_dlpack(axpy(2.0, Foreign(x), x.__dlpack__())), 3 * x)


def test_the_target_is_that_of_the_arrays_device(rng, gpu):
    x, w = normal(rng, 3, 5), normal(rng, 5)
    there = treadle.nd.array(x, gpu[1])
    result = rms_norm(there, treadle.nd.array(w, gpu[1]))
    assert result.device == gpu[1]
    assert_close(result.numpy(), numpy_rms_norm(x, w))
    assert axpy(2.0, there, there, out=there) is there
    assert_close(there.numpy(), 3 * x)
    with pytest.raises(ArgumentError, match=r"weight of rms_norm is on cpu\(0\), but x is on"):
        rms_norm(there, w)


def test_one_function_serves_every_rank_and_dtype(rng):
    centre = treadle.jit(lambda x: abs(x - te.max(x)))
    for shape, dtype in [((), "f4"), ((4,), "f8"), ((2, 0), "f4"), ((2, 3, 2), "i2"), ((4,), "f2")]:
        x = np.array(9 * rng.standard_normal(shape), dtype)
        assert centre(x).dtype == dtype
        np.testing.assert_array_equal(centre(x), abs(x - x.max(initial=-99)))
    x = np.array([1, 3], ml_dtypes.bfloat16)
    assert centre(x).tolist() == [2, 0]


def test_a_float_takes_the_dtype_that_it_meets_and_never_compiles():
    scaled = treadle.jit(lambda x, by: x * by + te.sqrt(by) * x)
    for dtype, tolerance in ("float64", 1e-15), ("float32", 1e-6), ("float16", 2e-3):
        for by in 0.1, 1 / 3, 7.5:
            result = scaled(np.ones(2, dtype), by)
            assert result.dtype == dtype
            assert_close(result, np.full(2, by + by**0.5), tolerance)
    assert scaled.compilations == 3
    assert scaled(np.ones(2, "float32"), np.float64(0.1)).dtype == "float64"


def test_constants_are_compiled_in_and_told_apart():
    @treadle.jit
    def shift(x, by, mode="add"):
        step = by[0] if isinstance(by, tuple) else 7 if by is True else by
        return x * step if mode == "scale" else x + step

    x = np.float32([1])
    for _ in range(2):
        assert [shift(x, by)[0] for by in (1, True, 2, (3,), (0.5,), (1.5,))] == [
            2,
            8,
            3,
            4,
            1.5,
            2.5,
        ]
        assert shift(x, 2, mode="".join(["sc", "ale"]))[0] == 2
        assert np.signbit([shift(x, by, "scale")[0] for by in ((0.0,), (-0.0,))]).tolist() == [0, 1]
    assert shift.compilations == 9


def test_functions_and_dtypes_are_constants():
    apply = treadle.jit(lambda x, function, dtype: function(x).astype(dtype))
    for _ in range(2):
        assert apply(np.float32([4]), te.sqrt, np.int8).tolist() == [2]
        assert apply(np.float32([4]), lambda x: -x, np.dtype("int16")).dtype == "int16"


def test_several_results_and_lists_of_arrays(rng):
    Pair = namedtuple("Pair", ["total", "same", "again", "count"])

    @treadle.jit
    def summed(parts, *rest):
        total = sum([*parts, *rest][1:], parts[0])
        return Pair(total, parts[0], total, te.sum(total > 0) + 0)

    for _ in range(2):
        a, b, c = normal(rng, 3, 4)
        out = np.empty_like(a)
        result = summed([a, b], c, out=(None, None, out, None))
        assert result.again is out and not np.shares_memory(result.same, a)
        for actual, expected in zip(result, (a + b + c, a, a + b + c), strict=False):
            assert_close(actual, expected)
        assert result.count == (a + b + c > 0).sum()


def test_numpys_meanings_of_division_equality_and_negative_indices():
    x = np.int32([1, 2, 2])
    formula = treadle.jit(lambda x: (x / 2, x == 2, x != x[::-1], x[-1] + x.shape[0] / 2))
    assert [each.tolist() for each in formula(x)] == [[0.5, 1, 1], [0, 1, 1], [1, 0, 1], 3.5]


def test_an_element_is_reduced_as_a_tensor_of_rank_0():
    last = treadle.jit(lambda x: (te.sum(x[-1] > 0), te.max(x[-1])))
    for x in np.float32([1, 2]), np.float32([[1, 2], [3, 4]]):
        assert last(x) == ((x[-1] > 0).sum(), x[-1].max())


def test_functions_call_each_other_and_take_te_tensors(rng):
    twice = treadle.jit(lambda x, w: axpy(1.0, rms_norm(x, w), x))
    x, w = normal(rng, 3, 5), normal(rng, 5)
    assert_close(twice(x, w), numpy_rms_norm(x, w) + x)
    assert isinstance(twice(te.placeholder((3, 5)), te.placeholder((5,))), te.Tensor)


def test_a_scan_and_hand_written_code(rng):
    @treadle.jit
    def running(x):
        state = te.placeholder(x.shape)
        first = te.compute((1, x.shape[1]), lambda _, j: x[0, j])
        rows = te.scan(first, te.compute(x.shape, lambda t, j: state[t - 1, j] + x[t, j]), state)
        corner = te.extern((1,), [x], lambda a, b: b[0].vstore([0], a[0].vload([0, 1])))
        return rows, corner

    for x in normal(rng, 5, 3), normal(rng, 4, 9)[:, ::3], normal(rng, 3, 6).T:
        rows, corner = running(x)
        assert_close(rows, x.cumsum(0))
        assert corner == x[0, 1]


def test_a_method(rng):
    class Layer:
        def __init__(self, gain):
            self.gain = gain

        @treadle.jit
        def forward(self, x):
            return x * self.gain

    x, two, three = normal(rng, 4), Layer(2), Layer(3)
    for _ in range(2):
        assert_close(two.forward(x) + three.forward(x), 5 * x)
    two.gain = 4
    assert_close(two.forward(x), 4 * x)


def test_it_can_be_copied_and_pickled():
    assert copy.deepcopy(axpy) is axpy and pickle.loads(pickle.dumps(axpy)) is axpy
    assert pickle.loads(pickle.dumps(treadle.jit(abs)))(np.int32([-2])).tolist() == [2]


def test_threads_share_a_function():
    double, wrong = treadle.jit(lambda x, by: x * by), []

    def work(seed):
        for length in np.random.default_rng(seed).integers(1, 6, 200):
            x = np.arange(length, dtype="float32")
            wrong.extend([x] * (not np.array_equal(double(x, float(seed)), x * seed)))

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(4)]
    for method in threading.Thread.start, threading.Thread.join:
        for each in threads:
            method(each)
    assert not wrong and double.compilations == 2


def peak_bytes(call):
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


VIEWS = {
    "columns": lambda a: a[:, :200],
    "transposed": lambda a: a[:200].T,
    "stepped": lambda a: a[:, ::2],
    "reversed": lambda a: a[::-1, :199:-1],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_are_read_and_written_in_place(rng, view):
    @treadle.jit
    def blur(x):
        return te.compute(x.shape, lambda i, j: te.if_then_else(j > 0, x[i, j - 1], 0) + x[i, j])

    source, whole = normal(rng, 400, 400), np.zeros((400, 400), "float32")
    x, expected = view(source), np.zeros_like(whole)
    view(expected)[:] = x + np.pad(x, [(0, 0), (1, 0)])[:, :-1]
    assert peak_bytes(lambda: blur(x, out=view(whole))) < 20_000
    np.testing.assert_array_equal(whole, expected)


@pytest.mark.slow
def test_a_growing_cache_is_never_copied(rng):
    scores = treadle.jit(lambda keys, query: keys @ query)
    cache, query = normal(rng, 4, 300, 64), normal(rng, 64)
    for n in (*range(1, 9), 300):
        assert_close(scores(cache[:, :n], query), cache[:, :n] @ query, 1e-4)
    assert peak_bytes(lambda: scores(cache[:, :250], query)) < 20_000
    assert scores.compilations == 2


def test_a_broadcast_array_and_an_odd_stride(rng):
    x = normal(rng, 6)
    packed = np.zeros((5, 6), "u1,f4")["f1"]
    packed[:] = x
    assert_close(axpy(2.0, np.broadcast_to(x, (5, 6)), packed), np.tile(3 * x, (5, 1)))


@pytest.mark.slow
def test_an_update_makes_no_copy(rng):
    @treadle.jit
    def momentum(w, velocity, grad, rate):
        return te.compute(
            w.shape, lambda i: (w[i] - rate * velocity[i], 0.5 * velocity[i] + grad[i] + w[i])
        )

    for length in 50_000, 60_001, 70_002:
        w, velocity, grad = normal(rng, 3, length)
        expected = w - 0.25 * velocity, 0.5 * velocity + grad + w
        momentum(w, velocity, grad, 0.25, out=(w, velocity[:]))
        assert_close(np.stack([w, velocity]), np.stack(expected))
    assert peak_bytes(lambda: momentum(w, velocity, grad, 0.25, out=(w, velocity))) < 20_000
    assert peak_bytes(lambda: axpy(0.5, grad, w, out=w)) < 20_000


@pytest.mark.slow
@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x.T + 0,
        lambda x: x[::-1] * x,
        lambda x: x @ x,
        lambda x: x - te.sum(x, axis=0),
        lambda x: te.exp(x) / te.sum(te.exp(x), axis=1, keepdims=True),
    ],
)
def test_an_output_may_be_any_input(rng, formula):
    function, x = treadle.jit(formula), normal(rng, 19, 19)
    expected = function(x)
    for _ in range(2):
        given = x.copy()
        np.testing.assert_array_equal(function(given, out=given), expected)


def test_outputs_may_be_swapped_or_shifted_inputs():
    swap, x = treadle.jit(lambda a, b: (a + 1, b + 1)), np.arange(8.0)
    a, b = x[:4], x[4:]
    swap(a, b, out=(b, a))
    assert x.tolist() == [5, 6, 7, 8, 1, 2, 3, 4]
    axpy(1.0, x[:-1], x[:-1], out=x[1:])
    assert x.tolist() == [5, 10, 12, 14, 16, 2, 4, 6]


def test_a_bad_index_is_an_error_on_the_fast_path_too():
    take = treadle.jit(lambda x, at: te.compute(at.shape, lambda i: x[at[i]]))
    assert take(np.arange(3.0), np.int32([2])).tolist() == [2]
    with pytest.raises(CheckError, match=r"test_calls.py.*x\[3\]"):
        take(np.arange(3.0), np.int32([3]))


x, w = np.ones((3, 5), "float32"), np.ones(5, "float32")
frozen = np.broadcast_to(w, (3, 5))


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ("missing a required argument: 'weight'", lambda: rms_norm(x)),
        ("weight of rms_norm is a list of floats", lambda: rms_norm(x, [1.0] * 5)),
        ("weight of rms_norm is a object", lambda: rms_norm(x, object())),
        ("weight of rms_norm has the dtype complex", lambda: rms_norm(x, w + 1j)),
        ("weight of rms_norm is a masked array", lambda: rms_norm(x, np.ma.masked_equal(w, 1))),
        (r"cannot trace rms_norm\(x: float32\[5\], .*unpack", lambda: rms_norm(w, w)),
        (r"weight=None.*not subscriptable", lambda: rms_norm(x, None)),
        (r"weight has the shape \(3, 5\)|weight.*takes 2", lambda: rms_norm(x, x)),
        (r"weight\[", lambda: treadle.jit(rms_norm)(x, w[:4])),
        (r"cannot broadcast .* with y \(4", lambda: axpy(1.0, w, w[:4])),
        (r"out of rms_norm must have the shape \(3, 5\)", lambda: rms_norm(x, w, out=w)),
        ("out of rms_norm is float64", lambda: rms_norm(x, w, out=np.ones((3, 5)))),
        ("out of rms_norm is read-only", lambda: rms_norm(x, w, out=frozen)),
        ("out of rms_norm must be an array", lambda: rms_norm(x, w, out=3)),
        ("1 results, but out has 2", lambda: rms_norm(x, w, out=(x, x))),
        ("write axis=1", lambda: treadle.jit(lambda x: te.sum(x, 1))(x)),
        ("must return a tensor", lambda: treadle.jit(lambda x: None)(x)),
        ("parameter called out", lambda: treadle.jit(lambda out: out)),
        ("'y', which is no parameter", lambda: treadle.jit(lambda x: x, dynamic=["y"])),
        ("dimension 2 of x", lambda: treadle.jit(lambda x: x, dynamic={"x": 2})(x)),
    ],
)
def test_a_wrong_argument_is_named(message, mistake):
    with pytest.raises(TreadleError, match=message):
        mistake()


def test_the_functions_own_exception_comes_through():
    @treadle.jit
    def strict(x):
        raise ValueError("mine")

    with pytest.raises(ValueError, match=r"^mine$"):
        strict(x)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
def test_the_printed_schedule_runs(rng, dynamic):
    function = treadle.jit(rms_norm, dynamic=dynamic)
    x, w = normal(rng, 40, 90)[:, :70], normal(rng, 70)
    names = {"rms_norm": function}
    exec(function.schedule(x, w, 0.5), names)
    out = np.empty(x.shape, "float32")
    treadle.build(names["s"], names["args"], binds=names["binds"])(x, w, out)
    assert_close(out, numpy_rms_norm(x, w, 0.5))
    assert "scale" in "".join(function.explain(x, w).stages) and function.compilations == 0


def test_the_printed_schedule_of_a_method_with_functions_and_dtypes():
    class Layer:
        @treadle.jit
        def forward(self, x, first, second, dtype):
            return second(first(x)).astype(dtype)

    names = {"self": Layer(), "second": lambda x: x + 1}
    exec(names["self"].forward.schedule(w, te.sqrt, names["second"], np.int8), names)
    treadle.build(names["s"], names["args"])(4 * w, out := np.zeros(5, "int8"))
    assert out.tolist() == [3] * 5


def test_a_wrong_out_is_named_on_the_fast_path_too():
    both, first, second = treadle.jit(lambda x: (x + 1, x + 2)), w.copy(), w.copy()
    both(w, out=(first, second))
    with pytest.raises(ArgumentError, match=r"out\[0\] of lambda is the same array as out\[1\]"):
        both(w, out=(first, first))
    second.flags.writeable = False
    with pytest.raises(ArgumentError, match=r"out\[1\] of lambda is read-only"):
        both(w, out=(first, second))
