"""Autotuning: a template defines knobs, a tuner searches them, and a log records the results."""

import importlib
from typing import TYPE_CHECKING

from treadle.tune import callback, record, space, task
from treadle.tune.config import ConfigEntity
from treadle.tune.dispatch import (
    ApplyConfig,
    DispatchContext,
    FallbackContext,
    best_config,
    dispatch_token,
)
from treadle.tune.history import ApplyHistoryBest, apply_history_best
from treadle.tune.plot import plot_history
from treadle.tune.settings import LocalBuilder, LocalRunner, measure_option
from treadle.tune.space import ConfigSpace, FallbackConfigEntity
from treadle.tune.task import Task, create
from treadle.tune.templates import Template, get_config, template
from treadle.tune.trials import MeasureErrorNo, MeasureInput, MeasureResult

if TYPE_CHECKING:
    from treadle.tune import measure, tuner
    from treadle.tune.tuner import GATuner, GridSearchTuner, RandomTuner, XGBTuner

__all__ = [
    "ApplyConfig",
    "ApplyHistoryBest",
    "ConfigEntity",
    "ConfigSpace",
    "DispatchContext",
    "FallbackConfigEntity",
    "FallbackContext",
    "GATuner",
    "GridSearchTuner",
    "LocalBuilder",
    "LocalRunner",
    "MeasureErrorNo",
    "MeasureInput",
    "MeasureResult",
    "RandomTuner",
    "Task",
    "Template",
    "XGBTuner",
    "apply_history_best",
    "best_config",
    "callback",
    "create",
    "dispatch_token",
    "get_config",
    "measure",
    "measure_option",
    "plot_history",
    "record",
    "space",
    "task",
    "template",
    "tuner",
]


def __getattr__(name: str) -> object:
    """Load the tuners on first use, since a program that only reads a log needs none."""
    if name in ("measure", "tuner"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.tuner"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
