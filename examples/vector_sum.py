"""The sum of two vectors of any length, on threads and vector instructions."""

import numpy as np

import treadle
from treadle import te

n = te.var("n")
a = te.placeholder((n,), name="a")
b = te.placeholder((n,), name="b")
total = te.compute((n,), lambda i: a[i] + b[i], name="total")

s = te.create_schedule(total.op)
outer, inner = s[total].split(total.op.axis[0], factor=16)
s[total].parallel(outer)
s[total].vectorize(inner)
print(treadle.lower(s, [a, b, total]))
add = treadle.build(s, [a, b, total], name="add")

x, y = np.random.default_rng(0).random((2, 1009), "float32")
result = np.full_like(x, np.nan)
add(x, y, result)
np.testing.assert_array_equal(result, x + y)
print("The sum matches NumPy's.")
