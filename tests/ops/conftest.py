import pytest

import treadle


@pytest.fixture(params=["cpu", "simulator", "opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not treadle.cuda().exist:
        pytest.skip("there is no CUDA GPU")
    return treadle.device(request.param)
