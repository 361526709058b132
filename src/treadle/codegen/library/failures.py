"""Emits the code that turns an entry point's failure into a C status and a message."""

from collections.abc import Sequence

from treadle.codegen.library.abi import Status
from treadle.codegen.library.tensors import PARAMETER, TENSOR
from treadle.codegen.library.writer import Operand, Record, Unit, Writer, i32
from treadle.codegen.llvm.builder import I8, I32, I64, POINTER, Value, constant
from treadle.codegen.signature import Failure, Fault
from treadle.ir.stmt import FIRST_VALUE

# `text` is `values + 1` consecutive C strings. A value is printed between each two.
_ROW = Record(fault=I32, argument=I64, dimension=I64, text=POINTER, values=I64)


def _row(failure: Failure) -> list[Operand]:
    parts = [failure.subject]
    if failure.parts:
        parts = list(failure.parts)
        parts[-1] += f"; {failure.hint}" if failure.hint else ""
    elif failure.source is not None:
        parts = [f"{failure.subject} (declared at {failure.source})"]
    elif failure.fault is Fault.SIZE and failure.subject:
        parts = [f", since {failure.subject}"]
    text = "\0".join(part.replace("\0", " ") for part in parts)
    return [i32(failure.fault.value), failure.argument, failure.dimension, text, len(parts) - 1]


def define_explanation(unit: Unit, failures: Sequence[Failure]) -> Writer:
    """`status explain(entry_status, detail, parameters, packed, message)`."""
    b = unit.function("explain", I32, *[POINTER] * 4)
    number, detail, parameters, packed, message = b.args
    table = unit.table(_ROW, [_row(each) for each in failures])
    row = b.row(table, _ROW, b.sext(b.sub(number, i32(1)), I64))
    fault, argument, dimension, text, values = (b.get(row, _ROW, name) for name in _ROW.names)

    def is_a(kind: Fault) -> Value:
        return b.test(fault, "==", kind.value)

    # Only a driver's failure can have begun the message.
    has_begun = b.test(b.load(message, typ=I8), "!=", 0)
    b.fail_if(b.or_(has_begun, is_a(Fault.LAUNCH)), Status.DRIVER_ERROR, ", for ", text)
    with b.when(is_a(Fault.ALLOCATION)):
        size, status = b.word(detail, 0), Status.OUT_OF_MEMORY
        b.fail_if(b.test(size, "<", 0), status, "no machine has enough memory for ", text)
        b.fail(status, "cannot allocate ", size, " bytes for ", text)
    with b.when(b.or_(is_a(Fault.CHECK), is_a(Fault.REQUIREMENT))):
        b.say(text)
        cursor = b.holding(text)
        with b.counting(constant(I64, 0), values, "value") as at:
            part = b.load(cursor, typ=POINTER)
            part = b.element(part, I8, b.add(b.c("strlen", I64, part), constant(I64, 1)))
            b.say(b.word(b.element(detail, I64, FIRST_VALUE), at), part)
            b.store(part, cursor)
        b.ret(b.select(is_a(Fault.CHECK), i32(Status.CHECK_FAILED), i32(Status.WRONG_SHAPE)))

    declared = b.row(parameters, PARAMETER, argument)
    b.say(b.get(declared, PARAMETER, "label"))
    b.fail_if(is_a(Fault.NEGATIVE_SIZE), Status.WRONG_SHAPE, " is a size, so it cannot be negative")
    found = b.word(b.get(b.row(packed, TENSOR, argument), TENSOR, "shape"), dimension)
    too_large = " has the size ", found, ", which is too large for ", text
    b.fail_if(is_a(Fault.SIZE_OVERFLOW), Status.WRONG_SHAPE, *too_large)
    b.say(" must have the shape ", b.get(declared, PARAMETER, "shape"), ": dimension ", dimension)
    b.fail(Status.WRONG_SHAPE, " is ", found, ", and must be ", b.word(detail, 0), text)
    return b
