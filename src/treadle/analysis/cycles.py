"""A rough estimate of the cycles that each loop nest of a schedule takes on a CPU.

It only has to tell what matters from what does not, so the figures are those of a typical core.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from treadle.analysis.counting import Numbers
from treadle.arith.evaluate import evaluate
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Binary, Call, Cast, Expr, Indexable, Load, Op, Select, Var
from treadle.ir.memory import Buffer
from treadle.ir.stmt import LoopKind
from treadle.ir.walk import loads, post_order
from treadle.lowering.nest import Loop, Nest
from treadle.lowering.placement import enclosing
from treadle.lowering.record import Layout
from treadle.lowering.windows import slide_of
from treadle.target.cpu import CACHE_LINE, Processor

# Operations, and loads, that start in each cycle.
_WIDTH = 2
# An addition waits this long for the one before it.
_LATENCY = 4
_CALL, _DIVISION = 20, 8
_CHEAP_CALLS = ("abs", "negative", "floor", "ceil", "trunc", "reinterpret", "isnan", "fma")
# For each byte of an array that overflows the private cache.
STREAMED_BYTE = 0.12
# For each access that fetches a cache line of its own.
_MISS = 6
# The first-level cache: its size, the bytes of one way, and the lines that stay in it for sure.
_L1_BYTES, _WAY_BYTES, _SAFE_LINES = 32 << 10, 4096, 64
# LLVM unrolls an inner loop of this length, and vectorizes the next one if its strides are short.
_SHORT_LOOP, SHORT_STRIDE = 8, 4
# The extent of a loop whose bounds are data, and the stride of an array that is given with any.
_ASSUMED_EXTENT, _ASSUMED_STRIDE = 16, 1024
# Indices are evaluated at this many iterations.
_SAMPLES = 33


@dataclass(frozen=True, eq=False)
class Level:
    """A loop of more than one iteration."""

    loop: Loop
    nest: Nest
    extent: int
    kind: LoopKind


@dataclass(frozen=True, eq=False)
class Access:
    tensor: Indexable
    writes: bool
    element_bytes: int
    buffer_bytes: float
    # In elements. None where data picks the element. A loop that does not move it is left out.
    strides: Mapping[Loop, int | None]

    def stride(self, level: Level) -> int | None:
        return self.strides.get(level.loop, 0)


@dataclass(frozen=True)
class Jump:
    """`far` passes over so many cache lines that they are gone when `near` wants the rest."""

    access: Access
    far: Level
    near: Level


@dataclass(frozen=True, eq=False)
class Estimate:
    nest: Nest
    machine: Processor
    # The loops of other stages around it, and its own. Outermost first.
    around: tuple[Level, ...]
    own: tuple[Level, ...]
    accesses: tuple[Access, ...]
    # How often its formula is evaluated, and the operations in that.
    steps: float
    operations: float

    @property
    def levels(self) -> tuple[Level, ...]:
        return self.around + self.own

    @property
    def lanes(self) -> int:
        widest = max(each.element_bytes for each in self.accesses)
        return max(self.machine.vector_bytes // widest, 1)

    def with_innermost(self, level: Level, extent: int, kind: LoopKind) -> "Estimate":
        """As it would be with this many iterations of `level` moved inside the other loops."""
        own = [e for e in self.own if e is not level]
        return replace(self, own=(*own, replace(level, extent=extent, kind=kind)))

    def is_chained(self, level: Level) -> bool:
        """Whether LLVM must keep its iterations in order."""
        reduction = self.nest.reduction
        if reduction is None or not level.loop.axis.reduces:
            return False
        return any(each.dtype.is_float for each in self.nest.body) or len(self.nest.body) > 1

    @property
    def vector_level(self) -> Level | None:
        """The loop that the schedule vectorizes, or else the one that LLVM is likely to."""
        if asked := [each for each in self.levels if each.kind is LoopKind.VECTORIZED]:
            return asked[-1]
        if (level := self.innermost) is None or self.is_chained(level):
            return None
        return level if all(is_adjacent(each.stride(level)) for each in self.accesses) else None

    @property
    def innermost(self) -> Level | None:
        """The innermost loop that is not unrolled."""
        count = 1
        for level in reversed(self.levels):
            count *= 1 if level.kind is LoopKind.UNROLLED else level.extent
            if count > _SHORT_LOOP:
                return level
        return None

    def jumps(self) -> Iterator[Jump]:
        for access in (each for each in self.accesses if each.buffer_bytes > 2 * _L1_BYTES):
            run, lines, room, far = access.element_bytes, 1, _L1_BYTES // CACHE_LINE // 2, None
            for level in reversed(self.levels):
                stride = access.stride(level)
                if stride is None or run >= CACHE_LINE // 2:
                    break
                step = abs(stride) * access.element_bytes
                if step >= CACHE_LINE:
                    lines, far = lines * level.extent, far or level
                    # Lines that are a power of two apart compete for a few sets.
                    room = min(room, max(_L1_BYTES // math.gcd(step, _WAY_BYTES), _SAFE_LINES))
                elif step and far is not None and lines > room:
                    yield Jump(access, far, level)
                    break
                elif step:
                    run += step * (level.extent - 1)

    @property
    def missing(self) -> float:
        """The cycles that bad strides add."""
        counts = {
            (jump.access.tensor, jump.access.writes): self._count(jump) for jump in self.jumps()
        }
        return _MISS * sum(counts.values())

    def _count(self, jump: Jump) -> float:
        inside = self.levels[self.levels.index(jump.far) + 1 :]
        return self.steps / max(math.prod(each.extent for each in inside), 1)

    @property
    def computing(self) -> float:
        if not all(each.extent for each in self.levels):
            return 0
        vector, last = self.vector_level, self.innermost
        lanes = min(self.lanes, vector.extent) if vector else 1
        reads = [each for each in self.accesses if not each.writes]
        gathered = sum(not is_adjacent(each.stride(vector)) for each in reads) if vector else 0
        busy = max(self.operations, len(reads), 1) / lanes / _WIDTH + gathered / _WIDTH
        if vector is None and last is not None and self.is_chained(last):
            inside = self.levels[self.levels.index(last) + 1 :]
            chains = math.prod(each.extent for each in inside if not each.loop.axis.reduces)
            busy = max(busy, _LATENCY / chains)
        return self.steps * busy

    @property
    def streaming(self) -> float:
        """The cycles to pass once over each large array."""
        sizes = {
            each.tensor: min(each.buffer_bytes, self.steps * each.element_bytes)
            for each in self.accesses
            if each.buffer_bytes > self.machine.caches.private / 2
        }
        return STREAMED_BYTE * sum(sizes.values())

    @property
    def cycles(self) -> float:
        """On one core."""
        return self.computing + self.streaming + self.missing


def is_adjacent(stride: int | None) -> bool:
    """Whether a vector of elements this far apart is loaded whole, and perhaps shuffled."""
    return stride is not None and -1 <= stride <= SHORT_STRIDE


def operation_count(roots: Sequence[Expr]) -> float:
    """In additions, without the arithmetic of addresses."""
    count = 0
    for node in post_order(roots, lambda e: () if isinstance(e, Load) else e.operands):
        if node.dtype is INDEX:
            continue
        if isinstance(node, Call):
            count += 1 if node.name in _CHEAP_CALLS else _CALL
        elif node.has_calls and not any(each.has_calls for each in node.operands):
            count += _CALL
        elif isinstance(node, Binary | Cast | Select):
            count += _DIVISION if isinstance(node, Binary) and node.op is Op.DIV else 1
    return count


class Estimator:
    """Strides are found by evaluating indices at sample iterations, so any index has one."""

    def __init__(self, layout: Layout, sizes: Mapping[Var, int], machine: Processor) -> None:
        self._layout, self._machine = layout, machine
        self._known = {var: np.array([size]) for var, size in sizes.items()}
        self._random = np.random.default_rng(0)
        self._levels: dict[Nest, list[Level | None]] = {}

    def values(self, roots: Sequence[Expr], changed: Mapping[Var, Numbers] = {}) -> list[Numbers]:
        """At the sample iterations. What is loaded counts as zero."""

        def value_of(node: Expr) -> Numbers:
            zero = np.zeros(1, np.int64)
            return changed.get(node, self._known.get(node, zero)) if isinstance(node, Var) else zero

        return evaluate(roots, value_of)

    def number(self, extent: Expr) -> int:
        if extent.has_loads:
            return _ASSUMED_EXTENT
        return max(round(float(self.values([extent])[0].mean())), 0)

    def _levels_of(self, nest: Nest) -> list[Level | None]:
        """One for each loop. Its host's must be known already."""
        if nest not in self._levels:
            self._levels[nest] = []
            for loop in nest.loops:
                extent = self.number(loop.extent)
                self._known[loop.var] = self._random.integers(max(extent - 1, 1), size=_SAMPLES)
                level = Level(loop, nest, extent, loop.options.kind)
                self._levels[nest].append(level if extent != 1 else None)
        return self._levels[nest]

    def estimate(self, nest: Nest) -> Estimate:
        chain = list(enclosing(nest, len(nest.loops)))[::-1]
        levels = [e for each, depth in chain for e in self._levels_of(each)[:depth] if e]
        around = tuple(each for each in levels if each.nest is not nest)
        own = tuple(levels[len(around) :])
        sizes = [self.number(nest.expand(nest.extents[axis])) for axis in nest.roots]
        if (slide := slide_of(nest)) is not None:
            sizes[slide.dimension] = slide.step
        steps = math.prod(map(float, [*sizes, *(each.extent for each in around)]))
        element = [nest.positions[axis] for axis in nest.stage.op.axis]
        touched = [(Load(each, element), True) for each in nest.stage.tensors]
        touched += [(e.load, False) for e in nest.reads() if e.level == len(nest.loops)]
        accesses = tuple(self._access(nest, levels, *each) for each in touched)
        reduction = nest.reduction
        formulas = nest.body if reduction is None else reduction.source
        operations = operation_count(formulas) + (reduction is not None)
        return Estimate(nest, self._machine, around, own, accesses, steps, operations)

    def bytes_of(self, buffer: Buffer) -> float:
        return math.prod(float(self.number(each)) for each in buffer.shape) * buffer.dtype.bytes

    def _access(self, nest: Nest, levels: Sequence[Level], load: Load, writes: bool) -> Access:
        tensor, size = load.source, load.dtype.bytes
        buffer = self._layout.storage.buffers.get(tensor)
        if buffer is None or len(buffer.shape) != len(load.indices):
            return Access(tensor, writes, size, 0, {})
        shape = [self.number(each) for each in buffer.shape]
        pitches = [math.prod(shape[at + 1 :]) for at in range(len(shape))]
        if buffer.strides:
            pitches = [
                self.number(each) if each.variables <= self._known.keys() else _ASSUMED_STRIDE
                for each in buffer.strides
            ]
        indices = [nest.expand(each) for each in load.indices]
        # A region that is computed anew in each iteration of a loop does not move with that loop.
        home = self._layout.storage.nest_of.get(tensor)
        outside = enclosing(home, 0) if home is not None else ()
        fixed = {loop for each, depth in outside for loop in each.loops[:depth]}
        used = frozenset[Var]().union(*(each.variables for each in indices))
        moving = [e.loop for e in levels if e.loop.var in used and e.loop not in fixed]
        # Row 0 is at the samples, and each other row is one iteration further along one loop.
        steps = np.eye(len(moving) + 1, dtype=np.int64)[:, 1:, None]
        moved = {e.var: self._known[e.var] + steps[:, at] for at, e in enumerate(moving)}
        offsets = np.zeros((len(moving) + 1, _SAMPLES))
        for pitch, index in zip(pitches, self.values(indices, moved), strict=True):
            offsets += float(pitch) * index
        usual = np.sort(offsets[1:] - offsets[0], axis=1)[:, _SAMPLES // 2]
        picked = frozenset[Var]().union(*(each.variables for each in loads(indices)))
        strides = {
            loop: None if loop.var in picked else int(stride)
            for loop, stride in zip(moving, usual, strict=True)
        }
        return Access(tensor, writes, size, self.bytes_of(buffer), strides)
