"""Choose a run-time check for each obligation that is unknown, and list those that have none."""

from collections import defaultdict
from collections.abc import Sequence

from treadle.errors import warn
from treadle.ir.expr import Load
from treadle.ir.memory import Buffer, Sharing
from treadle.ir.stmt import Barrier, Function, Stmt, Store
from treadle.ir.walk import all_expressions, calls, pointers
from treadle.passes.checks.accesses import atomic_element, tile_corners
from treadle.proof.model import Access
from treadle.proof.report import Kind
from treadle.proof.results import Result

Site = tuple[Stmt, Load]


def _is_plain(access: Access) -> bool:
    """Whether the kernel makes it itself, and not foreign code through a pointer."""
    return access.is_atomic if access.call is not None else not access.is_opaque


def _is_tile(access: Access) -> bool:
    """Whether hand-written code moves it to or from a tensor core."""
    found = access.call is not None and access.is_opaque and tile_corners(access.call)
    return bool(found and found[0] is access.element)


class Plan:
    def __init__(self, function: Function, unknown: Sequence[Result]) -> None:
        # The dimensions to check. None stands for the offset.
        self.bounds: dict[Site, set[int] | None] = {}
        # The reads that may be of uninitialised elements.
        self.reads: set[Site] = set()
        self.marked: set[Buffer] = set()
        # For a parallel loop or a kernel: the buffers at risk, with their kinds of access.
        self.racy: dict[Stmt, dict[Buffer, set[tuple[bool, bool]]]] = defaultdict(dict)
        # Kernels in which only races between blocks are checked.
        self.with_barriers: set[Stmt] = set()
        exprs = all_expressions(function.body)
        atomic = {each.operands[0] for each in calls(exprs) if atomic_element(each) is not None}
        self._escaped = {e.element.source for e in pointers(exprs) if e.writes and e not in atomic}
        self.unchecked = [each for each in unknown if not self._add(each)]
        self.statements = {stmt for stmt, _ in self.bounds}

    def warn_of_unchecked(self, on_gpu: bool) -> None:
        if self.unchecked:
            first, more = self.unchecked[0].obligation, len(self.unchecked) - 1
            warn(
                f"a checked build cannot check that {first.claim}"
                + f", nor {more} more claims" * bool(more),
                source=first.source,
                hint="treadle.verify lists what is unknown"
                + ", and treadle.simulator() checks all but what a call does" * on_gpu,
            )

    def _add(self, result: Result) -> bool:
        """Plan the checks for `result`, and return whether they cover all of it."""
        kind, accesses = result.obligation.kind, result.accesses
        if kind is Kind.BOUNDS and _is_tile(accesses[0]):
            self.bounds[accesses[0].stmt, accesses[0].element] = None
            return True
        if kind is Kind.BARRIERS or not all(map(_is_plain, accesses)):
            return False
        site = accesses[0].stmt, accesses[0].element
        if kind is Kind.BOUNDS:
            others = self.bounds.get(site, set())
            is_flat = others is None or result.dimensions is None
            self.bounds[site] = None if is_flat else {*(others or ()), *(result.dimensions or ())}
            return True
        if kind is Kind.RACES:
            return self._add_race(result)
        if accesses[0].buffer in self._escaped:
            return False
        self.reads.add(site)
        self.marked.add(accesses[0].buffer)
        return True

    def _add_race(self, result: Result) -> bool:
        first, loop = result.accesses[0], result.concurrent[0].stmt
        stored = [each.stmt.value for each in result.accesses if isinstance(each.stmt, Store)]
        has_vectors = any(each.element.dtype.lanes > 1 for each in result.accesses)
        if loop is None or has_vectors or not all(each.is_pure for each in calls(stored)):
            return False
        if first.kernel is not None and first.buffer.scope.sharing is not Sharing.GRID:
            return False
        self.racy[loop][first.buffer] = {(e.reads, e.writes) for e in result.accesses}
        if first.kernel is not None and any(
            isinstance(e.stmt, Barrier) for e in first.kernel.syncs
        ):
            self.with_barriers.add(loop)
        return loop not in self.with_barriers
