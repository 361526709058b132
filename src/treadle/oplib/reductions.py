"""Reductions with NumPy's meaning. `dim` and `keepdim` are PyTorch's names for the options."""

import builtins
from typing import Any

from treadle import te
from treadle.autodiff.custom import hold_constant
from treadle.ir.dtypes import BOOL, FLOAT64, INT32, INT64, DType, as_dtype
from treadle.ir.ops import cast, const
from treadle.ir.printer import format_shape
from treadle.oplib.checks import axis_or_dim, check_tensor, integer, listed, require
from treadle.oplib.shapes import reshaped
from treadle.oplib.sizes import constant
from treadle.oplib.stages import Formula, Rows, count, real, scalar, summing, working
from treadle.tensor.operation import Tensor
from treadle.tensor.sizes import is_same_size
from treadle.tensor.whole import described

_product = te.comm_reducer(lambda a, b: a * b, lambda dtype: const(1, dtype), "prod")


def _rows(name: str, a: Tensor, axis: Any, dim: Any, keepdims: bool) -> Rows:
    return Rows(a, axis_or_dim(name, axis, dim), name, keepdims)


def _as(a: Tensor, dtype: DType) -> Formula:
    return lambda *at: cast(a(*at), dtype)


def _require_elements(name: str, a: Tensor, rows: Rows) -> None:
    for at, size in zip(rows.along, rows.sizes, strict=True):
        require(size > 0, f"{name} has no value along axis {at} of {described(a)}, which is empty")


def _mean_dtype(a: Tensor) -> DType:
    return a.dtype if a.dtype.is_float else FLOAT64


def _variance(name: str, a: Tensor, rows: Rows, ddof: Any, correction: Any, dim: Any) -> Formula:
    """The formula of a row's variance. It takes two passes, so a large mean does not cancel."""
    require(ddof is None or correction is None, f"{name} is given both ddof and correction")
    lost = correction if ddof is None else ddof
    require(
        dim is None or lost is not None,
        f"{name} with dim= needs correction=, since NumPy and PyTorch differ in its default",
        "pass correction=1 for PyTorch's, or correction=0 for NumPy's",
    )
    wide = working(_mean_dtype(a))
    center = rows.mean(f"{name}_mean", _as(a, wide))

    def square(*at: Any) -> Any:
        deviation = cast(a(*at), wide) - center(*rows.of(at))
        return deviation * deviation

    total = rows.reduce(f"{name}_sum", te.sum, square)
    freedom = cast(count(rows.sizes), wide)
    if lost is not None:
        freedom = te.max(freedom - scalar(lost, wide, f"ddof of {name}"), 0)
    return lambda *row: total(*row) / freedom


def position(name: str, find: Formula, a: Tensor, rows: Rows) -> Tensor:
    """The position in each row that `te.argmax` or `te.argmin` finds, in 32 bits if it fits."""
    _require_elements(name, a, rows)
    if not rows.along:
        return rows.map(f"{name}_search", lambda *_: const(0))
    length = constant(count(rows.sizes))
    fits = len(rows.sizes) == 1 if length is None else length <= INT32.limits[1]
    return rows.reduce(f"{name}_search", find, a, None if fits else INT64)


def sum(
    a: Tensor,
    axis: Any = None,
    dtype: object = None,
    *,
    keepdims: bool = False,
    dim: Any = None,
    keepdim: bool = False,
) -> Tensor:
    """Integers and bools give 64 bits, unless `dtype` says otherwise."""
    rows = _rows("sum", a, axis, dim, keepdims or keepdim)
    return rows.reduce("sum", te.sum, _as(a, as_dtype(dtype or summing(a.dtype))))


def prod(
    a: Tensor,
    axis: Any = None,
    dtype: object = None,
    *,
    keepdims: bool = False,
    dim: Any = None,
    keepdim: bool = False,
) -> Tensor:
    """Integers and bools give 64 bits, unless `dtype` says otherwise."""
    rows = _rows("prod", a, axis, dim, keepdims or keepdim)
    return rows.reduce("prod", _product, _as(a, as_dtype(dtype or summing(a.dtype))))


def mean(
    a: Tensor,
    axis: Any = None,
    dtype: object = None,
    *,
    keepdims: bool = False,
    dim: Any = None,
    keepdim: bool = False,
) -> Tensor:
    """Integers and bools give float64, unless `dtype` says otherwise."""
    rows = _rows("mean", a, axis, dim, keepdims or keepdim)
    result = as_dtype(dtype or _mean_dtype(a))
    require(result.is_float, f"dtype of mean must be a float dtype, not {result}")
    return rows.mean("mean", _as(a, working(result)), result)


def max(
    a: Tensor, axis: Any = None, *, keepdims: bool = False, dim: Any = None, keepdim: bool = False
) -> Tensor:
    """A row that holds a NaN gives NaN."""
    rows = _rows("max", a, axis, dim, keepdims or keepdim)
    _require_elements("max", a, rows)
    return rows.reduce("max", te.max, a)


