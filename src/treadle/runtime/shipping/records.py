"""Signatures and GPU kernels as JSON. Reading builds only the types that are listed here.

The text is a list of records, each `[kind, {field: value}]`, of which the last is the whole. A
value is a JSON scalar, a list for a tuple, `{"list" | "set" | "map": [...]}`, or `{"record": n}`
for an earlier record. A field that has its default is left out.

The names of kinds, fields and enum members are part of the file format. A new field needs a
default, no default may change, and whatever is renamed must still be read under its old name.
"""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

import numpy as np

from treadle.codegen.llvm.entry import EntryPoint
from treadle.codegen.python_calls import PythonCall, ViewOperand
from treadle.codegen.signature import Failure, Fault, Parameter
from treadle.errors import InternalError, Source
from treadle.ir import expr, stmt
from treadle.ir.calls import Builtin, Callee, Extern, Pointer, Text
from treadle.ir.dtypes import HANDLE, INDEX, DType, as_dtype
from treadle.ir.kernel import DeviceKernel, Fragments, Layout, Role
from treadle.ir.memory import Buffer, Scope, Sharing, Thread

_ENUMS = Fault, Builtin, Callee, Role, Layout, Sharing, Thread, expr.Op, stmt.LoopKind
_DATACLASSES = (
    *(EntryPoint, Parameter, Failure, PythonCall, ViewOperand, Source),
    *(DeviceKernel, Buffer, Fragments, Scope),
    *(stmt.Store, stmt.For, stmt.If, stmt.While, stmt.Evaluate, stmt.Let, stmt.Block, stmt.Barrier),
)
# The attributes that each constructor takes, in order.
_EXPRESSIONS: dict[type, tuple[str, ...]] = {
    expr.IntImm: ("dtype", "value"),
    expr.FloatImm: ("dtype", "value"),
    expr.Var: ("name", "dtype", "source"),
    expr.SizeVar: ("name", "dtype", "source"),
    expr.Cast: ("dtype", "value"),
    expr.Binary: ("op", "a", "b"),
    expr.Select: ("condition", "true_value", "false_value"),
    expr.Call: ("dtype", "name", "operands"),
    expr.Load: ("source", "indices", "speculative"),
    expr.Broadcast: ("value", "lanes"),
    expr.Ramp: ("base", "stride", "lanes"),
    expr.Shuffle: ("value", "lane"),
    Text: ("value",),
    Pointer: ("element", "reads", "writes"),
    Extern: ("dtype", "callee", "name", "operands", "source", "identity"),
}
_ONLY_FOR_MESSAGES = "reason", "region"
_CONTAINERS: dict[str, Any] = {"list": list, "set": frozenset, "map": dict}


def _dtype(scalar: str, lanes: int) -> DType:
    return ({"index": INDEX, "handle": HANDLE}.get(scalar) or as_dtype(scalar)).with_lanes(lanes)


def _maker(kind: Any) -> Callable[..., Any]:
    if issubclass(kind, Enum):
        return lambda name: kind[name]
    if kind in _EXPRESSIONS:
        return lambda **fields: kind(*(fields[name] for name in _EXPRESSIONS[kind]))
    return kind  # type: ignore[no-any-return]


_KINDS = frozenset({*_ENUMS, *_DATACLASSES, *_EXPRESSIONS})
_MAKERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: _maker(kind) for kind in _KINDS},
    "DType": _dtype,
    "Float": lambda text: float.fromhex(text),  # noqa: PLW0108  It takes no keywords.
    "Identity": object,
    "Whole": lambda contents: contents,
}


@dataclasses.dataclass(frozen=True)
class _Identity:
    """Stands for whatever object keeps a call with effects apart from those like it."""


def _is_plain(value: object) -> bool:
    is_simple = value is None or isinstance(value, int | str | np.integer | np.bool_)
    return is_simple and not isinstance(value, (DType, *_ENUMS))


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
        return "Source", {"file": os.path.basename(node.file), "line": node.line}
    kind: Any = next((each for each in type(node).__mro__ if each in _KINDS), None)
    if kind is None:
        raise InternalError(f"a {type(node).__name__} cannot be saved")
    if isinstance(node, Enum):
        return kind.__name__, {"name": node.name}
    if kind not in _EXPRESSIONS:
        kept = [f for f in dataclasses.fields(kind) if f.name not in _ONLY_FOR_MESSAGES]
        given = ((f, getattr(node, f.name)) for f in kept)
        return kind.__name__, {f.name: v for f, v in given if not _is_default(v, f.default)}
    fields = {n: getattr(node.dtype if n == "lanes" else node, n) for n in _EXPRESSIONS[kind]}
    if fields.get("identity") is not None:
        fields["identity"] = _Identity()
    return kind.__name__, fields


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
