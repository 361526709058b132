"""Applying the build options of `treadle run`, before the script starts."""

import atexit
import os
import sys
from collections.abc import Sequence
from dataclasses import replace

from treadle.compat import settings
from treadle.driver import options
from treadle.driver.lower import LoweredFunction
from treadle.errors import TreadleError
from treadle.runtime import files
from treadle.target import Target


class _Report:
    """Written when the script ends, however it ends, since a refused build most needs it."""

    def __init__(self, path: str, title: str) -> None:
        self._path, self._title, self._process = path, title, os.getpid()
        self._builds: dict[tuple[LoweredFunction, str], Target] = {}

    def observe(self, functions: Sequence[LoweredFunction], target: Target) -> None:
        for function in functions:
            self._builds[function, str(target)] = target

    def write(self) -> None:
        if os.getpid() != self._process:
            return
        from treadle.explanation import explain, page

        builds = self._builds.items()
        explanations = [explain(function, target=target) for (function, _), target in builds]
        try:
            files.write(self._path, page(explanations, title=self._title))
        except TreadleError as error:
            print(f"treadle: {error.message}", file=sys.stderr)


def start() -> None:
    given = settings.inherited()
    options.defaults.checked, options.defaults.verify = given.checked, given.verify
    if given.explain is not None:
        # A child must not overwrite the page with its own.
        os.environ[settings.VARIABLE] = replace(given, explain=None).encoded()
        report = _Report(*given.explain)
        options.defaults.observers.append(report.observe)
        atexit.register(report.write)
