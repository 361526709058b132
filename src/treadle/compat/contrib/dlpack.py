"""Calling kernels on the tensors of other libraries."""

from collections.abc import Callable
from typing import Any

from treadle import nd

__all__ = ["convert_func", "to_pytorch_func"]


def convert_func(
    tvm_func: Callable[..., Any], tensor_type: Any, to_dlpack_func: Callable[[Any], Any]
) -> Callable[..., Any]:
    """A function that passes each `tensor_type` without a copy, and anything else as it is."""

    def shared(argument: Any) -> Any:
        is_tensor = isinstance(argument, tensor_type)
        return nd.from_dlpack(to_dlpack_func(argument)) if is_tensor else argument

    return lambda *args: tvm_func(*map(shared, args))


def to_pytorch_func(tvm_func: Callable[..., Any]) -> Callable[..., Any]:
    """A function that takes PyTorch tensors, even those that require a gradient, and scalars."""

    def detached(argument: Any) -> Any:
        return argument.detach() if getattr(argument, "requires_grad", False) else argument

    return lambda *args: tvm_func(*map(detached, args))
