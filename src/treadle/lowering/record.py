"""The intermediate results of lowering, kept for `explain` and for the pass trace."""

from dataclasses import dataclass, field

from treadle.ir.memory import Buffer
from treadle.ir.stmt import Stmt
from treadle.lowering.bounds import Regions
from treadle.lowering.required_regions import RequiredRegions
from treadle.lowering.stages import Program
from treadle.lowering.storage import Storage
from treadle.passes.remarks import Remark
from treadle.tensor.operation import Tensor


@dataclass(frozen=True)
class Layout:
    """The stages, regions and buffers of a lowered schedule. Later primitives do not change it."""

    program: Program
    required: RequiredRegions
    regions: Regions
    storage: Storage
    # The arguments, and the tensors that scans and hand-written code need in full.
    whole: dict[Tensor, Buffer]


@dataclass
class Record:
    # None for a function that is all written by hand.
    layout: Layout | None = None
    # The title of each step, and the body that it left. Only the last is simplified.
    steps: list[tuple[str, Stmt]] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)

    def after(self, title: str, body: Stmt) -> Stmt:
        self.steps.append((title, body))
        return body
