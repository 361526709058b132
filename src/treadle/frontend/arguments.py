"""Sort a call's arguments into arrays, run-time scalars and constants."""

import copy
import dataclasses
import enum
import inspect
import numbers
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import ArgumentError, ExpressionError
from treadle.frontend import arrays
from treadle.ir.dtypes import INT32, INT64, DType, as_dtype
from treadle.runtime import dlpack
from treadle.runtime.device import Device

_PLAIN = type(None), bool, int, str, bytes, enum.Enum, range, np.dtype, type(Ellipsis)


class ArrayArgument(NamedTuple):
    name: str
    # The parameter that holds it, alone or in a list.
    parameter: str
    given: Any
    array: arrays.Array
    spec: arrays.ArraySpec
    dtype: DType


class ScalarArgument(NamedTuple):
    name: str
    value: Any
    # None for a Python float, which takes the dtype that it meets.
    dtype: DType | None


class Instance:
    """The `self` of a method. It is known by its identity."""

    def __init__(self, value: object) -> None:
        self.value = value


def is_array(value: object) -> bool:
    """A bare spec stands for a tensor that torch.compile is tracing."""
    return isinstance(value, np.ndarray | arrays.ArraySpec) or dlpack.is_exporter(value)


def array_argument(name: str, parameter: str, given: Any, function: str) -> ArrayArgument:
    is_spec = isinstance(given, arrays.ArraySpec)
    array: Any = None if is_spec else arrays.as_array(given, f"{name} of {function}")
    spec = given if is_spec else arrays.spec_of(array)
    try:
        dtype = as_dtype(spec.dtype)
    except ExpressionError:
        raise ArgumentError(
            f"{name} of {function} has the dtype {spec.dtype}, which no kernel takes",
            hint='convert it to bools, integers or floats, as with .astype("float32")',
        ) from None
    return ArrayArgument(name, parameter, given, array, spec, dtype)


def _rebuilt(container: Any, items: list[Any]) -> Any:
    if isinstance(container, Mapping):
        return dict(zip(container, items, strict=True))
    return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)


def _items(name: str, container: Any) -> Iterator[tuple[str, Any]]:
    keys = container if isinstance(container, Mapping) else range(len(container))
    return ((f"{name}[{key!r}]", container[key]) for key in keys)


def top_level(bound: inspect.BoundArguments) -> Iterator[tuple[str, str, Any]]:
    """Each argument's name, parameter and value, with `*args` and `**kwargs` spread out."""
    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            yield from ((label, name, each) for label, each in _items(name, value))
        elif kind is inspect.Parameter.VAR_KEYWORD:
            yield from ((label, name, each) for label, each in value.items())
        else:
            yield name, name, value


def by_name(bound: inspect.BoundArguments) -> dict[str, Any]:
    """Each argument, and each item of one that is a list, under the name that `Call` gives it."""
    found: dict[str, Any] = {}
    for name, _, value in top_level(bound):
        found.update(_items(name, value) if isinstance(value, list) else [(name, value)])
    return found


