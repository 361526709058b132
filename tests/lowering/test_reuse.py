"""Sliding windows, folded scans, shared storage, lanes, packing and transposes, against NumPy."""

import numpy as np
import pytest
from support.common import after_passes, check, matmul, whole

import treadle
from treadle import te
from treadle.errors import ScheduleError
from treadle.ir.walk import declared_buffers


def counted(name):
    """A function of a formula that leaves its value alone, and a list that counts its calls."""
    calls = []
    treadle.register_func(name, lambda x: calls.append(x) or x, override=True)
    return lambda x: treadle.tir.call_packed(name, x.astype("int32")).astype("float32"), calls


def stencils(rows, columns, first=lambda x: x):
    x = te.placeholder((rows + 5, columns + 1), name="x")
    a = te.compute((rows + 5, columns + 1), lambda i, j: first(x[i, j]) * 2, name="a")
    k = te.reduce_axis((0, 4))
    b = te.compute((rows + 2, columns + 1), lambda i, j: te.sum(a[i + k, j], axis=k), name="b")
    c = te.compute((rows, columns), lambda i, j: b[i, j] - b[i + 2, j + 1], name="c")
    return x, a, b, c


def numpy_stencils(x):
    b = 2 * sum(x[at : len(x) - 3 + at] for at in range(4))
    return b[:-2, :-1] - b[2:, 1:]


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 2, 3])
@pytest.mark.parametrize("strip", [5, 100])
def test_sliding_windows_keep_the_answer(rng, step, strip):
    x, a, b, c = stencils(23, 19)
    s = te.create_schedule(c.op)
    strips, row = s[c].split(c.op.axis[0], strip * step)
    rows, _ = s[c].split(row, step)
    s[c].parallel(strips)
    for each in a, b:
        s[each].compute_at(s[c], rows)
        s[each].vectorize(each.op.axis[1])
    s[a].store_at(s[c], strips)
    s[b].rolling_buffer()
    data = whole(rng, 28, 20)
    check(s, [x, c], [data], numpy_stencils(data))
    exec(s.script(), names := {"c": c})
    assert str(treadle.lower(names["s"], [x, c])) == str(treadle.lower(s, [x, c]))


def test_a_sliding_window_computes_each_element_once(rng):
    count, calls = counted("test_reuse.window")
    x, a, b, c = stencils(9, 3, count)
    s = te.create_schedule(c.op)
    for each in a, b:
        s[each].compute_at(s[c], c.op.axis[0])
        s[each].rolling_buffer()
    data = whole(rng, 14, 4)
    check(s, [x, c], [data], numpy_stencils(data))
    assert len(calls) == data.size


def test_storage_cannot_be_inside_the_computation():
    x, _, b, c = stencils(9, 3)
    s = te.create_schedule(c.op)
    s[b].compute_at(s[c], c.op.axis[0])
    s[b].store_at(s[c], c.op.axis[1])
    with pytest.raises(ScheduleError, match="inside the loop"):
        treadle.lower(s, [x, c])
    with pytest.raises(ScheduleError, match="c is an output"):
        s[c].rolling_buffer()


@pytest.mark.parametrize(("reads", "kept"), [((1,), 3), ((1, 4), 4), ((1, 200), 200)])
def test_a_scan_keeps_the_rows_that_are_read(rng, reads, kept):
    x, state = te.placeholder((200, 5), name="x"), te.placeholder((200, 5))
    first = te.compute((2, 5), lambda t, j: x[t, j])
    step = te.compute((200, 5), lambda t, j: state[t - 1, j] - state[t - 2, j] + x[t, j])
    rows = te.scan(first, step, state, name="rows")
    last = te.compute((5,), lambda j: sum(rows[200 - each, j] for each in reads))
    s, data = te.create_schedule(last.op), whole(rng, 200, 5)
    expected = data.copy()
    for t in range(2, 200):
        expected[t] += expected[t - 1] - expected[t - 2]
    check(s, [x, last], [data], sum(expected[-each] for each in reads))
    (buffer,) = declared_buffers(after_passes(s, [x, last]).body)
    assert int(buffer.shape[0]) == kept


def test_a_chain_of_temporaries_takes_two_buffers(rng):
    x = y = te.placeholder((3000,), name="x")
    for at in range(1, 7):
        y = te.compute((3000 - at,), lambda i, y=y: y[i + 1] - y[i])
    s, data = te.create_schedule(y.op), whole(rng, 3000)
    check(s, [x, y], [data], np.diff(data, 6))
    assert len(declared_buffers(after_passes(s, [x, y]).body)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 6, 32])
