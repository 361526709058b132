"""Prints whole functions as portable C, for the target "c". Every loop is serial."""

import ctypes
import ctypes.util
import functools
from collections.abc import Sequence

from treadle.arith.facts import negation
from treadle.codegen.c.casts import Casts, is_half
from treadle.codegen.c.expressions import Symbols
from treadle.codegen.c.names import Names, kernel_symbols
from treadle.codegen.c.plain_c import PlainC, built_ins_used
from treadle.codegen.c.ranges import Ranges
from treadle.codegen.c.source import joined
from treadle.codegen.c.statements import Statements
from treadle.codegen.c.syntax import Code
from treadle.codegen.signature import size_sources
from treadle.errors import TargetError
from treadle.ir.calls import Callee, Extern
from treadle.ir.dtypes import FLOAT32, HANDLE, DType
from treadle.ir.expr import IntImm, Var
from treadle.ir.memory import Buffer
from treadle.ir.stmt import Block, Check, Function, Stmt
from treadle.ir.walk import all_expressions, calls, deep_recursion
from treadle.passes.simplify import facts_of_arguments

_MOST_STACK_BYTES = 16 << 10
_ALIGNMENT = 64
_COMMENT = """\
// Arrays are compact, and no output may overlap another argument. Sizes that the shapes imply come
// last. The result is 0; or 1 if a temporary could not be allocated; or 2 if an index was out of
// bounds, or a size was too large."""
_C_LINKAGE = '#ifdef __cplusplus\nextern "C" {\n#endif', "#ifdef __cplusplus\n}\n#endif"


class _Statements(Statements):
    """Large temporaries, and those of symbolic size, are on the heap."""

    def __init__(self, casts: Casts, symbols: Symbols, body: Stmt) -> None:
        super().__init__(casts, symbols, body)
        self.status = symbols.names.declare("status")
        self._allocated: list[str] = []

    def emit(self, stmt: Stmt, ranges: Ranges, is_last: bool = True) -> None:
        if isinstance(stmt, Check):
            with self._braces(f"if ({self.values(ranges, negation(stmt.condition))[0].text})"):
                for memory in self._allocated:
                    self.line(f"free({memory});")
                self.line("return 2;")
        elif not isinstance(stmt, Block) or not stmt.buffers:
            super().emit(stmt, ranges, is_last)
        elif not is_last:
            with self._braces(""):
                self.emit(stmt, ranges)
        else:
            self._with_temporary(stmt.buffers[0], Block(stmt.stmts, stmt.buffers[1:]), ranges)

    def _with_temporary(self, buffer: Buffer, body: Stmt, ranges: Ranges) -> None:
        count, names = buffer.element_count, self._symbols.names
        if isinstance(count, IntImm) and count.value * buffer.dtype.bytes <= _MOST_STACK_BYTES:
            self.declare_array(buffer, self._casts.dialect.aligned.format(_ALIGNMENT))
            self.emit(body, ranges)
            return
        (size,), element = self.values(ranges, count), self._casts.stored_type(buffer.dtype)
        memory = names.declare(f"{buffer.name}_memory")
        name = self._symbols.buffers[buffer] = names.declare(buffer.name)
        wanted = f"(size_t)({size.text}) * sizeof({element}) + {_ALIGNMENT}"
        self.line(f"char* const {memory} = (char*)malloc({wanted});")
        with self._braces(f"if ({memory})"):
            start = f"{memory} + (0 - (uintptr_t){memory}) % {_ALIGNMENT}"
            self.line(f"{element}* const {name} = ({element}*)({start});")
            self._allocated.append(memory)
            self.emit(body, ranges)
            self.line(f"free({self._allocated.pop()});")
        self.lines.pop()
        with self._braces("} else"):
            self.line(f"{self.status} = 1;")


def _definition(function: Function, symbol: str, casts: Casts) -> str:
    symbols, parameters = Symbols(Names(casts.dialect.keywords)), []
    for each in (*function.params, *size_sources(function)):
        name = symbols.names.declare(each.name)
        if isinstance(each, Var):
            symbols.variables[each] = Code(name, each.dtype)
            parameters.append(f"{casts.type(each.dtype)} {name}")
        else:
            symbols.buffers[each] = name
            pointer = f"{'const ' * (each not in function.outputs)}{casts.stored_type(each.dtype)}*"
            parameters.append(f"{pointer} {casts.dialect.restrict} {name}")
    printed = _Statements(casts, symbols, function.body)
    printed.line(f"int {printed.status} = 0;")
    printed.emit(function.body, Ranges(facts_of_arguments(function.params)))
    printed.line(f"return {printed.status};")
    return "\n".join([f"int {symbol}({', '.join(parameters) or 'void'}) {{", *printed.lines, "}"])


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(ctypes.util.find_library("m"))


def _prototype(call: Extern, casts: Casts) -> str:
    def spelt(dtype: DType) -> str:
        return casts.type(FLOAT32 if is_half(dtype) else dtype)

    types = ["const void*" if each.dtype is HANDLE else spelt(each.dtype) for each in call.operands]
    return f"{spelt(call.dtype)} {call.name}({', '.join(types) or 'void'});"


def c_source(functions: Sequence[Function]) -> str:
    """One file. Each C function has its kernel's name, followed by "_kernel"."""
    made = calls([expr for each in functions for expr in all_expressions(each.body)])
    for call in made:
        if call.callee in (Callee.LLVM, Callee.PYTHON):
            raise TargetError(
                f"this {call.callee} of {call.name!r} cannot be written in C",
                source=call.source,
                hint='the module still runs, and get_source("ll") gives its code',
            )
    foreign = {call.name: call for call in made if call.callee is Callee.C}
    casts = Casts(PlainC(), foreign)
    symbols = kernel_symbols((x.name for x in functions), casts.dialect.keywords.union(foreign))
    with deep_recursion():
        definitions = [_definition(*each, casts) for each in zip(functions, symbols, strict=True)]
    # The headers declare the functions of the C library.
    others = [call for name, call in foreign.items() if not hasattr(_c_library(), name)]
    prototypes = "\n".join(_prototype(call, casts) for call in others)
    built_ins = built_ins_used("\n".join([*casts.helpers.definitions.values(), *definitions]))
    parts = [_C_LINKAGE[0], prototypes, _COMMENT, *definitions, _C_LINKAGE[1]]
    return joined(casts, list(filter(None, parts)), symbols, built_ins)
