"""User-defined intrinsics and their lowering rules: `register_intrin_lowering` and the like."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from treadle import tir
from treadle.driver.lower import LoweredFunction
from treadle.errors import ArgumentError, ExpressionError
from treadle.ir.calls import Extern
from treadle.ir.expr import Call, Expr
from treadle.ir.ops import cast
from treadle.ir.walk import deep_recursion, map_all_expressions, rewrite

Rule = Callable[[Expr], Any]

_EVERY_TARGET = "default"
# By target kind and function: a rule for each level.
_rules: dict[tuple[str, str], dict[int, Rule]] = {}
_declared: set[str] = set()
_SPELLINGS = {"abs": "fabs", "power": "pow"}


class CallEffectKind(IntEnum):
    ExprAnnotation = 0
    Pure = 1
    ReadState = 2
    UpdateState = 3
    Opaque = 3


@dataclass(frozen=True)
class Op:
    """`tvm.ir.Op`: the callee of an intrinsic call."""

    name: str

    @staticmethod
    def get(op_name: str) -> "Op":
        return Op(op_name)

    def same_as(self, other: object) -> bool:
        return self == other


def _tvm_name(call: Call | Extern) -> str:
    return _SPELLINGS.get(call.name, call.name) if isinstance(call, Call) else call.name


def op_of(call: Call | Extern) -> Op:
    return Op(f"tir.{_tvm_name(call)}")


def _bare(name: object) -> str:
    if not isinstance(name, str):
        raise ArgumentError(f"the name of an intrinsic must be a string, not {name!r}")
    return name.removeprefix("tir.")


def _is_built_in(name: str) -> bool:
    return name in tir.__all__ or name in _SPELLINGS.values()


def is_user_defined(name: str) -> bool:
    return name in _declared and not _is_built_in(name)


def register_op_attr(op_name: str, attr_key: str, value: Any = None, level: int = 10) -> Any:
    """Declare a function for `call_intrin`. A rule must then say what it becomes."""
    if attr_key != "TCallEffectKind" or value not in (0, 1):
        raise ArgumentError(
            f"the attribute {attr_key!r} = {value!r} of {op_name} is not supported: only pure "
            "functions can be declared",
            hint='give "TCallEffectKind" and tir.CallEffectKind.Pure, or use tir.call_extern',
        )
    _declared.add(_bare(op_name))
    return value


def register_intrin_lowering(
    op_name: str, target: str, *, f: Rule | None = None, level: int = 10
) -> Any:
    """`f` gets each call, and gives its replacement or the call itself. The highest level wins."""
    name = _bare(op_name)

    def register(rule: Rule) -> Rule:
        if not callable(rule):
            raise ArgumentError(f"the rule for {op_name} must be a function, not {rule!r}")
        _declared.add(name)
        _rules.setdefault((str(target), name), {})[level] = rule
        return rule

    return register if f is None else register(f)


def register_intrin_rule(
    target: str, intrin: str, f: Rule | None = None, override: bool = False
) -> Any:
    """The form that `register_intrin_lowering` had before 0.8."""
    if not override and (str(target), _bare(intrin)) in _rules:
        raise ArgumentError(
            f"{intrin} already has a rule for {target}", hint="pass override=True to replace it"
        )
    return register_intrin_lowering(intrin, target, f=f)


def are_in_use() -> bool:
    return bool(_declared)


def _replacement(node: Expr, kind: str) -> Expr:
    is_own = isinstance(node, Extern) and is_user_defined(node.name)
    if not isinstance(node, Call | Extern) or not (is_own or isinstance(node, Call)):
        return node
    for target in (kind, _EVERY_TARGET):
        levels = _rules.get((target, _tvm_name(node))) or _rules.get((target, node.name))
        if levels and (given := levels[max(levels)](node)) is not None and given is not node:
            return cast(given, node.dtype)
    if is_own:
        raise ExpressionError(
            f"no rule says what {node.name} of {node.dtype} becomes on {kind}",
            hint=f'call register_intrin_lowering("tir.{node.name}", target="{kind}", f=rule)',
        )
    return node


def applied(function: LoweredFunction, kind: str) -> LoweredFunction:
    """A copy that follows the rules for a kind of target."""
    plain, result = function._function, copy.copy(function)
    memo: dict[int, Expr] = {}

    def change(root: Expr) -> Expr:
        return rewrite(root, lambda node: _replacement(node, kind), memo=memo)

    with deep_recursion():
        result._function = replace(plain, body=map_all_expressions(plain.body, change))
    return result
