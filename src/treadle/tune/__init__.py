"""Autotuning: a template defines knobs, a tuner searches them, and a log keeps what it finds."""

from treadle.tune import record, space, task
from treadle.tune.config import ConfigEntity
from treadle.tune.dispatch import (
    ApplyConfig,
    DispatchContext,
    FallbackContext,
    best_config,
    dispatch_token,
)
from treadle.tune.history import ApplyHistoryBest, apply_history_best
from treadle.tune.space import ConfigSpace, FallbackConfigEntity
from treadle.tune.task import Task, create
from treadle.tune.templates import Template, get_config, template
from treadle.tune.trials import MeasureErrorNo, MeasureInput, MeasureResult

__all__ = [
    "ApplyConfig",
    "ApplyHistoryBest",
    "ConfigEntity",
    "ConfigSpace",
    "DispatchContext",
    "FallbackConfigEntity",
    "FallbackContext",
    "MeasureErrorNo",
    "MeasureInput",
    "MeasureResult",
    "Task",
    "Template",
    "apply_history_best",
    "best_config",
    "create",
    "dispatch_token",
    "get_config",
    "record",
    "space",
    "task",
    "template",
]
