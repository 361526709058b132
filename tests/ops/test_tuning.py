"""The operators as templates: every configuration gives the answer, and calls use the best."""

import random
from pathlib import Path

import numpy as np
import pytest
from support.operators import close, dense, normal, ragged, wide

import treadle
from treadle import nd, ops, tune
from treadle.errors import TreadleWarning, TuningError

WORKLOADS = {
    "matmul": ("float32", 2, 13, 70, 37, True, False, False, False, True, "gelu"),
    "conv2d": ("float32", 1, 3, 9, 7, 5, (3, 2), (2, 1), (1, 0), (1, 2), True, "relu"),
    "softmax": ("float32", 5, 131),
    "layer_norm": ("float64", 5, 131, True, True),
    "spmm": ("float32", "int32", 37, 11, 150, 41),
    "sddmm": ("float32", "int64", 37, 11, 150, 41),
}


def check_configuration(name, args, target, index):
    template, device = (
        getattr(ops, name).template,
        treadle.device(target.replace("cuda", "simulator")),
    )
    task, inputs = tune.create(template, args, target), template.inputs(*args)
    expected = template.reference(inputs, *args)
    config = task.config_space.get(index % len(task.config_space))
    out = nd.array(np.full(expected.shape, np.nan, args[0]), device)
    given = [nd.array(each, device) if np.ndim(each) else each for each in inputs]
    treadle.build(*task.instantiate(config), target)(*given, out)
    close(out.numpy(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm", "cuda"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_random_configuration_gives_numpys_answer(name, target):
    check_configuration(name, WORKLOADS[name], target, random.Random(name).getrandbits(60))


def chosen(task, **knobs):
    """A log of one trial, which differs from the untuned configuration in these knobs."""
    space, positions = task.config_space, [0] * len(task.config_space.dims)
    for at, (name, knob) in enumerate(space.space_map.items()):
        if (field := name.rpartition(".")[2]) in knobs:
            positions[at] = [knob.at(n).val for n in range(knob.count)].index(knobs[field])
    trial = tune.MeasureInput(task.target, task, space.get(space.knob2point(positions)))
    return [(trial, tune.MeasureResult((1e-3,), 0, 1.0, 0.0))]


@pytest.mark.slow
def test_only_the_tuned_sizes_get_the_tuned_plan(rng):
    a, b = normal(rng, (7, 70), (70, 101))
    untuned = ops.matmul.plan(a, b)
    with tune.apply_history_best(chosen(ops.matmul.task(a, b), rank=3)):
        assert ops.matmul.plan(a, b).rank == 3
        assert ops.matmul.plan(a[1:], b) == untuned
        close(ops.matmul(a, b), np.matmul(*wide(a, b)))
    assert ops.matmul.plan(a, b) == untuned


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["shared", "private"])
def test_a_call_that_was_made_before_takes_up_the_tuned_kernel(rng, packing, monkeypatch):
    matrix, (x,) = ragged(rng, [0, 9, 300, 0, 2] * 9, 23), normal(rng, (23, 131))
    ops.spmm(matrix, x), ops.spmm(matrix, x)
    built, compiled = [], ops.calls.compiled
    monkeypatch.setattr(ops.calls, "compiled", lambda *a: built.append(a[2]) or compiled(*a))
    with tune.apply_history_best(chosen(ops.spmm.task(matrix, x), packing=packing, row_parts=4)):
        close(ops.spmm(matrix, x), dense(matrix) @ x)
    assert [each.packing for each in built] == [packing]


def test_a_logged_value_that_is_no_choice_is_left_out(rng):
    (x,) = normal(rng, (3, 5000))
    log = chosen(ops.softmax.task(x, target="cuda"))
    log[0][0].config["rank"] = tune.space.OtherOptionEntity(321)
    untuned = ops.softmax.plan(x, target="cuda")
    for context in (tune.apply_history_best(log), tune.ApplyConfig(log[0][0].config)):
        with context, pytest.warns(TreadleWarning, match=r"softmax.*321"):
            assert ops.softmax.plan(x, target="cuda") == untuned


@pytest.mark.slow
def test_a_trial_of_another_releases_program_gives_way(rng):
    a, b = normal(rng, (7, 70), (70, 101))
    old, new = (tune.record.encode(*chosen(ops.matmul.task(a, b), rank=rank)[0]) for rank in (1, 2))
    old = old.replace('"formula": "', '"formula": "0').replace("0.001", "0.0001")
    with tune.apply_history_best([tune.record.decode(each) for each in (old, new)]):
        assert ops.matmul.plan(a, b).rank == 2


def test_a_log_of_the_hand_written_product_opens_and_gives_the_answer(rng):
    a, b = normal(rng, (7, 70), (70, 101))
    log = Path(__file__).parent.parent / "saved" / "tuning-1-matmul.log"
    ((trial, result),) = tune.record.load_from_file(log)
    assert trial.config["tiles.panels"].val > 0 and result.seconds > 0
    with tune.apply_history_best(log), pytest.warns(TreadleWarning, match="tune it again"):
        close(ops.matmul(a, b), np.matmul(*wide(a, b)))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("int8", 1, 2, 2, 2), "dtype"),
        (("float32", 1, 0, 2, 2), "rows"),
        (("float32", 4, 2, 2, 2), "a_is_batched"),
        ((), "dtype"),
    ],
)
def test_a_workload_that_is_no_problem_is_refused(args, message):
    with pytest.raises(TuningError, match=message):
        tune.create(ops.matmul.template, args)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "on_cpu"),
    [
        ("matmul", "rank"),
        ("conv2d", "rank"),
        ("softmax", "rows.lanes rows.is_parallel"),
        ("layer_norm", "rows.lanes rows.is_parallel rows.together"),
        ("spmm", "strip packing rows_per_task row_parts is_parallel"),
        ("sddmm", "lanes is_parallel"),
    ],
)
def test_the_knobs_keep_the_names_that_released_logs_hold(name, on_cpu):
    for target, knobs in ("llvm", on_cpu), ("cuda", "rank"):
        task = tune.create(getattr(ops, name).template, WORKLOADS[name], target)
        assert set(knobs.split()) <= task.config_space.space_map.keys()
