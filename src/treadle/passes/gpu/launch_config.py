"""A kernel's grid and block sizes. Raises LimitError if the block is too large."""

import math
from collections.abc import Iterable

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.errors import LimitError
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import ONE, ZERO, Expr, IntImm, Var
from treadle.ir.kernel import WARP_SIZE
from treadle.ir.memory import BLOCK_AXES, THREAD_AXES, Thread
from treadle.ir.stmt import For, OnDevice
from treadle.ir.walk import outer_variables, statements
from treadle.target.gpu import Gpu


class LaunchConfig:
    """The extent and the index variable of each axis. `facts` hold in every thread."""

    def __init__(self, kernel: OnDevice, host_facts: Facts, gpu: Gpu) -> None:
        self.stage, self.source, self.gpu = kernel.stage, kernel.source, gpu
        self.is_persistent = kernel.is_persistent
        self.host_facts = self.facts = host_facts
        self.host_variables = outer_variables(kernel)
        self._extents = dict(kernel.extents)
        self.indices: dict[Thread, Var] = {}
        given = dict(kernel.indices)
        for axis in (*BLOCK_AXES[::-1], *THREAD_AXES[::-1]):
            if self.extent(axis) is not ONE:
                fresh = Var(str(axis), INDEX, kernel.source)
                self.indices[axis] = given.get(axis, fresh)
                self.facts = self.facts.within(self.indices[axis], self.extent(axis))
        self.blocks = {v: self.extent(axis) for axis, v in self.indices.items() if axis.is_block}
        self.threads = {v: self.extent(a) for a, v in self.indices.items() if not a.is_block}
        self._check_size(kernel)

    def index(self, axis: Thread) -> Expr:
        return self.indices.get(axis, ZERO)

    def extent(self, axis: Thread) -> Expr:
        return self._extents.get(axis, ONE)

    def is_launched(self, axis: Thread) -> bool:
        return axis in self._extents

    def position(self, axes: Iterable[Thread]) -> tuple[Linear, Linear]:
        """This thread's number along `axes`, the first of which runs fastest, and their count."""
        number, count = Linear.of(0), Linear.of(1)
        for axis in axes:
            number += Linear.of(self.index(axis)) * count
            count *= Linear.of(self.extent(axis))
        return number, count

    @property
    def block_shape(self) -> list[int] | None:
        """The threads along x, y and z, if they are constant."""
        extents = [self.extent(axis) for axis in THREAD_AXES]
        shape = [extent.value for extent in extents if isinstance(extent, IntImm)]
        return shape if len(shape) == len(extents) else None

    @property
    def rows_are_whole_warps(self) -> bool:
        """Whether the threads of a warp differ only along x."""
        width = self.extent(Thread.THREAD_X)
        return isinstance(width, IntImm) and width.value % WARP_SIZE == 0

    def _check_size(self, kernel: OnDevice) -> None:
        least = [self.host_facts.least(Linear.of(self.extent(axis))) for axis in THREAD_AXES]
        pairs = zip(THREAD_AXES, least, self.gpu.block_limits, strict=True)
        too_long = [(axis, limit) for axis, count, limit in pairs if count > limit]
        if math.prod(least) <= self.gpu.threads_per_block and not too_long:
            return
        bound = [each for each in statements(kernel) if isinstance(each, For) and each.source]
        longest = [
            max(loops, key=lambda loop: self.host_facts.least(Linear.of(loop.extent)))
            for axis in THREAD_AXES
            if (loops := [loop for loop in bound if loop.thread is axis])
        ]
        causes = ", ".join(
            f"{self.extent(loop.thread)} along {loop.thread} for {loop.var.name} ({loop.source})"
            for loop in longest
            if loop.thread is not None
        )
        limit = f"{self.gpu.threads_per_block:,} threads"
        if math.prod(least) <= self.gpu.threads_per_block:
            limit = f"{too_long[0][1]:,} along {too_long[0][0]}"
        raise LimitError(
            f"the kernel of {self.stage} needs {math.prod(least):,} threads in a block, and the "
            f"limit is {limit}: it has {causes}",
            source=longest[0].source if longest else self.source,
            hint="split the loop, bind its inner piece to the thread axis, and bind its outer "
            "piece to blockIdx or leave it unbound",
        )
