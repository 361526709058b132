"""topi's reductions over the axes of a tensor, and its products."""

from collections.abc import Callable
from typing import Any

from treadle import oplib, te
from treadle.compat.topi import tags
from treadle.compat.topi.utils import check_tensor, labelled
from treadle.ir.dtypes import INT32
from treadle.oplib.checks import listed, require
from treadle.oplib.products import contraction
from treadle.oplib.reductions import position, sum_to_size
from treadle.oplib.scans import running
from treadle.oplib.sizes import agreeing
from treadle.oplib.stages import Rows, common_dtype, count
from treadle.tensor.whole import described

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "collapse_sum",
    "cumprod",
    "cumsum",
    "einsum",
    "matmul",
    "max",
    "min",
    "prod",
    "sum",
    "tensordot",
]

einsum, tensordot = te.einsum, oplib.tensordot


def _axes(axis: Any) -> Any:
    return None if axis is None else listed(axis)


def _plain(formula: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(data: Any, axis: Any = None, keepdims: bool = False) -> Any:
        check_tensor(data, formula.__name__)
        # TVM keeps the dtype where NumPy widens it.
        own = {"dtype": data.dtype} if formula in (oplib.sum, oplib.prod) else {}
        return labelled(formula(data, _axes(axis), keepdims=keepdims, **own), f"{data.name}_red")

    reduce.__name__ = reduce.__qualname__ = formula.__name__
    return reduce


def _position(find: Callable[..., Any]) -> Callable[..., Any]:
    """argmax or argmin, as int32."""
    name = find.__name__

    def reduce(
        data: Any, axis: Any = None, keepdims: bool = False, select_last_index: bool = False
    ) -> Any:
        check_tensor(data, name)
        rows = Rows(data, _axes(axis), name, keepdims)
        require(
            count(rows.sizes) <= 2**31,
            f"topi.{name} gives int32, which cannot hold every position in {described(data)}",
            f"treadle.oplib.{name} gives int64",
        )
        source = oplib.flip(data, rows.along) if select_last_index else data
        found = labelled(position(name, find, source, rows), f"{data.name}_red_temp", "")

        def element(*row: Any) -> Any:
            index = count(rows.sizes) - 1 - found(*row) if select_last_index else found(*row)
            return index.astype(INT32)

        return labelled(rows.map(name, element), f"{data.name}_red", tags.COMM_REDUCE_IDX)

    reduce.__name__ = reduce.__qualname__ = name
    return reduce


sum, prod, max, min = map(_plain, (oplib.sum, oplib.prod, oplib.max, oplib.min))
all, any = _plain(oplib.all), _plain(oplib.any)
argmax, argmin = _position(te.argmax), _position(te.argmin)


def collapse_sum(data: Any, target_shape: Any) -> Any:
    return labelled(sum_to_size(data, target_shape), f"{data.name}_red")


def _running(name: str) -> Callable[..., Any]:
    def accumulate(data: Any, axis: Any = None, dtype: Any = None, exclusive: Any = None) -> Any:
        check_tensor(data, name)
        return running(name, data, axis, dtype or data.dtype, bool(exclusive))

    accumulate.__name__ = accumulate.__qualname__ = name
    return accumulate


cumsum, cumprod = _running("cumsum"), _running("cumprod")


def matmul(a: Any, b: Any, transp_a: bool = False, transp_b: bool = False) -> Any:
    check_tensor(a, "matmul", 2)
    check_tensor(b, "matmul", 2)
    subscripts = f"{'ki' if transp_a else 'ik'},{'jk' if transp_b else 'kj'}->ij"
    a, b = agreeing([a, b], [subscripts[:2], subscripts[3:5]])
    total = contraction("matmul", subscripts, a, b, common_dtype(a, b))
    return labelled(total, "T_matmul", axes=["ax0", "ax1"])
