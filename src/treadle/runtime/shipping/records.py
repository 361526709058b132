"""Serialises signatures and GPU kernels as JSON. Reading builds only the types of `saved_names`.

The text is a list of records, each `[kind, {field: value}]`, of which the last is the whole. A
value is a JSON scalar, a list for a tuple, `{"list" | "set" | "map": [...]}`, or `{"record": n}`
for an earlier record. A field that has its default is left out.
"""

import dataclasses
import functools
import json
import operator
import os
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

import numpy as np

from treadle.errors import InternalError, Source
from treadle.ir import expr
from treadle.ir.dtypes import HANDLE, INDEX, DType, as_dtype
from treadle.runtime.shipping.saved_names import KINDS, SavedKind

_NAME_OF = {kind.cls: name for name, kind in KINDS.items()}
_CONTAINERS: dict[str, Any] = {"list": list, "set": frozenset, "map": dict}


def _dtype(scalar: str, lanes: int) -> DType:
    return ({"index": INDEX, "handle": HANDLE}.get(scalar) or as_dtype(scalar)).with_lanes(lanes)


def _make(kind: SavedKind, /, **fields: Any) -> Any:
    if issubclass(kind.cls, Enum):
        return kind.cls[kind.names[fields["name"]]]
    if issubclass(kind.cls, expr.Expr):
        return kind.cls(*(fields[name] for name in kind.names))
    return kind.cls(**{kind.names[name]: value for name, value in fields.items()})


_MAKERS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_make, kind) for name, kind in KINDS.items()},
    "DType": _dtype,
    "Float": lambda text: float.fromhex(text),  # noqa: PLW0108  It takes no keywords.
    "Identity": object,
    "Whole": lambda contents: contents,
}


@dataclasses.dataclass(frozen=True)
class _Identity:
    """Stands for the object that keeps an impure call distinct from otherwise equal ones."""


def _is_plain(value: object) -> bool:
    is_simple = value is None or isinstance(value, int | str | np.integer | np.bool_)
    return is_simple and not isinstance(value, DType) and type(value) not in _NAME_OF


def _is_default(value: object, default: object) -> bool:
    return value is default or (type(value) is type(default) in (str, tuple) and value == default)


def _describe(node: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(node, DType):
        return "DType", {"scalar": "".join(node.scalar), "lanes": node.lanes}
    if isinstance(node, float):
        return "Float", {"text": node.hex()}
    if isinstance(node, _Identity):
        return "Identity", {}
    if isinstance(node, Source):
        # The folders of the machine that built it are nobody else's business.
        node = Source(os.path.basename(node.file), node.line)
    name = next((_NAME_OF[each] for each in type(node).__mro__ if each in _NAME_OF), None)
    if name is None:
        raise InternalError(f"a {type(node).__name__} cannot be saved")
    cls, names = KINDS[name]
    if isinstance(node, Enum):
        return name, {"name": next(saved for saved, ours in names.items() if ours == node.name)}
    fields = {saved: operator.attrgetter(ours)(node) for saved, ours in names.items()}
    if fields.get("identity") is not None:
        fields["identity"] = _Identity()
    if isinstance(node, expr.Expr):
        return name, fields
    defaults = {each.name: each.default for each in dataclasses.fields(cls)}
    return name, {n: v for n, v in fields.items() if not _is_default(v, defaults[names[n]])}


def _nodes_in(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | frozenset | dict):
        for each in value.items() if isinstance(value, dict) else value:
            yield from _nodes_in(each)
    elif not _is_plain(value):
        yield value


def dump(whole: object) -> bytes:
    records: list[object] = []
    numbers: dict[int, int] = {}
    # Holding the fields keeps every node alive, and so its id distinct.
    described: dict[int, tuple[str, dict[str, Any]]] = {}

    def spell(value: Any) -> Any:
        if isinstance(value, tuple):
            return [*map(spell, value)]
        if isinstance(value, list):
            return {"list": [*map(spell, value)]}
        if isinstance(value, frozenset):
            return {"set": sorted(map(spell, value), key=str)}
        if isinstance(value, dict):
            return {"map": [*map(spell, value.items())]}
        return value if _is_plain(value) else {"record": numbers[id(value)]}

    pending = [*_nodes_in(whole)][::-1]
    while pending:
        key = id(pending[-1])
        if key not in described:
            described[key] = _describe(pending[-1])
            pending += [*_nodes_in(described[key][1])][::-1]
            continue
        pending.pop()
        if key not in numbers:
            kind, fields = described[key]
            numbers[key] = len(records)
            records.append([kind, {name: spell(value) for name, value in fields.items()}])
    records.append(["Whole", {"contents": spell(whole)}])
    return json.dumps(records, separators=(",", ":"), default=np.generic.item).encode()


def load(text: bytes) -> Any:
    made: list[Any] = []

    def read(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(read, value))
        if not isinstance(value, dict):
            return value
        ((form, contents),) = value.items()
        return made[contents] if form == "record" else _CONTAINERS[form](read(contents))

    for kind, fields in json.loads(text):
        made.append(_MAKERS[kind](**{name: read(value) for name, value in fields.items()}))
    return made[-1]
