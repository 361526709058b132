"""Emits x86's instructions that multiply pairs of 16-bit values and add the products."""

from llvmlite import ir

from treadle.arith.linear import Linear
from treadle.codegen.llvm.builder import I16, I32, Builder, Value, constant, vector_of
from treadle.ir.dtypes import DType
from treadle.ir.expr import ONE, Cast, Expr, IntImm, Load, Ramp
from treadle.target.cpu import Processor

# By the lanes of the result: the instruction, and the feature that has it. With VNNI, LLVM fuses
# the addition that follows into vpdpwssd.
_INTEGER = {
    16: ("avx512.pmaddw.d.512", "avx512bw"),
    8: ("avx2.pmadd.wd", "avx2"),
    4: ("sse2.pmadd.wd", "sse2"),
}
_BFLOAT16 = {lanes: (f"avx512bf16.dpbf16ps.{32 * lanes}", "avx512bf16") for lanes in (16, 8, 4)}


class _BFloatType(ir.Type):  # type: ignore[misc]
    """llvmlite has no class for LLVM's `bfloat`."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloatType)

    def __hash__(self) -> int:
        return hash(_BFloatType)


def instruction_for(dtype: DType, processor: Processor) -> tuple[str, int] | None:
    """The widest that fits a result of `dtype`, with its lanes."""
    for lanes, (name, feature) in (_BFLOAT16 if dtype.is_float else _INTEGER).items():
        if dtype.lanes % lanes == 0 and feature in processor.features:
            return f"llvm.x86.{name}", lanes
    return None


def dot(b: Builder, instruction: tuple[str, int], x: Value, y: Value, total: Value | None) -> Value:
    """The instruction for bfloat16 adds to a `total`, and the one for integers takes none."""
    (name, lanes), parts = instruction, []
    halves = ir.VectorType(I16 if total is None else _BFloatType(), 2 * lanes)
    for first in range(0, x.type.count, lanes):
        own = range(first, first + lanes)
        words = [b.bitcast(b.shuffle(each, own), halves) for each in (x, y)]
        start = [] if total is None else [b.shuffle(total, own)]
        parts.append(
            b.external(name, start[0].type if start else vector_of(I32, lanes), *start, *words)
        )
    while len(parts) > 1:
        count = 2 * parts[0].type.count
        both = constant(vector_of(I32, count), list(range(count)))
        parts = [b.shuffle_vector(*parts[at : at + 2], both) for at in range(0, len(parts), 2)]
    return parts[0]


def interleaved(even: Expr, odd: Expr) -> Expr | None:
    """One vector with the lanes of both in turn, if they are adjacent elements in memory."""
    lanes = 2 * even.dtype.lanes
    match even, odd:
        case Cast(a), Cast(b) if (inner := interleaved(a, b)) is not None:
            return Cast(even.dtype.with_lanes(lanes), inner)
        case (
            Load(source, (Ramp(first, IntImm(value=2)),), speculative=False),
            Load(other, (Ramp(second, IntImm(value=2)),), speculative=False),
        ) if source is other and (Linear.of(second) - Linear.of(first)).expr() is ONE:
            return Load(source, [Ramp(first, ONE, lanes)])
    return None
