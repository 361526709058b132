"""The values that knobs take: a split, a loop order, loop annotations, or any other value."""

import contextlib
import math
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar

from treadle import te
from treadle.errors import TuningError
from treadle.tune.plain import plain_value


class InstantiationError(TuningError, ValueError):
    """A template declines a configuration."""


class Entity:
    # Its tag in a log.
    kind: ClassVar[str]

    @property
    def value(self) -> Any:
        raise NotImplementedError

    @property
    def plain(self) -> Any:
        return plain_value(self.value)

    def as_numbers(self) -> list[float]:
        """Its features, for the cost model."""
        return [float(each) for each in self.value]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Entity) and (self.kind, self.plain) == (other.kind, other.plain)

    def __hash__(self) -> int:
        return hash(self.plain)

    def __repr__(self) -> str:
        return str(self.value)


class SplitEntity(Entity):
    """`size` runs from the outermost loop to the innermost. The first is -1: whatever is left."""

    kind = "sp"

    def __init__(self, size: Sequence[int]) -> None:
        self.size = list(size)

    @property
    def value(self) -> list[int]:
        return self.size

    def apply(self, sch: te.Schedule, op: Any, axis: Any) -> list[Any]:
        """Split a loop of `op`, and return the pieces from the outermost in."""
        pieces = []
        for at in range(1, len(self.size)):
            outer, axis = sch[op].split(axis, math.prod(self.size[at:]))
            pieces.append(outer)
        return [*pieces, axis]


class ReorderEntity(Entity):
    kind = "re"

    def __init__(self, perm: Sequence[int]) -> None:
        self.perm = list(perm)

    @property
    def value(self) -> list[int]:
        return self.perm

    def apply(self, sch: te.Schedule, op: Any, axes: Sequence[Any]) -> list[Any]:
        """Reorder these loops of `op`, and return them in their new order."""
        order = [axes[at] for at in self.perm if at < len(axes)]
        sch[op].reorder(*order)
        return order


class AnnotateEntity(Entity):
    """`anns` has "none", "unroll", "vec", "fuse" or a thread tag for each loop.

    Under the policy "locate_cache" it has the position of a loop for each group of stages.
    """

    kind = "an"

    def __init__(self, anns: Sequence[Any]) -> None:
        self.anns = list(anns)

    @property
    def value(self) -> list[Any]:
        return self.anns

    def as_numbers(self) -> list[float]:
        codes = {"unroll": 1, "vec": 2}
        return [float(codes.get(x, 0) if isinstance(x, str) else x) for x in self.anns]

    def apply(
        self,
        sch: te.Schedule,
        op: Any,
        axes: Sequence[Any],
        axis_lens: Sequence[int] | None = None,
        max_unroll: int | None = None,
        vec_size: Sequence[int] | None = None,
        cfg: Any = None,
        source: Sequence[Sequence[Any]] | None = None,
    ) -> list[Any]:
        """Annotate these loops of `op`, or attach each group of `source` to one of them.

        Given the loops' extents, it declines to unroll more than `max_unroll` iterations, or to
        vectorize at a width that is not in `vec_size`.
        """
        stage, loops = sch[op], list(axes)
        if source is not None:
            for group, at in zip(source, self.anns, strict=False):
                for tensor in group:
                    sch[tensor].compute_at(stage, loops[at])
            return loops
        if len(loops) < len(self.anns):
            raise TuningError(f"the annotations {self} need {len(self.anns)} loops, not {loops}")
        for at, annotation in enumerate(self.anns):
            extent = axis_lens[at] if axis_lens else None
            if annotation == "unroll":
                if extent and max_unroll and extent > max_unroll:
                    _decline(
                        cfg, f"unrolling {extent} iterations is more than max_unroll={max_unroll}"
                    )
                stage.unroll(loops[at])
            elif annotation == "vec":
                if extent and vec_size and extent not in vec_size:
                    _decline(cfg, f"a vector of {extent} lanes is not in vec_size={vec_size}")
                stage.vectorize(loops[at])
            elif annotation == "fuse":
                loops[at + 1] = stage.fuse(loops[at], loops[at + 1])
            elif annotation != "none":
                stage.bind(loops[at], te.thread_axis(annotation))
        return loops


def _decline(cfg: Any, reason: str) -> None:
    if cfg is None:
        raise InstantiationError(reason)
    cfg.raise_error(reason)


class OtherOptionEntity(Entity):
    kind = "ot"

    def __init__(self, val: Any, position: int | None = None, is_ambiguous: bool = False) -> None:
        self.val, self._position, self._is_ambiguous = val, position, is_ambiguous

    @property
    def value(self) -> Any:
        return self.val

    @property
    def plain(self) -> Any:
        """A value that a log cannot hold, such as a function, is logged as name and position."""
        with contextlib.suppress(TuningError):
            if not self._is_ambiguous:
                return plain_value(self.val)
        return f"{getattr(self.val, '__name__', type(self.val).__name__)} {self._position}"

    def as_numbers(self) -> list[float]:
        return _numbers_in(self.plain)


def options_of(values: Sequence[Any]) -> list[OtherOptionEntity]:
    """An entity for each value. A log must tell 0 from False, and two tensors of one shape."""
    entities: list[OtherOptionEntity] = []
    firsts: dict[OtherOptionEntity, OtherOptionEntity] = {}
    for at, value in enumerate(values):
        entity = OtherOptionEntity(value, at)
        first = firsts.setdefault(entity, entity)
        if first is not entity and (_has_tensor(value) or repr(first.plain) != repr(entity.plain)):
            entity = OtherOptionEntity(value, at, is_ambiguous=True)
        entities.append(entity)
    return entities


def _has_tensor(value: Any) -> bool:
    is_listed = isinstance(value, list | tuple)
    return any(map(_has_tensor, value)) if is_listed else isinstance(value, te.Tensor)


def _numbers_in(value: Any) -> list[float]:
    if isinstance(value, tuple):
        return [number for each in value for number in _numbers_in(each)]
    if isinstance(value, numbers.Real):
        return [float(value)]
    # A decision tree only needs to tell the values apart, so a hash will do.
    return [float(int.from_bytes(repr(value).encode()) % 65521)]
