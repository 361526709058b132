"""Normalization, as in `torch.nn.functional`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle import te
from treadle.ir.ops import cast
from treadle.ir.printer import format_shape
from treadle.oplib.checks import check_shape, check_tensor, dimension, integer, listed, require
from treadle.oplib.shapes import reshaped
from treadle.oplib.sizes import divided
from treadle.oplib.stages import Rows, count, real, replaced, scalar, stage, working
from treadle.oplib.windows import Window, with_margins
from treadle.tensor.operation import Tensor
from treadle.tensor.sizes import is_same_size
from treadle.tensor.whole import described

# From an element's indices to those of its statistics, or of its weight.
_Indices = Callable[[Sequence[Any]], Sequence[Any]]
# The mean, if there is one, and the reciprocal of the deviation.
_Statistics = tuple[Tensor | None, Tensor]


def _channel(at: Sequence[Any]) -> Sequence[Any]:
    return at[1:2]


def _statistics(name: str, x: Tensor, rows: Rows, eps: Any, centered: bool = True) -> _Statistics:
    wide = working(real(x.dtype))
    mean = rows.mean(f"{name}_mean", lambda *at: cast(x(*at), wide)) if centered else None

    def square(*at: Any) -> Any:
        value = cast(x(*at), wide) if mean is None else cast(x(*at), wide) - mean(*rows.of(at))
        return value * value

    total, size = rows.reduce(f"{name}_squares", te.sum, square), cast(count(rows.sizes), wide)
    small = scalar(eps, wide, f"eps of {name}")
    return mean, rows.map(f"{name}_scale", lambda *row: te.rsqrt(total(*row) / size + small))


def _normalized(
    name: str,
    x: Tensor,
    statistics: _Statistics,
    row: _Indices,
    weight: Tensor | None,
    bias: Tensor | None,
    feature: _Indices = _channel,
) -> Tensor:
    (mean, scale), wide = statistics, working(real(x.dtype))
    for parameter, each in (("weight", weight), ("bias", bias)):
        check_shape(each, f"{parameter} of {name}", feature(x.shape))

    def element(*at: Any) -> Any:
        value = cast(x(*at), wide)
        if mean is not None:
            value -= cast(mean(*row(at)), wide)
        value *= scale(*row(at))
        if weight is not None:
            value *= cast(weight(*feature(at)), wide)
        if bias is not None:
            value += cast(bias(*feature(at)), wide)
        return cast(value, real(x.dtype))

    return stage(name, x.shape, element, "broadcast")


def _over_last(
    name: str, x: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None, eps: Any
) -> Tensor:
    check_tensor(x, f"input of {name}", 1)
    given = x.shape[-1:] if shape is None else listed(shape)
    sizes = [integer(each, f"normalized_shape of {name}") for each in given]
    first = x.ndim - len(sizes)
    require(
        0 <= first < x.ndim and all(map(is_same_size, x.shape[first:], sizes)),
        f"normalized_shape of {name} is {format_shape(sizes)}, which is not how "
        f"{described(x)} ends",
    )
    rows = Rows(x, list(range(first, x.ndim)), name)
    statistics = _statistics(name, x, rows, eps, centered=name != "rms_norm")
    return _normalized(name, x, statistics, rows.of, weight, bias, lambda at: at[first:])


def layer_norm(
    input: Tensor,
    normalized_shape: Any = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Any = 1e-5,
) -> Tensor:
    """Mean 0 and variance 1 over the last dimensions, or by default the last one."""
    return _over_last("layer_norm", input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: Tensor, normalized_shape: Any = None, weight: Tensor | None = None, eps: Any = None
) -> Tensor:
    """Mean square 1 over the last dimensions. `eps` defaults to the working precision's."""
    check_tensor(input, "input of rms_norm")
    if eps is None:
        eps = float(np.finfo(working(real(input.dtype)).numpy).eps)
    return _over_last("rms_norm", input, normalized_shape, weight, None, eps)


