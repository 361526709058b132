"""`tvm.contrib.dlpack`: calling kernels on the tensors of other libraries."""

from collections.abc import Callable
from typing import Any

from treadle import nd
from treadle.compat import devices
from treadle.runtime.device import CPU, SIMULATOR
from treadle.runtime.gpu_module import GpuKernel

__all__ = ["convert_func", "to_pytorch_func"]


def _is_for_cuda(function: Any) -> bool:
    kernel = getattr(function, "entry_func", function)
    return isinstance(kernel, GpuKernel) and kernel._target_kind == "cuda"


def _is_on_cpu(argument: Any) -> bool:
    return hasattr(argument, "__dlpack_device__") and argument.__dlpack_device__()[0] == CPU


def _call(function: Callable[..., Any], args: list[Any]) -> Any:
    """No other library has tensors on the simulator, so there those on the CPU stand in."""
    if devices.cuda().device_type != SIMULATOR or not _is_for_cuda(function):
        return function(*args)
    shared = {id(each): nd.from_dlpack(each) for each in args if _is_on_cpu(each)}
    copies = {key: nd.array(each, devices.cuda()) for key, each in shared.items()}
    result = function(*(copies.get(id(each), each) for each in args))
    before = {key: each.numpy().tobytes() for key, each in shared.items()}
    for key, each in copies.items():
        # An input may overlap an output, and must not bring its old values back.
        if each.numpy().tobytes() != before[key]:
            each.copyto(shared[key])
    return result


def convert_func(
    tvm_func: Callable[..., Any], tensor_type: Any, to_dlpack_func: Callable[[Any], Any]
) -> Callable[..., Any]:
    """A function that passes each `tensor_type` without a copy, and anything else as it is."""

    def shared(argument: Any) -> Any:
        is_tensor = isinstance(argument, tensor_type)
        return nd.from_dlpack(to_dlpack_func(argument)) if is_tensor else argument

    return lambda *args: _call(tvm_func, [*map(shared, args)])


def to_pytorch_func(tvm_func: Callable[..., Any]) -> Callable[..., Any]:
    """A function that takes PyTorch tensors, even those that require a gradient, and scalars."""

    def detached(argument: Any) -> Any:
        return argument.detach() if getattr(argument, "requires_grad", False) else argument

    return lambda *args: _call(tvm_func, [*map(detached, args)])
