"""Pooling, as in `torch.nn.functional`."""

import math
from collections.abc import Mapping
from typing import Any

from treadle import te
from treadle.ir.dtypes import INT64, DType
from treadle.ir.ops import cast
from treadle.oplib.checks import check_tensor, integer, integers, listed, require
from treadle.oplib.sizes import constant
from treadle.oplib.stages import Formula, count, is_constant, stage, summing, working
from treadle.oplib.windows import Window, Windows, window_counts, with_margins
from treadle.tensor.operation import Tensor
from treadle.tensor.whole import described


def _pooled(name: str, x: Tensor, windows: Windows, reducer: Formula, dtype: DType) -> Tensor:
    """The reduction of each window, in which padding counts for nothing."""
    shape, is_sum = window_counts(name, x, windows), reducer is te.sum
    filler = 0 if is_sum else -math.inf if dtype.is_float else te.min_value(dtype)
    source = with_margins(f"{name}_pad", x, windows, filler)
    over = {at: te.reduce_axis((0, windows[at].taps), f"rv{n}") for n, at in enumerate(windows)}

    def element(*axes: Any) -> Any:
        read = [windows[at].index(i, over[at]) if at in over else i for at, i in enumerate(axes)]
        return reducer(cast(source(*read), dtype), axis=[*over.values()])

    return stage(
        f"{name}_sum" if is_sum else name, shape, element, "pool_sum" if is_sum else "pool_max"
    )


def _averaged(name: str, total: Tensor, divisor: Formula, dtype: DType) -> Tensor:
    """Integers are rounded towards zero."""

    def element(*axes: Any) -> Any:
        return cast(te.div(total(*axes), cast(divisor(*axes), total.dtype)), dtype)

    return stage(name, total.shape, element, "elemwise")


def max_pool(name: str, x: Tensor, windows: Windows) -> Tensor:
    return _pooled(name, x, windows, te.max, x.dtype)


