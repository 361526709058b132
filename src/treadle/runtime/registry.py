"""The Python functions that kernels can call by name."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from treadle.errors import ArgumentError

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

_functions: dict[str, Function] = {}


class _Unregistered(ArgumentError, ValueError):
    """Also a ValueError, which is what programs that probe for a function catch."""


@overload
def register_func(func_name: F, f: None = None, override: bool = False) -> F: ...
@overload
def register_func(func_name: str, f: F, override: bool = False) -> F: ...
@overload
def register_func(func_name: str, f: None = None, override: bool = False) -> Callable[[F], F]: ...
def register_func(func_name: Any, f: Any = None, override: bool = False) -> Any:
    """Give `f` a name for `tir.call_packed`. Without `f` this is a decorator, bare or not."""
    if callable(func_name) and f is None:
        func_name, f = getattr(func_name, "__name__", None), func_name
    if not isinstance(func_name, str):
        raise ArgumentError(
            f"the name of a function must be a string, not {func_name!r}",
            hint='write register_func("name", function)',
        )

    def register(function: Function) -> Function:
        if not callable(function):
            raise ArgumentError(f"cannot register {function!r} as {func_name!r}: it is no function")
        if func_name in _functions and not override:
            raise ArgumentError(
                f"a function called {func_name!r} is already registered",
                hint="pass override=True to replace it",
            )
        _functions[func_name] = function
        return function

    return register if f is None else register(f)


@overload
def get_global_func(name: str, allow_missing: Literal[False] = False) -> Function: ...
@overload
def get_global_func(name: str, allow_missing: bool) -> Function | None: ...
def get_global_func(name: str, allow_missing: bool = False) -> Function | None:
    """The function that is registered as `name`."""
    function = _functions.get(name) if isinstance(name, str) else None
    if function is None and not allow_missing:
        raise _Unregistered(
            f"no function called {name!r} is registered",
            hint=f"register one with @treadle.register_func({name!r})",
        )
    return function


def remove_global_func(name: str) -> None:
    """Forget the function that is registered as `name`."""
    get_global_func(name)
    _functions.pop(name, None)


def registered() -> dict[str, Function]:
    return dict(_functions)
