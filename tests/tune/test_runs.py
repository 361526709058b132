"""Whole searches, as users start, stop and kill them."""

import os
import pty
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support.commands import python, script, treadle_command
from support.paths import SAVED
from support.tuning import SCALE, indices, rows, wait_for

from treadle import cli, tune

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_locks")]

SEARCH = """
    import os, sys

    def refuse_sockets(event, args):
        assert not event.startswith("socket."), event

    sys.addaudithook(refuse_sockets)
    print("started")
    tuner_pid, plain = os.getpid(), scale.function

    def watched(n):
        links = [f"/proc/self/fd/{each}" for each in os.listdir("/proc/self/fd")]
        assert not any("socket" in os.readlink(x) for x in links if os.path.exists(x))
        program = plain(n)
        if tune.get_config().__dict__.get("index") is not None:
            with open("tried", "a") as file:
                print(tune.get_config().index, os.getpid(), file=file)
        return program

    def die(tuner, inputs, results):
        if len(sys.argv) > 1 and tuner.ttl == 7:
            os.kill(tuner_pid, 9)

    tuner = tune.RandomTuner(tune.create(watched, (12,)))
    tuner.tune(12, tune.measure_option(tune.LocalBuilder(600, 1)), callbacks=[die], log="a.log")
    print(tuner.best_config.index)
"""


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    try:
        return "zombie" not in status.read_text()
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_script_with_no_guard_and_no_socket_is_killed_and_resumes(tmp_path):
    path, log = script(tmp_path, SCALE + SEARCH), tmp_path / "a.log"
    assert python(path, "and die", cwd=tmp_path).returncode == -signal.SIGKILL
    before = log.read_bytes()
    assert len(indices(log)) == 5
    worker = (tmp_path / "tried").read_text().split()[-1]
    wait_for(lambda: not is_running(worker))
    (tmp_path / "tried").unlink()
    log.write_bytes(before + before[:70])

    done = python(path, cwd=tmp_path)
    assert done.stderr == "" and log.read_bytes().startswith(before)
    assert sorted(indices(log)) == list(range(12))
    # Each is declared once: those in the log only to see that they still hold.
    assert list(map(int, (tmp_path / "tried").read_text().split()[::2])) == indices(log)
    assert not any(row["result"][1] for row in rows(log))
    best = min(rows(log), key=lambda row: sum(row["result"][0]) / len(row["result"][0]))
    assert done.stdout.split() == ["started", str(best["config"]["index"])]


def test_the_command_stops_on_ctrl_c_resumes_and_plots(tmp_path):
    script(tmp_path, SCALE, "kernels.py")
    log, (terminal, its_end) = tmp_path / "scale.log", pty.openpty()
    words = ["tune", "kernels.py:scale", "1009", "-j1", "dtype=float64", "--build-timeout", "600"]
    process = subprocess.Popen(
        [sys.executable, "-m", "treadle", *words, "--tuner", "genetic", "--trials", "1000"],
        cwd=tmp_path,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "120"},
        stdout=subprocess.PIPE,
        stderr=its_end,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    )
    os.close(its_end)
    shown = b""
    try:
        while b"3/1000" not in shown:
            shown += os.read(terminal, 1 << 16)
        process.send_signal(signal.SIGINT)
        printed = process.communicate(timeout=300)[0]
    finally:
        process.kill()
        os.close(terminal)
    count = len(indices(log))
    assert process.returncode == 130 and b"GFLOP/s; 0:" in shown and b" left" in shown
    assert "the same command resumes" in printed and f"{count} trials are in scale.log" in printed

    words[1] = "kernels:scale"
    done = treadle_command(*words, "--trials", count + 2, "--plot", "a.svg", cwd=tmp_path)
    assert done.returncode == 0 and f"resuming after {count} trials" in done.stdout
    assert len(set(indices(log))) == len(indices(log)) == count + 2
    assert rows(log)[-1]["input"][2] == [1009, "float64"] and "tile = [-1, " in done.stdout
    assert "<svg" in (tmp_path / "a.svg").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_what_a_candidate_starts_ends_with_it_and_with_the_tuner(tmp_path):
    text = """
    import functools, os, signal, sys, time

    tuner_pid = os.getpid()

    @functools.cache
    def size(n):
        return size(n - 1) + 1 if n else 0

    def unruly():
        (cfg := tune.get_config()).define_knob("fault", ["none", "talks", "dies", "kills"])
        if cfg["fault"].val == "talks":
            print("chatter", file=sys.stderr)
            cfg.raise_error("no")
        elif cfg["fault"].val != "none":
            if not (child := os.fork()):
                time.sleep(1000)
            with open("children", "a") as file:
                print(child, file=file)
            os.kill(*(tuner_pid, 9) if cfg["fault"].val == "kills" else (os.getpid(), 15))
            time.sleep(1000)
        return scale(size(4))

    option = tune.measure_option(tune.LocalBuilder(600, 1))
    tune.GridSearchTuner(tune.create(unruly, ())).tune(4, option, log="a.log")
    """
    assert python(script(tmp_path, SCALE + text), cwd=tmp_path).returncode == -signal.SIGKILL
    errors = [row.get("error") for row in rows(tmp_path / "a.log")]
    assert errors == [None, "no", "its process died while building (Terminated)"]
    first, second = (tmp_path / "children").read_text().split()
    wait_for(lambda: not (is_running(first) or is_running(second)))


