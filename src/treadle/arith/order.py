"""A deterministic ordering of expressions, independent of what the process has built before.

A node's serial will not do, since an equal node from an earlier build may still be alive. The code
would then differ from one build to the next, and miss the disk cache.
"""

import functools
from typing import Any

from treadle.ir.expr import Expr, Load, Var


def _label(node: Expr) -> tuple[str, str, int, str]:
    """What distinguishes a node from others with the same operands."""
    if isinstance(node, Load):
        detail: object = node.source.name, node.speculative
    elif node.operands:
        detail = getattr(node, "op", None) or getattr(node, "name", "")
    else:
        detail = getattr(node, "value", "")
    return type(node).__name__, str(node.dtype), len(node.operands), str(detail)


def _compare(a: Expr, b: Expr) -> int:
    while a is not b:
        first, second = _label(a), _label(b)
        if first != second:
            return -1 if first < second else 1
        unlike = [(x, y) for x, y in zip(a.operands, b.operands, strict=True) if x is not y]
        if not unlike:
            # Two variables, or elements of two tensors that have one name.
            return a.serial - b.serial
        a, b = unlike[0]
    return 0


_by_structure = functools.cmp_to_key(_compare)


def sort_key(node: Expr) -> tuple[Any, ...]:
    """Variables sort in order of declaration, each before the expressions that contain it."""
    if isinstance(node, Var):
        return node.serial, node.depth
    newest = max([var.serial for var in node.variables], default=-1)
    return newest, node.depth, _by_structure(node)
