"""What the plain, recorded and compiled calls of one `jit` function share."""

import inspect
import numbers
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from treadle.errors import ArgumentError
from treadle.forking import safe_lock
from treadle.frontend import arrays, outputs
from treadle.frontend.arguments import ArrayArgument, Call
from treadle.frontend.shortcuts import Shortcut
from treadle.frontend.variants import Dynamic, Variants
from treadle.runtime.device import Device
from treadle.target import Target


class Bound(NamedTuple):
    call: Call
    outs: list[ArrayArgument | None]
    device: Device
    target: Target


class _WrongArguments(ArgumentError, TypeError):
    """Also what Python raises for a call that does not fit a signature."""


def _checked_dynamic(given: object, name: str, signature: inspect.Signature) -> Dynamic:
    if given is None or isinstance(given, bool):
        return given
    named = [given] if isinstance(given, str) else given
    hint = 'give True, False, names as in ["x"], or dimensions as in {"x": 0, "y": (0, 1)}'
    if not isinstance(named, Collection):
        raise ArgumentError(f"dynamic= of {name} cannot be {given!r}", hint=hint)
    checked: dict[str, Collection[int] | None] = {}
    for key in named:
        if key not in signature.parameters:
            raise ArgumentError(
                f"dynamic= names {key!r}, which is no parameter of {name}", hint=hint
            )
        value = named[key] if isinstance(named, Mapping) else True
        dimensions = list(value) if isinstance(value, tuple | list | set | range) else [value]
        if not all(isinstance(each, numbers.Integral) for each in dimensions):
            raise ArgumentError(f"dynamic= gives {value!r} for {key} of {name}", hint=hint)
        if value is not False:
            checked[key] = None if value is True else [int(each) for each in dimensions]
    return checked


class State:
    """A function's signature and options, and its kernels, which `lock` protects."""

    def __init__(
        self, function: Callable[..., Any], name: str, dynamic: object, target: Target | None
    ) -> None:
        self.name, self.signature, self._target = name, inspect.signature(function), target
        if "out" in self.signature.parameters:
            raise ArgumentError(
                f"{name} has a parameter called out, which jit keeps for the results' arrays",
                hint="rename it",
            )
        checked = _checked_dynamic(dynamic, name, self.signature)
        self._dynamic_ints = checked if isinstance(checked, Mapping) else ()
        self.variants, self.lock = Variants(function, checked), safe_lock()
        self.shortcuts: dict[Hashable, Shortcut] = {}
        # The function, with its backward formula if it has one.
        self.traced = function

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bound:
        try:
            bound = self.signature.bind(*args, **{k: v for k, v in kwargs.items() if k != "out"})
        except TypeError as error:
            raise _WrongArguments(
                f"{self.name}{self.signature} cannot be called so: {error}"
            ) from None
        bound.apply_defaults()
        call = Call(self.name, bound, self._dynamic_ints)
        outs = outputs.given_outs(self.name, kwargs.get("out"))
        device, target = call.device(outs), self._target
        natural = arrays.target_for(device)
        is_for_device = target is not None and target.kind.name == natural.kind.name
        return Bound(call, outs, device, target if target and is_for_device else natural)

    def refresh(self) -> None:
        """Drop the kernels if a value that they captured has changed."""
        if not all(each() for each in self.variants.tests):
            self.forget()

    def forget(self) -> None:
        self.shortcuts.clear()
        self.variants.forget(self.traced)
