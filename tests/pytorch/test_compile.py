"""`jit` functions under torch.compile."""

import collections
import dataclasses

import numpy as np
import pytest

import treadle
from treadle import oplib, te

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    """With a count of the graphs."""
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


def same_with_gradients(ours, theirs, inputs):
    close(ours, theirs)
    head = torch.randn_like(ours)
    close(*(torch.autograd.grad(each, inputs, head) for each in (ours, theirs)))


@treadle.jit
def rms_norm(x, weight, eps=1e-6):
    return x * weight * te.rsqrt(te.sum(x * x, axis=1, keepdims=True) / x.shape[1] + eps)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_it_trains_as_sizes_and_floats_change(backend):
    step, counter = compiled(lambda x, w, eps: rms_norm(x.sin()[:, ::2], w, eps=eps) * 2, backend)
    weight = torch.randn(4, requires_grad=True)
    for rows in range(9, 21):
        x, eps = torch.randn(rows, 8, requires_grad=True), 1 / rows
        expected = torch.rms_norm(x.sin()[:, ::2], [4], weight, eps) * 2
        same_with_gradients(step(x, weight, eps), expected, [x, weight])
    assert counter.frame_count <= 3


Pair = collections.namedtuple("Pair", "pooled best")


def test_result_shapes_and_tests_of_sizes_stay_symbolic():
    @treadle.jit
    def pool(x, axis, mode):
        pooled = te.compute((x.shape[0] // 2,), lambda i: x[2 * i] + x[2 * i + 1])
        return Pair(-pooled if x.shape[0] > 12 and mode == "flip" else pooled, te.argmax(x, axis))

    def model(x):
        found = pool(x, 0, "flip")
        return found.pooled + 1, found.best

    step, counter = compiled(model, dynamic=True)
    for n in range(6, 20):
        x = torch.randn(n)
        pooled, best = step(x)
        close(pooled, x[: n // 2 * 2].view(-1, 2).sum(1) * (-1 if n > 12 else 1) + 1)
        assert best == x.argmax()
    assert counter.frame_count == 2


def test_constants_and_numbers_that_python_reads_are_guarded():
    shift = treadle.jit(
        lambda x, by, p, f: f(x[by:]) * (2 if p > 0.5 else 3) * len(range(x.shape[0]))
    )
    step, _ = compiled(shift)
    once, twice = ((lambda x, k=k: x * k) for k in (1, 2))
    for n, by, p, f in (5, 1, 0.7, once), (6, 2, 0.8, once), (6, 2, 0.2, once), (6, 2, 0.2, twice):
        x = torch.randn(n)
        close(step(x, by, p, f), f(x[by:]) * (2 if p > 0.5 else 3) * n)


def test_a_dynamic_int_does_not_compile_again():
    head = treadle.jit(lambda x, n: te.compute((n,), lambda i: x[0] * i), dynamic=["n"])
    step, counter = compiled(lambda x, n: head(x, n) + 1)
    for n in range(2, 14):
        close(step(torch.ones(1), n), torch.arange(n) + 1.0)
    assert counter.frame_count == 2


class Block(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.weight, self.gain = torch.nn.Parameter(torch.randn(4)), gain
        self.softmax = treadle.jit(oplib.softmax)

    @treadle.jit
    def scaled(self, x, parts):
        return x * parts["weights"][0] * self.gain

    def forward(self, x):
        return self.softmax(self.scaled(x, {"weights": [self.weight]}))


def test_attributes_and_methods_and_what_they_capture():
    model, x = torch.nn.Sequential(Block(2), Block(3)), torch.randn(3, 4)
    step, counter = compiled(model)
    for gain in 3, 3, 5:
        model[1].gain, expected = gain, x
        for each in model:
            expected = (expected * each.weight * each.gain).softmax(-1)
        same_with_gradients(step(x), expected, list(model.parameters()))
    assert counter.frame_count == 2


def test_a_new_backward_formula_is_noticed():
    double, x = treadle.jit(lambda x: x * 2), torch.randn(3, requires_grad=True)
    step, _ = compiled(lambda x: double(x).sum())
    close(torch.autograd.grad(step(x), x)[0], torch.full((3,), 2.0))
    double.backward(lambda grad, *_: grad * 7)
    close(torch.autograd.grad(step(x), x)[0], torch.full((3,), 7.0))


@dataclasses.dataclass
class Options:
    gain: int = 1


def test_an_object_that_the_compiled_code_makes_is_never_read_half_built():
    scaled, x = treadle.jit(lambda x, options: x * options.gain), torch.randn(3)
    close(torch.compile(lambda x: scaled(x, Options(3)), backend="eager")(x), x * 3)


def test_a_change_that_the_compiled_code_makes_is_seen():
    block, x = Block(2), torch.randn(3, 4)

    @torch.compile(backend="eager")
    def step(x):
        block.gain = 4
        return block.scaled(x, {"weights": [x]})

    close(step(x), x * x * 4)


def test_out_updates_in_place():
    descend, w = treadle.jit(lambda w, grad, rate: w - rate * grad), torch.ones(5)
    step, _ = compiled(lambda w, grad: descend(w, grad, 0.25, out=w) * 2)
    close(step(w, torch.ones(5)), torch.full((5,), 1.5))
    close(w, torch.full((5,), 0.75))


def test_other_arrays_break_the_graph():
    add, table = treadle.jit(lambda a, b: a + b), treadle.nd.array(np.ones(3, "float32"))
    step = torch.compile(lambda x: add(x * 2, table) * 3, backend="aot_eager")
    close(step(torch.ones(3)), torch.full((3,), 9.0))


def test_inductor_never_runs_the_kernel_of_a_namesake():
    """The graphs hold nothing else, so Inductor needs no C++ compiler."""
    x = torch.randn(4, 3, requires_grad=True)
    for formula, twin in (
        (lambda x: x * x, torch.square),
        (lambda x: te.exp(x.T), lambda x: x.T.exp()),
    ):
        torch.compiler.reset()
        same_with_gradients(torch.compile(treadle.jit(formula), fullgraph=True)(x), twin(x), [x])
