"""A call's results: checking `out=`, and allocating arrays of the caller's kind."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.errors import ArgumentError
from treadle.frontend import arrays
from treadle.frontend.arguments import ArrayArgument, array_argument
from treadle.frontend.tracing import Trace
from treadle.ir.dtypes import as_dtype
from treadle.ir.expr import Var
from treadle.runtime import ndarray
from treadle.runtime.arguments import why_read_only
from treadle.runtime.device import CPU, Device

# Allocating less than this never fails while Python itself can go on.
_SMALL_BYTES = 1 << 16


def given_outs(function: str, out: Any) -> list[ArrayArgument | None]:
    """One for each result, or none at all."""
    if isinstance(out, tuple | list):
        named = [(f"out[{at}]", each) for at, each in enumerate(out)]
    else:
        named = [] if out is None else [("out", out)]
    return [None if e is None else array_argument(name, "out", e, function) for name, e in named]


def check_outs(
    function: str, outs: Sequence[ArrayArgument | None], trace: Trace, values: Mapping[Var, Any]
) -> None:
    if not outs:
        return
    if len(outs) != len(trace.results):
        raise ArgumentError(
            f"{function} has {len(trace.results)} results, but out has {len(outs)}",
            hint="give an array, or None, for each result",
        )
    for out, result, shape in zip(outs, trace.results, trace.result_shapes(values), strict=True):
        if out is None:
            continue
        label, hint = f"{out.name} of {function}", "leave it out to get a new array"
        if out.dtype is not result.dtype.scalar:
            raise ArgumentError(
                f"{label} is {out.dtype}, but the result is {result.dtype}", hint=hint
            )
        if out.spec.shape != shape:
            raise ArgumentError(f"{label} must have the shape {shape}, not {out.spec.shape}")
        if twins := [each.name for each in outs if each and each.given is out.given][1:]:
            raise ArgumentError(
                f"{label} is the same array as {twins[0]}", hint="give each result its own"
            )
        if reason := why_read_only(out.array):
            raise ArgumentError(f"{label} is {reason}", hint=hint)


def allocator(
    model: Any, shape: arrays.Shape, dtype: np.dtype[Any], device: Device
) -> Callable[[], Any] | None:
    """What makes a result of the model's kind, if a kernel can write that kind directly."""
    is_small = math.prod(shape) * dtype.itemsize < _SMALL_BYTES
    on_cpu = device.device_type == CPU
    if torch := arrays.torch_of(model):
        options = {"dtype": getattr(torch, dtype.name), "device": model.device}
        make = functools.partial(torch.empty, *shape or [()], **options)
        return make if is_small and on_cpu else arrays.reports_out_of_memory(make)
    if type(model) is ndarray.DeviceArray:
        return ndarray.maker(shape, as_dtype(dtype), device)
    if not on_cpu:
        return None
    if type(model) is ndarray.NDArray:
        return functools.partial(ndarray.empty, shape, dtype, device)
    if model is None or isinstance(model, np.ndarray):
        return functools.partial(np.empty if is_small else arrays.host_empty, shape, dtype)
    return None
