"""`tvm.nd.array` and `tvm.nd.empty`, which take `ctx=` as well as `device=`."""

import math
from typing import Any

from treadle import nd
from treadle.compat.unsupported import refusal
from treadle.errors import ArgumentError
from treadle.ir.dtypes import as_dtype
from treadle.runtime.device import SIMULATOR, Device, cpu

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
    made = nd.empty(shape, dtype, _place(device, ctx, mem_scope))
    if made.device.device_type == SIMULATOR:
        # Scripts time kernels on blank inputs, which a GPU allows and the simulator would refuse.
        # NaN still exposes a result that depends on them.
        blank = made.numpy()
        blank.fill(math.nan if as_dtype(made.dtype).is_float else 0)
        made.copyfrom(blank)
    return made
