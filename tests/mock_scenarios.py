"""Tests that run in the one process that has the mock CUDA driver."""

import gc
import importlib

import numpy as np
from mock_cuda import MockDriver

_scenarios, _drivers = {}, []


def install(library):
    _drivers.append(MockDriver(library))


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
