"""On a GPU, an intrinsic gets only storage that has its `data_alignment`."""

import re

import numpy as np
import pytest
from support.common import whole
from support.gpu import bind, source_of
from support.handwritten import run_on
from support.mock_scenarios import with_libraries

import treadle
from treadle import te, tir

# The intrinsic adds this where the formula adds one, to show where it ran.
MARK = 100


def marked(target, alignment, scope=None, size=32, change=lambda stage: None):
    def add(ins, outs):
        return outs[0].vstore([0], ins[0].vload([0], "float32x4") + MARK)

    piece = te.placeholder((4,), name="piece")
    pattern = te.compute((4,), lambda i: piece[i] + 1, name="pattern")
    wanted = tir.decl_buffer((4,), name="wanted", offset_factor=4, data_alignment=alignment)
    intrinsic = te.decl_tensor_intrin(
        pattern.op, add, binds={piece: wanted}, default_buffer_params={"offset_factor": 4}
    )
    x, bias = te.placeholder((2 * size,), name="x"), te.placeholder((3,), name="bias")
    inner = te.compute(x.shape, lambda i: x[i] + 1, name="inner")
    y = te.compute(x.shape, lambda i: inner[i] + bias[i % 3], name="y")
    s = te.create_schedule(y.op)
    block, rest = s[y].split(y.op.axis[0], nparts=1)
    step, _ = s[y].split(rest, size)
    bind(s[y], (block, "blockIdx.x"))
    s[inner].compute_at(s[y], step)
    s[inner].tensorize(s[inner].split(inner.op.axis[0], 4)[1], intrinsic)
    if scope:
        # The first takes 16 bytes of shared memory, ahead of the second.
        s[s.cache_read(bias, scope, [y])].compute_at(s[y], block)
        s[staged := s.cache_read(x, scope, [inner])].compute_at(s[y], step)
        change(s[staged])
    return treadle.build(s, [x, bias, y], target)


def added(kernel, device, rng, size=32):
    x = whole(rng, 2 * size)
    return set(run_on(device, kernel, x, np.zeros(3, "float32"), 0 * x)[2] - x)


@with_libraries
def test_an_argument_is_tested_at_each_call(mock, rng, torch, *_):
    kernel, zeros = marked("cuda", 32), np.zeros(64, "float32")
    for skew, expected in (0, MARK), (4, 1), (16, 1), (32, MARK):
        kernel(torch.array(zeros, skew=skew), torch.array(zeros[:3]), out := torch.array(zeros))
        assert (out.read() == expected).all(), skew


@pytest.mark.parametrize("scope", [None, "local", "shared", "shared.dyn"])
def test_our_arrays_and_a_kernels_buffers_are_aligned(gpu, rng, scope):
    kernel = marked(gpu[0], 128, scope)
    assert added(kernel, gpu[1], rng) == {MARK}
    source = source_of(kernel)
    if scope in ("local", "shared"):
        assert re.search(rf"align(ed|__)\(128\)\)* float x_{scope}\[", source), source
    if scope == "shared.dyn":
        assert {int(e) % 128 for e in re.findall(r"shared_memory \+ (\d+)", source)} == {0}
        assert "__local ulong16* shared_memory" in source or "__align__(128)" in source


def test_what_cannot_be_aligned_runs_as_plain_loops(gpu, rng):
    def doubled(stage):
        stage.double_buffer()

    for alignment, size, expected in (64, 16, MARK), (64, 12, 1), (256, 64, 1):
        kernel = marked(gpu[0], alignment, "shared", size, doubled)
        assert added(kernel, gpu[1], rng, size) == {expected}
