"""Lower reductions across threads: to shuffles within a warp, and shared memory across warps.

Neighbours are merged first. The lower-numbered thread supplies the reducer's first argument, so the
terms keep the order of their threads.
"""

import math
from collections.abc import Sequence

from treadle.arith.linear import Linear
from treadle.arith.simplify import at_least_zero, divide
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import ZERO, Binary, Expr, Load, Op, Select, Shuffle, Var, index_constant
from treadle.ir.kernel import WARP_SIZE
from treadle.ir.memory import SHARED, THREAD_AXES, Buffer
from treadle.ir.ops import conjunction
from treadle.ir.stmt import NOTHING, AllReduce, For, If, Let, Stmt, Store, block, guarded
from treadle.ir.walk import map_bodies
from treadle.passes.gpu.launch_config import LaunchConfig

# More warps than this merge their results by shuffles again, and fewer one by one.
_FEW_WARPS = 4
_FEW_THREADS = 8

_NEIGHBOUR = "in a reduction across threads, the last of them have no neighbour to merge"
_FIRST = "in a reduction across threads, one of each warp passes on its partial result"
_FEWER = "in a reduction across threads, fewer of them merge the partial results"


def expand_all_reduces(stmt: Stmt, config: LaunchConfig) -> Stmt:
    """The result has no barriers yet."""
    if not isinstance(stmt, AllReduce):
        return map_bodies(stmt, lambda body: expand_all_reduces(body, config))
    return _Reduction(stmt, config).statement()


def _set(place: Expr, value: Expr) -> Store:
    assert isinstance(place, Load) and isinstance(place.source, Buffer)
    return Store(place.source, place.indices, value)


def _doublings(limit: int) -> list[int]:
    return [1 << power for power in range((limit - 1).bit_length())]


