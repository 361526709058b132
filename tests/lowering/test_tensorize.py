"""`tensorize` matches equivalent formulas, and keeps the answer at any size."""

import re

import numpy as np
import pytest
from support.common import check, line, matmul, run, whole
from support.gpu import bind, draw
from support.gpu import check as check_on_gpu

import treadle
from treadle import te, tir
from treadle.errors import ExpressionError, ScheduleError, TreadleWarning


def anywhere(*tensors, **options):
    """Buffers that accept any region."""
    return {
        t: tir.decl_buffer(
            t.shape,
            t.dtype,
            t.name,
            strides=[te.var("s") for _ in t.shape],
            offset_factor=1,
            **options,
        )
        for t in tensors
    }


def recorded(pattern, function, log, parts=("body",)):
    """An intrinsic that runs `function` in NumPy, and logs each call's part and shapes."""
    name = f"tests.{id(log)}"

    @treadle.register_func(name, override=True)
    def _(part, *arrays):
        *inputs, out = arrays
        log.append((part, *(each.shape for each in arrays)))
        new = np.zeros(out.shape) if part == "reset" else function(*(e.numpy() for e in inputs))
        out.copyfrom(new + out.numpy() if part == "update" else new)

    def code(ins, outs):
        made = [
            tir.call_packed(name, part, *([] if part == "reset" else ins), *outs)
            if part in parts
            else None
            for part in ("body", "reset", "update")
        ]
        return made[0] if parts == ("body",) else made

    binds = anywhere(*pattern.op.input_tensors, pattern)
    return te.decl_tensor_intrin(pattern.op, code, name="recorded", binds=binds)


def magnitude(size):
    x = te.placeholder((size,), "float16", name="x")
    return x, te.compute(x.shape, lambda i: tir.Select(x[i] < 0, -x[i], x[i]), name="magnitude")


@pytest.mark.slow
@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize(
    ("size", "length", "tail", "lengths"),
    [
        (256, 128, "loops", [128, 128]),
        (131, 128, "loops", [128]),
        (100, 128, "loops", []),
        (131, 128, "pad", [128, 128]),
        (100, 128, "pad", [128]),
        (131, te.var("m"), "loops", [128, 3]),
    ],
)
def test_each_kind_of_tail(rng, size, length, tail, lengths, is_symbolic):
    log, (x, y) = [], magnitude(te.var("n") if is_symbolic else size)
    s = te.create_schedule(y.op)
    intrinsic = recorded(magnitude(length)[1], np.abs, log)
    s[y].tensorize(s[y].split(y.op.axis[0], 128)[1], intrinsic, tail=tail)
    values = whole(rng, size, dtype="float16")
    check(s, [x, y], [values], np.abs(values))
    assert [call[1][0] for call in log] == lengths


def tiled_product(sizes, intrinsic, tail="loops", depth=4):
    s, args = matmul(*sizes)
    c = args[-1]
    *_, i, j = s[c].tile(*c.op.axis, 2, 3)
    if depth:
        s[c].reorder(s[c].split(c.op.reduce_axis[0], depth)[0], i, j)
    s[c].tensorize(i, intrinsic, tail=tail)
    return s, args


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "tail", "counts"),
    [
        (("body", "reset", "update"), "loops", {"reset": 4, "update": 8}),
        (("reset", "update"), "pad", {"reset": 9, "update": 27}),
        (("body", "update"), "loops", {"body": 4, "update": 4}),
        (("body", "update"), "pad", {"body": 9, "update": 18}),
    ],
)
def test_a_reduction_outside_the_tile_resets_and_updates(rng, parts, tail, counts):
    log = []
    intrinsic = recorded(matmul(2, 4, 3)[1][-1], np.matmul, log, parts)
    a, b = whole(rng, 5, 9), whole(rng, 9, 7)
    check(*tiled_product((5, 9, 7), intrinsic, tail), [a, b], a @ b)
    assert {
        part: [call[0] for call in log].count(part) for part in parts if part in counts
    } == counts
    assert len(log) == sum(counts.values())


