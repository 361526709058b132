"""Lower buffers in the wmma scopes to arrays of tensor-core fragments, and check their calls."""

import itertools
import math
from dataclasses import dataclass, replace

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import divide, fits, linear
from treadle.errors import ScheduleError, TargetError
from treadle.ir.calls import Builtin, Extern, Pointer, Text
from treadle.ir.dtypes import INDEX, INT32, UINT8
from treadle.ir.expr import ZERO, Expr, IntImm, Load, index_constant
from treadle.ir.kernel import (
    TILE_ADDRESS_BYTES,
    TILE_STRIDE_BYTES,
    WARP_SIZE,
    Fragments,
    Layout,
    Role,
    is_warp_call,
    place_of,
)
from treadle.ir.memory import SHARED, THREAD_AXES, Buffer, Sharing
from treadle.ir.ops import cast
from treadle.ir.stmt import Evaluate, For, LoopKind, Stmt, Store, block
from treadle.ir.walk import (
    all_expressions,
    calls,
    expressions,
    loads,
    pointers,
    redeclare,
    statements,
)
from treadle.passes.gpu.launch_config import LaunchConfig
from treadle.passes.gpu.memory import declared_in_order, is_shared
from treadle.passes.traversal import map_with_facts

_SHAPES = ((16, 16, 16), (32, 8, 16), (8, 32, 16))
# For each dtype of A and B: the dtypes of their accumulators, and the first architecture with it.
_INPUTS = {
    "float16": (("float16", "float32"), 70),
    "bfloat16": (("float32",), 80),
    "int8": (("int32",), 72),
    "uint8": (("int32",), 72),
}
_ACCUMULATORS = ("float16", "float32", "int32")
_MOST_UNROLLED = 32


@dataclass(frozen=True)
class _Call:
    """The operands of a wmma call, by what they mean."""

    node: Extern
    # For each fragment: its buffer, the offset of its pointer, and its index from there.
    fragments: tuple[tuple[Buffer, Expr, Expr], ...]
    mnk: tuple[int, ...] | None = None
    layout: Layout | None = None

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for buffer, _, _ in self.fragments]

    @property
    def other_operands(self) -> tuple[Expr, ...]:
        """A fill's value, or the pointer, the stride and the layout of a load or a store."""
        return () if self.mnk is None else self.node.operands[5:]


def _refusal(call: Extern, complaint: str, hint: str) -> ScheduleError:
    return ScheduleError(f"{call.name} {complaint}", source=call.source, hint=hint)


def _joined(mnk: tuple[object, ...]) -> str:
    return "x".join(map(str, mnk))


def _fragment(call: Extern, pointer: Expr, index: Expr, *roles: Role) -> tuple[Buffer, Expr, Expr]:
    scopes = [f"wmma.{role}" for role in roles]
    if not isinstance(pointer, Pointer):
        raise _refusal(call, f"needs a fragment, not {pointer}", "pass the .data of a wmma buffer")
    buffer, offset = place_of(pointer)
    if buffer.scope.name not in scopes:
        raise _refusal(
            call,
            f"needs a fragment in {' or '.join(scopes)}, but {buffer.name} is in "
            f"{buffer.scope.name}",
            f"give {buffer.name} that scope, or check the order of the operands",
        )
    return buffer, offset, cast(index, INDEX)


