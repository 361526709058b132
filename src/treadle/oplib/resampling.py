"""Resizing images. Coordinates are exact fractions, so no rounding picks the wrong pixel."""

import functools
import math
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from treadle import te
from treadle.ir.dtypes import INT64, DType
from treadle.ir.ops import cast
from treadle.oplib.checks import check_choice, check_tensor, integers, listed, require
from treadle.oplib.stages import real, stage, working
from treadle.tensor.operation import Tensor
from treadle.tensor.whole import described

# From the sizes of the input and the output, to `Sampling`'s step, offset and denominator.
COORDINATES: dict[str, Callable[[Any, Any], tuple[Any, Any, Any]]] = {
    "asymmetric": lambda old, new: (old, 0, new),
    "align_corners": lambda old, new: (old - 1, 0, te.max(new - 1, 1)),
    "half_pixel": lambda old, new: (2 * old, old - new, 2 * new),
    "pytorch_half_pixel": lambda old, new: (2 * old, (old - new) * te.min(new - 1, 1), 2 * new),
    "tf_half_pixel_for_nn": lambda old, new: (2 * old, old, 2 * new),
}
# The whole number near a / b.
ROUNDINGS: dict[str, Callable[[Any, Any], Any]] = {
    "floor": lambda a, b: a // b,
    "ceil": lambda a, b: (a + b - 1) // b,
    "round_prefer_floor": lambda a, b: (2 * a + b - 1) // (2 * b),
    "round_prefer_ceil": lambda a, b: (2 * a + b) // (2 * b),
}
_MODES = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
# A scale factor is taken as the nearest fraction with a denominator up to this.
_FINEST = 2**20


class Sampling(NamedTuple):
    """Output i of `count` lies at (i * step + offset) / denominator in the input."""

    count: Any
    step: Any
    offset: Any
    denominator: Any


# From the index below a coordinate, the fraction beyond it and the size, to indices and weights.
Kernel = Callable[[Any, Any, Any], Sequence[tuple[Any, Any]]]


def linear_kernel(index: Any, fraction: Any, size: Any) -> list[tuple[Any, Any]]:
    return [(index, 1 - fraction), (index + 1, fraction)]


def cubic_kernel(a: float, excludes_outside: bool = False) -> Kernel:
    """Keys's cubic. Taps beyond the ends repeat the edge, or give their weight to the others."""

    def kernel(index: Any, t: Any, size: Any) -> list[tuple[Any, Any]]:
        near = [((a + 2) * e - (a + 3)) * e * e + 1 for e in (t, 1 - t)]
        far = [((a * e - 5 * a) * e + 8 * a) * e - 4 * a for e in (1 + t, 2 - t)]
        taps = [(index + at, e) for at, e in enumerate([far[0], *near, far[1]], -1)]
        if not excludes_outside:
            return taps
        taps = [(i, te.if_then_else((i >= 0) & (i < size), weight, 0)) for i, weight in taps]
        total = functools.reduce(operator.add, [weight for _, weight in taps])
        return [(i, weight / total) for i, weight in taps]

    return kernel


def _shape(name: str, x: Tensor, samplings: Mapping[int, Sampling]) -> list[Any]:
    for at, each in samplings.items():
        require(x.shape[at] > 0, f"input of {name} is empty along axis {at}: {described(x)}")
        require(each.count > 0, f"{name} would leave nothing along axis {at} of {described(x)}")
    return [samplings[at].count if at in samplings else n for at, n in enumerate(x.shape)]


def _clamped(x: Tensor, at: int, index: Any) -> Any:
    return te.min(te.max(index, 0), x.shape[at] - 1)


def nearest(name: str, x: Tensor, samplings: Mapping[int, Sampling], rounding: str) -> Tensor:
    def element(*axes: Any) -> Any:
        read = list(axes)
        for at, (_, step, offset, denominator) in samplings.items():
            read[at] = _clamped(x, at, ROUNDINGS[rounding](axes[at] * step + offset, denominator))
        return x(*read)

    return stage(name, _shape(name, x, samplings), element, "injective")


def interpolated(
    name: str, x: Tensor, samplings: Mapping[int, Sampling], kernel: Kernel, dtype: DType
) -> Tensor:
    wide = working(real(x.dtype))

    def blended(read: Sequence[Any], pending: Sequence[int]) -> Any:
        if not pending:
            return cast(x(*read), wide)
        at, (_, step, offset, denominator) = pending[0], samplings[pending[0]]
        rest = (cast(read[at], INT64) * step + offset) % denominator
        below = (read[at] * step + offset) // denominator
        terms = [
            weight * blended([*read[:at], _clamped(x, at, i), *read[at + 1 :]], pending[1:])
            for i, weight in kernel(below, cast(rest, wide) / cast(denominator, wide), x.shape[at])
        ]
        return functools.reduce(operator.add, terms)

    def element(*axes: Any) -> Any:
        value = blended(axes, list(samplings))
        if dtype.is_integer:
            # Rounding keeps a flat image flat, and a cubic may overshoot the dtype.
            least, most = dtype.limits
            value = te.round(value)
            clipped = te.if_then_else(
                value <= float(least), te.const(least, dtype), cast(value, dtype)
            )
            return te.if_then_else(value >= float(most), te.const(most, dtype), clipped)
        return cast(value, dtype)

    return stage(name, _shape(name, x, samplings), element, "injective")


def scale_factors(given: Any, what: str, count: int) -> list[Fraction]:
    factors = listed(given)
    require(
        len(factors) in (1, count)
        and all(isinstance(e, numbers.Real) and 0 < float(e) < math.inf for e in factors),
        f"{what} must be one positive number or {count}, not {given!r}",
    )
    return [Fraction(float(e)).limit_denominator(_FINEST) for e in factors] * (
        count // len(factors)
    )


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """Resize the dimensions after the batch and the channels, to `size` or by `scale_factor`."""
    check_tensor(input, "input of interpolate", 3, 5)
    check_choice(mode, "mode of interpolate", "nearest", "nearest-exact", *_MODES)
    old, rank = input.shape[2:], input.ndim - 2
    require(_MODES.get(mode, rank) == rank, f"the mode {mode!r} does not fit {described(input)}")
    require(mode in _MODES or align_corners is None, f"the mode {mode!r} takes no align_corners")
    require(
        (size is None) != (scale_factor is None), "interpolate takes either size or scale_factor"
    )
    if size is None:
        factors = scale_factors(scale_factor, "scale_factor of interpolate", rank)
        new = [n * e.numerator // e.denominator for n, e in zip(old, factors, strict=True)]
    else:
        new = integers(size, "size of interpolate", rank, 1)
    ratios: list[tuple[Any, Any]] = list(zip(old, new, strict=True))
    if size is None and not recompute_scale_factor and not align_corners:
        ratios = [(each.denominator, each.numerator) for each in factors]
    plain = {"nearest": "asymmetric", "nearest-exact": "tf_half_pixel_for_nn"}.get(
        mode, "half_pixel"
    )
    rule = COORDINATES["align_corners" if align_corners else plain]
    samplings = {2 + at: Sampling(n, *rule(*ratios[at])) for at, n in enumerate(new)}
    if mode not in _MODES:
        return nearest("interpolate", input, samplings, "floor")
    kernel = cubic_kernel(-0.75) if mode == "bicubic" else linear_kernel
    return interpolated("interpolate", input, samplings, kernel, input.dtype)
