"""Serializing arguments and knob values for a log: numbers, strings, None and tuples of those."""

import enum
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from treadle import te
from treadle.errors import TuningError
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Cast, FloatImm, IntImm, Var
from treadle.tensor.operation import Tensor

Workload = tuple[Any, ...]
_TENSOR = "TENSOR"


def plain_value(value: Any) -> Any:
    match value:
        case enum.Enum():
            return plain_value(value.value)
        case None | bool():
            return value
        case str() | np.dtype():
            return str(value)
        case np.bool_():
            return bool(value)
        case numbers.Integral():
            return int(value)
        case numbers.Real():
            return float(value)
        case IntImm() | FloatImm():
            return value.value
        case Cast() if value.dtype is INDEX:
            return plain_value(value.value)
        case Var():
            return value.name
        case Tensor():
            return _TENSOR, plain_value(value.shape), str(value.dtype)
        case list() | tuple() | range():
            return tuple(plain_value(each) for each in value)
        case Mapping():
            return tuple(sorted((str(k), plain_value(v)) for k, v in value.items()))
    raise TuningError(
        f"a log cannot hold the argument {value!r:.60}, which is a {type(value).__name__}",
        hint="give a template numbers, strings, None, tensors and tuples of those; arrays to "
        "measure with go in inputs=",
    )


def serialize_args(args: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(plain_value(each) for each in args)


def detached(arg: Any) -> Any:
    """A template's argument, with only its tensors and IR constants serialized."""
    if type(arg) is list:
        return [detached(each) for each in arg]
    if isinstance(arg, tuple) and not hasattr(arg, "_fields"):
        return tuple(detached(each) for each in arg)
    return plain_value(arg) if isinstance(arg, Tensor | IntImm | FloatImm | Cast) else arg


def deserialize_args(args: Iterable[Any]) -> list[Any]:
    """The same arguments, with a new placeholder for each tensor."""

    def restored(arg: Any) -> Any:
        match arg:
            case [str(tag), [*shape], str(dtype)] if tag == _TENSOR:
                named = [sizes.setdefault(n, te.var(n)) if isinstance(n, str) else n for n in shape]
                return te.placeholder(named, dtype)
            case _ if type(arg) in (list, tuple):
                return type(arg)(map(restored, arg))
        return arg

    sizes: dict[str, Var] = {}
    return [restored(each) for each in args]


def kind_of(target: object) -> str:
    """A target's kind, which is its first word. Logs spell one target in many ways."""
    return (str(target).split() or [""])[0]


def model_option(target: object) -> str | None:
    """A target's `-model=`. AutoTVM writes "unknown" for none."""
    found = re.search(r"\s--?model=(\S+)", str(target))
    return found[1] if found and found[1] != "unknown" else None


def args_to_workload(args: Iterable[Any], task_name: str | None = None) -> Workload:
    """The key of a template's results: its name, and then its arguments."""
    return (*([] if task_name is None else [task_name]), *serialize_args(args))
