"""Calls to C functions, LLVM intrinsics, Python functions and GPU built-ins."""

import numbers
from typing import Any

from treadle.errors import ExpressionError, user_source
from treadle.ir.calls import Builtin, Callee, Extern, Pointer, Text, View
from treadle.ir.dtypes import HANDLE, DType, as_dtype
from treadle.ir.expr import Expr, Load, Operand
from treadle.ir.kernel import Layout
from treadle.ir.ops import as_expr, cast, meet
from treadle.tensor.buffers import DeclaredBuffer
from treadle.tensor.statements import SYNC
from treadle.tir import functions
from treadle.tir.ir_builder import BufferPointer

# For each wmma call: its operation, and which arguments are pointers (p), layouts (t) and numbers.
_WARP_CALLS = {
    "tvm_fill_fragment": (Builtin.FILL_FRAGMENT, "pnnnnn"),
    "tvm_load_matrix_sync": (Builtin.LOAD_MATRIX, "pnnnnpnt"),
    "tvm_store_matrix_sync": (Builtin.STORE_MATRIX, "pnnnnpnt"),
    "tvm_mma_sync": (Builtin.MMA, "pnpnpnpn"),
}
_OPERATORS = "all any div floordiv floormod indexdiv indexmod power truncdiv truncmod"
# The scalar functions that `call_intrin` knows by their own names.
_MATH = frozenset(functions.__all__).difference(_OPERATORS.split())


def _result(dtype: object) -> DType:
    is_none = dtype is None or (isinstance(dtype, str) and dtype in ("", "void", "handle"))
    return HANDLE if is_none else as_dtype(dtype)


def _operand(given: Any, callee: Callee) -> Expr:
    given = given.buffer if isinstance(given, BufferPointer) else given
    if isinstance(given, DeclaredBuffer):
        pointer = given.access_ptr("rw")
        # Its shape and strides are filled in where the buffer is bound.
        return View(pointer, (), ()) if callee is Callee.PYTHON else pointer
    return Text(given) if isinstance(given, str) else as_expr(given)


def _call(dtype: object, callee: Callee, name: Any, args: tuple[Any, ...], is_pure: bool) -> Expr:
    if not isinstance(name, str) or not name:
        raise ExpressionError(f"{callee} needs the name of a function, not {name!r}")
    operands = [_operand(each, callee) for each in args]
    identity = None if is_pure else object()
    return Extern(_result(dtype), callee, name, operands, user_source(), identity)


def call_extern(dtype: object, func_name: str, *args: Any) -> Expr:
    """A call of a C function."""
    return _call(dtype, Callee.C, func_name, args, False)


def call_pure_extern(dtype: object, func_name: str, *args: Any) -> Expr:
    """A call of a C function that has no effect but its result."""
    return _call(dtype, Callee.C, func_name, args, True)


def call_llvm_intrin(dtype: object, name: str, *args: Any) -> Expr:
    """A call of an LLVM intrinsic, such as "llvm.prefetch"."""
    return _call(dtype, Callee.LLVM, name, args, False)


def call_llvm_pure_intrin(dtype: object, name: str, *args: Any) -> Expr:
    """A call of an LLVM intrinsic that has no effect but its result, such as "llvm.fma"."""
    return _call(dtype, Callee.LLVM, name, args, True)


def call_packed(name: str, *args: Any) -> Expr:
    """A call of a function given to `register_func`. It gets each buffer as an array."""
    return _call("int32", Callee.PYTHON, name, args, False)


def address_of(element: Any) -> Expr:
    """The address of an element, or of a buffer's first element."""
    if isinstance(element, BufferPointer | DeclaredBuffer):
        return _operand(element, Callee.C)
    load = as_expr(element)
    if not isinstance(load, Load) or load.dtype is not load.source.dtype:
        raise ExpressionError(f"{load} has no address", hint="take that of one element, as in p[i]")
    return Pointer(load, True, isinstance(load.source, DeclaredBuffer))


