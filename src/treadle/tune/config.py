"""Configurations: the `cfg` on which a template defines its knobs and reads their values."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.errors import TuningError
from treadle.ir.expr import FloatImm, IntImm, Operand
from treadle.tune.entities import (
    AnnotateEntity,
    Entity,
    OtherOptionEntity,
    ReorderEntity,
    SplitEntity,
    options_of,
)
from treadle.tune.knobs import Axis, Knob, Listed, annotate_knob, reorder_knob
from treadle.tune.splits import count_outputs, split_knob

_KINDS: dict[str, Callable[[Any], Entity]] = {
    each.kind: each for each in (SplitEntity, ReorderEntity, AnnotateEntity, OtherOptionEntity)
}


class UnknownKnobError(TuningError, KeyError):
    """A template reads a knob that it has not defined."""


class NoCandidatesError(TuningError, IndexError):
    """A knob has no values. Templates catch this to define it again, with a looser filter."""


class Config:
    """A value for each knob. One that has none yet takes its first."""

    is_fallback = False
    axis = reduce_axis = staticmethod(Axis)

    def __init__(self) -> None:
        self._entity_map: dict[str, Any] = {}
        self.flop: float = 0
        self.errors: list[str] = []
        # Seconds per call, if it came from a log.
        self.cost: float | None = None

    def _define(self, name: str, kind: type[Entity], make: Callable[[], Knob]) -> None:
        if name not in self._entity_map:
            self._entity_map[name] = first_of(name, make())
        elif not isinstance(self[name], kind):
            raise _misfit(name, self[name], f"a {kind.__name__}")

    def define_split(
        self,
        name: str,
        axis: Any,
        policy: str = "factors",
        *,
        num_outputs: int | None = None,
        max_factor: int | None = None,
        filter: Callable[[SplitEntity], Any] | None = None,
        no_tail: bool | None = None,
        candidate: Iterable[Sequence[int]] | None = None,
        **ignored: Any,
    ) -> list[Axis]:
        """The ways to split a loop, or an extent, into `num_outputs` loops.

        The factors are its divisors ("factors"), powers of two ("power2"), both ("verbose"), every
        whole number ("any"), or those of the list `candidate` ("candidate").
        """
        listed = None if candidate is None else list(candidate)
        outputs = count_outputs(name, num_outputs, listed)
        # Before 0.6, "factors" was called "all".
        given = "factors" if policy == "all" else policy, outputs, max_factor, filter, no_tail
        self._define(name, SplitEntity, lambda: split_knob(name, Axis(axis), *given, listed))
        if len(self[name].size) != outputs:
            raise _misfit(name, self[name], f"a split into {outputs} loops")
        return [Axis() for _ in range(outputs)]

    def define_reorder(
        self, name: str, axes: Iterable[Any], policy: str, **options: Any
    ) -> list[Axis]:
        """Orders of loops: "all", "identity", "interval_all", "interleave" or "candidate"."""
        loops = list(axes)
        self._define(name, ReorderEntity, lambda: reorder_knob(name, loops, policy, options))
        return [Axis() for _ in loops]

    def define_annotate(
        self, name: str, axes: Iterable[Any], policy: str, **options: Any
    ) -> list[Axis]:
        """Loop annotations: "try_unroll", "try_vec", "try_unroll_vec", "bind_gpu" and others."""
        loops = list(axes)
        self._define(name, AnnotateEntity, lambda: annotate_knob(name, loops, policy, options))
        return [Axis() for _ in loops]

    def define_knob(self, name: str, candidate: Iterable[Any]) -> None:
        """A choice among any values, read as `cfg[name].val`."""
        if isinstance(candidate, str) or not isinstance(candidate, Iterable):
            raise TuningError(f"the candidates of {name} must be a list, not {candidate!r}")
        values = list(candidate)
        knob = Listed(options_of(values), f"OtherOption({values})")
        self._define(name, OtherOptionEntity, lambda: knob)
        # A log has only the plain form, which loses the type.
        if (position := knob.position(self[name])) is not None:
            self[name] = knob.at(position)

    def multi_filter(self, filter: Callable[[Mapping[str, Any]], Any]) -> None:
        """Keep only the configurations that `filter` accepts. It gets the entities by name."""

    def add_flop(self, flop: Any) -> None:
        """State the work, where it cannot be counted. It is used only to show GFLOP/s."""
        if isinstance(flop, IntImm | FloatImm):
            self.flop += flop.value
        elif not isinstance(flop, Operand):
            self.flop += flop

    def raise_error(self, msg: str) -> None:
        """Decline this configuration. The template runs on, and its schedule is never built."""
        self.errors.append(msg)

    def valid(self) -> bool:
        return not self.errors

    def __getitem__(self, name: str) -> Any:
        if name not in self._entity_map:
            like = difflib.get_close_matches(str(name), map(str, self._entity_map), 1)
            raise UnknownKnobError(
                f"there is no knob {name!r}",
                hint=f"did you mean {like[0]!r}?" if like else "define a knob before reading it",
            )
        return self._entity_map[name]

    def __setitem__(self, name: str, entity: Any) -> None:
        self._entity_map[name] = entity

    def __contains__(self, name: object) -> bool:
        return name in self._entity_map


def first_of(name: str, knob: Knob) -> Entity:
    if isinstance(knob, Listed) and not knob.count:
        raise NoCandidatesError(f"{name} has no candidates", hint="list some, or loosen its filter")
    return knob.first()


def _misfit(name: str, entity: object, wanted: str) -> TuningError:
    return TuningError(
        f"the configuration has {entity} for {name}, which the template defines as {wanted}",
        hint="if it is from a log of an earlier version of the template, tune again with a new log",
    )


class ConfigEntity(Config):
    """One point of a space. `index` is its number there."""

    def __init__(
        self,
        index: int,
        code_hash: str | None,
        entity_map: Mapping[str, Entity],
        constraints: Iterable[Any] = (),
    ) -> None:
        super().__init__()
        self.index, self.code_hash, self._entity_map = index, code_hash, dict(entity_map)

    def get_flatten_feature(self) -> np.ndarray[Any, Any]:
        numbers = [x for entity in self._entity_map.values() for x in entity.as_numbers()]
        return np.array(numbers, np.float32)

    def get_other_option(self) -> dict[str, Any]:
        entities = self._entity_map.items()
        return {name: x.val for name, x in entities if isinstance(x, OtherOptionEntity)}

    def to_json_dict(self) -> dict[str, Any]:
        entities = [(name, x.kind, _as_lists(x.plain)) for name, x in self._entity_map.items()]
        return {"index": int(self.index), "code_hash": self.code_hash, "entity": entities}

    @staticmethod
    def from_json_dict(json_dict: Mapping[str, Any]) -> ConfigEntity:
        match json_dict:
            case {"index": int(index), "entity": [*entities]}:
                return ConfigEntity(index, json_dict.get("code_hash"), dict(map(_read, entities)))
        raise TuningError("a configuration needs a whole index and a list of entities")

    def __repr__(self) -> str:
        return f"{list(self._entity_map.items())},{self.code_hash},{self.index}"


def _as_lists(value: Any) -> Any:
    return [_as_lists(each) for each in value] if isinstance(value, tuple) else value


def _read(entry: object) -> tuple[str, Entity]:
    match entry:
        case [str(name), "ot", value]:
            return name, OtherOptionEntity(value)
        case [str(name), "sp" | "re" | "an" as kind, [*values]] if all(
            isinstance(each, int) or (kind == "an" and isinstance(each, str)) for each in values
        ):
            return name, _KINDS[kind](values)
    raise TuningError(f"{entry!r:.80} is not the name, the kind and the value of a knob")
