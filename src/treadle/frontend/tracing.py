"""Trace a function: call it on placeholders, and record what it assumed of their sizes."""

import dis
import functools
import inspect
import numbers
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.arith.evaluate import evaluate
from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index, with_indices
from treadle.autodiff.custom import Backward, with_backward
from treadle.errors import ArgumentError, ExpressionError, Source, TreadleError
from treadle.frontend.arguments import Call
from treadle.frontend.floats import RunTimeFloat
from treadle.ir import tracing
from treadle.ir.dtypes import FLOAT32, FLOAT64
from treadle.ir.expr import Binary, Expr, IntImm, Op, Operand, SizeVar, Var
from treadle.ir.ops import cast, const, invert
from treadle.ir.walk import loads, post_order
from treadle.tensor.declare import compute, placeholder
from treadle.tensor.operation import (
    ComputeOp,
    PlaceholderOp,
    Tensor,
    TensorSlice,
    producers_first,
)

# An array's position and a dimension of it; or -1 and the position of a run-time scalar.
Slot = tuple[int, int]
SCALAR = -1


def value_in(call: Call, slot: Slot) -> Any:
    array, at = slot
    return call.scalars[at].value if array == SCALAR else call.arrays[array].spec.shape[at]


def _evaluated(exprs: Sequence[Expr], values: Mapping[Var, Any]) -> list[Any]:
    def value_of(var: Any) -> Any:
        return np.array([values[var]])

    return [each.item() for each in evaluate(exprs, value_of)]


def _rounds_more_than_python(condition: Expr) -> bool:
    """Whether it has a weak float, such as `n * 0.1`, that was settled as a float32."""
    is_typed = any(e.dtype.is_float and e.dtype is not FLOAT64 for e in condition.variables)
    return not is_typed and any(node.dtype is FLOAT32 for node in post_order([condition]))


class _Tracer:
    """Answers Python's questions from the values of one call."""

    def __init__(self, values: Mapping[Var, Any]) -> None:
        self._values = values
        self.guards: dict[int, Expr] = {}
        # The variables whose own value was asked for, and the pairs that were found equal.
        self.fixed: set[Var] = set()
        self.equal: list[tuple[Var, Var]] = []

    def knows(self, expr: Expr) -> bool:
        is_plain = not (expr.has_loads or expr.has_calls or expr.has_reductions)
        return is_plain and bool(expr.variables) and all(e in self._values for e in expr.variables)

    def holds(self, condition: Expr) -> bool:
        exact = with_indices(condition, set(condition.variables), Facts())
        (answer,) = _evaluated([exact], self._values)
        match condition:
            case Binary(Op.EQ | Op.NE as op, a, b) if answer == (op is Op.EQ):
                if isinstance(a, SizeVar) and isinstance(b, SizeVar):
                    self.equal += [(a, b)] * (a is not b)
                elif {type(a), type(b)} == {SizeVar, IntImm}:
                    self.fixed |= condition.variables
        if _rounds_more_than_python(condition):
            self.fixed |= condition.variables
        guard = exact if answer else invert(exact)
        self.guards[guard.serial] = guard
        return bool(answer)

    def value_of(self, expr: Expr) -> int | float:
        self.fixed |= expr.variables
        exact = cast(expr, FLOAT64) if expr.dtype.is_float else to_index(expr)
        value: int | float = _evaluated([exact], self._values)[0]
        return value


@dataclass(frozen=True, eq=False)
class Trace:
    """A function's formula, for every call of one structure that it `serves`."""

    inputs: list[Tensor]
    results: list[Tensor]
    # Puts the results' arrays in the form that the function returns. None for a single one.
    pack: Callable[[list[Any]], Any] | None
    # The variable of each size and run-time scalar, or else its constant value.
    slots: dict[Slot, Any]
    guards: list[Expr]

    @property
    def scalars(self) -> dict[int, Var]:
        """The kernel's scalar arguments, by their position in `Call.scalars`."""
        return {
            at: e for (array, at), e in self.slots.items() if array == SCALAR and isinstance(e, Var)
        }

    @property
    def is_constant(self) -> bool:
        return not any(isinstance(each, Var) for each in self.slots.values())

    @property
    def tests_floats(self) -> bool:
        """Whether it serves only some values of a float."""
        is_fixed = any(isinstance(each, float | np.generic) for each in self.slots.values())
        return is_fixed or any(e.dtype.is_float for guard in self.guards for e in guard.variables)

    def values(self, call: Call) -> dict[Var, Any] | None:
        """The value of each variable, if this trace serves the call."""
        values: dict[Var, Any] = {}
        for slot, wanted in self.slots.items():
            value = value_in(call, slot)
            if not isinstance(wanted, Var):
                if repr(value) != repr(wanted):
                    return None
            elif wanted not in values:
                values[wanted] = value
            elif values[wanted] != value:
                return None
            if isinstance(wanted, SizeVar) and value > wanted.dtype.limits[1]:
                return None
        if self.guards and not all(_evaluated(self.guards, values)):
            return None
        is_negative = any(size < 0 for shape in self.result_shapes(values) for size in shape)
        return None if is_negative else values

    def result_shapes(self, values: Mapping[Var, Any]) -> list[tuple[int, ...]]:
        def size(expr: Expr) -> int:
            if isinstance(expr, IntImm):
                return expr.value
            return int(
                values[expr] if isinstance(expr, Var) else _evaluated([to_index(expr)], values)[0]
            )

        lanes = [(each.dtype.lanes,) * (each.dtype.lanes > 1) for each in self.results]
        return [(*map(size, e.shape), *last) for e, last in zip(self.results, lanes, strict=True)]


