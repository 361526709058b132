"""Write the sample file of a new format version. Those of earlier versions must stay as they are.

From tests/, run `python -m support.make_saved_module`.
"""

import gzip

import treadle
from support.c_caller import gather, scaled_sum
from support.gpu import bind, fetch_together
from support.handwritten import function_of, launched
from support.paths import SAVED
from treadle import te, tir
from treadle.runtime.shipping.package import FORMAT_VERSION

HOST = "llvm -mcpu=x86-64"
CUDA, OPENCL = (treadle.target.Target(each, HOST) for each in ("cuda -arch=sm_80", "opencl"))


def asking_python():
    a = te.placeholder((5,), name="a")
    b = te.extern((5,), [a], lambda ins, outs: tir.call_packed("tests.scale", *ins, *outs, 3, "x"))
    return treadle.build(te.create_schedule(b.op), [a, b], HOST, name="asks")


def row_sums(target, name):
    """Through shared memory, and across threads."""
    x, k = te.placeholder((te.size_var("n"), 40), name="x"), te.reduce_axis((0, 40), name="k")

    def total(i):
        return te.sum(te.if_then_else(x[i, k] > 0, te.exp(x[i, k]), -0.5), axis=k)

    y = te.compute(x.shape[:1], total, name="y")
    s = te.create_schedule(y.op)
    staged = s.cache_read(x, "shared", [y])
    bind(s[y], (y.op.axis[0], "blockIdx.x"), (s[y].split(k, 32)[1], "threadIdx.x"))
    s[staged].compute_at(s[y], y.op.axis[0])
    fetch_together(s[staged], 32)
    return treadle.build(s, [x, y], target, name=name)


def tile_product():
    """c = a b for one tile, and a count that every lane adds its own number to."""
    a, b = (tir.decl_buffer((256,), "float16", name) for name in "ab")
    c, count = tir.decl_buffer((256,), name="c"), tir.decl_buffer((1,), "int32", "count")
    ib, lane = launched(threadIdx_x=32)
    roles = [("matrix_a", "float16"), ("matrix_b", "float16"), ("accumulator", "float32")]
    left, right, total = (ib.allocate(t, 256, r, scope=f"wmma.{r}").buffer.data for r, t in roles)
    tile, rows = (16, 16, 16, 0), (16, "row_major")
    ib.emit(tir.tvm_fill_fragment(total, *tile, 0.0))
    ib.emit(tir.tvm_load_matrix_sync(left, *tile, a.access_ptr("r"), *rows))
    ib.emit(tir.tvm_load_matrix_sync(right, *tile, b.access_ptr("r"), *rows))
    ib.emit(tir.tvm_mma_sync(total, 0, left, 0, right, 0, total, 0))
    ib.emit(tir.tvm_store_matrix_sync(total, *tile, c.access_ptr("w"), *rows))
    steps = ib.allocate("int32", 1, "steps", scope="local")
    steps[0] = lane
    with ib.while_loop(steps[0] > 0):
        ib.emit(tir.call_intrin("int32", "tir.atomic_add", count.access_ptr("rw"), 1))
        steps[0] -= 1
    return treadle.build(function_of(ib, [a, b, c, count], "tile"), target=CUDA)


if __name__ == "__main__":
    module = scaled_sum(factor=2, target=HOST)
    for other in [
        asking_python(),
        gather(HOST, checked=True),
        gather(CUDA, "cuda_gather", checked=True),
        gather(CUDA, "cuda_default"),
        gather(OPENCL, "opencl_default"),
        row_sums(CUDA, "cuda_sums"),
        row_sums(OPENCL, "opencl_sums"),
        tile_product(),
    ]:
        module.import_module(other)
    path = SAVED / f"version{FORMAT_VERSION}.tar.gz"
    assert not path.exists(), f"{path} is what an earlier release wrote"
    module.save(path, "tar")
    path.write_bytes(gzip.compress(path.read_bytes(), mtime=0))
