"""The IR builder, for writing loops, branches and stores by hand."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from treadle.arith.indexing import is_long
from treadle.errors import ExpressionError, user_source, warn
from treadle.ir.dtypes import DType, as_dtype
from treadle.ir.equality import declaring_formula
from treadle.ir.expr import Expr, LoopVar, Op, Var
from treadle.ir.ops import as_condition, as_count, as_expr, as_operand, binary, cast
from treadle.ir.stmt import Block, For, If, ImportLlvm, Let, LoopKind, Stmt, While, block
from treadle.tensor.arguments import as_list, not_an_integer
from treadle.tensor.axis import IterVar, counting_dtype
from treadle.tensor.buffers import DeclaredBuffer, decl_buffer
from treadle.tensor.statements import as_statement

__all__ = ["BufferPointer", "IRBuilder", "create"]

_KINDS = {
    "serial": LoopKind.SERIAL,
    "parallel": LoopKind.PARALLEL,
    "vectorize": LoopKind.VECTORIZED,
    "unroll": LoopKind.UNROLLED,
}
_HINTS = ("pragma_auto_unroll_max_step", "pragma_unroll_explicit")


class BufferPointer:
    """Index it to load, and assign to an index to store. A single index is flat."""

    def __init__(self, builder: IRBuilder, buffer: DeclaredBuffer) -> None:
        self._builder, self.buffer = builder, buffer

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def asobject(self) -> DeclaredBuffer:
        return self.buffer

    def __getitem__(self, where: Any) -> Expr:
        return self.buffer.element(where)

    def __setitem__(self, where: Any, value: Any) -> None:
        store: Any = self.buffer.vstore(where, value)
        if store.value.dtype is not self[where].dtype:
            raise ExpressionError(
                f"a {store.value.dtype} cannot be stored to one element of {self.buffer.name}",
                hint="index it with tir.Ramp(start, 1, lanes), or use the buffer's vstore",
            )
        self._builder.emit(store)

    __iter__ = None


@dataclass
class _Scope:
    # A callable part, such as a let or an allocation, wraps the rest of the scope.
    parts: list[Stmt | Callable[[Stmt], Stmt]] = field(default_factory=list)
    # The branch that an else_scope may follow.
    branch: If | None = None

    def statement(self) -> Stmt:
        rest: list[Stmt] = []
        for part in reversed(self.parts):
            rest = [part, *rest] if isinstance(part, Stmt) else [part(block(rest))]
        return block(rest)


def _integer(given: Any, what: str) -> Expr:
    value = as_count(given)
    if not value.dtype.is_integer or value.dtype.lanes > 1:
        raise not_an_integer(what, value)
    return value


def _scalar_condition(given: Any) -> Expr:
    condition = as_condition(given)
    if condition.dtype.lanes > 1:
        raise ExpressionError(f"{condition} is a vector, so it cannot choose a branch")
    return condition


class IRBuilder:
    """Collects statements in order. `get` gives them as one."""

    def __init__(self) -> None:
        self._scopes = [_Scope()]

    def emit(self, stmt: Any) -> None:
        """Add a statement, or a call whose result is not used."""
        self._scopes[-1].parts.append(as_statement(stmt, "what is emitted"))

    def get(self) -> Stmt:
        if len(self._scopes) > 1:
            raise ExpressionError("get was called inside a `with`", hint="call it after the last")
        return self._scopes[0].statement()

    @contextlib.contextmanager
    def _scope(self, finish: Callable[[Stmt], Stmt]) -> Iterator[None]:
        self._scopes.append(_Scope())
        try:
            with declaring_formula():
                yield
        finally:
            inner = self._scopes.pop()
        self.emit(finish(inner.statement()))

    def new_scope(self) -> contextlib.AbstractContextManager[None]:
        """A scope, whose end also ends any `allocate`, `let` or `scope_attr` made inside it."""
        return self._scope(lambda body: body)

    def for_range(
        self, begin: Any, end: Any, name: str = "i", dtype: object = None, kind: str = "serial"
    ) -> contextlib.AbstractContextManager[Expr]:
        """A loop: "serial", "parallel", "vectorize" or "unroll". Bounds are evaluated once."""
        if kind not in _KINDS:
            raise ExpressionError(f"unknown kind of loop {kind!r}", hint=f"use {', '.join(_KINDS)}")
        bounds = [_integer(each, f"a bound of {name}") for each in (begin, end)]
        counter = counting_dtype(*bounds) if dtype is None else as_dtype(dtype)
        var, source = LoopVar(name, counter), user_source()
        _integer(var, f"the loop {name}")
        var.is_long = is_long(bounds[1])
        first, last = (cast(each, counting_dtype(var, *bounds)) for each in bounds)
        start = Var(f"{name}.begin", first.dtype) if first.has_loads or first.has_calls else first

        def finish(body: Stmt) -> Stmt:
            loop = For(var, binary(Op.SUB, last, start), body, _KINDS[kind], None, source)
            return (
                Let(start, first, loop) if isinstance(start, Var) and start is not first else loop
            )

        @contextlib.contextmanager
        def entered() -> Iterator[Expr]:
            with self._scope(finish):
                yield binary(Op.ADD, cast(start, counter), var)

        return entered()

    def while_loop(self, condition: Any) -> contextlib.AbstractContextManager[None]:
        """A loop that evaluates `condition` before each iteration."""
        test = _scalar_condition(condition)
        return self._scope(lambda body: While(test, body))

    def if_scope(self, cond: Any) -> contextlib.AbstractContextManager[None]:
        test = _scalar_condition(cond)

        def finish(body: Stmt) -> Stmt:
            branch = self._scopes[-1].branch = If(test, body)
            return branch

        return self._scope(finish)

    def else_scope(self) -> contextlib.AbstractContextManager[None]:
        scope = self._scopes[-1]
        if scope.branch is None or scope.parts[-1] is not scope.branch:
            raise ExpressionError("else_scope must come right after an if_scope")
        branch = scope.branch

        def finish(body: Stmt) -> Stmt:
            scope.parts.pop()
            return replace(branch, otherwise=body)

        return self._scope(finish)

    def let(self, var_name: str, value: Any) -> Expr:
        """Evaluate `value` once, here, and return a variable that holds it."""
        given = as_operand(value)
        if given.is_weak and not (given.has_loads or given.has_calls):
            return given  # Its value cannot change, and a variable would fix its dtype.
        expr = as_expr(given)
        var = LoopVar(var_name, expr.dtype)
        self._scopes[-1].parts.append(lambda body: Let(var, expr, body))
        return var

    def likely(self, expr: Any) -> Expr:
        """The condition itself. Tails are peeled without this hint."""
        return as_condition(expr)

    def buffer_ptr(self, buf: DeclaredBuffer) -> BufferPointer:
        if not isinstance(buf, DeclaredBuffer):
            raise ExpressionError(
                f"buffer_ptr takes a buffer, not {buf!r}",
                hint="use one that te.extern or an intrinsic is given, or tir.decl_buffer",
            )
        return BufferPointer(self, buf)

    def allocate(
        self,
        dtype: object,
        shape: Any,
        name: str = "buf",
        axis_separators: None = None,
        scope: str = "",
    ) -> BufferPointer:
        """A temporary that lasts to the end of the scope. In a kernel it is local by default."""
        if axis_separators:
            raise ExpressionError(
                f"the axis_separators of {name} cannot be {axis_separators!r}: memory is flat",
                hint="to choose a scope, write scope=",
            )
        sizes = as_list(shape)
        buffer = decl_buffer(
            [s if isinstance(s, int) else 1 for s in sizes], dtype, name, scope=scope or ""
        )
        buffer.shape = tuple(_integer(each, f"a size of {name}") for each in sizes)
        self._scopes[-1].parts.append(lambda body: Block((body,), (buffer,)))
        return BufferPointer(self, buffer)

    def scope_attr(self, node: Any, attr_key: str, value: Any) -> None:
        """With "thread_extent", run the rest of the scope on `value` threads along `node`."""
        source, parts = user_source(), self._scopes[-1].parts
        if attr_key in ("thread_extent", "virtual_thread"):
            if not isinstance(node, IterVar) or node.thread is None:
                raise ExpressionError(
                    f"{attr_key} needs a thread axis, not {node!r}",
                    hint='make one with te.thread_axis("threadIdx.x")',
                )
            extent = _integer(value, f"the extent of {node.name}")
            parts.append(
                lambda body: For(node.var, extent, body, LoopKind.BOUND, node.thread, source)
            )
        elif attr_key == "pragma_import_llvm":
            parts.append(ImportLlvm(str(getattr(value, "value", value)), source))
        elif attr_key not in _HINTS:
            warn(f"the attribute {attr_key!r} is unknown, and ignored")


def create() -> IRBuilder:
    return IRBuilder()
