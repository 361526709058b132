"""Code generation state: that of a whole LLVM module, and that of one kernel in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from llvmlite import ir

from treadle.codegen.llvm.builder import I8, I32, POINTER, Value, constant
from treadle.codegen.llvm.imports import Library, load_library
from treadle.codegen.llvm.intrinsics import Intrinsic, resolve_intrinsics
from treadle.codegen.llvm.machine import NativeCode
from treadle.codegen.python_calls import PythonCall
from treadle.codegen.signature import Failure
from treadle.ir.calls import Callee, Extern
from treadle.ir.stmt import Function, Stmt
from treadle.ir.walk import all_expressions, calls
from treadle.target.cpu import Processor


def calls_to(callee: Callee, *stmts: Stmt) -> list[Extern]:
    found = calls(expr for stmt in stmts for expr in all_expressions(stmt))
    return [each for each in found if each.callee is callee]


@dataclass
class ModuleState:
    processor: Processor
    module: ir.Module = field(default_factory=lambda: ir.Module("treadle", ir.Context()))
    failures: list[Failure] = field(default_factory=list)
    intrinsics: dict[int, Intrinsic] = field(default_factory=dict)
    libraries: dict[Function, Library] = field(default_factory=dict)
    texts: dict[str, Value] = field(default_factory=dict)

    def link(self, functions: Sequence[Function]) -> None:
        """Find the LLVM code that `functions` call."""
        bodies = [each.body for each in functions]
        self.intrinsics = resolve_intrinsics(calls_to(Callee.LLVM, *bodies), self.processor)
        called = {each.name for each in calls_to(Callee.C, *bodies)}
        for function in functions:
            self.libraries[function] = load_library(function.imports, called, self.processor)

    def status_of(self, failure: Failure) -> Value:
        self.failures.append(failure)
        return constant(I32, len(self.failures))

    def text(self, value: str) -> Value:
        """The address of a C string."""
        if value not in self.texts:
            data = bytearray(value.encode(errors="surrogatepass") + b"\0")
            of_type = ir.ArrayType(I8, len(data))
            text = ir.GlobalVariable(self.module, of_type, self.module.get_unique_name("text"))
            text.initializer, text.type = ir.Constant(of_type, data), POINTER
            text.linkage, text.global_constant = "private", True
            self.texts[value] = text
        return self.texts[value]

    def compile(self) -> NativeCode:
        found = [each.attachment for each in self.libraries.values() if each.attachment]
        found += [each.attachment for each in self.intrinsics.values()]
        return NativeCode(str(self.module), self.processor, list(dict.fromkeys(found)))


@dataclass
class KernelState:
    shared: ModuleState
    function: Function
    python_calls: list[PythonCall] = field(default_factory=list)
