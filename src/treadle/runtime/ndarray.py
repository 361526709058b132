"""Arrays that belong to a device."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from treadle.errors import AllocationError, ArgumentError, ExpressionError
from treadle.ir.dtypes import DType, as_dtype
from treadle.runtime import dlpack, host_memory, libraries, strided
from treadle.runtime.backend import Backend, Memory
from treadle.runtime.cuda_backend import BorrowedMemory, CudaBackend, CudaMemory
from treadle.runtime.device import CPU, CUDA, Device, backend_of, cpu, require
from treadle.runtime.reports import raise_failures

_HOST = cpu()
_READ_ONLY = "cannot copy into an array that is read-only"


class _Storage:
    """A base with one slot, so that `fast_call.ll` finds it right after the object's head."""

    __slots__ = ("_data",)
    _data: npt.NDArray[Any]


class NDArray(_Storage):
    """Make one with `treadle.nd.array`, `empty` or `from_dlpack`."""

    __slots__ = ("__weakref__", "device", "dtype")

    def __init__(self, data: npt.NDArray[Any], dtype: DType, device: Device) -> None:
        self._data, self.dtype, self.device = data, dtype, device

    @property
    def shape(self) -> tuple[int, ...]:
        """Without the trailing dimension that a vector dtype has in NumPy."""
        return self._data.shape[:-1] if self.dtype.lanes > 1 else self._data.shape

    def numpy(self) -> npt.NDArray[Any]:
        """A copy, as a NumPy array."""
        return self._data.copy()

    def asnumpy(self) -> npt.NDArray[Any]:
        """The same as `numpy`."""
        return self.numpy()

    def copyfrom(self, source_array: Any) -> NDArray:
        """Overwrite the contents with an array of the same shape, converting its dtype."""
        source = _host_array(source_array)
        _check_same_shape(source.shape, self._data.shape)
        if not self._data.flags.writeable:
            raise ArgumentError(_READ_ONLY)
        np.copyto(self._data, source, casting="unsafe")
        libraries.mark_written(self._data)
        return self

    def copyto(self, target: NDArray | Device) -> NDArray:
        """Copy into another array, or into a new one on a device, and return that."""
        if not isinstance(target, NDArray):
            target = empty(self.shape, self.dtype, target)
        return target.copyfrom(self)

    def __setitem__(self, where: object, value: Any) -> None:
        if where is not Ellipsis and not (isinstance(where, slice) and where == slice(None)):
            raise ArgumentError("only a whole array can be assigned", hint="write a[:] = values")
        self.copyfrom(value)

    def __getitem__(self, where: object) -> NoReturn:
        raise ArgumentError("elements cannot be read from a device array", hint="index a.numpy()")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        return np.array(self._data, dtype, copy=copy)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        return dlpack.export(
            self._data, stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        kind = self.device.device_type
        return kind, 0 if kind == CPU else self.device.device_id

    def to_dlpack(self) -> object:
        """A DLPack capsule that shares this array's memory."""
        return self.__dlpack__()

    def __repr__(self) -> str:
        return f"<treadle.nd.NDArray shape={self.shape}, {self.device}>\n{self.__array__()!r}"

    def __str__(self) -> str:
        return str(self.__array__())


class DeviceArray(NDArray):
    """An array on a GPU or the simulator. It has no `_data`.

    `fast_call.ll` unwraps only objects whose type is exactly `NDArray`. Of this one it reads `own`.
    """

    __slots__ = ("backend", "described", "exporter", "is_writeable", "memory", "own", "spread")

    def __init__(
        self, shape: tuple[int, ...], dtype: DType, device: Device, memory: Memory | None = None
    ) -> None:
        """`shape` has the trailing dimension of a vector dtype. `memory` defaults to new memory."""
        self.dtype, self.device, self.is_writeable = dtype, device, True
        self.backend: Backend = backend_of(device)
        self.memory = memory or self.backend.allocate(math.prod(shape) * dtype.scalar.bytes)
        self.described = dlpack.Described(self.memory.address, device, shape, dtype.scalar)
        # Its DLTensor, if it has all of some memory of ours that belongs to the default stream.
        self.own = self.described.tensor if memory is None and self.memory.is_lasting else None
        # Its layout, if it is another library's and is strided or misaligned.
        self.spread: strided.Layout | None = None
        # The other library's array, for `libraries.mark_written`.
        self.exporter: object = None

    @property
    def layout(self) -> strided.Layout:
        shape, size = self.described.shape, self.dtype.scalar.bytes
        strides = strided.compact_strides(shape, size)
        return self.spread or strided.Layout(self.memory.address, shape, strides, size)

    def may_overlap(self, other: DeviceArray) -> bool:
        first, second = self.memory, other.memory
        if not (first.size and second.size and isinstance(first, CudaMemory)):
            return first is second and first.size > 0  # Other devices have only whole arrays.
        return -second.size < second.address - first.address < first.size

    @contextlib.contextmanager
    def _ordered(self, *others: DeviceArray) -> Iterator[None]:
        """A context for work on these arrays."""
        memories = [each.memory for each in (self, *others)]
        streams = [each.stream for each in memories if each.stream is not None]
        with self.backend.ordered(streams, uses_own=len(streams) < len(memories)):
            self.backend.keep_for_graph(each for each in memories if each.stream is None)
            yield

    def compact_copy(self) -> DeviceArray:
        """This and `fill_from` must be called inside `backend.ordered`."""
        copy = DeviceArray(self.described.shape, self.dtype, self.device)
        if self.spread is None:
            copy.memory.copy_from(self.memory)
        else:
            strided.copy(self.backend, self.spread, self.memory, copy.memory, gathers=True)
        return copy

    def fill_from(self, source: DeviceArray) -> None:
        if source.spread is not None or self.may_overlap(source):
            source = source.compact_copy()
        if self.spread is None:
            self.memory.copy_from(source.memory)
        else:
            strided.copy(self.backend, self.spread, self.memory, source.memory, gathers=False)

    def _upload(self, data: npt.NDArray[Any]) -> None:
        target = self
        if self.spread is not None:
            target = DeviceArray(self.described.shape, self.dtype, self.device)
        target.memory.upload(np.ascontiguousarray(data, self.dtype.numpy).ravel().view(np.uint8))
        if target is not self:
            self.fill_from(target)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.described.shape[:-1] if self.dtype.lanes > 1 else self.described.shape

    def numpy(self) -> npt.NDArray[Any]:
        try:
            data = np.empty(self.described.shape, self.dtype.numpy)
        except MemoryError:
            size = self.layout.byte_count
            raise AllocationError(
                f"cannot allocate {size:,} bytes on the CPU for a copy of an array"
            ) from None
        into = data.reshape(-1).view(np.uint8)
        with self._ordered():
            (self if self.spread is None else self.compact_copy()).memory.download(into)
        raise_failures(self.backend)
        return data

    def copyfrom(self, source_array: Any) -> NDArray:
        if not self.is_writeable:
            raise ArgumentError(_READ_ONLY)
        source_array = _if_on_gpu(source_array) or source_array
        if (
            isinstance(source_array, DeviceArray)
            and source_array.backend is self.backend
            and source_array.dtype.scalar is self.dtype.scalar
        ):
            _check_same_shape(source_array.described.shape, self.described.shape)
            if source_array.memory is not self.memory:
                with self._ordered(source_array):
                    self.fill_from(source_array)
                libraries.mark_written(self)
            return self
        source = _host_array(source_array)
        _check_same_shape(source.shape, self.described.shape)
        with self._ordered():
            self._upload(source)
        libraries.mark_written(self)
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        if copy is False:
            raise _NotShared(f"NumPy cannot share an array on {self.device}", hint="use .numpy()")
        data = np.asarray(self.numpy(), dtype)
        # Whoever did not ask for a copy would expect a write to reach the device.
        data.flags.writeable = bool(copy)
        return data

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if dl_device is not None and dl_device[0] == CPU and copy is not False:
            return dlpack.export(self.numpy(), max_version=max_version, copy=True)
        if not isinstance(self.backend, CudaBackend) or dl_device not in (
            None,
            self.__dlpack_device__(),
        ):
            place = "" if dl_device is None else f" with {Device(*map(int, dl_device))}"
            raise _NotShared(
                f"an array on {self.device} cannot be shared{place} through DLPack",
                hint="copy it with .numpy() or .copyto(treadle.cpu())",
            )
        if stream is not None and (not isinstance(stream, int) or stream < dlpack.NO_STREAM):
            raise _NotShared(f"{stream!r} is not a CUDA stream", hint="pass its handle, an integer")
        array = self.copyto(self.device) if copy else self
        assert isinstance(array, DeviceArray) and isinstance(array.memory, CudaMemory)
        lent = dlpack.Borrowed(
            array.memory, self.device, array.layout, self.dtype.scalar, array.is_writeable
        )
        capsule = dlpack.export_from_device(lent, max_version, bool(copy))
        array.memory.lend()
        if stream != dlpack.NO_STREAM:
            self.backend.hand_over(libraries.LEGACY_STREAM if stream == 0 else stream)
        return capsule

    def __deepcopy__(self, memo: object = None) -> NDArray:
        return self.copyto(self.device)

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.numpy(), self.dtype, self.device)