def _parse(call: Extern) -> _Call:
    operands = call.operands
    expected = 6 if call.name == Builtin.FILL_FRAGMENT else 8
    if len(operands) != expected:
        complaint = f"takes {expected} operands, not {len(operands)}"
        raise _refusal(call, complaint, "each fragment is a buffer's .data, and has an index")
    if call.name == Builtin.MMA:
        roles = Role.ACCUMULATOR, Role.A, Role.B, Role.ACCUMULATOR
        pairs = zip(operands[::2], operands[1::2], roles, strict=True)
        return _Call(call, tuple(_fragment(call, *each) for each in pairs))
    allowed = [Role.ACCUMULATOR] if call.name == Builtin.STORE_MATRIX else list(Role)
    fragment = _fragment(call, operands[0], operands[4], *allowed)
    mnk = tuple(size.value for size in operands[1:4] if isinstance(size, IntImm))
    if mnk not in _SHAPES:
        raise _refusal(
            call,
            f"gives {fragment[0].name} the shape {_joined(operands[1:4])}, which tensor cores lack",
            f"m, n and k must be the constants {' or '.join(map(_joined, _SHAPES))}",
        )
    if call.name == Builtin.FILL_FRAGMENT:
        return _Call(call, (fragment,), mnk)
    layout = operands[7]
    if not isinstance(layout, Text) or layout.value not in list(Layout):
        raise _refusal(call, f"has the unknown layout {layout}", 'use "row_major" or "col_major"')
    _check_memory(call, fragment[0], operands[5])
    return _Call(call, (fragment,), mnk, Layout(layout.value))


def _check_memory(call: Extern, fragments: Buffer, pointer: Expr) -> None:
    if not isinstance(pointer, Pointer):
        raise _refusal(call, f"needs a pointer, not {pointer}", "use a buffer's access_ptr")
    memory = place_of(pointer)[0]
    if memory.scope.sharing < Sharing.BLOCK:
        raise _refusal(
            call,
            f"reaches only memory that its whole warp sees, but {memory.name} is in "
            f"{memory.scope.name} memory, with a copy for each {memory.scope.sharing.name.lower()}",
            f'put {memory.name} in "shared" memory',
        )
    if memory.dtype is not fragments.dtype:
        raise _refusal(
            call,
            f"cannot convert between {fragments.name}, which holds {fragments.dtype}, and "
            f"{memory.name}, which holds {memory.dtype}",
            "convert in a stage of its own, in shared memory",
        )


def _check_device(call: _Call, config: LaunchConfig) -> None:
    capability, node = config.gpu.capability, call.node
    if capability is None:
        raise TargetError(
            f"the kernel of {config.stage} calls {node.name}, but OpenCL has no tensor cores",
            source=node.source,
            hint='build for "cuda"',
        )
    for buffer in call.buffers:
        if capability < (needed := _INPUTS.get(buffer.dtype, _INPUTS["float16"])[1]):
            raise TargetError(
                f"{buffer.name} needs tensor cores for {buffer.dtype}, which came with "
                f"sm_{needed}, but the target is sm_{capability}",
                source=node.source,
                hint='build for "cuda -arch=sm_80" or later',
            )
    threads = config.position(THREAD_AXES)[1]
    if not _is_multiple(threads, WARP_SIZE, config.host_facts):
        raise _refusal(
            node,
            f"needs whole warps of {WARP_SIZE} threads, but a block of the kernel of "
            f"{config.stage} has {threads}",
            f"give threadIdx.x an extent of {WARP_SIZE}, or a multiple of it",
        )


def _is_multiple(form: Linear, divisor: int, facts: Facts) -> bool:
    return divide(form, Linear.of(divisor), facts)[1].expr() is ZERO


def _check_product(call: _Call) -> None:
    d, a, b, c = call.buffers
    if a.dtype is not b.dtype or d.dtype is not c.dtype or d.dtype not in _INPUTS[a.dtype][0]:
        held = ", ".join(f"{x.name} holds {x.dtype}" for x in dict.fromkeys([a, b, c, d]))
        pairs = "; ".join(f"{x} into {' or '.join(sums)}" for x, (sums, _) in _INPUTS.items())
        raise _refusal(call.node, f"cannot mix these dtypes: {held}", f"it multiplies {pairs}")


