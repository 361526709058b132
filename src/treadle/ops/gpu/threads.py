"""Helpers for the GPU schedules: vector widths, splitting loops, and binding them to threads."""

from typing import Any

import numpy as np

from treadle import te

WARP = 32
_VECTOR_BYTES = 16


def lanes_of(dtype: str) -> int:
    """How many elements the widest load moves."""
    return _VECTOR_BYTES // np.dtype(dtype).itemsize


def sizes(names: str) -> list[Any]:
    return [te.size_var(name) for name in names.split()]


def bind(stage: te.Stage, **loops: Any) -> None:
    """Takes keywords such as `block_x` and `thread_y`."""
    for name, loop in loops.items():
        stage.bind(loop, te.thread_axis(name.replace("_", "Idx.")))


def split_into(stage: te.Stage, loop: Any, *extents: int) -> list[Any]:
    """Split a loop into an outer loop, and one inner loop for each extent."""
    loops = []
    for at in range(len(extents)):
        outer, loop = stage.split(loop, int(np.prod(extents[at:])))
        loops.append(outer)
    return [*loops, loop]
