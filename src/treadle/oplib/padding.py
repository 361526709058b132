"""Padding, and spreading elements apart."""

from collections.abc import Sequence
from typing import Any

from treadle import te
from treadle.ir.tracing import known
from treadle.oplib.checks import check_choice, check_tensor, integers, is_several, listed, require
from treadle.oplib.stages import is_constant, scalar, stage
from treadle.tensor.operation import Tensor
from treadle.tensor.whole import described

# The widths before and after, for each dimension.
Widths = Sequence[Sequence[Any]]


def padded(
    x: Tensor, widths: Widths, value: Any, name: str, steps: Sequence[Any] | None = None
) -> Tensor:
    """`x` with its elements `steps` apart, amid a constant. A negative width crops."""
    steps, filler = steps or [1] * x.ndim, scalar(value, x.dtype, f"the constant of {name}")
    spans = [
        n if is_constant(e, 1) else (n - 1) * e + 1 for n, e in zip(x.shape, steps, strict=True)
    ]

    def element(*axes: Any) -> Any:
        inside, indices = [], []
        for index, (before, after), step, span in zip(axes, widths, steps, spans, strict=True):
            if not (is_constant(before, 0) and is_constant(after, 0)):
                inside += [index >= before, index < span + before]
            if not is_constant(step, 1):
                inside.append(((index - before) % step).equal(0))
            indices.append((index - before) // step)
        return te.if_then_else(te.all(*inside), x(*indices), filler) if inside else x(*indices)

    shape = [span + before + after for span, (before, after) in zip(spans, widths, strict=True)]
    return stage(name, shape, element, "injective,pad")


def _folded(index: Any, size: Any, widths: Sequence[Any], mode: str) -> Any:
    """The index within the tensor that one beyond its ends stands for."""
    if mode == "edge":
        return te.min(te.max(index, 0), size - 1)
    # A margin that repeats the tensor at most once needs no remainder.
    is_narrow = all(known(each < size) for each in widths)
    if mode == "wrap":
        inner = te.if_then_else(index < size, index, index - size)
        return te.if_then_else(index < 0, index + size, inner) if is_narrow else index % size
    edge = int(mode == "symmetric")
    period = 2 * (size - 1 + edge)
    index = te.max(index, -edge - index) if is_narrow else index % te.max(period, 1)
    return te.min(index, period - edge - index)


def pad(array: Tensor, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Tensor:
    """As `numpy.pad`. `pad_width` is one width, (before, after), or a pair for each dimension."""
    check_tensor(array, "array of pad")
    check_choice(mode, "mode of pad", "constant", "edge", "reflect", "symmetric", "wrap")
    pairs = listed(pad_width) if any(map(is_several, listed(pad_width))) else [pad_width]
    require(
        len(pairs) in (1, array.ndim),
        f"pad_width of pad must have one pair, or one for each dimension of {described(array)}",
    )
    widths = [integers(each, "pad_width of pad", 2, 0) for each in pairs]
    widths *= array.ndim if len(pairs) == 1 else 1
    if mode == "constant":
        return padded(
            array, widths, scalar(constant_values, array.dtype, "constant_values of pad"), "pad"
        )
    require(is_constant(constant_values, 0), f"pad takes no constant_values in the mode {mode!r}")
    grown = [at for at, pair in enumerate(widths) if not all(is_constant(e, 0) for e in pair)]
    for at in grown:
        require(array.shape[at] > 0, f"pad cannot extend the empty axis {at} in the mode {mode!r}")

    def element(*axes: Any) -> Any:
        indices = list(axes)
        for at in grown:
            indices[at] = _folded(axes[at] - widths[at][0], array.shape[at], widths[at], mode)
        return array(*indices)

    shape = [
        size + before + after for size, (before, after) in zip(array.shape, widths, strict=True)
    ]
    return stage("pad", shape, element, "injective")