def _shapes(found: list[_Call]) -> dict[Buffer, _Call]:
    """For each buffer, a call that gives it its m, n and k, directly or through products."""
    givers: dict[Buffer, _Call] = {}
    while True:
        known = len(givers)
        for call in found:
            named = [givers[buffer] for buffer in call.buffers if buffer in givers]
            for giver in ([call] if call.mnk else named)[:1]:
                for buffer in call.buffers:
                    if (other := givers.setdefault(buffer, giver)).mnk != giver.mnk:
                        first, second = (
                            f"{x.buffers[0].name} is {_joined(x.mnk or ())} at {x.node.source}"
                            for x in (other, giver)
                        )
                        complaint = f"mixes shapes: {first}, and {second}"
                        raise _refusal(call.node, complaint, "use the same m, n and k throughout")
        if len(givers) == known:
            return givers


def _layout(buffer: Buffer, found: list[_Call]) -> Layout:
    """The layout that an A or B fragment is loaded with, which is part of its type."""
    loading = [call for call in found if call.layout and call.buffers == [buffer]]
    for first, call in itertools.pairwise(loading):
        if call.layout is not first.layout:
            raise _refusal(
                call.node,
                f"loads {buffer.name} as {call.layout}, but at {first.node.source} it is loaded as "
                f"{first.layout}",
                "use a buffer for each layout",
            )
    return next((call.layout for call in loading if call.layout), Layout.ROWS)


