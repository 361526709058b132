"""The sectors and bank conflicts of each access in the final kernels, on NVIDIA's memory model.

The kernels are simulated for many warps at once, with addresses but no data.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from treadle.analysis.counting import DependsOnData, Numbers, iterations_of
from treadle.arith.evaluate import evaluate
from treadle.ir.calls import Pointer
from treadle.ir.expr import Address, Expr, Load, Ramp, Var
from treadle.ir.kernel import WARP_SIZE, DeviceKernel, Launch
from treadle.ir.memory import BLOCK_AXES, THREAD_AXES, Buffer, Sharing
from treadle.ir.stmt import For, If, Let, Stmt, Store, While
from treadle.ir.walk import bodies, expressions, post_order
from treadle.lowering.required_regions import guarded_operands

SECTOR_BYTES, BANKS, BANK_BYTES = 32, 32, 4
# More visits of one statement than this are sampled.
_MOST_VISITS = 1024
# The extent that is assumed for a loop whose extent is data.
_ASSUMED_EXTENT = 4

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Cost:
    """The averages of one access. `cost` is None where its addresses depend on data."""

    kernel: DeviceKernel
    stmt: Stmt
    access: Load
    writes: bool
    requests: float
    is_exact: bool
    cost: float | None = None
    least: float | None = None
    # The commonest distance between neighbouring threads, in elements.
    stride: int = 0


@dataclass(frozen=True)
class _Visits:
    """Visits of warps to one statement: a row for each, and a column for each lane."""

    values: Mapping[Var, Numbers]
    active: Mask
    # How many real visits each stands for.
    weight: float = 1.0
    is_exact: bool = True
    # The variables whose values rest on a guess at the data.
    guessed: frozenset[Var] = frozenset()

    def rows(self, chosen: Numbers) -> _Visits:
        values = {v: each if len(each) == 1 else each[chosen] for v, each in self.values.items()}
        return replace(self, values=values, active=self.active[chosen])

    def where(self, mask: Mask) -> _Visits:
        active = self.active & mask
        return replace(self, active=active).rows(np.flatnonzero(active.any(1)))

    def iterating(self, extents: Numbers) -> tuple[_Visits, Numbers]:
        """The visits to the body of a loop, and the iteration of each."""
        counts = np.where(self.active, extents, 0)
        outer, numbers, share = iterations_of(counts.max(1), _MOST_VISITS)
        inner, column = self.rows(outer), numbers[:, None]
        is_exact = self.is_exact and share == 1
        active = column < counts[outer]
        return replace(inner, active=active, weight=self.weight * share, is_exact=is_exact), column

    def knowing(self, values: Mapping[Var, Numbers]) -> _Visits:
        return replace(self, values={**self.values, **values})

    def rests_on_data(self, expr: Expr) -> bool:
        return expr.has_loads or not self.guessed.isdisjoint(expr.variables)

    def value(self, expr: Expr) -> Numbers:
        """A loaded value that is sure to be the same throughout a warp is taken as zero."""

        def value_of(node: Expr) -> Numbers:
            if isinstance(node, Var) and node in self.values:
                return self.values[node]
            if isinstance(node, Address) or (isinstance(node, Load) and _is_in_memory(node)):
                return np.zeros((1, 1), np.int64)
            raise DependsOnData

        # All the addresses are found in one pass, since a search nests each load in the next.
        loads = [e for e in post_order([expr]) if isinstance(e, Load) and _is_in_memory(e)]
        result, *offsets = evaluate([expr, *(each.indices[0] for each in loads)], value_of)
        if not all(self._is_uniform(np.broadcast_to(e, self.active.shape)) for e in offsets):
            raise DependsOnData
        return np.broadcast_to(result, self.active.shape)

    def _is_uniform(self, offsets: Numbers) -> bool:
        first = np.take_along_axis(offsets, self.active.argmax(1)[:, None], 1)
        return bool((offsets == first)[self.active].all())

    def test(self, condition: Expr) -> Mask | None:
        """None where data decides."""
        try:
            return None if self.rests_on_data(condition) else self.value(condition).astype(bool)
        except DependsOnData:
            return None


def _is_in_memory(access: Load) -> bool:
    return isinstance(access.source, Buffer) and access.source.scope.sharing >= Sharing.BLOCK


def costs(host: Stmt, sizes: Mapping[Var, int]) -> Iterator[Cost]:
    values = {var: np.array([[size]]) for var, size in sizes.items()}
    start = _Visits(values, np.ones((1, WARP_SIZE), bool))
    pending: list[tuple[Stmt, _Visits, DeviceKernel | None]] = [(host, start, None)]
    while pending:
        stmt, visits, kernel = pending.pop()
        if not len(visits.active):
            continue
        if isinstance(stmt, Launch):
            try:
                pending.append((stmt.kernel.body, _launched(stmt.kernel, visits), stmt.kernel))
            except DependsOnData:
                continue
        elif kernel is not None:
            yield from _own_costs(kernel, stmt, visits)
        arms = zip(bodies(stmt), _inside(stmt, visits), strict=False)
        pending += [(body, inner, kernel) for body, inner in arms][::-1]


def _launched(kernel: DeviceKernel, visits: _Visits) -> _Visits:
    for axis, extent in zip(BLOCK_AXES, kernel.grid, strict=True):
        visits, numbers = visits.iterating(visits.value(extent))
        visits = visits.knowing({kernel.indices[axis]: numbers} if axis in kernel.indices else {})
    if not len(visits.active):
        return visits
    x, y, z = map(visits.value, kernel.block)
    visits, warps = visits.iterating(-(-x * y * z // WARP_SIZE))
    number, indices = warps * WARP_SIZE + np.arange(WARP_SIZE), dict[Var, Numbers]()
    for axis, extent in zip(THREAD_AXES, kernel.block, strict=True):
        number, index = np.divmod(number, visits.value(extent))
        indices |= {kernel.indices[axis]: index} if axis in kernel.indices else {}
    return visits.knowing(indices).where(number == 0)


def _inside(stmt: Stmt, visits: _Visits) -> list[_Visits]:
    """The visits to each of the statement's bodies."""
    unsure = replace(visits, is_exact=False)
    match stmt:
        case If(condition) if (holds := visits.test(condition)) is not None:
            return [visits.where(holds), visits.where(~holds)]
        case If() | While():
            return [unsure, unsure]
        case For(var, extent):
            try:
                if visits.rests_on_data(extent):
                    raise DependsOnData
                inner, numbers = visits.iterating(visits.value(extent))
            except DependsOnData:
                inner, numbers = unsure.iterating(np.array([[_ASSUMED_EXTENT]]))
            return [inner.knowing({var: numbers})]
        case Let(var, value) if not var.dtype.is_float:
            try:
                guessed = visits.guessed | ({var} if visits.rests_on_data(value) else set())
                return [replace(visits.knowing({var: visits.value(value)}), guessed=guessed)]
            except DependsOnData:
                pass
    return [visits] * len(bodies(stmt))


