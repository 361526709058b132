"""A group of stages, which one `compute_at` attaches together."""

from collections.abc import Sequence

from treadle.errors import ScheduleError, user_source
from treadle.schedule.graph import StageGraph
from treadle.schedule.history import Step
from treadle.schedule.plan import Attachment
from treadle.schedule.stage import Stage
from treadle.tensor.axis import IterVar
from treadle.tensor.operation import ComputeOp


class Group:
    """Made by `create_group`. Its attach point applies to each member that has none of its own."""

    def __init__(
        self,
        graph: StageGraph[Stage],
        outputs: Sequence[Stage],
        inputs: Sequence[Stage],
        with_inputs: bool,
    ) -> None:
        self._graph, self._outputs, self._inputs = graph, outputs, inputs
        self._with_inputs = with_inputs
        self.name = f"the group of {', '.join(each.name for each in outputs)}"
        self.attachment: Attachment | None = None
        if not self.stages:
            names = ", ".join(each.name for each in inputs) or "no inputs"
            raise ScheduleError(
                f"{self.name} is empty: no computed stage lies between it and {names}",
                hint="give create_group the last tensors first, and then those that they read",
            )

    @property
    def stages(self) -> list[Stage]:
        """The members, with any that cache_read, cache_write or rfactor has put among them."""
        graph = self._graph
        members = graph.upstream(self._outputs) & graph.downstream(self._inputs)
        members.difference_update(() if self._with_inputs else self._inputs)
        return [each for each in graph.stages if isinstance(each.op, ComputeOp) and each in members]

    def compute_at(self, parent: Stage, scope: IterVar) -> None:
        """Compute the members at the top of the loop `scope` of `parent`."""
        if (
            not isinstance(parent, Stage)
            or parent not in self._graph.stages
            or parent in self.stages
        ):
            raise ScheduleError(
                f"{self.name} needs a stage of its schedule outside it, not {parent!r}"
            )
        parent.position(scope, "compute_at")
        source = user_source()
        step = Step(
            "compute_at", self.name, source, self, (parent, scope), host=parent, op=parent.op
        )
        self._graph.history.append(step)
        self.attachment = Attachment(parent.origin_op, scope, source)

    def compute_root(self) -> None:
        self.attachment = None
        self._graph.history.append(Step("compute_root", self.name, user_source(), self))

    def __repr__(self) -> str:
        return f"Group({[each.name for each in self.stages]})"
