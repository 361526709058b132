"""The knob of `define_split`. Splits are numbered with the innermost factor changing slowest."""

import bisect
import math
import numbers
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from treadle.errors import TuningError
from treadle.tune.entities import Entity, SplitEntity
from treadle.tune.knobs import Axis, Knob, Listed, unknown_policy

_POLICIES = "factors", "power2", "verbose", "any", "candidate"
# A filter is called on each split, which takes about a second for this many.
_MOST_FILTERED = 1 << 20


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


class _Splits(Knob):
    """All tuples of `factors` whose product divides `room`, or with tails is at most that."""

    def __init__(
        self, room: int, factors: Sequence[int], levels: int, has_tails: bool, title: str
    ) -> None:
        self._room, self._factors, self._levels = room, factors, levels
        self._has_tails, self._title = has_tails, title
        self._counts: dict[tuple[int, int], int] = {}

    def _runs(self, room: int) -> Iterator[tuple[int, int, int]]:
        """(start, stop, quotient) for each range of the factors with the same `room // factor`."""
        start, factors = 0, self._factors
        while start < len(factors) and (left := room // factors[start]):
            stop = bisect.bisect_right(factors, room // left) if self._has_tails else start + 1
            if self._has_tails or room % factors[start] == 0:
                yield start, stop, left
            start = stop

    def _count(self, room: int, levels: int) -> int:
        if levels == 0:
            return 1
        if levels == 1 and self._has_tails:
            return bisect.bisect_right(self._factors, room)
        if (room, levels) not in self._counts:
            self._counts[room, levels] = sum(
                (stop - start) * self._count(left, levels - 1)
                for start, stop, left in self._runs(room)
            )
        return self._counts[room, levels]

    @property
    def count(self) -> int:
        return self._count(self._room, self._levels)

    def first(self) -> Entity:
        return SplitEntity([-1, *[1] * self._levels])

    def at(self, position: int) -> Entity:
        room, size = self._room, []
        for levels in reversed(range(self._levels)):
            for start, stop, left in self._runs(room):
                each = self._count(left, levels)
                if position < (stop - start) * each:
                    size.append(self._factors[start + position // each])
                    room, position = left, position % each
                    break
                position -= (stop - start) * each
        return SplitEntity([-1, *reversed(size)])

    def position(self, entity: Entity) -> int | None:
        """Some of AutoTVM's logs state the outermost size, which no split reads."""
        is_split = isinstance(entity, SplitEntity)
        return super().position(SplitEntity([-1, *entity.value[1:]])) if is_split else None

    def guess_position(self, entity: Entity) -> int:
        room, position = self._room, 0
        for levels in reversed(range(self._levels)):
            wanted = self._factors.index(factor := entity.value[levels + 1])
            for start, stop, left in self._runs(room):
                if start >= wanted:
                    break
                position += (min(stop, wanted) - start) * self._count(left, levels)
            room //= factor
        return position

    def sizes(self, room: int, levels: int) -> Iterator[tuple[int, ...]]:
        if levels == 0:
            yield ()
        for start, stop, left in self._runs(room) if levels else ():
            for factor in self._factors[start:stop]:
                yield from ((*outer, factor) for outer in self.sizes(left, levels - 1))

    def near(self, position: int, rng: random.Random) -> int:
        return _near(self, self._factors, position, rng)


class _Filtered(Listed):
    def __init__(self, entities: Sequence[Entity], title: str) -> None:
        super().__init__(entities, title)
        self._factors = sorted({factor for each in entities for factor in each.value[1:]})

    def near(self, position: int, rng: random.Random) -> int:
        return _near(self, self._factors, position, rng)


def _near(knob: Knob, factors: Sequence[int], position: int, rng: random.Random) -> int:
    """Move one factor to its neighbour, scale it, or swap it with that of another level."""
    old = knob.at(position).value
    for _ in range(8 if len(old) > 1 else 0):
        size, level, other = list(old), rng.randrange(1, len(old)), rng.randrange(1, len(old))
        draw = rng.random()
        if draw < 0.2 and other != level:
            size[level], size[other] = size[other], size[level]
        else:
            scaled = size[level] * (rng.choice((0.5, 0.75, 1.5, 2)) if draw < 0.6 else 1)
            at = bisect.bisect_left(factors, scaled) + (rng.choice((-1, 1)) if draw >= 0.6 else 0)
            size[level] = factors[min(max(at, 0), len(factors) - 1)]
        if (found := knob.position(SplitEntity(size))) not in (None, position):
            return found
    return rng.randrange(knob.count)


def _whole(given: Any, what: str) -> int:
    if not hasattr(given, "__index__") or int(given) < 1:
        raise TuningError(f"{what} must be a whole number of at least 1, not {given!r}")
    return int(given)


def _largest_factor(name: str, bound: Any) -> int | None:
    """A bound such as n / 2 may be a fraction, or 0 at a small size. A factor of 1 always fits."""
    if hasattr(bound, "__index__"):
        bound = int(bound)
    if bound is None:
        return None
    if not isinstance(bound, numbers.Real) or not float(bound) >= 0:
        raise TuningError(f"max_factor of {name} must be a number of at least 0, not {bound!r}")
    return None if math.isinf(bound) else max(int(float(bound)), 1)


def count_outputs(name: str, num_outputs: Any, candidate: Any) -> int:
    if num_outputs is None:
        return len(candidate[0]) if candidate else 2
    return _whole(num_outputs, f"num_outputs of {name}")


def _candidates(name: str, candidate: Any, outputs: int) -> list[Entity]:
    if candidate is None:
        raise TuningError(f"the policy 'candidate' of {name} needs candidate=[[-1, 4], ...]")
    for size in candidate:
        if not hasattr(size, "__len__") or len(size) != outputs:
            raise TuningError(f"each candidate of {name} needs {outputs} sizes, unlike {size!r}")
    what = f"a factor of {name}"
    return [SplitEntity([int(x[0]), *(_whole(each, what) for each in x[1:])]) for x in candidate]


def split_knob(
    name: str,
    axis: Axis,
    policy: str,
    outputs: int,
    max_factor: Any,
    keeps: Callable[[Any], Any] | None,
    no_tail: bool | None,
    candidate: Any,
) -> Knob:
    if policy not in _POLICIES:
        raise unknown_policy(name, policy, _POLICIES)
    title = f"Split(policy={policy}, product={axis.length}, num_outputs={outputs})"
    if policy == "candidate":
        return _Filtered(_candidates(name, candidate, outputs), title)
    has_tails = policy != "factors" if no_tail is None else not no_tail
    most = _largest_factor(name, max_factor)
    if axis.length is not None:
        room = max(axis.length, 1)
    elif most is not None and has_tails and policy in ("power2", "any"):
        room = most ** (outputs - 1)
    else:
        raise TuningError(
            f"{name} splits {axis.loop!r}, whose extent is not a known constant",
            hint='give the extent in its place, or use policy="any" or "power2" with max_factor=',
        )
    most = min(most or room, room)
    factors: Sequence[int] = range(1, most + 1)
    if policy != "any" or not has_tails:
        found = set() if policy == "power2" else set(divisors(room))
        if policy in ("power2", "verbose"):
            found |= {1 << power for power in range(room.bit_length())}
        factors = sorted(each for each in found if each <= most)
    splits = _Splits(room, factors, outputs - 1, has_tails, title)
    if keeps is None:
        return splits
    if splits.count > _MOST_FILTERED:
        raise TuningError(
            f"the filter of {name} would have to look at {splits.count:,} splits",
            hint="narrow them with max_factor=, or filter with cfg.multi_filter, which is lazy",
        )
    entities = (SplitEntity([-1, *size]) for size in splits.sizes(room, outputs - 1))
    return _Filtered([each for each in entities if keeps(each)], title)
