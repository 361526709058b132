"""The dtypes, their edge values, and the operators that all of them have."""

import ml_dtypes
import numpy as np

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]


def pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        values = [limits.min, -7, -3, -1, 0, 1, 2, 3, 7, limits.bits, limits.max - 1, limits.max]
        return np.array([each for each in values if each >= limits.min], dtype)
    limits = ml_dtypes.finfo(dtype)
    finite = [0.0, 0.1, 0.5, 1.0, 2.5, 100.0, float(limits.smallest_subnormal), float(limits.max)]
    return np.array([*finite, *(-each for each in finite), np.inf, -np.inf, np.nan]).astype(dtype)


def common_operators(a, b):
    return a + b, a - b, a * b, -a, a < b, a <= b, a > b, a >= b, a == b, a != b
