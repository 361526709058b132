"""The reverse sweep over the stages, which gives each tensor its adjoint."""

import functools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.autodiff import loops as nests
from treadle.autodiff import reducers
from treadle.autodiff.adjoints import contributions
from treadle.autodiff.custom import Backward, backward_of
from treadle.autodiff.derivatives import Flow, backpropagate
from treadle.autodiff.loops import Loops, bound_of, loops_over, size_of, stage, where
from treadle.autodiff.solving import Read
from treadle.errors import ExpressionError
from treadle.ir.expr import TRUE, ZERO, Binary, Cast, Expr, Indexable, Load, Op, Var
from treadle.ir.ops import cast, conjunction, conjuncts, const
from treadle.ir.walk import certain_loads, post_order, redirection, substitution
from treadle.tensor.indexed import axis_binding, indexed, position_of
from treadle.tensor.operation import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first
from treadle.tensor.reduction import Reduce
from treadle.tensor.scan import ScanOp
from treadle.tensor.scatter import as_scatter


def inputs_of(op: Operation) -> Sequence[Tensor]:
    """The tensors that gradients flow into."""
    return op.input_tensors if (given := backward_of(op)) is None else given.inputs


class Adjoint(NamedTuple):
    """A tensor's adjoint. Where `mask` is false, a condition left the element unused.

    Such an element passes on nothing, though its derivative may be NaN.
    """

    values: Tensor
    mask: Tensor | None = None

    def at(self, indices: Sequence[Expr]) -> Flow:
        guard = TRUE if self.mask is None else Load(self.mask, indices)
        return Flow(guard, Load(self.values, indices))


