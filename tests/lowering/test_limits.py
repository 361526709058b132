"""Large programs build, and programs beyond the stated limits are refused."""

import functools
import itertools
import operator
import re

import numpy as np
import pytest
from support.common import after_passes, check, line, whole

import treadle
from treadle import te, tir
from treadle.errors import LimitError
from treadle.ir.printer import format_function


def chain(length, step, size=7):
    stages = [te.placeholder((size,), "int32", name="data")]
    for position in range(length):
        stages.append(te.compute((size,), functools.partial(step, stages[-1]), f"s{position}"))
    return te.create_schedule(stages[-1].op), stages


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_inlining_that_explodes():
    s, stages = chain(40, lambda before, i: before[2 * i % 1009] + before[(i * i + 1) % 1009], 1009)
    for stage in stages[1:-1]:
        s[stage].compute_inline()
    with pytest.raises(LimitError, match=f"{line(-1)}: inlining s.* s39"):
        treadle.lower(s)


@pytest.mark.slow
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
    prepared = after_passes(s)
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


@pytest.mark.slow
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


def split_repeatedly(count, factor, size=None):
    data = te.placeholder((size or te.var("n"),), name="data")
    out = te.compute(data.shape, lambda i: data[i] + i, name="out")
    s = te.create_schedule(out.op)
    loop = out.op.axis[0]
    for _ in range(count):
        loop = s[out].split(loop, factor)[0]
    return s, [data, out]


@pytest.mark.slow
def test_a_loop_split_sixteen_times(rng):
    x = whole(rng, 70_001)
    check(*split_repeatedly(16, 2), [x], x + np.arange(70_001, dtype="float32"))


def test_too_many_loops_from_one_axis():
    with pytest.raises(LimitError, match=r"test_limits.py.* i of out is split into 49 loops.* 48"):
        treadle.lower(*split_repeatedly(48, 2))


def test_loops_of_one_iteration_do_not_count(rng):
    x = whole(rng, 9)
    check(*split_repeatedly(60, 1, 9), [x], x + np.arange(9, dtype="float32"))


def test_too_many_splits_of_one_stage():
    s, [_, out] = split_repeatedly(256, 1)
    with pytest.raises(LimitError, match=f"{line(1)}: the loops of out have been split 256 times"):
        s[out].split(s[out].leaf_iter_vars[0], 1)


def split_and_fuse(rounds, swapped):
    s, [data, out] = split_repeatedly(0, 1, 50)
    loop = out.op.axis[0]
    for step in range(rounds):
        loops = s[out].split(loop, 3 + step % 5)[:: -1 if swapped else 1]
        s[out].reorder(*loops)
        loop = s[out].fuse(*loops)
    return s, [data, out]


@pytest.mark.parametrize(("rounds", "swapped"), [(5, True), (30, False)])
def test_a_loop_split_and_fused_again_and_again(rng, rounds, swapped):
    x = whole(rng, 50)
    check(*split_and_fuse(rounds, swapped), [x], x + np.arange(50, dtype="float32"))


def test_too_many_splits_of_fused_loops():
    with pytest.raises(LimitError, match=r"test_limits.py.* out is fused and split again .* 12"):
        treadle.lower(*split_and_fuse(14, swapped=True))


def test_a_nest_that_is_too_deep():
    s, stages = chain(42, lambda before, i: before[i] + 1)
    for stage in stages[1:]:
        for _ in range(49):
            s[stage].split(s[stage].leaf_iter_vars[-1], 1)
    for stage, following in itertools.pairwise(stages[1:]):
        s[stage].compute_at(s[following], s[following].leaf_iter_vars[-1])
    with pytest.raises(LimitError, match=f"{line(-1)}: computing s1 inside s2 nests .* 2,048"):
        treadle.lower(s)


