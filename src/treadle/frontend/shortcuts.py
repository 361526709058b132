"""The fast path of a `jit` call: all that depends on the types and shapes is worked out once.

A shortcut takes the call's arguments as one flat tuple, and returns the results.
"""

import operator
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from treadle.errors import ArgumentError
from treadle.frontend.arguments import Instance
from treadle.runtime.kernel import Kernel
from treadle.runtime.libraries import call_untraced

Shortcut = Callable[[tuple[Any, ...]], Any]
MOST_KEPT = 1024


class Flat(NamedTuple):
    """A call's arguments, with the items of each tuple and list in its place."""

    values: tuple[Any, ...]
    # The keywords, and the type and length of each container. None if a float is inside one,
    # because there it is a constant, and the native key takes no float's value.
    form: Hashable | None


def is_known_by_address(value: object) -> bool:
    kind = type(value)
    return kind in (str, Instance, FunctionType, type) or kind.__name__.endswith(("dtype", "DType"))


def flatten(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Flat:
    values: list[Any] = []
    form: list[Any] = [*kwargs]
    for each in (*args, *kwargs.values()):
        if type(each) is tuple or type(each) is list:
            if float in map(type, each):
                return Flat((), None)
            form += len(values), type(each), len(each)
            values += each
        elif type(each) is not str and is_known_by_address(each):
            form += len(values), None, id(each.value if type(each) is Instance else each)
            values.append(None)
        else:
            values.append(each)
    return Flat(tuple(values), tuple(form))


def holding_constants(made: Shortcut, arguments: Sequence[Any]) -> Shortcut:
    """A key knows some constants by their address, so they must live as long as its shortcut."""
    vars(made)["constants"] = [each for each in arguments if is_known_by_address(each)]
    return made


def outside_forward_mode(made: Shortcut) -> Shortcut:
    """The native code cannot see a tensor's tangent, and would drop it."""
    forward_ad = sys.modules["torch"].autograd.forward_ad

    def guarded(values: tuple[Any, ...]) -> Any:
        if forward_ad._current_level >= 0:
            raise ArgumentError("a tensor may have a tangent")
        return made(values)

    return guarded


class Position(int):
    """Stands for the value at this place among the flat arguments."""


def positions(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The same arguments, with a `Position` in place of each flat value."""
    marked, count = list[Any](), 0
    for each in (*args, *kwargs.values()):
        is_container = type(each) is tuple or type(each) is list
        own = [Position(count + at) for at in range(len(each) if is_container else 1)]
        marked.append(own if is_container else own[0])
        count += len(own)
    return marked[: len(args)], dict(zip(kwargs, marked[len(args) :], strict=True))


def shortcut(
    kernel: Kernel,
    count: int,
    inputs: Sequence[Any],
    results: Sequence[Position | Callable[[], Any]],
    pack: Callable[[list[Any]], Any] | None,
) -> Shortcut:
    """An input is a `Position` or a fixed value. A result is a `Position`, or what allocates it."""
    native, recover = kernel._native, kernel._recover
    fixed = tuple(each for each in inputs if type(each) is not Position)
    spare = iter(range(count, count + len(fixed)))
    places = [int(each) if type(each) is Position else next(spare) for each in inputs]
    # With fewer than two places, `itemgetter` would not give a tuple.
    pick: Callable[[tuple[Any, ...]], tuple[Any, ...]] = (
        operator.itemgetter(*places)
        if len(places) > 1
        else operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
    )

    def several(values: tuple[Any, ...]) -> Any:
        outs = [each() if callable(each) else values[each] for each in results]
        args = *pick(values + fixed), *outs
        if (failure := native(*args)) is not None:
            call_untraced(recover, args, failure)
        return pack(outs) if pack else outs[0]

    if pack is not None or not callable(allocate := results[0]):
        return several

    def single(values: tuple[Any, ...]) -> Any:
        args = pick(values + fixed) + (out := allocate(),)  # noqa: RUF005  Unpacking is slower.
        if (failure := native(*args)) is not None:
            call_untraced(recover, args, failure)
        return out

    return single
