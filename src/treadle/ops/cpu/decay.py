"""A fast exp for arguments that are at most zero, in two thirds of the work of `te.exp`."""

import math
from typing import Any

from treadle import te, tir

_BIAS, _FRACTION_BITS = 127, 23
# Adding this rounds to a whole number, and leaves that, biased, in the lowest bits.
_ROUNDER = 1.5 * 2**_FRACTION_BITS + _BIAS
# The minimax fit to exp(r) for |r| <= log(2) / 2, highest power first.
_SERIES = 0.008290229, 0.041898392, 0.1666764, 0.49999145, 0.9999997, 1.0


def decay(x: Any) -> Any:
    """Within 4e-7 of the result with FMA, or else 4e-6. A subnormal may be zero. NaN passes."""
    if x.dtype != "float32":
        return te.exp(x)
    least = te.const(-_BIAS * math.log(2), x.dtype)
    x = te.if_then_else(x < least, least, x)
    rounded = x * (1 / math.log(2)) + _ROUNDER
    remainder = (rounded - _ROUNDER) * -math.log(2) + x
    polynomial: Any = _SERIES[0]
    for term in _SERIES[1:]:
        polynomial = polynomial * remainder + term
    return polynomial * tir.reinterpret(
        "float32", tir.reinterpret("uint32", rounded) << _FRACTION_BITS
    )
