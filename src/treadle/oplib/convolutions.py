"""Convolutions and transposed convolutions, as in `torch.nn.functional`."""

from collections.abc import Sequence
from typing import Any

from treadle import te
from treadle.autodiff import vector_jacobian_product
from treadle.ir.dtypes import DType
from treadle.ir.expr import IntImm
from treadle.ir.ops import cast
from treadle.oplib.checks import check_choice, check_shape, check_tensor, integer, integers, require
from treadle.oplib.padding import padded
from treadle.oplib.sizes import divided
from treadle.oplib.stages import common_dtype, is_constant, stage, with_bias, working
from treadle.oplib.windows import Window, window_counts, with_margins
from treadle.tensor.operation import Tensor
from treadle.tensor.sizes import is_same_size
from treadle.tensor.whole import described

_SPATIAL = {"D": "z", "H": "y", "W": "x"}


def _channels(
    name: str, x: Tensor, weight: Tensor, inputs: Any, sizes: dict[str, Any], groups: Any
) -> tuple[Tensor, Any, Any, Any]:
    """The weight to read, the output channels, and the input and output channels of one group."""
    taken = sizes["I"] * groups if "I" in sizes else sizes["C"]
    require(
        is_same_size(inputs, taken),
        f"input of {name}, {described(x)}, has {inputs} channels, but weight "
        f"{described(weight)} takes {taken}"
        + ("" if is_constant(groups, 1) else f" in {groups} groups"),
    )
    whole = sizes["O"] if "I" in sizes else inputs
    misfit = f"groups of {name} is {groups}, which does not divide {whole} channels of weight"
    weight, share = (weight, 1) if groups is whole else divided(weight, whole, groups, misfit)
    if "I" in sizes:
        return weight, whole, sizes["I"], share
    return weight, sizes["M"] * groups, share, sizes["M"]