class Call:
    """One call's arguments. Calls of equal `structure` differ only in sizes, strides and values."""

    def __init__(
        self, function: str, bound: inspect.BoundArguments, dynamic_ints: Collection[str]
    ) -> None:
        self.function, self._bound, self._dynamic_ints = function, bound, dynamic_ints
        self.arrays: list[ArrayArgument] = []
        self.scalars: list[ScalarArgument] = []
        # The constants whose attributes or closures the function may read.
        self.objects: list[object] = []
        self.structure: Hashable = tuple(
            (name, self._structure(name, parameter, value, True))
            for name, parameter, value in top_level(bound)
        )

    def _structure(self, name: str, parameter: str, value: Any, is_top: bool) -> Hashable:
        if is_array(value):
            self.arrays.append(found := array_argument(name, parameter, value, self.function))
            return "array", found.dtype, len(found.spec.shape)
        if is_top and (scalar := self._scalar(name, parameter, value)):
            self.scalars.append(scalar)
            return "scalar", scalar.dtype
        if isinstance(value, tuple | list | Mapping):
            if isinstance(value, list) and any(isinstance(each, float) for each in value):
                raise ArgumentError(
                    f"{name} of {self.function} is a list of floats",
                    hint="pass an array, or a tuple if they are constants of the kernel",
                )
            parts = [(n, self._structure(n, parameter, e, False)) for n, e in _items(name, value)]
            return type(value), tuple(parts)
        return self._constant(name, value)

    def _scalar(self, name: str, parameter: str, value: Any) -> ScalarArgument | None:
        if isinstance(value, np.generic) and value.dtype.name.startswith(("float", "bfloat")):
            return ScalarArgument(
                name, value, array_argument(name, name, np.asarray(value), self.function).dtype
            )
        if isinstance(value, float):
            return ScalarArgument(name, float(value), None)
        is_int = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        if is_int and parameter in self._dynamic_ints:
            return ScalarArgument(name, int(value), INT32 if abs(int(value)) < 2**31 else INT64)
        return None

    def _constant(self, name: str, value: Any) -> tuple[Any, Any]:
        # The type tells 1 from True, and the text tells 0.0 from -0.0 and makes NaN equal itself.
        if isinstance(value, numbers.Real | np.bool_ | slice):
            return type(value), repr(value)
        if isinstance(value, _PLAIN) or type(value).__name__ == "dtype":
            return type(value), value
        if isinstance(value, Instance):
            self.objects.append(value.value)
            return "instance", id(value.value)
        if callable(value) or dataclasses.is_dataclass(value):
            self.objects.append(value)
            try:
                hash(value)
            except TypeError:
                return type(value), id(value)
            # Dataclasses are equal even where one holds 2 and the other 2.0.
            return type(value), (value, dataclasses.is_dataclass(value) and repr(value))
        raise ArgumentError(
            f"{name} of {self.function} is a {type(value).__name__}, which is neither an array nor "
            "a constant",
            hint="pass an array, a float, or a constant such as an int, a string or a tuple",
        )

    @property
    def is_method(self) -> bool:
        return any(isinstance(each, Instance) for each in self._bound.args[:1])

    @property
    def sizes(self) -> list[arrays.Shape]:
        return [each.spec.shape for each in self.arrays]

    def device(self, outs: Sequence[ArrayArgument | None]) -> Device:
        if not (present := [each for each in (*self.arrays, *outs) if each]):
            return arrays.HOST
        first = present[0]
        for each in present:
            if each.spec.device != first.spec.device:
                raise ArgumentError(
                    f"{each.name} of {self.function} is on {each.spec.device}, but {first.name} "
                    f"is on {first.spec.device}",
                    hint="move one of them, as with treadle.nd.array(values, device)",
                )
        return first.spec.device

    def with_values(
        self, for_arrays: Sequence[Any], for_scalars: Sequence[Any]
    ) -> inspect.BoundArguments:
        """The arguments, with others in place of the arrays and the run-time scalars."""
        names = [each.name for each in self.arrays] + [each.name for each in self.scalars]
        new = dict(zip(names, [*for_arrays, *for_scalars], strict=True))

        def replaced(name: str, value: Any) -> Any:
            if name in new:
                return new[name]
            if isinstance(value, tuple | list | Mapping):
                return _rebuilt(value, [replaced(*each) for each in _items(name, value)])
            if isinstance(value, np.integer | np.bool_):
                return value.item()
            return value.value if isinstance(value, Instance) else value

        def spread(name: str, value: Any) -> Any:
            if self._bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                return {key: replaced(key, each) for key, each in value.items()}
            return replaced(name, value)

        values = {name: spread(name, value) for name, value in self._bound.arguments.items()}
        return inspect.BoundArguments(self._bound.signature, values)

    def without_arrays(self) -> "Call":
        """A copy that can be traced and pickled, and holds no array."""
        light = copy.copy(self)
        nothing: dict[str, Any] = {"given": None, "array": None}
        light._bound = self.with_values([None] * len(self.arrays), [e.value for e in self.scalars])
        light.structure, light.objects = None, []
        light.arrays = [
            e._replace(spec=e.spec._replace(device=arrays.HOST), **nothing) for e in self.arrays
        ]
        return light

    def describe(self) -> str:
        """As in `f(x: float32[3, 4], axis=1)`."""
        types = [Verbatim(f"{e.dtype}{list(e.spec.shape)}") for e in self.arrays]
        bound = self.with_values(types, [each.value for each in self.scalars])
        parts = [
            f"{name}: {value}" if isinstance(value, Verbatim) else f"{name}={repr(value)[:60]}"
            for name, value in bound.arguments.items()
        ]
        return f"{self.function}({', '.join(parts)})"


class Verbatim(str):
    """Text that stands for a value when its container is printed."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)
