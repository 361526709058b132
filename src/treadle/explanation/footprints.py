"""The elements that one block and one thread touch, or on a CPU one outer iteration."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from treadle.analysis.counting import Counter, DependsOnData, Part, Space, crossed, distinct
from treadle.arith.facts import negation
from treadle.explanation.owners import Site
from treadle.explanation.study import Study
from treadle.explanation.words import listed
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import ONE, ZERO, Binary, Expr, Load, Op, Var, index_constant
from treadle.ir.memory import BLOCK_AXES, THREAD_AXES, Buffer, Sharing, Thread
from treadle.ir.ops import conjuncts
from treadle.ir.stmt import For, If, Let, LoopKind, OnDevice, Store
from treadle.ir.walk import expressions, pointers, substitute
from treadle.passes.traversal import accesses_of

# A picture shows at most this many elements along each side.
_WIDEST, _NARROWEST = 160, 16
_MOST_PICTURES, _MOST_ACCESSES = 8, 64
# Enough to fill a picture many times over.
_MOST_LISTED = 1 << 17

Cells = NDArray[np.bool_]
# The value of each thread axis or loop that is held fixed.
Held = Mapping[Thread | Var, int]
Access = tuple[Site, Load]


@dataclass(frozen=True)
class Footprint:
    """A view of two dimensions of a buffer. A buffer of one dimension has a single row."""

    name: str
    writes: bool
    dimensions: tuple[int, ...]
    shape: tuple[int, ...]
    rows: range
    columns: range
    # What the block touches, and what the thread does.
    outer: Cells
    inner: Cells
    remark: str


@dataclass(frozen=True)
class Footprints:
    outer: str
    inner: str
    pictures: list[Footprint]
    # The buffers that are not drawn, or not in full.
    remark: str


class FootprintFinder:
    def __init__(self, study: Study) -> None:
        self._study, self._words = study, study.words
        self._counter = Counter(study.sizes, _MOST_LISTED)

    def find(self, sites: Sequence[Site]) -> Footprints | None:
        """`sites` are the statements of a stage at the root, and of all that is attached to it."""
        try:
            levels = self._threads(sites) or self._iterations(sites)
        except DependsOnData:
            return None
        if levels is None:
            return None
        (outer, outer_name), (inner, inner_name) = levels
        accesses: dict[tuple[Buffer, bool], list[Access]] = defaultdict(list)
        for site in sites:
            for load, writes in accesses_of(site.stmt):
                if isinstance(buffer := load.source, Buffer) and self._is_worth_drawing(buffer):
                    accesses[buffer, writes].append((site, load))
        passed = {e.element.source for site in sites for e in pointers(expressions(site.stmt))}
        pictures: list[Footprint] = []
        hidden, order = [self._words.name(each) for each in passed], [key[0] for key in accesses]
        for (buffer, writes), group in sorted(accesses.items(), key=lambda e: order.index(e[0][0])):
            if buffer in passed:
                continue
            if len(pictures) < _MOST_PICTURES and len(group) <= _MOST_ACCESSES:
                pictures += self._picture(buffer, writes, group, outer, inner)
            else:
                hidden.append(self._words.name(buffer))
        remark = f"Not drawn: {listed(sorted(hidden))}." if hidden else ""
        return Footprints(outer_name, inner_name, pictures, remark)

    def _is_worth_drawing(self, buffer: Buffer) -> bool:
        is_common = buffer.scope.sharing >= Sharing.BLOCK or not self._study.on_gpu
        return is_common and any(size is not ONE for size in buffer.shape)

    def _second(self, extent: Expr, held: Held) -> int:
        """Iteration 1, which shows an offset, unless it is the last, which is often partial."""
        known = {var: index_constant(at) for var, at in held.items() if isinstance(var, Var)}
        return int(self._counter.number(substitute(extent, known)) > 2)

    def _threads(self, sites: Sequence[Site]) -> list[tuple[Held, str]] | None:
        site = next((each for each in sites if isinstance(each.stmt, OnDevice)), None)
        if site is None or not isinstance(site.stmt, OnDevice):
            return None
        held: dict[Thread | Var, int] = {}
        for loop in (each.stmt for each in site.path() if isinstance(each.stmt, For)):
            held[loop.var] = self._second(loop.extent, held)
        levels, extents = [], dict(site.stmt.extents)
        for noun, axes in (("block", BLOCK_AXES), ("thread", THREAD_AXES)):
            held = held | {axis: self._second(extents.get(axis, ONE), held) for axis in axes}
            places = [f"{axis[-1]} = {held[axis]}" for axis in axes if axis in extents]
            levels.append((held, f"{noun} {', '.join(places) or 0}"))
        return list(levels)

    def _iterations(self, sites: Sequence[Site]) -> list[tuple[Held, str]] | None:
        """An iteration of the parallel loop, or else of the first, and one of the next inside."""
        stores = [site for site in sites if isinstance(site.stmt, Store)]
        path = stores[-1].path() if stores else []
        loops = [site.stmt for site in path if isinstance(site.stmt, For)]
        if not loops:
            return None
        first = next((at for at, e in enumerate(loops) if e.kind is LoopKind.PARALLEL), 0)
        held: dict[Thread | Var, int] = {}
        levels: list[tuple[Held, str]] = []
        for loop in loops[: first + 2]:
            held = held | {loop.var: self._second(loop.extent, held)}
            values = [
                f"{self._words.loop(v)} = {at}" for v, at in held.items() if isinstance(v, Var)
            ]
            levels.append((held, ", ".join(values)))
        return [levels[first], levels[-1]]

    def _parts(self, access: Access, held: Held, shown: Sequence[Expr]) -> tuple[list[Part], bool]:
        """The elements of an access, and whether data picks an index, which is then left free."""
        site, load = access
        space, names = Space(), dict[Var, Expr]()
        known, axes = set(self._study.sizes), dict[Thread | None, Expr]()

        def is_known(expr: Expr) -> bool:
            return not (expr.has_loads or expr.has_calls) and expr.variables <= known

        def run(var: Var, key: Thread | Var, extent: Expr) -> Expr:
            if key in held:
                return index_constant(held[key])
            if is_known(extent):
                space.loops.append((var, extent))
                known.add(var)
            return var

        path = [each.stmt for each in site.path()]
        for stmt, inner in itertools.pairwise(path):
            values = [substitute(expr, names) for expr in expressions(stmt)]
            match stmt:
                case OnDevice(extents=extents):
                    for (axis, _), extent in zip(extents, values, strict=True):
                        axes[axis] = run(Var(axis, INDEX), axis, extent)
                case For(var, thread=thread):
                    names[var] = axes[thread] if thread in axes else run(var, var, values[0])
                    if names[var] is not var:
                        space.guards.append(Binary(Op.LT, names[var], values[0]))
                case If():
                    holds = values[0] if inner is stmt.body else negation(values[0])
                    space.guards += conjuncts(holds)
                case Let(var):
                    names[var] = values[0]
        indices = [substitute(index, names) for index in load.indices]
        is_free = not all(map(is_known, indices))
        for at, size in enumerate(shown):
            if not is_known(indices[at]):
                free = Var("free", INDEX)
                indices[at] = run(free, free, size)
            space.guards += [Binary(Op.GE, indices[at], ZERO), Binary(Op.LT, indices[at], size)]
        space.guards = list(filter(is_known, space.guards))
        return self._counter.parts(space, indices), is_free

    def _picture(
        self, buffer: Buffer, writes: bool, accesses: Sequence[Access], outer: Held, inner: Held
    ) -> Iterator[Footprint]:
        is_flat = any(len(load.indices) != len(buffer.shape) for _, load in accesses)
        sizes = (buffer.element_count,) if is_flat else buffer.shape
        accesses = [
            e for e in accesses if len(e[1].indices) == len(sizes) and e[1].dtype is buffer.dtype
        ]
        try:
            shape = tuple(map(self._counter.number, sizes))
            found = [
                [self._parts(each, held, sizes) for each in accesses] for held in (outer, inner)
            ]
        except DependsOnData:
            return
        levels = [
            [parts for parts, _ in level if all(e.iterations for e in parts)] for level in found
        ]
        if not levels[0]:
            return
        spans = [_span(levels[0], at) for at in range(len(shape))]
        widest = sorted(range(len(shape)), key=lambda at: (len(spans[at]), shape[at] > 1, at))
        dimensions = tuple(sorted(widest[-2:]))
        views = [
            _view(spans[at], _span(levels[1] or levels[0], at), shape[at]) for at in dimensions
        ]
        cells = [_painted(level, dimensions, views) for level in levels]
        is_exact = all(e.is_exact for level in levels for parts in level for e in parts)
        is_free = any(is_free for _, is_free in found[0])
        remark = "data picks among these" if is_free else "" if is_exact else "sampled"
        rows, columns = [range(1), *views][-2:]
        name = self._words.name(buffer)
        yield Footprint(name, writes, dimensions, shape, rows, columns, cells[0], cells[1], remark)


def _span(accesses: Sequence[Sequence[Part]], dimension: int) -> range:
    columns = [
        part.points[:, part.dimensions.index(dimension)]
        for parts in accesses
        for part in parts
        if dimension in part.dimensions
    ]
    return range(min(int(e.min()) for e in columns), max(int(e.max()) for e in columns) + 1)


def _view(outer: range, inner: range, size: int) -> range:
    """All of a short dimension. Of a long one, what is touched and some room around it."""
    length = min(max(2 * len(outer), _NARROWEST), _WIDEST)
    if size <= min(length * 3 // 2, _WIDEST):
        return range(size)
    focus = outer if len(outer) <= length else inner
    start = max(min(focus.start - max(length - len(focus), 0) // 2, size - length), 0)
    return range(start, start + length)


def _painted(
    accesses: Sequence[Sequence[Part]], dimensions: Sequence[int], views: Sequence[range]
) -> Cells:
    cells = np.zeros([len(view) for view in views], bool)
    for parts in accesses:
        seen = []
        for part in parts:
            own = [at for at, each in enumerate(dimensions) if each in part.dimensions]
            points = part.points[:, [part.dimensions.index(dimensions[at]) for at in own]]
            points = points - np.array([views[at].start for at in own], np.int64)
            inside = ((points >= 0) & (points < [len(views[at]) for at in own])).all(1)
            if own:
                points = distinct(list(points[inside].T), int(inside.sum()))
                seen.append(replace(part, dimensions=tuple(own), points=points))
        cells[crossed(seen, len(dimensions))] = True
    return np.atleast_2d(cells)
