"""`treadle selftest`: its checks on the mock GPU, and its report of checks that go wrong."""

import re

import pytest
from support.commands import script
from support.disguised_torch import put_on_mock
from support.mock_scenarios import on_mock_driver

from treadle.cli import main, selftest
from treadle.cli.selftest import worker

pytestmark = pytest.mark.slow

FAULTY = """
    import os, time
    import numpy as np
    from treadle.cli.selftest import checks, place, worker

    def skip(_):
        raise place.Skip("for a reason")

    def hang(_):
        time.sleep(600)

    runs = {
        "wrong": lambda on: place.agree("a sum", on.array(np.float32([1, 2])), [1, 3], 1e-3),
        "crashes": lambda _: print("its last words", flush=True) or os.abort(),
        "prints": lambda _: os.write(1, b"noise"),
        "skips": skip,
        "hangs": hang,
        "late": skip,
    }
    checks.CHECKS.clear()
    for name in os.environ["CHECKS"].split():
        checks.CHECKS[name] = checks.Check(runs[name], ("cpu", "simulator"))
    worker.main()
"""


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    def run(checks, *devices):
        monkeypatch.setattr(selftest, "_WORKER", [script(tmp_path, FAULTY)])
        monkeypatch.setenv("CHECKS", checks)
        return main(["selftest", *devices]), "".join(capsys.readouterr())

    return run


def test_it_goes_on_after_a_wrong_answer_and_a_crash(report):
    status, text = report("wrong crashes prints skips", "cpu")
    rows = dict(re.findall(r"(?m)^  (\w+) +(\w+)", text))
    assert rows == {"wrong": "FAILED", "crashes": "FAILED", "prints": "passed", "skips": "skipped"}
    assert re.match(r"treadle \S+, Python .*\n.*numpy \d", text) and "for a reason" in text
    assert re.search(r"(?s)cpu:0, wrong:.*a sum.*cpu:0, crashes:.*Abort.*its last words", text)
    assert status == 1 and re.search(r"2 failed, 1 passed, 1 skipped, in \d+ s\n$", text)


def test_a_hang_ends_with_the_time_limit(report, monkeypatch):
    # It stands for a clock that reaches the limit while a check hangs.
    ask, clock = selftest._Worker.ask, [0.0]

    def hurried(self, *request):
        clock[0] += selftest._TIME_LIMIT * ("hangs" in request)
        return ask(self, *request)

    monkeypatch.setattr(selftest._Worker, "ask", hurried)
    monkeypatch.setattr(selftest, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    status, text = report("prints hangs late", "cpu")
    assert status == 1 and "it gave no answer" in text and re.search("late +NOT RUN", text)


def test_a_device_that_is_named_must_be_present(report):
    status, text = report("prints", "simulator:0", "simulator:3")
    assert status == 1 and "simulator:3 is absent" in text and "1 failed, 1 passed" in text
    status, text = report("prints", "gpu")
    assert status == 1 and "unknown device 'gpu'" in text


@on_mock_driver
def test_every_check_passes_on_the_mock_gpu(mock, rng):
    put_on_mock(pytest.importorskip("torch"), mock)
    found = worker.survey("cuda")
    assert found["present"]["cuda:1"].startswith("Mock GPU 1, compute capability 9.0, driver for")
    assert {"tensor cores", "CUDA graphs", "PyTorch's streams"} <= set(found["checks"])
    for check in found["checks"]:
        verdict, details = worker.verdict("cuda:0", check)
        assert verdict == selftest.PASSED, f"{check}: {details}"
