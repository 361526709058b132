"""Floating-point contraction: choose which multiply-adds become an fma, and round only once.

This is decided on each formula as it was declared, and no back end fuses anything else. So an
element has the same bits whether it is stored or inlined, in a vector or in a tail.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeGuard

from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Binary, Call, Expr, Op
from treadle.ir.stmt import Stmt
from treadle.ir.walk import all_expressions, map_all_expressions, post_order


def is_product(expr: Expr) -> TypeGuard[Binary]:
    """Whether it is a product that can be fused. Each 16-bit operation rounds by itself."""
    is_wide_float = expr.dtype.is_float and expr.dtype.bits > 16
    return is_wide_float and isinstance(expr, Binary) and expr.op is Op.MUL


def _negative(value: Expr) -> Expr:
    return Call(value.dtype, "negative", [value])


def _fused(op: Op, operands: Sequence[Expr], side: int) -> Expr:
    """The sum or the difference of two operands, of which the one at `side` is a product."""
    (a, b), other = operands[side].operands, operands[1 - side]
    if op is Op.SUB:
        a, other = (_negative(a), other) if side else (a, _negative(other))
    return Call(other.dtype, "fma", [a, b, other])


def _contraction(roots: Sequence[Expr]) -> Callable[[Expr], Expr]:
    nodes = list(post_order(roots))
    # A product that is also used elsewhere must be the same, rounded value in both places.
    uses = Counter(each.serial for node in nodes for each in node.operands)
    uses.update(root.serial for root in roots)
    # Regions are inferred from the declared indices, so what goes into one is left as it is.
    indices = [node for node in nodes if node.dtype.scalar is INDEX]
    done = {node.serial: node for node in post_order(indices)}
    for node in nodes:
        if node.serial in done:
            continue
        operands = [done[each.serial] for each in node.operands]
        sides = [at for at, e in enumerate(node.operands) if is_product(e) and uses[e.serial] == 1]
        if sides and isinstance(node, Binary) and node.op in (Op.ADD, Op.SUB):
            done[node.serial] = _fused(node.op, operands, sides[0])
        elif any(new is not old for new, old in zip(operands, node.operands, strict=True)):
            done[node.serial] = node.with_operands(operands)
        else:
            done[node.serial] = node
    return lambda root: done[root.serial]


def contracted(formulas: Sequence[Expr]) -> list[Expr]:
    """The formulas of one stage, with a call of "fma" wherever a product is only added."""
    return list(map(_contraction(formulas), formulas))


def contracted_code(code: Stmt) -> Stmt:
    """The same for hand-written code."""
    return map_all_expressions(code, _contraction(all_expressions(code)))


def spellings(expr: Expr) -> Iterator[Expr]:
    """The multiply-add expressions that an fma may have come from, the likeliest first."""
    match expr:
        case Call("fma", (a, b, other)):
            if isinstance(a, Call) and a.name == "negative":
                yield Binary(Op.SUB, other, Binary(Op.MUL, a.operands[0], b))
            if isinstance(other, Call) and other.name == "negative":
                yield Binary(Op.SUB, Binary(Op.MUL, a, b), other.operands[0])
            yield Binary(Op.ADD, Binary(Op.MUL, a, b), other)
