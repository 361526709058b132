"""Large programs build, and programs beyond the stated limits are refused."""

import functools
import itertools
import operator

import numpy as np
import pytest
from support import check, line, whole

import treadle
from treadle import te
from treadle.errors import LimitError
from treadle.ir.printer import format_function
from treadle.lowering.pipeline import prepare_for_cpu


def chain(length, step, size=7):
    stages = [te.placeholder((size,), "int32", name="data")]
    for position in range(length):
        stages.append(te.compute((size,), functools.partial(step, stages[-1]), f"s{position}"))
    return te.create_schedule(stages[-1].op), stages


@pytest.mark.parametrize("placement", ["root", "inlined", "in the next", "in the last"])
def test_a_chain_of_a_thousand_stages(rng, placement):
    s, stages = chain(1000, lambda before, i: before[i] * 3 + i)
    for stage, following in itertools.pairwise(stages[1:]):
        host = following if placement == "in the next" else stages[-1]
        if placement == "inlined":
            s[stage].compute_inline()
        elif placement != "root":
            s[stage].compute_at(s[host], host.op.axis[0])
    x = expected = whole(rng, 7, dtype="int32")
    for _ in range(1000):
        expected = expected * 3 + np.arange(7, dtype="int32")
    lowered = treadle.lower(s, [stages[0], stages[-1]])
    assert "s999" in str(lowered)
    check(lowered, None, [x], expected)


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_sum_of_two_thousand_terms(rng, vectorized):
    data = te.placeholder((2010,), name="data")
    doubled = data * 2
    out = te.compute((11,), lambda i: sum(doubled[i + tap] for tap in range(2000)), name="out")
    s = te.create_schedule(out.op)
    if vectorized:
        outer, inner = s[out].split(out.op.axis[0], 8)
        s[out].vectorize(inner)
        s[doubled].compute_at(s[out], outer)
    x = whole(rng, 2010)
    check(s, [data, out], [x], np.convolve(x * 2, np.ones(2000, "float32"), "valid"))


def test_shared_parts_do_not_multiply(rng):
    """Written as a tree, this formula would have 3**40 leaves."""

    def smooth(before, i):
        left = te.if_then_else(i > 0, before[i - 1], 0)
        return left + before[i] + te.if_then_else(i < 6, before[i + 1], 0)

    s, stages = chain(40, smooth)
    for stage in stages[1:-1]:
        s[stage].compute_inline()
    x = expected = whole(rng, 7, dtype="int32")
    for _ in range(40):
        expected = np.convolve(expected, np.ones(3, "int32"), "same")
    lowered = treadle.lower(s, [stages[0], stages[-1]])
    assert len(str(lowered)) < 500_000
    check(lowered, None, [x], expected)


def test_an_expression_that_is_too_deep():
    with pytest.raises(LimitError, match=f"{line(1)}: .* 20,000"):
        functools.reduce(operator.add, [te.var("x", "float32")] * 30_000)


def test_inlining_that_explodes():
    s, stages = chain(40, lambda before, i: before[2 * i % 1009] + before[(i * i + 1) % 1009], 1009)
    for stage in stages[1:-1]:
        s[stage].compute_inline()
    with pytest.raises(LimitError, match=f"{line(-1)}: inlining s.* s39"):
        treadle.lower(s)


def test_a_long_loop_unrolls(rng):
    data = te.placeholder((1024,), name="data")
    out = data + 1
    s = te.create_schedule(out.op)
    s[out].unroll(out.op.axis[0])
    x = whole(rng, 1024)
    check(s, [data, out], [x], x + 1)


def test_partitioning_counts_what_unrolling_will_repeat():
    n = te.var("n")
    data = te.placeholder((200, n), name="data")
    out = te.compute(data.shape, lambda i, j: data[i, te.min(te.max(j - 1, 0), n - 2)], name="out")
    s = te.create_schedule(out.op)
    s[out].unroll(out.op.axis[0])
    prepared = prepare_for_cpu(treadle.lower(s)._function, 32)
    assert format_function(prepared).count("for ") == 200


def test_too_much_unrolling():
    out = te.compute((1000, 1000, 1000), lambda i, j, k: i + j + k, name="out")
    s = te.create_schedule(out.op)
    for axis in out.op.axis:
        s[out].unroll(axis)
    with pytest.raises(LimitError, match=f"{line(-1)}: unrolling i .* 100,000"):
        treadle.build(s, [out])


def test_a_very_long_vector_loop_is_a_loop(rng):
    data = te.placeholder((1_000_003,), name="data")
    out = data + 1
    s = te.create_schedule(out.op)
    s[out].vectorize(out.op.axis[0])
    x = whole(rng, 1_000_003)
    check(s, [data, out], [x], x + 1)


def test_long_and_shared_index_arithmetic():
    def cell(i):
        doubled = i
        for _ in range(28):
            doubled = doubled + doubled
        return te.if_then_else(te.all(doubled > 5, sum([i] * 2000) > 4000), table[doubled % 7], -1)

    table = te.compute((7,), lambda i: i * 10, name="table")
    out = te.compute((6,), cell, name="out")
    steps = np.arange(6, dtype="int32")
    check(te.create_schedule(out.op), [out], [], np.where(steps > 2, (steps << 28) % 7 * 10, -1))
