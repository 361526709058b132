"""Our own model of how stages make up GPU kernels, and of what is certainly legal in them."""

import math

from .nests import BLOCKS, THREADS, VIRTUAL, Order, Pipeline, iterations

MOST_THREADS = 1024
MOST_THREADS_ALONG_Z = 64
MOST_LAUNCHES = 200  # This one only keeps runs quick.


def attach_points_around(nest):
    """Each stage that `nest` runs inside and the loop at which it does, outermost first."""
    return [*attach_points_around(nest.host), (nest.host, nest.attach_point)] if nest.host else []


def loops_around(nest):
    return [
        leaf
        for host, attach_point in attach_points_around(nest)
        for leaf in host.leaves_down_to(attach_point)
    ]


def tags_of(leaves):
    return [leaf.annotation for leaf in leaves if leaf.is_bound]


def scope_of(nest):
    """The scope that was set, without its suffix, or else the default."""
    if nest.scope:
        return nest.scope.partition(".")[0]
    if not (tags := tags_of(loops_around(nest))):
        return "global"
    return "shared" if set(tags) <= set(BLOCKS) else "local"


def spanned_threads(nest):
    """The axes of a block along which all threads see one copy of the stage."""
    return {"local": (), "warp": THREADS[:1]}.get(scope_of(nest), THREADS)


def is_kernel(nest):
    """Whether the stage is launched, and does not run inside another's launch."""
    if not nest.host:
        return not nest.is_inlined
    return scope_of(nest) == "global" and set(tags_of(loops_around(nest))) <= {VIRTUAL}


def kernel_of(nest):
    return kernel_of(nest.host) if nest.host and not is_kernel(nest) else nest


def is_launchable(nest):
    return any(tag in BLOCKS + THREADS for tag in tags_of(nest.leaves))


def reducing_threads(nest):
    return [tag for tag in tags_of(nest.reduce_leaves) if tag in THREADS]


def is_loaded(nest, leaf):
    return nest.loads_bounds and leaf.is_ragged


class GpuPipeline(Pipeline):
    # The simulator checks every access, so it gets less to do than the CPU.
    MOST_RECOMPUTED_ITERATIONS = 100_000_000

    def is_affordable(self, nest):
        launches = iterations(loops_around(kernel_of(nest)))
        return launches <= MOST_LAUNCHES and super().is_affordable(nest)

    def thread_loops(self, nest):
        """The loops bound to threads in the kernel that `nest` belongs to."""
        members = [other for other in self.computed if kernel_of(other) is kernel_of(nest)]
        return [leaf for other in members for leaf in other.leaves if leaf.annotation in THREADS]

    def block(self, nest):
        """The threads along each axis of that kernel, estimated from above."""
        loops = self.thread_loops(nest)
        return {
            tag: max([1, *(leaf.extent for leaf in loops if leaf.annotation == tag)])
            for tag in THREADS
        }

    def doubts(self):
        """All but a missing binding, which every kernel has until its loops are scheduled."""
        stored = [nest for nest in self.computed if not nest.is_inlined]
        kinds = (_binding_doubts, self._kernel_doubts, self._thread_doubts)
        found = [doubt for nest in stored for doubts_of in kinds for doubt in doubts_of(nest)]
        return found + [
            f"the argument {nest.name} is attached or inlined"
            for nest in self.computed
            if nest.is_argument and (nest.host or nest.is_inlined)
        ]

    def _kernel_doubts(self, nest):
        if not is_kernel(nest):
            return
        if scope_of(nest) != "global":
            yield f"{nest.name} is at the root, but not in global memory"
        for host, attach_point in attach_points_around(nest):
            outside = host.leaves_down_to(attach_point)
            if any(is_loaded(host, leaf) for leaf in outside):
                yield f"{nest.name} is launched in a loop whose extent is read from memory"
            if reducing_threads(host) and any(leaf.reduces for leaf in outside):
                yield f"{nest.name} is launched inside a reduction across threads"
            if any(
                x.attach_point in outside and scope_of(x) != "global" for x in self.guests(host)
            ):
                yield f"a stage that is not in global memory would outlive a launch of {nest.name}"

    def _thread_doubts(self, nest):
        if is_kernel(nest):
            block = self.block(nest)
            if math.prod(block.values()) > MOST_THREADS or block[THREADS[2]] > MOST_THREADS_ALONG_Z:
                yield f"{nest.name} has too many threads"
        together = reducing_threads(nest) or (THREADS[:1] if scope_of(nest) == "warp" else ())
        is_in_ragged_loop = any(leaf.is_ragged for leaf in loops_around(nest))
        if together and is_in_ragged_loop and {*tags_of(self.thread_loops(nest))} - {*together}:
            yield f"the threads of {nest.name} meet in a loop whose length differs among others"


def _binding_doubts(nest):
    tags = [tag for tag in tags_of(nest.leaves) if tag in BLOCKS + THREADS]
    if len(set(tags)) < len(tags):
        yield f"one thread axis is on two loops of {nest.name}"
    if any(tag in BLOCKS for tag in tags_of(nest.reduce_leaves)):
        yield f"{nest.name} reduces across blocks"
    if any(leaf.is_bound and is_loaded(nest, leaf) for leaf in nest.leaves):
        yield f"the extent of a bound loop of {nest.name} is read from memory"
    if reducing_threads(nest) and nest.has_mixed_leaf:
        yield f"{nest.name} reduces across threads, and fuses a spatial axis with a reduction axis"
    if reducing_threads(nest) and nest.order is Order.MATTERS:
        yield f"the reducer of {nest.name} does not commute, and runs across threads"
