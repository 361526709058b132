"""Checking the indices of a sparse matrix, and sorting its entries into rows."""

import functools
import operator
from typing import Any

import numpy as np

from treadle import te
from treadle.errors import ArgumentError
from treadle.ops.kernels import Launch, compiled
from treadle.ops.problems import Program
from treadle.target import Target

Indices = np.ndarray[Any, Any]
# The row starts, the columns, and each entry's stored position (None if the order is the same).
Pattern = tuple[Indices, Indices, Indices | None]

_INT32, _INT64 = np.dtype("int32"), np.dtype("int64")
_LANES, _PARALLEL_PARTS = 32, 16
# One thread reads fewer indices than this in the time that others take to join it.
_FEWEST_PARALLEL_INDICES = 1 << 16


def malformed(reason: str) -> ArgumentError:
    return ArgumentError(
        f"the sparse matrix is malformed: {reason}", hint="fix the code that built or changed it"
    )


def _check_program(plan: tuple[str, int]) -> Program:
    """The result is negative if the matrix is malformed. Each check sets a sign bit."""
    dtype, parts = plan
    marks, entries = te.size_var("marks", "int64"), te.size_var("entries", "int64")
    starts = te.placeholder((marks,), dtype, name="starts")
    columns = te.placeholder((entries,), dtype, name="columns")
    last = te.placeholder((), dtype, name="last")
    either = te.comm_reducer(lambda a, b: a | b, lambda kind: te.const(0, kind))

    def sweep(name: str, count: Any, fault: Any) -> list[Any]:
        """The whole vectors, which need no mask, and then one masked vector for each part."""
        vectors = count // (parts * _LANES)
        vector = te.reduce_axis((0, vectors), name="step")

        def whole(part: Any, lane: Any) -> Any:
            return either(fault((part * vectors + vector) * _LANES + lane), axis=vector)

        def rest(part: Any, lane: Any) -> Any:
            at = (parts * vectors + part) * _LANES + lane
            return te.if_then_else(at < count, fault(at), te.const(0, dtype))

        return [te.compute((parts, _LANES), f, name=f"{name}_{f.__name__}") for f in (whole, rest)]

    found = [
        *sweep("falls", marks - 1, lambda i: starts[i + 1] | (starts[i + 1] - starts[i])),
        *sweep("strays", entries, lambda i: columns[i] | (last() - columns[i])),
    ]
    lane, part = te.reduce_axis((0, _LANES), name="lane"), te.reduce_axis((0, parts), name="part")

    def any_fault(p: Any) -> Any:
        return either(functools.reduce(operator.or_, [each[p, lane] for each in found]), axis=lane)

    faults: Any = te.compute((parts,), any_fault, name="faults")
    verdict: Any = te.compute((1,), lambda _: either(faults[part], axis=part), name="verdict")

    s = te.create_schedule(verdict.op)
    for each in found:
        s[each].compute_at(s[faults], faults.op.axis[0])
        s[each].reorder(*each.op.reduce_axis, each.op.axis[1])
        s[each].vectorize(each.op.axis[1])
    if parts > 1:
        s[faults].parallel(faults.op.axis[0])
    return Program(s, [starts, columns, last, verdict])


def checker(dtype: np.dtype[Any], count: int, indices: int) -> tuple[Launch, Indices]:
    """The kernel that checks so many indices into `count` columns, and its argument `last`."""
    return _checker(dtype, count, indices >= _FEWEST_PARALLEL_INDICES)


@functools.lru_cache(maxsize=1024)
def _checker(dtype: np.dtype[Any], count: int, is_large: bool) -> tuple[Launch, Indices]:
    plan = dtype.name, _PARALLEL_PARTS if is_large else 1
    last = np.array(min(count - 1, np.iinfo(dtype).max), dtype)
    return compiled("check_indices", _check_program, plan, Target("llvm")), last


def _require_indices(*arrays: Any) -> None:
    for each in arrays:
        if not isinstance(each, np.ndarray) or each.ndim != 1 or each.dtype.kind not in "iu":
            raise malformed("its indices are not one-dimensional arrays of integers")


