"""Devices: where arrays live and kernels run."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.errors import TargetError
from treadle.target import Target

# DLPack's numbers.
_DEVICE_TYPES = {"cpu": 1, "cuda": 2, "opencl": 4, "vulkan": 7, "metal": 8, "rocm": 10}
_ALIASES = {"llvm": "cpu", "nvptx": "cuda"}
_NAMES = {number: name for name, number in _DEVICE_TYPES.items()}
CPU = _DEVICE_TYPES["cpu"]


@dataclass(frozen=True, repr=False)
class Device:
    device_type: int
    device_id: int = 0

    @property
    def exist(self) -> bool:
        """Whether kernels can run on this device."""
        return self.device_type == CPU

    def sync(self) -> None:
        """Wait for the device's kernels. On the CPU a call has finished when it returns."""
        require(self)

    def __repr__(self) -> str:
        return (
            f"{_NAMES.get(self.device_type, f'device type {self.device_type}')}({self.device_id})"
        )


def require(given: object) -> Device:
    if not isinstance(given, Device):
        raise TargetError(f"expected a device, not {given!r}", hint="use treadle.cpu()")
    if not given.exist:
        raise TargetError(f"the device {given} is not available", hint="use treadle.cpu()")
    return given


def _device_type(name: str | Target) -> int | None:
    kind = str(name).strip().partition(" ")[0]
    return _DEVICE_TYPES.get(_ALIASES.get(kind, kind))


def device(dev_type: str | int | Target | Device, dev_id: int = 0) -> Device:
    """The device for a name such as "cpu", a whole target, or a DLPack device type."""
    if isinstance(dev_type, Device):
        return dev_type
    number = dev_type if isinstance(dev_type, int) else _device_type(dev_type)
    if number is None or number not in _NAMES:
        raise TargetError(
            f"unknown device {dev_type!r}", hint=f"use one of {', '.join(_DEVICE_TYPES)}"
        )
    return Device(number, dev_id)


def cpu(dev_id: int = 0) -> Device:
    return device("cpu", dev_id)


def cuda(dev_id: int = 0) -> Device:
    return device("cuda", dev_id)


def opencl(dev_id: int = 0) -> Device:
    return device("opencl", dev_id)


def enabled(target: str | Target) -> bool:
    """Whether kernels can be built and run for a target. An unknown one gives False."""
    return _device_type(target) == CPU
