"""A log that is used again after its template was edited."""

import json

import pytest
from support.paths import SAVED
from support.tuning import knob, rows

import treadle
from treadle import te, tir, tune
from treadle.errors import TreadleWarning
from treadle.tune import record
from treadle.tune.fingerprints import fingerprint_of
from treadle.tune.machines import machine_of

pytestmark = pytest.mark.usefixtures("own_locks")

PINNED = SAVED / "tuning-1-fingerprints.log"


def edition(
    factors=(2, 4, 8), formula=lambda x, factor: x * 2, name="factor", more=None, tensors="xy"
):
    """One form of a template. `more` gets its schedule, its result and the loops."""

    @tune.template("edited")
    def template(n):
        template.seen.append(factor := knob(name, factors))
        x = te.placeholder((n,), name=tensors[0])
        y = te.compute((n,), lambda i: formula(x[i], factor), name=tensors[1])
        s = te.create_schedule(y.op)
        loops = s[y].split(y.op.axis[0], factor)
        if more:
            more(s, y, loops)
        return s, [x, y]

    template.seen = []
    return template


def tuned(template, log, seconds, n=64, error_no=0):
    """Log each configuration with a time that is made up."""
    task, machine = tune.create(template, (n,)), machine_of(treadle.cpu())
    for index, each in enumerate(seconds):
        trial = tune.MeasureInput(task.target, task, task.config_space.get(index))
        record.append(log, [(trial, tune.MeasureResult([each], error_no, 0, 0, machine))])


def as_before_fingerprints(log):
    old = [{key: row[key] for key in list(row)[:5]} for row in rows(log)]
    log.write_text("".join(json.dumps(row) + "\n" for row in old))


def applied(template, log):
    with tune.apply_history_best(log):
        template(64)
    return template.seen[-1]


def measured(template, log):
    """The factors that a resumed search tries."""
    found, task = [], tune.create(template, (64,))
    callbacks = [lambda _, trials, __: found.extend(trials[0].config.get_other_option().values())]
    option = tune.measure_option(tune.LocalBuilder(600, 1), tune.LocalRunner(600, 1, 1))
    tune.GridSearchTuner(task).tune(len(task.config_space), option, callbacks=callbacks, log=log)
    return found


def unrolled(s, y, loops):
    s[y].unroll(loops[1])


@pytest.fixture
def log(tmp_path):
    """A factor of 8 is the fastest, and then 4."""
    tuned(edition(), path := tmp_path / "a.log", [3, 2, 1])
    return path


def test_a_template_that_is_as_it_was_runs_once(log):
    template = edition(tensors=("input", "output"))
    assert applied(template, log) == 8 and template.seen == [8]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_value_that_was_removed_is_never_seen(log, is_old):
    if is_old:
        as_before_fingerprints(log)
    narrower = edition([1, 2, 4])
    assert applied(narrower, log) == 4 and 8 not in narrower.seen
    history = tune.apply_history_best(log)
    assert history.query("llvm", ("edited", 64)).index == 2
    assert history.best_record("llvm", ("edited", 64))[1].seconds == 2


def declining(s, y, loops):
    tune.get_config().raise_error("no")


def filtering(s, y, loops):
    tune.get_config().multi_filter(lambda knobs: knobs["factor"].val == 1)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"factors": [1, 3]}, "does not offer 2 for 'factor'"),
        ({"name": "width"}, "has no knob 'factor'"),
        ({"formula": lambda x, factor: x * 3}, "its formula has changed"),
        ({"more": declining}, "declines"),
        ({"more": filtering}, "multi_filter rejects"),
    ],
)
def test_a_log_with_nothing_to_use_says_why(log, edit, reason):
    template = edition(**{"factors": [1, 2, 4, 8]} | edit)
    with tune.FallbackContext() as fallback, pytest.warns(TreadleWarning, match=reason):
        fallback.silent = True
        assert applied(template, log) == 1


def test_splits_orders_and_marks_must_be_in_the_space():
    def looped(most, orders, marks):
        cfg = tune.get_config()
        cfg.define_split("tile", 12, max_factor=most)
        cfg.define_reorder("order", [3, 4], orders)
        cfg.define_annotate("marks", [3], marks)
        return cfg["tile"].size[1], cfg["order"].perm[0], cfg["marks"].anns[0]

    def best(*definition):
        with tune.apply_history_best(trials):
            return tune.template("looped", lambda: looped(*definition))()

    tune.template("looped", looped).instantiate(space := tune.ConfigSpace(), (12, "all", "try_vec"))
    trials = [
        (
            tune.MeasureInput("llvm", tune.Task("looped", ()), space.get(index)),
            tune.MeasureResult([100 - index], 0, 0, 0),
        )
        for index in range(len(space))
    ]
    assert best(12, "all", "try_vec") == (12, 1, "vec")
    assert best(5, "all", "try_vec") == (4, 1, "vec")
    assert best(12, "identity", "try_unroll") == (12, 0, "none")


