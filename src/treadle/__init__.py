"""Treadle: declare a computation, schedule it, and get a native kernel."""

import importlib
from typing import TYPE_CHECKING

from treadle import errors, target, te, tir
from treadle.errors import TreadleError, TreadleWarning
from treadle.version import __version__ as __version__

if TYPE_CHECKING:
    from treadle import cache, intrinsics, nd, oplib, runtime, tune
    from treadle.autoscheduler import autoschedule
    from treadle.driver.build import build
    from treadle.driver.lower import LoweredFunction, lower
    from treadle.driver.verify import verify
    from treadle.explanation import Explanation, explain
    from treadle.frontend.function import jit
    from treadle.runtime.device import cpu, cuda, device, opencl, simulator
    from treadle.runtime.registry import get_global_func, register_func

__all__ = [
    "Explanation",
    "LoweredFunction",
    "TreadleError",
    "TreadleWarning",
    "autoschedule",
    "build",
    "cache",
    "cpu",
    "cuda",
    "device",
    "errors",
    "explain",
    "get_global_func",
    "intrinsics",
    "jit",
    "lower",
    "nd",
    "opencl",
    "oplib",
    "register_func",
    "runtime",
    "simulator",
    "target",
    "te",
    "tir",
    "tune",
    "verify",
]

# The compiler and LLVM load on first use, and so do these modules.
_MODULES = "cache", "compat", "intrinsics", "nd", "oplib", "ops", "runtime", "torch", "tune"
_HOMES = {
    "autoschedule": "autoscheduler",
    "jit": "frontend.function",
    "build": "driver.build",
    "verify": "driver.verify",
    **dict.fromkeys(("Explanation", "explain"), "explanation"),
    **dict.fromkeys(("LoweredFunction", "lower"), "driver.lower"),
    **dict.fromkeys(("cpu", "cuda", "device", "opencl", "simulator"), "runtime.device"),
    **dict.fromkeys(("get_global_func", "register_func"), "runtime.registry"),
}


def __getattr__(name: str) -> object:
    if name not in _MODULES and name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
