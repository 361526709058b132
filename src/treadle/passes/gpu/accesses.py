"""Work out which thread makes an access, as a block-cyclic layout of the buffer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import divide, linear
from treadle.ir.expr import Expr, IntImm, Var
from treadle.ir.memory import Buffer
from treadle.passes.flatten import flat_offset


@dataclass(frozen=True, order=True)
class CyclicLayout:
    """Elements distributed cyclically over `threads`, `run` at a time, along one dimension.

    Dimension -1 stands for the flat offset, without padding.
    """

    dimension: int
    run: int
    threads: int

    def split(self, buffer: Buffer, indices: Sequence[Expr], facts: Facts) -> tuple[Linear, Linear]:
        """The thread that an element goes to, and its place among those of that thread."""
        position = _coordinate(buffer, indices, self.dimension, facts)
        runs, within_run = divide(position, Linear.of(self.run), facts)
        cycle, thread = divide(runs, Linear.of(self.threads), facts)
        return thread, cycle * self.run + within_run


def _coordinate(buffer: Buffer, indices: Sequence[Expr], dimension: int, facts: Facts) -> Linear:
    if dimension >= 0:
        return linear(indices[dimension], facts)
    return linear(flat_offset(replace(buffer, strides=None), indices, facts), facts)


def may_overrun(buffer: Buffer, indices: Sequence[Expr], facts: Facts) -> bool:
    """Hand-written code may index past the end of a row, into the next."""
    if not buffer.shape or not isinstance(buffer.shape[-1], IntImm):
        return False
    return not facts.proves(Linear.of(buffer.shape[-1]) - 1 - Linear.of(indices[-1]))


def cyclic_layouts(
    buffer: Buffer, indices: Sequence[Expr], thread: Var, facts: Facts
) -> set[CyclicLayout]:
    """The layouts under which this access touches only elements that `thread` owns."""
    found, count = set(), facts.greatest(Linear.of(thread)) + 1
    is_flat = (
        len(indices) != len(buffer.shape)
        or len(indices) <= 1
        or may_overrun(buffer, indices, facts)
    )
    for dimension in range(-1, 0 if is_flat else len(indices)):
        run = _coordinate(buffer, indices, dimension, facts).terms.get(thread, 0)
        layout = CyclicLayout(dimension, run, count)
        if run > 0 and layout.split(buffer, indices, facts)[0].expr() is thread:
            found.add(layout)
    return found
