"""`topi.nn`: padding, activations, softmax and dense layers."""

from collections.abc import Sequence
from typing import Any

from treadle import te, tir
from treadle.compat.topi import tags
from treadle.compat.topi.layouts import reshape
from treadle.compat.topi.utils import check_tensor, differ, dimension, equal_const_int, prod
from treadle.errors import ExpressionError
from treadle.ir.expr import Operand

__all__ = [
    "batch_matmul",
    "bias_add",
    "dense",
    "dilate",
    "flatten",
    "leaky_relu",
    "log_softmax",
    "pad",
    "relu",
    "softmax",
]


def _check_one_for_each_axis(data: Any, what: str, values: Sequence[Any]) -> None:
    if len(values) != data.ndim:
        raise ExpressionError(
            f"{data.name} has {data.ndim} dimensions, but {what} has {len(values)} entries"
        )


def _filler(value: Any, dtype: object) -> Any:
    return value.astype(dtype) if isinstance(value, Operand) else tir.const(value, dtype)


def pad(
    data: Any,
    pad_before: Sequence[Any],
    pad_after: Sequence[Any] | None = None,
    pad_value: Any = 0.0,
    name: str = "PadInput",
    attrs: Any = None,
) -> Any:
    check_tensor(data, "nn.pad")
    pad_after = pad_after or pad_before
    _check_one_for_each_axis(data, "pad_before", pad_before)
    _check_one_for_each_axis(data, "pad_after", pad_after)
    sides = list(zip(pad_before, data.shape, pad_after, strict=True))

    def element(*at: Any) -> Any:
        inside = []
        for index, (before, size, after) in zip(at, sides, strict=True):
            if not (equal_const_int(before, 0) and equal_const_int(after, 0)):
                inside += [index >= before, index < size + before]
        value = data(*(index - before for index, before in zip(at, pad_before, strict=True)))
        filler = _filler(pad_value, data.dtype)
        return te.if_then_else(te.all(*inside), value, filler) if inside else value

    shape = [size + before + after for before, size, after in sides]
    return te.compute(shape, element, name, f"{tags.INJECTIVE},pad", attrs)


