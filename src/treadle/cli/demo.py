"""`treadle demo`: a formula and two products, checked, and timed beside SciPy and NumPy."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

import treadle
from treadle import te
from treadle.cli import demo_formula
from treadle.cli.matrix_market import allocation_limit, display_name, read_matrix
from treadle.errors import TreadleError

FULL_WIDTH = 128
PRIME_SIZE = 1009

_SEED = 0
# The width shrinks to keep the dense operand and the result within this many values together.
_DENSE_VALUES = 1 << 25
# Well inside float32's range, so that products neither overflow nor turn subnormal.
_FLOAT32_MAGNITUDES = 1e-30, 1e30
_PAUSE_SECONDS = 0.2
_TIMING_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Product:
    """A scheduled `left @ right`, with the arrays that its kernel reads."""

    name: str
    library: str
    left: csr_array[Any] | NDArray[Any]
    right: NDArray[Any]
    terms: NDArray[Any] | int  # How many are summed for each element of the result.
    schedule: Any
    arguments: list[Any]
    inputs: list[NDArray[Any]]


@dataclass(frozen=True, slots=True)
class Timing:
    """Seconds to build a kernel, to run it, and to make the library's call."""

    build: float
    kernel: float
    library: float


def run(path: str | None) -> None:
    """Run the demo on a Matrix Market file, or on a generated matrix."""
    name = "generated matrix" if path is None else display_name(path)
    matrix = generate_matrix() if path is None else read_matrix(path)
    rows, columns = matrix.shape
    if (rows + columns) * np.dtype(np.float64).itemsize > allocation_limit():
        raise TreadleError(
            f"{name}: the product of a {rows:,} x {columns:,} matrix with even one dense column "
            "is too large for this machine's memory"
        )
    width, dtype = choose_width(rows, columns), choose_dtype(matrix.data)

    demo_formula.run(_best_seconds)
    entries = "1 entry" if matrix.nnz == 1 else f"{matrix.nnz:,} entries"
    print(f"{name}: {rows:,} x {columns:,}, {entries}")
    if width != FULL_WIDTH:
        print(f"The width is {width} instead of {FULL_WIDTH}, to save memory.")
    if dtype != np.float32:
        print(f"Using {dtype}: some values are too large or too small for float32, or not finite.")
    print(flush=True)

    products = [sparse_product(matrix.astype(dtype), width), dense_product(PRIME_SIZE)]
    print(format_table([(product, measure(product)) for product in products]))
    print("\nBoth results match the libraries' to within rounding, element by element.")


def generate_matrix(size: int = 20_000) -> csr_array[np.float64]:
    """A matrix like a citation graph's: most rows are short or empty, and a few are very long."""
    random = np.random.default_rng(_SEED)
    lengths = np.minimum(4 * random.pareto(1.5, size), size).astype(np.int32)
    rows = np.repeat(np.arange(size, dtype=np.int32), lengths)
    columns = random.integers(size, size=rows.size, dtype=np.int32)
    return csr_array((random.standard_normal(rows.size), (rows, columns)), shape=(size, size))


def choose_width(rows: int, columns: int) -> int:
    """The dense operand's width: the full one, unless the matrix has very many rows or columns."""
    width = FULL_WIDTH
    while width > 1 and (rows + columns) * width > _DENSE_VALUES:
        width //= 2
    return width


def choose_dtype(values: NDArray[np.float64]) -> np.dtype[np.floating[Any]]:
    """float32, unless it cannot hold the values."""
    least, greatest = _FLOAT32_MAGNITUDES
    magnitudes = np.abs(values[values != 0])
    fits = ((least <= magnitudes) & (magnitudes <= greatest)).all()
    return np.dtype(np.float32) if fits else np.dtype(np.float64)


def sparse_product(matrix: csr_array[Any], width: int) -> Product:
    """CSR times dense, with blocks of rows on threads and each row's sums in vectors."""
    rows, columns = matrix.shape
    dtype = matrix.dtype.name
    offsets = te.placeholder((rows + 1,), matrix.indptr.dtype.name, name="offsets")
    indices = te.placeholder((matrix.nnz,), matrix.indices.dtype.name, name="indices")
    values = te.placeholder((matrix.nnz,), dtype, name="values")
    dense = te.placeholder((columns, width), dtype, name="dense")

    def row_sum(i: Any, j: Any) -> Any:
        k = te.reduce_axis((0, offsets[i + 1] - offsets[i]), name="k")
        entry = offsets[i] + k
        return te.sum(values[entry] * dense[indices[entry], j], axis=k)

    result = te.compute((rows, width), row_sum, name="result")

    schedule = te.create_schedule(result.op)
    stage = schedule[result]
    block, row = stage.split(result.op.axis[0], factor=64)
    strip, lane = stage.split(result.op.axis[1], factor=min(width, 64))
    stage.reorder(block, row, strip, result.op.reduce_axis[0], lane)
    stage.parallel(block)
    stage.vectorize(lane)

    lengths = np.diff(matrix.indptr)
    # Scaled so that no sum overflows, which would make the answer depend on the order of terms.
    operand = _operand((columns, width), dtype, largest=0.5 / int(lengths.max(initial=1)))
    return Product(
        name=f"sparse x dense, width {width}, {dtype}",
        library="SciPy",
        left=matrix,
        right=operand,
        terms=lengths[:, np.newaxis],
        schedule=schedule,
        arguments=[offsets, indices, values, dense, result],
        inputs=[matrix.indptr, matrix.indices, matrix.data, operand],
    )


