"""How generated code calls a Python function.

It fills an array of 64-bit words, and makes a request that is the position of a `PythonCall` in its
entry point's list. The result comes back in the first words. A value lies in the first bytes of as
many words as it needs, a string takes none, and a view takes its buffer's address, its own address,
its shape and its strides.
"""

from dataclasses import dataclass

from treadle.errors import Source
from treadle.ir.dtypes import DType

# CPU-only requests, of one word. ALLOCATE replaces a size by an address, and FREE takes an address.
ALLOCATE, FREE = -1, -2


@dataclass(frozen=True)
class ViewOperand:
    buffer: str
    dtype: DType
    rank: int
    writes: bool
    # Which argument of the kernel the buffer is. None for a temporary.
    argument: int | None


def word_count(operand: ViewOperand | DType | str) -> int:
    if isinstance(operand, ViewOperand):
        return 2 + 2 * operand.rank
    return -(-operand.bytes // 8) if isinstance(operand, DType) else 0


@dataclass(frozen=True)
class PythonCall:
    name: str
    source: Source
    # A plain `str` is a string literal.
    operands: tuple[ViewOperand | DType | str, ...]
    # None if the result is not used.
    result: DType | None
