"""The IR's well-formedness check, which catches a faulty pass where it happens."""

from collections import Counter
from collections.abc import Sequence

from treadle.errors import InternalError
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Binary, Expr, Indexable, Load, Var
from treadle.ir.stmt import Block, For, Function, If, Let, LoopKind, OnDevice, Prefetch, Stmt, Store
from treadle.ir.walk import bodies, expressions, post_order


def _access_fault(buffer: Indexable, indices: Sequence[Expr], in_scope: Counter[int]) -> str | None:
    if not in_scope[id(buffer)]:
        return f"{buffer.name} is used outside its allocation"
    if len(indices) not in (1, len(buffer.shape)):
        return f"{buffer.name} has {len(buffer.shape)} dimensions but {len(indices)} indices"
    if any(index.dtype.scalar is not INDEX for index in indices):
        return f"an index of {buffer.name} does not have the index dtype"
    return None


def _fault(stmt: Stmt, in_scope: Counter[int]) -> str | None:
    for node in post_order(expressions(stmt)):
        if isinstance(node, Var) and node.dtype.scalar is INDEX and not in_scope[id(node)]:
            return f"{node.name} is used outside its loop"
        if isinstance(node, Binary) and node.a.dtype is not node.b.dtype:
            return f"{node} mixes {node.a.dtype} and {node.b.dtype}"
        if isinstance(node, Load) and (fault := _access_fault(node.source, node.indices, in_scope)):
            return fault
    match stmt:
        case Store(buffer, indices, value) if value.dtype is not Load(buffer, indices).dtype:
            return f"a {value.dtype} is stored to {buffer.name}, which holds {buffer.dtype}"
        case Store(buffer, indices) | Prefetch(buffer, indices):
            return _access_fault(buffer, indices, in_scope)
        case For(var, extent) if var.dtype is not INDEX or extent.dtype.scalar is not INDEX:
            return f"the loop {var.name} does not count in the index dtype"
        case For(var, kind=kind, thread=thread) if (kind is LoopKind.BOUND) == (thread is None):
            return f"the loop {var.name} is {kind} with thread {thread}"
        case For(var) | Let(var) if in_scope[id(var)]:
            return f"{var.name} is bound inside its own scope"
        case Let(var, value) if var.dtype is not value.dtype:
            return f"{var.name} is {var.dtype} but its value is {value.dtype}"
        case If(condition) if not condition.dtype.is_bool:
            return f"the condition {condition} is {condition.dtype}"
    return None


def check_well_formed(function: Function, after: str) -> None:
    in_scope = Counter(map(id, function.params))

    def visit(stmt: Stmt) -> None:
        if fault := _fault(stmt, in_scope):
            raise InternalError(f"after {after}, {fault}")
        declared = [id(stmt.var)] if isinstance(stmt, For | Let) else []
        declared += map(id, stmt.buffers) if isinstance(stmt, Block) else ()
        declared += [id(var) for _, var in stmt.indices] if isinstance(stmt, OnDevice) else ()
        in_scope.update(declared)
        for body in bodies(stmt):
            visit(body)
        in_scope.subtract(declared)

    visit(function.body)
