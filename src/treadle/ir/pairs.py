"""Calls on pairs of 16-bit values that share a 32-bit word, as dot-product instructions take them.

`pair(a, b)` makes the word, with `a` in its low half. `dot(x, y)` multiplies two words' halves and
adds the products: as int16 if its result is an int32, and as bfloat16 if that is a float32.
"""

from treadle.ir.dtypes import INT32, as_dtype
from treadle.ir.expr import Binary, Call, Cast, Expr, Op
from treadle.ir.ops import broadcast, const
from treadle.ir.walk import rewrite

PAIR, DOT = "pair", "dot"


def pair(low: Expr, high: Expr) -> Expr:
    return Call(INT32, PAIR, [low, high])


def is_paired(node: Expr) -> bool:
    return isinstance(node, Call) and node.name in (PAIR, DOT)


def in_plain_arithmetic(node: Call) -> Expr:
    """The same value, for a target without such instructions."""
    lanes, (a, b) = node.dtype.lanes, node.operands
    word, half = INT32.with_lanes(lanes), as_dtype("uint16").with_lanes(lanes)
    sixteen = broadcast(const(16), lanes)
    if node.name == PAIR:
        low, high = (Cast(word, Call(half, "reinterpret", [each])) for each in (a, b))
        return Binary(Op.OR, low, Binary(Op.SHL, high, sixteen))

    def halves(value: Expr) -> tuple[Expr, Expr]:
        low = Binary(Op.SHL, value, sixteen)
        if not node.dtype.is_float:
            return Binary(Op.SHR, low, sixteen), Binary(Op.SHR, value, sixteen)
        high = Binary(Op.AND, value, broadcast(const(-1 << 16), lanes))
        return Call(node.dtype, "reinterpret", [low]), Call(node.dtype, "reinterpret", [high])

    first, second = (Binary(Op.MUL, x, y) for x, y in zip(halves(a), halves(b), strict=True))
    return Binary(Op.ADD, first, second)


def without_pairs(expr: Expr) -> Expr:
    def plain(node: Expr) -> Expr:
        return in_plain_arithmetic(node) if isinstance(node, Call) and is_paired(node) else node

    return rewrite(expr, plain)
