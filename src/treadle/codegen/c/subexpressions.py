"""Chooses the subexpressions to hoist into local variables: large common ones, and deep ones."""

from collections import Counter
from collections.abc import Sequence

from treadle.ir.expr import Expr
from treadle.ir.walk import evaluated_operands, post_order

# A repeated subexpression with no more nodes than this reads better where it is used.
_LARGEST_REPEAT = 16
# Clang refuses brackets 256 deep, and one node can open four.
_DEEPEST = 32


def to_hoist(roots: Sequence[Expr]) -> list[Expr]:
    """Operands first. Hoisting these keeps the text shallow, and linear in the node count."""
    nodes = list(post_order(roots))
    uses = Counter(operand.serial for node in nodes for operand in node.operands)
    sizes: dict[int, int] = {}
    depths: dict[int, int] = {}
    hoisted = []
    for node in nodes:
        size, depth = 1, 1
        for operand in node.operands:
            size += sizes[operand.serial]
            depth = max(depth, depths[operand.serial] + 1)
        count = uses[node.serial]
        if (count > 1 and size > _LARGEST_REPEAT) or (count and depth > _DEEPEST):
            hoisted.append(node)
            size = depth = 1
        sizes[node.serial], depths[node.serial] = size, depth
    return hoisted


def always_evaluated(roots: Sequence[Expr]) -> set[int]:
    """The serials of the nodes that are evaluated whichever way the conditions go."""

    def strict_operands(node: Expr) -> list[Expr]:
        return [operand for operand, guard in evaluated_operands(node) if guard is None]

    return {node.serial for node in post_order(roots, strict_operands)}
