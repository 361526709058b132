"""Fit the polynomials behind the vector math, and print the module that holds them.

python tools/fit_polynomials.py > src/treadle/codegen/llvm/polynomials.py
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import mpmath as mp
import numpy as np

Real = Any  # mpmath is untyped.

GRID_POINTS = 2000
MAX_EXCHANGES = 50
ERF_SATURATION = {32: 4.0, 64: 6.0}


@dataclass(frozen=True)
class Problem:
    """Find the polynomial p that minimises the largest |weight * (p - function)| on an interval."""

    function: Callable[[Real], Real]
    weight: Callable[[Real], Real]
    interval: tuple[Real, Real]
    terms: int


def exp_problem(bits: int) -> Problem:
    # The slack covers a range reduction that rounds to the farther integer near a tie.
    reach = mp.log(2) / 2 * mp.mpf("1.001")
    return Problem(
        function=lambda r: (mp.expm1(r) - r) / r**2,
        weight=lambda r: abs(r**2 / mp.expm1(r)),  # tanh needs exp(r) - 1 to full precision.
        interval=(-reach, reach),
        terms={32: 5, 64: 10}[bits],
    )


def log_problem(bits: int) -> Problem:
    return Problem(
        function=lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z,
        weight=lambda z: z / 2,
        interval=(0, ((mp.sqrt(2) - 1) / (mp.sqrt(2) + 1)) ** 2),
        terms={32: 3, 64: 7}[bits],
    )


def erf_near_problem(bits: int) -> Problem:
    return Problem(
        function=lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        weight=lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        interval=(0, 1),
        terms={32: 6, 64: 12}[bits],
    )


def erf_far_problem(bits: int) -> Problem:
    # An error in log(erfc) reaches erf scaled by erfc, but only while it is small: hence a floor.
    floor = 16 * float(np.finfo(f"float{bits}").eps)
    return Problem(
        function=lambda t: mp.log(mp.erfc(1 + t)),
        weight=lambda t: mp.erfc(1 + t) / mp.erf(1 + t) + floor,
        interval=(0, ERF_SATURATION[bits] - 1),
        terms={32: 7, 64: 17}[bits],
    )


def sin_problem(bits: int) -> Problem:
    return Problem(
        function=lambda z: (mp.sin(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        weight=lambda z: z * mp.sqrt(z) / mp.sin(mp.sqrt(z)),
        interval=(0, (mp.pi / 4) ** 2),
        terms={32: 3, 64: 6}[bits],
    )


def cos_problem(bits: int) -> Problem:
    return Problem(
        function=lambda z: (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2,
        weight=lambda z: z**2 / mp.cos(mp.sqrt(z)),
        interval=(0, (mp.pi / 4) ** 2),
        terms={32: 3, 64: 6}[bits],
    )


TABLES = [
    ("EXP", "exp(r) = 1 + r + r^2 p(r), for |r| <= log(2) / 2.", exp_problem),
    ("LOG", "log((1 + s) / (1 - s)) = 2 s + s^3 p(s^2), for |s| <= 3 - sqrt(8).", log_problem),
    ("ERF_NEAR", "erf(x) = x + x p(x^2), for |x| <= 1.", erf_near_problem),
    ("ERF_FAR", "erf(x) = 1 - exp(p(x - 1)), for 1 <= x <= ERF_SATURATION.", erf_far_problem),
    ("SIN", "sin(r) = r + r^3 p(r^2), for |r| <= pi / 4.", sin_problem),
    ("COS", "cos(r) = 1 - r^2 / 2 + r^4 p(r^2), for |r| <= pi / 4.", cos_problem),
]


def evaluate(coefficients: Sequence[Real], x: Real) -> Real:
    total = mp.mpf(0)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def alternating_peaks(errors: Sequence[Real], count: int) -> list[int]:
    """Where the error peaks with alternating signs, keeping the largest peak."""
    runs = groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def fit(problem: Problem) -> tuple[list[Real], Real]:
    """The best coefficients and their weighted error, by Remez exchange on a grid."""
    low, high = problem.interval
    # Chebyshev points miss both ends and the middle, where the functions above divide by zero.
    angles = [mp.pi * (i + 0.5) / GRID_POINTS for i in range(GRID_POINTS)]
    grid = [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    values = [problem.function(x) for x in grid]
    weights = [problem.weight(x) for x in grid]
    count = problem.terms + 1
    # Off centre, because a symmetric start can make the levelled error exactly zero.
    reference = [GRID_POINTS * (3 * k + 1) // (3 * count) for k in range(count)]
    for _ in range(MAX_EXCHANGES):
        rows = [
            [grid[i] ** power for power in range(problem.terms)] + [(-1) ** k / weights[i]]
            for k, i in enumerate(reference)
        ]
        *coefficients, level = mp.lu_solve(rows, [values[i] for i in reference])
        errors = [
            weight * (evaluate(coefficients, x) - value)
            for x, value, weight in zip(grid, values, weights, strict=True)
        ]
        worst = max(map(abs, errors))
        if worst < 1.001 * abs(level):
            return coefficients, worst
        reference = alternating_peaks(errors, count)
    raise ArithmeticError("the Remez exchange did not converge")


def main() -> None:
    mp.mp.dps = 80
    print('"""Polynomial coefficients for `vector_math.py`, from tools/fit_polynomials.py.')
    print('\nEach table is by float width, lowest power first.\n"""')
    print("\n# From here on, erf rounds to 1.")
    print(f"ERF_SATURATION = {ERF_SATURATION}")
    for name, identity, problem in TABLES:
        print(f"\n# {identity}\n{name} = {{")
        for bits, rounded in ((32, np.float32), (64, np.float64)):
            coefficients, error = fit(problem(bits))
            print(f"    {bits}: (  # Relative error {float(error):.1e} before rounding.")
            for coefficient in coefficients:
                print(f"        {rounded(float(coefficient))!s},")
            print("    ),")
        print("}")


if __name__ == "__main__":
    main()
