"""NumPy's answers for pooling and resizing."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.compat.topi.convolutions import get_pad_tuple
from treadle.compat.topi.images import coordinates_named, method_named
from treadle.compat.topi.utils import axis_letters
from treadle.oplib.checks import check_choice, integers, listed

__all__ = [
    "adaptive_pool",
    "bilinear_resize_python",
    "pool_grad_nchw",
    "poolnd_python",
    "resize1d_python",
    "resize2d_python",
    "resize3d_python",
    "trilinear_resize3d_python",
    "upsampling3d_python",
    "upsampling_python",
]

Array = NDArray[Any]
# The indices that a window reads along one axis, and what its total is divided by.
_Window = tuple[list[int], int]


def _axes(layout: str | None, rank: int) -> list[int]:
    letters = axis_letters(layout or "NC" + "DHW"[-rank:])
    return [letters.index(each) for each in "DHW"[-rank:]]


def _windows(
    size: int, taps: int, step: int, gap: int, before: int, after: int, *, flags: tuple[bool, bool]
) -> list[_Window]:
    with_padding, ceil_mode = flags
    room = size + before + after - (taps - 1) * gap - 1
    found = []
    for position in range((math.ceil if ceil_mode else math.floor)(room / step) + 1):
        read = [position * step - before + tap * gap for tap in range(taps)]
        inside = [each for each in read if 0 <= each < size]
        counted = [each for each in read if each < size + after] if with_padding else inside
        found.append((inside, max(len(counted), 1)))
    return found


def _pooled(data: Array, windows: dict[int, list[_Window]], pool_type: str, dtype: Any) -> Array:
    """A box is reduced one axis at a time."""
    check_choice(pool_type, "pool_type", "max", "avg")
    is_whole = data.dtype.kind in "iu"
    least = np.iinfo(data.dtype).min if is_whole else -np.inf
    total = data if pool_type == "max" else data.astype(np.float64)
    counts = np.ones([1] * data.ndim)
    for at, own in windows.items():
        parts = [total.take(np.array(read, int), at) for read, _ in own]
        reduced = [e.max(at, initial=least) if pool_type == "max" else e.sum(at) for e in parts]
        total, counts = np.stack(reduced, at), np.concatenate([counts * n for _, n in own], at)
    return np.asarray(total if pool_type == "max" else total / counts).astype(dtype)


def poolnd_python(
    np_data: Array,
    kernel: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int],
    padding_before: Sequence[int],
    padding_after: Sequence[int],
    pool_type: str,
    count_include_pad: bool = True,
    ceil_mode: bool = False,
    dtype: Any = "float32",
    layout: str | None = None,
) -> Array:
    options = zip(kernel, strides, dilation, padding_before, padding_after, strict=True)
    windows = {
        at: _windows(np_data.shape[at], *own, flags=(count_include_pad, ceil_mode))
        for at, own in zip(_axes(layout, len(kernel)), options, strict=True)
    }
    return _pooled(np_data, windows, pool_type, dtype)


def adaptive_pool(np_data: Array, out_size: Any, pool_type: str, layout: str) -> Array:
    rank, windows = sum(each in layout for each in "DHW"), {}
    for at, parts in zip(_axes(layout, rank), integers(out_size, "out_size", rank, 1), strict=True):
        size = np_data.shape[at]
        spans = [range(n * size // parts, -(-(n + 1) * size // parts)) for n in range(parts)]
        windows[at] = [(list(each), len(each)) for each in spans]
    return _pooled(np_data, windows, pool_type, np_data.dtype)


def pool_grad_nchw(
    a_np: Array,
    out_grad_np: Array,
    pool_size: Sequence[int],
    strides: Sequence[int],
    padding: Any,
    pool_type: str,
    ceil_mode: bool,
    count_include_pad: bool = True,
) -> Array:
    """Equal maxima share their gradient."""
    sides, result = get_pad_tuple(padding, pool_size), np.zeros(a_np.shape)
    flags = count_include_pad, ceil_mode
    down, across = (
        _windows(a_np.shape[2 + at], pool_size[at], strides[at], 1, *sides[at::2], flags=flags)
        for at in range(2)
    )
    for i, (rows, height) in enumerate(down):
        for j, (columns, width) in enumerate(across):
            box: Any = (..., *np.ix_(rows, columns))
            shares = 1 / (height * width)
            if pool_type == "max":
                wins = a_np[box] == a_np[box].max((2, 3), keepdims=True, initial=-np.inf)
                shares = wins / np.maximum(wins.sum((2, 3), keepdims=True), 1)
            result[box] += out_grad_np[:, :, i, j, None, None] * shares
    return result.astype(a_np.dtype)


def _source(position: int, old: int, new: int, mode: str) -> Fraction:
    if mode == "align_corners":
        return Fraction(position * (old - 1), max(new - 1, 1))
    if mode == "asymmetric" or (mode == "pytorch_half_pixel" and new == 1):
        return Fraction(position * old, new)
    center = Fraction((2 * position + 1) * old, 2 * new)
    return center if mode == "tf_half_pixel_for_nn" else center - Fraction(1, 2)


def _weights(old: int, new: int, method: str, mode: str) -> Array:
    """The matrix that resizes one axis. The cubic is Catmull and Rom's."""
    matrix = np.zeros((new, old))
    for row in range(new):
        below, t = divmod(_source(row, old, new, mode), 1)
        weights: Any = {0: 1 - t, 1: t}
        if method == "nearest_neighbor":
            weights = {int(mode == "align_corners" and t >= 0.5): 1}
        elif method == "cubic":
            sums = (
                -t + 2 * t**2 - t**3,
                2 - 5 * t**2 + 3 * t**3,
                t + 4 * t**2 - 3 * t**3,
                t**3 - t**2,
            )
            weights = {at: each / 2 for at, each in enumerate(sums, -1)}
        for offset, weight in weights.items():
            matrix[row, min(max(below + offset, 0), old - 1)] += float(weight)
    return matrix


