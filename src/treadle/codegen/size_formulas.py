"""Argument shapes as formulas in text, from which a caller can infer the outputs' shapes.

A formula is in postfix order, as in "size0 1 + 2 //". A word is a whole number, an `Op`, "select",
"scalar3" for the value of the argument at that position, "size0" for a symbolic size, or "?" for
anything else. Saved modules hold these, so a word never changes its meaning.
"""

from treadle.ir.expr import Binary, Cast, Expr, IntImm, Select, Var, index_constant
from treadle.ir.memory import Buffer
from treadle.ir.stmt import Function

SCALAR, SIZE, SELECT, UNKNOWN = "scalar", "size", "select", "?"
# A limit is needed because common subexpressions are written out each time.
_MOST_WORDS = 256


def array_shape(buffer: Buffer) -> list[Expr]:
    """The shape of the caller's array, where a vector dtype's lanes are one more dimension."""
    return [*buffer.shape, *[index_constant(buffer.dtype.lanes)] * (buffer.dtype.lanes > 1)]


def size_formulas(function: Function) -> list[tuple[str, ...]]:
    """For each argument, the formula of each dimension."""
    params = function.params
    names = {each: f"{SCALAR}{at}" for at, each in enumerate(params) if isinstance(each, Var)}
    scalar_count = len(names)

    def word(node: Expr) -> str:
        match node:
            case IntImm():
                return str(int(node.value))
            case Var():
                return names.setdefault(node, f"{SIZE}{len(names) - scalar_count}")
            case Binary():
                return str(node.op)
        return SELECT if isinstance(node, Select) else UNKNOWN

    def formula(size: Expr) -> str:
        backwards, pending = list[str](), [size]
        while pending and len(backwards) < _MOST_WORDS:
            node = pending.pop()
            if node.dtype.is_float:
                return UNKNOWN
            if not isinstance(node, Cast):
                backwards.append(word(node))
            pending += node.operands
        return UNKNOWN if pending or UNKNOWN in backwards else " ".join(reversed(backwards))

    return [tuple(map(formula, array_shape(x))) if isinstance(x, Buffer) else () for x in params]