@pytest.mark.parametrize("length", [5, 203, 9001, te.var("n")])
def test_a_reduction_in_lanes(rng, length, lanes):
    x, k = te.placeholder((7, length), name="x"), te.reduce_axis((1, length))
    total = te.compute((7,), lambda i: te.sum(x[i, k], axis=k, where=k % 5 > 0, init=3.0))
    top = te.compute((7,), lambda i: te.argmax(x[i, k], axis=k))
    s = te.create_schedule([total.op, top.op])
    for each in total, top:
        _, row = s[each].split(each.op.axis[0], 2)
        strips, _ = s[each].vectorize_reduction(k, lanes)
        s[each].reorder(strips, row)
        s[each].unroll(row)
    data = whole(rng, 7, length if isinstance(length, int) else 4500)
    sums = np.where(np.arange(data.shape[1]) % 5, data, 0).sum(1) + 3
    check(s, [x, total, top], [data], sums, data[:, 1:].argmax(1).astype("int32") + 1)


def test_a_long_sum_in_lanes_is_as_accurate_as_numpys(rng):
    data = rng.random(3_000_001, "float32")
    x = te.placeholder(data.shape)
    total = te.sum(x)
    s, out = te.create_schedule(total.op), np.empty((), "float32")
    s[total].vectorize_reduction(total.op.reduce_axis[0], 8)
    treadle.build(s, [x, total])(data, out)
    assert abs(out / data.sum(dtype="float64") - 1) < 1e-7


def test_lanes_need_a_reducer_that_allows_any_order():
    x, k = te.placeholder((9,)), te.reduce_axis((0, 9))
    last = te.compute((2,), lambda i: te.comm_reducer(lambda a, b: b, lambda t: 0)(x[k], axis=k))
    s = te.create_schedule(last.op)
    with pytest.raises(ScheduleError, match="cannot be reduced in lanes: the reducer"):
        s[last].vectorize_reduction(k)
    with pytest.raises(ScheduleError, match="not a reduction loop"):
        s[last].vectorize_reduction(last.op.axis[0])


@pytest.mark.slow
@pytest.mark.parametrize("symbolic", [False, True])
def test_padded_tiles_and_a_packed_operand(rng, symbolic):
    s, (a, b, c) = matmul(*(map(te.var, "mkn") if symbolic else (13, 7, 21)))
    _band, row = s[c].split(c.op.axis[0], 4)
    panel, lane = s[c].split(c.op.axis[1], 8)
    tiles = s.cache_write(c, "local", padded=True)
    _band, row, panel, lane = s[tiles].op.axis
    (k,) = s[tiles].op.reduce_axis
    packed = s.pack(tiles, [panel, k, lane])
    s[tiles].reorder(panel, k, row, lane)
    s[tiles].unroll(row)
    s[tiles].vectorize(lane)
    assert symbolic or [int(n) for n in packed.shape] == [3, 7, 8]
    x, y = whole(rng, 13, 7), whole(rng, 7, 21)
    check(s, [a, b, c], [x, y], x @ y)
    exec(s.script(), names := {"c": c})
    assert str(treadle.lower(names["s"], [a, b, c])) == str(treadle.lower(s, [a, b, c]))


def test_pack_needs_an_operand_of_those_axes():
    s, (_, _, c) = matmul(4, 5, 6)
    with pytest.raises(ScheduleError, match="no operand of c uses only the axes"):
        s.pack(c, [c.op.axis[1]])
    with pytest.raises(ScheduleError, match="distinct axes of c"):
        s.pack(c, [c.op.axis[1], c.op.axis[1]])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_a_tile_is_transposed_in_registers(rng, dtype):
    x = te.placeholder((21, 35), dtype, name="x")
    y = x.T
    s = te.create_schedule(y.op)
    *_, row, lane = s[y].tile(*y.op.axis, 8, 8)
    s[y].unroll(row)
    s[y].vectorize(lane)
    data = whole(rng, 21, 35, dtype=dtype)
    check(s, [x, y], [data], data.T)
    assert "column(" in treadle.ir.printer.format_function(after_passes(s, [x, y]))


@pytest.mark.parametrize(
    "index", [lambda i: i // 2, lambda i: 3 * i + 1, lambda i: 90 - 2 * i + i % 2]
)
def test_nearby_lanes_are_shuffled(rng, index):
    x = te.placeholder((97,), name="x")
    y = te.compute((32,), lambda i: x[index(i)])
    s = te.create_schedule(y.op)
    s[y].vectorize(y.op.axis[0])
    data = whole(rng, 97)
    assert "gather" not in check(s, [x, y], [data], data[index(np.arange(32))]).get_source()
