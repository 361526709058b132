"""Hashes of a program's formula and schedule, which tell whether a logged trial is still valid.

Logs keep them, so they must be the same in every process and every later release. They are made
only of what the user declared, in the words that are written out here: no name of a tensor, a
variable or a class, and nothing from lowering. A sample in tests/saved pins them.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from treadle.errors import InternalError
from treadle.ir.calls import Extern, Pointer, Text, View
from treadle.ir.expr import (
    Binary,
    Broadcast,
    Call,
    Cast,
    Expr,
    FloatImm,
    IntImm,
    Load,
    Ramp,
    Select,
    Var,
)
from treadle.ir.stmt import Barrier, Block, Evaluate, For, If, ImportLlvm, Let, Stmt, Store, While
from treadle.ir.walk import bodies, expressions, post_order, statements
from treadle.schedule.plan import LoopOptions
from treadle.schedule.relations import Split, ends
from treadle.schedule.schedule import Schedule
from treadle.schedule.stage import Stage
from treadle.tensor.buffers import DataVar, DeclaredBuffer, RawMemory
from treadle.tensor.extern import ExternOp
from treadle.tensor.operation import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first
from treadle.tensor.reduction import Reduce
from treadle.tensor.scan import ScanOp
from treadle.tune.space import ConfigSpace

# How many of a knob's values `edition_of` hashes.
_SAMPLED_VALUES = 32
_STATEMENTS: dict[type[Stmt], str] = {
    If: "if",
    While: "while",
    Evaluate: "evaluate",
    Barrier: "barrier",
}
_OPERATORS: dict[type[Expr], str] = {
    Cast: "cast",
    Select: "select",
    Ramp: "ramp",
    Broadcast: "broadcast",
    View: "view",
}


class Fingerprint(NamedTuple):
    """Hashes of what a template declares for one configuration."""

    formula: str
    schedule: str


def digest(*parts: Any) -> str:
    """A short hash of any values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _unknown(node: object) -> InternalError:
    return InternalError(f"a {type(node).__name__} has no fingerprint")


class _Numbering:
    """Numbers objects in the order that they are met, which stands in for their names."""

    def __init__(self) -> None:
        self._numbers: dict[int, tuple[int, object]] = {}

    def __call__(self, thing: object) -> int:
        return self._numbers.setdefault(id(thing), (len(self._numbers), thing))[0]


