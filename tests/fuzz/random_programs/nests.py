"""Our own model of a schedule's loops, and of what is certainly legal in it.

A *doubt* is a reason why Treadle may refuse something. Where there is none, it must not.
"""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

# These keep builds and runs quick. They are far below Treadle's own limits.
MOST_COPIES = 64
MOST_INLINED_LOADS = 48
MOST_ITERATIONS = 1_000_000

BLOCKS = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREADS = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
VIRTUAL = "vthread"


class Order(Enum):
    """What reordering a reduction's terms does."""

    FREE = auto()
    MOVES_TIES = auto()  # Treadle allows it, but the answer may change, so we never ask.
    MATTERS = auto()  # Treadle refuses it, unless the answer stays the same.


@dataclass(eq=False)
class Leaf:
    """A loop. `name` is its variable in the script."""

    name: str
    extent: int  # An estimate from above, used only to keep costs down.
    is_spatial: bool = True
    reduces: bool = False  # A fused loop can be both.
    roots: frozenset = frozenset()  # The declared axes that it is made from.
    needs: frozenset = frozenset()  # The declared axes that its bounds depend on.
    is_ragged: bool = False  # Whether its extent varies with those axes.
    is_fixed: bool = False  # Whether `extent` is exact, wherever the stage is attached.
    annotation: str | None = None  # For a bound loop, the tag of its thread axis.

    @property
    def is_bound(self):
        return self.annotation in (*BLOCKS, *THREADS, VIRTUAL)

    @property
    def copies(self):
        """About how many times the loop's body is emitted."""
        vectors = min(math.ceil(self.extent / 16), 4)
        copies = {"unroll": self.extent, VIRTUAL: self.extent, "vectorize": vectors}
        return max(1, copies.get(self.annotation, 1))


@dataclass(eq=False)
class Nest:
    """A stage. `tensors` are the script's variables for its outputs."""

    tensors: list[str]
    is_input: bool = False
    is_argument: bool = False
    is_reduction: bool = False
    order: Order = Order.FREE
    loads: int = 1
    prelude_reads: list["Nest"] = field(default_factory=list)  # Read by its bounds or `init`.
    loads_bounds: bool = False  # Whether its ragged loops read their extents from memory.
    owner: "Nest | None" = None  # The stage it was taken out of, by cache_write or rfactor.
    axes: list[Leaf] = field(default_factory=list)
    reduce_axes: list[Leaf] = field(default_factory=list)
    leaves: list[Leaf] = field(default_factory=list)
    scope: str | None = None
    is_inlined: bool = False
    host: "Nest | None" = None
    attach_point: Leaf | None = None
    attach_point_was_split: bool = False

    @property
    def name(self):
        return self.tensors[0]

    @property
    def spatial_leaves(self):
        return [leaf for leaf in self.leaves if not leaf.reduces]

    @property
    def reduce_leaves(self):
        return [leaf for leaf in self.leaves if leaf.reduces]

    @property
    def has_mixed_leaf(self):
        return any(leaf.is_spatial for leaf in self.reduce_leaves)

    def leaves_down_to(self, attach_point):
        return (
            self.leaves[: self.leaves.index(attach_point) + 1]
            if attach_point in self.leaves
            else self.leaves
        )


def iterations(leaves):
    return math.prod(max(leaf.extent, 1) for leaf in leaves)


def bounds_doubt(leaves):
    for position, leaf in enumerate(leaves):
        if any(leaf.needs & inner.roots for inner in leaves[position:]):
            return "a loop is not inside the axes that its bounds depend on"
    return None


class Pipeline:
    """The stages, producers first, and what each reads."""

    MOST_RECOMPUTED_ITERATIONS = 1_000_000_000

    def __init__(self, producers):
        self.producers = producers
        self.nests = list(producers)

    @property
    def computed(self):
        return [nest for nest in self.nests if not nest.is_input]

    def consumers(self, nest):
        return [other for other in self.nests if nest in self.producers[other]]

    def guests(self, nest):
        return [other for other in self.nests if other.host is nest]

    def downstream(self, nest):
        """Direct and indirect consumers."""
        found = [nest]
        for other in self.nests:
            if any(producer in found for producer in self.producers[other]):
                found.append(other)
        return found[1:]

    def attachment_doubt(self, nest, host, attach_point):
        if host.is_inlined or attach_point not in host.leaves:
            return f"{nest.name} is attached to a loop that is gone"
        return self._outside_read(nest, host, host.leaves_down_to(attach_point))

    def _outside_read(self, nest, host, enclosing):
        for reader in self.consumers(nest):
            if reader is host:
                if nest in host.prelude_reads and any(leaf.reduces for leaf in enclosing):
                    return f"{host.name} reads {nest.name} before its reduction starts"
            elif reader.is_inlined and not reader.is_argument:
                if doubt := self._outside_read(reader, host, enclosing):
                    return doubt
            elif not _runs_only_inside(reader, host, enclosing):
                return f"{reader.name} reads {nest.name} outside the loop it is attached to"
        return None

    def is_affordable(self, nest):
        """Whether the stage stays cheap even if every visit computes the whole of it."""
        work, copies = iterations(nest.leaves), math.prod(leaf.copies for leaf in nest.leaves)
        while nest.host:
            enclosing = nest.host.leaves_down_to(nest.attach_point)
            copies *= math.prod(leaf.copies for leaf in enclosing)
            if nest.host is not nest.owner:
                work *= iterations(enclosing)
            nest = nest.host
        return work <= self.MOST_RECOMPUTED_ITERATIONS and copies <= MOST_COPIES

    def inlined_loads(self, nest):
        inlined = [self.inlined_loads(other) for other in self.producers[nest] if other.is_inlined]
        return nest.loads * max(inlined, default=1)


def _runs_only_inside(nest, host, enclosing):
    # An argument is also computed at the root, wherever it is attached.
    while nest.host and not nest.is_argument:
        if nest.host is host:
            return nest.attach_point in host.leaves[len(enclosing) - 1 :]
        nest = nest.host
    return False
