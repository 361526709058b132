"""topi's two-dimensional convolutions."""

from collections.abc import Sequence
from typing import Any

from treadle.compat.topi.utils import as_compute, check_tensor, labelled
from treadle.errors import ExpressionError
from treadle.ir.dtypes import as_dtype
from treadle.oplib.checks import integers
from treadle.oplib.convolutions import convolution
from treadle.oplib.windows import Window

__all__ = [
    "conv2d",
    "conv2d_hwcn",
    "conv2d_nchw",
    "conv2d_nhwc",
    "depthwise_conv2d_nchw",
    "get_pad_tuple",
]

_FILTER_LAYOUTS = {"NCHW": "OIHW", "NHWC": "HWIO", "HWCN": "HWIO"}
_AXES = {"N": "nn", "C": "ff", "H": "yy", "W": "xx"}


def get_pad_tuple(padding: Any, kernel: Sequence[Any]) -> tuple[Any, ...]:
    """(top, left, bottom, right) for one number, two or four, "SAME" or "VALID"."""
    if isinstance(padding, str):
        if padding not in ("SAME", "VALID"):
            raise ExpressionError(f"unknown padding {padding!r}", hint='use "SAME" or "VALID"')
        height, width = (size - 1 if padding == "SAME" else 0 for size in kernel)
        return (height + 1) // 2, (width + 1) // 2, height // 2, width // 2
    if isinstance(padding, Sequence) and len(padding) == 4:
        return tuple(padding)
    return tuple(integers(padding, "padding", 2)) * 2


def sliding(function: str, kernel: Any, stride: Any, padding: Any, dilation: Any) -> list[Window]:
    """The windows along the height and the width."""
    options = {"kernel": kernel, "stride": stride, "dilation": dilation}
    taps, steps, gaps = (
        integers(e, f"{n} of topi.nn.{function}", 2, 1) for n, e in options.items()
    )
    sides = get_pad_tuple(padding, [each.reach for each in map(Window, taps, steps, gaps)])
    margins = integers(sides, f"padding of topi.nn.{function}", 4, 0)
    return list(map(Window, taps, steps, gaps, margins[:2], margins[2:]))


def conv2d(
    input: Any,
    filter: Any,
    strides: Any,
    padding: Any,
    dilation: Any = 1,
    data_layout: Any = "NCHW",
    kernel_layout: Any = "",
    out_dtype: object = None,
    *,
    layout: str | None = None,
) -> Any:
    """A padded copy of the input, and the sum that reads it."""
    if isinstance(dilation, str):  # Before 0.5: (..., padding, layout, out_dtype).
        out_dtype = out_dtype if data_layout == "NCHW" else data_layout
        dilation, layout = 1, dilation
    if kernel_layout and sorted(str(kernel_layout)) != sorted("OIHW"):  # Before 0.10.
        kernel_layout, out_dtype = "", kernel_layout
    order = layout or data_layout
    if order not in _FILTER_LAYOUTS:
        raise ExpressionError(f"unknown layout {order!r}", hint=f"use {', '.join(_FILTER_LAYOUTS)}")
    check_tensor(input, "nn.conv2d", 4)
    check_tensor(filter, "nn.conv2d", 4)
    filter_order, dtype = (
        kernel_layout or _FILTER_LAYOUTS[order],
        as_dtype(out_dtype or input.dtype),
    )
    taps = [filter.shape[filter_order.index(axis)] for axis in "HW"]
    windows, name = sliding("conv2d", taps, strides, padding, dilation), f"conv2d_{order.lower()}"
    total = convolution(name, input, filter, windows, (order, filter_order), dtype, always_pad=True)
    as_compute(total.op.input_tensors[0], "pad_temp")
    return labelled(total, name, name, [_AXES[axis] for axis in order])


def depthwise_conv2d_nchw(
    Input: Any, Filter: Any, stride: Any, padding: Any, dilation: Any = 1, out_dtype: Any = None
) -> Any:
    """The filter's shape is (channels, multiplier, height, width)."""
    name = "depthwise_conv2d_nchw"
    check_tensor(Input, f"nn.{name}", 4)
    check_tensor(Filter, f"nn.{name}", 4)
    windows = sliding(name, Filter.shape[2:], stride, padding, dilation)
    options = ("NCHW", "CMHW"), as_dtype(out_dtype or Input.dtype), Input.shape[1]
    total = convolution(name, Input, Filter, windows, *options, always_pad=True)
    as_compute(total.op.input_tensors[0], "PaddedInput")
    return labelled(total, "DepthwiseConv2d", name, "bcij", ["di", "dj"])


def _in_layout(order: str) -> Any:
    def convolve(
        Input: Any, Filter: Any, stride: Any, padding: Any, dilation: Any = 1, out_dtype: Any = None
    ) -> Any:
        if isinstance(dilation, str):  # Before 0.5 there was no dilation.
            dilation, out_dtype = 1, dilation
        return conv2d(Input, Filter, stride, padding, dilation, order, "", out_dtype)

    convolve.__name__ = convolve.__qualname__ = f"conv2d_{order.lower()}"
    return convolve


conv2d_nchw, conv2d_nhwc, conv2d_hwcn = map(_in_layout, _FILTER_LAYOUTS)
