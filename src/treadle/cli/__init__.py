"""The `treadle` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from treadle.errors import TreadleError

__all__ = ["main"]

# What a shell reports for a command ended by SIGINT and by SIGPIPE.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    try:
        try:
            arguments = _parser().parse_args(argv)
            arguments.run(arguments)
        finally:
            # Left to the interpreter's exit, a closed pipe could not be caught.
            print(end="", flush=True)
    except TreadleError as error:
        return _fail(error.message)
    except MemoryError:
        return _fail("out of memory")
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # The interpreter flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return 0


def _fail(message: str) -> int:
    print("treadle:", *message.splitlines(), file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="treadle", description="A tensor-expression compiler.")
    parser.add_argument("--version", action="version", version=f"treadle {version('treadle')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    demo = commands.add_parser(
        "demo",
        help="compile, check and time two matrix products",
        description="Compile a sparse-dense product and a dense product of prime size, check them "
        "against SciPy and NumPy, and print the times side by side.",
    )
    demo.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="a real, integer or pattern Matrix Market file, plain or gzipped "
        "(default: a generated matrix)",
    )
    demo.set_defaults(run=_run_demo)
    return parser


def _run_demo(arguments: argparse.Namespace) -> None:
    from treadle.cli import demo  # Here, so that other commands do not wait for SciPy.

    demo.run(arguments.file)
