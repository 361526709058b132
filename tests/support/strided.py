"""Kernels whose arguments are strided, and the sample file of them.

To write a new sample, from tests/ run `python -m support.strided PATH`.
"""

import gzip
import sys
from pathlib import Path

import treadle
from support.gpu import spread
from treadle import te, tir


def strided(*tensors, unit=-1):
    """`binds` that leave every stride open, but for that of the dimension `unit`."""

    def buffer(tensor):
        strides = [te.var(f"{tensor.name}_stride{at}") for at in range(len(tensor.shape))]
        if unit is not None:
            strides[unit] = 1
        return tir.decl_buffer(tensor.shape, tensor.dtype, tensor.name, strides=strides)

    return {each: buffer(each) for each in tensors}


def flipped(target="llvm", unit=-1, name="flip", **options):
    """y = 2 * x[::-1], for matrices of any size."""
    x = te.placeholder((te.var("n"), te.var("m")), name="x")
    y = te.compute(x.shape, lambda i, j: 2 * x[x.shape[0] - 1 - i, j], name="y")
    s = te.create_schedule(y.op)
    if treadle.target.Target(target).kind.name in ("cuda", "opencl"):
        spread(s[y], s[y].fuse(*y.op.axis), 8)
    elif target != "c":
        s[y].parallel(y.op.axis[0])
        s[y].vectorize(s[y].split(y.op.axis[1], 4)[1])
    return treadle.build(s, [x, y], target, name=name, binds=strided(x, y, unit=unit), **options)


if __name__ == "__main__":
    host, path = "llvm -mcpu=x86-64", Path(sys.argv[1])
    module = flipped(host)
    module.import_module(flipped(host, None, "any_strides"))
    module.import_module(flipped(treadle.target.Target("cuda -arch=sm_80", host), name="on_cuda"))
    assert not path.exists(), f"{path} is what an earlier release wrote"
    module.save(path, "tar")
    path.write_bytes(gzip.compress(path.read_bytes(), mtime=0))
