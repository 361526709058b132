"""The tuner's check of a candidate's output accepts rounding errors, and no other difference."""

import numpy as np
import pytest
from support.tuning import grid, knob, rows

from treadle import te, tir, tune
from treadle.errors import TreadleWarning
from treadle.tune import MeasureErrorNo as Error

pytestmark = pytest.mark.usefixtures("own_locks")

RIGHT, WRONG = Error.NO_ERROR, Error.WRONG_ANSWER


def verdicts(kinds, declare, inputs=None, reference=None, **runner):
    """`declare` gives the program of each kind of candidate, and the first is the reference."""
    template = tune.template("judged", lambda: declare(knob("kind", kinds)), reference=reference)
    results = grid(tune.create(template, (), inputs=inputs), number=1, repeat=1, **runner)
    return {kind: Error(result.error_no) for kind, result in zip(kinds, results, strict=True)}


def check(expected, declare, **options):
    assert verdicts(list(expected), declare, **options) == expected


def reordered(s, tensor, kind):
    k = s[tensor].op.reduce_axis[0]
    if kind == "factored":
        s.rfactor(tensor, s[tensor].split(k, 16)[1])
    elif kind == "in order":
        s[tensor].reorder(*s[tensor].split(k, 4), *s[tensor].op.axis)


def total(dtype, length, lost):
    def declare(kind):
        x = te.placeholder((2, length), dtype, "x")
        k = te.reduce_axis((0, length - int(lost * length) * (kind == "short")), "k")
        wide = "float64" if kind == "exact" else dtype
        y = te.compute((2,), lambda i: te.sum(x[i, k].astype(wide) * x[i, k], axis=k), name="y")
        z = te.compute((2,), lambda i: y[i].astype(dtype), name="z")
        reordered(s := te.create_schedule(z.op), y, kind)
        return s, [x, z]

    return declare


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "length", "lost"),
    [("float16", 1 << 16, 0.04), ("bfloat16", 1 << 16, 0.15), ("float32", 1 << 22, 0.02)],
)
def test_a_long_sum_passes_in_any_order_but_not_without_its_end(dtype, length, lost):
    expected = dict.fromkeys(["plain", "exact", "factored", "in order"], RIGHT) | {"short": WRONG}
    check(expected, total(dtype, length, lost))


@pytest.mark.slow
def test_a_sum_that_cancels_is_judged_by_the_size_of_its_terms(rng):
    def declare(kind):
        x, k = te.placeholder((4000,), name="x"), te.reduce_axis((int(kind == "short"), 4000), "k")
        y = te.compute((1,), lambda i: te.sum(x[k], axis=k), name="y")
        reordered(s := te.create_schedule(y.op), y, kind)
        return s, [x, y]

    half = rng.uniform(1, 2, 2000).astype("float32")
    expected = {"plain": RIGHT, "factored": RIGHT, "in order": RIGHT, "short": WRONG}
    check(expected, declare, inputs=[rng.permutation(np.concatenate([half, -half]))])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "formula"),
    [
        ("float16", lambda x, y: (x + 100) - (y + 100)),
        ("bfloat16", lambda x, y: (x * y * 100).astype("int32")),
        ("float16", lambda x, y: te.if_then_else(x * 3 > y, te.floor(x * y * 50), -1.0)),
        ("float32", lambda x, y: x - x.astype("float16").astype(x.dtype)),
    ],
    ids=["cancelling", "to integers", "branching", "to halves"],
)
def test_the_declared_rounding_and_a_finer_one_both_pass(dtype, formula):
    def declare(kind):
        x, y = (te.placeholder((5000,), dtype) for _ in range(2))
        wide = "float64" if kind == "exact" else dtype

        def element(i):
            other = (i + (kind == "shifted")) % 5000
            value = formula(x[other].astype(wide), y[other].astype(wide))
            return value.astype(formula(x[i], y[i]).dtype)

        z = te.compute((5000,), element)
        return te.create_schedule(z.op), [x, y, z]

    check({"plain": RIGHT, "exact": RIGHT, "shifted": WRONG}, declare)


@pytest.mark.slow
def test_bits_are_those_of_the_declared_dtype():
    def declare(kind):
        x = te.placeholder((99,), "float16")
        mask = tir.const(0x7FFF if kind == "plain" else 0x7DFF, "uint16")
        y = te.compute((99,), lambda i: tir.reinterpret("uint16", x[i] * 3) & mask)
        z = te.compute((99,), lambda i: tir.reinterpret("float16", y[i]))
        return te.create_schedule(z.op), [x, z]

    check({"plain": RIGHT, "masked": WRONG}, declare)


def argmax(values, last):
    def better(best, new):
        wins = new[1] > best[1]
        return te.if_then_else(wins, new[0], best[0]), te.if_then_else(wins, new[1], best[1])

    reducer = te.comm_reducer(better, lambda i, t: (tir.const(-1, i), te.min_value(t)))
    k = te.reduce_axis((0, last), "k")
    return te.compute(values.shape[:1], lambda i: reducer((k.var, values[i, k]), axis=k))[0]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "int32"])
