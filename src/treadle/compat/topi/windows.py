"""topi's depthwise convolution and pooling."""

from collections.abc import Sequence
from typing import Any

from treadle import te
from treadle.compat.topi import tags
from treadle.compat.topi.convolutions import get_pad_tuple, pair
from treadle.compat.topi.nn import pad
from treadle.compat.topi.utils import check_tensor, declare, differ
from treadle.errors import ExpressionError

__all__ = ["depthwise_conv2d_nchw", "global_pool", "pool", "pool2d"]


def depthwise_conv2d_nchw(
    Input: Any, Filter: Any, stride: Any, padding: Any, dilation: Any = 1, out_dtype: Any = None
) -> Any:
    """The filter's shape is (channels, multiplier, height, width)."""
    check_tensor(Input, "nn.depthwise_conv2d_nchw", 4)
    check_tensor(Filter, "nn.depthwise_conv2d_nchw", 4)
    (batch, channels, *image), (own, multiplier, *taps) = Input.shape, Filter.shape
    if differ(channels, own):
        raise ExpressionError(
            f"{Input.name} has {channels} channels, but {Filter.name} takes {own}"
        )
    steps, gaps, dtype = pair(stride), pair(dilation), out_dtype or Input.dtype
    reach = [(count - 1) * gap + 1 for count, gap in zip(taps, gaps, strict=True)]
    top, left, bottom, right = get_pad_tuple(padding, reach)
    padded = pad(Input, [0, 0, top, left], [0, 0, bottom, right], name="PaddedInput")
    sizes = [(padded.shape[2 + at] - reach[at]) // steps[at] + 1 for at in range(len(image))]
    di, dj = te.reduce_axis((0, taps[0]), "di"), te.reduce_axis((0, taps[1]), "dj")

    def element(b: Any, c: Any, i: Any, j: Any) -> Any:
        value = padded[b, c // multiplier, i * steps[0] + di * gaps[0], j * steps[1] + dj * gaps[1]]
        weight = Filter[c // multiplier, c % multiplier, di, dj]
        return te.sum(value.astype(dtype) * weight.astype(dtype), axis=[di, dj])

    shape = [batch, channels * multiplier, *sizes]
    return te.compute(shape, element, "DepthwiseConv2d", "depthwise_conv2d_nchw")


def _image_axes(data: Any, layout: str) -> tuple[int, int]:
    if layout not in ("NCHW", "NHWC"):
        raise ExpressionError(f"unknown layout {layout!r}", hint="use NCHW or NHWC")
    check_tensor(data, "nn.pool2d", 4)
    return layout.index("H"), layout.index("W")


def pool2d(
    data: Any,
    kernel: Sequence[Any],
    stride: Sequence[Any],
    dilation: Sequence[Any],
    padding: Sequence[Any],
    pool_type: str,
    ceil_mode: bool = False,
    layout: str = "NCHW",
    count_include_pad: bool = True,
) -> Any:
    """The "max" or the "avg" of each window. `padding` is (top, left, bottom, right)."""
    if pool_type not in ("max", "avg"):
        raise ExpressionError(f"unknown pool_type {pool_type!r}", hint='use "max" or "avg"')
    axes = _image_axes(data, layout)
    taps, steps, gaps = (dict(zip(axes, pair(x), strict=True)) for x in (kernel, stride, dilation))
    reach = {at: (taps[at] - 1) * gaps[at] + 1 for at in axes}
    before, after, spare, shape = [0] * 4, [0] * 4, [0] * 4, list(data.shape)
    margins = get_pad_tuple(padding, list(reach.values()))
    for side, at in enumerate(axes):
        before[at], after[at] = margins[side], margins[side + 2]
        spare[at] = after[at] + (steps[at] - 1 if ceil_mode else 0)
        shape[at] = (shape[at] + before[at] + spare[at] - reach[at]) // steps[at] + 1
    filler = te.min_value(data.dtype) if pool_type == "max" else 0
    padded = pad(data, before, spare, filler, "pad_temp") if any(before + spare) else data
    over = {at: te.reduce_axis((0, taps[at]), f"rv{side}") for side, at in enumerate(axes)}
    reducer = te.max if pool_type == "max" else te.sum
    # A mean fits 16 bits where its sum and its count do not.
    is_widened = pool_type == "avg" and data.dtype in ("float16", "bfloat16")
    sum_dtype = "float32" if is_widened else data.dtype

    def window(*where: Any) -> Any:
        read = [
            i * steps[at] + over[at] * gaps[at] if at in over else i for at, i in enumerate(where)
        ]
        return reducer(padded(*read).astype(sum_dtype), axis=list(over.values()))

    if pool_type == "max":
        return declare(shape, window, "pool_max", "pool_max")
    total = declare(shape, window, "pool_sum", "pool_sum")

    def counted(at: int, index: Any) -> Any:
        """How many taps of a window count, along one axis."""
        start, end = index * steps[at], before[at] + data.shape[at]
        least, limit = (0, end + after[at]) if count_include_pad else (before[at], end)
        first = te.max(least - start + gaps[at] - 1, 0) // gaps[at]
        return te.max(te.min((limit - start + gaps[at] - 1) // gaps[at], taps[at]) - first, 1)

    def mean(*where: Any) -> Any:
        down, across = (counted(at, where[at]) for at in axes)
        return te.div(total(*where), (down * across).astype(sum_dtype)).astype(data.dtype)

    return declare(shape, mean, "pool_avg", tags.ELEMWISE)


def pool(
    data: Any,
    kernel: Sequence[Any],
    stride: Sequence[Any],
    padding: Sequence[Any],
    pool_type: str,
    ceil_mode: bool = False,
    layout: str = "NCHW",
    count_include_pad: bool = True,
) -> Any:
    """`pool2d` before 0.8, which had no dilation."""
    rest = pool_type, ceil_mode, layout, count_include_pad
    return pool2d(data, kernel, stride, (1, 1), padding, *rest)


def global_pool(data: Any, pool_type: str, layout: str = "NCHW") -> Any:
    whole = [data.shape[at] for at in _image_axes(data, layout)]
    return pool(data, whole, (1, 1), (0, 0), pool_type, layout=layout)
