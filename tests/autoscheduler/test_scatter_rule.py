"""The automatic schedule of a scatter, against NumPy."""

import numpy as np
import pytest
from support.common import check, poisoned, run, whole

import treadle
from treadle import te
from treadle.errors import CheckError

TARGET = "llvm -num-cores=4"


def reasons(schedule):
    return "\n".join(reason for _, reason in schedule.reasons)


def rows(terms, count, width):
    at, m = te.placeholder((terms,), "int32", "at"), te.placeholder((terms, width), name="m")
    y = te.scatter((count, width), m.shape, lambda e, j: ((at[e], j), m[e, j] * 2), name="y")
    return [at, m, y]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("terms", "count", "width", "reason"),
    [
        (50, 7, 5, "too little work"),
        (40_000, 10, 9, "private copy"),
        (300, 300, 1100, "which it keeps"),
        (5000, 3001, 67, "scans the indices"),
        (40_000, 9000, 1, "longer on its indices"),
    ],
)
def test_the_form_follows_from_the_sizes(terms, count, width, reason):
    s, args = treadle.autoschedule(rows(terms, count, width), TARGET)
    assert reason in reasons(s)
    rng = np.random.default_rng(0)
    at, m = rng.integers(0, count, terms, "int32"), whole(rng, terms, width)
    expected = np.zeros((count, width), "float32")
    np.add.at(expected, at, 2 * m)
    kernel = check(s, args, [at, m], expected)
    at[-1] = count
    with pytest.raises(CheckError, match=f"y would be written at the index {count}"):
        run(kernel, [at, m], expected)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "width"), [(10, 9), (3001, 67), (3001, 1)])
def test_the_bits_do_not_depend_on_the_cores(count, width):
    rng = np.random.default_rng(1)
    inputs = rng.integers(0, 10, 30_000, "int32"), rng.standard_normal((30_000, width), "float32")
    results = [
        run(treadle.build(*treadle.autoschedule(rows(30_000, count, width), target)), inputs, like)
        for like in [np.zeros((count, width), "float32")]
        for target in ("llvm -num-cores=1", "llvm -num-cores=3")
    ]
    np.testing.assert_array_equal(*results)


@treadle.jit
def histogram(image):
    return te.scatter((256,), image.shape, lambda *i: (image[i], 1))


@pytest.mark.parametrize("shape", [(0,), (300_001,), (3, 200, 301), (400, 500)])
def test_a_histogram(shape):
    image = np.random.default_rng(2).integers(0, 256, shape, "uint8")
    np.testing.assert_array_equal(histogram(image), np.bincount(image.ravel(), minlength=256))


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 2])
def test_a_float32_histogram_keeps_counting(width):
    @treadle.jit
    def count(x):
        return te.scatter((3, width), (x.shape[0], width), lambda i, j: ((x[i], j), 1.0))

    assert count(np.ones(2**25, "uint8")).tolist() == [[0] * width, [2**25] * width, [0] * width]


@pytest.mark.slow
def test_a_step_of_k_means():
    @treadle.jit
    def step(x, centres):
        (n, d), k = x.shape, centres.shape[0]
        c, f = te.reduce_axis((0, k)), te.reduce_axis((0, d))
        near = te.compute((n,), lambda i: te.argmin(te.sum((x[i, f] - centres[c, f]) ** 2, f), c))
        sums = te.scatter((k, d), x.shape, lambda i, j: ((near[i], j), x[i, j]))
        counts = te.scatter((k,), (n,), lambda i: (near[i], 1))
        return te.compute((k, d), lambda i, j: sums[i, j] / counts[i])

    x = whole(np.random.default_rng(3), 30_000, 3)
    near = ((x[:, None] - x[:5]) ** 2).sum(2).argmin(1)
    expected = [x[near == c].mean(0, "float64") for c in range(5)]
    np.testing.assert_allclose(step(x, x[:5].copy()), expected, rtol=1e-6)


def test_a_batch_of_maxima_written_by_hand_feeds_a_product():
    @treadle.jit
    def pooled(at, v, w):
        k = te.reduce_axis((0, v.shape[1]))
        best = te.compute(
            (v.shape[0], 64), lambda b, i: te.max(v[b, k], axis=k, where=at[b, k] == i)
        )
        return te.max(best, 0.0) @ w

    rng = np.random.default_rng(4)
    at, v, w = rng.integers(0, 70, (48, 900)), whole(rng, 48, 900), whole(rng, 64, 32)
    best = np.zeros((48, 70), "float32")
    np.maximum.at(best, (np.arange(48)[:, None], at), v)
    np.testing.assert_array_equal(pooled(at, v, w), best[:, :64] @ w)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "reason"), [(5, "copies"), (700, "atomically")])
def test_on_a_gpu(gpu, count, reason):
    target, device = gpu
    s, args = treadle.autoschedule(rows(1001, count, 3), target)
    assert reason in reasons(s)
    rng = np.random.default_rng(5)
    at, m = rng.integers(0, count, 1001, "int32"), whole(rng, 1001, 3)
    expected = np.zeros((count, 3), "float32")
    np.add.at(expected, at, 2 * m)
    arrays = [treadle.nd.array(each, device) for each in (at, m, poisoned(expected))]
    treadle.build(s, args, target)(*arrays)
    np.testing.assert_array_equal(arrays[-1].numpy(), expected)
