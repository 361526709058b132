"""`topi.testing`: reference implementations in NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from treadle.compat.topi.convolutions import get_pad_tuple
from treadle.oplib.checks import integers

__all__ = [
    "conv2d_hwcn_python",
    "conv2d_nchw_python",
    "conv2d_nhwc_python",
    "depthwise_conv2d_python_nchw",
    "dilate_python",
    "log_softmax_python",
    "softmax_python",
]

Array = NDArray[Any]


def conv2d_nchw_python(a_np: Array, w_np: Array, stride: Any, padding: Any, groups: int = 1) -> Any:
    """Sums in 64 bits. Floats come back in the input's dtype."""
    top, left, bottom, right = get_pad_tuple(padding, w_np.shape[2:])
    is_whole = a_np.dtype.kind in "biu" and w_np.dtype.kind in "biu"
    wide = np.int64 if is_whole else np.float64
    padded = np.pad(a_np.astype(wide), [(0, 0), (0, 0), (top, bottom), (left, right)])
    down, across = integers(stride, "stride", 2, 1)
    windows = sliding_window_view(padded, w_np.shape[2:], axis=(2, 3))[:, :, ::down, ::across]
    parts = zip(np.split(windows, groups, 1), np.split(w_np.astype(wide), groups), strict=True)
    sums = [np.einsum("nchwyx,fcyx->nfhw", *each, optimize=True) for each in parts]
    result = np.concatenate(sums, axis=1)
    return np.ascontiguousarray(result, a_np.dtype if a_np.dtype.kind == "f" else wide)


def conv2d_nhwc_python(a_np: Array, w_np: Array, stride: Any, padding: Any, groups: int = 1) -> Any:
    images, filters = a_np.transpose(0, 3, 1, 2), w_np.transpose(3, 2, 0, 1)
    return conv2d_nchw_python(images, filters, stride, padding, groups).transpose(0, 2, 3, 1).copy()


def conv2d_hwcn_python(a_np: Array, w_np: Array, stride: Any, padding: Any) -> Any:
    images, filters = a_np.transpose(3, 2, 0, 1), w_np.transpose(3, 2, 0, 1)
    return conv2d_nchw_python(images, filters, stride, padding).transpose(2, 3, 1, 0).copy()


def depthwise_conv2d_python_nchw(
    input_np: Array, filter_np: Array, stride: Any, padding: Any
) -> Any:
    filters = filter_np.reshape(-1, 1, *filter_np.shape[2:])
    return conv2d_nchw_python(input_np, filters, stride, padding, groups=input_np.shape[1])


def dilate_python(input_np: Array, strides: Sequence[int], dilation_value: float = 0.0) -> Array:
    shape = [(size - 1) * step + 1 for size, step in zip(input_np.shape, strides, strict=True)]
    result = np.full(shape, dilation_value, input_np.dtype)
    result[tuple(slice(None, None, step) for step in strides)] = input_np
    return result


def log_softmax_python(a_np: Array, axis: int = 1) -> Any:
    shifted = a_np - a_np.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax_python(a_np: Array, axis: int = 1) -> Any:
    exp = np.exp(a_np - a_np.max(axis, keepdims=True))
    return exp / exp.sum(axis, keepdims=True)