def _taps_within(window: Window, position: Any, size: Any, with_padding: bool) -> Any:
    """How many taps of the window at `position` count towards its mean."""
    skipped = [window.overhang] + ([] if with_padding else [window.before, window.after])
    if all(is_constant(each, 0) for each in skipped):
        return window.taps
    start, end, gap = position * window.stride, window.before + size, window.dilation
    least, limit = (0, end + window.after) if with_padding else (window.before, end)
    first = te.max(least - start + gap - 1, 0) // gap
    return te.max(te.min((limit - start + gap - 1) // gap, window.taps) - first, 1)


def avg_pool(
    name: str, x: Tensor, windows: Windows, count_include_pad: bool, divisor: Any = None
) -> Tensor:
    def taps(*axes: Any) -> Any:
        if divisor is not None:
            return divisor
        pairs = windows.items()
        return count(_taps_within(e, axes[at], x.shape[at], count_include_pad) for at, e in pairs)

    total = _pooled(name, x, windows, te.sum, working(summing(x.dtype)))
    return _averaged(name, total, taps, x.dtype)


def adaptive_pool(name: str, x: Tensor, counts: Mapping[int, Any], is_max: bool) -> Tensor:
    """Pool each dimension in `counts` to that size. Windows may overlap and differ in length."""
    for at in counts:
        require(x.shape[at] > 0, f"input of {name} is empty along axis {at}: {described(x)}")
    if all(constant(n) != 0 and constant(x.shape[at] % n) == 0 for at, n in counts.items()):
        lengths = {at: 1 if n is x.shape[at] else x.shape[at] // n for at, n in counts.items()}
        windows = {
            at: Window(n, 1 if is_constant(counts[at], 1) else n) for at, n in lengths.items()
        }
        return max_pool(name, x, windows) if is_max else avg_pool(name, x, windows, True)

    def bounds(at: int, position: Any) -> tuple[Any, Any]:
        size, parts = x.shape[at], counts[at]
        return position * size // parts, ((position + 1) * size + parts - 1) // parts

    dtype = x.dtype if is_max else working(summing(x.dtype))

    def element(*axes: Any) -> Any:
        over = {at: te.reduce_axis(bounds(at, axes[at]), f"rv{n}") for n, at in enumerate(counts)}
        value = cast(x(*[over.get(at, i) for at, i in enumerate(axes)]), dtype)
        return (te.max if is_max else te.sum)(value, axis=[*over.values()])

    def taps(*axes: Any) -> Any:
        return count(
            end - start for start, end in (bounds(e, cast(axes[e], INT64)) for e in counts)
        )

    shape = [counts.get(at, size) for at, size in enumerate(x.shape)]
    if is_max:
        return stage(name, shape, element, "pool_max")
    return _averaged(name, stage(f"{name}_sum", shape, element, "pool_sum"), taps, x.dtype)


def _windows(
    name: str,
    rank: int,
    x: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
) -> Windows:
    check_tensor(x, f"input of {name}", rank + 1, rank + 2)
    sizes = integers(kernel_size, f"kernel_size of {name}", rank, 1)
    has_stride = stride is not None and bool(listed(stride))
    strides = integers(stride, f"stride of {name}", rank, 1) if has_stride else sizes
    margins = integers(padding, f"padding of {name}", rank, 0)
    gaps = integers(dilation, f"dilation of {name}", rank, 1)
    windows = {}
    for at, taps, step, gap, margin in zip(
        range(x.ndim - rank, x.ndim), sizes, strides, gaps, margins, strict=True
    ):
        require(x.shape[at] > 0, f"input of {name} is empty along axis {at}: {described(x)}")
        require(
            2 * margin <= taps,
            f"padding of {name} must be at most half of kernel_size {taps}, not {margin}",
        )
        # The last window must start before the padding at the end.
        overhang = te.min(step - 1, (taps - 1) * gap - margin) if ceil_mode else 0
        windows[at] = Window(taps, step, gap, margin, margin, overhang)
    return windows


def _max(rank: int, x: Tensor, *options: Any) -> Tensor:
    name = f"max_pool{rank}d"
    return max_pool(name, x, _windows(name, rank, x, *options))


def _average(
    rank: int,
    x: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: Any,
) -> Tensor:
    name = f"avg_pool{rank}d"
    windows = _windows(name, rank, x, kernel_size, stride, padding, 1, ceil_mode)
    if divisor is not None:
        divisor = integer(divisor, f"divisor_override of {name}")
        require(not is_constant(divisor, 0), f"divisor_override of {name} must not be 0")
    return avg_pool(name, x, windows, count_include_pad, divisor)


def _adaptive(kind: str, rank: int, x: Tensor, output_size: Any) -> Tensor:
    name = f"adaptive_{kind}_pool{rank}d"
    check_tensor(x, f"input of {name}", rank + 1, rank + 2)
    given, what = listed(output_size), f"output_size of {name}"
    require(len(given) in (1, rank), f"{what} must be one integer or {rank}, not {output_size!r}")
    counts = {
        at: x.shape[at] if each is None else integer(each, what, 0)
        for at, each in enumerate(given * (rank // len(given)), x.ndim - rank)
    }
    return adaptive_pool(name, x, counts, kind == "max")


def max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    return _max(1, input, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    return _max(2, input, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool3d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    return _max(3, input, kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Tensor:
    options = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return _average(1, input, *options)


def avg_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Tensor:
    options = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return _average(2, input, *options)


def avg_pool3d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Tensor:
    options = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return _average(3, input, *options)


def adaptive_max_pool1d(input: Tensor, output_size: Any) -> Tensor:
    return _adaptive("max", 1, input, output_size)


def adaptive_max_pool2d(input: Tensor, output_size: Any) -> Tensor:
    return _adaptive("max", 2, input, output_size)


def adaptive_max_pool3d(input: Tensor, output_size: Any) -> Tensor:
    return _adaptive("max", 3, input, output_size)


def adaptive_avg_pool1d(input: Tensor, output_size: Any) -> Tensor:
    return _adaptive("avg", 1, input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    return _adaptive("avg", 2, input, output_size)


def adaptive_avg_pool3d(input: Tensor, output_size: Any) -> Tensor:
    return _adaptive("avg", 3, input, output_size)
