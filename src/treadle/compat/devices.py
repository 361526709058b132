"""TVM's device functions under all their names. On request the simulator replaces the GPU."""

import functools
import re
import sys
from typing import Any

import treadle.runtime.device as core
from treadle.compat import settings
from treadle.errors import TargetError
from treadle.runtime.device import Device

SIMULATION_NOTICE = (
    "treadle: tvm.cuda(0) is the simulator. It runs CUDA kernels on the CPU, so their times mean "
    "nothing."
)
_OLD_NAMES = {"gpu": "cuda", "cl": "opencl"}

_is_simulating = settings.inherited().simulate
_has_said_so = _is_simulating


def simulate(wanted: bool) -> None:
    global _is_simulating, _has_said_so
    if wanted and not _has_said_so:
        print(SIMULATION_NOTICE, file=sys.stderr)
    _is_simulating, _has_said_so = wanted, _has_said_so or wanted


def device(dev_type: Any, dev_id: int = 0) -> Device:
    """The device for a name such as "cuda" or "cuda:1", a whole target, or a DLPack device type."""
    if isinstance(dev_type, str):
        if numbered := re.fullmatch(r"(\w+):([0-9]+)", dev_type):
            dev_type, dev_id = numbered[1], int(numbered[2])
        kind = dev_type.strip().partition(" ")[0]
        dev_type = "cuda" if kind.startswith("nvidia/") else _OLD_NAMES.get(kind, dev_type)
    found = core.device(dev_type, dev_id)
    is_simulated = _is_simulating and found.device_type == core.CUDA
    return core.simulator(found.device_id) if is_simulated else found


def cpu(dev_id: int = 0) -> Device:
    return device("cpu", dev_id)


def cuda(dev_id: int = 0) -> Device:
    return device("cuda", dev_id)


def opencl(dev_id: int = 0) -> Device:
    return device("opencl", dev_id)


def enabled(target: Any) -> bool:
    """Whether kernels can be built and run for a target. An unknown one gives False."""
    try:
        return device(target).exist
    except TargetError:
        return False


# Treadle has no target for these, so their `.exist` is false.
ext_dev, hexagon, metal, opengl, rocm, vpi, vulkan, webgpu = (
    functools.partial(device, name)
    for name in ("ext_dev", "hexagon", "metal", "opengl", "rocm", "vpi", "vulkan", "webgpu")
)
