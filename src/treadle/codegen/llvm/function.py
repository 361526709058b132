"""The skeleton of one LLVM function: its first blocks, its stack slots and its single exit."""

from treadle.codegen.llvm.builder import I32, Builder, Value
from treadle.codegen.llvm.state import KernelState
from treadle.errors import InternalError


class FunctionBuilder:
    """The function returns a status. Its last parameter receives the detail of a failure."""

    def __init__(self, kernel: KernelState, function: Value) -> None:
        self.kernel, self.state, self.detail = kernel, kernel.shared, function.args[-1]
        self._entry, self._prologue, self.builder, self._exit = (
            Builder(function.append_basic_block(name))
            for name in ("entry", "prologue", "body", "exit")
        )
        self._status = self._exit.phi(I32, "status")

    def stack_slot(self, of_type: Value, count: int = 1, name: str = "") -> Value:
        return self._entry.stack_slot(of_type, count, name)

    def leave_if(
        self, condition: Value, status: Value, detail: Value = None, b: Builder | None = None
    ) -> None:
        b = b or self.builder
        with b.when(condition):
            if detail is not None:
                b.store(detail, self.detail)
            self._leave(b, status)

    def _leave(self, b: Builder, status: Value) -> None:
        self._status.add_incoming(status, b.block)
        b.branch(self._exit.block)

    def ask_python(self, b: Builder, request: int, words: Value) -> Value:
        """Call back into Python. Gives a status that is zero unless Python has raised."""
        raise InternalError("this function was not made for calls to Python")
