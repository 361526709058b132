"""The searches, on costs that a formula gives, and the features that the model sees."""

import functools
import math
import sys

import numpy as np
import pytest
from support.tuning import increment, knob

import treadle
from treadle import te, tune
from treadle.analysis.features import WIDTH, features_of
from treadle.errors import TuningError

TUNERS = [tune.GridSearchTuner, tune.RandomTuner, tune.GATuner, tune.XGBTuner]

MACHINE = treadle.target.Target("llvm -num-cores=2").processor.capacities(1, 2)


def lowered_here(task):
    def featurize(candidates):
        programs = [(task.instantiate(config), config.valid()) for _, config in candidates]
        return [
            features_of(treadle.lower(*x)._function, MACHINE) if ok else None for x, ok in programs
        ]

    return featurize


def search(tuner, trials, cost):
    """The configurations that a tuner proposes, and their costs."""
    tuner.featurize, tuner.n_trial, tried = lowered_here(tuner.task), trials, []
    while len(tried) < trials and tuner.has_next():
        tuner.ttl = trials - len(tried)
        for config in tuner.next_batch(1):
            tried.append((config, cost(config)))
            result = tune.MeasureResult([tried[-1][1]], tried[-1][1] == math.inf, 0, 0)
            tuner.update([tune.MeasureInput("llvm", tuner.task, config)], [result])
    return tried


@pytest.mark.parametrize("kind", TUNERS)
def test_a_small_space_is_covered_once(kind):
    def small():
        a, b = knob("a", range(9)), knob("b", range(7))
        tune.get_config().multi_filter(lambda knobs: knobs["a"].val != knobs["b"].val)
        if a == 3:
            tune.get_config().raise_error(f"not with {b}")
        return increment()

    tried = search(kind(tune.create(small, ()), seed=1), 100, lambda x: 1 + x.index % 5)
    order = [config.index for config, _ in tried]
    assert sorted(order) == [a + 9 * b for b in range(7) for a in range(9) if a != b]
    assert (order == sorted(order)) == (kind is tune.GridSearchTuner)
    if kind is tune.XGBTuner:
        assert [config["a"].val for config, _ in tried[-6:]] == [3] * 6


@pytest.mark.slow
def test_searches_that_learn_beat_chance_among_a_trillion():
    def vast():
        for name in "abcdef":
            knob(name, range(100))
        return increment()

    def cost(config):
        return 1 + sum(abs(config[name].val - 30) for name in "abc") / 10

    def best(tuner, trials):
        return min(each for _, each in search(tuner, trials, cost))

    task = tune.create(vast, ())
    assert len(task.config_space) == 10**12
    chance = np.median([best(tune.RandomTuner(task, seed=seed), 320) for seed in range(9)])
    for kind in (tune.GATuner, functools.partial(tune.XGBTuner, feature_type="knob")):
        assert np.median([best(kind(task, seed=seed), 160) for seed in range(3)]) < chance


def shuffled_tiles():
    """The knob's value says nothing of the vector's width. Only the loop nest does."""
    s, (x, y) = increment(n=1000)
    width = 1 + knob("code", range(200)) * 77 % 200
    s[y].vectorize(s[y].split(y.op.axis[0], width)[1])
    return s, [x, y]


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["reg", "rank"])
def test_the_model_learns_from_the_loop_nest(loss):
    task, widths = tune.create(shuffled_tiles, ()), 1 + np.arange(120) * 77 % 200
    agreement = {}
    for features in ("itervar", "knob"):
        model = tune.tuner.XGBoostCostModel(task, features, loss)
        model.featurize = lowered_here(task)
        model.fit(range(0, 120, 2), widths[::2])
        agreement[features] = np.corrcoef(model.predict(range(1, 120, 2)), widths[1::2])[0, 1]
    assert agreement["itervar"] > 0.85 and agreement["knob"] < 0.5


def test_features_follow_the_order_of_loops():
    def features(is_by_column):
        x = te.placeholder((300, 700), name="x")
        y = te.compute(x.shape, lambda i, j: x[i, j] + 1, name="y")
        s = te.create_schedule(y.op)
        s[y].reorder(*y.op.axis[:: -1 if is_by_column else 1])
        row = features_of(treadle.lower(s, [x, y])._function, MACHINE)
        assert row.shape == (WIDTH,)
        return np.exp2(row.astype(float)) - 1

    def has(row, number):
        return np.isclose(row, number, rtol=1e-5).any()

    # Past a small cache, a walk down the columns fetches a whole line for each element.
    by_row, by_column = features(False), features(True)
    assert has(by_row, 2 * 300 * 704 * 4) and not has(by_row, 2 * 300 * 700 * 64)
    assert has(by_column, 2 * 300 * 700 * 64)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda task: tune.create("incremnt", ()), "no template called 'incremnt'"),
        (lambda task: tune.create(increment, (1, 2, 3)), "too many positional"),
        (lambda task: tune.create(increment, 5), r"write \(5,\)"),
        (lambda task: tune.create(increment, (np.ones(3),)), "go in inputs="),
        (lambda task: tune.create(lambda: None, ()), "must return a schedule"),
        (lambda task: tune.RandomTuner("name"), "needs a task"),
        (lambda task: tune.GridSearchTuner(task, (0, 1)), "from 0 to 0"),
        (lambda task: tune.XGBTuner(task, loss_type="hinge"), "unknown loss_type"),
        (lambda task: tune.GATuner(task, mutation_prob=2), "from 0 to 1"),
        (lambda task: tune.RandomTuner(task).tune(-1), "n_trial must be"),
        (lambda task: tune.RandomTuner(task).tune(1, callbacks=["a.log"]), "list of functions"),
        (lambda task: tune.LocalRunner(timeout=0), "timeout must be a number above 0"),
        (lambda task: tune.LocalBuilder(build_func="ndk"), "run a Dask worker"),
        (lambda task: tune.measure_option(runner="rpc"), "the runner must be"),
    ],
)
def test_a_bad_setting_is_named(use, words):
    with pytest.raises(TuningError, match=words):
        use(tune.create(increment, ()))


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    with pytest.raises(TuningError, match=r'pip install ".\[tune\]"'):
        tune.XGBTuner(tune.create(increment, ()))
