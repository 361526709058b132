"""The CPU's expressions, with a check on each load that a GPU would really make."""

from collections.abc import Iterator

from treadle.codegen.llvm.builder import I1, NULL, Builder, Value, constant, register_type
from treadle.codegen.llvm.expressions import Expressions
from treadle.codegen.simulated.accesses import Accesses
from treadle.codegen.simulated.calls import Calls
from treadle.ir.calls import Extern
from treadle.ir.dtypes import BOOL
from treadle.ir.expr import Binary, Expr, Load, Op, Select, Var
from treadle.ir.kernel import numbers_in
from treadle.ir.memory import Buffer
from treadle.ir.walk import certain_loads, loads, post_order
from treadle.target.cpu import Processor

_ALWAYS = constant(I1, 1)


class CheckedExpressions(Expressions):
    """Both arms of a choice are computed, and then only the loads that mattered are checked.

    Branching instead would copy shared parts into each arm, exponentially in a chain of stencils.
    """

    def __init__(self, builder: Builder, processor: Processor, accesses: Accesses) -> None:
        super().__init__(builder, processor, NULL)
        self._accesses, self._is_peeking = accesses, False
        self._calls = Calls(builder, self._casts, accesses)
        # Where the variables that outlive a barrier or a shuffle lie in the frame.
        self.saved: dict[Var, Value] = {}

    def value(self, expr: Expr) -> Value:
        certain = {load.serial for load in certain_loads([expr])}
        self._is_peeking = len(certain) < len(loads([expr]))
        result = super().value(expr)
        if self._is_peeking:
            self._check_needed_loads(expr, certain)
        return result

    def whole_call(self, call: Extern, is_used: bool) -> Value:
        """A call that has a statement to itself."""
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
            for operand, need in self._needs(node, needed[node.serial]):
                earlier = needed.get(operand.serial)
                needed[operand.serial] = need if earlier is None else b.or_(earlier, need)
        for node in nodes:
            if isinstance(node, Load):
                assert isinstance(node.source, Buffer)
                with b.when(_ALWAYS if node.serial in certain else needed[node.serial]):
                    self._accesses.check_load(node.source, self._values[node.indices[0].serial])

    def _needs(self, node: Expr, is_needed: Value) -> Iterator[tuple[Expr, Value]]:
        """Each operand that holds a load, and whether `node` has it evaluated."""
        b = self._b
        # For each operand that is lazy, the value of the first operand that asks for it.
        asked_by: dict[int, bool] = {}
        if isinstance(node, Select) and node.condition.dtype is BOOL:
            asked_by = {1: True, 2: False}
        elif isinstance(node, Binary) and node.op in (Op.AND, Op.OR) and node.dtype is BOOL:
            asked_by = {1: node.op is Op.AND}
        for position, operand in enumerate(node.operands):
            if operand.has_loads and position in asked_by:
                test = self._values[node.operands[0].serial]
                yield operand, b.and_(is_needed, test if asked_by[position] else b.not_(test))
            elif operand.has_loads:
                yield operand, is_needed
