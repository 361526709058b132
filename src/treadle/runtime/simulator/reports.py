"""Turns a simulated launch's fault into an error message, from the frames of the faulty block."""

import math
from collections.abc import Sequence

import numpy as np

from treadle.codegen.simulated import races
from treadle.codegen.simulated.accesses import Access
from treadle.codegen.simulated.layout import Fault, FrameWord, LaunchWord, Stop
from treadle.codegen.simulated.threads import SyncPoint
from treadle.errors import DeviceError
from treadle.ir.calls import Extern, Pointer, Text
from treadle.ir.kernel import (
    TILE_ADDRESS_BYTES,
    TILE_STRIDE_BYTES,
    WARP_SIZE,
    Fragments,
    is_warp_call,
    numbers_in,
)
from treadle.ir.memory import Buffer
from treadle.runtime.simulator.launch import REPORT_IT, SimulatedLaunch, kernel_error

# How many threads, and how many groups of threads, a report spells out.
_MOST_NAMED = 3
_OTHER_ACTIONS = {
    Fault.RACE_WITH_LOAD: "reads it",
    Fault.RACE_WITH_STORE: "writes it",
    Fault.RACE_WITH_ATOMIC: "updates it atomically",
}


def _call_name(call: Extern) -> str:
    return f"{call.name} at {call.source}"


def _sync_point_name(point: SyncPoint) -> str:
    if point.call is not None:
        return point.call.name
    return "barrier" if point.stop is Stop.BARRIER else "shuffle"


