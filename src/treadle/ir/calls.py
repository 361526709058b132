"""IR nodes for external calls and their operands: pointers, array views and strings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from treadle.errors import Source
from treadle.ir.dtypes import HANDLE, DType
from treadle.ir.expr import Expr, Indexable, Load, Var


class Text(Expr):
    """A constant string."""

    __slots__ = ("value",)
    __match_args__ = ("value",)
    value: str

    def __new__(cls, value: str) -> Self:
        return cls._intern(HANDLE, (), value, value=value)


@dataclass(frozen=True, eq=False)
class Footprint:
    """The elements of one operand that a tensorized call reads or writes, from its pattern.

    For each point of `axes`, it touches the elements of `tensor` that `formula` loads.
    """

    tensor: Indexable
    # The pattern's free variables.
    variables: tuple[Var, ...]
    axes: tuple[tuple[Var, Expr], ...]
    formula: tuple[Expr, ...]
    # For each dimension of `tensor`, its stride along each dimension of the real buffer.
    steps: Sequence[Sequence[int]]
    reads: bool
    writes: bool
    takes_a_warp: bool


class Pointer(Expr):
    """The address of `element`, which is not loaded. The callee may access the whole buffer.

    A `footprint` narrows that to the elements really accessed. The other operands are then the
    indices at which the pattern's tensor starts, and the values of its variables.
    """

    __slots__ = ("element", "footprint", "reads", "writes")
    __match_args__ = ("element",)
    is_foreign = True
    element: Load
    reads: bool
    writes: bool
    footprint: Footprint | None

    def __new__(
        cls,
        element: Expr,
        reads: bool,
        writes: bool,
        footprint: Footprint | None = None,
        *placing: Expr,
    ) -> Self:
        assert isinstance(element, Load)
        fields = {"element": element, "reads": reads, "writes": writes, "footprint": footprint}
        return cls._intern(HANDLE, (element, *placing), (reads, writes, footprint), **fields)

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Pointer(operands[0], self.reads, self.writes, self.footprint, *operands[1:])


class View(Expr):
    """An array for a Python function. Its shape and strides are indices, and count elements."""

    __slots__ = ("pointer", "shape", "strides")
    __match_args__ = ("pointer", "shape", "strides")
    is_foreign = True
    pointer: Pointer
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]

    def __new__(cls, pointer: Expr, shape: Sequence[Expr], strides: Sequence[Expr]) -> Self:
        fields = {"pointer": pointer, "shape": tuple(shape), "strides": tuple(strides)}
        return cls._intern(HANDLE, (pointer, *shape, *strides), None, **fields)

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        rank = len(self.shape)
        return View(operands[0], operands[1 : rank + 1], operands[rank + 1 :])


class Callee(StrEnum):
    C = "call_extern"
    LLVM = "call_llvm_intrin"
    # A function given to `register_func`.
    PYTHON = "call_packed"
    # One of `Builtin`.
    BUILTIN = "call_intrin"


class Builtin(StrEnum):
    # (pointer, value). Gives the old value.
    ATOMIC_ADD = "atomic_add"
    # The same for a scatter on a GPU, in device memory. A NaN wins.
    ATOMIC_MIN = "atomic_min"
    ATOMIC_MAX = "atomic_max"
    # A fragment is a pointer to the first element of a wmma buffer, and an index counts whole
    # fragments from there. The 32 threads of a warp make each of these calls together.
    # (fragment, m, n, k, index, value)
    FILL_FRAGMENT = "fill_fragment"
    # (fragment, m, n, k, index, pointer, stride, "row_major" or "col_major")
    LOAD_MATRIX = "load_matrix_sync"
    STORE_MATRIX = "store_matrix_sync"
    # (fragment, index) for each of D, A, B and C, where D = A B + C.
    MMA = "mma_sync"


ATOMIC_CALLS = frozenset({Builtin.ATOMIC_ADD, Builtin.ATOMIC_MIN, Builtin.ATOMIC_MAX})
WARP_CALLS = frozenset(Builtin) - ATOMIC_CALLS


class Extern(Expr):
    """An external call. Calls with side effects are never merged into one node.

    In a lowered function, a call with side effects is the whole value of an `Evaluate` or a `Let`,
    unless it comes from the formula of a `te.compute`. Like a load, a call in an arm of a `Select`
    runs only if that arm is chosen.
    """

    __slots__ = ("callee", "identity", "name", "source")
    __match_args__ = ("callee", "name", "operands")
    is_foreign = True
    callee: Callee
    name: str
    source: Source
    # None for a pure call.
    identity: object

    def __new__(
        cls,
        dtype: DType,
        callee: Callee,
        name: str,
        operands: Sequence[Expr],
        source: Source,
        identity: object = None,
    ) -> Self:
        fields = {"callee": callee, "name": name, "source": source, "identity": identity}
        return cls._intern(dtype, tuple(operands), (callee, name, identity), **fields)

    @property
    def is_pure(self) -> bool:
        return self.identity is None

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Extern(self.dtype, self.callee, self.name, operands, self.source, self.identity)
