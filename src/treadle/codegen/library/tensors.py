"""Emits the checks of a C caller's DLTensors. Nothing is copied or converted."""

from dataclasses import dataclass

from treadle.codegen.library.abi import Status
from treadle.codegen.library.writer import Operand, Record, Unit, Writer, i32
from treadle.codegen.llvm.builder import I8, I16, I32, I64, POINTER, Value, constant
from treadle.codegen.llvm.entry import EntryPoint
from treadle.codegen.signature import type_code

TENSOR = Record(
    data=POINTER,
    device_type=I32,
    device_id=I32,
    ndim=I32,
    code=I8,
    bits=I8,
    lanes=I16,
    shape=POINTER,
    strides=POINTER,
    byte_offset=I64,
)
# What was declared. A scalar has no shape.
PARAMETER = Record(
    label=POINTER,
    dtype=POINTER,
    shape=POINTER,
    rank=I32,
    code=I32,
    bits=I32,
    lanes=I32,
    is_output=I32,
    unit_stride=I32,
)
SPAN = Record(start=I64, bytes=I64)
# No address space is larger.
_MOST_BYTES = 1 << 56
_COMPACT = -2


@dataclass(frozen=True)
class Placement:
    """Where a module's tensors must be."""

    # For a message, and as DLPack's numbers.
    name: str
    device_types: tuple[int, ...]
    # Whether an address must be a multiple of the element's size.
    is_aligned: bool = False
    # Whether `data` is a handle rather than an address.
    is_opaque: bool = False


ON_CPU = Placement("the CPU (kDLCPU)", (1, 3))


def parameter_table(unit: Unit, entry: EntryPoint) -> Value:
    rows: list[list[Operand]] = []
    for at, each in enumerate(entry.parameters):
        dtype, label = each.dtype, f"argument {at + 1} ({each.name}) of {entry.name}"
        numbers = each.rank, type_code(dtype), 8 * dtype.scalar.bytes, dtype.lanes, each.is_output
        unit_stride = _COMPACT if each.unit_stride is None else each.unit_stride
        rows.append([label, str(dtype), each.shape, *map(i32, (*numbers, unit_stride))])
    return unit.table(PARAMETER, rows)


