"""What the formulas share: declaring a stage, working precision, and reducing along rows."""

import functools
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from treadle import te
from treadle.errors import ExpressionError
from treadle.ir.dtypes import FLOAT32, INT64, UINT64, DType, Kind, promote
from treadle.ir.expr import Expr, IntImm
from treadle.ir.ops import as_expr, as_operand, cast, const
from treadle.oplib.checks import check_number, check_tensor
from treadle.tensor.axis import AxisKind, axis_over
from treadle.tensor.declare import as_shape
from treadle.tensor.operation import Tensor, declared_op
from treadle.tensor.whole import dimensions, elementwise

Formula = Callable[..., Any]


def stage(
    name: str, shape: Iterable[Any], formula: Formula, tag: str = "", axes: Sequence[str] = ()
) -> Tensor:
    """`te.compute` with named axes. It keeps its own tag inside a `tag_scope`."""
    sizes = as_shape(shape, name)
    names = axes or [f"ax{at}" for at in range(len(sizes))]
    made = [axis_over(e, AxisKind.SPATIAL, size) for e, size in zip(names, sizes, strict=True)]
    return declared_op(name, made, [as_expr(formula(*[e.var for e in made]))], tag).results[0]


def pointwise(name: str, formula: Formula, **operands: Any) -> Any:
    """`formula` of each element of broadcast operands. With no tensor, it is an expression."""
    for parameter, each in operands.items():
        if not isinstance(each, Tensor | numbers.Real | Expr):
            check_number(each, f"{parameter} of {name}, if it is not a tensor,")
    tensors = sum(isinstance(each, Tensor) for each in operands.values())
    if not tensors:
        return formula(*operands.values())
    tag = "elemwise" if tensors == 1 else "broadcast"
    return elementwise(name, formula, *operands.values(), tag=tag)


def is_constant(size: Any, value: int) -> bool:
    return isinstance(size, numbers.Integral | IntImm) and int(size) == value


def replaced(items: Sequence[Any], at: int, *new: Any) -> list[Any]:
    return [*items[:at], *new, *items[at + 1 :]]


def chosen(index: Any, values: Sequence[Any]) -> Any:
    """`values[index]`, for an index that is an expression."""
    *rest, value = values
    for at in reversed(range(len(rest))):
        value = te.if_then_else(index <= at, rest[at], value)
    return value


def product(sizes: Iterable[Any]) -> Any:
    return functools.reduce(operator.mul, sizes, const(1))


def count(sizes: Iterable[Any]) -> Any:
    """Their product as a value, which int32 may not hold."""
    return product(cast(each, INT64) for each in sizes)


def common_dtype(*tensors: Any) -> DType:
    dtypes: list[DType] = [each.dtype for each in tensors if each is not None]
    return functools.reduce(promote, dtypes)


def real(dtype: DType) -> DType:
    """The dtype of a real function's result."""
    return dtype if dtype.is_float else FLOAT32


def working(dtype: DType) -> DType:
    """16-bit floats are computed in float32, and rounded once."""
    return FLOAT32 if dtype.is_float and dtype.bits == 16 else dtype


def summing(dtype: DType) -> DType:
    """Integers and bools are summed in 64 bits."""
    return dtype if dtype.is_float else UINT64 if dtype.kind is Kind.UINT else INT64


def scalar(value: Any, dtype: DType, what: str) -> Expr:
    """A number in a dtype. A constant that an integer dtype cannot hold is refused."""
    check_number(value, what)
    if not isinstance(value, numbers.Real) or dtype.is_bool:
        return cast(as_operand(value), dtype)
    if not dtype.is_float and not dtype.limits[0] <= float(value) <= float(dtype.limits[1]):
        raise ExpressionError(f"{what} is {value}, which does not fit {dtype}")
    return const(value, dtype)


def with_bias(name: str, total: Tensor, bias: Tensor | None, along: int, dtype: DType) -> Tensor:
    """A sum plus a bias along one dimension, rounded to `dtype`."""
    if bias is None and total.dtype is dtype:
        return total

    def element(*at: Any) -> Any:
        if bias is None:
            return cast(total(*at), dtype)
        return cast(
            total(*at) + cast(bias(at[along]) if bias.shape else bias(), total.dtype), dtype
        )

    suffix = "cast" if bias is None else "bias"
    return stage(f"{name}_{suffix}", total.shape, element, "broadcast")


class Rows:
    """A tensor's elements, in rows along the dimensions that `axis` names."""

    def __init__(self, x: Tensor, axis: Any, function: str, keepdims: bool = False) -> None:
        check_tensor(x, f"the input of {function}")
        self._x, self.along = x, sorted(dimensions(x, axis, function))
        self._kept = [at for at in range(x.ndim) if keepdims or at not in self.along]
        self.sizes = [x.shape[at] for at in self.along]
        # The shape of a tensor with one value for each row.
        self.shape = [1 if at in self.along else x.shape[at] for at in self._kept]

    def of(self, indices: Sequence[Any]) -> list[Any]:
        """The row that holds an element."""
        return [0 if at in self.along else indices[at] for at in self._kept]

    def reduce(
        self, name: str, reducer: Formula, term: Formula, index: DType | None = None
    ) -> Tensor:
        """The reduction of `term(*indices)` over each row, with axes of the dtype `index`."""
        running = {
            at: te.reduce_axis((0, cast(size, index or size.dtype)), f"k{at}")
            for at, size in zip(self.along, self.sizes, strict=True)
        }

        def element(*row: Any) -> Any:
            indices = dict(zip(self._kept, row, strict=True)) | running
            value = term(*[indices[at] for at in range(self._x.ndim)])
            return reducer(value, axis=[*running.values()]) if running else value

        return stage(name, self.shape, element, "comm_reduce")

    def mean(self, name: str, term: Formula, dtype: DType | None = None) -> Tensor:
        total = self.reduce(f"{name}_sum", te.sum, term)
        size = cast(count(self.sizes), total.dtype)
        return self.map(name, lambda *row: cast(total(*row) / size, dtype or total.dtype))

    def map(self, name: str, formula: Formula) -> Tensor:
        """`formula(*row)` for each row."""
        return stage(name, self.shape, formula, "elemwise")
