"""A hash of a program's formula, for tuning logs and for the disk cache of `jit`.

Logs keep it, so it must be the same in every process and every later release. It is made only of
what the user declared, in the words that are written out here: no name of a tensor, a variable or a
class, and nothing from lowering. A sample in tests/saved pins it.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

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
from treadle.ir.powers import without_rsqrt
from treadle.ir.stmt import Barrier, Block, Evaluate, For, If, ImportLlvm, Let, Stmt, Store, While
from treadle.ir.walk import bodies, expressions, post_order, statements
from treadle.tensor.buffers import DataVar, DeclaredBuffer, RawMemory
from treadle.tensor.extern import ExternOp
from treadle.tensor.operation import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first
from treadle.tensor.reduction import Reduce
from treadle.tensor.scan import ScanOp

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


def digest(*parts: Any) -> str:
    """A short hash of any values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _unknown(node: object) -> InternalError:
    return InternalError(f"a {type(node).__name__} has no fingerprint")


class Numbering:
    """Numbers objects in the order that they are met, which stands in for their names."""

    def __init__(self) -> None:
        self._numbers: dict[int, tuple[int, object]] = {}

    def __call__(self, thing: object) -> int:
        return self._numbers.setdefault(id(thing), (len(self._numbers), thing))[0]


class FormulaDigest:
    """Hashes a program's formula. The tensors in `given` are treated as inputs."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        self._given, self._free = set(given), Numbering()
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
        self._buffers = Numbering()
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
            if (expanded := without_rsqrt(node)) is not node:
                done[node.serial] = self._expression(expanded)
            elif node.serial not in done:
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
