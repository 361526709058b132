"""Pickling a template for another process, which may have neither its file nor its notebook."""

import contextlib
import functools
import importlib
import io
import marshal
import pickle
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from treadle.driver import options
from treadle.errors import TreadleError, TuningError
from treadle.forking import safe_lock
from treadle.tune.templates import Template

_INSTALLED = tuple(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib"))
_CACHED = type(functools.cache(abs))
_lock = safe_lock()


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _is_importable(module: str | None) -> bool:
    is_ours_alone = module in ("__main__", *cloudpickle.list_registry_pickle_by_value())
    return module in sys.modules and not is_ours_alone


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops the name of a function's file, which errors point at.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        # It also sends only modules of the plain class by name, which those of `tvm` are not.
        name = value.__name__ if isinstance(value, ModuleType) else ""
        if name and type(value) is not ModuleType and sys.modules.get(name) is value:
            return importlib.import_module, (name,)
        # A function under `functools.cache` would be pickled by name, even from a script.
        if isinstance(value, _CACHED) and not _is_importable(value.__module__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)

    @classmethod
    def dumps(cls, value: Any) -> bytes:
        # pickle searches every module for an object with no `__module__`, and deprecated ones warn.
        with _lock, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            cls(stream := io.BytesIO()).dump(value)
        return stream.getvalue()


def _users_module(template: Template) -> ModuleType | None:
    module = sys.modules.get(getattr(template.function, "__module__", None) or "")
    file = getattr(module, "__file__", None)
    if module is None or not file or file.startswith(_INSTALLED):
        return None
    return None if module.__name__.partition(".")[0] == "treadle" else module


@contextlib.contextmanager
def _by_value(module: ModuleType | None) -> Iterator[None]:
    with _lock:
        if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
            yield
            return
        cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            cloudpickle.unregister_pickle_by_value(module)


def _dumps(value: Any, template: Template) -> bytes:
    """What `value` uses of the template's own file is pickled by value, if possible."""
    with contextlib.suppress(Exception), _by_value(_users_module(template)):
        return _Pickler.dumps(value)
    try:
        return _Pickler.dumps(value)
    except TuningError as error:
        raise TuningError(error.message, hint=error.hint) from None
    except Exception as error:
        reason = error.message if isinstance(error, TreadleError) else error
        raise TuningError(
            f"cannot send the template {template.name} to a worker process: {reason}",
            hint="make such an object inside the template, so that it uses no global one",
        ) from error


def pack(value: Any, template: Template) -> bytes:
    return pickle.dumps((list(options.preparations.values()), _dumps(value, template)))


def unpack(packed: bytes) -> Any:
    preparations, value = pickle.loads(packed)
    for prepare in preparations:
        prepare()
    return pickle.loads(value)
