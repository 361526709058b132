"""Reading and writing at indices from data. A negative one counts from the end."""

from collections.abc import Iterable, Sequence
from typing import Any

from treadle import te
from treadle.ir.dtypes import INT64, UINT64, DType
from treadle.ir.ops import cast
from treadle.ir.tracing import known
from treadle.oplib.checks import (
    check_choice,
    check_shape,
    check_tensor,
    dimension,
    integer,
    is_several,
    listed,
    require,
)
from treadle.oplib.shapes import broadcast_to, flatten
from treadle.oplib.sizes import unravel_index
from treadle.oplib.stages import chosen, count, product, replaced, scalar, stage
from treadle.tensor.operation import Tensor
from treadle.tensor.sizes import broadcast_shape, broadcast_size, is_same_size
from treadle.tensor.whole import described


def _position(index: Any, size: Any, mode: str = "raise") -> Any:
    dtype = UINT64 if index.dtype is UINT64 else INT64
    can_be_negative, index, size = index.dtype.limits[0] < 0, cast(index, dtype), cast(size, dtype)
    if mode == "clip":
        return te.min(te.max(index, cast(0, dtype)), size - cast(1, dtype))
    if mode == "wrap":
        return index % size
    return te.if_then_else(index < 0, index + size, index) if can_be_negative else index


def check_indices(given: Any, what: str, least: int = 0, most: int | None = None) -> None:
    check_tensor(given, what, least, most)
    require(given.dtype.is_integer, f"{what} must be integers, not {given.dtype}")


def _require_elements(function: str, a: Tensor, sizes: Iterable[Any], picks: Iterable[Any]) -> None:
    if any(known(each > 0) is False for each in sizes):
        is_empty = any(known(each.equal(0)) for each in picks)
        require(is_empty, f"{function} cannot take from an empty axis of {described(a)}")


def _check_batch(function: str, a: Tensor, shape: Sequence[Any], batch_dims: int) -> None:
    require(
        len(shape) >= batch_dims and all(map(is_same_size, a.shape[:batch_dims], shape)),
        f"batch_dims of {function} is {batch_dims}, but the indices do not share that many "
        f"dimensions with {described(a)}",
    )


def _index_tensor(given: Any, size: Any) -> Tensor:
    """A tensor of one integer or a sequence of them, which must be within `size` if it is given."""
    values = [cast(integer(each, "indices of take"), INT64) for each in listed(given)]
    for each in values if size is not None else ():
        message = f"indices of take holds {each}, which is outside a size of {size}"
        require((each >= -size) & (each < size), message)

    def element(at: Any = 0) -> Any:
        return chosen(at, values or [cast(0, INT64)])

    return stage("take_indices", [len(values)] * is_several(given), element, "injective")


def take(
    a: Tensor, indices: Any, axis: int | None = None, mode: str = "raise", *, batch_dims: int = 0
) -> Any:
    """The elements at `indices` along a dimension, or of the flattened tensor.

    An index out of range is an error, or is clipped, or wraps. The first `batch_dims` dimensions of
    `indices` are those of `a`, so each item of a batch has its own.
    """
    check_tensor(a, "a of take")
    check_choice(mode, "mode of take", "raise", "wrap", "clip")
    along = 0 if axis is None else dimension(a, axis, "take")
    sizes = [product(a.shape)] if axis is None else a.shape
    if not isinstance(indices, Tensor):
        indices = _index_tensor(indices, sizes[along] if mode == "raise" else None)
    check_indices(indices, "indices of take")
    _require_elements("take", a, [sizes[along]], indices.shape)
    batch = int(integer(batch_dims, "batch_dims of take", -indices.ndim))
    batch += indices.ndim * (batch < 0)
    require(batch <= along, f"batch_dims of take is {batch_dims}, which is beyond the axis {axis}")
    _check_batch("take", a, indices.shape, batch)
    end = along + indices.ndim - batch

    def element(*axes: Any) -> Any:
        size = count(a.shape) if axis is None else sizes[along]
        index = _position(indices(*axes[:batch], *axes[along:end]), size, mode)
        if axis is None:
            return a(*unravel_index(index, a.shape or [1])[: a.ndim])
        return a(*axes[:along], index, *axes[end:])

    return stage("take", replaced(sizes, along, *indices.shape[batch:]), element, "injective")


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """As `torch.gather`: the result has the shape of `index`, which gives positions along `dim`."""
    check_tensor(input, "input of gather", 1)
    check_indices(index, "index of gather", input.ndim, input.ndim)
    along = dimension(input, dim, "gather")
    for ours, theirs in zip(*(replaced(e.shape, along) for e in (index, input)), strict=True):
        require(
            ours <= theirs,
            f"index of gather, {described(index)}, is larger than {described(input)} along an "
            f"axis other than {along}",
        )
    _require_elements("gather", input, [input.shape[along]], index.shape)

    def element(*axes: Any) -> Any:
        return input(*replaced(axes, along, _position(index(*axes), input.shape[along])))

    return stage("gather", index.shape, element, "injective")


