"""Which of a kernel's shared buffers can use the same bytes, since a barrier lies between them."""

from collections.abc import Mapping, Sequence

from treadle.ir.memory import Buffer
from treadle.ir.stmt import Barrier, Block, For, Stmt, While
from treadle.ir.walk import bodies, declared_buffers, used_buffers


class Lifetimes:
    def __init__(self, body: Stmt) -> None:
        self._body, self._uses = body, dict[Stmt, set[Buffer]]()

    def _used(self, stmt: Stmt) -> set[Buffer]:
        if stmt not in self._uses:
            self._uses[stmt] = set(used_buffers(stmt))
        return self._uses[stmt]

    def are_apart(self, a: Buffer, b: Buffer) -> bool:
        return self._apart(self._body, {a, b}, False)

    def _apart(self, stmt: Stmt, pair: set[Buffer], repeats: bool) -> bool:
        """`repeats` says that a loop around `stmt` may run it again."""
        parts = _in_sequence(stmt) if isinstance(stmt, Block) else list(bodies(stmt))
        using = [each for each in parts if not pair.isdisjoint(self._used(each))]
        if isinstance(stmt, For | While):
            # A buffer from outside the loop may carry values from one iteration to the next.
            return pair <= declared_buffers(stmt) and self._apart(stmt.body, pair, True)
        if not isinstance(stmt, Block) or len(using) == 1:
            return bool(using) and all(
                pair <= self._used(each) and self._apart(each, pair, repeats) for each in using
            )
        first, second = sorted(
            [at for at, each in enumerate(parts) if buffer in self._used(each)] for buffer in pair
        )
        if not first:
            return False
        barriers = [at for at, each in enumerate(parts) if isinstance(each, Barrier)]
        wraps = not repeats or any(not first[0] < at < second[-1] for at in barriers)
        return wraps and any(first[-1] < at < second[0] for at in barriers)


def _in_sequence(stmt: Stmt) -> list[Stmt]:
    if not isinstance(stmt, Block):
        return [stmt]
    return [part for each in stmt.stmts for part in _in_sequence(each)]


def packed_offsets(body: Stmt, buffers: Sequence[Buffer], sizes: Mapping[Buffer, int]) -> list[int]:
    """Each buffer goes to the lowest offset that is free while it lives."""
    lifetimes, offsets = Lifetimes(body), dict[Buffer, int]()
    for buffer in sorted(buffers, key=lambda each: -sizes[each]):
        offset = 0
        for start, other in sorted(((at, e) for e, at in offsets.items()), key=lambda e: e[0]):
            if start < offset + sizes[buffer] and not lifetimes.are_apart(buffer, other):
                offset = max(offset, start + sizes[other])
        offsets[buffer] = offset
    return [offsets[each] for each in buffers]
