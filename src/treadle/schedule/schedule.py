"""A schedule: the stages of a program, and the primitives that add stages."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from treadle.errors import ScheduleError, Source, user_source
from treadle.ir.memory import Scope
from treadle.ir.walk import deep_recursion, redirection
from treadle.schedule.graph import StageGraph
from treadle.schedule.group import Group
from treadle.schedule.history import Step
from treadle.schedule.packing import packed_operands
from treadle.schedule.relations import Split
from treadle.schedule.rewrites import factor_reduction, read_cache, write_cache
from treadle.schedule.row_blocks import in_row_blocks
from treadle.schedule.script import script_of
from treadle.schedule.stage import Stage
from treadle.schedule.term_groups import grouped, with_one_axis
from treadle.tensor.arguments import as_list
from treadle.tensor.axis import IterVar
from treadle.tensor.operation import ComputeOp, Operation, Tensor, producers_first

_MOST_ROWS, _MOST_TERMS = 1024, 64


class Schedule:
    """How a program is computed. `s[tensor]` is the stage of a tensor."""

    def __init__(self, outputs: Sequence[Operation]) -> None:
        self.outputs = list(dict.fromkeys(outputs))
        self.graph = StageGraph[Stage]()
        self.graph.outputs = self.outputs
        self.groups: list[Group] = []
        # Why `autoschedule` treated each stage as it did.
        self.reasons: list[tuple[Operation, str]] = []
        self.graph.stages = [Stage(op, self.graph) for op in producers_first(self.outputs)]

    @property
    def stages(self) -> list[Stage]:
        """Every stage, placeholders included, producers first."""
        return list(self.graph.stages)

    def __getitem__(self, key: Tensor | Operation) -> Stage:
        return self.graph.stage_of(key)

    def __contains__(self, key: Tensor | Operation) -> bool:
        return (key.op if isinstance(key, Tensor) else key) in self.graph.by_op

    def normalize(self) -> Schedule:
        """This schedule. Its loops always count from zero, so there is nothing to do."""
        return self

    def script(self) -> str:
        """Python source that rebuilds this schedule as `s`. Its first line lists its inputs."""
        return script_of(self.outputs, self.graph.history)

    def _record(
        self, primitive: str, stage: Stage, result: object, *arguments: object, **keywords: object
    ) -> Source:
        """Record a call. This must come before `stage` gets a new operation."""
        step = Step(
            primitive, stage.name, user_source(), None, arguments, keywords, result, stage, stage.op
        )
        self.graph.history.append(step)
        return step.source

    def create_group(self, outputs: Any, inputs: Any, include_inputs: bool = False) -> Group:
        """Group the stages between `inputs` and `outputs`, for one `compute_at` to attach."""
        last, first = ([self[each] for each in as_list(ends)] for ends in (outputs, inputs))
        self.groups.append(group := Group(self.graph, last, first, include_inputs))
        ends = ([each.origin_op for each in stages] for stages in (last, first))
        self._record("create_group", last[0], group, *ends, bool(include_inputs))
        return group

    def _insert(self, op: ComputeOp, beside: Stage, after: bool, scope: Scope | None) -> Stage:
        stage = Stage(op, self.graph)
        stage.plan.scope = scope
        self.graph.stages.insert(self.graph.stages.index(beside) + after, stage)
        return stage

    def cache_read(self, tensor: Tensor, scope: str, readers: Any) -> Tensor:
        """Add a copy of `tensor` in the memory `scope`, make `readers` read it, and return it."""
        tensor, memory = self.graph.canonical(tensor), Scope.named(scope)
        stages = list(dict.fromkeys(self[reader] for reader in as_list(readers)))
        non_readers = [stage.name for stage in stages if tensor not in stage.op.input_tensors]
        if non_readers or not stages:
            actual = [each for each in self.stages if tensor in each.op.input_tensors]
            fault = f"{non_readers[0]} does not read it" if stages else "no readers were given"
            raise ScheduleError(
                f"cannot cache {tensor.name}: {fault}",
                hint=f"it is read by {', '.join(each.name for each in actual) or 'no stage'}",
            )
        for stage in stages:
            stage.computation("cache_read")
        with deep_recursion():
            cache = read_cache(tensor, self[tensor], f"{tensor.name}.{memory.name}")
        redirect = redirection({tensor: cache.output(0)})
        for stage in stages:
            stage.rewrite(stage.op.with_body([redirect(each) for each in stage.op.body]))
        inserted = self._insert(cache, self[tensor], True, memory)
        ops = [each.origin_op for each in stages]
        self._record("cache_read", inserted, cache.output(0), tensor, scope, ops)
        return cache.output(0)

    def cache_write(
        self, tensor: Tensor | Sequence[Tensor], scope: str, padded: bool = False
    ) -> Any:
        """Compute `tensor` into a new tensor in the memory `scope`, and return that.

        `tensor` becomes a copy of it, and its loops are reset. Pass all the outputs of an operation
        as a list to get a list. A `padded` cache computes whole tiles with no guards: past the end
        of a split it repeats the last element.
        """
        tensors, memory = list(map(self.graph.canonical, as_list(tensor))), Scope.named(scope)
        if len({each.op for each in tensors}) != 1:
            names = ", ".join(each.name for each in tensors) or "nothing"
            raise ScheduleError(f"cache_write takes the outputs of one operation, not {names}")
        stage = self[tensors[0]]
        stage.computation("cache_write")
        if padded and stage.op.origin is not None:
            raise ScheduleError(
                f"{stage.name} was made by the schedule, so it cannot have a padded cache",
                hint=f"pad {stage.op.origin.op.name} first",
            )
        with deep_recursion():
            cache, copy = write_cache(stage, f"{stage.name}.{memory.name}", bool(padded))
        inner = {e.inner for e in stage.plan.relations if isinstance(e, Split) and e.sizes_inner}
        loops = [loop for loop in stage.plan.leaves if not loop.reduces]
        whole = [at for at, loop in enumerate(loops) if padded and loop in inner]
        caches = [cache.output(each.value_index) for each in tensors]
        given, result = (
            (tensors, caches) if isinstance(tensor, tuple | list) else (*tensors, *caches)
        )
        source = self._record(
            "cache_write", stage, result, given, scope, **{"padded": True} if padded else {}
        )
        stage.rewrite(copy, f"was discarded when cache_write reset the loops at {source}")
        for axis in cache.reduce_axis:
            stage.plan.fates[axis] = f"was moved to {cache.name} by cache_write at {source}"
        self._insert(cache, stage, False, memory).plan.whole_dimensions = whole
        return list(caches) if isinstance(tensor, tuple | list) else result

    def pack(self, reader: Tensor, axes: Sequence[IterVar], narrow: bool = False) -> Any:
        """Copy an operand of `reader` into a tensor whose dimensions are `axes`, and return that.

        `axes` are among the reader's own. The operand is the largest part of its formula that uses
        the last of them and no other axis. If there are several, the result is a list. With
        `narrow`, a cast that widens the operand stays in the reader.
        """
        stage, given = self[reader], as_list(axes)
        with deep_recursion():
            packs, op = packed_operands(
                stage.computation("pack"), given, f"{stage.name}.packed", bool(narrow)
            )
        tensors = [each.output(0) for each in packs]
        result = tensors[0] if len(tensors) == 1 else tensors
        self._record(
            "pack", stage, result, stage.origin_op, given, **{"narrow": True} if narrow else {}
        )
        stage.rewrite(op)
        for each in packs:
            self._insert(each, stage, False, None).plan.is_packed = True
        return result

    def cache_rows(
        self,
        tensors: Any,
        dimensions: Any,
        factor: int,
        producers: Sequence[Tensor],
        online: int | None = None,
    ) -> list[Tensor]:
        """Compute `tensors` from private copies of `producers`, for `factor` rows at a time.

        The rows of each tensor run along its entry in `dimensions`. A reduction skips the terms
        that an affine mask makes zero for a whole block. With `online`, a softmax takes that many
        keys at a time. The new tensors are returned, producers first.
        """
        stages, rows = [self[each] for each in as_list(tensors)], as_list(dimensions)
        members = dict.fromkeys([*stages, *(self[each] for each in as_list(producers))])
        formulas = {e.origin_op: e.plan.formula or e.computation("cache_rows") for e in members}
        if not stages or len(rows) != len(stages) or len(set(stages)) != len(stages):
            raise ScheduleError("cache_rows takes distinct tensors, and one dimension for each")
        for stage, row in zip(stages, rows, strict=True):
            if not isinstance(row, Integral) or not 0 <= int(row) < len(stage.op.axis):
                raise ScheduleError(f"{stage.name} has no dimension {row!r}")
        for size in factor, *[online] * (online is not None):
            if not isinstance(size, Integral) or not 0 < size <= _MOST_ROWS:
                raise ScheduleError(f"a block has from 1 to {_MOST_ROWS} rows, not {size!r}")
        results = [(each.origin_op, int(row)) for each, row in zip(stages, rows, strict=True)]
        with deep_recursion():
            made = in_row_blocks(results, int(factor), formulas, online and int(online))
        added = [*made.tests, *made.copies, *([made.gathered] if made.gathered else [])]
        new, given = [op.output(0) for op in added], [op for op, _ in results]
        others = [each.origin_op for each in members if each not in stages]
        source = self._record(
            "cache_rows",
            stages[0],
            new,
            given,
            rows,
            factor,
            others,
            **{"online": online} if online else {},
        )
        for op in added:
            plan = self._insert(op, stages[0], False, None).plan
            plan.reads_whole = True
            plan.whole_dimensions = [len(op.axis) - 1] * (op in made.copies)
        for stage, op in zip(stages, made.results, strict=True):
            stage.plan.formula = formulas[stage.origin_op]
            stage.rewrite(op, f"was discarded when cache_rows reset the loops at {source}")
        self.graph.keep_producers_of([self[each] for each in self.outputs])
        return new

    def group_terms(self, tensor: Tensor, axis: IterVar, count: int) -> IterVar:
        """Have a sum take `count` terms along `axis` at each step, and return the axis of steps.

        The stage's loops are reset. Two products of 16-bit values become one dot product.
        """
        stage = self[tensor]
        if not isinstance(count, Integral) or not 1 < count <= _MOST_TERMS:
            raise ScheduleError(f"a group has from 2 to {_MOST_TERMS} terms, not {count!r}")
        with deep_recursion():
            op, group = grouped(stage.computation("group_terms"), axis, int(count))
        source = self._record("group_terms", stage, group, stage.origin_op, axis, count)
        stage.rewrite(op, f"was discarded when group_terms reset the loops at {source}")
        self.graph.keep_producers_of([self[each] for each in self.outputs])
        return group

    def fuse_terms(self, tensor: Tensor) -> IterVar:
        """Replace a reduction's axes by one, and return that. The stage's loops are reset."""
        stage = self[tensor]
        with deep_recursion():
            op = with_one_axis(stage.computation("fuse_terms"))
        source = self._record("fuse_terms", stage, op.reduce_axis[0], stage.origin_op)
        stage.rewrite(op, f"was discarded when fuse_terms reset the loops at {source}")
        return op.reduce_axis[0]

    def rfactor(self, tensor: Tensor, axis: IterVar, factor_axis: int = 0) -> Any:
        """Factor the reduction loop `axis` out into a tensor of partial results, and return it.

        `axis` becomes its dimension `factor_axis`. `tensor` then reduces over that dimension, with
        new axes. Several outputs give a list.
        """
        stage = self[tensor]
        stage.position(axis, "rfactor")
        if not axis.reduces:
            loops = ", ".join(loop.name for loop in stage.plan.leaves if loop.reduces)
            raise ScheduleError(
                f"rfactor needs a reduction loop, but {axis.name} of {stage.name} is spatial",
                hint=f"use one of {loops}" if loops else f"{stage.name} has no reduction",
            )
        rank = len(stage.op.axis) + 1
        if not hasattr(factor_axis, "__index__") or not -rank <= operator.index(factor_axis) < rank:
            raise ScheduleError(
                f"factor_axis for {stage.name} must be from {-rank} to {rank - 1}, "
                f"not {factor_axis!r}"
            )
        dimension = operator.index(factor_axis) % rank
        with deep_recursion():
            partial, order, merge = factor_reduction(stage, axis, dimension)
        result = partial.output(0) if partial.num_outputs == 1 else partial.outputs
        source = self._record("rfactor", stage, result, stage.origin_op, axis, dimension)
        stage.rewrite(merge, f"was replaced when rfactor reset the loops at {source}")
        self._insert(partial, stage, False, None).plan.leaves = partial.axis + order
        return partial.output(0) if partial.num_outputs == 1 else list(partial.outputs)


def create_schedule(ops: Operation | Tensor | Sequence[Operation | Tensor]) -> Schedule:
    """The default schedule of these operations and of all their producers."""
    outputs = [each.op if isinstance(each, Tensor) else each for each in as_list(ops)]
    if not outputs or not all(isinstance(each, Operation) for each in outputs):
        raise ScheduleError(
            f"create_schedule takes operations, not {ops!r}", hint="write create_schedule(C.op)"
        )
    return Schedule(outputs)
