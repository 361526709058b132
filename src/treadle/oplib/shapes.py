"""Operators that move elements and change none, with NumPy's meaning."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from treadle import te
from treadle.errors import ExpressionError
from treadle.ir.ops import cast
from treadle.ir.printer import format_shape
from treadle.oplib.checks import (
    axis_or_dim,
    check_shape,
    check_tensor,
    dimension,
    integer,
    is_several,
    listed,
    require,
)
from treadle.oplib.sizes import constant, divided, ravel_index, unravel_index
from treadle.oplib.stages import chosen, common_dtype, count, is_constant, product, replaced, stage
from treadle.tensor.operation import Tensor
from treadle.tensor.sizes import is_same_size
from treadle.tensor.whole import described, dimensions, sliced, transposed


def _misfit(verb: str, tensor: Tensor, shape: Iterable[Any]) -> str:
    return f"cannot {verb} {tensor.name} from {format_shape(tensor.shape)} to {format_shape(shape)}"


def _runs(old: Sequence[Any], new: Sequence[Any]) -> list[tuple[slice, slice]]:
    """Cut both shapes into the shortest runs of dimensions that hold as many elements."""
    cuts = [(0, 0)]
    for i, j in itertools.product(range(1, len(old)), range(1, len(new))):
        first, second = cuts[-1]
        if i > first and j > second:
            sides = (old[first:i], new[second:j]), (old[i:], new[j:])
            if any(constant(product(a) - product(b)) == 0 for a, b in sides):
                cuts.append((i, j))
    pairs = itertools.pairwise([*cuts, (len(old), len(new))])
    return [(slice(i, k), slice(j, m)) for (i, j), (k, m) in pairs]


def reshaped(a: Tensor, shape: Sequence[Any], name: str = "reshape") -> Tensor:
    """`reshape` to a shape that fits. Only dimensions that are merged need a division."""
    old, new = ([at for at, n in enumerate(e) if not is_constant(n, 1)] for e in (a.shape, shape))
    before, after = [a.shape[at] for at in old], [shape[at] for at in new]
    runs = _runs(before, after)

    def element(*axes: Any) -> Any:
        indices = [0] * a.ndim
        for source, result in runs:
            flat = ravel_index([axes[at] for at in new[result]], after[result])
            for at, index in zip(old[source], unravel_index(flat, before[source]), strict=True):
                indices[at] = index
        return a(*indices)

    return stage(name, shape, element, "injective")


def _inferred(a: Tensor, others: Sequence[Any], message: str) -> tuple[Tensor, Any]:
    """`divided`, for the size that -1 stands for. Sizes in both shapes are cancelled first."""
    require(product(others) > 0, message)
    sizes, divisors = list(a.shape), []
    for each in others:
        same = [at for at, size in enumerate(sizes) if constant(size - each) == 0]
        if same:
            del sizes[same[0]]
        else:
            divisors.append(each)
    return divided(a, product(sizes), product(divisors), message)


def reshape(a: Tensor, shape: Any) -> Tensor:
    """The same elements in row-major order. One size may be -1."""
    check_tensor(a, "a of reshape")
    sizes = [integer(each, "shape of reshape", -1) for each in listed(shape)]
    others, message = [e for e in sizes if not is_constant(e, -1)], _misfit("reshape", a, sizes)
    require(len(others) >= len(sizes) - 1, f"{message}: only one size of shape may be -1")
    if len(others) < len(sizes):
        source, missing = _inferred(a, others, message)
        return reshaped(source, [missing if is_constant(e, -1) else e for e in sizes])
    is_same = constant(product(a.shape) - product(sizes)) == 0
    require(is_same or is_same_size(count(a.shape), count(sizes)), message)
    return reshaped(a, sizes)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the dimensions from `start_dim` to `end_dim`, as PyTorch does."""
    check_tensor(input, "input of flatten")
    if not input.shape:
        return reshaped(input, [1], "flatten")
    first, last = (dimension(input, each, "flatten") for each in (start_dim, end_dim))
    require(first <= last, f"start_dim of flatten is {start_dim}, after end_dim {end_dim}")
    merged = product(input.shape[first : last + 1])
    return reshaped(input, [*input.shape[:first], merged, *input.shape[last + 1 :]], "flatten")


def transpose(a: Tensor, axes: Sequence[int] | None = None) -> Any:
    """The dimensions in the order of `axes`, or reversed."""
    check_tensor(a, "a of transpose")
    order = dimensions(a, list(range(a.ndim))[::-1] if axes is None else listed(axes), "transpose")
    require(
        len(order) == a.ndim,
        f"axes of transpose must name each dimension of {described(a)}, but is {axes}",
        "to exchange two dimensions, use swapaxes",
    )
    return transposed(a, order)


def swapaxes(a: Tensor, axis1: int, axis2: int) -> Any:
    check_tensor(a, "a of swapaxes")
    i, j = (dimension(a, each, "swapaxes") for each in (axis1, axis2))
    return transposed(a, [{i: j, j: i}.get(at, at) for at in range(a.ndim)])


def expand_dims(a: Tensor, axis: Any) -> Tensor:
    """New dimensions of size 1, at these positions of the result."""
    check_tensor(a, "a of expand_dims")
    given = listed(axis)
    added = {dimension(a, each, "expand_dims", len(given)) for each in given}
    require(len(added) == len(given), f"axis of expand_dims names a position twice, in {axis}")
    sizes = iter(a.shape)
    shape = [1 if at in added else next(sizes) for at in range(a.ndim + len(added))]

    def element(*axes: Any) -> Any:
        return a(*[index for at, index in enumerate(axes) if at not in added])

    return stage("expand_dims", shape, element, "broadcast")


