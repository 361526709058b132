"""`tvm.auto_scheduler`'s logs and refusals. A script in integration/ runs its searches."""

import pickle

import pytest
from support.common import check, whole

from treadle import te
from treadle.autoscheduler import plan_count
from treadle.compat.auto_scheduler import workloads
from treadle.errors import TreadleWarning


def product(size, scale=1):
    a, b = te.placeholder((size, size), name="A"), te.placeholder((size, size), name="B")
    return [a, b, a @ b * scale]


@pytest.fixture
def ansor(tvm, monkeypatch):
    monkeypatch.setattr(workloads, "_registry", {})
    assert tvm.auto_scheduler.register_workload(product) is product
    return tvm.auto_scheduler


@pytest.fixture
def task(ansor):
    return ansor.SearchTask(product, (32,), target="llvm")


def log_of(ansor, task, path, *trials):
    """Each trial is a plan, its seconds and its error."""
    inputs = [ansor.MeasureInput(task, workloads.State(plan, task.target)) for plan, *_ in trials]
    results = [ansor.MeasureResult([cost], error, "", 1, 1) for _, cost, error in trials]
    ansor.save_records(path, inputs, results)
    return path


def test_the_fastest_plan_without_an_error_is_applied(ansor, task, tmp_path, rng):
    log = log_of(ansor, task, tmp_path / "log", (0, 3.0, 0), (1, 2.0, 0), (2, 1.0, 5))
    best, result = ansor.load_best_record(log, '["product",32]', "llvm -mcpu=core-avx2")
    assert (best.state.plan, result.costs[0].value) == (1, 2.0)
    task = pickle.loads(pickle.dumps(task))
    assert task.print_best(log) == task.compute_dag.print_python_code_from_state(best.state)
    a, b = whole(rng, 32, 32), whole(rng, 32, 32)
    check(*task.apply_best(log), [a, b], a @ b)
    assert len(ansor.RecordReader(log).read_lines(skip_lines=1)[0]) == 2


def test_a_log_of_another_workload_target_or_formula_is_not_applied(ansor, task, tmp_path):
    log = log_of(ansor, task, tmp_path / "log", (0, 1.0, 0))
    for args, target in (((16,), "llvm"), ((32,), "cuda")):
        with pytest.raises(RuntimeError, match="Cannot find any valid schedule"):
            ansor.SearchTask(product, args, target=target).apply_best(log)
    ansor.register_workload("product", lambda size: product(size, 2), override=True)
    with pytest.warns(TreadleWarning, match="formula has changed"), pytest.raises(RuntimeError):
        ansor.SearchTask("product", (32,), target="llvm").apply_best(log)


def test_one_trial_measures_nothing(ansor, task, tmp_path, rng):
    options = ansor.TuningOptions(1, measure_callbacks=[ansor.RecordToFile(tmp_path / "log")])
    a, b = whole(rng, 32, 32), whole(rng, 32, 32)
    check(*ansor.auto_schedule(task, tuning_options=options), [a, b], a @ b)
    with pytest.warns(TreadleWarning, match="there is no log"):
        assert ansor.load_best_record(tmp_path / "log") == (None, None)


@pytest.mark.slow
def test_a_thousand_trials_end_with_the_plans(ansor, own_locks):
    x, seen = te.placeholder((8,)), []
    task = ansor.SearchTask(compute_dag=ansor.ComputeDAG([x, x + 1]), target="llvm")

    class Listener(ansor.PythonBasedMeasureCallback):
        def callback(self, policy, inputs, results):
            seen.extend((x.state.plan, y.error_no) for x, y in zip(inputs, results, strict=True))

    builder, runner = ansor.LocalBuilder(60, 1), ansor.LocalRunner(60, min_repeat_ms=0)
    options = ansor.TuningOptions(1000, None, 64, 0, builder, runner, [Listener()])
    ansor.TaskScheduler([task]).tune(options)
    assert seen == [(n, 0) for n in range(plan_count(task.compute_dag.tensors, "llvm"))]
    plain = [ansor.MeasureInput(task, task.compute_dag.init_state)]
    built = builder.build(plain)
    assert built[0].error_no == runner.run(plain, built)[0].error_no == 0


def test_a_file_that_is_no_log_is_left_alone(ansor, task, tmp_path):
    (path := tmp_path / "notes").write_text("\nshopping")
    with pytest.raises(RuntimeError, match=r"line 2 of .*notes"):
        task.tune(ansor.TuningOptions(2, measure_callbacks=[ansor.RecordToFile(path)]))
    assert path.read_text() == "\nshopping"


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("register_workload(product)", "registered already"),
        ("SearchTask('products', (4,), target='llvm')", "no workload called"),
        ("SearchTask(product, 4, target='llvm')", "must be a tuple"),
        ("SearchTask(product, (4,))", "needs a workload and a target"),
        ("SearchTask(lambda: product(4)[2], (), target='llvm')", "must give a list"),
        ("SearchTask(product, (4,), target='llvm').tune(10)", "TuningOptions"),
        ("SearchTask(product, (4,), target='llvm').print_best('log', 'cuda')", "task for CUDA"),
        ("TuningOptions(-1)", "num_measure_trials"),
        ("TuningOptions(runner='rpc')", "LocalRunner"),
        ("TuningOptions(measure_callbacks=['log.json'])", "callbacks must be a list"),
    ],
)
def test_mistakes_are_refused(ansor, mistake, words):
    with pytest.raises(RuntimeError, match=words):
        eval(f"ansor.{mistake}", {"ansor": ansor, "product": product})
