"""`jit` functions on tensors that require grad."""

import copy
import pickle

import numpy as np
import pytest

import treadle
from treadle import oplib, te
from treadle.errors import ArgumentError, ExpressionError

torch = pytest.importorskip("torch")
gradcheck, gradgradcheck = torch.autograd.gradcheck, torch.autograd.gradgradcheck


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(each, dtype=torch.float64, requires_grad=True) for each in shapes]


def rms_norm(x, weight, eps=1e-6):
    return x * weight * te.rsqrt(te.sum(x * x, axis=1, keepdims=True) / x.shape[1] + eps)


def two_results(x, w):
    y = te.tanh(x @ w)
    return oplib.softmax(y), te.max(y, axis=0), te.argmax(y, axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("formula", [rms_norm, two_results])
def test_first_and_second_derivatives(formula):
    jitted, given = treadle.jit(formula), leaves((3, 4), (4,) if formula is rms_norm else (4, 2))
    assert gradcheck(jitted, given) and gradgradcheck(jitted, given)


@pytest.mark.slow
def test_new_sizes_scalars_and_views():
    jitted = treadle.jit(rms_norm)
    for rows, eps in (3, 0.1), (3, 0.5), (5, 0.2), (9, 0.3):
        x, weight = leaves((rows, 8), (4,))
        ours, theirs = jitted(x[:, ::2], weight, eps), torch.rms_norm(x[:, ::2], [4], weight, eps)
        torch.testing.assert_close(ours, theirs)
        found = (torch.autograd.grad(each.sum(), [x, weight]) for each in (ours, theirs))
        torch.testing.assert_close(*found)
    assert jitted.compilations == 2
    with torch.no_grad():
        assert not jitted(x[:, ::2], weight, eps).requires_grad


def test_only_what_the_needed_gradients_read_is_kept():
    (a, b), product = leaves((3, 4), (4, 2)), treadle.jit(lambda a, b: a @ b)
    result = product(a, b.detach())
    (kept,) = result.grad_fn.saved_tensors
    assert kept.data_ptr() == b.data_ptr()
    result.sum().backward()
    torch.testing.assert_close(a.grad, b.detach().sum(1).expand(3, 4))


@pytest.mark.slow
def test_a_large_reduction_is_computed_again():
    nearest = treadle.jit(lambda a, b: te.max(a @ b.T, axis=1))
    a, b = leaves((70, 2), (90, 2))
    result = nearest(a, b)
    assert max(each.numel() for each in result.grad_fn.saved_tensors) <= b.numel()
    found = (torch.autograd.grad(e.sum(), [a, b]) for e in (result, (a @ b.T).amax(1)))
    torch.testing.assert_close(*found)


def test_the_backward_pass_is_that_of_the_forward_call():
    gain, (x,) = [2.0], leaves((3,))
    scaled = treadle.jit(lambda x: x * x * gain[0])
    first, gain[0] = scaled(x), 5.0
    second = scaled(x)
    for result, slope in (first, 4), (second, 10):
        torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], x * slope)


def test_a_change_in_place_before_the_backward_pass_is_an_error():
    (x,) = leaves((3,))
    result = treadle.jit(te.sin)(y := x * 1)
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    with pytest.raises(ArgumentError, match="requires grad"):
        treadle.jit(te.sin)(x, out=torch.empty(3, dtype=x.dtype))


def test_containers_other_libraries_and_unused_inputs():
    jitted, (a, b, unused) = treadle.jit(lambda c, d, _: c * d["a"] * d["b"][0]), leaves(3, 3, 3)
    jitted(np.full(3, 2.0), {"a": a, "b": [b]}, unused).sum().backward()
    torch.testing.assert_close([a.grad, b.grad], [2 * b.detach(), 2 * a.detach()])
    assert unused.grad is None


def cube_root(x):
    return te.compute(x.shape, lambda i: treadle.tir.call_pure_extern("float64", "cbrt", x[i]))


def cube_root_backward(grad, result, _):
    return grad / (3 * result * result)


def test_a_backward_formula():
    jitted, (x,) = treadle.jit(cube_root), leaves((4,))
    with pytest.raises(ExpressionError, match=r"cbrt.*\n.*\.backward"):
        jitted(x)
    jitted.backward(cube_root_backward)
    assert gradcheck(jitted, [x]) and gradgradcheck(jitted, [x])
    assert gradcheck(treadle.jit(lambda x: te.sum(jitted(x * x) * x)), [x])
    assert gradcheck(pickle.loads(pickle.dumps(jitted)), [x])
    jitted.backward(lambda grad, *_: grad[1:])
    with pytest.raises(ExpressionError, match=r"backward formula of cube_root gives .* for x"):
        jitted(x)


class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.norm = torch.nn.Parameter(torch.ones(4)), treadle.jit(rms_norm)

    def forward(self, x):
        return self.norm(x, self.weight)


def test_a_module_that_holds_one_can_be_copied_and_pickled():
    model, x = Norm(), torch.randn(2, 4)
    model(x).sum().backward()
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        twin.zero_grad()
        twin(x).sum().backward()
        torch.testing.assert_close(twin.weight.grad, model.weight.grad)


@pytest.mark.slow
def test_autocast_gives_each_gradient_the_dtype_of_its_input():
    jitted, given = treadle.jit(rms_norm), [each.float() for each in leaves((3, 4), (4, 4), (4,))]
    with torch.autocast("cpu", torch.bfloat16):
        hidden = given[0] @ given[1]
        ours = jitted(hidden, given[2])
    theirs, inputs = torch.rms_norm(hidden.float(), [4], given[2], 1e-6), [hidden, given[2]]
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.02)
    found = [torch.autograd.grad(each.sum(), inputs) for each in (ours, theirs)]
    assert [each.dtype for each in found[0]] == [torch.bfloat16, torch.float32]
    torch.testing.assert_close(*found, rtol=0.03, atol=0.03)


def test_checkpoints_a_kept_graph_and_inference_mode():
    from torch.utils.checkpoint import checkpoint

    sine, (x,) = treadle.jit(te.sin), leaves((3,))
    for is_reentrant in False, True:
        x.grad, loss = (
            None,
            checkpoint(lambda x: sine(sine(x)), x, use_reentrant=is_reentrant).sum(),
        )
        loss.backward(retain_graph=True)
        loss.backward()
        torch.testing.assert_close(x.grad, 2 * x.sin().cos() * x.cos())
    with torch.inference_mode():
        result = sine(sine(x))
    assert result.is_inference() and torch.allclose(result, x.sin().sin())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated")
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("function", [treadle.jit(te.sin), treadle.ops.softmax], ids=["jit", "ops"])
def test_a_tangent_or_a_batch_dimension_is_never_dropped(function, requires_grad):
    forward_ad, x = torch.autograd.forward_ad, torch.ones(3, requires_grad=requires_grad)
    result = function(x)
    with forward_ad.dual_level():
        torch.testing.assert_close(function(x), result)
        with pytest.raises(ArgumentError, match="has a tangent"):
            function(dual := forward_ad.make_dual(x, torch.ones(3)))
        if requires_grad:
            with pytest.raises(ArgumentError, match="has a tangent"):
                torch.autograd.grad(result, x, dual)
    for transformed in (
        lambda: torch.func.grad(lambda x: function(x).sum())(x),
        lambda: torch.func.jvp(function, (x,), (x,)),
        lambda: torch.vmap(function)(x.expand(2, 3)),
    ):
        with pytest.raises(ArgumentError, match="comes from a transform"):
            transformed()
