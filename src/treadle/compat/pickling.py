"""Pickling expressions, and so the tensors and schedules that hold them, as TVM can."""

import copyreg
from collections.abc import Callable
from typing import Any

from treadle.ir import calls
from treadle.ir import expr as ir
from treadle.tensor.axis import AxisVar, ThreadVar
from treadle.tensor.buffers import DataVar
from treadle.tensor.reduction import Reduce

# Nodes are interned, so each is made again from what its constructor takes.
_ARGUMENTS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    ir.IntImm: lambda node: (node.dtype, node.value),
    ir.FloatImm: lambda node: (node.dtype, node.value),
    ir.WeakFloat: lambda node: (node.value,),
    ir.WeakCast: lambda node: (node.value,),
    ir.Cast: lambda node: (node.dtype, node.value),
    ir.Binary: lambda node: (node.op, node.a, node.b),
    ir.Select: lambda node: node.operands,
    ir.Call: lambda node: (node.dtype, node.name, node.operands),
    ir.Load: lambda node: (node.source, node.operands, node.speculative),
    ir.Ramp: lambda node: (node.base, node.stride, node.dtype.lanes),
    ir.Broadcast: lambda node: (node.value, node.dtype.lanes),
    ir.Address: lambda node: (node.source,),
    calls.Text: lambda node: (node.value,),
    calls.Pointer: lambda node: (node.element, node.reads, node.writes),
    calls.View: lambda node: (node.pointer, node.shape, node.strides),
    calls.Extern: lambda n: (n.dtype, n.callee, n.name, n.operands, n.source, n.identity),
    Reduce: lambda n: (n.combiner, n.axis, n.ranges, n.source, n.init, n.condition, n.value_index),
}


def _node(node: ir.Expr) -> tuple[Any, ...]:
    return type(node), _ARGUMENTS[type(node)](node)


def _variable(var: ir.Var) -> tuple[Any, ...]:
    names = "buffer", "is_long", "is_size", "is_spatial", "thread"
    more = {name: getattr(var, name) for name in names if hasattr(var, name)}
    return type(var), (var.name, var.dtype, var.source), (None, more)


def register() -> None:
    for kind in _ARGUMENTS:
        copyreg.pickle(kind, _node)
    for kind in (ir.Var, ir.SizeVar, ir.LoopVar, AxisVar, ThreadVar, DataVar):
        copyreg.pickle(kind, _variable)
