"""Normalize hand-written statements to the loop IR that schedules lower to.

Indices get the index dtype, and declared buffers are replaced by real ones. Wherever the passes
assume that a value is invariant or has no side effects, a `Let` makes it so.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index, with_indices
from treadle.arith.linear import Linear
from treadle.arith.simplify import linear, maximum, simplify
from treadle.errors import ExpressionError, Source
from treadle.ir.calls import WARP_CALLS, Builtin, Callee, Extern, Footprint, Pointer, View
from treadle.ir.dtypes import INDEX, INT32, INT64
from treadle.ir.expr import ZERO, Binary, Cast, Expr, Indexable, Load, Op, Var
from treadle.ir.kernel import is_warp_call
from treadle.ir.memory import LOCAL, THREAD_AXES, Buffer, Scope, Sharing, Thread
from treadle.ir.ops import cast, const
from treadle.ir.stmt import (
    NOTHING,
    Block,
    For,
    ImportLlvm,
    Let,
    LoopKind,
    Stmt,
    Store,
    While,
    block,
)
from treadle.ir.walk import (
    all_expressions,
    declared_buffers,
    loads,
    map_bodies,
    map_expressions,
    rewrite,
    statements,
    substitute,
    substitution,
    written_buffers,
)
from treadle.lowering.views import BufferView, compact_strides
from treadle.passes.effects import with_effects_first
from treadle.passes.remarks import Topic, remark
from treadle.tensor.axis import AxisVar
from treadle.tensor.buffers import DataVar, DeclaredBuffer, RawMemory
from treadle.tensor.statements import SYNC

# A temporary whose size varies gets its greatest size, if that is no more than this.
_LARGEST_VARYING_SIZE = 1 << 20
# An index bound by a let is inlined at each use, so a deeper one is flattened first.
_DEEPEST_POSITION = 16
# By position: the operands that count fragments or elements.
_INDEX_OPERANDS = {
    Builtin.FILL_FRAGMENT: (4,),
    Builtin.LOAD_MATRIX: (4, 6),
    Builtin.STORE_MATRIX: (4, 6),
    Builtin.MMA: (1, 3, 5, 7),
}


@dataclass(frozen=True)
class Context:
    """The buffers, variables and facts in scope at one point of hand-written code."""

    views: Mapping[Indexable, BufferView]
    # What the variables from outside the code stand for. A position is an index.
    values: Mapping[Var, Expr]
    facts: Facts
    # The real threads that run this code, if it is in a kernel.
    threads: frozenset[Thread] | None = None
    # In an intrinsic: each buffer's footprint, and the operands that locate it. See `Pointer`.
    footprints: Mapping[Indexable, tuple[Footprint, Sequence[Expr]]] = field(default_factory=dict)


def normalize(body: Stmt, context: Context, name: str, source: Source) -> Stmt:
    """Normalize `body`. `name` and `source` identify its stage or intrinsic in errors."""
    if any(each.has_reductions for each in all_expressions(body)):
        raise ExpressionError(
            f"{name} is written by hand, so it cannot hold a reduction such as te.sum",
            source=source,
            hint="write the loop with for_range, or pass in a te.compute that holds the reduction",
        )
    return _Normalizer(body, context.values, name, source).statement(body, context)


def imports_of(body: Stmt) -> list[tuple[str, Source]]:
    return [(each.text, each.source) for each in statements(body) if isinstance(each, ImportLlvm)]


def _owner(source: Indexable) -> Indexable:
    return source.buffer if isinstance(source, RawMemory) else source


def _replaced(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    """The same as `substitute`, in a time that does not grow with `values`."""
    return substitute(expr, {var: values[var] for var in expr.variables if var in values})


def _collected(position: Expr) -> Expr:
    """Collect the like terms of a deep sum, as after many `at = let(at + stride)`."""
    if position.depth <= _DEEPEST_POSITION:
        return position
    form, dtype = Linear.of(to_index(position)), position.dtype
    if any(dtype.wrap(each) != each for each in (form.constant, *form.terms.values())):
        return position
    total: Expr = const(form.constant, dtype)
    for atom, scale in form.terms.items():
        if not (isinstance(atom, Cast) and isinstance(atom.value, Var)):
            return position
        total = Binary(Op.ADD, Binary(Op.MUL, cast(atom.value, dtype), const(scale, dtype)), total)
    return total


@contextlib.contextmanager
def _defining(table: dict[Var, Expr], var: Var, value: Expr) -> Iterator[None]:
    shadowed = table.get(var)
    table[var] = value
    try:
        yield
    finally:
        del table[var]
        if shadowed is not None:
            table[var] = shadowed


class _Normalizer:
    def __init__(self, body: Stmt, values: Mapping[Var, Expr], name: str, source: Source) -> None:
        self._name, self._source = name, source
        # What each variable in scope stands for, and the fresh variables of the lets.
        self._values = dict(values)
        self._named: set[Var] = set()
        # The names that are replaced by their values, and those whose values read no memory.
        self._inlined: dict[Var, Expr] = {}
        self._formulas: dict[Var, Expr] = {}
        exprs, stmts = all_expressions(body), list(statements(body))
        self._changing = set(map(_owner, written_buffers(body)))
        self._changing |= {v.buffer for e in exprs for v in e.variables if isinstance(v, DataVar)}
        accesses = [
            *loads(exprs),
            *(Load(s.buffer, s.indices) for s in stmts if isinstance(s, Store)),
        ]
        self._read = {_owner(each.source) for each in loads(exprs)}
        self._flat = {e.source for e in accesses if len(e.indices) != len(e.source.shape)}
        self._bound = {each.var for each in stmts if isinstance(each, For | Let)}

    def _error(self, message: str, hint: str | None = None) -> ExpressionError:
        return ExpressionError(f"{self._name} {message}", source=self._source, hint=hint)

    def statement(self, stmt: Stmt, context: Context) -> Stmt:
        if isinstance(stmt, ImportLlvm):
            return NOTHING
        if isinstance(stmt, Block):
            return self._block(stmt, context)
        if not isinstance(stmt, While) and (hoisted := with_effects_first(stmt)) is not stmt:
            self._bound.update(each.var for each in statements(hoisted) if isinstance(each, Let))
            return self.statement(hoisted, context)
        match stmt:
            case Store(buffer, indices, value):
                place = self._expression(Load(buffer, indices), context)
                assert isinstance(place, Load) and isinstance(place.source, Buffer)
                self._check_writable(buffer, context)
                return Store(place.source, place.indices, self._expression(value, context))
            case For():
                return self._loop(stmt, context)
            case Let():
                return self._let(stmt, context)
        stmt = map_expressions(stmt, lambda expr: self._expression(expr, context))
        return map_bodies(stmt, lambda body: self.statement(body, context))

    def _check_writable(self, buffer: Indexable, context: Context) -> None:
        if not self._view(buffer, context).is_writable:
            raise self._error(
                f"writes to its input {buffer.name}", "write only to outputs and temporaries"
            )

    def _let(self, stmt: Let, context: Context) -> Stmt:
        value = stmt.value
        if value.dtype in (INT32, INT64) and not (value.has_loads or value.has_calls):
            with _defining(self._formulas, stmt.var, _replaced(value, self._formulas)):
                return self._named_or_inlined(stmt, self._is_position(value, context), context)
        return self._named_or_inlined(stmt, False, context)

    def _named_or_inlined(self, stmt: Let, is_position: bool, context: Context) -> Stmt:
        value = stmt.value
        if is_position or isinstance(value, Pointer | DataVar):
            # The prover sees more without the name, and a pointer must show its buffer.
            if not (isinstance(value, Pointer) and loads(value.element.indices)):
                value = _replaced(value, self._inlined)
                value = _collected(value) if is_position else value
                with _defining(self._inlined, stmt.var, value):
                    return self.statement(stmt.body, context)
            element = value.element
            held = [Var(stmt.var.name, index.dtype) for index in element.indices]
            pointer = value.with_operands([Load(element.source, held)])
            inner: Stmt = Let(stmt.var, pointer, stmt.body)
            for var, index in zip(held, element.indices, strict=True):
                inner = Let(var, index, inner)
            return self.statement(inner, context)
        var = Var(stmt.var.name, stmt.var.dtype, stmt.var.source)
        self._named.add(var)
        value = self._expression(value, context)
        with _defining(self._values, stmt.var, var):
            return Let(var, value, self.statement(stmt.body, context))

    def _is_position(self, value: Expr, context: Context) -> bool:
        """Whether it cannot wrap, and so has the same value as an index."""
        test = self._expression(Binary(Op.LT, value, const(0, value.dtype)), context)
        return test.operands[0].dtype is INDEX

    def _loop(self, loop: For, context: Context) -> Stmt:
        if any(_owner(load.source) in self._changing for load in loads([loop.extent])):
            count = Var(f"{loop.var.name}.count", loop.extent.dtype)
            return self.statement(Let(count, loop.extent, replace(loop, extent=count)), context)
        extent = simplify(self._expression(loop.extent, context, as_index=True), context.facts)
        var, threads = Var(loop.var.name, INDEX, loop.var.source), context.threads
        if loop.thread is not None and loop.thread is not Thread.VIRTUAL:
            threads = (threads or frozenset()) | {loop.thread}
        inner = replace(context, facts=context.facts.within(var, extent), threads=threads)
        with _defining(self._values, loop.var, var):
            body = self.statement(loop.body, inner)
        is_loop_carried = loop.kind is LoopKind.VECTORIZED and _may_read_other_iterations(body)
        if is_loop_carried:
            remark(Topic.SCALAR, var, "one iteration may read what another writes")
        kind = LoopKind.SERIAL if is_loop_carried else loop.kind
        return replace(loop, var=var, extent=extent, body=body, kind=kind)

    def _block(self, stmt: Block, context: Context) -> Stmt:
        views = dict(context.views)
        for declared in stmt.buffers:
            assert isinstance(declared, DeclaredBuffer)
            views[declared] = self._allocated(declared, context)
        inner = replace(context, views=views)
        stmts = [self.statement(each, inner) for each in stmt.stmts]
        return block(stmts, [views[each].buffer for each in stmt.buffers])

    def _allocated(self, declared: DeclaredBuffer, context: Context) -> BufferView:
        scope, facts, zero = declared.scope, context.facts, Linear.of(0)
        if scope.sharing is Sharing.WARP and declared in self._read - self._changing:
            raise ExpressionError(
                f"the warp buffer {declared.name} is read, but nothing writes it",
                source=declared.source,
                hint=f"have each thread store its share first, as in {declared.name}[thread] = ...",
            )
        if context.threads is not None and not declared.has_scope:
            scope = LOCAL
        elif context.threads is not None and scope.sharing is Sharing.GRID:
            is_private = context.threads.intersection(THREAD_AXES)
            scope = Scope(scope.name, Sharing.THREAD if is_private else Sharing.BLOCK)
        given = [_replaced(size, self._formulas) for size in declared.shape]
        sizes = [self._expression(size, context, as_index=True) for size in given]
        shape = [maximum(linear(size, facts), zero, facts) for size in sizes]
        fixed = [self._fixed_size(size, declared, context) for size in shape]
        if declared not in self._flat:
            stored = tuple(size.expr() for size in fixed)
            return BufferView.whole(
                Buffer(declared.name, stored, declared.dtype, declared.source, scope), True
            )
        count = compact_strides([zero, *fixed])[0].expr()
        buffer = Buffer(declared.name, (count,), declared.dtype, declared.source, scope)
        return _StridedView(buffer, shape, [zero], [], True)

    def _fixed_size(self, size: Linear, declared: DeclaredBuffer, context: Context) -> Linear:
        varies = any(context.facts.depth(var) or var in self._named for var in size.variables)
        if not varies and not size.expr().has_loads:
            return size
        if (most := context.facts.greatest(size)) > _LARGEST_VARYING_SIZE:
            raise ExpressionError(
                f"the size {size} of {declared.name} is not known when the kernel is called",
                source=declared.source,
                hint="allocate the most that is needed, or bound the size with te.min",
            )
        return Linear.of(most)

    def _view(self, source: Indexable, context: Context) -> BufferView:
        if source in context.views:
            return context.views[source]
        if isinstance(source, DeclaredBuffer) and source.data.buffer in context.views:
            given = [source.elem_offset, *source.shape, *source.strides]
            offset, *sizes = (Linear.of(self._expression(e, context, True)) for e in given)
            shape, strides = sizes[: len(source.shape)], sizes[len(source.shape) :]
            real = context.views[source.data.buffer]
            return _StridedView(real.buffer, shape, [offset], [], real.is_writable, strides)
        where = f" (declared at {source.source})" if isinstance(source, Buffer) else ""
        raise self._error(
            f"uses {source.name}{where}, which is not one of its buffers here",
            "list it among the inputs, or use it only in the scope that allocates it",
        )

    def _expression(self, expr: Expr, context: Context, as_index: bool = False) -> Expr:
        expr = _replaced(expr, self._inlined)
        mapping: dict[Expr, Expr] = {}
        for var in sorted(expr.variables, key=lambda var: var.serial):
            if var in self._values:
                value = self._values[var]
                mapping[var] = cast(value, var.dtype) if value.dtype is INDEX else value
                mapping |= {Cast(INDEX, var): value} if value.dtype is INDEX else {}
            elif not isinstance(var, DataVar) and (var in self._bound or isinstance(var, AxisVar)):
                raise self._error(
                    f"uses {var.name} (made at {var.source}) outside its scope",
                    'a thread axis needs ib.scope_attr(axis, "thread_extent", count) first',
                )
        ranges = [
            form
            for var, value in mapping.items()
            if value.dtype is INDEX
            for low, high in [context.facts.range_of(Linear.of(value))]
            for form in (Linear.of(var) - low, -Linear.of(var) + high)
        ]
        loaded = {var for var in expr.variables if self._values.get(var) in self._named}
        typed = with_indices(expr, set(expr.variables - loaded), Facts().given(ranges))
        typed = rewrite(to_index(typed) if as_index else typed, _with_index_operands)
        return self._in_real_buffers(substitution(mapping)(typed), context)

    def _in_real_buffers(self, root: Expr, context: Context) -> Expr:
        """Replace declared buffers by real ones. Loads of real buffers are left alone."""

        def pointer(owner: Indexable, element: Expr, reads: bool, writes: bool) -> Pointer:
            footprint, placing = context.footprints.get(owner, (None, ()))
            return Pointer(element, reads, writes, footprint, *placing)

        def whole(node: Expr) -> Expr | None:
            match node:
                case DataVar():
                    view = self._view(node.buffer, context)
                    return pointer(node.buffer, view.base(), True, view.is_writable)
                case View(Pointer(Load(source))):
                    view = self._view(_owner(source), context)
                    start = pointer(_owner(source), view.raw(ZERO), True, view.is_writable)
                    return View(start, *([e.expr() for e in s] for s in (view.shape, view.strides)))
                case Pointer(Load(source) as element) if not _is_real(source):
                    writes = node.writes and self._view(_owner(source), context).is_writable
                    real = rewrite(element, part, whole)
                    return pointer(_owner(source), real, node.reads or not writes, writes)
                case Extern(Callee.BUILTIN, Builtin.ATOMIC_ADD, (Pointer(Load(source)), _)):
                    self._check_writable(_owner(source), context)
            return None

        def part(node: Expr) -> Expr:
            match node:
                case Load(source, indices) if not _is_real(source):
                    view = self._view(_owner(source), context)
                    return (
                        view.raw(indices[0])
                        if isinstance(source, RawMemory)
                        else view.element(indices)
                    )
                case Extern(Callee.BUILTIN, name) if name == SYNC:
                    raise self._error("uses a barrier as a value", "give it to ib.emit")
                case Extern(Callee.BUILTIN, name) if name in WARP_CALLS:
                    return _with_access_flags(node)
            return node

        return rewrite(root, part, whole)


def _may_read_other_iterations(body: Stmt) -> bool:
    own, read = declared_buffers(body), loads(all_expressions(body))
    stored = [Load(e.buffer, e.indices) for e in statements(body) if isinstance(e, Store)]
    return any(
        load is not place or any(index.has_loads for index in place.indices)
        for place in stored
        for load in read
        if load.source is place.source and place.source not in own
    )


def _is_real(source: Indexable) -> bool:
    return type(source) is Buffer


@dataclass(frozen=True, eq=False)
class _StridedView(BufferView):
    """A view by strides alone, from the flat offset `start[0]` of its buffer."""

    given_strides: Sequence[Linear] = ()

    @property
    def strides(self) -> list[Linear]:
        return list(self.given_strides) or compact_strides(self.shape)

    def _at(self, position: Sequence[Linear]) -> Load:
        moves = (index * stride for index, stride in zip(position, self.strides, strict=True))
        return self.beyond(self.base(), sum(moves, self.start[0]).expr())


def _with_index_operands(node: Expr) -> Expr:
    if not (isinstance(node, Extern) and is_warp_call(node)):
        return node
    counting = _INDEX_OPERANDS[Builtin(node.name)]
    operands = [to_index(e) if at in counting else e for at, e in enumerate(node.operands)]
    return node.with_operands(operands)


def _with_access_flags(call: Extern) -> Expr:
    """Set the read and write flags of a wmma call's pointers, which `.data` does not give."""
    written = 5 if call.name == Builtin.STORE_MATRIX else 0
    return call.with_operands(
        [
            Pointer(each.element, at != written, at == written, each.footprint, *each.operands[1:])
            if isinstance(each, Pointer)
            else each
            for at, each in enumerate(call.operands)
        ]
    )
