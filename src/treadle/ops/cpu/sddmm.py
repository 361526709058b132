"""sddmm on the CPU: a dense product, sampled at the entries of a sparse matrix.

The result has an element for each entry, but the loops run over rows, since CSR maps a row to its
entries and not the reverse. So they are written out with the IR builder.
"""

from dataclasses import dataclass
from typing import Any

from treadle import te, tir
from treadle.errors import ArgumentError
from treadle.ops.problems import Choices, Program, Sparse, csr_placeholders
from treadle.ops.sizes import capacities_of
from treadle.target import Target

# A longer row is a loop over vectors.
_MOST_UNROLLED = 16


@dataclass(frozen=True)
class Plan:
    dtype: str
    index_dtype: str
    width: int
    # How many accumulators a dot product keeps.
    lanes: int
    is_parallel: bool

    def __post_init__(self) -> None:
        if self.lanes < 1 or self.lanes.bit_count() != 1:
            raise ArgumentError(f"lanes of sddmm must be a power of two, not {self.lanes}")


def plan(problem: Sparse, target: Target) -> Plan:
    lanes = 2 * capacities_of(target, problem.dtype).lanes
    return Plan(problem.dtype, problem.index_dtype, problem.width, lanes, problem.is_worth_threads)


def _dot(ib: Any, term: Any, plan: Plan) -> Any:
    """The sum of `term(feature)`: in vectors of accumulators, which are then folded in halves."""
    lanes, width = plan.lanes, plan.width
    sums = ib.allocate(plan.dtype, lanes, "totals", scope="local")
    whole, rest = divmod(width, lanes)
    with ib.for_range(0, lanes, "lane", kind="vectorize") as lane:
        sums[lane] = term(lane) if whole else te.const(0, plan.dtype)
    kind = "unroll" if whole <= _MOST_UNROLLED else "serial"
    with (
        ib.for_range(1, whole, "step", kind=kind) as vector,
        ib.for_range(0, lanes, "lane", kind="vectorize") as lane,
    ):
        sums[lane] += term(vector * lanes + lane)
    if rest:
        # The last vector overlaps the one before, or is masked if there is none.
        start = max(width - lanes, 0)
        with ib.for_range(0, lanes, "lane", kind="vectorize") as lane:
            is_new = te.all(start + lane >= whole * lanes, start + lane < width)
            sums[lane] += te.if_then_else(is_new, term(start + lane), te.const(0, plan.dtype))
    while lanes > 1:
        lanes //= 2
        halves = ib.allocate(plan.dtype, lanes, "halves", scope="local")
        with ib.for_range(0, lanes, "lane", kind="vectorize") as lane:
            halves[lane] = sums[lane] + sums[lane + lanes]
        sums = halves
    return sums[0]


def choices(problem: Sparse, target: Target) -> Choices:
    lanes = capacities_of(target, problem.dtype).lanes
    return {"lanes": [lanes // 2, lanes, 2 * lanes, 4 * lanes], "is_parallel": [True, False]}


def program(plan: Plan) -> Program:
    rows, count, entries = (te.size_var(name, "int64") for name in ("rows", "count", "entries"))
    left = te.placeholder((rows, plan.width), plan.dtype, "left")
    right = te.placeholder((count, plan.width), plan.dtype, "right")
    inputs = [*csr_placeholders(plan, rows, entries), left, right]

    def code(ins: list[tir.Buffer], outs: list[tir.Buffer]) -> tir.Stmt:
        ib = tir.ir_builder.create()
        starts, columns, values, left, right, out = map(ib.buffer_ptr, (*ins, *outs))
        with (
            ib.for_range(0, rows, "row", kind="parallel" if plan.is_parallel else "serial") as row,
            ib.for_range(starts[row], starts[row + 1], "entry") as entry,
        ):
            total = _dot(ib, lambda at: left[row, at] * right[columns[entry], at], plan)
            out[entry] = values[entry] * total
        return ib.get()

    out = te.extern((entries,), inputs, code, name="out", dtype=plan.dtype)
    assert isinstance(out, te.Tensor)
    return Program(te.create_schedule(out.op), [*inputs, out])
