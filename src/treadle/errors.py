"""Errors and warnings. Each has a message, the user's source line, and often a hint."""

import contextlib
import functools
import os
import sys
import warnings
from dataclasses import dataclass
from types import FrameType

__all__ = [
    "AllocationError",
    "ArgumentError",
    "CheckError",
    "DeviceError",
    "ExpressionError",
    "InternalError",
    "LimitError",
    "LogError",
    "ScheduleError",
    "Source",
    "TargetError",
    "TreadleError",
    "TreadleWarning",
    "TuningError",
    "VerificationError",
]

# Frames of these standard-library wrappers are skipped too, when looking for the user's line.
_OURS = (os.path.dirname(__file__) + os.sep, functools.__file__, contextlib.__file__)


@dataclass(frozen=True, slots=True)
class Source:
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def _is_ours(frame: FrameType) -> bool:
    # NumPy and PyTorch call us for the user, as in `np.sum(x[i])` or a compiled model.
    is_library = str(frame.f_globals.get("__name__")).partition(".")[0] in ("numpy", "torch")
    return is_library or frame.f_code.co_filename.startswith(_OURS)


def _user_frame() -> tuple[FrameType, int]:
    """The innermost frame outside Treadle, and how many calls above our caller it is."""
    frame, distance = sys._getframe(1), 0
    while _is_ours(frame) and frame.f_back is not None:
        frame, distance = frame.f_back, distance + 1
    return frame, distance


def user_source() -> Source:
    """The user's line that is running now."""
    frame, _ = _user_frame()
    return Source(frame.f_code.co_filename, frame.f_lineno)


def _compose(message: str, source: Source, hint: str | None) -> str:
    return f"{source}: {message}" + (f"\nhint: {hint}" if hint else "")


class TreadleError(RuntimeError):
    """The base of every error that the user can fix.

    `source` is the line to blame. It defaults to the user's line that is executing.
    """

    def __init__(self, message: str, *, source: Source | None = None, hint: str | None = None):
        super().__init__(message)
        self.message = message
        self.source = source or user_source()
        self.hint = hint

    def __str__(self) -> str:
        return _compose(self.message, self.source, self.hint)


class ExpressionError(TreadleError, ValueError):
    """An expression or a tensor is declared wrongly."""


class ScheduleError(TreadleError):
    """A schedule is refused."""


class ArgumentError(TreadleError):
    """The arguments of `lower`, `build`, a kernel or an array function are wrong."""


class TargetError(TreadleError):
    """A target or a device is unknown or unavailable."""


class LimitError(TreadleError):
    """A program is beyond one of the compiler's stated limits."""


class AllocationError(TreadleError):
    """There is not enough memory for an array or a temporary."""


class DeviceError(TreadleError):
    """A driver, a device compiler or the simulator reports a fault."""


class VerificationError(TreadleError):
    """The verifier has found an access out of bounds, a race, or another certain fault."""


class CheckError(TreadleError):
    """A run-time check has stopped a kernel before a bad access."""


class TuningError(TreadleError):
    """A template, its inputs or the settings of a search are wrong."""


class LogError(TuningError, ValueError):
    """A tuning log cannot be read or written."""


class InternalError(Exception):
    """A bug in Treadle. Not a `TreadleError`, so that handlers of user errors do not hide it."""

    def __str__(self) -> str:
        return f"{super().__str__()}\nThis is a bug in Treadle. Please report it with your program."


class TreadleWarning(UserWarning):
    """The program builds, but probably not as its author meant."""


def warn(message: str, *, source: Source | None = None, hint: str | None = None) -> None:
    """Issue a `TreadleWarning` from the user's line that is running."""
    _, distance = _user_frame()
    text = _compose(message, source or user_source(), hint)
    warnings.warn(text, TreadleWarning, stacklevel=distance + 1)
