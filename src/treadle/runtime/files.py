"""Reading files, and saving code to them."""

import errno
import os
from collections.abc import Collection

from treadle.errors import ArgumentError
from treadle.runtime import drafts

Path = str | os.PathLike[str]


def name_of(path: Path) -> str:
    try:
        return os.fsdecode(path)
    except TypeError:
        raise ArgumentError(
            f"a file name must be a string or a path, not {type(path).__name__}"
        ) from None


def chosen_format(path: Path, fmt: str, formats: Collection[str], hint: str) -> str:
    """`fmt`, or else the suffix of `path`, if it is one of `formats`."""
    name = name_of(path)
    chosen = fmt or os.path.splitext(name)[1].removeprefix(".")
    if chosen not in formats:
        reason = f"this module has no format {chosen!r}" if chosen else "it has no suffix"
        raise ArgumentError(f"cannot save {name!r}: {reason}", hint=hint)
    return chosen


def _reason(error: OSError | ValueError) -> object:
    return error.strerror if isinstance(error, OSError) else error


def read(path: Path) -> bytes:
    name = name_of(path)
    try:
        # Reading a pipe or a device might never end.
        if os.path.exists(name) and not os.path.isfile(name):
            raise ValueError("it is a folder" if os.path.isdir(name) else "it is not a plain file")
        with open(name, "rb") as stream:
            return stream.read()
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read {name!r}: {_reason(error)}") from error


def write(path: Path, contents: str | bytes, is_program: bool = False) -> None:
    """Write the whole file, or else leave what was there."""
    name = name_of(path)
    data = contents.encode() if isinstance(contents, str) else contents
    try:
        if os.path.exists(name) and not os.path.isfile(name):
            with open(name, "wb") as stream:  # Such as a pipe, which must not be replaced.
                stream.write(data)
        elif os.path.exists(name) and not os.access(name, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        else:
            drafts.replace(os.path.realpath(name), data, 0o777 if is_program else 0o666)
    except (OSError, ValueError) as error:
        raise ArgumentError(
            f"cannot write {name!r}: {_reason(error)}",
            hint="name a file in a folder that exists, and that you may write to",
        ) from error
