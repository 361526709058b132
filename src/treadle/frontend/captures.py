"""Notice when a value that a traced function takes from outside itself has changed.

It follows the names in the function's code: globals, closure variables, their attributes and
items, and the same for each of the user's functions that it reaches. Installed libraries are taken
to be constant.
"""

import dis
import functools
import itertools
import operator
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from treadle.frontend.arrays import torch_of

_OURS = str(Path(__file__).parent.parent)
_INSTALLED = (_OURS, *{sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib")})
# A formula reads few numbers out of a larger container, and comparing it would slow every call.
_LARGEST_CONTAINER = 1024
_MISSING = object()

# Whether one value is still what it was.
Test = Callable[[], bool]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names(each)
        elif isinstance(each, str) and each.isidentifier():
            yield each  # It may be given to getattr.


def _operands(code: CodeType, *operations: str) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in operations)
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _operands(each, *operations)


def _is_same_constant(a: object, b: object) -> bool:
    """Whether a name that is bound again holds what it did. The text tells 0.0 from -0.0."""
    return type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _is_installed(thing: object) -> bool:
    """Whether a function or a module is part of Python or of a library."""
    if isinstance(thing, FunctionType):
        return thing.__code__.co_filename.startswith((*_INSTALLED, "<frozen"))
    facts = vars(thing) if isinstance(thing, ModuleType) else {}
    is_built_in = facts.get("__name__") in sys.builtin_module_names
    return is_built_in or str(facts.get("__file__")).startswith(_INSTALLED)


class _Search:
    def __init__(self, roots: Iterable[object]) -> None:
        self._roots = [each for each in roots if isinstance(each, FunctionType)]
        self.tests: list[Test] = []
        self._names: set[str] = set()
        # By id: all that was met, and the namespaces with the names that are watched in each.
        self._seen: dict[int, object] = {}
        self._namespaces: dict[int, tuple[Any, set[str]]] = {}

    def run(self, roots: Iterable[object]) -> None:
        pending = list(roots)
        while pending:
            while pending:
                if id(thing := pending.pop()) not in self._seen:
                    self._seen[id(thing)] = thing
                    pending += self._visit(thing)
            for table, watched in list(self._namespaces.values()):
                pending += self._entries(table, watched, self._names)
        for table, watched in self._namespaces.values():
            # A new attribute may hide the class's, or replace the default of a getattr.
            self.tests.append(functools.partial(table.keys().isdisjoint, self._names - watched))

    def _watch(self, read: Callable[[], object]) -> object:
        value = read()
        if not (isinstance(value, ModuleType) and _is_installed(value)):
            self.tests.append(lambda: read() is value or _is_same_constant(read(), value))
        return value

    def _entries(self, table: Any, watched: set[str], names: set[str]) -> list[object]:
        fresh = [name for name in names - watched if name in table]
        watched.update(fresh)
        return [self._watch(functools.partial(table.get, name, _MISSING)) for name in fresh]

    def _visit(self, thing: Any) -> list[object]:
        """Watch what `thing` holds, and give those values."""
        if isinstance(thing, FunctionType):
            if _is_installed(thing) and thing not in self._roots:
                return [getattr(thing, "__wrapped__", None)]
            return self._function(thing)
        if isinstance(thing, MethodType):
            return [thing.__func__, thing.__self__]
        if isinstance(thing, functools.partial):
            return [thing.func, *thing.args, *thing.keywords.values()]
        if isinstance(thing, property | staticmethod | classmethod):
            return [thing.fget if isinstance(thing, property) else thing.__func__]
        if isinstance(thing, np.ndarray):
            if thing.size <= _LARGEST_CONTAINER:
                data = thing.tobytes()
                self.tests.append(lambda: thing.tobytes() == data)
            return []
        if isinstance(thing, tuple | list | set | dict):
            return self._container(thing)
        return self._object(thing)

    def _function(self, thing: FunctionType) -> list[object]:
        code = thing.__code__
        names = set(_names(code))
        self._names |= names
        if names.isdisjoint(("globals", "eval")):
            # A stage's name often is that of the global that is bound to each call's result.
            names = set(_operands(code, "LOAD_GLOBAL", "LOAD_NAME"))
        if thing not in self._roots:
            self.tests.append(lambda: thing.__code__ is code)  # IPython's autoreload replaces it.
        if vars(thing):
            self._namespaces.setdefault(id(thing), (vars(thing), set()))
        cells = [self._watch(functools.partial(_contents, e)) for e in thing.__closure__ or ()]
        defaults = [*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
        imported = [sys.modules.get(each) for each in _operands(code, "IMPORT_NAME")]
        return [*cells, *defaults, *imported, *self._entries(thing.__globals__, set(), names)]

    def _container(self, thing: Any) -> list[object]:
        def items() -> Iterable[object]:
            return itertools.chain(thing, thing.values()) if isinstance(thing, dict) else thing

        if len(thing) > _LARGEST_CONTAINER:
            return []
        count, held = len(thing), list(items())
        if not isinstance(thing, tuple):
            self.tests.append(lambda: len(thing) == count and all(map(operator.is_, items(), held)))
        return held

    def _object(self, thing: Any) -> list[object]:
        if isinstance(thing, ModuleType) and _is_installed(thing):
            return []
        if torch_of(thing):
            if not thing.is_inference():  # Such a tensor has no version.
                self._watch(lambda: thing._version)
            return []
        own = getattr(thing, "__dict__", {})
        kind = thing if isinstance(thing, type) else type(thing)
        if "__wrapped__" in own or kind.__module__.startswith("treadle."):
            return [own.get("__wrapped__")]
        classes = [
            each for each in kind.__mro__ if not _is_installed(sys.modules.get(each.__module__))
        ]
        is_instance = hasattr(thing, "__dict__") and thing is not kind
        for owner in (*classes, *[thing] * is_instance):
            self._namespaces.setdefault(id(owner), (vars(owner), set()))
        slots = [name for each in classes for name in getattr(each, "__slots__", ())]
        held = [self._watch(functools.partial(getattr, thing, name, _MISSING)) for name in slots]
        return [*held, *(vars(each).get("__call__") for each in classes)]


def reached(roots: list[object]) -> tuple[set[int], set[str]]:
    """The ids of the objects and cells that `watch` meets, and the names that their code uses."""
    search = _Search(roots)
    search.run(roots)
    functions = [each for each in search._seen.values() if isinstance(each, FunctionType)]
    cells = [cell for each in functions for cell in each.__closure__ or ()]
    return {*search._seen, *map(id, cells)}, search._names


def watch(roots: list[object]) -> list[Test]:
    """A test for each value that calling these functions, or using these objects, may read."""
    search = _Search(roots)
    search.run(roots)
    return search.tests
