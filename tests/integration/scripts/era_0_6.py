"""Programs for the CPU in the spelling of 0.6."""

import numpy as np
import topi
import topi.util
import tvm
import tvm.schedule
import tvm.tensor
from common import check, raises, whole
from topi.util import get_const_tuple
from tvm import autotvm, relay, rpc  # noqa: F401
from tvm.contrib import cc, clang, util
from tvm.module import load

# A blocked product with a packed operand, whose shape is a float.
M, N, K, bn = 24, 32, 20, 8
k = tvm.reduce_axis((0, K), "k")
A, B = tvm.placeholder((M, K), name="A"), tvm.placeholder((K, N), name="B")
packed = tvm.compute((N / bn, K, bn), lambda x, y, z: B[y, x * bn + z], name="packed")
C = tvm.compute(
    (M, N),
    lambda x, y: tvm.sum(A[x, k] * packed[tvm.indexdiv(y, bn), k, tvm.indexmod(y, bn)], axis=k),
    name="C",
)
s = tvm.create_schedule(C.op)
CC = s.cache_write(C, "global")
xo, yo, xi, yi = s[C].tile(C.op.axis[0], C.op.axis[1], bn, bn)
s[CC].compute_at(s[C], yo)
ko, ki = s[CC].split(s[CC].op.reduce_axis[0], factor=4)
s[CC].reorder(ko, s[CC].op.axis[0], ki, s[CC].op.axis[1])
s[CC].unroll(ki)
s[CC].vectorize(s[CC].op.axis[1])
s[C].parallel(xo)
assert get_const_tuple(packed.shape) == tvm.topi.util.get_const_tuple((4, 20, 8)) == (4, 20, 8)
assert topi is tvm.topi and topi.util.get_const_int(A.shape[0] * 2) == 48
assert "vectorized" in str(tvm.lower(s, [A, B, C], simple_mode=True))

target = tvm.target.create("llvm -target=x86_64-linux-gnu")
assert tvm.target.current_target() is None
with target, tvm.build_config(auto_unroll_max_step=16, unroll_explicit=False):
    assert tvm.target.current_target().target_name == "llvm"
    product = tvm.build(s, [A, B, C], name="mmult")
a, b = whole(M, K), whole(K, N)
check(product, [a, b], a @ b)
with raises(tvm.TVMError, "cross-compilation"):
    tvm.build(s, [A, B, C], "llvm -target=armv7l-linux-gnueabihf")

ctx = tvm.context("llvm", 0)
c = tvm.nd.array(np.zeros((M, N), dtype=C.dtype), ctx)
timer = product.time_evaluator(product.entry_name, ctx=ctx, number=1)
assert timer(tvm.nd.array(a, ctx=ctx), tvm.nd.array(b, ctx), c).mean > 0
tvm.testing.assert_allclose(c.asnumpy(), a @ b, rtol=1e-5)
tvm.testing.assert_allclose(np.ones(1), 1.0)

temp = util.tempdir()
product.save(temp.relpath("mmult.o"))
cc.create_shared(temp.relpath("mmult.so"), [temp.relpath("mmult.o")])
assert sorted(temp.listdir()) == ["mmult.o", "mmult.so"]
check(load(temp.relpath("mmult.so")), [a, b], a @ b)
product.export_library(temp.relpath("packed.so"))
check(tvm.module.load(temp.relpath("packed.so"))["mmult"], [a, b], a @ b)

# Scalar functions, at a symbolic size, for each name of the host.
n = tvm.var("n")
X = tvm.placeholder((n,), name="X")
with tvm.tag_scope(tag="ewise"):
    Y = tvm.compute(
        (n,),
        lambda i: tvm.if_then_else(
            tvm.all(i > 0, tvm.any(i < 3, tvm.floormod(i, 2) == 0)),
            tvm.sqrt(tvm.abs(X[i - 1])) + tvm.call_pure_intrin("float32", "tanh", X[i]),
            tvm.min(tvm.call_pure_extern("float32", "cbrtf", X[i]), tvm.max_value("float32")),
        ),
    )
assert Y.op.tag == "ewise" and tvm.const(1.5).value == 1.5
x, at = whole(11), np.arange(11)
chosen = (at > 0) & ((at < 3) | (at % 2 == 0))
wanted = np.where(chosen, np.sqrt(np.abs(np.roll(x, 1))) + np.tanh(x), np.cbrt(x))
for host in ("stackvm", "cpu", "c"):
    assert tvm.module.enabled(host)
    lowered = tvm.lower(tvm.create_schedule(Y.op), [X, Y])
    module = tvm.build(lowered, target=host)
    check(module["default_function"], [x], wanted, device=tvm.context(host, 0), rtol=1e-6)
