"""topi's shape transforms: reshape, transpose, concatenate and the like."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from treadle import te
from treadle.compat.topi import tags
from treadle.compat.topi.utils import (
    check_tensor,
    declare,
    differ,
    dimension,
    equal_const_int,
    get_const_int,
    get_const_tuple,
    prod,
    ravel_index,
    simplify,
    unravel_index,
)
from treadle.errors import ExpressionError
from treadle.ir.printer import format_shape

__all__ = [
    "broadcast_to",
    "concatenate",
    "expand_dims",
    "reshape",
    "split",
    "squeeze",
    "take",
    "transpose",
]


def _misfit(verb: str, tensor: Any, shape: Iterable[Any]) -> ExpressionError:
    return ExpressionError(
        f"cannot {verb} {tensor.name} from {format_shape(tensor.shape)} to {format_shape(shape)}"
    )


def broadcast_to(data: Any, shape: Sequence[Any]) -> Any:
    check_tensor(data, "broadcast_to")
    added = len(shape) - data.ndim
    stretched = [equal_const_int(size, 1) for size in data.shape]
    pairs = zip(stretched, data.shape, shape[max(added, 0) :], strict=False)
    if added < 0 or any(not is_one and differ(old, new) for is_one, old, new in pairs):
        raise _misfit("broadcast", data, shape)

    def element(*at: Any) -> Any:
        return data(*(0 if is_one else i for is_one, i in zip(stretched, at[added:], strict=True)))

    return declare(shape, element, "T_broadcast_to", tags.BROADCAST)


def reshape(a: Any, newshape: Any) -> Any:
    """One size may be -1, as in NumPy."""
    check_tensor(a, "reshape")
    given = get_const_tuple(newshape if isinstance(newshape, Iterable) else [newshape])
    count, known = prod(a.shape), [size for size in given if not equal_const_int(size, -1)]
    shape = [simplify(count // prod(known)) if equal_const_int(s, -1) else s for s in given]
    is_constant = not (count - prod(shape)).variables
    if len(known) < len(given) - 1 or (is_constant and differ(count, prod(shape))):
        raise _misfit("reshape", a, given)

    def element(*at: Any) -> Any:
        return a(*unravel_index(ravel_index(at, shape), a.shape))

    return declare(shape, element, "T_reshape", tags.INJECTIVE)


def transpose(a: Any, axes: Sequence[int] | None = None) -> Any:
    check_tensor(a, "transpose")
    order = [dimension(each, a.ndim, a.name) for each in axes or reversed(range(a.ndim))]
    if sorted(order) != list(range(a.ndim)):
        raise ExpressionError(f"{axes} does not name each of the {a.ndim} axes of {a.name} once")

    def element(*at: Any) -> Any:
        return a(*(at[order.index(position)] for position in range(a.ndim)))

    return declare([a.shape[each] for each in order], element, "T_transpose", tags.INJECTIVE)


def expand_dims(a: Any, axis: int, num_newaxis: int = 1) -> Any:
    check_tensor(a, "expand_dims")
    first = dimension(axis, a.ndim + 1, f"the expansion of {a.name}")
    shape = [*a.shape[:first], *[1] * num_newaxis, *a.shape[first:]]

    def element(*at: Any) -> Any:
        return a(*at[:first], *at[first + num_newaxis :])

    return declare(shape, element, "T_expand_dims", tags.BROADCAST)


def squeeze(a: Any, axis: Any = None) -> Any:
    check_tensor(a, "squeeze")
    ones = [position for position, size in enumerate(a.shape) if equal_const_int(size, 1)]
    given = ones if axis is None else axis if isinstance(axis, Iterable) else [axis]
    dropped = {dimension(each, a.ndim, a.name) for each in given}
    kept = [position for position in range(a.ndim) if position not in dropped]
    if not dropped <= set(ones):
        raise _misfit("squeeze", a, [a.shape[each] for each in kept])

    def element(*at: Any) -> Any:
        return a(*(at[kept.index(each)] if each in kept else 0 for each in range(a.ndim)))

    return declare([a.shape[each] for each in kept], element, "T_squeeze", tags.INJECTIVE)


def concatenate(a_tuple: Sequence[Any], axis: int = 0) -> Any:
    if not a_tuple:
        raise ExpressionError("topi.concatenate needs at least one tensor")
    first = a_tuple[0]
    check_tensor(first, "concatenate")
    along, starts = dimension(axis, first.ndim, first.name), [te.const(0)]
    for part in a_tuple:
        check_tensor(part, "concatenate", first.ndim)
        others = (at for at in range(first.ndim) if at != along)
        if any(differ(part.shape[at], first.shape[at]) for at in others):
            raise ExpressionError(
                f"cannot join {first.name} {format_shape(first.shape)} and {part.name} "
                f"{format_shape(part.shape)} along axis {along}"
            )
        starts.append(starts[-1] + part.shape[along])

    def element(*at: Any) -> Any:
        value = first(*at)
        for part, start in zip(a_tuple[1:], starts[1:], strict=False):
            own = part(*at[:along], at[along] - start, *at[along + 1 :])
            value = te.if_then_else(at[along] < start, value, own)
        return value

    shape = [*first.shape[:along], starts[-1], *first.shape[along + 1 :]]
    return declare(shape, element, "T_concat", tags.INJECTIVE)


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    """As in NumPy: so many equal parts, or the parts between these positions."""
    check_tensor(ary, "split")
    along = dimension(axis, ary.ndim, ary.name)
    size = get_const_int(ary.shape[along])
    if isinstance(indices_or_sections, Iterable):
        cuts = [0, *map(get_const_int, indices_or_sections), size]
    else:
        count = get_const_int(indices_or_sections)
        cuts = [at * (size // count) for at in range(count + 1)] if count > 0 else []
    if cuts[-1:] != [size] or cuts != sorted(cuts):
        raise ExpressionError(
            f"cannot split {size} elements of {ary.name} by {indices_or_sections}"
        )

    def part(start: int, end: int) -> Any:
        def element(*at: Any) -> Any:
            return ary(*at[:along], at[along] + start, *at[along + 1 :])

        shape = [*ary.shape[:along], end - start, *ary.shape[along + 1 :]]
        return declare(shape, element, "T_split", tags.INJECTIVE)

    return [part(*ends) for ends in itertools.pairwise(cuts)]


def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "clip") -> Any:
    """As in NumPy. An index out of range is clipped, wraps, or with "fast" must not occur."""
    check_tensor(a, "take")
    check_tensor(indices, "take")
    if mode not in ("clip", "wrap", "fast"):
        raise ExpressionError(f"unknown mode {mode!r}", hint='use "clip", "wrap" or "fast"')
    along = 0 if axis is None else dimension(axis, a.ndim, a.name)
    sizes = [prod(a.shape)] if axis is None else a.shape

    def element(*at: Any) -> Any:
        index = indices(*at[along : along + indices.ndim])
        if mode == "clip":
            index = te.min(te.max(index, 0), sizes[along] - 1)
        elif mode == "wrap":
            index %= sizes[along]
        if axis is None:
            return a(*unravel_index(index, a.shape))
        return a(*at[:along], index, *at[along + indices.ndim :])

    shape = [*sizes[:along], *indices.shape, *sizes[along + 1 :]]
    return declare(shape, element, "T_take", tags.INJECTIVE)
