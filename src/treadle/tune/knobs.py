"""Knobs, as numbered sequences of choices. A choice is computed from its number, and not stored."""

import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from treadle.errors import TuningError
from treadle.forking import cached_property
from treadle.ir.expr import IntImm
from treadle.tensor.axis import IterVar
from treadle.tune.entities import AnnotateEntity, Entity, ReorderEntity


class Axis:
    """Stands for a loop while a space is defined. `length` is None unless it is a constant."""

    def __init__(self, given: Any = None) -> None:
        self.loop: Any = given.loop if isinstance(given, Axis) else given
        extent = self.loop
        if isinstance(self.loop, IterVar):
            extent = None if self.loop.dom is None else self.loop.dom.extent
        is_constant = isinstance(extent, IntImm) or not hasattr(extent, "as_expr")
        if is_constant and extent is not None and not hasattr(extent, "__index__"):
            raise TuningError(f"an axis is a loop or its extent, not {given!r}")
        self.length = int(extent) if is_constant and extent is not None else None

    def __repr__(self) -> str:
        return f"Axis({self.loop})"


class Knob(ABC):
    """A sequence of entities."""

    _title: str

    @property
    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def at(self, position: int) -> Entity: ...

    @abstractmethod
    def guess_position(self, entity: Entity) -> int:
        """The position of `entity`. If it is absent: any number, a LookupError or a ValueError."""

    def position(self, entity: Entity) -> int | None:
        try:
            position = self.guess_position(entity)
            return position if self[position] == entity else None
        except (LookupError, TypeError, ValueError):
            return None

    def first(self) -> Entity:
        return self.at(0)

    def near(self, position: int, rng: random.Random) -> int:
        """The position of a random similar choice, for a search to mutate to."""
        step = round((2 + self.count / 4) ** rng.random() ** 2)
        return min(max(position + rng.choice((-step, step)), 0), self.count - 1)

    def __getitem__(self, position: int) -> Entity:
        return self.at(range(self.count)[position])

    def __len__(self) -> int:
        return self.count

    def __repr__(self) -> str:
        return f"{self._title} len={self.count}"

    @property
    def entities(self) -> list[Entity]:
        return [self.at(position) for position in range(self.count)]


class Listed(Knob):
    def __init__(self, entities: Sequence[Entity], title: str) -> None:
        self._entities, self._title = entities, title

    @property
    def count(self) -> int:
        return len(self._entities)

    def at(self, position: int) -> Entity:
        return self._entities[position]

    @cached_property
    def _positions(self) -> dict[Entity, int]:
        return {each: at for at, each in reversed(list(enumerate(self._entities)))}

    def guess_position(self, entity: Entity) -> int:
        return self._positions[entity]


class _Sequences(Knob):
    """The sequences of symbols that a state machine accepts, numbered in dictionary order."""

    def __init__(self, kind: type[ReorderEntity | AnnotateEntity], start: Any, title: str) -> None:
        self._kind, self._start, self._title = kind, start, title

    @abstractmethod
    def _transitions(self, state: Any) -> Iterator[tuple[Any, Any]]:
        """Each symbol that may come next, and the state after it."""

    @abstractmethod
    def _completions(self, state: Any) -> int:
        """How many sequences start from this state."""

    @cached_property
    def count(self) -> int:
        return self._completions(self._start)

    def at(self, position: int) -> Entity:
        symbols, state = [], self._start
        while transitions := list(self._transitions(state)):
            for symbol, state in transitions:
                if position < (completions := self._completions(state)):
                    symbols.append(symbol)
                    break
                position -= completions
        return self._kind(symbols)

    def guess_position(self, entity: Entity) -> int:
        position, state = 0, self._start
        for wanted in entity.value:
            for symbol, state in list(self._transitions(state)):  # noqa: B020
                if symbol == wanted:
                    break
                position += self._completions(state)
        return position

    def near(self, position: int, rng: random.Random) -> int:
        symbols = list(self.at(position).value)
        if len(symbols) > 1:
            at = rng.randrange(len(symbols) - 1)
            symbols[at : at + 2] = symbols[at + 1], symbols[at]
        found = self.position(self._kind(symbols))
        return super().near(position, rng) if found in (None, position) else found


Chains = tuple[tuple[int, ...], ...]


