"""topi's shape transforms: reshape, transpose, concatenate and the like."""

from collections.abc import Sequence
from typing import Any

from treadle import oplib
from treadle.compat.topi.utils import check_tensor, get_const_tuple, labelled, prod
from treadle.errors import ExpressionError
from treadle.oplib.checks import check_choice, dimension, integer, listed
from treadle.oplib.shapes import reshaped
from treadle.oplib.sizes import constant
from treadle.oplib.stages import is_constant

__all__ = [
    "broadcast_to",
    "concatenate",
    "expand_dims",
    "flip",
    "reshape",
    "split",
    "squeeze",
    "stack",
    "take",
    "transpose",
]


def broadcast_to(data: Any, shape: Sequence[Any]) -> Any:
    return labelled(oplib.broadcast_to(data, shape), "T_broadcast_to")


def reshape(a: Any, newshape: Any) -> Any:
    """Where only the call can tell whether the sizes fit, the first elements are kept."""
    check_tensor(a, "reshape")
    shape = get_const_tuple(listed(newshape))
    if any(is_constant(e, -1) for e in shape) or constant(prod(a.shape) - prod(shape)) is not None:
        return labelled(oplib.reshape(a, shape), "T_reshape")
    return reshaped(oplib.flatten(a) if a.ndim > 1 else a, shape, "T_reshape")


def transpose(a: Any, axes: Sequence[int] | None = None) -> Any:
    return oplib.transpose(a, axes or None)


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
    return labelled(oplib.concatenate(a_tuple, axis), "T_concat")


def stack(a: Sequence[Any], axis: int = 0) -> Any:
    return labelled(oplib.stack(a, axis), "T_stack")


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    return [labelled(each, "T_split") for each in oplib.split(ary, indices_or_sections, axis)]


def take(
    a: Any, indices: Any, axis: int | None = None, batch_dims: Any = 0, mode: str = "clip"
) -> Any:
    """An index out of range is clipped, wraps, or with "fast" must not occur."""
    if isinstance(batch_dims, str):  # Before 0.8 the mode came fourth.
        batch_dims, mode = 0, batch_dims
    if batch_dims:
        raise ExpressionError("topi.take supports no batch_dims", hint="write it as a te.compute")
    check_choice(mode, "mode of topi.take", "clip", "wrap", "fast")
    return labelled(oplib.take(a, indices, axis, "raise" if mode == "fast" else mode), "T_take")
