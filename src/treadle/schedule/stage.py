"""`Stage`, and the schedule primitives that transform one operation's loops."""

from __future__ import annotations

import numbers
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from treadle.arith.indexing import to_index
from treadle.errors import LimitError, ScheduleError, Source, user_source, warn
from treadle.ir.expr import Expr, IntImm, Load, Operand
from treadle.ir.memory import Scope
from treadle.ir.ops import as_condition, as_expr
from treadle.ir.stmt import LoopKind
from treadle.schedule.graph import StageGraph
from treadle.schedule.history import Step
from treadle.schedule.legality import (
    check_binding,
    check_lanes,
    check_reduction_order,
    misplaced_loop,
)
from treadle.schedule.plan import (
    Attachment,
    LoopOptions,
    Plan,
    PrefetchRequest,
    Rolling,
    StorePredicate,
    Tensorization,
)
from treadle.schedule.relations import Fuse, Rebase, Split, UnitLoop
from treadle.tensor.axis import AxisKind, AxisVar, IterVar
from treadle.tensor.extern import ExternOp
from treadle.tensor.intrinsic import TensorIntrin
from treadle.tensor.operation import ComputeOp, Operation, Tensor
from treadle.tensor.scan import ScanOp
from treadle.tensor.scatter import can_be_atomic

_IGNORED_PRAGMAS = (
    "parallel_barrier_when_finish",
    "parallel_launch_point",
    "parallel_stride_pattern",
    "unroll_explicit",
)
# The primitives that keep a scan's time steps in order.
_SCAN_PRIMITIVES = ("split", "rebase", "unroll", "pragma", "prefetch", "compute_at")
# Each split has a guard whose index involves all later splits, so lowering time grows fast.
MAX_SPLITS = 256
_LONGEST_NAME = 160


