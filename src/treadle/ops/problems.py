"""Problems: the sizes, dtype and options of one call of an operator.

Each problem lists its kernel's arguments. They are compact, and the same on every target.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle import te

ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "relu": lambda x: te.max(x, te.const(0, x.dtype)),
    "gelu": lambda x: x * 0.5 * (1 + te.erf(x * 0.5**0.5)),
    "silu": lambda x: x * te.sigmoid(x),
    "sigmoid": te.sigmoid,
    "tanh": te.tanh,
}

DTYPES = "float16", "bfloat16", "float32", "float64"


def wide_dtype(dtype: str) -> str:
    """The dtype that such operands are computed with."""
    return "float64" if dtype == "float64" else "float32"


# Two sums in one pass.
sums = te.comm_reducer(
    lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda *kinds: [te.const(0, e) for e in kinds], "sums"
)

# For each knob of `ops.tuning`, the values that a search may try.
Choices = dict[str, Iterable[Any]]


class Program(NamedTuple):
    """What `treadle.build`, `lower`, `verify` and `explain` take."""

    schedule: te.Schedule
    args: Sequence[Any]


@dataclass(frozen=True)
class Matmul:
    """a[batch or 1, rows, depth], b[batch or 1, depth, columns], bias[columns], out.

    An operand that is transposed has its last two dimensions swapped. With a `stack`, the operands
    have its dimensions in place of the batch, each as 1 where they are not among its `holders`.
    The sizes of the dimensions that neither holds then come before out, as scalars.
    """

    dtype: str
    batch: int
    rows: int
    depth: int
    columns: int
    a_is_batched: bool = False
    b_is_batched: bool = False
    a_is_transposed: bool = False
    b_is_transposed: bool = False
    has_bias: bool = False
    activation: str | None = None
    # For operands that are broadcast along a part of the batch: the batch's dimensions, and the
    # operands that have each one ("a", "b", "ab" or "").
    stack: tuple[int, ...] = ()
    holders: tuple[str, ...] = ()

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The holders of each dimension of the batch, whether or not there is a `stack`."""
        whole = "a" * self.a_is_batched + "b" * self.b_is_batched
        return self.holders or (whole,) * bool(whole)

    def leading_shape(self, operand: str) -> tuple[int, ...]:
        pairs = zip(self.stack or (self.batch,), self.dimensions or ("",), strict=True)
        return tuple(size if operand in each else 1 for size, each in pairs)

    @property
    def unheld_sizes(self) -> list[int]:
        return [size for size, each in zip(self.stack, self.holders, strict=True) if not each]

    @property
    def flop(self) -> int:
        return 2 * self.batch * self.rows * self.depth * self.columns


@dataclass(frozen=True)
class Conv2d:
    """x[batch, channels, height, width], weight[filters, channels, *window], bias[filters], out."""

    dtype: str
    batch: int
    channels: int
    height: int
    width: int
    filters: int
    window: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    has_bias: bool = False
    activation: str | None = None

    @property
    def output_size(self) -> tuple[int, int]:
        sides = self.height, self.width
        height, width = (
            (side + 2 * pad - dilation * (taps - 1) - 1) // stride + 1
            for side, taps, stride, pad, dilation in zip(
                sides, self.window, self.stride, self.padding, self.dilation, strict=True
            )
        )
        return height, width

    @property
    def flop(self) -> int:
        sizes = self.batch, self.channels, self.filters, *self.window, *self.output_size
        return 2 * math.prod(sizes)


@dataclass(frozen=True)
class Softmax:
    """x[rows, length], out. If `inner` is above one, both are [rows, length, inner]."""

    dtype: str
    rows: int
    length: int
    inner: int = 1

    @property
    def flop(self) -> int:
        return 5 * self.rows * self.length * self.inner


@dataclass(frozen=True)
class LayerNorm:
    """x[rows, length], weight[length], bias[length], eps (a scalar of the wide dtype), out."""

    dtype: str
    rows: int
    length: int
    has_weight: bool = False
    has_bias: bool = False

    @property
    def flop(self) -> int:
        return (6 + self.has_weight + self.has_bias) * self.rows * self.length


@dataclass(frozen=True)
class Sparse:
    """A CSR matrix: starts[rows + 1], columns[entries] and values[entries], then the others.

    For spmm those are x[count, width] and out[rows, width]. For sddmm they are left[rows, width],
    right[count, width] and out[entries].
    """

    dtype: str
    index_dtype: str
    rows: int
    count: int
    entries: int
    width: int

    @property
    def flop(self) -> int:
        return 2 * self.entries * self.width

    @property
    def is_worth_threads(self) -> bool:
        """Whether there is enough work to pay for waking the CPU's threads."""
        return (self.entries + self.rows) * self.width >= 1 << 15


def csr_placeholders(plan: Any, rows: Any, entries: Any) -> tuple[te.Tensor, te.Tensor, te.Tensor]:
    """The sizes are symbolic and only the width is compiled in, so one kernel fits any graph."""
    starts = te.placeholder((rows + 1,), plan.index_dtype, "starts")
    columns = te.placeholder((entries,), plan.index_dtype, "columns")
    return starts, columns, te.placeholder((entries,), plan.dtype, "values")
