"""topi's schedules, as its tutorial and its tests ask for them, on every target."""

import numpy as np
import topi as old_topi
import tvm
import tvm.topi.testing
from common import check, whole
from tvm import te, topi
from tvm.topi.cuda.injective import schedule_injective

# Tables name the computes of targets that nothing here can run.
DENSE = {
    "generic": (topi.nn.dense, topi.generic.schedule_dense),
    "cpu": (topi.x86.dense_pack, topi.x86.schedule_dense_pack),
    "gpu": (topi.gpu.dense_small_batch, topi.gpu.schedule_dense_small_batch),
    "mali": (topi.mali.dense, topi.mali.schedule_dense),
    "arm_cpu": (topi.arm_cpu.dense_dsp, topi.arm_cpu.schedule_dense_dsp),
    "hls": (topi.nn.conv2d_NCHWc, topi.hls.schedule_dense),
}
assert topi.testing.dispatch("vulkan", DENSE) is DENSE["gpu"]
assert topi.testing.dispatch(tvm.target.Target("llvm"), {"generic": 1, "gpu": 2}) == 1

for target in ("llvm", "cuda", "opencl"):
    dev = tvm.device(target)
    if not dev.exist:
        continue
    A, W, bias = te.placeholder((3, 8)), te.placeholder((5, 8)), te.placeholder((5,))
    a, w, b = whole(3, 8), whole(5, 8), whole(5)
    compute, schedule = topi.testing.dispatch(target, DENSE)
    with tvm.target.Target(target):
        D = topi.nn.relu(compute(A, W, bias, "float32"))
        s = schedule([D])
    check(tvm.build(s, [A, W, bias, D], target), [a, w, b], np.maximum(a @ w.T + b, 0), device=dev)

    G = topi.sum(topi.elemwise_sum([A, A * A]) / 2.0)
    s = topi.testing.get_reduce_schedule(target)(G)
    check(tvm.build(s, [A, G], target), [a], (a + a * a).sum() / 2, device=dev)

    with tvm.target.create(target):  # Up to 0.6, `generic` follows the target.
        image = tvm.placeholder((1, 2, 4, 4))
        large = old_topi.nn.upsampling(image, 2, "NCHW", "NEAREST_NEIGHBOR")
        pooled = old_topi.nn.pool(large, [2, 2], [2, 2], [0, 0], pool_type="avg", layout="NCHW")
        s = old_topi.generic.nn.schedule_pool(pooled, "NCHW")
    x = whole(1, 2, 4, 4)
    check(tvm.build(s, [image, pooled], target), [x], x, device=dev)

    compute, schedule = topi.testing.get_conv2d_nchw_implement(target)
    k = whole(3, 2, 3, 3)
    expected = topi.testing.conv2d_nchw_python(x, k, 1, "SAME")
    topi.testing.compare_numpy_tvm(
        [x, k], expected, target, dev, lambda *e, f=compute: f(*e, 1, "SAME", 1), schedule
    )
    schedule = topi.testing.get_injective_schedule(target)
    topi.testing.compare_numpy_tvm([a], a.cumsum(), target, dev, topi.cumsum, schedule)

# The tutorial prints schedules for a GPU, whether or not there is one.
data, kernel = te.placeholder((1, 3, 224, 224)), te.placeholder((10, 3, 5, 5))
with tvm.target.cuda():
    out = topi.nn.relu(topi.cuda.conv2d_nchw(data, kernel, 1, 2, 1))
    s = topi.cuda.schedule_conv2d_nchw([out])
assert "threadIdx" in str(tvm.lower(s, [data, kernel], simple_mode=True)) and s.stages
with tvm.target.Target("metal"):
    assert "threadIdx" in str(tvm.lower(schedule_injective(data + 1), [data], simple_mode=True))
with tvm.target.cuda():
    assert "threadIdx" not in str(tvm.lower(topi.x86.schedule_softmax(topi.nn.softmax(data))))
