"""End a GPU kernel's open-ended loops once a check has failed.

A thread skips a bad access and goes on, so a wild loop bound, or a search that has run off its
array, would keep it busy for ever. The threads of a loop with barriers or shuffles must leave it
together, so now and then they vote.
"""

import functools
import itertools
from dataclasses import replace

from treadle.arith.facts import Facts, inequalities, negation
from treadle.arith.linear import Linear
from treadle.errors import Source
from treadle.ir.dtypes import BOOL, INDEX, INT32, INT64
from treadle.ir.expr import FALSE, ONE, TRUE, ZERO, Binary, Expr, Load, Op, Shuffle, Var
from treadle.ir.kernel import WARP_SIZE, is_warp_call
from treadle.ir.memory import LOCAL, SHARED, THREAD_AXES, Buffer
from treadle.ir.ops import cast, conjunction, conjuncts, const, fold
from treadle.ir.stmt import (
    Barrier,
    Block,
    Check,
    Evaluate,
    For,
    If,
    Let,
    OnDevice,
    Stmt,
    Store,
    While,
    block,
)
from treadle.ir.walk import (
    declared_buffers,
    loads,
    map_bodies,
    statements,
    substitution,
    written_buffers,
)
from treadle.passes.checks.shadows import atomic_add, number_along

# How many iterations run between two tests. In between, a loop keeps its plain counted form.
_STRETCH = 1024
_WHY = "a failed check ends the loop"


def has(root: Stmt, kind: type[Stmt]) -> bool:
    return any(isinstance(each, kind) for each in statements(root))


def _needs_whole_warps(root: Stmt) -> bool:
    values = (each.value for each in statements(root) if isinstance(each, Let | Evaluate))
    return any(isinstance(each, Shuffle) or is_warp_call(each) for each in values)


def _has_work_left(loop: For) -> Expr:
    """From its guards, a condition that is false once the rest of `loop` would do nothing."""
    var, changing = loop.var, written_buffers(loop) | declared_buffers(loop)

    def stays_false(test: Expr) -> bool:
        if test.has_calls or any(each.source in changing for each in loads([test])):
            return False
        forms = inequalities(test)
        falls = (e.terms.get(var, 0) < 0 and not e.without(var).mentions(var) for e in forms)
        return var not in test.variables or (len(forms) == 1 and all(falls))

    def needed(stmt: Stmt) -> Expr:
        if isinstance(stmt, Block):
            parts = [FALSE, *map(needed, stmt.stmts)]
            return functools.reduce(functools.partial(fold, Op.OR), parts)
        if not isinstance(stmt, If) or stmt.otherwise is not None:
            return TRUE
        # A test may rely on the earlier ones to keep its loads in bounds.
        tests = conjuncts(stmt.condition)
        kept = list(itertools.takewhile(stays_false, tests))
        return conjunction([*kept, needed(stmt.body) if len(kept) == len(tests) else TRUE])

    return needed(loop.body)


def _flag(name: str, source: Source) -> Buffer:
    return Buffer(name, (), BOOL, source, LOCAL)


def with_stopping_loops(kernel: OnDevice, is_ok: Buffer) -> Stmt:
    """The kernel's body. `is_ok` is the flag that a thread clears when a check of its own fails."""
    stopper = _Stopper(kernel, is_ok)
    body = stopper.visit(kernel.body)
    flags = [each for each in stopper.used if each.dtype is BOOL]
    return block([*(Store(each, (), TRUE) for each in flags), body], list(stopper.used))


