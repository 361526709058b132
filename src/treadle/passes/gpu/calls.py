"""Legalise a kernel's calls: refuse those that no GPU can make, and hoist those with effects.

Both arms of a select may be evaluated, and a repeated subexpression more than once. Only a pure
function of numbers allows that, so every other call gets a statement, under its own conditions.
"""

import itertools
from dataclasses import replace

from treadle.errors import ExpressionError, TargetError
from treadle.ir.calls import Callee, Extern, Pointer, Text
from treadle.ir.dtypes import BOOL, HANDLE, INDEX
from treadle.ir.expr import FALSE, ONE, TRUE, ZERO, Binary, Expr, Load, Op, Select, Var
from treadle.ir.kernel import place_of
from treadle.ir.memory import LOCAL, Buffer, Sharing
from treadle.ir.ops import cast
from treadle.ir.stmt import NOTHING, Evaluate, If, Let, Stmt, Store, While, block
from treadle.ir.walk import (
    all_expressions,
    calls,
    expressions,
    map_bodies,
    map_expressions,
    post_order,
    rewrite,
    substitute_in,
)
from treadle.passes.gpu.launch_config import LaunchConfig
from treadle.proof.model import is_atomic_call

_ON_THE_HOST = {
    Callee.LLVM: "is an LLVM intrinsic, which only a CPU can run",
    Callee.PYTHON: "is a Python function, which only the host can call",
}

_CHOICE = "a call is made only in the arm that is chosen"


def legalise_calls(body: Stmt, config: LaunchConfig) -> Stmt:
    """`body` has flat accesses."""
    values = all_expressions(body)
    for call in calls(values):
        if call.callee in _ON_THE_HOST:
            raise TargetError(
                f"the kernel of {config.stage} runs on a GPU, but {call.name}, which it calls with "
                f"{call.callee}, {_ON_THE_HOST[call.callee]}",
                source=call.source,
                hint='call a device function with tir.call_extern, or build for "llvm"',
            )
    return _Lifter(config).visit(body) if any(each.has_calls for each in values) else body


def _needs_statement(node: Expr) -> bool:
    if not isinstance(node, Extern):
        return False
    return not node.is_pure or any(each.dtype is HANDLE for each in (node, *node.operands))


def _as_choice(node: Expr) -> tuple[Expr, Expr, Expr] | None:
    match node:
        case Select(condition, yes, no):
            return condition, yes, no
        case Binary(Op.AND, a, b) if node.dtype is BOOL:
            return a, b, FALSE
        case Binary(Op.OR, a, b) if node.dtype is BOOL:
            return a, TRUE, b
    return None


def _next_to_lift(roots: list[Expr]) -> Expr | None:
    """A call that is sure to be made, or else a choice that protects one. Operands come first."""

    def certain(node: Expr) -> list[Expr]:
        return [x for x in node.operands[: 1 if _as_choice(node) else None] if x.has_calls]

    def holds_call(*parts: Expr) -> bool:
        return any(map(_needs_statement, calls(parts)))

    nodes = list(post_order(roots, certain))
    ready = (x for x in nodes if _needs_statement(x) and not holds_call(*x.operands))
    choices = (x for x in nodes if _as_choice(x) and holds_call(*x.operands[1:]))
    return next(itertools.chain(ready, choices), None)


