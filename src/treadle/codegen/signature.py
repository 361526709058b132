"""How a compiled function is called, and how it reports a failure."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from treadle.codegen.size_formulas import array_shape, size_formulas
from treadle.errors import ArgumentError, Source
from treadle.ir.dtypes import INDEX, DType, Kind
from treadle.ir.expr import Cast, Var
from treadle.ir.memory import Buffer, StridedArgument
from treadle.ir.printer import format_shape
from treadle.ir.stmt import Complaint, Function, Let
from treadle.ir.walk import all_expressions, declared_buffers, statements


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: DType
    # As the user declared it. None for a scalar.
    shape: str | None
    is_output: bool
    # Its dimensions, and one more for the lanes of a vector dtype.
    rank: int = 0
    # Its dimensions, as `size_formulas.py` writes them.
    sizes: tuple[str, ...] = ()
    # For an output: whether it is known to be written in full, or known to be read before it is
    # written. For hand-written code, neither may be known. Neither affects how it is called.
    is_overwritten: bool = field(default=False, compare=False, repr=False)
    is_read_first: bool = field(default=False, compare=False, repr=False)
    # None if it must be compact. Otherwise its strides are read at the call, and this is the
    # dimension whose stride must be 1, or -1.
    unit_stride: int | None = None


class Fault(Enum):
    RANK = auto()
    # A dimension has another size than the one in the failure's detail.
    SIZE = auto()
    # A dimension is too large for the variable that it gives a value to.
    SIZE_OVERFLOW = auto()
    NEGATIVE_SIZE = auto()
    # A temporary cannot be allocated. The detail is its size in bytes.
    ALLOCATION = auto()
    # The device did not start a kernel. The detail is the device's own status.
    LAUNCH = auto()
    # A Python function has raised, and the runtime holds the exception.
    PYTHON = auto()
    # A run-time check has stopped ahead of a bad access.
    CHECK = auto()
    # The arguments have sizes at which the verifier found a fault.
    REQUIREMENT = auto()


@dataclass(frozen=True)
class Failure:
    """One way for a call to fail. The function returns its position in a list of them, plus one."""

    fault: Fault
    subject: str = ""
    argument: int = 0
    dimension: int = 0
    source: Source | None = None
    # For CHECK and REQUIREMENT: the message is these, with a value between each two. The values
    # are the words of the detail from FIRST_VALUE on.
    parts: tuple[str, ...] = ()
    hint: str = ""

    def message(self, values: Sequence[int]) -> str:
        pairs = zip(values, self.parts[1:], strict=False)
        return self.parts[0] + "".join(f"{value}{part}" for value, part in pairs)

    @staticmethod
    def of(complaint: Complaint) -> "Failure":
        fault = Fault.REQUIREMENT if complaint.is_about_sizes else Fault.CHECK
        return Failure(fault, source=complaint.source, parts=complaint.parts, hint=complaint.hint)


def type_code(dtype: DType) -> int:
    """DLPack's number for the kind of a dtype."""
    codes = {Kind.INT: 0, Kind.UINT: 1, Kind.FLOAT: 2, Kind.BOOL: 6}
    return 4 if dtype.scalar == "bfloat16" else codes[dtype.kind]


def parameters(function: Function) -> list[Parameter]:
    found = []
    for each, sizes in zip(function.params, size_formulas(function), strict=True):
        shape = None if isinstance(each, Var) else format_shape(array_shape(each))
        is_output = isinstance(each, Buffer) and each in function.outputs
        unit = each.unit_stride if isinstance(each, StridedArgument) else None
        details = shape, is_output, len(sizes), sizes
        found.append(Parameter(each.name, each.dtype, *details, unit_stride=unit))
    return found


def size_sources(function: Function) -> dict[Var, tuple[int, int]]:
    """The argument and the dimension that each symbolic size is read from."""
    scalars = {each for each in function.params if isinstance(each, Var)}
    sources: dict[Var, tuple[int, int]] = {}
    buffers = [(at, each) for at, each in enumerate(function.params) if isinstance(each, Buffer)]
    for argument, buffer in buffers:
        for dimension, size in enumerate(buffer.shape):
            if isinstance(size, Cast) and isinstance(size.value, Var) and size.value not in scalars:
                sources.setdefault(size.value, (argument, dimension))

    stmts, declared = statements(function.body), declared_buffers(function.body)
    sizes = [size for buffer in [*dict(buffers).values(), *declared] for size in buffer.shape]
    used = {var for expr in [*sizes, *all_expressions(function.body)] for var in expr.variables}
    known = {*scalars, *sources, *(each.var for each in stmts if isinstance(each, Let))}
    strides = [e for _, b in buffers if isinstance(b, StridedArgument) for e in b.strides]
    known.update(var for stride in strides for var in stride.variables)
    if unknown := [var for var in used - known if var.dtype is not INDEX]:
        var = min(unknown, key=lambda var: var.serial)
        raise ArgumentError(
            f"{function.name} needs the value of {var.name} (declared at {var.source}), which is "
            "neither an argument nor exactly a dimension of one",
            hint=f"add {var.name} to the list of arguments",
        )
    return sources
