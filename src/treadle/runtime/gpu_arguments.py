"""The arguments of a GPU kernel: arrays on one device, and scalars."""

import ctypes
import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np

from treadle.codegen.signature import Parameter
from treadle.errors import AllocationError, ArgumentError
from treadle.runtime import dlpack, libraries
from treadle.runtime.arguments import Arguments, takes_strides
from treadle.runtime.backend import Memory
from treadle.runtime.device import CUDA, Device, backend_of, device
from treadle.runtime.ndarray import DeviceArray, NDArray, borrow_from_gpu, borrow_on_stream


def devices_for(target_kind: str) -> str:
    """Where a module can run, as the user would write it."""
    return "treadle.cuda() or treadle.simulator()" if target_kind == "cuda" else "treadle.opencl()"


class GpuArguments(Arguments):
    """A context manager. All device work for these arguments must be queued inside it.

    There, `tensors` are the DLTensors for the host code, and `memories` what they point to.
    """

    tensors: bytes
    _ordering: AbstractContextManager[None]

    def __init__(
        self, kernel: str, parameters: Sequence[Parameter], given: Sequence[Any], target_kind: str
    ) -> None:
        self._target_kind = target_kind
        self._first: DeviceArray | None = None
        self._first_position = 0
        self._given: dict[int, DeviceArray] = {}
        self._may_need_copies = False
        self._scalars: list[object] = []
        # What `Backend.ordered` takes.
        self._streams: list[int] = []
        self._uses_own = self.waits = False
        # Each strided output, and the copy that the kernel writes.
        self._copied_outputs: list[tuple[DeviceArray, DeviceArray]] = []
        self._foreign_outputs: list[object] = []
        self.memories: dict[int, Memory] = {}
        super().__init__(kernel, parameters, given)
        if self._first is None:
            self.device: Device = device(target_kind)
            self.backend, self._uses_own = backend_of(self.device), True
        else:
            self.device, self.backend = self._first.device, self._first.backend

    def __enter__(self) -> Self:
        copied = self._to_be_copied() if self._may_need_copies else ()
        self._ordering = self.backend.ordered(self._streams, self._uses_own, self.waits)
        self._ordering.__enter__()
        try:
            self._copy(copied)
        except BaseException:
            self._leave()
            raise
        self.tensors = b"".join(
            [
                each.tensor if type(each) is dlpack.Described else self._scalar_tensor(at)
                for at, each in enumerate(self.arrays)
            ]
        )
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        try:
            if failure is None:
                self._write_back()
            if failure is not ArgumentError:
                for each in self._foreign_outputs:
                    libraries.mark_written(each)
        finally:
            self._leave()

    @property
    def lasting(self) -> list[Memory]:
        """The memory of Treadle's own arrays among the arguments."""
        return [each.memory for each in self._given.values() if each.memory.stream is None]

    def _write_back(self) -> None:
        for array, copy in self._copied_outputs:
            array.fill_from(copy)

    def _leave(self) -> None:
        # The copies must be freed while their stream is still the current one.
        self.memories.clear()
        self._copied_outputs.clear()
        self._ordering.__exit__(None, None, None)

    def _scalar_tensor(self, position: int) -> bytes:
        # Much quicker than asking NumPy for an address.
        data = self.arrays[position].tobytes()
        self._scalars.append(held := (ctypes.c_char * len(data)).from_buffer_copy(data))
        return dlpack.scalar_tensor(held, self._parameters[position].dtype)

    def _array(self, position: int, value: Any) -> dlpack.Described:
        if isinstance(value, DeviceArray):
            array, remedy = value, "make it from a NumPy array's "
        else:
            array, remedy = self._borrow(position, value), "convert it, as NumPy does with "
        if array.memory.stream is None:
            self._uses_own = True
        else:
            self._streams.append(array.memory.stream)
        if self._first is None or array.backend is not self._first.backend:
            self._choose_device(position, array)
        if array.dtype.scalar is not self._parameters[position].dtype.scalar:
            raise self._wrong_dtype(position, array.dtype, remedy)
        if self._parameters[position].is_output:
            if not array.is_writeable:
                self._require_writeable(position, array)
            if value is not array or array.memory.is_borrowed:
                self._foreign_outputs.append(value)
        memory = self.memories.get(array.memory.address)
        self._may_need_copies |= memory is not None or array.memory.is_borrowed
        # Two views may start at one address.
        if memory is None or memory.size < array.memory.size:
            self.memories[array.memory.address] = array.memory
        self._given[position] = array
        return self._described(position, array)

    def _is_taken(self, position: int, array: DeviceArray) -> bool:
        layout = array.spread
        if layout is None:
            return True
        is_simple = layout.address % layout.item_size == 0 and min(layout.strides, default=0) >= 0
        return is_simple and takes_strides(self._parameters[position], layout)

    def _described(self, position: int, array: DeviceArray) -> dlpack.Described:
        if self._parameters[position].unit_stride is None:
            return array.described
        layout = array.layout
        strides = tuple(max(each // layout.item_size, 0) for each in layout.strides)
        return dlpack.Described(layout.address, array.device, layout.shape, array.dtype, strides)

    def _borrow(self, position: int, value: object) -> DeviceArray:
        if isinstance(value, NDArray | np.ndarray) or not dlpack.is_exporter(value):
            raise self._misplaced(position, value)
        label = self._label(position)
        place = dlpack.device_of(value, label)
        if place.device_type != CUDA or self._target_kind != "cuda":
            raise self._misplaced(position, value)
        if (stream := libraries.stream_of(value, place.device_id)) is not None:
            return borrow_on_stream(value, place, label, stream)
        # Its library cannot be told when the kernel has finished with the array.
        self.waits = True
        return borrow_from_gpu(value, place, label, libraries.LEGACY_STREAM, outlives_call=False)

    def _choose_device(self, position: int, array: DeviceArray) -> None:
        if array.backend.target_kind != self._target_kind:
            raise self._misplaced(position, array)
        if self._first is not None:
            raise ArgumentError(
                f"{self._label(position)} is on {array.device}, but "
                f"{self._parameters[self._first_position].name} is on {self._first.device}",
                hint=f"move it there, with .copyto(treadle.{self._first.device}) if it is a "
                "treadle.nd array",
            )
        self._first, self._first_position = array, position

    def _misplaced(self, position: int, value: object) -> ArgumentError:
        if isinstance(value, NDArray):
            what = f"is on {value.device}"
        elif isinstance(value, np.ndarray):
            what = "is a NumPy array"
        elif dlpack.is_exporter(value):
            what = f"is a DLPack array on {dlpack.device_of(value, self._label(position))}"
        else:
            what = f"is of the type {type(value).__name__}"
        others = ", and other libraries' on a GPU" if self._target_kind == "cuda" else ""
        return ArgumentError(
            f"{self._label(position)} {what}; a kernel for {self._target_kind} takes "
            f"treadle.nd arrays on its device{others}",
            hint="pass treadle.nd.array(values, device), where the device is "
            + devices_for(self._target_kind),
        )

    def _to_be_copied(self) -> list[int]:
        """Each array of a layout that the kernel lacks, and each input that overlaps an output."""
        given = self._given
        outputs = [at for at in given if self._parameters[at].is_output]
        for first, second in itertools.combinations(outputs, 2):
            one, other = given[first], given[second]
            if one.may_overlap(other) and dlpack.share_bytes(one.layout, other.layout):
                raise self._overlapping_outputs(first, second)
        direct = [given[at] for at in outputs if self._is_taken(at, given[at])]
        return [
            at
            for at, array in given.items()
            if not self._is_taken(at, array)
            or (at not in outputs and any(map(array.may_overlap, direct)))
        ]

    def _copy(self, positions: Sequence[int]) -> None:
        inputs: dict[DeviceArray, DeviceArray] = {}
        for at in positions:
            array, is_output = self._given[at], self._parameters[at].is_output
            try:
                copy = (None if is_output else inputs.get(array)) or array.compact_copy()
            except AllocationError:
                raise self._no_room_for_copy(at, array.layout.byte_count) from None
            if is_output:
                self._copied_outputs.append((array, copy))
            else:
                inputs[array] = copy
            self.arrays[at] = self._described(at, copy)
            self.memories[copy.memory.address] = copy.memory
