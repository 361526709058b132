"""Saving code to files."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Collection

from treadle.errors import ArgumentError

Path = str | os.PathLike[str]


def _name(path: Path) -> str:
    try:
        return os.fsdecode(path)
    except TypeError:
        raise ArgumentError(
            f"a file name must be a string or a path, not {type(path).__name__}"
        ) from None


def chosen_format(path: Path, fmt: str, formats: Collection[str], hint: str) -> str:
    """`fmt`, or else the suffix of `path`, if it is one of `formats`."""
    name = _name(path)
    chosen = fmt or os.path.splitext(name)[1].removeprefix(".")
    if chosen not in formats:
        reason = f"this module has no format {chosen!r}" if chosen else "it has no suffix"
        raise ArgumentError(f"cannot save {name!r}: {reason}", hint=hint)
    return chosen


def write(path: Path, contents: str | bytes) -> None:
    """Write the whole file, or else leave what was there."""
    name = _name(path)
    data = contents.encode() if isinstance(contents, str) else contents
    try:
        if os.path.exists(name) and not os.path.isfile(name):
            with open(name, "wb") as stream:  # Such as a pipe, which must not be replaced.
                stream.write(data)
        else:
            _replace(os.path.realpath(name), data)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ArgumentError(
            f"cannot write {name!r}: {reason}",
            hint="name a file in a folder that exists, and that you may write to",
        ) from error


def _replace(name: str, data: bytes) -> None:
    exists = os.path.exists(name)
    if exists and not os.access(name, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    draft = os.path.join(os.path.dirname(name), f".treadle-{uuid.uuid4().hex}")
    try:
        with open(draft, "xb") as stream:
            stream.write(data)
        if exists:
            shutil.copymode(name, draft)
        os.replace(draft, name)
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)
