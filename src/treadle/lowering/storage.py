"""Allocate a buffer for each stage's region, and map tensor indices to buffer indices."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from treadle.arith.facts import Facts, inequalities
from treadle.arith.indexing import to_index
from treadle.arith.linear import Linear
from treadle.arith.simplify import ceil_divide, divide, linear, maximum
from treadle.ir.expr import ONE, ZERO, Binary, Expr, Indexable, IntImm, Load, Op, Var
from treadle.ir.memory import Buffer, Region, Sharing, Thread
from treadle.ir.walk import Place, load_rewriter, loads, substitution
from treadle.lowering.nest import Loop, Nest
from treadle.lowering.placement import thread_loops
from treadle.lowering.windows import slide_of
from treadle.tensor.operation import ComputeOp, Tensor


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


def at_least_empty(extent: Expr, facts: Facts) -> Linear:
    return maximum(linear(extent, facts), Linear.of(0), facts)


def _copied(op: ComputeOp) -> str | None:
    """The name of the tensor that a cache holds, which is the one that the user's formula reads."""
    match op.body:
        case [Load(source)] if op.name.startswith(f"{source.name}."):
            return source.name.partition(".")[0]
    return None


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
        # For a bound loop, the other loops along its axis whose variables some region starts at.
        self.aliases: dict[Loop, dict[Var, Expr]] = defaultdict(dict)
        for nest in nests:
            for twin, owner in nest.placement.twins.items():
                self.aliases[twin] |= {} if twin is owner else {owner.var: twin.var}
            if (home := nest.stage.home) is not None:
                self.buffers |= zip(
                    nest.stage.tensors, [arguments[e] for e in home.results], strict=True
                )
                continue
            for tensor in nest.stage.tensors:
                self.nest_of[tensor] = nest
                if tensor in arguments and not nest.stage.written_through:
                    continue
                self.buffers[tensor] = self._temporary(tensor, nest)
                self.temporaries[nest].append(self.buffers[tensor])
                if tensor in arguments:
                    self.deliveries[self.buffers[tensor]] = arguments[tensor]
        self.in_buffers = load_rewriter(lambda load: Load(*self.place(load.source, load.indices)))
        for nest, buffers in self.temporaries.items():
            slide = slide_of(nest)
            for buffer in buffers:
                buffer.region, buffer.slide = self._region(buffer, nest), slide

    def _region(self, buffer: Buffer, nest: Nest) -> Region | None:
        op = nest.stage.op
        shape = tuple(at_least_empty(to_index(size), self._facts).expr() for size in op.shape)
        starts = tuple(self.in_buffers(span.start) for span in nest.windows)
        is_whole = all(a is b for a, b in zip(shape, buffer.shape, strict=True))
        if is_whole and all(start is ZERO for start in starts):
            return None
        aliases: dict[Var, list[Var]] = defaultdict(list)
        for twin, owner in nest.placement.twins.items():
            aliases[owner.var].append(twin.var)
        return Region(_copied(op) or buffer.name, shape, starts, aliases)

    @property
    def common_axes(self) -> dict[Indexable, frozenset[Thread | Var]]:
        """For each attached temporary, the axes whose guards it does not inherit."""
        return {
            buffer: nest.placement.active_along | self._common_virtual_threads(nest)
            for nest, buffers in self.temporaries.items()
            for buffer in buffers
            if nest.host is not None
        }

    def _common_virtual_threads(self, nest: Nest) -> set[Var]:
        """The virtual threads that can share one copy of a stage that reads nothing private."""
        sources = [self.buffers.get(load.source) for load in loads(nest.body)]
        if any(each is None or each.scope.sharing < Sharing.BLOCK for each in sources):
            return set()
        clips = [end.expr() for w in nest.windows for e in w.clips for end in (e.low, e.high)]
        used = {
            var for expr in (*clips, *(w.start for w in nest.windows)) for var in expr.variables
        }
        around = thread_loops(nest.host, nest.placement.level)
        return {loop.var for loop in around if loop.thread is Thread.VIRTUAL} - used

    def limits(self, element: Load) -> list[Linear]:
        """Forms of which one is negative where an element of a temporary is not computed."""
        for nest, buffers in self.temporaries.items():
            if element.source in buffers:
                offsets = [nest.offsets[axis] for axis in nest.stage.op.axis]
                here = substitution(dict(zip(offsets, element.indices, strict=True)))
                ends = [
                    Binary(Op.LT, at, w.extent) for at, w in zip(offsets, nest.windows, strict=True)
                ]
                guards = [self.in_buffers(here(guard)) for guard in (*nest.domain_guards, *ends)]
                return [form for guard in guards for form in inequalities(guard)]
        return []

    def _temporary(self, tensor: Tensor, nest: Nest) -> Buffer:
        plan, facts = nest.stage.plan, self._facts
        shape = [at_least_empty(each.extent, facts) for each in nest.windows]
        if nest.scope.holds_fragments and (tensorized := nest.tensorization) is not None:
            # A fragment that is only partly used is stored whole.
            tile = tensorized[1].intrinsic.op.shape
            for at in range(1, min(len(tile), len(shape)) + 1):
                if isinstance(size := tile[-at], IntImm):
                    shape[-at] = ceil_divide(shape[-at], Linear.of(size.value), facts) * size.value
        return Buffer(
            tensor.name,
            tuple(size.expr() for size in shape),
            tensor.dtype,
            nest.stage.op.source,
            nest.scope,
            _strides(shape, plan.alignments, self._facts),
            plan.double_buffered,
            has_fixed_writers=not nest.stage.is_tensorized,
        )

    def place(self, tensor: Indexable, indices: Sequence[Expr]) -> Place:
        """Where an element of a tensor is kept."""
        if tensor in self.nest_of:
            indices = [
                ZERO if span.extent is ONE else Binary(Op.SUB, at, self.in_buffers(span.start))
                for at, span in zip(indices, self.nest_of[tensor].windows, strict=True)
            ]
        return self.buffers[tensor], tuple(indices)
