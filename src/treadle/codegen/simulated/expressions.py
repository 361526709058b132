"""Emits expressions for the simulator, checking each load that a GPU would really make."""

from treadle.codegen.llvm.builder import I1, NULL, Builder, Value, constant, register_type
from treadle.codegen.llvm.expressions import Expressions
from treadle.codegen.simulated.accesses import Accesses
from treadle.codegen.simulated.calls import Calls
from treadle.ir.calls import Extern
from treadle.ir.dtypes import BOOL
from treadle.ir.expr import Expr, Load, Var
from treadle.ir.kernel import numbers_in
from treadle.ir.memory import Buffer
from treadle.ir.walk import certain_loads, evaluated_operands, loads, post_order
from treadle.target.cpu import Processor

_ALWAYS = constant(I1, 1)


class CheckedExpressions(Expressions):
    """Both arms of a select are computed, and then only the chosen arm's loads are checked.

    Branching instead would copy common subexpressions into each arm, which is exponential in a
    chain of stencils.
    """

    def __init__(self, builder: Builder, processor: Processor, accesses: Accesses) -> None:
        super().__init__(builder, processor, NULL)
        self._accesses, self._is_peeking = accesses, False
        self._calls = Calls(builder, self.casts, accesses)
        # Where the variables that outlive a barrier or a shuffle lie in the frame.
        self.saved: dict[Var, Value] = {}

    def value(self, expr: Expr) -> Value:
        certain = {load.serial for load in certain_loads([expr])}
        self._is_peeking = len(certain) < len(loads([expr]))
        result = super().value(expr)
        if self._is_peeking:
            self._check_needed_loads(expr, certain)
        return result

    def statement_call(self, call: Extern, is_used: bool) -> Value:
        """A call that is a statement, or a let's value."""
        return self._calls.emit(call, [self.value(each) for each in numbers_in(call)], is_used)

    def _node(self, node: Expr) -> Value:
        if isinstance(node, Extern):
            return self._calls.emit(node, [self._values[each.serial] for each in node.operands])
        if isinstance(node, Var) and node in self.saved:
            return self._b.load(self.saved[node], typ=register_type(node.dtype), align=1)
        return super()._node(node)

    def _load(self, node: Load) -> Value:
        buffer, (offset,) = node.source, node.indices
        assert isinstance(buffer, Buffer)
        read = self._accesses.peek if self._is_peeking else self._accesses.load
        return read(buffer, self._emit(offset))

    def _check_needed_loads(self, root: Expr, certain: set[int]) -> None:
        b = self._b
        nodes = list(post_order([root], lambda node: [x for x in node.operands if x.has_loads]))
        needed = {root.serial: _ALWAYS}
        for node in reversed(nodes):
            b.limit_block_length()
            for operand, guard in evaluated_operands(node):
                if not operand.has_loads:
                    continue
                need = needed[node.serial]
                if guard is not None and guard[0].dtype is BOOL:
                    holds = self._values[guard[0].serial]
                    need = b.and_(need, holds if guard[1] else b.not_(holds))
                earlier = needed.get(operand.serial)
                needed[operand.serial] = need if earlier is None else b.or_(earlier, need)
        for node in nodes:
            if isinstance(node, Load):
                assert isinstance(node.source, Buffer)
                with b.when(_ALWAYS if node.serial in certain else needed[node.serial]):
                    self._accesses.check_load(node.source, self._values[node.indices[0].serial])
