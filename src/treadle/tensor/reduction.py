"""Reducers such as `te.sum`, and the `Reduce` expression."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from treadle.errors import ExpressionError
from treadle.ir import tracing
from treadle.ir.dtypes import FLOAT32, INT64, UINT64, DType, Kind
from treadle.ir.equality import in_formula
from treadle.ir.expr import TRUE, Binary, Call, Expr, Op, Operand, Select, Var
from treadle.ir.ops import (
    as_condition,
    as_expr,
    as_operand,
    binary,
    cast,
    const,
    max_value,
    meet,
    min_value,
)
from treadle.ir.walk import post_order, substitution
from treadle.tensor.arguments import as_list
from treadle.tensor.axis import AxisKind, AxisVar, IterVar, Range
from treadle.tensor.whole import WholeTensor, is_whole, on_tensors, reduced

_ROUNDING = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.DIV})


@dataclass(frozen=True, eq=False)
class Combiner:
    """A reducer at given dtypes: `results` in terms of the accumulators, `totals`, and `terms`."""

    name: str
    totals: tuple[Var, ...]
    terms: tuple[Var, ...]
    results: tuple[Expr, ...]
    identity: tuple[Expr, ...]
    # Sum, min, max, argmin and argmax, which are known to allow any order and any grouping.
    is_built_in: bool
    # The same reducer with float32 for 16-bit floats, if each update would otherwise round.
    widened: Combiner | None = None

    @property
    def accumulating(self) -> Combiner:
        """This reducer at the dtypes of its accumulators."""
        return self.widened or self

    @property
    def plain_sums(self) -> list[int]:
        """The positions of the accumulators that are only added to, and that no other reads."""

        def is_sum(accumulator: Var, result: Expr) -> bool:
            if not isinstance(result, Binary) or result.op is not Op.ADD:
                return False
            addends = [each for each in result.operands if each is not accumulator]
            readers = [each for each in (*self.results, *addends) if accumulator in each.variables]
            return len(addends) == len(readers) == 1

        pairs = enumerate(zip(self.totals, self.results, strict=True))
        return [at for at, pair in pairs if is_sum(*pair)]

    def combine(self, accumulators: Sequence[Expr], terms: Sequence[Expr]) -> list[Expr]:
        bind = substitution(
            dict(zip(self.totals + self.terms, [*accumulators, *terms], strict=True))
        )
        return [bind(result) for result in self.results]


class Reduce(Expr):
    """One output of a reduction. It has its own copy of the axes' ranges, which schedules rewrite.

    Its operands are in the order that `input_tensors` promises. Its dtype is the reducer's, which
    is narrower than that of the source where it merges the partial sums of 16-bit floats.
    """

    __slots__ = ("axis", "combiner", "condition", "init", "ranges", "source", "value_index")
    is_reduction = True

    combiner: Combiner
    axis: tuple[IterVar, ...]
    ranges: tuple[Range, ...]
    source: tuple[Expr, ...]
    init: tuple[Expr, ...]
    condition: Expr
    value_index: int

    def __new__(
        cls,
        combiner: Combiner,
        axis: Sequence[IterVar],
        ranges: Sequence[Range],
        source: Sequence[Expr],
        init: Sequence[Expr] = (),
        condition: Expr = TRUE,
        value_index: int = 0,
    ) -> Self:
        bounds = [bound for span in ranges for bound in (span.min, span.extent)]
        return cls._intern(
            combiner.totals[value_index].dtype,
            (*bounds, *source, *init, condition),
            (id(combiner), *map(id, axis), value_index),
            combiner=combiner,
            axis=tuple(axis),
            ranges=tuple(ranges),
            source=tuple(source),
            init=tuple(init),
            condition=condition,
            value_index=value_index,
        )

    def with_operands(self, operands: Sequence[Expr]) -> Reduce:
        first, last = 2 * len(self.axis), 2 * len(self.axis) + len(self.source)
        ranges = [Range(*operands[at : at + 2]) for at in range(0, first, 2)]
        source, init, condition = operands[first:last], operands[last:-1], operands[-1]
        return Reduce(self.combiner, self.axis, ranges, source, init, condition, self.value_index)

    def outputs(self) -> tuple[Reduce, ...]:
        """This reduction's outputs, one for each source."""
        parts = self.combiner, self.axis, self.ranges, self.source, self.init, self.condition
        return tuple(Reduce(*parts, position) for position in range(len(self.source)))

    def __repr__(self) -> str:
        source = self.source[0] if len(self.source) == 1 else self.source
        where = "" if self.condition is TRUE else f", where={self.condition}"
        init = f", init={list(self.init)}" if self.init else ""
        return f"{self.combiner.name}({source}, axis={list(self.axis)}{where}{init})"


