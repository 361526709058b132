"""Report each kernel's launch and shared memory, its uncoalesced accesses and bank conflicts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from treadle.analysis.warps import SECTOR_BYTES, Cost, costs
from treadle.explanation.buffers import BufferReporter
from treadle.explanation.owners import Site
from treadle.explanation.reports import KernelReport, Loss, Size, Traffic
from treadle.explanation.study import Study
from treadle.explanation.words import amount, counted, figure, listed
from treadle.ir.expr import ONE
from treadle.ir.kernel import DeviceKernel, Launch
from treadle.ir.memory import BLOCK_AXES, THREAD_AXES, Buffer
from treadle.ir.stmt import For, OnDevice
from treadle.ir.walk import all_expressions, pointers
from treadle.passes.gpu.memory import declared_in_order, is_shared

# A start that is merely misaligned costs less than this, and so does a rare conflict.
_UNCOALESCED, _SPARE_SECTORS, _CONFLICTED = 2.0, 2.0, 1.5
# An access in a tail matters only if it wastes this much of all that is spent on its buffer.
_LEAST_SHARE = 0.1


class KernelReporter:
    def __init__(self, study: Study, buffers: BufferReporter) -> None:
        self._study, self._words, self._buffers = study, study.words, buffers
        self._owner_of = {site.stmt: site.owner for site in study.final_sites}
        self.losses: list[Loss] = []

    def kernels(self) -> list[KernelReport]:
        study, final = self._study, self._study.trace.final
        if final is None:
            return [self._planned(e, e.stmt) for e in study.sites if isinstance(e.stmt, OnDevice)]
        measured: dict[DeviceKernel, list[Cost]] = defaultdict(list)
        for cost in costs(final.body, study.sizes) if study.on_gpu else ():
            measured[cost.kernel].append(cost)
        return [
            self._launched(site, site.stmt.kernel, measured[site.stmt.kernel])
            for site in study.final_sites
            if isinstance(site.stmt, Launch)
        ]

    def _repeats(self, launch: Site) -> Iterator[str]:
        loops = [self._words.loop(e.stmt.var) for e in launch.path() if isinstance(e.stmt, For)]
        slices = {f"{axis}.slice": axis[-1] for axis in BLOCK_AXES}
        if outer := [each for each in loops if each not in slices]:
            yield f"it is launched in each iteration of {listed(outer)}"
        for side in (slices[each] for each in loops if each in slices):
            yield (
                f"a grid that is too long in {side} for one launch goes in slices, and "
                f'"first block {side}" is where a slice starts, 0 for the first'
            )

    def _launched(self, site: Site, kernel: DeviceKernel, measured: list[Cost]) -> KernelReport:
        remarks = (*self._repeats(site), *self._remarks(kernel, measured))
        traffic = tuple(map(self._traffic, measured))
        self._judge(measured, traffic)
        stage, size = self._words.stage(site.owner), self._words.size
        grid, block = tuple(map(size, kernel.grid)), tuple(map(size, kernel.block))
        total, shared = size(kernel.shared_bytes), tuple(map(self._buffers.sized, kernel.shared))
        return KernelReport(kernel.name, stage, grid, block, total, shared, traffic, remarks)

    def _planned(self, site: Site, kernel: OnDevice) -> KernelReport:
        """What lowering had settled before the target refused."""
        extents = dict(kernel.extents)
        grid, block = (
            tuple[Size, ...](self._words.size(extents.get(axis, ONE)) for axis in axes)
            for axes in (BLOCK_AXES, THREAD_AXES)
        )
        shared = [self._buffers.sized(b) for b in declared_in_order(kernel) if is_shared(b)]
        name, stage = f"{self._study.function.name}_kernel", self._words.stage(site.owner)
        return KernelReport(name, stage, grid, block, None, tuple(shared), (), ())

    def _remarks(self, kernel: DeviceKernel, measured: Sequence[Cost]) -> Iterator[str]:
        if not measured and kernel.name.endswith("_unaligned"):
            yield "it replaces the kernel before it when an array or a size is not aligned"
        if kernel.dynamic_offsets is not None:
            yield "its shared memory is dynamic"
        if by_data := [each.access.source.name for each in measured if each.cost is None]:
            yield f"data picks each thread's element of {listed(by_data)}, at a cost not known"
        passed = [each.element.source for each in pointers(all_expressions(kernel.body))]
        if passed := [each for each in passed if each in (*kernel.buffers, *kernel.shared)]:
            yield f"what calls do with {listed(each.name for each in passed)} is not measured"

    def _traffic(self, cost: Cost) -> Traffic:
        buffer = cost.access.source
        assert isinstance(buffer, Buffer)
        return Traffic(
            self._words.stage(self._owner_of[cost.stmt]),
            self._words.name(buffer),
            self._words.text(cost.access),
            cost.writes,
            not buffer.scope.is_device_memory,
            cost.requests,
            cost.cost,
            cost.least,
            cost.is_exact,
        )

    def _judge(self, measured: Sequence[Cost], traffic: Sequence[Traffic]) -> None:
        """Of the copies that passes make of an access, report the one that wastes most."""
        spent: dict[object, float] = defaultdict(float)
        wasted: dict[object, list[tuple[float, float, float, Traffic, int]]] = defaultdict(list)
        for each, cost in zip(traffic, measured, strict=True):
            if each.cost is None or each.least is None:
                continue
            key = each.stage, cost.access.source, each.writes
            spent[key] += each.cost * each.requests
            if is_wasteful(each):
                waste = (each.cost - each.least) * each.requests
                wasted[key].append((waste, each.cost, each.least, each, cost.stride))
        for group, found in wasted.items():
            if sum(each[0] for each in found) >= _LEAST_SHARE * spent[group]:
                self.losses.append(_loss(*max(found, key=lambda each: each[0])[1:]))


def is_wasteful(access: Traffic) -> bool:
    if access.cost is None or access.least is None:
        return False
    if access.is_shared:
        return access.cost >= access.least * _CONFLICTED
    return access.cost >= max(access.least * _UNCOALESCED, access.least + _SPARE_SECTORS)


def _loss(cost: float, least: float, access: Traffic, stride: int) -> Loss:
    spent = f"{counted(cost, 'sector')} of {SECTOR_BYTES} bytes"
    spent = counted(cost, "shared-memory transaction") if access.is_shared else spent
    about = "" if access.is_exact else "about "
    message = (
        f"{'writing' if access.writes else 'reading'} {access.access} takes a warp "
        f"{about}{spent}, where {figure(least)} would do"
    )
    if abs(stride) > 1:
        message += f"; neighbouring threads are {amount(abs(stride), 'element')} apart"
    hint = f"let threadIdx.x pick adjacent elements of {access.buffer}, or "
    if access.is_shared:
        hint += "pad its rows with storage_align"
        return Loss("bank conflict", access.stage, message, hint, cost / least)
    hint += "go through shared memory"
    return Loss("uncoalesced access", access.stage, message, hint, cost / least)
