"""Find attention by its structure: scores for all pairs of rows, which reductions then consume.

A pass takes one side of the pairs in blocks, and computes the scores of each block afresh. The
forward formula needs one pass. Its gradient needs one over the queries and one over the keys.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from treadle.arith.facts import Facts, is_index_comparison
from treadle.arith.simplify import simplify
from treadle.autoscheduler.graph import Sizes
from treadle.ir.equality import varies
from treadle.ir.expr import ZERO, Load
from treadle.ir.walk import loads, post_order
from treadle.lowering.coverage import safe_in_full
from treadle.schedule.gathering import gathering_key, own_axes
from treadle.schedule.row_blocks import row_dimension
from treadle.schedule.softmax import weighted_by_softmax
from treadle.tensor.axis import IterVar
from treadle.tensor.indexed import indexed, position_of, root_ranges
from treadle.tensor.nesting import RAGGED
from treadle.tensor.operation import ComputeOp, Operation, Tensor, producers_first
from treadle.tensor.scan import ScanOp
from treadle.tensor.scatter import solved_axes

# Fewer rows than this would leave most lanes idle, and their scores are small anyway.
_FEWEST_ROWS = 8
# A product with more terms has operands that do not stay in the first cache.
_MOST_TERMS = 512


@dataclass(eq=False)
class Pass:
    # Each with the dimension of its rows: what others read, and all that is computed by blocks.
    results: dict[Operation, int] = field(default_factory=dict)
    members: dict[Operation, int] = field(default_factory=dict)
    inputs: set[Operation] = field(default_factory=set)
    # The members that the scores start from.
    products: set[Operation] = field(default_factory=set)


def _source(load: Load) -> Operation:
    assert isinstance(load.source, Tensor)
    return load.source.op


class Scores:
    def __init__(self, outputs: Sequence[Operation], sizes: Sizes, by_tiles: bool = False) -> None:
        """`by_tiles` says that a pass holds only a tile of keys, and so makes one reduction."""
        self._by_tiles = by_tiles
        self._sizes, self._order = sizes, producers_first(outputs)
        self.passes: list[Pass] = []
        in_scans = set(producers_first([e for e in self._order if isinstance(e, ScanOp)]))
        self._formulas: dict[Operation, ComputeOp] = {
            op: indexed(op)
            for op in self._order
            if isinstance(op, ComputeOp) and op not in in_scans and _is_plain(op)
        }
        # The two dimensions of each stage that has a value for every pair.
        self._pairs: dict[Operation, tuple[int, int]] = {}
        self._products: set[Operation] = set()
        # The dimension that each reduction of such a stage keeps, and each stage that follows them.
        self._sinks: dict[Operation, int] = {}
        self._later: set[Operation] = set()
        # The axis of the pair that each of those reductions runs along.
        self.keys: dict[Operation, IterVar] = {}
        for op, formula in self._formulas.items():
            self._classify(op, formula)
        if self._sinks:
            self._valid = safe_in_full(self._order, outputs)
            self._find_passes(outputs)

    @property
    def recomputed(self) -> set[Operation]:
        """The stages that exist only for one block at a time."""
        return {op for each in self.passes for op in each.members.keys() - each.results.keys()}

    def extents(self, op: Operation) -> list[int]:
        return [self._sizes.of(each) for each in op.shape]

    def _classify(self, op: Operation, formula: ComputeOp) -> None:
        axes, reads = formula.axis + formula.reduce_axis, loads(formula.body)
        places = {position_of(axis).serial: at for at, axis in enumerate(axes)}
        found = set()
        for load in (each for each in reads if _source(each) in self._pairs):
            indices = [simplify(load.indices[at], Facts()) for at in self._pairs[_source(load)]]
            found.add(frozenset(places.get(each.serial, -1) for each in indices))
        if len(found) == 1 and len(pair := sorted(*found)) == 2 and pair[0] >= 0:
            if pair[1] < len(formula.axis) and formula.reduction is None:
                self._pairs[op] = pair[0], pair[1]
            elif pair[0] < len(formula.axis) <= pair[1]:
                self._sinks[op], self.keys[op] = pair[0], axes[pair[1]]
                self._later.add(op)
        elif not found and (outer := self._outer_product(formula)):
            self._pairs[op] = outer
            self._products.add(op)
        elif formula.reduction is None and any(_source(e) in self._later for e in reads):
            self._later.add(op)

    def _outer_product(self, op: ComputeOp) -> tuple[int, int] | None:
        """Two long axes of a short reduction, each of which only one operand uses."""
        spans = list(root_ranges(op).values())[len(op.axis) :]
        if not spans or any(varies(e.min) or varies(e.extent) for e in spans):
            return None
        if math.prod(self._sizes.of(each.extent) for each in spans) > _MOST_TERMS:
            return None
        reads, extents = loads(op.body), self.extents(op)
        uses = [{at for at, e in enumerate(reads) if axis.var in e.variables} for axis in op.axis]
        pairs = [
            (a, b)
            for a, b in itertools.combinations(range(len(op.axis)), 2)
            if uses[a] and uses[b] and uses[a].isdisjoint(uses[b])
        ]
        best = max(pairs, key=lambda e: (extents[e[0]] * extents[e[1]], e), default=None)
        return best if best and min(extents[at] for at in best) >= _FEWEST_ROWS else None

    def _closure(self, sink: Operation) -> Pass | None:
        """The pass that computes just this. None if a member is not read along the rows."""
        found = Pass({sink: self._sinks[sink]})
        pending, later = list(found.results.items()), self._later
        if self._by_tiles and not self.is_online(sink):
            later = set()
        while pending:
            op, row = pending.pop()
            if op in found.members:
                if found.members[op] != row:
                    return None
                continue
            found.members[op], formula = row, self._formulas[op]
            for load in loads(formula.body):
                source, at = _source(load), row_dimension(load, formula.axis[row])
                is_member = source in self._pairs or (
                    at is not None
                    and op not in self._products
                    and (source in later or self._is_mask(load, op, row))
                )
                if is_member and at is None:
                    return None
                if is_member and at is not None:
                    pending.append((source, at))
                else:
                    found.inputs.add(source)
        found.products = self._products.intersection(found.members)
        return found if self._valid.issuperset([*found.members, *found.inputs]) else None

    def is_online(self, sink: Operation) -> bool:
        """Whether a softmax weighs its terms, which can then be found in the same sweep."""
        spans = list(root_ranges(formula := self._formulas[sink]).values())[len(formula.axis) :]
        is_fixed = all(each.min is ZERO and not varies(each.extent) for each in spans)
        return is_fixed and weighted_by_softmax(formula, self._formulas) is not None

    def _is_mask(self, load: Load, reader: Operation, row: int) -> bool:
        """Whether it is an elementwise stage with a value for each pair, as a mask or a bias is."""
        source, formula = _source(load), self._formulas[reader]
        if source not in self._formulas or self._formulas[source].reduction is not None:
            return False
        if reader in self._pairs:
            keys = [formula.axis[at] for at in self._pairs[reader] if at != row]
        else:
            keys = formula.reduce_axis or ([] if reader in self._later else formula.axis)
        return any(e is not formula.axis[row] and e.var in load.variables for e in keys)

    def _is_attention(self, found: Pass) -> bool:
        """Whether a product weighs its operand by scores that a row's statistic or a mask changes.

        Two plain products in a row are better off with packed operands.
        """
        ((sink, row),) = found.results.items()
        own = own_axes(self._formulas[sink], row, self._pairs)
        # A statistic may keep the dimension that it reduces, with a size of 1.
        is_statistic = len(loads(self._formulas[sink].body)) < 2
        if not own or (is_statistic and all(self.extents(sink)[at] == 1 for at in own)):
            return False
        upstream = producers_first(list(found.results))
        steps = [op for op in upstream if op in self._pairs and op not in self._products]
        if any(each.op in self._later for op in steps for each in op.input_tensors):
            return True
        nodes = post_order(e for op in found.members for e in self._formulas[op].body)
        return any(is_index_comparison(e) and len(e.variables) > 1 for e in nodes)

    def _find_passes(self, outputs: Sequence[Operation]) -> None:
        needed, owners = set(outputs), dict[Operation, Pass]()
        # The scores behind a result that has a value for each pair are computed whole anyway.
        stored = {op for op in outputs if op in self._pairs}
        for op in (each for each in reversed(self._order) if each in stored):
            stored.update(each.op for each in op.input_tensors if each.op in self._pairs)
        for op in (each for each in reversed(self._order) if each in needed):
            own = self._closure(op) if op in self._sinks else None
            if own is None or not stored.isdisjoint(own.members):
                needed.update(each.op for each in op.input_tensors)
                continue
            home = next((e for e in self.passes if self._may_join(op, own, e, owners)), None)
            if home is not None:
                home.results |= own.results
                home.members |= own.members
                home.inputs |= own.inputs
                home.products |= own.products
            elif self._is_attention(own) or self._shares_scores(own):
                self.passes.append(home := own)
            else:
                needed.update(each.op for each in op.input_tensors)
                continue
            owners[op] = home
            needed |= own.inputs

    def _shares_scores(self, found: Pass) -> bool:
        return any(not found.products.isdisjoint(each.products) for each in self.passes)

    def _may_join(
        self, op: Operation, own: Pass, home: Pass, owners: dict[Operation, Pass]
    ) -> bool:
        shared = own.members.keys() & home.members.keys()
        if self._by_tiles:
            return False
        if shared.isdisjoint(self._pairs) or any(own.members[e] != home.members[e] for e in shared):
            return False
        members, ends = own.members | home.members, (own.results | home.results).items()
        keys = [gathering_key(self._formulas[each], row, members) for each, row in ends]
        is_alike = all(each == keys[0] for each in keys)
        return is_alike and op not in _upstream(home.inputs, owners)


def _is_plain(op: ComputeOp) -> bool:
    is_scalar = all(each.dtype.lanes == 1 for each in (*op.outputs, *op.input_tensors))
    has_calls = any(each.has_calls for each in op.body)
    return is_scalar and not (has_calls or op.tag == RAGGED or solved_axes(op))


def _upstream(ops: Iterable[Operation], owners: dict[Operation, Pass]) -> set[Operation]:
    """What they wait for. A result of a pass waits for all that the pass reads."""
    found, pending = set[Operation](), list(ops)
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += owners[op].inputs if op in owners else [e.op for e in op.input_tensors]
    return found
