"""Tensors and expressions in the spelling of 0.19."""

import math

import numpy as np
import scipy.special
import tvm
from common import check, raises, rng, whole
from tvm import te, tir


def built(inputs, outputs):
    outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    return tvm.build(te.create_schedule([each.op for each in outputs]), [*inputs, *outputs])


n = te.size_var(name="n")
assert (te.var().name, te.size_var().name, te.var(dtype="int64").dtype) == (
    "tindex",
    "size",
    "int64",
)
A = te.placeholder((4, 6), dtype="float", name="A")
assert (A.dtype, A.name, A.ndim, A.value_index) == ("float32", "A", 2, 0)
assert te.placeholder(n).name == "placeholder" and te.placeholder(3, np.int8).dtype == "int8"
assert tuple(A.shape) == (4, 6) and A.shape[0] == 4 and A.shape[0] < 5 and A.shape[1].value == 6
assert int(A.shape[0] * A.shape[1]) == 24 and {4: "found"}[A.shape[0]] == "found"
assert isinstance(A.shape[0], tir.IntImm) and tir.IntImm("int32", 3).value == 3
assert isinstance(A.shape, tvm.ir.container.Array) and isinstance(n, tvm.ir.PrimExpr)
assert isinstance(A, te.Tensor) and isinstance(A.op, te.PlaceholderOp) and A.op.output(0) == A
assert tvm.runtime.convert(2).value == 2 and tvm.runtime.convert([1.5])[0].dtype == "float32"

B = te.compute(
    A.shape, lambda *at: A[at] + A(*at), "B", tag="t", attrs={"a": 1}, varargs_names=["p", "q"]
)
assert isinstance(B.op, te.ComputeOp) and isinstance(B.op, te.tensor.ComputeOp)
assert [each.var.name for each in B.op.axis] == ["p", "q"] and B.op.reduce_axis == []
assert (B.op.name, B.op.tag, B.op.attrs["a"].value, B.op.num_outputs) == ("B", "t", 1, 1)
assert isinstance(B.op.body[0], tir.Add) and B.op.body[0].a.producer == A
a = whole(4, 6)
row = te.placeholder((6,))
check(built([A, row], B * 2 + row), [a, a[0]], 4 * a + a[0])


@te.tag_scope(tag="mine")
def tagged():
    return te.compute((), lambda: A[0, 0])


assert tagged().op.tag == "mine" and te.compute((1,), lambda i: i).op.tag == ""
with raises(ValueError, "tag_scope"), te.tag_scope("outer"):
    tagged()

# Types.
small, half = te.var("small", "int8"), te.var("half", "float16")
assert ((small + 1).dtype, (half + 1).dtype, (half + 1.0).dtype) == ("int32", "float16", "float16")
assert (tir.const(2**40).dtype, tir.const(True).dtype, te.const(3, "int8").dtype) == (
    "int64",
    "bool",
    "int8",
)
assert (te.var("x", "float32x4") * 2).dtype == "float32x4"
assert te.min_value("float16").value == -65504 and te.max_value("int8").value == 127
assert bool(n == n) and not bool(n == te.var("n")) and n.equal(n).dtype == "bool"
with raises(ValueError):
    bool(n < 3)
with raises(RuntimeError):
    n / 2
with raises(tvm.TVMError):
    tir.const(300, "uint8")

