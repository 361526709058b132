"""One scan under a random schedule."""

import random

from .cases import Outcome, check_on_cpu, recording
from .gpu_cases import PRELUDE, check_on_gpu, gpu_flags
from .language import loaded_tensors
from .scans import draw_scan
from .scripted import ScriptedPlan


def run_scan_case(seed, log=None):
    with recording(seed, log, ["--scan"]) as script:
        rng = random.Random(seed)
        return Outcome(check_on_cpu(rng, script, *_scheduled(rng, script, False)), script.text)


def run_gpu_scan_case(seed, log=None, *, opencl=False, nvrtc=False):
    with recording(seed, log, ["--scan", *gpu_flags(opencl, nvrtc)]) as script:
        script.run(PRELUDE)
        case = _scheduled(random.Random(seed), script, True)
        return Outcome(check_on_gpu(script, *case, opencl, nvrtc), script.text)


def _scheduled(rng, script, on_gpu):
    scan = draw_scan(rng)
    script.run("import treadle\nfrom treadle import te, tir\n")
    for statement in scan.statements():
        script.run(statement)
    plan, arguments = ScanPlan(rng, scan, script, on_gpu), scan.program.arguments
    plan.write()
    script.run(f"args = [{', '.join(argument.name for argument in arguments)}]")
    return plan, arguments, scan.program.calls


class ScanPlan(ScriptedPlan):
    def __init__(self, rng, scan, script, on_gpu):
        super().__init__(rng, scan.program, script, on_gpu)
        self._scan, self._attach_points = scan, {}
        self._is_one_kernel = on_gpu and self.chance(0.55)
        # Blocks cannot wait for each other, so only independent columns may go to several.
        self._blocks = self.one_of(1, 2, 3) if not scan.mixes_columns or self.chance(0.1) else 1
        self._threads = self.one_of(2, 4, 8, 32)

    def write(self):
        scan, run = self._scan, self.script.run
        result = scan.results[0].name
        if self._is_one_kernel:
            run(f'block = te.thread_axis((0, {self._blocks}), "blockIdx.x")')
            run(f'thread = te.thread_axis((0, {self._threads}), "threadIdx.x")')
            run(f"s[{result}].env_threads([block, thread])")
            if self._blocks > 1:
                self.doubts.append("a block reads another's columns, or cannot be shown not to")
        elif self.chance(0.2):
            self.split(result, f"{result}.op.scan_axis", self.one_of(2, 3, 4))
        for stage in reversed([*scan.inits, *scan.cell]):
            if stage in scan.inits or stage in scan.updates or not self._hides(stage):
                self._share_out(stage)
        if scan.reader:
            self._place_reader(result)

    def _place_reader(self, result):
        loops = self.axes_of("reader", len(self._scan.reader.axes))
        is_private = set(self._scan.results).isdisjoint(self.program.arguments)
        if not self.on_gpu and is_private and self.chance(0.5):
            attach_point, _ = self.split("reader", self.one_of(*loops), self.one_of(2, 3, 4))
            self.script.run(f"s[{result}].compute_at(s[reader], {attach_point})")
        else:
            self.spread("reader", loops)

    def _hides(self, stage):
        """Perhaps inline a stage of the cell, or attach it to its only reader."""
        readers = [x for x in self._scan.cell if stage.tensors[0] in loaded_tensors(*x.body)]
        if not stage.reduction and self.chance(0.25):
            self.script.run(f"s[{stage.name}].compute_inline()")
            return True
        attach_points = self._attach_points.get(readers[0].name) if len(readers) == 1 else None
        is_sized = not self.on_gpu or not self.program.variables or not self._scan.mixes_columns
        if not attach_points or not is_sized or self.chance(0.4):
            return False
        self.script.run(
            f"s[{stage.name}].compute_at(s[{readers[0].name}], {self.one_of(*attach_points)})"
        )
        return True

    def _share_out(self, stage):
        name = stage.name
        time, *columns = self.axes_of(name, len(stage.axes))
        if self.on_gpu:
            in_kernel = self._in_the_kernel if self._is_one_kernel else self.spread
            self._attach_points[name] = in_kernel(name, columns)[-1:]
        elif columns and self.chance(0.6):
            outer, inner = self.split(name, columns.pop(), self.one_of(2, 3, 4, 8))
            if self.chance(0.5):
                self.script.run(f"s[{name}].vectorize({inner})")
            self._attach_points[name] = [time, *self.spread(name, [*columns, outer])]
        else:
            self._attach_points[name] = [time, *columns]

    def _in_the_kernel(self, name, columns):
        loop = columns[0] if len(columns) == 1 else self.fuse(name, columns)
        blocks, rest = self.split(name, loop, self._blocks, "nparts")
        if self.chance(0.5):
            threads, _ = self.split(name, rest, self._threads, "nparts")
        else:
            _, threads = self.split(name, rest, self._threads)
        self.script.run(f"s[{name}].bind({blocks}, block)\ns[{name}].bind({threads}, thread)")
        return [threads]
