"""`treadle run`: starts Python on a script, with an import hook for `tvm` and `topi`."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from treadle import compat
from treadle.compat import settings
from treadle.compat.devices import SIMULATION_NOTICE
from treadle.compat.testing.checks import PLUGINS
from treadle.errors import ArgumentError

_STARTUP = Path(compat.__file__).with_name("startup")


def split_command(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our flags, and Python's arguments. As with `python`, all after the script is its own."""
    at = 0
    while at < len(words) and words[at].startswith("-"):
        if words[at] in ("-", "--") or words[at].startswith("-m"):
            break
        at += 2 if words[at] == "--explain" else 1
    return list(words[:at]), list(words[at:])


def _checked_page(name: str) -> str:
    """The page is written last, so a mistake in its name would cost a whole run."""
    path = os.path.abspath(name)
    if not name.lower().endswith((".html", ".htm")):
        raise ArgumentError(
            f"--explain takes the name of an .html file, not {name!r}: write "
            "treadle run --explain FILE.html SCRIPT"
        )
    place = path if os.path.exists(path) else os.path.dirname(path)
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path)):
        raise ArgumentError(f"cannot write {name!r}: it must be a file in a folder that exists")
    if not os.access(place, os.W_OK):
        raise ArgumentError(f"cannot write {name!r}: permission denied")
    return path


def _environment(flags: argparse.Namespace, command: Sequence[str]) -> dict[str, str]:
    page = None
    if flags.explain is not None:
        title = next(word for word in command if word not in ("--", "-m")).removeprefix("-m")
        page = _checked_page(flags.explain), os.path.basename(title)
    given = settings.Settings(sys.prefix, flags.simulate, flags.checked, flags.verify, page)
    environment = {**os.environ, settings.VARIABLE: given.encoded()}
    for name, first, separator in [
        ("PYTHONPATH", str(_STARTUP), os.pathsep),
        ("PYTEST_PLUGINS", ",".join(PLUGINS), ","),
    ]:
        environment[name] = separator.join(filter(None, [first, os.environ.get(name)]))
    return environment


def _python() -> list[str]:
    """This interpreter, with those of its options that a script would notice."""
    options = [f"-W{each}" for each in sys.warnoptions] + ["-O"] * sys.flags.optimize
    options += [
        f"-X{name}" if value is True else f"-X{name}={value}"
        for name, value in sys._xoptions.items()
    ]
    options += ["-u"] * getattr(sys.stdout, "write_through", False)
    return [sys.executable, *options, *["-B"] * sys.flags.dont_write_bytecode]


def run(flags: argparse.Namespace, command: Sequence[str], may_replace_process: bool) -> int:
    environment, whole = _environment(flags, command), [*_python(), *command]
    if flags.simulate:
        print(SIMULATION_NOTICE, file=sys.stderr, flush=True)
    if may_replace_process:
        # No process is left between the caller and the script, to pass on signals and the status.
        os.execve(whole[0], whole, environment)
    status = subprocess.call(whole, env=environment)
    return status if status >= 0 else 128 - status
