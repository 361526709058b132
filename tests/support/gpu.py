"""Helpers for the tests of GPU schedules."""

import numpy as np

import treadle
from support.common import poisoned
from treadle import te
from treadle.codegen.nvrtc import compile_cuda


def draw(rng, *shape):
    return rng.uniform(-1, 1, shape).astype("float32")


def bind(stage, *pairs):
    """Bind each (loop, tag) pair to a fresh thread axis."""
    for loop, tag in pairs:
        stage.bind(loop, te.thread_axis(tag))


def spread(stage, loop, threads):
    """Split a loop over blockIdx.x and threadIdx.x; return the two new loops."""
    block, thread = stage.split(loop, factor=threads)
    bind(stage, (block, "blockIdx.x"), (thread, "threadIdx.x"))
    return block, thread


def fetch_together(stage, threads):
    """Share all of a stage's elements out among the threads of threadIdx.x."""
    _, lane = stage.split(stage.fuse(*stage.op.axis), factor=threads)
    bind(stage, (lane, "threadIdx.x"))


def source_of(module):
    return module.imported_modules[0].get_source()


def build(runner, s, args):
    """On the simulator the text is not run, so NVRTC must at least accept it."""
    target, device = runner
    module = treadle.build(s, args, target)
    if target == "cuda" and device.device_name != "host C++":
        for arch in ("sm_80", "sm_90"):
            assert compile_cuda(source_of(module), arch).cubin.startswith(b"\x7fELF")
    return module


def call(func, device, inputs, *expected):
    """Run on poisoned outputs and compare them with the expected arrays."""
    outs = [treadle.nd.array(poisoned(np.asarray(each)), device) for each in expected]
    func(*[treadle.nd.array(x, device) if isinstance(x, np.ndarray) else x for x in inputs], *outs)
    for out, want in zip(outs, expected, strict=True):
        if want.dtype == "float32":
            np.testing.assert_allclose(out.numpy(), want, rtol=1e-4, atol=1e-5)
        else:
            np.testing.assert_array_equal(out.numpy(), want)


def check(runner, s, args, inputs, *expected):
    module = build(runner, s, args)
    call(module, runner[1], inputs, *expected)
    return module
