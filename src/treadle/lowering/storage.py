"""The buffer that holds each tensor, and where its elements lie there."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import divide, linear, maximum
from treadle.ir.expr import ONE, ZERO, Binary, Expr, Indexable, Load, Op
from treadle.ir.memory import Buffer
from treadle.ir.walk import Place, load_rewriter
from treadle.lowering.nest import Nest
from treadle.tensor.operation import Tensor


def _strides(
    shape: Sequence[Linear], alignments: Mapping[int, tuple[int, int]], facts: Facts
) -> tuple[Expr, ...] | None:
    if not alignments:
        return None
    strides, stride = [], Linear.of(1)
    for dimension in reversed(range(len(shape))):
        if dimension in alignments:
            factor, offset = alignments[dimension]
            stride += divide(-stride + offset, Linear.of(factor), facts)[1]
        strides.append(stride.expr())
        stride *= shape[dimension]
    return tuple(reversed(strides))


class Storage:
    def __init__(
        self, nests: Iterable[Nest], arguments: Mapping[Tensor, Buffer], facts: Facts
    ) -> None:
        self._facts = facts
        self.buffers: dict[Indexable, Buffer] = dict(arguments.items())
        self.nest_of: dict[Indexable, Nest] = {}
        self.temporaries: dict[Nest, list[Buffer]] = defaultdict(list)
        # The arguments that a temporary is written through to.
        self.deliveries: dict[Buffer, Buffer] = {}
        for nest in nests:
            for tensor in nest.unit.tensors:
                self.nest_of[tensor] = nest
                if tensor in arguments and not nest.unit.written_through:
                    continue
                self.buffers[tensor] = self._temporary(tensor, nest)
                self.temporaries[nest].append(self.buffers[tensor])
                if tensor in arguments:
                    self.deliveries[self.buffers[tensor]] = arguments[tensor]
        self.in_buffers = load_rewriter(lambda load: Load(*self.place(load.source, load.indices)))

    def size(self, extent: Expr) -> Linear:
        return maximum(linear(extent, self._facts), Linear.of(0), self._facts)

    def _temporary(self, tensor: Tensor, nest: Nest) -> Buffer:
        plan, shape = nest.unit.plan, [self.size(each.extent) for each in nest.windows]
        return Buffer(
            tensor.name,
            tuple(size.expr() for size in shape),
            tensor.dtype,
            nest.unit.op.source,
            nest.scope,
            _strides(shape, plan.alignments, self._facts),
            plan.double_buffered,
        )

    def place(self, tensor: Indexable, indices: Sequence[Expr]) -> Place:
        """Where an element of a tensor is kept."""
        if tensor in self.nest_of:
            indices = [
                ZERO if window.extent is ONE else Binary(Op.SUB, at, self.in_buffers(window.start))
                for at, window in zip(indices, self.nest_of[tensor].windows, strict=True)
            ]
        return self.buffers[tensor], tuple(indices)
