"""`treadle.compat.install`, and edge cases of the `tvm` modules that it provides."""

import importlib
import inspect
import pickle
import pydoc
import shutil
import sys
import types

import numpy as np
import pytest
from support.common import check, matmul, whole

import treadle
from treadle.compat import namespace
from treadle.errors import TreadleError, TreadleWarning


def test_a_real_tvm_is_not_replaced(clean_imports):
    real = sys.modules["tvm"] = types.ModuleType("tvm")
    real.__file__ = "/opt/tvm/__init__.py"
    with pytest.raises(TreadleError, match="real tvm is already imported, from /opt/tvm"):
        treadle.compat.install()
    assert sys.modules["tvm"] is real


def test_simulating_is_said_once_and_changes_only_tvm(tvm, capsys):
    assert tvm.cuda(0) == treadle.cuda(0)
    treadle.compat.install(simulate=True)
    treadle.compat.install(simulate=True)
    treadle.compat.install()
    assert tvm.cuda(0) == tvm.gpu() == tvm.context("gpu") == treadle.simulator() != treadle.cuda(0)
    assert capsys.readouterr().err.count("simulator") == 1 and sys.modules["tvm"] is tvm
    treadle.compat.install(simulate=False)
    assert tvm.cuda(0) == treadle.cuda(0)


def test_every_module_is_an_attribute_and_an_import_and_can_be_inspected(tvm):
    for name in [*namespace.MODULES, *namespace.ALIASES]:
        reached = eval(name.replace("topi", "tvm.topi") if name == "topi" else name, {"tvm": tvm})
        assert reached is importlib.import_module(name)
        assert reached.__name__ == namespace.ALIASES.get(name, name)
        assert all(hasattr(reached, each) for each in dir(reached))
    assert "placeholder" in pydoc.render_doc(tvm.te) and "treadle" in tvm.__file__
    assert importlib.import_module("topi.nn.util") is tvm.topi.nn.utils
    assert not hasattr(treadle, "placeholder") and not hasattr(treadle.tir, "Add")


@pytest.mark.parametrize(
    ("start", "use", "words"),
    [
        ("from tvm import relay", "relay.var('x')", "tvm.relay.var is not supported: .* Relay"),
        ("from tvm.relay.testing import resnet", "resnet.get_workload()", "Relay"),
        ("from tvm.relay import ExprMutator", "class Mine(ExprMutator): pass", "Relay"),
        ("import tvm.rpc", "tvm.rpc.LocalSession()", "RPC"),
        ("from tvm.script import tir as T", "@T.prim_func\ndef f(): pass", "TVMScript"),
        ("import tvm", "tvm.tir.Schedule(None)", "TVMScript"),
        ("from tvm import auto_scheduler", "auto_scheduler.extract_tasks()", "Relay"),
        ("import topi", "topi.mali.conv2d_nchw_winograd()", "special layouts"),
        ("from tvm.contrib import sparse", "sparse.array([])", "sparse.array is not supported"),
        ("import tvm.autotvm.tuner", "tvm.autotvm.RPCRunner('a')", "RPC runners"),
        ("from tvm import te", "te.Stage.opengl(None)", "opengl is not supported"),
        ("import tvm", "tvm.te.nothing", "tvm.te.nothing is not supported"),
        ("import tvm", "tvm.build_config(add_lower_pass=[(1, print)])", "custom pass"),
    ],
)
def test_what_is_absent_imports_and_refuses_use(start, use, words, tvm):
    names = {}
    exec(start, names)
    with pytest.raises(tvm.TVMError, match=words) as caught:
        exec(compile(use, "user.py", "exec"), names)
    assert str(caught.value).startswith("user.py:1: ")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_tools_can_look_at_what_is_absent(tvm):
    relay = tvm.relay
    assert not hasattr(tvm, "nothing") and not hasattr(relay, "__wrapped__")
    assert inspect.unwrap(relay.build) is relay.build and inspect.getmembers(relay)
    assert inspect.getmodule(sys._getframe()) is sys.modules[__name__]
    assert not isinstance(1, relay.Expr) and (relay.Expr | None) is not None
    assert "not supported" in repr(relay.Expr)


def test_code_for_a_wider_processor_is_shown_while_the_hosts_runs(tvm, rng):
    target = "llvm -mattr=+amx-tile,+xop"
    a, b = whole(rng, 3, 5), whole(rng, 5, 7)
    with pytest.warns(TreadleWarning, match="calls run code for this machine"):
        module = tvm.build(*matmul(3, 5, 7), target)
    result = np.zeros((3, 7), "float32")
    module(a, b, result)
    np.testing.assert_array_equal(result, a @ b)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")
