"""The sliding windows of convolutions and pooling."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.oplib.checks import require
from treadle.oplib.padding import padded
from treadle.oplib.sizes import constant
from treadle.oplib.stages import is_constant
from treadle.tensor.operation import Tensor
from treadle.tensor.whole import described


@dataclass(frozen=True, eq=False)
class Window:
    """How a window moves along one dimension."""

    taps: Any
    stride: Any = 1
    dilation: Any = 1
    before: Any = 0
    after: Any = 0
    # How far the last window may reach past the padding.
    overhang: Any = 0

    @property
    def reach(self) -> Any:
        return self.taps if is_constant(self.dilation, 1) else (self.taps - 1) * self.dilation + 1

    def count(self, size: Any) -> Any:
        """The number of its positions along a dimension."""
        count = (size + (self.before + self.after + self.overhang - self.reach)) // self.stride + 1
        return count if (value := constant(count)) is None else value

    def index(self, position: Any, tap: Any) -> Any:
        """The index that a tap reads in the padded tensor."""
        return position * self.stride + tap * self.dilation


# The window along each dimension that has one.
Windows = Mapping[int, Window]


def window_counts(function: str, x: Tensor, windows: Windows) -> list[Any]:
    """The shape of `x`, with the number of windows in place of each size that has them."""
    shape: list[Any] = list(x.shape)
    for at, window in windows.items():
        require(window.taps > 0, f"the kernel of {function} is empty along axis {at}")
        shape[at] = window.count(shape[at])
        require(
            shape[at] > 0,
            f"the kernel of {function} spans {window.reach} elements, more than axis {at} of "
            f"{described(x)} has with its padding",
        )
    return shape


def with_margins(
    name: str, x: Tensor, windows: Windows, value: Any, always: bool = False
) -> Tensor:
    """`x`, padded so that every window lies within it."""
    widths = [(0, 0)] * x.ndim
    for at, window in windows.items():
        widths[at] = window.before, window.after + window.overhang
    is_needed = always or not all(is_constant(each, 0) for pair in widths for each in pair)
    return padded(x, widths, value, name) if is_needed else x