def _is_half(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits == 16


def _gains_from_float32(combiner: Combiner) -> bool:
    """Whether it rounds 16-bit accumulators, and does nothing that depends on their width."""
    nodes = list(post_order(combiner.results))
    if any(e.has_calls or (isinstance(e, Call) and e.name == "reinterpret") for e in nodes):
        return False
    halves = {each for each in combiner.totals if _is_half(each.dtype)}
    return any(
        isinstance(node, Call) or (isinstance(node, Binary) and node.op in _ROUNDING)
        for node in nodes
        if node.dtype.is_float and not halves.isdisjoint(node.variables)
    )


def _reduces_a_tensor(expr: object, axis: object) -> bool:
    """Whether the call is as in NumPy, on a whole tensor and the numbers of its dimensions."""
    return isinstance(expr, WholeTensor) and not any(isinstance(e, IterVar) for e in as_list(axis))


def _is_lone_element(expr: object) -> bool:
    """Whether it is such as `x[-1]` in a `jit` function, where it stands for a tensor of rank 0."""
    if not isinstance(expr, Operand) or tracing.current.get() is None or in_formula.get():
        return False
    return not any(isinstance(var, AxisVar) for var in expr.as_expr().variables)


class CommReducer:
    """A reducer, such as `te.sum`. Without an axis it combines its arguments elementwise."""

    def __init__(
        self,
        fcombine: Callable[[Any, Any], Any],
        fidentity: Callable[..., Any],
        name: str,
        is_built_in: bool = False,
    ) -> None:
        self._fcombine, self._fidentity = fcombine, fidentity
        self.__name__, self._is_built_in = name, is_built_in
        self._is_binary = is_built_in and isinstance(fcombine, functools.partial)

    def __call__(self, expr: Any, *more: Any, **options: Any) -> Any:
        """Reduce as in `(expr, axis, where=None, init=None)`, or combine two or more operands.

        A whole tensor is reduced as in `(tensor, axis=None, keepdims=False)`.
        """
        is_plain = not more and options.keys() <= {"axis", "keepdims"}
        if is_plain and _reduces_a_tensor(expr, options.get("axis")):
            return reduced(self.__name__, self._reduce_elements, expr, **options)
        if is_plain and options.get("axis") is None and _is_lone_element(expr):
            return self._reduce_elements(as_expr(expr), [])
        first = more[0] if more else None
        if self is sum_reducer and isinstance(first, int) and is_whole(expr):
            raise ExpressionError(
                f"sum would add {first} to each element of {expr.name}",
                hint=f"write axis={first} to reduce that dimension",
            )
        has_axis = isinstance(first, tuple | list) or (isinstance(first, IterVar) and first.reduces)
        operands = [expr, *more] if more else as_list(expr)
        if not has_axis and not options and len(operands) > (not isinstance(expr, tuple | list)):
            return on_tensors(self._combine, self.__name__)(*operands)
        try:
            given = inspect.signature(self._reduce).bind(expr, *more, **options)
        except TypeError as error:
            raise ExpressionError(
                f"{self.__name__} cannot take these arguments: {error}",
                hint="pass axis=te.reduce_axis((begin, end)), or a second operand",
            ) from None
        return self._reduce(*given.args, **given.kwargs)

    def _reduce_elements(self, element: Expr, axes: list[IterVar]) -> Any:
        """As in NumPy, a whole tensor of integers or bools is summed in 64 bits."""
        if self is sum_reducer and not element.dtype.is_float:
            element = cast(element, UINT64 if element.dtype.kind is Kind.UINT else INT64)
        return self._reduce(element, axes) if axes else element

    def _combine(self, *operands: Any) -> Expr:
        return as_operand(functools.reduce(self._fcombine, operands))

    def _reduce(self, expr: Any, axis: Any, where: Any = None, init: Any = None) -> Any:
        axes = as_list(axis)
        ranges = self._ranges(axes)
        is_tuple = isinstance(expr, tuple | list)
        # A weak term takes the float dtype of its starting value.
        starts = dict(enumerate(() if init is None else as_list(init)))
        source = [
            meet(e, as_operand(starts.get(at, e)).dtype) for at, e in enumerate(as_list(expr))
        ]
        if not source:
            raise ExpressionError(f"{self.__name__} was given nothing to reduce")
        dtypes = [each.dtype for each in source]
        start = () if init is None else self._typed(init, dtypes, "init")
        condition = TRUE if where is None else as_condition(where)
        if condition.dtype.lanes > 1:
            raise ExpressionError(f"the where of {self.__name__} must be one bool, not a vector")
        for running in axes:
            if any(running.var in each.variables for each in start):
                raise ExpressionError(
                    f"the init of {self.__name__} uses {running.name}, but it is applied once, "
                    "before that axis runs"
                )
        combiner = self._combiner(dtypes, is_tuple)
        if _gains_from_float32(combiner):
            wide = [FLOAT32.with_lanes(t.lanes) if _is_half(t) else t for t in dtypes]
            # An identity such as te.min_value must stay that of the declared dtype.
            identity = tuple(map(cast, combiner.identity, wide))
            widened = replace(self._combiner(wide, is_tuple), identity=identity)
            combiner = replace(combiner, widened=widened)
        outputs = Reduce(combiner, axes, ranges, source, start, condition).outputs()
        return outputs if is_tuple else outputs[0]

    def _ranges(self, axes: list[Any]) -> list[Range]:
        ranges = []
        for position, axis in enumerate(axes):
            if not isinstance(axis, IterVar) or axis.kind is not AxisKind.REDUCE or not axis.dom:
                raise ExpressionError(
                    f"{self.__name__} cannot reduce over {axis!r}",
                    hint="make each axis with te.reduce_axis((begin, end))",
                )
            for later in axes[position + 1 :]:
                if later is axis:
                    raise ExpressionError(f"{self.__name__} lists the axis {axis.name} twice")
                used = axis.dom.min.variables | axis.dom.extent.variables
                if isinstance(later, IterVar) and later.var in used:
                    raise ExpressionError(
                        f"the bounds of {axis.name} depend on {later.name}, which comes after it",
                        hint=f"list {later.name} before {axis.name}",
                    )
            ranges.append(axis.dom)
        return ranges

    def _combiner(self, dtypes: list[DType], is_tuple: bool) -> Combiner:
        if self._is_binary and len(dtypes) > 1:
            raise ExpressionError(
                f"{self.__name__} reduces one value, not {len(dtypes)}",
                hint="use te.comm_reducer to reduce a tuple",
            )
        accumulators = tuple(Var("total", dtype) for dtype in dtypes)
        terms = tuple(Var("term", dtype) for dtype in dtypes)
        as_tuples = is_tuple and not self._is_binary
        operands = (accumulators, terms) if as_tuples else accumulators + terms
        combined = self._apply(self._fcombine, operands, "fcombine")
        results = self._typed(combined, dtypes, "fcombine")
        identity = self._typed(
            self._apply(self._fidentity, dtypes, "fidentity"), dtypes, "fidentity"
        )
        for each in results + identity:
            if each.has_loads or any(isinstance(var, AxisVar) for var in each.variables):
                raise ExpressionError(
                    f"the reducer {self.__name__} uses a tensor or an axis in {each}",
                    hint="pass that value to the reducer as one more operand, or as init",
                )
        return Combiner(self.__name__, accumulators, terms, results, identity, self._is_built_in)

    def _apply(self, function: Callable[..., Any], operands: Sequence[Any], role: str) -> Any:
        try:
            with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
                inspect.signature(function).bind(*operands)
        except TypeError:
            raise ExpressionError(
                f"the {role} of {self.__name__} must take {len(operands)} parameters"
            ) from None
        return function(*operands)

    def _typed(self, given: Any, dtypes: list[DType], role: str) -> tuple[Expr, ...]:
        values = as_list(given)
        if len(values) != len(dtypes):
            raise ExpressionError(
                f"the {role} of {self.__name__} gives {len(values)} values, not {len(dtypes)}"
            )
        for value, dtype in zip(values, dtypes, strict=True):
            is_whole = isinstance(value, float) and value.is_integer()
            if not dtype.is_float and not is_whole and as_expr(value).dtype.is_float:
                raise ExpressionError(
                    f"the {role} of {self.__name__} gives the float {value} for a {dtype} operand",
                    hint="convert the operand with .astype, since the accumulator has its dtype",
                )
        return tuple(cast(value, dtype) for value, dtype in zip(values, dtypes, strict=True))


def comm_reducer(
    fcombine: Callable[[Any, Any], Any], fidentity: Callable[..., Any], name: str = "reduce"
) -> CommReducer:
    """Define a reducer from `fcombine(accumulator, term)` and `fidentity(*dtypes)`."""
    if not (callable(fcombine) and callable(fidentity)):
        raise ExpressionError(
            f"the reducer {name} needs two functions",
            hint="write te.comm_reducer(lambda x, y: x * y, lambda t: tir.const(1, t))",
        )
    return CommReducer(fcombine, fidentity, name)


def _built_in(op: Op, name: str, identity: Callable[[DType], Expr]) -> CommReducer:
    return CommReducer(functools.partial(binary, op), identity, name, is_built_in=True)


sum_reducer = _built_in(Op.ADD, "sum", lambda t: const(0, t))
max_reducer = _built_in(
    Op.MAX, "max", lambda t: const(-math.inf, t) if t.is_float else min_value(t)
)
min_reducer = _built_in(Op.MIN, "min", lambda t: const(math.inf, t) if t.is_float else max_value(t))


def _arg_reducer(name: str, beats: Op, plain: CommReducer) -> Callable[..., Any]:
    def combine(best: Sequence[Expr], new: Sequence[Expr]) -> list[Expr]:
        is_earlier = new[0] < best[0]
        wins = binary(beats, new[1], best[1]) | (new[1].equal(best[1]) & is_earlier)
        if new[1].dtype.is_float:
            wins |= binary(Op.NE, new[1], new[1]) & (best[1].equal(best[1]) | is_earlier)
        return [Select(wins, *pair) for pair in zip(new, best, strict=True)]

    reducer = CommReducer(combine, lambda at, t: (max_value(at), plain._fidentity(t)), name, True)

    def position(expr: Any, axis: Any = None, where: Any = None, keepdims: bool = False) -> Any:
        if _reduces_a_tensor(expr, axis) and where is None:
            return reduced(name, position, expr, axis, keepdims)
        axes = as_list(axis)
        index: Expr = const(0)
        for each, span in zip(axes, reducer._ranges(axes), strict=True):
            index = each.var if each is axes[0] else index * span.extent + (each.var - span.min)
        return reducer((index, as_expr(expr)), axis=axes, where=where)[0] if axes else index

    position.__name__ = position.__qualname__ = name
    position.__doc__ = (
        f"The value of `axis` at which `expr` first has its {plain.__name__}, or is first NaN."
    )
    return position


argmax = _arg_reducer("argmax", Op.GT, max_reducer)
argmin = _arg_reducer("argmin", Op.LT, min_reducer)