def test_symbolic_lengths_in_three_dimensions_leave_no_tail(rng):
    log = []
    intrinsic = recorded(matmul(*map(te.var, "pqr"))[1][-1], np.matmul, log, ("reset", "update"))
    a, b = whole(rng, 5, 9), whole(rng, 9, 7)
    check(*tiled_product(map(te.var, "nkm"), intrinsic), [a, b], a @ b)
    updates = [call for call in log if call[0] == "update"]
    assert sum(np.prod(call[1]) * call[2][1] for call in updates) == 5 * 9 * 7


def test_operands_and_axes_may_come_in_another_order(rng):
    u, v = te.placeholder((3, 4), name="u"), te.placeholder((4, 2), name="v")
    r = te.reduce_axis((10, 14), name="r")
    pattern = te.compute((3, 2), lambda p, q: te.sum(u[p, r - 10] * v[r - 10, q], axis=r))
    log, a, b = [], whole(rng, 4, 4), whole(rng, 4, 6)
    check(*tiled_product((4, 4, 6), recorded(pattern, np.matmul, log), depth=0), [a, b], a @ b)
    assert len(log) == 4


def row_reduction(shape, reducer, term):
    x = te.placeholder(shape, name="x")
    k = te.reduce_axis((0, shape[1]), name="k")
    return x, te.compute(shape[:1], lambda i: reducer(term(x[i, k], x[i, 0]), axis=k), name="y")


PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda t: tir.const(1, t), "product")


def looped(pattern, reducer, term, identity):
    def code(ins, outs):
        ib = tir.ir_builder.create()
        out = ib.buffer_ptr(outs[0])
        with ib.for_range(0, 2) as i, ib.for_range(0, 4) as k:
            out[i] = reducer(out[i], term(ins[0][i, k], None))
        return None, tir.stmt_seq(*(outs[0].vstore([i], identity) for i in range(2))), ib.get()

    return te.decl_tensor_intrin(
        pattern.op, code, binds=anywhere(*pattern.op.input_tensors, pattern)
    )


def padded_rows(reducer, term, identity):
    x, y = row_reduction((5, 7), reducer, term)
    s = te.create_schedule(y.op)
    outer, i = s[y].split(y.op.axis[0], 2)
    s[y].reorder(s[y].split(y.op.reduce_axis[0], 4)[0], i)
    intrinsic = looped(row_reduction((2, 4), reducer, term)[1], reducer, term, identity)
    s[y].tensorize(i, intrinsic, tail="pad")
    bind(s[y], (outer, "threadIdx.x"))
    return s, [x, y]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reducer", "term", "identity", "expected"),
    [
        (te.max, lambda x, _: x, -np.inf, lambda x: x.max(1)),
        (te.min, lambda x, _: -x, np.inf, lambda x: (-x).min(1)),
        (te.sum, lambda x, _: te.exp(x), 0.0, lambda x: np.exp(x).sum(1)),
        (PRODUCT, lambda x, _: x, 1.0, lambda x: x.prod(1)),
    ],
    ids=["max", "min", "exp", "product"],
)
def test_padding_leaves_a_reduction_unchanged(gpu, rng, reducer, term, identity, expected):
    values = draw(rng, 5, 7) - 2
    check_on_gpu(gpu, *padded_rows(reducer, term, identity), [values], expected(values))


@pytest.mark.slow
def test_a_reduction_that_no_padding_suits_ends_in_loops_with_a_warning(rng):
    values, gpu = draw(rng, 5, 7), ("cuda", treadle.simulator())
    with pytest.warns(TreadleWarning, match="no padding makes"):
        s, args = padded_rows(te.sum, lambda x, _: x + 3.0, 0.0)
        check_on_gpu(gpu, s, args, [values], (values + 3).sum(1))


