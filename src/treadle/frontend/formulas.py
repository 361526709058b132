"""A traced formula as a kernel of its own, with the forward and backward passes that train it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treadle.autodiff import vector_jacobian_product
from treadle.autodiff.custom import backward_of
from treadle.autodiff.loops import loops_over, size_of, stages
from treadle.autodiff.reducers import is_sum
from treadle.autoscheduler.graph import Sizes
from treadle.autoscheduler.scores import Scores
from treadle.errors import ExpressionError
from treadle.frontend.kernels import Layouts, Program, kernel_for
from treadle.frontend.tracing import SCALAR, Trace, as_results
from treadle.ir.expr import Indexable, Load, Var
from treadle.ir.walk import deep_recursion, redirection
from treadle.lowering.coverage import valid_everywhere
from treadle.runtime.kernel import Kernel
from treadle.target import Target
from treadle.tensor.declare import placeholder
from treadle.tensor.indexed import indexed, position_of
from treadle.tensor.operation import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first
from treadle.tensor.scan import ScanOp

# A reduction is computed again in the backward pass if it is this much larger than the arguments.
_LARGEST_SAVED_SHARE = 4


@dataclass(eq=False)
class Formula:
    """Its kernel takes the inputs, then the scalars, and then writes the results."""

    name: str
    inputs: list[Tensor]
    # With every symbolic size, since an input that would tell it may be left out.
    scalars: list[Var]
    results: list[Tensor]
    target: Target
    estimates: dict[Var, int]
    _kernels: dict[tuple[int | None, ...], Kernel] = field(default_factory=dict)
    _trainings: dict[tuple[bool, ...], "Training"] = field(default_factory=dict)

    @staticmethod
    def of(program: Program, name: str) -> "Formula":
        trace = program.trace
        variables = [*dict.fromkeys(e for e in trace.slots.values() if isinstance(e, Var))]
        parts = trace.inputs, variables, trace.results
        return Formula(name, *parts, program.target, program.estimates)

    def like(self, name: str, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> "Formula":
        own = as_results(name, results)
        return Formula(name, list(inputs), self.scalars, own, self.target, self.estimates)

    @property
    def trace(self) -> Trace:
        slots = {(SCALAR, at): var for at, var in enumerate(self.scalars)}
        return Trace(self.inputs, self.results, tuple, slots, [])

    def program(self, layouts: tuple[int | None, ...]) -> Program:
        """`layouts` has one entry for each input, as `Layouts` does."""
        return Program(self.trace, Layouts(layouts, (), ()), self.target, self.estimates)

    def kernel(self, layouts: tuple[int | None, ...]) -> Kernel:
        if layouts not in self._kernels:
            self._kernels[layouts] = kernel_for(self.program(layouts), self.name).kernel
        return self._kernels[layouts]

    def result_shapes(self, scalars: Sequence[Any]) -> list[tuple[int, ...]]:
        return self.trace.result_shapes(dict(zip(self.scalars, scalars, strict=True)))

    def training(self, needs: tuple[bool, ...]) -> "Training":
        """`needs` says which inputs need a gradient."""
        if needs not in self._trainings:
            with deep_recursion():
                self._trainings[needs] = Training(self, needs)
        return self._trainings[needs]


class Backward(NamedTuple):
    """Its formula takes the kept tensors at `reads`, then the heads at `heads`."""

    formula: Formula | None
    reads: list[int]
    heads: list[int]
    # The input that each of its results is the gradient of.
    targets: list[int]
    # The inputs whose gradient is just a head, with that head.
    passed: dict[int, int]


class Training:
    """`forward` gives the formula's results, and then whatever else the backward pass reads.

    Those are results like any other, so a second derivative can flow back through them.
    """

    def __init__(self, formula: Formula, needs: Sequence[bool]) -> None:
        self._wanted = [at for at, each in enumerate(needs) if each]
        self.forward, self._backwards = formula, dict[tuple[bool, ...], Backward]()
        _, gradients = self._gradients([each.dtype.is_float for each in formula.results])
        saved = _worth_saving(formula, [each for each in gradients if each is not None])
        results = [*formula.results, *(each for each in saved if each not in formula.results)]
        self.forward = formula.like(formula.name, formula.inputs, results)
        self._stand_ins = {each: placeholder(each.shape, each.dtype, each.name) for each in saved}
        read = _placeholders(_replaced(gradients, self._stand_ins))
        everything = [*formula.inputs, *results]
        # The positions, among the inputs and then the results, of what the backward pass reads.
        self.kept = [at for at, e in enumerate(everything) if self._stand_ins.get(e, e) in read]
        self._kept = [self._stand_ins.get(everything[at], everything[at]) for at in self.kept]

    def _gradients(self, present: Sequence[bool]) -> tuple[dict[int, Tensor], list[Tensor | None]]:
        results, inputs = self.forward.results, self.forward.inputs
        heads = {
            at: placeholder(each.shape, each.dtype, f"grad_{each.name}")
            for at, each in enumerate(results)
            if present[at]
        }
        outputs, sources = [results[at] for at in heads], [inputs[at] for at in self._wanted]
        return heads, vector_jacobian_product(outputs, [*heads.values()], sources)

    def backward(self, present: tuple[bool, ...]) -> Backward:
        """`present` says which of the forward pass's results have a gradient."""
        if present not in self._backwards:
            with deep_recursion():
                self._backwards[present] = self._backward(present)
        return self._backwards[present]

    def _backward(self, present: Sequence[bool]) -> Backward:
        heads, gradients = self._gradients(present)
        targets = [at for at, each in zip(self._wanted, gradients, strict=True) if each is not None]
        pairs = list(zip(targets, _replaced(gradients, self._stand_ins), strict=True))
        passed = {at: own for at, e in pairs for own, head in heads.items() if _copies(e, head)}
        targets = [at for at in targets if at not in passed]
        results = _in_one_pass([each for at, each in pairs if at not in passed])
        read, name = _placeholders(results), self.forward.name
        reads = [at for at, each in enumerate(self._kept) if each in read]
        used = [at for at, each in heads.items() if each in read]
        inputs = [*(self._kept[at] for at in reads), *(heads[at] for at in used)]
        if missing := sorted(each.name for each in read.difference(inputs)):
            raise ExpressionError(
                f"a higher derivative of {name} needs {missing[0]}, which the first did not keep",
                hint="have the backward formula read only the arguments and the result",
            )
        formula = self.forward.like(f"{name}_backward", inputs, results) if results else None
        return Backward(formula, reads, used, targets, passed)


