"""Copies of a program that round differently, which bound the answers that count as correct."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treadle import te, tir
from treadle.ir.calls import Extern, Text
from treadle.ir.dtypes import FLOAT32, FLOAT64, HANDLE, DType
from treadle.ir.expr import Call, Cast, Expr, FloatImm, Indexable, Load, Op, Var
from treadle.ir.ops import binary, cast, const, negative
from treadle.ir.stmt import Block, Let, Stmt, Store
from treadle.ir.walk import (
    all_expressions,
    declared_buffers,
    map_bodies,
    map_expressions,
    post_order,
    redirection,
    substitution,
    used_buffers,
)
from treadle.schedule.reducer_laws import order_counterexample
from treadle.tensor.buffers import DeclaredBuffer
from treadle.tensor.extern import ExternOp
from treadle.tensor.operation import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first
from treadle.tensor.reduction import Combiner, Reduce
from treadle.tensor.scan import ScanOp
from treadle.tune.inputs import is_output

# The fractional parts of its multiples are evenly spread.
_GOLDEN_RATIO = (1 + 5**0.5) / 2
# Two sums that nearly tie change places only if their errors differ, so a program that gives
# integers, such as an argmax, is tried with errors this many times larger.
_FOR_INTEGERS = 16


class Variant(enum.Enum):
    # In float64 throughout, but for the casts that the formula asks for.
    EXACT = enum.auto()
    # Each sum adds one term at a time, which is the least accurate order that a schedule gives.
    IN_ORDER = enum.auto()
    # Each sum is off by a likely bound on its rounding error. BELOW also breaks ties the other way.
    ABOVE = enum.auto()
    BELOW = enum.auto()


def _double(dtype: DType) -> DType:
    return FLOAT64.with_lanes(dtype.lanes) if dtype.is_float else dtype


def _accumulator(dtype: DType) -> DType:
    return FLOAT32.with_lanes(dtype.lanes) if dtype.is_float and dtype.bits == 16 else dtype


class _Retyper:
    """Rewrites expressions to compute in wider floats. `sources` says what loads read instead."""

    def __init__(self, widened: Callable[[DType], DType], sources: dict[Any, Any]) -> None:
        self._widened, self._sources = widened, sources
        self._done: dict[int, Expr] = {}

    def bind(self, var: Var) -> Var:
        dtype = self._widened(var.dtype)
        copy = self._done[var.serial] = var if dtype is var.dtype else Var(var.name, dtype)
        return copy

    def __call__(self, root: Expr) -> Expr:
        done = self._done
        for node in post_order([root], lambda x: () if x.serial in done else x.operands):
            if node.serial not in done:
                made = self._rebuilt(node, [done[each.serial] for each in node.operands])
                done[node.serial] = cast(made, self._widened(node.dtype))
        return done[root.serial]

    def _rebuilt(self, node: Expr, operands: list[Expr]) -> Expr:
        match node:
            case FloatImm():
                return FloatImm(self._widened(node.dtype), node.value)
            case Load(source):
                return Load(self._sources.get(source, source), operands)
            case Cast(value) if value.dtype.is_float and value.dtype.bits < node.dtype.bits:
                return operands[0] if node.dtype.is_float else cast(operands[0], node.dtype)
            case Cast():
                return cast(operands[0], node.dtype)
            case Extern() | Call("reinterpret"):
                pairs = zip(operands, node.operands, strict=True)
                return node.with_operands([cast(new, old.dtype) for new, old in pairs])
            case Call(name):
                return Call(self._widened(node.dtype), name, operands)
        return node.with_operands(operands)

    def combiner(self, old: Combiner) -> Combiner:
        totals, terms = (tuple(map(self.bind, each)) for each in (old.totals, old.terms))
        results, identity = (tuple(map(self, each)) for each in (old.results, old.identity))
        return Combiner(old.name, totals, terms, results, identity, old.is_built_in)

    def statement(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, Let):
            return Let(self.bind(stmt.var), self(stmt.value), self.statement(stmt.body))
        stmt = map_bodies(map_expressions(stmt, self), self.statement)
        if isinstance(stmt, Store):
            return replace(stmt, buffer=self._sources[stmt.buffer])
        if isinstance(stmt, Block):
            return replace(stmt, buffers=tuple(self._sources[each] for each in stmt.buffers))
        return stmt


def _takes_addresses(roots: Sequence[Expr]) -> bool:
    """Foreign code that is given memory expects the declared dtypes there."""
    return any(x.dtype is HANDLE and not isinstance(x, Text) for x in post_order(roots))


def _float_sums(combiner: Combiner) -> list[int]:
    return [at for at in combiner.plain_sums if combiner.totals[at].dtype.is_float]


def _sequential(combiner: Combiner) -> Combiner:
    """The same reducer, in a form that the compiler does not take for a sum and add in blocks."""
    results = list(combiner.results)
    for at in _float_sums(combiner):
        first, second = results[at].operands
        results[at] = binary(Op.SUB, first, negative(second))
    return replace(combiner, results=tuple(results), is_built_in=False)


def _backwards(reduction: Reduce) -> Callable[[Expr], Expr]:
    """A substitution that reverses the order of the terms, if a schedule may reorder them."""
    axes = {axis.var for axis in reduction.axis}
    is_box = all(axes.isdisjoint(x.min.variables | x.extent.variables) for x in reduction.ranges)
    if reduction.combiner.is_built_in or not is_box or order_counterexample(reduction.combiner):
        return lambda expr: expr
    mirrored: dict[Var, Expr] = {
        axis.var: cast(span.min + (span.min + span.extent - 1 - axis), axis.dtype)
        for axis, span in zip(reduction.axis, reduction.ranges, strict=True)
    }
    return substitution(mirrored)


def _buffer_of(old: DeclaredBuffer, dtype: DType) -> DeclaredBuffer:
    new = DeclaredBuffer(old.name, old.shape, dtype, old.scope.name if old.has_scope else "")
    new.strides, new.elem_offset = old.strides, old.elem_offset
    new.offset_factor, new.broadcasts = old.offset_factor, old.broadcasts
    return new


class _Copier:
    def __init__(self, variant: Variant, roots: Sequence[Operation]) -> None:
        self._variant = variant
        self._widened = _double if variant is Variant.EXACT else lambda dtype: dtype
        self._gives_integers = any(not x.dtype.is_float for op in roots for x in op.outputs)
        operations = producers_first(roots)
        self.copies: dict[Indexable, Tensor] = {
            state: te.placeholder(state.shape, self._widened(state.dtype), state.name)
            for op in operations
            if isinstance(op, ScanOp)
            for state in op.state_placeholder
        }
        for op in operations:
            if not isinstance(op, PlaceholderOp):
                self.copies.update(zip(op.outputs, self._outputs(op), strict=True))

    def _copy_of(self, tensor: Tensor, dtype: DType) -> Tensor:
        copy = self.copies.get(tensor, tensor)
        return copy if copy.dtype is dtype else copy.astype(dtype)

    def _outputs(self, op: Operation) -> Sequence[Tensor]:
        if isinstance(op, ScanOp):
            first, rest, states = (
                [self._copy_of(each, self._widened(each.dtype)) for each in part]
                for part in (op.init, op.update, op.state_placeholder)
            )
            return ScanOp(op.name, (first, rest, states), [], op.tag, op.attrs).outputs
        if isinstance(op, ExternOp):
            return self._extern(op).outputs
        assert isinstance(op, ComputeOp)
        combiner = None if op.reduction is None else op.reduction.combiner
        if _takes_addresses([*op.body, *(combiner.results if combiner else ())]):
            change = redirection(
                {each: self._copy_of(each, each.dtype) for each in op.input_tensors}
            )
            body = list(map(change, op.body))
        elif op.reduction is None:
            body = list(map(_Retyper(self._widened, self.copies), op.body))
        else:
            body = list(self._reduction(op, op.reduction).outputs())
        copy = ComputeOp(op.name, op.axis, body, has_typed_indices=op.has_typed_indices)
        pairs = zip(copy.outputs, op.outputs, strict=True)
        return [self._copy_of(new, self._widened(old.dtype)) for new, old in pairs]

    def _extern(self, op: ExternOp) -> ExternOp:
        ins, outs, body = op.input_placeholders, op.output_placeholders, op.body
        own: list[Any] = [*ins, *outs, *declared_buffers(body)]
        # Any other buffer is a view of the memory of one of these.
        is_plain = {*own} >= {*used_buffers(body)} and all(x.data.buffer is x for x in own)
        is_plain = is_plain and not _takes_addresses(all_expressions(body))
        if self._variant is Variant.EXACT and is_plain:
            buffers = {each: _buffer_of(each, _double(each.dtype)) for each in own}
            ins, outs = ([buffers[each] for each in side] for side in (ins, outs))
            body = _Retyper(_double, buffers).statement(body)
        inputs = [self._copy_of(x, buffer.dtype) for x, buffer in zip(op.inputs, ins, strict=True)]
        return ExternOp(op.name, inputs, (ins, outs), body, op.tag, op.attrs)

    def _reduction(self, op: ComputeOp, old: Reduce) -> Reduce:
        """It accumulates in a wider dtype, which a stage after it rounds if need be."""
        is_in_order = self._variant is Variant.IN_ORDER
        combiner = _Retyper(_accumulator if is_in_order else _double, {}).combiner(old.combiner)
        combiner = _sequential(combiner) if is_in_order else combiner
        retyped = _Retyper(self._widened, self.copies)
        ranges = [replace(x, min=retyped(x.min), extent=retyped(x.extent)) for x in old.ranges]
        source, init = (
            [cast(retyped(x), each.dtype) for x, each in zip(part, combiner.totals, strict=False)]
            for part in (old.source, old.init)
        )
        new = Reduce(combiner, old.axis, ranges, source, init, retyped(old.condition))
        if self._variant in (Variant.ABOVE, Variant.BELOW):
            for at in _float_sums(old.combiner):
                source[at] += self._error(op, new, old.source[at].dtype) * tir.abs(source[at])
        reverse = _backwards(new) if self._variant is Variant.BELOW else lambda expr: expr
        return Reduce(
            combiner, old.axis, ranges, [*map(reverse, source)], init, reverse(new.condition)
        )

    def _error(self, op: ComputeOp, reduction: Reduce, dtype: DType) -> Expr:
        """The rounding error of a sum, as a fraction of its terms' magnitudes.

        It grows as the root of their count, and differs between elements and between stages.
        """
        count, phase = const(1, FLOAT64), const(len(self.copies), FLOAT64)
        for span in reduction.ranges:
            count *= cast(span.extent, FLOAT64)
        for axis in op.axis:
            phase = (phase + cast(axis, FLOAT64)) * _GOLDEN_RATIO
        size = float(np.finfo(_accumulator(dtype).numpy).eps)
        size *= (1 if self._variant is Variant.ABOVE else -1) * _FOR_INTEGERS**self._gives_integers
        error: Expr = (tir.sqrt(count) + 2) * (1 + phase - tir.floor(phase)) * (size / 2)
        return error


def variant_of(args: Sequence[Tensor | Var], variant: Variant) -> list[Tensor | Var]:
    """The arguments of the copy. Its inputs are the same, and its outputs may be wider."""
    copier = _Copier(variant, [x.op for x in args if isinstance(x, Tensor) and is_output(x)])
    return [copier.copies.get(x, x) if isinstance(x, Tensor) else x for x in args]
