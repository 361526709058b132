"""A file of tests as TVM's are written. Run it as a script, or under pytest."""

import numpy as np
import pytest
import tvm
import tvm.testing
from common import check
from tvm import te
from tvm.script import tir as T

size = tvm.testing.parameter(5, 33)
dtype, step = tvm.testing.parameters(("int32", 1), ("float32", 0.5))


@tvm.testing.fixture
def values(size):
    return np.arange(size, dtype="float32")


@tvm.testing.fixture(cache_return_value=True)
def doubled(values):
    return values * 2


def test_every_target(target, dev, values, doubled):
    x = te.placeholder((te.var("n"),))
    y = te.compute(x.shape, lambda i: x[i] * 2)
    s = te.create_schedule(y.op)
    if "gpu" in tvm.target.Target(target).keys:
        s[y].bind(y.op.axis[0], te.thread_axis("threadIdx.x"))
    check(tvm.build(s, [x, y], target), [values], doubled, device=dev)


def test_rows(dtype, step):
    assert tvm.tir.const(step).dtype == dtype


@tvm.testing.parametrize_targets("llvm", "vulkan -from_device=0")
def test_named_targets(target, dev):
    assert dev == tvm.cpu()


@tvm.testing.known_failing_targets("llvm")
@tvm.testing.exclude_targets("opencl", "cuda")
@tvm.testing.parametrize_targets
def test_known_failure(target):
    raise AssertionError


@pytest.mark.parametrize("target", ["anything"])
def test_another_meaning(target):
    assert target == "anything"


@tvm.testing.skip_if_wheel_test
@tvm.testing.uses_gpu
@tvm.testing.requires_llvm
@tvm.testing.requires_llvm_minimum_version(15)
@tvm.testing.requires_package("numpy")
def test_lists():
    enabled = dict(tvm.testing.enabled_targets())
    assert enabled["llvm"] == tvm.cpu() and not tvm.testing.device_enabled("metal")
    assert ("cuda" in enabled) == tvm.cuda().exist


@tvm.testing.requires_gpu
@tvm.testing.requires_opencl()
def test_opencl():
    assert tvm.opencl().exist


@tvm.testing.requires_cuda
@tvm.testing.requires_tensorcore
@tvm.testing.requires_nvcc_version(11)
@tvm.testing.requires_cuda_compute_version(8)
def test_cuda():
    assert tvm.cuda().exist


@tvm.testing.requires_rocm
def test_rocm():
    raise AssertionError


class TestInAClass:
    width = tvm.testing.parameter(by_dict={"narrow": 1, "wide": 8})

    def test_width(self, width):
        assert width in (1, 8)


if __name__ == "__main__":
    tvm.testing.main()


@T.prim_func
def in_tvmscript(a: T.Buffer((4,), "float32")):
    a[0] = 1


def test_only_the_user_of_tvmscript_fails():
    with pytest.raises(tvm.TVMError, match="TVMScript"):
        tvm.build(in_tvmscript)
