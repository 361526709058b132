"""Generate the statement for one stage: its loops, guards, reduction and attached producers."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import ceil_divide, linear, simplify
from treadle.errors import ScheduleError
from treadle.ir.dtypes import FLOAT32, INDEX, DType
from treadle.ir.expr import Binary, Expr, Load, Op, Var, index_constant
from treadle.ir.memory import GLOBAL, LOCAL, Buffer, Sharing, Thread
from treadle.ir.ops import conjuncts, const
from treadle.ir.stmt import (
    NOTHING,
    AllReduce,
    Barrier,
    For,
    If,
    LoopKind,
    OnDevice,
    Stmt,
    Store,
    block,
)
from treadle.ir.walk import substitute_in
from treadle.lowering.accumulators import Accumulators, Precision, assign
from treadle.lowering.atomics import AtomicUpdate
from treadle.lowering.bounds import Regions
from treadle.lowering.lanes import Lanes, Runs
from treadle.lowering.nest import Loop, Nest
from treadle.lowering.placement import thread_loops
from treadle.lowering.prefetches import prefetches_at
from treadle.lowering.scatters import solver_of
from treadle.lowering.storage import Storage, at_least_empty
from treadle.lowering.store_predicates import on_one_thread, storing_thread
from treadle.lowering.tensorize.calls import TileCalls
from treadle.lowering.tensorize.tile import Tile
from treadle.passes.reasons import Reason, under
from treadle.passes.remarks import Topic, remark
from treadle.passes.unroll import mark_short_loops
from treadle.schedule.relations import offsets_from_leaves
from treadle.tensor.axis import AxisKind

Guards = dict[int, list[If]]
Expansion = Callable[[Expr], Expr]
Producers = dict[tuple[Nest | None, int], list[tuple[Nest, Stmt]]]

_TAIL = "the split of {} can run past its end"
_EDGE = "its region can cross {}"
# Adding no more terms than this one by one is about as accurate as adding them in pairs.
_FEW_TERMS = 64
# A longer sum is taken in runs: partial sums of at most this many terms.
_RUN = 32
# The same for each lane of a vectorized reduction, whose lanes cost more to combine.
_LANE_RUN = 128
# Cutting a loop into shorter pieces than this saves too few additions to pay.
_LEAST_CUT = 4


def after_producers(producers: list[tuple[Nest, Stmt]], rest: list[Stmt], storage: Storage) -> Stmt:
    buffers = [buffer for nest, _ in producers for buffer in storage.temporaries[nest]]
    return block([stmt for _, stmt in producers] + rest, buffers)


def _max_extent(extent: Expr) -> int:
    """An upper bound of `extent` that is the same wherever the stage is computed."""
    facts = Facts()
    return facts.greatest(linear(extent, facts))


def _buffers_of(places: Sequence[Load]) -> list[Buffer]:
    return [each.source for each in places if isinstance(each.source, Buffer)]


class StageWriter:
    def __init__(
        self,
        nest: Nest,
        regions: Regions,
        storage: Storage,
        attached: Producers,
        lengths: dict[Thread, int],
    ) -> None:
        self._nest, self._regions, self._storage, self._attached = nest, regions, storage, attached
        self._in_buffers = storage.in_buffers
        self._solver = solver_of(nest, attached, self._in_buffers)
        # The loops that are run, and the formula in terms of them.
        self._depth = self._solver.depth if self._solver else len(nest.loops)
        self._expand = self._solver.expand if self._solver else nest.expand
        self._spatial, self._reducing = self._guards()
        self._across = nest.launched(reduces=True)
        self._storing_thread = storing_thread(nest, lengths)
        busy = nest.launched(reduces=False) | self._across
        self._calls = self._tile_calls()
        in_one_kernel = nest.host is not None and nest.host.stage.is_persistent
        # Whether it is the init or the update of a scan that runs as one kernel.
        self._in_scan = in_one_kernel and bool(nest.stage.home)
        self._is_kernel = nest.scope.sharing is Sharing.GRID and bool(busy) and not self._in_scan
        busy |= self._calls.threads if self._calls else set()
        # Along these axes, every thread would write the same elements.
        self._idle = [axis for axis in lengths if nest.scope.spans(axis) and axis not in busy]
        for axis in self._idle:
            remark(Topic.IDLE, (nest.stage, axis))
        self._init_level = nest.init_level
        if self._calls is not None and not self._calls.is_one_call:
            self._init_level = min(nest.init_level, self._calls.level)
        # A producer in global memory is a kernel of its own, so the host runs the loops around it.
        self._host_loops = max(
            [
                level
                for level in range(len(nest.loops) + 1)
                for producer, _ in attached.get((nest, level), ())
                if producer.scope.sharing is Sharing.GRID and not nest.stage.is_persistent
            ],
            default=None,
        )
        self._runs: dict[int, Load] = {}
        self._lanes: Lanes | Runs | None = None
        self._run_level, self._run_length = -1, 0
        self._atomic: AtomicUpdate | None = None
        if nest.stage.is_atomic:
            self._atomic = AtomicUpdate(nest, self._is_kernel, self._elements, self._in_buffers)
        elif (declared := nest.stage.op.reduction) is not None:
            self._accumulators = Accumulators(declared, self._precision(on_gpu=bool(lengths)))
            self._running, self._at_ends = self._allocate_accumulators()
            if self._accumulators.long_sums or nest.lane_loop:
                self._allocate_runs()
            elif (level := self._level_of_runs()) is not None and not lengths:
                self._run_level, self._lanes = level, Runs(nest, level, self._accumulators)
                self._runs = dict(enumerate(self._lanes.places))

    def _level_of_runs(self) -> int | None:
        """How many loops enclose the innermost one that `reduce_apart` named."""
        levels = [at for at, loop in enumerate(self._nest.loops) if loop.options.is_run]
        return levels[-1] if levels and not self._sweeps and self._calls is None else None

    def _allocate_runs(self) -> None:
        """The accumulators of a part of the terms: of a run of a long sum, or of each lane."""
        nest, accumulators = self._nest, self._accumulators
        is_long = bool(accumulators.long_sums)
        self._run_level, self._run_length = self._run_place() if is_long else (nest.init_level, 0)
        if nest.lane_loop is not None:
            self._lanes = Lanes(nest, self._run_level, accumulators)
            self._runs = dict(enumerate(self._lanes.places))
            return
        for at in accumulators.long_sums:
            tensor = nest.stage.tensors[at]
            dtype = FLOAT32.with_lanes(tensor.dtype.lanes)
            self._runs[at] = self._private(f"{tensor.name}.run", dtype)

    def statement(self) -> Stmt:
        nest, stmt = self._nest, self._update()
        for level in reversed(range(self._depth + 1)):
            if level == self._run_level:
                stmt = self._in_runs(stmt, self._run_length)
            stmt = self._solver.at(level, stmt) if self._solver else stmt
            calls = self._calls if self._calls and self._calls.level == level else None
            if calls is not None and not calls.is_one_call:
                stmt = calls.update(stmt)
            if nest.reduction is not None and level == self._init_level and not self._atomic:
                stmt = self._reduction(under(self._reducing.pop(level, []), stmt))
            if calls is not None and calls.is_one_call:
                stmt = calls.whole(stmt)
                if nest.stage.written_through:
                    delivery = self._sweep(level, self._delivery)
                    stmt = block([stmt, calls.on_one_thread(delivery)])
            stmt = block([*prefetches_at(nest, level, self._regions, self._storage), stmt])
            if level == self._host_loops:
                stmt = self._launched(stmt)
            stmt = after_producers(self._attached.get((nest, level), []), [stmt], self._storage)
            stmt = under(self._spatial[level] + self._reducing[level], stmt)
            if level:
                stmt = self._loop(nest.loops[level - 1], stmt)
                if isinstance(stmt, For) and self._holds_row_blocks(level):
                    stmt = replace(stmt, is_padded=True)
        if self._host_loops is None:
            stmt = self._launched(stmt)
        stmt = self._atomic.around(stmt) if self._atomic else stmt
        if nest.stage.whole and nest.stage.op.origin is not None and nest.domain_guards:
            # A cache that the caller receives is written in full, padding included.
            zeros = [const(0, tensor.dtype) for tensor in nest.stage.tensors]
            stmt = block(
                [self._launched(self._sweep(0, self._setting(zeros), clipped=False)), stmt]
            )
        for loop in reversed(nest.placement.owners):
            extent = simplify(loop.extent, nest.placement.facts)
            stmt = self._with_aliases(loop, stmt)
            stmt = For(loop.var, extent, stmt, loop.options.kind, loop.thread, loop.options.source)
        return stmt

    def _holds_row_blocks(self, level: int) -> bool:
        attached = self._attached.get((self._nest, level), ())
        is_copy = bool(self._nest.stage.plan.whole_dimensions)
        return not is_copy and any(each.stage.plan.reads_whole for each, _ in attached)

    def _launched(self, stmt: Stmt) -> Stmt:
        """`stmt` with one writer for each element, as a kernel if the stage is one."""
        nest = self._nest
        if nest.stage.is_persistent:
            return OnDevice(nest.stage.name, nest.stage.op.source, stmt, is_persistent=True)
        if self._in_scan:
            reason = Reason(
                f"later time steps of the scan read what {nest.stage.name} wrote", nest.stage
            )
            return block([on_one_thread(stmt, self._idle, self._storing_thread), Barrier(reason)])
        if stmt is NOTHING or (nest.scope.sharing is Sharing.GRID and not self._is_kernel):
            return stmt
        stmt = on_one_thread(stmt, self._idle, self._storing_thread)
        return OnDevice(nest.stage.name, nest.stage.op.source, stmt) if self._is_kernel else stmt

    def _lowered(self, expr: Expr) -> Expr:
        return self._in_buffers(self._expand(expr))

    def _guards(self) -> tuple[Guards, Guards]:
        """The spatial guards and the reduction guards, by the loop level at which they go.

        Their levels come from their unsimplified forms, so each precedes the loads it guards.
        """
        nest = self._nest
        levels = {loop.var: level for level, loop in enumerate(nest.loops, 1)}
        spatial: Guards = defaultdict(list)
        reducing: Guards = defaultdict(list)

        def place(guard: Expr, why: str, guards: Guards, least: int = 0) -> None:
            level = max([least, *(levels.get(var, 0) for var in guard.variables)])
            # The solver has the guards of the loops that it replaces.
            if level <= self._depth:
                guards[level].append(self._guard(guard, why))

        for axis, guard in nest.tail_guards():
            place(guard, _TAIL.format(axis.name), reducing if axis.reduces else spatial)
        for guard, edge in nest.edges:
            place(nest.expand(guard), _EDGE.format(edge), spatial)
        for part in (
            [] if nest.reduction is None or self._solver else conjuncts(nest.reduction.condition)
        ):
            if not part.has_loads:
                place(nest.expand(part), self._selection, reducing, nest.init_level)
        return spatial, reducing

    def _guard(self, condition: Expr, why: str) -> If:
        return If(self._in_buffers(condition), NOTHING, reason=Reason(why, self._nest.stage))

    @property
    def _selection(self) -> str:
        """Why the update has a condition. rfactor adds the guards of the splits to it."""
        is_declared = self._nest.stage.op.origin is None
        return "it is the reduction's where=" if is_declared else "the reduction has no term here"

    def _with_aliases(self, loop: Loop, body: Stmt) -> Stmt:
        """`body` with `loop` substituted for the other loops on the same thread axis."""
        aliases = self._storage.aliases.get(loop)
        return substitute_in(body, aliases) if aliases else body

    def _loop(self, loop: Loop, body: Stmt) -> Stmt:
        options, body = loop.options, self._with_aliases(loop, body)
        stmt = For(
            loop.var, self._in_buffers(loop.extent), body, options.kind, loop.thread, options.source
        )
        return mark_short_loops(stmt, options.unroll_steps) if options.unroll_steps else stmt

    def _elements(self, expand: Expansion) -> list[Load]:
        stage = self._nest.stage
        offsets = [expand(self._nest.offsets[axis]) for axis in stage.op.axis]
        if stage.home is not None:
            pairs = zip(self._nest.windows, offsets, strict=True)
            offsets = [Binary(Op.ADD, span.start, offset) for span, offset in pairs]
        indices = list(map(self._in_buffers, offsets))
        return [Load(self._storage.buffers[tensor], indices) for tensor in stage.tensors]

    def _setting(
        self, values: Sequence[Expr], places: Sequence[Load] = ()
    ) -> Callable[[Expansion], Stmt]:
        """Store parts of the formula to `places`, or else to the stage's elements."""
        return lambda expand: assign(
            places or self._elements(expand), [self._in_buffers(expand(value)) for value in values]
        )

    def _store_results(self, expand: Expansion) -> Stmt:
        return assign(self._elements(expand), self._accumulators.results(self._at_ends))

    def _delivery(self, expand: Expansion) -> Stmt:
        """Copy a finished element to the caller, if the stage is written through."""
        stores = []
        for element in self._elements(expand):
            if isinstance(element.source, Buffer) and element.source in self._storage.deliveries:
                starts = [self._in_buffers(span.start) for span in self._nest.windows]
                pairs = zip(starts, element.indices, strict=True)
                indices = tuple(Binary(Op.ADD, start, offset) for start, offset in pairs)
                stores.append(Store(self._storage.deliveries[element.source], indices, element))
        return block(stores)

    def _update(self) -> Stmt:
        nest, reduction = self._nest, self._nest.reduction
        if not nest.stage.tensors:
            return NOTHING
        if reduction is None:
            return block([self._setting(nest.body)(nest.expand), self._delivery(nest.expand)])
        terms = [self._lowered(each) for each in reduction.source]
        if self._atomic:
            return self._atomic.update(self._expand, terms[0])
        accumulators = (self._running or self._elements(self._expand))[: len(terms)]
        stmt = self._accumulators.update(
            [self._runs.get(at, e) for at, e in enumerate(accumulators)], terms
        )
        if self._solver:
            return stmt
        loading = [part for part in conjuncts(reduction.condition) if part.has_loads]
        return under([self._guard(nest.expand(part), self._selection) for part in loading], stmt)

    def _reduction(self, updates: Stmt) -> Stmt:
        """The loops of a reduction, with what comes before and after them."""
        nest, reduction = self._nest, self._nest.reduction
        assert reduction is not None
        if self._across:
            return self._across_threads(updates)
        apart, calls = self._at_ends, self._calls
        start = self._setting(self._accumulators.start(reduction.init), apart)
        before = self._each_element(start, calls.reset if calls and not calls.is_one_call else None)
        finish = [self._each_element(self._store_results)] if apart else []
        if nest.stage.written_through:
            finish += [self._each_element(self._delivery, calls.on_one_thread if calls else None)]
        after = block(finish)
        if self._spans_launches():
            before, after = self._launched(before), self._launched(after)
        return block([before, updates, after], _buffers_of(apart))

    @property
    def _sweeps(self) -> bool:
        """Whether the update's loops are unfit to visit each element once."""
        return self._nest.mixes_axes or self._depth < len(self._nest.loops)

    def _each_element(
        self, statement: Callable[[Expansion], Stmt], tile: Callable[[Stmt], Stmt] | None = None
    ) -> Stmt:
        """Visit the elements that one pass of the reduction updates. `tile` rewrites a tile."""
        nest, last = self._nest, len(self._nest.loops)
        if self._sweeps and self._calls is None:
            return self._sweep(self._init_level, statement)
        stmt = statement(nest.expand)
        if self._calls is not None:
            last = max(self._calls.level, self._init_level)
            stmt = self._sweep(last, statement)
            stmt = stmt if tile is None else tile(stmt)
        return self._in_spatial_loops(stmt, self._init_level, last)

    def _in_spatial_loops(self, stmt: Stmt, first: int, last: int) -> Stmt:
        for level in range(last, first, -1):
            if not (loop := self._nest.loops[level - 1]).axis.reduces:
                stmt = self._loop(loop, under(self._spatial[level], stmt))
        return stmt

    def _tile_calls(self) -> TileCalls | None:
        nest = self._nest
        if nest.tensorization is None:
            return None
        level, request = nest.tensorization
        inner = range(level + 1, len(nest.loops) + 1)
        producers = [each for at in inner for each, _ in self._attached.get((nest, at), ())]
        tile = Tile(nest, level, request, self._storage, producers)
        return TileCalls(tile, self._elements(tile.expand), self._storage)

    def _sweep(
        self, level: int, statement: Callable[[Expansion], Stmt], clipped: bool = True
    ) -> Stmt:
        """Visit each element that the loops from `level` inwards touch, once, on its thread."""
        nest = self._nest
        bound = [e for e in nest.loops[level:] if e.options.launched and not e.axis.reduces]
        inside = [loop.axis for loop in nest.loops[level:] if loop not in bound]
        expand, loops = nest.running(inside)
        tails = [(axis, guard) for axis, guard in nest.tail_guards(inside) if not axis.reduces]
        guards = [self._guard(guard, _TAIL.format(axis.name)) for axis, guard in tails]
        for guard, edge in nest.edges if clipped else ():
            guards.append(self._guard(expand(guard), _EDGE.format(edge)))
        stmt = under(guards, statement(expand))
        for loop in reversed([*bound, *loops]):
            stmt = stmt if loop.axis.reduces else self._loop(loop, stmt)
        return stmt

    def _precision(self, on_gpu: bool) -> Precision:
        """Choose the accumulators' precision.

        A long sum gets more than float32 if the stage keeps one accumulator at a time. A register
        tile of accumulators has no registers or time to spare for that.
        """
        nest, declared = self._nest, self._nest.stage.op.reduction
        assert declared is not None
        if self._calls is not None:
            return Precision.ACCUMULATOR if self._calls.is_one_call else Precision.STORED
        loops = nest.loops[nest.init_level : self._depth]
        if (lane := nest.lane_loop) is not None:
            terms = math.prod(
                _max_extent(e.extent) for e in loops if e.axis.reduces and e is not lane
            )
            combiner = declared.combiner.accumulating
            are_sums = len(combiner.plain_sums) == len(combiner.totals)
            return Precision.DOUBLE if are_sums and terms > _LANE_RUN else Precision.ACCUMULATOR
        own = [loop for loop in loops if loop.options.launched is None]
        extents = [each.extent for each in (own if self._across else declared.ranges)]
        is_tile = any(AxisKind.SPATIAL in loop.axis.kind for loop in loops)
        if is_tile or math.prod(map(_max_extent, extents)) <= _FEW_TERMS:
            return Precision.ACCUMULATOR
        if self._depth < len(nest.loops):
            # The terms of a scatter's element do not come in runs.
            return Precision.ACCUMULATOR if on_gpu else Precision.WIDE
        if not on_gpu:
            return Precision.DOUBLE
        # Virtual threads may still turn a split reduction into a register tile.
        is_split = {loop.axis for loop in loops} != set(declared.axis)
        is_tile = is_split and any(
            e.thread is Thread.VIRTUAL for e in thread_loops(nest, nest.init_level)
        )
        # Most GPUs are slow at float64, and some lack it.
        return Precision.ACCUMULATOR if is_tile else Precision.COMPENSATED

    def _private(self, name: str, dtype: DType) -> Load:
        return Load(Buffer(name, (), dtype, self._nest.stage.op.source, LOCAL), ())

    def _run_place(self) -> tuple[int, int]:
        """How many loops enclose a run, and how many iterations of the next it has (0: all)."""
        nest, terms = self._nest, 1
        for level in reversed(range(nest.init_level, len(nest.loops))):
            loop, fitting = nest.loops[level], (_LANE_RUN if nest.lane_loop else _RUN) // terms
            adds_terms = loop.options.launched is None and loop.axis.reduces
            iterations = (
                _max_extent(loop.extent) if adds_terms and loop is not nest.lane_loop else 1
            )
            if iterations > fitting:
                inner = range(level + 1, len(nest.loops) + 1)
                has_producers = any(self._attached.get((nest, at)) for at in inner)
                can_be_cut = loop.options.kind is LoopKind.SERIAL and not has_producers
                return (level, fitting) if can_be_cut and fitting >= _LEAST_CUT else (level + 1, 0)
            terms *= max(iterations, 1)
        return nest.init_level, 0

    def _in_runs(self, stmt: Stmt, iterations: int) -> Stmt:
        """`stmt` summed in short runs from zero, so that a large sum does not swamp its terms."""
        runs = list(self._runs.values())
        start = assign(runs, [const(0, each.dtype) for each in runs])
        if self._lanes is None:
            finish = self._accumulators.add_runs(self._running, runs)
        else:
            totals = self._running or self._elements(self._nest.expand)
            ends = self._lanes.start(), self._lanes.finish(totals)
            start, finish = (
                self._in_spatial_loops(e, self._run_level, len(self._nest.loops)) for e in ends
            )
        one_run = block([start, stmt, finish])
        if not iterations:
            return block([one_run], _buffers_of(runs))
        assert isinstance(stmt, For)
        run, extent = Var(f"{stmt.var.name}.run", INDEX, stmt.var.source), Linear.of(stmt.extent)
        first = Linear.of(run) * iterations
        body = substitute_in(stmt.body, {stmt.var: (first + Linear.of(stmt.var)).expr()})
        length = Binary(Op.MIN, (extent - first).expr(), index_constant(iterations))
        each_run = block([start, replace(stmt, extent=length, body=body), finish])
        cut: Stmt = For(run, ceil_divide(extent, Linear.of(iterations), Facts()).expr(), each_run)
        if stmt.extent.has_loads:
            is_short = Binary(Op.LE, stmt.extent, index_constant(iterations))
            reason = Reason("most sparse rows are short enough to sum in one run", self._nest.stage)
            cut = If(is_short, one_run, cut, reason)
        return block([cut], _buffers_of(runs))

    def _spans_launches(self) -> bool:
        """Whether the host runs some of the reduction's loops."""
        return self._host_loops is not None and self._init_level < self._host_loops

    def _allocate_accumulators(self) -> tuple[list[Load], list[Load]]:
        """The accumulators, if not the output: as indexed in the update, and outside it."""
        nest, accumulators, stage = self._nest, self._accumulators, self._nest.stage
        if self._across:
            self._check_across()
        elif accumulators.fit_the_outputs:
            return [], []
        # No thread's own memory lasts from one launch to the next.
        is_private = not (self._is_kernel and self._spans_launches())
        inner = [loop for loop in nest.loops[self._init_level :] if not loop.axis.reduces]
        bound = [loop for loop in inner if loop.options.launched is not None]
        tile = [loop for loop in inner if loop not in bound]
        if self._sweeps or self._calls is not None:
            # The start and the finish are sweeps, whose loops are not the update's.
            inside = [loop.axis for loop in nest.loops[self._init_level :] if loop not in bound]
            tile = [loop for loop in nest.running(inside)[1] if not loop.axis.reduces]
        tile = tile if is_private else bound + tile
        shape = tuple(at_least_empty(loop.extent, nest.placement.facts).expr() for loop in tile)
        names = [f"{each.name}.{'partial' if self._across else 'total'}" for each in stage.tensors]
        if accumulators.is_compensated:
            names += [f"{stage.tensors[at].name}.error" for at in accumulators.long_sums]
        buffers = [
            Buffer(name, shape, dtype, stage.op.source, LOCAL if is_private else GLOBAL)
            for name, dtype in zip(names, accumulators.dtypes, strict=True)
        ]
        solved = self._solver.loops if self._solver else []
        leaves = {loop.axis: loop.var for loop in (*nest.loops, *solved)}
        offsets = offsets_from_leaves(stage.plan.relations, nest.extents, leaves)
        in_update = [self._lowered(offsets[loop.axis]) for loop in tile]
        at_ends = [loop.var for loop in tile]
        return [Load(b, in_update) for b in buffers], [Load(b, at_ends) for b in buffers]

    def _check_across(self) -> None:
        nest = self._nest
        crossing = next(e for e in nest.loops if e.axis.reduces and e.thread is not None)
        start = f"{nest.stage.name} cannot be reduced across {crossing.thread}"
        if nest.mixes_axes:
            raise ScheduleError(
                f"{start}: another of its loops fuses a spatial axis with a reduction axis",
                source=crossing.options.source,
                hint="keep spatial and reduction axes in loops of their own",
            )
        if self._host_loops is not None and self._spans_launches():
            producer = self._attached[nest, self._host_loops][0][0].stage.name
            raise ScheduleError(
                f"{start}: each iteration of {nest.loops[nest.init_level].axis.name} is a launch "
                f"of its own, because {producer} is computed inside it in global memory",
                source=crossing.options.source,
                hint=f'give {producer} the scope "shared" or "local", or use compute_root',
            )

    def _across_threads(self, updates: Stmt) -> Stmt:
        """Every thread starts from the identity, so one that has no terms changes nothing."""
        nest, reduction, accumulators = self._nest, self._nest.reduction, self._accumulators
        assert reduction is not None
        own = self._running[: len(nest.stage.tensors)]
        others = [
            self._private(f"{tensor.name}.other", dtype)
            for tensor, dtype in zip(nest.stage.tensors, accumulators.dtypes, strict=False)
        ]
        fold = accumulators.merge(own, others)
        merge = AllReduce(tuple(own), tuple(others), frozenset(self._across), fold)
        init = [self._lowered(each) for each in reduction.init]
        results = accumulators.results(
            accumulators.merged(accumulators.start(init)[: len(own)], own) if init else own
        )
        store = assign(self._elements(nest.expand), results)
        spanned = [axis for axis in self._across if nest.scope.spans(axis)]
        finish = on_one_thread(
            block([store, self._delivery(nest.expand)]), spanned, self._storing_thread
        )
        stmts = [
            self._each_element(lambda _: assign(self._running, accumulators.start())),
            updates,
            self._each_element(lambda _: block([merge, finish])),
        ]
        return block(stmts, _buffers_of([*self._running, *others]))
