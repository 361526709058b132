"""Pass the adjoints of a compute operation on to the tensors that it reads."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from treadle.autodiff import reducers
from treadle.autodiff.adjoints import contributions
from treadle.autodiff.custom import HINT
from treadle.autodiff.derivatives import Flow, backpropagate
from treadle.autodiff.ledger import Adjoint, Ledger
from treadle.autodiff.loops import Fold, Loops, is_ragged, loops_over, opened, stage, tensor_of
from treadle.autodiff.solving import Read
from treadle.errors import ExpressionError
from treadle.ir.expr import TRUE, ZERO, Binary, Cast, Expr, Load, Op
from treadle.ir.ops import cast, conjunction, conjuncts, const
from treadle.ir.walk import post_order
from treadle.tensor.indexed import axis_binding, indexed, position_of
from treadle.tensor.operation import ComputeOp
from treadle.tensor.scatter import as_scatter

# As in PyTorch, the first maximum of a window takes its whole gradient.
_POOLING = "pool_max"

_Roots = list[tuple[Expr, Flow]]


class _Site(NamedTuple):
    """Where a formula is evaluated. `leading` are the indices of the ledger's prefix."""

    loops: Loops
    leading: list[Expr]
    guards: list[Expr]

    def inside(self, fold: Fold) -> "_Site":
        guards = [*self.guards, *conjuncts(fold.condition)]
        return _Site(self.loops | fold.loops, self.leading, guards)


def through_formula(ledger: Ledger, op: ComputeOp, heads: Sequence[Adjoint | None]) -> None:
    _Formula(ledger, op, heads).run()


