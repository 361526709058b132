"""Prints OpenCL kernels as coroutines, to work around PoCL's handling of barriers.

PoCL runs a block as loops over its threads, which it makes by cutting the kernel at its barriers.
Where those lie in loops or under conditions, it copies the code that follows for each way of
getting there, which takes exponential time, and sometimes gives wrong answers.

So PoCL never sees more than one barrier, in one loop. The body is a function that it cannot inline,
which returns at each of its barriers and resumes there on the next call.
"""

import contextlib
import itertools
from collections.abc import Iterator

from treadle.codegen.c.casts import Casts
from treadle.codegen.c.expressions import Symbols
from treadle.codegen.c.kernels import KernelPrinter, has_barrier
from treadle.codegen.c.names import Names
from treadle.codegen.c.ranges import Ranges
from treadle.codegen.c.source import device_code
from treadle.codegen.c.statements import Statements
from treadle.codegen.c.syntax import Code
from treadle.codegen.device_code import DeviceCode
from treadle.ir.dtypes import DType
from treadle.ir.expr import IntImm, Var, index_constant
from treadle.ir.kernel import DeviceKernel
from treadle.ir.memory import Buffer
from treadle.ir.stmt import NOTHING, Barrier, Block, For, Let, Stmt
from treadle.ir.walk import outer_buffers, outer_variables, statements


def for_pocl(code: DeviceCode) -> DeviceCode:
    """The same kernels, under the same symbols."""
    if not any(has_barrier(kernel.body) for kernel in code.kernels):
        return code
    return device_code(code.kernels, code.target, _Printer)


class _Printer(KernelPrinter):
    def __init__(self, kernel: DeviceKernel, symbol: str, casts: Casts) -> None:
        self._state, self._resume = f"struct state_of_{symbol}", f"resume_{symbol}"
        self._definitions: list[str] = []
        super().__init__(kernel, symbol, casts)
        self.text = "\n".join([*self._definitions, self.text])

    def _print_body(self, ranges: Ranges) -> None:
        body, symbols = self._kernel.body, self._symbols
        if not has_barrier(body):
            super()._print_body(ranges)
            return
        types = {symbols.buffers[each]: self._pointer_to(each) for each in outer_buffers(body)}
        # A shape may mention a size that the kernel neither uses nor receives.
        known = (symbols.variables.get(var) for var in outer_variables(body))
        types |= {code.text: self._casts.type(code.dtype) for code in known if code is not None}
        parameters = [f"{self._state}* restrict state", *(f"{t} {n}" for n, t in types.items())]

        resumable = _Resumable(self._casts, symbols, body)
        resumable.function_body(body, ranges)
        self._definitions = [
            f"{self._state} {{",
            *(f"  {each};" for each in resumable.fields),
            "};\n",
            # Were it static, LLVM would move the names of shared arrays into it, and PoCL crash.
            f"__attribute__((noinline)) void {self._resume}({', '.join(parameters)}) {{",
            *resumable.lines,
            "}\n",
        ]
        for line in (
            f"{self._state} state;",
            "state.resume_at = 0;",
            "do {",
            f"  {self._resume}({', '.join(['&state', *types])});",
            f"  {self._dialect.barrier}",
            "} while (state.resume_at != 0);",
        ):
            self._body.line(line)

    def _pointer_to(self, buffer: Buffer) -> str:
        pointer = f"{self._casts.stored_type(buffer.dtype)}*"
        if buffer in self._kernel.shared:
            return self._dialect.shared_pointer + pointer
        if buffer in self._kernel.written:
            return self._dialect.global_pointer + pointer
        return f"{self._dialect.global_pointer}const {pointer} restrict"


class _Resumable(Statements):
    """Prints the coroutine. Values that are live across a barrier are `fields` of its state."""

    def __init__(self, casts: Casts, symbols: Symbols, body: Stmt) -> None:
        super().__init__(casts, symbols, body)
        self.fields = ["int resume_at"]
        self._field_names = Names(casts.dialect.keywords)
        self._arrays: dict[Buffer, str] = {}
        lets = (stmt for stmt in statements(body) if isinstance(stmt, Let))
        self._live_across_barriers = {let.var for let in lets if has_barrier(let)}
        self._resume_points = itertools.count(1)

    def function_body(self, body: Stmt, ranges: Ranges) -> None:
        with self._braces("switch (state->resume_at)"):
            self.line("case 0:;")
            self.emit(body, ranges)
        self.line("state->resume_at = 0;")

    def emit(self, stmt: Stmt, ranges: Ranges, is_last: bool = True) -> None:
        match stmt if has_barrier(stmt) else NOTHING:
            case Barrier():
                point = next(self._resume_points)
                self.line(f"state->resume_at = {point}; return; case {point}:;")
            case Block(stmts, buffers) if buffers:
                for buffer in buffers:
                    self._keep_array(buffer)
                self.emit(Block(stmts), ranges, is_last)
            case For(var, extent, body):
                (count,) = self.values(ranges, extent)
                limit = self._keep(f"{var.name}_extent", count, ranges.width(extent))
                counter = self._field(var.name, self._casts.type(limit.dtype))
                facts = ranges.facts.within(var, index_constant(ranges.of(extent)[1]))
                head = f"for ({counter} = 0; {counter} < {limit.text}; ++{counter})"
                with self._braces(head), self._naming(var, Code(counter, limit.dtype)):
                    self.emit(body, Ranges(facts))
            case _:
                super().emit(stmt, ranges, is_last)

    @contextlib.contextmanager
    def _naming(self, var: Var, code: Code) -> Iterator[None]:
        if var in self._live_across_barriers:
            code = self._keep(var.name, code, code.dtype)
        with super()._naming(var, code):
            yield

    def _field(self, wanted: str, spelling: str, dimension: str = "") -> str:
        name = self._field_names.declare(wanted)
        self.fields.append(f"{spelling} {name}{dimension}")
        return f"state->{name}"

    def _keep(self, name: str, code: Code, dtype: DType) -> Code:
        field = self._field(name, self._casts.type(dtype))
        self.line(f"{field} = {code.text};")
        return Code(field, dtype)

    def _keep_array(self, buffer: Buffer) -> None:
        """The scopes that declare one buffer share one field."""
        if buffer not in self._arrays:
            count, element = buffer.element_count, self._casts.stored_type(buffer.dtype)
            assert isinstance(count, IntImm)
            self._arrays[buffer] = self._field(buffer.name, element, f"[{max(count.value, 1)}]")
        self._symbols.buffers[buffer] = self._arrays[buffer]
