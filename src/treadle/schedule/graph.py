"""The dependence graph of a schedule's stages."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Generic, Protocol, TypeVar

from treadle.errors import ScheduleError
from treadle.schedule.history import Step
from treadle.tensor.operation import Operation, Tensor


class _Node(Protocol):
    origin_op: Operation
    op: Any


Stage = TypeVar("Stage", bound=_Node)


class StageGraph(Generic[Stage]):
    """The stages of one schedule, producers first, and the calls that shaped them."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.outputs: list[Operation] = []
        self.history: list[Step] = []
        # Maps every version of a rewritten operation to its stage.
        self.by_op: dict[Operation, Stage] = {}
        # The state of the last `depends_on` search: its consumer, the stages found, and those still
        # to visit. Attaching many stages to one consumer resumes this search.
        self._search: tuple[Stage, set[Stage], list[Stage]] | None = None

    def stage_of(self, key: object) -> Stage:
        op = key.op if isinstance(key, Tensor) else key
        if not isinstance(op, Operation):
            raise ScheduleError(f"expected a tensor or an operation, not {key!r}")
        if op not in self.by_op:
            raise ScheduleError(
                f"{op.name} (declared at {op.source}) is not part of this schedule",
                hint="a schedule holds the operations given to create_schedule, and all they read",
            )
        return self.by_op[op]

    def canonical(self, tensor: object) -> Tensor:
        """The tensor that the other stages' formulas read, for any version of it."""
        if not isinstance(tensor, Tensor):
            raise ScheduleError(f"expected a tensor, not {tensor!r}")
        return self.stage_of(tensor).origin_op.output(tensor.value_index)

    def readers(self, stage: Stage) -> list[Stage]:
        return [each for each in self.stages if stage in self.producers(each)]

    def producers(self, stage: Stage) -> list[Stage]:
        return [self.by_op[tensor.op] for tensor in stage.op.input_tensors]

    def register(self, op: Operation, stage: Stage) -> None:
        """`op` is now the formula of `stage`."""
        self.by_op[op], self._search = stage, None

    def keep_producers_of(self, outputs: Iterable[Stage]) -> None:
        """Drop the stages that nothing reads any more, and put producers first again."""
        ordered: dict[Stage, None] = {}
        seen, pending = set[Stage](), [(each, False) for each in reversed(list(outputs))]
        while pending:
            stage, is_expanded = pending.pop()
            if is_expanded:
                ordered[stage] = None
            elif stage not in seen:
                seen.add(stage)
                pending += [(stage, True), *((e, False) for e in reversed(self.producers(stage)))]
        self.stages = list(ordered)

    def depends_on(self, consumer: Stage, producer: Stage) -> bool:
        if self._search is None or self._search[0] is not consumer:
            self._search = consumer, {consumer}, [consumer]
        _, seen, pending = self._search
        while pending and producer not in seen:
            fresh = [each for each in self.producers(pending.pop()) if each not in seen]
            seen.update(fresh)
            pending += fresh
        return producer in seen and producer is not consumer

    def upstream(self, stages: Iterable[Stage]) -> set[Stage]:
        """These stages, and all that they depend on."""
        found = set(stages)
        for stage in reversed(self.stages):
            found.update(self.producers(stage) if stage in found else ())
        return found

    def downstream(self, stages: Iterable[Stage]) -> set[Stage]:
        """These stages, and all that depend on them."""
        found = set(stages)
        for stage in self.stages:
            if not found.isdisjoint(self.producers(stage)):
                found.add(stage)
        return found