def min(
    a: Tensor, axis: Any = None, *, keepdims: bool = False, dim: Any = None, keepdim: bool = False
) -> Tensor:
    """A row that holds a NaN gives NaN."""
    rows = _rows("min", a, axis, dim, keepdims or keepdim)
    _require_elements("min", a, rows)
    return rows.reduce("min", te.min, a)


amax, amin = max, min


def var(
    a: Tensor,
    axis: Any = None,
    *,
    ddof: Any = None,
    correction: Any = None,
    keepdims: bool = False,
    dim: Any = None,
    keepdim: bool = False,
) -> Tensor:
    """The sum of squared deviations, over the count less `ddof`, which is 0 by default."""
    rows = _rows("var", a, axis, dim, keepdims or keepdim)
    variance = _variance("var", a, rows, ddof, correction, dim)
    return rows.map("var", lambda *row: cast(variance(*row), _mean_dtype(a)))


def std(
    a: Tensor,
    axis: Any = None,
    *,
    ddof: Any = None,
    correction: Any = None,
    keepdims: bool = False,
    dim: Any = None,
    keepdim: bool = False,
) -> Tensor:
    """The square root of `var`."""
    rows = _rows("std", a, axis, dim, keepdims or keepdim)
    variance = _variance("std", a, rows, ddof, correction, dim)

    def element(*row: Any) -> Any:
        # As in PyTorch, a constant row has the gradient 0, not NaN.
        square = variance(*row)
        return cast(te.if_then_else(square.equal(0), 0, te.sqrt(square)), _mean_dtype(a))

    return rows.map("std", element)


def sum_to_size(a: Tensor, shape: Any) -> Tensor:
    """The sum, in the dtype of `a`, that undoes a broadcast from `shape`."""
    check_tensor(a, "a of sum_to_size")
    sizes = [integer(each, "shape of sum_to_size", 0) for each in listed(shape)]
    pairs = list(zip(a.shape[::-1], sizes[::-1], strict=False))[::-1]
    require(
        len(pairs) == len(sizes)
        and builtins.all(is_same_size(*e) or is_same_size(e[1], 1) for e in pairs),
        f"the shape {format_shape(sizes)} does not broadcast to that of {described(a)}",
    )
    added = a.ndim - len(sizes)
    summed = [at for at, pair in enumerate(pairs, added) if not is_same_size(*pair)]
    total = sum(a, [*range(added), *summed], a.dtype, keepdims=True)
    return reshaped(total, sizes, "sum_to_size") if added else total


def logsumexp(
    a: Tensor, axis: Any = None, *, keepdims: bool = False, dim: Any = None, keepdim: bool = False
) -> Tensor:
    """log(sum(exp(a))), without overflow."""
    rows = _rows("logsumexp", a, axis, dim, keepdims or keepdim)
    top, wide = hold_constant(rows.reduce("logsumexp_max", te.max, a)), working(real(a.dtype))

    def shift(*row: Any) -> Any:
        # An infinity less itself would be NaN.
        return te.if_then_else(te.isinf(top(*row)), 0, cast(top(*row), wide))

    def term(*at: Any) -> Any:
        return te.exp(cast(a(*at), wide) - shift(*rows.of(at)))

    total = rows.reduce("logsumexp_sum", te.sum, term)
    return rows.map(
        "logsumexp", lambda *row: cast(te.log(total(*row)) + shift(*row), real(a.dtype))
    )


def argmax(
    a: Tensor, axis: Any = None, *, keepdims: bool = False, dim: Any = None, keepdim: bool = False
) -> Tensor:
    """The position of the first NaN, or else of the first greatest element."""
    rows = _rows("argmax", a, axis, dim, keepdims or keepdim)
    return rows.map("argmax", _as(position("argmax", te.argmax, a, rows), INT64))


def argmin(
    a: Tensor, axis: Any = None, *, keepdims: bool = False, dim: Any = None, keepdim: bool = False
) -> Tensor:
    """The position of the first NaN, or else of the first least element."""
    rows = _rows("argmin", a, axis, dim, keepdims or keepdim)
    return rows.map("argmin", _as(position("argmin", te.argmin, a, rows), INT64))


def all(
    a: Tensor, axis: Any = None, *, keepdims: bool = False, dim: Any = None, keepdim: bool = False
) -> Tensor:
    rows = _rows("all", a, axis, dim, keepdims or keepdim)
    return rows.reduce("all", te.min, _as(a, BOOL))


def any(
    a: Tensor, axis: Any = None, *, keepdims: bool = False, dim: Any = None, keepdim: bool = False
) -> Tensor:
    rows = _rows("any", a, axis, dim, keepdims or keepdim)
    return rows.reduce("any", te.max, _as(a, BOOL))
