"""Treadle: declare a computation, schedule it, and get a native kernel."""

from treadle import errors, nd, runtime, target, te, tir
from treadle.driver import LoweredFunction, build, lower
from treadle.errors import TreadleError, TreadleWarning
from treadle.runtime.device import cpu, cuda, device, opencl, simulator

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
    "lower",
    "nd",
    "opencl",
    "runtime",
    "simulator",
    "target",
    "te",
    "tir",
]
