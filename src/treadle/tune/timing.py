"""Timing a candidate, with fewer repeats for one that is clearly slower than the best."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.runtime.device import CPU, SIMULATOR, Device
from treadle.runtime.module import Module
from treadle.target.cpu import host_caches
from treadle.tune.settings import LocalRunner

# Multiples of the best time that end a timing, after the first call and after the first repeat.
# A first call is slowed by cold caches and sleeping threads, so its limit is higher.
_HOPELESS, _UNPROMISING = 3.0, 1.3
# Cutting shorter measurements than this would save nothing.
_NOTICEABLE_SECONDS = 0.01


def one_call(module: Module, device: Device, arrays: Sequence[Any]) -> float:
    start = time.perf_counter()
    module(*arrays)
    device.sync()
    return time.perf_counter() - start


def _cold_call(module: Module, device: Device, arrays: Sequence[Any]) -> float:
    with contextlib.suppress(MemoryError):
        np.ones(2 * host_caches().shared, np.uint8).sum()
    return one_call(module, device, arrays)


def costs_of(
    module: Module,
    device: Device,
    arrays: Sequence[Any],
    runner: LocalRunner,
    first: float,
    best: float,
) -> tuple[float, ...]:
    """Seconds per call in each repeat, given those of the `first` call and of the `best` so far.

    A candidate that is far behind gets fewer repeats, and so does one that would run out of time.
    """

    def timed(repeat: int) -> tuple[float, ...]:
        if runner.enable_cpu_cache_flush and on_cpu:
            return tuple(_cold_call(module, device, arrays) for _ in range(repeat))
        name, least = module.entry_name, runner.min_repeat_ms
        return module.time_evaluator(name, device, number, repeat, least)(*arrays).results

    affordable = int(runner.timeout / 2 / max(first, 1e-9)) - 2
    is_hopeless = first > _HOPELESS * best + _NOTICEABLE_SECONDS
    on_cpu = device.device_type == CPU
    if (is_hopeless and on_cpu) or affordable < 1 or device.device_type == SIMULATOR:
        return (first,)
    if is_hopeless:
        # On a GPU, the first call may have been slow only on the host.
        again = module.time_evaluator(module.entry_name, device, number=1)(*arrays).results
        if again[0] > _HOPELESS * best + _NOTICEABLE_SECONDS:
            return again
        affordable = max(affordable - 2, 1)
    repeat = min(runner.repeat, affordable)
    number = min(runner.number, affordable // repeat)
    costs = timed(1)
    is_long = max(costs[0] * number, runner.min_repeat_ms / 1e3) > _NOTICEABLE_SECONDS
    if repeat == 1 or (is_long and costs[0] > _UNPROMISING * best):
        return costs
    return costs + timed(repeat - 1)
