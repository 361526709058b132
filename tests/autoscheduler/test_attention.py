"""Attention is computed in blocks, skips what its mask rules out, and keeps its answer."""

import math

import numpy as np
import pytest
import scipy.special
from support.common import check, whole

import treadle
from autoscheduler.random_attention import compare
from treadle import oplib, te
from treadle.errors import ScheduleError
from treadle.ir.walk import declared_buffers

pytestmark = pytest.mark.slow


def attention(q, k, v, window=None):
    dots = q @ k.mT / 4

    def score(h, i, j):
        keep = (j <= i) & (i - j < window) if window else j <= i
        return te.if_then_else(keep, dots[h, i, j], -math.inf)

    return oplib.softmax(te.compute(dots.shape, score)) @ v


def numpy_attention(q, k, v, window=10**9):
    gap = np.arange(q.shape[1])[:, None] - np.arange(k.shape[1])
    scores = np.where((gap >= 0) & (gap < window), q.astype("f8") @ k.mT / 4, -np.inf)
    return scipy.special.softmax(scores, -1) @ v


@pytest.mark.parametrize("seed", [0, 1, 2, 5, 7, 11])
def test_a_random_variant_matches_the_unscheduled_program(seed):
    assert "cache_rows" in compare(seed).script()


def test_any_length_and_a_nan_that_the_mask_hides(rng):
    function = treadle.jit(attention)
    for n in 301, 97, 8, 1, 130:
        q, k, v = rng.standard_normal((3, 2, n, 16), "float32")
        np.testing.assert_allclose(function(q, k, v, 40), numpy_attention(q, k, v, 40), atol=3e-6)
    # Zero times NaN is NaN, in every row.
    v[0, -1, 3] = np.nan
    found = function(q, k, v, 40)
    assert np.isnan(found[0, :, 3]).all() and np.isnan(found).sum() == 130


def test_the_work_and_the_memory_grow_with_the_window_alone():
    """The whole square would take half a minute, and 4 GiB."""
    q = k = np.zeros((1, 1 << 15, 16), "float32")
    v = np.arange(q.size, dtype="float32").reshape(q.shape) // 16
    expected = np.maximum(v / 2, v - 3.5)
    np.testing.assert_allclose(treadle.jit(attention)(q, k, v, 8), expected, rtol=1e-6)


def test_no_pass_stores_the_scores_and_each_skips():
    q, k, v, head = (te.placeholder((2, 2000, 16)) for _ in range(4))
    args = [q, k, v, head, *te.gradient(attention(q, k, v), [q, k, v], head=head)]
    s, _ = treadle.autoschedule(args)
    sizes = [int(e.element_count) for e in declared_buffers(treadle.lower(s, args)._function.body)]
    assert max(sizes) < 2000 * 2000 / 20
    assert s.script().count("cache_rows") == 2
    copies = [each.op for each in s.stages if each.name.endswith(".rows") and each.op.reduce_axis]
    assert all(
        each.extent.variables or int(each.extent) == 16
        for e in copies
        for each in e.reduction.ranges
    )


def test_it_trains_as_pytorch_does():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    *leaves, head = (torch.randn(2, 75, 16, requires_grad=True) for _ in range(4))
    own = treadle.jit(attention)(*leaves)
    assert not any(each.shape[-2:] == (75, 75) for each in own.grad_fn.saved_tensors)
    wanted = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True)
    found, expected = (torch.autograd.grad(each, leaves, head) for each in (own, wanted))
    torch.testing.assert_close((own, found), (wanted, expected))


def test_its_printed_schedule_runs(rng):
    arrays, names = rng.standard_normal((3, 2, 50, 16), "float32"), {"attention": attention}
    exec(treadle.jit(attention).schedule(*arrays), names)
    treadle.build(names["s"], names["args"])(*arrays, out := np.empty_like(arrays[0]))
    np.testing.assert_allclose(out, numpy_attention(*arrays), atol=3e-6)
    assert "never stored whole" in str(treadle.jit(attention).explain(*arrays))


def test_a_triangular_bound_reaches_every_producer(rng):
    x = te.placeholder((40, 40))
    first = te.compute(x.shape, lambda i, j: x[i, j] + 1, "first")
    second = te.compute(x.shape, lambda i, j: first[i, j] * 2, "second")
    out = te.compute((40,), lambda i: te.sum(second[i, (k := te.reduce_axis((0, i + 1)))], axis=k))
    s = te.create_schedule(out.op)
    for each in first, second:
        s[each].compute_at(s[out], out.op.axis[0])
    values = whole(rng, 40, 40)
    check(s, [x, out], [values], np.tril(2 * (values + 1)).sum(1))
    assert str(treadle.lower(s, [x, out])).count("if j < i + 1") == 2


@pytest.mark.parametrize(
    ("dimension", "factor", "words"), [(2, 8, "no dimension 2"), (0, 0, "from 1 to 1024 rows")]
)
def test_cache_rows_names_a_wrong_argument(dimension, factor, words):
    x = te.placeholder((9, 9))
    with pytest.raises(ScheduleError, match=words):
        te.create_schedule((y := x @ x).op).cache_rows(y, dimension, factor, [])


MASKS = {
    "lengths": lambda h, i, j, lengths: j < lengths[h],
    "blocks": lambda h, i, j, _: j // 32 <= i // 32,
    "positions": lambda h, i, j, _: oplib.arange(200)[i] >= oplib.arange(200)[j],
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_that_are_skipped(name):
    q, k, v = (te.placeholder((2, 200, 16)) for _ in range(3))
    dots, lengths = q @ k.mT, te.placeholder((2,), "int32")
    scores = te.compute(
        dots.shape, lambda *at: te.if_then_else(MASKS[name](*at, lengths), dots[at], -math.inf)
    )
    s, _ = treadle.autoschedule([q, k, v, lengths, oplib.softmax(scores) @ v])
    assert (
        next(e for e in s.stages if e.name.endswith("sum.rows"))
        .op.reduction.ranges[0]
        .extent.has_loads
    )


def test_no_keys_give_an_empty_sum(rng):
    function = treadle.jit(lambda q, k, v: oplib.softmax(q @ k.mT) @ v, dynamic={"k": 0, "v": 0})
    q, k = rng.standard_normal((2, 40, 16), "float32")
    assert function(q, k, k).any() and not function(q, k[:0], k[:0]).any()


def test_scores_that_are_a_result_are_computed_once():
    x, w = te.placeholder((300, 64)), te.placeholder((200, 64))
    shifted = (z := x @ w.T) - te.max(z, axis=1, keepdims=True)
    out = shifted - te.log(te.sum(te.exp(shifted), axis=1, keepdims=True))
    assert "cache_rows" not in treadle.autoschedule([x, w, out])[0].script()