class _TensorCheck:
    def __init__(self, unit: Unit, placement: Placement) -> None:
        self.b = b = unit.function("accept", *[POINTER] * 6)
        self._given, self._declared, self._packed, self._sizes, self._span, _ = b.args
        self._placement, self._label = placement, self._wanted("label")
        self._check_device()
        lanes = self._check_dtype()
        rank = self._check_rank(lanes)
        element = b.sext(b.udiv(self._wanted("bits"), i32(8)), I64)
        size = self._measure(rank, b.mul(element, b.sext(lanes, I64)))
        span = b.holding(size)
        with b.if_else(b.test(self._wanted("unit_stride"), "==", _COMPACT)) as (compact, strided):
            with compact:
                self._check_strides(rank, size)
            with strided:
                b.store(self._take_strides(rank, size, element), span)
        self._locate(b.word(span, 0), element)
        b.succeed()

    def _has(self, name: str) -> Value:
        return self.b.get(self._given, TENSOR, name)

    def _wanted(self, name: str) -> Value:
        return self.b.get(self._declared, PARAMETER, name)

    def _refuse(self, condition: Value, status: Status, *parts: Value | str) -> None:
        self.b.fail_if(condition, status, self._label, *parts)

    def _check_device(self) -> None:
        b, kind = self.b, self._has("device_type")
        is_wrong, *others = (b.test(kind, "!=", each) for each in self._placement.device_types)
        for other in others:
            is_wrong = b.and_(is_wrong, other)
        wanted = f" must be on {self._placement.name}, not on a device of type "
        self._refuse(is_wrong, Status.WRONG_DEVICE, wanted, kind)

    def _check_dtype(self) -> Value:
        """The lanes of a vector dtype are either the tensor's, or its last dimension."""
        b = self.b
        code, bits, lanes = (b.zext(self._has(name), I32) for name in ("code", "bits", "lanes"))
        is_wrong = b.and_(b.test(lanes, "!=", 1), b.test(lanes, "!=", self._wanted("lanes")))
        for name, value in (("code", code), ("bits", bits)):
            is_wrong = b.or_(is_wrong, b.test(value, "!=", self._wanted(name)))
        found = ", not {code ", code, ", bits ", bits, ", lanes ", lanes, "}"
        dtype = self._wanted("dtype")
        self._refuse(is_wrong, Status.WRONG_DTYPE, " must have the dtype ", dtype, *found)
        return lanes

    def _check_rank(self, lanes: Value) -> Value:
        b, ndim = self.b, self._has("ndim")
        rank = b.sub(self._wanted("rank"), b.zext(b.test(lanes, "!=", 1), I32))
        wanted = " must have the shape ", self._wanted("shape"), ", so ndim must be ", rank
        self._refuse(b.test(ndim, "!=", rank), Status.WRONG_SHAPE, *wanted, ", not ", ndim)
        is_missing = b.and_(b.test(rank, ">", 0), b.test(self._has("shape"), "==", None))
        self._refuse(is_missing, Status.NULL_POINTER, " has a null shape")
        rank = b.sext(rank, I64)
        b.store(b.sext(lanes, I64), b.element(self._sizes, I64, rank))
        b.put(self._packed, TENSOR, ndim=self._wanted("rank"), shape=self._sizes)
        return rank

    def _measure(self, rank: Value, element_bytes: Value) -> Value:
        b, total = self.b, self.b.holding(element_bytes)
        with b.counting(constant(I64, 0), rank, "dimension") as at:
            size = b.word(self._has("shape"), at)
            self._refuse(b.test(size, "<", 0), Status.WRONG_SHAPE, " has the negative size ", size)
            b.store(size, b.element(self._sizes, I64, at))
            # It saturates, since a later size may still be zero.
            product = b.umul_with_overflow(b.load(total, typ=I64), size)
            overflows, exact = b.extract_value(product, 1), b.extract_value(product, 0)
            b.store(b.select(overflows, constant(I64, -1), exact), total)
        size = b.load(total, typ=I64)
        is_too_large = b.icmp_unsigned(">", size, constant(I64, _MOST_BYTES))
        self._refuse(is_too_large, Status.WRONG_SHAPE, " has more elements than any machine holds")
        return size

    def _check_strides(self, rank: Value, size: Value) -> None:
        b, strides, stride = self.b, self._has("strides"), self.b.holding(1)
        has_strides = b.and_(b.test(strides, "!=", None), b.test(size, "!=", 0))
        with b.when(has_strides), b.counting(constant(I64, 0), rank, "back") as back:
            at = b.sub(b.sub(rank, constant(I64, 1)), back)
            extent, found, compact = b.word(self._sizes, at), b.word(strides, at), b.word(stride, 0)
            self._refuse(
                b.and_(b.test(extent, "!=", 1), b.test(found, "!=", compact)),
                Status.WRONG_LAYOUT,
                *(" must be compact and row-major: the stride of dimension ", at),
                *(" must be ", compact, " elements, not ", found),
            )
            b.store(b.mul(compact, extent), stride)

    def _take_strides(self, rank: Value, size: Value, element_bytes: Value) -> Value:
        """Put the strides after the sizes, and give the bytes that the tensor spans."""
        b, given, one = self.b, self._has("strides"), constant(I64, 1)
        taken, compact, span = b.element(self._sizes, I64, rank), b.holding(1), b.holding(1)
        unit, is_output = b.sext(self._wanted("unit_stride"), I64), self._wanted("is_output")
        b.put(self._packed, TENSOR, strides=taken)
        with b.counting(constant(I64, 0), rank, "back") as back:
            at = b.sub(b.sub(rank, one), back)
            extent, slot = b.word(self._sizes, at), b.element(taken, I64, at)
            b.store(b.word(compact, 0), slot)
            b.store(b.mul(b.word(compact, 0), extent), compact)
            with b.when(b.and_(b.test(size, "!=", 0), b.test(extent, ">", 1))):
                with b.when(b.test(given, "!=", None)):
                    b.store(b.word(given, at), slot)
                stride, last = b.word(slot, 0), b.sub(extent, one)
                found = " has the stride ", stride, " in dimension ", at
                is_wrong = b.and_(b.test(at, "==", unit), b.test(stride, "!=", 1))
                self._refuse(is_wrong, Status.WRONG_LAYOUT, *found, ", which must be 1")
                is_far = b.icmp_unsigned(">", stride, b.udiv(constant(I64, _MOST_BYTES >> 6), last))
                self._refuse(
                    is_far, Status.WRONG_LAYOUT, *found, ", which is negative or too large"
                )
                b.store(b.add(b.word(span, 0), b.mul(last, stride)), span)
        with b.when(b.and_(b.test(is_output, "!=", 0), b.test(size, "!=", 0))):
            self._check_nesting(rank, taken)
        return b.select(b.test(size, "==", 0), size, b.mul(b.word(span, 0), element_bytes))

    def _check_nesting(self, rank: Value, strides: Value) -> None:
        """Each stride must step past all the smaller ones, or two elements might share memory."""
        b, zero, reach = self.b, constant(I64, 0), self.b.holding(0)
        with b.counting(zero, rank, "own") as at, b.when(b.test(b.word(self._sizes, at), ">", 1)):
            stride = b.word(strides, at)
            b.store(zero, reach)
            with b.counting(zero, rank, "other") as other:
                step = b.word(strides, other)
                last = b.sub(b.word(self._sizes, other), constant(I64, 1))
                with b.when(b.and_(b.test(other, "!=", at), b.test(step, "<=", stride))):
                    b.store(b.add(b.word(reach, 0), b.mul(last, step)), reach)
            self._refuse(
                b.test(stride, "<=", b.word(reach, 0)),
                Status.OVERLAP,
                *(" is an output, but its stride ", stride, " in dimension ", at),
                " may make its elements share memory",
            )

    def _locate(self, size: Value, element_bytes: Value) -> None:
        b, placement, offset = self.b, self._placement, self._has("byte_offset")
        data, has_elements = self._has("data"), b.test(size, "!=", 0)
        is_missing = b.and_(has_elements, b.test(data, "==", None))
        self._refuse(is_missing, Status.NULL_POINTER, " has null data")
        most = constant(I64, 0 if placement.is_opaque else _MOST_BYTES)
        why = ", which must be 0 in a buffer" if placement.is_opaque else ", which no memory has"
        is_far = b.icmp_unsigned(">", offset, most)
        self._refuse(is_far, Status.WRONG_LAYOUT, " has the byte_offset ", offset, why)
        data = b.element(data, I8, offset)
        start = b.ptrtoint(data, I64)
        if placement.is_aligned:
            is_misaligned = b.and_(has_elements, b.test(b.urem(start, element_bytes), "!=", 0))
            wanted = " must start at a multiple of ", element_bytes, " bytes"
            self._refuse(is_misaligned, Status.WRONG_LAYOUT, *wanted)
        b.put(self._packed, TENSOR, data=data)
        b.put(self._span, SPAN, start=start, bytes=size)