class _Formula:
    """Hashes a program's formula. The tensors in `given` are treated as inputs."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        self._given, self._free = set(given), _Numbering()
        self._operations: dict[Operation, str] = {}

    def of(self, args: Sequence[Tensor | Var], results: Sequence[Operation]) -> str:
        self._enter()
        signature = [self._argument(each) for each in args]
        tensors = [each for each in args if isinstance(each, Tensor)]
        roots = [*(each.op for each in tensors), *results]
        for op in self._needed(roots):
            self._operations[op] = self._operation(op)
        others = [self._operations[op] for op in results if all(x.op is not op for x in tensors)]
        return digest(signature, [self._tensor(each) for each in tensors], others)

    def _needed(self, roots: Sequence[Operation]) -> list[Operation]:
        needed = set(roots)
        for op in reversed(order := producers_first(roots)):
            if op in needed and self._given.isdisjoint(op.outputs):
                needed.update(each.op for each in op.input_tensors)
        return [op for op in order if op in needed]

    def _enter(self, bound: Iterable[Var] = ()) -> None:
        """Start a stage. Its axes are numbered afresh, since stages may or may not share them."""
        self._bound = {var: at for at, var in enumerate(bound)}
        self._buffers = _Numbering()
        self._done: dict[int, Any] = {}

    def _argument(self, arg: Tensor | Var) -> Any:
        if isinstance(arg, Var):
            return self._expression(arg)
        return self._free(arg), arg.dtype, self._sizes(arg.shape)

    def _sizes(self, sizes: Iterable[Expr]) -> list[Any]:
        return [x.value if isinstance(x, IntImm) else self._expression(x) for x in sizes]

    def _tensor(self, tensor: Tensor) -> Any:
        if tensor in self._given or isinstance(tensor.op, PlaceholderOp):
            return "input", self._free(tensor)
        return self._operations[tensor.op], tensor.value_index

    def _operation(self, op: Operation) -> str:
        self._enter()
        if isinstance(op, PlaceholderOp) or not self._given.isdisjoint(op.outputs):
            return ""
        shapes = [(each.dtype, self._sizes(each.shape)) for each in op.outputs]
        if isinstance(op, ComputeOp):
            combiner = None if op.reduction is None else op.reduction.combiner
            operands = (*combiner.totals, *combiner.terms) if combiner else ()
            self._enter([*(axis.var for axis in op.axis + op.reduce_axis), *operands])
            return digest("compute", shapes, [self._expression(each) for each in op.body])
        if isinstance(op, ScanOp):
            parts = op.state_placeholder, op.init, op.update
            return digest("scan", shapes, [[self._tensor(x) for x in part] for part in parts])
        if isinstance(op, ExternOp):
            buffers = [self._layout(x) for x in (*op.input_placeholders, *op.output_placeholders)]
            code = [self._statement(each) for each in statements(op.body)]
            return digest("extern", shapes, [self._tensor(x) for x in op.inputs], buffers, code)
        raise _unknown(op)

    def _layout(self, buffer: Any) -> Any:
        sizes = self._sizes(buffer.shape), self._sizes(buffer.strides or ())
        return self._buffers(buffer), buffer.dtype, buffer.scope.name, sizes

    def _statement(self, stmt: Stmt) -> Any:
        head: Any
        match stmt:
            case Store():
                head = "store", self._source(stmt.buffer)
            case For():
                head = "for", self._expression(stmt.var), stmt.kind, stmt.thread
            case Let():
                head = "let", self._expression(stmt.var)
            case Block():
                head = "block", [self._layout(each) for each in stmt.buffers]
            case ImportLlvm():
                # A path differs from one machine to the next.
                return "import", "" if stmt.text.endswith((".ll", ".bc")) else stmt.text
            case _ if type(stmt) in _STATEMENTS:
                head = _STATEMENTS[type(stmt)]
            case _:
                raise _unknown(stmt)
        return head, [self._expression(each) for each in expressions(stmt)], len(bodies(stmt))

    def _source(self, source: object) -> Any:
        match source:
            case Tensor():
                return self._tensor(source)
            case RawMemory():
                return "memory", self._buffers(source.buffer)
            case DeclaredBuffer():
                return "buffer", self._buffers(source)
        raise _unknown(source)

    def _expression(self, root: Expr) -> Any:
        done = self._done
        for node in post_order([root], lambda x: () if x.serial in done else x.operands):
            if node.serial not in done:
                operands = [done[each.serial] for each in node.operands]
                done[node.serial] = digest(self._head(node), node.dtype, operands)
        return done[root.serial]

    def _head(self, node: Expr) -> Any:
        match node:
            case IntImm() | Text():
                return "constant", node.value
            case FloatImm():
                return "constant", node.value.hex()
            case DataVar():
                return "data", self._buffers(node.buffer)
            case Var():
                return ("bound", self._bound[node]) if node in self._bound else self._free(node)
            case Binary(name) | Call(name):
                return "apply", name
            case Load():
                return "load", self._source(node.source)
            case Pointer():
                return "pointer", node.reads, node.writes
            case Extern():
                return node.callee, node.name
            case Reduce():
                combiner = node.combiner
                rule = [self._expression(x) for x in (*combiner.results, *combiner.identity)]
                return "reduce", len(node.axis), node.value_index, rule
            case _ if type(node) in _OPERATORS:
                return _OPERATORS[type(node)]
        raise _unknown(node)


def _constant(size: Expr) -> int | None:
    """The form of a symbolic size comes from the simplifier, so it is left out."""
    return size.value if isinstance(size, IntImm) else None


def _loop(options: LoopOptions) -> Any:
    thread, call = None if options.thread is None else options.thread.thread, options.tensorization
    intrinsic = call and (call.intrinsic.name, list(map(_constant, call.intrinsic.op.shape)))
    return options.kind, thread, options.unroll_steps, intrinsic, call and call.pads


def _plan(stage: Stage, schedule: Schedule, axis: _Numbering, number: _Numbering) -> Any:
    plan, op = stage.plan, stage.op
    roots = [axis(each) for each in (op.axis + op.reduce_axis if isinstance(op, ComputeOp) else ())]
    relations = [
        (
            [[axis(each) for each in side] for side in ends(relation)],
            (_constant(relation.size), relation.sizes_inner) if isinstance(relation, Split) else (),
        )
        for relation in plan.relations
    ]
    place = plan.attachment and (number(schedule[plan.attachment.host]), axis(plan.attachment.axis))
    choices = {
        "loops": [(axis(each), _loop(plan.options_of(each))) for each in plan.leaves],
        "axes": (roots, relations),
        "shape": list(map(_constant, op.shape)),
        "reads": [number(schedule[each]) for each in op.input_tensors],
        "at": place,
        "inline": plan.inlined_at is not None,
        "scope": plan.scope and plan.scope.name,
        "align": sorted(plan.alignments.items()),
        "double buffer": plan.double_buffered,
        "predicate": plan.store_predicate is not None,
        "prefetch": [
            (number(schedule[each.tensor]), axis(each.axis), _constant(each.offset))
            for each in plan.prefetches
        ],
        "threads": [each.thread for each in plan.env_threads],
    }
    # What is not used is left out, so that a new primitive changes no earlier digest.
    return number(stage), {name: each for name, each in choices.items() if each}


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def fingerprint_of(made: Any, template_args: Sequence[Any] = ()) -> Fingerprint | None:
    """The fingerprint of what a template returned, if that is a schedule and its arguments.

    A template is tuned on placeholders, so it does not matter how its arguments are computed.
    """
    match made:
        case [Schedule() as schedule, [*args]] if all(isinstance(x, Tensor | Var) for x in args):
            pass
        case _:
            return None
    given = _tensors_in(template_args)
    declared = [
        schedule.graph.canonical(x) if isinstance(x, Tensor) and x in schedule else x for x in args
    ]
    outside = set(producers_first([each.op for each in given]))
    stages = [
        each
        for each in schedule.stages
        if each.origin_op not in outside and not isinstance(each.op, PlaceholderOp)
    ]
    axis, number = _Numbering(), _Numbering()
    return Fingerprint(
        _Formula(given).of(declared, schedule.outputs),
        digest([_plan(each, schedule, axis, number) for each in stages]),
    )


def edition_of(space: ConfigSpace, first: Fingerprint | None) -> str:
    """A template's edition: a hash of its knobs, and of the program of their first values.

    It groups trials without their template. It misses some edits, so it cannot validate a trial.
    """
    knobs = []
    for name, knob in space.space_map.items():
        positions = range(0, knob.count, -(-knob.count // _SAMPLED_VALUES))
        knobs.append((str(name), knob.count, [knob.at(each).plain for each in positions]))
    return digest(knobs, first)