def test_a_knob_that_depends_on_another_keeps_its_tuned_value(tmp_path):
    @tune.template("dependent")
    def dependent(n):
        first = knob("first", [8, 2])
        dependent.seen.append((first, knob("second", range(1, first + 1))))
        return edition([4]).function(n)

    dependent.seen = []
    tuned(dependent, log := tmp_path / "a.log", range(16, 0, -1))
    assert applied(dependent, log) == (2, 8)


def test_new_trials_beat_faster_ones_of_an_earlier_form(log):
    for edit in ({"formula": lambda x, factor: te.exp(x)}, {"more": unrolled}):
        tuned(template := edition(**edit), log, [5, 4, 6])
        assert applied(template, log) == 4
    assert applied(edition(), log) == 8


def test_an_edited_schedule_or_a_new_knob_keeps_the_tuned_values(log):
    assert applied(edition(more=unrolled), log) == 8
    assert applied(edition(more=lambda *_: knob("new", [1, 2])), log) == 8


@pytest.mark.slow
def test_trials_without_a_fingerprint_go_with_the_first_that_has_one(log):
    as_before_fingerprints(log)
    tuned(edition(), log, [9])
    assert applied(edition(), log) == 8
    tuned(other := edition(formula=lambda x, factor: -x), log, [5, 4])
    assert applied(other, log) == 4 and measured(other, log) == [8]


def only_at_4(x, factor):
    return x + x if factor == 4 else x * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "again"),
    [
        ({"factors": [16, 8, 4], "tensors": "ab"}, [16]),
        ({"formula": lambda x, factor: x * 3}, [2, 4, 8]),
        ({"formula": only_at_4}, [4]),
        ({"more": unrolled}, [2, 4, 8]),
        ({"name": "width"}, [2, 4, 8]),
    ],
)
def test_a_search_repeats_just_the_trials_that_no_longer_hold(log, edit, again):
    assert measured(edition(**edit), log) == again
    assert measured(edition(**edit), log) == []


@pytest.mark.slow
def test_a_failure_counts_until_the_template_is_fixed(tmp_path):
    def failing(x, factor):
        return x * {2: 2, 4: 2 + tir.call_extern("float32", "abort")}[factor]

    log = tmp_path / "a.log"
    assert measured(edition(formula=failing), log) == [2, 4, 8]
    assert [row["result"][1] for row in rows(log)] == [0, 4, 1]
    assert measured(edition(formula=failing), log) == []
    assert measured(edition(), log) == [4, 8]


@pytest.mark.slow
def test_an_older_log_resumes_with_a_warning_and_its_wrong_answers_are_tried_again(tmp_path):
    tuned(edition([4]), log := tmp_path / "a.log", [1], error_no=tune.MeasureErrorNo.WRONG_ANSWER)
    tuned(edition([2, 16]), log, [1, 1])
    as_before_fingerprints(log)
    with pytest.warns(TreadleWarning, match="1 trials of edited .* an older release"):
        assert measured(edition(), log) == [4, 8]


@pytest.mark.slow
def test_the_best_of_an_earlier_form_displaces_nothing(log, tmp_path, monkeypatch):
    def kept():
        record.pick_best(log, best := tmp_path / "best.log")
        return [result.seconds for _, result in record.load_from_file(best)]

    assert kept() == [1]
    edition([2, 4])
    assert sorted(kept()) == [1, 2]
    tuned(template := edition(formula=lambda x, factor: x + factor), log, [5, 4, 6])
    monkeypatch.setattr(tune.templates, "_registry", {})
    assert sorted(kept()) == [1, 4] and applied(template, tmp_path / "best.log") == 4
    assert len(tune.plot_history(log).axes[0].lines) == 2


def test_a_model_learns_only_from_trials_that_still_hold(tmp_path):
    tuned(edition(range(1, 21)), log := tmp_path / "a.log", range(1, 21), n=32)

    def learns(template):
        tuner = tune.XGBTuner(tune.create(template, (64,)), feature_type="knob")
        tuner.load_history(log)
        return tuner.cost_model.base_model is not None

    assert learns(edition(range(3, 30)))
    assert not learns(edition(range(10, 30)))
    assert not learns(edition(range(1, 21), lambda x, factor: x * 3))


def test_a_tensor_argument_may_be_computed(tmp_path):
    @tune.template("staged")
    def staged(x):
        y = te.compute(x.shape, lambda i: x[i] + 1)
        s = te.create_schedule(y.op)
        s[y].split(y.op.axis[0], factor := knob("factor", [2, 4]))
        staged.seen.append(factor)
        return s, [x, y]

    staged.seen, x = [], te.placeholder((te.size_var("n"),))
    tuned(staged, log := tmp_path / "a.log", [2, 1], n=x)
    with tune.apply_history_best(log):
        staged(x * 2)
    assert staged.seen[-1] == 4


