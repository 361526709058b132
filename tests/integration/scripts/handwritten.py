"""Intrinsics, the IR builder and scans, in the spelling of 0.19."""

import numpy as np
import tvm
from common import check, raises, whole
from tvm import te, tir

# An intrinsic of vector loads and stores, with a scalar parameter.
gain = te.var("gain", "float32")
p = te.placeholder((4,), name="p")
q = te.compute((4,), lambda i: p[i] * gain, name="q")
window = tir.decl_buffer(
    shape=(4,),
    dtype="float32",
    name="window",
    data=None,
    strides=[1],
    elem_offset=te.var("at"),
    scope="",
)
assert (window.shape[0].value, window.strides[0].value, window.dtype) == (4, 1, "float32")


def times(ins, outs, scalars):
    assert isinstance(ins[0], tir.Buffer) and ins[0].elem_offset.name == "at"
    return outs[0].vstore([0], ins[0].vload([0], "float32x4") * scalars[0])


intrinsic = te.decl_tensor_intrin(
    op=q.op,
    fcompute=times,
    name="times",
    binds={p: window},
    scalar_params=[gain],
    default_buffer_params={"offset_factor": 1},
)
X = te.placeholder((18,), name="X")
Y = te.compute((18,), lambda i: X[i] * 3.0, name="Y")
s = te.create_schedule(Y.op)
s[Y].tensorize(s[Y].split(Y.op.axis[0], factor=4)[1], intrinsic)
x = whole(18)
check(tvm.build(s, [X, Y]), [x], 3 * x)


def halvings(ins, outs):
    ib = tir.ir_builder.create()
    values, counts, signs = (ib.buffer_ptr(each) for each in (*ins, *outs))
    with ib.for_range(begin=0, end=18, name="i", dtype="int32", kind="serial") as i:
        with ib.new_scope():
            left = ib.allocate(
                dtype="int32", shape=1, name="left", axis_separators=None, scope="local"
            )
            size = ib.let("size", tir.call_pure_extern("float32", "fabsf", values[i]))
            left[0], counts[i] = size.astype("int32"), 0
            with ib.while_loop(left[0] > 1):
                left[0] //= 2
                counts[i] += 1
        with ib.if_scope(ib.likely(values[i] < 0)):
            signs[i] = -1.0
        with ib.else_scope():
            signs[i] = 1.0
        with raises(ValueError):
            signs[i] = i
    pointer = outs[1].access_ptr(
        access_mask="rw", ptr_type="handle", content_lanes=1, offset=17, extent=1
    )
    ib.emit(tir.call_extern("handle", "memset", pointer, 0, tir.const(4, "int64")))
    return ib.get()


counts, signs = te.extern(
    shape=[(18,), (18,)],
    inputs=[X],
    fcompute=halvings,
    name="halvings",
    dtype=["int32", "float32"],
    in_buffers=None,
    out_buffers=None,
)
wanted = np.log2(np.abs(x).clip(1)).astype("int32"), np.where(x < 0, -1, 1).astype("float32")
wanted[1][17] = 0
check(tvm.build(te.create_schedule(counts.op), [X, counts, signs]), [x], *wanted)


def reverse(source, result):
    result.copyfrom(source.numpy()[::-1])


tvm.register_func(func_name="script.reverse", f=reverse, override=False)
turned = te.extern((18,), [X], lambda ins, outs: tir.call_packed("script.reverse", *ins, *outs))
check(tvm.build(te.create_schedule(turned.op), [X, turned]), [x], x[::-1])

# A whole function of nodes, in a module.
buffer, i = tir.decl_buffer((18,), name="buffer"), tir.Var("i", "int32")
store = tir.BufferStore(buffer, tir.BufferLoad(buffer, [i]) + tir.Cast("float32", i), [i])
body = tir.For(i, 0, 18, tir.ForKind.SERIAL, tir.IfThenElse(tir.Not(tir.EQ(i, 3)), store, None))
module = tvm.IRModule.from_expr(tir.PrimFunc([buffer], body).with_attr("global_symbol", "ramp"))
array = tvm.nd.array(x)
tvm.build(module, target="llvm")["ramp"](array)
np.testing.assert_array_equal(array.numpy(), x + np.where(np.arange(18) == 3, 0, np.arange(18)))

# Two states.
steps = te.placeholder((6, 3), name="steps")
states = [te.placeholder((6, 3)) for _ in range(2)]
inits = [te.compute((1, 3), lambda _, i: steps[0, i]) for _ in range(2)]
updates = [
    te.compute((6, 3), lambda t, i: states[0][t - 1, i] + steps[t, i]),
    te.compute((6, 3), lambda t, i: te.max(states[1][t - 1, i], steps[t, i])),
]
total, most = te.scan(
    init=inits, update=updates, state_placeholder=states, inputs=[steps], name="both"
)
s = te.create_schedule(total.op)
s[total].split(total.op.scan_axis, factor=2)
v = whole(6, 3)
check(tvm.build(s, [steps, total, most]), [v], v.cumsum(0), np.maximum.accumulate(v))
