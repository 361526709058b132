"""topi's convolutions."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle import oplib
from treadle.compat.topi.utils import as_compute, check_tensor, labelled
from treadle.errors import ExpressionError
from treadle.ir.dtypes import as_dtype
from treadle.oplib.checks import check_choice, integer, integers, is_several, listed, require
from treadle.oplib.convolutions import convolution
from treadle.oplib.padding import padded
from treadle.oplib.sizes import agreeing
from treadle.oplib.stages import is_constant
from treadle.oplib.windows import Window

__all__ = [
    "conv1d",
    "conv1d_ncw",
    "conv1d_nwc",
    "conv1d_transpose_ncw",
    "conv2d",
    "conv2d_hwcn",
    "conv2d_nchw",
    "conv2d_nhwc",
    "conv2d_transpose_nchw",
    "conv3d_ncdhw",
    "conv3d_ndhwc",
    "conv3d_transpose_ncdhw",
    "depthwise_conv2d_nchw",
    "depthwise_conv2d_nhwc",
    "get_pad_tuple",
    "group_conv2d_nchw",
    "group_conv2d_nhwc",
]

FILTER_LAYOUTS = {
    "NCW": "OIW",
    "NWC": "WIO",
    "NCHW": "OIHW",
    "NHWC": "HWIO",
    "HWCN": "HWIO",
    "NCDHW": "OIDHW",
    "NDHWC": "DHWIO",
}
_AXES = {"N": "nn", "C": "ff", "D": "zz", "H": "yy", "W": "xx"}


def get_pad_tuple(padding: Any, kernel: Sequence[Any]) -> tuple[Any, ...]:
    """The widths before and then after, as (top, left, bottom, right), for any number of axes.

    `padding` is those, or one for each axis, or one for all, or "SAME" or "VALID".
    """
    sizes = listed(kernel)
    if isinstance(padding, str):
        if padding not in ("SAME", "VALID"):
            raise ExpressionError(f"unknown padding {padding!r}", hint='use "SAME" or "VALID"')
        totals = [size - 1 if padding == "SAME" else 0 for size in sizes]
        return *((each + 1) // 2 for each in totals), *(each // 2 for each in totals)
    if is_several(padding) and len(padding) == 2 * len(sizes):
        return tuple(integers(padding, "padding", len(padding)))
    return tuple(integers(padding, "padding", len(sizes))) * 2


def sliding(
    function: str, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any
) -> list[Window]:
    """The windows along the depth, the height and the width, or the last `rank` of them."""
    options = {"kernel": kernel, "stride": stride, "dilation": dilation}
    taps, steps, gaps = (
        integers(e, f"{n} of topi.nn.{function}", rank, 1) for n, e in options.items()
    )
    sides = get_pad_tuple(padding, [each.reach for each in map(Window, taps, steps, gaps)])
    margins = integers(sides, f"padding of topi.nn.{function}", 2 * rank, 0)
    return list(map(Window, taps, steps, gaps, margins[:rank], margins[rank:]))


def _convolved(
    name: str,
    operands: tuple[Any, Any],
    layouts: tuple[str, str],
    options: tuple[Any, Any, Any],
    out_dtype: object,
    groups: Any = 1,
) -> Any:
    """A padded copy of the input, and the sum that reads it. A depthwise one has no `groups`."""
    (x, weight), (order, weight_order) = operands, layouts
    check_tensor(x, f"nn.{name}", len(order))
    check_tensor(weight, f"nn.{name}", len(order))
    taps = [weight.shape[weight_order.index(axis)] for axis in "DHW" if axis in order]
    if groups is None or is_constant(groups, 1):
        channels = [[e if e == "C" else None for e in each.replace("I", "C")] for each in layouts]
        x, weight = agreeing(operands, channels)
    if groups is None:
        groups = x.shape[order.index("C")]
    else:
        groups = integer(groups, f"groups of topi.nn.{name}", 1)
    windows, dtype = sliding(name, len(taps), taps, *options), as_dtype(out_dtype or x.dtype)
    total = convolution(name, x, weight, windows, layouts, dtype, groups, always_pad=True)
    as_compute(total.op.input_tensors[0], "pad_temp")
    return labelled(total, name, name, [_AXES[axis] for axis in order])


def _layouts(rank: int, order: Any, weight_order: Any) -> tuple[str, str]:
    check_choice(order, "the layout", *(each for each in FILTER_LAYOUTS if len(each) == rank + 2))
    usual = FILTER_LAYOUTS[order]
    is_valid = sorted(weight_order or usual) == sorted(usual)
    require(is_valid, f"the kernel's layout must have the letters of {usual}, not {weight_order!r}")
    return order, weight_order or usual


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
    if isinstance(dilation, str):  # Before 0.5: (..., padding, layout, out_dtype).
        out_dtype = out_dtype if data_layout == "NCHW" else data_layout
        dilation, layout = 1, dilation
    if kernel_layout and not str(kernel_layout).isupper():  # Before 0.10.
        kernel_layout, out_dtype = "", kernel_layout
    layouts, options = (
        _layouts(2, layout or data_layout, kernel_layout),
        (strides, padding, dilation),
    )
    return _convolved(f"conv2d_{layouts[0].lower()}", (input, filter), layouts, options, out_dtype)


def _conv1d(
    operands: tuple[Any, Any],
    options: tuple[Any, Any, Any],
    groups: Any = 1,
    data_layout: str = "NCW",
    kernel_layout: Any = "",
    out_dtype: object = None,
    *,
    layout: str | None = None,
) -> Any:
    if kernel_layout and not str(kernel_layout).isupper():  # Before 0.10.
        kernel_layout, out_dtype = "", kernel_layout
    layouts = _layouts(1, layout or data_layout, kernel_layout)
    return _convolved(f"conv1d_{layouts[0].lower()}", operands, layouts, options, out_dtype, groups)


def conv1d(
    data: Any,
    kernel: Any,
    strides: Any = 1,
    padding: Any = "VALID",
    dilation: Any = 1,
    *rest: Any,
    **named: Any,
) -> Any:
    """The rest are `groups`, which early releases lack, the two layouts, and `out_dtype`."""
    rest = (1, *rest) if rest and isinstance(rest[0], str) else rest
    return _conv1d((data, kernel), (strides, padding, dilation), *rest, **named)


def _named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    return function


def _plain(order: str) -> Callable[..., Any]:
    name, layouts = f"conv{len(order) - 2}d_{order.lower()}", (order, FILTER_LAYOUTS[order])

    def convolve(
        Input: Any,
        Filter: Any,
        stride: Any = 1,
        padding: Any = "VALID",
        dilation: Any = 1,
        out_dtype: Any = None,
        *,
        strides: Any = None,
    ) -> Any:
        if isinstance(dilation, str):  # Before 0.5 there was no dilation.
            dilation, out_dtype = 1, dilation
        options = stride if strides is None else strides, padding, dilation
        return _convolved(name, (Input, Filter), layouts, options, out_dtype)

    return _named(name, convolve)


def _grouped(name: str, order: str) -> Callable[..., Any]:
    def convolve(
        Input: Any,
        Filter: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: Any = 1,
        out_dtype: Any = None,
    ) -> Any:
        if isinstance(groups, str):  # Before 0.9 conv3d had no groups.
            groups, out_dtype = 1, groups
        layouts, options = (order, FILTER_LAYOUTS[order]), (stride, padding, dilation)
        return _convolved(name, (Input, Filter), layouts, options, out_dtype, groups)

    return _named(name, convolve)


def _depthwise(order: str, weight_order: str, axes: str) -> Callable[..., Any]:
    name = f"depthwise_conv2d_{order.lower()}"

    def convolve(
        Input: Any,
        Filter: Any,
        stride: Any,
        padding: Any,
        dilation: Any = 1,
        kernel_layout: Any = None,
        out_dtype: Any = None,
    ) -> Any:
        """In the filter's layout, O is the input's channel and I the multiplier."""
        if not str(kernel_layout).isupper():  # Early releases lack it.
            kernel_layout, out_dtype = None, kernel_layout or out_dtype
        own = _layouts(2, order, kernel_layout or weight_order)[1]
        layouts, options = (
            (order, own.replace("O", "C").replace("I", "M")),
            (stride, padding, dilation),
        )
        total = _convolved(name, (Input, Filter), layouts, options, out_dtype, None)
        as_compute(total.op.input_tensors[0], "PaddedInput")
        return labelled(total, "DepthwiseConv2d", name, axes, ["di", "dj"])

    return _named(name, convolve)


def _transposed(order: str) -> Callable[..., Any]:
    rank = len(order) - 2
    name = f"conv{rank}d_transpose_{order.lower()}"

    def convolve(
        Input: Any, Filter: Any, strides: Any, padding: Any, out_dtype: Any, output_padding: Any = 0
    ) -> Any:
        """The filter's shape is (in, out, ...). The padding is cropped off the result."""
        check_tensor(Input, f"nn.{name}", rank + 2)
        check_tensor(Filter, f"nn.{name}", rank + 2)
        dtype = as_dtype(out_dtype or Input.dtype)
        operands = (e if e.dtype is dtype else e.astype(dtype) for e in (Input, Filter))
        whole = getattr(oplib, f"conv_transpose{rank}d")(*operands, stride=strides)
        extras = integers(output_padding, f"output_padding of topi.nn.{name}", rank, 0)
        windows = sliding(name, rank, Filter.shape[2:], strides, padding, 1)
        widths = [(-e.before, extra - e.after) for e, extra in zip(windows, extras, strict=True)]
        for size, (before, after) in zip(whole.shape[2:], widths, strict=True):
            require(size + before + after > 0, f"padding of topi.nn.{name} leaves no output")
        return labelled(padded(whole, [(0, 0), (0, 0), *widths], 0, name), name, name)

    return _named(name, convolve)


conv1d_ncw, conv1d_nwc = _plain("NCW"), _plain("NWC")
conv2d_nchw, conv2d_nhwc, conv2d_hwcn = _plain("NCHW"), _plain("NHWC"), _plain("HWCN")
conv3d_ncdhw, conv3d_ndhwc = _grouped("conv3d_ncdhw", "NCDHW"), _grouped("conv3d_ndhwc", "NDHWC")
group_conv2d_nchw = _grouped("group_conv2d_nchw", "NCHW")
group_conv2d_nhwc = _grouped("group_conv2d_nhwc", "NHWC")
depthwise_conv2d_nchw = _depthwise("NCHW", "OIHW", "bcij")
depthwise_conv2d_nhwc = _depthwise("NHWC", "HWOI", "bijc")
conv1d_transpose_ncw, conv2d_transpose_nchw = _transposed("NCW"), _transposed("NCHW")
conv3d_transpose_ncdhw = _transposed("NCDHW")
