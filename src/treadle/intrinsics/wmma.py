"""Tensor-core intrinsics for 16 x 16 x 16 tiles. The threads of a warp run each one together."""

from typing import Any

from treadle import te, tir
from treadle.errors import ArgumentError
from treadle.intrinsics.recipes import with_recipe

_SIDE = 16
_TILE = (_SIDE, _SIDE)
_ACCUMULATOR = "wmma.accumulator"


def _fragment(tensor: te.Tensor, scope: str) -> tir.Buffer:
    return tir.decl_buffer(_TILE, tensor.dtype, tensor.name, scope=scope, offset_factor=_SIDE**2)


def _memory(tensor: te.Tensor) -> tir.Buffer:
    strides = [te.var("stride"), 1]
    return tir.decl_buffer(_TILE, tensor.dtype, tensor.name, strides=strides, offset_factor=1)


def _numbered(fragment: tir.Buffer) -> tuple[Any, Any]:
    return fragment.data, fragment.elem_offset // _SIDE**2


def _shaped(fragment: tir.Buffer) -> tuple[Any, ...]:
    data, index = _numbered(fragment)
    return data, _SIDE, _SIDE, _SIDE, index


def _copy(dtype: str) -> tuple[te.Tensor, te.Tensor]:
    source = te.placeholder(_TILE, dtype, "source")
    return source, te.compute(_TILE, lambda i, j: source[i, j], name="copy")


@with_recipe
def wmma_load(operand: str, dtype: str = "float16", transposed: bool = False) -> te.TensorIntrin:
    """Copies a tile of the operand "a" or "b" to the scope wmma.matrix_a or wmma.matrix_b.

    `transposed` says that the tensor is a[k, i] or b[j, k], as it must in `wmma_multiply` too.
    """
    if operand not in ("a", "b"):
        raise ArgumentError(f'the operand of wmma_load must be "a" or "b", not {operand!r}')
    source, copy = _copy(dtype)
    layout = "col_major" if transposed else "row_major"

    def code(ins: list[tir.Buffer], outs: list[tir.Buffer]) -> Any:
        rows = ins[0].access_ptr("r"), ins[0].strides[0], layout
        return tir.tvm_load_matrix_sync(*_shaped(outs[0]), *rows)

    binds = {source: _memory(source), copy: _fragment(copy, f"wmma.matrix_{operand}")}
    return te.decl_tensor_intrin(copy.op, code, "wmma_load", binds)


@with_recipe
def wmma_fill(dtype: str = "float32") -> te.TensorIntrin:
    """Sets a tile of wmma.accumulator to any one value."""
    value = te.var("value", dtype)
    filled = te.compute(_TILE, lambda i, j: value, name="filled")
    return te.decl_tensor_intrin(
        filled.op,
        lambda _, outs: tir.tvm_fill_fragment(*_shaped(outs[0]), value),
        "wmma_fill",
        {filled: _fragment(filled, _ACCUMULATOR)},
    )


@with_recipe
def wmma_multiply(
    dtype: str = "float16",
    total_dtype: str = "float32",
    a_transposed: bool = False,
    b_transposed: bool = False,
) -> te.TensorIntrin:
    """c[i, j] = sum(a[i, k].astype(total_dtype) * b[k, j].astype(total_dtype)), on fragments."""
    a, b = te.placeholder(_TILE, dtype, "a"), te.placeholder(_TILE, dtype, "b")
    k = te.reduce_axis((0, _SIDE), name="k")

    def element(i: tir.Var, j: tir.Var) -> Any:
        left, right = a[k, i] if a_transposed else a[i, k], b[j, k] if b_transposed else b[k, j]
        return te.sum(left.astype(total_dtype) * right.astype(total_dtype), axis=k)

    c = te.compute(_TILE, element, name="c")

    def code(ins: list[tir.Buffer], outs: list[tir.Buffer]) -> list[Any]:
        reset = tir.tvm_fill_fragment(*_shaped(outs[0]), tir.const(0, total_dtype))
        update = tir.tvm_mma_sync(*(part for e in (*outs, *ins, *outs) for part in _numbered(e)))
        return [tir.stmt_seq(reset, update), reset, update]

    scopes = {a: "wmma.matrix_a", b: "wmma.matrix_b", c: _ACCUMULATOR}
    binds = {tensor: _fragment(tensor, scope) for tensor, scope in scopes.items()}
    return te.decl_tensor_intrin(c.op, code, "wmma_multiply", binds)


@with_recipe
def wmma_store(dtype: str = "float32") -> te.TensorIntrin:
    """Copies a tile of wmma.accumulator to shared or global memory."""
    source, copy = _copy(dtype)

    def code(ins: list[tir.Buffer], outs: list[tir.Buffer]) -> Any:
        rows = outs[0].access_ptr("w"), outs[0].strides[0], "row_major"
        return tir.tvm_store_matrix_sync(*_shaped(ins[0]), *rows)

    binds = {source: _fragment(source, _ACCUMULATOR), copy: _memory(copy)}
    return te.decl_tensor_intrin(copy.op, code, "wmma_store", binds)