class _Reduction:
    def __init__(self, reduce: AllReduce, config: LaunchConfig) -> None:
        self._accumulators, self._terms, self._fold = reduce.totals, reduce.terms, reduce.body
        self._config, self._facts = config, config.facts
        self._axes = [axis for axis in THREAD_AXES if axis in config.indices]
        self._across = [axis for axis in self._axes if axis in reduce.threads]
        # The threads that merge their accumulators are a group.
        self._member, self._members = config.position(self._across)
        self._group, self._groups = config.position(a for a in self._axes if a not in self._across)
        self._thread = config.position(self._axes)[0]
        self._warp, self._lane = self._divided(self._thread, WARP_SIZE)

    def _divided(self, number: Linear, divisor: int) -> tuple[Linear, Linear]:
        return divide(number, Linear.of(divisor), self._facts)

    def _less(self, low: Linear, high: Linear | int) -> Expr:
        return at_least_zero(-low + high - 1, self._facts)

    def statement(self) -> Stmt:
        if not self._across:
            return NOTHING
        first = self._axes.index(self._across[0])
        stride = self._config.position(self._axes[:first])[1]
        is_evenly_spaced = self._axes[first : first + len(self._across)] == self._across
        has_lanes = self._config.gpu.has_shuffles and self._config.block_shape is not None
        if has_lanes and is_evenly_spaced and stride.constant < WARP_SIZE:
            return self._by_warps(stride.constant, self._members.constant)
        return self._by_runs()

    def _in_order(self, group: Linear, slot: Linear) -> tuple[Expr, ...]:
        """The index that differs between adjacent threads goes last, against bank conflicts."""
        return (group.expr(), slot.expr())[:: 1 if self._across[0] is self._axes[0] else -1]

    def _scratch(self, slots: Linear) -> list[Buffer]:
        shape = self._in_order(self._groups, slots)
        return [
            Buffer(f"{own.source.name}.shared", shape, own.dtype, self._config.source, SHARED)
            for own in self._accumulators
            if isinstance(own, Load)
        ]

    def _save(self, scratch: Sequence[Buffer], slot: Linear) -> Stmt:
        place = self._in_order(self._group, slot)
        return block(map(_set, [Load(each, place) for each in scratch], self._accumulators))

    def _fetch(self, places: Sequence[Expr], scratch: Sequence[Buffer], slot: Linear) -> Stmt:
        values = [Load(buffer, self._in_order(self._group, slot)) for buffer in scratch]
        return block(map(_set, places, values))

    def _shuffled(self, places: Sequence[Expr], lane: Expr) -> Stmt:
        """Set `places` to the accumulators of another lane."""
        stmts = []
        for place, own in zip(places, self._accumulators, strict=True):
            received = Var("received", own.dtype, self._config.source)
            stmts.append(Let(received, Shuffle(own, lane), _set(place, received)))
        return block(stmts)

    def _merge_lanes(self, stride: int, member: Linear, count: int, is_whole: bool) -> Stmt:
        """Leave in the first of a group's lanes the result of all of them.

        If `is_whole`, each warp has whole groups of a power of two, so no lane needs a guard.
        """
        stmts = []
        for offset in _doublings(min(count, -(-WARP_SIZE // stride))):
            if is_whole:
                wrapped = self._divided(member + offset, count)[1]
                lane, tests = (self._lane + (wrapped - member) * stride).expr(), []
            else:
                neighbour = self._lane + offset * stride
                tests = [self._less(neighbour, WARP_SIZE), self._less(member + offset, count)]
                lane = Select(conjunction(tests), neighbour.expr(), self._lane.expr())
            stmts += [self._shuffled(self._terms, lane), guarded(tests, self._fold, _NEIGHBOUR)]
        return block(stmts)

    def _by_warps(self, stride: int, count: int) -> Stmt:
        member, span = self._member, stride * count
        assert self._config.block_shape is not None
        is_power = count & count - 1 == 0
        if WARP_SIZE % span == 0 or math.prod(self._config.block_shape) <= WARP_SIZE:
            first = (self._lane - member * stride).expr()
            merged = self._merge_lanes(stride, member, count, is_power)
            return block([merged, self._shuffled(self._accumulators, first)])
        is_aligned = span % WARP_SIZE == 0 and WARP_SIZE % stride == 0
        if is_aligned:
            in_warp = WARP_SIZE // stride
            slot, place = self._divided(member, in_warp)
            merged = self._merge_lanes(stride, place, in_warp, True)
            most = span // WARP_SIZE
            is_first, last = self._less(place, 1), Linear.of(most - 1)
        else:
            start = self._thread - member * stride
            first_warp = self._divided(start, WARP_SIZE)[0]
            slot, most = self._warp - first_warp, -(-(span - stride) // WARP_SIZE) + 1
            last = self._divided(start + span - stride, WARP_SIZE)[0] - first_warp
            merged = self._merge_lanes(stride, member, count, False)
            is_first = Binary(Op.OR, self._less(member, 1), self._less(self._lane, stride))
        scratch = self._scratch(Linear.of(most))
        stmts = [merged, If(is_first, self._save(scratch, slot), reason=_FIRST)]
        if is_aligned and stride == 1 and most > _FEW_WARPS:
            fetch = self._fetch(self._accumulators, scratch, self._lane)
            stmts += [
                If(self._less(self._lane, most), fetch, reason=_FEWER),
                self._merge_lanes(1, self._lane, most, False),
                self._shuffled(self._accumulators, ZERO),
            ]
        else:
            stmts.append(self._gather(scratch, Linear.of(0), most, last + 1))
        return block(stmts, scratch)

    def _gather(self, scratch: Sequence[Buffer], first: Linear, count: int, end: Linear) -> Stmt:
        """Reduce up to `count` slots, from `first` and before `end`, into the accumulators."""
        offset = Var("neighbour", INDEX, self._config.source)
        slot = first + Linear.of(offset) + 1
        merge = If(
            self._less(slot, end),
            block([self._fetch(self._terms, scratch, slot), self._fold]),
            reason=_NEIGHBOUR,
        )
        rest = For(offset, index_constant(count - 1), merge)
        return block([self._fetch(self._accumulators, scratch, first), rest])

    def _by_runs(self) -> Stmt:
        """Without shuffles: a few threads each merge a run, and then everyone merges the runs."""
        member, members, zero = self._member, self._members, Linear.of(0)
        most = min(self._facts.greatest(members), self._config.gpu.threads_per_block)
        each = self._scratch(members)
        if most <= _FEW_THREADS:
            return block([self._save(each, member), self._gather(each, zero, most, members)], each)
        length = math.isqrt(most - 1) + 1
        runs = self._divided(members + length - 1, length)[0]
        merged = self._scratch(runs)
        own = [self._gather(each, member * length, length, members), self._save(merged, member)]
        stmts = [
            self._save(each, member),
            If(self._less(member, runs), block(own), reason=_FEWER),
            self._gather(merged, zero, -(-most // length), runs),
        ]
        return block(stmts, [*each, *merged])
