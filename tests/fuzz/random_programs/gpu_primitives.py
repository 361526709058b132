"""The primitives whose legality depends on GPU kernels, as script lines and model changes."""

import math
from contextlib import contextmanager
from dataclasses import dataclass

from .kernels import (
    MOST_THREADS,
    MOST_THREADS_ALONG_Z,
    GpuPipeline,
    is_kernel,
    is_launchable,
    scope_of,
)
from .language import Const
from .nests import THREADS, VIRTUAL, Order, iterations
from .primitives import Scheduler, Skipped

# Stages of up to this many elements in all fit a block's shared memory, at 8 bytes each, twice.
SAFE_SHARED_ELEMENTS = 4000
MOST_PADDED_ITERATIONS = 100_000


@dataclass(frozen=True)
class ThreadAxis:
    name: str
    tag: str


@contextmanager
def supposing(model, **changes):
    before = {name: getattr(model, name) for name in changes}
    vars(model).update(changes)
    try:
        yield
    finally:
        vars(model).update(before)


class GpuScheduler(Scheduler):
    pipeline_type = GpuPipeline

    def __init__(self, rng, program, script):
        super().__init__(rng, program, script)
        # Most blocks are small, because the simulator pays for every thread at every barrier.
        self.most_threads = self.weighted({32: 2, 64: 4, 128: 4, 256: 2, MOST_THREADS: 1})
        self.placed = set()  # The stages that have been given their place.
        self._reuse_share = self.one_of(0, 0.5, 1)
        self._range_share = self.one_of(0, 0, 0.5, 1)
        self._axis_of = {}  # The thread axis of each bound loop.

    def doubt_about(self, model, **changes):
        """A doubt that these changes to a stage or a loop would add."""
        before = self.pipeline.doubts()
        with supposing(model, **changes):
            return next((doubt for doubt in self.pipeline.doubts() if doubt not in before), None)

    def room_along(self, nest, tag):
        """The most threads that `nest` can bind to `tag`."""
        block = self.pipeline.block(nest)
        room = self.most_threads // math.prod(n for other, n in block.items() if other != tag)
        return max(block[tag], min(room, MOST_THREADS_ALONG_Z) if tag == THREADS[2] else room)

    def bind(self, nest, leaf, tag):
        if leaf.annotation:
            raise Skipped
        if tag in THREADS and leaf.extent > self.room_along(nest, tag):
            raise Skipped
        if tag in THREADS and leaf.reduces and nest.order is Order.MOVES_TIES:
            raise Skipped
        with supposing(leaf, annotation=tag):
            if tag == VIRTUAL and not all(map(self.pipeline.is_affordable, self.pipeline.computed)):
                raise Skipped
        doubt, axis = self.doubt_about(leaf, annotation=tag), self._thread_axis(nest, leaf, tag)
        self._call(f"s[{nest.name}].bind({leaf.name}, {axis.name})", doubt)
        leaf.annotation, self._axis_of[leaf] = tag, axis

    def set_store_predicate(self, nest, tag, thread):
        """Only the threads numbered `thread` along `tag` store."""
        known = [axis for axis in self._axis_of.values() if axis.tag == tag]
        axis = known[-1] if known else self._new_thread_axis(tag)
        self._call(f"s[{nest.name}].set_store_predicate({axis.name}.var.equal({thread}))")

    def double_buffer(self, nest):
        self._call(f"s[{nest.name}].double_buffer()")

    def own_up(self):
        """Note the doubts about the finished schedule that no single primitive raised."""
        pipeline = self.pipeline
        found = pipeline.doubts()
        for nest in pipeline.computed:
            if is_kernel(nest) and not is_launchable(nest):
                found.append(f"{nest.name} has no binding")
            if nest.host and (
                doubt := pipeline.attachment_doubt(nest, nest.host, nest.attach_point)
            ):
                found.append(doubt)
        for doubt in found:
            if doubt not in self.doubts:
                self.script.write(f"# doubtful: {doubt}")
                self.doubts.append(doubt)

    def limits_at_risk(self):
        """Words for the limits that we cannot be sure to keep, as we do not infer regions."""
        stages, nests = self.program.stages, self.pipeline.computed
        sizes = [size for x in stages for size in x.declared_shape]
        sizes += [size for tensor in self.program.inputs for size in tensor.shape]
        # A region of a tensor of symbolic size can be larger than the tensor turns out to be.
        is_symbolic = bool(self.factors) or not all(isinstance(size, Const) for size in sizes)
        limits = []
        loose = [x for x in self._axis_of if x.annotation in THREADS and not x.is_fixed]
        if any(is_symbolic or leaf.is_ragged for leaf in loose):
            limits.append("threads")
        elements = sum(
            iterations(nest.axes) * len(nest.tensors) * self._copies_in_a_block(nest)
            for nest in nests
        )
        if elements > SAFE_SHARED_ELEMENTS or (elements and is_symbolic):
            limits.append("shared memory")
        return limits

    def _pieces(self, nest, leaf, given, *, by_factor):
        pieces = super()._pieces(nest, leaf, given, by_factor=by_factor)
        growth = iterations(pieces) / iterations([leaf])
        if growth > 2 and growth * iterations(nest.leaves) > MOST_PADDED_ITERATIONS:
            raise Skipped
        return pieces

    def _copies_in_a_block(self, nest):
        """Warp memory may fall back on shared memory, with a copy for each row of threads."""
        if not nest.host or is_kernel(nest):
            return 0
        _, *others = self.pipeline.block(nest).values()
        return {"shared": 1, "warp": math.prod(others)}.get(scope_of(nest), 0)

    def _thread_axis(self, nest, leaf, tag):
        own = [self._axis_of.get(other) for other in nest.leaves]
        known = [x for x in self._axis_of.values() if x.tag == tag and x not in own]
        if known and self.chance(self._reuse_share):
            return known[-1]
        is_declared = leaf.is_fixed and self.chance(self._range_share)
        return self._new_thread_axis(tag, leaf.extent if is_declared else None)

    def _new_thread_axis(self, tag, extent=None):
        axis = ThreadAxis(self._fresh("vt" if tag == VIRTUAL else tag[0] + tag[-1]), tag)
        declared = f"(0, {extent}), " if extent else ""
        self.script.run(f'{axis.name} = te.thread_axis({declared}"{tag}")')
        return axis
