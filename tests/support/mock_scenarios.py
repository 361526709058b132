"""Decorators that run a test in the worker process that has loaded the mock CUDA driver."""

import gc
import importlib
from functools import wraps

import numpy as np

from support.mock_cuda import MockDriver
from support.mock_libraries import libraries

WAITS = {"cuStreamSynchronize", "cuCtxSynchronize"}
_scenarios, _drivers = {}, []


def install(library):
    _drivers.append(MockDriver(library))


def _install_exclusive(library, path):
    install(library)
    _drivers[0].gpus[0].lock = open(path, "w")  # noqa: SIM115


class ExclusiveGpu:
    """A process that unpickles this gets a mock GPU, which admits whoever has locked `path`."""

    def __init__(self, library, path):
        self._recipe = library, str(path)

    def __reduce__(self):
        return _install_exclusive, self._recipe


def _play(module, name):
    importlib.import_module(module)
    (mock,) = _drivers
    gc.collect()
    mock.reset()
    _scenarios[name](mock, np.random.default_rng(7))
    gc.collect()
    assert not mock.violations, mock.violations[0]
    assert not mock.contexts, "a context was left current"


def on_mock_driver(scenario):
    """Makes a test that runs `scenario(mock, rng)` there."""
    _scenarios[scenario.__name__] = scenario

    def test(mock_process):
        mock_process.submit(_play, scenario.__module__, scenario.__name__).result()

    return test


def with_libraries(scenario):
    """The same, and the scenario also gets the mock array libraries."""

    @on_mock_driver
    @wraps(scenario)
    def play(mock, rng):
        with libraries(mock) as loaded:
            scenario(mock, rng, *loaded)
        assert not any(gpu.events for gpu in mock.gpus)

    return play


def streams_used(mock):
    used = {stream for stream, *_ in mock.launches}
    mock.launches.clear()
    return used