def squeeze(a: Tensor, axis: Any = None, *, dim: Any = None) -> Tensor:
    """Drop these dimensions of size 1, or all of them."""
    check_tensor(a, "a of squeeze")
    axis = axis_or_dim("squeeze", axis, dim)
    named = dimensions(a, axis, "squeeze")
    dropped = [at for at in named if is_same_size(a.shape[at], 1)]
    require(
        axis is None or dropped == named,
        f"cannot squeeze axis {axis} of {described(a)}, whose size is not 1",
    )
    kept = [at for at in range(a.ndim) if at not in dropped]

    def element(*axes: Any) -> Any:
        return a(*[axes[kept.index(at)] if at in kept else 0 for at in range(a.ndim)])

    return stage("squeeze", [a.shape[at] for at in kept], element, "injective")


def broadcast_to(array: Tensor, shape: Any) -> Tensor:
    check_tensor(array, "array of broadcast_to")
    sizes = [integer(each, "shape of broadcast_to", 0) for each in listed(shape)]
    added, message = len(sizes) - array.ndim, _misfit("broadcast", array, sizes)
    require(added >= 0, message)
    pairs = zip(array.shape, sizes[added:], strict=True)
    stretched = [is_constant(old, 1) or not is_same_size(old, new) for old, new in pairs]
    require(all(is_same_size(e, 1) for e in itertools.compress(array.shape, stretched)), message)

    def element(*axes: Any) -> Any:
        return array(*[0 if one else i for one, i in zip(stretched, axes[added:], strict=True)])

    return stage("broadcast_to", sizes, element, "broadcast")


def flip(m: Tensor, axis: Any = None, *, dims: Any = None) -> Tensor:
    """Reverse these dimensions, or all of them."""
    check_tensor(m, "m of flip")
    flipped = dimensions(m, axis_or_dim("flip", axis, dims), "flip")

    def element(*axes: Any) -> Any:
        return m(*[m.shape[at] - 1 - i if at in flipped else i for at, i in enumerate(axes)])

    return stage("flip", m.shape, element, "injective")


def _parts(arrays: Any, function: str) -> list[Tensor]:
    if not isinstance(arrays, Iterable) or isinstance(arrays, Tensor) or not (parts := [*arrays]):
        raise ExpressionError(f"arrays of {function} must be a list of at least one tensor")
    for at, part in enumerate(parts):
        check_tensor(part, f"arrays[{at}] of {function}")
    return parts


def _joined(name: str, parts: Sequence[Tensor], along: int) -> Tensor:
    dtype, first = common_dtype(*parts), parts[0]
    filled = [each for each in parts if not is_constant(each.shape[along], 0)] or [first]
    starts = list(itertools.accumulate([e.shape[along] for e in filled], initial=te.const(0)))

    def between(axes: Sequence[Any], low: int, high: int) -> Any:
        if high - low == 1:
            return cast(filled[low](*replaced(axes, along, axes[along] - starts[low])), dtype)
        middle = (low + high) // 2
        sides = between(axes, low, middle), between(axes, middle, high)
        return te.if_then_else(axes[along] < starts[middle], *sides)

    shape = replaced(first.shape, along, starts[-1])
    return stage(name, shape, lambda *axes: between(axes, 0, len(filled)), "injective")


def concatenate(arrays: Sequence[Tensor], axis: int | None = 0, *, dim: Any = None) -> Tensor:
    """Join tensors along a dimension. With `axis=None` they are flattened first."""
    parts, axis = _parts(arrays, "concatenate"), axis_or_dim("concatenate", axis, dim, 0)
    if axis is None:
        parts, axis = [flatten(each) for each in parts], 0
    first = parts[0]
    along = dimension(first, axis, "concatenate")
    for part in parts:
        others = replaced(first.shape, along), replaced(part.shape, along)
        require(
            part.ndim == first.ndim and all(map(is_same_size, *others)),
            f"cannot join {described(first)} and {described(part)} along axis {along}",
        )
    return _joined("concatenate", parts, along)


def stack(arrays: Sequence[Tensor], axis: int = 0, *, dim: Any = None) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    parts = _parts(arrays, "stack")
    along = dimension(parts[0], axis_or_dim("stack", axis, dim, 0), "stack", added=1)
    for at, part in enumerate(parts):
        check_shape(part, f"arrays[{at}] of stack", parts[0].shape)
    dtype = common_dtype(*parts)

    def element(*axes: Any) -> Any:
        return chosen(axes[along], [cast(each(*replaced(axes, along)), dtype) for each in parts])

    shape = [*parts[0].shape[:along], len(parts), *parts[0].shape[along:]]
    return stage("stack", shape, element, "injective")


def split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """So many equal parts, or the parts between these positions."""
    check_tensor(ary, "ary of split")
    along, what = dimension(ary, axis, "split"), "indices_or_sections of split"
    size = ary.shape[along]
    if not is_several(indices_or_sections):
        sections = int(integer(indices_or_sections, what, 1))
        message = f"cannot split {size} elements of {ary.name} into {sections} equal sections"
        source, length = divided(ary, size, sections, message)

        def section(start: Any) -> Tensor:
            def element(*axes: Any) -> Any:
                return source(*replaced(axes, along, start + axes[along]))

            return stage("split", replaced(ary.shape, along, length), element, "injective")

        return [section(length * at) for at in range(sections)]
    cuts = [None, *[integer(each, what) for each in indices_or_sections], None]
    return [
        sliced(ary, [*[slice(None)] * along, slice(*ends)]) for ends in itertools.pairwise(cuts)
    ]
