"""The names that a saved module gives to our classes, their fields and their members.

They are the file format, so none may change. After renaming a field or a member, write it here as
`saved=ours`. A new field needs a default, and no default may change.
"""

from typing import Any, NamedTuple

from treadle.codegen.llvm.entry import EntryPoint
from treadle.codegen.python_calls import PythonCall, ViewOperand
from treadle.codegen.signature import Failure, Fault, Parameter
from treadle.errors import Source
from treadle.ir import expr, stmt
from treadle.ir.calls import Builtin, Callee, Extern, Pointer, Text
from treadle.ir.kernel import DeviceKernel, Fragments, Layout, Role
from treadle.ir.memory import Buffer, Scope, Sharing, Thread


class SavedKind(NamedTuple):
    cls: Any
    # From each saved name to that of the field or the member.
    names: dict[str, str]


def saved_as(cls: type, names: str) -> SavedKind:
    pairs = (each.partition("=") for each in names.split())
    return SavedKind(cls, {saved: ours or saved for saved, _, ours in pairs})


_BUFFER = (
    "name shape dtype source scope strides double_buffered has_fixed_writers rows_may_be_overrun"
)
KINDS = {
    "EntryPoint": saved_as(
        EntryPoint, "name symbol parameters is_parallel python_calls defers_checks"
    ),
    "Parameter": saved_as(
        Parameter, "name dtype shape is_output rank sizes is_overwritten is_read_first unit_stride"
    ),
    "Failure": saved_as(Failure, "fault subject argument dimension source parts hint"),
    "PythonCall": saved_as(PythonCall, "name source operands result"),
    "ViewOperand": saved_as(ViewOperand, "buffer dtype rank writes argument"),
    "Source": saved_as(Source, "file line"),
    "DeviceKernel": saved_as(
        DeviceKernel,
        "name stage source buffers written scalars indices grid block shared dynamic_offsets "
        "shared_bytes body shared_alignment",
    ),
    "Buffer": saved_as(Buffer, _BUFFER),
    "Fragments": saved_as(Fragments, f"{_BUFFER} role mnk layout"),
    "Scope": saved_as(Scope, "name sharing"),
    "Store": saved_as(stmt.Store, "buffer indices value"),
    "For": saved_as(stmt.For, "var extent body kind thread source"),
    "If": saved_as(stmt.If, "condition body otherwise"),
    "While": saved_as(stmt.While, "condition body"),
    "Evaluate": saved_as(stmt.Evaluate, "value"),
    "Let": saved_as(stmt.Let, "var value body"),
    "Block": saved_as(stmt.Block, "stmts buffers"),
    "Barrier": saved_as(stmt.Barrier, ""),
    # An expression's fields are in the order in which its constructor takes them.
    "IntImm": saved_as(expr.IntImm, "dtype value"),
    "FloatImm": saved_as(expr.FloatImm, "dtype value"),
    "Var": saved_as(expr.Var, "name dtype source"),
    "SizeVar": saved_as(expr.SizeVar, "name dtype source"),
    "Cast": saved_as(expr.Cast, "dtype value"),
    "Binary": saved_as(expr.Binary, "op a b"),
    "Select": saved_as(expr.Select, "condition true_value false_value"),
    "Call": saved_as(expr.Call, "dtype name operands"),
    "Load": saved_as(expr.Load, "source indices speculative"),
    "Broadcast": saved_as(expr.Broadcast, "value lanes=dtype.lanes"),
    "Ramp": saved_as(expr.Ramp, "base stride lanes=dtype.lanes"),
    "Shuffle": saved_as(expr.Shuffle, "value lane"),
    "Text": saved_as(Text, "value"),
    "Pointer": saved_as(Pointer, "element reads writes"),
    "Extern": saved_as(Extern, "dtype callee name operands source identity"),
    "Fault": saved_as(
        Fault, "RANK SIZE SIZE_OVERFLOW NEGATIVE_SIZE ALLOCATION LAUNCH PYTHON CHECK REQUIREMENT"
    ),
    "Builtin": saved_as(
        Builtin, "ATOMIC_ADD ATOMIC_MIN ATOMIC_MAX FILL_FRAGMENT LOAD_MATRIX STORE_MATRIX MMA"
    ),
    "Callee": saved_as(Callee, "C LLVM PYTHON BUILTIN"),
    "Role": saved_as(Role, "A B ACCUMULATOR"),
    "Layout": saved_as(Layout, "ROWS COLUMNS"),
    "Sharing": saved_as(Sharing, "THREAD WARP BLOCK GRID"),
    "Thread": saved_as(Thread, "BLOCK_X BLOCK_Y BLOCK_Z THREAD_X THREAD_Y THREAD_Z VIRTUAL"),
    "LoopKind": saved_as(stmt.LoopKind, "SERIAL PARALLEL VECTORIZED UNROLLED BOUND"),
    "Op": saved_as(
        expr.Op,
        "ADD SUB MUL DIV FLOORDIV FLOORMOD TRUNCDIV TRUNCMOD MIN MAX AND OR XOR SHL SHR "
        "LT LE GT GE EQ NE",
    ),
}
