"""Programs for GPUs in the spelling of 0.6. Run it with --simulate."""

import numpy as np
import scipy.sparse
import tvm
from common import check, whole

seen = []


@tvm.register_func
def tvm_callback_cuda_compile(code):
    ptx = tvm.contrib.nvcc.compile_cuda(code, target="ptx", arch="sm_52")
    seen.append(bytes(ptx))
    return ptx


@tvm.register_func
def tvm_callback_cuda_postproc(code):
    return "// dumped\n" + code


n = tvm.var("n")
A, B = tvm.placeholder((n,), name="A"), tvm.placeholder((n,), name="B")
C = tvm.compute(A.shape, lambda i: A[i] + B[i], name="C")
s = tvm.create_schedule(C.op)
bx, tx = s[C].split(C.op.axis[0], factor=64)
s[C].bind(bx, tvm.thread_axis("blockIdx.x"))
s[C].bind(tx, tvm.thread_axis("threadIdx.x"))
a, b, temp = whole(131), whole(131), tvm.contrib.util.tempdir()
for tgt, ctx, suffix in ("cuda", tvm.gpu(0), "ptx"), ("opencl", tvm.cl(0), "cl"):
    assert ctx.exist and ctx == tvm.context(tgt, 0) and tvm.module.enabled(tgt)
    fadd = tvm.build(s, [A, B, C], tgt, target_host="llvm", name="myadd")
    source = fadd.imported_modules[0].get_source()
    assert "myadd_kernel" in source and source.startswith("// dumped") == (tgt == "cuda")
    check(fadd, [a, b], a + b, device=ctx)

    fadd.save(temp.relpath(f"{tgt}.o"))
    fadd.imported_modules[0].save(temp.relpath(f"myadd.{suffix}"))
    tvm.contrib.cc.create_shared(temp.relpath(f"{tgt}.so"), [temp.relpath(f"{tgt}.o")])
    host = tvm.module.load(temp.relpath(f"{tgt}.so"))
    host.import_module(tvm.module.load(temp.relpath(f"myadd.{suffix}")))
    check(host, [a, b], a + b, device=ctx)
assert len(seen) == 1 and b".entry myadd_kernel" in seen[0]
tvm.register_func(
    "tvm_callback_cuda_compile", lambda code, target: seen.append(target), override=True
)
assert tvm.get_global_func("tvm_callback_cuda_postproc") is tvm_callback_cuda_postproc
assert isinstance(tvm_callback_cuda_postproc, tvm.runtime.PackedFunc)

# Sparse rows times dense features, whose inputs are found by their position.
ctx = tvm.gpu(0)
matrix = scipy.sparse.csr_matrix(whole(13, 17) * (whole(13, 17) > 3))
ptr = tvm.placeholder(shape=matrix.indptr.shape, dtype=str(matrix.indptr.dtype), name="ptr")
idx = tvm.placeholder(matrix.indices.shape, "int", "idx")
val, X = tvm.placeholder(matrix.data.shape, name="val"), tvm.placeholder((17, 6), name="X")


def cell(row, f):
    k = tvm.reduce_axis((0, ptr[row + 1] - ptr[row]), name="k")
    return tvm.sum(val[ptr[row] + k] * X[idx[ptr[row] + k], f], axis=k)


Out = tvm.compute((13, 6), cell, name="Out")
assert list(Out.op.input_tensors) == [ptr, val, idx, X]
s = tvm.create_schedule([Out.op])
s[Out.op].bind(Out.op.axis[0], tvm.thread_axis("blockIdx.x"))
s[Out.op].bind(Out.op.axis[1], tvm.thread_axis("threadIdx.x"))
x = whole(17, 6)
spmm = tvm.build(s, [*Out.op.input_tensors, Out], target=tvm.target.cuda())
check(spmm, [matrix.indptr, matrix.data, matrix.indices, x], matrix @ x, device=ctx)
assert seen[-1].kind.name == "cuda"

