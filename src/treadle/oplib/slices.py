"""Slices whose bounds are data, and sequences whose lengths are."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle import te
from treadle.ir.dtypes import INT64
from treadle.ir.ops import cast
from treadle.oplib.checks import check_shape, check_tensor, dimension, require
from treadle.oplib.indexing import entries
from treadle.oplib.stages import replaced, scalar, stage
from treadle.tensor.operation import Tensor
from treadle.tensor.whole import described


class _Range(NamedTuple):
    start: Any
    stop: Any
    step: Any

    def holds(self, index: Any) -> Any:
        forwards = (self.step > 0) & (index >= self.start) & (index < self.stop)
        return forwards | ((self.step < 0) & (index <= self.start) & (index > self.stop))


def _ranges(a: Tensor, begin: Any, end: Any, strides: Any) -> list[_Range]:
    """Python's rules, for each dimension. A bound that is left out is the whole dimension's."""
    check_tensor(a, "the tensor to slice")
    given = {"begin": begin, "end": end, "strides": () if strides is None else strides}
    lists = [entries(each, f"{name} of a slice") for name, each in given.items()]
    require(max(map(len, lists)) <= a.ndim, f"a slice has more bounds than {described(a)} has axes")
    found = []
    for at, size in enumerate(cast(each, INT64) for each in a.shape):
        first, last, step = (each[at] if at < len(each) else None for each in lists)
        step = cast(1, INT64) if step is None else step
        require(step != 0, "the step of a slice must not be 0")
        low = -cast(step < 0, INT64)
        high = size + low
        start, stop = (
            te.if_then_else(step < 0, *ends)
            if e is None
            else te.min(te.max(te.if_then_else(e < 0, e + size, e), low), high)
            for e, ends in ((first, (high, low)), (last, (low, high)))
        )
        found.append(_Range(start, stop, step))
    return found


def clamped(part: slice, size: Any) -> slice:
    """The slice, with its constant bounds held within a size that only the call knows."""
    is_forwards = part.step is None or part.step > 0
    if not size.variables or part.step == 0 or (part.start is None and part.stop is None):
        return part
    low, high = (0, size) if is_forwards else (-1, size - 1)

    def bound(given: Any, default: Any) -> Any:
        if not isinstance(given, int):
            return default if given is None else given
        return te.max(size + given, low) if given < 0 else te.min(given, high) if given else 0

    start = bound(part.start, low if is_forwards else high)
    if part.stop is None:
        return slice(start, None, part.step)
    stop = bound(part.stop, None)
    return slice(start, (te.max if is_forwards else te.min)(stop, start), part.step)


def dynamic_slice(a: Tensor, begin: Any, end: Any, strides: Any, shape: Sequence[Any]) -> Tensor:
    """`a[begin:end:strides]`. A `shape` larger than the slice's is an error at the call."""
    ranges = _ranges(a, begin, end, strides)
    require(len(shape) == a.ndim, f"a slice of {described(a)} has {a.ndim} dimensions")

    def element(*axes: Any) -> Any:
        pairs = [(e, e.start + cast(i, INT64) * e.step) for e, i in zip(ranges, axes, strict=True)]
        return a(*[te.if_then_else(e.holds(index), index, -1) for e, index in pairs])

    return stage("dynamic_slice", shape, element, "injective")


def with_slice(a: Tensor, values: Tensor, begin: Any, end: Any, strides: Any = None) -> Tensor:
    """`a` after `a[begin:end:strides] = values`."""
    ranges = _ranges(a, begin, end, strides)
    check_tensor(values, "the values of a slice", a.ndim, a.ndim)

    def element(*axes: Any) -> Any:
        pairs = [(e, cast(i, INT64)) for e, i in zip(ranges, axes, strict=True)]
        tests = [e.holds(i) & ((i - e.start) % e.step).equal(0) for e, i in pairs]
        value = cast(values(*[(i - e.start) // e.step for e, i in pairs]), a.dtype)
        return te.if_then_else(te.all(*tests), value, a(*axes))

    return stage("with_slice", a.shape, element, "injective")


def _sequences(function: str, a: Tensor, lengths: Tensor, *axes: int) -> list[int]:
    """The axes of time and of the batch."""
    check_tensor(a, f"the data of {function}", 2)
    time, batch = (dimension(a, each, function) for each in axes)
    require(time != batch, f"{function} needs different axes for the sequence and the batch")
    check_tensor(lengths, f"the lengths of {function}")
    check_shape(lengths, f"the lengths of {function}", [a.shape[batch]])
    return [time, batch]


def masked_sequences(a: Tensor, lengths: Tensor, value: Any, *axes: int) -> Tensor:
    """`value` beyond the length of each sequence. `axes` are those of time and of the batch."""
    time, batch = _sequences("sequence_mask", a, lengths, *axes)
    filler = scalar(value, a.dtype, "mask_value of sequence_mask")

    def element(*at: Any) -> Any:
        is_beyond = cast(at[time], INT64) >= lengths(at[batch])
        return te.if_then_else(is_beyond, filler, a(*at))

    return stage("sequence_mask", a.shape, element, "injective")


def reversed_sequences(a: Tensor, lengths: Tensor, *axes: int) -> Tensor:
    """Each sequence reversed up to its length. `axes` are those of time and of the batch."""
    time, batch = _sequences("reverse_sequence", a, lengths, *axes)

    def element(*at: Any) -> Any:
        length = te.min(cast(lengths(at[batch]), INT64), cast(a.shape[time], INT64))
        index = cast(at[time], INT64)
        return a(*replaced(at, time, te.if_then_else(index < length, length - 1 - index, index)))

    return stage("reverse_sequence", a.shape, element, "injective")
