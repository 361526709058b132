"""Substitute the formulas of inlined stages into their consumers."""

from collections.abc import Sequence

from treadle.arith.facts import Facts
from treadle.arith.simplify import simplify
from treadle.errors import LimitError
from treadle.ir.expr import Expr, Indexable, Load
from treadle.ir.walk import load_rewriter, post_order
from treadle.lowering.contraction import contracted
from treadle.lowering.stages import LoweredStage
from treadle.tensor.indexed import axis_binding

MAX_OPERATIONS = 100_000


class Inliner:
    def __init__(self, stages: Sequence[LoweredStage], facts: Facts) -> None:
        self._facts = facts
        # The elements of inlined tensors that each reader's formula computes, in its own axes.
        self.elements: dict[LoweredStage, list[Load]] = {}
        self._formulas: dict[Indexable, tuple[LoweredStage, Expr, int]] = {
            tensor: (stage, formula, sum(1 for _ in post_order([formula])))
            for stage in stages
            if stage.inlined
            for tensor, formula in zip(stage.tensors, contracted(stage.op.body), strict=True)
        }

    def inputs_of(self, inlined: Indexable) -> Sequence[Indexable]:
        return self._formulas[inlined][0].op.input_tensors

    def body_of(self, reader: LoweredStage) -> list[Expr]:
        """The formula of `reader`, reading no inlined tensor. Each part is contracted alone."""
        expanded: dict[Load, Expr] = {}
        operations = 0

        def expand(load: Load) -> Expr:
            nonlocal operations
            if load.source not in self._formulas:
                return load
            # Equal indices must look equal, or a chain of stencils grows exponentially.
            element = Load(load.source, [simplify(index, self._facts) for index in load.indices])
            if element not in expanded:
                stage, formula, size = self._formulas[load.source]
                operations += size
                if operations > MAX_OPERATIONS:
                    raise LimitError(
                        f"inlining {stage.name} makes the formula of {reader.name} longer than "
                        f"{MAX_OPERATIONS:,} operations",
                        source=stage.plan.inlined_at,
                        hint="keep some stages out of line, with compute_at or compute_root",
                    )
                bind = axis_binding(dict(zip(stage.op.axis, element.indices, strict=True)))
                expanded[element] = rewrite(bind(formula))
            return expanded[element]

        rewrite = load_rewriter(expand)
        body = [rewrite(each) for each in contracted(reader.op.body)]
        self.elements[reader] = list(expanded)
        return body
