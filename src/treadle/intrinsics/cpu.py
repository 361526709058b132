"""Tensor intrinsics for products on CPU vector units. Each takes a reduction of any length."""

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any

from treadle import te, tir
from treadle.errors import ArgumentError
from treadle.intrinsics.recipes import with_recipe
from treadle.target import Target
from treadle.target.cpu import Processor
from treadle.tir.ir_builder import IRBuilder

# By the bytes in a vector: the rows of accumulators that leave registers for the operands.
_TILE_ROWS = {16: 4, 32: 6, 64: 12}
# The instruction that multiplies int16 lanes and adds them in pairs, by the feature that has it.
_MULTIPLY_PAIRS = {
    "avx512bw": ("llvm.x86.avx512.pmaddw.d.512", 32),
    "avx2": ("llvm.x86.avx2.pmadd.wd", 16),
    "sse2": ("llvm.x86.sse2.pmadd.wd", 8),
}
_PORTABLE_LANES = 16


def _processor(target: str | Target | None) -> Processor:
    return Target(target or Target.current() or "llvm").processor


def _count(given: object, what: str) -> int:
    if not isinstance(given, numbers.Integral) or int(given) < 1:
        raise ArgumentError(f"{what} must be a whole number of at least 1, not {given!r}")
    return int(given)


def _strided_buffer(tensor: te.Tensor, last_is_compact: bool = True) -> tir.Buffer:
    strides: list[Any] = [te.var(f"{tensor.name}.stride", "int64") for _ in tensor.shape]
    strides[-1] = 1 if last_is_compact else strides[-1]
    return tir.decl_buffer(
        tensor.shape, tensor.dtype, tensor.name, strides=strides, offset_factor=1
    )


@with_recipe
def fma_tile(
    rows: int | None = None, columns: int | None = None, target: str | Target | None = None
) -> te.TensorIntrin:
    """c[i, j] = sum(a[i, k] * b[k, j]) in float32, with the accumulators in registers.

    By default the tile fills the target's registers: read its size from `.shape`. The rows of `b`
    and `c` must be compact.
    """
    vector_bytes = _processor(target).vector_bytes
    height = _count(_TILE_ROWS[vector_bytes] if rows is None else rows, "rows")
    width = _count(vector_bytes // 2 if columns is None else columns, "columns")
    depth = te.var("depth")
    a, b = te.placeholder((height, depth), name="a"), te.placeholder((depth, width), name="b")
    k = te.reduce_axis((0, depth), name="k")
    c = te.compute((height, width), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")

    @contextlib.contextmanager
    def tile(ib: IRBuilder) -> Iterator[tuple[Any, Any]]:
        with (
            ib.for_range(0, height, "row", kind="unroll") as i,
            ib.for_range(0, width, "column", kind="vectorize") as j,
        ):
            yield i, j

    def code(ins: list[tir.Buffer], outs: list[tir.Buffer]) -> list[tir.Stmt]:
        def product(adds: bool) -> tir.Stmt:
            ib = IRBuilder()
            out = ib.buffer_ptr(outs[0])
            partial = ib.allocate("float32", (height, width), "totals", scope="local")
            with tile(ib) as place:
                partial[place] = out[place] if adds else 0.0
            with ib.for_range(0, depth, "k") as position, tile(ib) as (i, j):
                partial[i, j] += ins[0][i, position] * ins[1][position, j]
            with tile(ib) as place:
                out[place] = partial[place]
            return ib.get()

        reset = IRBuilder()
        with tile(reset) as place:
            reset.buffer_ptr(outs[0])[place] = 0.0
        return [product(adds=False), reset.get(), product(adds=True)]

    binds = {
        a: _strided_buffer(a, last_is_compact=False),
        b: _strided_buffer(b),
        c: _strided_buffer(c),
    }
    return te.decl_tensor_intrin(c.op, code, "fma_tile", binds)


@with_recipe
def int8_dot(
    columns: int = 4, x_dtype: str = "int8", target: str | Target | None = None
) -> te.TensorIntrin:
    """y[j] = sum(int32(x[k]) * int32(w[j, k])), exactly, for `columns` rows of an int8 `w`.

    `x_dtype` is "int8" or "uint8". Both operands must be compact along k.
    """
    if x_dtype not in ("int8", "uint8"):
        raise ArgumentError(f'x_dtype must be "int8" or "uint8", not {x_dtype!r}')
    features, count = _processor(target).features, _count(columns, "columns")
    found = [each for feature, each in _MULTIPLY_PAIRS.items() if feature in features]
    instruction, lanes = found[0] if found else (None, _PORTABLE_LANES)
    sums = f"int32x{lanes // 2 if instruction else lanes}"
    length = te.var("length")
    x, w = te.placeholder((length,), x_dtype, "x"), te.placeholder((count, length), "int8", "w")
    k = te.reduce_axis((0, length), name="k")
    y = te.compute(
        (count,), lambda j: te.sum(x[k].astype("int32") * w[j, k].astype("int32"), axis=k), name="y"
    )

    def products(left: tir.PrimExpr, right: tir.PrimExpr) -> Any:
        if instruction is None:
            return left.astype(sums) * right.astype(sums)
        wide = [each.astype(f"int16x{lanes}") for each in (left, right)]
        return tir.call_llvm_pure_intrin(sums, instruction, *wide)

    def code(ins: list[tir.Buffer], outs: list[tir.Buffer]) -> list[tir.Stmt]:
        def dot(adds: bool) -> tir.Stmt:
            ib = IRBuilder()
            out, partial = ib.buffer_ptr(outs[0]), ib.allocate(sums, count, "totals", scope="local")
            for j in range(count):
                partial[j] = tir.const(0, sums)
            with ib.for_range(0, length // lanes, "chunk") as chunk:
                left = ins[0].vload([chunk * lanes], f"{x_dtype}x{lanes}")
                for j in range(count):
                    partial[j] += products(left, ins[1].vload([j, chunk * lanes], f"int8x{lanes}"))
            for j in range(count):
                total = tir.call_llvm_pure_intrin("int32", "llvm.vector.reduce.add", partial[j])
                out[j] = out[j] + total if adds else total
            with ib.for_range(length - length % lanes, length, "k") as position:
                for j in range(count):
                    out[j] += ins[0][position].astype("int32") * ins[1][j, position].astype("int32")
            return ib.get()

        reset = tir.stmt_seq(*(outs[0].vstore([j], 0) for j in range(count)))
        return [dot(adds=False), reset, dot(adds=True)]

    binds = {
        x: _strided_buffer(x),
        w: _strided_buffer(w),
        y: _strided_buffer(y, last_is_compact=False),
    }
    return te.decl_tensor_intrin(y.op, code, "int8_dot", binds)