def _require_within(indices: Indices, count: int, name: str) -> None:
    if indices.size and (indices.min() < 0 or indices.max() >= count):
        at = np.flatnonzero((indices < 0) | (indices >= count))[0]
        raise malformed(f"entry {at} is in {name} {indices[at]}, and there are {count} {name}s")


def compressed(
    starts: Any, indices: Any, lines: int, count: int, names: tuple[str, str] = ("row", "column")
) -> Pattern:
    """The checked pattern of `lines` rows. Indices after the last row's are spare room."""
    try:
        dtype = starts.dtype
        is_plain = (dtype is _INT32 or dtype is _INT64) and indices.dtype is dtype
        is_plain = is_plain and starts.ndim == 1 == indices.ndim
    except AttributeError:
        is_plain = False
    if not is_plain:
        _require_indices(starts, indices)
        dtype = _INT32 if starts.dtype == indices.dtype == _INT32 else _INT64
        starts, indices = np.asarray(starts, dtype), np.asarray(indices, dtype)
    if len(starts) != lines + 1:
        raise malformed(f"{lines} {names[0]}s need {lines + 1} starts, and it has {len(starts)}")
    first, entries = starts.item(0), starts.item(lines)
    if first != 0:
        raise malformed(f"its first {names[0]} starts at {first}, not at 0")
    if entries != len(indices):
        if not 0 <= entries < len(indices):
            raise malformed(
                f"its last {names[0]} ends at {entries}, and it has {len(indices)} indices"
            )
        indices = indices[:entries]
    check, last = checker(dtype, count, entries + lines)
    verdict = np.empty(1, dtype)
    check.run(starts, indices, last, verdict)
    if verdict.item() < 0:
        _require_within(indices, count, names[1])
        at = np.argmax(starts[1:] < starts[:-1])
        raise malformed(f"{names[0]} {at} starts at {starts[at]}, and ends at {starts[at + 1]}")
    return starts, indices, None


def from_coordinates(rows: Any, columns: Any, shape: tuple[int, int]) -> Pattern:
    """Repeated entries stay apart, and those of a row keep their order."""
    from scipy.sparse import csc_array  # Slow to load, and a CSR matrix does not need it.

    _require_indices(rows, columns)
    if len(rows) != len(columns):
        raise malformed(f"it has {len(rows)} row indices, and {len(columns)} column indices")
    _require_within(rows, shape[0], "row")
    _require_within(columns, shape[1], "column")
    entries, dtype = len(rows), narrowest_index(len(rows), shape)
    # With a column for each entry, SciPy's transposition is a counting sort by row.
    parts: Any = columns.astype(dtype), rows.astype(dtype), np.arange(entries + 1, dtype=dtype)
    by_row = csc_array(parts, shape=(shape[0], entries)).tocsr()
    return by_row.indptr.astype(dtype, copy=False), by_row.data, by_row.indices


def from_blocks(
    starts: Any, indices: Any, shape: tuple[int, int], block: tuple[int, ...], by_column: bool
) -> Pattern:
    """For BSR and BSC, and for CSC as blocks of one entry."""
    if len(block) != 2 or 0 in block or shape[0] % block[0] or shape[1] % block[1]:
        raise malformed(f"blocks of {block} do not tile the shape {shape}")
    tall, wide = shape[0] // block[0], shape[1] // block[1]
    lines, count = (wide, tall) if by_column else (tall, wide)
    first, second = (f"{'' if block == (1, 1) else 'block '}{each}" for each in ("row", "column"))
    names = (second, first) if by_column else (first, second)
    starts, indices, _ = compressed(starts, indices, lines, count, names)
    major, minor = np.repeat(np.arange(lines), np.diff(starts)), indices.astype(_INT64)
    rows, columns = (minor, major) if by_column else (major, minor)
    down, across = np.indices(block).reshape(2, -1)
    rows, columns = rows[:, None] * block[0] + down, columns[:, None] * block[1] + across
    return from_coordinates(rows.ravel(), columns.ravel(), shape)


def narrowest_index(entries: int, shape: tuple[int, int]) -> np.dtype[Any]:
    return _INT32 if max(entries, *shape) < 2**31 - 1 else _INT64
