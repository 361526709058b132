"""Kernels as PyTorch operators."""

from collections.abc import Sequence
from typing import Any

from treadle.errors import TargetError
from treadle.runtime.kernel import Kernel
from treadle.runtime.module import Module

__all__ = ["custom_op"]

Kernels = Module | Kernel | Sequence[Module | Kernel]


def custom_op(
    kernel: Kernels,
    backward: Kernels | None = None,
    *,
    name: str | None = None,
    updates: str | Sequence[str] = (),
) -> Any:
    """An operator that takes a kernel's inputs and scalars, and returns new tensors as its outputs.

    The arguments of `backward` are matched by name. It may read any argument of `kernel`, and
    `grad_y` for each output `y`. It writes `grad_x` for an input `x`. Of several backward kernels,
    only those whose gradients are needed run. A list may hold one kernel built for both devices.

    An output that the kernel reads before it writes it, or that `updates` names, is an argument
    that is updated in place. Such an operator has no gradient.

    `name` is such as "mylib::spmm". The result is what `torch.library.custom_op` gives.
    """
    try:
        import torch  # noqa: F401  Optional, and slow to import.
    except ImportError as error:
        raise TargetError(
            f"custom_op needs PyTorch, which cannot be imported ({error})", hint="pip install torch"
        ) from error
    from treadle.torch.operators import define

    return define(kernel, backward, name, updates)
