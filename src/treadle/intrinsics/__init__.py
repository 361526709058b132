"""Ready intrinsics for `stage.tensorize`."""

from treadle.intrinsics.cpu import fma_tile, int8_dot
from treadle.intrinsics.wmma import wmma_fill, wmma_load, wmma_multiply, wmma_store

__all__ = ["fma_tile", "int8_dot", "wmma_fill", "wmma_load", "wmma_multiply", "wmma_store"]