def product(dtype="float32", reducer=te.sum, start=0, swaps=False, bias=1.0, **options):
    n = te.var("n")
    a, b = te.placeholder((n, n), dtype), te.placeholder((n, n), dtype)
    k = te.reduce_axis((start, n))
    c = te.compute((n, n), lambda i, j: reducer(a[i, k] * b[k, j], axis=k, **options))
    d = te.compute((n, n), lambda i, j: te.max(c[i, j], bias))
    return te.create_schedule(d.op), [b, a, d] if swaps else [a, b, d]


def running_total(step=1):
    x, state = te.placeholder((9, 4)), te.placeholder((9, 4))
    first = te.compute((2, 4), lambda t, i: x[t, i])
    rest = te.compute((9, 4), lambda t, i: state[t - step, i] + x[t, i])
    y = te.scan(first, rest, state)
    return te.create_schedule(y.op), [x, y]


def by_hand(function="sinf", kind="serial"):
    def code(ins, outs):
        ib = tir.ir_builder.create()
        x, y, last = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0]), ib.allocate("float32", 1)
        with ib.for_range(0, 8, kind=kind) as i:
            last[0] = tir.call_extern("float32", function, ib.let("value", x[i]))
            with ib.if_scope(i > 2):
                y[i] = last[0]
        ib.emit(tir.call_packed("tests.note", ins[0], "text"))
        return ib.get()

    x = te.placeholder((8,))
    y = te.extern((8,), [x], code)
    return te.create_schedule(y.op), [x, y]


def test_each_part_of_a_formula_counts():
    programs = [
        product,
        lambda: product("float64"),
        lambda: product(reducer=te.max),
        lambda: product(reducer=te.comm_reducer(lambda x, y: x * y, lambda t: tir.const(1, t))),
        lambda: product(start=1),
        lambda: product(swaps=True),
        lambda: product(bias=-1.0),
        lambda: product(init=1.0),
        running_total,
        lambda: running_total(2),
        by_hand,
        lambda: by_hand("cosf"),
        lambda: by_hand(kind="unroll"),
    ]
    first, second = ([fingerprint_of(each()) for each in programs] for _ in range(2))
    assert first == second and len({each.formula for each in first}) == len(programs)


def test_each_primitive_counts_for_the_schedule_and_none_for_the_formula():
    def changed(change):
        s, args = product()
        c, d = s.stages[-2:]
        change(s, c, d)
        return fingerprint_of((s, args))

    found = [
        changed(each)
        for each in (
            lambda s, c, d: None,
            lambda s, c, d: d.split(d.op.axis[0], 4),
            lambda s, c, d: d.split(d.op.axis[0], nparts=4),
            lambda s, c, d: d.split(d.op.axis[1], 4),
            lambda s, c, d: d.fuse(*d.op.axis),
            lambda s, c, d: d.reorder(*d.op.axis[::-1]),
            lambda s, c, d: d.vectorize(d.op.axis[1]),
            lambda s, c, d: d.bind(d.op.axis[1], te.thread_axis("blockIdx.x")),
            lambda s, c, d: c.compute_at(d, d.op.axis[0]),
            lambda s, c, d: c.compute_at(d, d.op.axis[1]),
            lambda s, c, d: s.cache_write(d.op.output(0), "local"),
            lambda s, c, d: s.cache_read(c.op.input_tensors[0], "local", [c.op]),
            lambda s, c, d: s.cache_read(c.op.input_tensors[1], "local", [c.op]),
            lambda s, c, d: s.rfactor(c.op.output(0), c.split(c.op.reduce_axis[0], 4)[1]),
        )
    ]
    assert len({each.formula for each in found}) == 1 and len(set(found)) == len(found)


@tune.template("pinned")
def pinned(kind):
    s, args = {"product": product, "scan": running_total, "extern": by_hand}[kind]()
    if knob("tiled", [False, True]) and kind == "product":
        stage = s[args[-1]]
        outer, _, _, inner = stage.tile(*stage.op.axis, 4, 8)
        stage.vectorize(inner)
        s.stages[-2].compute_at(stage, outer)
    return s, args


def test_fingerprints_are_those_that_earlier_releases_logged():
    for (trial, result), line in zip(
        record.load_from_file(PINNED), PINNED.read_text().splitlines(), strict=True
    ):
        task = tune.create(pinned, trial.task.args)
        assert task.fingerprint(trial.config) == result.fingerprint
        assert task.edition == trial.task.edition and record.encode(trial, result) == line