def dilate(
    data: Any, strides: Sequence[Any], dilation_value: Any = 0.0, name: str = "DilatedInput"
) -> Any:
    check_tensor(data, "nn.dilate")
    _check_one_for_each_axis(data, "strides", strides)

    def element(*at: Any) -> Any:
        pairs = list(zip(at, strides, strict=True))
        is_hit = [(i % stride).equal(0) for i, stride in pairs if not equal_const_int(stride, 1)]
        value = data(*(i // stride for i, stride in pairs))
        return te.if_then_else(te.all(*is_hit), value, _filler(dilation_value, data.dtype))

    shape = [(size - 1) * stride + 1 for size, stride in zip(data.shape, strides, strict=True)]
    return te.compute(shape, element, name, f"{tags.INJECTIVE},dilate")


def flatten(data: Any) -> Any:
    check_tensor(data, "nn.flatten")
    return reshape(data, [*data.shape[:1], prod(data.shape[1:])])


def relu(x: Any) -> Any:
    check_tensor(x, "nn.relu")
    zero = tir.const(0, x.dtype)
    return te.compute(x.shape, lambda *at: te.max(x(*at), zero), tag=tags.ELEMWISE)


def leaky_relu(x: Any, alpha: float) -> Any:
    check_tensor(x, "nn.leaky_relu")

    def element(*at: Any) -> Any:
        return tir.Select(x(*at) > 0, x(*at), x(*at) * tir.const(alpha, x.dtype))

    return te.compute(x.shape, element, tag=tags.ELEMWISE)


class _Rows:
    """The lines of a tensor along one axis."""

    def __init__(self, x: Any, axis: int, function: str) -> None:
        check_tensor(x, function)
        self._shape, self._along = x.shape, dimension(axis, x.ndim, x.name)

    def of(self, at: Sequence[Any]) -> tuple[Any, ...]:
        return (*at[: self._along], *at[self._along + 1 :])

    def reduced(self, reducer: Any, term: Any, name: str) -> Any:
        k, along = te.reduce_axis((0, self._shape[self._along]), "k"), self._along

        def element(*row: Any) -> Any:
            return reducer(term(*row[:along], k, *row[along:]), axis=k)

        return te.compute(self.of(self._shape), element, name)


def _widened(term: Any) -> Any:
    """A 16-bit float as float32, since the sum of a long row may not fit 16 bits."""
    return term.astype("float32") if term.dtype in ("float16", "bfloat16") else term


def softmax(x: Any, axis: int = -1) -> Any:
    rows = _Rows(x, axis, "nn.softmax")
    top = rows.reduced(te.max, x, "T_softmax_maxelem")
    exp = te.compute(x.shape, lambda *at: te.exp(x(*at) - top(*rows.of(at))), "T_softmax_exp")
    total = rows.reduced(te.sum, lambda *at: _widened(exp(*at)), "T_softmax_expsum")

    def element(*at: Any) -> Any:
        return (exp(*at) / total(*rows.of(at))).astype(exp.dtype)

    return te.compute(x.shape, element, "T_softmax_norm", "softmax_output", {"axis": axis})


def log_softmax(x: Any, axis: int = -1) -> Any:
    rows = _Rows(x, axis, "nn.log_softmax")
    top = rows.reduced(te.max, x, "T_softmax_maxelem")

    def shifted(*at: Any) -> Any:
        return x(*at) - top(*rows.of(at))

    total = rows.reduced(te.sum, lambda *at: _widened(te.exp(shifted(*at))), "compute")

    def element(*at: Any) -> Any:
        result = shifted(*at) - te.log(total(*rows.of(at)))
        return result.astype(x.dtype) if x.dtype.is_float else result

    return te.compute(x.shape, element, tag="log_softmax_output", attrs={"axis": axis})


def dense(data: Any, weight: Any, bias: Any = None, out_dtype: object = None) -> Any:
    """`data` times the transpose of `weight`, plus `bias`."""
    check_tensor(data, "nn.dense", 2)
    check_tensor(weight, "nn.dense", 2)
    (batch, depth), (units, other), dtype = data.shape, weight.shape, out_dtype or data.dtype
    if differ(depth, other):
        raise ExpressionError(f"{data.name} has {depth} columns, but {weight.name} has {other}")
    k = te.reduce_axis((0, depth), "k")

    def element(i: Any, j: Any) -> Any:
        return te.sum(data[i, k].astype(dtype) * weight[j, k].astype(dtype), axis=k)

    product = te.compute((batch, units), element, "T_matmul_NT", "dense")
    if bias is None:
        return product
    check_tensor(bias, "nn.dense", 1)
    return te.compute(
        product.shape, lambda i, j: product[i, j] + bias[j].astype(dtype), tag=tags.BROADCAST
    )


def bias_add(data: Any, bias: Any, axis: int = 1) -> Any:
    check_tensor(data, "nn.bias_add")
    check_tensor(bias, "nn.bias_add", 1)
    along = dimension(axis, data.ndim, data.name)
    if differ(data.shape[along], bias.shape[0]):
        raise ExpressionError(
            f"axis {along} of {data.name} has {data.shape[along]} entries, but {bias.name} has "
            f"{bias.shape[0]}"
        )
    return te.compute(data.shape, lambda *at: data(*at) + bias[at[along]], "T_add", tags.BROADCAST)


def batch_matmul(x: Any, y: Any) -> Any:
    """Each matrix of `x` times the transpose of its partner in `y`."""
    check_tensor(x, "nn.batch_matmul", 3)
    check_tensor(y, "nn.batch_matmul", 3)
    (batch, rows, depth), (other_batch, columns, other) = x.shape, y.shape
    if differ(batch, other_batch) or differ(depth, other):
        raise ExpressionError(f"{x.name} and {y.name} must agree in their first and last sizes")
    k = te.reduce_axis((0, depth), "k")

    def element(b: Any, i: Any, j: Any) -> Any:
        return te.sum(x[b, i, k] * y[b, j, k], axis=k)

    return te.compute((batch, rows, columns), element, "T_batch_matmul_NT", "batch_matmul")
