"""Converting any library's arrays to NumPy or device arrays, and results back to the same kind."""

import contextlib
import ctypes
import functools
import math
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from treadle.errors import AllocationError, ArgumentError, TreadleError
from treadle.runtime import dlpack, libraries, ndarray
from treadle.runtime.device import CPU, CUDA, Device, backend_of, cpu
from treadle.runtime.ndarray import DeviceArray, NDArray
from treadle.runtime.strided import Layout
from treadle.target import Target, cuda
from treadle.target.cpu import CACHE_LINE

HOST = cpu()
Shape = tuple[int, ...]
Array = np.ndarray[Any, Any] | DeviceArray
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# For a smaller result, aligning it costs more time than it saves.
_SMALLEST_ALIGNED_BYTES = 256 << 10
_TORCH_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory")


class ArraySpec(NamedTuple):
    """All that choosing a kernel needs to know of an array."""

    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]
    device: Device = HOST

    @property
    def is_transposed(self) -> bool:
        """Whether it is compact only once its last two dimensions are swapped."""
        layout = Layout(0, self.shape, self.strides, self.dtype.itemsize)
        return len(self.shape) > 1 and not layout.is_plain and _swapped(layout).is_plain


def _swapped(layout: Layout) -> Layout:
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (layout.shape, layout.strides))
    return Layout(layout.address, shape, strides, layout.item_size)


def spec_of(array: Array) -> ArraySpec:
    if isinstance(array, DeviceArray):
        return ArraySpec(
            array.described.shape, array.layout.strides, array.dtype.numpy, array.device
        )
    return ArraySpec(array.shape, array.strides, array.dtype)


def target_for(device: Device) -> Target:
    if device.device_type == CUDA:
        return cuda(f"sm_{device.compute_version.replace('.', '')}")
    return Target("llvm" if device.device_type == CPU else backend_of(device).target_kind)


def torch_of(value: object) -> Any:
    """PyTorch, if `value` is one of its tensors."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(value, torch.Tensor) else None


def is_recorded(*values: object) -> bool:
    """Whether PyTorch's autograd is on, and a tensor in these containers requires grad."""
    if (torch := sys.modules.get("torch")) is None or not torch.is_grad_enabled():
        return False
    for each in values:
        if isinstance(each, tuple | list | Mapping):
            if is_recorded(*(each.values() if isinstance(each, Mapping) else each)):
                return True
        elif isinstance(each, torch.Tensor) and each.requires_grad:
            return True
    return False


def refuse_transformed(tensor: Any, what: str) -> None:
    """A kernel sees only a tensor's memory, and would lose its tangent or its batch dimension."""
    torch = sys.modules["torch"]
    hint = "use .backward(), torch.autograd.grad or te.gradient"
    functorch, forward_ad = torch._C._functorch, torch.autograd.forward_ad
    if functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor):
        raise ArgumentError(
            f"{what} comes from a transform such as torch.func.grad or vmap, and has no memory",
            hint=f"{hint}; write a batch dimension into the formula",
        )
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise ArgumentError(
            f"{what} has a tangent, but Treadle has no forward-mode derivatives", hint=hint
        )


def _has_memory(tensor: Any) -> bool:
    try:
        return bool(tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize)
    except RuntimeError:
        return False


def as_array(value: Any, what: str) -> Array:
    """An array on the memory of `value`. `what` names it in an error."""
    if torch := torch_of(value):
        refuse_transformed(value, what)
    # A tensor with no memory of its own, as under `functionalize`, would give a view of garbage.
    if torch and value.is_cpu and _has_memory(value):
        # Many times quicker than DLPack. If it fails, the DLPack path gives the error.
        try:
            view: Array = value.numpy()
        except (RuntimeError, TypeError):
            pass
        else:
            return view
    if isinstance(value, DeviceArray):
        return value
    if not isinstance(value, NDArray | np.ndarray) and dlpack.is_exporter(value):
        device = dlpack.device_of(value, what)
        if device.device_type == CUDA:
            if (stream := libraries.stream_of(value, device.device_id)) is None:
                return as_array(ndarray.from_dlpack(value), what)
            return ndarray.borrow_on_stream(value, device, what, stream)
    if (shared := ndarray.shared_view(value, what)) is None:
        raise ArgumentError(
            f"{what} must be an array, not {type(value).__name__}",
            hint="pass a NumPy array, a treadle.nd array or any DLPack array",
        )
    return shared


