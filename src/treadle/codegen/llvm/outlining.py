"""Decides what to outline: long blocks and deep loop nests become functions of their own.

Several of LLVM's passes take quadratic time, or worse, in the length of a function or the depth of
its loops.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from treadle.codegen.llvm.frame import fits_on_stack
from treadle.ir.expr import Address, Indexable
from treadle.ir.memory import Buffer
from treadle.ir.stmt import Block, For, Stmt, block
from treadle.ir.walk import all_expressions, bodies, post_order, used_buffers
from treadle.passes.unroll import own_size

# In operations. A register tile is shorter than this, so it stays in its registers.
_LONGEST_BLOCK = 4096
_PIECE = 1024
_DEEPEST_NEST = 12


def mentioned_buffers(stmt: Stmt) -> list[Buffer]:
    """The buffers that `stmt` accesses, and those whose address it checks."""
    checked: list[Indexable] = [
        node.source for node in post_order(all_expressions(stmt)) if isinstance(node, Address)
    ]
    named = dict.fromkeys([*used_buffers(stmt), *checked])
    return [each for each in named if isinstance(each, Buffer)]


def lifetimes(
    stmts: Sequence[Stmt], buffers: Collection[Buffer]
) -> Iterator[tuple[Stmt, list[Buffer], list[Buffer]]]:
    """Each statement, with those of `buffers` that it is the first to use, and the last to use."""
    own = set(buffers)
    uses = [[each for each in mentioned_buffers(x) if each in own] if own else [] for x in stmts]
    last = {buffer: position for position, used in enumerate(uses) for buffer in used}
    for position, (stmt, used) in enumerate(zip(stmts, uses, strict=True)):
        yield stmt, [x for x in used if x in own], [x for x in used if last[x] == position]
        own.difference_update(used)


class Outliner:
    def __init__(self) -> None:
        self._sizes: dict[Stmt, int] = {}
        self._depths: dict[Stmt, int] = {}

    def _depth(self, stmt: Stmt) -> int:
        """How many loops nest in `stmt`."""
        if stmt not in self._depths:
            inner = max([self._depth(each) for each in bodies(stmt)], default=0)
            self._depths[stmt] = inner + isinstance(stmt, For)
        return self._depths[stmt]

    def is_too_deep(self, loop: For) -> bool:
        """Whether its body should be outlined, counting from the innermost loops."""
        depth = self._depth(loop.body)
        return depth > 0 and depth % _DEEPEST_NEST == 0

    def _size(self, stmt: Stmt) -> int:
        if stmt not in self._sizes:
            self._sizes[stmt] = own_size(stmt) + sum([self._size(each) for each in bodies(stmt)])
        return self._sizes[stmt]

    def pieces(self, whole: Block) -> Block | None:
        """The block with one statement for each piece to outline, or None if it is short enough."""
        sizes = [self._size(each) for each in whole.stmts]
        # Nothing is gained by separating one long statement from a few short ones.
        if sum(sizes) - max(sizes, default=0) <= _LONGEST_BLOCK:
            return None
        runs: list[list[Stmt]] = []
        room = 0
        for stmt, size in zip(whole.stmts, sizes, strict=True):
            if size > room:
                runs.append([])
                room = _PIECE
            runs[-1].append(stmt)
            room -= size
        # A small temporary that only one piece uses moves to the stack of that piece.
        small = {each for each in whole.buffers if fits_on_stack(each)}
        uses = [[each for each in mentioned_buffers(block(run)) if each in small] for run in runs]
        users = Counter(each for used in uses for each in used)
        pieces = [
            block(run, [each for each in used if users[each] == 1])
            for run, used in zip(runs, uses, strict=True)
        ]
        return Block(tuple(pieces), tuple(each for each in whole.buffers if users[each] != 1))
