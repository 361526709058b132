"""The tuning log, and the contexts that apply it."""

import base64
import io
import json
import pickle

import pytest
from support.commands import python
from support.paths import SAVED
from support.tuning import increment, knob

import treadle
from treadle import te, tune
from treadle.errors import LogError, TreadleWarning, TuningError
from treadle.tune import record
from treadle.tune.machines import machine_of

PINNED = SAVED / "tuning-1.log"
LINES = PINNED.read_bytes().splitlines(keepends=True)
ARGS = 12, (3, 3), "float32"
KNOBS = [["tile", "sp", [-1, 6]], ["order", "re", [1, 0]], ["marks", "an", ["vec"]]]


@tune.template("sample")
def sample(n, window, dtype="float32"):
    cfg = tune.get_config()
    cfg.define_split("tile", n)
    cfg.define_reorder("order", [n, n], "all")
    cfg.define_annotate("marks", [n], "try_vec")
    cfg.define_knob("shape", [(1, 2), (3, 4)])
    return cfg


def trial(index, seconds, machine=None, args=ARGS, target="llvm", error_no=0):
    space = tune.ConfigSpace()
    sample.instantiate(space, args)
    return (
        tune.MeasureInput(target, tune.Task("sample", args), space.get(index)),
        tune.MeasureResult([seconds], error_no, 0, 0, machine),
    )


def read(path):
    return [(each.config.index, result.costs) for each, result in record.load_from_file(path)]


def test_the_first_version_is_read_and_written():
    records = list(record.load_from_file(PINNED))
    assert [f"{record.encode(*each)}\n".encode() for each in records] == LINES
    assert [result.seconds for _, result in records] == [0.003, 0.002, float("inf")]
    with tune.apply_history_best(PINNED):
        cfg = sample(*ARGS)
    assert (cfg["tile"].size, cfg["order"].perm, cfg["marks"].anns) == ([-1, 4], [1, 0], ["vec"])
    assert cfg["shape"].val == (3, 4) and cfg.cost == 0.002 and not cfg.is_fallback


def test_autotvms_logs_are_read(tmp_path):
    args, result = [12, [3, 3], "float32"], [[0.5], 0, 1.2, 1577836800.1]
    old = {"i": 23, "t": "", "c": None, "e": KNOBS}
    new = {"index": 23, "code_hash": None, "entity": KNOBS}
    lines = [
        {
            "i": ["cuda -model=t4", "sample", args, {}, ["sample", *args], old],
            "r": result,
            "v": 0.1,
        },
        *(
            {"input": [target, "sample", args, {}], "config": new, "result": result, "version": 0.2}
            | {"tvm_version": "0.19.0"}
            for target in ("llvm -keys=cpu -mtriple=x86_64-linux-gnu", "metal -keys=metal,gpu")
        ),
    ]
    (log := tmp_path / "old.log").write_text(
        "# tuned in 2020\n" + "\n".join(map(json.dumps, lines))
    )
    history = tune.apply_history_best(log)
    for target in ("cuda", "llvm", "metal"):
        assert history.find(target, sample.workload(*ARGS))["tile"].size == [-1, 6]
    assert history.find("opencl", sample.workload(*ARGS)) is None
    with history:
        assert sample(*ARGS)["shape"].val == (1, 2)


def test_marks_line_ends_and_blank_lines_do_no_harm(tmp_path):
    mark, log = b"\xef\xbb\xbf", tmp_path / "a.log"
    crlf = [each.replace(b"\n", b"\r\n") for each in LINES]
    log.write_bytes(mark + crlf[0] + b"\r\n \t\n" + mark + crlf[1] + LINES[2].rstrip())
    assert read(log) == read(PINNED)
    record.append(log, [trial(7, 0.5)])
    assert read(log) == [*read(PINNED), (7, (0.5,))]


@pytest.mark.slow
def test_a_line_that_is_torn_anywhere_gives_way_to_the_next(tmp_path):
    log = tmp_path / "a.log"
    for end in [LINES[1][:size] for size in range(len(LINES[1]) - 1)] + [b'{"inp\0\0', b"\0\0"]:
        log.write_bytes(LINES[0] + end)
        assert read(log) == read(PINNED)[:1]
        record.append(log, [record.decode(LINES[2].decode())])
        assert log.read_bytes() == LINES[0] + LINES[2]