def test_an_argmax_may_break_a_tie_either_way(dtype):
    def declare(kind):
        x = te.placeholder((300, 500 if dtype == "bfloat16" else 20), dtype)
        place = argmax(x, x.shape[1].value * (19 if kind == "short" else 20) // 20)
        y = te.compute((300,), lambda i: place[i])
        reordered(s := te.create_schedule(y.op), place, kind)
        return s, [x, y]

    check({"plain": RIGHT, "factored": RIGHT, "short": WRONG}, declare)


@pytest.mark.slow
def test_a_sum_that_is_rounded_to_an_integer_may_fall_either_side():
    def declare(kind):
        a, b, k = te.placeholder((200, 300)), te.placeholder((300, 200)), te.reduce_axis((0, 300))
        c = te.compute((200, 200), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))
        d = te.compute(c.shape, lambda i, j: (c[i, j] * 200).astype("int32") + (kind == "high"))
        reordered(s := te.create_schedule(d.op), c, kind)
        return s, [a, b, d]

    check({"plain": RIGHT, "factored": RIGHT, "in order": RIGHT, "high": WRONG}, declare)


@pytest.mark.slow
def test_a_scan_may_keep_its_state_in_a_wider_dtype():
    def declare(kind):
        dtype, scale = "float16" if kind == "plain" else "float32", 3 if kind == "tripled" else 1
        x, state = te.placeholder((4096,), "float16"), te.placeholder((4096,), dtype)
        first = te.compute((1,), lambda t: x[t].astype(dtype))
        running = te.scan(first, te.compute((4096,), lambda t: state[t - 1] + x[t]), state)
        y = te.compute((4096,), lambda t: (running[t] * scale).astype("float16"))
        return te.create_schedule(y.op), [x, y]

    expected = {"plain": RIGHT, "wide": RIGHT, "tripled": WRONG}
    check(expected, declare, inputs=[np.ones(4096, "float16")])


@pytest.mark.slow
def test_a_sum_by_hand_may_use_a_wider_accumulator():
    def declare(kind):
        def code(ins, outs):
            ib = tir.ir_builder.create()
            running = ib.allocate("float16" if kind == "plain" else "float32", 1)
            running[0] = tir.const(0, running.dtype)
            with ib.for_range(0, 1000 if kind == "short" else 4096) as i:
                running[0] += ib.let("term", ins[0][i])
            ib.buffer_ptr(outs[0])[0] = running[0].astype("float16")
            return ib.get()

        x = te.placeholder((4096,), "float16")
        y = te.extern((1,), [x], code)
        return te.create_schedule(y.op), [x, y]

    expected = {"plain": RIGHT, "wide": RIGHT, "short": WRONG}
    check(expected, declare, inputs=[np.ones(4096, "float16")])


@pytest.mark.slow
def test_foreign_code_gets_the_dtypes_that_it_expects():
    def declare(kind):
        def code(ins, outs):
            return tir.call_extern(
                "handle", "memcpy", outs[0].access_ptr("w"), ins[0].access_ptr("r"), size
            )

        x, size = te.placeholder((64,)), tir.const(256, "int64")
        y = te.compute((64,), lambda i: tir.call_pure_extern("float32", "cbrtf", x[i] * 3))
        copy = te.extern((64,), [y], code)
        z = te.compute((64,), lambda i: copy[i] * {"plain": 2.0, "high": 2.01}[kind])
        return te.create_schedule(z.op), [x, z]

    check({"plain": RIGHT, "high": WRONG}, declare)


@pytest.mark.slow
def test_a_reference_by_hand_that_rounds_badly_is_given_float64():
    def stepwise(inputs):
        return np.cumsum(inputs[0] * inputs[0], axis=1)[:, -1]

    expected = {"plain": RIGHT, "exact": RIGHT, "short": WRONG}
    ones = [np.ones((2, 4096), "float16")]
    check(expected, total("float16", 4096, 0.75), inputs=ones, reference=stepwise)


@pytest.mark.slow
def test_a_tolerance_of_ones_own_is_not_widened_for_sums():
    expected = {"plain": RIGHT, "exact": RIGHT, "in order": WRONG}
    check(expected, total("float32", 1 << 22, 0), rtol=1e-6)


def looking_up(entries):
    def template():
        picks, table = te.placeholder((64,), "int8", "picks"), te.placeholder((entries,), name="t")
        y = te.compute((64,), lambda i: table[picks[i]], name="y")
        s = te.create_schedule(y.op)
        s[y].split(y.op.axis[0], knob("factor", [2, 4]))
        return s, [picks, table, y]

    return template


@pytest.mark.slow
def test_random_bytes_that_pick_from_a_table_are_not_negative():
    assert [each.error_no for each in grid(tune.create(looking_up(16), ()))] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("reference", [None, lambda inputs: inputs[1].take(inputs[0], mode="clip")])
def test_inputs_that_are_no_valid_indices_are_blamed_and_tried_again(reference, tmp_path):
    def search(inputs):
        task = tune.create(
            tune.template("lookup", looking_up(3), reference=reference), (), inputs=inputs
        )
        tune.GridSearchTuner(task).tune(2, tune.measure_option(tune.LocalBuilder(600, 1)), log=log)

    log = tmp_path / "a.log"
    with pytest.warns(TreadleWarning, match=r"(?s)random values of picks, t.*inputs=.*t\["):
        search(None)
    with pytest.warns(TreadleWarning, match="the inputs that were given fail a run-time check"):
        search([np.full(64, 3), np.ones(3)])
    search({"picks": np.arange(64) % 3})
    assert [row["result"][1] for row in rows(log)] == [Error.RUNTIME_DEVICE] * 4 + [0, 0]
