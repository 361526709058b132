"""The explanation's figures, against real runs and against brute force."""

import itertools
import os
import re
from collections import Counter, defaultdict

import numpy as np
import pytest
from fuzz.random_programs.cases import recording
from fuzz.random_programs.schedules_only import FAMILIES, draw_scheduled
from support.common import matmul
from support.explanations import losses, transposition
from support.gpu import bind
from support.thread_interpreter import OutOfReach, ThreadInterpreter, bank_cycles, sectors

import treadle
from treadle import te, tir
from treadle.analysis import warps
from treadle.errors import ScheduleError
from treadle.explanation import explain, findings
from treadle.ir.stmt import Barrier, If
from treadle.passes import pipeline

# Unless more are asked for, a few that have stages which are computed more than once.
SEEDS = range(int(os.environ.get("TREADLE_RANDOM_EXPLANATIONS", "0"))) or (20, 22, 39, 44, 61, 94)


def times_computed(stage):
    return int(re.search(r"([\d,]+) times for", stage.work)[1].replace(",", ""))


# Recomputation


def logged_blur(rows, columns):
    """Its middle stage tells Python of each element that it computes."""
    log = Counter()

    def note_element(i, j):
        log[i, j] += 1
        return 1

    treadle.register_func("note_element", note_element, override=True)
    image = te.placeholder((rows + 4, 2 * columns + 1), name="image")
    middle = te.compute(
        image.shape, lambda i, j: image[i, j] * tir.call_packed("note_element", i, j), name="middle"
    )
    out = te.compute(
        (rows, columns),
        lambda i, j: middle[i, 2 * j] + middle[i + 1, 2 * j] + middle[i + 3, 2 * j + 2],
        name="out",
    )
    return te.create_schedule(out.op), [image, out], middle, log


def at_a_tile(s, out, middle):
    s[middle].compute_at(s[out], s[out].tile(*out.op.axis, 4, 5)[1])


def at_a_row(s, out, middle):
    s[middle].compute_at(s[out], out.op.axis[0])


def at_a_fused_piece(s, out, middle):
    s[middle].compute_at(s[out], s[out].split(s[out].fuse(*out.op.axis), 7)[0])


def at_a_virtual_thread(s, out, middle):
    outer, _ = s[out].split(out.op.axis[0], nparts=3)
    s[out].bind(outer, te.thread_axis("vthread"))
    s[middle].compute_at(s[out], outer)


def in_a_sliding_window(s, out, middle):
    s[middle].compute_at(s[out], s[out].split(out.op.axis[0], 4)[1])
    s[middle].rolling_buffer()


def inlined(s, out, middle):
    s[middle].compute_inline()


@pytest.mark.slow
@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    "how",
    [at_a_tile, at_a_row, at_a_fused_piece, at_a_virtual_thread, in_a_sliding_window, inlined],
)
def test_recomputation_is_what_a_run_does(how, symbolic):
    rows = te.var("rows") if symbolic else 11
    s, args, middle, log = logged_blur(rows, 13)
    how(s, args[1], middle)
    kernel = treadle.build(s, args + [rows] * symbolic)
    kernel(np.ones((15, 27), "float32"), np.empty((11, 13), "float32"), *[11] * symbolic)
    explanation = explain(s, args + [rows] * symbolic, sizes={rows: 11} if symbolic else None)
    stage, (loss,) = explanation.stages["middle"], losses(explanation, "recomputation")
    assert times_computed(stage) == log.total()
    assert stage.repeats == loss.factor == pytest.approx(log.total() / len(log))


def test_a_stage_that_is_computed_once_loses_nothing():
    s, args, _, _ = logged_blur(11, 13)
    explanation = explain(s, args)
    assert explanation.stages["middle"].repeats == 1
    assert not losses(explanation, "recomputation")


@pytest.mark.slow
def test_a_nest_that_is_too_large_to_list_is_sampled():
    s, args, middle, _ = logged_blur(4000, 3000)
    outer, _ = s[args[1]].split(s[args[1]].fuse(*args[1].op.axis), 3000)
    s[middle].compute_at(s[args[1]], s[args[1]].split(outer, 1)[1])
    tiled = explain(s, args).stages["middle"]
    assert tiled.repeats == pytest.approx(4 * 4000 / 4003, rel=0.01)
    s, args, middle, _ = logged_blur(4000, 3000)
    s[middle].compute_at(s[args[1]], s[args[1]].fuse(*args[1].op.axis))
    sampled = explain(s, args).stages["middle"]
    assert "about" in sampled.work
    assert sampled.repeats == pytest.approx(12 * 4000 * 3000 / (4003 * 6001), rel=0.02)


