"""`treadle tune`: tuning a template from the command line."""

import argparse
import ast
import importlib
import importlib.util
import math
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from treadle import compat, tune
from treadle.compat import devices
from treadle.compat.autotvm import LocalBuilder
from treadle.compat.targets import Target
from treadle.errors import Source, TreadleError, TuningError, user_source
from treadle.tune import plot
from treadle.tune.callback import Listener, duration
from treadle.tune.templates import template_named
from treadle.tune.trials import MeasureErrorNo, MeasureInput, MeasureResult, Record

_TUNERS = {
    "xgb": tune.XGBTuner,
    "genetic": tune.GATuner,
    "random": tune.RandomTuner,
    "grid": tune.GridSearchTuner,
}
# Without a terminal, there is a line for each new best, and this many more.
_PLAIN_LINES = 10


def _module(place: str) -> ModuleType:
    """Imported as Python would import it, so that what a `__main__` guard holds is not run."""
    if not (place.endswith(".py") or os.path.isfile(place) or os.sep in place):
        sys.path.append(os.getcwd())
        return importlib.import_module(place)
    if not os.path.isfile(place):
        raise TuningError(f"there is no file {place!r}")
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)))
    loader = SourceFileLoader("__template__", os.path.abspath(place))
    spec = importlib.util.spec_from_file_location(loader.name, loader.path, loader=loader)
    assert spec is not None
    sys.modules[loader.name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _blamed(doing: str, error: Exception) -> TuningError:
    """Wrap an error in the user's code, with the line that raised it."""
    if isinstance(error, TreadleError):
        is_command = error.source.file == user_source().file
        return TuningError(f"{error.source}: " * (not is_command) + error.message, hint=error.hint)
    *_, last = traceback.extract_tb(error.__traceback__)
    is_users = not last.filename.startswith("<") and last.filename != __file__
    where = f" at {os.path.basename(last.filename)}:{last.lineno}" * is_users
    return TuningError(f"{doing} raised {type(error).__name__}{where}: {error}")


def _template(named: str) -> Any:
    place, _, name = named.rpartition(":")
    if not place or not name:
        raise TuningError(f"name a template as FILE.py:TEMPLATE or MODULE:TEMPLATE, not {named!r}")
    # A file that parses its own arguments must not be given the command's.
    words, sys.argv = sys.argv, [place]
    try:
        module = _module(place)
    except SystemExit as error:
        raise TuningError(
            f"{place} exits as it is imported, with {error.code!r}",
            hint='put its program under `if __name__ == "__main__":`',
        ) from None
    except Exception as error:
        raise _blamed(f"importing {place}", error) from None
    finally:
        sys.argv = words
    member = getattr(module, name, None)
    # A ready operator has its template as an attribute.
    for found in (member, getattr(member, "template", None)):
        if isinstance(found, tune.Template):
            return found
    try:
        return template_named(name)
    except TuningError:
        known = [key for key, each in vars(module).items() if isinstance(each, tune.Template)]
        raise TuningError(
            f"{place} has no template called {name!r}",
            hint=f"it has {', '.join(known)}" if known else "mark a function with @tune.template",
        ) from None


def _value(word: str) -> Any:
    """A number, a tuple or the like if it is written as Python would write one, or else text."""
    try:
        return ast.literal_eval(word)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return word


def _task(flags: argparse.Namespace) -> tune.Task:
    template, args, named = _template(flags.template), [], {}
    for word in flags.args:
        name, equals, value = word.partition("=")
        if equals and name.isidentifier():
            named[name] = _value(value)
        else:
            args.append(_value(word))
    try:
        return tune.create(template, template.positional(*args, **named), Target(flags.target))
    except Exception as error:
        raise _blamed(f"the template {template.name}", error) from None


def _best(tuner: Any) -> str:
    if tuner.best_config is None:
        return "none yet"
    speed = f", {tuner.best_flops / 1e9:.4g} GFLOP/s" if tuner.best_flops else ""
    return duration(tuner.best_seconds) + speed


class _Bar(Listener):
    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        # A thread that redraws would disturb the timings.
        self._progress = Progress(*columns, console=self._console, auto_refresh=False)
        self.failures: dict[int, list[str]] = {}

    def _status(self) -> str:
        return f"best {' | '.join(map(_best, self.tuners))}; {self.time_left} left"

    def begin(self, tuners: Sequence[Any]) -> None:
        super().begin(tuners)
        print("on", " | ".join(str(each.machine) for each in tuners), flush=True)
        if outdated := sum(each.outdated for each in tuners):
            print(f"{outdated:,} earlier trials no longer hold for the template", flush=True)
        if self.done:
            print(f"resuming after {self.done:,} trials in the log", flush=True)
        self._bar = self._progress.add_task(self._status(), total=self.total, completed=self.done)
        if self._console.is_interactive:
            self._progress.start()

    def __call__(
        self, tuner: Any, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]
    ) -> None:
        super().__call__(tuner, inputs, results)
        for result in results:
            if result.error_no:
                self.failures.setdefault(result.error_no, []).append(result.message)
        is_due = self.done % math.ceil(self.total / _PLAIN_LINES) == 0 or self.done == self.total
        if self._console.is_interactive:
            status = self._status()
            self._progress.update(self._bar, completed=self.done, description=status, refresh=True)
        elif is_due or tuner.best_config is inputs[-1].config:
            print(f"{self.done}/{self.total} {self._status()}", file=sys.stderr, flush=True)

    def end(self) -> None:
        if self._console.is_interactive:
            self._progress.stop()


