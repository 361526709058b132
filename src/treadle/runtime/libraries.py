"""Special cases beyond DLPack for PyTorch, CuPy, JAX and masked arrays: streams, autograd, masks.

No such library is imported here: whoever has one of their arrays has loaded it already.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from treadle.errors import ArgumentError

# CUDA's handle of its default stream, and DLPack's number for it. Libraries call it 0.
LEGACY_STREAM = 1


def _library_of(value: object, module: str, array_type: str) -> Any:
    library = sys.modules.get(module)
    return library if isinstance(value, getattr(library, array_type, ())) else None


def _torch_stream(torch: Any, gpu: int) -> int:
    # The public function makes an object around the same number, which takes microseconds.
    if raw := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        return int(raw(gpu)) or LEGACY_STREAM
    return int(torch.cuda.current_stream(gpu).cuda_stream) or LEGACY_STREAM


def _cupy_stream(cupy: Any, gpu: int) -> int:
    return int(cupy.cuda.get_current_stream(gpu).ptr) or LEGACY_STREAM


def stream_of(array: object, gpu: int) -> int | None:
    """The stream that the array's library is using in this thread, if it has such a thing."""
    if torch := _library_of(array, "torch", "Tensor"):
        return _torch_stream(torch, gpu)
    if cupy := _library_of(array, "cupy", "ndarray"):
        return _cupy_stream(cupy, gpu)
    return None


def current_streams(gpu: int) -> list[int]:
    """The streams that this thread has chosen in any library, and then the default one."""
    streams, torch, cupy = [], sys.modules.get("torch"), sys.modules.get("cupy")
    # Asking PyTorch for a stream would start its CUDA half, which it may not even have.
    if torch is not None and hasattr(torch, "cuda") and torch.cuda.is_initialized():
        streams.append(_torch_stream(torch, gpu))
    if hasattr(cupy, "cuda"):
        streams.append(_cupy_stream(cupy, gpu))
    return [*(each for each in streams if each != LEGACY_STREAM), LEGACY_STREAM]


def is_on_default_stream(gpu: int) -> bool:
    return len(current_streams(gpu)) == 1


def is_immutable(array: object) -> bool:
    """JAX exports its arrays in a form that has no flag for this."""
    return _library_of(array, "jax", "Array") is not None


def refuse_masked(array: Any, what: str) -> None:
    """Refuse a masked array, unless none of its elements is masked."""
    if _library_of(array, "numpy.ma", "MaskedArray") and np.any(array.recordmask):
        raise ArgumentError(
            f"{what} is a masked array, and its mask would be ignored",
            hint="pass its .filled(value), or its .data to use the masked elements too",
        )


def mark_written(array: object) -> None:
    """If `array` is on the memory of a PyTorch tensor, tell autograd that the tensor has changed.

    Otherwise a backward pass that saved the tensor would silently use the new values.
    """
    while isinstance(array, np.ndarray):
        array = array.base
    tensor = getattr(array, "exporter", array)
    if autograd := getattr(_library_of(tensor, "torch", "Tensor"), "autograd", None):
        autograd.graph.increment_version(tensor)


def _is_view_of_nothing(tensor: Any) -> bool:
    """A slice of a freed or virtual storage is exported with its offset as its address."""
    try:
        offset = tensor.storage_offset()
        return bool(offset and tensor.numel()) and tensor.data_ptr() == offset * tensor.itemsize
    except RuntimeError:
        return False  # The export fails too, and says why.


@contextlib.contextmanager
def exporting(array: Any, what: str) -> Iterator[Any]:
    """The object to export through DLPack in place of `array`."""
    if (torch := _library_of(array, "torch", "Tensor")) is None:
        yield array
        return
    if array.requires_grad:
        if torch.is_grad_enabled():
            raise ArgumentError(
                f"{what} requires grad, but autograd cannot see what a kernel does with it",
                hint="pass its .detach(), or wrap the kernel with treadle.torch.custom_op",
            )
        array = array.detach()
    if array.is_neg():
        raise ArgumentError(
            f"{what} is a lazily negated view, so its memory holds other values than it does",
            hint="pass its .resolve_neg()",
        )
    if _is_view_of_nothing(array):
        raise ArgumentError(f"{what} has a shape but no memory", hint="pass a real array")
    # PyTorch exports only from its current GPU.
    with torch.cuda.device(array.device) if array.is_cuda else contextlib.nullcontext():
        yield array


# Filled at first use. torch.compile would look through `functools.cache`, with a warning.
_untraced: list[Callable[..., Any]] = []


def _call(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return function(*args)


def call_untraced(function: Callable[..., Any], *args: Any) -> Any:
    """torch.compile follows every call below a compiled function, and fails on raw pointers."""
    if "torch._dynamo" not in sys.modules:
        return function(*args)
    if not _untraced:
        _untraced.append(sys.modules["torch"].compiler.disable(_call))
    return _untraced[0](function, args)
