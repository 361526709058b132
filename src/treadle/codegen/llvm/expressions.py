"""Emits expressions as LLVM values."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from treadle.arith.linear import Linear
from treadle.codegen.llvm import arithmetic, dot_products, memory
from treadle.codegen.llvm.builder import (
    I32,
    I64,
    Builder,
    Value,
    constant,
    is_half,
    lanes_of,
    like,
    register_type,
    scalar_constant,
    vector_of,
)
from treadle.codegen.llvm.casts import Casts
from treadle.errors import InternalError
from treadle.ir.dtypes import INDEX, Kind
from treadle.ir.expr import (
    COMPARISONS,
    ONE,
    ZERO,
    Address,
    Binary,
    Broadcast,
    Call,
    Cast,
    Expr,
    FloatImm,
    Indexable,
    IntImm,
    Load,
    Op,
    Ramp,
    Select,
    Var,
    index_constant,
)
from treadle.ir.memory import Buffer
from treadle.ir.ops import fold
from treadle.ir.pairs import DOT, PAIR, in_plain_arithmetic, is_paired
from treadle.ir.walk import post_order
from treadle.passes.transposes import COLUMN
from treadle.target.cpu import Processor

# The lanes' distances from the first must fit 32 bits with room to spare.
_NARROW = 1 << 20


def _constant_stride(offset: Expr) -> int | None:
    if isinstance(offset, Ramp) and isinstance(offset.stride, IntImm):
        return offset.stride.value
    return None


def _lane_pattern(offset: Expr) -> tuple[Linear, list[int]] | None:
    """A vector of indices as a scalar, plus a constant for each lane."""
    lanes = range(offset.dtype.lanes)
    match offset:
        case Broadcast(value):
            return Linear.of(value), [0 for _ in lanes]
        case Ramp(base, IntImm(value=stride)):
            return Linear.of(base), [stride * lane for lane in lanes]
        case Binary(Op.ADD | Op.SUB as op, a, b):
            if (left := _lane_pattern(a)) and (right := _lane_pattern(b)):
                sign = 1 if op is Op.ADD else -1
                return left[0] + right[0] * sign, [left[1][e] + sign * right[1][e] for e in lanes]
        case Binary(op, a, Broadcast(IntImm(value=by))) if by > 0 and (left := _lane_pattern(a)):
            scalar, steps = left
            if op is Op.MUL:
                return scalar * by, [each * by for each in steps]
            if op in (Op.FLOORDIV, Op.FLOORMOD) and not any(e % by for e in scalar.terms.values()):
                whole = Linear({atom: each // by for atom, each in scalar.terms.items()})
                parts = [divmod(scalar.constant + each, by)[op is Op.FLOORMOD] for each in steps]
                return whole if op is Op.FLOORDIV else Linear.of(0), parts
    return None


def _clamped_run(node: Load) -> Expr | None:
    """Adjacent lanes that stop at a last element, as in a padded tile, without a gather."""
    (offset,), lanes = node.indices, node.dtype.lanes
    match offset:
        case Binary(Op.ADD, Broadcast(base), clamp) | Binary(Op.ADD, clamp, Broadcast(base)):
            pass
        case clamp:
            base = ZERO
    match clamp:
        case Binary(Op.MIN, Broadcast(last), Ramp(first, IntImm(value=1))) | Binary(
            Op.MIN, Ramp(first, IntImm(value=1)), Broadcast(last)
        ) if node.source.dtype.lanes == 1:
            run = Load(node.source, [Ramp(Binary(Op.ADD, base, first), ONE, lanes)], True)
            end = Binary(Op.MIN, last, Binary(Op.ADD, first, index_constant(lanes - 1)))
            rest = Broadcast(Load(node.source, [Binary(Op.ADD, base, end)]), lanes)
            return Select(Binary(Op.LT, Ramp(first, ONE, lanes), Broadcast(last, lanes)), run, rest)
    return None


def nearby_lanes(offset: Expr) -> tuple[Expr, list[int]] | None:
    """The lowest lane's offset and each lane's distance from it, as for `2 * i` or `i // 2`."""
    if (
        offset.dtype.scalar is not INDEX
        or offset.depth > 32
        or not (found := _lane_pattern(offset))
    ):
        return None
    scalar, steps = found
    if not 0 < max(steps) - min(steps) < memory.WIDEST_SHUFFLED_STRIDE * len(steps):
        return None
    return (scalar + min(steps)).expr(), [each - min(steps) for each in steps]


def _literal(value: Expr) -> float | None:
    number = value.value if isinstance(value, Broadcast) else value
    return number.value if isinstance(number, FloatImm) else None


class Expressions:
    """Emits expressions at a builder's position, under the lane mask in `mask`."""

    def __init__(self, builder: Builder, processor: Processor, spare_slot: Value) -> None:
        self._b, self.casts, self._processor = builder, Casts(builder, processor), processor
        self._spare_slot = spare_slot
        self.variables: dict[Var, Value] = {}
        self.addresses: dict[Indexable, Value] = {}
        # Stack buffers that no other thread sees, where masked-off lanes may be accessed too.
        self.private: set[Indexable] = set()
        self.mask: Value | None = None
        self._values: dict[int, Value] = {}

    def value(self, expr: Expr) -> Value:
        self._begin(expr)
        return self._emit(expr)

    def _begin(self, *roots: Expr) -> None:
        """Start on the expressions of one statement."""
        self._values = {}

    def _emits_own_operands(self, node: Expr) -> bool:
        # A load and a comparison of lanes emit only the parts of their operands they need.
        is_special = isinstance(node, Load) or is_paired(node) or self._added_dot(node) is not None
        return is_special or _lane_gap(node) is not None

    def _emit(self, expr: Expr) -> Value:
        values = self._values

        def needed(node: Expr) -> Iterable[Expr]:
            return () if node.serial in values or self._emits_own_operands(node) else node.operands

        for node in post_order([expr], needed):
            if node.serial not in values:
                self._b.limit_block_length()
                values[node.serial] = self._node(node)
        return values[expr.serial]

    def _node(self, node: Expr) -> Value:
        b = self._b
        if isinstance(node, Load):
            return self._load(node)
        if isinstance(node, Call) and is_paired(node):
            return self._paired(node)
        if (added := self._added_dot(node)) is not None:
            return self._paired(*added)
        if isinstance(node, Binary) and (gap := _lane_gap(node)) is not None:
            return self._compare_lanes(node.op, *gap, node.dtype.lanes)
        operands = [self._values[each.serial] for each in node.operands]
        match node:
            case IntImm() | FloatImm():
                return scalar_constant(node.dtype, node.value)
            case Var():
                return self.variables[node]
            case Address(buffer):
                return b.ptrtoint(self.addresses[buffer], I64)
            case Cast(value):
                return self.casts.convert(operands[0], value.dtype, node.dtype)
            case Binary():
                return self._binary(node, *operands)
            case Select():
                return b.select(*operands)
            case Call():
                return self._call(node, operands)
            case Broadcast():
                return b.splat(operands[0], node.dtype.lanes)
            case Ramp():
                base, stride = (b.splat(each, node.dtype.lanes) for each in operands)
                lanes = constant(base.type, list(range(node.dtype.lanes)))
                return b.add(base, b.mul(stride, lanes))
        raise InternalError(f"no CPU code for {node}")

    def _added_dot(self, node: Expr) -> tuple[Call, Expr] | None:
        """A dot product of floats and the total that it joins, if one instruction does both."""
        match node:
            case Binary(Op.ADD, total, Call(name) as dot) if name == DOT and node.dtype.is_float:
                has_one = dot_products.instruction_for(node.dtype, self._processor) is not None
                return (dot, total) if has_one else None
        return None

    def _paired(self, node: Call, total: Expr | None = None) -> Value:
        if node.name == PAIR:
            if self.mask is None and (both := dot_products.interleaved(*node.operands)) is not None:
                return self._b.bitcast(self._emit(both), register_type(node.dtype))
        elif (found := dot_products.instruction_for(node.dtype, self._processor)) and (
            total is not None or not node.dtype.is_float
        ):
            x, y = map(self._emit, node.operands)
            start = None if total is None else self._emit(total)
            return dot_products.dot(self._b, found, x, y, start)
        return self._emit(in_plain_arithmetic(node))

    def _binary(self, node: Binary, x: Value, y: Value) -> Value:
        b, dtype = self._b, node.a.dtype
        if is_half(dtype):
            x, y = self.casts.widen(x, dtype), self.casts.widen(y, dtype)
            result = arithmetic.float_binary(b, node.op, x, y)
            return result if node.op in COMPARISONS else self.casts.narrow(result, dtype)
        if dtype.is_float:
            return arithmetic.float_binary(b, node.op, x, y)
        divisor = node.b.value if isinstance(node.b, Broadcast) else node.b
        is_signed_division = node.op in (Op.FLOORDIV, Op.FLOORMOD) and dtype.kind is Kind.INT
        if is_signed_division and isinstance(divisor, IntImm) and divisor.value > 0:
            return arithmetic.divide_by_constant(b, node.op, x, divisor.value, dtype)
        return arithmetic.integer_binary(b, node.op, x, y, dtype)

    def _call(self, node: Call, operands: list[Value]) -> Value:
        dtype = node.operands[0].dtype
        if node.name == "reinterpret":
            return self._b.bitcast(operands[0], register_type(node.dtype))
        if node.name == COLUMN:
            return memory.column(self._b, operands[:-1], int(node.operands[-1]))
        if node.name == "fma":
            return arithmetic.multiply_add(self._b, self._processor, *operands)
        if not dtype.is_float:
            return arithmetic.integer_function(self._b, node.name, operands[0])
        if is_half(dtype):
            operands = [self.casts.widen(each, dtype) for each in operands]
        exponent = _literal(node.operands[1]) if node.name == "power" else None
        result = arithmetic.simple_power(self._b, operands[0], exponent)
        if result is None:
            may_fuse = arithmetic.has_fma(self._processor)
            result = arithmetic.float_function(self._b, node.name, operands, may_fuse)
        return self.casts.narrow(result, dtype) if is_half(node.dtype) else result

    def _compare_lanes(self, op: Op, stride: int, gap: Expr, lanes: int) -> Value:
        """`lane * stride op gap`, in 32 bits, so that a mask costs one narrow comparison."""
        b, limit = self._b, self._emit(gap)
        limit = b.intrinsic("smin", I64, limit, like(limit, _NARROW))
        limit = b.trunc(b.intrinsic("smax", I64, limit, like(limit, -_NARROW)), I32)
        offsets = constant(vector_of(I32, lanes), [lane * stride for lane in range(lanes)])
        return b.icmp_signed(str(op), offsets, b.splat(limit, lanes))

    def _access(self, buffer: Buffer, offset: Expr, strides: Collection[int]) -> memory.Access:
        """`strides` are those that can be done without a gather or a scatter."""
        lanes, base = offset.dtype.lanes, self.addresses[buffer]
        if lanes == 1:
            first = self._emit(offset)
            if buffer.dtype.lanes > 1:
                first = self._b.mul(first, like(first, buffer.dtype.lanes))
            return memory.Access(base, buffer.dtype, first)
        dtype, stride = buffer.dtype.with_lanes(lanes), _constant_stride(offset)
        if isinstance(offset, Ramp) and stride in strides:
            return memory.Access(base, dtype, self._emit(offset.base), stride, self.mask)
        return memory.Access(base, dtype, self._emit(offset), None, self.mask)

    def _is_in_registers(self, buffer: Buffer, offset: Expr) -> bool:
        """Whether all the lanes lie at known places in a private buffer."""
        count = buffer.element_count
        match offset:
            case Ramp(IntImm(value=first), IntImm(value=1)) if isinstance(count, IntImm):
                return buffer in self.private and 0 <= first <= count.value - offset.dtype.lanes
        return False

    def _load(self, node: Load) -> Value:
        b, buffer, (offset,) = self._b, node.source, node.indices
        assert isinstance(buffer, Buffer)
        is_whole = self.mask is None and not node.speculative
        near = None if _constant_stride(offset) in (-1, 1) else nearby_lanes(offset)
        if near is not None and is_whole:
            first, base = self._emit(near[0]), self.addresses[buffer]
            return memory.load(b, memory.Access(base, node.dtype, first, picks=near[1]))
        if near is not None and node.speculative and buffer.dtype.lanes == 1:
            # A run of whole vectors that holds them may be read, as far as it is in the buffer.
            span = 1 << max(near[1]).bit_length()
            whole = buffer.dtype.with_lanes(span)
            start = memory.Access(self.addresses[buffer], whole, self._emit(near[0]))
            run = self._adjacent_lanes(start, self._emit(buffer.element_count))
            return b.shuffle_vector(run, run, constant(vector_of(I32, len(near[1])), near[1]))
        if is_whole and (run := _clamped_run(node)) is not None:
            return self._emit(run)
        access = self._access(buffer, offset, (-1, 1))
        if self._is_in_registers(buffer, offset):
            access = replace(access, mask=None)
        elif node.speculative and access.stride == 1 and offset.dtype.lanes > 1:
            return self._adjacent_lanes(access, self._emit(buffer.element_count))
        elif node.speculative:
            position = b.freeze(self._emit(offset))
            if access.stride is None or node.dtype.lanes == 1:
                access = replace(access, offset=position)
            access = self._inside(access, position, self._emit(buffer.element_count))
        return memory.load(b, self._supported(access))

    def _inside(self, access: memory.Access, position: Value, count: Value) -> memory.Access:
        b, lanes = self._b, lanes_of(position)
        inside = b.icmp_unsigned("<", position, count if lanes == 1 else b.splat(count, lanes))
        return replace(access, mask=inside if access.mask is None else b.and_(inside, access.mask))

    def _adjacent_lanes(self, access: memory.Access, count: Value) -> Value:
        """A speculative contiguous load. It needs a mask only at the ends of its buffer."""
        b, lanes = self._b, access.dtype.lanes
        first = b.freeze(access.offset)
        room = b.sub(count, like(count, lanes))
        fits = b.and_(b.icmp_signed(">=", first, like(first, 0)), b.icmp_signed("<=", first, room))
        whole, part, after = (b.append_basic_block(name) for name in ("whole", "part", "loaded"))
        b.cbranch(fits, whole, part).set_weights([1000, 1])
        access, arms = replace(access, offset=first), []
        for arm in (whole, part):
            b.position_at_end(arm)
            made = replace(access, mask=None)
            if arm is part:
                offsets = constant(vector_of(I64, lanes), list(range(lanes)))
                made = self._supported(
                    self._inside(access, b.add(b.splat(first, lanes), offsets), count)
                )
            arms.append((memory.load(b, made), b.block))
            b.branch(after)
        b.position_at_end(after)
        value = b.phi(arms[0][0].type)
        for pair in arms:
            value.add_incoming(*pair)
        return value

    def _supported(self, access: memory.Access) -> memory.Access:
        """An access that LLVM need not turn into a branch for each lane."""
        is_native = self._processor.masks_lanes(access.dtype.bits, access.stride is None)
        if access.mask is None or lanes_of(access.mask) == 1 or is_native:
            return access
        return replace(access, spare=self._spare_slot)

    def store(self, buffer: Buffer, offset: Expr, value: Expr) -> None:
        self._begin(value, offset)
        result = self._emit(value)
        access = self._access(buffer, offset, (-1, 1))
        if access.mask is not None and self._is_in_registers(buffer, offset):
            # A masked store would force the buffer into memory.
            mask, access = access.mask, replace(access, mask=None)
            result = self._b.select(mask, result, memory.load(self._b, access))
        access = self._supported(access)
        is_masked_run = access.mask is not None and access.stride == 1 and access.spare is None
        if is_masked_run and self._processor.has_slow_masked_stores:
            memory.store_by_register(self._b, access, result, self._processor.vector_bytes)
        else:
            memory.store(self._b, access, result)

    def prefetch(self, buffer: Buffer, offset: Expr, is_transient: bool) -> None:
        self._begin(offset)
        memory.prefetch(self._b, self._access(buffer, offset, ()), is_transient)

    def masked(self, condition: Value) -> Value:
        """The current mask, narrowed to the lanes that meet `condition`."""
        assert lanes_of(condition) > 1
        return condition if self.mask is None else self._b.and_(self.mask, condition)


def _lane_gap(node: Expr) -> tuple[int, Expr] | None:
    """The stride and gap, if `node` compares ramps of indices as `lane * stride op gap`."""
    if node.dtype.lanes == 1 or not isinstance(node, Binary) or node.op not in COMPARISONS:
        return None
    sides = []
    for side in (node.a, node.b):
        stride = 0 if isinstance(side, Broadcast) else _constant_stride(side)
        if stride is None or side.dtype.scalar is not INDEX:
            return None
        sides.append((stride, side.operands[0]))
    stride = sides[0][0] - sides[1][0]
    if abs(stride) * node.dtype.lanes >= _NARROW:
        return None
    return stride, fold(Op.SUB, sides[1][1], sides[0][1])
