"""The IR printer, which uses the user's names."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from treadle.ir.calls import Callee, Extern, Pointer, Text, View
from treadle.ir.dtypes import BOOL, FLOAT32, INDEX
from treadle.ir.expr import (
    COMPARISONS,
    TRUE,
    Address,
    Binary,
    Broadcast,
    Call,
    Cast,
    Expr,
    FloatImm,
    Indexable,
    IntImm,
    Load,
    Op,
    Ramp,
    Select,
    Shuffle,
    Var,
)
from treadle.ir.kernel import DeviceKernel, Launch
from treadle.ir.memory import GLOBAL, Buffer
from treadle.ir.stmt import (
    AllReduce,
    Barrier,
    Block,
    Check,
    Collect,
    Deferred,
    Evaluate,
    For,
    Function,
    If,
    ImportLlvm,
    Let,
    OnDevice,
    Prefetch,
    Stmt,
    Store,
    While,
)
from treadle.ir.walk import deep_recursion, expressions, post_order, unknown_node

_PRECEDENCE = {
    **dict.fromkeys(COMPARISONS, 4),
    Op.OR: 5,
    Op.XOR: 6,
    Op.AND: 7,
    **dict.fromkeys((Op.SHL, Op.SHR), 8),
    **dict.fromkeys((Op.ADD, Op.SUB), 9),
    **dict.fromkeys((Op.MUL, Op.DIV, Op.FLOORDIV, Op.FLOORMOD), 10),
}
_LOGIC = {Op.OR: ("or", 1), Op.AND: ("and", 2)}
_TIGHTEST = 11
# A repeated subexpression with more nodes than this is printed once, under a name.
_LARGEST_REPEAT = 40
_DEEPEST_INDENT = 60


def _repeated_parts(roots: Sequence[Expr]) -> list[Expr]:
    nodes = list(post_order(roots))
    uses = Counter(operand.serial for node in nodes for operand in node.operands)
    sizes: dict[int, int] = {}
    repeated = []
    for node in nodes:
        sizes[node.serial] = 1 + sum(sizes[operand.serial] for operand in node.operands)
        if uses[node.serial] > 1 and sizes[node.serial] > _LARGEST_REPEAT:
            repeated.append(node)
            sizes[node.serial] = 1
    return repeated


def _constant(node: IntImm | FloatImm) -> str:
    if node.dtype is BOOL:
        return str(bool(node.value))
    if node.dtype is FLOAT32 and not node.is_weak and math.isfinite(node.value):
        return str(np.float32(node.value))
    plain = node.dtype in ("int32", "index", "float32")
    return repr(node.value) if plain else f"{node.dtype}({node.value!r})"


class Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[int, str] = {}
        self._taken: set[str] = set()
        self._last_suffix: Counter[str] = Counter()
        self._parts: dict[int, str] = {}

    def name(self, thing: Var | Indexable) -> str:
        """The user's name, with a numeric suffix if something else in scope has it too."""
        if id(thing) not in self._names:
            self._names[id(thing)] = self._unused(thing.name)
        return self._names[id(thing)]

    def _unused(self, wanted: str) -> str:
        name = base = wanted if wanted.isprintable() and wanted.strip() else repr(wanted)
        while name in self._taken:
            self._last_suffix[base] += 1
            name = f"{base}_{self._last_suffix[base]}"
        self._taken.add(name)
        return name

    def _release(self, var: Var) -> None:
        self._taken.discard(self._names.pop(id(var)))
        del self._last_suffix[var.name]

    def definitions(self, roots: Sequence[Expr]) -> list[str]:
        """Name large repeated subexpressions, whose text would otherwise grow exponentially."""
        self._parts = {}
        lines = []
        for part in _repeated_parts(roots):
            text = self.text(part)
            self._parts[part.serial] = self._unused("part")
            lines.append(f"{self._parts[part.serial]} = {text}")
        return lines

    def text(self, expr: Expr) -> str:
        out: list[str] = []
        self._write(expr, 0, out)
        return "".join(out)

    def _write_all(self, opening: str, nodes: Iterable[Expr], closing: str, out: list[str]) -> None:
        out.append(opening)
        for position, node in enumerate(nodes):
            out.append(", " if position else "")
            self._write(node, 0, out)
        out.append(closing)

    def _write(self, node: Expr, binding: int, out: list[str]) -> None:
        if node.serial in self._parts:
            out.append(self._parts[node.serial])
            return
        match node:
            case IntImm() | FloatImm():
                out.append(_constant(node))
            case Var():
                out.append(self.name(node))
            case Cast(value) if node.dtype.scalar is INDEX:
                self._write(value, binding, out)
            case Cast():
                self._write_all(f"{node.dtype}(", node.operands, ")", out)
            case Binary(Op.XOR, a, b) if b is TRUE:
                self._write_all("not(", [a], ")", out)
            case Binary(op) if op in _PRECEDENCE:
                self._write_infix(node, binding, out)
            case Binary(op):
                self._write_all(f"{op}(", node.operands, ")", out)
            case Select():
                self._write_all("if_then_else(", node.operands, ")", out)
            case Call("negative", (value,)):
                out.append("-")
                self._write(value, _TIGHTEST, out)
            case Call(name):
                self._write_all(f"{name}(", node.operands, ")", out)
            case Load(source, indices):
                self._write_all(f"{self.name(source)}[", indices, "]" if indices else "()]", out)
            case Ramp() | Broadcast():
                name = type(node).__name__.lower()
                self._write_all(f"{name}(", node.operands, f", {node.dtype.lanes})", out)
            case Shuffle():
                self._write_all("shuffle(", node.operands, ")", out)
            case Text(value):
                out.append(repr(value))
            case Pointer(element):
                self._write_all("address(", [element], ")", out)
            case View(pointer, shape):
                self._write_all("view(", [pointer, *shape], ")", out)
            case Extern(Callee.BUILTIN, name):
                self._write_all(f"{name}(", node.operands, ")", out)
            case Extern(callee, name):
                self._write_all(f"{callee}(", [Text(name), *node.operands], ")", out)
            case Address(source):
                out.append(f"address({self.name(source)})")
            case _:
                out.append(repr(node))

    def _write_infix(self, node: Binary, binding: int, out: list[str]) -> None:
        symbol, precedence = str(node.op), _PRECEDENCE[node.op]
        if node.dtype.is_bool and node.op in _LOGIC:
            symbol, precedence = _LOGIC[node.op]
        out.append("(" if precedence < binding else "")
        self._write(node.a, precedence + (node.op in COMPARISONS), out)
        out.append(f" {symbol} ")
        self._write(node.b, precedence + 1, out)
        out.append(")" if precedence < binding else "")

    def _list(self, nodes: Iterable[Expr]) -> str:
        return ", ".join(self.text(node) for node in nodes) or "()"

    def type_of(self, param: Buffer | Var) -> str:
        return (
            param.dtype if isinstance(param, Var) else f"{param.dtype}[{self._list(param.shape)}]"
        )

    def _allocation(self, buffer: Buffer) -> str:
        details = [self.type_of(buffer)]
        if buffer.scope != GLOBAL:
            details.append(f"scope={buffer.scope.name!r}")
        if slide := buffer.slide:
            details.append(f"slides by {slide.step} in dimension {slide.dimension}")
        if buffer.kept_rows:
            details.append(f"keeps {buffer.kept_rows} rows")
        if buffer.strides:
            details.append(f"strides=[{self._list(buffer.strides)}]")
        if buffer.double_buffered:
            details.append("double_buffer=True")
        return f"{self.name(buffer)} = allocate({', '.join(details)})"

    def statement(self, stmt: Stmt, depth: int) -> None:
        def line(text: str) -> None:
            self.lines.append("    " * min(depth, _DEEPEST_INDENT) + text)

        for definition in self.definitions(expressions(stmt)):
            line(definition)
        match stmt:
            case Store(buffer, indices, value):
                line(f"{self.name(buffer)}[{self._list(indices)}] = {self.text(value)}")
            case Prefetch(buffer, indices):
                line(f"prefetch({self.name(buffer)}[{self._list(indices)}])")
            case For(var, extent, body, kind, thread):
                line(f"for {self.name(var)} in {thread or kind}({self.text(extent)}):")
                self.statement(body, depth + 1)
                self._release(var)
            case If(condition, body, otherwise):
                line(f"if {self.text(condition)}:")
                self.statement(body, depth + 1)
                if otherwise is not None:
                    line("else:")
                    self.statement(otherwise, depth + 1)
            case Let(var, value, body):
                line(f"{self.name(var)} = {self.text(value)}")
                self.statement(body, depth)
                self._release(var)
            case Block(stmts, buffers):
                for buffer in buffers:
                    line(self._allocation(buffer))
                for each in stmts:
                    self.statement(each, depth)
                if not stmts:
                    line("pass")
            case While(condition, body):
                line(f"while {self.text(condition)}:")
                self.statement(body, depth + 1)
            case Evaluate(value):
                line(self.text(value))
            case Check(condition):
                line(f"check({self.text(condition)})")
            case Collect(report):
                line(f"collect({self.name(report)})")
            case Deferred(report, _, body):
                line(f"with deferred({self.name(report)}):")
                self.statement(body, depth + 1)
            case ImportLlvm():
                line("import_llvm(...)")
            case Barrier():
                line("barrier()")
            case AllReduce(totals, terms, threads, body):
                across = ", ".join(sorted(threads))
                line(f"for {self._list(terms)} in across({across}, {self._list(totals)}):")
                self.statement(body, depth + 1)
            case OnDevice():
                shape = ", ".join(f"{axis}={self.text(count)}" for axis, count in stmt.extents)
                line(f"with kernel({shape}):")
                for thread, var in stmt.indices:
                    self._names[id(var)] = str(thread)
                self.statement(stmt.body, depth + 1)
            case Launch(kernel):
                self._kernel(kernel, depth)
            case _:
                raise unknown_node(stmt, "the printer")

    def _kernel(self, kernel: DeviceKernel, depth: int) -> None:
        shape = f"grid=({self._list(kernel.grid)}), block=({self._list(kernel.block)})"
        self.lines.append("    " * depth + f"with kernel({kernel.name!r}, {shape}):")
        for thread, var in kernel.indices.items():
            self.lines.append("    " * (depth + 1) + f"{self.name(var)} = {thread}")
        self.statement(Block((kernel.body,), kernel.shared), depth + 1)
        for var in kernel.indices.values():
            self._release(var)


def format_expr(expr: Expr) -> str:
    printer = Printer()
    with deep_recursion():
        definitions = printer.definitions([expr])
        return printer.text(expr) + (f" where {'; '.join(definitions)}" if definitions else "")


def format_shape(shape: Iterable[object]) -> str:
    """A shape as Python writes a tuple."""
    sizes = [str(size.value if isinstance(size, IntImm) else size) for size in shape]
    return f"({', '.join(sizes)}{',' if len(sizes) == 1 else ''})"


def format_function(function: Function) -> str:
    printer = Printer()
    with deep_recursion():
        params = [f"{printer.name(each)}: {printer.type_of(each)}" for each in function.params]
        printer.statement(function.body, 1)
    name = function.name if function.name.isprintable() else repr(function.name)
    return "\n".join([f"def {name}({', '.join(params)}):", *printer.lines])
