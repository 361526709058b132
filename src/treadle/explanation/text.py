"""An explanation as plain text."""

from collections.abc import Iterator, Sequence

from treadle.explanation.findings import Findings
from treadle.explanation.reports import GuardReport, KernelReport, LoopReport, Size, StageReport
from treadle.explanation.words import amount, printable

_LABEL_WIDTH = 10


def launch_shape(kernel: KernelReport) -> str:
    def shape(sizes: Sequence[Size], noun: str) -> str:
        kept = list(sizes)
        while len(kept) > 1 and kept[-1] == 1:
            kept.pop()
        parts = [f"({size})" if " " in str(size) else str(size) for size in kept]
        return f"{' x '.join(parts)} {noun}{'' if kept == [1] else 's'}"

    return f"{shape(kernel.grid, 'block')} of {shape(kernel.block, 'thread')}"


def shared_memory(kernel: KernelReport) -> list[str]:
    total = kernel.shared_bytes
    return ["not laid out" if total is None else amount(total, "byte"), *kernel.shared]


def time_share(share: float) -> str:
    """To the nearest 5%, since it is an estimate."""
    percent = 5 * round(20 * share)
    size = "under 5" if not percent else "over 95" if percent == 100 else f"about {percent}"
    return f"{size}% of the time"


def loop_origin(loop: LoopReport) -> str:
    return loop.origin + (f"; {loop.remark}" if loop.remark else "")


def _field(label: str, lines: Sequence[str]) -> Iterator[str]:
    for position, line in enumerate(filter(None, lines)):
        yield f"  {'' if position else label:{_LABEL_WIDTH}}{line}"


def _loops(loops: Sequence[LoopReport]) -> list[str]:
    rows = [(printable(f"{e.name} < {e.extent}"), e.binding) for e in loops]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        f"{span:{widths[0]}}  {binding:{widths[1]}}  {loop_origin(loop)}"
        for (span, binding), loop in zip(rows, loops, strict=True)
    ]


def _guard(guard: GuardReport) -> str:
    return f"{guard.condition}: {guard.reason}" + (f" ({guard.fate})" if guard.fate else "")


def _stage(stage: StageReport) -> Iterator[str]:
    yield f"Stage {stage.name} ({stage.source})"
    yield from _field("formula", [stage.formula])
    yield from _field("computed", [stage.place, stage.work])
    yield from _field("region", [stage.region])
    yield from _field("because", stage.causes)
    yield from _field("buffer", stage.buffers)
    yield from _field("loops", _loops(stage.loops))
    yield from _field("element", [stage.element])
    yield from _field("guards", list(map(_guard, stage.guards)))
    yield from _field("barriers", stage.barriers)


def _kernel(kernel: KernelReport) -> Iterator[str]:
    yield f"Kernel {kernel.name}, for {kernel.stage}"
    yield from _field("launch", [launch_shape(kernel)])
    yield from _field("shared", shared_memory(kernel))
    yield from _field("remark", kernel.remarks)


def render(findings: Findings) -> str:
    study = findings.study
    lines = [f"{study.listing.signature} for {study.target}", *findings.caveats]
    for stage in findings.stages.values():
        lines += ["", *_stage(stage)]
    for kernel in findings.kernels:
        lines += ["", *_kernel(kernel)]
    lines += ["", "Why it has this schedule"] * bool(findings.choices)
    for stage in findings.choices:
        lines += [f"  {stage.name}", *(f"    {reason}" for reason in stage.reasons)]
    lines += ["", "Safety", *(e for pair in findings.proof.items() for e in _field(*pair))]
    lines += ["", "Lost speed" if findings.losses else f"Lost speed: {findings.no_losses}"]
    for loss in findings.losses:
        cost = f" ({time_share(loss.share)})" if loss.share else ""
        lines += [f"  {loss.kind} in {loss.stage}{cost}: {loss.message}", f"    hint: {loss.hint}"]
        lines += [f"      {line}" for line in loss.code]
    return "\n".join(map(printable, lines))
