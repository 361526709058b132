"""Helpers for the tests of hand-written GPU kernels."""

import numpy as np

import treadle
from treadle import te, tir


def buffers(**arrays):
    """A buffer like each array."""
    return [tir.decl_buffer(a.shape, str(a.dtype), name) for name, a in arrays.items()]


def launched(**extents):
    """A builder, and the index along each axis that is given, such as `threadIdx_x=32`."""
    ib, indices = tir.ir_builder.create(), []
    for tag, extent in extents.items():
        axis = te.thread_axis(tag.replace("_", "."))
        ib.scope_attr(axis, "thread_extent", extent)
        indices.append(axis.var)
    return ib, *indices


def function_of(ib, params, name="main"):
    return tir.PrimFunc(params, ib.get()).with_attr("global_symbol", name)


def run_on(device, kernel, *arguments):
    """What each NumPy array among the arguments holds afterwards."""
    moved = [treadle.nd.array(a, device) if isinstance(a, np.ndarray) else a for a in arguments]
    kernel(*moved)
    return [each.numpy() for each in moved if hasattr(each, "numpy")]


def simulate(ib, params, *arguments, verify=True):
    kernel = treadle.build(function_of(ib, params), "cuda", verify=verify)
    return run_on(treadle.simulator(), kernel, *arguments)
