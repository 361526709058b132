"""Prints calls to device functions, atomics and tensor-core intrinsics."""

import re
import string
from collections.abc import Callable, Iterable, Sequence

from treadle.codegen.c.casts import Casts, as_value, is_half
from treadle.codegen.c.dialect import Feature
from treadle.codegen.c.syntax import Binding, Code, call, prefix
from treadle.errors import ExpressionError
from treadle.ir.calls import Builtin, Callee, Extern, Pointer, Text
from treadle.ir.dtypes import FLOAT32, HANDLE, INT32, INT64
from treadle.ir.expr import Indexable
from treadle.ir.kernel import DeviceKernel, Fragments, Layout, place_of
from treadle.ir.walk import all_expressions, calls

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# Like keywords, these are not functions, however many underscores are around them.
_OPERATORS = frozenset({"pragma", "attribute", "declspec"})
_PLAIN_CHARACTERS = frozenset(string.ascii_letters + string.digits + " !%&'()*+,-.:;<=>[]^_{|}~")


def foreign_calls(kernels: Iterable[DeviceKernel]) -> list[Extern]:
    """The calls to functions that the user has named."""
    found = calls([expr for kernel in kernels for expr in all_expressions(kernel.body)])
    return [each for each in found if each.callee is Callee.C]


def _checked_name(node: Extern, casts: Casts) -> str:
    stem = node.name.strip("_").lower()
    if not _IDENTIFIER.fullmatch(node.name) or stem in _OPERATORS or stem in casts.dialect.keywords:
        raise ExpressionError(
            f"a GPU kernel cannot call {node.name!r}, which is not the name of a function",
            source=node.source,
            hint='give a plain identifier that is no keyword, such as "__expf"',
        )
    return node.name


def _string(text: str) -> Code:
    """A string literal, escaped so that nothing ends it or looks like a comment or a name mark."""
    characters = map(chr, text.encode(errors="surrogatepass"))
    spelt = (c if c in _PLAIN_CHARACTERS else f"\\{ord(c):03o}" for c in characters)
    return Code(f'"{"".join(spelt)}"', HANDLE)


def foreign_call(casts: Casts, node: Extern, operands: Sequence[Code], is_used: bool) -> Code:
    """A call to a user-named function. Each argument is cast to its dtype, to pick the overload."""
    has_halves = casts.dialect.has_half_types
    arguments = []
    for operand, code in zip(node.operands, operands, strict=True):
        if is_half(operand.dtype) and not has_halves:
            arguments.append(casts.widen(code))
        else:
            arguments.append(casts.retype(code, as_value(operand.dtype)))
    result = call(_checked_name(node, casts), node.dtype, *arguments)
    if not is_used or node.dtype is HANDLE:
        return result
    wanted = FLOAT32 if is_half(node.dtype) and not has_halves else as_value(node.dtype)
    result = prefix(f"({casts.type(wanted)})", result, wanted)
    return result if has_halves else casts.narrow(result, node.dtype)


def fragment_type(casts: Casts, fragments: Fragments) -> str:
    casts.features.add(Feature.TENSOR_CORES)
    parts = [f"wmma::{fragments.role}", *map(str, fragments.mnk), casts.type(fragments.dtype)]
    parts += [f"wmma::{fragments.layout}"] if fragments.layout else []
    return f"wmma::fragment<{', '.join(parts)}>"


def statement_call(
    casts: Casts,
    node: Extern,
    numbers: Sequence[Code],
    element: Callable[[Indexable, Code], str],
    is_used: bool,
) -> Code:
    """A call that is a statement, or a let's value. `numbers` is the text of its `numbers_in`."""
    remaining, operands = iter(numbers), []
    for operand in node.operands:
        if isinstance(operand, Pointer):
            address_of = "" if isinstance(operand.element.source, Fragments) else "&"
            text = address_of + element(operand.element.source, next(remaining))
            operands.append(Code(text, HANDLE, Binding.PREFIX))
        else:
            operands.append(_string(operand.value) if type(operand) is Text else next(remaining))
    if node.callee is Callee.C:
        return foreign_call(casts, node, operands, is_used)
    if node.name == Builtin.ATOMIC_ADD:
        return _atomic_add(casts, node, *operands)
    if node.name in (Builtin.ATOMIC_MIN, Builtin.ATOMIC_MAX):
        return _atomic_extreme(casts, node, *operands)
    if node.name in (Builtin.LOAD_MATRIX, Builtin.STORE_MATRIX):
        return _move_tile(casts, node, operands)
    return call(f"wmma::{node.name}", HANDLE, *operands)


def _atomic_add(casts: Casts, node: Extern, pointer: Code, value: Code) -> Code:
    dtype, dialect = node.dtype, casts.dialect
    value = casts.retype(value, dtype)
    if dtype.bits == 64:
        casts.features.add(Feature.WIDE_ATOMICS)
    if dtype in dialect.atomic_adds:
        return call(dialect.atomic_adds[dtype], dtype, pointer, value)
    if not dtype.is_float:
        return call(casts.helpers.use("atomic_add_unsigned", INT64), dtype, pointer, value)
    space = "global" if place_of(node.operands[0])[0].scope.is_device_memory else "local"
    helper = casts.helpers.use(
        "atomic_add_by_swapping",
        dtype,
        f"atomic_add_{space}_{dtype}",
        space=f"__{space}",
        swap="atomic_cmpxchg" if dtype is FLOAT32 else "atom_cmpxchg",
    )
    return call(helper, dtype, pointer, value)


def _atomic_extreme(casts: Casts, node: Extern, pointer: Code, value: Code) -> Code:
    dtype, dialect, is_min = node.dtype, casts.dialect, node.name == Builtin.ATOMIC_MIN
    value = casts.retype(value, dtype)
    if dtype.bits == 64:
        casts.features.add(Feature.WIDE_ATOMICS)
    if dtype in dialect.atomic_extremes:
        return call(dialect.atomic_extremes[dtype][not is_min], dtype, pointer, value)
    swap = dialect.atomic_swaps.get(dtype.bits)
    helper = casts.helpers.use(
        "atomic_extreme_by_swapping" if swap else "plain_extreme",
        dtype,
        f"{node.name}_{dtype}",
        beats="<" if is_min else ">",
        space=getattr(dialect, "global_pointer", ""),
        swap=swap or "",
    )
    return call(helper, dtype, pointer, value)


def _move_tile(casts: Casts, node: Extern, operands: Sequence[Code]) -> Code:
    fragments, text = place_of(node.operands[0])[0], node.operands[3]
    assert isinstance(fragments, Fragments) and isinstance(text, Text)
    fragment, memory, stride, _, *scratch = operands
    layout, is_load = Layout(text.value), node.name == Builtin.LOAD_MATRIX
    arguments = [fragment, memory, stride] if is_load else [memory, fragment, stride]
    last = [] if fragments.layout else [Code(f"wmma::mem_{layout}", INT32)]
    if not scratch:
        return call(f"wmma::{node.name}", HANDLE, *arguments, *last)
    template = "load_any_matrix" if is_load else "store_any_matrix"
    sizes = ", ".join(map(str, (*fragments.lines(layout), fragments.scratch_stride(layout))))
    test, copy = (casts.helpers.use(x, INT32, x) for x in ("suits_tensor_cores", "copy_by_warp"))
    helper = casts.helpers.use(template, INT32, template, is_direct=test, copy=copy)
    return call(f"{helper}<{sizes}>", HANDLE, *arguments, *scratch, *last)
