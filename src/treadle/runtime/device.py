"""Devices: where arrays live and kernels run."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from treadle.errors import TargetError, TreadleError
from treadle.forking import safe_lock
from treadle.runtime import cuda_backend, opencl_backend
from treadle.runtime.backend import Backend, Properties, Unavailable
from treadle.runtime.reports import raise_failures
from treadle.target import Target
from treadle.target.cpu import host_processor
from treadle.target.gpu import DEFAULT_ARCH

# DLPack's numbers. The simulator takes the one that is reserved for extensions. Those from 102 on
# are targets that we lack. Each has a number of its own, so a script that loops over them skips it.
_DEVICE_TYPES = {
    "cpu": 1,
    "cuda": 2,
    "opencl": 4,
    "vulkan": 7,
    "metal": 8,
    "vpi": 9,
    "rocm": 10,
    "simulator": 12,
    "webgpu": 15,
    "hexagon": 16,
    "nvptx": 102,
    "opengl": 103,
    "sdaccel": 104,
    "aocl": 105,
    "aocl_sw_emu": 106,
    "ext_dev": 107,
}
_ALIASES = {"llvm": "cpu", "c": "cpu", "stackvm": "cpu"}
_NAMES = {number: name for name, number in _DEVICE_TYPES.items()}
CPU, CUDA, OPENCL, SIMULATOR = (_DEVICE_TYPES[n] for n in ("cpu", "cuda", "opencl", "simulator"))


@dataclass(frozen=True, repr=False)
class Device:
    device_type: int
    device_id: int = 0

    @property
    def exist(self) -> bool:
        """Whether kernels can run on this device."""
        try:
            require(self)
        except TargetError:
            return False
        return True

    def sync(self) -> None:
        """Wait for the device's kernels, and raise a check that has failed in one of them.

        On the CPU a call has finished when it returns.
        """
        if self.device_type != CPU:
            backend = backend_of(self)
            backend.sync()
            raise_failures(backend)

    @property
    def _properties(self) -> Properties:
        if self.device_type == CPU:
            return Properties(host_processor().name, 1, (1, 1, 1), 0, 1, "")
        return backend_of(self).properties

    @property
    def device_name(self) -> str:
        return self._properties.name

    @property
    def max_threads_per_block(self) -> int:
        return self._properties.max_threads_per_block

    @property
    def max_thread_dimensions(self) -> list[int]:
        return list(self._properties.max_thread_dimensions)

    @property
    def max_shared_memory_per_block(self) -> int:
        """In bytes. On CUDA it includes what a kernel must ask for at its launch."""
        return self._properties.max_shared_memory_per_block

    @property
    def warp_size(self) -> int:
        return self._properties.warp_size

    @property
    def compute_version(self) -> str:
        """The compute capability, such as "8.0", or the version of OpenCL."""
        return self._properties.compute_version

    def __repr__(self) -> str:
        kind = _NAMES.get(self.device_type, f"device type {self.device_type}")
        return f"{kind}({self.device_id})"


@functools.cache
def _open_simulator(index: int) -> Backend:
    if index != 0:
        raise Unavailable("there is only one simulator", "use treadle.simulator()")
    from treadle.runtime.simulator import Simulator  # Programs for the CPU need not load it.

    return Simulator()


# Each gives the same object whenever it is asked for the same index.
_OPENERS: dict[int, Callable[[int], Backend]] = {
    CUDA: cuda_backend.open_device,
    OPENCL: opencl_backend.open_device,
    SIMULATOR: _open_simulator,
}
_opening = safe_lock()


def backend_of(device: Device) -> Backend:
    """What runs the kernels of a device other than the CPU."""
    try:
        if device.device_type not in _OPENERS:
            raise Unavailable(
                "Treadle cannot run kernels on it", "use treadle.cpu, cuda, opencl or simulator"
            )
        with _opening:
            return _OPENERS[device.device_type](device.device_id)
    except TreadleError as error:
        hints = [error.hint] if error.hint else []
        if device.device_type == CUDA:
            hints.append("treadle.simulator() runs CUDA modules without a GPU")
        raise TargetError(
            f"the device {device} is not available: {error.message}", hint="; ".join(hints) or None
        ) from None


def require(given: object) -> Device:
    if not isinstance(given, Device):
        raise TargetError(
            f"expected a device, not {given!r}",
            hint="use treadle.cpu(), treadle.cuda(), treadle.opencl() or treadle.simulator()",
        )
    if given.device_type != CPU:
        backend_of(given)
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
        raise TargetError(f"unknown device {dev_type!r}", hint="use cpu, cuda, opencl or simulator")
    try:
        return Device(number, operator.index(dev_id))
    except TypeError:
        raise TargetError(f"the id of a device must be a whole number, not {dev_id!r}") from None


def cpu(dev_id: int = 0) -> Device:
    return device("cpu", dev_id)


def cuda(dev_id: int = 0) -> Device:
    return device("cuda", dev_id)


def opencl(dev_id: int = 0) -> Device:
    """The devices of all platforms are numbered together, GPUs first."""
    return device("opencl", dev_id)


def simulator(dev_id: int = 0) -> Device:
    """A device that runs the kernels of a CUDA module on the CPU, and checks what they do."""
    return device("simulator", dev_id)


def enabled(target: str | Target) -> bool:
    """Whether kernels can be built and run for a target. An unknown one gives False."""
    number = _device_type(target)
    return number is not None and Device(number).exist


def default_arch() -> str:
    """The architecture of the first GPU, such as "sm_90", or a common one if there is no GPU."""
    gpu = cuda(0)
    return f"sm_{gpu.compute_version.replace('.', '')}" if gpu.exist else DEFAULT_ARCH
