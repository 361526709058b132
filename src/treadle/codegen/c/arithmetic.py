"""Prints operators and math functions. They match the CPU's results, with no undefined case."""

from dataclasses import replace

from treadle.codegen.c.casts import Casts, is_half, promoted
from treadle.codegen.c.helpers import unsigned_for
from treadle.codegen.c.syntax import Code, call, infix, prefix
from treadle.ir.dtypes import BOOL, FLOAT32, INT32, DType, Kind, as_dtype
from treadle.ir.expr import COMPARISONS, Op

RING = frozenset({Op.ADD, Op.SUB, Op.MUL})
DIVISIONS = {Op.FLOORDIV: "/", Op.TRUNCDIV: "/", Op.FLOORMOD: "%", Op.TRUNCMOD: "%"}
_LOGIC = {Op.AND: "&&", Op.OR: "||", Op.XOR: "!="}
_C_NAMES = {"abs": "fabs", "nearbyint": "rint", "power": "pow"}


def binary(casts: Casts, op: Op, x: Code, y: Code, dtype: DType) -> Code:
    """`x op y` on operands of `dtype`."""
    if dtype.is_integer and op in RING:
        return _wrapping(casts, op, x, y, dtype)
    x, y = casts.settled(x), casts.settled(y)
    if op in COMPARISONS:
        return infix(op, casts.widen(x), casts.widen(y), BOOL)
    if dtype.is_float:
        return _float_binary(casts, op, x, y, dtype)
    if dtype is BOOL:
        is_negation = op is Op.XOR and y.text == "true"
        return prefix("!", x, BOOL) if is_negation else infix(_LOGIC[op], x, y, BOOL)
    if op in DIVISIONS:
        return _divide(casts, op, x, y, dtype)
    if op is Op.SHL or op is Op.SHR:
        return _shift(casts, op, x, y, dtype)
    wide = promoted(dtype)
    if op is Op.MIN or op is Op.MAX:
        name = op if casts.dialect.has_min_and_max else casts.helpers.use(f"integer_{op}", wide)
        # These are overloaded, so the types must agree exactly.
        return call(name, wide, casts.retype(x, wide), casts.retype(y, wide))
    return infix(op, x, y, wide)


def _float_binary(casts: Casts, op: Op, x: Code, y: Code, dtype: DType) -> Code:
    if is_half(dtype):
        if op in casts.dialect.half_operators:
            return call(casts.dialect.half_operators[op], dtype, x, y)
        return casts.narrow(
            _float_binary(casts, op, casts.widen(x), casts.widen(y), FLOAT32), dtype
        )
    if op is Op.MIN or op is Op.MAX:
        return call(casts.helpers.use(op, dtype), dtype, x, y)
    return infix(op, x, y, dtype)


def in_common_type(casts: Casts, x: Code, y: Code, dtype: DType) -> tuple[Code, Code]:
    """Operands that C will combine in `dtype`. Casting one of them is enough."""
    if dtype is x.dtype or dtype is y.dtype:
        return x, y
    if y.constant is not None and y.constant >= 0:
        return x, casts.retype(y, dtype)
    return casts.retype(x, dtype), y


def _wrapping(casts: Casts, op: Op, x: Code, y: Code, dtype: DType) -> Code:
    """Signed overflow is undefined, so a chain of `+`, `-` and `*` is computed unsigned."""
    unsigned = unsigned_for(dtype)
    x, y = (casts.retype(x, unsigned), y) if op is Op.SHL else in_common_type(casts, x, y, unsigned)
    return replace(infix(op, x, y, unsigned), wraps_to=None if dtype is unsigned else dtype)


def _divide(casts: Casts, op: Op, x: Code, y: Code, dtype: DType) -> Code:
    symbol, divisor = DIVISIONS[op], int(y.constant or 0)
    is_signed = dtype.kind is Kind.INT
    if divisor > 0 and (not is_signed or op in (Op.TRUNCDIV, Op.TRUNCMOD)):
        return infix(symbol, x, y, promoted(dtype))
    if divisor > 0 and divisor.bit_count() == 1:
        if op is Op.FLOORMOD:
            return infix("&", x, casts.literal(divisor - 1, dtype), promoted(dtype))
        return _shift(casts, Op.SHR, x, casts.literal(divisor.bit_length() - 1, INT32), dtype)
    template = op.name.lower() if is_signed else {"/": "div", "%": "mod"}[symbol]
    return call(casts.helpers.use(template, dtype), dtype, x, y)


def _shift(casts: Casts, op: Op, x: Code, count: Code, dtype: DType) -> Code:
    if count.constant is not None and 0 <= count.constant < dtype.bits:
        count, wide = casts.retype(count, INT32), promoted(dtype)
        if op is Op.SHL:
            return _wrapping(casts, op, x, count, dtype)
        return infix(op, x if promoted(x.dtype) is wide else casts.retype(x, wide), count, wide)
    if op is Op.SHL:
        return call(casts.helpers.use("shift_left", dtype), dtype, x, count)
    beyond = f"a >> {dtype.bits - 1}" if dtype.kind is Kind.INT else "0"
    return call(casts.helpers.use("shift_right", dtype, beyond=beyond), dtype, x, count)


def function(casts: Casts, name: str, operands: list[Code], source: DType, result: DType) -> Code:
    """A built-in function of operands of the dtype `source`."""
    if name == "reinterpret":
        return casts.reinterpret(operands[0], source, result)
    if name == "popcount":
        bits = casts.retype(operands[0], as_dtype(f"uint{source.bits}"))
        counter = casts.dialect.popcounts[max(source.bits, 32)]
        return prefix(f"({casts.type(result)})", call(counter, INT32, bits), result)
    if not source.is_float:
        return call(casts.helpers.use(name, source), result, *operands)
    operands = [casts.widen(each) for each in operands]
    wide = operands[0].dtype
    if result is BOOL:
        return call(name, BOOL, *operands)
    if name == "negative":
        return casts.narrow(prefix("-", operands[0], wide), result)
    if name == "sigmoid" or (name == "fma" and not casts.dialect.has_fast_fma):
        symbol = casts.helpers.use(name, wide)
    else:
        symbol = _C_NAMES.get(name, name) + casts.dialect.single_suffix * (wide is FLOAT32)
    return casts.narrow(call(symbol, wide, *operands), result)