def test_the_command_measures_an_edited_formula_again(tmp_path):
    words = "tune", "kernels.py:scale", 2, "--tuner", "grid", "-j1", "--build-timeout", "600"
    for factor in ("3", "4.5"):
        script(tmp_path, SCALE.replace("* 3", f"* {factor}"), "kernels.py")
        done = treadle_command(*words, cwd=tmp_path)
    assert "2 earlier trials no longer hold" in done.stdout and "resuming" not in done.stdout
    assert indices(tmp_path / "scale.log") == [0, 1, 0, 1]


def test_a_bad_address_gives_one_line(tmp_path):
    script(tmp_path, SCALE, "kernels.py")
    words = "tune", "kernels.py:scale", 4, "--tuner", "grid", "--scheduler", "127.0.0.1"
    done = treadle_command(*words, cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "cannot connect to the Dask scheduler at 127.0.0.1" in line


def test_a_search_in_which_all_fail_says_why(tmp_path):
    script(tmp_path, SCALE.replace("return s, [x, y]", "return s, [y]"), "kernels.py")
    words = "tune", "kernels.py:scale", 1, "--tuner", "grid", "-j1", "--build-timeout", "1e19"
    done = treadle_command(*words, cwd=tmp_path)
    assert done.returncode == 1 and "\nwarning: all 1 candidates failed" in done.stderr
    assert "not among the arguments" in done.stderr


def test_the_plot_has_the_best_so_far_for_each_machine():
    trial = next(tune.record.load_from_file(SAVED / "tuning-1.log"))[0]
    times = [("$a_$", 3, 0), ("b", 9, 0), ("$a_$", 4, 0), ("$a_$", 1, 4), ("$a_$", 2, 0)]
    records = [(trial, tune.MeasureResult([x], error, 0, 0, name)) for name, x, error in times]
    (axes,) = tune.plot_history(records).axes
    assert [list(each.get_ydata()) for each in axes.lines] == [[3, 3, 3, 2], [9]]
    assert not any(each.get_parse_math() for each in axes.get_legend().get_texts())


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("kernels.py", "as FILE.py:TEMPLATE"),
        ("missing.py:scale", "there is no file 'missing.py'"),
        ("no_such_module:scale", "No module named 'no_such_module'"),
        ("kernels.py:shift 4", "no template called 'shift'; it has scale"),
        ("kernels.py:scale", "its parameters are (n, dtype='float32')"),
        ("treadle.ops:softmax float32", "its parameters are (dtype: str, rows: int"),
        ("kernels.py:scale 4 float7", "kernels.py:7: unknown dtype"),
        ("kernels.py:scale 4 --plot a.bmp", "must end in .png"),
        ("kernels.py:scale 4 --log kernels.py", "line 2 of"),
        ("broken.py:scale", "ZeroDivisionError at broken.py:1"),
        ("exits.py:scale", "exits as it is imported, with ['exits.py']"),
    ],
)
def test_the_command_names_a_mistake(words, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("path", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    script(tmp_path, SCALE, "kernels.py"), script(tmp_path, "1 / 0", "broken.py")
    script(tmp_path, "import sys; sys.exit(sys.argv)", "exits.py")
    assert cli.main(["tune", *words.split()]) == 1
    assert said in capsys.readouterr().err
    assert (tmp_path / "kernels.py").read_text() == textwrap.dedent(SCALE)