class _Orders(_Sequences):
    """Loop orders: one group after another, each an order-preserving merge of its chains."""

    def _transitions(self, state: tuple[Chains, ...]) -> Iterator[tuple[Any, Any]]:
        groups = [chains for chains in state if any(chains)]
        for at, chain in enumerate(groups[0] if groups else ()):
            if chain:
                yield chain[0], ((*groups[0][:at], chain[1:], *groups[0][at + 1 :]), *groups[1:])

    def _completions(self, state: tuple[Chains, ...]) -> int:
        return math.prod(
            math.factorial(sum(map(len, chains)))
            // math.prod(math.factorial(len(chain)) for chain in chains)
            for chains in state
        )


class _Annotations(_Sequences):
    """An annotation for each loop, of which at most one is "vec"."""

    def _transitions(self, state: tuple[int, tuple[str, ...]]) -> Iterator[tuple[Any, Any]]:
        loops, annotations = state
        for annotation in annotations if loops else ():
            yield (
                annotation,
                (loops - 1, tuple(x for x in annotations if (x, annotation) != ("vec", "vec"))),
            )

    def _completions(self, state: tuple[int, tuple[str, ...]]) -> int:
        loops, annotations = state
        others = len(set(annotations) - {"vec"})
        with_vector = loops * others ** (loops - 1) if loops and "vec" in annotations else 0
        return int(others**loops + with_vector)


def _needed(options: dict[str, Any], key: str, name: str, policy: str) -> Any:
    if options.get(key) is None:
        raise TuningError(f"the policy {policy!r} of {name} needs {key}=")
    return options[key]


def unknown_policy(name: str, policy: object, known: Sequence[str]) -> TuningError:
    return TuningError(f"{name} has the unknown policy {policy!r}", hint=f"use {', '.join(known)}")


def reorder_knob(name: str, axes: Sequence[Any], policy: str, options: dict[str, Any]) -> Knob:
    def position(axis: Any) -> int:
        for at, each in enumerate(axes):
            loop = Axis(axis).loop
            if each is axis or (isinstance(loop, IterVar) and Axis(each).loop is loop):
                return at
        raise TuningError(f"{name} orders {axis!r}, which is not among its axes")

    def chains(key: str) -> Chains:
        return tuple(tuple(map(position, chain)) for chain in _needed(options, key, name, policy))

    title, loops = f"Reorder(policy={policy})", tuple(range(len(axes)))
    groups: tuple[Chains, ...]
    match policy:
        case "candidate":
            return Listed([ReorderEntity(order) for order in chains("candidate")], title)
        case "identity":
            groups = ((loops,),)
        case "all":
            groups = (tuple(zip(loops)),)
        case "interval_all":
            first, last = (_needed(options, key, name, policy) for key in ("lower", "upper"))
            groups = (loops[:first],), tuple(zip(loops[first:last])), (loops[last:],)
        case "interleave":
            spatial = chains("spatial")
            inner = tuple(chain[-1:] for chain in spatial) + chains("reduce")
            groups = tuple(chain[:-1] for chain in spatial), inner
        case _:
            known = "all", "identity", "interval_all", "interleave", "candidate"
            raise unknown_policy(name, policy, known)
    return _Orders(ReorderEntity, groups, title)


_TRIES = "try_unroll", "try_vec", "try_unroll_vec", "try_vec_unroll"
_LEVELS = {
    "bind_gpu": ("blockIdx.{}", "threadIdx.{}"),
    "bind_gpu_virtual": ("blockIdx.{}", "vthread", "threadIdx.{}"),
}


def annotate_knob(name: str, axes: Sequence[Any], policy: str, options: dict[str, Any]) -> Knob:
    title = f"Annotate(policy={policy})"
    if policy in _TRIES:
        return _Annotations(AnnotateEntity, (len(axes), ("none", *policy.split("_")[1:])), title)
    if policy == "locate_cache":
        anchors = _needed(options, "num_anchor", name, policy)
        places = itertools.combinations(range(len(axes)), anchors)
        return Listed([AnnotateEntity(each) for each in places], title)
    if policy not in _LEVELS:
        raise unknown_policy(name, policy, [*_TRIES[:3], *_LEVELS, "locate_cache"])
    levels = _LEVELS[policy]
    if len(axes) < len(levels):
        raise TuningError(f"the policy {policy!r} of {name} needs at least {len(levels)} loops")
    dimensions = "zyx"[-min(len(axes) // len(levels), 3) :]
    tags = [level.format(dimension) for level in levels for dimension in dimensions]
    return Listed([AnnotateEntity(["fuse"] * (len(axes) - len(tags)) + tags)], title)
