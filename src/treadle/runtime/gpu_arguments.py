"""The arguments of a GPU kernel: arrays on one device, and scalars."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.codegen.signature import Parameter
from treadle.errors import AllocationError, ArgumentError
from treadle.runtime import dlpack
from treadle.runtime.arguments import Arguments
from treadle.runtime.backend import Memory
from treadle.runtime.device import Device, backend_of, device
from treadle.runtime.ndarray import DeviceArray, NDArray


def devices_for(target_kind: str) -> str:
    """Where a module can run, as the user would write it."""
    return "treadle.cuda() or treadle.simulator()" if target_kind == "cuda" else "treadle.opencl()"


class GpuArguments(Arguments):
    """`tensors` are the DLTensors for the host code, and `memories` what they point to."""

    def __init__(
        self, kernel: str, parameters: Sequence[Parameter], given: Sequence[Any], target_kind: str
    ) -> None:
        self._target_kind = target_kind
        self._first: DeviceArray | None = None
        self._first_position = 0
        self._given = given
        self._has_repeats = False
        self._scalars: list[object] = []
        self.memories: dict[int, Memory] = {}
        super().__init__(kernel, parameters, given)
        if self._first is None:
            self.device: Device = device(target_kind)
            self.backend = backend_of(self.device)
        else:
            self.device, self.backend = self._first.device, self._first.backend
        if self._has_repeats:
            self._separate()
        self.tensors = b"".join(
            [
                each.tensor if type(each) is dlpack.Described else self._scalar_tensor(at)
                for at, each in enumerate(self.arrays)
            ]
        )

    def __enter__(self) -> "GpuArguments":
        return self

    def __exit__(self, *failure: object) -> None:
        """All the device's work for these arguments is queued between entering and this."""

    def _scalar_tensor(self, position: int) -> bytes:
        # Much quicker than asking NumPy for an address.
        data = self.arrays[position].tobytes()
        self._scalars.append(held := (ctypes.c_char * len(data)).from_buffer_copy(data))
        return dlpack.scalar_tensor(held, self._parameters[position].dtype)

    def _array(self, position: int, value: Any) -> dlpack.Described:
        if not isinstance(value, DeviceArray):
            raise self._misplaced(position, value)
        if self._first is None or value.backend is not self._first.backend:
            self._choose_device(position, value)
        if value.dtype.scalar is not self._parameters[position].dtype.scalar:
            raise self._wrong_dtype(position, value.dtype, "make it from a NumPy array's ")
        if not value.is_writeable and self._parameters[position].is_output:
            raise self._read_only(position)
        memory = value.memory
        if memory.address in self.memories and memory.size:
            self._has_repeats = True
        self.memories[memory.address] = memory
        return value.described

    def _choose_device(self, position: int, array: DeviceArray) -> None:
        if array.backend.target_kind != self._target_kind:
            raise self._misplaced(position, array)
        if self._first is not None:
            raise ArgumentError(
                f"{self._label(position)} is on {array.device}, but "
                f"{self._parameters[self._first_position].name} is on {self._first.device}",
                hint=f"move it there with .copyto(treadle.{self._first.device})",
            )
        self._first, self._first_position = array, position

    def _misplaced(self, position: int, value: object) -> ArgumentError:
        if isinstance(value, NDArray):
            what = f"is on {value.device}"
        elif isinstance(value, np.ndarray):
            what = "is a NumPy array"
        elif dlpack.is_exporter(value):
            what = "is a DLPack array, which only a kernel for the CPU can share"
        else:
            what = f"is of the type {type(value).__name__}"
        return ArgumentError(
            f"{self._label(position)} {what}; a kernel for {self._target_kind} takes "
            "treadle.nd arrays on its device",
            hint="pass treadle.nd.array(values, device), where the device is "
            + devices_for(self._target_kind),
        )

    def _separate(self) -> None:
        """Replace by a copy each input that is also an output."""
        given, outputs = self._given, dict[Memory, int]()
        arrays = [at for at, each in enumerate(self._parameters) if each.shape is not None]
        for at in arrays:
            if self._parameters[at].is_output and given[at].memory.size:
                if given[at].memory in outputs:
                    raise self._overlapping_outputs(outputs[given[at].memory], at)
                outputs[given[at].memory] = at
        copies: dict[Memory, DeviceArray] = {}
        for at in arrays:
            array: DeviceArray = given[at]
            if array.memory in outputs and not self._parameters[at].is_output:
                if array.memory not in copies:
                    copies[array.memory] = self._copy(at, array)
                copy = copies[array.memory]
                self.arrays[at], self.memories[copy.memory.address] = copy.described, copy.memory

    def _copy(self, position: int, array: DeviceArray) -> DeviceArray:
        try:
            copy = DeviceArray(array.described.shape, array.dtype, array.device)
        except AllocationError:
            raise self._no_room_for_copy(position, array.memory.size) from None
        copy.memory.copy_from(array.memory)
        return copy