def atomic_add(place: Any, value: Any) -> Expr:
    """Add to an element, as in `atomic_add(p[i], x)`, or at an address. Gives the old value."""
    pointer = place if isinstance(place, Pointer) else address_of(place)
    assert isinstance(pointer, Pointer)
    element = pointer.element
    term = meet(value, element.dtype)
    is_whole = isinstance(value, numbers.Integral) or element.dtype.is_float
    if term.dtype is not element.dtype and (isinstance(value, Operand) or not is_whole):
        raise ExpressionError(
            f"{element.source.name} holds {element.dtype}, so a {term.dtype} cannot be added to it",
            hint=f'convert the value with .astype("{element.dtype}")',
        )
    if element.dtype.lanes > 1 or element.dtype.is_bool:
        raise ExpressionError(f"atomic_add needs a number, not a {element.dtype}")
    operands = Pointer(element, True, True), cast(value, element.dtype)
    return _call(element.dtype, Callee.BUILTIN, Builtin.ATOMIC_ADD, operands, False)


def _warp_call(name: str, args: tuple[Any, ...]) -> Expr:
    builtin, kinds = _WARP_CALLS[name]
    if len(args) != len(kinds):
        raise ExpressionError(f"{name} takes {len(kinds)} arguments, not {len(args)}")
    operands = tuple(_operand(each, Callee.BUILTIN) for each in args)
    for position, (operand, kind) in enumerate(zip(operands, kinds, strict=True), 1):
        wanted = {"p": "a pointer", "n": "a number", "t": '"row_major" or "col_major"'}[kind]
        is_layout = isinstance(operand, Text) and operand.value in tuple(Layout)
        actual = "t" if is_layout else "n" if operand.dtype is not HANDLE else "p"
        if actual != kind or (isinstance(operand, Text) and not is_layout):
            raise ExpressionError(f"argument {position} of {name} must be {wanted}, not {operand}")
    return _call(HANDLE, Callee.BUILTIN, builtin, operands, False)


def call_intrin(dtype: object, func_name: str, *args: Any) -> Expr:
    """A built-in operation by name: a barrier, `atomic_add`, a wmma call or a math function."""
    name = str(func_name).removeprefix("tir.")
    if name in _WARP_CALLS:
        return _warp_call(name, args)
    if name == "tvm_storage_sync":
        return tvm_storage_sync(*args[:1] or ["shared"])
    named = {"atomic_add": atomic_add, "address_of": address_of, "pow": functions.power}
    function: Any = named.get(name) or (name in _MATH and getattr(functions, name))
    if name == "reinterpret":
        function, args = functions.reinterpret, (dtype, *args)
    if not function:
        raise ExpressionError(
            f"unknown intrinsic {func_name!r}",
            hint=f"use a math function, tir.atomic_add, tir.address_of, tir.tvm_storage_sync, "
            f"{', '.join(f'tir.{each}' for each in _WARP_CALLS)}, or call_extern",
        )
    try:
        result: Expr = function(*args)
    except TypeError as error:
        raise ExpressionError(f"{func_name} cannot take these arguments: {error}") from None
    is_kept = HANDLE in (result.dtype, _result(dtype))
    return result if is_kept else cast(result, _result(dtype))


def tvm_storage_sync(storage_scope: str) -> Expr:
    """A barrier for the threads of a block. Give it to `ib.emit`."""
    if storage_scope not in ("shared", "shared.dyn", "warp"):
        raise ExpressionError(
            f"there is no barrier for the scope {storage_scope!r}",
            hint='use "shared". To wait for other blocks, start another kernel',
        )
    return _call("int32", Callee.BUILTIN, SYNC, (), False)


def tvm_fill_fragment(*args: Any) -> Expr:
    """(fragment.data, m, n, k, index, value): set every element of a fragment."""
    return _warp_call("tvm_fill_fragment", args)


def tvm_load_matrix_sync(*args: Any) -> Expr:
    """(fragment.data, m, n, k, index, pointer, stride, layout): read a fragment from memory."""
    return _warp_call("tvm_load_matrix_sync", args)


def tvm_store_matrix_sync(*args: Any) -> Expr:
    """(fragment.data, m, n, k, index, pointer, stride, layout): write a fragment to memory."""
    return _warp_call("tvm_store_matrix_sync", args)


def tvm_mma_sync(*args: Any) -> Expr:
    """(data, index) for each of the fragments D, A, B and C: set D to A B + C."""
    return _warp_call("tvm_mma_sync", args)
