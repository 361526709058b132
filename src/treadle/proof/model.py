"""The verifier's model of a function: its accesses and barriers, with their loops and guards."""

from __future__ import annotations

import bisect
from collections import ChainMap, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from treadle.errors import Source
from treadle.ir.calls import ATOMIC_CALLS, Callee, Extern, Pointer, View
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Cast, Expr, Indexable, Load, Shuffle, SizeVar, Var
from treadle.ir.kernel import is_warp_call
from treadle.ir.memory import BLOCK_AXES, THREAD_AXES, Buffer, Sharing, Thread
from treadle.ir.stmt import (
    AllReduce,
    Barrier,
    Block,
    Check,
    Evaluate,
    For,
    Function,
    If,
    Let,
    LoopKind,
    OnDevice,
    Prefetch,
    Stmt,
    Store,
    While,
)
from treadle.ir.walk import (
    all_expressions,
    bodies,
    evaluated_operands,
    expressions,
    pointers,
    post_order,
    unknown_node,
    written_buffers,
)
from treadle.proof.algebra import MODEST, Algebra, loop_symbol, size_symbol
from treadle.proof.meaning import (
    LARGEST_FORMULA,
    Loop,
    Meaning,
    Name,
    Place,
    limits_of,
    require_known,
)
from treadle.proof.terms import (
    FALSE,
    TRUE,
    Atom,
    Fidelity,
    Form,
    Formula,
    Symbol,
    conjuncts,
    every,
    is_zero,
    loop_vars_in,
    negated,
    some,
)

Facts = tuple[Formula, ...]
_MOST_CONDITIONS = 64
_NAMES_PER_TABLE = 128


@dataclass(frozen=True, eq=False)
class Kernel:
    stage: str
    source: Source
    extents: dict[Thread, Form]
    # What holds in every thread.
    facts: Facts
    syncs: list[Sync]


@dataclass(frozen=True, eq=False)
class Declaration:
    """One declaration of a temporary, inside `depth` loops."""

    depth: int


@dataclass(frozen=True, eq=False)
class Event:
    """Something that happens once in each iteration of `loops` in which `facts` hold."""

    loops: tuple[Loop, ...]
    facts: Facts
    # Its position in the program's text.
    time: int
    stmt: Stmt
    kernel: Kernel | None


@dataclass(frozen=True, eq=False)
class Sync(Event):
    """A barrier, a shuffle or a wmma call."""


@dataclass(frozen=True, eq=False)
class Access(Event):
    buffer: Buffer
    # As the program has it. For a tensorized call, it is where the pointer points.
    element: Load
    index: tuple[Form, ...]
    reads: bool
    writes: bool
    meaning: Meaning
    # None for an argument.
    home: Declaration | None
    # The call that makes it through a pointer.
    call: Extern | None = None
    # Whether the callee may reach any element, so that `index` says nothing.
    is_opaque: bool = False

    @property
    def is_atomic(self) -> bool:
        return is_atomic_call(self.call)

    @property
    def concurrent(self) -> tuple[Loop, ...]:
        return sharing_loops(self.loops, self.buffer, self.home)

    @property
    def source(self) -> Source:
        if self.call is not None:
            return self.call.source
        return self.stmt.buffer.source if isinstance(self.stmt, Store) else self.buffer.source


def sharing_loops(
    loops: Sequence[Loop], buffer: Buffer, home: Declaration | None
) -> tuple[Loop, ...]:
    """The loops whose iterations run concurrently on one copy of `buffer`."""
    depth, is_shared = 0 if home is None else home.depth, buffer.scope.sharing is Sharing.BLOCK
    return tuple(
        loop
        for at, loop in enumerate(loops)
        if loop.thread is not None or loop.is_parallel
        if at >= depth or (is_shared and loop.is_within_block)
    )


def is_atomic_call(call: Extern | None) -> bool:
    return call is not None and call.callee is Callee.BUILTIN and call.name in ATOMIC_CALLS


def _and(facts: Facts, formula: Formula) -> Facts:
    return facts + tuple(part for part in conjuncts(formula) if part not in facts)


