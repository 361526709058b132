"""topi's shape transforms: reshape, transpose, concatenate and the like."""

from collections.abc import Sequence
from typing import Any

from treadle import oplib, te
from treadle.compat.topi.utils import (
    check_tensor,
    get_const_tuple,
    is_given,
    labelled,
    pinned,
    prod,
)
from treadle.ir.dtypes import as_dtype
from treadle.oplib.blocking import relaid
from treadle.oplib.checks import dimension, integer, is_several, listed
from treadle.oplib.grids import sliding_windows
from treadle.oplib.shapes import reshaped
from treadle.oplib.sizes import constant
from treadle.oplib.stages import chosen, count, is_constant, scalar, stage

__all__ = [
    "arange",
    "broadcast_to",
    "concatenate",
    "expand_dims",
    "expand_like",
    "flip",
    "layout_transform",
    "meshgrid",
    "ndarray_size",
    "repeat",
    "reshape",
    "shape",
    "sliding_window",
    "split",
    "squeeze",
    "stack",
    "tile",
    "transpose",
]


def broadcast_to(data: Any, shape: Sequence[Any]) -> Any:
    return labelled(oplib.broadcast_to(data, shape), "T_broadcast_to")


def reshape(a: Any, newshape: Any) -> Any:
    """Where only the call can tell whether the sizes fit, the first elements are kept."""
    check_tensor(a, "reshape")
    sizes = get_const_tuple(listed(newshape))
    if any(is_constant(e, -1) for e in sizes) or constant(prod(a.shape) - prod(sizes)) is not None:
        return labelled(oplib.reshape(a, sizes), "T_reshape")
    return reshaped(oplib.flatten(a) if a.ndim > 1 else a, sizes, "T_reshape")


def transpose(a: Any, axes: Sequence[int] | None = None) -> Any:
    return oplib.transpose(a, axes if is_given(axes) else None)


def expand_dims(a: Any, axis: int, num_newaxis: int = 1) -> Any:
    check_tensor(a, "expand_dims")
    first = dimension(a, axis, "topi.expand_dims", added=1)
    added = range(first, first + integer(num_newaxis, "num_newaxis of topi.expand_dims", 0))
    return labelled(oplib.expand_dims(a, added), "T_expand_dims")


def squeeze(a: Any, axis: Any = None) -> Any:
    return labelled(oplib.squeeze(a, None if axis is None else listed(axis)), "T_squeeze")


def flip(a: Any, axis: int = 0) -> Any:
    return labelled(oplib.flip(a, axis), "T_reverse_sequence")


def concatenate(a_tuple: Sequence[Any], axis: int = 0) -> Any:
    parts = listed(a_tuple) if is_several(a_tuple) else a_tuple
    if isinstance(parts, list) and parts and isinstance(parts[0], te.Tensor):
        along = dimension(parts[0], axis, "topi.concatenate") - parts[0].ndim
        parts = pinned(parts, lambda at: at != along)
    return labelled(oplib.concatenate(parts, axis), "T_concat")


def stack(a: Sequence[Any], axis: int = 0) -> Any:
    return labelled(oplib.stack(pinned(a) if isinstance(a, Sequence) else a, axis), "T_stack")


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    return [labelled(each, "T_split") for each in oplib.split(ary, indices_or_sections, axis)]


def expand_like(a: Any, shape_like: Any, axis: Sequence[int]) -> Any:
    """`a`, repeated along these axes of `shape_like`. It may already have them, of size 1."""
    check_tensor(a, "expand_like")
    check_tensor(shape_like, "expand_like")
    source = a if a.ndim == shape_like.ndim else oplib.expand_dims(a, axis)
    check_tensor(source, "expand_like, with its axes added,", shape_like.ndim)
    return broadcast_to(source, shape_like.shape)


def tile(a: Any, reps: Any) -> Any:
    return labelled(oplib.tile(a, reps), "T_tile")


def repeat(a: Any, repeats: Any, axis: int) -> Any:
    return labelled(oplib.repeat(a, repeats, axis), "T_repeat")


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: object = "float32") -> Any:
    return labelled(oplib.arange(start, stop, step, dtype), "T_arange")


def meshgrid(a_tuple: Sequence[Any], indexing: str) -> list[Any]:
    return [labelled(e, "T_meshgrid") for e in oplib.meshgrid(*listed(a_tuple), indexing=indexing)]


def layout_transform(
    array: Any, src_layout: str, dst_layout: str, schedule_rule: Any = None
) -> Any:
    return labelled(relaid(array, src_layout, dst_layout), "T_layout_trans")


def sliding_window(data: Any, axis: int, window_shape: Any, strides: Any) -> Any:
    return labelled(sliding_windows(data, axis, window_shape, strides), "T_sliding_window")


def shape(array: Any, dtype: object = "int32") -> Any:
    check_tensor(array, "shape")
    given = get_const_tuple(array.shape) or [0]
    sizes = [scalar(each, as_dtype(dtype), f"a size of {array.name}") for each in given]
    return stage("T_shape", [array.ndim], lambda at: chosen(at, sizes), "injective")


def ndarray_size(array: Any, dtype: object = "int32") -> Any:
    check_tensor(array, "ndarray_size")
    total = count(array.shape)
    return labelled(oplib.full((), constant(total) or total, dtype), "ndarray_size")