class _Stopper:
    def __init__(self, kernel: OnDevice, is_ok: Buffer) -> None:
        self._kernel, self._is_ok, self._source = kernel, is_ok, kernel.source
        self._block_is_ok = _flag("block_is_well", kernel.source)
        self._warp_is_ok = _flag("warp_is_well", kernel.source)
        self._failures = Buffer("failures", (ONE,), INT32, kernel.source, SHARED)
        self.used: dict[Buffer, None] = {}
        self._from_data: set[Var] = set()
        self._own = declared_buffers(kernel.body)

    def _is_data(self, expr: Expr) -> bool:
        """Whether it depends on more than sizes, which the arrays in memory keep within reason."""
        given = (
            v in self._from_data or not (v.dtype is INDEX or v.is_size) for v in expr.variables
        )
        return expr.has_loads or expr.has_calls or any(given)

    def visit(self, stmt: Stmt) -> Stmt:
        is_open = isinstance(stmt, While)
        if isinstance(stmt, Let) and self._is_data(stmt.value):
            self._from_data.add(stmt.var)
        if isinstance(stmt, For) and self._is_data(stmt.extent):
            self._from_data.add(stmt.var)
            is_open = not Facts().proves(Linear.of(_STRETCH) - Linear.of(cast(stmt.extent, INDEX)))
        stmt = map_bodies(stmt, self.visit)
        if not is_open:
            return stmt
        flag, vote = self._agreement(stmt)
        if isinstance(stmt, While):
            return self._search(stmt, Load(flag, ()), vote)
        assert isinstance(stmt, For)
        # The largest extent in a block is in a register. Sound threads run to it, but never fail.
        is_agreed = any(each.source in self._own for each in loads([stmt.extent]))
        if vote is None and not is_agreed and not has(stmt, Check):
            return If(Load(flag, ()), stmt, reason=_WHY)
        return self._in_stretches(stmt, Load(flag, ()), vote)

    def _agreement(self, loop: Stmt) -> tuple[Buffer, Stmt | None]:
        """The flag that is the same in all who run `loop` together, and how they update it."""
        if has(loop, Barrier):
            self.used |= dict.fromkeys([self._block_is_ok, self._failures])
            return self._block_is_ok, self._vote_of_block()
        if _needs_whole_warps(loop):
            self.used[self._warp_is_ok] = None
            return self._warp_is_ok, self._vote_of_warp()
        return self._is_ok, None

    def _vote_of_block(self) -> Stmt:
        thread = number_along(self._kernel, THREAD_AXES)[0].expr()
        failures, why = Load(self._failures, [ZERO]), "the threads agree whether a check has failed"
        counted = Evaluate(atomic_add(failures, const(1), self._source))
        return block(
            [
                Barrier(why),
                If(Binary(Op.EQ, thread, ZERO), Store(self._failures, (ZERO,), const(0))),
                Barrier(why),
                If(negation(Load(self._is_ok, ())), counted),
                Barrier(why),
                Store(self._block_is_ok, (), Binary(Op.EQ, failures, const(0))),
            ]
        )

    def _vote_of_warp(self) -> Stmt:
        thread, threads = (each.expr() for each in number_along(self._kernel, THREAD_AXES))
        lanes = Binary(Op.MIN, threads - thread // WARP_SIZE * WARP_SIZE, const(WARP_SIZE, INDEX))
        lane, answer = Var("lane", INDEX, self._source), Var("answer", INT32, self._source)
        noted = If(Binary(Op.EQ, answer, const(0)), Store(self._warp_is_ok, (), FALSE))
        return For(
            lane, lanes, Let(answer, Shuffle(cast(Load(self._is_ok, ()), INT32), lane), noted)
        )

    def _counter(self) -> tuple[Buffer, Expr, Stmt]:
        """A count of iterations: its buffer, its value, and what starts it."""
        buffer = Buffer("done", (), INT64, self._source, LOCAL)
        return buffer, Load(buffer, ()), Store(buffer, (), const(0, INT64))

    def _search(self, loop: While, goes_on: Expr, vote: Stmt | None) -> Stmt:
        loop = replace(loop, condition=Binary(Op.AND, goes_on, loop.condition))
        if vote is None:
            return loop
        counter, done, first = self._counter()
        voting = If((done & _STRETCH - 1).equal(0), vote, reason=_WHY)
        body = block([loop.body, Store(counter, (), done + 1), voting])
        return block([first, replace(loop, body=body)], [counter])

    def _in_stretches(self, loop: For, goes_on: Expr, vote: Stmt | None) -> Stmt:
        counter, done, first = self._counter()
        count, start, step = (Var(f"{loop.var.name}.{e}", INDEX) for e in ("all", "start", "step"))
        # The bounds at zero change no value, but let the printer choose cheaper arithmetic.
        length = Binary(Op.MAX, Binary(Op.MIN, count - start, const(_STRETCH, INDEX)), ZERO)
        body = Let(loop.var, cast(start + step, loop.var.dtype), loop.body)
        inner = replace(loop, var=step, extent=length, body=body)
        stretch = Let(start, Binary(Op.MAX, cast(done, INDEX), ZERO), inner)
        has_more = Binary(Op.LT, cast(done, INDEX), count)
        voting = [] if vote is None else [If(has_more, vote, reason=_WHY)]
        turn = block([stretch, Store(counter, (), done + _STRETCH), *voting])
        at_start = substitution({loop.var: cast(done, loop.var.dtype)})
        has_work = at_start(_has_work_left(loop)) if vote is None else TRUE
        whole = block([first, While(conjunction([goes_on, has_more, has_work]), turn)], [counter])
        return Let(count, cast(loop.extent, INDEX), whole)
