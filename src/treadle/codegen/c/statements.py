"""Prints statements as lines of C."""

import contextlib
from collections.abc import Iterator

from treadle.arith.facts import Facts, negation
from treadle.arith.linear import Linear
from treadle.codegen.c.calls import fragment_type, statement_call
from treadle.codegen.c.casts import Casts
from treadle.codegen.c.expressions import Expressions, Symbols
from treadle.codegen.c.ranges import Ranges
from treadle.codegen.c.subexpressions import to_hoist
from treadle.codegen.c.syntax import Code, infix
from treadle.errors import InternalError
from treadle.ir.calls import Extern
from treadle.ir.dtypes import BOOL, HANDLE, INDEX, INT32, INT64
from treadle.ir.expr import Expr, Indexable, IntImm, Load, Ramp, Var, index_constant
from treadle.ir.kernel import VECTOR_BYTES, Fragments, numbers_in
from treadle.ir.memory import Buffer
from treadle.ir.stmt import Barrier, Block, Evaluate, For, If, Let, LoopKind, Stmt, Store, While
from treadle.ir.walk import loads, statements, written_buffers

# A loop that is longer, or of unknown length, is only partly unrolled, by this factor.
_LONGEST_UNROLLED, _UNROLL_FACTOR = 1024, 4
_MOST_JOINED_GUARDS = 64


