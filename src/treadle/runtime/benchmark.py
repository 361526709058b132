"""Timing kernels."""

import math
import numbers
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from treadle.errors import ArgumentError

# A repeat is long enough once the host has spent this many times `min_repeat_ms` on launching it.
_MOST_HOST_TIME = 10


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

    def measure(self, run: Callable[[int], float | None], caveat: str = "") -> BenchmarkResult:
        """`run` makes a number of calls, and returns when the last has finished.

        It may give their seconds on a device's clock, which then count in place of the host's.
        """
        number, least_seconds = self.number, self.min_repeat_ms / 1e3
        results: list[float] = []
        while len(results) < self.repeat:
            start = time.perf_counter()
            on_device, on_host = run(number), time.perf_counter() - start
            elapsed = on_device or on_host
            spent = max(elapsed, on_host / _MOST_HOST_TIME)
            if spent >= least_seconds:
                results.append(elapsed / number)
            else:
                number = math.ceil(number * 1.2 * least_seconds / max(spent, 1e-7))
        return BenchmarkResult(tuple(results), caveat)
