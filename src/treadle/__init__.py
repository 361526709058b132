"""Treadle: declare a computation, schedule it, and get a native kernel."""

import importlib
from types import ModuleType

from treadle import cache, errors, intrinsics, nd, runtime, target, te, tir
from treadle.driver import build
from treadle.errors import TreadleError, TreadleWarning
from treadle.explanation import Explanation, explain
from treadle.lowered import LoweredFunction, lower
from treadle.runtime.device import cpu, cuda, device, opencl, simulator
from treadle.runtime.registry import get_global_func, register_func
from treadle.verification import verify

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "LoweredFunction",
    "TreadleError",
    "TreadleWarning",
    "build",
    "cache",
    "cpu",
    "cuda",
    "device",
    "errors",
    "explain",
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
    "verify",
]


def __getattr__(name: str) -> ModuleType:
    """These modules are heavy, so they load on first use."""
    if name in ("compat", "ops", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
