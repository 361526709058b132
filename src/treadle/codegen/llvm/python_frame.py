"""The frame of CPU code that calls Python.

Its entry point takes one more argument, `CONTEXT`, which it hands to
`int32_t treadle_ask_python(void *context, int32_t request, int64_t *words)`. That gives zero unless
Python has raised. `codegen/python_calls.py` describes the requests.
"""

from treadle.codegen.llvm.builder import I32, I64, NULL, POINTER, Builder, Value, constant
from treadle.codegen.llvm.frame import Frame
from treadle.codegen.llvm.state import KernelState, calls_to
from treadle.codegen.python_calls import ALLOCATE, FREE
from treadle.errors import Source
from treadle.ir.calls import Callee, View
from treadle.ir.dtypes import UINT64
from treadle.ir.expr import Var
from treadle.ir.memory import Buffer
from treadle.ir.stmt import Stmt

CONTEXT = Var("python", UINT64, Source(__file__, 0))
ASK_PYTHON = "treadle_ask_python"


class PythonFrame(Frame):
    """Python owns its heap, so a callback that keeps an array also keeps its memory alive."""

    def __init__(self, kernel: KernelState, function: Value, body: Stmt) -> None:
        super().__init__(kernel, function, body)
        operands = [each for call in calls_to(Callee.PYTHON, body) for each in call.operands]
        self._viewed = {each.pointer.element.source for each in operands if isinstance(each, View)}

    def ask_python(self, b: Builder, request: int, words: Value) -> Value:
        context = b.inttoptr(self.expressions.variables[CONTEXT], POINTER)
        return b.external(ASK_PYTHON, I32, context, constant(I32, request), words)

    def _may_be_on_stack(self, buffer: Buffer) -> bool:
        return buffer not in self._viewed

    def _obtain(self, b: Builder, size: Value) -> Value:
        word = self.stack_slot(I64)
        b.store(size, word)
        has_raised = b.is_nonzero(self.ask_python(b, ALLOCATE, word))
        return b.select(has_raised, NULL, b.load(word, typ=POINTER))

    def _free(self, b: Builder, address: Value) -> None:
        with b.when(b.icmp_unsigned("!=", address, NULL)):
            word = self.stack_slot(POINTER)
            b.store(address, word)
            self.ask_python(b, FREE, word)


def calls_python(body: Stmt) -> bool:
    return bool(calls_to(Callee.PYTHON, body))


def frame_for(kernel: KernelState, function: Value, body: Stmt) -> Frame:
    return (PythonFrame if calls_python(body) else Frame)(kernel, function, body)
