"""Comparing results, and running a file's tests."""

import importlib
import sys
from typing import Any, NoReturn

import numpy as np

from treadle.errors import TreadleError

__all__ = ["assert_allclose", "install_request_hook", "main"]

PLUGINS = ("treadle.compat.testing.plugin",)


def load_pytest() -> Any:
    try:
        return importlib.import_module("pytest")
    except ImportError:
        raise TreadleError(
            "this part of tvm.testing needs pytest", hint="pip install pytest"
        ) from None


def assert_allclose(
    actual: Any, desired: Any, rtol: float = 1e-7, atol: float = 1e-7, verbose: bool = True
) -> None:
    """The shapes must be the same, unless one side is a scalar."""
    __tracebackhide__ = True
    actual, desired = np.asanyarray(actual), np.asanyarray(desired)
    if actual.shape != desired.shape and actual.ndim and desired.ndim:
        raise AssertionError(f"the shapes differ: {actual.shape} and {desired.shape}")
    np.testing.assert_allclose(actual, desired, rtol=rtol, atol=atol, verbose=verbose)


def install_request_hook(depth: int) -> None:
    """The tutorials call this to send their downloads to a mirror. Here it does nothing."""


def main() -> NoReturn:
    """Run the tests of the calling file under pytest, with the script's arguments, and exit."""
    plugins = [word for name in PLUGINS for word in ("-p", name)]
    sys.exit(load_pytest().main([*plugins, sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))
