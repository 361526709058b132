"""Random formulas through `jit` and `te.gradient`, and the random programs through `autoschedule`.

TREADLE_RANDOM_FORMULAS  how many formulas to draw for the CPU; the other samples are smaller
TREADLE_RANDOM_SEED      the first seed

A failure prints its case as a script, whose first line says how to rerun it.
"""

import os
import random

import numpy as np
import pytest

from fuzz.random_programs.auto_cases import run_auto_case, run_gpu_auto_case
from fuzz.random_programs.formula_checks import array, compare, expected_of
from fuzz.random_programs.formulas import draw_formula
from fuzz.random_programs.gradient_cases import run_gradient_case
from fuzz.random_programs.jit_cases import run_gpu_jit_case, run_jit_case
from treadle import te

CASES = int(os.environ.get("TREADLE_RANDOM_FORMULAS", "16"))
SEED = int(os.environ.get("TREADLE_RANDOM_SEED", "0"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "share"),
    [(run_jit_case, 0.5), (run_auto_case, 0.75), (run_gpu_jit_case, 0.1), (run_gpu_auto_case, 0.1)],
)
def test_automatic_schedules_give_numpys_answer(run, share):
    assert all(run(SEED + at).ran for at in range(round(CASES * share)))


@pytest.mark.slow
def test_gradients_match_finite_differences():
    assert all(run_gradient_case(SEED + at).ran for at in range(round(CASES * 0.6)))


def test_a_seed_gives_one_case():
    assert draw_formula(random.Random(5)) == draw_formula(random.Random(5))


def test_the_twin_allows_rounding_but_not_a_lost_term():
    def lower_product(a, b):
        def cell(i, j):
            k = te.reduce_axis((0, i + 1))
            return te.sum(a[i, k] * te.tanh(b[k, j]), axis=k)

        return te.compute((a.shape[0], b.shape[1]), cell)

    a, b = array((97, 97), "float32", 0, view="transposed"), array((97, 5), "float32", 1)
    (expected,) = expected_of(lower_product, [a, b])
    compare("right", np.tril(a) @ np.tanh(b), expected)
    for wrong in np.tril(a, -1) @ np.tanh(b), np.tril(a) @ np.tanh(b).astype("float16"):
        with pytest.raises(AssertionError, match="is wrong at"):
            compare("wrong", wrong, expected)
