"""Generate the prefetch statements for `stage.prefetch`."""

import math
from collections.abc import Iterator

from treadle.arith.linear import Linear
from treadle.arith.simplify import ceil_divide, linear
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Binary, IntImm, Op, Var, index_constant
from treadle.ir.memory import LOCAL
from treadle.ir.stmt import For, Prefetch, Stmt
from treadle.ir.walk import substitution
from treadle.lowering.bounds import Regions
from treadle.lowering.nest import Nest, Placement
from treadle.lowering.placement import is_inside
from treadle.lowering.storage import Storage
from treadle.schedule.plan import PrefetchRequest
from treadle.target.cpu import CACHE_LINE

# Fetching more lines than this in one iteration would only evict what is in use.
_MOST_PREFETCHED_LINES = 4096
# The hardware prefetcher follows a stream by itself once it has started.
_LINES_OF_A_VARYING_REGION = 4


def prefetches_at(nest: Nest, level: int, regions: Regions, storage: Storage) -> Iterator[Stmt]:
    plan = nest.stage.plan
    for request in plan.prefetches:
        producer = storage.nest_of.get(request.tensor)
        # A tensor that is computed nearby is already in the cache.
        is_far = request.tensor in storage.buffers and (producer is None or producer.host is None)
        if is_far and plan.innermost_piece(request.axis) == level - 1:
            yield from _prefetch(request, nest, level, regions, storage)


def _prefetch(
    request: PrefetchRequest, nest: Nest, level: int, regions: Regions, storage: Storage
) -> Iterator[Stmt]:
    reads = [read for read in regions.reads[request.tensor] if is_inside(read, nest, level)]
    if not reads:
        return
    var, facts = nest.loops[level - 1].var, nest.facts_at(level)
    ahead = substitution({var: Binary(Op.ADD, var, request.offset)})
    reach = regions.reach(reads, Placement(nest, level, LOCAL, facts))
    loops, indices = [], []
    for dimension, (low, high) in enumerate(reach):
        if low is None or high is None:
            return
        is_last = dimension == len(reach) - 1
        stride = max(CACHE_LINE // request.tensor.dtype.bytes, 1) if is_last else 1
        line = Var(f"{request.tensor.name}.ahead{dimension}", INDEX)
        count = ceil_divide(linear((high - low + 1).expr(), facts), Linear.of(stride), facts)
        extent = count.expr()
        if extent.has_loads or any(map(facts.depth, extent.variables)):
            extent = index_constant(min(facts.greatest(count), _LINES_OF_A_VARYING_REGION))
        loops.append((line, extent))
        indices.append(storage.in_buffers(ahead((low + Linear.of(line) * stride).expr())))
    lines = math.prod(extent.value for _, extent in loops if isinstance(extent, IntImm))
    if lines <= _MOST_PREFETCHED_LINES:
        stmt: Stmt = Prefetch(*storage.place(request.tensor, indices))
        for line, extent in reversed(loops):
            stmt = For(line, extent, stmt)
        yield stmt
