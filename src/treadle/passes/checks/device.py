"""Report a failed check from a GPU kernel to the host.

A thread cannot return early, since others may wait for it at a barrier. So the first thread to fail
fills in a report, and the host reads that when the kernels are done.
"""

from dataclasses import replace

from treadle.arith.facts import negation
from treadle.ir.dtypes import BOOL, INT32, INT64
from treadle.ir.expr import FALSE, TRUE, ZERO, Binary, Expr, Load, Op, Var, index_constant
from treadle.ir.memory import LOCAL, Buffer
from treadle.ir.ops import cast, const
from treadle.ir.stmt import (
    CHECK_STATUS,
    DETAIL_WORDS,
    Check,
    Collect,
    Complaint,
    Deferred,
    If,
    Let,
    OnDevice,
    Stmt,
    Store,
    block,
)
from treadle.ir.walk import map_bodies, statements
from treadle.passes.checks.shadows import atomic_add, cleared_by_a_kernel
from treadle.passes.checks.stopping import has, with_stopping_loops


def report_to_host(body: Stmt, waits: bool) -> Stmt:
    """Unless the call `waits` for its kernels, a failure is raised by the next synchronisation."""
    kernels = [each for each in statements(body) if isinstance(each, OnDevice) and has(each, Check)]
    if not kernels:
        return body
    reporter = _Reporter(kernels[0])
    body = reporter.host(body)
    report, complaints = reporter.report, tuple(reporter.numbers)
    if not waits:
        return Deferred(report, complaints, body)
    return block([cleared_by_a_kernel(report), body, Collect(report, complaints)], [report])


class _Reporter:
    def __init__(self, first: OnDevice) -> None:
        # 32-bit halves, since not every device has 64-bit atomics. The first counts the failures.
        self.report = Buffer("checks", (index_constant(2 * DETAIL_WORDS),), INT32, first.source)
        self._is_ok = Buffer("is_well", (), BOOL, first.source, LOCAL)
        self.numbers: dict[Complaint, int] = {}

    def host(self, stmt: Stmt) -> Stmt:
        if not isinstance(stmt, OnDevice):
            return map_bodies(stmt, self.host)
        if not has(stmt, Check):
            return stmt
        body = [Store(self._is_ok, (), TRUE), self._thread(with_stopping_loops(stmt, self._is_ok))]
        return replace(stmt, body=block(body, [self._is_ok]))

    def _word(self, position: int, value: Expr) -> Stmt:
        word = cast(value, INT64)
        halves = enumerate([word, Binary(Op.SHR, word, const(32, INT64))], 2 * position)
        return block(Store(self.report, (index_constant(at),), cast(e, INT32)) for at, e in halves)

    def _thread(self, stmt: Stmt) -> Stmt:
        is_ok = Load(self._is_ok, ())
        if not isinstance(stmt, Check):
            return map_bodies(stmt, self._thread)
        source = stmt.complaint.source
        number = self.numbers.setdefault(stmt.complaint, len(self.numbers) + 1)
        words = enumerate([index_constant(number), *stmt.values], CHECK_STATUS)
        filled = block(self._word(at, value) for at, value in words)
        earlier = Var("earlier", INT32, source)
        count = atomic_add(Load(self.report, [ZERO]), const(1), source)
        first = Let(earlier, count, If(Binary(Op.EQ, earlier, const(0)), filled))
        fails = Binary(Op.AND, negation(stmt.condition), is_ok)
        return If(fails, block([Store(self._is_ok, (), FALSE), first]))