def _device_view(array: DeviceArray, shape: Shape, layout: Layout) -> DeviceArray:
    view = DeviceArray(shape, array.dtype.scalar, array.device, array.memory)
    view.is_writeable, view.spread = array.is_writeable, None if layout.is_plain else layout
    return view


def reshaped(array: Array, shape: Shape) -> Array:
    if isinstance(array, DeviceArray):
        return _device_view(array, shape, array.layout)
    return array.reshape(shape)


def transposed(array: Array) -> Array:
    if isinstance(array, DeviceArray):
        layout = _swapped(array.layout)
        return _device_view(array, layout.shape, layout)
    return array.mT


def corner(array: Array, shape: Shape) -> Array:
    """A view of the first elements along each dimension."""
    if isinstance(array, DeviceArray):
        return _device_view(array, shape, replace(array.layout, shape=shape))
    return array[tuple(map(slice, shape))]


def to_device(array: np.ndarray[Any, Any], device: Device) -> Array:
    """`array` itself on the CPU, and a copy on any other device."""
    return array if device.device_type == CPU else as_array(ndarray.array(array, device), "a copy")


def assign(target: Array, source: Array) -> None:
    if isinstance(target, DeviceArray):
        target.copyfrom(source)
    else:
        np.copyto(target, source)
        libraries.mark_written(target)


def reports_out_of_memory(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Turns any library's failure to allocate an array into an `AllocationError`."""

    @functools.wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except TreadleError:
            raise
        except (MemoryError, RuntimeError) as error:
            # PyTorch's failures are plain run-time errors.
            if isinstance(error, RuntimeError) and not _TORCH_OUT_OF_MEMORY.search(str(error)):
                raise
            reason = str(error).partition("\n")[0] or "out of memory"
            raise AllocationError(
                f"there is no room for an array that the call needs: {reason}",
                hint="work on smaller pieces; compact arrays and CSR matrices are not copied",
            ) from None

    return guarded


def host_empty(shape: Shape, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """From NumPy's allocator, which reuses memory that is already mapped."""
    count = math.prod(shape) * dtype.itemsize
    try:
        if count < _SMALLEST_ALIGNED_BYTES:
            return np.empty(shape, dtype)
        raw = np.empty(count + CACHE_LINE, np.uint8)
    except (MemoryError, ValueError):
        raise AllocationError(
            f"cannot allocate {count:,} bytes for a {dtype} result of shape {shape}"
        ) from None
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % CACHE_LINE
    return np.ndarray(shape, dtype, raw, start)


def _as_bfloat16(torch: Any, array: np.ndarray[Any, Any]) -> Any:
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


def wrap_like(model: object, array: Array) -> Any:
    """`array`, shared as the same kind as `model`; or as ours, if that kind cannot be made."""
    if isinstance(array, np.ndarray):
        if isinstance(model, np.ndarray):
            return array
        if torch := torch_of(model):
            return (
                torch.from_numpy(array) if array.dtype.kind != "V" else _as_bfloat16(torch, array)
            )
    ours = ndarray.from_dlpack(array)
    if isinstance(model, NDArray):
        return ours
    library = sys.modules.get(type(model).__module__.partition(".")[0])
    with contextlib.suppress(AttributeError):
        library = model.__array_namespace__()  # type: ignore[attr-defined]
    adopt = getattr(library, "from_dlpack", None)
    return adopt(ours) if adopt else ours


def new_result(model: Any, shape: Shape, dtype: np.dtype[Any], device: Device) -> tuple[Any, Array]:
    """A new result: as the caller's kind (or None, to be wrapped later), and as an `Array`."""
    if device.device_type == CPU:
        return None, host_empty(shape, dtype)
    if libraries.stream_of(model, device.device_id) is None:
        return None, as_array(ndarray.empty(shape, dtype, device), "the result")
    # The library's allocator frees in stream order, where ours would wait for the GPU.
    if torch := torch_of(model):
        result = model.new_empty(shape, dtype=getattr(torch, dtype.name))
    else:
        with model.device:
            result = sys.modules["cupy"].empty(shape, dtype)
    return result, as_array(result, "the result")
