"""Assemble the loop nests of all stages into one statement, producers first."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from treadle.arith.facts import Facts
from treadle.arith.simplify import simplify
from treadle.ir.expr import Indexable, IntImm
from treadle.ir.memory import Buffer, Sharing, Thread
from treadle.ir.stmt import Block, Stmt, block
from treadle.lowering.bounds import Regions
from treadle.lowering.externs import lower_handwritten
from treadle.lowering.nest import Nest
from treadle.lowering.placement import enclosing
from treadle.lowering.stage_writer import Producers, StageWriter, after_producers
from treadle.lowering.storage import Storage
from treadle.lowering.views import BufferView
from treadle.tensor.extern import ExternOp
from treadle.tensor.operation import Tensor


def _kernel_of(nest: Nest) -> Nest:
    """The stage whose kernel `nest` runs in."""
    around = [each for each, _ in enclosing(nest, 0)]
    kernels = [each for each in around if each.scope.sharing is Sharing.GRID]
    return next((each for each in kernels if each.stage.is_persistent), [*kernels, around[-1]][0])


class Emitter:
    def __init__(
        self, regions: Regions, storage: Storage, whole: Mapping[Tensor, Buffer], facts: Facts
    ) -> None:
        """`whole` has the tensors that are kept in full, as hand-written code needs them."""
        self._whole = whole
        self._regions, self._storage, self._facts = regions, storage, facts
        # The stages computed at each (host, level), in order.
        self._attached: Producers = defaultdict(list)
        # For each kernel, its block and thread axes, and a lower bound of the extent of each.
        self._blocks: dict[Nest, dict[Thread, int]] = defaultdict(dict)
        for nest in regions.nests.values():
            for level, loop in enumerate(nest.loops):
                if (axis := loop.options.launched) is not None:
                    extent = simplify(loop.extent, nest.facts_at(level))
                    lengths = self._blocks[_kernel_of(nest)]
                    length = extent.value if isinstance(extent, IntImm) else 1
                    lengths[axis] = max(lengths.get(axis, 1), length)

    def program(self, temporaries: Sequence[Buffer]) -> Stmt:
        """`temporaries` are declared along with those of the stages at the root."""
        for nest in reversed(self._regions.nests.values()):
            self._attached[nest.host, nest.placement.level].append((nest, self._statement(nest)))
        body = after_producers(self._attached[None, 0], [], self._storage)
        if isinstance(body, Block):
            return block(body.stmts, [*body.buffers, *temporaries])
        return block([body], temporaries)

    def _statement(self, nest: Nest) -> Stmt:
        op = nest.stage.declared
        if not isinstance(op, ExternOp):
            lengths = self._blocks[_kernel_of(nest)] if self._blocks else {}
            writer = StageWriter(nest, self._regions, self._storage, self._attached, lengths)
            return writer.statement()
        views: dict[Indexable, BufferView] = {}
        names = [*op.input_placeholders, *op.output_placeholders]
        for name, tensor in zip(names, [*op.inputs, *op.outputs], strict=True):
            views[name] = views[tensor] = BufferView.whole(self._whole[tensor], tensor.op is op)
        return lower_handwritten(op.body, views, self._facts, op.name, op.source)
