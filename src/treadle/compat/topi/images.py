"""topi's upsampling, and `topi.image`."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

from treadle import te
from treadle.compat.topi.utils import as_compute, image_axes
from treadle.ir.dtypes import as_dtype
from treadle.ir.expr import FloatImm, IntImm
from treadle.oplib import resampling
from treadle.oplib.checks import check_choice, check_shape, integers

__all__ = ["resize", "resize1d", "resize2d", "resize3d"]

_METHODS = {
    "nearest_neighbor": "nearest_neighbor",
    **dict.fromkeys(("linear", "bilinear", "trilinear"), "linear"),
    **dict.fromkeys(("cubic", "bicubic", "tricubic"), "cubic"),
}


def method_named(given: Any) -> str:
    """Before 0.6 they were in capitals."""
    check_choice(str(given).lower(), "the method of resizing", *_METHODS)
    return _METHODS[given.lower()]


def coordinates_named(given: Any) -> str:
    """Before 0.7 there was only the flag `align_corners`."""
    mode = given if isinstance(given, str) else "align_corners" if given else "asymmetric"
    check_choice(mode, "coordinate_transformation_mode", *resampling.COORDINATES)
    return mode


def _resizing(rank: int) -> Callable[..., Any]:
    name = f"resize{rank}d"

    def resize(
        data: Any,
        roi: Any,
        size: Sequence[Any],
        layout: str = "NC" + "DHW"[-rank:],
        method: str = "linear",
        coordinate_transformation_mode: Any = "half_pixel",
        rounding_method: str = "",
        bicubic_alpha: float = -0.5,
        bicubic_exclude: int = 0,
        extrapolation_value: float = 0.0,
        out_dtype: object = None,
        output_shape: Any = None,
    ) -> Any:
        """`roi` and `extrapolation_value` belong to "tf_crop_and_resize", which is absent."""
        axes, kind = image_axes(f"image.{name}", data, layout, rank), method_named(method)
        mode, dtype = coordinates_named(coordinate_transformation_mode), out_dtype or data.dtype
        samplings = {
            at: resampling.Sampling(new, *resampling.COORDINATES[mode](data.shape[at], new))
            for at, new in zip(axes, integers(size, f"size of {name}", rank, 1), strict=True)
        }
        if kind == "nearest_neighbor":
            rounding = rounding_method or ("round" if mode == "align_corners" else "floor")
            rounding = "round_prefer_ceil" if rounding == "round" else rounding
            check_choice(rounding, f"rounding_method of {name}", *resampling.ROUNDINGS)
            source = data if as_dtype(dtype) is data.dtype else data.astype(dtype)
            result = resampling.nearest(name, source, samplings, rounding)
        else:
            cubic = resampling.cubic_kernel(float(bicubic_alpha), bool(bicubic_exclude))
            kernel = cubic if kind == "cubic" else resampling.linear_kernel
            result = resampling.interpolated(name, data, samplings, kernel, as_dtype(dtype))
        if output_shape is not None:
            check_shape(result, f"the result of {name}, given its output_shape,", output_shape)
        return as_compute(result, "resize")

    resize.__name__ = resize.__qualname__ = name
    return resize


resize1d, resize2d, resize3d = map(_resizing, (1, 2, 3))


def resize(
    data: Any,
    size: Sequence[Any],
    layout: str = "NCHW",
    method: str = "bilinear",
    coordinate_transformation_mode: Any = "half_pixel",
    out_dtype: object = None,
    output_shape: Any = None,
    *,
    align_corners: bool | None = None,
) -> Any:
    """`resize2d` before 0.8."""
    mode = coordinate_transformation_mode if align_corners is None else align_corners
    return resize2d(
        data, None, size, layout, method, mode, out_dtype=out_dtype, output_shape=output_shape
    )


def _scaled(function: str, data: Any, layout: str, scales: Sequence[Any], shape: Any) -> list[Any]:
    """The sizes of an image, scaled and rounded, or else those that `shape` has."""
    axes = image_axes(function, data, layout, len(scales))
    if shape is not None:
        return [shape[at] for at in axes]
    given = [each.value if isinstance(each, IntImm | FloatImm) else each for each in scales]
    if not all(isinstance(each, numbers.Real) for each in given):
        pairs = zip(axes, given, strict=True)
        return [te.round(data.shape[at] * each).astype("int32") for at, each in pairs]
    factors = resampling.scale_factors(given, f"the scales of topi.{function}", len(axes))
    return [
        (2 * data.shape[at] * each.numerator + each.denominator) // (2 * each.denominator)
        if each.denominator > 1
        else data.shape[at] * each.numerator
        for at, each in zip(axes, factors, strict=True)
    ]


def upsampling(
    data: Any,
    scale_h: Any = None,
    scale_w: Any = None,
    layout: str | None = None,
    method: str = "nearest_neighbor",
    align_corners: bool = False,
    output_shape: Any = None,
    *,
    scale: Any = None,
) -> Any:
    if isinstance(scale_w, str):  # Before 0.6: (data, scale, layout, method, align_corners).
        if not isinstance(method, str):
            align_corners, method = method, "nearest_neighbor"
        scale_w, layout, method = None, scale_w, layout or method
    scales = [scale_h if scale is None else scale] * 2 if scale_w is None else [scale_h, scale_w]
    size = _scaled("nn.upsampling", data, layout or "NCHW", scales, output_shape)
    return resize(data, size, layout or "NCHW", method, align_corners, None, output_shape)


def upsampling3d(
    data: Any,
    scale_d: Any,
    scale_h: Any,
    scale_w: Any,
    layout: str = "NCDHW",
    method: str = "nearest_neighbor",
    coordinate_transformation_mode: str = "half_pixel",
    output_shape: Any = None,
) -> Any:
    size = _scaled("nn.upsampling3d", data, layout, [scale_d, scale_h, scale_w], output_shape)
    options = layout, method, coordinate_transformation_mode
    return resize3d(data, None, size, *options, output_shape=output_shape)