def _coordinates(number: int, extents: Sequence[int]) -> str:
    """A block or a thread as (x, y, z), without the last dimensions if their extent is one."""
    rank = max((at + 1 for at, extent in enumerate(extents) if extent > 1), default=1)
    parts = [str(number // math.prod(extents[:at]) % extents[at]) for at in range(rank)]
    return parts[0] if rank == 1 else f"({', '.join(parts)})"


class FaultReport:
    def __init__(self, launch: SimulatedLaunch) -> None:
        self._launch, self._kernel = launch, launch.kernel
        self._block = int(launch.words[LaunchWord.BLOCK])
        # Looking for the other half of a race may run more blocks.
        self._frames = launch.frames[:, : FrameWord.SYNC_POINT + launch.code.position_words].copy()

    def error(self) -> DeviceError:
        (faulty,) = np.nonzero(self._frames[:, FrameWord.VERDICT])
        # Threads ran in order, so the first fault is not a consequence of the others.
        message, hint = self._fault(int(faulty[0])) if len(faulty) else self._divergence()
        return kernel_error(self._kernel, message, hint)

    def _block_name(self, block: int) -> str:
        return f"block {_coordinates(block, self._launch.shape.grid)}"

    def _thread_name(self, thread: int, block: int) -> str:
        return (
            f"thread {_coordinates(thread, self._launch.shape.block)} of {self._block_name(block)}"
        )

    def _shape(self, buffer: Buffer) -> list[int]:
        return [self._launch.value_of(size) for size in buffer.shape]

    def _element(self, buffer: Buffer, offset: int) -> str:
        """An offset as indices. Whatever is out of bounds shows in the first."""
        shape = self._shape(buffer)
        strides = [math.prod(shape[at + 1 :]) for at in range(len(shape))]
        if buffer.strides:
            strides = [self._launch.value_of(stride) for stride in buffer.strides]
        indices = []
        for stride in strides:
            index, offset = divmod(offset, stride) if stride > 0 else (0, offset)
            indices.append(index)
        return f"{buffer.name}[{', '.join(map(str, indices or [offset]))}]"

    def _scope(self, buffer: Buffer) -> str:
        if buffer in self._kernel.buffers:
            return "global"
        return "shared" if buffer in self._kernel.shared else "private"

    def _fault(self, thread: int) -> tuple[str, str]:
        frame, who = self._frames[thread].tolist(), self._thread_name(thread, self._block)
        fault = Fault(frame[FrameWord.VERDICT] & races.FLAGS)
        if fault is Fault.NO_SUCH_LANE:
            lanes = min(WARP_SIZE, len(self._frames) - thread // WARP_SIZE * WARP_SIZE)
            asked = f"{who} shuffles from lane {frame[FrameWord.LANE]}"
            return f"{asked}, which does not exist: its warp has lanes 0 to {lanes - 1}", REPORT_IT
        access = self._launch.code.accesses[frame[FrameWord.ACCESS]]
        offset = frame[FrameWord.OFFSET]
        buffer, verb = access.buffer, "writes" if access.is_store else "reads"
        if access.call is not None:
            if is_warp_call(access.call):
                who = f"warp {thread // WARP_SIZE} of {self._block_name(self._block)}"
            else:
                verb = "updates"
            who += f", in {_call_name(access.call)},"
        if isinstance(buffer, Fragments):
            return self._fragment(f"{who} {verb} fragment {offset} of {buffer.name}", fault, buffer)
        action = f"{who} {verb} {self._element(buffer, offset)} in {self._scope(buffer)} memory"
        if fault is Fault.OUT_OF_BOUNDS:
            return self._out_of_bounds(action, buffer, offset)
        if fault is Fault.MISALIGNED:
            return self._misaligned(action, access, offset, frame)
        if fault is not Fault.UNWRITTEN:
            other = _OTHER_ACTIONS[fault]
            if access.is_store and fault is Fault.RACE_WITH_STORE:
                other = "writes another value to it"
            return self._race(action, thread, frame[FrameWord.VERDICT], other)
        if record := self._store_that_came_late(buffer, offset):
            return self._race(action, thread, record, "writes it")
        return f"{action}, which nothing wrote", self._unwritten_hint(buffer)

    def _fragment(self, action: str, fault: Fault, fragments: Fragments) -> tuple[str, str]:
        if fault is Fault.UNWRITTEN:
            return f"{action}, which nothing filled", "use fill_fragment or load_matrix_sync first"
        return (
            f"{action}, which is out of range: it has {self._launch.count_of(fragments)}",
            f"the index counts whole fragments of {math.prod(fragments.tile)} elements",
        )

    def _out_of_bounds(self, action: str, buffer: Buffer, offset: int) -> tuple[str, str]:
        return (
            f"{action}, which is out of bounds: the shape is {tuple(self._shape(buffer))}, and "
            f"this is offset {offset} of {self._launch.count_of(buffer)}",
            "check the indices in the formula and any that are loaded from an array, or guard the "
            "read with te.if_then_else",
        )

    def _misaligned(
        self, action: str, access: Access, offset: int, frame: list[int]
    ) -> tuple[str, str]:
        size = access.buffer.dtype.bytes
        byte = self._launch.shared_starts.get(access.buffer, 0) + offset * size
        if access.call is not None:
            point = self._launch.code.sync_points[frame[FrameWord.SYNC_POINT] - 1]
            _, _, stride = frame[FrameWord.ITERATIONS + len(point.loops) :][:3]
            return (
                f"{action} as a misaligned tile: it starts at byte {byte}, and its stride is "
                f"{stride * size} bytes",
                f"a tile must start at a multiple of {TILE_ADDRESS_BYTES} bytes, with a stride "
                f"that is a multiple of {TILE_STRIDE_BYTES} and spans a row; {REPORT_IT}",
            )
        return (
            f"{action} as a misaligned vector: it has {access.lanes * size} bytes, and starts at "
            f"byte {byte}",
            f"a vector must start at a multiple of its size; {REPORT_IT}",
        )

    def _store_that_came_late(self, buffer: Buffer, offset: int) -> int:
        """The record of a racing store that happened to run after the load, or zero."""
        launch = self._launch
        if buffer not in launch.records:
            return 0
        records, phase = launch.records[buffer][offset], launch.words[LaunchWord.PHASE_START]
        if records[races.STORES] < phase and buffer in self._kernel.buffers:
            launch.run_later_blocks()
        return int(records[races.STORES]) if records[races.STORES] >= phase else 0

    def _race(self, action: str, thread: int, bits: int, other_action: str) -> tuple[str, str]:
        launch, (phase_start, first, second) = self._launch, races.decode_record(bits)
        starts = launch.block_starts[: launch.words[LaunchWord.BLOCK] + 1]
        block = int(np.searchsorted(starts, phase_start, "right")) - 1
        other = self._thread_name(second if first == thread else first, block)
        message = f"there is a race: {action}, and {other} {other_action}"
        if block == self._block:
            hint = "a barrier must separate a store from every other thread's use of the element"
            return f"{message}, with no barrier between them", hint
        return message, (
            "nothing orders the blocks of a launch, so give each element to one block, or use two "
            "kernels"
        )

    def _unwritten_hint(self, buffer: Buffer) -> str:
        if buffer in self._kernel.buffers:
            return (
                f"if {buffer.name} is an argument, fill it first: treadle.nd.empty leaves it blank"
            )
        return f"check that the indices that read {buffer.name} are inside its shape"

    def _divergence(self) -> tuple[str, str]:
        positions = [tuple(each) for each in self._frames[:, FrameWord.SYNC_POINT :].tolist()]
        sync_points, where = self._launch.code.sync_points, self._block_name(self._block)
        threads, what, whole = range(len(positions)), "barrier", "block"
        for first in threads[::WARP_SIZE]:
            warp = threads[first : first + WARP_SIZE]
            reached = [sync_points[point - 1] for each in warp if (point := positions[each][0])]
            if waits := [point for point in reached if point.stop is not Stop.BARRIER]:
                threads, what, whole = warp, _sync_point_name(waits[0]), "warp"
                where = f"warp {first // WARP_SIZE} of {where}"
                break
        # A call's numeric operands follow the loops' iterations.
        places = [at[: 1 + len(sync_points[at[0] - 1].loops)] if at[0] else at for at in positions]
        if len({places[thread] for thread in threads}) == 1:
            return self._unequal_operands(where, [positions[thread] for thread in threads])
        groups: dict[tuple[int, ...], list[int]] = {}
        for thread in threads:
            groups.setdefault(places[thread], []).append(thread)
        parts = [f"{self._group(group)} {self._position(*at)}" for at, group in groups.items()]
        if len(parts) > _MOST_NAMED:
            parts[_MOST_NAMED:] = ["and so on"]
        return (
            f"only some threads of {where} reach a {what}: {'; '.join(parts)}",
            f"all the threads of a {whole} must reach the same {what} in the same iteration, so "
            "no condition or loop extent around it may differ between them",
        )

    def _unequal_operands(self, warp: str, positions: list[tuple[int, ...]]) -> tuple[str, str]:
        point = self._launch.code.sync_points[positions[0][0] - 1]
        assert point.call is not None
        numbers = np.array(positions)[:, 1 + len(point.loops) :]
        lane, at = np.argwhere(numbers != numbers[0])[0]
        operand = [each for each in point.call.operands if not isinstance(each, Text)][at]
        dtype = numbers_in(point.call)[at].dtype
        first, other = (numbers[each, at : at + 1].view(dtype.numpy)[0] for each in (0, lane))
        what = "the value" if len(point.call.operands) == 2 else "the stride"
        if isinstance(operand, Pointer):
            what = f"the position in {operand.element.source.name}"
        return (
            f"the lanes of {warp} give different operands to {_call_name(point.call)}: {what} is "
            f"{first} in lane 0, and {other} in lane {lane}",
            "the 32 lanes make the call together, so its operands may depend on the warp but not "
            "on the lane",
        )

    def _group(self, threads: list[int]) -> str:
        names = [_coordinates(each, self._launch.shape.block) for each in threads]
        if len(names) == 1:
            return f"thread {names[0]}"
        if threads[-1] - threads[0] == len(threads) - 1:
            return f"threads {names[0]} to {names[-1]}"
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        return f"threads {', '.join(names[:_MOST_NAMED])}{more}"

    def _position(self, number: int, *iterations: int) -> str:
        if number == 0:
            return "finished"
        sync_points = self._launch.code.sync_points
        point = sync_points[number - 1]
        alike = [each.stop is point.stop for each in sync_points]
        loops = ", ".join(
            f"{var.name} = {index}" for var, index in zip(point.loops, iterations, strict=False)
        )
        place = f"stopped at {_sync_point_name(point)} {sum(alike[:number])} of {sum(alike)}"
        if point.call is not None:
            place = f"stopped at {_call_name(point.call)}"
        return f"{place} with {loops}" if loops else place
