"""topi's two-dimensional convolutions."""

from collections.abc import Sequence
from typing import Any

from treadle import te
from treadle.compat.topi.nn import pad
from treadle.compat.topi.utils import check_tensor, differ
from treadle.errors import ExpressionError

__all__ = ["conv2d", "conv2d_hwcn", "conv2d_nchw", "conv2d_nhwc", "get_pad_tuple"]

_FILTER_LAYOUTS = {"NCHW": "OIHW", "NHWC": "HWIO", "HWCN": "HWIO"}
_AXES = {"N": "nn", "C": "ff", "H": "yy", "W": "xx"}


def pair(given: Any) -> tuple[Any, Any]:
    """One number for both height and width, or one for each."""
    if not isinstance(given, Sequence):
        return given, given
    if len(given) != 2:
        raise ExpressionError(f"expected one number or two, not {given!r}")
    return given[0], given[1]


def get_pad_tuple(padding: Any, kernel: Sequence[Any]) -> tuple[Any, ...]:
    """(top, left, bottom, right) for one number, two or four, "SAME" or "VALID"."""
    if isinstance(padding, str):
        if padding not in ("SAME", "VALID"):
            raise ExpressionError(f"unknown padding {padding!r}", hint='use "SAME" or "VALID"')
        height, width = (size - 1 if padding == "SAME" else 0 for size in kernel)
        return (height + 1) // 2, (width + 1) // 2, height // 2, width // 2
    if isinstance(padding, Sequence) and len(padding) == 4:
        return tuple(padding)
    return pair(padding) * 2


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
    filter_order, dtype = kernel_layout or _FILTER_LAYOUTS[order], out_dtype or input.dtype
    size = dict(zip(order, input.shape, strict=True))
    taps = dict(zip(filter_order, filter.shape, strict=True))
    if differ(size["C"], taps["I"]):
        raise ExpressionError(
            f"{input.name} has {size['C']} channels, but {filter.name} takes {taps['I']}"
        )
    step, gap = (dict(zip("HW", pair(each), strict=True)) for each in (strides, dilation))
    reach = {axis: (taps[axis] - 1) * gap[axis] + 1 for axis in "HW"}
    top, left, bottom, right = get_pad_tuple(padding, list(reach.values()))
    before, after = {"H": top, "W": left}, {"H": bottom, "W": right}
    margins = ([side.get(axis, 0) for axis in order] for side in (before, after))
    padded = pad(input, next(margins), next(margins), name="pad_temp")
    shape = {"N": size["N"], "C": taps["O"]}
    for axis in "HW":
        shape[axis] = (size[axis] + before[axis] + after[axis] - reach[axis]) // step[axis] + 1
    names = {"I": "rc", "H": "ry", "W": "rx"}
    over = {
        axis: te.reduce_axis((0, taps[axis]), names[axis]) for axis in filter_order if axis != "O"
    }

    def element(*indices: Any) -> Any:
        at = dict(zip(order, indices, strict=True))
        read = {axis: at[axis] * step[axis] + over[axis] * gap[axis] for axis in "HW"}
        read |= {"N": at["N"], "C": over["I"]}
        value = padded(*(read[axis] for axis in order))
        weight = filter(*(over.get(axis, at["C"]) for axis in filter_order))
        return te.sum(value.astype(dtype) * weight.astype(dtype), axis=list(over.values()))

    name, axes = f"conv2d_{order.lower()}", [_AXES[axis] for axis in order]
    return te.compute([shape[axis] for axis in order], element, name, name, varargs_names=axes)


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
