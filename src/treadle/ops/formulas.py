"""The dense operators as `jit` functions, for the calls that autograd records.

Each takes its operator's operands and options, which have been checked.
"""

from typing import Any

from treadle import oplib, te
from treadle.frontend.function import jit


def _activated(x: Any, activation: str | None) -> Any:
    return x if activation is None else getattr(oplib, activation)(x)


@jit
def matmul(a: Any, b: Any, bias: Any, activation: str | None) -> Any:
    product = oplib.matmul(a, b)
    if bias is not None:
        product += bias if b.ndim > 1 else bias[0]
    return _activated(product, activation)


@jit
def conv2d(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, activation: str | None
) -> Any:
    return _activated(oplib.conv2d(x, weight, bias, stride, padding, dilation), activation)


@jit
def softmax(x: Any, axis: int) -> Any:
    return oplib.softmax(x, axis)


@jit
def layer_norm(x: Any, weight: Any, bias: Any, eps: Any) -> Any:
    if x.shape[-1] > 0:
        # A shift changes nothing, and makes the result for a constant row exactly the bias.
        x -= te.stop_gradient(x[..., :1])
    return oplib.layer_norm(x, None, weight, bias, eps)
