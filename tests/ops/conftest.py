import pytest
from support.devices import GPUS

import treadle


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    if request.param == "cuda" and not treadle.cuda().exist:
        pytest.skip("there is no CUDA GPU")
    return treadle.device(request.param)
