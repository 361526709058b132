"""The pytest plugin: the fixtures `target` and `dev`, and the markers of `tvm.testing`."""

import inspect
from collections.abc import Generator
from typing import Any

import pytest

from treadle import compat
from treadle.compat import devices, unsupported
from treadle.compat.testing import marks
from treadle.compat.testing.parameters import EXCLUDED, FAILING, Cell, Column
from treadle.errors import TargetError
from treadle.runtime.device import Device
from treadle.target import Target

compat.install()


@pytest.fixture(name="target", scope="session")
def listed_target(request: pytest.FixtureRequest) -> Any:
    """Each of TVM_TEST_TARGETS in turn, or else each of Treadle's targets."""
    return request.param


@pytest.fixture
def dev(target: Any) -> Device:
    """The device that runs `target`."""
    return devices.device(target)


@pytest.fixture
def ctx(dev: Device) -> Device:
    """The name that `dev` had before 0.8."""
    return dev


def pytest_configure(config: pytest.Config) -> None:
    for label in marks.LABELS:
        config.addinivalue_line("markers", f"{label}: the test uses {label}")
    config.addinivalue_line("markers", f"{EXCLUDED}: set by tvm.testing.exclude_targets")
    config.addinivalue_line("markers", f"{FAILING}: set by tvm.testing.known_failing_targets")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, Any, Any]:
    """A definition in TVMScript then fails the tests that use it, and not its whole file."""
    with unsupported.deferring():
        return (yield)


def _arguments(item: pytest.Item) -> dict[str, Any]:
    return dict(getattr(getattr(item, "callspec", None), "params", {}))


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """It runs last, and leaves alone what a mark or the project's own hook has parametrized."""
    taken = {name for call in metafunc._calls[:1] for name in call.params}
    groups: dict[int, dict[str, Column]] = {}
    for name in metafunc.fixturenames:
        if name in taken or not (found := metafunc._arg2fixturedefs.get(name)):
            continue
        if (column := getattr(found[-1].func, "column", None)) is not None:
            groups.setdefault(id(column.rows), {})[name] = column
        elif found[-1].func is inspect.unwrap(listed_target):
            metafunc.parametrize(name, marks.listed_targets(), indirect=True)
    for columns in groups.values():
        rows, _, ids = next(iter(columns.values()))
        values = [[Cell(row[each.position]) for each in columns.values()] for row in rows]
        metafunc.parametrize(list(columns), values, indirect=True, ids=ids or Cell.label)


def _is_target(value: object) -> bool:
    """A test may use the name `target` for something else."""
    if not isinstance(value, str | Target):
        return False
    try:
        devices.device(value)
    except TargetError:
        return False
    return True


def _mark_for_target(item: pytest.Item, value: object) -> None:
    def is_named_by(marker: str) -> bool:
        kinds = (kind for each in item.iter_markers(marker) for kind in each.kwargs["kinds"])
        return marks.kind_of(value) in map(marks.kind_of, kinds)

    if is_named_by(EXCLUDED):
        item.add_marker(pytest.mark.skip(reason=f"{value} is excluded"))
    elif not marks.device_enabled(value):
        item.add_marker(pytest.mark.skip(reason=f"{value} is not available"))
    elif is_named_by(FAILING):
        item.add_marker(pytest.mark.xfail(reason=f"it is known to fail on {value}"))


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        value = _arguments(item).get("target")
        value = value.value if isinstance(value, Cell) else value
        if _is_target(value):
            _mark_for_target(item, value)