def _as_result(function: str, value: Any, earlier: Collection[Tensor]) -> Tensor:
    """A tensor with a stage of its own, which the kernel can write to one array."""
    if isinstance(value, Operand | numbers.Real):
        return compute((), lambda: value, name="out")  # type: ignore[no-any-return]
    if not isinstance(value, Tensor):
        raise ExpressionError(
            f"{function} must return a tensor or a tuple of them, not {type(value).__name__}",
            hint="return what te.compute gives, or an expression of whole tensors",
        )
    is_taken = any(value is each for each in earlier)
    if is_taken or isinstance(value, TensorSlice) or isinstance(value.op, PlaceholderOp):
        return compute(value.shape, value, name="out")  # type: ignore[no-any-return]
    if value.name == "compute" and value.op.num_outputs == 1:
        value.name = value.op.name = "out"
    return value


def as_results(function: str, values: Sequence[Any]) -> list[Tensor]:
    results: list[Tensor] = []
    for each in values:
        results.append(_as_result(function, each, results))
    return results


def _results(
    function: str, returned: Any
) -> tuple[list[Tensor], Callable[[list[Any]], Any] | None]:
    is_several = isinstance(returned, tuple | list) and len(returned) > 0
    results = as_results(function, returned if is_several else [returned])
    return results, getattr(type(returned), "_make", type(returned)) if is_several else None


