"""PyTorch's functions refuse symbolic values, and the error says what to write instead."""

import pytest

from treadle import te
from treadle.errors import ExpressionError

torch = pytest.importorskip("torch")

x, tensor = te.placeholder((te.var("n"),), name="x"), torch.ones(4)


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        (lambda i: torch.exp(x[i]), "te.exp(x)"),
        (lambda i: torch.clamp(x[i], min=0), "te.min(te.max("),
        (lambda i: torch.nn.functional.relu(x[i]), "te.max(x, 0)"),
        (lambda i: torch.tensor(x[i]), "te's own functions"),
        (lambda i: tensor[i], "te.placeholder"),
        (lambda i: tensor[0] * x[i], "te.placeholder"),
        (lambda i: x[i] * tensor[0], ".item()"),
    ],
)
def test_a_function_of_pytorchs_names_what_to_write(formula, advice):
    with pytest.raises(ExpressionError) as caught:
        te.compute(x.shape, formula)
    assert advice in caught.value.hint
    assert caught.value.source.file == __file__
    assert caught.value.source.line == formula.__code__.co_firstlineno


def test_pytorch_takes_a_constant_size_as_a_number():
    shape = te.placeholder((2, 4)).shape
    assert torch.zeros(shape).shape == (2, 4) and tensor.view(shape[0], -1).shape == (2, 2)