class _NotShared(ArgumentError, BufferError, ValueError):
    """Also what DLPack and NumPy expect of an array that cannot share its memory."""


def _restored(data: npt.NDArray[Any], dtype: DType, device: Device) -> NDArray:
    return DeviceArray(data.shape, dtype, device).copyfrom(data)


def _check_same_shape(source: tuple[int, ...], target: tuple[int, ...]) -> None:
    if source != target:
        raise ArgumentError(f"cannot copy an array of shape {source} into one of shape {target}")


def shared_view(value: object, what: str) -> npt.NDArray[Any] | None:
    """A NumPy array on the memory of `value`, if it is any kind of array."""
    if isinstance(value, NDArray) and not isinstance(value, DeviceArray):
        return value._data
    if isinstance(value, np.ndarray):
        libraries.refuse_masked(value, what)
        return np.asarray(value)
    return dlpack.view(value, what) if dlpack.is_exporter(value) else None


def borrow_from_gpu(
    exporter: object, device: Device, what: str, stream: int, outlives_call: bool
) -> DeviceArray:
    """`stream` is the one that the exporter must make wait for its own work on the array."""
    gpu = backend_of(device)
    assert isinstance(gpu, CudaBackend)
    owner, _, layout, dtype, is_writeable = dlpack.borrow(exporter, device, what, stream=stream)
    memory = BorrowedMemory(gpu, layout.span, owner, outlives_call)
    array = DeviceArray(layout.shape, dtype, device, memory)
    array.is_writeable, array.spread = is_writeable, None if layout.is_plain else layout
    array.exporter = exporter
    return array