def test_zero_weights_do_not_pad_a_convolution_of_floats(rng):
    """An infinite sample times a padded zero would be NaN."""

    def convolution(size, taps):
        x, w = te.placeholder((size + taps - 1,), name="x"), te.placeholder((taps,), name="w")
        k = te.reduce_axis((0, taps), name="k")
        return x, w, te.compute((size,), lambda i: te.sum(x[i + k] * w[k], axis=k), name="y")

    x, w, y = convolution(8, 3)
    s = te.create_schedule(y.op)
    _, i = s[y].split(y.op.axis[0], 4)
    s[y].reorder(s[y].split(y.op.reduce_axis[0], 2)[0], i)
    intrinsic = recorded(convolution(4, 2)[2], np.correlate, [], ("reset", "update"))
    s[y].tensorize(i, intrinsic, tail="pad")
    samples, weights = whole(rng, 10), np.float32([1, 2, 3])
    samples[3] = np.inf
    with pytest.warns(TreadleWarning):
        check(s, [x, w, y], [samples, weights], np.correlate(samples, weights))


def test_an_init_is_applied_once(rng):
    a, b, bias = (te.placeholder(shape, name="t") for shape in [(4, 4), (4, 6), (6,)])
    k = te.reduce_axis((0, 4), name="k")
    c = te.compute((4, 6), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k, init=bias[j]))
    s, log = te.create_schedule(c.op), []
    intrinsic = recorded(matmul(2, 4, 3)[1][-1], np.matmul, log, ("body", "reset", "update"))
    s[c].tensorize(s[c].tile(*c.op.axis, 2, 3)[2], intrinsic)
    data = whole(rng, 4, 4), whole(rng, 4, 6), whole(rng, 6)
    check(s, [a, b, bias, c], data, data[0] @ data[1] + data[2])
    assert [call[0] for call in log] == ["update"] * 4


def test_free_variables_and_scalar_params_are_bound_by_the_match(rng):
    scale, shift = te.var("scale", "float32"), te.var("shift")
    piece = te.placeholder((4,), name="piece")
    pattern = te.compute((4,), lambda i: piece[i] * scale + (i + shift).astype("float32"))

    def code(ins, outs, params):
        ramp = tir.Ramp(shift, 1, 4).astype("float32x4")
        return outs[0].vstore([0], ins[0].vload([0], "float32x4") * params[0] + ramp)

    intrinsic = te.decl_tensor_intrin(
        pattern.op, code, binds=anywhere(piece, pattern), scalar_params=[scale]
    )
    x, gains = te.placeholder((10, 3), name="x"), te.placeholder((3,), name="gains")
    y = te.compute((3, 10), lambda r, c: (2 * r + c).astype("float32") + gains[r] * x[9 - c, r])
    s = te.create_schedule(y.op)
    s[y].tensorize(s[y].split(y.op.axis[1], 4)[1], intrinsic)
    assert "ramp(" in str(treadle.lower(s, [x, gains, y]))
    values, factors = whole(rng, 10, 3), whole(rng, 3)
    expected = factors[:, None] * values[::-1].T + np.add.outer(2 * np.arange(3), np.arange(10))
    check(s, [x, gains, y], [values, factors], expected.astype("float32"))