@pytest.mark.parametrize(("scope", "repeats"), [("shared", 3), ("local", 40)])
def test_threads_repeat_what_they_do_not_share(scope, repeats):
    """Each row of `a` is needed by 40 columns, in 3 blocks."""
    s, (a, b, c) = matmul(20, 6, 40)
    copy = s.cache_read(a, scope, [c])
    i_block, j_block, i_thread, j_thread = s[c].tile(*c.op.axis, 4, 16)
    bind(s[c], (i_block, "blockIdx.y"), (j_block, "blockIdx.x"))
    bind(s[c], (i_thread, "threadIdx.y"), (j_thread, "threadIdx.x"))
    s[copy].compute_at(s[c], j_thread)
    explanation = explain(s, [a, b, c])
    assert explanation.stages[copy.name].repeats == repeats
    assert not losses(explanation, "recomputation"), "a copy is what tiling is for"


# Coalescing and banks


def lanes(offsets, size):
    return {lane: range(at * size, at * size + size) for lane, at in enumerate(offsets)}


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
@pytest.mark.parametrize("stride", [0, 1, 2, 3, 8, 33])
def test_the_sectors_of_a_strided_read(stride, dtype):
    x = te.placeholder((64 * 33 + 1,), dtype, name="x")
    y = te.compute((64,), lambda i: x[i * stride + 1], name="y")
    s = te.create_schedule(y.op)
    bind(s[y], (y.op.axis[0], "threadIdx.x"))
    explanation = explain(s, [x, y])
    read = next(each for each in explanation.kernels[0].traffic if not each.writes)
    offsets = (np.arange(64) * stride + 1).reshape(2, 32).tolist()
    cost, least = np.mean([sectors(lanes(e, np.dtype(dtype).itemsize)) for e in offsets], axis=0)
    assert (read.cost, read.least, read.requests, read.is_exact) == (cost, least, 2, True)
    factors = [loss.factor for loss in losses(explanation, "uncoalesced access")]
    assert factors == ([cost / least] if cost >= max(2 * least, least + 2) else [])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
@pytest.mark.parametrize("padding", [0, 1, 2, 4])
def test_the_banks_of_a_transposition(padding, dtype):
    explanation = explain(*transposition(64, dtype, padding))
    size = np.dtype(dtype).itemsize
    columns = [[row * (32 + padding) + column for row in range(32)] for column in range(32)]
    cost, least = np.mean([bank_cycles(lanes(each, size)) for each in columns], axis=0)
    (read,) = [e for e in explanation.kernels[0].traffic if e.is_shared and not e.writes]
    assert (read.cost, read.least) == (cost, least)
    factors = [loss.factor for loss in losses(explanation, "bank conflict")]
    assert factors == ([cost / least] if cost >= 1.5 * least else [])
    assert not losses(explanation, "uncoalesced access")


def test_the_textbook_transposition_has_a_conflict_of_32_until_it_is_padded():
    (conflict,) = explain(*transposition(1000)).losses
    assert (conflict.kind, conflict.stage, conflict.factor) == ("bank conflict", "y", 32)
    assert "storage_align" in conflict.hint
    assert not explain(*transposition(1000, padding=1)).losses


def test_a_vector_copy_is_measured_as_one_access():
    x = te.placeholder((512,), name="x")
    y = te.compute((512,), lambda i: x[i] * 2, name="y")
    s = te.create_schedule(y.op)
    thread, four = s[y].split(y.op.axis[0], 4)
    bind(s[y], (thread, "threadIdx.x"))
    assert [loss.factor for loss in explain(s, [x, y]).losses] == [4, 4]
    s[y].vectorize(four)
    explanation = explain(s, [x, y])
    assert not explanation.losses
    assert [(e.cost, e.least) for e in explanation.kernels[0].traffic] == [(16, 16)] * 2


