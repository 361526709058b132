"""A scatter whose terms have GPU threads: a kernel that sets the identity, and atomic updates."""

from collections.abc import Callable

from treadle.arith.linear import Linear
from treadle.arith.simplify import ceil_divide
from treadle.errors import ScheduleError
from treadle.ir.calls import Builtin, Callee, Extern, Pointer
from treadle.ir.dtypes import FLOAT32, INDEX, INT32
from treadle.ir.expr import Binary, Expr, Load, Op, Var, index_constant
from treadle.ir.memory import GLOBAL, Buffer, Thread
from treadle.ir.ops import cast
from treadle.ir.stmt import Evaluate, For, LoopKind, OnDevice, Stmt, block, guarded
from treadle.ir.walk import substitution
from treadle.lowering.accumulators import assign
from treadle.lowering.nest import Nest
from treadle.lowering.storage import at_least_empty

Rewrite = Callable[[Expr], Expr]

_THREADS = 256
_CALLS = {"sum": Builtin.ATOMIC_ADD, "min": Builtin.ATOMIC_MIN, "max": Builtin.ATOMIC_MAX}


class AtomicUpdate:
    def __init__(
        self,
        nest: Nest,
        is_kernel: bool,
        elements: Callable[[Rewrite], list[Load]],
        in_buffers: Rewrite,
    ) -> None:
        """`elements` gives the stage's element, with its axes rewritten."""
        op = nest.stage.op
        if not is_kernel or nest.stage.is_tensorized or nest.stage.written_through:
            raise ScheduleError(
                f"{op.name} cannot be reduced across these threads: its atomic updates need a "
                "kernel of their own, in global memory and without tensorize",
                source=nest.stage.placed_at or op.source,
                hint=f"use compute_root for {op.name}, or leave its reduction axes unbound",
            )
        assert nest.reduction is not None
        self._nest, self._reduction = nest, nest.reduction
        self._elements, self._in_buffers = elements, in_buffers
        self._offsets = [nest.offsets[axis] for axis in op.axis]
        self._shape = [at_least_empty(each.extent, nest.placement.facts) for each in nest.windows]
        # Narrower values have no atomics, and a 16-bit sum needs float32 anyway.
        self._totals, dtype = None, nest.reduction.dtype
        if dtype.bits < 32:
            shape, wide = tuple(e.expr() for e in self._shape), FLOAT32 if dtype.is_float else INT32
            self._totals = Buffer(f"{op.name}.total", shape, wide, op.source, GLOBAL)

    def _total(self, expand: Rewrite) -> Load:
        if self._totals is None:
            return self._elements(expand)[0]
        return Load(self._totals, [self._in_buffers(expand(each)) for each in self._offsets])

    def update(self, expand: Rewrite, term: Expr) -> Stmt:
        total, name = self._total(expand), _CALLS[self._reduction.combiner.name]
        operands = Pointer(total, True, True), cast(term, total.dtype)
        source = self._nest.stage.op.source
        return Evaluate(Extern(total.dtype, Callee.BUILTIN, name, operands, source, object()))

    def around(self, updates: Stmt) -> Stmt:
        """`updates`, with the kernels that come before and after them."""

        def start(expand: Rewrite) -> Stmt:
            total, (value,) = self._total(expand), reduction.init or reduction.combiner.identity
            return assign([total], [cast(self._in_buffers(expand(value)), total.dtype)])

        def finish(expand: Rewrite) -> Stmt:
            return assign(self._elements(expand), [cast(self._total(expand), reduction.dtype)])

        reduction = self._reduction
        if self._totals is None:
            return block([self._kernel(start), updates])
        return block([self._kernel(start), updates, self._kernel(finish)], [self._totals])

    def _kernel(self, statement: Callable[[Rewrite], Stmt]) -> Stmt:
        """A kernel with one thread for each element."""
        nest, op = self._nest, self._nest.stage.op
        outer, inner = (Var(f"element.{part}", INDEX, op.source) for part in ("outer", "inner"))
        number = rest = (Linear.of(outer) * _THREADS + Linear.of(inner)).expr()
        values, count = dict[Var, Expr](), Linear.of(1)
        for var, size in reversed(list(zip(self._offsets, self._shape, strict=True))):
            is_first = var is self._offsets[0]
            values[var] = rest if is_first else Binary(Op.FLOORMOD, rest, size.expr())
            rest, count = Binary(Op.FLOORDIV, rest, size.expr()), count * size
        expand = substitution(values)
        tests = [Binary(Op.LT, number, count.expr()), *map(expand, nest.domain_guards)]
        stmt = guarded(list(map(self._in_buffers, tests)), statement(expand))
        stmt = For(inner, index_constant(_THREADS), stmt, LoopKind.BOUND, Thread.THREAD_X)
        blocks = ceil_divide(count, Linear.of(_THREADS), nest.placement.facts).expr()
        return OnDevice(
            op.name, op.source, For(outer, blocks, stmt, LoopKind.BOUND, Thread.BLOCK_X)
        )