def _naming(place: Place, var: Var, value: Name) -> ChainMap[Var, Name]:
    """The names inside a statement. Only the newest are copied, for there may be thousands."""
    newest, *older = place.names.maps
    if len(newest) >= _NAMES_PER_TABLE:
        return place.names.new_child({var: value})
    return ChainMap({**newest, var: value}, *older)


class Model:
    def __init__(self, function: Function) -> None:
        self.function, self.algebra = function, Algebra()
        self.accesses: list[Access] = []
        self.syncs: list[Sync] = []
        self.sizes: dict[Var, Symbol] = {}
        self._time = 0
        self._kernel: Kernel | None = None
        self._declared: dict[Indexable, Declaration] = {}
        self._stores: dict[Indexable, list[int]] = defaultdict(list)
        self._written: dict[Stmt, set[Indexable]] = {}
        require_known(exprs := all_expressions(function.body))
        self._escaped = {each.element.source for each in pointers(exprs) if each.writes}
        shapes = [size for p in function.params if isinstance(p, Buffer) for size in p.shape]
        self._dimensions = {size.value.serial for size in shapes if isinstance(size, Cast)}
        self.outside = Meaning(self, Place(), 0)
        dimensions = [self.outside.number(size) for size in shapes]
        # No array has a negative size.
        self.given = conjuncts(every(map(self.algebra.at_least, dimensions)))
        # No argument is empty, so a call has work to do.
        self.nonempty = [self.algebra.at_least(each, 1) for each in dimensions]
        self._visit(function.body, Place(facts=self.given))

    def argument(self, var: Var) -> Form:
        low, high = limits_of(var.dtype)
        if not (var.dtype.is_integer or var.dtype.is_bool) or var.dtype is INDEX:
            return self.algebra.apply(var.serial, [], (low, high), Fidelity.DATA, var)
        if var not in self.sizes:
            is_size = isinstance(var, SizeVar) or var.serial in self._dimensions
            self.sizes[var] = size_symbol(var.name, (0 if is_size else low, high), var)
        return Form.of(self.sizes[var])

    def _writes(self, stmt: Stmt | None, source: Indexable) -> bool:
        if stmt is not None and stmt not in self._written:
            self._written[stmt] = written_buffers(stmt)
        return stmt is not None and source in self._written[stmt]

    def is_constant(self, source: Indexable) -> bool:
        return source in self.function.params and not self._writes(self.function.body, source)

    def loop_vars_around(self, source: Indexable, place: Place) -> list[Form]:
        home = self._declared.get(source)
        return [Form.of(each.var) for each in place.loops[: 0 if home is None else home.depth]]

    def state_of(self, source: Indexable, place: Place, time: int) -> tuple[Hashable, list[Form]]:
        """Another thread's store matters only through a race, which is a separate obligation."""
        if self.is_constant(source):
            return (id(source),), []
        if not isinstance(source, Buffer) or source in self._escaped:
            return (id(source), "at", time), [Form.of(loop.var) for loop in place.loops]
        loops = list(place.loops)
        while loops and not self._writes(loops[-1].stmt, source):
            loops.pop()
        concurrent = sharing_loops(loops, source, self._declared.get(source))
        values = [Form.of(each.var) for each in loops if each not in concurrent]
        stores = bisect.bisect_left(self._stores[source], time)
        return (id(source), stores, *loops[-1:]), values

    def _visit(self, stmt: Stmt, place: Place) -> None:
        if isinstance(stmt, While):
            # Its trip count is unknown, and each iteration starts with the condition.
            loop = Loop(loop_symbol("while", INDEX.limits[1]), stmt)
            parts = [Form.of(loop.var)]
            goes_on = self.algebra.apply(stmt, parts, (0, 1), Fidelity.DATA, stmt.condition)
            facts = _and(place.facts, self.algebra.at_least(goes_on, 1))
            place = Place((*place.loops, loop), facts, place.names)
        self._time += 2
        meaning = Meaning(self, place, self._time)
        if not isinstance(stmt, Prefetch):
            self._record(stmt, meaning)
        match stmt:
            case For(var, extent, body):
                is_parallel = stmt.kind is LoopKind.PARALLEL
                is_parallel = is_parallel and not any(e.is_parallel for e in place.loops)
                inner = self._counting(place, var, meaning.number(extent), stmt, None, is_parallel)
                self._visit(body, inner)
            case If(condition) | While(condition):
                holds = meaning.truth(condition)
                for body, test in zip(bodies(stmt), (holds, negated(holds)), strict=False):
                    if test is not FALSE:
                        self._visit(body, replace(place, facts=_and(place.facts, test)))
            case Let(var, value, body):
                self._visit(body, replace(place, names=_naming(place, var, (meaning, value))))
            case Block(stmts, buffers):
                self._declared |= dict.fromkeys(buffers, Declaration(len(place.loops)))
                for each in stmts:
                    self._visit(each, place)
            case OnDevice():
                self._launch(stmt, meaning)
            case AllReduce(body=body):
                self._visit(body, place)
            case Store() | Prefetch() | Evaluate() | Barrier() | Check():
                pass
            case _:
                raise unknown_node(stmt, "the verifier")

    def _launch(self, kernel: OnDevice, meaning: Meaning) -> None:
        place, indices = meaning.place, dict(kernel.indices)
        extents = {axis: meaning.number(extent) for axis, extent in kernel.extents}
        for axis in (*BLOCK_AXES, *THREAD_AXES):
            if axis in indices:
                place = self._counting(place, indices[axis], extents[axis], kernel, axis)
        self._kernel = Kernel(kernel.stage, kernel.source, extents, place.facts, [])
        self._visit(kernel.body, place)
        self._kernel = None

    def _counting(
        self,
        place: Place,
        var: Var,
        extent: Form,
        stmt: Stmt | None,
        thread: Thread | None = None,
        is_parallel: bool = False,
    ) -> Place:
        last, value = extent.limits[1] - 1, Form()
        if last > 0:
            loop = Loop(loop_symbol(var.name, last), stmt, thread, is_parallel)
            place, value = replace(place, loops=(*place.loops, loop)), Form.of(loop.var)
        facts = _and(place.facts, self.algebra.at_least(extent - 1, value))
        if last > MODEST:
            # The variable's axiom leaves out this limit, so it cannot be taken for granted.
            facts = _and(facts, Atom(extent - 1 - value))
        return Place(place.loops, facts, _naming(place, var, value))

    def _reached(self, roots: Sequence[Expr], meaning: Meaning) -> list[tuple[Expr, Facts]]:
        """Each node that holds a load, operands first, with when it is evaluated."""
        roots = [root for root in roots if root.has_loads]
        nodes = list(post_order(roots, lambda node: [e for e, _ in loading_operands(node)]))
        when: dict[int, Facts] = {root.serial: () for root in roots}
        for node in reversed(nodes):
            for operand, guard in loading_operands(node):
                facts = when[node.serial]
                if guard is not None:
                    test = meaning.truth(guard[0])
                    facts = _and(facts, test if guard[1] else negated(test))
                    facts = _shortened(facts, meaning, operand)
                if (other := when.get(operand.serial, facts)) != facts:
                    facts = _either(facts, other, meaning, operand)
                when[operand.serial] = facts
        return [(node, when[node.serial]) for node in nodes]

    def _record(self, stmt: Stmt, meaning: Meaning) -> None:
        reached = self._reached(expressions(stmt), meaning)
        callers = {
            (each.pointer if isinstance(each, View) else each).serial: node
            for node, _ in reached
            if isinstance(node, Extern)
            for each in node.operands
        }
        for node, facts in reached:
            if isinstance(node, Load):
                self._access(stmt, meaning, facts, node, reads=True, writes=False)
            elif isinstance(node, Pointer) and node.footprint is not None:
                self._pattern(stmt, meaning, facts, node, callers.get(node.serial))
            elif isinstance(node, Pointer):
                call, reads, writes = callers.get(node.serial), node.reads, node.writes
                self._access(stmt, meaning, facts, node.element, reads, writes, call, is_raw=True)
        place = meaning.place
        if isinstance(stmt, Store):
            self._stores[stmt.buffer].append(meaning.time)
            self._access(stmt, meaning, (), Load(stmt.buffer, stmt.indices), False, True)
        is_shuffle = isinstance(stmt, Let) and isinstance(stmt.value, Shuffle)
        is_wmma = isinstance(stmt, Evaluate) and is_warp_call(stmt.value)
        if self._kernel is not None and (is_shuffle or is_wmma or isinstance(stmt, Barrier)):
            self.syncs.append(Sync(place.loops, place.facts, meaning.time, stmt, self._kernel))
            self._kernel.syncs.append(self.syncs[-1])

    def _access(
        self,
        stmt: Stmt,
        meaning: Meaning,
        when: Facts,
        element: Load,
        reads: bool,
        writes: bool,
        call: Extern | None = None,
        index: Sequence[Form] | None = None,
        is_raw: bool = False,
    ) -> None:
        """With `is_raw`, it is through a pointer that has no footprint."""
        buffer, place = element.source, meaning.place
        assert isinstance(buffer, Buffer)
        facts = _and(place.facts, every(when)) if when else place.facts
        if FALSE in facts:
            return
        if index is None:
            index = [meaning.number(each) for each in element.indices]
        used = loop_vars_in([*index, *facts]) if meaning.lanes else frozenset()
        loops = (*place.loops, *(lane for lane in meaning.lanes.values() if lane.var in used))
        # A statement reads before it writes.
        time = meaning.time + (not reads)
        self.accesses.append(
            Access(
                loops,
                facts,
                time,
                stmt,
                self._kernel,
                buffer=buffer,
                element=element,
                index=tuple(index),
                reads=reads,
                writes=writes,
                meaning=meaning,
                home=self._declared.get(buffer),
                call=call,
                is_opaque=is_raw and not is_atomic_call(call),
            )
        )

    def _pattern(
        self, stmt: Stmt, meaning: Meaning, when: Facts, pointer: Pointer, call: Extern | None
    ) -> None:
        """A tensorized call reads and writes what its pattern does."""
        footprint, element = pointer.footprint, pointer.element
        assert footprint is not None and isinstance(element.source, Buffer)
        given = [meaning.number(each) for each in pointer.operands[1:]]
        rank = len(given) - len(footprint.variables)
        # The passes may have stacked copies of the buffer.
        copies = element.indices[: len(element.source.shape) - rank]
        start = [meaning.number(each) for each in copies] + given[:rank]
        names = ChainMap[Var, Name](dict(zip(footprint.variables, given[rank:], strict=True)))
        place = Place(meaning.place.loops, meaning.place.facts, names)
        if footprint.takes_a_warp and not element.source.scope.holds_fragments:
            lanes = [loop.var for loop in place.loops if loop.thread is Thread.THREAD_X]
            when = _and(when, every(is_zero(Form.of(lane)) for lane in lanes))
        for var, extent in footprint.axes:
            count = Meaning(self, place, meaning.time).number(extent)
            place = self._counting(place, var, count, None)
        inner = Meaning(self, place, meaning.time)
        for node, facts in self._reached(footprint.formula, inner):
            if isinstance(node, Load) and node.source is footprint.tensor:
                index = list(start)
                for position, scales in zip(node.indices, footprint.steps, strict=True):
                    for at, scale in enumerate(scales, len(copies)):
                        index[at] += inner.number(position) * scale
                for reads in [True] * footprint.reads + [False] * footprint.writes:
                    self._access(stmt, inner, when + facts, element, reads, not reads, call, index)


def loading_operands(node: Expr) -> list[tuple[Expr, tuple[Expr, bool] | None]]:
    return [pair for pair in evaluated_operands(node) if pair[0].has_loads]


def _shortened(facts: Facts, meaning: Meaning, node: Expr) -> Facts:
    """In a long chain of selects, one uninterpreted condition replaces those in the middle."""
    if len(facts) <= _MOST_CONDITIONS:
        return facts
    kept = _MOST_CONDITIONS // 4
    middle = meaning.unknown((node.serial, facts), facts[kept:-kept])
    return *facts[:kept], middle, *facts[-kept:]


def _either(first: Facts, second: Facts, meaning: Meaning, node: Expr) -> Facts:
    """The facts that two paths share are kept apart, since those usually settle the matter."""
    theirs = set(second)
    common = tuple(fact for fact in first if fact in theirs)
    shared = set(common)
    arms = [every(fact for fact in path if fact not in shared) for path in (first, second)]
    rest = TRUE if arms[0] == negated(arms[1]) else some(arms)
    if rest.size > LARGEST_FORMULA:
        rest = meaning.unknown((node.serial, rest), arms)
    return _and(common, rest)