def _resized(data: Array, sizes: Sequence[int], layout: str, method: str, mode: Any) -> Array:
    result, method, mode = data, method_named(method), coordinates_named(mode)
    for at, new in zip(_axes(layout, len(sizes)), sizes, strict=True):
        matrix = _weights(data.shape[at], new, method, mode)
        if method == "nearest_neighbor":
            result = result.take(matrix.argmax(1), at)
        else:
            result = np.moveaxis(np.tensordot(matrix, result, (1, at)), 0, at)
    if data.dtype.kind in "iu" and result.dtype.kind == "f":
        limits = np.iinfo(data.dtype)
        result = np.trunc(result + np.copysign(0.5, result)).clip(limits.min, limits.max)
    return np.ascontiguousarray(result, data.dtype)


def _scaling(rank: int, usual_mode: str) -> Callable[..., Array]:
    def resize(
        data: Array,
        scale: Any,
        layout: str = "NC" + "DHW"[-rank:],
        method: str = "nearest_neighbor",
        coordinate_transformation_mode: str = usual_mode,
    ) -> Array:
        factors = listed(scale) * (rank // len(listed(scale)))
        pairs = zip(_axes(layout, rank), factors, strict=True)
        sizes = [math.floor(data.shape[at] * each + 0.5) for at, each in pairs]
        return _resized(data, sizes, layout, method, coordinate_transformation_mode)

    return resize


resize1d_python, resize2d_python, resize3d_python = (
    _scaling(n, "align_corners") for n in (1, 2, 3)
)
upsampling_python, upsampling3d_python = _scaling(2, "asymmetric"), _scaling(3, "asymmetric")


def bilinear_resize_python(
    image: Array,
    out_size: Sequence[int],
    layout: str,
    coordinate_transformation_mode: Any = "align_corners",
    *,
    align_corners: bool | None = None,
) -> Array:
    mode = coordinate_transformation_mode if align_corners is None else align_corners
    return _resized(image, out_size, layout, "linear", mode)


trilinear_resize3d_python = bilinear_resize_python
