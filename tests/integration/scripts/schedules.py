"""Schedules for the CPU, lowering and modules, in the spelling of 0.19."""

import copy
import os
import pickle

import numpy as np
import tvm
import tvm.testing
from common import check, raises, whole
from tvm import te, tir, topi
from tvm.contrib import dlpack, utils

os.environ["TVM_NUM_THREADS"] = "3"
assert tvm.__version__.startswith("0.19") and tvm._ffi.base.TVMError is tvm.error.TVMError

A = te.placeholder((10, 14), name="A")
B = te.compute(A.shape, lambda i, j: A[i, j] + 1, name="B")
C = te.compute(A.shape, lambda i, j: B[i, j] * 2, name="C")
k = te.reduce_axis((0, 14), name="k")
D = te.compute((10,), lambda i: te.sum(C[i, k], axis=k), name="D")
a = whole(10, 14)
d = ((a + 1) * 2).sum(1)

s = te.create_schedule(D.op)
assert [each.op.name for each in s.stages] == ["A", "B", "C", "D"] and s.outputs == [D.op]
assert s[C] is s[C.op] and isinstance(s[C], te.schedule.Stage)
outer, inner = s[C].split(parent=C.op.axis[0], nparts=6)
assert (outer.var.name, inner.dom) == ("i.outer", None)
s[C].reorder(C.op.axis[1], inner)
fused = s[C].fuse(outer, C.op.axis[1])
assert s[C].leaf_iter_vars == [fused, inner]
s[C].parallel(fused)
s[C].pragma(fused, "auto_unroll_max_step", 16)
s[C].pragma(fused, pragma_type="unroll_explicit", pragma_value=True)
s[C].pragma(inner, "unroll")
s[C].storage_align(C.op.axis[0], factor=8, offset=1)
s[B].compute_at(s[C], fused)
s[B].double_buffer()
s[B].set_scope("local")
s[D].prefetch(C, D.op.axis[0], 1)
partial = s.rfactor(tensor=D, axis=s[D].split(k, 4)[1], factor_axis=-1)
assert partial.name == "D.rf" and tuple(partial.shape) == (10, 4)
s[partial].vectorize(s[partial].op.axis[1])
with tvm.transform.PassContext(opt_level=3, config={"tir.UnrollLoop": {"auto_max_step": 8}}):
    assert tvm.transform.PassContext.current().opt_level == 3
    module = tvm.driver.build(inputs=s.normalize(), args=[A, D], target="llvm", name="rows")
threads = len(os.listdir("/proc/self/task"))
check(module, [a], d)
assert len(os.listdir("/proc/self/task")) == threads + 2

s = te.create_schedule([D.op])
te.schedule.AutoInlineInjective(s)
assert "allocate" not in str(tvm.lower(s, [A, D], simple_mode=True))
s[C].compute_root()
cached = s.cache_read(tensor=C, scope="local", readers=D)
written = s.cache_write(C, scope="global")
assert (cached.name, written.name) == ("C.local", "C.global")
xo, yo, xi, yi = s[C].tile(*C.op.axis, x_factor=4, y_factor=5)
s[written].compute_at(s[C], yo)
s[cached].compute_inline()
s[C].bind(xo, te.thread_axis("vthread", name="vx"))
check(tvm.build(s, [A, D]), [a], d)

s = te.create_schedule(D.op)
s.create_group(outputs=C, inputs=B, include_inputs=True).compute_at(s[D], D.op.axis[0])
lowered = tvm.lower(inp=s, args=[A, D], name="grouped", binds=None)
assert "def grouped" in lowered["grouped"].script() and isinstance(lowered, tvm.IRModule)
assert "def main" in str(tvm.lower(s, [A], simple_mode=True))

# Several functions in one module, with scalar arguments and an output that comes first.
n, scale = te.var("n"), te.var("scale", "float32")
X = te.placeholder((n,), name="X")
Y = te.compute((n,), lambda i: X[i] * scale, name="Y")
scaled = tvm.lower(te.create_schedule(Y.op), [Y, n, scale, X], name="scaled")
target = tvm.target.Target(target="llvm -mcpu=core-avx2", host="llvm")
with target:
    assert tvm.target.Target.current(allow_none=False).kind.name == "llvm"
    both = tvm.build([lowered, scaled], runtime=None)
