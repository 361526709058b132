"""The import hook that creates the `tvm` and `topi` modules listed in `namespace.py`."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from treadle.compat import namespace
from treadle.compat.unsupported import MissingName, StandIn, refusal

PACKAGES = ("tvm", "topi")


def _has_function(module: object, name: str) -> bool:
    return isinstance(module, CompatModule) and not isinstance(
        vars(module).get(name, sys), ModuleType
    )


def _canonical(name: str) -> str:
    known = ""
    for part in name.split("."):
        # TVM has files that are named after their function, such as topi/nn/pad.py.
        if not _has_function(sys.modules.get(known), part):
            known = f"{known}.{part}" if known else part
            known = namespace.ALIASES.get(known, known)
    return known


def _children(parent: str, names: Sequence[str]) -> list[str]:
    return [name.rpartition(".")[2] for name in names if name.rpartition(".")[0] == parent]


def _names_from(source: str) -> dict[str, Any]:
    module_name, _, listed = source.partition(":")
    module = importlib.import_module(module_name)
    if listed:
        pairs = (each.partition("=") for each in listed.split())
        return {name: getattr(module, original or name) for name, _, original in pairs}
    # A submodule would hide the `tvm` module of the same name.
    found = {name: getattr(module, name) for name in module.__all__}
    return {name: each for name, each in found.items() if not isinstance(each, ModuleType)}


def _of_a_target(module: str, name: str) -> Any:
    """A member of `topi.cuda` or the like."""
    if "schedule" not in name.split("_") or name.endswith("_from_existing"):
        return StandIn(f"{module}.{name}")
    from treadle.compat.topi.schedules import scheduler  # `install` must not load the scheduler.

    return scheduler(name, namespace.SCHEDULING[module])


class CompatModule(ModuleType):
    """A module under `tvm`. Its submodules are imported on first attribute access."""

    def fill(self) -> None:
        names: dict[str, Any] = {}
        for source in namespace.MODULES[self.__name__]:
            names |= _names_from(source)
        public = [*names, *_children(self.__name__, [*namespace.MODULES, *namespace.ALIASES])]
        vars(self).update(names, __all__=[name for name in public if not name.startswith("_")])

    def __getattr__(self, name: str) -> Any:
        whole = f"{self.__name__}.{name}"
        if name.isidentifier() and not name.startswith("__"):
            if whole in namespace.MODULES or whole in namespace.ALIASES:
                return importlib.import_module(whole)
            if name in namespace.UNSUPPORTED.get(self.__name__, "").split():
                return importlib.import_module(whole)
            if self.__name__ in namespace.SCHEDULING and not name.startswith(("_", "pytest")):
                return vars(self).setdefault(name, _of_a_target(self.__name__, name))
        raise MissingName(whole)

    def __setattr__(self, name: str, value: object) -> None:
        # Importing such a file must not hide its function.
        if not (is_ours(value) and _has_function(self, name)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *self.__all__})

    def __repr__(self) -> str:
        return f"<module {self.__name__!r}, provided by Treadle>"


class Importer(MetaPathFinder, Loader):
    """Any name under `tvm` can be imported, so that an import which is never used does no harm."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_served = fullname.partition(".")[0] in PACKAGES
        is_package = not fullname.endswith(".__main__")
        return ModuleSpec(fullname, self, is_package=is_package) if is_served else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return CompatModule(spec.name) if spec.name in namespace.MODULES else StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if isinstance(module, CompatModule):
            module.fill()
        elif _canonical(name) != name:
            sys.modules[name] = importlib.import_module(_canonical(name))

    def get_code(self, fullname: str) -> NoReturn:
        """What `python -m` asks for."""
        raise refusal(fullname.removesuffix(".__main__"))


def is_ours(module: object) -> bool:
    return isinstance(module, CompatModule | StandIn)
