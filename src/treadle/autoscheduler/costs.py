"""The cost model's figures, in cycles of one core. They are typical of recent x86 cores."""

from collections.abc import Iterable
from dataclasses import dataclass

from treadle.ir.dtypes import INDEX, DType
from treadle.ir.expr import Binary, Call, Cast, Expr, IntImm, Load, Op, Select
from treadle.ir.pairs import DOT, PAIR
from treadle.ir.walk import post_order
from treadle.target.cpu import CACHE_LINE

# Vector operations, and loads, that start in each cycle.
ISSUE_WIDTH = LOAD_WIDTH = 2
# Of an addition or a fused multiply-add.
LATENCY = 4
# In load slots, for each lane of a gather or a scatter.
GATHERED_LANE = 2.5
# Handing a loop to the thread pool, and waiting for it.
LAUNCH_CYCLES = 12_000
# A byte of a temporary so large that the system must map and clear it at each call.
FRESH_BYTE = 0.5
# Entering a loop nest.
NEST_CYCLES = 12
# The target does not describe the first-level cache, which hardly varies.
L1_BYTES = 32 << 10

# In vector operations.
_CALLS = {
    **dict.fromkeys(("exp", "sigmoid", "rsqrt"), 18),
    **dict.fromkeys(("log", "log2", "log10", "tanh", "sin", "cos"), 28),
    **dict.fromkeys(("abs", "negative", "floor", "ceil", "trunc", "nearbyint"), 1),
    **dict.fromkeys(("isnan", "isinf", "isfinite", "round", "popcount"), 2),
    "erf": 36,
    "sqrt": 10,
    **dict.fromkeys(("reinterpret", PAIR), 0),
    DOT: 1,
}
_LIBRARY_CALL = 300
_DIVISIONS = Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV, Op.TRUNCMOD


def weight_of(node: Expr) -> float:
    match node:
        case Call(name):
            return _CALLS.get(name, _LIBRARY_CALL)
        case Binary(Op.DIV):
            return 8
        case Binary(op, _, divisor) if op in _DIVISIONS:
            return 5 if isinstance(divisor, IntImm) else 60
        case Binary(Op.MIN | Op.MAX) if node.dtype.is_float:
            return 2
        case Binary(Op.ADD | Op.SUB, a, b) if node.dtype.is_float and (
            is_product(a) or is_product(b)
        ):
            return 0
    return 1 if isinstance(node, Binary | Cast | Select) else 0


def is_product(node: Expr) -> bool:
    return isinstance(node, Binary) and node.op is Op.MUL


def values_in(roots: Iterable[Expr]) -> list[Expr]:
    """A formula's nodes that differ from element to element, without its address arithmetic."""
    nodes = post_order(
        roots, lambda e: () if isinstance(e, Load) or e.dtype is INDEX else e.operands
    )
    return [e for e in nodes if e.dtype is not INDEX and (e.variables or e.has_loads)]


def operation_count(roots: Iterable[Expr]) -> float:
    return sum(map(weight_of, values_in(roots)))


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int
    l2_bytes: int
    l3_bytes: int
    cores: int
    # The dtypes of the sums that it has dot-product instructions for.
    dot_dtypes: tuple[DType, ...] = ()

    def transfer(self, size: float, footprint: float, run: float | None = None) -> float:
        """The time to move `size` bytes of data that spans `footprint`, in runs of `run`."""
        if footprint <= L1_BYTES:
            return 0
        if footprint <= self.l2_bytes * 0.6:
            return size * 0.012
        # Other programs and the other arrays share the last cache.
        rate = 0.08 if footprint <= self.l3_bytes / 4 else 0.2
        # A hardware prefetcher takes a few lines to notice each run.
        return size * rate * (1 if run is None else 1 + 8 * CACHE_LINE / max(run, 1))

    def in_parallel(self, cycles: float, tasks: float) -> float:
        """The time for work in `tasks` equal parts. Cores never finish at quite the same time."""
        if tasks <= 1 or self.cores == 1:
            return cycles
        rounds = -(-tasks // self.cores) + 0.2
        return min(cycles, cycles * rounds / tasks + LAUNCH_CYCLES)