def padded_pipeline(tile_index):
    x = te.placeholder((919,), name="x")
    padded = te.compute((1024,), lambda i: tir.Select(i < 919, x[i], 0.0), name="padded")
    y = te.compute((1024,), lambda i: te.abs(padded[i]), name="y")
    s = te.create_schedule(y.op)
    cached = s.cache_read(x, "local.UB", [padded])
    tile, _ = s[y].split(y.op.axis[0], factor=128)
    for stage in (cached, padded):
        s[stage].compute_at(s[y], tile)
    own, inner = s[padded].split(padded.op.axis[0], factor=128)
    index = {"the consumer's": tile, "its own": own, "a variable": te.var("t")}[tile_index]
    piece = te.placeholder((128,), name="piece")
    filled = te.compute((128,), lambda i: tir.Select(i < 919 - index * 128, piece[i], 0.0))

    def code(ins, outs):
        ib = tir.ir_builder.create()
        with ib.for_range(0, 128, "lane") as i:
            ib.emit(outs[0].vstore([i], te.if_then_else(i < 919 - index * 128, ins[0][i], 0.0)))
        return ib.get()

    binds = anywhere(piece, scope="local") | anywhere(filled)
    s[padded].tensorize(inner, te.decl_tensor_intrin(filled.op, code, binds=binds))
    return s, [x, y]


@pytest.mark.parametrize("tile_index", ["the consumer's", "a variable"])
def test_an_intrinsic_may_depend_on_the_tile_index(rng, tile_index):
    s, args = padded_pipeline(tile_index)
    assert "for lane" in str(treadle.lower(s, args))
    values = whole(rng, 919)
    check(s, args, [values], np.pad(np.abs(values), (0, 105)))


def refusal(s, args):
    with pytest.raises(ScheduleError) as caught:
        treadle.lower(s, args)
    return str(caught.value)


def test_two_loops_of_one_name_are_told_apart():
    message = refusal(*padded_pipeline("its own"))
    assert "padded:i.outer is the loop i.outer of padded" in message
    assert "y:i.outer is the loop i.outer of y" in message


def test_a_mismatch_shows_both_formulas_and_the_part_that_differs():
    p, x = te.placeholder((4,), name="p"), te.placeholder((8,), name="x")
    pattern = te.compute((4,), lambda i: te.exp(p[i]) * 2 + 1, name="pattern")
    y = te.compute((8,), lambda i: 1 + te.exp(x[i]) * 3, name="y")
    s = te.create_schedule(y.op)
    s[y].tensorize(s[y].split(y.op.axis[0], 4)[1], recorded(pattern, None, []))
    at, message = line(-1), refusal(s, [x, y])
    assert message.startswith(at) and "where it has 2.0, the stage has 3.0" in message
    assert "exp(p[i]) * 2.0 + 1.0" in message and re.search(
        r"exp\(x\[.*\]\) \* 3\.0 \+ 1\.0", message
    )


@pytest.mark.parametrize("factor", [2, 8])
def test_a_tile_of_another_shape_is_refused(factor):
    x, y = magnitude(16)
    s = te.create_schedule(y.op)
    s[y].tensorize(s[y].split(y.op.axis[0], factor)[1], recorded(magnitude(4)[1], None, []))
    assert f"shape (4,), but the tile of i.inner has the shape ({factor},)" in refusal(s, [x, y])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"offset_factor": 1}, "asks for compact rows"),
        ({"strides": [te.var("s"), 1]}, "asks for the offset 0"),
        ({"strides": [8, 1], "offset_factor": 1}, "asks for the strides (8, 1)"),
        ({"strides": [te.var("s"), 1], "offset_factor": 4}, "a multiple of 4"),
        ({"strides": [te.var("s"), 1], "offset_factor": 1, "scope": "shared"}, "in shared memory"),
    ],
)
def test_a_region_that_breaks_the_declaration_is_refused(options, complaint):
    a, b, c = matmul(2, 4, 3)[1]
    binds = anywhere(a, c) | {b: tir.decl_buffer(b.shape, name="right", **options)}
    intrinsic = te.decl_tensor_intrin(c.op, lambda ins, outs: tir.stmt_seq(), binds=binds)
    message = refusal(*tiled_product((4, 4, 6), intrinsic, depth=0))
    assert "its buffer right" in message and complaint in message


