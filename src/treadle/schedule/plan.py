"""The scheduling state of a stage: its loops, their annotations, and its attach point."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from treadle.errors import Source
from treadle.ir.expr import Expr
from treadle.ir.memory import Scope, Thread
from treadle.ir.stmt import LoopKind
from treadle.schedule.relations import Relation, leaves_under
from treadle.tensor.axis import IterVar
from treadle.tensor.intrinsic import TensorIntrin
from treadle.tensor.operation import ComputeOp, Operation, Tensor


@dataclass(frozen=True, eq=False)
class Attachment:
    # The original operation of the consumer that it is attached to.
    host: Operation
    axis: IterVar
    source: Source


@dataclass(frozen=True, eq=False)
class Rolling:
    """A request to keep values from one iteration of the attach point to the next."""

    # The loop that `store_at` named, if it was that call.
    stored_at: Attachment | None = None


@dataclass(frozen=True, eq=False)
class Tensorization:
    intrinsic: TensorIntrin
    # Whether a partial tile is copied to padded scratch buffers, or runs as ordinary loops.
    pads: bool
    source: Source


@dataclass(frozen=True, eq=False)
class LoopOptions:
    kind: LoopKind = LoopKind.SERIAL
    thread: IterVar | None = None
    source: Source | None = None
    # This loop and those inside are unrolled if they have at most this many iterations in all.
    unroll_steps: int = 0
    tensorization: Tensorization | None = None
    # Whether the terms of this loop, and of those inside it, are reduced apart and then merged.
    is_run: bool = False

    @property
    def launched(self) -> Thread | None:
        """The block or thread axis that the loop is bound to. A virtual thread is neither."""
        thread = None if self.thread is None else self.thread.thread
        return None if thread is Thread.VIRTUAL else thread


@dataclass(frozen=True, eq=False)
class StorePredicate:
    condition: Expr
    source: Source


@dataclass(frozen=True, eq=False)
class PrefetchRequest:
    tensor: Tensor
    axis: IterVar
    offset: Expr


@dataclass(eq=False)
class Plan:
    """A stage's scheduling state. Lowering reads it; only primitives change it."""

    leaves: list[IterVar] = field(default_factory=list)
    relations: list[Relation] = field(default_factory=list)
    options: dict[IterVar, LoopOptions] = field(default_factory=dict)
    prefetches: list[PrefetchRequest] = field(default_factory=list)
    attachment: Attachment | None = None
    inlined_at: Source | None = None
    scope: Scope | None = None
    # By dimension: (factor, offset).
    alignments: dict[int, tuple[int, int]] = field(default_factory=dict)
    # Of a padded cache: the dimensions that are computed whole, whatever is read of them.
    whole_dimensions: list[int] = field(default_factory=list)
    # Whether it may read elements of its inputs that the unscheduled program does not.
    reads_whole: bool = False
    # What it computed before `cache_rows` made it a copy.
    formula: ComputeOp | None = None
    # Whether `pack` made it, for the sake of its layout.
    is_packed: bool = False
    rolling: Rolling | None = None
    # Whether an attached argument is written from its regions on a CPU, as it always is on a GPU.
    writes_through: bool = False
    double_buffered: bool = False
    store_predicate: StorePredicate | None = None
    # What each import_llvm pragma gave, and its line.
    imports: list[tuple[str, Source]] = field(default_factory=list)
    # For a scan that is one kernel.
    env_threads: list[IterVar] = field(default_factory=list)
    last_split: Source | None = None
    # For error messages: what happened to each axis that is no longer a loop.
    fates: dict[IterVar, str] = field(default_factory=dict)

    @property
    def launched(self) -> set[Thread]:
        """The block and thread axes that the loops are bound to."""
        return {thread for leaf in self.leaves if (thread := self.options_of(leaf).launched)}

    def copy(self) -> Self:
        """A plan that later changes to this one leave alone."""
        tables: dict[str, Any] = {
            name: each.copy() for name, each in vars(self).items() if isinstance(each, list | dict)
        }
        return replace(self, **tables)

    def options_of(self, axis: IterVar) -> LoopOptions:
        return self.options.get(axis) or LoopOptions()

    def innermost_piece(self, axis: IterVar) -> int | None:
        """The position of the innermost loop that derives from `axis`, if there is one."""
        pieces = leaves_under(self.relations, self.leaves).get(axis, ())
        return max((at for at, leaf in enumerate(self.leaves) if leaf in pieces), default=None)
