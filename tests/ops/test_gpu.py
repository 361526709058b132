"""What the GPU schedules must achieve, as far as that can be seen without a GPU."""

import re

import numpy as np
import pytest
from scipy import special
from support.mock_scenarios import WAITS, streams_used, with_libraries

import treadle
from treadle import ops
from treadle.codegen.nvrtc import compile_cuda
from treadle.ops.automatic import Schedules
from treadle.ops.problems import Conv2d, LayerNorm, Matmul, Softmax, Sparse
from treadle.target import Target

# The plans that hold the most in registers.
HEAVIEST = {
    "matmul": Matmul("float32", 1, 4096, 4096, 4096),
    "conv2d": Conv2d("float32", 32, 64, 56, 56, 128, (3, 3), padding=(1, 1)),
    "softmax": Softmax("float32", 64, 16384),
    "layer_norm": LayerNorm("float32", 64, 16381, True, True),
    "spmm": Sparse("float32", "int64", 1000, 1000, 40000, 128),
    "sddmm": Sparse("float32", "int64", 1000, 1000, 40000, 128),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HEAVIEST)
def test_no_registers_spill(name):
    """The log is that of the ptxas inside NVRTC, which makes the code that a GPU runs."""
    schedules = Schedules(name)
    program = schedules.program(schedules.plan(HEAVIEST[name], Target("cuda")))
    source = treadle.build(*program, "cuda", verify=False).imported_modules[0].get_source()
    for arch in ("sm_80", "sm_90"):
        log = compile_cuda(source, arch).log
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}


@with_libraries
def test_a_tensor_on_a_gpu_stays_on_its_stream(mock, rng, torch, cupy, jax, other):
    x = rng.standard_normal((2, 3, 4), "float32")
    with torch.using(mock.new_stream()) as stream:
        given, room = torch.array(x), torch.array(np.full((4, 3, 2), np.nan, "float32"))
        ops.softmax(given, out=room.view(np.transpose))
        result = ops.softmax(given)
        assert WAITS.isdisjoint(mock.calls) and streams_used(mock) == {stream}
        assert "cuEventRecord" not in mock.calls
        assert type(result) is torch.array_type
        for each in (result.read(), room.read().T):
            np.testing.assert_allclose(each, special.softmax(x, -1), rtol=1e-5)
