"""Activations and softmax, as in `torch.nn.functional`."""

import math
from typing import Any

from treadle import te
from treadle.autodiff.custom import hold_constant
from treadle.ir.ops import as_expr, cast, const
from treadle.oplib.checks import axis_or_dim, check_choice, check_tensor, dimension, require
from treadle.oplib.stages import Formula, Rows, pointwise, real, scalar, stage, working
from treadle.tensor.operation import Tensor
from treadle.tensor.sizes import is_same_size
from treadle.tensor.whole import described


def _activation(name: str, formula: Formula, input: Any, **options: Any) -> Any:
    """`formula(x, *options)` in the working precision."""

    def element(given: Any) -> Any:
        x = as_expr(given)
        wide = working(real(x.dtype))
        values = [scalar(each, wide, f"{option} of {name}") for option, each in options.items()]
        return cast(formula(cast(x, wide), *values), real(x.dtype))

    return pointwise(name, element, input=input)


def _expm1(x: Any) -> Any:
    """exp(x) - 1, which does not cancel near 0."""
    return te.tanh(x * 0.5) * (te.exp(x) + 1)


def _log1p_exp(x: Any) -> Any:
    """log(1 + exp(x)). The last factor makes up for the rounding of the sum."""
    small = te.exp(te.if_then_else(x > 0, -x, x))  # `te.abs` would lose the curvature at 0.
    rounded = 1 + small
    rest = te.if_then_else(rounded.equal(1), small, te.log(rounded) * (small / (rounded - 1)))
    return te.if_then_else(x > 0, x + rest, rest)


def _leaky(x: Any, slope: Any) -> Any:
    return te.if_then_else(x > 0, x, x * slope)


def _elu(x: Any, alpha: Any) -> Any:
    return te.if_then_else(x > 0, x, alpha * _expm1(x))


def _saturated(x: Any, least: Any, most: Any) -> Any:
    """Unlike `te.min` and `te.max`, this has PyTorch's slope of 0 at the limits."""
    if not x.dtype.is_float:
        return te.min(te.max(x, least), most)
    raised = te.if_then_else(x <= least, least, x)
    return te.if_then_else(raised >= most, most, raised)


def _hardsigmoid(x: Any) -> Any:
    return _saturated(x + 3, const(0, x.dtype), const(6, x.dtype)) / 6


def relu(input: Any) -> Any:
    # Unlike `te.max`, this has PyTorch's slope of 0 at 0.
    return pointwise(
        "relu", lambda x: te.if_then_else(x <= 0, const(0, as_expr(x).dtype), x), input=input
    )


def hardtanh(input: Any, min_val: Any = -1.0, max_val: Any = 1.0) -> Any:
    def element(x: Any) -> Any:
        least = scalar(min_val, as_expr(x).dtype, "min_val of hardtanh")
        return _saturated(as_expr(x), least, scalar(max_val, least.dtype, "max_val of hardtanh"))

    return pointwise("hardtanh", element, input=input)


def relu6(input: Any) -> Any:
    return hardtanh(input, 0, 6)


def leaky_relu(input: Any, negative_slope: Any = 0.01) -> Any:
    return _activation("leaky_relu", _leaky, input, negative_slope=negative_slope)


def prelu(input: Tensor, weight: Tensor, *, axis: int = 1) -> Tensor:
    """`leaky_relu` with one slope, or one for each channel."""
    check_tensor(input, "input of prelu")
    check_tensor(weight, "weight of prelu", 0, 1)
    is_shared = not weight.shape or is_same_size(weight.shape[0], 1)
    along = 0 if is_shared else dimension(input, axis, "prelu")
    require(
        is_shared or is_same_size(weight.shape[0], input.shape[along]),
        f"weight of prelu needs one slope, or one for each channel of {described(input)}, "
        f"but is {described(weight)}",
    )
    dtype = real(input.dtype)

    def element(*at: Any) -> Any:
        slope = weight(*[0] * weight.ndim) if is_shared else weight(at[along])
        return cast(_leaky(cast(input(*at), working(dtype)), cast(slope, working(dtype))), dtype)

    return stage("prelu", input.shape, element, "broadcast")


def elu(input: Any, alpha: Any = 1.0) -> Any:
    return _activation("elu", _elu, input, alpha=alpha)


def selu(input: Any) -> Any:
    return _activation("selu", lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772), input)


def celu(input: Any, alpha: Any = 1.0) -> Any:
    def formula(x: Any, scale: Any) -> Any:
        return te.if_then_else(x > 0, x, scale * _expm1(x / scale))

    return _activation("celu", formula, input, alpha=alpha)


def gelu(input: Any, approximate: str = "none") -> Any:
    check_choice(approximate, "approximate of gelu", "none", "tanh")

    def formula(x: Any) -> Any:
        if approximate == "none":
            return 0.5 * x * (1 + te.erf(x * math.sqrt(0.5)))
        return 0.5 * x * (1 + te.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    return _activation("gelu", formula, input)


def sigmoid(input: Any) -> Any:
    return _activation("sigmoid", te.sigmoid, input)


def tanh(input: Any) -> Any:
    return _activation("tanh", te.tanh, input)


def silu(input: Any) -> Any:
    return _activation("silu", lambda x: x * te.sigmoid(x), input)


def softplus(input: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    def formula(x: Any, scale: Any, limit: Any) -> Any:
        return te.if_then_else(x * scale > limit, x, _log1p_exp(x * scale) / scale)

    return _activation("softplus", formula, input, beta=beta, threshold=threshold)


def logsigmoid(input: Any) -> Any:
    return _activation("logsigmoid", lambda x: -_log1p_exp(-x), input)


def mish(input: Any) -> Any:
    return _activation("mish", lambda x: x * te.tanh(_log1p_exp(x)), input)


def softsign(input: Any) -> Any:
    return _activation("softsign", lambda x: x / (1 + te.abs(x)), input)


def hardsigmoid(input: Any) -> Any:
    return _activation("hardsigmoid", _hardsigmoid, input)


def hardswish(input: Any) -> Any:
    return _activation("hardswish", lambda x: x * _hardsigmoid(x), input)


def _shifted(name: str, input: Tensor, axis: Any, dim: Any) -> tuple[Rows, Formula]:
    """The rows, and the formula of an element less the greatest of its row."""
    rows = Rows(input, axis_or_dim(name, axis, dim, -1), name)
    # The shift cancels, so it needs no gradient.
    top, wide = hold_constant(rows.reduce(f"{name}_max", te.max, input)), working(real(input.dtype))
    return rows, lambda *at: cast(input(*at), wide) - cast(top(*rows.of(at)), wide)


def softmax(input: Tensor, axis: Any = -1, *, dim: Any = None) -> Tensor:
    """exp(input), scaled so that it sums to 1 along `axis`."""
    rows, shifted = _shifted("softmax", input, axis, dim)
    exp = stage("softmax_exp", input.shape, lambda *at: te.exp(shifted(*at)))
    total = rows.reduce("softmax_sum", te.sum, exp)

    def element(*at: Any) -> Any:
        return cast(exp(*at) / total(*rows.of(at)), real(input.dtype))

    return stage("softmax", input.shape, element)


def log_softmax(input: Tensor, axis: Any = -1, *, dim: Any = None) -> Tensor:
    rows, shifted = _shifted("log_softmax", input, axis, dim)
    total = rows.reduce("log_softmax_sum", te.sum, lambda *at: te.exp(shifted(*at)))

    def element(*at: Any) -> Any:
        return cast(shifted(*at) - te.log(total(*rows.of(at))), real(input.dtype))

    return stage("log_softmax", input.shape, element)
