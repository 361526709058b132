"""What has flowed into each tensor so far."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from treadle.autodiff.custom import backward_of
from treadle.autodiff.derivatives import Flow
from treadle.autodiff.loops import Loops, loops_over, stage, where
from treadle.autodiff.validity import Validity
from treadle.ir.expr import TRUE, Expr, Load
from treadle.ir.ops import cast, const
from treadle.tensor.operation import ComputeOp, Operation, Tensor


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


class Ledger:
    """Each adjoint has the dimensions `prefix` ahead of its tensor's."""

    def __init__(
        self, operations: Sequence[Operation], sources: Iterable[Tensor], prefix: Sequence[Expr]
    ) -> None:
        """`operations` are those to go through, producers first."""
        self.operations, self.prefix = operations, tuple(prefix)
        self.active = {each for each in sources if each.dtype.is_float}
        for op in operations:
            if any(each in self.active for each in inputs_of(op)):
                self.active.update(each for each in op.outputs if each.dtype.is_float)
        self._loops: dict[Tensor, Loops] = {}
        self._terms: dict[Tensor, list[tuple[Flow, bool]]] = {}
        self._adjoints: dict[Tensor, Adjoint | None] = {}
        self.validity = Validity()
        # The tensor whose Jacobian is wanted, if there is no head.
        self.identity: Tensor | None = None

    def loops(self, tensor: Tensor) -> Loops:
        if tensor not in self._loops:
            own = [each.name for each in tensor.op.axis] if isinstance(tensor.op, ComputeOp) else []
            ahead = loops_over(self.prefix, (f"p{at}" for at in range(len(self.prefix))))
            self._loops[tensor] = ahead | loops_over(tensor.shape, own)
        return self._loops[tensor]

    def add(self, tensor: Tensor, flow: Flow, is_masked: bool = False) -> None:
        """`flow` is a formula of `loops(tensor)`."""
        if tensor in self.active:
            term = Flow(flow.guard, cast(flow.value, tensor.dtype))
            self._terms.setdefault(tensor, []).append((term, is_masked))

    def seed(self, tensor: Tensor, adjoint: Adjoint) -> None:
        self.add(tensor, adjoint.at(list(self.loops(tensor))), adjoint.mask is not None)

    def adjoint(self, tensor: Tensor) -> Adjoint | None:
        """None if nothing flows into it."""
        if tensor not in self._adjoints:
            terms, loops = self._terms.get(tensor, []), self.loops(tensor)
            name, shape, made = f"grad_{tensor.name}", (*self.prefix, *tensor.shape), None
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
        shape, zero = (*self.prefix, *tensor.shape), const(0, tensor.dtype)
        return stage(f"grad_{tensor.name}", self.loops(tensor), zero, shape)

    def absorb(self, inner: "Ledger", sources: Iterable[Tensor]) -> None:
        for tensor in sources:
            if found := inner.adjoint(tensor):
                self.seed(tensor, found)


def _copied(body: Expr, loops: Loops, shape: Sequence[Expr]) -> Tensor | None:
    """The reduction that a formula only copies."""
    source = body.source if isinstance(body, Load) else None
    if not (isinstance(source, Tensor) and isinstance(op := source.op, ComputeOp)):
        return None
    is_alike = [*map(id, source.shape)] == [*map(id, shape)] and body is Load(source, list(loops))
    return source if is_alike and op.reduction is not None and op.num_outputs == 1 else None
