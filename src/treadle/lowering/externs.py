"""Whole hand-written stages and functions: their buffers, and where their kernels begin."""

from collections.abc import Mapping, Sequence

from treadle.arith.facts import Facts
from treadle.errors import ExpressionError, Source
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Cast, Expr, Indexable, Var
from treadle.ir.memory import BLOCK_AXES, Buffer, Sharing, Thread
from treadle.ir.stmt import Block, For, If, Let, OnDevice, Stmt, block
from treadle.ir.walk import bodies, expressions, map_bodies, statements, used_buffers
from treadle.lowering.handwritten import Context, adopt
from treadle.lowering.tensorize.demands import demands_of
from treadle.lowering.views import BufferView
from treadle.tensor.buffers import DeclaredBuffer


def binds_threads(root: Stmt) -> bool:
    return any(map(_is_launched, statements(root)))


def _is_launched(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.thread not in (None, Thread.VIRTUAL)


def lower_handwritten(
    body: Stmt, views: Mapping[Indexable, BufferView], facts: Facts, name: str, source: Source
) -> Stmt:
    """`views` are whole buffers, by the names that `body` has for them."""
    declared = {each: view for each, view in views.items() if isinstance(each, DeclaredBuffer)}
    sizes = {var for view in views.values() for size in view.shape for var in size.variables}
    known: dict[Var, Expr] = {var: Cast(INDEX, var) for var in sizes}
    demands = demands_of(declared, known, facts, any_alignment=True)
    if demands.broken:
        raise ExpressionError(
            f"{name} is given whole, compact arrays, but {demands.broken[0][0]}",
            source=source,
            hint="leave out strides and elem_offset, or make them variables",
        )
    values = {var: value for var, value in demands.values.items() if var not in known}
    stmt = adopt(body, Context(views, values, facts), name, source)
    return _as_kernels(stmt, (), name, source)


def _outermost_bound(root: Stmt) -> list[Stmt]:
    return [root] if _is_launched(root) else [e for b in bodies(root) for e in _outermost_bound(b)]


def _as_kernels(stmt: Stmt, private: Sequence[Buffer], name: str, source: Source) -> Stmt:
    """A kernel is an outermost bound loop, with whatever around it only a device can do."""
    used = set(used_buffers(stmt)) if private else set()
    private = [buffer for buffer in private if buffer in used]
    nests = _outermost_bound(stmt)
    if not nests:
        return block([stmt], private)
    kernel = OnDevice(name, source, block([stmt], private))
    reads_memory = any(expr.has_loads for expr in expressions(stmt))
    if _is_launched(stmt) or (len(nests) == 1 and reads_memory and isinstance(stmt, If | Let)):
        return kernel
    if not isinstance(stmt, Block):
        return map_bodies(stmt, lambda body: _as_kernels(body, private, name, source))
    private += [each for each in stmt.buffers if each.scope.sharing is not Sharing.GRID]
    users = [[each for each in stmt.stmts if b in used_buffers(each)] for b in private]
    grids = [
        each for each in statements(stmt) if isinstance(each, For) and each.thread in BLOCK_AXES
    ]
    # Memory that passes between parts lasts only as long as one kernel.
    if any(len(parts) > 1 for parts in users) and (len(nests) == 1 or not grids):
        return kernel
    parts = [_as_kernels(each, private, name, source) for each in stmt.stmts]
    return block(parts, [each for each in stmt.buffers if each not in private])
