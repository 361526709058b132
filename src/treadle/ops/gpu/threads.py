"""What the GPU schedules share."""

from typing import Any

import numpy as np

from treadle import te

WARP = 32
_VECTOR_BYTES = 16


def lanes_of(dtype: str) -> int:
    """How many elements the widest load moves."""
    return _VECTOR_BYTES // np.dtype(dtype).itemsize


def ceil_pow2(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def pieces(whole: Any, piece: int) -> Any:
    return (whole + (piece - 1)) // piece


def sizes(names: str) -> list[Any]:
    return [te.size_var(name) for name in names.split()]


def bind(stage: te.Stage, **loops: Any) -> None:
    """Takes keywords such as `block_x` and `thread_y`."""
    for name, loop in loops.items():
        stage.bind(loop, te.thread_axis(name.replace("_", "Idx.")))


def cut(stage: te.Stage, loop: Any, *extents: int) -> list[Any]:
    """Split a loop into one for the rest, and inside that one of each extent."""
    loops = []
    for at in range(len(extents)):
        outer, loop = stage.split(loop, int(np.prod(extents[at:])))
        loops.append(outer)
    return [*loops, loop]
