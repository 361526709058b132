"""Evaluating an expression on NumPy arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.ir.expr import Binary, Broadcast, Call, Cast, Expr, FloatImm, IntImm, Op, Select
from treadle.ir.walk import post_order

Values = NDArray[Any]

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.FLOORDIV: np.floor_divide,
    Op.FLOORMOD: np.remainder,
    Op.TRUNCDIV: lambda a, b: (a - np.fmod(a, b)) // b,
    Op.TRUNCMOD: np.fmod,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.GT: np.greater,
    Op.GE: np.greater_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
    "round": lambda x: np.copysign(np.floor(np.abs(x)) + (np.abs(x) % 1 >= 0.5), x),
    "nearbyint": np.rint,
    "popcount": lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")),
}


def evaluate(roots: Sequence[Expr], value_of: Callable[[Expr], Values]) -> list[Values]:
    """The values of `roots`. `value_of` supplies those of variables and loads."""
    values: dict[int, Values] = {}
    with np.errstate(all="ignore"):
        for node in post_order(roots):
            operands = [values[operand.serial] for operand in node.operands]
            result: Any
            match node:
                case IntImm() | FloatImm():
                    result = np.array([node.value], node.dtype.numpy)
                case Cast() | Broadcast():
                    result = operands[0]
                case Select():
                    result = np.where(*operands)
                case Call("reinterpret"):
                    result = operands[0].view(node.dtype.numpy)
                case Binary(name) | Call(name):
                    result = (_FUNCTIONS.get(name) or getattr(np, name))(*operands)
                case _:
                    result = value_of(node)
            values[node.serial] = result.astype(node.dtype.numpy)
    return [values[root.serial] for root in roots]


def fold_constant(expr: Expr) -> Expr:
    """A float expression that has no variables or loads, as a constant."""
    (value,) = evaluate([expr], lambda _: np.empty(0))
    return FloatImm(expr.dtype, float(value[0]))
