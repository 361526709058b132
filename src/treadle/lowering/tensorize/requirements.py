"""Check the strides, offset, alignment and scope that an intrinsic's buffers declare."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index
from treadle.arith.linear import Linear
from treadle.arith.simplify import divide, linear, simplify
from treadle.ir.expr import TRUE, ZERO, Address, Binary, Expr, IntImm, Op, Var, index_constant
from treadle.ir.printer import format_shape
from treadle.lowering.views import BufferView, compact_strides
from treadle.tensor.buffers import DeclaredBuffer
from treadle.tensor.indexed import variable_binding

Views = dict[DeclaredBuffer, BufferView]


@dataclass
class Requirements:
    """The values of the declared variables, the run-time checks left, and the violations."""

    values: dict[Var, Expr]
    checks: list[Expr] = field(default_factory=list)
    # Each with its hint.
    violations: list[tuple[str, str]] = field(default_factory=list)

    def violate(self, reason: str, hint: str) -> None:
        self.violations.append((reason, hint))


def requirements_of(
    views: Mapping[DeclaredBuffer, BufferView],
    values: Mapping[Var, Expr],
    facts: Facts,
    any_alignment: bool,
) -> Requirements:
    requirements = Requirements(dict(values))
    for declared, view in views.items():
        _strides(declared, view, requirements, facts)
        _offset(declared, view, requirements, facts, any_alignment)
    return requirements


def scope_fault(declared: DeclaredBuffer, view: BufferView) -> tuple[str, str] | None:
    wanted, actual = declared.scope, view.buffer.scope
    names = [
        each.name if each.holds_fragments else each.name.partition(".")[0]
        for each in (wanted, actual)
    ]
    if not declared.has_scope or names[0] == names[1]:
        return None
    return (
        f"its buffer {declared.name} must be in {wanted.name} memory, but {view.buffer.name} is in "
        f"{actual.name} memory",
        f'copy {view.buffer.name} to "{wanted.name}" with a cache, or declare no scope',
    )


def _equal(pattern: Expr, actual: Linear, requirements: Requirements, facts: Facts) -> bool:
    """Bind `pattern` if it is a new variable. Returns whether the two are provably equal."""
    if isinstance(pattern, Var) and pattern not in requirements.values:
        requirements.values[pattern] = actual.expr()
        return True
    wanted = linear(variable_binding(requirements.values)(to_index(pattern)), facts)
    check = simplify(Binary(Op.EQ, wanted.expr(), actual.expr()), facts)
    if check is not TRUE:
        requirements.checks.append(check)
    return check is TRUE


def _strides(
    declared: DeclaredBuffer, view: BufferView, requirements: Requirements, facts: Facts
) -> None:
    actual = [linear(each.expr(), facts) for each in view.strides]
    if view.buffer.scope.holds_fragments:
        # A fragment has no address, so its strides may be those of its cache, or its own.
        pairs = zip(declared.strides or actual, actual, compact_strides(view.shape), strict=True)
        actual = [
            whole if isinstance(asked, IntImm) and to_index(asked) is whole.expr() else own
            for asked, whole, own in pairs
        ]
    wanted = declared.strides or [each.expr() for each in compact_strides(view.shape)]
    met = [
        _equal(pattern, stride, requirements, facts)
        for pattern, stride, size in zip(wanted, actual, view.shape, strict=True)
        # The stride of a dimension of one element is never used.
        if size.terms or size.constant != 1 or (isinstance(pattern, Var) and declared.strides)
    ]
    if not all(met):
        asked = f"the strides {format_shape(wanted)}" if declared.strides else "compact rows"
        requirements.violate(
            f"its buffer {declared.name} asks for {asked}, but the tile of {view.buffer.name} "
            f"has the shape {format_shape(view.shape)} and the strides {format_shape(actual)}",
            f'declare {declared.name} with strides=[te.var("stride"), 1] or the like, or copy '
            "the tile with cache_read or cache_write",
        )


def _offset(
    declared: DeclaredBuffer,
    view: BufferView,
    requirements: Requirements,
    facts: Facts,
    any_alignment: bool,
) -> None:
    offset = linear(view.offset.expr(), facts)
    start = f"but the tile of {view.buffer.name} starts at element {offset}"
    if not _equal(declared.elem_offset, offset, requirements, facts):
        requirements.violate(
            f"its buffer {declared.name} asks for the offset {declared.elem_offset}, {start}",
            f"declare {declared.name} with offset_factor=1",
        )
    if any_alignment:
        return
    excess = divide(offset, Linear.of(max(declared.offset_factor, 1)), facts)[1].expr()
    if excess is not ZERO:
        requirements.checks.append(Binary(Op.EQ, excess, ZERO))
        # Where it depends on a symbolic size or on data, a tile that breaks it is a partial one.
        if not excess.has_loads and all(map(facts.depth, excess.variables)):
            requirements.violate(
                f"its buffer {declared.name} asks for an offset that is a multiple of "
                f"{declared.offset_factor}, {start}",
                "declare a smaller offset_factor, or copy the tile to a cache",
            )
    if declared.alignment is not None:
        excess = Binary(Op.FLOORMOD, Address(view.buffer), index_constant(declared.alignment))
        requirements.checks.append(Binary(Op.EQ, excess, ZERO))