class _Lifter:
    def __init__(self, config: LaunchConfig) -> None:
        self._config = config

    def visit(self, stmt: Stmt) -> Stmt:
        match stmt:
            case Let(var, Pointer(element) as pointer, body):
                # Every pointer then shows its buffer, and so its dtype and its scope.
                offset = Var(var.name, INDEX, var.source)
                pinned = pointer.with_operands([Load(element.source, [offset])])
                stmt = Let(offset, element.indices[0], substitute_in(body, {var: pinned}))
            case Let(var, Text() as text, body):
                return self.visit(substitute_in(body, {var: text}))
            case While(condition, body) if _next_to_lift([condition]) is not None:
                flag = Buffer("goes_on", (ONE,), BOOL, self._config.source, LOCAL)
                test = Store(flag, (ZERO,), condition)
                stmt = block([test, While(Load(flag, [ZERO]), block([body, test]))], [flag])
        return self._lifted(map_bodies(stmt, self.visit))

    def _lifted(self, stmt: Stmt) -> Stmt:
        """`stmt` with the calls of its own expressions hoisted."""
        match stmt:
            case Evaluate(Select(condition, yes, no)):
                first, second = (self._lifted(Evaluate(arm)) for arm in (yes, no))
                return self._lifted(If(condition, first, second, _CHOICE))
        node = _next_to_lift(list(expressions(stmt)))
        if node is None:
            self._refuse_handles(*expressions(stmt))
            return NOTHING if isinstance(stmt, Evaluate) else stmt
        if isinstance(node, Extern) and isinstance(stmt, Let | Evaluate) and node is stmt.value:
            return self._call(stmt, node)
        result = Var(node.name if isinstance(node, Extern) else "choice", node.dtype)
        memo: dict[int, Expr] = {node.serial: result}
        rest = self._lifted(map_expressions(stmt, lambda expr: rewrite(expr, memo=memo)))
        if isinstance(node, Extern):
            return self._call(Let(result, node, rest), node)
        choice = _as_choice(node)
        assert choice is not None
        if node.dtype is HANDLE:
            self._refuse_handles(node)
        chosen = Buffer("chosen", (ONE,), node.dtype, self._config.source, LOCAL)
        first, second = (self._lifted(Store(chosen, (ZERO,), arm)) for arm in choice[1:])
        branch = If(choice[0], first, second, _CHOICE)
        return block([branch, Let(result, Load(chosen, [ZERO]), rest)], [chosen])

    def _refuse_handles(self, *values: Expr) -> None:
        for node in post_order(values):
            if node.dtype is HANDLE and not isinstance(node, Var):
                raise ExpressionError(
                    f"the kernel of {self._config.stage} computes with {node}, but on a GPU a "
                    "pointer or a string can only be passed straight to a call",
                    source=self._config.source,
                    hint="compute or choose the index, and then take the pointer",
                )

    def _call(self, stmt: Let | Evaluate, call: Extern) -> Stmt:
        for operand in call.operands:
            if not isinstance(operand, Text):
                self._refuse_handles(place_of(operand)[1] if type(operand) is Pointer else operand)
        return self._atomic(stmt, call) if is_atomic_call(call) else stmt

    def _atomic(self, stmt: Let | Evaluate, call: Extern) -> Stmt:
        pointer, value = call.operands
        if not isinstance(pointer, Pointer):
            raise ExpressionError(
                f"atomic_add needs a pointer into a buffer, not {pointer}",
                source=call.source,
                hint='use tir.address_of(element) or buffer.access_ptr("rw")',
            )
        buffer, offset = place_of(pointer)
        element, value = Load(buffer, [offset]), cast(value, buffer.dtype)
        if buffer.scope.sharing is Sharing.THREAD:
            # No other thread can come between the load and the store.
            old = stmt.var if isinstance(stmt, Let) else Var("old", buffer.dtype)
            update = Store(buffer, (offset,), Binary(Op.ADD, old, value))
            return Let(old, element, block([update, stmt.body] if type(stmt) is Let else [update]))
        is_cuda = self._config.gpu.capability is not None
        if buffer.dtype.bits < (16 if is_cuda and buffer.dtype.is_float else 32):
            raise TargetError(
                f"{'CUDA' if is_cuda else 'OpenCL'} has no atomic_add on {buffer.dtype}, which "
                f"{buffer.name} holds",
                source=call.source,
                hint=f"add in {'float32' if buffer.dtype.is_float else 'int32'}, and convert the "
                "sums afterwards",
            )
        return replace(stmt, value=call.with_operands([Pointer(element, True, True), value]))