def on_tensors(function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    """Call the function on te tensors, inside another's trace or in a program of the user's."""
    if tracing.current.get() is not None:
        return function(*args, **kwargs)
    token = tracing.current.set(_Tracer({}))
    try:
        returned = function(*args, **kwargs)
    finally:
        tracing.current.reset(token)
    results, pack = _results(name, returned)
    return pack(results) if pack else results[0]


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, tuple | list | Mapping):
        items = value.values() if isinstance(value, Mapping) else value
        return [tensor for each in items for tensor in _tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def with_rule(
    function: Callable[..., Any], rule: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call the function, and have gradients go through its results as `rule` says."""
    name = getattr(function, "__name__", "function")
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    results, pack = _results(name, function(*args, **kwargs))
    inputs = _tensors_in(bound.arguments)

    def gradients(at: int, head: Tensor) -> Sequence[Tensor | None]:
        zeros = (compute(e.shape, lambda *_, e=e: const(0, e.dtype), "zeros") for e in results)
        heads = [head if own == at else each for own, each in enumerate(zeros)]
        given = [pack(each) if pack else each[0] for each in (heads, list(made))]
        token = tracing.current.set(tracer)
        try:
            returned = rule(*given, *bound.args, **bound.kwargs)
        finally:
            tracing.current.reset(token)
        return returned if isinstance(returned, tuple | list) else [returned]

    # The trace is settled by then, so the rule cannot ask for the value of a symbolic size.
    tracer = _Tracer({})
    made = [
        with_backward(each, Backward(inputs, functools.partial(gradients, at)), name)
        for at, each in enumerate(results)
    ]
    return pack(list(made)) if pack else made[0]


@functools.cache
def _also(kind: Any) -> type[ArgumentError]:
    return type("ArgumentError", (ArgumentError, kind), {"__module__": ArgumentError.__module__})


def _explained(error: Exception, call: Call) -> Exception:
    """Python's own complaint mostly comes from an argument of the wrong kind or rank."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    is_deliberate = dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("RAISE_VARARGS", "RERAISE")
    if isinstance(error, TreadleError):
        error.message += f", in {call.describe()}"
    elif not is_deliberate and type(error) in (AttributeError, IndexError, TypeError, ValueError):
        kind: Any = type(error)
        return _also(kind)(
            f"cannot trace {call.describe()}: {error}",
            source=Source(frame.f_code.co_filename, line),
            hint="check that each argument is of the kind and the rank that this line expects",
        )
    return error


def _attempt(
    function: Callable[..., Any], call: Call, symbolic: Mapping[Slot, Slot]
) -> tuple[Trace, _Tracer]:
    """`symbolic` maps each slot that has a variable to the first one that shares it."""
    slots: dict[Slot, Any] = {}
    for at, each in enumerate(call.arrays):
        for dimension, size in enumerate(each.spec.shape):
            if (first := symbolic.get(slot := (at, dimension))) is None or size >= 2**31:
                slots[slot] = size
            else:
                name = f"{each.name}.shape[{dimension}]"
                slots[slot] = SizeVar(name) if first == slot else slots[first]
    scalars = []
    for at, (name, value, dtype) in enumerate(call.scalars):
        if (SCALAR, at) in symbolic:
            value = Var(name, dtype or FLOAT64)  # noqa: PLW2901
            value.is_size = value.dtype.is_integer
        slots[SCALAR, at] = value
        is_weak = isinstance(value, Var) and dtype is None
        scalars.append(RunTimeFloat(value) if is_weak else value)
    inputs = [
        placeholder([slots[at, e] for e in range(len(each.spec.shape))], each.dtype, each.name)
        for at, each in enumerate(call.arrays)
    ]
    tracer = _Tracer({e: value_in(call, slot) for slot, e in slots.items() if isinstance(e, Var)})
    bound: inspect.BoundArguments = call.with_values(inputs, scalars)
    token = tracing.current.set(tracer)
    try:
        returned = function(*bound.args, **bound.kwargs)
    finally:
        tracing.current.reset(token)
    results, pack = _results(call.function, returned)
    return Trace(inputs, results, pack, slots, list(tracer.guards.values())), tracer


def _sizes_in_step(trace: Trace, call: Call) -> Iterator[tuple[Var, Var]]:
    """Pairs of equal sizes, where an axis as long as one runs along a dimension of the other."""
    values: dict[Any, int] = {
        e: value_in(call, at) for at, e in trace.slots.items() if isinstance(e, SizeVar)
    }
    for op in producers_first([each.op for each in trace.results]) if len(values) > 1 else ():
        if isinstance(op, ComputeOp):
            axes = (*op.axis, *op.reduce_axis)
            extents = {id(each.var): each.dom.extent for each in axes if each.dom}
            for load in loads(op.body):
                for index, size in zip(load.indices, load.source.shape, strict=True):
                    extent = extents.get(id(index))
                    if not (isinstance(extent, SizeVar) and isinstance(size, SizeVar)):
                        continue
                    if extent is not size and values.get(extent, -1) == values.get(size):
                        yield extent, size


def _settled(function: Callable[..., Any], call: Call, wanted: Collection[Slot]) -> Trace:
    """Trace again until no variable is found to have one value, or to equal another."""
    symbolic = {slot: slot for slot in wanted}
    while True:
        trace, tracer = _attempt(function, call, symbolic)
        equal = [*tracer.equal, *_sizes_in_step(trace, call)]
        if not (tracer.fixed or equal):
            return trace
        first = {
            trace.slots[slot]: symbolic[slot]
            for slot in symbolic
            if isinstance(trace.slots[slot], Var)
        }
        for a, b in equal:
            kept, merged = sorted((symbolic[first[a]], symbolic[first[b]]))
            symbolic = {slot: kept if e == merged else e for slot, e in symbolic.items()}
        fixed = {symbolic[first[var]] for var in tracer.fixed}
        symbolic = {slot: each for slot, each in symbolic.items() if each not in fixed}


def trace(function: Callable[..., Any], call: Call, sizes: Collection[Slot]) -> Trace:
    """`sizes` and the scalars become variables, as far as the function lets them."""
    scalars = [(SCALAR, at) for at in range(len(call.scalars))]
    for wanted in dict.fromkeys([(*sizes, *scalars), (*scalars,), (*sizes,)]):
        # Code that needs a real number fails in ways of its own. A real mistake comes back below.
        if wanted:
            try:
                made = _settled(function, call, wanted)
            except Exception:
                continue
            if made.values(call) is not None:
                return made
    return constant_trace(function, call)


def constant_trace(function: Callable[..., Any], call: Call) -> Trace:
    try:
        return _attempt(function, call, {})[0]
    except Exception as error:
        if (explained := _explained(error, call)) is error:
            raise
        raise explained from error
