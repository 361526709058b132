"""Details of TVM's API that real scripts were found to rely on."""

import shutil

import numpy as np
import pytest
from support.commands import script, treadle_command
from support.common import check, whole

import treadle
from treadle.compat import rules
from treadle.tune.fingerprints import fingerprint_of

SCALED = """
extern "C" float scaled(float x) {
  for (int i = 0; i < x; ++i) x -= 100.5f;
  return x * FACTOR;
}
"""
BEFORE = 'extern "C" float first(float x) { return x > 0.25f ? x : -7.5f; }'


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")
def test_a_longer_file_of_c_may_be_imported_after_its_first_part(tvm, rng):
    x, a = -abs(whole(rng, 5)), tvm.placeholder((5,))
    b = tvm.compute((5,), lambda i: tvm.call_pure_extern("float32", "scaled", a[i]))
    s = tvm.create_schedule(b.op)

    def link(code, factor):
        text = tvm.contrib.clang.create_llvm(code.replace("FACTOR", factor))
        s[b].pragma(b.op.axis[0], "import_llvm", text)

    link(SCALED, "1.5f")
    link(BEFORE + SCALED + BEFORE.replace("first", "last"), "1.5f")
    check(s, [a, b], [x], x * 1.5)
    link(SCALED, "2.5f")
    with pytest.raises(tvm.TVMError, match="clashes"):
        tvm.build(s, [a, b])


@pytest.mark.slow
def test_parameters_come_in_rows_and_a_project_may_choose_the_targets(tmp_path):
    conftest = """
    made = []
    def pytest_itemcollected(item):
        made.append(item)
    def pytest_terminal_summary(terminalreporter):
        terminalreporter.write_line(f"made {len(made)} items")
    def pytest_generate_tests(metafunc):
        if metafunc.function.__name__ == "test_target":
            metafunc.parametrize("target", ["llvm"])
    """
    tests = """
    import pytest, tvm.testing
    a, b, c, d = tvm.testing.parameters(*[(row,) * 4 for row in range(4)])
    @tvm.testing.fixture
    def twice(d):
        return 2 * d
    def test_row(a, b, c, twice):
        assert a == b == c == twice / 2
    @pytest.mark.parametrize("a", [9])
    def test_a_mark_wins(a):
        assert a == 9
    def test_target(target, dev):
        assert (target, dev) == ("llvm", tvm.cpu())
    """
    script(tmp_path, conftest, "conftest.py")
    script(tmp_path, tests, "test_rows.py")
    ended = treadle_command("run", "-m", "pytest", "-p", "no:hypothesispytest", cwd=tmp_path)
    assert "6 passed" in ended.stdout and "made 6 items" in ended.stdout, ended.stdout


def test_a_split_that_its_filter_empties_can_be_caught_as_an_index_error(tvm):
    space = tvm.autotvm.ConfigSpace()
    with pytest.raises(IndexError):
        space.define_split("i", 6, num_outputs=2, filter=lambda split: split.size[1] == 64)
    space.define_split("i", 6, num_outputs=2)
    assert len(space) == 4


@pytest.mark.parametrize("name", ["rsqrt", "fabs", "exp"])
def test_a_math_function_is_a_call_of_its_name(tvm, name):
    call = getattr(tvm.topi, name.removeprefix("f"))(tvm.placeholder((3,))).op.body[0]
    assert isinstance(call, tvm.tir.Call) and call.op.name == f"tir.{name}"


def roots(te):
    a = te.placeholder((3,), "float64")
    b = te.compute((3,), lambda i: te.rsqrt(a[i]))
    return te.create_schedule(b.op), [a, b]


def test_the_call_rsqrt_is_a_division_in_all_else(tvm):
    x, (s, (a, b)) = np.float64([0.25, 4, 16]), roots(tvm.te)
    check(s, [a, b], [x], x**-0.5)
    (slope,) = tvm.te.gradient(b, a, tvm.topi.full_like(b, 1))
    check(tvm.create_schedule(slope.op), [a, slope], [x], -0.5 * x**-1.5)
    assert fingerprint_of((s, [a, b])) == fingerprint_of(roots(treadle.te))


def test_a_rule_for_rsqrt_is_applied(tvm, monkeypatch):
    monkeypatch.setattr(rules, "_rules", {})
    monkeypatch.setattr(rules, "_declared", set())
    tvm.ir.register_intrin_lowering("tir.rsqrt", "llvm", f=lambda call: call.args[0] + 1)
    tvm.build(*roots(tvm.te))(np.float64([1, 2, 3]), found := np.zeros(3))
    assert found.tolist() == [2, 3, 4]


def test_a_field_of_a_stage_is_there_or_refused_by_name(tvm):
    a = tvm.compute((2,), lambda i: i)
    b = tvm.compute((2,), lambda i: a[i])
    c = tvm.compute((2,), lambda i: b[i])
    s = tvm.create_schedule(c.op)
    s[a].compute_inline()
    s[b].compute_at(s[c], c.op.axis[0])
    assert [(e.is_output, e.attach_type) for e in s.stages] == [(False, 2), (False, 4), (True, 1)]
    assert s[b].attach_ivar is c.op.axis[0] and not hasattr(s[b], "group")
    with pytest.raises(tvm.TVMError, match="num_child_stages is not supported"):
        _ = s[b].num_child_stages


def test_measure_option_in_the_spelling_of_0_4(tvm):
    option = tvm.autotvm.measure_option("local", number=3, timeout=20, parallel_num=2)
    runner, builder = option["runner"], option["builder"]
    assert (runner.number, runner.repeat, runner.timeout, builder.n_parallel) == (3, 1, 20, 2)


def test_a_constant_wraps_only_in_the_spelling_of_0_6(tvm):
    wrapped = tvm.const(-1, "uint8"), tvm.const(2**31, "int32"), tvm.const(300, "int8")
    assert [each.value for each in wrapped] == [255, -(2**31), 44]
    with pytest.raises(tvm.TVMError, match="does not fit"):
        tvm.tir.const(300, "int8")


@pytest.mark.parametrize("grad", [[2, -3], [2, np.nan], [2]])
def test_a_wrong_gradient_fails_the_numerical_check(tvm, grad):
    point = [np.float32([1, -2]), np.float32(5)]
    tvm.testing.check_numerical_grads(lambda x, y: (x * x).sum() + y, point, [[2, -4]])
    with pytest.raises(AssertionError, match="the gradient for 0"):
        tvm.testing.check_numerical_grads(lambda x, y: (x * x).sum() + y, point, [grad])