# Integers.
p, q = rng.integers(-40, 40, 33, "int32"), rng.choice(np.int32([-7, -3, 2, 5]), 33)
P, Q = te.placeholder((n,), "int"), te.placeholder((n,), "int32")
cut = np.trunc(p / q).astype("int32")
integers = [
    (lambda x, y: x // y + te.floordiv(x, y) + te.indexdiv(x, y), 3 * (p // q)),
    (lambda x, y: x % y + te.floormod(x, y) + te.indexmod(x, y), 3 * (p % q)),
    (lambda x, y: te.div(x, y) + te.truncdiv(x, y), 2 * cut),
    (lambda x, y: te.truncmod(x, y) + (x >> 1), p - cut * q + (p >> 1)),
    (lambda x, y: te.min(x, y, 3) + te.max(x, 0), np.minimum(p, q).clip(max=3) + p.clip(0)),
    (lambda x, y: te.popcount(x), np.bitwise_count(p.view("uint32")).astype("int32")),
    (
        lambda x, y: te.all(x > 0, te.any(y == 2, ~(x < 9) | (x == y))),
        (p > 0) & ((q == 2) | (p >= 9) | (p == q)),
    ),
    (lambda x, y: tir.Select((x > y) & x.astype("bool"), x, y), np.where((p > q) & (p != 0), p, q)),
    (lambda x, y: tir.reinterpret("uint32", x), p.view("uint32")),
]
outputs = te.compute((n,), lambda i: tuple(formula(P[i], Q[i]) for formula, _ in integers))
check(built([P, Q], outputs), [p, q], *(wanted for _, wanted in integers))

# Math, which is the same in te and tir.
x = np.append(rng.uniform(0.1, 0.9, 15), [0.5, 0.25]).astype("float32")
X = te.placeholder((n,))
functions = {
    te.exp: np.exp,
    te.log: np.log,
    te.log2: np.log2,
    te.log10: np.log10,
    te.sqrt: np.sqrt,
    te.tanh: np.tanh,
    te.sigmoid: scipy.special.expit,
    te.erf: scipy.special.erf,
    te.sin: np.sin,
    te.cos: np.cos,
    te.tan: np.tan,
    te.sinh: np.sinh,
    te.cosh: np.cosh,
    te.asin: np.arcsin,
    te.acos: np.arccos,
    te.atan: np.arctan,
    te.asinh: np.arcsinh,
    te.atanh: np.arctanh,
    te.floor: np.floor,
    te.ceil: np.ceil,
    te.trunc: np.trunc,
    te.isnan: np.isnan,
    te.isinf: np.isinf,
    te.isfinite: np.isfinite,
    te.nearbyint: np.rint,
    te.rsqrt: lambda v: v**-0.5,
    te.round: lambda v: np.floor(v + 0.5),
}
assert all(getattr(tir, each.__name__) is each is getattr(tvm, each.__name__) for each in functions)
functions[lambda v: te.acosh(v + 1) + te.abs(-v)] = lambda v: np.arccosh(v + 1) + v
functions[lambda v: te.power(v, 1.5) + te.fmod(v, 0.125)] = lambda v: v**1.5 + np.fmod(v, 0.125)
functions[lambda v: tir.exp2(v) + te.multiply(v, tir.ceildiv(7, 2))] = lambda v: 2**v + 4 * v
functions[lambda v: tir.atan2(v, 2) + tir.log1p(v)] = lambda v: np.arctan2(v, 2) + np.log1p(v)
outputs = te.compute((n,), lambda i: [each(X[i]) for each in functions])
check(built([X], outputs), [x], *(each(x) for each in functions.values()), rtol=1e-5)

padded = te.compute((n + 2,), lambda i: te.if_then_else(te.all(i >= 1, i <= n), X[i - 1], 0))
check(built([X], padded), [x], np.pad(x, 1))

# Reductions.
k = te.reduce_axis(dom=(1, 6), name="k")
assert (k.dom.min.value, k.dom.extent.value) == (1, 5)
product = te.comm_reducer(fcombine=lambda x, y: x * y, fidentity=lambda t: tir.const(1, dtype=t))
totals = [
    te.compute((4,), lambda i: te.sum(A[i, k], axis=[k], where=k % 2 == 0, init=10.0)),
    te.compute((4,), lambda i: te.max(A[i, k], axis=k)),
    te.compute((4,), lambda i: te.min(A[i, k], k)),
    te.compute((4,), lambda i: product(A[i, k], axis=k)),
]
rest = a[:, 1:]
check(built([A], totals), [a], a[:, 2::2].sum(1) + 10, rest.max(1), rest.min(1), rest.prod(1))
nested = te.compute((4,), lambda i: te.sum(A[i, k], axis=k) + 1)
check(built([A], [nested]), [a], rest.sum(1) + 1)
assert tir.infinity("float32").value == math.inf
