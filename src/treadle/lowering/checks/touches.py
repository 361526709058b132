"""The accesses that one statement makes, and the test that one of them is in bounds."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from treadle.arith.facts import Facts, negation
from treadle.errors import Source
from treadle.ir.calls import Builtin, Callee, Extern, Pointer
from treadle.ir.expr import TRUE, ZERO, Expr, Load, Op
from treadle.ir.memory import Buffer
from treadle.ir.ops import binary, conjunction
from treadle.ir.stmt import DETAIL_WORDS, FIRST_VALUE, Check, Complaint, Stmt, Store
from treadle.ir.walk import evaluated_operands, expressions, post_order
from treadle.lowering.passes.flatten import flat_offset

_BOUNDS_HINT = "mend the data that the index comes from, or guard the access with te.if_then_else"
_MOST_DIMENSIONS = (DETAIL_WORDS - FIRST_VALUE) // 2


@dataclass(frozen=True, eq=False)
class Touch:
    element: Load
    # When the statement makes it.
    condition: Expr
    reads: bool
    writes: bool
    # What a store stores.
    value: Expr | None = None

    @property
    def buffer(self) -> Buffer:
        assert isinstance(self.element.source, Buffer)
        return self.element.source

    @property
    def offset(self) -> Expr:
        return flat_offset(self.buffer, self.element.indices, Facts())

    def inside(self, dimensions: Collection[int] | None) -> Expr:
        """That these indices are in range. None stands for the offset."""
        pairs = [(self.offset, self.buffer.element_count)]
        if dimensions is not None:
            pairs = [(self.element.indices[at], self.buffer.shape[at]) for at in sorted(dimensions)]
        return conjunction(
            each
            for at, size in pairs
            for each in (binary(Op.GE, at, ZERO), binary(Op.LT, at, size))
        )

    @property
    def has_dimensions(self) -> bool:
        return len(self.element.indices) == len(self.buffer.shape)

    def bounds_check(self, dimensions: Collection[int] | None, source: Source) -> Check:
        fault = f"would be {'written' if self.writes else 'read'} at {source}, but its shape is"
        return self.check(self.inside(dimensions), fault + " {shape}", source, _BOUNDS_HINT)

    def check(self, condition: Expr, fault: str, source: Source, hint: str) -> Check:
        """`fault` follows the element in the message, and may have "{shape}" in it."""
        indices, shape = (
            self.element.indices[:_MOST_DIMENSIONS],
            self.buffer.shape[:_MOST_DIMENSIONS],
        )
        parts = _listed(f"{self.buffer.name}[", indices, "]")
        before, has_shape, after = fault.partition("{shape}")
        parts[-1] += f" {before}"
        if has_shape:
            parts[-1:] = _listed(f"{parts[-1]}(", shape, f"{',' * (len(shape) == 1)}){after}")
        values = (*indices, *(shape if has_shape else ()))
        return Check(condition, Complaint(tuple(parts), source, hint), values)


def _listed(opening: str, values: Sequence[Expr], closing: str) -> list[str]:
    return [opening, *[", "] * (len(values) - 1), closing] if values else [opening + closing]


def atomic_element(node: Expr) -> Load | None:
    match node:
        case Extern(Callee.BUILTIN, Builtin.ATOMIC_ADD, (Pointer(element), _)):
            return element
    return None


def touches_of(stmt: Stmt) -> list[Touch]:
    """In the order in which they are made, so each comes after those that its index needs."""

    def below(node: Expr) -> list[tuple[Expr, tuple[Expr, bool] | None]]:
        return [pair for pair in evaluated_operands(node) if pair[0].has_loads]

    roots = [root for root in expressions(stmt) if root.has_loads]
    nodes = list(post_order(roots, lambda node: [operand for operand, _ in below(node)]))
    when: dict[int, Expr] = {root.serial: TRUE for root in roots}
    for node in reversed(nodes):
        for operand, guard in below(node):
            path = when[node.serial]
            if guard is not None:
                path = binary(Op.AND, path, guard[0] if guard[1] else negation(guard[0]))
            other = when.get(operand.serial, path)
            is_sure = path is TRUE or other is TRUE
            when[operand.serial] = (
                TRUE if is_sure else path if other is path else binary(Op.OR, other, path)
            )
    found = []
    for node in nodes:
        if isinstance(node, Load):
            found.append(Touch(node, when[node.serial], True, False))
        elif (element := atomic_element(node)) is not None:
            found.append(Touch(element, when[node.serial], True, True))
    if isinstance(stmt, Store):
        found.append(Touch(Load(stmt.buffer, stmt.indices), TRUE, False, True, stmt.value))
    return found