def _own_costs(kernel: DeviceKernel, stmt: Stmt, visits: _Visits) -> Iterator[Cost]:
    roots = [expr for expr in expressions(stmt) if expr.has_loads]
    # The lanes that evaluate each node. A user comes before its operands in this order.
    lanes = dict.fromkeys([root.serial for root in roots], visits.active)
    for node in reversed(list(post_order(roots, _loading_operands))):
        own = lanes[node.serial]
        if isinstance(node, Load) and _is_in_memory(node) and own.any():
            yield _cost(kernel, stmt, node, False, visits.where(own))
        operands = guarded_operands(node.element if isinstance(node, Pointer) else node)
        for operand, condition in (pair for pair in operands if pair[0].has_loads):
            holds = True if condition is None else visits.test(condition)
            if holds is None:
                holds, visits = True, replace(visits, is_exact=False)
            lanes[operand.serial] = lanes.get(operand.serial, False) | (own & holds)
    if isinstance(stmt, Store) and _is_in_memory(place := Load(stmt.buffer, stmt.indices)):
        yield _cost(kernel, stmt, place, True, visits)


def _loading_operands(node: Expr) -> list[Expr]:
    below = node.element if isinstance(node, Pointer) else node
    return [operand for operand in below.operands if operand.has_loads]


def _cost(kernel: DeviceKernel, stmt: Stmt, access: Load, writes: bool, visits: _Visits) -> Cost:
    buffer, (index,) = access.source, access.indices
    assert isinstance(buffer, Buffer)
    is_exact = visits.is_exact and not visits.rests_on_data(index)
    cost = Cost(kernel, stmt, access, writes, len(visits.active) * visits.weight, is_exact)
    try:
        offsets = visits.value(index.base if isinstance(index, Ramp) else index)
    except DependsOnData:
        return cost
    active, size = visits.active, buffer.dtype.bytes
    measure = _sectors if buffer.scope.is_device_memory else _transactions
    spent, least = measure(offsets * size, active, size * index.dtype.lanes)
    gaps, counts = np.unique(np.diff(offsets)[active[:, 1:] & active[:, :-1]], return_counts=True)
    stride = int(gaps[counts.argmax()]) if len(gaps) else 0
    return replace(cost, cost=float(spent.mean()), least=float(least.mean()), stride=stride)


def _firsts(table: Numbers, active: Mask) -> tuple[Numbers, Mask]:
    """The rows sorted, and where each active value first stands."""
    nothing = np.iinfo(np.int64).min
    ordered = np.sort(np.where(active, table, nothing), axis=1)
    before = np.pad(ordered[:, :-1], ((0, 0), (1, 0)), constant_values=nothing)
    return ordered, ordered != before


def _sectors(addresses: Numbers, active: Mask, width: int) -> tuple[Numbers, Numbers]:
    """For each request, the sectors that it touches and the fewest that could hold its bytes."""
    ends = np.hstack([addresses, addresses + width - 1]) // SECTOR_BYTES
    useful = _firsts(addresses, active)[1].sum(1) * width
    touched = _firsts(ends, np.hstack([active, active]))[1].sum(1)
    return touched, np.minimum(-(-useful // SECTOR_BYTES), touched)


def _transactions(addresses: Numbers, active: Mask, width: int) -> tuple[Numbers, Numbers]:
    """For each request, its shared-memory transactions, and how many with no bank conflict.

    A bank gives one word per transaction. Wide accesses go by half or quarter warps.
    """
    phases = max(width // BANK_BYTES, 1)
    words = (addresses // BANK_BYTES)[:, :, None] + np.arange(phases)
    asking = np.repeat(active, phases, axis=1).reshape(-1, WARP_SIZE)
    ordered, is_first = _firsts(words.reshape(-1, WARP_SIZE), asking)
    slots = (np.arange(len(ordered))[:, None] * BANKS + ordered % BANKS)[is_first]
    ways = np.bincount(slots, minlength=len(ordered) * BANKS).reshape(-1, phases, BANKS).max(2)
    return ways.sum(1), (ways > 0).sum(1)
