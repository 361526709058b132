"""A schedule never changes the answer: random programs and schedules against a plain evaluator.

TREADLE_RANDOM_SCHEDULES      how many cases to draw for the CPU
TREADLE_RANDOM_GPU_SCHEDULES  how many to draw for the simulator
TREADLE_RANDOM_TENSORIZE      how many tensorized cases to draw for each of the two
TREADLE_RANDOM_SCANS          how many scans to draw for each of the two
TREADLE_RANDOM_ROUNDING       how many programs that round to draw for each of the two
TREADLE_RANDOM_SEED           draws other cases
TREADLE_RANDOM_LOG            a file that gets each line of a case before it runs

A failure prints its case as a script. After a crash, the traceback has a frame in
`random_case_SEED.py`. From `tests/`, `python -m fuzz.random_programs SEED` reruns that case, with
the flags that the first line of its script gives: `--gpu`, `--tensorize`, `--scan` or `--rounding`.
"""

import ctypes
import os
import random
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from fuzz.random_programs.cases import LEAST_SHARE_RUN, run_case
from fuzz.random_programs.evaluator import Unsuitable, evaluate, evaluate_stage
from fuzz.random_programs.gpu_cases import run_gpu_case
from fuzz.random_programs.guarded import guarded_output
from fuzz.random_programs.language import Axis, Const, Load, Reduction, Stage, Tensor, Var, apply
from fuzz.random_programs.proofs import share_proved, tally
from fuzz.random_programs.rounding_cases import run_gpu_rounding_case, run_rounding_case
from fuzz.random_programs.scan_cases import run_gpu_scan_case, run_scan_case
from fuzz.random_programs.tile_cases import run_gpu_tile_case, run_tile_case
from fuzz.random_programs.tiles import Side, Tiling
from treadle.driver import options, safety
from treadle.proof.prove import prove

CASES = int(os.environ.get("TREADLE_RANDOM_SCHEDULES", "36"))
GPU_CASES = int(os.environ.get("TREADLE_RANDOM_GPU_SCHEDULES", "30"))
TILE_CASES = int(os.environ.get("TREADLE_RANDOM_TENSORIZE", "14"))
SCAN_CASES = int(os.environ.get("TREADLE_RANDOM_SCANS", "5"))
ROUNDING_CASES = int(os.environ.get("TREADLE_RANDOM_ROUNDING", "15"))
SEED = int(os.environ.get("TREADLE_RANDOM_SEED", "0"))

# One seed makes a whole case, because Hypothesis's own draws favour tiny, similar programs.
case_seeds = st.binary(min_size=5, max_size=5).map(int.from_bytes)


def check_sample(run, count):
    """Every build is verified, so a case that is refuted fails."""
    ran, obligations = [], Counter()

    def counted(function, **which):
        proof = prove(function, **which)
        obligations.update(tally(proof.report))
        return proof

    @seed(SEED)
    @settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # A smaller seed is not a smaller case.
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(case_seeds)
    def check(case_seed):
        ran.append(run(case_seed).ran)

    with mock.patch.object(safety, "prove", counted):
        check()
    assert sum(ran) >= LEAST_SHARE_RUN * len(ran), f"only {sum(ran)} of {len(ran)} cases were built"
    return obligations


@pytest.mark.slow
def test_random_schedules_compute_what_the_unscheduled_program_does():
    assert share_proved(check_sample(run_case, CASES)) >= 0.95


@pytest.mark.slow
def test_random_gpu_schedules_compute_what_the_unscheduled_program_does():
    assert share_proved(check_sample(run_gpu_case, GPU_CASES)) >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize("run", [run_tile_case, run_gpu_tile_case])
def test_random_tiles_call_their_intrinsic_and_tails_keep_the_answer(run):
    check_sample(run, TILE_CASES)


@pytest.mark.slow
@pytest.mark.parametrize("run", [run_scan_case, run_gpu_scan_case])
def test_random_scans_compute_each_row_from_those_before(run):
    check_sample(run, SCAN_CASES)


@pytest.mark.slow
@pytest.mark.parametrize("run", [run_rounding_case, run_gpu_rounding_case])
def test_random_schedules_round_each_element_once(run):
    check_sample(run, ROUNDING_CASES)


@pytest.mark.slow
@pytest.mark.parametrize("run", [run_case, run_gpu_case])
def test_a_build_that_checks_everything_keeps_the_answer(run, monkeypatch):
    monkeypatch.setattr(options, "defaults", options.BuildDefaults(verify=False, checked=True))
    assert sum(run(case_seed).ran for case_seed in range(1, 5)) >= 3


def test_the_evaluator_sums_ragged_rows():
    row, k = Var("row"), Var("k")
    starts, data = Tensor("starts", (Const(4),), "int32"), Tensor("data", (Const(5),), "float32")
    entries = Axis(k, begin=Load(starts, (row,)), end=Load(starts, (row + 1,)))
    stage = Stage(
        "sums",
        (Tensor("sums", (Const(3),), "float32"),),
        (Axis(row, Const(3)),),
        (Load(data, (k,)),),
        Reduction("sum", (entries,), where=apply("!=", k, 3), init=Const(100, "float32")),
    )
    values = {"starts": np.int32([0, 2, 2, 5]), "data": np.float32([1, 2, 4, 8, 16])}
    assert evaluate_stage(stage, values)["sums"].tolist() == [103, 100, 120]


@pytest.mark.parametrize(("shift", "pads", "count"), [(0, False, 2), (-1, False, 1), (0, True, 3)])
def test_a_tile_counts_if_it_is_full_or_padded_and_its_region_fits(shift, pads, count):
    data, axis = Tensor("data", (Const(11),), "int32"), Axis(Var("i"), Const(11))
    stage = Stage("copy", (data,), (axis,), (Load(data, (axis.var + shift,)),))
    side = Side(axis, reduces=False, length=4, block=None, extent=Const(4))
    assert Tiling(stage, {axis.var: side}, "root", pads).least_calls({}) == count


def test_the_evaluator_declines_what_would_round():
    with pytest.raises(Unsuitable):
        evaluate(apply("*", Const(63, "float16"), Const(65, "float16")), {})


@pytest.mark.parametrize("position", [-1, 3])
def test_guard_bytes_show_a_write_next_to_an_output(position):
    guarded = guarded_output(np.zeros(3, "uint8"), random.Random(0))
    guarded.array[:] = 0
    assert not guarded.stray_offsets().size
    ctypes.memset(guarded.array.ctypes.data + position, 0, 1)
    assert guarded.stray_offsets().tolist() == [position]