assert both and both.type_key == "llvm" and both.entry_name == "__tvm_main__"
assert both.imported_modules == [] and "ymm" in both.get_source("asm")
assert "define" in both.get_source(fmt="ll")
dev = tvm.device(dev_type="llvm -mcpu=core-avx2", dev_id=0)
assert dev == tvm.cpu(dev_id=0) and (dev.device_type, dev.device_id) == (1, 0) and dev.exist
x, y = tvm.nd.array(arr=a[0], device=dev), tvm.nd.empty(shape=(14,), dtype="float32", device=dev)
both.get_function("scaled")(y, 14, 2.5, x)
dev.sync()
tvm.testing.assert_allclose(actual=y.numpy(), desired=a[0] * 2.5, rtol=0, atol=0)
with raises(AssertionError):
    tvm.testing.assert_allclose(np.ones((2, 1)), np.ones(2))
with raises(tvm.TVMError):
    both["scaled"](y, 13, 2.5, x)

timed = both.time_evaluator("scaled", dev=dev, number=2, repeat=3, min_repeat_ms=1)(y, 14, -1.0, x)
assert len(timed.results) == 3 and timed.min <= timed.median <= timed.max
assert timed.mean > 0 and timed.std >= 0 and (y.numpy() == -a[0]).all()

folder = utils.tempdir()
both.export_library(folder.relpath("both.tar"))
check(tvm.runtime.load_module(folder.relpath("both.tar"))["grouped"], [a], d)
folder.remove()
assert not os.path.exists(folder.temp_dir)

# A script that names a processor runs on any, whatever its code is written for.
wide = tvm.build(lowered, target="llvm -mcpu=skylake-avx512")
check(wide, [a], d)

in_c = tvm.build(lowered, target="c")
assert in_c.type_key == "c" and "int grouped_kernel(" in in_c.get_source()
check(in_c, [a], d)

# Arrays.
assert (y.shape, y.dtype, y.device) == ((14,), "float32", dev)
assert tvm.nd.array([1.5]).dtype == "float64"
assert y.copyfrom(np.arange(14)) is y and y.copyto(tvm.cpu()).numpy()[13] == 13
y[:] = a[1]
assert (pickle.loads(pickle.dumps(y)).numpy() == a[1]).all()
assert tvm.nd.empty((3,), "float32x4").numpy().shape == (3, 4)
outside = np.zeros(15, "float32")[1:]
dlpack.to_pytorch_func(both["scaled"])(outside, 14, 3.0, a[2])
assert (outside == 3 * a[2]).all()
tvm.nd.from_dlpack(outside).copyfrom(a[3])
assert (outside == a[3]).all() and (tvm.nd.from_dlpack(y.to_dlpack()).numpy() == a[1]).all()
assert type(y.__dlpack__()).__name__ == "PyCapsule"

for name in ("rocm", "metal", "vulkan", "nvptx"):
    assert not tvm.device(name, 0).exist and not tvm.runtime.enabled(name)
    absent = tvm.target.Target(name)
    assert absent.kind.name == name and not tvm.device(str(absent)).exist
    with raises(tvm.TVMError, name):
        tvm.build(lowered, target=absent)

# A size of 1 that stretches at run time.
sizes = [te.var(name) for name in ("m", "o")]
P, Q = (te.placeholder((size,)) for size in sizes)
R = te.compute((n,), lambda i: P[i] + Q[i])
binds = {each: tir.decl_buffer(each.shape, buffer_type="auto_broadcast") for each in (P, Q)}
check(tvm.build(te.create_schedule(R.op), [P, Q, R], binds=binds), [a[0], a[1, :1]], a[0] + a[1, 0])

# A program and its schedule can be sent to another process.
s, (A2, D2) = pickle.loads(pickle.dumps((s, [A, D])))
assert A2 is not A and topi.utils.get_const_tuple(A2.shape) == (10, 14)
check(tvm.build(s, [A2, D2]), [a], d)

# A copy of a schedule has the same tensors, and loops of its own, which can be inspected.
s = te.create_schedule(D.op)
twin = copy.deepcopy(s)
outer, inner = twin[C].split(C.op.axis[1], 4)
twin[C].vectorize(inner)
assert s[C].relations == [] and isinstance(twin[C].relations[0], te.schedule.Split)
assert twin[C].all_iter_vars == [*C.op.axis, outer, inner] and twin.stage_map[C.op] is twin[C]
assert twin[C].iter_var_attrs[inner].iter_type == tir.IterVar.Vectorized
assert isinstance(k, tir.IterVar) and k.iter_type == te.schedule.IterVar.CommReduce
check(tvm.build(twin, [A, D]), [a], d)
assert "for i in range(10)" in str(tvm.lower(s, [A, A, R, D], simple_mode=True).body)
