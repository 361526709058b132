"""TVM's expression classes, such as `tir.Add`, as constructors and for `isinstance`."""

import functools
from typing import Any

import treadle.ir.expr as ir
from treadle import tir
from treadle.compat.calls import call_intrin
from treadle.compat.kinds import kind
from treadle.errors import ExpressionError
from treadle.ir.calls import Extern, Text
from treadle.ir.dtypes import Kind
from treadle.ir.expr import Expr, Op
from treadle.ir.ops import as_condition, as_operand, binary, invert
from treadle.tensor.buffers import DataVar, DeclaredBuffer
from treadle.tensor.reduction import Reduce
from treadle.tir.ir_builder import BufferPointer

__all__ = [
    "EQ",
    "GE",
    "GT",
    "LE",
    "LT",
    "NE",
    "Add",
    "And",
    "Broadcast",
    "BufferLoad",
    "Call",
    "Cast",
    "ConstExpr",
    "Div",
    "Expr",
    "ExprOp",
    "FloorDiv",
    "FloorMod",
    "Load",
    "Max",
    "Min",
    "Mod",
    "Mul",
    "Not",
    "Or",
    "ProducerLoad",
    "Ramp",
    "Reduce",
    "StringImm",
    "Sub",
    "UIntImm",
]

ExprOp = ir.Operand
ConstExpr = ir.IntImm | ir.FloatImm | Text
_EXTERN, _PURE_EXTERN = 0, 2


def _binary(name: str, *ops: Op, make: Any = None) -> Any:
    def holds(node: object) -> bool:
        return isinstance(node, ir.Binary) and node.op in ops

    return kind(name, make or functools.partial(binary, ops[0]), holds)


Add, Sub, Mul = _binary("Add", Op.ADD), _binary("Sub", Op.SUB), _binary("Mul", Op.MUL)
Div = _binary("Div", Op.DIV, Op.TRUNCDIV, make=tir.div)
Mod = _binary("Mod", Op.TRUNCMOD, make=tir.fmod)
FloorDiv, FloorMod = _binary("FloorDiv", Op.FLOORDIV), _binary("FloorMod", Op.FLOORMOD)
Min, Max = _binary("Min", Op.MIN), _binary("Max", Op.MAX)
And, Or = _binary("And", Op.AND), _binary("Or", Op.OR)
EQ, NE, LT, LE, GT, GE = (_binary(name, Op[name]) for name in ("EQ", "NE", "LT", "LE", "GT", "GE"))


def _is_negation(node: object) -> bool:
    return isinstance(node, ir.Binary) and node.op is Op.XOR and node.b is ir.TRUE


def _is_unsigned(node: object) -> bool:
    return isinstance(node, ir.IntImm) and node.dtype.kind in (Kind.UINT, Kind.BOOL)


def buffer_of(given: Any) -> DeclaredBuffer:
    """The buffer behind a pointer of the builder's, or behind a buffer's `data`."""
    buffer = given.buffer if isinstance(given, BufferPointer | DataVar) else given
    if not isinstance(buffer, DeclaredBuffer):
        raise ExpressionError(
            f"expected a buffer or its .data, not {given!r}", hint="make one with tir.decl_buffer"
        )
    return buffer


def _load(dtype: object, buffer_var: Any, index: Any) -> Expr:
    return buffer_of(buffer_var).vload(index, dtype)


def _call(dtype: object, op: str, args: Any, call_type: int | None = None, *_: Any) -> Expr:
    foreign = {_EXTERN: tir.call_extern, _PURE_EXTERN: tir.call_pure_extern}
    if call_type in foreign:
        return foreign[call_type](dtype, op, *args)
    return call_intrin(dtype, op, *(each.value if type(each) is Text else each for each in args))


Not = kind("Not", lambda a: invert(as_condition(a)), _is_negation)
Cast = kind("Cast", lambda dtype, value: as_operand(value).astype(dtype), ir.Cast)
Ramp = kind("Ramp", tir.Ramp, ir.Ramp)
Broadcast = kind("Broadcast", tir.Broadcast, ir.Broadcast)
UIntImm = kind("UIntImm", ir.IntImm, _is_unsigned)
StringImm = Text
Load = kind("Load", _load, ir.Load)
BufferLoad = kind("BufferLoad", lambda buffer, indices: buffer_of(buffer).vload(indices), ir.Load)
ProducerLoad = kind("ProducerLoad", lambda producer, indices: producer(*indices), ir.Load)
Call = kind(
    "Call",
    _call,
    ir.Call | Extern,
    Extern=_EXTERN,
    PureExtern=_PURE_EXTERN,
    Intrinsic=4,
    PureIntrinsic=5,
)
