"""The fast path for the commonest sparse call: SciPy's CSR and NumPy, at sizes seen before.

A small product takes less time than checking its arguments in Python. So here the kernels check
them, and refuse a wrong dtype, shape or layout. A refused call takes the general path.
"""

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from treadle.frontend import arrays
from treadle.ops import patterns
from treadle.ops.kernels import Launch
from treadle.tune.dispatch import dispatch_token

_MOST_REMEMBERED = 4096


def _key(matrix: Any, dense: tuple[Any, ...]) -> tuple[Any, ...]:
    first, last = dense[0], dense[-1]
    sizes = matrix.shape, len(matrix.indptr), len(matrix.indices), first.shape, last.shape
    return type(matrix), type(first), type(last), sizes, dispatch_token()


class FastPath:
    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Any, ...]] = {}

    def add(
        self, matrix: Any, dense: tuple[Any, ...], launch: Launch, shape: arrays.Shape, dtype: Any
    ) -> None:
        """Remember a call on the general path that passed its operands to `launch` unchanged."""
        scipy: Any = sys.modules.get("scipy.sparse")
        if scipy is None or type(matrix) not in (scipy.csr_array, scipy.csr_matrix):
            return
        index = matrix.indptr.dtype
        if any(type(each) is not np.ndarray for each in dense) or index not in ("i4", "i8"):
            return
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        indices = len(matrix.indices) + matrix.shape[0]
        check, last = patterns.checker(index, matrix.shape[1], indices)
        self._known[_key(matrix, dense)] = check.attempt, last, launch.attempt, shape, dtype

    def take(self, matrix: Any, dense: tuple[Any, ...], out: Any) -> Any:
        """The result's array, or None if nothing was done."""
        try:
            check, last, multiply, shape, dtype = self._known[_key(matrix, dense)]
        except (AttributeError, KeyError, TypeError):
            return None
        starts, columns, verdict = matrix.indptr, matrix.indices, np.empty(1, last.dtype)
        if check(starts, columns, last, verdict) is not None or verdict.item() < 0:
            return None
        if starts[0] != 0 or starts[-1] != len(columns):
            return None
        result = arrays.host_empty(shape, dtype) if out is None else out
        return result if multiply(starts, columns, matrix.data, *dense, result) is None else None
