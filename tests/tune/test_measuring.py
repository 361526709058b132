"""Building and timing candidates in a real worker pool."""

import importlib
import math
import os
import threading
import time

import numpy as np
import pytest
import scipy.sparse
from support.tuning import grid, increment, indices, knob

import treadle
from treadle import te, tir, tune
from treadle.errors import TreadleWarning, TuningError
from treadle.tune import MeasureErrorNo as Error
from treadle.tune import pickling
from treadle.tune.inputs import arguments, portable
from treadle.tune.samples import Comparator, Sample, tolerance_with_sums
from treadle.tune.timing import costs_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_locks")]


def calling(name):
    return lambda x: x + 1 + tir.call_extern("int32", name).astype("float32") * 0


def test_each_kind_of_failure_is_recorded_and_the_search_goes_on():
    def faulty():
        fault = knob("fault", list(expected))
        formulas = {
            "wrong": lambda x: x + 1.01,
            "hangs": calling("pause"),
            "dies": calling("abort"),
        }
        s, (x, y) = increment(formulas.get(fault, lambda x: x + 1))
        if fault == "declined":
            tune.get_config().raise_error("not this one")
        elif fault == "illegal":
            s[y].split(y.op.axis[0], 0)
        elif fault == "raises":
            raise KeyError("oops")
        return s, [y] if fault == "refused" else [x, y]

    expected = {
        "sound": (Error.NO_ERROR, ""),
        "wrong": (Error.WRONG_ANSWER, "5 of 5 elements differ"),
        "declined": (Error.INSTANTIATION_ERROR, "not this one"),
        "illegal": (Error.INSTANTIATION_ERROR, "test_measuring.py:"),
        "raises": (Error.INSTANTIATION_ERROR, "KeyError: 'oops'"),
        "refused": (Error.COMPILE_HOST, "x"),
        "hangs": (Error.RUN_TIMEOUT, "time limit"),
        "dies": (Error.RUNTIME_DEVICE, "Abort"),
        "sound again": (Error.NO_ERROR, ""),
    }
    results = grid(tune.create(faulty, ()), timeout=2, repeat=2)
    for result, (error_no, words) in zip(results, expected.values(), strict=True):
        assert result.error_no == error_no and words in result.message
        assert (result.seconds == math.inf) == bool(error_no)
    assert len(results[0].costs) == 2


def test_a_template_that_hangs_or_exits_costs_only_its_own_trial():
    def unruly():
        {"hangs": lambda: time.sleep(1000), "exits": lambda: os._exit(3), "declines": int}[
            knob("fault", ["declines", "hangs", "exits"])
        ]()
        tune.get_config().raise_error("no")
        return increment()

    with pytest.warns(TreadleWarning, match="all 3 candidates failed"):
        results = grid(tune.create(unruly, ()), builder=tune.LocalBuilder(1.5, 1))
    errors = [Error.INSTANTIATION_ERROR, Error.BUILD_TIMEOUT, Error.COMPILE_HOST]
    assert [each.error_no for each in results] == errors and "status 3" in results[2].message


def test_a_timing_shares_its_cores_with_no_timing_and_no_build(tmp_path):
    events, tuner_pid = tmp_path / "events", os.getpid()

    def note(what):
        for edge in "()" if os.getpid() != tuner_pid else "":
            with open(events, "a") as file:
                file.write(f"{what}{edge} ")
            time.sleep(0.005)

    def observed():
        knob("step", range(9))
        note("build")
        x = te.placeholder((1,), name="x")
        y = te.extern((1,), [x], lambda ins, outs: tir.call_packed("observed.run", outs[0]))
        return te.create_schedule(y.op), [x, y]

    treadle.register_func("observed.run", lambda out: (note("run"), out.copyfrom([7]))[0])
    try:
        task = tune.create(tune.template(observed, reference=lambda inputs: np.full(1, 7)), ())
        results = grid(task, jobs=3, number=1, repeat=1)
    finally:
        treadle.runtime.remove_global_func("observed.run")
    assert [each.error_no for each in results] == [0] * 9
    building, words = 0, events.read_text().split()
    for word, following in zip(words, [*words[1:], ""], strict=True):
        building += {"build(": 1, "build)": -1}.get(word, 0)
        assert word != "run(" or (building, following) == (0, "run)")
    assert words.count("run(") >= 9