def _as_fragments(
    buffer: Buffer, giver: _Call, found: list[_Call], config: LaunchConfig
) -> Fragments:
    role, call = Role(buffer.scope.name.partition(".")[2]), giver.node
    dtypes = _ACCUMULATORS if role is Role.ACCUMULATOR else _INPUTS
    if buffer.dtype not in dtypes:
        complaint = f"cannot use {buffer.name}: tensor cores have no {role} of {buffer.dtype}"
        raise _refusal(call, complaint, f"use one of {', '.join(dtypes)}")
    m, n, k = giver.mnk or ()
    layout = None if role is Role.ACCUMULATOR else _layout(buffer, found)
    fields = buffer.name, (), buffer.dtype, buffer.source, buffer.scope
    fragments = Fragments(*fields, role=role, mnk=(m, n, k), layout=layout)
    count, tile = linear(buffer.element_count, config.host_facts), math.prod(fragments.tile)
    if count.terms or count.constant % tile:
        raise ScheduleError(
            f"{buffer.name} is in registers, so it must be a constant number of whole "
            f"{_joined(fragments.tile)} fragments, but it has {count} elements",
            source=buffer.source,
            hint=f"split by constant multiples of the fragment, and compute {buffer.name} inside",
        )
    return replace(fragments, shape=(index_constant(count.constant // tile),))


def _refuse_other_uses(body: Stmt, parsed: dict[Stmt, _Call], buffers: list[Buffer]) -> None:
    for stmt in statements(body):
        values = list(expressions(stmt))
        if call := parsed.get(stmt):
            values = [*call.other_operands, *(x for each in call.fragments for x in each[1:])]
        touched = [load.source for load in loads(values)]
        for buffer in buffers:
            is_stored = isinstance(stmt, Store) and stmt.buffer is buffer
            if is_stored or buffer in touched:
                raise ScheduleError(
                    f"{buffer.name} is in {buffer.scope.name}, whose elements only wmma calls can "
                    f"reach, but ordinary code {'writes' if is_stored else 'reads'} it",
                    source=buffer.source,
                    hint=f"tensorize all that computes or reads {buffer.name}, partial tiles too "
                    '(tail="pad"), or go through shared memory',
                )


class _Rewriter:
    def __init__(
        self, parsed: dict[Stmt, _Call], twins: dict[Buffer, Fragments], config: LaunchConfig
    ):
        self._parsed, self._twins = parsed, twins
        self._warp, warps = (
            divide(each, Linear.of(WARP_SIZE), config.facts)[0]
            for each in config.position(THREAD_AXES)
        )
        sizes = [
            twin.lines(call.layout)[0] * twin.scratch_stride(call.layout) * twin.dtype.bytes
            for call in parsed.values()
            if call.layout and (twin := twins[call.buffers[0]])
        ]
        self._bytes_per_warp = max(sizes, default=0)
        shape = warps.expr(), index_constant(self._bytes_per_warp)
        self.scratch = Buffer("wmma.scratch", shape, UINT8, config.source, SHARED)
        self.uses_scratch = False

    def visit(self, stmt: Stmt, facts: Facts) -> Stmt:
        if call := self._parsed.get(stmt):
            return Evaluate(call.node.with_operands(self._operands(call, facts)))
        stmt = map_with_facts(stmt, facts, self.visit)
        if isinstance(stmt, For) and stmt.kind is LoopKind.SERIAL and _picks_fragments(stmt):
            return replace(stmt, kind=LoopKind.UNROLLED)
        return stmt

    def _operands(self, call: _Call, facts: Facts) -> list[Expr]:
        operands: list[Expr] = []
        for buffer, offset, index in call.fragments:
            twin = self._twins[buffer]
            first = divide(linear(offset, facts), Linear.of(math.prod(twin.tile)), facts)[0]
            writes = not operands and call.node.name != Builtin.STORE_MATRIX
            element = Load(twin, [(first + linear(index, facts)).expr()])
            operands.append(Pointer(element, not writes, writes))
        if call.layout is None:
            return [*operands, *(cast(value, twin.dtype) for value in call.other_operands)]
        pointer, stride, layout = call.other_operands
        (memory, offset), pitch = place_of(pointer), linear(cast(stride, INDEX), facts)
        operands += [Pointer(Load(memory, [offset]), writes, not writes), pitch.expr(), layout]
        is_direct = (
            # Where a global buffer starts is not known yet.
            is_shared(memory)
            and _is_multiple(Linear.of(offset) * memory.dtype.bytes, TILE_ADDRESS_BYTES, facts)
            and _is_multiple(pitch * memory.dtype.bytes, TILE_STRIDE_BYTES, facts)
            and facts.proves(pitch - twin.lines(call.layout)[1])
            and fits(pitch, INT32, facts)
        )
        if is_direct:
            return operands
        self.uses_scratch = True
        own = Load(self.scratch, [(self._warp * self._bytes_per_warp).expr()])
        return [*operands, Pointer(own, True, True)]


def _picks_fragments(loop: For) -> bool:
    """Such a loop is unrolled if it is short, since a variable cannot pick a register."""
    if not isinstance(loop.extent, IntImm) or loop.extent.value > _MOST_UNROLLED:
        return False
    places = map(place_of, pointers(all_expressions(loop.body)))
    return any(isinstance(buffer, Fragments) and loop.var in at.variables for buffer, at in places)


def place_fragments(body: Stmt, config: LaunchConfig) -> Stmt:
    """`body` has flat accesses, and a statement for each call."""
    parsed: dict[Stmt, _Call] = {}
    for stmt in statements(body):
        for node in filter(is_warp_call, calls(expressions(stmt))):
            if not isinstance(stmt, Evaluate):
                raise _refusal(node, "has no result to use", "emit it as a statement")
            parsed[stmt] = _parse(node)
            _check_device(parsed[stmt], config)
    buffers = [x for x in declared_in_order(body) if x.scope.holds_fragments]
    if not buffers and not parsed:
        return body
    _refuse_other_uses(body, parsed, buffers)
    found = list(parsed.values())
    givers = _shapes(found)
    for call in found:
        for buffer in call.buffers:
            if buffer not in buffers:
                complaint = (
                    f"uses {buffer.name}, which is made outside the kernel of {config.stage}"
                )
                raise _refusal(call.node, complaint, "a fragment lasts only as long as its warp")
            if buffer not in givers:
                complaint = f"uses {buffer.name}, but nothing fills or loads any of its operands"
                raise _refusal(call.node, complaint, "use fill_fragment or load_matrix_sync first")
    twins = {each: _as_fragments(each, giver, found, config) for each, giver in givers.items()}
    for call in found:
        if call.node.name == Builtin.MMA:
            _check_product(call)
    rewriter = _Rewriter(parsed, twins, config)
    body = redeclare(rewriter.visit(body, config.facts), {x: twins.get(x) for x in buffers})
    return block([body], [rewriter.scratch] * rewriter.uses_scratch)
