"""Ranges, repetition, triangles and sliding windows, with NumPy's meaning."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from treadle import te
from treadle.errors import ExpressionError
from treadle.ir.dtypes import FLOAT64, INT64, as_dtype
from treadle.ir.expr import FloatImm
from treadle.ir.ops import as_operand, cast
from treadle.oplib.checks import (
    check_choice,
    check_number,
    check_shape,
    check_tensor,
    dimension,
    integer,
    integers,
    listed,
    require,
)
from treadle.oplib.shapes import flatten
from treadle.oplib.stages import is_constant, replaced, scalar, stage
from treadle.oplib.windows import Window, window_counts
from treadle.tensor.operation import Tensor
from treadle.tensor.whole import described


def full(shape: Any, fill_value: Any, dtype: object = None) -> Tensor:
    """Without a dtype, it is that of the value: int32 or float32 for a Python number."""
    check_number(fill_value, "fill_value of full")
    sizes = [integer(each, "shape of full", 0) for each in listed(shape)]
    own = as_operand(fill_value) if dtype is None else None
    value = scalar(fill_value, as_dtype(dtype), "fill_value of full") if own is None else own
    return stage("full", sizes, lambda *_: value, "elemwise")


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: object = None) -> Tensor:
    """Integers give int64, and floats float64. Only integers may be symbolic."""
    given = [0, start, step] if stop is None else [start, stop, step]
    given = [each.value if isinstance(each, FloatImm) else each for each in given]
    if any(isinstance(e, numbers.Real) and not isinstance(e, numbers.Integral) for e in given):
        if not all(isinstance(each, numbers.Real) and math.isfinite(each) for each in given):
            raise ExpressionError(f"arange of floats takes finite numbers, not {given}")
        (start, stop, step), wide = map(float, given), FLOAT64
        require(step != 0, "step of arange must not be 0")
        size = max(math.ceil((stop - start) / step), 0)
    else:
        (start, stop, step), wide = (
            (integer(each, "an argument of arange") for each in given),
            INT64,
        )
        require(not is_constant(step, 0), "step of arange must not be 0")
        size = -((start - stop) // step)
        size = max(size, 0) if isinstance(size, int) else te.max(size, 0)

    def element(at: Any) -> Any:
        return cast(cast(start, wide) + cast(at, wide) * cast(step, wide), as_dtype(dtype or wide))

    return stage("arange", [size], element, "injective")


def meshgrid(*xi: Tensor, indexing: str = "xy") -> list[Tensor]:
    """Each vector, repeated along the dimensions of the others. "xy" swaps the first two."""
    check_choice(indexing, "indexing of meshgrid", "xy", "ij")
    for each in xi:
        check_tensor(each, "each argument of meshgrid")
    vectors = [each if each.ndim == 1 else flatten(each) for each in xi]
    order = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))

    def grid(vector: Tensor, along: int) -> Tensor:
        shape = [vectors[at].shape[0] for at in order]
        return stage("meshgrid", shape, lambda *axes: vector(axes[along]), "broadcast")

    return list(map(grid, vectors, order))


def tile(A: Tensor, reps: Any) -> Tensor:
    """Whole copies, side by side. The shorter of the shape and `reps` gets leading ones."""
    check_tensor(A, "A of tile")
    times = [integer(each, "reps of tile", 0) for each in listed(reps)]
    times = [1] * (A.ndim - len(times)) + times
    added = len(times) - A.ndim

    def element(*axes: Any) -> Any:
        own = zip(axes[added:], A.shape, times[added:], strict=True)
        return A(*[i if is_constant(n, 1) else i % size for i, size, n in own])

    shape = [size * n for size, n in zip([*[1] * added, *A.shape], times, strict=True)]
    return stage("tile", shape, element, "broadcast")


def repeat(a: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    """Each element so many times, along a dimension or in the flattened tensor."""
    check_tensor(a, "a of repeat")
    source = flatten(a) if axis is None else a
    along = 0 if axis is None else dimension(a, axis, "repeat")
    times = integer(repeats, "repeats of repeat", 0)

    def element(*axes: Any) -> Any:
        return source(*replaced(axes, along, axes[along] // times))

    shape = replaced(source.shape, along, source.shape[along] * times)
    return stage("repeat", shape, element, "broadcast")


def _triangle(name: str, m: Tensor, k: Any) -> Tensor:
    check_tensor(m, f"m of {name}", 2)
    check_number(k, f"k of {name}")
    require(as_operand(k).dtype.is_integer, f"k of {name} must be an integer, not {k!r}")

    def element(*axes: Any) -> Any:
        diagonal, limit = cast(axes[-1] - axes[-2], INT64), cast(k, INT64)
        is_kept = diagonal >= limit if name == "triu" else diagonal <= limit
        return te.if_then_else(is_kept, m(*axes), cast(0, m.dtype))

    return stage(name, m.shape, element, "injective")


def tril(m: Tensor, k: Any = 0) -> Tensor:
    """Zeros above the diagonal `k` of the last two dimensions."""
    return _triangle("tril", m, k)


def triu(m: Tensor, k: Any = 0) -> Tensor:
    """Zeros below the diagonal `k` of the last two dimensions."""
    return _triangle("triu", m, k)


def with_diagonals(m: Tensor, diagonals: Tensor, k: Any, to_the_right: Sequence[bool]) -> Tensor:
    """`m` with the diagonal `k` replaced, or those from `k[0]` to `k[1]`, highest first.

    A short diagonal lies at the right or the left of its row, as `to_the_right` says of those above
    the main one, and of those below.
    """
    check_tensor(m, "the matrices of set_diag", 2)
    low, high = integers(k, "k of set_diag", 2)
    *batch, rows, columns = m.shape
    require(
        te.all(-rows < low, as_operand(low) <= high, columns > high),
        f"k of set_diag is {k}, which names no diagonals of {described(m)}",
    )
    longest, is_band = te.min(rows + min(high, 0), columns - max(low, 0)), high > low
    check_tensor(diagonals, "the diagonals of set_diag")
    check_shape(
        diagonals, "the diagonals of set_diag", [*batch, *[high - low + 1] * is_band, longest]
    )

    def element(*axes: Any) -> Any:
        *item, i, j = axes
        spare = longest - te.min(rows + te.min(j - i, 0), columns - te.max(j - i, 0))
        above, below = (spare * int(each) for each in to_the_right)
        place = te.if_then_else(j >= i, i + above, j + below)
        value = cast(diagonals(*item, *[high - (j - i)] * is_band, place), m.dtype)
        return te.if_then_else((j - i >= low) & (j - i <= high), value, m(*axes))

    return stage("set_diag", m.shape, element, "injective")


def sliding_windows(x: Tensor, first: int, sizes: Sequence[Any], steps: Sequence[Any]) -> Tensor:
    """The windows over the dimensions from `first` on. Their own dimensions come last."""
    check_tensor(x, "the data of sliding_window", 1)
    first = dimension(x, first, "sliding_window")
    taps = integers(sizes, "window_shape of sliding_window", x.ndim - first, 1)
    strides = integers(steps, "strides of sliding_window", x.ndim - first, 1)
    windows = dict(enumerate(map(Window, taps, strides), first))

    def element(*axes: Any) -> Any:
        moved = [e.index(axes[at], axes[at + len(taps)]) for at, e in windows.items()]
        return x(*axes[:first], *moved)

    shape = [*window_counts("sliding_window", x, windows), *taps]
    return stage("sliding_window", shape, element, "injective")
