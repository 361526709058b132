"""`topi.nn`: padding, activations, norms, softmax and dense layers."""

import string
from collections.abc import Callable, Sequence
from typing import Any

from treadle import oplib, te
from treadle.compat.topi import tags
from treadle.compat.topi.layouts import reshape
from treadle.compat.topi.utils import as_compute, check_tensor, is_given, labelled, prod
from treadle.errors import ExpressionError
from treadle.ir.dtypes import as_dtype
from treadle.oplib import checks
from treadle.oplib.blocking import shuffled
from treadle.oplib.checks import check_choice, check_shape, dimension, integer
from treadle.oplib.norms import unit_length
from treadle.oplib.padding import padded
from treadle.oplib.products import contraction
from treadle.oplib.sizes import agreeing
from treadle.oplib.stages import common_dtype, stage, with_bias
from treadle.tensor.sizes import is_same_size

__all__ = [
    "batch_matmul",
    "bias_add",
    "dense",
    "depth_to_space",
    "dilate",
    "fast_softmax",
    "flatten",
    "l2_normalize",
    "leaky_relu",
    "log_softmax",
    "lrn",
    "matmul",
    "mirror_pad",
    "pad",
    "prelu",
    "relu",
    "scale_shift_nchw",
    "scale_shift_nhwc",
    "softmax",
    "softplus",
    "space_to_depth",
]


def _one_for_each_axis(data: Any, what: str, values: Any, least: int | None = None) -> list[Any]:
    if len(values) != data.ndim:
        raise ExpressionError(
            f"{data.name} has {data.ndim} dimensions, but {what} has {len(values)} entries"
        )
    return [integer(each, f"each entry of {what}", least) for each in values]


def pad(
    data: Any,
    pad_before: Sequence[Any],
    pad_after: Sequence[Any] | None = None,
    pad_value: Any = 0.0,
    name: str = "PadInput",
    attrs: Any = None,
) -> Any:
    check_tensor(data, "nn.pad")
    before = _one_for_each_axis(data, "pad_before", pad_before)
    after = _one_for_each_axis(data, "pad_after", pad_after if is_given(pad_after) else pad_before)
    result = padded(data, list(zip(before, after, strict=True)), pad_value, name)
    result.op.attrs.update(attrs or {})
    return as_compute(result, name)


def mirror_pad(
    data: Any,
    pad_before: Sequence[Any],
    pad_after: Sequence[Any] | None = None,
    mode: str = "SYMMETRIC",
    name: str = "MirrorPadInput",
) -> Any:
    check_tensor(data, "nn.mirror_pad")
    check_choice(mode, "mode of topi.nn.mirror_pad", "SYMMETRIC", "REFLECT")
    before = _one_for_each_axis(data, "pad_before", pad_before)
    after = _one_for_each_axis(data, "pad_after", pad_after if is_given(pad_after) else pad_before)
    return as_compute(oplib.pad(data, list(zip(before, after, strict=True)), mode.lower()), name)


def _shuffled(name: str, data: Any, block_size: Any, layout: str, depth: str) -> Any:
    check_choice(layout, f"layout of topi.nn.{name}", "NCHW", "NHWC")
    check_tensor(data, f"nn.{name}", 4)
    return shuffled(name, data, block_size, layout, depth, name == "depth_to_space")


def depth_to_space(data: Any, block_size: Any, layout: str = "NCHW", mode: str = "DCR") -> Any:
    check_choice(mode, "mode of topi.nn.depth_to_space", "DCR", "CDR", "CRD")
    return _shuffled("depth_to_space", data, block_size, layout, "yxC" if mode == "DCR" else "Cyx")


def space_to_depth(data: Any, block_size: Any, layout: str = "NCHW") -> Any:
    return _shuffled("space_to_depth", data, block_size, layout, "yxC")


def dilate(
    data: Any, strides: Sequence[Any], dilation_value: Any = 0.0, name: str = "DilatedInput"
) -> Any:
    check_tensor(data, "nn.dilate")
    steps = _one_for_each_axis(data, "strides", strides, 1)
    result = padded(data, [(0, 0)] * data.ndim, dilation_value, name, steps)
    return as_compute(result, name, f"{tags.INJECTIVE},dilate")


def flatten(data: Any) -> Any:
    check_tensor(data, "nn.flatten")
    return reshape(data, [*data.shape[:1], prod(data.shape[1:])])


def relu(x: Any) -> Any:
    check_tensor(x, "nn.relu")
    return as_compute(oplib.relu(x))


def _leaky_integers(x: Any, slope_at: Callable[[Sequence[Any]], Any], is_whole: bool) -> Any:
    """Integers keep their type, and digits that float32 would lose."""

    def element(*at: Any) -> Any:
        value = x(*at)
        scaled = (value if is_whole else value.astype("float64")) * slope_at(at)
        return te.if_then_else(value > 0, value, scaled.astype(x.dtype))

    return te.compute(x.shape, element)


def leaky_relu(x: Any, alpha: float) -> Any:
    check_tensor(x, "nn.leaky_relu")
    result = oplib.leaky_relu(x, alpha)
    if not x.dtype.is_float:
        result = _leaky_integers(x, lambda _: alpha, isinstance(alpha, int))
    return as_compute(result, tag=tags.ELEMWISE)


def prelu(x: Any, slope: Any, axis: int = 1) -> Any:
    result = oplib.prelu(x, slope, axis=axis)

    def slope_at(at: Sequence[Any]) -> Any:
        return slope(*(0 if is_same_size(size, 1) else at[axis] for size in slope.shape))

    if not x.dtype.is_float:
        result = _leaky_integers(x, slope_at, not slope.dtype.is_float)
    return as_compute(result)