def borrow_on_stream(exporter: object, device: Device, what: str, stream: int) -> DeviceArray:
    """An array for one call, which runs on the stream that the exporter's library is using."""
    array = borrow_from_gpu(exporter, device, what, dlpack.NO_STREAM, outlives_call=False)
    array.memory.stream = stream
    return array


def _if_on_gpu(value: object) -> DeviceArray | None:
    """An array that shares the memory of `value`, if that is another library's on a CUDA GPU."""
    if isinstance(value, NDArray | np.ndarray) or not dlpack.is_exporter(value):
        return None
    device = dlpack.device_of(value, "the array")
    if device.device_type != CUDA:
        return None
    array = borrow_from_gpu(value, device, "the array", libraries.LEGACY_STREAM, True)
    if not hasattr(value, "__dlpack__"):
        assert isinstance(array.backend, CudaBackend)
        array.backend.hand_over(libraries.LEGACY_STREAM)  # A capsule takes no stream to order.
    return array


def _host_array(value: Any) -> npt.NDArray[Any]:
    value = _if_on_gpu(value) or value
    if isinstance(value, DeviceArray):
        return value.numpy()
    array = shared_view(value, "the array")
    try:
        array = np.asarray(value) if array is None else array
    except ValueError as error:
        raise ArgumentError(f"cannot make an array: {error}") from error
    try:
        as_dtype(array.dtype)
    except ExpressionError as error:
        raise ArgumentError(f"an array cannot hold {array.dtype} values", hint=error.hint) from None
    return array


def empty(shape: Any, dtype: object = "float32", device: Device = _HOST) -> NDArray:
    """A new array with undefined contents. On the CPU it is aligned to a cache line."""
    element = as_dtype(dtype)
    require(device)
    try:
        sizes = [
            operator.index(each) for each in (shape if isinstance(shape, Iterable) else [shape])
        ]
    except TypeError:
        raise ArgumentError(f"the shape of an array must be whole numbers, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ArgumentError(f"the shape of an array cannot be negative, as {tuple(sizes)} is")
    count = math.prod(sizes) * element.bytes
    whole_shape = (*sizes, element.lanes) if element.lanes > 1 else tuple(sizes)
    try:
        if device.device_type == CPU:
            data = np.ndarray(whole_shape, element.numpy, host_memory.allocate(count))
            return NDArray(data, element, device)
        # Raises for a shape that NumPy could never read back.
        np.broadcast_to(np.empty((), element.numpy), whole_shape)
        return DeviceArray(whole_shape, element, device)
    except (AllocationError, MemoryError, OSError, OverflowError, ValueError) as error:
        place = "" if device.device_type == CPU else f" on {device}"
        raise AllocationError(
            f"cannot allocate {count:,} bytes{place} for a {element} array of shape {tuple(sizes)}"
            + (f": {error.message}" if isinstance(error, AllocationError) else "")
        ) from None


def maker(shape: tuple[int, ...], dtype: DType, device: Device) -> Callable[[], NDArray]:
    """A quicker `empty` for a device's arrays of a scalar dtype, once the first has been made."""
    is_checked = False

    def make() -> NDArray:
        nonlocal is_checked
        if is_checked:
            try:
                return DeviceArray(shape, dtype, device)
            except AllocationError:
                pass  # `empty` says more.
        made, is_checked = empty(shape, dtype, device), True
        return made

    return make


def array(arr: Any, device: Device = _HOST) -> NDArray:
    """A copy of `arr` on a device, with the dtype that NumPy gives it."""
    arr = _if_on_gpu(arr) or arr
    if isinstance(arr, NDArray):
        return arr.copyto(require(device))
    source = _host_array(arr)
    return empty(source.shape, source.dtype, device).copyfrom(source)


def from_dlpack(dltensor: object) -> NDArray:
    """An array that shares the memory of a DLPack array or capsule, on the CPU or on a GPU."""
    if isinstance(on_device := _if_on_gpu(dltensor) or dltensor, DeviceArray):
        return on_device
    data = shared_view(dltensor, "the array")
    if data is None:
        raise ArgumentError(f"a {type(dltensor).__name__} does not support DLPack")
    return NDArray(_host_array(data), as_dtype(data.dtype), _HOST)
