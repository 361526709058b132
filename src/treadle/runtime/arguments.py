"""Checks a call's arguments, and converts them to the arrays that a kernel takes."""

import functools
import numbers
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.codegen.signature import Failure, Fault, Parameter
from treadle.errors import AllocationError, ArgumentError, CheckError, TreadleError
from treadle.ir.dtypes import DType
from treadle.ir.expr import FloatImm, IntImm
from treadle.ir.stmt import FIRST_VALUE
from treadle.runtime import dlpack, libraries
from treadle.runtime.ndarray import DeviceArray, shared_view
from treadle.runtime.strided import Layout

Array = NDArray[Any]
# Beyond this many tries at whether two views share memory, copying one is quicker.
_MOST_OVERLAP_WORK: Any = 1000


@functools.cache
def _plain_scalars(dtype: DType) -> tuple[type[Any], np.dtype[Any], float, float]:
    """The Python type, NumPy dtype and range of the scalars that need no further check."""
    if not dtype.is_float:
        return int, dtype.numpy, *dtype.limits
    greatest = float(np.finfo(f"float{dtype.bits}").max)
    return float, dtype.numpy, -greatest, greatest


def why_read_only(array: Array | DeviceArray) -> str | None:
    """Why an array cannot be an output, as part of a message. None if it can."""
    if isinstance(array, DeviceArray):
        layout = array.spread
    elif array.flags.forc:
        layout = None
    else:
        layout = Layout(0, array.shape, array.strides, array.itemsize)
    if layout is not None and dlpack.overlaps_itself(layout):
        return "read-only, since some of its elements share memory"
    is_writeable = array.is_writeable if isinstance(array, DeviceArray) else array.flags.writeable
    return None if is_writeable else "read-only"


def takes_strides(parameter: Parameter, layout: Layout) -> bool:
    """Whether a strided parameter takes an array of this layout as it is."""
    return parameter.unit_stride is not None and all(
        stride == layout.item_size
        if at == parameter.unit_stride
        else stride % layout.item_size == 0
        for at, stride in enumerate(layout.strides)
        if layout.shape[at] > 1
    )


class Arguments(ABC):
    """The checked arguments of one call. `arrays` are what the kernel sees."""

    def __init__(self, kernel: str, parameters: Sequence[Parameter], given: Sequence[Any]) -> None:
        self._kernel, self._parameters = kernel, parameters
        if len(given) != len(parameters):
            names = ", ".join(each.name for each in parameters)
            raise ArgumentError(
                f"{kernel} takes {len(parameters)} arguments ({names}), but got {len(given)}",
                hint="pass the outputs too: a kernel writes into them"
                if len(given) < len(parameters)
                else None,
            )
        self.arrays: list[Any] = [
            self._scalar(at, value) if parameters[at].shape is None else self._array(at, value)
            for at, value in enumerate(given)
        ]

    def _label(self, position: int) -> str:
        return f"argument {position + 1} ({self._parameters[position].name}) of {self._kernel}"

    @abstractmethod
    def _array(self, position: int, value: Any) -> Any:
        """`value` as the kernel takes it, if it is the right kind of array."""

    def _scalar(self, position: int, value: Any) -> Array:
        dtype = self._parameters[position].dtype
        kind, numpy_dtype, least, greatest = _plain_scalars(dtype)
        shape = (dtype.lanes,) * (dtype.lanes > 1)
        if type(value) is kind and least <= value <= greatest:
            return np.array([value] * dtype.lanes if shape else value, numpy_dtype)
        libraries.refuse_masked(value, self._label(position))
        if isinstance(value, IntImm | FloatImm):
            value = value.value
        elif isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
            value = value.item()
        if not isinstance(value, numbers.Real if dtype.is_float else numbers.Integral):
            wanted = "a number" if dtype.is_float else "an integer"
            raise ArgumentError(
                f"{self._label(position)} must be {wanted}, not {type(value).__name__}"
            )
        number: Any = value
        try:
            if dtype.is_float or dtype.limits[0] <= number <= dtype.limits[1]:
                with np.errstate(over="ignore"):
                    return np.full(shape, float(value) if dtype.is_float else value, dtype.numpy)
        except OverflowError:
            pass
        raise ArgumentError(f"{self._label(position)} is {value}, which does not fit {dtype}")

    def _wrong_dtype(self, position: int, dtype: object, remedy: str) -> ArgumentError:
        wanted = self._parameters[position].dtype.scalar
        return ArgumentError(
            f"{self._label(position)} must have the dtype {wanted}, not {dtype}",
            hint=f'{remedy}.astype("{wanted}"), or declare that dtype',
        )

    def _require_writeable(self, position: int, array: Array | DeviceArray) -> None:
        if reason := why_read_only(array):
            raise ArgumentError(
                f"{self._label(position)} is an output, but the array is {reason}",
                hint="pass a new array, as from treadle.nd.empty",
            )

    def _overlapping_outputs(self, first: int, second: int) -> ArgumentError:
        return ArgumentError(
            f"{self._label(second)} shares memory with the output {self._parameters[first].name}",
            hint="give each output an array of its own",
        )

    def _no_room_for_copy(self, position: int, size: int) -> AllocationError:
        return AllocationError(
            f"cannot allocate {size:,} bytes for a copy of {self._label(position)}"
        )

    def error(self, failure: Failure, words: bytes) -> TreadleError:
        """What to raise for a failure that the kernel reported."""
        values = np.frombuffer(words, np.int64).tolist()
        detail = values[0]
        if failure.fault in (Fault.CHECK, Fault.REQUIREMENT):
            kind = CheckError if failure.fault is Fault.CHECK else ArgumentError
            return kind(failure.message(values[FIRST_VALUE:]), hint=failure.hint)
        if failure.fault is Fault.ALLOCATION:
            size = f"{detail:,} bytes" if detail >= 0 else "more bytes than any machine has"
            return AllocationError(
                f"{self._kernel} cannot allocate {size} for {failure.subject} (declared at "
                f"{failure.source})",
                hint=f"shrink {failure.subject} with compute_at, or remove it with compute_inline",
            )
        label, array = self._label(failure.argument), self.arrays[failure.argument]
        if failure.fault is Fault.NEGATIVE_SIZE:
            return ArgumentError(f"{label} is a size, so it cannot be {array.item()}")
        if failure.fault is Fault.SIZE_OVERFLOW:
            return ArgumentError(
                f"{label} has the shape {array.shape}, which is too large for {failure.subject}",
                hint=f'declare it as te.var("{failure.subject}", "int64")',
            )
        declared = self._parameters[failure.argument].shape
        message = f"{label} must have the shape {declared}, not {array.shape}"
        if failure.fault is Fault.SIZE:
            message += f": dimension {failure.dimension} must be {detail}"
            message += f", since {failure.subject}" if failure.subject else ""
        return ArgumentError(message)