def test_an_offset_that_only_the_call_can_tell_makes_partial_tiles(rng):
    log, piece = [], te.placeholder((4,), name="piece")
    pattern = te.compute((4,), lambda i: piece[i] + 1)
    treadle.register_func("tests.offset", log.append, override=True)

    def code(ins, outs):
        stored = outs[0].vstore([0], ins[0].vload([0], "float32x4") + 1)
        return tir.stmt_seq(tir.call_packed("tests.offset", ins[0].elem_offset), stored)

    x = te.placeholder((3, te.var("m")), name="x")
    y = te.compute(x.shape, lambda i, j: x[i, j] + 1)
    s = te.create_schedule(y.op)
    intrinsic = te.decl_tensor_intrin(pattern.op, code, default_buffer_params={"offset_factor": 4})
    s[y].tensorize(s[y].split(y.op.axis[1], 4)[1], intrinsic)
    values = whole(rng, 3, 6)
    np.testing.assert_array_equal(run(treadle.build(s, [x, y]), [values], values), values + 1)
    assert log == [0, 12]


def test_a_lone_body_cannot_go_on_with_a_reduction():
    intrinsic = recorded(matmul(2, 4, 3)[1][-1], np.matmul, [])
    assert re.search(
        r"(?s)k\.outer is outside.*reset, update", refusal(*tiled_product((4, 8, 6), intrinsic))
    )


def test_a_producer_inside_the_tile_is_refused():
    s, args = tiled_product((4, 4, 6), recorded(matmul(2, 4, 3)[1][-1], None, []), depth=0)
    s[s.cache_read(args[0], "local", [args[2]])].compute_at(s[args[2]], args[2].op.reduce_axis[0])
    assert "a.local is computed inside the loops that it replaces" in refusal(s, args)


def test_a_reset_may_not_read_the_inputs():
    pattern = matmul(2, 4, 3)[1][-1]
    with pytest.raises(ExpressionError, match="reset of tensor_intrin uses the input a"):
        te.decl_tensor_intrin(pattern.op, lambda ins, outs: [tir.call_packed("f", ins[0])] * 3)


def test_an_attached_stage_smaller_than_the_tile_is_padded(rng):
    log, (x, y) = [], magnitude(5)
    s = te.create_schedule(y.op)
    cache = s.cache_write(y, "local")
    s[cache].compute_at(s[y], s[y].split(y.op.axis[0], 8)[0])
    s[cache].tensorize(cache.op.axis[0], recorded(magnitude(8)[1], np.abs, log), tail="pad")
    values = whole(rng, 5, dtype="float16")
    check(s, [x, y], [values], np.abs(values))
    assert log == [("body", (8,), (8,))]


def test_auto_broadcast_stretches_dimensions_of_one(rng):
    x, y = (te.placeholder((te.var("n"), te.var("m")), name=name) for name in "xy")
    total = te.compute((te.var("rows"), te.var("columns")), lambda i, j: x[i, j] + y[i, j])
    s = te.create_schedule(total.op)
    s[s.cache_read(y, "local", [total])].compute_at(s[total], total.op.axis[0])
    binds = {t: tir.decl_buffer(t.shape, buffer_type="auto_broadcast") for t in (x, y, total)}
    kernel = treadle.build(s, [binds[x], y, total], binds=binds)
    for shapes in [((3, 1), (1, 5)), ((3, 5), (3, 1)), ((1, 1), (1, 5))]:
        a, b = (whole(rng, *shape) for shape in shapes)
        np.testing.assert_array_equal(run(kernel, [a, b], a + b), a + b)


def test_a_reducer_that_does_not_commute_keeps_the_order_of_its_axes():
    last = te.comm_reducer(lambda a, b: tir.Select(b != 0, b, a), lambda t: tir.const(0, t))

    def latest(shape):
        x = te.placeholder(shape, "int32", "x")
        ks = [te.reduce_axis((0, size)) for size in shape]
        return x, te.compute((1,), lambda _: last(x[ks], axis=ks), name="latest")

    x, y = latest((2, 3))
    s = te.create_schedule(y.op)
    s[y].tensorize(y.op.reduce_axis[0], recorded(latest((3, 2))[1], None, []))
    assert "reduces over (3, 2), but" in refusal(s, [x, y])