class Harmful:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (lambda path: LINES[0][:90], "is not JSON"),
        (lambda path: f"open({str(path)!r}, 'w')".encode(), "is not JSON"),
        (lambda path: b"llvm\t" + base64.b64encode(pickle.dumps(Harmful(path))), "is not JSON"),
        (lambda path: pickle.dumps(Harmful(path)), "is not UTF-8"),
        (lambda path: b"[1, 2]", "lacks the input"),
        (lambda path: b"[" * 100_000, "not a valid trial"),
        (lambda path: LINES[0].replace(b'"version": 1', b'"version": 2'), "upgrade Treadle$"),
        (lambda path: LINES[0].replace(b"0.004", b"NaN"), "its result"),
        (lambda path: LINES[0].replace(b"0.004", b"-1"), "its result"),
        (lambda path: LINES[0].replace(b"0.004", b'"0.004"'), "its result"),
        (lambda path: LINES[0].replace(b"[-1, 1]", b'[-1, "1"]'), "the value of a knob"),
    ],
)
def test_a_bad_line_is_reported_with_its_number_and_not_run(line, words, tmp_path):
    log = tmp_path / "a.log"
    log.write_bytes(
        before := LINES[0] + b"\n" + line(tmp_path / "harm").rstrip() + b"\n" + LINES[1]
    )
    for use in (read, tune.apply_history_best, lambda path: record.pick_best(path, path)):
        with pytest.raises(LogError, match=f"(?s)line 3 of .*a.log.*{words}"):
            use(log)
    assert log.read_bytes() == before and not (tmp_path / "harm").exists()


@pytest.mark.parametrize("seconds", [float("inf"), float("nan"), -1])
def test_a_time_that_could_not_be_read_is_not_written(seconds):
    with pytest.raises(LogError, match="cannot log a trial: its result"):
        record.encode(*trial(0, seconds))


def test_a_file_of_bytes_or_a_path_that_can_write_is_appended_to(tmpdir):
    stream, path = io.BytesIO(), tmpdir / "a.log"
    for given, result in (trial(0, 2), trial(1, 1)):
        for log in (stream, path):
            tune.callback.log_to_file(log)(None, [given], [result])
    assert read(path) == [(0, (2,)), (1, (1,))] and path.read_binary() == stream.getvalue()


