"""topi's pooling."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from treadle.compat.topi.convolutions import sliding
from treadle.compat.topi.utils import as_compute, check_tensor, labelled
from treadle.errors import ExpressionError
from treadle.oplib import pooling
from treadle.oplib.checks import check_choice, integers

__all__ = ["adaptive_pool", "global_pool", "pool", "pool2d"]


def _as_pool(result: Any, data: Any, pool_type: str) -> Any:
    total = result if pool_type == "max" else labelled(result.op.input_tensors[0], "pool_sum")
    if (source := total.op.input_tensors[0]) is not data:
        as_compute(source, "pad_temp")
    return labelled(result, f"pool_{pool_type}")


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
    check_choice(pool_type, "pool_type of topi.nn.pool2d", "max", "avg")
    axes = _image_axes(data, layout)
    # Unlike PyTorch, TVM keeps a last window that starts in the padding.
    windows = {
        at: dataclasses.replace(each, overhang=each.stride - 1 if ceil_mode else 0)
        for at, each in zip(axes, sliding("pool2d", kernel, stride, padding, dilation), strict=True)
    }
    if pool_type == "max":
        return _as_pool(pooling.max_pool("pool2d", data, windows), data, pool_type)
    return _as_pool(pooling.avg_pool("pool2d", data, windows, count_include_pad), data, pool_type)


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


def adaptive_pool(data: Any, output_size: Any, pool_type: str, layout: str = "NCHW") -> Any:
    check_choice(pool_type, "pool_type of topi.nn.adaptive_pool", "max", "avg")
    sizes = integers(output_size, "output_size of topi.nn.adaptive_pool", 2, 1)
    counts = dict(zip(_image_axes(data, layout), sizes, strict=True))
    result = pooling.adaptive_pool("adaptive_pool", data, counts, pool_type == "max")
    if pool_type == "max":
        return labelled(result, "adaptive_pool_max", "adaptive_pool_max")
    labelled(result.op.input_tensors[0], "adaptive_pool_sum", "adaptive_pool_sum")
    return labelled(result, "adaptive_pool_avg")


def global_pool(data: Any, pool_type: str, layout: str = "NCHW") -> Any:
    return adaptive_pool(data, 1, pool_type, layout)
