"""`lower(..., trace=True)` shows the code after each pass that changed it."""

import itertools
import re

import pytest
from support.common import check, matmul, whole

import treadle
from treadle import te
from treadle.errors import ArgumentError


def traced(capsys, *given, **options):
    """The lowered function, and the text that was printed after each title."""
    lowered = treadle.lower(*given, trace=True, **options)
    parts = re.split(r"^# After (.*)\n", capsys.readouterr().out, flags=re.MULTILINE)
    return lowered, {t: text.strip() for t, text in zip(parts[1::2], parts[2::2], strict=True)}


def staged():
    x = te.placeholder((250,), name="x")
    y = te.compute((250,), lambda i: x[249 - i], name="y")
    s = te.create_schedule(y.op)
    tile = s.cache_read(x, "shared", [y])
    block, thread = s[y].split(y.op.axis[0], 32)
    s[tile].compute_at(s[y], block)
    s[y].bind(block, te.thread_axis("blockIdx.x"))
    s[y].bind(thread, te.thread_axis("threadIdx.x"))
    s[tile].bind(tile.op.axis[0], te.thread_axis("threadIdx.x"))
    return s, [x, y]


def test_a_trace_shows_only_the_passes_that_change_something(capsys, rng):
    s, args = matmul(8, 5, 19)
    s[args[2]].vectorize(s[args[2]].split(args[2].op.axis[1], 8)[1])
    lowered, steps = traced(capsys, s, args)
    assert all(a != b for a, b in itertools.pairwise(steps.values()))
    assert steps["simplifying"] == str(lowered) == str(treadle.lower(s, args))
    assert next(iter(steps)) == "writing out the stages"
    assert list(steps)[-1] == "vectorizing, for llvm"
    assert "ramp(" in steps["vectorizing, for llvm"]
    assert not any("code size" in title or "kernels" in title for title in steps)
    a, b = whole(rng, 8, 5), whole(rng, 5, 19)
    check(lowered, None, [a, b], a @ b)


def test_a_schedule_that_binds_threads_is_traced_for_a_gpu(capsys):
    _, steps = traced(capsys, *staged())
    with_barriers = [title for title, text in steps.items() if "barrier()" in text]
    assert with_barriers[0] == "placing barriers, for cuda"
    assert "placing barriers, for opencl" in traced(capsys, *staged(), target="opencl")[1]


def test_a_trace_ends_with_the_targets_refusal(capsys):
    _, steps = traced(capsys, *staged(), target="llvm")
    assert "a CPU has no such threads" in list(steps.values())[-1]


def test_a_lowered_function_can_be_traced_later(capsys):
    lowered = treadle.lower(*staged())
    assert not capsys.readouterr().out
    assert traced(capsys, lowered)[1] == traced(capsys, *staged())[1]


def test_a_target_without_a_trace_is_refused():
    with pytest.raises(ArgumentError, match="trace=True"):
        treadle.lower(*staged(), target="cuda")
