"""Why the compiler made what it made of a schedule, and where that loses speed."""

from treadle.explanation.account import Explanation, explain, page
from treadle.explanation.reports import (
    GuardReport,
    KernelReport,
    LoopReport,
    Loss,
    StageReport,
    Traffic,
)

__all__ = [
    "Explanation",
    "GuardReport",
    "KernelReport",
    "LoopReport",
    "Loss",
    "StageReport",
    "Traffic",
    "explain",
    "page",
]