def _is_taken(parameter: Parameter, array: Array) -> bool:
    if parameter.unit_stride is None or not array.size:
        return array.flags.c_contiguous
    return takes_strides(parameter, Layout(0, array.shape, array.strides, array.itemsize))


def _copy_for(parameter: Parameter, array: Array) -> Array:
    unit = parameter.unit_stride
    if unit is None or not 0 <= unit < array.ndim:
        return array.copy(order="C")
    return np.moveaxis(np.moveaxis(array, unit, -1).copy(order="C"), -1, unit)


def _may_overlap(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, _MOST_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True


class CpuArguments(Arguments):
    """The arguments of a CPU kernel, as NumPy arrays."""

    def __init__(self, kernel: str, parameters: Sequence[Parameter], given: Sequence[Any]) -> None:
        super().__init__(kernel, parameters, given)
        self._copied_outputs: list[tuple[Array, Array]] = []

    def _array(self, position: int, value: Any) -> Array:
        parameter, label = self._parameters[position], self._label(position)
        if isinstance(value, DeviceArray):
            raise ArgumentError(
                f"{label} is on {value.device}, but {self._kernel} was built for the CPU",
                hint="pass its .copyto(treadle.cpu()), or build for the device",
            )
        array, dtype = shared_view(value, label), parameter.dtype.numpy
        if array is None:
            raise ArgumentError(
                f"{label} must be an array, not {type(value).__name__}",
                hint="pass a NumPy array, a treadle.nd array or any DLPack array",
            )
        if array.dtype != dtype:
            raise self._wrong_dtype(position, array.dtype, "convert it with ")
        if parameter.is_output:
            self._require_writeable(position, array)
        return array if array.dtype is dtype else array.view(dtype)

    def separate(self) -> None:
        """Copy each array of a layout that the kernel lacks, and each input under an output."""
        arrays = self.arrays
        outputs = [at for at, each in enumerate(self._parameters) if each.is_output]
        for later, second in enumerate(outputs):
            for first in outputs[:later]:
                if np.shares_memory(arrays[first], arrays[second]):
                    raise self._overlapping_outputs(first, second)
        fits = [_is_taken(*pair) for pair in zip(self._parameters, arrays, strict=True)]
        direct = [arrays[at] for at in outputs if fits[at]]
        for at, array in enumerate(arrays):
            overlaps = at not in outputs and any(_may_overlap(array, each) for each in direct)
            if overlaps or not fits[at]:
                try:
                    arrays[at] = _copy_for(self._parameters[at], array)
                except MemoryError:
                    raise self._no_room_for_copy(at, array.nbytes) from None
                if at in outputs:
                    self._copied_outputs.append((array, arrays[at]))

    def write_back(self) -> None:
        for array, copy in self._copied_outputs:
            np.copyto(array, copy)
            libraries.mark_written(array)

    def mark_written(self) -> None:
        """Tell autograd that the outputs have changed, after a kernel has failed part way."""
        for array, parameter in zip(self.arrays, self._parameters, strict=True):
            if parameter.is_output:
                libraries.mark_written(array)
