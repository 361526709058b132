"""The report classes of an explanation. They hold only text and numbers."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from treadle.errors import Source

# A number, or a formula of symbolic sizes.
Size: TypeAlias = int | str
LossKind: TypeAlias = Literal[
    "scalar loop",
    "serial loop",
    "idle threads",
    "idle cores",
    "bad stride",
    "needless temporary",
    "recomputation",
    "gather",
    "uncoalesced access",
    "bank conflict",
    "slow storage",
]


@dataclass(frozen=True)
class LoopReport:
    """A loop from zero to `extent`."""

    name: str
    extent: Size
    origin: str
    # "serial", "parallel", "vectorized", "unrolled", "tensorized", or a tag such as "threadIdx.x".
    binding: str
    remark: str = ""


@dataclass(frozen=True)
class GuardReport:
    condition: str
    reason: str
    # What the target's passes did with it, if anything.
    fate: str = ""


@dataclass(frozen=True)
class StageReport:
    name: str
    source: Source
    formula: str
    place: str
    region: str
    # Why the region is what it is, a read to a line.
    causes: tuple[str, ...]
    # One line for each buffer.
    buffers: tuple[str, ...]
    # The element that one iteration of the loops computes.
    element: str
    loops: tuple[LoopReport, ...]
    guards: tuple[GuardReport, ...]
    barriers: tuple[str, ...]
    # How often each of its elements is computed, on average. None if that could not be counted.
    repeats: float | None
    work: str
    # Why `autoschedule` treated it as it did.
    reasons: tuple[str, ...] = ()


@dataclass(frozen=True)
class Traffic:
    """The average cost to a warp of one access in a kernel.

    In global memory that is sectors of 32 bytes. In shared memory it is transactions.
    """

    stage: str
    buffer: str
    access: str
    writes: bool
    is_shared: bool
    # How many times a warp makes it in one call.
    requests: float
    # None where the threads' addresses depend on data.
    cost: float | None
    least: float | None
    # Whether every request was counted, with nothing assumed of the data.
    is_exact: bool


@dataclass(frozen=True)
class KernelReport:
    name: str
    stage: str
    # As x, y and z.
    grid: tuple[Size, ...]
    block: tuple[Size, ...]
    # None if the target's passes stopped before they laid it out.
    shared_bytes: Size | None
    shared: tuple[str, ...]
    traffic: tuple[Traffic, ...]
    remarks: tuple[str, ...]


@dataclass(frozen=True)
class Loss:
    kind: LossKind
    stage: str
    message: str
    hint: str
    # The work that is done over the least possible, where that was counted.
    factor: float | None = None
    # On a CPU, an estimate of the part of the whole time that it wastes, from 0 to 1.
    share: float | None = None
    # Lines of Python that follow the hint, on the schedule `s`.
    code: tuple[str, ...] = ()