def dense_schedule(size: Any) -> tuple[te.Schedule, list[te.Tensor]]:
    """Dense times dense, in 6 x 16 register tiles that share a packed panel of the right side."""
    left = te.placeholder((size, size), "float32", name="left")
    right = te.placeholder((size, size), "float32", name="right")
    k = te.reduce_axis((0, size), name="k")
    result = te.compute(
        (size, size), lambda i, j: te.sum(left[i, k] * right[k, j], axis=k), name="result"
    )

    schedule = te.create_schedule(result.op)
    sums = schedule.cache_write(result, "local")
    packed = schedule.cache_read(right, "global", [sums])

    stage = schedule[result]
    tile, panel, row, lane = stage.tile(result.op.axis[0], result.op.axis[1], 6, 16)
    stage.reorder(panel, tile, row, lane)
    stage.parallel(panel)
    stage.unroll(row)
    stage.vectorize(lane)

    registers = schedule[sums]
    registers.compute_at(stage, tile)
    row, lane = registers.op.axis
    registers.reorder(k, row, lane)
    registers.unroll(row)
    registers.vectorize(lane)

    packing = schedule[packed]
    packing.compute_at(stage, panel)
    packing.vectorize(packing.op.axis[1])
    return schedule, [left, right, result]


def dense_product(size: int) -> Product:
    schedule, arguments = dense_schedule(size)
    left_operand, right_operand = _operand((2, size, size), "float32", largest=1.0)
    return Product(
        name=f"dense x dense, size {size}, float32",
        library="NumPy",
        left=left_operand,
        right=right_operand,
        terms=size,
        schedule=schedule,
        arguments=arguments,
        inputs=[left_operand, right_operand],
    )


def _operand(shape: tuple[int, ...], dtype: str, largest: float) -> NDArray[Any]:
    """Random values of both signs, none near zero, so that a lost term shows."""
    values = np.random.default_rng(_SEED).uniform(-largest / 2, largest / 2, shape)
    values += np.copysign(largest / 2, values)
    return values.astype(dtype)


def measure(product: Product) -> Timing:
    """Build the kernel, check its result, then time it and the library."""
    start = time.perf_counter()
    kernel = treadle.build(product.schedule, product.arguments, "llvm")
    build_seconds = time.perf_counter() - start

    expected, tolerance = reference(product)
    # Wrong at every element, so that one the kernel leaves unwritten fails the check.
    poison = np.where(np.isnan(expected), 0, np.nan).astype(product.right.dtype)
    arrays = [treadle.nd.array(array) for array in (*product.inputs, poison)]
    kernel(*arrays)
    check(product, arrays[-1].numpy(), expected, tolerance)

    return Timing(
        build=build_seconds,
        kernel=_best_seconds(lambda: kernel(*arrays)),
        library=_best_seconds(lambda: product.left @ product.right),
    )


def reference(product: Product) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The library's result in float64, and how far rounding can take each element from it.

    A sum of n products, in any order, is off by at most ((1 + u)^n - 1) |left| @ |right| for a unit
    roundoff u, plus what underflow loses. The kernel and the reference each have such an error.
    """
    left, right = product.left.astype(np.float64), product.right.astype(np.float64)
    precision = np.finfo(product.right.dtype)
    roundoff = (float(precision.eps) + float(np.finfo(np.float64).eps)) / 2
    roundings = product.terms + 1.0  # The extra one covers this bound's own rounding.
    tolerance = np.expm1(roundings * roundoff) * (abs(left) @ abs(right))
    tolerance += product.terms * float(precision.smallest_subnormal)
    return left @ right, tolerance


def check(
    product: Product,
    actual: NDArray[Any],
    expected: NDArray[np.float64],
    tolerance: NDArray[np.float64],
) -> None:
    """Raise unless finite elements are within tolerance, and the others are the same."""
    with np.errstate(invalid="ignore", over="ignore"):
        close = np.isfinite(expected) & (np.abs(actual - expected) <= tolerance)
    wrong = ~(close | (actual == expected) | (np.isnan(actual) & np.isnan(expected)))
    if wrong.any():
        i, j = np.unravel_index(wrong.argmax(), wrong.shape)
        raise TreadleError(
            f"{product.name}: {wrong.sum():,} of {wrong.size:,} elements differ from "
            f"{product.library}'s; [{i}, {j}] is {actual[i, j]:.9g} instead of "
            f"{expected[i, j]:.9g}. This is a bug in Treadle. Please report it."
        )


def _best_seconds(call: Callable[[], object]) -> float:
    time.sleep(_PAUSE_SECONDS)  # The threads of the previous call spin before they sleep.
    deadline = time.perf_counter() + _TIMING_SECONDS
    times: list[float] = []
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def format_table(results: Sequence[tuple[Product, Timing]]) -> str:
    """One aligned line for each product, under a heading."""
    lines = [("product", "build ms", "Treadle ms", "library ms", "library", "speed-up")]
    lines += [
        (
            product.name,
            f"{timing.build * 1e3:.0f}",
            f"{timing.kernel * 1e3:.3f}",
            f"{timing.library * 1e3:.3f}",
            product.library,
            f"{timing.library / timing.kernel:.2f}x",
        )
        for product, timing in results
    ]
    name_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)])
        for name, *cells in lines
    )
