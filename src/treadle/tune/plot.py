"""A plot of the best time against the number of trials."""

import io
import itertools
import math
import os
from collections import defaultdict
from typing import Any

from treadle.errors import TuningError
from treadle.runtime import files
from treadle.tune.extras import imported
from treadle.tune.record import records_in

_FORMATS = "png", "svg", "pdf"


def check_path(path: files.Path) -> str:
    """Return the path's format. A bad path should be refused before the search, not after."""
    name = files.name_of(path)
    suffix = os.path.splitext(name)[1].removeprefix(".").lower()
    if suffix not in _FORMATS:
        raise TuningError(f"cannot plot to {name!r}: its name must end in .png, .svg or .pdf")
    if os.path.isdir(name) or not os.access(os.path.dirname(name) or os.curdir, os.W_OK):
        raise TuningError(f"cannot plot to {name!r}: it must be in a folder that can be written")
    imported("matplotlib", "a plot")
    return suffix


def plot_history(records: Any, path: files.Path | None = None) -> Any:
    """A Matplotlib figure of a log, with a line for each workload on each machine.

    It is also saved, if a path is given.
    """
    suffix, series = None if path is None else check_path(path), defaultdict(list)
    editions: dict[str, dict[str, int]] = defaultdict(dict)
    for trial, result in records_in(records):
        name, *args = trial.task.workload
        label = f"{name}({', '.join(map(repr, args))}) on {result.machine or trial.target}"
        # Times from before and after an edit of the template are not comparable.
        known, edition = editions[label], trial.task.edition
        if edition is not None and (number := known.setdefault(edition, len(known))):
            label += f", after edit {number}"
        series[label].append(result.seconds)
    figure = imported("matplotlib.figure", "a plot").Figure(figsize=(8, 4.5), layout="constrained")
    axes, lines = figure.subplots(), []
    for times in series.values():
        trials, best = range(1, len(times) + 1), list(itertools.accumulate(times, min))
        lines += axes.step(trials, best, where="post")
        axes.scatter(trials, times, s=6, alpha=0.35, color=lines[-1].get_color())
    axes.set(xlabel="trials", ylabel="a call: each trial, and the best so far")
    if shown := [each for times in series.values() for each in times if 0 < each < math.inf]:
        axes.set_yscale("log")
        ticker, is_narrow = imported("matplotlib.ticker", "a plot"), max(shown) < 10 * min(shown)
        axes.yaxis.set_minor_locator(ticker.LogLocator(subs="auto" if is_narrow else (2, 5)))
        axes.yaxis.set_major_formatter(ticker.EngFormatter("s"))
        axes.yaxis.set_minor_formatter(ticker.EngFormatter("s"))
    for text in axes.legend(lines, list(series)).get_texts() if series else ():
        text.set_parse_math(False)
    if path is not None:
        figure.savefig(stream := io.BytesIO(), format=suffix, dpi=150)
        files.write(path, stream.getvalue())
    return figure