def count_pieces(kernel):
    return len(re.findall(r'^define .*@"?compute\.', kernel.get_source("ll"), re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [False, True])
def test_temporaries_outlive_the_piece_of_a_long_block_that_wrote_them(rng, parallel):
    """Most temporaries belong to one piece. The last stage reads some from every piece."""
    _, stages = chain(100, lambda before, i: (before[i] * 3 + i) * 5 - before[i], 19)
    out = te.compute((19,), lambda i: sum(each[i] for each in stages[::10]), name="out")
    s = te.create_schedule(out.op)
    outer = s[out].split(out.op.axis[0], 8)[0]
    for stage in stages[1:]:
        s[stage].compute_at(s[out], outer)
    if parallel:
        s[out].parallel(outer)
    values = [whole(rng, 19, dtype="int32")]
    for _ in range(100):
        values.append(values[-1] * 14 + np.arange(19, dtype="int32") * 5)
    assert count_pieces(check(s, [stages[0], out], values[:1], sum(values[::10]))) > 3


@pytest.mark.slow
def test_an_accumulator_crosses_the_pieces_of_an_unrolled_loop(rng):
    data = te.placeholder((3, 1200), name="data")
    k = te.reduce_axis((0, 1200), "k")
    out = te.compute((3,), lambda i: te.sum(data[i, k] * (k % 3), k), name="out")
    s = te.create_schedule(out.op)
    s[out].unroll(s[out].split(k, 600)[1])
    x = whole(rng, 3, 1200)
    expected = x @ (np.arange(1200) % 3).astype("float32")
    assert count_pieces(check(s, [data, out], [x], expected)) > 3


def test_each_piece_of_a_deep_nest_sees_the_loops_around_it(rng):
    shape = (2,) * 14
    data = te.placeholder(shape, name="data")
    out = te.compute(shape, lambda *at: data[at[::-1]] + at[0], name="out")
    x = whole(rng, *shape)
    expected = x.T + np.indices(shape, "float32")[0]
    assert count_pieces(check(te.create_schedule(out.op), [data, out], [x], expected)) > 1


def test_a_long_chain_of_choices(rng):
    """Only the outermost choice keeps the loads in bounds, and the proof forgets the middle."""

    def cell(i):
        value = data[i]
        for edge in reversed(range(100)):
            value = te.if_then_else(i < 2 * edge, data[i - edge % 2] * edge, value)
        return te.if_then_else(te.all(i > 0, i < 205), value, -1)

    data = te.placeholder((205,), name="data")
    out = te.compute((210,), cell, name="out")
    x, at = whole(rng, 205), np.arange(1, 205)
    edge = at // 2 + 1
    expected = np.full(210, -1, "float32")
    expected[at] = np.where(edge < 100, x[at - edge % 2] * edge, x[at])
    check(te.create_schedule(out.op), [data, out], [x], expected)


@pytest.mark.slow
def test_quotients_of_quotients_in_an_index(rng):
    def scrambled(at):
        return functools.reduce(lambda at, _: (at * 5 + at // 3) % 101, range(12), at)

    data = te.placeholder((101,), name="data")
    out = te.compute((101,), lambda i: data[scrambled(i)], name="out")
    s, x = te.create_schedule(out.op), whole(rng, 101)
    assert not treadle.verify(s, [data, out]).unknown
    check(s, [data, out], [x], x[scrambled(np.arange(101))])


def test_a_long_chain_of_names(rng):
    def body(ins, outs):
        ib = tir.ir_builder.create()
        x, y = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0])
        names = [ib.let("first", x[0])]
        for step in range(1, 300):
            names.append(ib.let("total", names[-1] + x[step]))
        for at, name in enumerate(names[::50]):
            y[at] = name
        return ib.get()

    data = te.placeholder((300,), name="data")
    out = te.extern((6,), [data], body, name="out")
    x = whole(rng, 300)
    check(te.create_schedule(out.op), [data, out], [x], np.cumsum(x)[::50])


@pytest.mark.slow
def test_a_long_chain_of_named_positions(rng):
    def body(ins, outs):
        ib = tir.ir_builder.create()
        x, y = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0])
        with ib.for_range(0, n) as i:
            at = 40 * n - 1 - i
            for row in range(40):
                y[row * n + i] = x[at]
                at = ib.let("at", at - n)
        return ib.get()

    n = te.var("n")
    data = te.placeholder((40, n), name="data")
    out = te.extern(data.shape, [data], body, name="out")
    x = whole(rng, 40, 7)
    check(te.create_schedule(out.op), [data, out], [x], x[::-1, ::-1])


@pytest.mark.slow
def test_clamped_stencils_attached_at_one_loop(rng):
    def blur(before, i):
        return before[te.max(i - 1, 0)] + before[i] + before[te.min(i + 1, n - 1)]

    n = te.var("n")
    s, stages = chain(5, blur, n)
    outer = s[stages[-1]].split(stages[-1].op.axis[0], 32)[0]
    for stage in stages[1:-1]:
        s[stage].compute_at(s[stages[-1]], outer)
    assert not treadle.verify(s, [stages[0], stages[-1]]).unknown
    for size in (1, 2, 33, 100):
        x = expected = whole(rng, size, dtype="int32")
        for _ in range(5):
            expected = np.convolve(np.pad(expected, 1, "edge"), np.ones(3, "int32"), "valid")
        check(s, [stages[0], stages[-1]], [x], expected)
