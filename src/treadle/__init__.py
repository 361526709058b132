"""Treadle: declare a computation, schedule it, and get a native kernel."""

from treadle import errors, intrinsics, nd, runtime, target, te, tir
from treadle.driver import LoweredFunction, build, lower
from treadle.errors import TreadleError, TreadleWarning
from treadle.runtime.device import cpu, cuda, device, opencl, simulator
from treadle.runtime.registry import get_global_func, register_func

__version__ = "0.1.0"

__all__ = [
    "LoweredFunction",
    "TreadleError",
    "TreadleWarning",
    "build",
    "cpu",
    "cuda",
    "device",
    "errors",
    "get_global_func",
    "intrinsics",
    "lower",
    "nd",
    "opencl",
    "register_func",
    "runtime",
    "simulator",
    "target",
    "te",
    "tir",
]
