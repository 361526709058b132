"""Comparing results, and running a file's tests."""

import functools
import importlib
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from treadle.errors import ArgumentError, TreadleError

__all__ = ["assert_allclose", "check_numerical_grads", "install_request_hook", "main"]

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


def _slopes(function: Callable[[Any], Any], point: Any, step: float, indices: Any) -> Any:
    """Central differences of a function of one array, at some of its elements."""
    found = np.zeros(point.shape)
    for at in indices:
        ahead, behind = point.copy(), point.copy()
        ahead[at], behind[at] = point[at] + step, point[at] - step
        rise = np.asarray(function(ahead), float) - np.asarray(function(behind), float)
        # The step that was taken, after rounding to the array's dtype.
        found[at] = rise.item() / ((float(ahead[at]) - float(behind[at])) or 2 * step)
    return found


def check_numerical_grads(
    function: Callable[..., Any],
    input_values: Any,
    grad_values: Any,
    function_value: Any = None,
    delta: float = 1e-3,
    atol: float = 1e-2,
    rtol: float = 0.1,
) -> None:
    """Assert that gradients match finite differences of a function that gives a scalar.

    The arrays are in lists, and passed by position, or in dictionaries, and passed by name. Central
    differences do not need `function_value`.
    """
    __tracebackhide__ = True
    is_named = isinstance(input_values, Mapping)
    inputs: dict[Any, Any] = dict(input_values if is_named else enumerate(input_values))
    grads = dict(grad_values if isinstance(grad_values, Mapping) else enumerate(grad_values))
    if unknown := [name for name in grads if name not in inputs]:
        raise ArgumentError(f"there is a gradient for {unknown[0]!r}, but no such input")

    def changing(name: Any, value: Any) -> Any:
        given = inputs | {name: value}
        return function(**given) if is_named else function(*given.values())

    for name, given in grads.items():
        point, grad = np.asarray(inputs[name]), np.asarray(given, float)
        if grad.shape != point.shape:
            raise AssertionError(
                f"the gradient for {name!r} has the shape {grad.shape}, not {point.shape}"
            )
        point = point if point.dtype.kind == "f" else point.astype(float)
        along = functools.partial(changing, name)
        numeric = _slopes(along, point, delta, np.ndindex(point.shape))
        # A step may cross a kink, or a shorter one be lost to rounding, so a miss is tried again.
        for step in (delta / 4, delta * 4):
            is_off = ~np.isclose(numeric, grad, rtol, atol)
            again = _slopes(along, point, step, map(tuple, np.argwhere(is_off)))
            numeric = np.where(is_off & (abs(again - grad) < abs(numeric - grad)), again, numeric)
        error, norm = np.linalg.norm((numeric - grad).ravel()), np.linalg.norm(numeric.ravel())
        allowed = atol * math.sqrt(grad.size) + rtol * norm
        if not error <= allowed < math.inf:
            raise AssertionError(
                f"the gradient for {name!r} is {error:.3g} from the numerical one, where "
                f"{allowed:.3g} is allowed\ngiven: {grad}\nnumerical: {numeric}"
            )


def install_request_hook(depth: int) -> None:
    """The tutorials call this to send their downloads to a mirror. Here it does nothing."""


def main() -> NoReturn:
    """Run the tests of the calling file under pytest, with the script's arguments, and exit."""
    plugins = [word for name in PLUGINS for word in ("-p", name)]
    sys.exit(load_pytest().main([*plugins, sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))
