import gc
import multiprocessing
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np
import pytest
from support import mock_scenarios
from support.devices import GPUS, HOST_CPP
from support.host_cuda import host_device
from support.mock_cuda import compile_stub

import treadle
from treadle.passes import pipeline
from treadle.target.cpu import Caches

pipeline.check_every_pass = True

# A test that uses one of these runs a C compiler.
SLOW_FIXTURES = {"c_compiler", "driver_stub"}


def pytest_configure(config):
    """Each run has a new disk cache, which its workers and their child processes inherit."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="treadle-cache-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ.update(TREADLE_CACHE_DIR=folder.name, TREADLE_CACHE="1", TREADLE_CACHE_SIZE="")


def pytest_collection_finish():
    """Spares the garbage collector its walks over PyTorch's modules and the collected tests."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    """An empty disk cache, for a test that must see the compilers run."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def own_locks(tmp_path, monkeypatch):
    """A lock of its own for a search's workers, or all the test processes would share one."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture
def tiny_caches(monkeypatch):
    """Makes the compiler treat small arrays as it treats those that overflow the caches."""
    monkeypatch.setattr(treadle.target.cpu, "host_caches", lambda: Caches(private=256, shared=2048))


def _target_and_device(name):
    if name == "opencl":
        return "opencl", treadle.opencl(0)
    if name == "simulator":
        return "cuda", treadle.simulator()
    if not treadle.cuda(0).exist:
        pytest.skip("there is no CUDA GPU")
    return "cuda", treadle.cuda(0)


@pytest.fixture(params=GPUS)
def gpu(request):
    """A target, and a device that runs it."""
    return _target_and_device(request.param)


@pytest.fixture(params=[*GPUS, HOST_CPP])
def runner(request):
    """The same, and also "host", which runs the CUDA text as C++ under sanitizers."""
    if request.param == "host":
        with host_device() as device:
            yield "cuda", device
    else:
        yield _target_and_device(request.param)


@pytest.fixture(scope="session")
def c_compiler():
    if not (shutil.which("gcc") and shutil.which("g++") and sys.platform == "linux"):
        pytest.skip("needs gcc and g++ on Linux")


@pytest.fixture(scope="session")
def driver_stub(tmp_path_factory):
    if shutil.which("gcc") is None or sys.platform != "linux":
        pytest.skip("the mock driver needs gcc on Linux")
    return compile_stub(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="module")
def mock_process(driver_stub):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, mock_scenarios.install, [driver_stub]) as pool:
        yield pool


def pytest_itemcollected(item):
    if not SLOW_FIXTURES.isdisjoint(getattr(item, "fixturenames", ())):
        item.add_marker(pytest.mark.slow)


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that no process is left with them at the end."""
    items.sort(key=lambda item: item.path.parent.name != "fuzz")
