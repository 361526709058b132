"""The last GPU pass: lay out a kernel's memory, vectorize its accesses, and emit its launch."""

from treadle.arith.linear import Linear
from treadle.arith.simplify import ceil_divide, fits, minimum
from treadle.ir.dtypes import INDEX, INT32, INT64
from treadle.ir.expr import TRUE, Cast, Expr, SizeVar, Var
from treadle.ir.kernel import DeviceKernel, Launch
from treadle.ir.memory import BLOCK_AXES, THREAD_AXES
from treadle.ir.stmt import NOTHING, Block, For, If, Let, Stmt, block
from treadle.ir.walk import (
    outer_buffers,
    outer_variables,
    redeclare,
    substitute_in,
    written_buffers,
)
from treadle.passes.gpu.calls import legalise_calls
from treadle.passes.gpu.launch_alignment import pad_aligned_buffers
from treadle.passes.gpu.launch_config import LaunchConfig
from treadle.passes.gpu.memory import SharedLayout, lay_out_shared, spill
from treadle.passes.gpu.tensor_cores import place_fragments
from treadle.passes.gpu.vector_copies import Vectorizer


def launch(body: Stmt, name: str, config: LaunchConfig) -> Stmt:
    """`body` has flat accesses."""
    if body is NOTHING:
        return NOTHING
    body = place_fragments(legalise_calls(body, config), config)
    body, temporaries = spill(pad_aligned_buffers(body, config.host_facts), config)
    shared = lay_out_shared(body, config)
    body = redeclare(body, dict.fromkeys(shared.buffers))
    grid = _Grid(config)

    def start(title: str, version: Stmt) -> Stmt:
        return Launch(_kernel(title, substitute_in(version, grid.shifts), grid, shared, config))

    aligned = Vectorizer(config, temporaries, may_assume=True)
    stmt = start(name, aligned.visit(body, config.facts))
    if aligned.assumptions is not TRUE:
        general = Vectorizer(config, temporaries, may_assume=False).visit(body, config.facts)
        reason = "vector accesses need these alignments, and a second kernel runs without them"
        stmt = If(aligned.assumptions, stmt, start(f"{name}_unaligned", general), reason)
    return block([grid.repeated(stmt)], temporaries)


class _Grid:
    """A grid that may be longer than one launch allows is launched in slices."""

    def __init__(self, config: LaunchConfig) -> None:
        facts = config.host_facts
        self.extents: list[Expr] = []
        self.shifts: dict[Var, Expr] = {}
        self._slices: list[tuple[Var, Expr, Var, Expr]] = []
        for axis, limit in zip(BLOCK_AXES, config.gpu.grid_limits, strict=True):
            extent = Linear.of(config.extent(axis))
            if not facts.proves(-extent + limit):
                var, index = Var(f"{axis}.slice", INDEX), config.indices[axis]
                dtype = INT32 if fits(extent, INT32, facts) else INT64
                first = SizeVar(f"first block {axis[-1]}", dtype, config.source)
                count = ceil_divide(extent, Linear.of(limit), facts).expr()
                self._slices.append((var, count, first, (Linear.of(var) * limit).expr()))
                self.shifts[index] = (Linear.of(Cast(INDEX, first)) + Linear.of(index)).expr()
                extent = minimum(extent - Linear.of(Cast(INDEX, first)), Linear.of(limit), facts)
            self.extents.append(extent.expr())

    def repeated(self, stmt: Stmt) -> Stmt:
        for var, count, first, start in self._slices:
            stmt = For(var, count, Let(first, Cast(first.dtype, start), stmt))
        return stmt


def _kernel(
    name: str, body: Stmt, grid: _Grid, shared: SharedLayout, config: LaunchConfig
) -> DeviceKernel:
    whole = Block((body,), shared.buffers)
    buffers, written = outer_buffers(whole), written_buffers(body)
    x, y, z = map(config.extent, THREAD_AXES)
    used = {*outer_variables(whole), *(v for n in (*grid.extents, x, y, z) for v in n.variables)}
    scalars = sorted(used - set(config.indices.values()), key=lambda var: var.serial)
    return DeviceKernel(
        name,
        config.stage,
        config.source,
        # Inputs first, as in the function's own arguments.
        tuple(sorted(buffers, key=lambda buffer: buffer in written)),
        frozenset(buffer for buffer in buffers if buffer in written),
        tuple(scalars),
        config.indices,
        (grid.extents[0], grid.extents[1], grid.extents[2]),
        (x, y, z),
        shared.buffers,
        shared.dynamic_offsets,
        shared.total,
        body,
        shared.alignment,
    )
