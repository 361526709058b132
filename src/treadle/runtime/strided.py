"""Strided layouts of device arrays, and kernels that copy them to and from compact ones."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from treadle.codegen.c.source import device_code
from treadle.errors import Source
from treadle.ir.dtypes import INDEX, INT64, as_dtype
from treadle.ir.expr import ONE, ZERO, Expr, Load, SizeVar, Var, index_constant
from treadle.ir.kernel import DeviceKernel
from treadle.ir.memory import GLOBAL, Buffer, Thread
from treadle.ir.stmt import If, Store
from treadle.runtime.backend import Backend, Launcher, LaunchShape, Memory
from treadle.target import Target

_THREADS = 256


@dataclass(frozen=True)
class Layout:
    """Where an array's elements lie. Everything but the shape is in bytes."""

    # That of the element whose indices are all zero.
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_size: int

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.item_size

    @property
    def span(self) -> range:
        """The addresses from its lowest byte to its highest."""
        if 0 in self.shape:
            return range(self.address, self.address)
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)
        return range(self.address + low, self.address + high + self.item_size)

    @property
    def is_plain(self) -> bool:
        """Whether it is compact, and aligned as a GPU needs its elements to be."""
        is_compact = [stride for _, stride in self.runs(self.item_size)] in ([], [self.item_size])
        return 0 in self.shape or (is_compact and self.address % self.item_size == 0)

    @property
    def is_nested(self) -> bool:
        """Whether each stride spans all the dimensions of smaller stride, as in a sliced array."""
        reach = self.item_size
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < reach:
                return 0 in self.shape
            reach += (size - 1) * stride
        return True

    def runs(self, unit: int) -> list[tuple[int, int]]:
        """The fewest sizes and strides that visit its bytes in order, `unit` at a time."""
        merged: list[tuple[int, int]] = []
        dimensions = [*zip(self.shape, self.strides, strict=True), (self.item_size // unit, unit)]
        for size, stride in dimensions:
            if size != 1:
                outer = merged.pop()[0] if merged and merged[-1][1] == size * stride else 1
                merged.append((outer * size, stride))
        return merged


def compact_strides(shape: tuple[int, ...], item_size: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[at + 1 :]) * item_size for at in range(len(shape)))


def _kernel(rank: int, unit: int, gathers: bool) -> DeviceKernel:
    """Each thread copies one unit. Its scalars are those that `copy` passes."""
    here, dtype = Source(__file__, 1), as_dtype(f"uint{8 * unit}")
    count, room, first = (SizeVar(name, INT64, here) for name in ("count", "room", "first"))
    sizes = [SizeVar(f"size{at}", INT64, here) for at in range(rank)]
    strides = [Var(f"step{at}", INT64, here) for at in range(rank)]
    compact = Buffer("compact", (count.astype(INDEX),), dtype, here, GLOBAL)
    spread = Buffer("spread", (room.astype(INDEX),), dtype, here, GLOBAL)
    block, thread = Var("block", INDEX), Var("thread", INDEX)
    position = block * _THREADS + thread
    rest: Expr = position
    offset: Expr = first.astype(INDEX)
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        offset += rest % size.astype(INDEX) * stride.astype(INDEX)
        rest //= size.astype(INDEX)
    if gathers:
        copy = Store(compact, (position,), Load(spread, [offset]))
    else:
        copy = Store(spread, (offset,), Load(compact, [position]))
    return DeviceKernel(
        name="gather" if gathers else "scatter",
        stage="the copy of a strided array",
        source=here,
        buffers=(compact, spread),
        written=frozenset([copy.buffer]),
        scalars=(count, room, first, *sizes, *strides),
        indices={Thread.BLOCK_X: block, Thread.THREAD_X: thread},
        grid=((count.astype(INDEX) + (_THREADS - 1)) // _THREADS, ONE, ONE),
        block=(index_constant(_THREADS), ONE, ONE),
        shared=(),
        dynamic_offsets=None,
        shared_bytes=ZERO,
        body=If(position < count.astype(INDEX), copy),
    )


@functools.cache
def _launcher(backend: Backend, rank: int, unit: int, gathers: bool) -> Launcher:
    return backend.load(device_code([_kernel(rank, unit, gathers)], Target(backend.target_kind)))[0]


def copy(backend: Backend, layout: Layout, spread: Memory, compact: Memory, gathers: bool) -> None:
    """Gather from `spread`, which is the layout's span, into `compact`; or else scatter back."""
    unit = math.gcd(layout.address, layout.item_size)
    runs, count = layout.runs(unit), layout.byte_count // unit
    numbers = [count, spread.size // unit, (layout.address - spread.address) // unit]
    numbers += [size for size, _ in runs] + [stride // unit for _, stride in runs]
    shape = LaunchShape((-(-count // _THREADS), 1, 1), (_THREADS, 1, 1), 0)
    launch = _launcher(backend, len(runs), unit, gathers)
    launch(shape, [compact, spread], [np.int64(each) for each in numbers])
