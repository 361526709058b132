"""Write libvector_sum.so and vector_sum.h into a folder, for main.cpp to use."""

import sys
from pathlib import Path

import treadle
from treadle import te

n = te.var("n")
a = te.placeholder((n,), name="a")
b = te.placeholder((n,), name="b")
c = te.compute((n,), lambda i: a[i] + b[i], name="c")

s = te.create_schedule(c.op)
outer, inner = s[c].split(c.op.axis[0], factor=16)
s[c].parallel(outer)
s[c].vectorize(inner)
module = treadle.build(s, [a, b, c], name="vector_sum")

folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
folder.mkdir(parents=True, exist_ok=True)
module.export_library(folder / "libvector_sum.so")
module.save(folder / "vector_sum.h")
