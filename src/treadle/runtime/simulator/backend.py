"""The simulator as a device."""

import math
from collections.abc import Sequence

import numpy as np

from treadle.codegen.device_code import DeviceCode
from treadle.codegen.simulated.threads import THREAD_SYMBOL, ThreadCode, compile_thread
from treadle.ir.expr import IntImm
from treadle.ir.kernel import WARP_SIZE, DeviceKernel, is_warp_call
from treadle.ir.stmt import Evaluate, For, Stmt, Store, While
from treadle.ir.walk import bodies, expressions, loads, statements
from treadle.runtime.backend import Backend, Launcher, LaunchShape, Memory, Properties
from treadle.runtime.execution_engine import LoadedCode
from treadle.runtime.simulator.launch import SimulatedLaunch, check_addresses
from treadle.runtime.simulator.memory import SimulatedMemory
from treadle.runtime.simulator.reports import FaultReport
from treadle.target import cuda
from treadle.target.cpu import host_processor

# It has the limits of sm_80, but for the most shared memory that any GPU has.
_GPU = cuda("sm_90").gpu
STORES_WORTH_OPTIMISING = 20_000_000
_TYPICAL_EXTENT, _TILE_ELEMENTS_PER_LANE = 100, 8
# LLVM takes far more than linear time to optimise a function with many checks.
_MOST_ACCESSES_OPTIMISED = 200


def _stores_per_thread(body: Stmt) -> int:
    """A rough guess, which only decides how long to spend on compiling."""
    stores: dict[Stmt, int] = {}
    for stmt in reversed(list(statements(body))):
        stores[stmt] = isinstance(stmt, Store | Evaluate) + sum(stores[x] for x in bodies(stmt))
        if isinstance(stmt, Evaluate) and is_warp_call(stmt.value):
            stores[stmt] = _TILE_ELEMENTS_PER_LANE
        elif isinstance(stmt, While):
            stores[stmt] *= _TYPICAL_EXTENT
        elif isinstance(stmt, For):
            stores[stmt] *= (
                stmt.extent.value if isinstance(stmt.extent, IntImm) else _TYPICAL_EXTENT
            )
    return stores[body]


def _access_count(body: Stmt) -> int:
    return sum(isinstance(x, Store) + len(loads(expressions(x))) for x in statements(body))


class _Launcher:
    """Compiles its kernel when it is first launched, and optimises it for a long launch."""

    def __init__(self, kernel: DeviceKernel) -> None:
        self._kernel, self._stores = kernel, _stores_per_thread(kernel.body)
        self._is_small = _access_count(kernel.body) <= _MOST_ACCESSES_OPTIMISED
        self._compiled: dict[bool, tuple[ThreadCode, LoadedCode]] = {}

    def _code_for(self, shape: LaunchShape) -> tuple[ThreadCode, LoadedCode]:
        is_long = self._stores * math.prod(shape.grid + shape.block) >= STORES_WORTH_OPTIMISING
        optimise = is_long and self._is_small
        if optimise not in self._compiled:
            code = compile_thread(self._kernel, host_processor(), optimise)
            loaded = LoadedCode(code.native.object_file, [THREAD_SYMBOL], check_addresses())
            self._compiled[optimise] = code, loaded
        return self._compiled[optimise]

    def __call__(
        self, shape: LaunchShape, memories: Sequence[Memory], scalars: Sequence[np.generic]
    ) -> None:
        if min(*shape.grid, *shape.block) <= 0:
            return
        code, loaded = self._code_for(shape)
        launch = SimulatedLaunch(self._kernel, code, shape, memories, scalars)
        if not launch.run(loaded.address(THREAD_SYMBOL)):
            raise FaultReport(launch).error()


class Simulator(Backend):
    """A launch has ended by the time that it returns, so its faults are raised at the call."""

    target_kind = "cuda"
    properties = Properties(
        name="Treadle simulator",
        max_threads_per_block=_GPU.threads_per_block,
        max_thread_dimensions=_GPU.block_limits,
        max_shared_memory_per_block=_GPU.shared_bytes,
        warp_size=WARP_SIZE,
        compute_version="8.0",
    )

    def allocate(self, size: int) -> Memory:
        return SimulatedMemory(size)

    def load(self, code: DeviceCode) -> Sequence[Launcher]:
        return [_Launcher(kernel) for kernel in code.kernels]

    def sync(self) -> None:
        """There is never anything to wait for."""
