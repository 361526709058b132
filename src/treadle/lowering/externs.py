"""Lower `te.extern` stages and `PrimFunc`s: bind their buffers, and find their GPU kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from treadle.arith.facts import Facts
from treadle.errors import ExpressionError, Source
from treadle.ir.calls import WARP_CALLS
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Cast, Expr, Indexable, Load, Var
from treadle.ir.memory import BLOCK_AXES, GLOBAL, SHARED, Buffer, Sharing, Thread
from treadle.ir.stmt import Barrier, Block, Evaluate, For, If, Let, OnDevice, Stmt, Store, block
from treadle.ir.walk import (
    bodies,
    calls,
    expressions,
    map_bodies,
    pointers,
    statements,
    used_buffers,
)
from treadle.lowering.contraction import contracted_code
from treadle.lowering.handwritten import Context, normalize
from treadle.lowering.store_predicates import on_one_thread
from treadle.lowering.tensorize.requirements import requirements_of
from treadle.lowering.views import BufferView
from treadle.tensor.buffers import DeclaredBuffer


def binds_threads(root: Stmt) -> bool:
    return any(map(_is_launched, statements(root)))


def _is_launched(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.thread not in (None, Thread.VIRTUAL)


def lower_handwritten(
    body: Stmt, views: Mapping[Indexable, BufferView], facts: Facts, name: str, source: Source
) -> Stmt:
    """Lower `body`. `views` maps the buffers that it names to whole real buffers."""
    declared = {each: view for each, view in views.items() if isinstance(each, DeclaredBuffer)}
    sizes = {var for view in views.values() for size in view.shape for var in size.variables}
    known: dict[Var, Expr] = {var: Cast(INDEX, var) for var in sizes}
    requirements = requirements_of(declared, known, facts, any_alignment=True)
    if requirements.violations:
        raise ExpressionError(
            f"{name} is given whole, compact arrays, but {requirements.violations[0][0]}",
            source=source,
            hint="leave out strides and elem_offset, or make them variables",
        )
    values = {var: value for var, value in requirements.values.items() if var not in known}
    stmt = contracted_code(normalize(body, Context(views, values, facts), name, source))
    return _as_kernels(stmt, (), name, source)


def _outermost_bound(root: Stmt) -> list[Stmt]:
    return [root] if _is_launched(root) else [e for b in bodies(root) for e in _outermost_bound(b)]


def _effects_once(stmt: Stmt, idle: set[Thread | None]) -> Stmt:
    """Run side effects outside a thread axis's scope on just one thread along that axis."""
    if isinstance(stmt, For):
        idle = idle - {stmt.thread}
    if not idle:
        return stmt
    stmt = map_bodies(stmt, lambda body: _effects_once(body, idle))
    made = [each for each in calls(expressions(stmt)) if not each.is_pure]
    if isinstance(stmt, Store):
        targets: list[Indexable] = [stmt.buffer]
    elif made and isinstance(stmt, Let | Evaluate) and made[-1].name not in WARP_CALLS:
        targets = [e.element.source for e in pointers(made) if e.writes]
    else:
        return stmt
    scopes = [each.scope for each in targets if isinstance(each, Buffer)] or [GLOBAL]
    axes = [axis for axis in Thread if axis in idle and any(each.spans(axis) for each in scopes)]
    if not axes:
        return stmt
    if isinstance(stmt, Let):
        result = Buffer(stmt.var.name, (), stmt.var.dtype, stmt.var.source, SHARED)
        call = on_one_thread(Store(result, (), stmt.value), axes, {})
        return block([call, replace(stmt, value=Load(result, ()))], [result])
    # Shared memory gets its barriers later.
    is_global = any(each.sharing is Sharing.GRID for each in scopes)
    barrier = Barrier("one thread does this for all, and the others may read what it wrote")
    return block([on_one_thread(stmt, axes, {}), *[barrier] * is_global])


def _as_kernels(stmt: Stmt, private: Sequence[Buffer], name: str, source: Source) -> Stmt:
    """Make a kernel of each outermost bound loop, with any enclosing code that needs the GPU."""
    used = set(used_buffers(stmt)) if private else set()
    private = [buffer for buffer in private if buffer in used]
    nests = _outermost_bound(stmt)
    if not nests:
        return block([stmt], private)
    axes = {
        each.thread for each in statements(stmt) if isinstance(each, For) and _is_launched(each)
    }
    kernel = OnDevice(name, source, block([_effects_once(stmt, axes)], private))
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
    # Shared and local memory lasts for one kernel, so statements that share it stay in one.
    if any(len(parts) > 1 for parts in users) and (len(nests) == 1 or not grids):
        return kernel
    parts = [_as_kernels(each, private, name, source) for each in stmt.stmts]
    return block(parts, [each for each in stmt.buffers if each not in private])
