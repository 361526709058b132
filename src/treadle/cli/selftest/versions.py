"""The head of the report: the versions and the settings that a fault may depend on."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator

from treadle.version import __version__

_PACKAGES = re.compile(
    r"cuda-(bindings|pathfinder)|cupy.*|islpy|jax|llvmlite|ml.dtypes|numpy|pocl.*|pyopencl|torch"
    r"|nvidia-cuda-(cccl|crt|nvcc|nvrtc|runtime).*"
)
_SETTINGS = "TREADLE_", "CUDA_VISIBLE_DEVICES", "CUDA_MODULE_LOADING", "CUDA_LAUNCH_BLOCKING"


def lines() -> Iterator[str]:
    yield f"treadle {__version__}, Python {platform.python_version()}, {platform.platform()}"
    installed = {str(each.name).lower(): each for each in importlib.metadata.distributions()}
    named = sorted(filter(_PACKAGES.fullmatch, installed))
    yield ", ".join(f"{name} {installed[name].version}" for name in named)
    settings = sorted(each for each in os.environ if each.startswith(_SETTINGS))
    if settings:
        yield " ".join(f"{name}={os.environ[name]}" for name in settings)