class Sweep:
    """Each adjoint has the dimensions `prefix` ahead of its tensor's."""

    def __init__(
        self, operations: Sequence[Operation], sources: Iterable[Tensor], prefix: Sequence[Expr]
    ) -> None:
        """`operations` are those to go through, producers first."""
        self._operations, self._prefix = operations, tuple(prefix)
        self._active = {each for each in sources if each.dtype.is_float}
        for op in operations:
            if any(each in self._active for each in inputs_of(op)):
                self._active.update(each for each in op.outputs if each.dtype.is_float)
        self._loops: dict[Tensor, Loops] = {}
        self._terms: dict[Tensor, list[tuple[Flow, bool]]] = {}
        self._adjoints: dict[Tensor, Adjoint | None] = {}
        self._valid: dict[Operation, tuple[list[Var], list[Linear]]] = {}
        # The tensor whose Jacobian is wanted, if there is no head.
        self.identity: Tensor | None = None

    def loops(self, tensor: Tensor) -> Loops:
        if tensor not in self._loops:
            own = [each.name for each in tensor.op.axis] if isinstance(tensor.op, ComputeOp) else []
            ahead = loops_over(self._prefix, (f"p{at}" for at in range(len(self._prefix))))
            self._loops[tensor] = ahead | loops_over(tensor.shape, own)
        return self._loops[tensor]

    def add(self, tensor: Tensor, flow: Flow, is_masked: bool = False) -> None:
        """`flow` is a formula of `loops(tensor)`."""
        if tensor in self._active:
            term = Flow(flow.guard, cast(flow.value, tensor.dtype))
            self._terms.setdefault(tensor, []).append((term, is_masked))

    def seed(self, tensor: Tensor, adjoint: Adjoint) -> None:
        self.add(tensor, adjoint.at(list(self.loops(tensor))), adjoint.mask is not None)

    def adjoint(self, tensor: Tensor) -> Adjoint | None:
        """None if nothing flows into it."""
        if tensor not in self._adjoints:
            terms, loops = self._terms.get(tensor, []), self.loops(tensor)
            name, shape, made = f"grad_{tensor.name}", (*self._prefix, *tensor.shape), None
            if terms:
                total = functools.reduce(operator.add, (where(*flow) for flow, _ in terms))
                made = Adjoint(_copied(total, loops, shape) or stage(name, loops, total, shape))
            guards = [flow.guard for flow, _ in terms]
            if made and any(e for _, e in terms) and all(each is not TRUE for each in guards):
                used = functools.reduce(operator.or_, guards)
                made = Adjoint(made.values, stage(f"{tensor.name}.used", loops, used, shape))
            self._adjoints[tensor] = made
        return self._adjoints[tensor]

    def result(self, tensor: Tensor) -> Tensor:
        if found := self.adjoint(tensor):
            return found.values
        shape, zero = (*self._prefix, *tensor.shape), const(0, tensor.dtype)
        return stage(f"grad_{tensor.name}", self.loops(tensor), zero, shape)

    def run(self) -> None:
        for op in reversed(self._operations):
            heads = [self.adjoint(each) if each in self._active else None for each in op.outputs]
            if not any(heads) or not any(each in self._active for each in inputs_of(op)):
                continue
            if (given := backward_of(op)) is not None:
                self._custom(op, given)
            elif isinstance(op, ScanOp):
                self._scan(op)
            elif not isinstance(op, ComputeOp):
                raise ExpressionError(
                    f"{op.name} is hand-written code, so it has no known gradient",
                    source=op.source,
                    hint="give its jit function a formula with .backward, or use te.stop_gradient",
                )
            else:
                self._compute(op, heads)

    def _custom(self, op: Operation, given: Backward) -> None:
        if self._prefix:
            raise ExpressionError(
                f"{op.name} has a backward formula, which takes a head of the output's own shape"
            )
        for tensor, found in given.adjoints(op.name, self.result(op.output(0))):
            self.seed(tensor, Adjoint(found))

    def _through(self, operations: Sequence[Operation], sources: Collection[Tensor]) -> "Sweep":
        return Sweep(operations, sources, self._prefix)

    def _absorb(self, inner: "Sweep", sources: Iterable[Tensor]) -> None:
        inner.run()
        for tensor in sources:
            if found := inner.adjoint(tensor):
                self.seed(tensor, found)

    def _compute(self, op: ComputeOp, heads: Sequence[Adjoint | None]) -> None:
        typed = indexed(op)
        reduction, scatter = typed.reduction, as_scatter(typed)
        is_plain = reduction is None or reducers.is_sum(reduction.combiner)
        is_extreme = reduction is not None and reducers.is_extreme(reduction.combiner)
        if not (is_plain or is_extreme) and (results := reducers.as_scan(op)):
            sources = [each for each in op.input_tensors if each in self._active]
            known = set(producers_first([each.op for each in op.input_tensors]))
            inner = self._through(
                [each for each in producers_first([results[0].op]) if each not in known], sources
            )
            for result, head in zip(results, heads, strict=True):
                if head:
                    inner.seed(result, head)
            self._absorb(inner, sources)
            return
        spatial, reducing, values = nests.opened(op)
        if reduction is not None and reduction.init:
            bind = axis_binding(values)
            self._terms_of(op, heads, spatial, list(spatial), [], [*map(bind, reduction.init)])
        guards, place = [], list[Expr](spatial)
        if scatter and all(e.position is position_of(axis) for axis, e in scatter.solved.items()):
            # Each term is visited once, with the element that it goes to.
            reduction = scatter.reduction
            guards = conjuncts(axis_binding(values)(scatter.where))
            for axis, equality in scatter.solved.items():
                index, at = axis_binding(values)(equality.index), op.axis.index(axis)
                extent = spatial.pop(var := place[at])  # type: ignore[call-overload]
                assert values[axis] is var
                inside = [Binary(Op.GE, index, ZERO), Binary(Op.LT, index, extent)]
                guards += inside * (equality.size is None)
                values[axis] = place[at] = index
        elif reduction is not None:
            guards = conjuncts(axis_binding(values)(reduction.condition))
        bind, loops = axis_binding(values), spatial | reducing
        if reduction is not None and not (is_plain or is_extreme):
            ahead = loops_over(self._prefix)
            flows = [each and each.at([*ahead, *place]) for each in heads]
            bound = bind(reduction)
            assert isinstance(bound, Reduce)
            roots = reducers.ragged_flows(op, bound, reducing, flows)
            self._propagate(op, roots, {}, ahead | loops, list(ahead), guards)
            return
        terms = [*map(bind, typed.body if reduction is None else reduction.source)]
        self._terms_of(op, heads, loops, place, guards, terms)

    def _terms_of(
        self,
        op: ComputeOp,
        heads: Sequence[Adjoint | None],
        loops: Loops,
        place: list[Expr],
        guards: list[Expr],
        terms: Sequence[Expr],
    ) -> None:
        """Each term goes to the element at `place`, as it is or through a sum, a min or a max."""
        reduction, roots, stored = indexed(op).reduction, [], dict[int, Expr]()
        is_identity = self.identity in op.outputs
        ahead = {} if is_identity else loops_over(self._prefix)
        leading = place if is_identity else list[Expr](ahead)
        for result, head, term in zip(op.outputs, heads, terms, strict=True):
            if head is None:
                continue
            guard, value = head.at([*leading, *place])
            value = const(1, result.dtype) if is_identity else value
            if reduction is None:
                stored[term.serial] = Load(result, place)
            elif reducers.is_extreme(reduction.combiner):
                share = self._shares(result, head, reduction)
                hit = reducers.is_hit(cast(term, result.dtype), Load(result, place))
                guard, value = conjunction([guard, hit]), Load(share, [*leading, *place])
            elif _is_product_of_loads(term):
                guard = TRUE  # It has no NaN of its own, and a mask would rule out register tiles.
            roots.append((term, Flow(guard, cast(value, term.dtype))))
        variables, forms = self._validity(op)
        bind = substitution(dict(zip(variables, place, strict=True)))
        valid = [Binary(Op.GE, bind(each.expr()), ZERO) for each in forms]
        self._propagate(op, roots, stored, ahead | loops, leading, valid + guards)

    def _shares(self, result: Tensor, head: Adjoint, reduction: Reduce) -> Tensor:
        """Ties share the adjoint equally."""
        loops, ties = self.loops(result), reducers.tie_count(result, reduction)
        count = Load(ties, list(loops)[len(self._prefix) :])
        share = cast(Load(head.values, list(loops)), count.dtype) / count
        return stage(f"{head.values.name}.share", loops, cast(share, result.dtype))

    def _propagate(
        self,
        op: ComputeOp,
        roots: Sequence[tuple[Expr, Flow]],
        stored: dict[int, Expr],
        loops: Loops,
        leading: Sequence[Expr],
        guards: list[Expr],
    ) -> None:
        def is_active(node: Expr) -> bool:
            return isinstance(node, Load) and node.source in self._active

        try:
            found = backpropagate(roots, is_active, stored)
        except ExpressionError as error:
            raise ExpressionError(
                f"{op.name} cannot be differentiated: {error.message}",
                source=op.source,
                hint="give its jit function a formula with .backward, or use te.stop_gradient",
            ) from None
        for load, (guard, value) in found:
            assert isinstance(load, Load) and isinstance(load.source, Tensor)
            tensor = load.source
            read = Read(loops, [*leading, *load.indices], value, [*guards, *conjuncts(guard)])
            name = f"grad_{tensor.name}.{op.name}"
            shape = *self._prefix, *tensor.shape
            for flow, is_masked in contributions(name, read, self.loops(tensor), shape):
                self.add(tensor, flow, is_masked)

    def _validity(self, op: Operation) -> tuple[list[Var], list[Linear]]:
        """Forms of its indices that are negative where its formula would read out of bounds.

        A formula need be valid only where it is read, as a scan's cell is after the first row.
        """
        if op not in self._valid:
            for each in producers_first([op]):
                if each not in self._valid:
                    self._valid[each] = self._own_validity(each)
        return self._valid[op]

    def _own_validity(self, op: Operation) -> tuple[list[Var], list[Linear]]:
        if not isinstance(op, ComputeOp):
            return [], []
        (spatial, reducing, values), typed = nests.opened(op), indexed(op)
        roots = typed.body if typed.reduction is None else typed.reduction.source
        is_conditional = typed.reduction is not None and typed.reduction.condition is not TRUE
        forms = []
        for load in () if is_conditional else certain_loads(map(axis_binding(values), roots)):
            assert isinstance(load.source, Tensor)
            variables, inherited = self._valid[load.source.op]
            bind = substitution(dict(zip(variables, load.indices, strict=False)))
            forms += [Linear.of(bind(each.expr())) for each in inherited]
            for index, size in zip(map(Linear.of, load.indices), load.source.shape, strict=True):
                forms += [index, Linear.of(size_of(size)) - 1 - index]
        found = {}
        for form in forms:
            is_plain = all(
                isinstance(e, Var) or nests.is_size(e, spatial | reducing) for e in form.terms
            )
            is_box = all(nests.is_size(each, spatial | reducing) for each in reducing.values())
            worst = bound_of(form, reducing, False) if is_plain and is_box else None
            least = worst and bound_of(worst, spatial, False)
            if worst and least and worst.variables & spatial.keys() and Facts().proves(-least - 1):
                found[worst.expr().serial] = worst
        return list(spatial), list(found.values())

    def _scan(self, op: ScanOp) -> None:
        """The adjoints of the states are a scan too, which runs backwards in time."""
        copies: dict[Indexable, Tensor] = dict(zip(op.state_placeholder, op.outputs, strict=True))
        cell = list[Operation]()
        for each in producers_first([tensor.op for tensor in op.update]):
            if any(tensor in copies for tensor in each.input_tensors):
                if not isinstance(each, ComputeOp) or backward_of(each):
                    raise ExpressionError(
                        f"{op.name} has no known gradient, since its step {each.name} is no plain "
                        "formula",
                        source=each.source,
                    )
                cell.append(each.with_body([*map(redirection(copies), each.body)]))
                copies.update(zip(each.outputs, cell[-1].outputs, strict=True))
        updates = [copies.get(each, each) for each in op.update]
        floats = [at for at, each in enumerate(op.outputs) if each.dtype.is_float]
        time, first, last = len(self._prefix), size_of(op.init[0].shape[0]), size_of(op.shape[0])

        def backwards(loops: Loops) -> list[Expr]:
            """Where the element at `loops` is in a state of the backward scan."""
            indices = list[Expr](loops)
            return [(Linear.of(last) - 1 - Linear.of(indices.pop(time))).expr(), *indices]

        def through_cell(sources: Collection[Tensor], states: Sequence[Tensor]) -> Sweep:
            inner = self._through(cell, sources)
            for at, state in zip(floats, states, strict=True):
                loops = inner.loops(updates[at])
                is_updated = Binary(Op.GE, list(loops)[time], first)
                inner.add(updates[at], Flow(is_updated, Load(state, backwards(loops))))
                inner._validity(updates[at].op)
                variables, forms = inner._valid[updates[at].op]
                if updates[at].op in cell:
                    inner._valid[updates[at].op] = (
                        variables,
                        [*forms, Linear.of(variables[0]) - Linear.of(first)],
                    )
            return inner

        outputs = [op.outputs[at] for at in floats]
        shapes = [(each.shape[0], *self._prefix, *each.shape[1:]) for each in outputs]
        states = [
            PlaceholderOp(f"grad_{each.name}.state", shape, [each.dtype]).output(0)
            for each, shape in zip(outputs, shapes, strict=True)
        ]
        (inner := through_cell(outputs, states)).run()
        starts, steps = [], []
        for output, shape in zip(outputs, shapes, strict=True):
            loops = loops_over(shape)
            step, *rest = loops
            place = [*rest[:time], (Linear.of(last) - 1 - Linear.of(step)).expr(), *rest[time:]]
            head, later = (Load(each.result(output), place) for each in (self, inner))
            name, once = f"grad_{output.name}", loops | {step: size_of(const(1))}
            starts.append(stage(f"{name}.start", once, head, (const(1), *shape[1:])))
            steps.append(stage(f"{name}.step", loops, head + later, shape))
        totals = ScanOp(f"grad_{op.name}.steps", (starts, steps, states), [], "", None).outputs
        outside = {e for each in cell for e in each.input_tensors if e.op not in cell}
        sources = [e for e in self._active if e in {*outside, *updates} and e.op not in (op, *cell)]
        sources.sort(key=lambda each: producers_first([op]).index(each.op))
        self._absorb(through_cell(sources, totals), sources)
        for at, total in zip(floats, totals, strict=True):
            self.add(op.init[at], Flow(TRUE, Load(total, backwards(self.loops(op.init[at])))))


def _copied(body: Expr, loops: Loops, shape: Sequence[Expr]) -> Tensor | None:
    """The reduction that a formula only copies."""
    source = body.source if isinstance(body, Load) else None
    if not (isinstance(source, Tensor) and isinstance(op := source.op, ComputeOp)):
        return None
    is_alike = [*map(id, source.shape)] == [*map(id, shape)] and body is Load(source, list(loops))
    return source if is_alike and op.reduction is not None and op.num_outputs == 1 else None


def _is_product_of_loads(term: Expr) -> bool:
    nodes = post_order([term], lambda each: () if isinstance(each, Load) else each.operands)
    return all(
        not any(index.has_loads for index in e.indices)
        if isinstance(e, Load)
        else not e.has_loads or isinstance(e, Cast) or getattr(e, "op", None) is Op.MUL
        for e in nodes
    )
