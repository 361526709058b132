"""topi's pooling."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from treadle import te
from treadle.compat.topi.convolutions import sliding
from treadle.compat.topi.utils import as_compute, image_axes, labelled
from treadle.oplib import pooling
from treadle.oplib.checks import check_choice, check_shape, check_tensor, integers

__all__ = [
    "adaptive_pool",
    "adaptive_pool1d",
    "adaptive_pool3d",
    "global_pool",
    "pool",
    "pool1d",
    "pool2d",
    "pool3d",
    "pool_grad",
]


def _pooling(rank: int) -> Callable[..., Any]:
    name = f"pool{rank}d"

    def dilated(
        data: Any,
        kernel: Sequence[Any],
        stride: Sequence[Any],
        dilation: Sequence[Any],
        padding: Sequence[Any],
        pool_type: str,
        ceil_mode: bool = False,
        layout: str = "NC" + "DHW"[-rank:],
        count_include_pad: bool = True,
    ) -> Any:
        check_choice(pool_type, f"pool_type of topi.nn.{name}", "max", "avg")
        axes = image_axes(f"nn.{name}", data, layout, rank)
        # Unlike PyTorch, TVM keeps a last window that starts in the padding.
        windows = {
            at: dataclasses.replace(e, overhang=e.stride - 1 if ceil_mode else 0)
            for at, e in zip(
                axes, sliding(name, rank, kernel, stride, padding, dilation), strict=True
            )
        }
        if pool_type == "max":
            total = result = pooling.max_pool(name, data, windows)
        else:
            result = pooling.avg_pool(name, data, windows, count_include_pad)
            total = labelled(result.op.input_tensors[0], "pool_sum")
        if (source := total.op.input_tensors[0]) is not data:
            as_compute(source, "pad_temp")
        return labelled(result, f"pool_{pool_type}")

    def pool(data: Any, kernel: Any, stride: Any, *rest: Any, **options: Any) -> Any:
        """The "max" or the "avg" of each window. `padding` has the widths before, then after."""
        first_text = next((at for at, e in enumerate(rest) if isinstance(e, str)), len(rest))
        # Before 0.8 no dilation came before the padding and the pool_type.
        if first_text + len(options.keys() & {"dilation", "padding"}) < 2:
            rest = 1, *rest
        return dilated(data, kernel, stride, *rest, **options)

    pool.__name__ = pool.__qualname__ = dilated.__qualname__ = name
    return pool


pool1d, pool2d, pool3d = map(_pooling, (1, 2, 3))
pool = pool2d


def pool_grad(
    grads: Any,
    data: Any,
    kernel: Sequence[Any],
    stride: Sequence[Any],
    padding: Sequence[Any],
    pool_type: str,
    ceil_mode: bool = False,
    *rest: Any,
    **options: Any,
) -> Any:
    """The gradient of `pool2d`. Equal maxima share theirs."""
    if rest and not isinstance(rest[0], str):  # The layout once came first, as it does in pool2d.
        options["count_include_pad"], rest = rest[0], rest[1:]
    pooled = pool2d(data, kernel, stride, 1, padding, pool_type, ceil_mode, *rest, **options)
    check_tensor(grads, "grads of topi.nn.pool_grad")
    check_shape(grads, "grads of topi.nn.pool_grad", pooled.shape)
    return te.gradient(pooled, data, grads)[0]


def _adaptive(rank: int) -> Callable[..., Any]:
    name = "adaptive_pool" + f"{rank}d" * (rank != 2)

    def adapt(
        data: Any, output_size: Any, pool_type: str, layout: str = "NC" + "DHW"[-rank:]
    ) -> Any:
        check_choice(pool_type, f"pool_type of topi.nn.{name}", "max", "avg")
        axes = image_axes(f"nn.{name}", data, layout, len({*"DHW"} & {*str(layout)}) or rank)
        sizes = integers(output_size, f"output_size of topi.nn.{name}", len(axes), 1)
        counts = dict(zip(axes, sizes, strict=True))
        result = pooling.adaptive_pool(name, data, counts, pool_type == "max")
        if pool_type == "max":
            return labelled(result, "adaptive_pool_max", "adaptive_pool_max")
        labelled(result.op.input_tensors[0], "adaptive_pool_sum", "adaptive_pool_sum")
        return labelled(result, "adaptive_pool_avg")

    adapt.__name__ = adapt.__qualname__ = name
    return adapt


adaptive_pool1d, adaptive_pool, adaptive_pool3d = map(_adaptive, (1, 2, 3))


def global_pool(data: Any, pool_type: str, layout: str = "NCHW") -> Any:
    return adaptive_pool(data, 1, pool_type, layout)