def sparse_product(width):
    rows, entries, columns = map(te.size_var, ("rows", "entries", "columns"))
    data = te.placeholder((entries,), name="data")
    index = te.placeholder((entries,), "int32", "index")
    starts = te.placeholder((rows + 1,), "int32", "starts")
    x, scale = te.placeholder((columns, width), name="x"), te.var("scale", "float32")

    def row(i, j):
        k = te.reduce_axis((starts[i], starts[i + 1]), "k")
        return te.sum(scale * data[k] * x[index[k], j], axis=k)

    y = te.compute((rows, width), row, name="y")
    s = te.create_schedule(y.op)
    tune.get_config().define_split("lanes", width, "any", max_factor=2)
    s[y].vectorize(tune.get_config()["lanes"].apply(s, y, y.op.axis[1])[1])
    return s, [data, index, starts, x, scale, y]


MATRIX = scipy.sparse.random_array((30, 20), density=0.2, format="csr", rng=1)
PARTS = {"data": MATRIX.data, "index": MATRIX.indices, "starts": MATRIX.indptr}


def test_a_sparse_kernel_runs_on_the_users_inputs():
    def reference(inputs, width):
        data, index, starts, x, scale = inputs
        assert scale == 2.5 and x.shape == (20, width)
        return scale * scipy.sparse.csr_array((data, index, starts), (30, 20)) @ x

    def inputs(width):
        return PARTS | {"columns": 20, "scale": 2.5}

    template = tune.template("sparse", sparse_product, inputs=inputs, reference=reference)
    assert [each.error_no for each in grid(tune.create(template, (5,)))] == [0, 0]
    with pytest.raises(TuningError, match=r"reference gave the shapes \[\(30, 4\)\]"):
        template.reference = lambda inputs, width: np.zeros((30, 4))
        grid(tune.create(template, (5,)))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (None, "needs a value for entries"),
        ({"entries": 9, "rows": 3, "columns": 3, "scale": 1}, "index .* holds indices"),
        (PARTS | {"scale": 1}, "needs a value for columns"),
        (PARTS | {"y": np.ones((3, 5)), "columns": 3, "scale": 1}, "has the shape"),
        (PARTS | {"index": MATRIX.data, "columns": 3, "scale": 1}, "that int32 lacks"),
        (PARTS | {"z": 1}, "'z' must name exactly one"),
        ([MATRIX.data], "1 inputs were given"),
        ([MATRIX], "data, indices and indptr"),
    ],
)
def test_inputs_that_do_not_fit_are_named(given, words):
    task = tune.create(sparse_product, (5,))
    s, args = task.instantiate(task.config_space.get(0))
    with pytest.raises(TuningError, match=words):
        arguments(portable(given), args, treadle.lower(s, args)._function, is_signed=True)


def test_only_rounding_is_forgiven():
    def fault(expected, actual):
        comparator = Comparator(Sample("", [], {0: np.array(expected)}, 1e-4, None))
        return comparator.fault(0, "y", np.array(actual))

    assert fault([1.0, 0.0, np.nan, np.inf], [1.00001, 1e-6, np.nan, np.inf]) is None
    assert fault([1.0, 2.0], [1.0, np.nan]).startswith("y[1] is nan, and should be 2.0; 1 of 2")
    assert fault([1.0, np.inf], [1.0, 1e30]) and fault([1.0, np.inf], [1.01, np.inf])
    assert fault([10**9], [10**9 + 1]) and fault(3.0, 3.1) and fault([True], [False])


