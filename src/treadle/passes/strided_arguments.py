"""Give strided arguments their run-time strides.

Everything before this pass, the verifier included, works on indices and needs no strides.
"""

from dataclasses import replace

from treadle.ir.dtypes import INDEX, INT64
from treadle.ir.expr import ONE, Address, Cast, Expr, Indexable, Load, SizeVar, Var
from treadle.ir.memory import Buffer, StridedArgument
from treadle.ir.stmt import Function, Prefetch, Stmt, Store
from treadle.ir.walk import (
    all_expressions,
    map_bodies,
    pointers,
    post_order,
    replace_buffers,
    statements,
)


def needing_compact_rows(body: Stmt) -> set[Indexable]:
    """The buffers that hand-written code reaches by an address, a flat index or a vector."""
    exprs = all_expressions(body)
    nodes = list(post_order(exprs))
    accesses = [(e.source, e.indices) for e in nodes if isinstance(e, Load)]
    accesses += [(e.buffer, e.indices) for e in statements(body) if isinstance(e, Store)]
    found = {e.element.source for e in pointers(exprs)}
    found |= {e.source for e in nodes if isinstance(e, Address)}
    return found | {
        buffer
        for buffer, indices in accesses
        if len(indices) != len(buffer.shape) or any(each.dtype.lanes > 1 for each in indices)
    }


def _strided(buffer: Buffer, unit_stride: int, on_gpu: bool) -> StridedArgument:
    # A GPU gets a compact copy of an array with a negative stride, and that copy must fit too.
    last = len(buffer.shape) - 1
    unit_stride = -1 if on_gpu and unit_stride != last else unit_stride
    make = SizeVar if on_gpu else Var
    strides: list[Expr] = [
        ONE if at == unit_stride else Cast(INDEX, make(f"{buffer.name}.stride{at}", INT64))
        for at in range(last + 1)
    ]
    return replace(StridedArgument(**vars(buffer)), strides=tuple(strides))


def with_strides(function: Function, on_gpu: bool) -> Function:
    """An argument that must be compact stays so, and a call copies a strided array for it."""
    if not function.strided:
        return function
    compact, new = needing_compact_rows(function.body), dict[Buffer, Buffer]()
    for position, unit_stride in function.strided:
        old = function.params[position]
        assert isinstance(old, Buffer)
        if (
            old.shape
            and old not in compact
            and old.dtype.lanes == 1
            and not old.rows_may_be_overrun
        ):
            new[old] = _strided(old, unit_stride, on_gpu)

    def with_hints(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Prefetch):
            return replace(stmt, buffer=new.get(stmt.buffer, stmt.buffer))
        return map_bodies(stmt, with_hints)

    return replace(
        function,
        params=tuple(e if isinstance(e, Var) else new.get(e, e) for e in function.params),
        outputs=frozenset(new.get(each, each) for each in function.outputs),
        body=with_hints(replace_buffers(function.body, new)),
        strided=(),
    )
