"""Every write bumps a tensor's version counter, or autograd would give wrong gradients."""

import numpy as np
import pytest
import scipy.sparse

import treadle
from treadle import nd, ops, te
from treadle.errors import ArgumentError, CheckError

torch = pytest.importorskip("torch")

X = np.ones((3, 3), "float32")
SPARSE = scipy.sparse.csr_array(X)


@pytest.fixture(scope="module")
def double():
    x = te.placeholder((3, 3), name="x")
    y = te.compute((3, 3), lambda i, j: x[i, j] * 2, name="y")
    return treadle.build(te.create_schedule(y.op), [x, y])


def saved_for_backward():
    weight, saved = torch.ones(3, 3, requires_grad=True), torch.ones(3, 3)
    return (weight * saved).sum(), saved


def require_noticed(loss):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


WRITES = {
    "a kernel": lambda kernel, t: kernel(X, t),
    "a strided view": lambda kernel, t: kernel(X, t.T),
    "in place": lambda kernel, t: kernel(t, t),
    "from_dlpack": lambda kernel, t: kernel(X, nd.from_dlpack(t)),
    "from_dlpack, strided": lambda kernel, t: kernel(X, nd.from_dlpack(t.T)),
    "numpy": lambda kernel, t: kernel(X, t.numpy()[:]),
    "timing": lambda kernel, t: kernel.time_evaluator(kernel.entry_name, treadle.cpu())(X, t),
    "copyfrom": lambda _, t: nd.from_dlpack(t).copyfrom(X),
    "copyto": lambda _, t: nd.array(X, treadle.simulator()).copyto(nd.from_dlpack(t)),
    "softmax": lambda _, t: ops.softmax(X, out=t),
    "softmax, from_dlpack": lambda _, t: ops.softmax(X, out=nd.from_dlpack(t)),
    "matmul, strided": lambda _, t: ops.matmul(X, X, out=t.T),
    "spmm": lambda _, t: ops.spmm(SPARSE, X, out=t),
    "sddmm, reordered": lambda _, t: ops.sddmm(SPARSE.tocsc(), X, X, out=t.view(-1)),
}


@pytest.mark.parametrize("way", WRITES)
def test_a_write_is_noticed(double, way):
    for _ in range(2):
        loss, saved = saved_for_backward()
        WRITES[way](double, saved)
        require_noticed(loss)


def test_each_write_by_a_loaded_module_is_noticed(double, tmp_path):
    double.export_library(tmp_path / "double.o")
    loaded, tensor = treadle.runtime.load_module(tmp_path / "double.o"), torch.ones(3, 3)
    shared = nd.from_dlpack(tensor)
    for _ in range(2):
        loss = (torch.ones(3, 3, requires_grad=True) * tensor).sum()
        loaded(X, shared)
        require_noticed(loss)


def test_a_write_to_a_parameter_is_noticed(double):
    weight = torch.ones(3, 3, requires_grad=True)
    loss = (weight * weight).sum()
    with torch.no_grad():
        double(X, weight)
    require_noticed(loss)


def test_reads_and_refused_calls_are_not_writes(double):
    loss, saved = saved_for_backward()
    double(saved, X.copy())
    double(nd.from_dlpack(saved), X.copy())
    ops.softmax(saved)
    with pytest.raises(ArgumentError, match="shape"):
        double(X[:2], saved)
    loss.backward()
    assert saved._version == 0


def test_a_kernel_that_fails_half_way_has_written():
    picks = te.placeholder((3,), "int32", name="picks")
    x = te.placeholder((3, 3), name="x")
    y = te.compute((3, 3), lambda i, j: x[picks[i], j] * 2, name="y")
    loss, saved = saved_for_backward()
    kernel = treadle.build(te.create_schedule(y.op), [x, picks, y], checked=True)
    with pytest.raises(CheckError):
        kernel(X, np.int32([0, 1, 7]), saved)
    require_noticed(loss)


def test_a_registered_function_that_raises_may_have_written():
    @treadle.register_func("versions.fill", override=True)
    def fill(out):
        out.copyfrom(X * 2)
        raise KeyError

    y = te.extern(
        (3, 3),
        [],
        lambda _, outs: treadle.tir.call_packed("versions.fill", outs[0]),
        dtype="float32",
    )
    loss, saved = saved_for_backward()
    with pytest.raises(KeyError):
        treadle.build(te.create_schedule(y.op), [y])(saved)
    require_noticed(loss)


def test_a_capsule_cannot_go_to_treadle_and_then_to_pytorch():
    capsule = torch.utils.dlpack.to_dlpack(torch.ones(1 << 20))
    ours = nd.from_dlpack(capsule)
    with pytest.raises(RuntimeError, match="only once"):
        torch.from_dlpack(capsule)
    assert (ours.numpy() == 1).all()
