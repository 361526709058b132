"""Making a shared library with the system's linker."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Iterable

from treadle.errors import ArgumentError, TargetError
from treadle.runtime import drafts, files
from treadle.runtime.shipping import elf

_COMPILERS = ("cc", "gcc", "clang", "c++", "g++", "clang++")
_CPP_SUFFIXES = (".cc", ".cpp", ".cxx", ".cu")
_INSTALL = (
    "install gcc or clang (on Debian or Ubuntu: apt install gcc libc6-dev), or export a .o or a "
    ".tar, which need no linker"
)
_LONGEST_LOG = 4000


def _compiler(chosen: files.Path | None, is_cpp: bool) -> list[str]:
    """The C compiler knows where the linker and the C library are."""
    variable = "CXX" if is_cpp else "CC"
    if chosen is not None:
        command, origin = [files.name_of(chosen)], "cc="
    else:
        origin = f"${variable}"
        try:
            command = shlex.split(os.environ.get(variable, ""))
        except ValueError as error:
            raise TargetError(f"cannot read the command in {origin}: {error}") from None
    if command and shutil.which(command[0]) is None:
        raise TargetError(
            f"cannot find the compiler {command[0]!r}, which {origin} names", hint=_INSTALL
        )
    names = sorted(_COMPILERS, key=lambda name: name.endswith("++") != is_cpp)
    command = command or [*filter(None, map(shutil.which, names))][:1]
    if not command:
        raise TargetError(
            f"making a shared library needs a linker, and none of {', '.join(names)} is on PATH",
            hint=_INSTALL,
        )
    return command


def _checked_input(path: files.Path) -> str:
    """Refuse a damaged object, since linking would give it a fresh checksum."""
    name = files.name_of(path)
    if name.startswith("-"):
        return name
    data = files.read(name)
    try:
        if data.startswith(elf.MAGIC):
            elf.verify_checksum(data, elf.Elf(data).header)
    except elf.Unreadable as error:
        raise ArgumentError(f"cannot link {name!r}: it {error}", hint="save it again") from None
    return os.path.abspath(name)


def listed(given: files.Path | Iterable[files.Path] | None) -> list[str]:
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [files.name_of(each) for each in items if each is not None]


def _flags(options: Iterable[str] | None) -> list[str]:
    """One string may hold several, as on a command line."""
    try:
        return shlex.split(options) if isinstance(options, str) else listed(options)
    except ValueError as error:
        raise ArgumentError(f"cannot read the options {options!r}: {error}") from None


def create_shared(
    output: files.Path,
    objects: files.Path | Iterable[files.Path],
    options: Iterable[str] | None = None,
    cc: files.Path | None = None,
) -> None:
    """Link object files, or C sources, into a shared library. A failure leaves `output` alone."""
    name, inputs = files.name_of(output), [*map(_checked_input, listed(objects))]
    if not inputs:
        raise ArgumentError(f"cannot link {name!r} from no files", hint='give a list, as ["f.o"]')
    compiler = _compiler(cc, any(each.endswith(_CPP_SUFFIXES) for each in inputs))
    with drafts.temporary_folder() as folder:
        draft = os.path.join(folder, "library.so")
        command = [*compiler, "-shared", "-fPIC", "-o", draft, *inputs, *_flags(options)]
        command += ["-pthread", "-ldl", "-lm"]
        try:
            ended = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, check=False
            )
        except (OSError, ValueError) as error:
            raise TargetError(f"cannot run {compiler[0]}: {error}", hint=_INSTALL) from None
        if ended.returncode or not os.path.isfile(draft):
            log = (ended.stderr + ended.stdout).decode(errors="replace")[:_LONGEST_LOG].rstrip()
            raise TargetError(
                f"{compiler[0]} could not link {name!r}:\n{log}",
                hint=f"if it lacks its linker or the C library, {_INSTALL}",
            )
        data = files.read(draft)
    data = elf.with_checksum(data) if data.startswith(elf.MAGIC) else data
    files.write(name, data, is_program=True)
