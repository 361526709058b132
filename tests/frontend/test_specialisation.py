"""When a jit function compiles again, and that no kernel is ever stale."""

import dataclasses
import math
import numbers
import sys
import types
from unittest import mock

import numpy as np
import pytest

import treadle
from treadle import te
from treadle.driver import lower, safety
from treadle.errors import CheckError, TreadleError
from treadle.frontend import variants

SCALE = 2


def ramp(*shape):
    return np.arange(math.prod(shape), dtype="float32").reshape(shape)


def test_a_size_that_changes_becomes_symbolic(rng):
    step = treadle.jit(lambda w, grad, rate: w - rate * grad)
    for length in rng.permutation(200):
        x, rate = ramp(length), rng.random()
        np.testing.assert_allclose(step(x, x + 1, rate), x - rate * (x + 1), atol=1e-4)
    assert step.compilations == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dynamic", "count"), [(True, 1), (False, 3), (["x"], 1), ({"x": 0}, 2), ({"x": (0, -1)}, 1)]
)
def test_dynamic_says_so_up_front(dynamic, count):
    mean = treadle.jit(dynamic=dynamic)(lambda x: te.sum(x, axis=1) / x.shape[1])
    for x in ramp(1, 1), ramp(3, 1), ramp(2, 5):
        np.testing.assert_allclose(mean(x), x.mean(1))
    assert mean.compilations == count


def test_an_int_may_be_dynamic():
    window = treadle.jit(lambda x, at, n: x[at : at + n], dynamic=["at", "n"])
    for at, n in (1, 2), (3, 4), (0, 5):
        assert window(ramp(9), at, n).tolist() == list(range(at, at + n))
    assert window.compilations == 1
    assert window(ramp(9), 7, 5).tolist() == [7, 8] and window(ramp(9), -3, 2).tolist() == [6, 7]


QUESTIONS = {
    "equal": lambda n: 5 if n == 3 else 0,
    "greater": lambda n: 5 if n > 3 else 0,
    "truth": lambda n: 5 if n % 2 else 0,
    "max": lambda n: max(n, 3),
    "in a tuple": lambda n: 5 if n in (2, 4) else 0,
    "in a set": lambda n: 5 if n in {2, 4} else 0,
    "dict": lambda n: {1: 7, 2: 8, 3: 9}.get(n, 0),
    "range": lambda n: sum(range(n)),
    "math": math.sqrt,
    "numpy": lambda n: float(np.log2(n)),
    "format": lambda n: len(f"{n:03d}") + int(n),
    "text": lambda n: {"3": 5}.get(f"{n}", 0) + len(str((n,))),
    "fraction": lambda n: 5 if n * 0.1 > 0.3 else 0,
}


@pytest.mark.slow
@pytest.mark.parametrize("question", QUESTIONS.values(), ids=QUESTIONS)
def test_python_sees_the_true_value_of_a_symbolic_size(question):
    function = treadle.jit(lambda x: x + question(x.shape[0]), dynamic=True)
    for n in 4, 3, 2, 4:
        np.testing.assert_allclose(function(ramp(n)), ramp(n) + question(n), rtol=1e-6)


def test_python_sees_the_true_value_of_a_float():
    @treadle.jit
    def function(x, p, gain, rate):
        return (x / (1 - p) if p > 0 else x - 1) * math.sqrt(gain) + rate

    for p, gain, rate in (0.5, 4.0, 1.0), (0.0, 4.0, 2.0), (0.75, 4.0, 3.0), (0.5, 9.0, 4.0):
        expected = (ramp(3) / (1 - p) if p > 0 else ramp(3) - 1) * gain**0.5 + rate
        np.testing.assert_allclose(function(ramp(3), p, gain, rate), expected)
    assert function.compilations == 3


FLOAT_QUESTIONS = {
    "sign": lambda p: 5 if p > 0 else 0,
    "truth": lambda p: 5 if p else 0,
    "equal": lambda p: 5 if p == 1 else 0,
    "product": lambda p: 5 if abs(-2 * p) > 2.0 else 0,
    "type": lambda p: 5 if isinstance(p, float) and isinstance(p / 2, numbers.Real) else 0,
    "text": lambda p: len(f"{p}"),
    "difference": lambda p: 1e9 * (1 - p**2),
}


@pytest.mark.parametrize("question", FLOAT_QUESTIONS.values(), ids=FLOAT_QUESTIONS)
def test_floats_keep_pythons_precision_among_themselves(question):
    function = treadle.jit(lambda x, p: x + question(p))
    for p in 1.0, 1 + 1e-9, 1e-50, 0.0:
        np.testing.assert_allclose(function(ramp(1), p), [question(p)], rtol=1e-6)


def test_a_bias_correction_is_accurate_and_compiles_once():
    corrected = treadle.jit(lambda x, beta, step: x / (1 - beta**step), dynamic=["step"])
    for beta, step in (0.99999, 1), (0.999, 7):
        expected = ramp(3) / (1 - beta**step)
        np.testing.assert_allclose(corrected(ramp(3), beta, step), expected, rtol=1e-6)
    assert corrected.compilations == 1


