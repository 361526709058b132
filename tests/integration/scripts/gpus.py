"""Schedules for GPUs in the spelling of 0.19. Run it with --simulate."""

import tvm
from common import check, whole
from tvm import te, tir
from tvm.contrib import nvcc

dev = tvm.cuda(dev_id=0)
assert dev == tvm.device("cuda -arch=sm_80") == tvm.device(2) and tvm.runtime.enabled("cuda")
assert (dev.max_threads_per_block, dev.warp_size, dev.compute_version) == (1024, 32, "8.0")
assert nvcc.have_fp16(dev.compute_version) and nvcc.have_int8("6.1") and not nvcc.have_int8("6.0")
assert nvcc.have_tensorcore(compute_version="7.0") and not nvcc.have_tensorcore("6.1")
cuda, opencl = tvm.target.Target("cuda -arch=sm_80", host="llvm"), tvm.target.Target("opencl")
assert (cuda.max_num_threads, opencl.max_num_threads, cuda.thread_warp_size) == (1024, 256, 32)
assert cuda.arch == tvm.target.Target("nvidia/nvidia-a100").arch == "sm_80" and "gpu" in cuda.keys

# Tiles in shared memory and in registers, over virtual threads, at sizes that divide nothing.
A, B = te.placeholder((19, 13), name="A"), te.placeholder((13, 11), name="B")
k = te.reduce_axis((0, 13), name="k")
C = te.compute((19, 11), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
s = te.create_schedule(C.op)
shared = s.cache_read(A, "shared", [C]), s.cache_read(B, "shared.dyn", [C])
AL = s.cache_read(shared[0], "local", [C])
CL = s.cache_write(C, "local")
tx, ty = te.thread_axis((0, 4), "threadIdx.x"), te.thread_axis(dom=(0, 2), tag="threadIdx.y")
by, bx, yi, xi = s[C].tile(*C.op.axis, 8, 8)
vy, yi = s[C].split(yi, nparts=2)
vx, xi = s[C].split(xi, nparts=2)
yo, yi = s[C].split(yi, nparts=2)
s[C].reorder(by, bx, vy, vx, yo, xi, yi)
s[C].bind(by, te.thread_axis("blockIdx.y"))
s[C].bind(bx, te.thread_axis("blockIdx.x"))
s[C].bind(vy, te.thread_axis((0, 2), "vthread", name="vy"))
s[C].bind(vx, te.thread_axis("cthread"))
s[C].bind(yo, ty)
s[C].bind(xi, tx)
s[CL].compute_at(s[C], xi)
ko, ki = s[CL].split(k, factor=4)
s[CL].reorder(ko, ki, *s[CL].op.axis)
s[AL].compute_at(s[CL], ki)
for stage in shared:
    s[stage].compute_at(s[CL], ko)
    s[stage].bind(s[stage].split(s[stage].op.axis[0], nparts=2)[0], ty)
    s[stage].bind(s[stage].split(s[stage].op.axis[1], nparts=4)[0], tx)
a, b = whole(19, 13), whole(13, 11)
check(tvm.build(s, [A, B, C], opencl), [a, b], a @ b, device=tvm.opencl(0))
product = tvm.build(s, [A, B, C], target=cuda, name="gemm")
check(product, [a, b], a @ b, device=dev)
source = product.imported_modules[0].get_source()
ptx = nvcc.compile_cuda(source, target_format="ptx", arch=["-arch", "sm_90"], options=["-O3"])
assert "__syncthreads" in source and b".target sm_90" in ptx


def mirror(ins, outs):
    ib = tir.ir_builder.create()
    thread = te.thread_axis("threadIdx.x")
    ib.scope_attr(thread, "thread_extent", 13)
    staged = ib.allocate("float32", (13,), name="staged", scope="shared")
    staged[thread] = ib.buffer_ptr(ins[0])[thread]
    ib.emit(tir.call_intrin("int32", "tir.tvm_storage_sync", "shared"))
    ib.buffer_ptr(outs[0])[thread] = staged[12 - thread]
    return ib.get()


turned = te.extern((13,), [A], mirror)
check(tvm.build(te.create_schedule(turned.op), [A, turned], "cuda"), [a], a[0, ::-1], device=dev)

# A whole scan as one kernel.
state = te.placeholder(A.shape)
first = te.compute((1, 13), lambda _, i: A[0, i])
step = te.compute(A.shape, lambda t, i: state[t - 1, i] + A[t, i])
running = te.scan(first, step, state)
s = te.create_schedule(running.op)
block, thread = te.thread_axis("blockIdx.x"), te.thread_axis("threadIdx.x")
s[running].env_threads([block, thread])
for stage in (first, step):
    outer, inner = s[stage].split(stage.op.axis[1], factor=8)
    s[stage].bind(outer, block)
    s[stage].bind(inner, thread)
check(tvm.build(s, [A, running], tvm.target.cuda()), [a], a.cumsum(0), device=dev)


def tile(ins, outs):
    ib = tir.ir_builder.create()
    ib.scope_attr(te.thread_axis("threadIdx.x"), "thread_extent", 32)
    scopes = "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator"
    p, q, r = (
        ib.allocate(each.dtype, 256, scope=scope).asobject().data
        for each, scope in zip((*ins, *outs), scopes, strict=True)
    )
    for fragment, memory, layout in (p, ins[0], "row_major"), (q, ins[1], "col_major"):
        ib.emit(tir.tvm_load_matrix_sync(fragment, 16, 16, 16, 0, memory.access_ptr(1), 16, layout))
    ib.emit(tir.tvm_fill_fragment(r, 16, 16, 16, 0, 1.0))
    ib.emit(tir.tvm_mma_sync(r, 0, p, 0, q, 0, r, 0))
    ib.emit(tir.tvm_store_matrix_sync(r, 16, 16, 16, 0, outs[0].access_ptr(2), 16, "row_major"))
    return ib.get()


P, Q = te.placeholder((16, 16), "float16"), te.placeholder((16, 16), "float16")
R = te.extern((16, 16), [P, Q], tile, dtype="float32")
p, q = whole(16, 16, dtype="float16"), whole(16, 16, dtype="float16")
wanted = p.astype("float32") @ q.T.astype("float32") + 1
check(tvm.build(te.create_schedule(R.op), [P, Q, R], "cuda"), [p, q], wanted, device=dev)
