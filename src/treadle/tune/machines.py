"""The name of the processor or GPU that a time was taken on. Times compare only within a name."""

import contextlib
import functools
import os
import platform
import re
from pathlib import Path

from treadle.runtime.device import CPU, Device
from treadle.runtime.thread_pool import usable_cpus
from treadle.target.cpu import host_processor


@functools.cache
def _processor() -> str:
    brand = platform.machine()
    with contextlib.suppress(OSError):
        text = Path("/proc/cpuinfo").read_text(errors="replace")
        if found := re.search(r"(?m)^model name\s*:(.+)$", text):
            brand = " ".join(found[1].split())
    # A virtual machine may give several generations one brand.
    return f"{brand} ({host_processor().name})"


def machine_of(device: Device) -> str:
    """Such as "AMD EPYC (znver3), 2 threads" or "NVIDIA H100 PCIe"."""
    if device.device_type != CPU:
        return device.device_name
    asked = os.environ.get("TREADLE_NUM_THREADS") or os.environ.get("TVM_NUM_THREADS") or ""
    threads = int(asked) if asked.strip().isdecimal() else usable_cpus()
    return f"{_processor()}, {threads} thread{'s' * (threads != 1)}"


def model_of(machine: str) -> str:
    return re.sub(r", \d+ threads?$", "", machine)
