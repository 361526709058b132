"""The computes that `topi.x86` and `topi.cuda` pair with their schedules: those of `topi.nn`."""

from typing import Any

from treadle.compat.topi import convolutions, nn

__all__ = [
    "conv2d_nchw",
    "dense",
    "dense_int8",
    "dense_large_batch",
    "dense_nopack",
    "dense_pack",
    "dense_small_batch",
]

dense = dense_int8 = dense_large_batch = dense_nopack = dense_pack = dense_small_batch = nn.dense


def conv2d_nchw(
    data: Any, kernel: Any, strides: Any, padding: Any, dilation: Any, out_dtype: Any = "float32"
) -> Any:
    return convolutions.conv2d_nchw(data, kernel, strides, padding, dilation, out_dtype)