def _placeholders(tensors: Sequence[Tensor]) -> set[Tensor]:
    operations = producers_first([each.op for each in tensors])
    states = {e for op in operations if isinstance(op, ScanOp) for e in op.state_placeholder}
    return {op.output(0) for op in operations if isinstance(op, PlaceholderOp)} - states


def _copies(tensor: Tensor, source: Tensor) -> bool:
    while isinstance(op := tensor.op, ComputeOp) and not backward_of(op):
        load = indexed(op).body[tensor.value_index]
        if not (isinstance(load, Load) and isinstance(load.source, Tensor)):
            return False
        is_alike = load is Load(load.source, [*map(position_of, op.axis)])
        if not is_alike or _sizes(load.source) != _sizes(tensor):
            return False
        tensor = load.source
    return tensor is source


def _sizes(tensor: Tensor) -> tuple[int, ...]:
    return tuple(size_of(each).serial for each in tensor.shape)


def _in_one_pass(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Elementwise tensors of one shape become one stage, which reads what they share only once."""
    groups: dict[tuple[int, ...], list[Tensor]] = {}
    for each in dict.fromkeys(tensors):
        if isinstance(each.op, ComputeOp) and each.op.reduction is None and each.shape:
            groups.setdefault(_sizes(each), []).append(each)
    merged: dict[Tensor, Tensor] = {}
    for group in (each for each in groups.values() if len(each) > 1):
        loops, name = loops_over(group[0].shape), "_and_".join(each.name for each in group)
        body = [Load(each, list(loops)) for each in group]
        merged.update(zip(group, stages(name, loops, body, group[0].shape), strict=True))
    return [merged.get(each, each) for each in tensors]


def _worth_saving(formula: Formula, gradients: Sequence[Tensor]) -> list[Tensor]:
    """The results, and the costly stages, that the gradients read. The rest is computed again."""
    outputs = [each.op for each in formula.results]
    forward, sizes = producers_first(outputs), Sizes(formula.inputs, formula.estimates)

    def size(tensor: Tensor) -> int:
        return math.prod(map(sizes.of, tensor.shape)) * tensor.dtype.bytes

    limit = _LARGEST_SAVED_SHARE * sum(map(size, (*formula.inputs, *formula.results)))
    whole = valid_everywhere(forward, outputs)
    scores = Scores(outputs, sizes).recomputed
    saveable, unsure = set[Operation](), set[Operation]()
    for op in (each for each in forward if not isinstance(each, PlaceholderOp)):
        reduction = op.reduction if isinstance(op, ComputeOp) else None
        is_cheap = isinstance(op, ComputeOp) and reduction is None and not backward_of(op)
        is_safe = op in whole and op not in scores and sum(map(size, op.outputs)) <= limit
        # A sum that is computed again may round otherwise, and no longer equal a saved maximum.
        follows = any(each.op in unsure for each in op.input_tensors)
        is_exact = not follows or (reduction is not None and is_sum(reduction.combiner))
        if is_safe and is_exact and (op in outputs or not is_cheap):
            saveable.add(op)
        elif follows or not is_cheap:
            unsure.add(op)
    found, seen, pending = list[Tensor](), set[Tensor](), list(gradients)
    while pending:
        if (tensor := pending.pop()) not in seen:
            seen.add(tensor)
            is_saved = tensor.op in saveable
            found += [tensor] * is_saved
            pending += [] if is_saved else tensor.op.input_tensors
    return found


def _replaced(tensors: Collection[Tensor | None], new: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """The tensors, computed from others. Hand-written code keeps the inputs that it has."""
    given = [each for each in tensors if each is not None]
    copies: dict[Indexable, Tensor] = dict(new.items())
    for op in producers_first([each.op for each in given]):
        if not any(each in copies for each in op.input_tensors):
            continue
        if isinstance(op, ComputeOp):
            copy: Operation = op.with_body([*map(redirection(copies), op.body)])
        elif isinstance(op, ScanOp):
            init, update = ([copies.get(e, e) for e in each] for each in (op.init, op.update))
            copy = ScanOp(op.name, (init, update, op.state_placeholder), [], op.tag, op.attrs)
        else:
            continue
        copies = dict(zip(op.outputs, copy.outputs, strict=True)) | copies
    return [copies.get(each, each) for each in given]