def test_a_file_that_is_no_log_is_left_alone(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("my only copy")
    tuner = tune.GridSearchTuner(tune.create(increment, ()))
    with pytest.raises(LogError, match="line 1"):
        tuner.tune(1, log=notes)
    assert notes.read_text() == "my only copy"
    with pytest.raises(LogError, match=r"cannot write the log .*No such file"):
        tuner.tune(1, log=tmp_path / "missing" / "a.log")
    with pytest.raises(FileNotFoundError, match="cannot read the log"):
        tune.apply_history_best(tmp_path / "missing.log")


def test_the_times_of_two_machines_are_never_compared(tmp_path):
    here, workload = machine_of(treadle.cpu()), sample.workload(*ARGS)
    larger = f"{here.rpartition(',')[0]}, 999 threads"
    others = [trial(1, 0.1, "Xeon"), trial(2, 0.2, "Xeon"), trial(3, 0.01, "Ryzen")]
    ours = [trial(4, 9.0, here), trial(5, 8.0, here), trial(6, 0.0, here, error_no=5)]

    def chosen(*records, **options):
        return tune.apply_history_best(records, **options).query("llvm", workload).index

    assert chosen(others, trial(7, 1.0, larger), ours) == 5
    assert chosen(others, trial(7, 1.0, larger)) == 7
    assert chosen(others, ours, machine="Ryzen") == 3
    with pytest.warns(TreadleWarning, match="the result of Xeon is used"):
        assert chosen(others) == 1
    record.append(log := tmp_path / "a.log", others + ours)
    record.pick_best(log, log)
    assert read(log) == [(1, (0.1,)), (3, (0.01,)), (5, (8.0,))]


def test_contexts_nest_and_say_when_they_change():
    small = (6, (3, 3))
    text = io.StringIO()
    tune.callback.log_to_file(text)(
        None, *zip(trial(1, 1.0), trial(2, 1.0, args=small), strict=True)
    )
    outer = tune.apply_history_best(io.StringIO(text.getvalue()))
    tokens = [tune.dispatch_token()]
    with outer, tune.apply_history_best([trial(3, 5.0), trial(4, 0.1, target="cuda")]):
        tokens.append(tune.dispatch_token())
        assert (sample(*ARGS).index, sample(6, window=[3, 3]).index) == (3, 2)
        with outer:
            assert sample(*ARGS).index == 1
        with treadle.target.Target("cuda -arch=sm_80"):
            assert sample(*ARGS).index == 4
        assert tune.best_config("opencl", sample.workload(*ARGS)) is None
        with pytest.warns(TreadleWarning, match=r"no tuned configuration of \('sample', 7"):
            assert sample(7, 1).is_fallback
        assert sample(7, 1)["tile"].size == [-1, 1]
    assert tune.best_config("llvm", sample.workload(*ARGS)) is None
    assert len({*tokens, tune.dispatch_token()}) == 3


def test_any_value_of_a_knob_comes_back_from_a_log():
    values = [lambda x: x, lambda x: -x, None, "é\n", {"a": 1}, 0, False, 0.0]
    values += [te.placeholder((3,)), te.placeholder((3,))]

    @tune.template("valued ✓")
    def valued(tensor):
        seen.append(knob("value", values))
        return increment(n=tensor.shape[0])

    seen = []
    task = tune.create(valued, [te.placeholder((5,))])
    for index, value in enumerate(values):
        given = tune.MeasureInput("llvm", task, task.config_space.get(index))
        line = record.encode(given, tune.MeasureResult([1], 0, 0, 0), "pickle")
        with tune.apply_history_best([record.decode(line)]):
            valued(te.placeholder((5,)))
        assert seen[-1] is value and "\n" not in line


def test_a_template_that_has_changed_is_told_so():
    def changed():
        tune.get_config().define_split("tile", 12, num_outputs=3)

    with tune.ApplyConfig(trial(1, 1.0)[0].config), pytest.raises(TuningError, match="tune again"):
        tune.template(changed)()


@pytest.mark.slow
def test_using_a_log_loads_no_search():
    program = (
        "import sys, treadle; assert 'treadle.tune' not in sys.modules;"
        f"treadle.tune.apply_history_best({str(PINNED)!r});"
        "print({'xgboost', 'dask', 'cloudpickle', 'multiprocessing'} & {*sys.modules})"
    )
    assert python("-c", program).stdout == "set()\n"


def test_the_model_of_the_target_picks_among_autotvm_records(tmp_path):
    def line(model, tile, seconds):
        trial = [f"cuda -keys=cuda,gpu -model={model}", "product", [64], {}]
        config = {"index": tile, "code_hash": None, "entity": [["tile", "ot", tile]]}
        result = [[seconds], 0, 1.0, 1.6e9]
        return json.dumps({"input": trial, "config": config, "result": result, "version": 0.2})

    log, best = tmp_path / "cuda.log", tmp_path / "best.log"
    trials = [("v100", 32, 1e-4), ("tx2", 8, 5e-3), ("tx2", 4, 6e-3), ("unknown", 2, 1.0)]
    log.write_text("".join(f"{line(*each)}\n" for each in trials))
    record.pick_best(log, best)
    assert len(best.read_text().splitlines()) == 3
    for each in (log, best):
        with tune.apply_history_best(each):
            for model, tile in ("tx2", 8), ("v100", 32), ("a100", 32), ("unknown", 32):
                assert tune.best_config(f"cuda -model={model}", ("product", 64))["tile"].val == tile
            with treadle.target.Target("cuda -model=tx2"):
                assert tune.best_config(None, ("product", 64))["tile"].val == 8