def test_symbolic_sizes_broadcast_and_slice_as_constant_ones_do():
    function = treadle.jit(lambda a, b: (a + b)[2:5], dynamic=True)
    for n, m in (6, 6), (6, 1), (1, 4), (1, 1), (7, 7), (3, 3):
        np.testing.assert_array_equal(function(ramp(n), ramp(m)), (ramp(n) + ramp(m))[2:5])
    with pytest.raises(TreadleError, match="cannot broadcast a"):
        function(ramp(6), ramp(7))


def test_sizes_that_do_not_fit_are_refused_by_name():
    add = treadle.jit(
        lambda a, b: te.compute((a.shape[0] - 2,), lambda i: a[i] + b[i]), dynamic=True
    )
    assert add(ramp(4), ramp(2)).tolist() == [0, 2]
    with pytest.raises(TreadleError, match=r"lambda needs .*b\.shape\[0\]"):
        add(ramp(9), ramp(2))
    with pytest.raises(TreadleError, match="size -1"):
        add(ramp(1), ramp(2))


def test_a_changed_global_closure_or_attribute_is_noticed(monkeypatch):
    settings, table, offset = types.SimpleNamespace(gain=1), {"shift": [0]}, 0
    traces = []

    def helper(x):
        return x * SCALE

    @treadle.jit
    def function(x):
        traces.append(x)
        return helper(x) * settings.gain + table["shift"][0] + offset

    def result():
        return {function(np.ones(1)).item() for _ in range(3)}

    assert result() == {2} and len(traces) == 1
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert result() == {3}
    settings.gain = 2
    assert result() == {6}
    table["shift"][0] = 1
    assert result() == {7}
    offset = 10
    assert result() == {17} and len(traces) == 5


def test_new_attributes_imports_and_reloaded_code_are_noticed(monkeypatch):
    class Settings:
        gain = 1

    def helper(x):
        return x

    settings, module = Settings(), types.ModuleType("user_settings")
    module.SHIFT = 0
    monkeypatch.setitem(sys.modules, "user_settings", module)

    @treadle.jit
    def function(x):
        from user_settings import SHIFT

        return helper(x) * settings.gain + getattr(settings, "bias", 0) + SHIFT

    results = []
    for owner, name, value in [
        (module, "unrelated", 1),
        (settings, "gain", 2),
        (settings, "bias", 1),
        (module, "SHIFT", 4),
        (helper, "__code__", (lambda x: -x).__code__),
    ]:
        setattr(owner, name, value)
        results += {function(np.ones(1)).item() for _ in range(2)}
    assert results == [1, 2, 3, 7, 3]


def test_a_captured_pytorch_tensor_is_watched():
    gain = pytest.importorskip("torch").ones(1)
    function = treadle.jit(lambda x: x * gain.item())
    assert function(np.ones(1)) == 1
    gain += 1
    assert function(np.ones(1)) == 2


def test_a_global_that_is_unused_or_equal_compiles_nothing(monkeypatch):
    function = treadle.jit(lambda x: te.compute(x.shape, lambda i: x[i] * SCALE, name="y"))
    for _ in range(3):
        monkeypatch.setitem(globals(), "SCALE", float("0.5"))
        monkeypatch.setitem(globals(), "y", ramp(3))
        assert function(ramp(3)).tolist() == [0, 0.5, 1]
    assert function.compilations == 1


def test_dataclasses_are_told_apart():
    Options = dataclasses.make_dataclass("Options", ["gain"], frozen=True)
    function, x = (
        treadle.jit(lambda x, options: x * np.ravel(options.gain)[0].item()),
        np.int32([1]),
    )
    dtypes = [function(x, Options(gain)).dtype for gain in (2, 2.0, 2, [2])]
    assert dtypes == ["int32", "float32", "int32", "int32"] and function.compilations == 3


def test_the_kernels_in_memory_are_bounded(monkeypatch):
    monkeypatch.setattr(variants, "MOST_KERNELS", 2)
    shift = treadle.jit(lambda x, by: x + by)
    assert [shift(ramp(1), by).item() for by in (1, 2, 3, 3, 1)] == [1, 2, 3, 3, 1]
    assert shift.compilations == 4


def test_the_disk_cache_is_keyed_by_the_formula(own_cache):
    x, at = ramp(3), np.int32([2])

    def first(by):
        return treadle.jit(lambda x, at: te.compute(at.shape, lambda i: x[at[i]] + by))

    @treadle.jit
    def second(x, at):
        return te.compute(at.shape, lambda i: x[at[i]] + 1)

    assert [first(by)(x, at).item() for by in (1, 2)] == [3, 4]
    with (
        mock.patch.object(lower, "lower_schedule", side_effect=AssertionError),
        mock.patch.object(safety, "prove", side_effect=AssertionError),
    ):
        assert second(x, at).item() == 3
        line = second.__wrapped__.__code__.co_firstlineno + 2
        with pytest.raises(CheckError, match=f"specialisation.py:{line}"):
            second(x, at + 1)