# A reduction across threads, under an uneven split of the rows.
m = tvm.var("m")
R, k = tvm.placeholder((n, m), name="R"), tvm.reduce_axis((0, m), "k")
S = tvm.compute((n,), lambda i: tvm.sum(R[i, k], axis=k), name="S")
s = tvm.create_schedule(S.op)
SF = s.rfactor(S, s[S].split(k, factor=7)[1])
xo, xi = s[S].split(s[S].op.axis[0], factor=4)
tx = tvm.thread_axis("threadIdx.x")
s[S].bind(xo, tvm.thread_axis("blockIdx.x"))
s[S].bind(xi, tvm.thread_axis("threadIdx.y"))
s[S].bind(s[S].op.reduce_axis[0], tx)
s[SF].compute_at(s[S], s[S].op.reduce_axis[0])
s[S].set_store_predicate(tx.var.equal(0))
r = whole(5, 30)
check(tvm.build(s, [R, S], "cuda"), [r], r.sum(1), device=ctx)

# One tile on tensor cores, by the intrinsics' names without "tir.".
assert tvm.contrib.nvcc.have_tensorcore(ctx.compute_version)
TILE = (16, 16)


def buffer(tensor, scope):
    return tvm.decl_buffer(TILE, tensor.dtype, scope=scope, data_alignment=32, offset_factor=256)


def moved(name, dtype, source, result):
    before = tvm.placeholder(TILE, dtype)
    after = tvm.compute(TILE, lambda i, j: before[i, j])
    binds = {before: buffer(before, source), after: buffer(after, result)}

    def call(ins, outs):
        fragment, memory = (outs[0], ins[0]) if "load" in name else (ins[0], outs[0])
        pointer = memory.access_ptr("r" if "load" in name else "w")
        place = fragment.data, 16, 16, 16, fragment.elem_offset // 256
        return tvm.call_intrin("handle", name, *place, pointer, 16, "row_major")

    return tvm.decl_tensor_intrin(after.op, call, binds=binds)


def tile_product():
    P, Q = tvm.placeholder(TILE, "float16", "P"), tvm.placeholder(TILE, "float16", "Q")
    k = tvm.reduce_axis((0, 16), name="k")
    return (
        P,
        Q,
        tvm.compute(
            TILE, lambda i, j: tvm.sum(P[i, k].astype("float") * Q[k, j].astype("float"), axis=k)
        ),
    )


def multiply(ins, outs):
    a, b, c = ((each.data, each.elem_offset // 256) for each in (*ins, *outs))
    fill = tvm.call_intrin("handle", "tvm_fill_fragment", c[0], 16, 16, 16, c[1], 0.0)
    update = tvm.call_intrin("handle", "tvm_mma_sync", *c, *a, *b, *c)
    return tvm.tir.stmt_seq(fill, update), fill, update


SCOPES = "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator"
pattern = tile_product()
binds = {each: buffer(each, scope) for each, scope in zip(pattern, SCOPES, strict=True)}
P, Q, T = tile_product()
s = tvm.create_schedule(T.op)
PF, QF = s.cache_read(P, SCOPES[0], [T]), s.cache_read(Q, SCOPES[1], [T])
TF = s.cache_write(T, SCOPES[2])
block = s[T].fuse()
s[T].bind(block, tvm.thread_axis("blockIdx.x"))
for stage, scope in zip((PF, QF, TF), SCOPES, strict=True):
    s[stage].compute_at(s[T], block)
    load = moved("tvm_load_matrix_sync", "float16", "global", scope) if stage is not TF else None
    mma = tvm.decl_tensor_intrin(pattern[2].op, multiply, binds=binds)
    s[stage].tensorize(s[stage].op.axis[0], load or mma)
s[T].tensorize(T.op.axis[0], moved("tvm_store_matrix_sync", "float32", SCOPES[2], "global"))
tvm._ffi.registry.remove_global_func("tvm_callback_cuda_compile")
cores = tvm.build(s, [P, Q, T], "cuda")
assert "wmma::mma_sync" in cores.imported_modules[0].get_source()
p, q = whole(16, 16, dtype="float16"), whole(16, 16, dtype="float16")
check(cores, [p, q], p.astype("float32") @ q.astype(np.float32), device=ctx)