assert not any(tvm.module.enabled(each) for each in ("rocm", "metal", "opengl", "rpc"))

# An argmax, and a running sum.
argmax = tvm.comm_reducer(
    lambda x, y: (tvm.expr.Select(x[1] >= y[1], x[0], y[0]), tvm.max(x[1], y[1])),
    lambda t0, t1: (tvm.const(-1, t0), tvm.min_value(t1)),
    name="argmax",
)
where, top = tvm.compute((M,), lambda i: argmax((k.var, A[i, k]), axis=k), name="T")
check(
    tvm.build(tvm.create_schedule(where.op), [A, where, top]),
    [a],
    a.argmax(1).astype("int32"),
    a.max(1),
)

state = tvm.placeholder((M, K))
first = tvm.compute((1, K), lambda _, i: A[0, i])
update = tvm.compute((M, K), lambda t, i: state[t - 1, i] + A[t, i])
running = tvm.scan(first, update, state, inputs=[A])
check(tvm.build(tvm.create_schedule(running.op), [A, running]), [a], a.cumsum(0))


@tvm.register_func("tvm.contrib.my_tvm_addone")
def add_one(x, y):
    tvm.nd.array(x.asnumpy() + 1).copyto(y)


def doubled(ins, outs):
    ib = tvm.ir_builder.create()
    source, result = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0])
    with ib.for_range(0, n, name="i", for_type="parallel") as i:
        held = ib.allocate("float32", (1,), "held", "local")
        held[0] = source[i]
        result[i] = held[0] * 2
    return ib.get()


plus = tvm.extern(
    X.shape, [X], lambda i, o: tvm.call_packed("tvm.contrib.my_tvm_addone", i[0], o[0])
)
twice = tvm.extern(X.shape, [plus], doubled, name="twice")
check(tvm.build(tvm.create_schedule(twice.op), [X, twice], "llvm"), [x], (x + 1) * 2)

# An intrinsic in C++. Only build_config lets its default buffers start inside their tensors.
CODE = """
extern "C" int gemv_update(float *cc, float *aa, float *bb, int m, int l, int stride) {
  for (int i = 0; i < m; ++i)
    for (int j = 0; j < l; ++j) cc[i] += aa[j] * bb[i * stride + j];
  return 0;
}
extern "C" int gemv_reset(float *cc, int m) {
  for (int i = 0; i < m; ++i) cc[i] = 0;
  return 0;
}
"""


def gemv(m, depth):
    a, b = tvm.placeholder((depth,), name="a"), tvm.placeholder((m, depth), name="b")
    k = tvm.reduce_axis((0, depth), name="k")
    c = tvm.compute((m,), lambda i: tvm.sum(a[k] * b[i, k], axis=k), name="c")
    rows = tvm.decl_buffer(b.shape, b.dtype, name="B", offset_factor=1, strides=[tvm.var("s1"), 1])

    def calls(ins, outs):
        (aa, bb), (cc,) = ins, outs
        pointers = cc.access_ptr("w"), aa.access_ptr("r"), bb.access_ptr("r")
        update = tvm.call_extern("int32", "gemv_update", *pointers, m, depth, bb.strides[0])
        return None, tvm.call_extern("int32", "gemv_reset", cc.access_ptr("w"), m), update

    with tvm.build_config(offset_factor=1, data_alignment=4):
        return tvm.decl_tensor_intrin(c.op, calls, binds={b: rows})


W = tvm.placeholder((N, K), name="W")
D = tvm.compute((M, N), lambda i, j: tvm.sum(A[i, k] * W[j, k], axis=k), name="D")
s = tvm.create_schedule(D.op)
yo, yi = s[D].split(D.op.axis[1], factor=8)
zo, zi = s[D].split(k, factor=4)
s[D].reorder(yo, zo, yi, zi)
intrinsic = gemv(8, 4)
assert [each.offset_factor for each in intrinsic.buffers] == [1, 1, 1]
s[D].tensorize(yi, intrinsic)
s[D].pragma(yo, "import_llvm", clang.create_llvm(CODE, output=temp.relpath("temp.ll")))
assert "gemv_update" in str(tvm.lower(s, [A, W, D], simple_mode=True))
check(tvm.build(s, [A, W, D], target="llvm", name="gemv"), [a, b.T.copy()], a @ b)