def define_tensor_check(unit: Unit, placement: Placement) -> Writer:
    """`status accept(given, declared, packed, sizes, span, message)`.

    It fills `packed` as an entry point takes it, with its shape and any strides in `sizes`.
    """
    return _TensorCheck(unit, placement).b


def define_overlap_check(unit: Unit, placement: Placement) -> Writer:
    """`status separate(parameters, spans, count, message)`, which refuses overlaps with outputs."""
    b = unit.function("separate", POINTER, POINTER, I64, POINTER)
    parameters, spans, count, _ = b.args

    def extent(at: Value) -> tuple[Value, Value]:
        start, size = (b.get(b.row(spans, SPAN, at), SPAN, name) for name in SPAN.names)
        # Two handles overlap only if they are the same.
        size = b.zext(b.test(size, "!=", 0), I64) if placement.is_opaque else size
        return start, b.add(start, size)

    def declared(at: Value, name: str) -> Value:
        return b.get(b.row(parameters, PARAMETER, at), PARAMETER, name)

    zero = constant(I64, 0)
    with (
        b.counting(zero, count, "output") as output,
        b.when(b.test(declared(output, "is_output"), "!=", 0)),
        b.counting(zero, count, "other") as other,
    ):
        starts, ends = zip(extent(output), extent(other), strict=True)
        start, end = b.intrinsic("umax", I64, *starts), b.intrinsic("umin", I64, *ends)
        b.fail_if(
            b.and_(b.test(output, "!=", other), b.icmp_unsigned("<", start, end)),
            Status.OVERLAP,
            *(declared(output, "label"), " is an output, and shares memory with "),
            declared(other, "label"),
        )
    return b.succeed()
