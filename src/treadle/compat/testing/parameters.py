"""Running a test for several targets or values."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.compat.testing.checks import load_pytest
from treadle.errors import ArgumentError

__all__ = [
    "exclude_targets",
    "fixture",
    "known_failing_targets",
    "parameter",
    "parameters",
    "parametrize_targets",
]

EXCLUDED, FAILING = "excluded_targets", "failing_targets"


class Column(NamedTuple):
    """One of several parameters that vary together. The plugin gives a test whole rows."""

    rows: Sequence[Sequence[Any]]
    position: int
    ids: Sequence[str] | None


@dataclass(frozen=True, eq=False)
class Cell:
    """A value in a row. pytest would take the fixture of a bare 1 for that of 1.0 or True."""

    value: Any

    def label(self) -> str | None:
        return str(self.value) if isinstance(self.value, str | int | float | None) else None


def _scope() -> str:
    """Session scope lets any fixture use a parameter. In a class it is a method of each test."""
    return "function" if "__qualname__" in sys._getframe(2).f_locals else "session"


def _fixture_over(values: Sequence[Any], ids: Sequence[Any] | None, scope: str) -> Any:
    def chosen(*_: Any, request: Any) -> Any:
        return request.param

    return load_pytest().fixture(params=values, ids=ids, scope=scope)(chosen)


def _fixture_of(column: Column, scope: str) -> Any:
    def chosen(*_: Any, request: Any) -> Any:
        if not hasattr(request, "param"):
            raise ArgumentError(
                "tvm.testing.parameters needs its pytest plugin",
                hint='put pytest_plugins = ["tvm.testing.plugin"] in conftest.py',
            )
        return request.param.value if isinstance(request.param, Cell) else request.param

    vars(chosen)["column"] = column
    return load_pytest().fixture(scope=scope)(chosen)


def parameter(
    *values: Any, ids: Sequence[str] | None = None, by_dict: Mapping[str, Any] | None = None
) -> Any:
    """Assign it to a name, and each test that takes that name runs for every value."""
    if by_dict is None:
        return _fixture_over(values, ids, _scope())
    if values or ids:
        raise ArgumentError("a parameter takes either values or by_dict, not both")
    return _fixture_over(list(by_dict.values()), list(by_dict), _scope())


def parameters(*value_sets: Sequence[Any], ids: Sequence[str] | None = None) -> list[Any]:
    """Several parameters that vary together. Each argument is one row of values."""
    if len({len(row) for row in value_sets}) > 1:
        raise ArgumentError("each row of tvm.testing.parameters must have as many values")
    rows, scope = [tuple(row) for row in value_sets], _scope()
    return [
        _fixture_of(Column(rows, at, ids), scope) for at in range(max(map(len, rows), default=0))
    ]


def fixture(func: Any = None, *, cache_return_value: bool = False) -> Any:
    """A fixture of pytest's. It runs for each test, so no test sees another's changes."""
    return load_pytest().fixture(func) if func is not None else fixture


def parametrize_targets(*args: Any) -> Any:
    """Run a test for these targets. Used bare, it runs for all, as any that takes `target` does."""
    if len(args) == 1 and callable(args[0]):
        return args[0]
    return load_pytest().mark.parametrize("target", args, ids=str) if args else parametrize_targets


def exclude_targets(*kinds: str) -> Callable[[Any], Any]:
    return getattr(load_pytest().mark, EXCLUDED)(kinds=kinds)  # type: ignore[no-any-return]


def known_failing_targets(*kinds: str) -> Callable[[Any], Any]:
    return getattr(load_pytest().mark, FAILING)(kinds=kinds)  # type: ignore[no-any-return]
