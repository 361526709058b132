"""The start-up hook of `treadle run`, which puts this folder first on PYTHONPATH.

So the script runs under Python itself, and its children can import `tvm` too. Treadle is loaded
only when it is needed, which leaves a script free to set variables such as OMP_NUM_THREADS first.
"""

import importlib
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGES = ("tvm", "topi")


def _load(name: str) -> ModuleType:
    if "treadle" not in sys.modules and importlib.util.find_spec("treadle") is None:
        # `python -m treadle` found it in the working folder.
        sys.path.append(os.path.normpath(os.path.join(_FOLDER, *[os.pardir] * 3)))
    return importlib.import_module(name)


class _FirstImport:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _PACKAGES:
            return None
        _load("treadle.compat").install()
        return sys.meta_path[0].find_spec(name, path, target)


def _start() -> None:
    sys.path[:] = [each for each in sys.path if each != _FOLDER]
    settings = json.loads(os.environ.get("TREADLE_RUN") or "{}")
    if settings.get("prefix") != sys.prefix:
        return
    sys.meta_path.insert(0, _FirstImport())
    if any(name in sys.modules for name in _PACKAGES):
        try:
            _load("treadle.compat").install()
        except RuntimeError as error:
            # Python would report an exception from here, and then go on.
            print("treadle:", error.args[0], file=sys.stderr, flush=True)
            os._exit(1)
    if settings["checked"] or not settings["verify"] or settings["explain"]:
        _load("treadle.compat.session").start()


def _run_shadowed_sitecustomize() -> None:
    """The system or the user may have a sitecustomize too."""
    ours = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize") is not None:
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    _start()
    _run_shadowed_sitecustomize()
