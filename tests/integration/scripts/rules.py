"""Rules for math functions, and a function of the program's own."""

import numpy as np
import tvm
from common import check, raises, whole
from tvm import te, tir
from tvm.ir import register_intrin_lowering, register_op_attr

x = np.abs(whole(12)) + 1


def built(function, target):
    A = te.placeholder((te.var("n"),), name="A")
    B = te.compute(A.shape, lambda i: function(A[i]), name="B")
    s = te.create_schedule(B.op)
    outer, inner = s[B].split(B.op.axis[0], factor=8)
    if target == "cuda":
        s[B].bind(outer, te.thread_axis("blockIdx.x"))
        s[B].bind(inner, te.thread_axis("threadIdx.x"))
    else:
        s[B].vectorize(inner)
    return tvm.build(s, [A, B], target, name="mine")


def fast(op):
    assert isinstance(op, tir.Call) and op.op.name == "tir.exp"
    return tir.call_pure_extern(op.dtype, f"__{op.op.name[4:]}f", op.args[0])


register_intrin_lowering("tir.exp", target="cuda", f=fast, level=99)
register_intrin_lowering("tir.exp", target="cuda", f=lambda op: op.args[0], level=11)
kernel = built(te.exp, "cuda")
assert "__expf(" in kernel.imported_modules[0].get_source()
check(kernel["mine"], [x], np.exp(x), device=tvm.cuda(), rtol=1e-5)
check(built(te.exp, "llvm"), [x], np.exp(x), rtol=1e-5)


def mylog(value):
    return tir.call_intrin(value.dtype, "tir.mylog", value)


with raises(tvm.TVMError, "unknown intrinsic"):
    built(mylog, "llvm")
register_op_attr("tir.mylog", "TCallEffectKind", tir.CallEffectKind.Pure)
with raises(tvm.TVMError, "no rule says what mylog of float32 becomes on llvm"):
    built(mylog, "llvm")


@tvm.register_intrin_rule("default", "mylog")
def from_the_library(op):
    return tvm.call_pure_extern("float32", "logf", op.args[0]) if op.name == "mylog" else op


with raises(tvm.TVMError, "override=True"):
    tvm.register_intrin_rule("default", "mylog", print)
check(built(mylog, "llvm"), [x], np.log(x), rtol=1e-5)
check(built(mylog, "cuda"), [x], np.log(x), device=tvm.cuda(), rtol=1e-5)
