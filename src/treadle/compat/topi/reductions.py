"""topi's reductions over the axes of a tensor, and its matmul."""

from collections.abc import Callable, Iterable
from typing import Any

from treadle import te, tir
from treadle.compat.topi import tags
from treadle.compat.topi.utils import check_tensor, declare, differ, dimension
from treadle.errors import ExpressionError

__all__ = ["argmax", "argmin", "matmul", "max", "min", "prod", "sum"]

_product = te.comm_reducer(lambda a, b: a * b, lambda dtype: tir.const(1, dtype), "prod")


def _reduced(
    data: Any, axis: Any, keepdims: bool, reducer: Callable[..., Any], name: str, tag: str
) -> Any:
    """`reducer` gets an element and the reduction axes."""
    given = range(data.ndim) if axis is None else axis if isinstance(axis, Iterable) else [axis]
    positions = sorted({dimension(each, data.ndim, data.name) for each in given})
    axes = {at: te.reduce_axis((0, data.shape[at]), f"k{at}") for at in positions}
    kept = [at for at in range(data.ndim) if keepdims or at not in axes]

    def element(*indices: Any) -> Any:
        where = dict(zip(kept, indices, strict=True)) | axes
        return reducer(data(*(where[at] for at in range(data.ndim))), list(axes.values()))

    return declare([1 if at in axes else data.shape[at] for at in kept], element, name, tag)


def _plain(reducer: Any) -> Callable[..., Any]:
    def combined(element: Any, axes: list[Any]) -> Any:
        return reducer(element, axis=axes) if axes else element

    def reduce(data: Any, axis: Any = None, keepdims: bool = False) -> Any:
        check_tensor(data, reducer.__name__)
        return _reduced(data, axis, keepdims, combined, f"{data.name}_red", tags.COMM_REDUCE)

    reduce.__name__ = reduce.__qualname__ = reducer.__name__
    return reduce


def _position(name: str, beats: Callable[[Any, Any], Any], worst: Any) -> Callable[..., Any]:
    """argmax or argmin. The lowest index wins a tie, under any schedule."""

    def better(best: Any, new: Any) -> Any:
        is_earlier = (new[1] == best[1]) & (new[0] < best[0])
        wins = (new[0] >= 0) & ((best[0] < 0) | beats(new[1], best[1]) | is_earlier)
        return [tir.Select(wins, *pair) for pair in zip(new, best, strict=True)]

    reducer = te.comm_reducer(
        better, lambda index, value: (tir.const(-1, index), worst(value)), name
    )

    def combined(element: Any, axes: list[Any]) -> Any:
        flat = tir.const(0)
        for each in axes:
            flat = flat * each.dom.extent + each
        return reducer((flat, element), axis=axes)

    def reduce(data: Any, axis: Any = None, keepdims: bool = False) -> Any:
        check_tensor(data, name)
        found = _reduced(data, axis, keepdims, combined, f"{data.name}_red_temp", "")[0]
        return declare(found.shape, found, f"{data.name}_red", tags.COMM_REDUCE_IDX)

    reduce.__name__ = reduce.__qualname__ = name
    return reduce


sum, max, min, prod = map(_plain, (te.sum, te.max, te.min, _product))
argmax = _position("argmax", lambda a, b: a > b, te.min_value)
argmin = _position("argmin", lambda a, b: a < b, te.max_value)


def matmul(a: Any, b: Any, transp_a: bool = False, transp_b: bool = False) -> Any:
    check_tensor(a, "matmul", 2)
    check_tensor(b, "matmul", 2)
    left, right = (-1 if each else 1 for each in (transp_a, transp_b))
    (rows, depth), (other, columns) = a.shape[::left], b.shape[::right]
    if differ(depth, other):
        raise ExpressionError(f"{a.name} has {depth} columns, but {b.name} has {other} rows")
    k = te.reduce_axis((0, depth), "k")

    def element(*at: Any) -> Any:
        return te.sum(a[(at[0], k)[::left]] * b[(k, at[1])[::right]], axis=k)

    return declare((rows, columns), element, "T_matmul", "matmul")