def take_along_axis(arr: Tensor, indices: Tensor, axis: int | None = -1) -> Tensor:
    """`gather` with NumPy's arguments, whose other dimensions broadcast."""
    check_tensor(arr, "arr of take_along_axis")
    if axis is None:
        arr, axis = flatten(arr), 0
    along = dimension(arr, axis, "take_along_axis")
    check_indices(indices, "indices of take_along_axis", arr.ndim, arr.ndim)
    pairs = replaced([*zip(arr.shape, indices.shape, strict=True)], along)
    common = [found[0] for pair in pairs if (found := broadcast_size(pair))]
    require(
        len(common) == len(pairs),
        f"take_along_axis cannot broadcast {described(arr)} with {described(indices)}",
    )

    def stretched(x: Tensor) -> Tensor:
        shape = [*common[:along], x.shape[along], *common[along:]]
        return x if all(map(is_same_size, x.shape, shape)) else broadcast_to(x, shape)

    return gather(stretched(arr), along, stretched(indices))


def gather_nd(a: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """`a[indices[0], indices[1], ...]`, after `batch_dims` dimensions that both have."""
    check_tensor(a, "a of gather_nd", 1)
    check_indices(indices, "indices of gather_nd", 1)
    batch, picks = int(integer(batch_dims, "batch_dims of gather_nd", 0)), indices.shape[1:]
    depths = [n for n in range(a.ndim - batch + 1) if is_same_size(indices.shape[0], n)]
    require(
        bool(depths),
        f"axis 0 of {described(indices)} must hold a fixed number of coordinates of {described(a)}",
    )
    _check_batch("gather_nd", a, picks, batch)
    sizes = a.shape[batch : batch + depths[0]]
    _require_elements("gather_nd", a, sizes, picks)

    def element(*axes: Any) -> Any:
        place = [_position(indices(n, *axes[: len(picks)]), e) for n, e in enumerate(sizes)]
        return a(*axes[:batch], *place, *axes[len(picks) :])

    return stage("gather_nd", [*picks, *a.shape[batch + len(sizes) :]], element, "injective")


def advanced_index(a: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """`a[i, j, ...]` for tensors of indices, which broadcast."""
    given = listed(indices)
    require(bool(given), "advanced indexing needs at least one tensor of indices")
    check_tensor(a, "a tensor that is indexed by tensors", len(given))
    for each in given:
        check_indices(each, "a tensor of indices")
    picks, stretched = broadcast_shape(given)
    _require_elements("an index", a, a.shape[: len(given)], picks)

    def element(*axes: Any) -> Any:
        place = [
            _position(e(*[0 if one else axes[at] for at, one in enumerate(ones, first)]), size)
            for e, ones, size in zip(given, stretched, a.shape, strict=False)
            for first in [len(picks) - e.ndim]
        ]
        return a(*place, *axes[len(picks) :])

    return stage("index", [*picks, *a.shape[len(given) :]], element, "injective")


def marked(indices: Tensor, depth: Any, axis: int, on: Any, off: Any, dtype: DType) -> Tensor:
    """`on` at each index along a new axis, and `off` elsewhere. One out of range marks nothing."""
    check_indices(indices, "the indices of one_hot")
    along = dimension(indices, axis, "one_hot", added=1)
    values = [scalar(each, dtype, "a value of one_hot") for each in (on, off)]

    def element(*axes: Any) -> Any:
        index = cast(indices(*replaced(axes, along)), INT64)
        return te.if_then_else(index.equal(cast(axes[along], INT64)), *values)

    size = integer(depth, "the number of classes of one_hot", 0)
    shape = [*indices.shape[:along], size, *indices.shape[along:]]
    return stage("one_hot", shape, element, "injective")


def one_hot(tensor: Tensor, num_classes: Any) -> Tensor:
    """A new last dimension of int64, which is 1 at each index."""
    return marked(tensor, num_classes, -1, 1, 0, INT64)


def coordinates(indices: Tensor, shape: Tensor) -> Tensor:
    """`numpy.unravel_index` with a shape from data. The coordinates lie along a new first axis."""
    check_indices(indices, "indices of unravel_index")
    check_indices(shape, "shape of unravel_index", 1, 1)
    sizes = entries(shape, "shape of unravel_index")

    def element(which: Any, *axes: Any) -> Any:
        index = cast(indices(*axes), INT64)
        # For an index outside the shape this read is out of bounds, which is an error at the call.
        first = shape(te.if_then_else((index >= 0) & (index < product(sizes)), 0, -1))
        found = unravel_index(index, [1, cast(first, INT64), *sizes[1:]])[1:]
        return cast(chosen(which, found), indices.dtype)

    return stage("unravel_index", [len(sizes), *indices.shape], element, "injective")


def entries(vector: Any, what: str) -> list[Any]:
    """The elements of a short tensor of integers, or of a sequence of them, in 64 bits."""
    if not isinstance(vector, Tensor):
        return [cast(integer(each, what), INT64) for each in listed(vector)]
    check_indices(vector, what, 1, 1)
    require(not vector.shape[0].variables, f"{what} must have a constant length")
    return [cast(vector(at), INT64) for at in range(int(vector.shape[0]))]


def densified(indices: Tensor, shape: Any, values: Tensor, default: Any = 0) -> Tensor:
    """`values` at the coordinates in the rows of `indices`. Of equal rows, the last one counts."""
    check_indices(indices, "the sparse indices", 0, 2)
    check_tensor(values, "the sparse values", 0, 1)
    sizes = [integer(each, "the dense shape", 0) for each in listed(shape)]
    rows, width = [*indices.shape, te.const(1), te.const(1)][:2]
    require(
        is_same_size(width, len(sizes)),
        f"{described(indices)} does not hold indices of {len(sizes)} dimensions",
    )
    check_shape(values if values.shape else None, "the sparse values", [rows])

    def entry(row: Any) -> Any:
        place = [_position(indices(*(row, at)[: indices.ndim]), n) for at, n in enumerate(sizes)]
        return place, row

    last = te.scatter(sizes, [rows], entry, te.max, "dense_rows")
    filler = scalar(default, values.dtype, "the default value")

    def element(*axes: Any) -> Any:
        return te.if_then_else(last(*axes) >= 0, values(*[last(*axes)][: values.ndim]), filler)

    return stage("dense", sizes, element, "injective")


def inverse_permutation(order: Tensor) -> Any:
    check_indices(order, "a permutation", 1, 1)
    size = order.shape[0]

    def entry(at: Any) -> Any:
        return _position(order(at), size), cast(at, order.dtype)

    return te.scatter([size], [size], entry, te.max, "invert_permutation")
