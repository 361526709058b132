"""The record of one call of a schedule primitive, for `s.script()`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from treadle.errors import Source
from treadle.tensor.operation import Operation


@dataclass(frozen=True, eq=False)
class Step:
    primitive: str
    # The name of the stage or group that it changed.
    stage: str
    source: Source
    # The stage or group whose method it was, or None for the schedule.
    receiver: object = None
    arguments: tuple[object, ...] = ()
    keywords: Mapping[str, object] = field(default_factory=dict)
    result: object = None
    # The stage whose loops are among the arguments, and its operation before the call.
    host: object = None
    op: Operation | None = None
