"""A template's configuration space, numbered in mixed radix. The first knob changes fastest."""

import itertools
import math
import operator
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.errors import TuningError, warn
from treadle.tune.config import Config, ConfigEntity, first_of
from treadle.tune.entities import (
    AnnotateEntity,
    Entity,
    InstantiationError,
    OtherOptionEntity,
    ReorderEntity,
    SplitEntity,
)
from treadle.tune.knobs import Axis, Knob
from treadle.tune.splits import divisors

__all__ = [
    "AnnotateEntity",
    "ConfigEntity",
    "ConfigSpace",
    "FallbackConfigEntity",
    "InstantiationError",
    "OtherOptionEntity",
    "ReorderEntity",
    "SplitEntity",
]

# The most configurations that a multi_filter is called on in one go.
_MOST_FILTERED = 1 << 18


class ConfigIndexError(TuningError, IndexError):
    """A space has no configuration of that number."""


def shuffled(start: int, end: int, rng: random.Random) -> Iterator[int]:
    """A range in random order. It stores only the swapped entries, so the range may be huge."""
    moved: dict[int, int] = {}
    for first in range(start, end):
        at = rng.randrange(first, end)
        yield moved.get(at, at)
        moved[at] = moved.pop(first, first)


class ConfigSpace(Config):
    """It collects the knobs as a template defines them, and answers with their first values."""

    def __init__(self) -> None:
        super().__init__()
        self.space_map: dict[str, Knob] = {}
        self._filter: Callable[[Mapping[str, Any]], Any] | None = None
        self._length: int | None = None

    def _define(self, name: str, kind: type[Entity], make: Callable[[], Knob]) -> None:
        self.space_map[name], self._length = make(), None
        self[name] = first_of(name, self.space_map[name])

    def multi_filter(self, filter: Callable[[Mapping[str, Any]], Any]) -> None:
        self._filter, self._length = filter, None

    @property
    def dims(self) -> list[int]:
        return [knob.count for knob in self.space_map.values()]

    @property
    def range_length(self) -> int:
        """How many numbers there are, those that a multi_filter rejects included."""
        return math.prod(self.dims)

    def __len__(self) -> int:
        if self._length is None:
            self._length = self.subrange_length(0, self.range_length)
        return min(self._length, np.iinfo(np.intp).max)

    def subrange_length(self, start: int, end: int) -> int:
        """In a long range, what a multi_filter rejects is counted too."""
        if self._filter is None or end - start > _MOST_FILTERED:
            return end - start
        return sum(map(self.is_index_valid, range(start, end)))

    def point2knob(self, point: int) -> list[int]:
        positions = []
        for count in self.dims:
            point, position = divmod(point, count)
            positions.append(position)
        return positions

    def knob2point(self, knob: Sequence[int]) -> int:
        point = 0
        for count, position in reversed(list(zip(self.dims, knob, strict=True))):
            point = point * count + int(position)
        return point

    def _entities(self, index: int) -> dict[str, Entity]:
        knobs = zip(self.space_map.items(), self.point2knob(index), strict=True)
        return {name: knob.at(position) for (name, knob), position in knobs}

    def is_index_valid(self, index: int) -> bool:
        if not 0 <= index < self.range_length:
            return False
        return self._filter is None or bool(self._filter(self._entities(index)))

    def get(self, index: int) -> ConfigEntity:
        index = operator.index(index)
        if not self.is_index_valid(index):
            raise ConfigIndexError(
                f"there is no configuration {index}",
                hint=f"they are numbered from 0 to {self.range_length - 1}"
                + ", less what multi_filter rejects" * (self._filter is not None),
            )
        return ConfigEntity(index, None, self._entities(index))

    def index_of(self, config: Config, may_lack_knobs: bool = False) -> int | None:
        """The index of a configuration in this space, found from its values.

        If it `may_lack_knobs`, those take their first values.
        """
        names, knobs = config._entity_map.keys(), self.space_map
        if not (names <= knobs.keys() if may_lack_knobs else names == knobs.keys()):
            return None
        own = getattr(config, "index", -1)
        if self.is_index_valid(own) and config._entity_map == self._entities(own):
            return int(own)
        positions = [x.position(config[name]) if name in config else 0 for name, x in knobs.items()]
        if None in positions:
            return None
        index = self.knob2point([each or 0 for each in positions])
        return index if self.is_index_valid(index) else None

    def why_absent(self, config: Config) -> str:
        """Why a configuration is not in this space."""
        for name, entity in config._entity_map.items():
            if name not in self.space_map:
                return f"it has no knob {name!r}"
            if self.space_map[name].position(entity) is None:
                return f"it does not offer {entity} for {name!r}"
        return "its multi_filter rejects those values"

    def valid_among(self, indices: Iterator[int]) -> Iterator[int]:
        rejected = 0
        for index in indices:
            rejected = 0 if self.is_index_valid(index) else rejected + 1
            if not rejected:
                yield index
            elif rejected == _MOST_FILTERED:
                warn(
                    f"multi_filter rejected {rejected:,} configurations in a row, so the search "
                    "for another has ended",
                    hint="narrow the knobs themselves, with max_factor= or filter=",
                )
                return

    def _in_random_order(self, start: int | None = None, end: int | None = None) -> Iterator[int]:
        last = self.range_length if end is None else end
        return self.valid_among(shuffled(start or 0, last, random.Random(random.getrandbits(64))))

    def get_rand_index(
        self, start: int | None = None, end: int | None = None, to_exclude: Collection[int] = ()
    ) -> int:
        for index in self._in_random_order(start, end):
            if index not in (to_exclude or ()):
                return index
        raise ConfigIndexError("no configuration is left to choose")

    def sample_ints(self, m: int) -> list[int]:
        """The numbers of `m` different configurations."""
        return list(itertools.islice(self._in_random_order(), m))

    def get_next_index(
        self, index: int, n: int = 1, start: int | None = None, end: int | None = None
    ) -> int | None:
        """The number of the `n`th configuration after this one, or None if the range ends first."""
        first, last = start or 0, self.range_length if end is None else end
        later = range(index + 1, last) if n > 0 else range(index - 1, first - 1, -1)
        return next(itertools.islice(self.valid_among(iter(later)), abs(n) - 1, None), None)

    def mutated(self, index: int, rng: random.Random) -> int:
        """The index of a configuration that differs in one knob, if any knob has a choice."""
        positions, knobs = self.point2knob(index), list(self.space_map.values())
        if weights := [math.log(knob.count) ** 0.5 for knob in knobs if self.range_length > 1]:
            (at,) = rng.choices(range(len(knobs)), weights)
            old, count = positions[at], knobs[at].count
            new = knobs[at].near(old, rng) if rng.random() < 0.7 else old
            positions[at] = new if new != old else (old + rng.randrange(1, count)) % count
        return self.knob2point(positions)

    def random_walk(self, point: int) -> int:
        rng = random.Random(random.getrandbits(64))
        steps = (self.mutated(point, rng) for _ in range(100))
        return next(itertools.chain(self.valid_among(steps), self._in_random_order()), point)

    def __repr__(self) -> str:
        knobs = enumerate(self.space_map.items())
        lines = "".join(f"  {at:2} {name}: {knob}\n" for at, (name, knob) in knobs)
        length = self.range_length if self._filter is None else len(self)
        return f"ConfigSpace (len={length}, range_length={self.range_length}, space_map=\n{lines})"