def _by_channel(
    name: str,
    x: Tensor,
    running: tuple[Tensor | None, Tensor | None],
    affine: tuple[Tensor | None, Tensor | None],
    eps: Any,
    measured: list[int] | None,
) -> Tensor:
    """Normalize by the statistics over the `measured` dimensions, or else by the running ones."""
    mean, variance = running
    if measured is not None:
        require(
            mean is None and variance is None,
            f"{name} cannot update running_mean and running_var, since a formula writes no input",
            "pass None for both, and compute the new ones with oplib.mean and oplib.var",
        )
        rows = Rows(x, measured, name)
        return _normalized(name, x, _statistics(name, x, rows, eps), rows.of, *affine)
    for parameter, each in (("running_mean", mean), ("running_var", variance)):
        check_tensor(each, f"{parameter} of {name}")
        check_shape(each, f"{parameter} of {name}", _channel(x.shape))
    assert variance is not None
    small = scalar(eps, working(real(x.dtype)), f"eps of {name}")
    scale = stage(
        f"{name}_scale",
        variance.shape,
        lambda c: te.rsqrt(cast(variance(c), small.dtype) + small),
        "elemwise",
    )
    return _normalized(name, x, (mean, scale), _channel, *affine)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Tensor:
    """Normalize each channel by the running statistics, or in `training` by the batch's.

    No running statistic is updated, so `momentum` only holds its place in PyTorch's order.
    """
    check_tensor(input, "input of batch_norm", 2)
    measured = [0, *range(2, input.ndim)] if training else None
    running = running_mean, running_var
    return _by_channel("batch_norm", input, running, (weight, bias), eps, measured)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Tensor:
    """Normalize each channel of each item. `momentum` is as in `batch_norm`."""
    check_tensor(input, "input of instance_norm", 3)
    measured = list(range(2, input.ndim)) if use_input_stats else None
    running = running_mean, running_var
    return _by_channel("instance_norm", input, running, (weight, bias), eps, measured)


def group_norm(
    input: Tensor,
    num_groups: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Any = 1e-5,
) -> Tensor:
    """Normalize each group of channels of each item."""
    check_tensor(input, "input of group_norm", 2)
    groups = integer(num_groups, "num_groups of group_norm", 1)
    misfit = f"num_groups of group_norm is {groups}, which does not divide the channels of "
    source, size = divided(input, input.shape[1], groups, misfit + described(input))
    grouped = reshaped(source, replaced(input.shape, 1, groups, size), "group_norm_groups")
    rows = Rows(grouped, list(range(2, grouped.ndim)), "group_norm")
    statistics = _statistics("group_norm", grouped, rows, eps)

    def row(at: Sequence[Any]) -> Sequence[Any]:
        return at[0], 0 if isinstance(groups, int) and groups == 1 else at[1] // size

    return _normalized("group_norm", input, statistics, row, weight, bias)


def local_response_norm(
    input: Tensor, size: Any, alpha: Any = 1e-4, beta: Any = 0.75, k: Any = 1.0, *, axis: int = 1
) -> Tensor:
    """Divide by (k + alpha * the mean square of `size` neighbouring channels) ** beta."""
    name = "local_response_norm"
    check_tensor(input, f"input of {name}", 1)
    along, taps = dimension(input, axis, name), integer(size, f"size of {name}", 1)
    wide = working(real(input.dtype))
    scale, power, shift = (scalar(e, wide, f"each option of {name}") for e in (alpha, beta, k))
    window = Window(taps, before=taps // 2, after=(taps - 1) // 2)
    source, r = (
        with_margins(f"{name}_pad", input, {along: window}, 0),
        te.reduce_axis((0, taps), "r"),
    )

    def squares(*at: Any) -> Any:
        value = cast(source(*replaced(at, along, at[along] + r)), wide)
        return te.sum(value * value, axis=r)

    total = stage(f"{name}_squares", input.shape, squares)

    def element(*at: Any) -> Any:
        divisor = te.power(shift + scale * total(*at) / cast(taps, wide), power)
        return cast(cast(input(*at), wide) / divisor, real(input.dtype))

    return stage(name, input.shape, element, "broadcast")


def unit_length(x: Tensor, axis: Any, least_square: Any) -> Tensor:
    """`x` over its Euclidean length along `axis`, whose square is taken to be at least this."""
    rows = Rows(x, axis, "l2_normalize")
    wide = working(real(x.dtype))
    least = scalar(least_square, wide, "eps of l2_normalize")
    total = rows.reduce("l2_normalize_squares", te.sum, lambda *at: cast(x(*at), wide) ** 2)

    def element(*at: Any) -> Any:
        length = te.sqrt(te.max(total(*rows.of(at)), least))
        return cast(cast(x(*at), wide) / length, real(x.dtype))

    return stage("l2_normalize", x.shape, element, "broadcast")
