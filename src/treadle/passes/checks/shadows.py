"""Shadow memory, with one word for each element of a buffer, and the code that clears it."""

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import ceil_divide
from treadle.errors import Source
from treadle.ir.calls import Builtin, Callee, Extern, Pointer
from treadle.ir.dtypes import INDEX, DType
from treadle.ir.expr import ONE, Binary, Expr, Load, Op, Var, index_constant
from treadle.ir.memory import Buffer, Scope, Thread
from treadle.ir.ops import const
from treadle.ir.stmt import For, If, OnDevice, Stmt, Store

_THREADS = 64


def shadow_of(buffer: Buffer, role: str, dtype: DType, scope: Scope) -> Buffer:
    return Buffer(f"{buffer.name}.{role}", (buffer.element_count,), dtype, buffer.source, scope)


def number_along(kernel: OnDevice, axes: tuple[Thread, ...]) -> tuple[Linear, Linear]:
    """This thread's number along `axes`, and how many threads there are."""
    number, count, extents = Linear.of(0), Linear.of(1), dict(kernel.extents)
    for axis, var in kernel.indices:
        if axis in axes:
            number, count = number + Linear.of(var) * count, count * Linear.of(extents[axis])
    return number, count


def cleared(shadow: Buffer, share: tuple[Linear, Linear] | None = None) -> Stmt:
    """With `share`, a thread's number and the count of threads, they clear it together."""
    var, size = Var("clear", INDEX, shadow.source), shadow.element_count
    if share is None:
        return For(var, size, _zeroed(shadow, var))
    place = (Linear.of(var) * share[1] + share[0]).expr()
    rounds = ceil_divide(Linear.of(size), share[1], Facts()).expr()
    return For(var, rounds, If(Binary(Op.LT, place, size), _zeroed(shadow, place)))


def cleared_by_a_kernel(shadow: Buffer) -> Stmt:
    block, thread = (Var(axis, INDEX, shadow.source) for axis in (Thread.BLOCK_X, Thread.THREAD_X))
    size = shadow.element_count
    blocks = ceil_divide(Linear.of(size), Linear.of(_THREADS), Facts()).expr()
    extents = (Thread.BLOCK_X, blocks), (Thread.THREAD_X, index_constant(_THREADS))
    indices = ((Thread.BLOCK_X, block),) * (blocks is not ONE) + ((Thread.THREAD_X, thread),)
    place = (Linear.of(block) * (_THREADS if blocks is not ONE else 0) + Linear.of(thread)).expr()
    body = If(Binary(Op.LT, place, size), _zeroed(shadow, place))
    return OnDevice(shadow.name, shadow.source, body, extents, indices=indices)


def _zeroed(shadow: Buffer, place: Expr) -> Store:
    return Store(shadow, (place,), const(0, shadow.dtype))


def atomic_add(element: Load, value: Expr, source: Source) -> Expr:
    operands = Pointer(element, True, True), value
    return Extern(element.dtype, Callee.BUILTIN, Builtin.ATOMIC_ADD, operands, source, object())