def _own_trials(task: tune.Task, log: str) -> list[Record]:
    key = task.workload, str(task.target)
    records = tune.record.load_from_file(log) if os.path.isfile(log) else ()
    return [each for each in records if (each[0].task.workload, str(each[0].target)) == key]


def _print_summary(bar: _Bar, task: tune.Task, flags: argparse.Namespace, log: str) -> None:
    for error_no, messages in sorted(bar.failures.items()):
        kind = MeasureErrorNo(error_no).name.lower().replace("_", " ")
        print(f"{len(messages)} failed ({kind}), as in:", *messages[0].splitlines())
    for tuner in bar.tuners:
        if tuner.best_config is not None:
            print(f"best on {tuner.machine}: {_best(tuner)}")
            for name in task.config_space.space_map:
                print(f"  {name} = {tuner.best_config[name]}")
    trials = _own_trials(task, log)
    print(f"{len(trials):,} trials are in {log}; use them with tune.apply_history_best({log!r})")
    if flags.plot is not None:
        plot.plot_history(trials, flags.plot)
        print(f"the plot is in {flags.plot}")


def _show_warning(message: Warning | str, kind: object, file: str, line: int, *_: object) -> None:
    """Python's form would name a line of the command's launcher, twice."""
    print("warning:", str(message).removeprefix(f"{Source(file, line)}: "), file=sys.stderr)


def run(flags: argparse.Namespace) -> None:
    compat.install(simulate=flags.simulate or None)
    if flags.plot is not None:
        plot.check_path(flags.plot)
    task = _task(flags)
    log = flags.log or "".join(x if x.isalnum() or x in "-_." else "_" for x in task.name) + ".log"
    device = devices.device(flags.device or str(task.target))
    timing = flags.timeout, flags.number, flags.repeat, flags.min_repeat_ms
    option = tune.measure_option(
        LocalBuilder(flags.build_timeout, flags.jobs),
        tune.LocalRunner(*timing, device=device, rtol=flags.rtol),
        client=flags.scheduler,
        machine=flags.machine,
    )
    tuner, bar = _TUNERS[flags.tuner](task, seed=flags.seed), _Bar()
    if flags.history:
        tuner.load_history(flags.history)
    call = f"{task.name}({', '.join(map(repr, task.args))})"
    print(
        f"{call} for {task.target}: {task.config_space.range_length:,} configurations", flush=True
    )
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            tuner.tune(flags.trials, option, flags.early_stopping, [bar], log=log)
    except KeyboardInterrupt:
        print("stopped; the same command resumes")
        if bar.tuners:
            _print_summary(bar, task, flags, log)
        raise
    _print_summary(bar, task, flags, log)
    if flags.trials and all(each.best_config is None for each in bar.tuners):
        raise TuningError("no candidate ran and gave the right answer")
