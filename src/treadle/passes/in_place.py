"""Let an output overwrite an input, where each element of the input is read only for itself."""

from collections.abc import Collection
from dataclasses import replace

from treadle.ir.expr import Load, Var
from treadle.ir.memory import Buffer
from treadle.ir.stmt import Block, Function, Let, OnDevice, Prefetch, Stmt, Store, block
from treadle.ir.walk import (
    all_expressions,
    expressions,
    loads,
    map_bodies,
    pointers,
    replace_buffers,
    statements,
    used_buffers,
    written_buffers,
)


def _is_run_of_stores(stmt: Stmt) -> bool:
    """Whether it stores the several outputs of one formula, none of which reads another."""
    if not isinstance(stmt, Block) or not all(isinstance(each, Store) for each in stmt.stmts):
        return False
    return written_buffers(stmt).isdisjoint(e.source for e in loads(all_expressions(stmt)))


def _values_first(stmt: Stmt) -> Stmt:
    """Compute all the values of a run of stores before the first is stored."""
    if not _is_run_of_stores(stmt):
        return map_bodies(stmt, _values_first)
    assert isinstance(stmt, Block)
    stores = [each for each in stmt.stmts if isinstance(each, Store)]
    names = [Var(f"{each.buffer.name}.next", each.value.dtype) for each in stores]
    body = block([replace(e, value=v) for e, v in zip(stores, names, strict=True)])
    for store, var in reversed(list(zip(stores, names, strict=True))):
        body = Let(var, store.value, body)
    return block([body], stmt.buffers)


def _reads_each_element_for_itself(nest: Stmt, old: Buffer, new: Buffer) -> bool:
    stores = [e for e in statements(nest) if isinstance(e, Store) and e.buffer is new]
    exprs = all_expressions(nest)
    if len(stores) != 1 or any(e.source is new for e in loads(exprs)) or pointers(exprs):
        return False
    (store,) = stores
    reads = [each for each in loads(exprs) if each.source is old]
    order = list(statements(nest))
    later = [expr for stmt in order[order.index(store) + 1 :] for expr in expressions(stmt)]
    is_own = all(each is Load(old, store.indices) for each in reads)
    # An inner stage could read the element in other threads, or in an iteration that stores none.
    others = [e for e in order if isinstance(e, Store | Prefetch) and e is not store]
    readers = [*later, *(expr for each in others for expr in expressions(each))]
    return is_own and all(each.source is not old for each in loads(readers))


def overwriting(function: Function, source: int, target: int) -> Function | None:
    """The function with the input at `source` read from the output at `target`, which holds it.

    That input stays a parameter, and is not used. None if the answer might change. The output must
    come from a formula, which stores each element once.
    """
    old, new, whole = function.params[source], function.params[target], function.body
    assert isinstance(old, Buffer) and isinstance(new, Buffer)
    nests = list(whole.stmts) if isinstance(whole, Block) else [whole]
    first = next((at for at, nest in enumerate(nests) if new in written_buffers(nest)), len(nests))
    if any(old in used_buffers(nest) for nest in nests[first + 1 :]):
        return None
    if any(each.element.source is old for each in pointers(all_expressions(whole))):
        return None
    if first < len(nests) and old in used_buffers(nests[first]):
        nests[first] = _values_first(nests[first])
        is_scan = any(isinstance(e, OnDevice) and e.is_persistent for e in statements(nests[first]))
        if is_scan or not _reads_each_element_for_itself(nests[first], old, new):
            return None
    body = block(nests, whole.buffers if isinstance(whole, Block) else ())
    return replace(function, body=replace_buffers(body, {old: new}))


def without_parameters(function: Function, positions: Collection[int]) -> Function:
    kept = [at for at in range(len(function.params)) if at not in positions]
    strided = tuple((kept.index(at), unit) for at, unit in function.strided if at in kept)
    return replace(function, params=tuple(function.params[at] for at in kept), strided=strided)