@pytest.mark.parametrize("terms", [10**3, 10**7])
def test_a_better_order_of_a_long_sum_passes_and_a_lost_part_does_not(terms, rng):
    x, k = te.placeholder((terms,)), te.reduce_axis((0, terms))
    rtol = tolerance_with_sums([x, te.compute((), lambda: te.sum(x[k], axis=k))])
    values = rng.uniform(-0.5, 1, terms).astype("float32") ** 2
    comparator = Comparator(Sample("", [], {0: np.asarray(np.cumsum(values)[-1])}, rtol, None))
    assert comparator.fault(0, "y", np.asarray(values.sum())) is None
    assert comparator.fault(0, "y", np.asarray(values[: terms * 4 // 5].sum()))


def test_a_hopeless_candidate_is_not_timed_again():
    class Kernel:
        entry_name = "kernel"

        def __init__(self, seconds):
            self.seconds, self.calls = seconds, 0

        def time_evaluator(self, name, device, number, repeat, least):
            self.calls += number * repeat
            return lambda: treadle.runtime.BenchmarkResult((self.seconds,) * repeat)

    def effort(seconds, best):
        kernel = Kernel(seconds)
        costs = costs_of(kernel, treadle.cpu(), [], tune.LocalRunner(), seconds, best)
        return len(costs), kernel.calls

    assert [effort(each, 0.05) for each in (0.05, 0.1, 0.5)] == [(3, 12), (1, 4), (1, 0)]
    assert effort(1e-5, 1e-6) == (3, 12) and effort(1, math.inf) == (3, 3)


def test_gpu_candidates_are_checked_against_the_cpu(gpu):
    def bound():
        threads, is_wrong = knob("kind", [(8, False), (2048, False), (4, True)])
        s, (x, y) = increment(lambda x: te.log(x) + is_wrong, n=37)
        for axis, tag in zip(s[y].split(y.op.axis[0], threads), ("block", "thread"), strict=True):
            s[y].bind(axis, te.thread_axis(f"{tag}Idx.x"))
        return s, [x, y]

    results = grid(tune.create(bound, (), gpu[0]), device=gpu[1])
    assert [each.error_no for each in results] == [0, Error.COMPILE_HOST, Error.WRONG_ANSWER]
    assert results[0].machine == gpu[1].device_name and "37 of 37" in results[2].message


class Scripted(tune.measure.Runner):
    """Says that the third configuration is the fastest."""

    def run(self, measure_inputs, build_results):
        x, y = np.arange(5, dtype="float32"), np.zeros(5, "float32")
        treadle.runtime.load_module(build_results[0].filename)(x, y)
        assert list(y) == [1, 2, 3, 4, 5] and build_results[0].arg_info[1] == ((5,), "float32")
        return [tune.MeasureResult([1 + abs(x.config.index - 2)], 0, 0, 0) for x in measure_inputs]


class Backwards(tune.tuner.Tuner):
    def __init__(self, task):
        super().__init__(task)
        self.left, self.heard = list(range(8)), []

    def has_next(self):
        assert len(self.left) + len(self.heard) == 8
        return bool(self.left)

    def next_batch(self, batch_size):
        return [self.space.get(self.left.pop())]

    def update(self, inputs, results):
        self.heard += [each.config.index for each in inputs]


def test_early_stopping_and_a_tuner_and_a_runner_of_ones_own(tmp_path):
    def steady():
        knob("step", range(20))
        return increment()

    task, log = tune.create(steady, ()), tmp_path / "a.log"
    option = tune.measure_option(tune.LocalBuilder(600, 1), Scripted())
    tuner, monitor = tune.GridSearchTuner(task), tune.callback.Monitor()
    tuner.tune(20, option, early_stopping=3, callbacks=[monitor], log=log)
    assert indices(log) == list(range(6)) and tuner.best_config.index == 2
    assert (tuner.best_flops, tuner.best_iter) == (5, 2) and max(monitor.trial_scores()) == 5
    tuner = Backwards(task)
    tuner.tune(20, option, callbacks=[tune.callback.log_to_file(log)])
    assert indices(log) == [*range(6), 7, 6] and tuner.heard == list(range(8))[::-1]
    assert tuner.best_config.index == 2


def test_there_is_a_worker_for_each_core_that_the_quota_allows(monkeypatch):
    monkeypatch.setattr(tune.measure, "usable_cpus", lambda: 3)
    with tune.measure.measuring(tune.create(increment, ()), tune.measure_option()) as measurer:
        assert measurer.jobs.slots.total() == 3


def test_a_template_that_cannot_be_sent_says_why():
    lock = threading.Lock()
    with pytest.raises(TuningError, match=r"cannot send the template .*lock"):
        grid(tune.create(lambda: lock and increment(), ()))


def test_a_template_that_names_no_module_is_sent_without_a_warning(recwarn):
    names = {"increment": increment}
    exec("def size(): return increment()", names)
    importlib.import_module("numpy.core")  # It warns of each name that it is asked for.
    recwarn.clear()
    template = tune.Template("nameless", names["size"])
    pickling.pack(template, template)
    assert not recwarn.list