def convolution(
    name: str,
    x: Tensor,
    weight: Tensor,
    windows: Sequence[Window],
    layouts: tuple[str, str],
    dtype: DType,
    groups: Any = 1,
    *,
    flipped: bool = False,
    always_pad: bool = False,
) -> Tensor:
    """The sum of products in `dtype`, which reads a padded copy of `x`.

    `layouts` has a letter for each dimension of `x` and of `weight`. N is the batch, C the input
    channels, and D, H and W have the `windows`. A weight has either all the output channels and a
    group's input channels (O, I), or all the input channels and a group's output channels (C, M).
    """
    order, weight_order = layouts
    sliding = dict(zip([e for e in _SPATIAL if e in order], windows, strict=True))
    by_axis, channel = {order.index(e): window for e, window in sliding.items()}, order.index("C")
    sizes = dict(zip(weight_order, weight.shape, strict=True))
    shape = window_counts(name, x, by_axis)
    weight, shape[channel], inputs, outputs = _channels(
        name, x, weight, x.shape[channel], sizes, groups
    )
    source = with_margins(f"{name}_pad", x, by_axis, 0, always_pad)
    is_grouped = not is_constant(groups, 1)
    is_depthwise = (
        is_same_size(inputs, 1) if is_grouped else "C" in sizes and is_constant(inputs, 1)
    )
    over = {}
    for letter in weight_order:
        if letter in sliding:
            over[letter] = te.reduce_axis((0, sizes[letter]), f"r{_SPATIAL[letter]}")
        elif letter in "IC" and not is_depthwise:
            over["I"] = te.reduce_axis((0, inputs), "rc")
    is_one_each = is_grouped and is_same_size(outputs, 1)

    def element(*axes: Any) -> Any:
        read = dict(zip(order, axes, strict=True))
        made, inner = read["C"], over.get("I", 0)
        group, member = (made, 0) if is_one_each else (made // outputs, made % outputs)
        if is_grouped:
            read["C"] = group * inputs + inner if "I" in over else group
        else:
            read["C"], member = inner, made
        for letter, window in sliding.items():
            tap = window.taps - 1 - over[letter] if flipped else over[letter]
            read[letter] = window.index(read[letter], tap)
        own = {**over, "O": made, "I": inner, "C": read["C"], "M": member}
        factors = source(*[read[e] for e in order]), weight(*[own[e] for e in weight_order])
        return te.sum(cast(factors[0], dtype) * cast(factors[1], dtype), axis=[*over.values()])

    return stage(name, shape, element, name, [_SPATIAL.get(e, e.lower()) for e in order])


def _layouts(name: str, rank: int, x: Tensor, weight: Tensor, channels: str) -> tuple[str, str]:
    check_tensor(x, f"input of {name}", rank + 1, rank + 2)
    check_tensor(weight, f"weight of {name}", rank + 2, rank + 2)
    spatial = "DHW"[-rank:]
    return f"NC{spatial}"[-x.ndim :], channels + spatial


def _result_dtype(name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> DType:
    if bias is not None:
        check_tensor(bias, f"bias of {name}")
    return common_dtype(x, weight, bias)


def _biased(name: str, total: Tensor, bias: Tensor | None, rank: int, dtype: DType) -> Tensor:
    check_shape(bias, f"bias of {name}", [total.shape[-rank - 1]])
    return with_bias(name, total, bias, -rank - 1, dtype)


def _forward(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
) -> Tensor:
    name = f"conv{rank}d"
    layouts, taps = _layouts(name, rank, x, weight, "OI"), weight.shape[2:]
    strides = integers(stride, f"stride of {name}", rank, 1)
    gaps = integers(dilation, f"dilation of {name}", rank, 1)
    if isinstance(padding, str):
        check_choice(padding, f"padding of {name}", "same", "valid")
        is_dense = all(is_constant(each, 1) for each in strides)
        require(padding == "valid" or is_dense, f"padding of {name} can be 'same' only at stride 1")
        totals = [(n - 1) * e if padding == "same" else 0 for n, e in zip(taps, gaps, strict=True)]
        before, after = [e // 2 for e in totals], [e - e // 2 for e in totals]
    else:
        before = after = integers(padding, f"padding of {name}", rank, 0)
    windows = list(map(Window, taps, strides, gaps, before, after))
    dtype, groups = _result_dtype(name, x, weight, bias), integer(groups, f"groups of {name}", 1)
    total = convolution(name, x, weight, windows, layouts, working(dtype), groups)
    return _biased(name, total, bias, rank, dtype)


def _transposed(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: Any,
    dilation: Any,
) -> Tensor:
    """A convolution with the flipped kernel, of the input spread out by the stride."""
    name = f"conv_transpose{rank}d"
    layouts = _layouts(name, rank, x, weight, "CM")
    strides = integers(stride, f"stride of {name}", rank, 1)
    gaps = integers(dilation, f"dilation of {name}", rank, 1)
    crops = integers(padding, f"padding of {name}", rank, 0)
    extras = integers(output_padding, f"output_padding of {name}", rank, 0)
    windows = [Window(n, 1, gap) for n, gap in zip(weight.shape[2:], gaps, strict=True)]
    widths = [(0, 0)] * (x.ndim - rank)
    for size, window, step, crop, extra in zip(
        x.shape[-rank:], windows, strides, crops, extras, strict=True
    ):
        require(
            (extra < step) | (extra < window.dilation),
            f"output_padding of {name} must be less than the stride or the dilation, not {extra}",
        )
        require(size > 0, f"input of {name} is empty: {described(x)}")
        require(
            (size - 1) * step + window.reach + extra > 2 * crop,
            f"padding of {name} is {crop}, which leaves no output for {described(x)}",
        )
        widths.append((window.reach - 1 - crop, window.reach - 1 - crop + extra))
    spread = padded(x, widths, 0, f"{name}_spread", [1] * (x.ndim - rank) + strides)
    dtype, groups = _result_dtype(name, x, weight, bias), integer(groups, f"groups of {name}", 1)
    wide = working(dtype)
    total = convolution(name, spread, weight, windows, layouts, wide, groups, flipped=True)
    is_strided = all(isinstance(e, int | IntImm) for e in (*strides, *extras)) and (
        max(map(int, strides)) > 1
        and all(int(e) < int(step) for e, step in zip(extras, strides, strict=True))
    )
    if is_strided and wide.is_float and is_constant(groups, 1):
        # The adjoint of a strided convolution is the same sum, without the zeros.
        result, order = te.placeholder(total.shape, wide), (layouts[0], "OI" + layouts[1][2:])
        taps = list(map(Window, weight.shape[2:], strides, gaps, crops, crops))
        forward = convolution(name, result, weight, taps, order, wide)
        (adjoint,) = vector_jacobian_product([forward], [x], [result])
        total = total if adjoint is None else adjoint
    return _biased(name, total, bias, rank, dtype)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Tensor:
    """`input` is ([batch,] in, width), and `weight` (out, in / groups, ...)."""
    return _forward(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Tensor:
    """`input` is ([batch,] in, height, width), and `weight` (out, in / groups, ...)."""
    return _forward(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Tensor:
    """`input` is ([batch,] in, depth, height, width), and `weight` (out, in / groups, ...)."""
    return _forward(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Tensor:
    """`input` is ([batch,] in, width), and `weight` (in, out / groups, ...)."""
    return _transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Tensor:
    """`input` is ([batch,] in, height, width), and `weight` (in, out / groups, ...)."""
    return _transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Tensor:
    """`input` is ([batch,] in, depth, height, width), and `weight` (in, out / groups, ...)."""
    return _transposed(3, input, weight, bias, stride, padding, output_padding, groups, dilation)