def test_two_imports_of_one_name_stay_apart(tvm, rng, tmp_path):
    path = tmp_path / 'a "quoted" name.c'
    path.write_text("float moved(float x, short by) { return x + 2 * by; }")
    x, a, back = whole(rng, 5), tvm.placeholder((5,)), tvm.const(-3, "int16")
    b = tvm.compute((5,), lambda i: tvm.call_pure_extern("float32", "moved", a[i], back))
    for code, step in (
        ('extern "C" float moved(float x, short by) { return x + by; }', 1),
        (path, 2),
    ):
        s = tvm.create_schedule(b.op)
        s[b].pragma(b.op.axis[0], "import_llvm", tvm.contrib.clang.create_llvm(code))
        check(s, [a, b], [x], x - 3 * step)
    with pytest.raises(TreadleError, match="cannot compile this code"):
        tvm.contrib.clang.create_llvm("this is prose")


def test_a_missing_compiler_says_what_to_install(tvm, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(TreadleError, match="apt install clang"):
        tvm.contrib.clang.create_llvm("int x;")


def test_a_temporary_folder_never_takes_over_one_that_exists(tvm, tmp_path):
    with pytest.raises(TreadleError, match="exists"):
        tvm.contrib.utils.tempdir(tmp_path)
    assert tmp_path.exists()
    path = tvm.contrib.utils.tempdir(tmp_path / "new").path
    assert not path.exists()


def test_the_cuda_text_can_be_replaced(tvm):
    s, (a, b, c) = matmul(3, 5, 7)
    s[c].bind(c.op.axis[0], tvm.thread_axis("threadIdx.x"))
    name = "tvm_callback_cuda_postproc"
    try:
        tvm.register_func(name, lambda code, target: None)
        with pytest.raises(TreadleError, match="return code"):
            tvm.build(s, [a, b, c], "cuda")
        tvm.register_func(name, lambda code: code.replace("default_function", "renamed"), True)
        with pytest.warns(TreadleWarning, match="simulator runs the kernel as it was scheduled"):
            module = tvm.build(s, [a, b, c], "cuda")
    finally:
        treadle.runtime.remove_global_func(name)
    assert ".entry renamed_kernel" in module.imported_modules[0].get_source("ptx")


def test_a_shape_joins_with_lists_and_with_tuples(tvm):
    shape = tvm.placeholder((4, 6, 2)).shape
    assert shape[:1] + [5] + shape[2:] == [4, 5, 2] == [4] + [5] + shape[2:]  # noqa: RUF005
    assert (1,) + shape + (3,) == (1, 4, 6, 2, 3)  # noqa: RUF005
    assert shape[1:] != [4, 6] and {(4, 6, 2): "found"}[shape] == "found"


def test_printing_needs_no_inputs_and_a_function_can_be_renamed(tvm, rng):
    A = tvm.placeholder((4,), name="A")
    B = tvm.compute((4,), lambda i: tvm.ldexp(A[i], i), name="B")
    s = tvm.create_schedule(B.op)
    assert "A[i]" in str(tvm.lower(s, [B], simple_mode=True))
    lowered = tvm.lower(s, [A, B])["main"]
    a, b = whole(rng, 4), np.full(4, np.nan, "float32")
    tvm.build(lowered.with_attr("global_symbol", "scaled"))["scaled"](a, b)
    np.testing.assert_array_equal(b, np.ldexp(a, np.arange(4)))
    assert lowered.name == "main"


def simulated_increment(tvm):
    treadle.compat.install(simulate=True)
    A = tvm.placeholder((4,), name="A")
    B = tvm.compute((4,), lambda i: A[i] + 1, name="B")
    s = tvm.create_schedule(B.op)
    s[B].bind(B.op.axis[0], tvm.thread_axis("threadIdx.x"))
    return tvm.build(s, [A, B], "cuda")


def test_a_simulated_kernel_takes_tensors_on_the_cpu(tvm, rng):
    kernel = simulated_increment(tvm)
    for function in (kernel, kernel["default_function"]):
        # NumPy's arrays speak DLPack as PyTorch's do.
        a, b = whole(rng, 4), np.full(4, np.nan, "float32")
        tvm.contrib.dlpack.to_pytorch_func(function)(a, b)
        np.testing.assert_array_equal(b, a + 1)


def test_a_simulated_kernel_may_read_an_empty_array(tvm):
    kernel = simulated_increment(tvm)
    b = tvm.nd.array(np.zeros(4, "float32"), tvm.device("cuda:0"))
    kernel(tvm.nd.empty((4,), ctx=tvm.gpu()), b)
    assert np.isnan(b.numpy()).all()
