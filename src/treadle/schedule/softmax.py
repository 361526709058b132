"""Divide a sum that a softmax weighs once, at its end, and not each of its weights.

The numerators lie between 0 and 1 and their total is at least 1, so nothing new overflows.
"""

from treadle.arith.facts import Facts
from treadle.arith.simplify import simplify
from treadle.ir.expr import TRUE, Binary, Call, Expr, Load, Op
from treadle.tensor.axis import IterVar
from treadle.tensor.indexed import axis_binding, position_of
from treadle.tensor.operation import ComputeOp, Operation, Tensor
from treadle.tensor.reduction import Reduce

Formulas = dict[Operation, ComputeOp]


def _formula_at(load: Expr, formulas: Formulas) -> Expr:
    """The formula of the element that it loads, if that is known."""
    if isinstance(load, Load) and isinstance(load.source, Tensor) and load.source.op in formulas:
        op = formulas[load.source.op]
        bind = axis_binding(dict(zip(op.axis, load.indices, strict=True)))
        return bind(op.body[load.source.value_index])
    return load


def _is_plain(reduction: Expr, name: str) -> bool:
    return (
        isinstance(reduction, Reduce)
        and (reduction.combiner.name, len(reduction.axis), reduction.init) == (name, 1, ())
        and reduction.combiner.is_built_in
        and reduction.condition is TRUE
    )


def _reduces(load: Expr, name: str, term: Expr, like: Reduce, formulas: Formulas) -> bool:
    """Whether `load` is the sum or the maximum of `term` over the range of `like`."""
    own = _formula_at(load, formulas)
    if like.axis[0].var in load.variables or not (isinstance(own, Reduce) and _is_plain(own, name)):
        return False
    found = axis_binding({own.axis[0]: position_of(like.axis[0])})(own.source[0])
    pairs = zip((found, *own.operands[:2]), (term, *like.operands[:2]), strict=True)
    return all(simplify(a, Facts()) is simplify(b, Facts()) for a, b in pairs)


def divided_last(op: ComputeOp, formulas: Formulas) -> tuple[ComputeOp, ComputeOp] | None:
    """The sum with the softmax's numerators, and the formula that divides that."""
    total = op.body[0]
    if not isinstance(total, Reduce) or not _is_plain(total, "sum") or total.dtype.bits < 32:
        return None
    match total.source[0]:
        case Binary(Op.MUL, a, b):
            sides = (a, b), (b, a)
        case _:
            return None
    for weight, other in sides:
        match _formula_at(weight, formulas):
            case Binary(Op.DIV, power, divisor) if _reduces(divisor, "sum", power, total, formulas):
                pass
            case _:
                continue
        match _formula_at(power, formulas):
            case Call("exp", (Binary(Op.SUB, score, top),)) if _reduces(
                top, "max", score, total, formulas
            ):
                axes = [IterVar(each.name, each.kind, each.dom, each.dtype) for each in op.axis]
                bind = axis_binding(dict(zip(op.axis, map(position_of, axes), strict=True)))
                terms = [Binary(Op.MUL, power, other)]
                body = bind(Reduce(total.combiner, total.axis, total.ranges, terms))
                sums = ComputeOp(
                    f"{op.name}.sum", axes, [body], source=op.source, has_typed_indices=True
                )
                whole = Load(sums.output(0), [*map(position_of, op.axis)])
                return sums, op.with_body([Binary(Op.DIV, whole, divisor)])
    return None
