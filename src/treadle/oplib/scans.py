"""Running sums and products, with NumPy's meaning."""

import operator
from typing import Any

from treadle import te
from treadle.ir.dtypes import as_dtype
from treadle.ir.ops import cast
from treadle.oplib.checks import axis_or_dim, check_tensor, dimension
from treadle.oplib.shapes import flatten
from treadle.oplib.stages import replaced, stage, summing, working
from treadle.tensor.operation import Tensor


def running(name: str, a: Tensor, axis: Any, dtype: object, is_exclusive: bool = False) -> Tensor:
    """`name` is "cumsum" or "cumprod". An exclusive one leaves out each element's own term."""
    check_tensor(a, f"a of {name}")
    source = flatten(a) if axis is None else a
    along, result = 0 if axis is None else dimension(a, axis, name), as_dtype(dtype)
    combine, identity = (operator.add, 0) if name == "cumsum" else (operator.mul, 1)
    wide, others = working(result), replaced(source.shape, along)
    # The first row is the identity, so the scan is never empty.
    state = te.placeholder([source.shape[along] + 1, *others], wide, f"{name}_state")
    init = stage(f"{name}_init", [1, *others], lambda *_: cast(identity, wide))

    def step(t: Any, *rest: Any) -> Any:
        term = cast(cast(source(*rest[:along], t - 1, *rest[along:]), result), wide)
        return combine(state(t - 1, *rest), term)

    rows = te.scan(init, stage(f"{name}_step", state.shape, step), state, name=f"{name}_scan")

    def element(*axes: Any) -> Any:
        return cast(rows(axes[along] + int(not is_exclusive), *replaced(axes, along)), result)

    return stage(name, source.shape, element, "injective")


def cumsum(a: Tensor, axis: Any = None, dtype: object = None, *, dim: Any = None) -> Tensor:
    """Integers and bools give 64 bits, unless `dtype` says otherwise."""
    check_tensor(a, "a of cumsum")
    return running("cumsum", a, axis_or_dim("cumsum", axis, dim), dtype or summing(a.dtype))


def cumprod(a: Tensor, axis: Any = None, dtype: object = None, *, dim: Any = None) -> Tensor:
    """Integers and bools give 64 bits, unless `dtype` says otherwise."""
    check_tensor(a, "a of cumprod")
    return running("cumprod", a, axis_or_dim("cumprod", axis, dim), dtype or summing(a.dtype))
