"""The `treadle` command."""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Sequence

from treadle.errors import TreadleError, TuningError
from treadle.version import __version__

__all__ = ["main"]

# What a shell reports for a command ended by SIGINT and by SIGPIPE.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    try:
        try:
            return _dispatch(sys.argv[1:] if argv is None else list(argv), argv is None)
        finally:
            # Left to the interpreter's exit, a closed pipe could not be caught.
            print(end="", flush=True)
    except TreadleError as error:
        is_tuning = isinstance(error, TuningError) and error.hint
        return _fail(f"{error.message}; {error.hint}" if is_tuning else error.message)
    except MemoryError:
        return _fail("out of memory")
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # The interpreter flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED


def _dispatch(words: list[str], owns_process: bool) -> int:
    parser = _parser()
    if words[:1] == ["tune"]:
        from treadle.cli import tuning

        # Options may stand among the template's arguments.
        tuning.run(_add_tune(argparse.ArgumentParser).parse_intermixed_args(words[1:]))
        return 0
    if words[:1] != ["run"]:
        arguments = parser.parse_args(words)
        return int(arguments.run(arguments) or 0)
    from treadle.cli import run

    ours, command = run.split_command(words[1:])
    flags = parser.parse_args(["run", *ours])
    if command in ([], ["-m"], ["--"]):
        flags.refuse("name a script, or a module after -m")
    return run.run(flags, command, owns_process)


def _fail(message: str) -> int:
    print("treadle:", *message.splitlines(), file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="treadle", description="A tensor-expression compiler.")
    parser.add_argument("--version", action="version", version=f"treadle {__version__}")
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

    _add_run(commands)
    _add_tune(functools.partial(commands.add_parser, "tune", help="search a template's knobs"))

    info = commands.add_parser(
        "info",
        help="list the targets and devices that work here",
        description="List the targets and devices that work here, and how to get the rest.",
    )
    info.set_defaults(run=_run_info)

    selftest = commands.add_parser(
        "selftest",
        help="check each device against NumPy",
        description="Check each device that is present against NumPy, in under two minutes, and "
        "print a report to paste into a bug report. The exit status is 1 if a check fails.",
    )
    selftest.add_argument(
        "devices",
        nargs="*",
        metavar="DEVICE",
        help="cpu, cuda, opencl or simulator, or one device as in cuda:1 (default: all)",
    )
    selftest.set_defaults(run=_run_selftest)

    cache = commands.add_parser(
        "cache",
        help="show or clear the cache of compiled code",
        description="Show the folder and the size of the cache of compiled code, or clear it.",
    )
    cache.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    cache.add_argument("--clear", action="store_true", help="the same as clear")
    cache.set_defaults(run=_run_cache)
    return parser


def _add_run(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    run = commands.add_parser(
        "run",
        help="run a program that was written for TVM",
        usage="treadle run [options] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a Python program, with `import tvm` and `import topi` loading Treadle. "
        "Options come before the script, and all that follows it is the script's own.",
        allow_abbrev=False,
    )
    run.add_argument("-m", metavar="MODULE", help="run a module, as python -m does")
    run.add_argument("--simulate", action="store_true", help="make tvm.cuda(0) the simulator")
    run.add_argument(
        "--explain", metavar="FILE.html", help="write the explanation of everything that is built"
    )
    run.add_argument(
        "--checked",
        action="store_true",
        help="also look for races and unwritten reads",
    )
    run.add_argument(
        "--no-verify",
        dest="verify",
        action="store_false",
        help="build with no proof and no checks",
    )
    run.set_defaults(refuse=run.error)


def _add_tune(make: Callable[..., argparse.ArgumentParser]) -> argparse.ArgumentParser:
    tune = make(
        prog="treadle tune",
        usage="treadle tune (FILE.py | MODULE):TEMPLATE [ARGS ...] [options]",
        description="Search for a template's fastest configuration. Results are appended to a log, "
        "and the same command resumes from it. Ctrl-C stops the search.",
    )
    add = tune.add_argument
    add("template", metavar="TEMPLATE", help="a file or a module, a colon, and a template's name")
    add("args", nargs="*", metavar="ARGS", help="its arguments, such as 64 float32 '(3,3)' pad=1")
    add("--target", default="llvm", help="(default: %(default)s)")
    add("-n", "--trials", type=int, default=200, help="those in the log included (default: 200)")
    add(
        "--tuner",
        choices=("xgb", "genetic", "random", "grid"),
        default="xgb",
        help="(default: xgb)",
    )
    add("--log", metavar="FILE", help="(default: the template's name, and .log)")
    add("--plot", metavar="FILE", help="plot the best time against trials, as .png, .svg or .pdf")
    add(
        "--history",
        metavar="FILE",
        action="append",
        help="another log, for the model to learn from",
    )
    add("--early-stopping", type=int, metavar="N", help="stop after N trials with nothing better")
    add("--seed", type=int, help="fix the random choices")
    add = tune.add_argument_group("measuring").add_argument
    add("-j", "--jobs", type=int, help="local worker processes (default: one for each core)")
    add("--scheduler", metavar="ADDRESS", help="use the workers of this Dask scheduler")
    add("--machine", metavar="TEXT", help="only those whose processor or GPU has this in its name")
    add("--device", help="such as cuda:1 (default: the target's first)")
    add(
        "--simulate",
        action="store_true",
        help="run CUDA on the simulator, whose times mean nothing",
    )
    for name, kind, default, meaning in (
        ("--timeout", float, 10, "seconds for a candidate to run"),
        ("--build-timeout", float, 10, "seconds for a candidate to build"),
        ("--number", int, 4, "calls in each repeat"),
        ("--repeat", int, 3, "repeats, of which the mean counts"),
        ("--min-repeat-ms", float, 5, "make more calls, until a repeat lasts this long"),
    ):
        add(name, type=kind, default=default, metavar="N", help=f"{meaning} (default: {default})")
    add("--rtol", type=float, metavar="X", help="the relative error allowed (default: by dtype)")
    return tune


def _run_demo(arguments: argparse.Namespace) -> None:
    from treadle.cli import demo  # Here, so that other commands do not wait for SciPy.

    demo.run(arguments.file)


def _run_info(arguments: argparse.Namespace) -> None:
    from treadle.cli import info

    info.show()


def _run_selftest(arguments: argparse.Namespace) -> int:
    from treadle.cli import selftest

    return selftest.run(arguments.devices)


def _run_cache(arguments: argparse.Namespace) -> None:
    from treadle.cli import storage

    if arguments.clear or arguments.action == "clear":
        storage.clear()
    else:
        storage.show()
