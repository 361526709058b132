"""Explain a schedule: why it lowers as it does, and where it loses speed."""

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
