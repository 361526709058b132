"""The attributes and keywords that TVM's objects have, added to Treadle's own classes.

Arrays and modules are the same objects under both names, so there is no subclass to put them in.
Nothing here changes what already worked.
"""

import copy
import functools
import textwrap
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from treadle.compat import pickling, rules, stages
from treadle.compat.arrays import chosen_device
from treadle.compat.shapes import ShapeAttribute
from treadle.compat.unsupported import MissingName, refusal
from treadle.driver.lower import LoweredFunction
from treadle.errors import ArgumentError
from treadle.ir.calls import Extern
from treadle.ir.expr import Broadcast, Call, Load, Operand, Ramp
from treadle.ir.memory import Scope
from treadle.ir.printer import format_function
from treadle.ir.stmt import Block, For, Function, If, Stmt
from treadle.runtime import Module, NDArray
from treadle.te import Schedule, Stage
from treadle.tensor.axis import IterVar
from treadle.tensor.operation import Tensor

# What `lower` has called a function by default.
_DEFAULT_NAMES = ("main", "default_function")
# They only tune how a time is taken.
_TIMING_HINTS = (
    "cache_flush_bytes",
    "cooldown_interval_ms",
    "f_preproc",
    "limit_zero_time_iterations",
    "repeats_to_cooldown",
)
_ABSENT_PRIMITIVES = ("opengl", "transform_layout")
_ABSENT_FIELDS = (
    "attach_stage",
    "axis_separators",
    "group",
    "layout_transforms",
    "num_child_stages",
    "store_predicate",
)


def _absent(name: str) -> Callable[..., Any]:
    def refuse(*args: Any, **options: Any) -> Any:
        raise refusal(name)

    return refuse


def _absent_field(name: str) -> property:
    def refuse(self: object) -> Any:
        raise MissingName(name)

    return property(refuse)


def _alias(name: str) -> property:
    return property(lambda self: getattr(self, name))


def _get_function(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def get_function(self: Module, name: str, query_imports: bool = False) -> Any:
        try:
            return original(self, name)
        except ArgumentError as error:
            if name != "default_function":
                raise
            try:
                return original(self, "main")
            except ArgumentError:
                raise error from None

    return get_function


def _implements_function(self: Module, name: str, query_imports: bool = False) -> bool:
    try:
        self.get_function(name)
    except ArgumentError:
        return False
    return True


def _time_evaluator(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def time_evaluator(
        self: Module, func_name: str, dev: Any = None, *counts: Any, ctx: Any = None, **options: Any
    ) -> Any:
        kept = {name: value for name, value in options.items() if name not in _TIMING_HINTS}
        return original(self, func_name, chosen_device(dev, ctx), *counts[:3], **kept)

    return time_evaluator


def _own_function(self: LoweredFunction, name: str) -> LoweredFunction:
    if name != self.name and not {name, self.name} <= {*_DEFAULT_NAMES}:
        raise ArgumentError(f"this module has no function {name!r}", hint=f"it has {self.name}")
    return self


def _with_attr(self: LoweredFunction, attr_key: str, attr_value: Any) -> LoweredFunction:
    """Only the name means anything here."""
    changed = copy.copy(self)
    if attr_key == "global_symbol":
        changed.name = str(attr_value)
        changed._function = replace(self._function, name=changed.name)
    return changed


def _same_as(self: object, other: object) -> bool:
    return self is other


def _text(self: LoweredFunction, *_: Any, **options: Any) -> str:
    return str(self)


def _statement_text(self: Stmt) -> str:
    whole = format_function(Function("", (), frozenset(), self))
    return textwrap.dedent(whole.partition("\n")[2])


def _members() -> dict[type, dict[str, Any]]:
    get_function = _get_function(Module.get_function)
    return {
        NDArray: {
            "context": _alias("device"),
            "ctx": _alias("device"),
            "same_as": _same_as,
        },
        Module: {
            "__getitem__": get_function,
            "entry_func": property(lambda self: self.get_function(self.entry_name)),
            "get_function": get_function,
            "implements_function": _implements_function,
            "time_evaluator": _time_evaluator(Module.time_evaluator),
        },
        LoweredFunction: {
            "__getitem__": _own_function,
            "__iter__": None,
            "astext": _text,
            "body": property(lambda self: self._function.body),
            "functions": property(lambda self: {self.name: self}),
            "script": _text,
            "show": lambda self, *_, **options: print(self),
            "with_attr": _with_attr,
        },
        Operand: dict.fromkeys(("asnode", "asobject"), lambda self: self.as_expr()),
        Tensor: {"axis": property(lambda self: self.op.axis), "shape": ShapeAttribute()},
        # A buffer's scope was an attribute, and later a method.
        Scope: {"__call__": lambda self: self.name},
        IterVar: {
            "iter_type": property(stages.iter_type),
            "thread_tag": property(lambda self: str(self.thread or "")),
        },
        Stage: {
            **{name: _absent(f"Stage.{name}") for name in _ABSENT_PRIMITIVES},
            **{name: _absent_field(f"Stage.{name}") for name in _ABSENT_FIELDS},
            "all_iter_vars": property(stages.all_iter_vars),
            "attach_ivar": property(stages.attach_ivar),
            "attach_type": property(stages.attach_type),
            "is_output": property(stages.is_output),
            "iter_var_attrs": property(stages.iter_var_attrs),
            "same_as": _same_as,
            "scope": property(lambda self: self.plan.scope.name if self.plan.scope else ""),
            "relations": property(lambda self: list(self.plan.relations)),
        },
        Schedule: {"stage_map": property(lambda self: {s.origin_op: s for s in self.stages})},
        Broadcast: {"lanes": property(lambda self: self.dtype.lanes)},
        Ramp: {"lanes": property(lambda self: self.dtype.lanes)},
        Stmt: {"__str__": _statement_text},
        Load: {"buffer": _alias("source"), "producer": _alias("source")},
        Call: {"args": _alias("operands"), "op": property(rules.op_of)},
        Extern: {"args": _alias("operands"), "op": property(rules.op_of)},
        For: {"loop_var": _alias("var")},
        If: {"else_case": _alias("otherwise"), "then_case": _alias("body")},
        Block: {"seq": _alias("stmts")},
    }


@functools.cache
def add_members() -> None:
    pickling.register()
    for owner, members in _members().items():
        for name, member in members.items():
            setattr(owner, name, member)
