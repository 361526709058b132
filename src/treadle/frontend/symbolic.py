"""Evaluate a trace's sizes and guards on PyTorch's symbolic numbers, without fixing them."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from treadle.arith.evaluate import evaluate
from treadle.arith.indexing import to_index
from treadle.frontend.tracing import Slot, Trace
from treadle.ir.dtypes import BOOL, FLOAT64, INDEX, INT32, INT64
from treadle.ir.expr import Binary, Cast, Expr, FloatImm, IntImm, Op, Select, SizeVar, Var
from treadle.tensor.operation import Tensor

_INTEGERS = INDEX, INT32, INT64
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.MIN: torch.sym_min,
    Op.MAX: torch.sym_max,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.GT: operator.gt,
    Op.GE: operator.ge,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
}


def fixed(value: Any) -> Any:
    """A plain number. PyTorch then compiles again for any other."""
    if isinstance(value, torch.SymFloat):
        return float(value)
    return int(value) if isinstance(value, torch.SymInt) else value


def _value(expr: Expr, values: Mapping[Var, Any]) -> Any:
    def of(operand: Expr) -> Any:
        return _value(operand, values)

    match expr:
        case IntImm() | FloatImm():
            return expr.value
        case Var():
            return values[expr]
        case Cast() if expr.dtype in (INDEX, INT64) and expr.value.dtype in _INTEGERS:
            return of(expr.value)
        case Select():
            condition, yes, no = expr.operands
            return of(yes if of(condition) else no)
        case Binary(Op.AND, a, b) if a.dtype is BOOL:
            return bool(of(a)) and bool(of(b))
        case Binary(Op.OR, a, b) if a.dtype is BOOL:
            return bool(of(a)) or bool(of(b))
        case Binary(Op.EQ | Op.NE | Op.XOR as op, a, b) if a.dtype is BOOL:
            return (bool(of(a)) == bool(of(b))) == (op is Op.EQ)
        case Binary(op, a, b) if op in _OPERATORS and a.dtype in (*_INTEGERS, FLOAT64):
            return _OPERATORS[op](of(a), of(b))
        case Binary(Op.FLOORDIV | Op.FLOORMOD as op, a, b) if a.dtype.is_integer and of(b) > 0:
            return of(a) // of(b) if op is Op.FLOORDIV else of(a) % of(b)

    def value_of(var: Any) -> Any:
        return np.array([fixed(values[var])])

    return evaluate([expr], value_of)[0].item()


def shape_of(tensor: Tensor, values: Mapping[Var, Any]) -> list[Any]:
    lanes = [tensor.dtype.lanes] * (tensor.dtype.lanes > 1)
    return [*(_value(to_index(each), values) for each in tensor.shape), *lanes]


def guarded_values(trace: Trace, given: Mapping[Slot, Any]) -> dict[Var, Any]:
    """Each variable's value. The graph then serves only the calls that the trace serves.

    This asks what `Trace.values` does, and PyTorch keeps each answer as a guard.
    """
    values: dict[Var, Any] = {}
    conditions = []
    for slot, wanted in trace.slots.items():
        value = given[slot]
        if not isinstance(wanted, Var):
            fixed(value)
        elif wanted in values:
            conditions.append(values[wanted] == value)
        else:
            values[wanted] = value
            if wanted.dtype.is_integer:
                least, most = wanted.dtype.limits
                conditions += [value <= most, isinstance(wanted, SizeVar) or value >= least]
    conditions += [_value(each, values) for each in trace.guards]
    conditions += [size >= 0 for each in trace.results for size in shape_of(each, values)]
    for each in conditions:
        bool(each)
    return values
