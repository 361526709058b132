"""Making arrays, with `ctx=` as well as `device=`."""

from typing import Any

from treadle import nd
from treadle.compat.unsupported import refusal
from treadle.errors import ArgumentError
from treadle.runtime.device import Device, cpu

__all__ = ["array", "empty"]


def chosen_device(new: Device | None, old: Device | None) -> Any:
    if new is not None and old is not None:
        raise ArgumentError("the device is given twice", hint="leave out ctx=")
    return old if new is None else new


def _place(device: Device | None, ctx: Device | None, mem_scope: str | None) -> Any:
    if mem_scope not in (None, "", "global"):
        raise refusal(f"mem_scope={mem_scope!r}")
    chosen = chosen_device(device, ctx)
    return cpu() if chosen is None else chosen


def array(
    arr: Any,
    device: Device | None = None,
    mem_scope: str | None = None,
    *,
    ctx: Device | None = None,
) -> nd.NDArray:
    """A copy of `arr` on a device, with the dtype that NumPy gives it."""
    return nd.array(arr, _place(device, ctx, mem_scope))


def empty(
    shape: Any,
    dtype: object = "float32",
    device: Device | None = None,
    mem_scope: str | None = None,
    *,
    ctx: Device | None = None,
) -> nd.NDArray:
    """A new array with undefined contents."""
    return nd.empty(shape, dtype, _place(device, ctx, mem_scope))
