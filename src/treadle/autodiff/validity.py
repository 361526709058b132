"""Where a formula would read out of bounds, and so must pass on no gradient.

A formula need be valid only where it is read, as a scan's cell is after the first row.
"""

from collections.abc import Sequence

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.autodiff.loops import bound_of, is_size, opened, size_of
from treadle.ir.expr import TRUE, ZERO, Binary, Expr, Op, Var
from treadle.ir.walk import certain_loads, substitution
from treadle.tensor.indexed import axis_binding, indexed
from treadle.tensor.operation import ComputeOp, Operation, Tensor, producers_first

# An operation's indices, and forms of them that are negative where it is not valid.
_Region = tuple[list[Var], list[Linear]]


class Validity:
    def __init__(self) -> None:
        self._regions: dict[Operation, _Region] = {}

    def tests(self, op: Operation, indices: Sequence[Expr]) -> list[Expr]:
        return [Binary(Op.GE, each.expr(), ZERO) for each in self._forms(op, indices)]

    def start_at(self, op: Operation, row: Expr) -> None:
        """The rows before this one are never read."""
        variables, forms = self._region(op)
        forms.append(Linear.of(variables[0]) - Linear.of(row))

    def _forms(self, op: Operation, indices: Sequence[Expr]) -> list[Linear]:
        variables, forms = self._region(op)
        bind = substitution(dict(zip(variables, indices, strict=False)))
        return [Linear.of(bind(each.expr())) for each in forms]

    def _region(self, op: Operation) -> _Region:
        if op not in self._regions:
            for each in producers_first([op]):
                if each not in self._regions:
                    self._regions[each] = (
                        self._own(each) if isinstance(each, ComputeOp) else ([], [])
                    )
        return self._regions[op]

    def _own(self, op: ComputeOp) -> _Region:
        (spatial, reducing, values), typed = opened(op), indexed(op)
        loops, reduction, forms = spatial | reducing, typed.reduction, []
        is_conditional = reduction is not None and reduction.condition is not TRUE
        if is_conditional or not all(is_size(each, loops) for each in reducing.values()):
            return list(spatial), []
        roots = typed.body if reduction is None else reduction.source
        for load in certain_loads(map(axis_binding(values), roots)):
            assert isinstance(load.source, Tensor)
            forms += self._forms(load.source.op, load.indices)
            for index, size in zip(map(Linear.of, load.indices), load.source.shape, strict=True):
                forms += [index, Linear.of(size_of(size)) - 1 - index]
        found = {}
        for form in forms:
            is_plain = all(isinstance(e, Var) or is_size(e, loops) for e in form.terms)
            worst = bound_of(form, reducing, False) if is_plain else None
            least = worst and bound_of(worst, spatial, False)
            if worst and least and worst.variables & spatial.keys() and Facts().proves(-least - 1):
                found[worst.expr().serial] = worst
        return list(spatial), list(found.values())
