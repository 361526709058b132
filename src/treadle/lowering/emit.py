"""Writing out the nests as statements."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from treadle.arith.simplify import simplify
from treadle.errors import ScheduleError
from treadle.ir.expr import Binary, Expr, IntImm, Load, Op, Var
from treadle.ir.memory import LOCAL, THREAD_AXES, Buffer, Sharing, Thread
from treadle.ir.ops import conjuncts, const
from treadle.ir.stmt import NOTHING, AllReduce, For, Let, OnDevice, Stmt, Store, block, guarded
from treadle.lowering.bounds import Regions
from treadle.lowering.nest import Loop, Nest
from treadle.lowering.passes.unroll import mark_short_loops
from treadle.lowering.placement import enclosing
from treadle.lowering.prefetches import prefetches_at
from treadle.lowering.storage import Storage
from treadle.lowering.writers import chosen_writer, on_one_thread

Guards = dict[int, list[Expr]]
Expansion = Callable[[Expr], Expr]
Producers = dict[tuple[Nest | None, int], list[tuple[Nest, Stmt]]]


def _kernel_of(nest: Nest) -> Nest:
    """The stage whose kernel `nest` runs in."""
    around = [each for each, _ in enclosing(nest, 0)]
    return next((each for each in around if each.scope.sharing is Sharing.GRID), around[-1])


class Emitter:
    def __init__(self, regions: Regions, storage: Storage) -> None:
        self._regions, self._storage = regions, storage
        # The stages computed at each (host, level), in order.
        self._attached: Producers = defaultdict(list)
        # For each kernel, its thread axes, and how many threads each is sure to have.
        self._blocks: dict[Nest, dict[Thread, int]] = defaultdict(dict)
        for nest in regions.nests.values():
            for level, loop in enumerate(nest.loops):
                if loop.thread in THREAD_AXES:
                    extent = simplify(loop.extent, nest.facts_at(level))
                    lengths = self._blocks[_kernel_of(nest)]
                    length = extent.value if isinstance(extent, IntImm) else 1
                    lengths[loop.thread] = max(lengths.get(loop.thread, 1), length)

    def program(self) -> Stmt:
        for nest in reversed(self._regions.nests.values()):
            lengths = self._blocks[_kernel_of(nest)] if self._blocks else {}
            stage = _Stage(nest, self._regions, self._storage, self._attached, lengths)
            self._attached[nest.host, nest.placement.level].append((nest, stage.statement()))
        return _after(self._attached[None, 0], [], self._storage)


def _after(producers: list[tuple[Nest, Stmt]], rest: list[Stmt], storage: Storage) -> Stmt:
    buffers = [buffer for nest, _ in producers for buffer in storage.temporaries[nest]]
    return block([stmt for _, stmt in producers] + rest, buffers)


def _assign(places: Sequence[Load], values: Sequence[Expr]) -> Stmt:
    stores = []
    for place, value in zip(places, values, strict=True):
        assert isinstance(place.source, Buffer)
        stores.append(Store(place.source, place.indices, value))
    return block(stores)


def _assign_together(places: Sequence[Load], values: Sequence[Expr]) -> Stmt:
    """Every value is computed before any is stored."""
    if len(places) == 1:
        return _assign(places, values)
    names = [Var(f"{place.source.name}.next", place.dtype) for place in places]
    stmt = _assign(places, names)
    for var, value in reversed(list(zip(names, values, strict=True))):
        stmt = Let(var, value, stmt)
    return stmt


class _Stage:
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
        self._spatial, self._reducing = self._guards()
        self._across = nest.launched(reduces=True)
        self._writer = chosen_writer(nest, lengths)
        busy = nest.launched(reduces=False) | self._across
        # Along these axes, every thread would write the same elements.
        self._idle = [axis for axis in lengths if nest.scope.spans(axis) and axis not in busy]
        self._is_kernel = nest.scope.sharing is Sharing.GRID and bool(busy)
        # A producer in global memory is a kernel of its own, so the host runs the loops around it.
        self._host_loops = max(
            [
                level
                for level in range(len(nest.loops) + 1)
                for producer, _ in attached.get((nest, level), ())
                if producer.scope.sharing is Sharing.GRID
            ],
            default=None,
        )
        self._partials = self._partial_totals() if self._across else []

    def statement(self) -> Stmt:
        nest, stmt = self._nest, self._update()
        for level in reversed(range(len(nest.loops) + 1)):
            if nest.reduction is not None and level == nest.init_level:
                stmt = self._reduction(guarded(self._reducing.pop(level, []), stmt))
            stmt = block([*prefetches_at(nest, level, self._regions, self._storage), stmt])
            if level == self._host_loops:
                stmt = self._launched(stmt)
            stmt = _after(self._attached.get((nest, level), []), [stmt], self._storage)
            stmt = guarded(self._spatial[level] + self._reducing[level], stmt)
            if level:
                stmt = self._loop(nest.loops[level - 1], stmt)
        if self._host_loops is None:
            stmt = self._launched(stmt)
        if nest.unit.whole and nest.unit.op.origin is not None and nest.domain_guards:
            # A cache that the caller receives is written in full, padding included.
            zeros = [const(0, tensor.dtype) for tensor in nest.unit.tensors]
            stmt = block([self._launched(self._sweep(0, self._setting(zeros), [])), stmt])
        for loop in reversed(nest.placement.owners):
            extent = simplify(loop.extent, nest.placement.facts)
            stmt = For(loop.var, extent, stmt, loop.options.kind, loop.thread, loop.options.source)
        return stmt

    def _launched(self, stmt: Stmt) -> Stmt:
        """`stmt` with one writer for each element, as a kernel if the stage is one."""
        nest = self._nest
        if stmt is NOTHING or (nest.scope.sharing is Sharing.GRID and not self._is_kernel):
            return stmt
        stmt = on_one_thread(stmt, self._idle, self._writer)
        return OnDevice(nest.unit.name, nest.unit.op.source, stmt) if self._is_kernel else stmt

    def _lowered(self, expr: Expr) -> Expr:
        return self._in_buffers(self._nest.expand(expr))

    def _guards(self) -> tuple[Guards, Guards]:
        """The guards of the whole domain and of the update alone, by the level they stand at.

        Their levels come from their unsimplified forms, so each precedes the loads it protects.
        """
        nest = self._nest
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

    def _loop(self, loop: Loop, body: Stmt) -> Stmt:
        options = loop.options
        stmt = For(
            loop.var, self._in_buffers(loop.extent), body, options.kind, loop.thread, options.source
        )
        return mark_short_loops(stmt, options.unroll_steps) if options.unroll_steps else stmt

    def _elements(self, expand: Expansion) -> list[Load]:
        unit = self._nest.unit
        indices = [self._in_buffers(expand(self._nest.offsets[axis])) for axis in unit.op.axis]
        return [Load(self._storage.buffers[tensor], indices) for tensor in unit.tensors]

    def _setting(self, values: Sequence[Expr]) -> Callable[[Expansion], Stmt]:
        return lambda expand: _assign(
            self._elements(expand), [self._in_buffers(expand(value)) for value in values]
        )

    def _delivery(self, expand: Expansion) -> Stmt:
        """Copy a finished element to the caller, if the stage is written through."""
        stores = []
        for element in self._elements(expand):
            if isinstance(element.source, Buffer) and element.source in self._storage.deliveries:
                starts = [self._in_buffers(window.start) for window in self._nest.windows]
                pairs = zip(starts, element.indices, strict=True)
                indices = tuple(Binary(Op.ADD, start, offset) for start, offset in pairs)
                stores.append(Store(self._storage.deliveries[element.source], indices, element))
        return block(stores)

    def _update(self) -> Stmt:
        nest, reduction = self._nest, self._nest.reduction
        if reduction is None:
            return block([self._setting(nest.body)(nest.expand), self._delivery(nest.expand)])
        totals = self._partials or self._elements(nest.expand)
        terms = [self._lowered(each) for each in reduction.source]
        stmt = _assign_together(totals, reduction.combiner.combine(totals, terms))
        loading = [part for part in conjuncts(reduction.condition) if part.has_loads]
        return guarded([self._lowered(part) for part in loading], stmt)

    def _reduction(self, updates: Stmt) -> Stmt:
        """The loops of a reduction, with what comes before and after them."""
        nest, reduction = self._nest, self._nest.reduction
        assert reduction is not None
        if self._across:
            return self._across_threads(updates)
        before = self._each_element(self._setting(reduction.init or reduction.combiner.identity))
        after = self._each_element(self._delivery) if nest.unit.written_through else NOTHING
        if self._host_loops is not None and nest.init_level < self._host_loops:
            before, after = self._launched(before), self._launched(after)
        return block([before, updates, after])

    def _each_element(self, statement: Callable[[Expansion], Stmt]) -> Stmt:
        """Visit the elements that one run of the reduction's loops updates."""
        nest = self._nest
        if nest.mixes_axes:
            return self._sweep(nest.init_level, statement, nest.domain_guards)
        stmt = statement(nest.expand)
        for level in range(len(nest.loops), nest.init_level, -1):
            if not nest.loops[level - 1].axis.reduces:
                stmt = self._loop(nest.loops[level - 1], guarded(self._spatial[level], stmt))
        return stmt

    def _sweep(
        self, level: int, statement: Callable[[Expansion], Stmt], domain: Sequence[Expr]
    ) -> Stmt:
        """Visit each element that the loops from `level` in reach, once, on its own thread."""
        nest = self._nest
        bound = [e for e in nest.loops[level:] if e.options.launched and not e.axis.reduces]
        inside = [loop.axis for loop in nest.loops[level:] if loop not in bound]
        expand, loops = nest.running(inside)
        tails = [guard for axis, guard in nest.tail_guards(inside) if not axis.reduces]
        guards = [self._in_buffers(guard) for guard in (*tails, *map(expand, domain))]
        stmt = guarded(guards, statement(expand))
        for loop in reversed([*bound, *loops]):
            stmt = stmt if loop.axis.reduces else self._loop(loop, stmt)
        return stmt

    def _partial_totals(self) -> list[Load]:
        """Where each thread gathers its own terms of a reduction across threads."""
        nest = self._nest
        crossing = next(e for e in nest.loops if e.axis.reduces and e.thread is not None)
        start = f"{nest.unit.name} cannot be reduced across {crossing.thread}"
        if nest.mixes_axes:
            raise ScheduleError(
                f"{start}: another of its loops fuses a spatial axis with a reduction axis",
                source=crossing.options.source,
                hint="keep spatial and reduction axes in loops of their own",
            )
        if self._host_loops is not None and nest.init_level < self._host_loops:
            producer = self._attached[nest, self._host_loops][0][0].unit.name
            raise ScheduleError(
                f"{start}: each step of {nest.loops[nest.init_level].axis.name} is a launch of "
                f"its own, because {producer} is computed inside it in global memory",
                source=crossing.options.source,
                hint=f'give {producer} the scope "shared" or "local", or use compute_root',
            )
        inner = nest.loops[nest.init_level :]
        tile = [e for e in inner if not e.axis.reduces and e.options.launched is None]
        shape = tuple(self._storage.size(loop.extent).expr() for loop in tile)
        return [
            Load(self._private(f"{each.name}.partial", shape, at), [loop.var for loop in tile])
            for at, each in enumerate(nest.unit.tensors)
        ]

    def _private(self, name: str, shape: tuple[Expr, ...], output: int) -> Buffer:
        unit = self._nest.unit
        return Buffer(name, shape, unit.tensors[output].dtype, unit.op.source, LOCAL)

    def _across_threads(self, updates: Stmt) -> Stmt:
        """Every thread starts from the identity, so one that has no terms changes nothing."""
        nest, reduction, totals = self._nest, self._nest.reduction, self._partials
        assert reduction is not None
        combine = reduction.combiner.combine
        terms = [
            Load(self._private(f"{tensor.name}.other", (), at), ())
            for at, tensor in enumerate(nest.unit.tensors)
        ]
        fold = _assign_together(totals, combine(totals, terms))
        merge = AllReduce(tuple(totals), tuple(terms), frozenset(self._across), fold)
        start = [self._lowered(each) for each in reduction.init]
        store = _assign(self._elements(nest.expand), combine(start, totals) if start else totals)
        spanned = [axis for axis in self._across if nest.scope.spans(axis)]
        finish = on_one_thread(block([store, self._delivery(nest.expand)]), spanned, self._writer)
        stmts = [
            self._each_element(lambda _: _assign(totals, reduction.combiner.identity)),
            updates,
            self._each_element(lambda _: block([merge, finish])),
        ]
        sources = [each.source for each in (*totals, *terms)]
        return block(stmts, [each for each in sources if isinstance(each, Buffer)])