def _shortened(name: str) -> str:
    """Cap a loop's name. It includes its parents', so each split and fuse would double it."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 3]}...{name[-half:]}"


def check_inlinable(stage: Stage, readers: list[Stage], source: Source | None = None) -> None:
    """A reduction can only be inlined into one reader that merely copies it."""
    if not isinstance(stage.op, ComputeOp) or stage.op.reduction is None:
        return
    for reader in readers:
        copies = all(isinstance(each, Load) for each in reader.op.body)
        if not copies or len(readers) > 1 or reader.plan.inlined_at:
            raise ScheduleError(
                f"{stage.name} is a reduction, so it cannot be inlined into {reader.name}",
                source=source,
                hint=f"use compute_at with the innermost loop of {reader.name}",
            )


class Stage:
    """The schedule of one operation. A primitive that raises an error changes nothing."""

    def __init__(self, op: Operation, graph: StageGraph[Stage]) -> None:
        self.origin_op = op
        self._graph = graph
        self.plan = Plan()
        self.op: Any = op
        self.rewrite(op, "")
        if isinstance(op, ScanOp):
            self.plan.leaves = [op.scan_axis]

    def rewrite(self, op: Operation, loops_reset_by: str | None = None) -> None:
        """Replace the operation. With `loops_reset_by`, a reason for errors, reset the loops."""
        self.op = op
        self._graph.register(op, self)
        if loops_reset_by is not None and isinstance(op, ComputeOp):
            plan = self.plan
            plan.fates = dict.fromkeys([*plan.fates, *plan.leaves], loops_reset_by)
            plan.leaves, plan.relations, plan.options = op.axis + op.reduce_axis, [], {}

    @property
    def name(self) -> str:
        return self.origin_op.name

    @property
    def leaf_iter_vars(self) -> list[IterVar]:
        """The current loops, outermost first."""
        return list(self.plan.leaves)

    def __repr__(self) -> str:
        return f"Stage({self.name!r}, loops={self.plan.leaves})"

    def _record(
        self,
        primitive: str,
        *arguments: object,
        result: object = None,
        host: Stage | None = None,
        **keywords: object,
    ) -> Source:
        """Record a call. `host` is the stage whose loop is an argument, if it is not this one."""
        source, host = user_source(), host or self
        call = self, arguments, keywords, result, host, host.op
        self._graph.history.append(Step(primitive, self.name, source, *call))
        return source

    def computation(self, primitive: str) -> ComputeOp:
        """The stage's operation. Raises unless it is a `te.compute`, as `primitive` needs."""
        if isinstance(self.op, ComputeOp):
            return self.op
        if isinstance(self.op, ScanOp):
            kind = "a scan, whose time steps run in order"
            hint = f"schedule its update, {self.op.update[0].name}, or its init"
        elif isinstance(self.op, ExternOp):
            kind = "whose code is written by hand"
            hint = "change the function that te.extern was given"
        else:
            kind = "which is a placeholder"
            hint = f"schedule a copy of it, made with cache_read({self.name}, scope, readers)"
        raise ScheduleError(f"{primitive} does not apply to {self.name}, {kind}", hint=hint)

    def position(self, axis: object, primitive: str) -> int:
        """The position of `axis` among the loops. Raises if `primitive` cannot apply to it."""
        if primitive not in _SCAN_PRIMITIVES or not isinstance(self.op, ScanOp):
            self.computation(primitive)
        for position, leaf in enumerate(self.plan.leaves):
            if leaf is axis:
                return position
        loops = ", ".join(leaf.name for leaf in self.plan.leaves) or "none"
        raise ScheduleError(
            f"{primitive} needs a loop of {self.name}, but {self._why_not_a_loop(axis)}",
            hint=f"the loops of {self.name} are now: {loops}",
        )

    def _why_not_a_loop(self, axis: object) -> str:
        if not isinstance(axis, IterVar):
            return f"{axis!r} is not an axis"
        if axis in self.plan.fates:
            return f"{axis.name} {self.plan.fates[axis]}"
        for other in self._graph.stages:
            if axis in other.plan.fates or any(leaf is axis for leaf in other.plan.leaves):
                return f"this {axis.name} is an axis of {other.name}"
        return f"this {axis.name} (made at {axis.var.source}) belongs to no stage of this schedule"

    def _count(self, given: Any, what: str, least: int | None = 1) -> Expr:
        """A whole number, or an expression of symbolic sizes, as an index."""
        if isinstance(given, float) and given.is_integer():
            given = int(given)
        count = as_expr(given) if isinstance(given, numbers.Integral | Operand) else None
        if count is None or not count.dtype.is_integer or count.dtype.lanes > 1:
            raise ScheduleError(f"{what} in {self.name} must be an integer, not {given!r}")
        if count.has_loads or any(isinstance(var, AxisVar) for var in count.variables):
            raise ScheduleError(
                f"{what} in {self.name} is {count}, which changes while the kernel runs",
                hint="use a number, or an expression of symbolic sizes",
            )
        if isinstance(count, IntImm) and least is not None and count.value < least:
            raise ScheduleError(
                f"{what} in {self.name} must be at least {least}, not {count.value}"
            )
        if isinstance(count, IntImm) and abs(count.value) >= 2**31:
            raise ScheduleError(f"{what} in {self.name} must be below 2**31, not {count.value}")
        return to_index(count)

    def _constant(self, given: Any, what: str, least: int | None = 1) -> int:
        count = self._count(given, what, least)
        if not isinstance(count, IntImm):
            raise ScheduleError(f"{what} in {self.name} must be a constant, not {count}")
        return count.value

    def _check_unbound(self, axis: IterVar, primitive: str) -> None:
        options = self.plan.options_of(axis)
        if options.thread is not None:
            reshapes = primitive in ("split", "tile", "fuse")
            raise ScheduleError(
                f"{primitive} cannot change {axis.name} of {self.name}: it was bound to "
                f"{options.thread.name} at {options.source}",
                hint=f"call {primitive} first, and bind a loop that it leaves"
                if reshapes
                else f"split {axis.name} before binding it, and {primitive} the other piece",
            )

    def _split_size(self, parent: IterVar, factor: Any, nparts: Any, primitive: str) -> Expr:
        self.position(parent, primitive)
        self._check_unbound(parent, primitive)
        if sum(isinstance(each, Split) for each in self.plan.relations) >= MAX_SPLITS:
            raise LimitError(
                f"the loops of {self.name} have been split {MAX_SPLITS} times, which is the limit",
                hint="split them fewer times, by larger factors",
            )
        if (factor is None) == (nparts is None):
            raise ScheduleError(
                f"splitting {parent.name} of {self.name} needs either factor or nparts"
            )
        if nparts is None:
            return self._count(factor, f"the factor for {parent.name}")
        return self._count(nparts, f"nparts for {parent.name}")

    def _split(self, parent: IterVar, size: Expr, sizes_inner: bool) -> tuple[IterVar, IterVar]:
        outer, inner = (
            IterVar(_shortened(f"{parent.name}.{part}"), parent.kind, dtype=parent.dtype)
            for part in ("outer", "inner")
        )
        plan, at = self.plan, self.position(parent, "split")
        plan.relations.append(Split(parent, outer, inner, size, sizes_inner))
        plan.leaves[at : at + 1] = outer, inner
        plan.last_split = user_source()
        plan.fates[parent] = f"was split into {outer.name} and {inner.name} at {plan.last_split}"
        if options := plan.options.pop(parent, None):
            goes_inside = options.kind in (LoopKind.VECTORIZED, LoopKind.UNROLLED)
            plan.options[outer] = options
            if goes_inside:
                plan.options[outer] = replace(options, kind=LoopKind.SERIAL)
                plan.options[inner] = replace(options, tensorization=None)
        return outer, inner

    def split(
        self, parent: IterVar, factor: Any = None, nparts: Any = None
    ) -> tuple[IterVar, IterVar]:
        """Split a loop in two, and return (outer, inner).

        Give either `factor`, the extent of the inner loop, or `nparts`, that of the outer one. It
        need not divide the loop's extent: the tail is guarded.
        """
        size = self._split_size(parent, factor, nparts, "split")
        loops = self._split(parent, size, nparts is None)
        given = {"factor": factor} if nparts is None else {"nparts": nparts}
        self._record("split", parent, result=loops, **given)
        return loops

    def tile(
        self, x_parent: IterVar, y_parent: IterVar, x_factor: Any, y_factor: Any
    ) -> tuple[IterVar, IterVar, IterVar, IterVar]:
        """Split two loops and reorder them as returned: (x outer, y outer, x inner, y inner)."""
        x_size = self._split_size(x_parent, x_factor, None, "tile")
        y_size = self._split_size(y_parent, y_factor, None, "tile")
        self._check_distinct((x_parent, y_parent), "tile")
        saved, self.plan = self.plan, self.plan.copy()
        try:
            x_outer, x_inner = self._split(x_parent, x_size, True)
            y_outer, y_inner = self._split(y_parent, y_size, True)
            self._reorder((x_outer, y_outer, x_inner, y_inner))
        except ScheduleError:
            self.plan = saved
            raise
        loops = x_outer, y_outer, x_inner, y_inner
        self._record("tile", x_parent, y_parent, x_factor, y_factor, result=loops)
        return loops

    def _check_distinct(self, axes: tuple[IterVar, ...], primitive: str) -> None:
        for position, axis in enumerate(axes):
            if any(axis is earlier for earlier in axes[:position]):
                raise ScheduleError(f"{primitive} was given {axis.name} of {self.name} twice")

    def fuse(self, *axes: IterVar) -> IterVar:
        """Fuse adjacent loops into one, and return it. With none, add an outer loop of extent 1."""
        op, plan = self.computation("fuse"), self.plan
        positions = sorted(self.position(axis, "fuse") for axis in axes)
        self._check_distinct(axes, "fuse")
        if not axes:
            unit = IterVar("unit", AxisKind.SPATIAL)
            plan.relations.append(UnitLoop(unit))
            plan.leaves.insert(0, unit)
            self._record("fuse", result=unit)
            return unit
        first, last = positions[0], positions[-1]
        run = plan.leaves[first : last + 1]
        if between := [loop for loop in run if all(loop is not axis for axis in axes)]:
            raise ScheduleError(
                f"cannot fuse {run[0].name} with {run[-1].name} in {self.name}: "
                f"{between[0].name} lies between them",
                hint="reorder the loops to be adjacent first",
            )
        fused, relations = run[0], list(plan.relations)
        for axis in run[1:]:
            self._check_unbound(axis, "fuse")
            self._check_unbound(run[0], "fuse")
            merged = IterVar(_shortened(f"{fused.name}.{axis.name}.fused"), fused.kind | axis.kind)
            relations.append(Fuse(fused, axis, merged))
            fused = merged
        leaves = [*plan.leaves[:first], fused, *plan.leaves[last + 1 :]]
        if misplaced := misplaced_loop(op, relations, leaves):
            raise ScheduleError(
                f"cannot fuse {' with '.join(loop.name for loop in run)} in {self.name}: the "
                f"bounds of {run[-1].name} depend on {misplaced[1].name}",
                hint=f"keep {misplaced[1].name} in loops of its own, outside",
            )
        options = next((plan.options[axis] for axis in run if axis in plan.options), None)
        if options is not None and fused is not run[0]:
            self._set_options(fused, options)
        plan.leaves, plan.relations = leaves, relations
        fate = f"was fused into {fused.name} at {self._record('fuse', *axes, result=fused)}"
        plan.fates.update((axis, fate) for axis in run if axis is not fused)
        return fused

    def _reorder(self, axes: tuple[IterVar, ...]) -> None:
        op, leaves = self.computation("reorder"), list(self.plan.leaves)
        positions = sorted(self.position(axis, "reorder") for axis in axes)
        self._check_distinct(axes, "reorder")
        for position, axis in zip(positions, axes, strict=True):
            leaves[position] = axis
        if misplaced := misplaced_loop(op, self.plan.relations, leaves):
            loop, needed, inner = misplaced
            raise ScheduleError(
                f"{loop.name} cannot move outside {inner.name} in {self.name}: its bounds depend "
                f"on {needed.name}",
                hint=f"keep {inner.name} outside {loop.name}",
            )
        check_reduction_order(op, self.plan.leaves, leaves)
        self.plan.leaves = leaves

    def reorder(self, *axes: IterVar) -> None:
        """Put these loops in this order, outermost first. The other loops stay in place."""
        self._reorder(axes)
        self._record("reorder", *axes)

    def rebase(self, axis: IterVar) -> IterVar:
        """Replace a loop by one that counts from zero, and return that."""
        plan, at = self.plan, self.position(axis, "rebase")
        rebased = IterVar(axis.name, axis.kind, dtype=axis.dtype)
        plan.relations.append(Rebase(axis, rebased))
        plan.leaves[at] = rebased
        source = self._record("rebase", axis, result=rebased)
        plan.fates[axis] = f"was replaced by what rebase returned at {source}"
        if axis in plan.options:
            plan.options[rebased] = plan.options.pop(axis)
        return rebased

    def compute_at(self, parent: Stage, scope: IterVar, write_through: bool = False) -> None:
        """Compute this stage inside the loop `scope` of its consumer `parent`.

        Each iteration of that loop starts by computing just the region that it reads. With
        `write_through`, an argument is written from those regions, and not computed again.
        """
        if not isinstance(self.op, ScanOp | ExternOp):
            self.computation("compute_at")
        if not isinstance(parent, Stage) or parent._graph is not self._graph:
            raise ScheduleError(
                f"{self.name} must be attached to a stage of its own schedule, not to {parent!r}",
                hint="write s[producer].compute_at(s[consumer], loop)",
            )
        if not self._graph.depends_on(parent, self):
            readers = ", ".join(each.name for each in self._graph.readers(self)) or "no stage"
            raise ScheduleError(
                f"{self.name} cannot be computed inside {parent.name}, which does not use it",
                hint=f"{self.name} is read by {readers}",
            )
        if all(scope is not axis for axis in parent.plan.env_threads):
            parent.position(scope, "compute_at")
        keywords = {"write_through": True} if write_through else {}
        source = self._record("compute_at", parent, scope, host=parent, **keywords)
        self.plan.writes_through = bool(write_through)
        self.plan.attachment = Attachment(parent.origin_op, scope, source)
        self.plan.inlined_at = None

    def store_at(self, parent: Stage, scope: IterVar) -> None:
        """Keep this stage's buffer at a loop outside the one at which it is computed.

        Each iteration then computes only the rows that the one before it did not.
        """
        self.computation("store_at")
        is_own = isinstance(parent, Stage) and parent._graph is self._graph
        if not is_own or not self._graph.depends_on(parent, self):
            raise ScheduleError(
                f"{self.name} must be stored in a stage that uses it, not in {parent!r}",
                hint="write s[producer].store_at(s[consumer], loop)",
            )
        parent.position(scope, "compute_at")
        source = self._record("store_at", parent, scope, host=parent)
        self.plan.rolling = Rolling(Attachment(parent.origin_op, scope, source))

    def rolling_buffer(self) -> None:
        """The same as `store_at` the loop just outside the one at which this stage is computed."""
        self.computation("rolling_buffer")
        if not self._graph.readers(self):
            raise ScheduleError(
                f"{self.name} is an output, so all of it must be stored",
                hint="call rolling_buffer on a producer that is computed at one of its loops",
            )
        self.plan.rolling = Rolling()
        self._record("rolling_buffer")

    def compute_inline(self) -> None:
        """Substitute this stage's formula into its consumers, and allocate no buffer for it."""
        if self.computation("compute_inline").reduction is not None:
            check_inlinable(self, self._graph.readers(self))
        self.plan.attachment, self.plan.inlined_at = None, self._record("compute_inline")

    def compute_root(self) -> None:
        """Compute the whole required region before any consumer starts. This is the default."""
        self.plan.attachment = self.plan.inlined_at = None
        self._record("compute_root")

    def set_scope(self, scope: str) -> None:
        """Set the memory scope, such as "shared". On a CPU all scopes are ordinary memory."""
        self.computation("set_scope")
        self.plan.scope = None if scope == "" else Scope.named(scope)
        self._record("set_scope", scope)

    def storage_align(self, axis: IterVar, factor: int, offset: int) -> None:
        """Pad the stride of the dimension `axis` until stride % factor == offset."""
        own = self.computation("storage_align").axis
        dimension = next((at for at, each in enumerate(own) if each is axis), None)
        if dimension is None:
            raise ScheduleError(
                f"storage_align needs a dimension of {self.name}, and this {axis!r} is not one",
                hint=f"use one of s[{self.name}].op.axis: {', '.join(a.name for a in own)}",
            )
        modulus = self._constant(factor, "the factor of storage_align")
        remainder = self._constant(offset, "the offset of storage_align", 0)
        self.plan.alignments[dimension] = modulus, remainder % modulus
        self._record("storage_align", axis, modulus, remainder)

    def double_buffer(self) -> None:
        """On a GPU, let the next iteration's region be filled while this one's is read."""
        self.computation("double_buffer")
        self.plan.double_buffered = True
        self._record("double_buffer")

    def _set_options(self, axis: IterVar, options: LoopOptions) -> None:
        thread = None if options.thread is None else options.thread.thread
        hint = f"use rfactor to turn {axis.name}, or a piece of it, into a spatial axis"
        races = axis.reduces and thread and thread.is_block and not can_be_atomic(self.op)
        if races or (axis.reduces and options.kind is LoopKind.PARALLEL):
            raise ScheduleError(
                f"{axis.name} of {self.name} cannot run in parallel: it reduces, so its iterations "
                "would race on one accumulator",
                hint=hint,
            )
        if options.launched is not None:
            check_binding(self.op, self.plan, axis, options.launched)
        if axis.reduces and options.kind is LoopKind.VECTORIZED:
            warn(
                f"{axis.name} of {self.name} reduces, so it runs serially, not on vectors",
                hint=f"use vectorize_reduction({axis.name}), which also reorders its terms",
            )
            options = replace(options, kind=LoopKind.SERIAL)
        self.plan.options[axis] = options

    def _mark(
        self, axis: IterVar, primitive: str, kind: LoopKind, thread: IterVar | None = None
    ) -> None:
        self.position(axis, primitive)
        self._check_unbound(axis, primitive)
        options = replace(
            self.plan.options_of(axis), kind=kind, thread=thread, source=user_source()
        )
        self._set_options(axis, options)
        self._record(primitive, axis, *([] if thread is None else [thread]))

    def vectorize(self, var: IterVar) -> None:
        """Run a loop with SIMD instructions. Its extent may be any size, or symbolic."""
        self._mark(var, "vectorize", LoopKind.VECTORIZED)

    def vectorize_reduction(self, var: IterVar, lanes: int = 32) -> tuple[IterVar, IterVar]:
        """Reduce along a loop with one accumulator for each of `lanes`, and combine them after.

        The loop is split, and its inner piece moves innermost. Both pieces are returned.
        """
        op = self.computation("vectorize_reduction")
        size = self._split_size(
            var, self._constant(lanes, "the lanes"), None, "vectorize_reduction"
        )
        check_lanes(op, var, int(size))
        outer, inner = self._split(var, size, True)
        self.plan.leaves.append(self.plan.leaves.pop(self.position(inner, "vectorize_reduction")))
        source = self._record("vectorize_reduction", var, result=(outer, inner), lanes=int(size))
        self.plan.options[inner] = LoopOptions(LoopKind.VECTORIZED, source=source)
        return outer, inner

    def reduce_apart(self, var: IterVar) -> None:
        """Reduce the terms of a loop in fresh accumulators, and then merge those into the result.

        A long float32 sum in a register tile then keeps its small terms.
        """
        op = self.computation("reduce_apart")
        self.position(var, "reduce_apart")
        if (
            op.reduction is None
            or not op.reduction.combiner.is_built_in
            or var.is_mixed
            or not var.reduces
        ):
            raise ScheduleError(
                f"reduce_apart needs a reduction loop of a built-in reducer, and {var.name} of "
                f"{self.name} is not one"
            )
        self._record("reduce_apart", var)
        self.plan.options[var] = replace(self.plan.options_of(var), is_run=True)

    def unroll(self, var: IterVar) -> None:
        """Unroll a loop. A loop of symbolic extent is unrolled in part."""
        self._mark(var, "unroll", LoopKind.UNROLLED)

    def parallel(self, var: IterVar) -> None:
        """Distribute a loop's iterations over the CPU thread pool."""
        self._mark(var, "parallel", LoopKind.PARALLEL)

    def bind(self, ivar: IterVar, thread_ivar: IterVar) -> None:
        """Bind a loop to a GPU axis from `te.thread_axis`, such as "threadIdx.x"."""
        if not isinstance(thread_ivar, IterVar) or thread_ivar.thread is None:
            raise ScheduleError(
                f"a loop of {self.name} cannot be bound to {thread_ivar!r}",
                hint='bind it to a thread axis, such as te.thread_axis("threadIdx.x")',
            )
        self.position(ivar, "bind")
        if self.plan.options_of(ivar).launched is not thread_ivar.thread:
            self._mark(ivar, "bind", LoopKind.BOUND, thread_ivar)

    def tensorize(self, var: IterVar, tensor_intrin: TensorIntrin, tail: str = "loops") -> None:
        """Replace the loop `var`, and all the loops inside it, by a tensor intrinsic.

        A partial tile runs as ordinary loops. With `tail="pad"`, it runs the intrinsic on padded
        copies of its operands instead.
        """
        self.position(var, "tensorize")
        if not isinstance(tensor_intrin, TensorIntrin):
            raise ScheduleError(
                f"tensorize needs an intrinsic, not {tensor_intrin!r}",
                hint="make one with te.decl_tensor_intrin, or take one from treadle.intrinsics",
            )
        if tail not in ("loops", "pad"):
            raise ScheduleError(f"unknown tail {tail!r}", hint='use "loops" or "pad"')
        source = self._record("tensorize", var, tensor_intrin, tail=tail)
        request = Tensorization(tensor_intrin, tail == "pad", source)
        self.plan.options[var] = replace(self.plan.options_of(var), tensorization=request)

    def env_threads(self, threads: IterVar | Sequence[IterVar]) -> None:
        """Run a scan as one GPU kernel on these threads, with barriers between time steps."""
        axes = list(threads) if isinstance(threads, Sequence) else [threads]
        if not isinstance(self.op, ScanOp):
            raise ScheduleError(
                f"env_threads applies only to a scan, and {self.name} is not one",
                hint="bind its loops instead",
            )
        if not all(isinstance(axis, IterVar) and axis.thread is not None for axis in axes):
            raise ScheduleError(f"env_threads needs thread axes, not {threads!r}")
        self.plan.env_threads = axes
        self._record("env_threads", axes)

    def set_store_predicate(self, predicate: Any) -> None:
        """Choose which of the threads that hold one result stores it, as in `tx.var == 0`."""
        self.computation("set_store_predicate")
        condition = as_condition(predicate)
        source = self._record("set_store_predicate", condition)
        self.plan.store_predicate = StorePredicate(condition, source)

    def prefetch(self, tensor: Tensor, var: IterVar, offset: Any) -> None:
        """In the loop `var`, prefetch what is read of `tensor` `offset` iterations later."""
        self.position(var, "prefetch")
        ahead = self._count(offset, "the offset of prefetch", None)
        tensor = self._graph.canonical(tensor)
        self.plan.prefetches.append(PrefetchRequest(tensor, var, ahead))
        self._record("prefetch", tensor, var, offset)

    def pragma(self, var: IterVar, pragma_type: str, pragma_value: Any = None) -> None:
        """Annotate a loop: "unroll", "vectorize", "auto_unroll_max_step" or "import_llvm"."""
        if pragma_type in ("unroll", "vectorize"):
            getattr(self, pragma_type)(var)
            return
        self.position(var, "pragma")
        if pragma_type == "auto_unroll_max_step":
            most = self._constant(pragma_value, pragma_type, 0)
            self.plan.options[var] = replace(self.plan.options_of(var), unroll_steps=most)
        elif pragma_type == "import_llvm":
            if not isinstance(pragma_value, str | os.PathLike):
                raise ScheduleError(
                    f"import_llvm needs LLVM text or the path of a file, not {pragma_value!r}"
                )
            self.plan.imports.append((os.fspath(pragma_value), user_source()))
        elif pragma_type not in _IGNORED_PRAGMAS:
            warn(f"the pragma {pragma_type!r} on {var.name} of {self.name} is unknown, and ignored")
        self._record("pragma", var, pragma_type, pragma_value)