class Statements:
    """Prints one function's body into `lines`."""

    def __init__(self, casts: Casts, symbols: Symbols, body: Stmt) -> None:
        self._casts, self._symbols = casts, symbols
        self.lines: list[str] = []
        self._depth = 1
        self._in_vector_copies = {
            buffer
            for stmt in statements(body)
            if isinstance(stmt, Store) and isinstance(stmt.value, Load)
            if stmt.value.dtype.lanes > 1
            for buffer in (stmt.buffer, stmt.value.source)
        }

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def values(self, ranges: Ranges, *roots: Expr) -> list[Code]:
        """The text of each root, after printing the subexpressions that it hoists."""
        printed = Expressions(roots, self._casts, self._symbols, ranges)
        for definition in printed.definitions:
            self.line(definition)
        return printed.values

    def declare_array(self, buffer: Buffer, qualifiers: str) -> None:
        count = buffer.element_count
        if not isinstance(count, IntImm):
            raise InternalError(f"the size of {buffer.name} is not constant")
        name = self._symbols.buffers[buffer] = self._symbols.names.declare(buffer.name)
        element = self._casts.stored_type(buffer.dtype)
        if isinstance(buffer, Fragments):
            element = fragment_type(self._casts, buffer)
        self.line(f"{qualifiers}{element} {name}[{max(count.value, 1)}];")

    @contextlib.contextmanager
    def _braces(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        with self._symbols.names.scope():
            yield
        self._depth -= 1
        self.line("}")

    @contextlib.contextmanager
    def _naming(self, var: Var, code: Code) -> Iterator[None]:
        variables = self._symbols.variables
        outer, variables[var] = variables.get(var), code
        yield
        if outer is not None:
            variables[var] = outer

    def emit(self, stmt: Stmt, ranges: Ranges, is_last: bool = True) -> None:
        """`is_last` says that nothing follows within the innermost braces."""
        match stmt:
            case Store():
                self._store(stmt, ranges)
            case Block(stmts, buffers) if buffers and not is_last:
                with self._braces(""):
                    self.emit(stmt, ranges)
            case Block(stmts, buffers):
                for buffer in buffers:
                    least = VECTOR_BYTES * (buffer in self._in_vector_copies)
                    size = max(least, buffer.base_alignment)
                    self.declare_array(
                        buffer, self._casts.dialect.aligned.format(size) * bool(size)
                    )
                for position, each in enumerate(stmts, 1):
                    self.emit(each, ranges, is_last and position == len(stmts))
            case For(kind=LoopKind.SERIAL | LoopKind.UNROLLED):
                self._loop(stmt, ranges)
            case If():
                self._guard(stmt, ranges)
            case While():
                self._while(stmt, ranges)
            case Evaluate(Extern() as call):
                self.line(f"{self._call(call, ranges, is_used=False).text};")
            case Let():
                self._let(stmt, ranges, is_last)
            case Barrier():
                self.line(self._casts.gpu.barrier)
            case _:
                raise InternalError(f"no device code for this {type(stmt).__name__}")

    def _store(self, store: Store, ranges: Ranges) -> None:
        match store:
            case Store(buffer, (Ramp(to),), Load(source, (Ramp(of),)) as load):
                first, second = self.values(ranges, to, of)
                elements = self._element(buffer, first), self._element(source, second)
                self.line(self._casts.gpu.vector_copy(*elements, load.dtype))
            case _:
                offset, value = self.values(ranges, *store.indices, store.value)
                self.line(f"{self._element(store.buffer, offset)} = {value.text};")

    def _element(self, buffer: Indexable, offset: Code) -> str:
        return f"{self._symbols.buffers[buffer]}[{offset.text}]"

    def _call(self, call: Extern, ranges: Ranges, is_used: bool) -> Code:
        numbers = self.values(ranges, *numbers_in(call))
        return statement_call(self._casts, call, numbers, self._element, is_used)

    def _while(self, loop: While, ranges: Ranges) -> None:
        if not to_hoist([loop.condition]):
            with self._braces(f"while ({self.values(ranges, loop.condition)[0].text})"):
                self.emit(loop.body, ranges)
            return
        # The hoisted subexpressions must be computed again in each iteration.
        with self._braces("while (true)"):
            self.line(f"if ({self.values(ranges, negation(loop.condition))[0].text}) break;")
            self.emit(loop.body, ranges)

    def _loop(self, loop: For, ranges: Ranges) -> None:
        casts, names = self._casts, self._symbols.names
        (extent,) = self.values(ranges, loop.extent)
        most = ranges.of(loop.extent)[1]
        counter = INT32 if most <= INT32.limits[1] else INT64
        if loop.extent.has_loads:
            # The body may change what the extent reads.
            name, width = names.declare(f"{loop.var.name}_extent"), ranges.width(loop.extent)
            self.line(f"const {casts.type(width)} {name} = {extent.text};")
            extent = Code(name, width)
        if loop.kind is LoopKind.UNROLLED:
            is_short = extent.constant is not None and extent.constant <= _LONGEST_UNROLLED
            self.line("#pragma unroll" if is_short else f"#pragma unroll {_UNROLL_FACTOR}")
        with names.scope():
            index = Code(names.declare(loop.var.name), counter)
            condition = infix("<", index, extent, BOOL).text
            head = f"for ({casts.type(counter)} {index.text} = 0; {condition}; ++{index.text})"
            with self._braces(head), self._naming(loop.var, index):
                is_invariant = _is_invariant(loop.extent, loop.body)
                bound = loop.extent if is_invariant else index_constant(most)
                self.emit(loop.body, Ranges(ranges.facts.within(loop.var, bound)))

    def _guard(self, guard: If, ranges: Ranges) -> None:
        (condition,) = self.values(ranges, guard.condition)
        body, inside = guard.body, _assuming(ranges, guard.condition, guard.body)
        for _ in range(_MOST_JOINED_GUARDS if guard.otherwise is None else 0):
            if not isinstance(body, If) or body.otherwise or to_hoist([body.condition]):
                break
            condition = infix("&&", condition, self.values(inside, body.condition)[0], BOOL)
            inside = _assuming(inside, body.condition, body.body)
            body = body.body
        with self._braces(f"if ({condition.text})"):
            self.emit(body, inside)
        if guard.otherwise is not None:
            self.lines.pop()
            with self._braces("} else"):
                opposite = negation(guard.condition)
                self.emit(guard.otherwise, _assuming(ranges, opposite, guard.otherwise))

    def _let(self, let: Let, ranges: Ranges, is_last: bool) -> None:
        dtype = let.var.dtype
        if isinstance(let.value, Extern):
            value = self._call(let.value, ranges, is_used=True)
        else:
            (value,) = self.values(ranges, let.value)
        if dtype is INDEX:
            dtype = ranges.width(let.value)
            ranges = Ranges(bounded(ranges.facts, let.var, *ranges.of(let.value)))
        name = self._symbols.names.declare(let.var.name)
        const = "const " * (dtype is not HANDLE)
        self.line(f"{const}{self._casts.type(dtype)} {name} = {value.text};")
        with self._naming(let.var, Code(name, dtype)):
            self.emit(let.body, ranges, is_last)


def bounded(facts: Facts, var: Var, least: int, greatest: int) -> Facts:
    return facts.given([Linear.of(var) - least, -Linear.of(var) + greatest])


def _is_invariant(expr: Expr, body: Stmt) -> bool:
    """Whether `expr` keeps its value throughout `body`, as the prover assumes."""
    read = {load.source for load in loads([expr])}
    return not read or read.isdisjoint(written_buffers(body))


def _assuming(ranges: Ranges, condition: Expr, body: Stmt) -> Ranges:
    facts = ranges.facts.assuming(condition) if _is_invariant(condition, body) else ranges.facts
    return ranges if facts is ranges.facts else Ranges(facts)
