"""`treadle run`, `treadle info` and `treadle cache`."""

import os
import signal
from pathlib import Path

import pytest
from support.commands import python, script, treadle_command
from support.common import matmul

import treadle
from treadle.cli import main

pytestmark = pytest.mark.slow

REPORT = """
    import sys
    print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sys.stdin.read())
    print("numpy" in sys.modules)
"""
OUT_OF_BOUNDS = """
    import treadle
    from treadle import te
    a = te.placeholder((4,), name="a")
    b = te.compute((4,), lambda i: a[i + 1], name="too_far")
    treadle.build(te.create_schedule(b.op), [a, b])
"""


@pytest.mark.parametrize(
    ("words", "ending", "status"),
    [
        (["tools/main.py", "--simulate", "--", "-m", "a b"], "sys.exit(7)", 7),
        (["-m", "tools.main", "--help"], "def f():\n        raise KeyError(1)\n    f()", 1),
        (
            ["tools/main.py"],
            "import os; sys.stdout.flush(); os.kill(os.getpid(), 15)",
            -signal.SIGTERM,
        ),
        (["absent.py"], "", 2),
    ],
)
def test_a_script_runs_as_under_python(words, ending, status, tmp_path):
    script(tmp_path, f"{REPORT}    {ending}\n", "tools/main.py")
    ours, theirs = (run(*words, cwd=tmp_path, stdin="typed") for run in (_run, python))
    assert (ours.returncode, ours.stdout, ours.stderr) == (status, theirs.stdout, theirs.stderr)


def _run(*words, **options):
    return treadle_command("run", *words, **options)


def test_children_import_tvm_too_and_another_sitecustomize_still_runs(tmp_path):
    script(tmp_path, "import sys\nsys.customised = True", "site/sitecustomize.py")
    script(tmp_path, "raise SystemExit('the real one')", "site/tvm.py")
    path = script(
        tmp_path,
        """
        import multiprocessing, sys
        import tvm

        def size(tensor):
            return str(tvm.cuda(0)), int(tensor.shape[0]), sys.customised

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(size, [tvm.te.placeholder(5) + 1]))
        """,
    )
    paths = os.pathsep.join([str(tmp_path / "site"), str(Path(treadle.__file__).parents[1])])
    ended = _run("--simulate", path, PYTHONPATH=paths)
    assert ended.stdout == "('simulator(0)', 5, True)\n", ended.stderr
    assert ended.stderr.count("\n") == 1


def test_the_verifier_can_be_turned_off_and_a_refused_build_is_explained(tmp_path):
    path, page = script(tmp_path, OUT_OF_BOUNDS), tmp_path / "page.html"
    refused = _run(f"--explain={page}", path)
    assert refused.returncode == 1 and "script.py:5" in refused.stderr
    assert "too_far" in page.read_text("utf-8")
    assert _run("--no-verify", path).returncode == 0


def test_checked_builds_and_a_page_of_all_that_is_built(tmp_path):
    path = script(
        tmp_path,
        """
        import os
        import numpy as np
        import tvm
        os.chdir(os.pardir)
        picks, table = tvm.placeholder((1,), "int32"), tvm.placeholder((4,))
        for name in ("first_pick", "second_pick"):
            picked = tvm.compute((1,), lambda i: table[picks[i]], name=name)
            pick = tvm.build(tvm.create_schedule(picked.op), [picks, table, picked])
        try:
            pick(np.int32([4]), np.ones(8, "float32")[:4], np.ones(1, "float32"))
        except tvm.TVMError:
            raise SystemExit(3)
        """,
    )
    ended = _run("--checked", "--explain", "page.html", path, cwd=tmp_path)
    assert ended.returncode == 3, ended.stderr
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "first_pick" in page and "second_pick" in page


def test_a_page_that_cannot_be_written_is_refused_before_the_script_runs(tmp_path, capfd):
    path = script(tmp_path, "print('ran')")
    assert main(["run", "--explain", str(path), str(path)]) == 1
    assert main(["run", "--explain", str(tmp_path / "absent" / "a.html"), str(path)]) == 1
    printed = capfd.readouterr()
    assert not printed.out and ".html file" in printed.err and "folder that exists" in printed.err
    assert main(["run", str(path)]) == 0 and capfd.readouterr().out == "ran\n"


@pytest.mark.parametrize(
    "words", [[], ["-m"], ["--simulate"], ["--simulat", "a.py"], ["--explain"]]
)
def test_a_command_without_a_script_gets_the_usage(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *words])
    assert "usage: treadle" in capsys.readouterr().err


def test_info_lists_what_works_and_how_to_get_the_rest(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert main(["info"]) == 0
    rows = {
        line.split()[0]: line.split(None, 1)[-1]
        for line in capsys.readouterr().out.split("\n")
        if line
    }
    assert all(
        rows[name].startswith("yes") for name in ("llvm", "cuda", "opencl(0)", "simulator(0)")
    )
    assert rows["cuda(0)"].startswith("yes" if treadle.cuda().exist else "no")
    assert rows["linker"].startswith("no") and "install gcc" in rows["linker"]


def test_cache_shows_and_clears(own_cache, capsys):
    treadle.build(*matmul(3, 5, 7))
    for words, wanted in [
        ([], "entries  1\n"),
        (["clear"], "removed 1 entry\n"),
        ([], "entries  0\n"),
    ]:
        assert main(["cache", *words]) == 0
        printed = capsys.readouterr().out
        assert wanted in printed and (words or str(own_cache) in printed)