class _Formula:
    def __init__(self, ledger: Ledger, op: ComputeOp, heads: Sequence[Adjoint | None]) -> None:
        self._ledger, self._op, self._heads = ledger, op, list(heads)
        self._is_identity = ledger.identity in op.outputs

    def run(self) -> None:
        (spatial, reducing, values), typed = opened(self._op), indexed(self._op)
        place = list[Expr](spatial)
        site = self._site(spatial, place)
        if (reduction := typed.reduction) is None:
            terms = [*map(axis_binding(values), typed.body)]
            pairs = zip(terms, self._flows(site, place), strict=True)
            stored = dict(zip([e.serial for e in terms], self._results(place), strict=True))
            self._propagate(site, [(term, flow) for term, flow in pairs if flow], stored)
            return
        fold = Fold.of(reduction, reducing, values)
        if reducers.is_extreme(fold.combiner) and self._op.tag == _POOLING and not fold.init:
            self._pooling(site, fold, spatial)
            return
        if reducers.is_extreme(fold.combiner):
            self._share_among_ties(fold, spatial)
        self._through_init(site, fold, self._flows(site, place), self._results(place))
        scatter = None if reducers.is_general(fold) else as_scatter(typed)
        if scatter and all(e.position is position_of(axis) for axis, e in scatter.solved.items()):
            # Each term is visited once, with the element that it goes to.
            tests = conjuncts(axis_binding(values)(scatter.where))
            kept = dict(spatial)
            for axis, equality in scatter.solved.items():
                index, at = axis_binding(values)(equality.index), self._op.axis.index(axis)
                extent = kept.pop(list(spatial)[at])
                if equality.size is None:
                    tests += [Binary(Op.GE, index, ZERO), Binary(Op.LT, index, extent)]
                values[axis] = place[at] = index
            fold = Fold.of(scatter.reduction, reducing, values)
            fold, site = fold._replace(condition=conjunction(tests)), self._site(kept, place)
        self._through_terms(site, fold, self._flows(site, place), self._results(place))

    def _site(self, loops: Loops, place: list[Expr]) -> _Site:
        ahead = {} if self._is_identity else loops_over(self._ledger.prefix)
        leading = list(place) if self._is_identity else list[Expr](ahead)
        return _Site(ahead | loops, leading, self._ledger.validity.tests(self._op, place))

    def _results(self, place: Sequence[Expr]) -> list[Expr]:
        return [Load(each, place) for each in self._op.outputs]

    def _flows(self, site: _Site, place: Sequence[Expr]) -> list[Flow | None]:
        return [
            Flow(TRUE, const(1, head.values.dtype))
            if head and self._is_identity and head is self._ledger.adjoint(result)
            else head and head.at([*site.leading, *place])
            for result, head in zip(self._op.outputs, self._heads, strict=True)
        ]

    def _share_among_ties(self, fold: Fold, spatial: Loops) -> None:
        for at, (result, head) in enumerate(zip(self._op.outputs, self._heads, strict=True)):
            if head:
                count = reducers.tie_count(fold, at, Load(result, list(spatial)))
                ties, loops = (
                    stage(f"{self._op.name}.ties", spatial, count),
                    self._ledger.loops(result),
                )
                own = list(loops)[len(self._ledger.prefix) :]
                share = reducers.share(Load(head.values, list(loops)), Load(ties, own))
                self._heads[at] = head._replace(
                    values=stage(f"{head.values.name}.share", loops, share)
                )

    def _pooling(self, site: _Site, fold: Fold, spatial: Loops) -> None:
        (best,), (flow,) = self._results(list(spatial)), self._flows(site, list(spatial))
        assert flow is not None
        first = stage(f"{self._op.name}.first", spatial, reducers.first_hit(fold, best))
        is_first = Load(first, list(spatial)).equal(cast(reducers.rank(fold.loops), first.dtype))
        chosen = Flow(conjunction([flow.guard, is_first]), flow.value)
        self._propagate(site.inside(fold), [(fold.terms[0], chosen)])

    def _through_init(
        self, site: _Site, fold: Fold, flows: Sequence[Flow | None], results: Sequence[Expr]
    ) -> None:
        if fold.init and reducers.is_general(fold):
            self._propagate(site, reducers.init_flows(fold, flows))
        elif fold.init:
            self._propagate(site, _plain_flows(fold, fold.init, flows, results))

    def _through_terms(
        self, site: _Site, fold: Fold, flows: Sequence[Flow | None], results: Sequence[Expr]
    ) -> None:
        if reducers.is_general(fold):
            self._propagate(site.inside(fold), reducers.term_flows(fold, flows))
        else:
            self._propagate(site.inside(fold), _plain_flows(fold, fold.terms, flows, results))

    def _through_ragged(self, site: _Site, load: Load, flow: Flow) -> None:
        """A ragged stage cannot be stored, nor can its adjoint, so it is part of its reader."""
        tensor = tensor_of(load)
        fold, at = Fold.behind(load), tensor.value_index
        site, value = site._replace(guards=[*site.guards, *conjuncts(flow.guard)]), flow.value
        if reducers.is_extreme(fold.combiner):
            value = reducers.share(value, reducers.tie_count(fold, at, load))
        flows = [Flow(TRUE, value) if each is tensor else None for each in tensor.op.outputs]
        results = [Load(each, load.indices) for each in tensor.op.outputs]
        self._through_init(site, fold, flows, results)
        self._through_terms(site, fold, flows, results)

    def _propagate(
        self, site: _Site, roots: _Roots, stored: Mapping[int, Expr] | None = None
    ) -> None:
        ledger, op = self._ledger, self._op

        def is_active(node: Expr) -> bool:
            return isinstance(node, Load) and node.source in ledger.active

        try:
            found = backpropagate(roots, is_active, stored)
        except ExpressionError as error:
            raise ExpressionError(
                f"{op.name} cannot be differentiated: {error.message}", source=op.source, hint=HINT
            ) from None
        for load, flow in found:
            assert isinstance(load, Load)
            tensor = tensor_of(load)
            if is_ragged(load):
                self._through_ragged(site, load, flow)
                continue
            guards = [*site.guards, *conjuncts(flow.guard)]
            read = Read(site.loops, [*site.leading, *load.indices], flow.value, guards)
            name, shape = f"grad_{tensor.name}.{op.name}", (*ledger.prefix, *tensor.shape)
            for term, is_masked in contributions(name, read, ledger.loops(tensor), shape):
                ledger.add(tensor, term, is_masked)


def _plain_flows(
    fold: Fold, terms: Sequence[Expr], flows: Sequence[Flow | None], results: Sequence[Expr]
) -> _Roots:
    """Into the terms of a sum, or those that equal a minimum or a maximum."""
    roots = []
    for term, flow, result in zip(terms, flows, results, strict=True):
        if flow is None:
            continue
        guard = flow.guard
        if reducers.is_extreme(fold.combiner):
            guard = conjunction([guard, reducers.is_hit(term, result)])
        elif _is_product_of_loads(term):
            guard = TRUE  # It has no NaN of its own, and a mask would rule out register tiles.
        roots.append((term, Flow(guard, cast(flow.value, term.dtype))))
    return roots


def _is_product_of_loads(term: Expr) -> bool:
    nodes = post_order([term], lambda each: () if isinstance(each, Load) else each.operands)
    return all(
        not (is_ragged(e) or any(index.has_loads for index in e.indices))
        if isinstance(e, Load)
        else not e.has_loads or isinstance(e, Cast) or getattr(e, "op", None) is Op.MUL
        for e in nodes
    )
