"""GPU kernels in their final form, which code generators print and the simulator runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from treadle.errors import Source
from treadle.ir.expr import Expr, Var
from treadle.ir.memory import Buffer, Thread
from treadle.ir.stmt import Stmt

WARP_SIZE = 32
# Every buffer that a kernel declares starts at a multiple of this many bytes.
VECTOR_BYTES = 16

Dimensions = tuple[Expr, Expr, Expr]


@dataclass(frozen=True, eq=False)
class DeviceKernel:
    """What every thread of one launch runs.

    The body has only `Store`, `If`, `Let`, `Block`, `Barrier`, and serial or unrolled `For`. Its
    blocks declare only private buffers of constant size. Every access has one flat index. Every
    value is a scalar, except in a vector copy: a `Store` of a `Load`, each at a `Ramp` of stride
    one, which moves 4, 8 or 16 bytes. On CUDA both its addresses are multiples of that size.
    """

    # Such as "add_kernel". It may hold any character.
    name: str
    # The stage that the kernel computes, and the user's line that declared it.
    stage: str
    source: Source
    # The parameters are the buffers and then the scalars. No written buffer overlaps another.
    buffers: tuple[Buffer, ...]
    written: frozenset[Buffer]
    # Every variable in the body, the launch shape or a buffer's shape that the host supplies.
    scalars: tuple[Var, ...]
    # The variable that stands for each of blockIdx and threadIdx, if it has one.
    indices: Mapping[Thread, Var]
    # As x, y and z. A launch with no blocks is skipped.
    grid: Dimensions
    block: Dimensions
    shared: tuple[Buffer, ...]
    # If set, the shared buffers lie at these byte offsets in memory that the launch asks for.
    dynamic_offsets: tuple[Expr, ...] | None
    shared_bytes: Expr
    body: Stmt


@dataclass(frozen=True, slots=True, eq=False)
class Launch(Stmt):
    """Host code that starts a kernel, on the host's buffers and variables of the same identity."""

    kernel: DeviceKernel
