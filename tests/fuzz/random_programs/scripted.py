"""Schedule calls as lines of a script, for recipes that need no model of their loops."""

import itertools

from .draft import Dice


class ScriptedPlan(Dice):
    """Loops and stages are known by their names in the script."""

    def __init__(self, rng, program, script, on_gpu):
        super().__init__(rng)
        self.program, self.script, self.on_gpu = program, script, on_gpu
        self.doubts, self.factors = [], {}
        self._serials = itertools.count()

    def limits_at_risk(self):
        return ["shared memory"] if self.on_gpu else []

    def fresh(self, stem):
        return f"{stem}_{next(self._serials)}"

    def axes_of(self, stage, count, kind="axis"):
        names = [self.fresh("r" if kind == "reduce_axis" else "a") for _ in range(count)]
        if names:
            self.script.run(f"[{', '.join(names)}] = s[{stage}].op.{kind}")
        return names

    def split(self, stage, loop, count, keyword="factor"):
        outer, inner = self.fresh("outer"), self.fresh("inner")
        self.script.run(f"{outer}, {inner} = s[{stage}].split({loop}, {keyword}={count})")
        return outer, inner

    def fuse(self, stage, loops):
        fused = self.fresh("fused")
        self.script.run(f"{fused} = s[{stage}].fuse({', '.join(loops)})")
        return fused

    def reorder(self, stage, loops):
        if len(loops) > 1:
            self.script.run(f"s[{stage}].reorder({', '.join(loops)})")

    def bind(self, stage, loop, thread):
        self.script.run(f's[{stage}].bind({loop}, te.thread_axis("{thread}"))')

    def spread(self, stage, loops):
        """Perhaps share out the outermost `loops`. Gives the loops that they became."""
        if len(loops) > 1 and self.chance(0.4):
            loops = [self.fuse(stage, loops)]
        loops = loops or [self.fuse(stage, [])]
        if not self.on_gpu:
            if self.chance(0.25):
                self.script.run(f"s[{stage}].parallel({loops[0]})")
            return loops
        *outer, last = loops
        if self.chance(0.75):
            blocks, last = self.split(stage, last, self.one_of(2, 3, 4, 8, 32))
            self.bind(stage, last, "threadIdx.x")
            outer.append(blocks)
            loops = [*outer, last]
        for loop, name in zip(outer or loops, "xyz", strict=False):
            self.bind(stage, loop, f"blockIdx.{name}")
        return loops

    def spread_whole(self, stage, rank):
        self.spread(stage, self.axes_of(stage, rank))
