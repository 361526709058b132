"""NumPy's answers for convolutions, products and norms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from treadle.compat.topi.convolutions import FILTER_LAYOUTS, get_pad_tuple
from treadle.oplib.checks import integers

__all__ = [
    "batch_matmul",
    "conv1d_ncw_python",
    "conv1d_transpose_ncw_python",
    "conv2d_hwcn_python",
    "conv2d_nchw_python",
    "conv2d_nhwc_python",
    "conv2d_transpose_nchw_python",
    "conv3d_ncdhw_python",
    "conv3d_ndhwc_python",
    "conv3d_transpose_ncdhw_python",
    "dense",
    "depthwise_conv2d_python_nchw",
    "depthwise_conv2d_python_nhwc",
    "dilate_python",
    "l2_normalize_python",
    "log_softmax_python",
    "lrn_python",
    "softmax_python",
]

Array = NDArray[Any]


def _wide(*arrays: Array) -> Any:
    return np.int64 if all(each.dtype.kind in "biu" for each in arrays) else np.float64


def conv2d_nchw_python(a_np: Array, w_np: Array, stride: Any, padding: Any, groups: int = 1) -> Any:
    """For any number of spatial axes. Sums in 64 bits. Floats come back in the input's dtype."""
    rank, wide, sides = a_np.ndim - 2, _wide(a_np, w_np), get_pad_tuple(padding, w_np.shape[2:])
    padded = np.pad(
        a_np.astype(wide), [(0, 0), (0, 0), *zip(sides[:rank], sides[rank:], strict=True)]
    )
    steps = [slice(None, None, each) for each in integers(stride, "stride", rank, 1)]
    windows = sliding_window_view(padded, w_np.shape[2:], tuple(range(2, a_np.ndim)))[:, :, *steps]
    parts = zip(np.split(windows, groups, 1), np.split(w_np.astype(wide), groups), strict=True)
    subscripts = f"nc{'dhw'[:rank]}{'zyx'[:rank]},fc{'zyx'[:rank]}->nf{'dhw'[:rank]}"
    result = np.concatenate([np.einsum(subscripts, *each, optimize=True) for each in parts], axis=1)
    return np.ascontiguousarray(result, a_np.dtype if a_np.dtype.kind == "f" else wide)


def _in_layout(order: str) -> Any:
    spatial = "DHW"[2 - len(order) :]

    def convolve(a_np: Array, w_np: Array, stride: Any, padding: Any, groups: int = 1) -> Any:
        images = np.einsum(f"{order}->NC{spatial}", a_np)
        filters = np.einsum(f"{FILTER_LAYOUTS[order]}->OI{spatial}", w_np)
        result = conv2d_nchw_python(images, filters, stride, padding, groups)
        return np.einsum(f"NC{spatial}->{order}", result).copy()

    return convolve


conv2d_nhwc_python, conv2d_hwcn_python = _in_layout("NHWC"), _in_layout("HWCN")
conv3d_ncdhw_python, conv3d_ndhwc_python = _in_layout("NCDHW"), _in_layout("NDHWC")


def conv1d_ncw_python(a_np: Array, w_np: Array, stride: Any, padding: Any, dilation: Any) -> Any:
    filters = dilate_python(w_np, [1, 1, *integers(dilation, "dilation", 1, 1)])
    return conv2d_nchw_python(a_np, filters, stride, padding)


def conv2d_transpose_nchw_python(
    a_np: Array, w_np: Array, stride: Any, padding: Any, output_padding: Any = 0
) -> Any:
    """For any number of spatial axes."""
    rank, taps = a_np.ndim - 2, w_np.shape[2:]
    spread = dilate_python(a_np, [1, 1, *integers(stride, "stride", rank, 1)])
    extras, sides = (
        integers(output_padding, "output_padding", rank, 0),
        get_pad_tuple(padding, taps),
    )
    margins = [*(n - 1 for n in taps), *(n - 1 + e for n, e in zip(taps, extras, strict=True))]
    filters = np.flip(w_np, tuple(range(2, w_np.ndim))).swapaxes(0, 1)
    whole = conv2d_nchw_python(spread, filters, 1, margins)
    kept = [slice(sides[at], -sides[rank + at] or None) for at in range(rank)]
    return whole[:, :, *kept].copy()


conv1d_transpose_ncw_python = conv3d_transpose_ncdhw_python = conv2d_transpose_nchw_python


def depthwise_conv2d_python_nchw(
    input_np: Array, filter_np: Array, stride: Any, padding: Any
) -> Any:
    filters = filter_np.reshape(-1, 1, *filter_np.shape[2:])
    return conv2d_nchw_python(input_np, filters, stride, padding, groups=input_np.shape[1])


def depthwise_conv2d_python_nhwc(
    input_np: Array, filter_np: Array, stride: Any, padding: Any
) -> Any:
    images, filters = input_np.transpose(0, 3, 1, 2), filter_np.transpose(2, 3, 0, 1)
    return (
        depthwise_conv2d_python_nchw(images, filters, stride, padding).transpose(0, 2, 3, 1).copy()
    )


def dilate_python(input_np: Array, strides: Sequence[int], dilation_value: float = 0.0) -> Array:
    shape = [(size - 1) * step + 1 for size, step in zip(input_np.shape, strides, strict=True)]
    result = np.full(shape, dilation_value, input_np.dtype)
    result[tuple(slice(None, None, step) for step in strides)] = input_np
    return result


def batch_matmul(
    x: Array, y: Array, out_dtype: Any = None, trans_x: bool = False, trans_y: bool = True
) -> Any:
    left, right = x.swapaxes(1, 2) if trans_x else x, y.swapaxes(1, 2) if trans_y else y
    return (left.astype(_wide(x, y)) @ right.astype(_wide(x, y))).astype(out_dtype or x.dtype)


def dense(
    x: Array,
    y: Array,
    bias: Any,
    use_bias: bool = False,
    use_relu: bool = False,
    out_dtype: Any = None,
) -> Any:
    result = batch_matmul(x[None], y[None], out_dtype)[0]
    result += bias.astype(result.dtype) if use_bias else 0
    return np.maximum(result, 0) if use_relu else result


def log_softmax_python(a_np: Array, axis: int = 1) -> Any:
    shifted = a_np - a_np.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax_python(a_np: Array, axis: int = 1) -> Any:
    exp = np.exp(a_np - a_np.max(axis, keepdims=True))
    return exp / exp.sum(axis, keepdims=True)


def lrn_python(a_np: Array, size: int, axis: int, bias: float, alpha: float, beta: float) -> Any:
    widths = [(0, 0)] * a_np.ndim
    widths[axis] = size // 2, (size - 1) // 2
    squares = sliding_window_view(np.pad(a_np.astype(np.float64) ** 2, widths), size, axis)
    return (a_np / (bias + alpha * squares.mean(-1)) ** beta).astype(a_np.dtype)


def l2_normalize_python(a_np: Array, eps: float, axis: Any = None) -> Any:
    along = tuple(axis) if isinstance(axis, list) else axis
    squares = (a_np.astype(np.float64) ** 2).sum(along, keepdims=True)
    return (a_np / np.sqrt(np.maximum(squares, eps))).astype(a_np.dtype)
