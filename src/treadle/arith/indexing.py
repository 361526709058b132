"""Deciding which integer arithmetic is about positions.

Users write indices and values in the same dtypes, but values wrap and indices do not. This module
moves the first kind into the index dtype, once, on the unscheduled program, so that no schedule
can change which is which.
"""

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import fits, linear
from treadle.ir.dtypes import INDEX, INT32, INT64
from treadle.ir.expr import (
    COMPARISONS,
    ZERO,
    Binary,
    Call,
    Cast,
    Expr,
    IntImm,
    Load,
    Op,
    Select,
    Var,
    index_constant,
)
from treadle.ir.ops import cast
from treadle.ir.walk import post_order, rewrite

_RING = frozenset({Op.ADD, Op.SUB, Op.MUL})
_EXACT = _RING | {Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV, Op.TRUNCMOD, Op.MIN, Op.MAX}
# Sums of axes and sizes with factors up to this are positions, however large a symbolic size is.
_PLAIN_FACTOR = 1024


def to_index(expr: Expr) -> Expr:
    """An integer expression in the place of an index or a size."""
    return _widen(expr, True, {})


def _widen(node: Expr, outermost: bool, memo: dict[tuple[int, bool], Expr]) -> Expr:
    """`outermost` holds in the sums and products at the top. Below them, loaded data wraps."""
    key = node.serial, outermost
    if key not in memo:
        memo[key] = _widen_node(node, outermost, memo)
    return memo[key]


def _widen_node(node: Expr, outermost: bool, memo: dict[tuple[int, bool], Expr]) -> Expr:
    if node.dtype is not INT32 and node.dtype is not INT64:
        return cast(node, INDEX)
    match node:
        case Binary(op) if op in _RING and node.has_loads and not outermost:
            pass
        case Binary(op, a, b) if op in _EXACT:
            outermost = outermost and op in _RING
            return Binary(op, _widen(a, outermost, memo), _widen(b, outermost, memo))
        case Binary(Op.SHL | Op.SHR as op, a, IntImm(value=bits)) if not a.has_loads:
            if 0 <= bits < 31:
                scaling = Op.MUL if op is Op.SHL else Op.FLOORDIV
                return Binary(scaling, _widen(a, False, memo), index_constant(1 << bits))
        case Binary(Op.AND, a, IntImm(value=mask)) if mask > 0 and mask & (mask + 1) == 0:
            return Binary(Op.FLOORMOD, _widen(a, False, memo), index_constant(mask + 1))
        case Select(condition, yes, no):
            return Select(condition, _widen(yes, outermost, memo), _widen(no, outermost, memo))
        case Call("abs", (value,)) if not value.has_loads:
            position = _widen(value, False, memo)
            return Binary(Op.MAX, position, Binary(Op.SUB, ZERO, position))
        case Cast(value) if node.dtype is INT64 and value.dtype is INT32:
            return _widen(value, False, memo)
    return cast(node, INDEX)


def with_indices(expr: Expr, positions: set[Var], facts: Facts) -> Expr:
    """`expr` with its indices, and its comparisons of positions, in the index dtype.

    `positions` are the axes and sizes in sight, and `facts` knows their ranges.
    """

    def convert(node: Expr) -> Expr:
        match node:
            case Load(source, indices):
                return Load(source, [to_index(index) for index in indices])
            case Binary(op, a, b) if op in COMPARISONS and a.dtype in (INT32, INT64):
                if not node.has_loads and _is_position(a) and _is_position(b):
                    return Binary(op, to_index(a), to_index(b))
        return node

    def is_plain(form: Linear) -> bool:
        return abs(form.constant) < 1 << 30 and all(
            abs(scale) <= _PLAIN_FACTOR and isinstance(atom, Cast) and atom.value in positions
            for atom, scale in form.terms.items()
        )

    def _is_position(value: Expr) -> bool:
        for node in post_order([value]):
            if node.operands and node.dtype in (INT32, INT64):
                form = linear(to_index(node), facts)
                if not (fits(form, node.dtype, facts) or is_plain(form)):
                    return False
        return True

    return rewrite(expr, convert)
