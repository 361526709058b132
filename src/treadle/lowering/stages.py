"""`LoweredStage` and `AttachPoint`: the stages of a schedule as lowering sees them."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.arith.linear import Linear
from treadle.errors import Source
from treadle.schedule.plan import Plan
from treadle.tensor.operation import ComputeOp, Operation, Tensor
from treadle.tensor.scan import ScanOp


@dataclass(frozen=True, eq=False)
class AttachPoint:
    """The start of the body of loop `position` of `host`. Position -1 is before all its loops."""

    host: LoweredStage
    position: int
    source: Source


@dataclass(frozen=True, eq=False)
class Home:
    """For a scan's init or update: the scan results that it writes its rows into."""

    scan: ScanOp
    results: tuple[Tensor, ...]
    is_init: bool


@dataclass(eq=False)
class LoweredStage:
    """One computation of one operation."""

    op: ComputeOp
    plan: Plan
    # What the other stages' formulas read. A scan and hand-written code have whole buffers instead.
    tensors: tuple[Tensor, ...]
    # The operation as it first entered the schedule.
    declared: Operation
    attach_point: AttachPoint | None = None
    inlined: bool = False
    # Whether all of it is computed, because it is an argument or a result.
    whole: bool = False
    # Whether it is an attached argument, each of whose regions is also copied to the caller.
    written_through: bool = False
    # If one of these is negative, its readers are empty, and do not compute all of it.
    read_when: tuple[Linear, ...] = ()
    home: Home | None = None
    # Whether it is a scan that runs as one kernel.
    is_persistent: bool = False
    # For a scatter: how many of its innermost loops are solved, and whether GPU threads share it.
    solved_loops: int = 0
    is_atomic: bool = False

    @property
    def is_tensorized(self) -> bool:
        return any(self.plan.options_of(leaf).tensorization for leaf in self.plan.leaves)

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def placed_at(self) -> Source | None:
        """The user's line that attached or inlined it."""
        return self.plan.inlined_at if self.attach_point is None else self.attach_point.source

    @property
    def at_root(self) -> bool:
        return self.attach_point is None and not self.inlined


@dataclass(frozen=True)
class Program:
    # Producers first.
    stages: list[LoweredStage]
    # For each computed argument, the tensor that is written to it.
    delivered: dict[Tensor, Tensor]
