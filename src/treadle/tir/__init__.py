"""Scalar expressions, calls, buffers and hand-written statements."""

from treadle.ir.expr import Expr as PrimExpr
from treadle.ir.expr import FloatImm, IntImm, Select, SizeVar, Var
from treadle.ir.ops import const, max_value, min_value
from treadle.ir.stmt import Stmt
from treadle.tensor.axis import IterVar
from treadle.tensor.buffers import DeclaredBuffer as Buffer
from treadle.tensor.buffers import decl_buffer
from treadle.tensor.reduction import comm_reducer
from treadle.tensor.reduction import max_reducer as max
from treadle.tensor.reduction import min_reducer as min
from treadle.tensor.reduction import sum_reducer as sum
from treadle.tensor.statements import stmt_seq
from treadle.tir import functions, ir_builder
from treadle.tir.calls import (
    address_of,
    atomic_add,
    call_extern,
    call_intrin,
    call_llvm_intrin,
    call_llvm_pure_intrin,
    call_packed,
    call_pure_extern,
    tvm_fill_fragment,
    tvm_load_matrix_sync,
    tvm_mma_sync,
    tvm_storage_sync,
    tvm_store_matrix_sync,
)
from treadle.tir.functions import *  # noqa: F403
from treadle.tir.functions import Broadcast, Ramp, reinterpret
from treadle.tir.prim_func import PrimFunc

__all__ = [
    "Broadcast",
    "Buffer",
    "FloatImm",
    "IntImm",
    "IterVar",
    "PrimExpr",
    "PrimFunc",
    "Ramp",
    "Select",
    "SizeVar",
    "Stmt",
    "Var",
    "address_of",
    "atomic_add",
    "call_extern",
    "call_intrin",
    "call_llvm_intrin",
    "call_llvm_pure_intrin",
    "call_packed",
    "call_pure_extern",
    "comm_reducer",
    "const",
    "decl_buffer",
    "ir_builder",
    "max",
    "max_value",
    "min",
    "min_value",
    "reinterpret",
    "stmt_seq",
    "sum",
    "tvm_fill_fragment",
    "tvm_load_matrix_sync",
    "tvm_mma_sync",
    "tvm_storage_sync",
    "tvm_store_matrix_sync",
]
__all__ += functions.__all__
