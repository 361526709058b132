"""Sliding windows and storage folding: keep only the rows that later iterations read.

The verifier has seen each window computed in full, and each scan stored whole.
"""

from collections.abc import Iterator
from dataclasses import replace

from treadle.ir.expr import ONE, Binary, Expr, Op, index_constant
from treadle.ir.memory import Buffer, Slide
from treadle.ir.stmt import Block, For, If, LoopKind, Stmt, Store, block
from treadle.ir.walk import (
    Place,
    bodies,
    declared_buffers,
    map_bodies,
    redeclare,
    relocate,
    statements,
    written_buffers,
)
from treadle.passes.strided_arguments import needing_compact_rows


def _declared_directly(stmt: Stmt) -> Iterator[Buffer]:
    """The buffers that `stmt` declares outside its own loops."""
    if not isinstance(stmt, For):
        yield from stmt.buffers if isinstance(stmt, Block) else ()
        for body in bodies(stmt):
            yield from _declared_directly(body)


def _only_new_rows(stmt: Stmt, windows: list[Buffer], slide: Slide, first: Expr) -> Stmt:
    """Skip the rows before `first`, as far out as a loop over them allows."""
    stores = [e for e in statements(stmt) if isinstance(e, Store) and e.buffer in windows]
    if not stores:
        return stmt
    row = stores[0].indices[slide.dimension]
    is_new, why = Binary(Op.GE, row, first), "earlier iterations have computed the other rows"
    if isinstance(stmt, Store):
        return If(is_new, stmt, reason=why)
    if isinstance(stmt, For) and stmt.var in row.variables:
        inner = {each.var for each in statements(stmt.body) if isinstance(each, For)}
        is_one_row = inner.isdisjoint(row.variables) and all(
            each.indices[slide.dimension] is row for each in stores
        )
        if is_one_row and written_buffers(stmt) <= {*windows, *declared_buffers(stmt)}:
            return replace(stmt, body=If(is_new, stmt.body, reason=why))
    return map_bodies(stmt, lambda body: _only_new_rows(body, windows, slide, first))


def _slide(loop: For) -> Stmt:
    sliding = [e for e in _declared_directly(loop.body) if e.slide and e.slide.var is loop.var]
    fixed = needing_compact_rows(loop.body) if sliding else set()
    windows: dict[Slide, list[Buffer]] = {}
    for buffer in dict.fromkeys(sliding):
        assert buffer.slide is not None
        if buffer not in fixed:
            windows.setdefault(buffer.slide, []).append(buffer)
    body, moved = loop.body, [each for group in windows.values() for each in group]
    for slide, group in windows.items():
        rows = group[0].shape[slide.dimension]
        kept = index_constant(int(rows) - slide.step)
        body = _only_new_rows(
            body, group, slide, Binary(Op.MUL, Binary(Op.MIN, loop.var, ONE), kept)
        )
        passed = Binary(Op.MUL, loop.var, index_constant(slide.step))
        body = relocate(body, {e: _Wrapping(e, slide.dimension, passed) for e in group})
    return (
        block([replace(loop, body=redeclare(body, dict.fromkeys(moved)))], moved) if moved else loop
    )


class _Wrapping:
    """A move for `relocate`: one dimension is a ring, which has turned by `shift`."""

    def __init__(self, buffer: Buffer, dimension: int, shift: Expr | None = None) -> None:
        self._buffer, self._at, self._shift = buffer, dimension, shift

    def __call__(self, indices: tuple[Expr, ...]) -> Place:
        at, row = self._at, indices[self._at]
        row = row if self._shift is None else Binary(Op.ADD, row, self._shift)
        row = Binary(Op.FLOORMOD, row, self._buffer.shape[at])
        return self._buffer, (*indices[:at], row, *indices[at + 1 :])


def fold_storage(stmt: Stmt) -> Stmt:
    if not any(each.slide or each.kept_rows for each in declared_buffers(stmt)):
        return stmt
    stmt = map_bodies(stmt, fold_storage)
    if isinstance(stmt, For) and stmt.kind is LoopKind.SERIAL:
        return _slide(stmt)
    for old in stmt.buffers if isinstance(stmt, Block) else ():
        if old.kept_rows:
            ring = replace(old, shape=(index_constant(old.kept_rows), *old.shape[1:]), kept_rows=0)
            stmt = redeclare(relocate(stmt, {old: _Wrapping(ring, 0)}), {old: ring})
    return stmt
