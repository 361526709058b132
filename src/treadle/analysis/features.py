"""Features of a lowered loop nest, as a row of numbers for a cost model.

They describe the statements that run most often: their loops, their strides in memory, and
how much of it would pass through caches of several sizes.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.arith.evaluate import evaluate
from treadle.ir.expr import Expr, Load, Var
from treadle.ir.memory import THREAD_AXES, Buffer, Sharing, Thread
from treadle.ir.stmt import Evaluate, For, Function, If, Let, LoopKind, Stmt, Store
from treadle.ir.walk import bodies, declared_buffers, loads
from treadle.target.cpu import CACHE_LINE, Capacities

_STATEMENTS, _LOOPS, _ACCESSES = 3, 6, 4
_CACHES = 1 << 9, 1 << 12, 1 << 15, 1 << 19, 1 << 23
_PER_STATEMENT = 14 + len(_CACHES) + 3 * _LOOPS + 5 * _ACCESSES
WIDTH = 1 + len(Sharing) + _STATEMENTS * _PER_STATEMENT
# Stands for a symbolic size. It is the same for all candidates, which is what matters.
_NOMINAL_SIZE = 1000

Values = dict[Expr, Any]


def _values(roots: Sequence[Expr], known: Values, lets: Sequence[Let] = ()) -> list[Any]:
    def value_of(node: Expr) -> Any:
        return np.asarray(known.get(node, [_NOMINAL_SIZE]) if isinstance(node, Var) else [1])

    known = dict(known)
    for let in lets:
        known[let.var] = evaluate([let.value], value_of)[0] if let.var.dtype.is_integer else [1]
    return evaluate(roots, value_of)


def _bytes(buffer: Any) -> float:
    return float(_values([buffer.element_count], {})[0][0]) * int(buffer.dtype.bytes)


@dataclass(frozen=True)
class _Site:
    """A statement, under its loops of more than one iteration."""

    stmt: Store | Evaluate
    loops: tuple[For, ...]
    extents: tuple[int, ...]
    starts: Values
    lets: tuple[Let, ...]
    # How many loops lie outside each of its guards.
    guards: tuple[int, ...]

    @property
    def iterations(self) -> float:
        return float(math.prod(self.extents))

    def product(self, *marks: LoopKind | Thread) -> int:
        pairs = zip(self.loops, self.extents, strict=True)
        return math.prod(n for loop, n in pairs if loop.kind in marks or loop.thread in marks)


def _sites(stmt: Stmt, outer: Sequence[Stmt], starts: Values) -> Iterator[_Site]:
    if not isinstance(stmt, Store | Evaluate):
        inside = starts | {stmt.var: [0]} if isinstance(stmt, For) else starts
        for body in bodies(stmt):
            yield from _sites(body, [*outer, stmt], inside)
        return
    lets = tuple(each for each in outer if isinstance(each, Let))
    every = [each for each in outer if isinstance(each, For)]
    sizes = _values([each.extent for each in every], starts, lets)
    # A bound that is read from data comes out as zero.
    extents = {
        loop: 16 if loop.extent.has_loads else int(size[0])
        for loop, size in zip(every, sizes, strict=True)
    }
    loops = tuple(each for each in every if extents[each] > 1)
    depths = itertools.accumulate(each in loops for each in outer)
    guards = tuple(depth for each, depth in zip(outer, depths, strict=True) if isinstance(each, If))
    yield _Site(stmt, loops, tuple(extents[each] for each in loops), starts, lets, guards)


@dataclass(frozen=True)
class _Access:
    buffer: Buffer
    # In elements, for one iteration of each loop.
    strides: list[float]
    # For each level, the bytes that its loops touch, in whole cache lines. The last has no loops.
    footprints: list[float]
    moves: list[bool]


def _access(site: _Site, load: Load) -> _Access:
    """Indices are evaluated after one iteration of each loop, and at the end of each inner nest."""
    count, buffer = len(site.loops), load.source
    assert isinstance(buffer, Buffer)
    lasts = np.triu(np.ones((count, count), np.int64)) * (np.array(site.extents, np.int64) - 1)
    points = np.vstack([np.zeros((1, count), np.int64), np.eye(count, dtype=np.int64), lasts])
    known = site.starts | {loop.var: points[:, at] for at, loop in enumerate(site.loops)}
    shape = [float(each[0]) for each in _values(buffer.shape, {})]
    strides, lines = np.zeros(count), np.full(count, float(buffer.dtype.bytes))
    moves = np.zeros(count, bool)
    for at, (index, value) in enumerate(
        zip(load.indices, _values(load.indices, known, site.lets), strict=True)
    ):
        moved = np.abs(np.broadcast_to(value, 2 * count + 1).astype(float) - float(value[0]))
        uses = np.array([loop.var in index.variables for loop in site.loops], bool)
        uses |= moved[1 : count + 1] > 0
        distinct = np.cumprod(np.where(uses, site.extents, 1)[::-1], dtype=float)[::-1]
        strides += moved[1 : count + 1] * math.prod(shape[at + 1 :])
        lines *= distinct if index.has_loads else np.minimum(moved[count + 1 :] + 1, distinct)
        moves |= uses
        if at == len(load.indices) - 1 and not at < len(shape) - 1:
            row = np.minimum(moved[count + 1 :] + 1, distinct) * buffer.dtype.bytes
            whole = min(CACHE_LINE, max(shape[-1], 1) * buffer.dtype.bytes)
            lines *= np.ceil(row / whole) * whole / row
    return _Access(buffer, list(strides), [*lines, buffer.dtype.bytes], list(moves))


def _traffic(site: _Site, accesses: Sequence[_Access], cache: int) -> float:
    """The bytes that enter a cache, if it holds all that one run of some inner nest touches."""
    for level in range(len(site.loops) + 1):
        touched = sum(each.footprints[level] for each in accesses)
        if touched <= cache:
            break
    # What the next loop out does not move stays in the cache.
    stays = [level > 0 and not each.moves[level - 1] for each in accesses]
    return sum(
        each.footprints[level] * math.prod(site.extents[: level - is_kept])
        for each, is_kept in zip(accesses, stays, strict=True)
    )


def _padded(rows: Sequence[Sequence[float]], count: int, width: int) -> list[float]:
    numbers = [number for row in rows[:count] for number in row]
    return numbers + [0.0] * (count * width - len(numbers))


def _described(site: _Site, machine: Capacities) -> list[float]:
    stmt, depth = site.stmt, len(site.loops)
    stored = [Load(stmt.buffer, stmt.indices)] if isinstance(stmt, Store) else []
    touched = {each.serial: each for each in (*stored, *loads([stmt.value]))}.values()
    accesses = [_access(site, each) for each in touched]
    reduces = [not each for each in accesses[0].moves] if stored else [False] * depth
    summed = max((at for at in range(depth) if reduces[at]), default=-1)
    lanes = max(machine.lanes // max(stmt.value.dtype.bytes, 1), 1)
    vector, tasks = site.product(LoopKind.VECTORIZED), site.product(LoopKind.PARALLEL)
    vectors, threads = -(-vector // lanes), machine.cores
    kinds = list(LoopKind)
    loops = [
        (site.extents[at], kinds.index(site.loops[at].kind), reduces[at]) for at in range(depth)
    ]
    memory = [
        (
            each.strides[-1] if depth else 0,
            each.strides[summed] if depth else 0,
            each.footprints[max(summed, 0)],
            _bytes(each.buffer),
            each.buffer.scope.sharing,
        )
        for each in accesses
    ]
    return [
        site.iterations,
        site.iterations / vector * vectors,
        sum(math.prod(site.extents[:level]) for level in site.guards),
        tasks,
        100 * tasks / (-(-tasks // threads) * threads),
        vector,
        100 * vector / (vectors * lanes),
        site.product(LoopKind.UNROLLED),
        site.product(LoopKind.UNROLLED) * vectors,
        # The registers that the innermost reduction's accumulators take, and for how long.
        math.prod(site.extents[summed + 1 :]) / vector * vectors,
        math.prod(itertools.takewhile(bool, (n * r for n, _, r in loops[summed::-1]))),
        site.product(Thread.BLOCK_X, Thread.BLOCK_Y, Thread.BLOCK_Z),
        site.product(*THREAD_AXES),
        site.product(Thread.VIRTUAL),
        *(_traffic(site, accesses, cache) for cache in _CACHES),
        *_padded(loops[::-1], _LOOPS, 3),
        *_padded(memory, _ACCESSES, 5),
    ]


def features_of(function: Function, machine: Capacities) -> np.ndarray[Any, Any]:
    """`WIDTH` numbers, as logarithms. `machine` is counted in bytes."""
    sites = sorted(_sites(function.body, [], {}), key=lambda site: -site.iterations)
    buffers = declared_buffers(function.body)
    row = [
        sum(site.iterations for site in sites),
        *(sum(_bytes(x) for x in buffers if x.scope.sharing is each) for each in Sharing),
        *_padded(
            [_described(x, machine) for x in sites[:_STATEMENTS]], _STATEMENTS, _PER_STATEMENT
        ),
    ]
    return np.array(np.log2(1 + np.abs(np.array(row, np.float64))), np.float32)
