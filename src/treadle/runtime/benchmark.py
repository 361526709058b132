"""Timing kernels."""

import math
import numbers
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from treadle.errors import ArgumentError


@dataclass(frozen=True)
class BenchmarkResult:
    """Seconds per call: one figure for each repeat."""

    results: tuple[float, ...]
    # Why the figures cannot be trusted, if they cannot.
    caveat: str = ""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.results)

    @property
    def median(self) -> float:
        return statistics.median(self.results)

    @property
    def min(self) -> float:
        return min(self.results)

    @property
    def max(self) -> float:
        return max(self.results)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.results)

    def __str__(self) -> str:
        names = ("mean", "median", "min", "max", "std")
        figures = ", ".join(f"{name} {getattr(self, name) * 1e3:.4g} ms" for name in names)
        return f"{figures} ({self.caveat})" if self.caveat else figures


@dataclass(frozen=True)
class Timing:
    """Each repeat makes `number` calls, or as many more as it takes to last `min_repeat_ms`."""

    number: int
    repeat: int
    min_repeat_ms: float

    def __post_init__(self) -> None:
        for name, count in (("number", self.number), ("repeat", self.repeat)):
            if not hasattr(count, "__index__") or count < 1:
                raise ArgumentError(f"{name} must be a whole number of at least 1, not {count!r}")
        least: object = self.min_repeat_ms
        if not isinstance(least, numbers.Real) or not math.isfinite(least):
            raise ArgumentError(f"min_repeat_ms must be a number, not {least!r}")

    def measure(self, run: Callable[[int], None]) -> BenchmarkResult:
        """`run` makes a number of calls, and returns when the last has finished."""
        number, least_seconds = self.number, self.min_repeat_ms / 1e3
        results: list[float] = []
        while len(results) < self.repeat:
            elapsed = seconds_to(run, number)
            if elapsed >= least_seconds:
                results.append(elapsed / number)
            else:
                number = math.ceil(number * 1.2 * least_seconds / max(elapsed, 1e-7))
        return BenchmarkResult(tuple(results))


def seconds_to(run: Callable[[int], None], number: int) -> float:
    start = time.perf_counter()
    run(number)
    return time.perf_counter() - start
