"""What differs between CUDA 12 and 13. CI also runs the CUDA tests with the `cuda12` extra."""

import tomllib

import pytest
from packaging.requirements import Requirement
from support.paths import TESTS

from treadle.codegen import nvrtc

# What PyTorch's wheels for CUDA 12 pin, of the packages that Treadle needs.
PYTORCH_PINS = {
    "2.6, cu124": {"nvidia-cuda-nvrtc-cu12": "12.4.127", "nvidia-cuda-runtime-cu12": "12.4.127"},
    "2.10, cu128": {
        "cuda-bindings": "12.9.4",
        "nvidia-cuda-nvrtc-cu12": "12.8.93",
        "nvidia-cuda-runtime-cu12": "12.8.90",
    },
}


@pytest.mark.parametrize("pins", PYTORCH_PINS.values(), ids=PYTORCH_PINS)
def test_the_cuda_12_extra_admits_what_pytorch_pins(pins):
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    wanted = {
        e.name: e.specifier for e in map(Requirement, project["optional-dependencies"]["cuda12"])
    }
    assert all(version in wanted[name] for name, version in pins.items())
    assert not any("cuda" in each for each in project["dependencies"])


@pytest.mark.slow
def test_the_headers_of_tensor_cores_and_halves_are_found():
    source = """
    #include <cuda_bf16.h>
    #include <mma.h>
    extern "C" __global__ void fill(float* out) {
        nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> tile;
        nvcuda::wmma::fill_fragment(tile, __bfloat162float(__float2bfloat16(out[0])));
        nvcuda::wmma::store_matrix_sync(out, tile, 16, nvcuda::wmma::mem_row_major);
    }"""
    assert "wmma.store" in nvrtc.compile_cuda(source, "sm_80").ptx
