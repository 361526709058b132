"""The verifier's verdicts, its witnesses, and the checks that it leaves for the call."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
from support.common import check, line, matmul, poisoned, sparse_product, whole
from support.gpu import bind, fetch_together, spread
from support.handwritten import function_of, launched, run_on

import treadle
from treadle import te, tir
from treadle.errors import ArgumentError, VerificationError
from treadle.proof import solver


def plain(*args):
    return te.create_schedule(args[-1].op), list(args)


def verdicts(report, kind=None):
    return {str(each.verdict) for each in report.obligations if kind in (None, each.kind)}


def by_hand(write, **shapes):
    """`write` gets a builder and a pointer for each float32 buffer."""
    params = [tir.decl_buffer(shape, "float32", name) for name, shape in shapes.items()]
    ib = tir.ir_builder.create()
    write(ib, *map(ib.buffer_ptr, params))
    return function_of(ib, params)


def on_threads(write, threads, blocks=1, **shapes):
    params = [tir.decl_buffer(shape, "float32", name) for name, shape in shapes.items()]
    ib, block, thread = launched(blockIdx_x=blocks, threadIdx_x=threads)
    write(ib, block, thread, *map(ib.buffer_ptr, params))
    return function_of(ib, params)


# Bounds


def test_a_read_that_is_always_past_the_end_is_refused():
    data = te.placeholder((10,), name="data")
    weights = te.compute((4,), lambda i: data[i] * 2, name="weights")
    tap = te.reduce_axis((0, 10), name="tap")
    out, place = te.compute((1,), lambda _: te.sum(weights[tap], axis=tap), name="out"), line()
    with pytest.raises(VerificationError) as caught:
        treadle.build(*plain(data, out))
    for words in (place, "weights[tap]", "tap = 4", "[4]", "(4,)", "verify=False"):
        assert words in str(caught.value)


@pytest.mark.parametrize("factor", [None, 3, 16])
def test_a_witness_is_a_run_that_really_fails(factor):
    n = te.var("n")
    x = te.placeholder((n, 5), name="x")
    y = te.compute((n, 5), lambda i, j: x[i + 1, j], name="y")
    s, args = plain(x, y)
    if factor:
        s[y].split(y.op.axis[0], factor)
    (refuted,) = treadle.verify(treadle.lower(s, args)).refuted
    witness = refuted.witness
    row = (
        witness.loops["i.outer"] * factor + witness.loops["i.inner"]
        if factor
        else witness.loops["i"]
    )
    assert 0 <= row < witness.sizes["n"] <= row + 1
    assert witness.index == (row + 1, witness.loops["j"])
    assert witness.shape == (witness.sizes["n"], 5)


def test_an_index_into_the_next_row_is_out_of_bounds():
    x = te.placeholder((4, 4), name="x")
    y = te.compute((3, 4), lambda i, j: x[i, j + 1], name="y")
    assert treadle.verify(*plain(x, y)).refuted[0].witness.index == (0, 4)


INDICES = {
    "scaled": (lambda i: 3 * i - 2, lambda i: 3 * i - 2),
    "divided": (lambda i: (i - 2) // 3 + 1, lambda i: (i - 2) // 3 + 1),
    "wrapped": (lambda i: (i - 7) % 5, lambda i: (i - 7) % 5),
    "negative divisor": (lambda i: i // -2 + 4, lambda i: i // -2 + 4),
    "zero divisor": (lambda i: i // 0 + i % 0, lambda i: 0),
    "truncated": (lambda i: te.truncmod(i - 4, 3) + 2, lambda i: int(np.fmod(i - 4, 3)) + 2),
    "clamped": (lambda i: te.min(te.max(i - 1, 0), 5), lambda i: min(max(i - 1, 0), 5)),
    "mirrored": (lambda i: te.abs(i - 4), lambda i: abs(i - 4)),
    "chosen": (lambda i: tir.Select(i % 2 == 0, i, 7 - i), lambda i: 7 - i if i % 2 else i),
    "shifted": (lambda i: (i << 1 >> 2) + (i & 3), lambda i: (i << 1 >> 2) + (i & 3)),
    "narrow": (lambda i: (i * 50).astype("uint8") // 40, lambda i: i * 50 % 256 // 40),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", INDICES)
def test_verdicts_agree_with_enumeration(name):
    index, answer = INDICES[name]
    for count, size, first in itertools.product((1, 5, 9), (3, 6, 8), (0, 1)):
        x = te.placeholder((size,), name="x")
        y = te.compute((count,), lambda i: te.if_then_else(i >= first, x[index(i)], 0.0))  # noqa: B023
        is_safe = all(0 <= answer(i) < size for i in range(first, count))
        report = treadle.verify(*plain(x, y))
        assert not report.unknown and bool(report.refuted) != is_safe, (count, size, first)


def test_verify_false_builds_what_is_refuted(rng):
    x = te.placeholder((4, 4), name="x")
    y = te.compute((3, 4), lambda i, j: x[i, j + 1], name="y")
    values, result = whole(rng, 4, 4), np.zeros((3, 4), "float32")
    treadle.build(*plain(x, y), verify=False)(values, result)
    np.testing.assert_array_equal(result.ravel(), values.ravel()[1:13])


# Sizes


def prefix():
    m, n = te.var("m"), te.var("n")
    x = te.placeholder((m,), name="x")
    return plain(x, te.compute((n,), lambda i: x[i] * 2, name="y"))


def test_what_fails_for_some_sizes_is_checked_at_the_call(rng):
    report = treadle.verify(*prefix())
    assert report.checks == ["m >= n"] and verdicts(report) == {"proved"}
    kernel = treadle.build(*prefix())
    for m, n in itertools.product(range(4), repeat=2):
        values, result = whole(rng, m), np.full(n, 91, "float32")
        if m >= n:
            kernel(values, result)
            np.testing.assert_array_equal(result, values[:n] * 2)
        else:
            with pytest.raises(ArgumentError, match=rf"m >= n, but m is {m} and n is {n}.*x\[i\]"):
                kernel(values, result)
            assert (result == 91).all()


def test_a_gpu_checks_sizes_before_it_launches(gpu, rng):
    s, args = prefix()
    spread(s[args[1]], args[1].op.axis[0], 8)
    kernel, values = treadle.build(s, args, gpu[0]), whole(rng, 11)
    assert (run_on(gpu[1], kernel, values, poisoned(values[:9]))[1] == values[:9] * 2).all()
    with pytest.raises(ArgumentError, match="m is 11 and n is 12"):
        run_on(gpu[1], kernel, values, np.zeros(12, "float32"))


def test_a_check_refuses_exactly_the_sizes_that_fail(rng):
    m, n, shift = te.var("m"), te.var("n"), te.var("shift")
    x = te.placeholder((m,), name="x")
    y = te.compute((n,), lambda i: te.if_then_else(i % 3 == 1, x[i // 2 + shift], 0.0), name="y")
    s = te.create_schedule(y.op)
    s[y].vectorize(s[y].split(y.op.axis[0], 4)[1])
    kernel = treadle.build(s, [x, y, shift])
    for size, count, by in itertools.product(range(6), range(10), range(-2, 3)):
        arguments = whole(rng, size), np.zeros(count, "float32"), by
        if all(0 <= i // 2 + by < size for i in range(1, count, 3)):
            kernel(*arguments)
        else:
            with pytest.raises(ArgumentError, match="out of bounds"):
                kernel(*arguments)


def test_a_product_of_sizes_is_checked_too(rng):
    m, n, count = te.var("m"), te.var("n"), te.var("count")
    like, x = te.placeholder((m, n), name="like"), te.placeholder((count,), name="x")
    y = te.compute((m * n,), lambda i: x[i], name="y")
    kernel = treadle.build(*plain(like, x, y))
    kernel(whole(rng, 2, 3), whole(rng, 6), whole(rng, 6))
    with pytest.raises(ArgumentError, match="count is 5"):
        kernel(whole(rng, 2, 3), whole(rng, 5), whole(rng, 6))


def test_a_fault_that_only_long_arrays_reach_does_not_stop_the_build(rng):
    n = te.var("n")
    x = te.placeholder((n,), name="x")
    s, args = plain(x, te.compute((n,), lambda i: te.if_then_else(i < 100, x[i], x[i + 1])))
    assert treadle.verify(s, args).checks == ["n <= 100"]
    check(s, args, [values := whole(rng, 100)], values)


# What is unknown


def test_a_loaded_index_is_an_assumption_in_the_users_terms():
    matrix = scipy.sparse.random(253, 253, 0.02, "csr", "float32", random_state=3)
    report = treadle.verify(*sparse_product(matrix, 8))
    assert not report.refuted and all(each.depends_on_data for each in report.unknown)
    assert "columns[...] lies in 0..252" in report.assumptions
    assert "columns[...] lies in 0..252" in str(report)


def test_a_clamped_or_guarded_loaded_index_is_proved():
    n = te.var("n")
    x, picks = te.placeholder((7,), name="x"), te.placeholder((n,), "int32", name="picks")
    copy = te.compute((n,), lambda i: picks[i] + 1, name="copy")

    def gather(i):
        is_inside = te.all(copy[i] >= 0, copy[i] < 7)
        return te.if_then_else(is_inside, x[copy[i]], x[te.min(te.max(picks[i], 0), 6)])

    assert verdicts(treadle.verify(*plain(x, picks, te.compute((n,), gather)))) == {"proved"}


def test_a_guard_says_nothing_once_its_memory_has_changed():
    x, slot = tir.decl_buffer((4,), "float32", "x"), tir.decl_buffer((2,), "int32", "slot")
    for changes in (False, True):
        ib = tir.ir_builder.create()
        values, at = ib.buffer_ptr(x), ib.buffer_ptr(slot)
        at[1] = 0
        with ib.if_scope(te.all(at[0] >= 0, at[0] < 4)), ib.for_range(0, 2):
            values[at[0]] = 1.0
            if changes:
                at[0] = at[0] + 4
        assert bool(treadle.verify(function_of(ib, [x, slot])).unknown) == changes


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, i: te.if_then_else(x[i] > 0, x[i + 9], 0.0),
        lambda x, i: x[i * i],
        lambda x, i: x[i ^ 12],
    ],
)
def test_an_inexact_model_refutes_nothing(formula):
    x = te.placeholder((9,), name="x")
    s, args = plain(x, te.compute((9,), lambda i: formula(x, i)))
    report = treadle.verify(s, args)
    assert report.unknown and not report.refuted and "unknown" in str(report)
    treadle.build(s, args)


def test_symbolic_splits_and_fusions_are_proved():
    s, args = matmul(te.var("m"), te.var("k"), te.var("n"))
    c = args[-1]
    total = s.cache_write(c, "global")
    s[total].parallel(s[total].fuse(*s[total].op.axis))
    s[c].parallel(s[c].split(c.op.axis[0], nparts=5)[0])
    report = treadle.verify(s, args)
    assert verdicts(report) == {"proved"} and not report.checks
    assert {each.kind for each in report.obligations} == {"bounds", "races", "initialisation"}


def test_a_spent_budget_gives_unknown(monkeypatch):
    monkeypatch.setattr(solver, "ISL_OPERATIONS", 5)
    report = treadle.verify(*prefix())
    assert not report.checks and ["too long" in each.reason for each in report.unknown] == [True]


@pytest.mark.slow
def test_a_plain_kernel_needs_no_isl():
    script = (
        "import sys, treadle\nfrom treadle import te\nx = te.placeholder((te.var('n'),))\n"
        "y = te.compute(x.shape, lambda i: x[i] + 1)\n"
        "assert treadle.verify(te.create_schedule(y.op)).proved\nprint('islpy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


# Hand-written code


@pytest.mark.parametrize(("extra", "expected"), [(0, {"proved"}), (1, {"proved", "refuted"})])
def test_a_flat_index_is_held_to_the_whole_buffer(extra, expected):
    def write(ib, x, y):
        with ib.for_range(0, 12) as i:
            y[i] = x[i + extra]

    assert verdicts(treadle.verify(by_hand(write, x=(3, 4), y=(4, 3)))) == expected


def test_a_flat_index_with_symbolic_sizes_is_proved():
    m, n = te.var("m"), te.var("n")

    def write(ib, x, y):
        with ib.for_range(0, m, kind="parallel") as i, ib.for_range(0, n) as j:
            y[i * n + j] = x[j * m + i]

    assert verdicts(treadle.verify(by_hand(write, x=(n, m), y=(m, n)))) == {"proved"}


@pytest.mark.parametrize(("start", "is_safe"), [(4, True), (5, False)])
def test_every_lane_of_a_vector_counts(start, is_safe):
    x, y = tir.decl_buffer((8,), "float32", "x"), tir.decl_buffer((4,), "float32", "y")
    function = tir.PrimFunc([x, y], y.vstore([0], x.vload([start], "float32x4")))
    assert bool(treadle.verify(function).refuted) != is_safe


def test_a_pointer_given_to_a_call_is_unknown():
    x = te.placeholder((8,), name="x")
    y = te.extern((8,), [x], lambda i, o: tir.call_packed("fill", i[0], o[0]), name="y")
    report = treadle.verify(*plain(x, te.compute((8,), lambda i: y[i], name="z")))
    assert not report.refuted and verdicts(report, "initialisation") == {"unknown"}
    assert "fill is given a pointer into y" in str(report)


@pytest.mark.parametrize("size", [64, 70])
@pytest.mark.parametrize("tail", ["loops", "pad"])
def test_a_tensorized_call_touches_what_its_pattern_does(size, tail):
    piece = te.placeholder((32,), name="piece")
    pattern = te.compute((16,), lambda i: piece[2 * i] * 2, name="pattern")
    intrinsic = te.decl_tensor_intrin(
        pattern.op,
        lambda i, o: tir.call_extern("int32", "twice", i[0].access_ptr("r"), o[0].access_ptr("w")),
        default_buffer_params={"offset_factor": 1, "data_alignment": 4},
    )
    x = te.placeholder((2 * size,), name="x")
    first = te.compute(x.shape, lambda i: x[i] + 1, name="first")
    doubled = te.compute((size,), lambda i: first[2 * i] * 2, name="doubled")
    s, args = plain(x, te.compute((size,), lambda i: doubled[size - 1 - i], name="y"))
    outer, inner = s[doubled].split(doubled.op.axis[0], 16)
    s[doubled].parallel(outer)
    s[doubled].tensorize(inner, intrinsic, tail=tail)
    report = treadle.verify(s, args)
    assert verdicts(report) == {"proved"}, report
    assert any("store to doubled by twice" in each.claim for each in report.obligations)


# Initialisation


@pytest.mark.parametrize(("stop", "back", "is_safe"), [(8, 1, True), (8, 2, False), (7, 1, False)])
def test_a_temporary_is_written_before_it_is_read(stop, back, is_safe):
    def write(ib, x, y):
        sums = ib.allocate("float32", 8, name="sums")
        sums[0] = x[0]
        with ib.for_range(back, stop) as i:
            sums[i] = sums[i - back] + x[i]
        y[0] = sums[7]

    report = treadle.verify(by_hand(write, x=(8,), y=(1,)))
    assert not report.unknown and bool(report.refuted) != is_safe
    if not is_safe:
        assert report.refuted[0].witness.index == ((1,) if back == 2 else (7,))


def test_a_temporary_does_not_outlive_its_iteration():
    def write(ib, y):
        with ib.for_range(0, 3, name="i") as i:
            last = ib.allocate("float32", 1, name="last")
            with ib.if_scope(i > 0):
                y[i] = last[0]
            last[0] = 1.0

    with pytest.raises(VerificationError, match=r"last\[0\].*before anything is stored.*i = 1"):
        treadle.build(by_hand(write, y=(3,)))


# Races


@pytest.mark.parametrize(
    ("place", "value", "expected"),
    [
        (lambda i: i, lambda x, y, i: y[i] + x[i], "proved"),
        (lambda i: i // 2, lambda x, y, i: te.exp(x[i // 2]) + 1, "proved"),
        (lambda i: 0, lambda x, y, i: 1.0, "proved"),
        (lambda i: i % 3, lambda x, y, i: (i % 3).astype("float32"), "proved"),
        (lambda i: 2 * (i // 2), lambda x, y, i: y[1], "proved"),
        (lambda i: i // 2, lambda x, y, i: x[i] * 2, "refuted"),
        (lambda i: 0, lambda x, y, i: i.astype("float32"), "refuted"),
        (lambda i: 0, lambda x, y, i: y[0] + 1, "refuted"),
        (lambda i: i, lambda x, y, i: y[(i + 1) % 8], "refuted"),
        (lambda i: te.min(i, 7 - i), lambda x, y, i: x[i] + x[7 - i], "unknown"),
        (lambda i: i * i % 7, lambda x, y, i: x[i], "unknown"),
    ],
)
@pytest.mark.parametrize("where", ["cpu", "threads", "blocks"])
def test_races(place, value, expected, where):
    def store(x, y, i):
        y[place(i)] = value(x, y, i)

    def in_parallel(ib, x, y):
        with ib.for_range(0, 8, kind="parallel") as i:
            store(x, y, i)

    def in_a_kernel(ib, block, thread, x, y):
        store(x, y, block + thread)

    shapes = {"x": (8,), "y": (8,)}
    threads, blocks = (8, 1) if where == "threads" else (1, 8)
    function = (
        by_hand(in_parallel, **shapes)
        if where == "cpu"
        else on_threads(in_a_kernel, threads, blocks, **shapes)
    )
    report = treadle.verify(function)
    assert verdicts(report, "races") == {expected}
    for witness in (each.witness for each in report.refuted):
        assert witness.loops != witness.other_loops


@pytest.mark.parametrize(("also_reads", "expected"), [(False, "proved"), (True, "refuted")])
def test_atomics_race_only_with_plain_accesses(also_reads, expected):
    def write(ib, block, thread, total, seen):
        ib.emit(tir.atomic_add(tir.address_of(total[0]), tir.const(1.0)))
        if also_reads:
            seen[block * 4 + thread] = total[0]

    report = treadle.verify(on_threads(write, 4, 2, total=(1,), seen=(8,)))
    assert next(e for e in report.obligations if "race on total" in e.claim).verdict == expected


@pytest.mark.parametrize(
    ("barriers", "reach", "expected"),
    [(2, 4, "proved"), (1, 4, "refuted"), (0, 4, "refuted"), (2, 8, "refuted")],
)
def test_a_barrier_separates_the_threads_of_one_block(barriers, reach, expected):
    def write(ib, block, thread, y, z):
        me = block * 4 + thread
        with ib.for_range(0, 3) as step:
            y[me] = step.astype("float32")
            for number in range(2):
                if number < barriers:
                    ib.emit(tir.call_intrin("int32", "tir.tvm_storage_sync", "shared"))
                if not number:
                    z[me] = y[me // reach * reach + (me + 1) % reach]

    report = treadle.verify(on_threads(write, 4, 2, y=(8,), z=(8,)))
    assert next(e for e in report.obligations if "race on y" in e.claim).verdict == expected


@pytest.mark.slow
@pytest.mark.parametrize("size", [64, 50, "n"])
def test_a_tiled_gpu_product_is_proved_in_full(size):
    size = te.var("n") if size == "n" else size
    s, args = matmul(size, size, size)
    a, b, c = args
    tiles = [s.cache_read(each, "shared", [c]) for each in (a, b)]
    rows, columns, row, column = s[c].tile(*c.op.axis, 4, 8)
    step, _ = s[c].split(c.op.reduce_axis[0], 8)
    bind(s[c], (rows, "blockIdx.y"), (columns, "blockIdx.x"), (column, "threadIdx.x"))
    bind(s[c], (row, "threadIdx.y"))
    for tile in tiles:
        s[tile].compute_at(s[c], step)
        s[tile].double_buffer()
        fetch_together(s[tile], 8)
    report = treadle.verify(s, args)
    assert verdicts(report) == {"proved"} and not report.checks
    assert len({each.kind for each in report.obligations}) == 4


def test_values_that_agree_at_some_sizes_are_not_refuted():
    scale = te.var("scale")
    y, ib = tir.decl_buffer((1,), "float32", "y"), tir.ir_builder.create()
    with ib.for_range(0, 4, kind="parallel") as i:
        ib.buffer_ptr(y)[0] = scale.astype("float32") * i.astype("float32")
    report = treadle.verify(function_of(ib, [y, scale]))
    assert verdicts(report, "races") == {"unknown"} and not report.checks


@pytest.mark.parametrize(
    ("reach", "stores", "is_safe"), [(32, 1, True), (33, 1, False), (32, 2, False)]
)
def test_warp_memory_is_proved_though_it_becomes_registers(reach, stores, is_safe):
    def write(ib, block, thread, y):
        lanes = ib.allocate("float32", 32, name="lanes", scope="warp")
        with ib.if_scope(thread % stores == 0):
            lanes[thread] = 1.0
        y[thread] = lanes[(thread + 1) % reach]

    assert bool(treadle.verify(on_threads(write, 32, y=(32,))).refuted) != is_safe


@pytest.mark.parametrize("threads", [96, 128])
@pytest.mark.parametrize("shift", [0, 1])
def test_the_usual_guard_of_a_hand_written_kernel(threads, shift):
    n = te.var("n")

    def write(ib, block, thread, x, y):
        with ib.if_scope((i := block * threads + thread) < n):
            y[i] = x[i + shift]

    report = treadle.verify(
        on_threads(write, threads, (n + threads - 1) // threads, x=(n,), y=(n,))
    )
    assert not report.unknown and bool(report.refuted) == bool(shift)


def test_a_check_of_sizes_does_not_overflow(rng):
    m, n, shift = te.var("m"), te.var("n"), te.var("shift", "int64")
    x = te.placeholder((m,), name="x")
    y = te.compute((n,), lambda i: x[i + shift], name="y")
    kernel = treadle.build(te.create_schedule(y.op), [x, y, shift])
    for by in (2**63 - 1, -(2**63)):
        with pytest.raises(ArgumentError, match=f"shift is {by}"):
            kernel(whole(rng, 3), whole(rng, 1), by)


def test_a_polynomial_of_high_degree_is_not_multiplied_out():
    def scrambled(i):
        for _ in range(12):
            i = i * i + 1
        return i

    x = te.placeholder((7,), name="x")
    y = te.compute((te.var("n"),), lambda i: x[scrambled(i.astype("uint32")) % 7], name="y")
    assert verdicts(treadle.verify(*plain(x, y))) == {"proved"}
