"""The reasons for an automatic schedule, and the wording of an explanation."""

import re

import numpy as np
import pytest
import scipy.sparse

import treadle
from treadle import ops, te
from treadle.analysis import warps
from treadle.explanation import explain


def normalized(x, name="scale"):
    k = te.reduce_axis((0, x.shape[1]), "k")
    square = te.compute(x.shape, lambda i, j: x[i, j] * x[i, j], name="square")
    scale = te.compute(x.shape[:1], lambda i: te.sum(square[i, k], axis=k), name=name)
    return te.compute(x.shape, lambda i, j: x[i, j] / scale[i], name="y")


@pytest.mark.parametrize("target", ["llvm", "cuda"])
def test_the_reasons_are_grouped_by_stage(target):
    x = te.placeholder((512, 512), name="x")
    s, args = treadle.autoschedule([x, normalized(x)], target)
    explanation = explain(s, args, target)
    told = {(name, each) for name, stage in explanation.stages.items() for each in stage.reasons}
    assert told == {(op.name, reason) for op, reason in s.reasons} != set()
    assert "Why it has this schedule\n  square\n    it is inlined" in str(explanation)
    assert "it is inlined" in explanation.html()
    assert "Why" not in str(explain(te.create_schedule(args[1].op), args, "llvm"))


@pytest.mark.parametrize("name", ["scale", "a\nraise SystemExit\r1/0\x0c\0\u2028"])
def test_a_printed_schedule_has_its_reasons_as_comments(name):
    function, x = treadle.jit(normalized), np.random.default_rng(0).random((300, 200), "float32")
    text = function.schedule(x, name)
    assert re.search(r"# square: it is inlined.*\ns\[square\].compute_inline\(\)", text)
    exec(text, names := {"normalized": normalized})
    treadle.build(names["s"], names["args"])(x, result := np.full_like(x, np.nan))
    np.testing.assert_allclose(result, x / (x * x).sum(1, keepdims=True), rtol=1e-5)
    assert "Why it has this schedule" in str(function.explain(x, name))


def test_one_is_singular():
    x = te.placeholder((4001,), name="x")
    t = te.compute(x.shape, lambda i: te.exp(x[i]), name="t")
    y = te.compute((4000,), lambda i: t[i] + t[i + 1], name="y")
    s = te.create_schedule(y.op)
    outer, inner = s[y].split(y.op.axis[0], 2000)
    s[y].split(inner, nparts=1)
    s[t].compute_at(s[y], outer)
    text = str(explain(s, [x, y]))
    assert "computed about once: 4,002 times" in text and "split into 1 part" in text
    assert not re.search(r"(?<![\d.,])1 (time|part|element|byte|iteration)s", text)


@pytest.mark.slow
def test_a_search_of_nested_loads_is_explained_briefly(monkeypatch):
    matrix, x = scipy.sparse.eye(500, format="csr", dtype="float32"), np.ones((500, 64), "float32")
    program, calls, evaluate = ops.sddmm.program(matrix, x, x, target="cuda"), [], warps.evaluate
    monkeypatch.setattr(warps, "evaluate", lambda *args: calls.append(args) or evaluate(*args))
    text = str(explain(program.schedule, program.args, "cuda"))
    assert len(calls) < 1000, "the work must not double with each step of the search"
    assert not re.search(r"\bpart(_\d+)?\b(?! of)", text)