def picked_row_sums(rows, columns, length):
    table, picks = (
        te.placeholder((5, columns), name="table"),
        te.placeholder((rows,), "int32", "picks"),
    )
    k = te.reduce_axis((0, length), name="k")
    return table, picks, te.compute((rows,), lambda i: te.sum(table[picks[i], k], axis=k), name="y")


def test_a_table_is_not_taken_for_padded(rng):
    """Its rows go on past the reduction, so a whole region fits but holds real data."""
    table, picks, y = picked_row_sums(6, 8, 6)
    s, log = te.create_schedule(y.op), []
    _, i = s[y].split(y.op.axis[0], 4)
    s[y].reorder(s[y].split(y.op.reduce_axis[0], 4)[0], i)
    intrinsic = recorded(
        picked_row_sums(4, 4, 4)[2], lambda p, t: t[p].sum(1), log, ("reset", "update")
    )
    s[y].tensorize(i, intrinsic, tail="pad")
    values, chosen = whole(rng, 5, 8), rng.integers(0, 5, 6, "int32")
    with pytest.warns(TreadleWarning, match="no padding"):
        check(s, [table, picks, y], [values, chosen], values[chosen, :6].sum(1))
    assert [call[0] for call in log].count("update") == 2


def test_padding_copies_only_what_a_where_lets_through(rng):
    x, k = te.placeholder((8,), name="x"), te.reduce_axis((0, 4), name="k")
    y = te.compute(
        (8,), lambda i: te.sum(x[i + k - 2], axis=k, where=te.all(i + k >= 2, i + k < 10))
    )
    piece, at = te.placeholder((4,), name="piece"), te.var("at")
    pattern = te.compute(
        (1,), lambda _: te.sum(piece[k], axis=k, where=te.all(at + k >= 2, at + k < 10))
    )

    def code(ins, outs):
        terms = [tir.Select(te.all(at + r >= 2, at + r < 10), ins[0][r], 0.0) for r in range(4)]
        return outs[0].vstore([0], sum(terms))

    s = te.create_schedule(y.op)
    bind(s[y], (y.op.axis[0], "blockIdx.x"))
    s[y].tensorize(
        k, te.decl_tensor_intrin(pattern.op, code, binds=anywhere(piece, pattern)), "pad"
    )
    values = draw(rng, 8)
    expected = np.correlate(np.pad(values, (2, 1)), np.ones(4, "float32"))
    check_on_gpu(("cuda", treadle.simulator()), s, [x, y], [values], expected)


@pytest.mark.parametrize("tail", ["loops", "pad"])
def test_a_symbolic_length_takes_rows_whose_length_is_data(rng, tail):
    def column_sums(x, span):
        k = te.reduce_axis(span, name="k")
        return lambda j: te.sum(x[k, j], axis=k)

    x, starts = te.placeholder((20, 6), name="x"), te.placeholder((4,), "int32", "starts")
    y = te.compute((3, 6), lambda i, j: column_sums(x, (starts[i], starts[i + 1]))(j), name="y")
    rows = te.placeholder((te.var("n"), 4), name="rows")
    pattern, log = te.compute((4,), column_sums(rows, (0, rows.shape[0]))), []
    s = te.create_schedule(y.op)
    s[s.cache_read(x, "local", [y])].compute_at(s[y], y.op.axis[0])
    s[y].tensorize(s[y].split(y.op.axis[1], 4)[1], recorded(pattern, lambda a: a.sum(0), log), tail)
    values = whole(rng, 20, 6)
    expected = np.float32([values[:7].sum(0), np.zeros(6), values[7:].sum(0)])
    check(s, [x, starts, y], [values, np.int32([0, 7, 7, 20])], expected)
    assert [call[1] for call in log] == [(7, 4), (13, 4)]
