"""NumPy's answers for the operators that move elements."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.oplib.checks import integers

__all__ = [
    "depth_to_space_python",
    "gather_nd_python",
    "gather_python",
    "matrix_set_diag",
    "one_hot",
    "sequence_mask",
    "space_to_depth_python",
    "strided_set_python",
    "strided_slice_python",
]

Array = NDArray[Any]


def gather_python(data: Array, axis: int, indices: Array) -> Any:
    place: list[Any] = list(np.indices(indices.shape))
    place[axis] = indices.astype(np.int64)
    return data[tuple(place)]


def gather_nd_python(a_np: Array, indices_np: Array, batch_dims: int = 0) -> Any:
    batch = np.indices(indices_np.shape[1:])[:batch_dims]
    return np.asarray(a_np[(*batch, *indices_np.astype(np.int64))])


def one_hot(
    indices: Array, on_value: Any, off_value: Any, depth: int, axis: int, dtype: Any
) -> Any:
    marked = np.where(np.asarray(indices)[..., None] == np.arange(depth), on_value, off_value)
    return np.ascontiguousarray(np.moveaxis(marked, -1, axis), dtype)


def _slices(data: Array, begin: Any, end: Any, strides: Any, mode: str, axes: Any) -> Any:
    parts = [slice(None)] * data.ndim
    bounds = itertools.zip_longest(begin, end, () if strides is None else strides)
    for at, (start, stop, step) in zip(
        range(data.ndim) if axes is None else axes, bounds, strict=False
    ):
        parts[at] = slice(start, stop, step)
        if mode == "size" and stop is not None:
            first = slice(start, None).indices(data.shape[at])[0]
            parts[at] = slice(first, None if stop < 0 else first + stop)
    return tuple(parts)


def strided_slice_python(
    data: Array,
    begin: Any,
    end: Any,
    strides: Any = None,
    slice_mode: Any = "end",
    axes: Any = None,
) -> Any:
    if not isinstance(slice_mode, str):  # The operator has `axes` first.
        slice_mode, axes = axes or "end", slice_mode
    return data[_slices(data, begin, end, strides, slice_mode, axes)]


def strided_set_python(data: Array, v: Array, begin: Any, end: Any, strides: Any = None) -> Array:
    result = data.copy()
    result[_slices(data, begin, end, strides, "end", None)] = v
    return result


def sequence_mask(data: Array, valid_length: Array, mask_value: Any, axis: int) -> Array:
    result = data.copy()
    for item, length in zip(result.swapaxes(0, 1 - axis), valid_length, strict=True):
        item[max(int(length), 0) :] = mask_value
    return result


def matrix_set_diag(input_np: Array, diagonal: Array, k: Any = 0, align: str = "RIGHT_LEFT") -> Any:
    (low, high), result = integers(k, "k", 2), input_np.copy()
    for offset in range(low, high + 1):
        rows, columns = np.nonzero(np.eye(input_np.shape[-2], input_np.shape[-1], offset))
        values = diagonal if low == high else diagonal[..., high - offset, :]
        is_right = align.split("_")[offset < 0] == "RIGHT"
        result[..., rows, columns] = (
            values[..., -len(rows) :] if is_right else values[..., : len(rows)]
        )
    return result


def depth_to_space_python(data: Array, block_size: int, mode: str = "DCR") -> Any:
    batch, channels, height, width = data.shape
    own, square = [channels // block_size**2], [block_size] * 2
    factors, order = (square + own, "yxc") if mode == "DCR" else (own + square, "cyx")
    moved = np.einsum(f"n{order}hw->nchywx", data.reshape(batch, *factors, height, width))
    return moved.reshape(batch, *own, height * block_size, width * block_size)


def space_to_depth_python(data: Array, block_size: int) -> Any:
    batch, channels, height, width = data.shape
    rows, columns = height // block_size, width // block_size
    parts = data.reshape(batch, channels, rows, block_size, columns, block_size)
    return np.einsum("nchywx->nyxchw", parts).reshape(
        batch, channels * block_size**2, rows, columns
    )
