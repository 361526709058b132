"""Exports are atomic: one that is killed leaves the old file and nothing else."""

import os
import signal
import subprocess
import sys
import time

import pytest
from support.c_caller import check_sum, scaled_sum

import treadle

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="modules are saved only on Linux"),
]

EXPORT = """
import os, signal, sys
import treadle

def die(*args, **options):
    os.killpg(0, signal.SIGKILL)

def compile_half(output, objects):
    open(output, "w").close()
    die()

module = treadle.runtime.load_module(sys.argv[1])
"""
KILLS = {
    "writing": "os.fsync = die; module.export_library('add.o')",
    "writing without O_TMPFILE": "del os.O_TMPFILE; os.fsync = die; module.save('add.o')",
    "renaming": "os.replace = die; module.export_library('add.o')",
    "compiling": "module.export_library('add.o', compile_half)",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "add.o"
    scaled_sum().export_library(path)
    return path


def killed(script, saved, folder):
    ended = subprocess.run(
        [sys.executable, "-c", EXPORT + script, saved],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder)},
        start_new_session=True,
        check=False,
    )
    assert ended.returncode == -signal.SIGKILL


@pytest.mark.parametrize("step", KILLS)
def test_a_killed_export_leaves_the_old_file_and_nothing_else(step, saved, tmp_path):
    (tmp_path / "add.o").write_text("old")
    killed(KILLS[step], saved, tmp_path)
    deadline = time.monotonic() + 30
    while len(os.listdir(tmp_path)) > 1 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert os.listdir(tmp_path) == ["add.o"] and (tmp_path / "add.o").read_text() == "old"


@pytest.mark.parametrize("lacks", ["O_TMPFILE", "link", "a shell"])
def test_files_are_written_on_systems_that_lack_something(lacks, rng, tmp_path, monkeypatch):
    def refuse(*args, **options):
        raise PermissionError

    module, path = scaled_sum(), tmp_path / "add.o"
    if lacks == "O_TMPFILE":
        monkeypatch.delattr(os, lacks)
    else:
        monkeypatch.setattr(*(os, lacks) if lacks == "link" else (subprocess, "Popen"), refuse)
    module.save(path)
    path.chmod(0o640)
    module.save(path)
    assert os.listdir(tmp_path) == ["add.o"] and path.stat().st_mode & 0o777 == 0o640
    check_sum(treadle.runtime.load_module(path), rng)
