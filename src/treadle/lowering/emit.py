"""Writing out the nests as statements."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import ceil_divide, divide, linear, maximum
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import (
    ONE,
    ZERO,
    Binary,
    Expr,
    Indexable,
    IntImm,
    Load,
    Op,
    Var,
    index_constant,
)
from treadle.ir.memory import LOCAL, Buffer
from treadle.ir.ops import conjuncts, const
from treadle.ir.stmt import For, Let, LoopKind, Prefetch, Stmt, Store, block, guarded
from treadle.ir.walk import load_rewriter, substitution
from treadle.lowering.bounds import Regions, is_inside
from treadle.lowering.nest import Loop, Nest
from treadle.lowering.passes.unroll import mark_short_loops
from treadle.schedule.plan import PrefetchRequest
from treadle.target import CACHE_LINE
from treadle.tensor.operation import Tensor

# Fetching more lines than this in one step would only evict what is in use.
_MOST_PREFETCHED_LINES = 4096
# The processor follows a stream by itself once it has started.
_LINES_OF_A_VARYING_WINDOW = 4

Guards = dict[int, list[Expr]]
Expansion = Callable[[Expr], Expr]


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


class Emitter:
    def __init__(self, regions: Regions, arguments: Mapping[Tensor, Buffer], facts: Facts) -> None:
        self._regions, self._facts = regions, facts
        self._buffers: dict[Indexable, Buffer] = dict(arguments.items())
        self._nest_of: dict[Indexable, Nest] = {}
        self._temporaries: dict[Nest, list[Buffer]] = defaultdict(list)
        for nest in regions.nests.values():
            for tensor in nest.unit.tensors:
                self._nest_of[tensor] = nest
                if tensor not in arguments:
                    self._buffers[tensor] = self._temporary(tensor, nest)
                    self._temporaries[nest].append(self._buffers[tensor])
        self._in_buffers = load_rewriter(lambda load: Load(*self._place(load.source, load.indices)))
        # The stages computed at each (host, level), in order.
        self._attached: dict[tuple[Nest | None, int], list[tuple[Nest, Stmt]]] = defaultdict(list)

    def _temporary(self, tensor: Tensor, nest: Nest) -> Buffer:
        plan, facts = nest.unit.plan, self._facts
        shape = [maximum(linear(each.extent, facts), Linear.of(0), facts) for each in nest.windows]
        return Buffer(
            tensor.name,
            tuple(size.expr() for size in shape),
            tensor.dtype,
            nest.unit.op.source,
            nest.scope,
            _strides(shape, plan.alignments, facts),
            plan.double_buffered,
        )

    def _place(self, tensor: Indexable, indices: Sequence[Expr]) -> tuple[Buffer, tuple[Expr, ...]]:
        """Where an element of a tensor is kept."""
        if tensor in self._nest_of:
            indices = [
                ZERO if window.extent is ONE else Binary(Op.SUB, at, self._in_buffers(window.start))
                for at, window in zip(indices, self._nest_of[tensor].windows, strict=True)
            ]
        return self._buffers[tensor], tuple(indices)

    def _lowered(self, nest: Nest, expr: Expr) -> Expr:
        return self._in_buffers(nest.expand(expr))

    def program(self) -> Stmt:
        for nest in reversed(self._regions.nests.values()):
            level = 0 if nest.unit.site is None else nest.unit.site.position + 1
            self._attached[nest.host, level].append((nest, self._stage(nest)))
        return self._after_producers(None, 0, [])

    def _after_producers(self, host: Nest | None, level: int, rest: list[Stmt]) -> Stmt:
        producers = self._attached.get((host, level), [])
        buffers = [buffer for nest, _ in producers for buffer in self._temporaries[nest]]
        return block([stmt for _, stmt in producers] + rest, buffers)

    def _stage(self, nest: Nest) -> Stmt:
        spatial, reducing = self._guards(nest)
        reduction, init_level = nest.reduction, nest.init_level
        stmt = self._update(nest)
        for level in reversed(range(len(nest.loops) + 1)):
            if reduction is not None and level == init_level:
                stmt = block([self._init(nest, spatial), guarded(reducing.pop(level, []), stmt)])
            stmt = self._after_producers(nest, level, [*self._prefetches(nest, level), stmt])
            stmt = guarded(spatial[level] + reducing[level], stmt)
            if level:
                stmt = self._loop(nest, nest.loops[level - 1], stmt)
        if nest.unit.whole and nest.unit.op.origin is not None and nest.domain_guards:
            # A cache that the caller receives is written in full, padding included.
            zeros = [const(0, tensor.dtype) for tensor in nest.unit.tensors]
            stmt = block([self._fill(nest, 0, zeros, []), stmt])
        return stmt

    def _guards(self, nest: Nest) -> tuple[Guards, Guards]:
        """The guards of the whole domain and of the update alone, by the level they stand at.

        Their levels come from their unsimplified forms, so each precedes the loads it protects.
        """
        levels = {loop.var: level for level, loop in enumerate(nest.loops, 1)}
        spatial: Guards = defaultdict(list)
        reducing: Guards = defaultdict(list)

        def place(guard: Expr, guards: Guards, least: int = 0) -> None:
            level = max([least, *(levels.get(var, 0) for var in guard.variables)])
            guards[level].append(self._in_buffers(guard))

        for axis, guard in nest.tail_guards():
            place(guard, reducing if axis.reduces else spatial)
        for guard in nest.domain_guards:
            place(nest.expand(guard), spatial)
        for part in [] if nest.reduction is None else conjuncts(nest.reduction.condition):
            if not part.has_loads:
                place(nest.expand(part), reducing, nest.init_level)
        return spatial, reducing

    def _loop(self, nest: Nest, loop: Loop, body: Stmt) -> Stmt:
        options = loop.options
        stmt = For(
            loop.var, self._in_buffers(loop.extent), body, options.kind, loop.thread, options.source
        )
        if loop.thread is not None and not loop.axis.reduces and not nest.scope.spans(loop.thread):
            # Each thread has a buffer of its own, and must fill all of it.
            stmt = replace(stmt, kind=LoopKind.SERIAL, thread=None)
        return mark_short_loops(stmt, options.unroll_steps) if options.unroll_steps else stmt

    def _elements(self, nest: Nest, expand: Expansion | None = None) -> list[Load]:
        offsets = [nest.offsets[axis] for axis in nest.unit.op.axis]
        indices = [self._in_buffers((expand or nest.expand)(each)) for each in offsets]
        return [Load(self._buffers[tensor], indices) for tensor in nest.unit.tensors]

    def _stores(self, nest: Nest, values: Sequence[Expr], expand: Expansion | None = None) -> Stmt:
        places = zip(nest.unit.tensors, self._elements(nest, expand), values, strict=True)
        return block(
            Store(self._buffers[tensor], at.indices, value) for tensor, at, value in places
        )

    def _update(self, nest: Nest) -> Stmt:
        reduction = nest.reduction
        if reduction is None:
            return self._stores(nest, [self._lowered(nest, each) for each in nest.body])
        terms = [self._lowered(nest, each) for each in reduction.source]
        results = reduction.combiner.combine(self._elements(nest), terms)
        if len(results) == 1:
            stmt = self._stores(nest, results)
        else:
            # Every new total is computed from the old ones before any is stored.
            names = [Var(f"{tensor.name}.next", tensor.dtype) for tensor in nest.unit.tensors]
            stmt = self._stores(nest, names)
            for var, result in reversed(list(zip(names, results, strict=True))):
                stmt = Let(var, result, stmt)
        loading = [part for part in conjuncts(reduction.condition) if part.has_loads]
        return guarded([self._lowered(nest, part) for part in loading], stmt)

    def _init(self, nest: Nest, spatial: Guards) -> Stmt:
        assert nest.reduction is not None
        values = nest.reduction.init or nest.reduction.combiner.identity
        if nest.mixes_axes:
            return self._fill(nest, nest.init_level, values, nest.domain_guards)
        stmt = self._stores(nest, [self._lowered(nest, each) for each in values])
        for level in range(len(nest.loops), nest.init_level, -1):
            if not nest.loops[level - 1].axis.reduces:
                stmt = self._loop(nest, nest.loops[level - 1], guarded(spatial[level], stmt))
        return stmt

    def _fill(self, nest: Nest, level: int, values: Sequence[Expr], domain: Sequence[Expr]) -> Stmt:
        """Store `values` to every element that the loops from `level` in reach, in plain loops."""
        inside = [loop.axis for loop in nest.loops[level:]]
        expand, loops = nest.running(inside)
        tails = [guard for axis, guard in nest.tail_guards(inside) if not axis.reduces]
        guards = [self._in_buffers(guard) for guard in (*tails, *map(expand, domain))]
        stmt = guarded(
            guards, self._stores(nest, [self._in_buffers(expand(v)) for v in values], expand)
        )
        for loop in reversed(loops):
            stmt = stmt if loop.axis.reduces else For(loop.var, loop.extent, stmt)
        return stmt

    def _prefetches(self, nest: Nest, level: int) -> Iterator[Stmt]:
        plan = nest.unit.plan
        for request in plan.prefetches:
            producer = self._nest_of.get(request.tensor)
            # A tensor that is computed nearby is already in the cache.
            is_far = request.tensor in self._buffers and (producer is None or producer.host is None)
            if is_far and plan.innermost_piece(request.axis) == level - 1:
                yield from self._prefetch(request, nest, level)

    def _prefetch(self, request: PrefetchRequest, nest: Nest, level: int) -> Iterator[Stmt]:
        reads = [
            read for read in self._regions.reads[request.tensor] if is_inside(read, nest, level)
        ]
        if not reads:
            return
        var, facts = nest.loops[level - 1].var, nest.facts_at(level)
        ahead = substitution({var: Binary(Op.ADD, var, request.offset)})
        reach = self._regions.reach(reads, nest, level, LOCAL)
        loops, indices = [], []
        for dimension, (low, high) in enumerate(reach):
            if low is None or high is None:
                return
            is_last = dimension == len(reach) - 1
            step = max(CACHE_LINE // request.tensor.dtype.bytes, 1) if is_last else 1
            line = Var(f"{request.tensor.name}.ahead{dimension}", INDEX)
            count = ceil_divide(linear((high - low + 1).expr(), facts), Linear.of(step), facts)
            extent = count.expr()
            if extent.has_loads or any(map(facts.depth, extent.variables)):
                extent = index_constant(min(facts.greatest(count), _LINES_OF_A_VARYING_WINDOW))
            loops.append((line, extent))
            indices.append(self._in_buffers(ahead((low + Linear.of(line) * step).expr())))
        lines = 1
        for _, extent in loops:
            lines *= extent.value if isinstance(extent, IntImm) else 1
        if lines <= _MOST_PREFETCHED_LINES:
            stmt: Stmt = Prefetch(*self._place(request.tensor, indices))
            for line, extent in reversed(loops):
                stmt = For(line, extent, stmt)
            yield stmt
