import importlib
import sys

import pytest

import treadle
from treadle.compat.importer import PACKAGES


@pytest.fixture
def clean_imports(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(treadle.compat.devices, "_is_simulating", False)
    monkeypatch.setattr(treadle.compat.devices, "_has_said_so", False)
    served = [name for name in sys.modules if name.partition(".")[0] in PACKAGES]
    for name in served:
        monkeypatch.delitem(sys.modules, name)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]


@pytest.fixture
def tvm(clean_imports):
    treadle.compat.install()
    return importlib.import_module("tvm")
