"""Lay out a kernel's shared memory, and spill oversized private buffers to device memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import ceil_divide, linear
from treadle.errors import LimitError
from treadle.ir.expr import Expr, IntImm, index_constant
from treadle.ir.kernel import TILE_ADDRESS_BYTES, VECTOR_BYTES, Fragments
from treadle.ir.memory import BLOCK_AXES, GLOBAL, THREAD_AXES, Buffer, Sharing
from treadle.ir.printer import format_shape
from treadle.ir.stmt import Block, Stmt
from treadle.ir.walk import Place, all_expressions, pointers, redeclare, relocate, statements
from treadle.passes.gpu.launch_config import LaunchConfig
from treadle.passes.gpu.lifetimes import packed_offsets
from treadle.passes.remarks import Topic, remark

# Drivers keep private arrays on a stack, and set it aside for every thread that could run: this
# much takes 1 GiB of an H100.
_MOST_PRIVATE_BYTES = 4 << 10
_MOST_PRIVATE_BYTES_PER_BLOCK = 1 << 20
# Less shared memory than this does not limit how many blocks run at once.
_LEAST_REUSED_BYTES, _MOST_REUSED = 16 << 10, 32


def declared_in_order(body: Stmt) -> list[Buffer]:
    blocks = [each for each in statements(body) if isinstance(each, Block)]
    return list(dict.fromkeys(buffer for each in blocks for buffer in each.buffers))


def is_shared(buffer: Buffer) -> bool:
    return buffer.scope.sharing is Sharing.BLOCK and not buffer.scope.is_device_memory


def bytes_of(buffer: Buffer, facts: Facts, alignment: int = VECTOR_BYTES) -> Linear:
    """Its size, rounded up so that the next buffer is aligned."""
    exact = linear(buffer.element_count, facts) * buffer.dtype.bytes
    return ceil_divide(exact, Linear.of(alignment), facts) * alignment


def spill(body: Stmt, config: LaunchConfig) -> tuple[Stmt, list[Buffer]]:
    """Give each block or thread a slice of a temporary, in place of each spilled buffer.

    The accesses are flat. Returns the new body, and the temporaries for the host to allocate.
    """
    per_block = config.position(THREAD_AXES)[1]
    threads = min(config.facts.greatest(per_block), config.gpu.threads_per_block)
    room = min(_MOST_PRIVATE_BYTES, _MOST_PRIVATE_BYTES_PER_BLOCK // max(threads, 1))
    moves: dict[Buffer, Callable[[tuple[Expr, ...]], Place]] = {}
    temporaries = []
    pointed_to = {each.element.source for each in pointers(all_expressions(body))}
    for buffer in declared_in_order(body):
        count = linear(buffer.element_count, config.host_facts)
        is_private = buffer.scope.sharing is Sharing.THREAD
        if not buffer.scope.is_device_memory:
            if not is_private:
                continue
            if not count.terms and count.constant * buffer.dtype.bytes <= room:
                room -= count.constant * buffer.dtype.bytes
                continue
            why = "its size is symbolic" if count.terms else "it is too large for one thread"
            hint = "compute it at a loop further in, where its region is small and fixed"
            remark(Topic.SLOW_STORAGE, buffer, f"is kept in device memory, because {why}", hint)
        owner, owners = config.position((*THREAD_AXES, *BLOCK_AXES) if is_private else BLOCK_AXES)
        # The threads' slices are interleaved, so that a warp reads adjacent elements. But a callee
        # takes the elements behind a pointer to be adjacent.
        interleaves = is_private and buffer not in pointed_to
        shape = (count.expr(), owners.expr()) if interleaves else (owners.expr(), count.expr())
        twin = replace(buffer, shape=shape, scope=GLOBAL, strides=None, double_buffered=False)
        start, stride = (owner, owners) if interleaves else (owner * count, Linear.of(1))
        moves[buffer] = _slice(twin, start, stride)
        temporaries.append(twin)
    if not moves:
        return body, []
    return redeclare(relocate(body, moves), dict.fromkeys(moves)), temporaries


def _slice(twin: Buffer, start: Linear, stride: Linear) -> Callable[[tuple[Expr, ...]], Place]:
    return lambda indices: (twin, ((start + Linear.of(indices[0]) * stride).expr(),))


@dataclass(frozen=True)
class SharedLayout:
    buffers: tuple[Buffer, ...]
    dynamic_offsets: tuple[Expr, ...] | None
    total: Expr
    alignment: int


def lay_out_shared(body: Stmt, config: LaunchConfig) -> SharedLayout:
    """Raises LimitError if the kernel needs more shared memory than a block has."""
    facts, declared = config.host_facts, declared_in_order(body)
    buffers = [buffer for buffer in declared if is_shared(buffer)]
    has_tiles = any(isinstance(buffer, Fragments) for buffer in declared)
    least = TILE_ADDRESS_BYTES if has_tiles else VECTOR_BYTES
    alignment = max([least, *(each.base_alignment for each in buffers)])
    offsets, total = [], Linear.of(0)
    for buffer in buffers:
        offsets.append(total.expr())
        total += bytes_of(buffer, facts, alignment)
    is_reused = False
    if not total.terms and total.constant > _LEAST_REUSED_BYTES and len(buffers) <= _MOST_REUSED:
        sizes = {each: bytes_of(each, facts, alignment).constant for each in buffers}
        starts = packed_offsets(body, buffers, sizes)
        end = max(start + sizes[each] for start, each in zip(starts, buffers, strict=True))
        if is_reused := end < total.constant:
            offsets, total = [*map(index_constant, starts)], Linear.of(end)
    if (needed := facts.least(total)) > config.gpu.shared_bytes:
        ranked = sorted(buffers, key=lambda each: -facts.least(bytes_of(each, facts)))
        shares = ", ".join(
            f"{each.name} {format_shape(each.shape)} takes {facts.least(bytes_of(each, facts)):,}"
            for each in ranked[:4]
        )
        raise LimitError(
            f"the kernel of {config.stage} needs {needed:,} bytes of shared memory, and a block "
            f"can have {config.gpu.shared_bytes:,}: {shares}",
            source=ranked[0].source,
            hint=f"compute {ranked[0].name} at a loop further in, or use smaller tiles",
        )
    is_static = (
        all(isinstance(buffer.element_count, IntImm) for buffer in buffers)
        and not is_reused
        and total.constant <= config.gpu.static_shared_bytes
        and all(buffer.scope.name != "shared.dyn" for buffer in buffers)
    )
    dynamic_offsets = None if is_static else tuple(offsets)
    return SharedLayout(tuple(buffers), dynamic_offsets, total.expr(), alignment)
