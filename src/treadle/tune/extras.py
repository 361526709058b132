"""Importing the optional packages of `treadle[tune]`."""

import importlib
from typing import Any

from treadle.errors import TuningError


def imported(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise TuningError(
            f"{purpose} needs {module.partition('.')[0]}, which cannot be imported ({error})",
            hint='run pip install ".[tune]" in a clone of Treadle',
        ) from None