def test_addresses_that_data_picks_are_not_guessed():
    picks, x = te.placeholder((64,), "int32", name="picks"), te.placeholder((64, 64), name="x")
    y = te.compute((64, 64), lambda i, j: x[picks[i], j], name="y")
    for axis, cost in enumerate((None, 4)):
        s = te.create_schedule(y.op)
        bind(s[y], (y.op.axis[axis], "threadIdx.x"))
        (kernel,) = explain(s, [picks, x, y]).kernels
        (read,) = [each for each in kernel.traffic if each.buffer == "x"]
        assert (read.cost, read.is_exact) == (cost, False)
        assert any("data picks" in remark for remark in kernel.remarks) == (cost is None)


def totals(explanation):
    found = defaultdict(lambda: np.zeros(3))
    for each in (each for kernel in explanation.kernels for each in kernel.traffic):
        found[each.is_shared, each.writes] += each.requests * np.array([1, each.cost, each.least])
    return {key: total.tolist() for key, total in found.items()}


def final_code(explanation):
    """For a CPU, the last code that has no vectors."""
    study = explanation._findings.study
    return study.trace.final if study.on_gpu else study.trace.arranged


@pytest.mark.slow
def test_a_sample_of_the_warps_is_close_to_all_of_them(monkeypatch):
    monkeypatch.setattr(warps, "_MOST_VISITS", 64)
    explanation = explain(*transposition(75, padding=2))
    assert not any(each.is_exact for each in explanation.kernels[0].traffic)
    for key, expected in ThreadInterpreter(final_code(explanation), {}).traffic().items():
        assert totals(explanation)[key] == pytest.approx(expected, rel=0.15)


# Random schedules


def check_random_case(seed, family, on_gpu, checked):
    with recording(seed, None) as script:
        values = draw_scheduled(seed, script, family, on_gpu)
        try:
            lowered = treadle.lower(script["s"], script["args"])
        except ScheduleError:
            return
        target = "cuda" if on_gpu else "llvm"
        shapes = [getattr(each, "shape", [each]) for each in script["args"]]
        variables = [v for e in itertools.chain(*shapes) for v in e.variables if v.dtype.is_integer]
        sizes = {var: max(int(values.get(var.name, 1)), 0) for var in variables}
        explanation = explain(lowered, target, sizes=sizes)
        assert all(name in str(explanation) for name in explanation.stages)
        assert explanation.html().count("<svg") >= 1
        if explanation.refusal is not None:
            return
        if family != "tensorize":
            sites = explanation._findings.study.final_sites
            assert all(site.stmt.reason for site in sites if isinstance(site.stmt, If | Barrier))
        try:
            interpreter = ThreadInterpreter(final_code(explanation), sizes, fuel=40_000)
        except OutOfReach:
            return
        for name, stage in explanation.stages.items():
            if re.search(r"_\d+$", name) or f"{name}_1" in explanation.stages:
                continue  # The interpreter cannot tell namesakes apart.
            is_plain = " over " not in stage.formula and not re.search(
                "caller|inlined", stage.place
            )
            if is_plain and "times for" in stage.work and "warp" not in "".join(stage.buffers):
                assert (
                    times_computed(stage)
                    == interpreter.stores[name] + interpreter.stores[f"{name}.v0"]
                )
                checked["stages"] += 1
        if on_gpu and all(e.is_exact for k in explanation.kernels for e in k.traffic):
            expected = interpreter.traffic()
            assert totals(explanation) == {key: pytest.approx(e) for key, e in expected.items()}
            checked["kernels"] += len(explanation.kernels)


@pytest.mark.slow
def test_random_schedules_are_explained_as_they_run(monkeypatch):
    monkeypatch.setattr(pipeline, "check_every_pass", False)
    monkeypatch.setattr(warps, "_MOST_VISITS", 1 << 12)
    # The verifier meets these schedules in tests of its own.
    monkeypatch.setattr(findings, "summary", lambda study: {})
    checked = Counter()
    for seed, on_gpu in itertools.product(SEEDS, (False, True)):
        for family in FAMILIES if seed % 4 == 0 else ["plain"]:
            check_random_case(seed, family, on_gpu, checked)
    assert checked["stages"] >= 5 and checked["kernels"] >= 5
