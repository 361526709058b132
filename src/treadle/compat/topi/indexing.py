"""topi's transforms that take indices, bounds or lengths."""

from collections.abc import Sequence
from typing import Any

from treadle import oplib, te
from treadle.compat.topi.utils import check_tensor, get_const_int, get_const_tuple, labelled
from treadle.ir.dtypes import as_dtype
from treadle.oplib import grids, indexing, slices
from treadle.oplib.checks import check_choice, integer, listed, require
from treadle.tensor.whole import dimensions, sliced

__all__ = [
    "adv_index",
    "dynamic_strided_slice",
    "gather",
    "gather_nd",
    "invert_permutation",
    "matrix_set_diag",
    "one_hot",
    "reverse_sequence",
    "sequence_mask",
    "sparse_to_dense",
    "strided_set",
    "strided_slice",
    "take",
    "trilu",
    "unravel_index",
]

adv_index, invert_permutation = indexing.advanced_index, indexing.inverse_permutation
unravel_index = indexing.coordinates
_ALIGNMENTS = "RIGHT_LEFT", "LEFT_RIGHT", "LEFT_LEFT", "RIGHT_RIGHT"


def _whole(indices: Any) -> Any:
    """TVM takes floats as indices, since MXNet gave it those."""
    is_float = isinstance(indices, te.Tensor) and indices.dtype.is_float
    return indices.astype("int64") if is_float else indices


def take(
    a: Any, indices: Any, axis: int | None = None, batch_dims: Any = 0, mode: str = "clip"
) -> Any:
    """An index out of range is clipped, wraps, or with "fast" must not occur."""
    if isinstance(batch_dims, str):  # Before 0.8 the mode came fourth.
        batch_dims, mode = 0, batch_dims
    check_choice(mode, "mode of topi.take", "clip", "wrap", "fast")
    own = "raise" if mode == "fast" else mode
    return labelled(oplib.take(a, _whole(indices), axis, own, batch_dims=batch_dims), "T_take")


def gather(data: Any, axis: int, indices: Any) -> Any:
    return labelled(oplib.gather(data, axis, _whole(indices)), "T_gather")


def gather_nd(a: Any, indices: Any, batch_dims: int = 0) -> Any:
    return labelled(indexing.gather_nd(a, _whole(indices), batch_dims), "T_gather_nd")


def one_hot(indices: Any, on_value: Any, off_value: Any, depth: Any, axis: int, dtype: Any) -> Any:
    result = indexing.marked(_whole(indices), depth, axis, on_value, off_value, as_dtype(dtype))
    return labelled(result, "T_one_hot")


def strided_slice(
    a: Any, begin: Any, end: Any, strides: Any = None, axes: Any = None, slice_mode: str = "end"
) -> Any:
    """If a bound is a tensor, the array that a call gives for the result decides its shape."""
    check_tensor(a, "strided_slice")
    check_choice(slice_mode, "slice_mode of topi.strided_slice", "end", "size")
    if any(isinstance(each, te.Tensor) for each in (begin, end, strides)):
        is_plain = axes is None and slice_mode == "end"
        require(is_plain, "topi.strided_slice takes no axes or slice_mode with tensors as bounds")
        return dynamic_strided_slice(a, begin, end, strides, [te.size_var("dim") for _ in a.shape])
    lists = [
        [] if each is None else get_const_tuple(listed(each)) for each in (begin, end, strides)
    ]
    along, parts = dimensions(a, axes, "topi.strided_slice"), [slice(None)] * a.ndim
    require(max(map(len, lists)) <= len(along), "topi.strided_slice has more bounds than axes")
    for position, at in enumerate(along):
        start, stop, step = (each[position] if position < len(each) else None for each in lists)
        if slice_mode == "size" and stop is not None:
            is_to_the_end = isinstance(stop, int) and (
                stop < 0 or (isinstance(start, int) and start < 0 <= start + stop)
            )
            stop, step = None if is_to_the_end else (start or 0) + stop, 1
        step = None if step is None else get_const_int(step)
        parts[at] = slices.clamped(slice(start, stop, step), a.shape[at])
    return labelled(sliced(a, parts), "T_strided_slice")


def dynamic_strided_slice(a: Any, begin: Any, end: Any, strides: Any, output_shape: Any) -> Any:
    shape = [integer(each, "output_shape of a slice", 0) for each in listed(output_shape)]
    return labelled(slices.dynamic_slice(a, begin, end, strides, shape), "T_strided_slice_dynamic")


def strided_set(a: Any, v: Any, begin: Any, end: Any, strides: Any = None) -> Any:
    return labelled(slices.with_slice(a, v, begin, end, strides), "strided_set")


def sequence_mask(data: Any, valid_length: Any, mask_value: Any = 0, axis: int = 0) -> Any:
    require(axis in (0, 1), f"axis of topi.sequence_mask must be 0 or 1, not {axis!r}")
    result = slices.masked_sequences(data, valid_length, mask_value, axis, 1 - axis)
    return labelled(result, "T_sequence_mask")


def reverse_sequence(a: Any, seq_lengths: Any, seq_axis: int = 1, batch_axis: int = 0) -> Any:
    result = slices.reversed_sequences(a, seq_lengths, seq_axis, batch_axis)
    return labelled(result, "T_reverse_sequence")


def sparse_to_dense(
    sparse_indices: Any, output_shape: Sequence[Any], sparse_values: Any, default_value: Any = 0
) -> Any:
    result = indexing.densified(sparse_indices, output_shape, sparse_values, default_value)
    return labelled(result, "T_sparse_to_dense")


def matrix_set_diag(data: Any, diagonal: Any, k: Any = 0, align: str = "RIGHT_LEFT") -> Any:
    check_choice(align, "align of topi.matrix_set_diag", *_ALIGNMENTS)
    sides = [each == "RIGHT" for each in align.split("_")]
    return labelled(grids.with_diagonals(data, diagonal, k, sides), "T_matrix_set_diag")


def trilu(data: Any, k: Any, upper: bool) -> Any:
    return labelled((oplib.triu if upper else oplib.tril)(data, k), "trilu")