class FallbackConfigEntity(ConfigSpace):
    """What a template gets when nothing was tuned: first values, which it may replace."""

    is_fallback = True

    def __init__(self) -> None:
        super().__init__()
        self._extents: dict[str, int | None] = {}

    def _define(self, name: str, kind: type[Entity], make: Callable[[], Knob]) -> None:
        self.space_map[name] = knob = make()
        Config._define(self, name, kind, lambda: knob)

    def define_split(self, name: str, axis: Any, *args: Any, **options: Any) -> list[Axis]:
        self._extents[name] = Axis(axis).length
        return super().define_split(name, axis, *args, **options)

    def fallback_split(self, name: str, constraints: Sequence[int]) -> None:
        """From the innermost loop out, take the greatest divisor within each limit. -1 is none."""
        size, left = self[name].size, self._extents.get(name)
        if left is None or len(constraints) != len(size):
            raise TuningError(
                f"fallback_split needs {name} to split a constant extent into "
                f"{len(constraints)} loops, one for each of {list(constraints)}"
            )
        chosen: list[int] = []
        for most in reversed(constraints):
            fitting = [each for each in divisors(left) if most == -1 or each <= most]
            if not fitting:
                raise TuningError(f"no factor of {name} is at most {most}")
            chosen, left = [fitting[-1], *chosen], left // fitting[-1]
        self[name] = SplitEntity(chosen)

    def __repr__(self) -> str:
        return f"{list(self._entity_map.items())},None"
