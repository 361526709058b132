"""Emits loads and stores: scalar, contiguous, strided or gathered, with or without a mask."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llvmlite import ir

from treadle.codegen.llvm.builder import (
    I1,
    I32,
    I64,
    POINTER,
    VOID,
    Builder,
    Value,
    constant,
    memory_type,
    register_type,
    vector_of,
)
from treadle.ir.dtypes import DType

# Where the lanes lie no further apart than this, wide loads and shuffles beat loading each.
WIDEST_SHUFFLED_STRIDE = 4


@dataclass(frozen=True)
class Access:
    """Where the lanes of one load or store lie.

    With a `stride`, `offset` is the scalar offset of the first lane. Without one it is a vector of
    offsets. Nothing is assumed of alignment, because callers' arrays may have none.
    """

    base: Value
    dtype: DType
    offset: Value
    stride: int | None = 1
    mask: Value | None = None
    # If set, masked-off lanes go to this scratch address, and the mask is not needed.
    spare: Value | None = None
    # If set, each lane of a load lies this far past `offset`, and the stride is not used.
    picks: Sequence[int] | None = None


def _address(b: Builder, access: Access, shift: int = 0) -> Value:
    element = memory_type(access.dtype.scalar)
    address = b.element(access.base, element, access.offset)
    return b.element(address, element, shift) if shift else address


def _reversed(b: Builder, vector: Value) -> Value:
    return b.shuffle(vector, range(vector.type.count - 1, -1, -1))


def column(b: Builder, rows: list[Value], number: int) -> Value:
    """One column of a square tile. LLVM shares the shuffles of all columns, n log n in all."""
    lanes = len(rows)
    while (half := len(rows) // 2) > 0:
        shift = number & half
        picks = [at + shift + (lanes - half if at & half else 0) for at in range(lanes)]
        mask = constant(vector_of(I32, lanes), picks)
        rows = [b.shuffle_vector(rows[at], rows[at + half], mask) for at in range(half)]
    return rows[0]


def _each_lane(b: Builder, access: Access) -> tuple[Value, Value]:
    """The address of each lane, and the mask to use them with."""
    lanes, addresses = access.dtype.lanes, _address(b, access)
    if access.stride is not None:
        offsets = constant(vector_of(I64, lanes), [lane * access.stride for lane in range(lanes)])
        addresses = b.element(addresses, memory_type(access.dtype.scalar), offsets)
    everything = constant(vector_of(I1, lanes), 1)
    if access.spare is not None:
        return b.select(access.mask, addresses, b.splat(access.spare, lanes)), everything
    return addresses, everything if access.mask is None else access.mask


def _picked(b: Builder, access: Access, picks: Sequence[int]) -> Value:
    """Load all that lies between the lanes, and shuffle. The last load overlaps the one before."""
    lanes, span = len(picks), max(picks) + 1
    piece = vector_of(memory_type(access.dtype.scalar), min(lanes, span))
    starts = [min(at, span - piece.count) for at in range(0, span, piece.count)]
    result = None
    for start in starts:
        loaded = b.load(_address(b, access, start), typ=piece, align=1)
        is_here = [start <= each < start + piece.count for each in picks]
        own = b.shuffle(
            loaded, [e - start if here else 0 for e, here in zip(picks, is_here, strict=True)]
        )
        choice = constant(
            vector_of(I32, lanes), [at + lanes * here for at, here in enumerate(is_here)]
        )
        result = own if result is None else b.shuffle_vector(result, own, choice)
    return result


def _load_raw(b: Builder, access: Access) -> Value:
    lanes, stride, mask = access.dtype.lanes, access.stride, access.mask
    wanted = memory_type(access.dtype)
    zero = ir.Constant(wanted, None)
    if access.picks is not None:
        return _picked(b, access, access.picks)
    if stride is None or access.spare is not None:
        addresses, mask = _each_lane(b, access)
        overloads = [wanted, addresses.type]
        return b.intrinsic("masked.gather", wanted, addresses, mask, zero, overloads=overloads)
    address = _address(b, access, 1 - lanes if stride < 0 else 0)
    if mask is None:
        value = b.load(address, typ=wanted, align=1)
    elif mask.type == I1:
        value = b.value_or_zero(mask, lambda: b.load(address, typ=wanted, align=1))
    else:
        mask = _reversed(b, mask) if stride < 0 else mask
        value = b.intrinsic("masked.load", wanted, address, mask, zero, overloads=[wanted, POINTER])
    return _reversed(b, value) if stride < 0 else value


def load(b: Builder, access: Access) -> Value:
    """The value of each lane. That of a masked-off lane is unspecified."""
    value = _load_raw(b, access)
    if access.dtype.is_bool:
        return b.icmp_unsigned("!=", value, ir.Constant(value.type, None))
    return value


def store(b: Builder, access: Access, value: Value) -> None:
    if value.type != memory_type(access.dtype):
        assert value.type == register_type(access.dtype)
        value = b.zext(value, memory_type(access.dtype))
    mask = access.mask
    if access.stride is None or access.spare is not None:
        addresses, mask = _each_lane(b, access)
        overloads = [value.type, addresses.type]
        b.intrinsic("masked.scatter", VOID, value, addresses, mask, overloads=overloads)
        return
    address = _address(b, access, 1 - access.dtype.lanes if access.stride < 0 else 0)
    if access.stride < 0:
        value, mask = _reversed(b, value), None if mask is None else _reversed(b, mask)
    if mask is None:
        b.store(value, address, align=1)
    else:
        b.intrinsic("masked.store", VOID, value, address, mask, overloads=[value.type, POINTER])


def store_by_register(b: Builder, access: Access, value: Value, register_bytes: int) -> None:
    """A contiguous masked store, split by register. Only a partly active register is masked."""
    lanes = min(register_bytes // access.dtype.scalar.bytes, access.dtype.lanes)
    for first in range(0, access.dtype.lanes, lanes):
        part, mask = (b.shuffle(each, range(first, first + lanes)) for each in (value, access.mask))
        offset = b.add(access.offset, constant(I64, first))
        whole = Access(access.base, access.dtype.with_lanes(lanes), offset)
        bits = b.bitcast(mask, ir.IntType(lanes))
        with b.if_else(b.icmp_unsigned("==", bits, ir.Constant(bits.type, -1))) as (full, partly):
            with full:
                store(b, whole, part)
            with partly, b.when(b.any_lane(mask)):
                store(b, replace(whole, mask=mask), part)


def prefetch(b: Builder, access: Access, is_transient: bool) -> None:
    read, locality, data = (constant(I32, flag) for flag in (0, 0 if is_transient else 3, 1))
    b.intrinsic("prefetch", VOID, _address(b, access), read, locality, data, overloads=[POINTER])
