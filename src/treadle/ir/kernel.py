"""GPU kernels in their final form, which code generators print and the simulator runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from treadle.errors import Source
from treadle.ir.calls import WARP_CALLS, Callee, Extern, Pointer, Text
from treadle.ir.expr import Expr, Var
from treadle.ir.memory import Buffer, Thread
from treadle.ir.stmt import Stmt

WARP_SIZE = 32
# Every buffer that a kernel declares starts at a multiple of this many bytes.
VECTOR_BYTES = 16
# Dynamic shared memory starts at a multiple of this many bytes, and no buffer can ask for more.
MOST_ALIGNMENT = 128
# Tensor cores can load or store a tile only if its address and stride are multiples of these.
TILE_ADDRESS_BYTES, TILE_STRIDE_BYTES = 32, 16

Dimensions = tuple[Expr, Expr, Expr]


class Role(StrEnum):
    """A fragment's role in D = A B + C. The value is also the suffix of its scope's name."""

    A = "matrix_a"
    B = "matrix_b"
    ACCUMULATOR = "accumulator"


class Layout(StrEnum):
    ROWS = "row_major"
    COLUMNS = "col_major"


@dataclass(eq=False, repr=False, kw_only=True)
class Fragments(Buffer):
    """wmma tiles that a warp holds in its registers. The shape and the index count whole tiles.

    Only these calls use it, each the value of an `Evaluate`, with a `Pointer` for each fragment:

        fill_fragment(fragment, value)
        load_matrix_sync(fragment, memory, stride, layout)
        store_matrix_sync(fragment, memory, stride, layout)
        mma_sync(d, a, b, c)

    A load or a store that is not proved aligned has a fifth operand, which points to the warp's own
    bytes of shared memory. A tile that turns out to be misaligned goes through those.
    """

    role: Role
    mnk: tuple[int, int, int]
    # None for an accumulator, where each load and store has its own.
    layout: Layout | None

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and the columns of one fragment."""
        m, n, k = self.mnk
        return {Role.A: (m, k), Role.B: (k, n), Role.ACCUMULATOR: (m, n)}[self.role]

    def lines(self, layout: Layout) -> tuple[int, int]:
        """How many contiguous rows (or columns) a tile has in memory, and their length."""
        return self.tile if layout is Layout.ROWS else self.tile[::-1]

    def scratch_stride(self, layout: Layout) -> int:
        return max(self.lines(layout)[1], TILE_STRIDE_BYTES // self.dtype.bytes)


def is_warp_call(expr: Expr) -> bool:
    return isinstance(expr, Extern) and expr.callee is Callee.BUILTIN and expr.name in WARP_CALLS


def place_of(pointer: Expr) -> tuple[Buffer, Expr]:
    """The buffer and the flat offset that a `Pointer` names."""
    assert isinstance(pointer, Pointer) and isinstance(pointer.element.source, Buffer)
    return pointer.element.source, pointer.element.indices[0]


def numbers_in(call: Extern) -> list[Expr]:
    """The scalars to evaluate before a call: its numeric operands, and its pointers' offsets."""
    kept = (each for each in call.operands if not isinstance(each, Text))
    return [place_of(each)[1] if isinstance(each, Pointer) else each for each in kept]


@dataclass(frozen=True, eq=False)
class DeviceKernel:
    """One GPU kernel: its parameters, its launch configuration, and each thread's code.

    The body has only `Store`, `If`, `While`, `Let`, `Evaluate`, `Block`, `Barrier`, and serial or
    unrolled `For`. Its blocks declare only private buffers and `Fragments`, of constant size. Every
    access has one flat index. Every value is a scalar, except in a vector copy: a `Store` of a
    `Load`, each at a `Ramp` of stride one, which moves 4, 8 or 16 bytes. On CUDA both its addresses
    are multiples of that size.

    A call is to C or to a `Builtin`. Unless it is a pure function of numbers, it is the whole value
    of a `Let` or an `Evaluate`. A `Pointer` or a `Text` is only ever an operand of such a call.
    """

    # Such as "add_kernel". It may hold any character.
    name: str
    # The stage that the kernel computes, and the user's line that declared it.
    stage: str
    source: Source
    # The parameters are the buffers and then the scalars. No written buffer overlaps another.
    buffers: tuple[Buffer, ...]
    written: frozenset[Buffer]
    # Every variable in the body, the launch size or a buffer's shape that the host supplies.
    scalars: tuple[Var, ...]
    # The variable that stands for each of blockIdx and threadIdx, if it has one.
    indices: Mapping[Thread, Var]
    # As x, y and z. A launch with no blocks is skipped.
    grid: Dimensions
    block: Dimensions
    shared: tuple[Buffer, ...]
    # If set, the shared buffers lie at these byte offsets in dynamic shared memory.
    dynamic_offsets: tuple[Expr, ...] | None
    shared_bytes: Expr
    body: Stmt
    # Every shared buffer starts at a multiple of this many bytes.
    shared_alignment: int = VECTOR_BYTES


@dataclass(frozen=True, slots=True, eq=False)
class Launch(Stmt):
    """Host code that launches a kernel. Its buffers and variables are the host's own objects."""

    kernel: DeviceKernel
