"""A schedule that makes the tiles of a `Tiling`, and tensorizes them."""

from .language import Const, Load, loaded_tensors, walk
from .scripted import ScriptedPlan
from .tiles import keeps_order


class TilePlan(ScriptedPlan):
    """`copied` are the operands that it reads through a cache."""

    def __init__(self, rng, program, script, on_gpu, tiling):
        super().__init__(rng, program, script, on_gpu)
        self._tiling, self._own = tiling, tiling.stage
        self._scope = "local" if on_gpu else self.one_of("local", "global")
        self._name, self._extra_axes, self._is_attached = self._own.tensors[0].name, 0, False
        self._unscheduled = {x.tensors[0].name: len(x.axes) for x in program.stages}
        self.copied = set()

    def write(self, may_cache):
        getattr(self, f"_place_{self._tiling.placement}")()
        copies = self._cache_reads() if may_cache else []
        self._unscheduled.pop(self._name, None)
        attach_points, first = self._cut()
        for name in [*copies, *self._private_producers()]:
            if attach_points and self.chance(0.85):
                self.script.run(
                    f"s[{name}].compute_at(s[{self._name}], {self.one_of(*attach_points)})"
                )
                del self._unscheduled[name]
            elif name in copies:
                self.script.run(f's[{name}].set_scope("global")')
        for name, rank in self._unscheduled.items() if self.on_gpu else ():
            self.spread_whole(name, rank)
        tail = ', tail="pad"' if self._tiling.pads else self.one_of("", ', tail="loops"')
        self.script.run(f"s[{self._name}].tensorize({first}, intrinsic{tail})")

    def _place_root(self):
        pass

    def _place_attached(self):
        self._attach_to(self.program.stages[-1].tensors[0].name)

    def _place_cache_write(self):
        host, names = self._name, ", ".join(tensor.name for tensor in self._own.tensors)
        self._name = "cache"
        self.script.run(f'cache, *_ = s.cache_write([{names}], "{self._scope}")')
        self._attach_to(host)

    def _place_rfactor(self):
        (side,) = [side for side in self._tiling.sides.values() if side.reduces]
        (steps,) = self.axes_of(self._name, 1, "reduce_axis")
        blocks, _ = self.split(self._name, steps, side.block)
        first = "[0]" if len(self._own.tensors) > 1 else ""
        self.script.run(f"partial = s.rfactor({self._name}, {blocks}){first}")
        self._name, self._extra_axes = "partial", 1

    def _attach_to(self, host):
        outer, inner = [], []
        for axis, loop in zip(self._own.axes, self.axes_of(host, len(self._own.axes)), strict=True):
            if side := self._tiling.sides.get(axis.var):
                blocks, within = self.split(host, loop, side.block)
                inner.append(within)
            outer.append(blocks if side else loop)
        self.reorder(host, [*outer, *inner])
        attach_point = self.spread(host, outer)[-1]
        self.script.run(f"s[{self._name}].compute_at(s[{host}], {attach_point})")
        self._is_attached = True
        del self._unscheduled[host]

    def _operands(self):
        """Those that only the terms read. A table kept as one entry would fit no pattern."""
        loads = [node for node in walk(*self._own.body) if isinstance(node, Load)]
        others = loaded_tensors(*self._own.prelude, *(i for x in loads for i in x.indices))
        tables = [x.tensor for x in loads if None in map(self._tiling.affine, x.indices)]
        is_unit = not all(side.is_long for side in self._tiling.sides.values())
        others += [table for table in tables if is_unit or Const(1) in table.shape]
        return [tensor for tensor in dict.fromkeys(x.tensor for x in loads) if tensor not in others]

    def _cache_reads(self):
        copies = []
        for tensor in self._operands() if self.chance(0.35) else ():
            is_small = all(isinstance(size, Const) for size in tensor.shape)
            if self.chance(0.7) and (is_small or not self.on_gpu):
                name = f"{tensor.name}_copy"
                scope = "shared" if self.on_gpu and self.chance(0.4) else self._scope
                self.script.run(f'{name} = s.cache_read({tensor.name}, "{scope}", [{self._name}])')
                self._unscheduled[name] = len(tensor.shape)
                self.copied.add(tensor)
                copies.append(name)
        return copies

    def _private_producers(self):
        stages = [stage for stage in self.program.stages if stage is not self._own]
        shared = loaded_tensors(*(expr for stage in stages for expr in stage.expressions))
        private = set(self._operands()) - {*shared, *self.program.arguments, *self.copied}
        return [
            stage.tensors[0].name
            for stage in stages
            if set(stage.tensors) <= private
            and (not self.on_gpu or all(isinstance(x, Const) for x in stage.declared_shape))
        ]

    def _cut(self):
        """Put the tile innermost. Gives the loops to attach at, and the first of the tile."""
        name, own = self._name, self._own
        spatial = self.axes_of(name, self._extra_axes + len(own.axes))
        steps = self.axes_of(name, len(own.reduce_axes), "reduce_axis")
        outer, outer_steps, inner = spatial[: self._extra_axes], [], []
        loops = [*spatial[self._extra_axes :], *steps]
        for axis, loop in zip([*own.axes, *own.reduce_axes], loops, strict=True):
            outside = outer_steps if loop in steps else outer
            if side := self._tiling.sides.get(axis.var):
                tiles, within = self._cut_side(side, loop)
                outside += tiles
                inner.append(self._pieces(side, within))
            else:
                outside.append(loop)
        inner = [loop for pieces in self.shuffled(inner) for loop in pieces]
        if not keeps_order(own) and self.chance(0.3):
            inner = self.shuffled(inner)
        outer = self.shuffled(outer) if self.chance(0.3) else outer
        is_ragged = any(axis.var in walk(*own.prelude) for axis in own.axes)
        seam = len(outer) if is_ragged or self.chance(0.7) else self.rng.randint(0, len(outer))
        self.reorder(name, [*outer[:seam], *outer_steps, *outer[seam:], *inner])
        front = outer[:seam] if self._is_attached else self.spread(name, outer[:seam])
        attach_points = front[-1:] if self.on_gpu else front
        return [*attach_points, *outer_steps, *outer[seam:]], inner[0]

    def _cut_side(self, side, loop):
        """The loop over tiles, if there is one, and the loop within a tile."""
        is_cut_already = side.block == side.length and not side.reduces
        if side.length is None or (is_cut_already and self.chance(0.6)):
            return [], loop
        tiles, within = self.split(self._name, loop, side.length)
        return [tiles], within

    def _pieces(self, side, loop):
        factors = [n for n in (2, 3, 4) if side.length and side.length % n == 0]
        if factors and isinstance(side.extent, Const) and self.chance(0.15):
            return self.split(self._name, loop, self.one_of(*factors))
        return [loop]
