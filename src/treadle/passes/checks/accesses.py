"""The accesses that one statement makes, and the bounds check of each."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from treadle.arith.facts import Facts, negation
from treadle.arith.linear import Linear
from treadle.errors import Source
from treadle.ir.calls import ATOMIC_CALLS, Builtin, Callee, Extern, Pointer, Text
from treadle.ir.dtypes import INDEX, UINT64
from treadle.ir.expr import TRUE, ZERO, Binary, Cast, Expr, IntImm, Load, Op, Var
from treadle.ir.kernel import Layout, Role
from treadle.ir.memory import Buffer
from treadle.ir.ops import binary, cast, conjunction
from treadle.ir.stmt import DETAIL_WORDS, FIRST_VALUE, Check, Complaint, Stmt, Store
from treadle.ir.walk import expressions, post_order
from treadle.passes.checks.overflow import Magnitudes
from treadle.passes.flatten import flat_offset
from treadle.proof.model import loading_operands

_BAD_DATA, _BAD_SIZES = "fix the data that the index comes from", "pass other sizes"
_MOST_DIMENSIONS = (DETAIL_WORDS - FIRST_VALUE) // 2


@dataclass(frozen=True, eq=False)
class Access:
    element: Load
    # The condition under which the statement makes it.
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

    def limits(self, dimensions: Collection[int] | None) -> list[tuple[Expr, Expr]]:
        """These indices, each with its size. None stands for the offset."""
        if dimensions is None:
            return [(self.offset, self.buffer.element_count)]
        return [(self.element.indices[at], self.buffer.shape[at]) for at in sorted(dimensions)]

    def inside(self, dimensions: Collection[int] | None) -> Expr:
        return conjunction(in_range(*pair) for pair in self.limits(dimensions))

    @property
    def has_dimensions(self) -> bool:
        return len(self.element.indices) == len(self.buffer.shape)

    def bounds_check(self, dimensions: Collection[int] | None, source: Source) -> Check:
        fault = f"would be {'written' if self.writes else 'read'} at {source}, but its shape is"
        cause = _BAD_DATA if any(each.has_loads for each in self.element.indices) else _BAD_SIZES
        hint = f"{cause}, or guard the access with te.if_then_else"
        return self.check(self.inside(dimensions), fault + " {shape}", source, hint)

    def check(self, condition: Expr, fault: str, source: Source, hint: str) -> Check:
        """`fault` follows the element in the message, and may have "{shape}" in it."""
        indices = self.element.indices[:_MOST_DIMENSIONS]
        shape = self.buffer.shape[:_MOST_DIMENSIONS]
        parts = _listed(f"{self.buffer.name}[", indices, "]")
        before, has_shape, after = fault.partition("{shape}")
        parts[-1] += f" {before}"
        if has_shape:
            parts[-1:] = _listed(f"{parts[-1]}(", shape, f"{',' * (len(shape) == 1)}){after}")
        values = (*indices, *(shape if has_shape else ()))
        return Check(condition, Complaint(tuple(parts), source, hint), values)


def in_range(index: Expr, size: Expr) -> Expr:
    if Magnitudes({}, lambda node: isinstance(node, Var)).may_overflow(index):
        # The passes rearrange a comparison of indices as if they could not wrap.
        return Binary(Op.LT, Cast(UINT64, index), Cast(UINT64, Binary(Op.MAX, size, ZERO)))
    return binary(Op.AND, binary(Op.GE, index, ZERO), binary(Op.LT, index, size))


def _listed(opening: str, values: Sequence[Expr], closing: str) -> list[str]:
    return [opening, *[", "] * (len(values) - 1), closing] if values else [opening + closing]


def atomic_element(node: Expr) -> Load | None:
    match node:
        case Extern(Callee.BUILTIN, name, (Pointer(element), _)) if name in ATOMIC_CALLS:
            return element
    return None


def tile_corners(call: Expr) -> tuple[Load, list[Access]] | None:
    """For a wmma load or store: where it points, and its first and last element in memory."""
    match call:
        case Extern(
            Callee.BUILTIN,
            Builtin.LOAD_MATRIX | Builtin.STORE_MATRIX as name,
            (Pointer(held), IntImm(), IntImm(), IntImm(), _, Pointer(first), stride, Text(layout)),
        ) if isinstance(held.source, Buffer):
            m, n, k = map(int, call.operands[1:4])
            tiles = {f"wmma.{Role.A}": (m, k), f"wmma.{Role.B}": (k, n)}
            rows, columns = tiles.get(held.source.scope.name, (m, n))
            rows, columns = (rows, columns) if layout == Layout.ROWS else (columns, rows)
            start = Linear.of(Access(first, TRUE, True, False).offset)
            last_row = start + Linear.of(cast(stride, INDEX)) * (rows - 1)
            writes = name == Builtin.STORE_MATRIX
            ends = [start, last_row + (columns - 1)]
            return first, [
                Access(Load(first.source, [each.expr()]), TRUE, not writes, writes) for each in ends
            ]
    return None


def accesses_in_order(stmt: Stmt) -> list[Access]:
    """In the order in which they are made, so each comes after those that its index needs."""
    roots = [root for root in expressions(stmt) if root.has_loads]
    nodes = list(post_order(roots, lambda node: [operand for operand, _ in loading_operands(node)]))
    when: dict[int, Expr] = {root.serial: TRUE for root in roots}
    for node in reversed(nodes):
        for operand, guard in loading_operands(node):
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
            found.append(Access(node, when[node.serial], True, False))
        elif (element := atomic_element(node)) is not None:
            found.append(Access(element, when[node.serial], True, True))
    if isinstance(stmt, Store):
        found.append(Access(Load(stmt.buffer, stmt.indices), TRUE, False, True, stmt.value))
    return found