def softplus(x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    return as_compute(oplib.softplus(x, beta, threshold))


def lrn(
    data: Any, size: Any, axis: int = 1, alpha: Any = 1e-4, beta: Any = 0.75, bias: Any = 2
) -> Any:
    return labelled(oplib.local_response_norm(data, size, alpha, beta, bias, axis=axis), "T_divide")


def l2_normalize(data: Any, eps: Any, axis: Any = None) -> Any:
    return labelled(unit_length(data, axis, eps), "T_divide")


def _scale_shift(data: Any, scale: Any, shift: Any, along: int) -> Any:
    check_tensor(data, "nn.scale_shift", 4)
    for each in (scale, shift):
        check_tensor(each, "nn.scale_shift", 1)
        check_shape(each, "the scale and the shift of topi.nn.scale_shift", [data.shape[along]])

    def element(*at: Any) -> Any:
        return data(*at) * scale(at[along]) + shift(at[along])

    return stage("ScaleShift", data.shape, element, tags.BROADCAST)


def scale_shift_nchw(Input: Any, Scale: Any, Shift: Any) -> Any:
    return _scale_shift(Input, Scale, Shift, 1)


def scale_shift_nhwc(Input: Any, Scale: Any, Shift: Any) -> Any:
    return _scale_shift(Input, Scale, Shift, 3)


def softmax(x: Any, axis: int = -1) -> Any:
    result = oplib.softmax(x, axis)
    exp, total = result.op.input_tensors
    for each, name in ((exp.op.input_tensors[1], "maxelem"), (exp, "exp"), (total, "expsum")):
        labelled(as_compute(each), f"T_softmax_{name}", "", reduce_axes="k")
    result.op.attrs["axis"] = axis
    return as_compute(result, "T_softmax_norm", "softmax_output")


fast_softmax = softmax


def log_softmax(x: Any, axis: int = -1) -> Any:
    result = oplib.log_softmax(x, axis)
    _, top, total = result.op.input_tensors
    for each, name in ((top, "T_softmax_maxelem"), (total, "compute")):
        labelled(as_compute(each), name, "", reduce_axes="k")
    result.op.attrs["axis"] = axis
    return as_compute(result, tag="log_softmax_output")


def _product(kind: str, a: Any, b: Any, dtype: object, *transposes: bool) -> Any:
    """The dimensions before the last two broadcast."""
    left, right = "ki" if transposes[0] else "ik", "jk" if transposes[1] else "kj"
    batch = string.ascii_uppercase[: max(a.ndim, b.ndim) - 2]
    first, second = (batch[len(batch) + 2 - each.ndim :] for each in (a, b))
    a, b = agreeing([a, b], [first + left, second + right])
    total = contraction(kind, f"{first}{left},{second}{right}->{batch}ij", a, b, as_dtype(dtype))
    name = f"T_{kind}_" + "".join("NT"[bool(each)] for each in transposes)
    return labelled(total, name, axes=["b"] * (len(batch) == 1))


def matmul(
    tensor_a: Any,
    tensor_b: Any,
    bias: Any = None,
    out_dtype: object = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Any:
    for each in (tensor_a, tensor_b):
        checks.check_tensor(each, "each operand of topi.nn.matmul", 2)
    dtype = out_dtype or tensor_a.dtype
    total = _product("matmul", tensor_a, tensor_b, dtype, transpose_a, transpose_b)
    total.op.tag = "dense" if transpose_b and not transpose_a else "matmul"
    if bias is None:
        return total
    check_shape(bias, "bias of topi.nn.matmul or dense", total.shape[-1:])
    return labelled(
        with_bias("matmul", total, bias, -1, total.dtype), "compute", axes="ij" * (total.ndim == 2)
    )


def dense(data: Any, weight: Any, bias: Any = None, out_dtype: object = None) -> Any:
    """`data` times the transpose of `weight`, plus `bias`."""
    check_tensor(data, "nn.dense", 2)
    check_tensor(weight, "nn.dense", 2)
    return matmul(data, weight, bias, out_dtype, transpose_b=True)


def bias_add(data: Any, bias: Any, axis: int = 1) -> Any:
    check_tensor(data, "nn.bias_add")
    check_tensor(bias, "nn.bias_add", 1)
    along = dimension(data, axis, "topi.nn.bias_add")
    data, bias = agreeing([data, bias], [range(data.ndim), [along]])
    check_shape(bias, "bias of topi.nn.bias_add", [data.shape[along]])
    return as_compute(with_bias("bias_add", data, bias, along, data.dtype), "T_add")


def batch_matmul(
    tensor_a: Any,
    tensor_b: Any,
    oshape: Any = None,
    out_dtype: object = None,
    transpose_a: bool = False,
    transpose_b: bool = True,
) -> Any:
    """Each matrix times its partner, which is transposed by default. A batch of 1 is shared."""
    check_tensor(tensor_a, "nn.batch_matmul", 3)
    check_tensor(tensor_b, "nn.batch_matmul", 3)
    dtype = out_dtype or common_dtype(tensor_a, tensor_b)
    total = _product("batch_matmul", tensor_a, tensor_b, dtype, transpose_a, transpose_b)
    if oshape is not None:
        check_shape(total, "the result of topi.nn.batch_matmul, given its oshape,", oshape)
    return total
