"""The stages of a schedule as the rules see them: what is inlined, and what the rest read."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from treadle.arith.evaluate import evaluate
from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index
from treadle.arith.linear import Linear
from treadle.arith.simplify import simplify
from treadle.autoscheduler.accesses import Access, access_of
from treadle.autoscheduler.costs import is_product, operation_count, values_in, weight_of
from treadle.ir.equality import varies
from treadle.ir.expr import Binary, Expr, IntImm, Load, Op, Var
from treadle.ir.walk import certain_loads, load_rewriter, loads, post_order
from treadle.lowering.coverage import wholly_read
from treadle.schedule.schedule import Schedule
from treadle.schedule.stage import Stage
from treadle.tensor.axis import AxisVar
from treadle.tensor.indexed import axis_binding, indexed, position_of, root_ranges
from treadle.tensor.nesting import RAGGED
from treadle.tensor.operation import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first
from treadle.tensor.reduction import Reduce
from treadle.tensor.scan import ScanOp
from treadle.tensor.scatter import solved_axes

# Symbolic sizes are taken to be large: enough to give a tensor this many elements.
_LARGE_TENSOR, _LEAST_ESTIMATE = 1 << 22, 32
_TYPICAL_SPARSE_ROW = 16
# Storing an element and loading it again costs about this many operations.
_STORING = 3
# Larger formulas take long to compile, and run out of registers.
_MOST_INLINED_NODES = 400


class Sizes:
    """Numbers for sizes. A symbolic one that has no given estimate is taken to be large."""

    def __init__(self, inputs: Iterable[Tensor], given: Mapping[Var, int]) -> None:
        self._values: dict[Var, int] = {}
        self._known: dict[Expr, int] = {}
        for shape in (each.shape for each in inputs):
            unknown = [size for size in shape if isinstance(size, Var) and size not in given]
            known = math.prod(max(size.value, 1) for size in shape if isinstance(size, IntImm))
            known *= math.prod(given.get(size, 1) for size in shape if isinstance(size, Var))
            for var in unknown:
                share = max(round((_LARGE_TENSOR / known) ** (1 / len(unknown))), _LEAST_ESTIMATE)
                self._values[var] = min(1 << share.bit_length() - 1, self._values.get(var, share))
        self._values.update(given)
        self.given = frozenset(given)

    def of(self, size: Expr, axes: Mapping[Var, int] | None = None) -> int:
        """`axes` gives the values of those that the size uses."""
        if isinstance(size, IntImm):
            return max(size.value, 1)
        if size.has_loads:
            return _TYPICAL_SPARSE_ROW

        if not axes and size in self._known:
            return self._known[size]

        def value(var: Var) -> int:
            return (axes or {}).get(var, self._values.get(var, 256))

        (result,) = evaluate([to_index(size)], lambda var: np.array([value(var)]))  # type: ignore[arg-type]
        self._known |= {} if axes else {size: max(int(result[0]), 1)}
        return max(int(result[0]), 1)


@dataclass(eq=False)
class Node:
    """A stage that is stored. Its axes are numbered, the spatial ones first."""

    stage: Stage
    op: ComputeOp
    extents: list[int]
    # For each axis: whether its extent is a constant, and the axes that its range depends on.
    is_exact: list[bool]
    needs: list[frozenset[int]]
    # Its formula, or its terms and bounds, with the inlined stages written out.
    body: list[Expr]
    facts: Facts
    # Whether it runs once in each time step of a scan.
    is_in_scan: bool = False
    accesses: list[Access] = field(default_factory=list)
    # For each element, or each term.
    operations: float = 0
    # A part of those, by the axes that they depend on.
    operations_by_axes: dict[frozenset[int], float] = field(default_factory=dict)
    # The size of the widest values that it computes with, and the axes that are used as values.
    value_bytes: int = 4
    valued_axes: frozenset[int] = frozenset()
    readers: list["Node"] = field(default_factory=list)
    # Whether it must be computed whole, at the root.
    is_pinned: bool = False
    # Whether the caller has given a typical value for each symbolic size in its ranges.
    has_given_sizes: bool = False
    # Whether it is pinned only as a result, which its readers' tiles may write as they go.
    may_write_through: bool = False
    # Of a scatter: the axes that are solved.
    scattered: frozenset[int] = frozenset()

    @property
    def rank(self) -> int:
        return len(self.op.axis)

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def reduce_axes(self) -> range:
        return range(self.rank, len(self.extents))

    @property
    def terms(self) -> int:
        return math.prod(self.extents[self.rank :])

    @property
    def element_bytes(self) -> int:
        return sum(each.dtype.bytes for each in self.op.outputs)

    @property
    def positions(self) -> dict[Var, int]:
        return {axis.var: at for at, axis in enumerate(self.op.axis + self.op.reduce_axis)}

    @property
    def may_reorder(self) -> bool:
        """Whether its terms may be taken in any order."""
        reduction = self.op.reduction
        return reduction is not None and reduction.combiner.is_built_in and not self.has_calls

    @property
    def has_calls(self) -> bool:
        return any(each.has_calls for each in self.op.body)

    @property
    def is_float32_sum(self) -> bool:
        if self.op.reduction is None:
            return False
        combiner = self.op.reduction.combiner.accumulating
        return any(combiner.totals[at].dtype == "float32" for at in combiner.plain_sums)

    def axis_name(self, axis: int) -> str:
        return (self.op.axis + self.op.reduce_axis)[axis].name


class Graph:
    def __init__(
        self,
        schedule: Schedule,
        unit_strides: Mapping[Tensor, int],
        forced: Collection[Stage] = (),
        sizes: Mapping[Var, int] | None = None,
        done: Collection[Stage] = (),
        storing: float = _STORING,
    ) -> None:
        """`unit_strides` has the strided arguments. `forced` stages are inlined if they can be.

        Those that are `done` have their schedules already. `storing` is the cost of a temporary's
        element, in operations.
        """
        inputs = [e.op.output(0) for e in schedule.stages if isinstance(e.op, PlaceholderOp)]
        self.schedule, self.sizes = schedule, Sizes(inputs, sizes or {})
        # For each tensor whose last dimension is not known to be the contiguous one: that, or -1.
        self.unit_strides = dict(unit_strides)
        self._storing = storing
        self.inlined: dict[Stage, str] = {}
        # Consumers first.
        self.nodes: list[Node] = []
        self.node_of: dict[Operation, Node] = {}
        # A state that no update reads has no stage.
        read = [
            e for op in self._scans for e in op.state_placeholder if e.op in schedule.graph.by_op
        ]
        states = [schedule[each] for each in read]
        cells = schedule.graph.downstream(states) & schedule.graph.upstream(
            schedule[each] for op in self._scans for each in op.update
        )
        others = dict.fromkeys(
            e for e in schedule.stages if e in done or not isinstance(e.op, ComputeOp)
        )
        whole = {e.op for each in others for e in each.op.input_tensors}
        pinned, outputs = {*schedule.outputs, *whole}, schedule.outputs
        covered = wholly_read(producers_first(outputs), outputs) if len(outputs) > 1 else {}
        reading: dict[Operation, list[Node]] = {}
        for stage in reversed(schedule.stages):
            if stage in others:
                continue
            node, readers = self.new_node(stage), reading.get(stage.origin_op, [])
            node.is_in_scan, node.is_pinned = stage in cells, stage.origin_op in pinned
            node.may_write_through = stage.origin_op in covered and stage.origin_op not in whole
            if node.op.tag != RAGGED and not (node.is_in_scan and node.is_pinned):
                node.scattered = frozenset(node.positions[e.var] for e in solved_axes(node.op))
            if node.is_pinned or not self._inline(node, readers, stage in forced):
                node.readers = readers
                self.nodes.append(node)
                self.node_of[stage.origin_op] = node
                readers = [node]
            for op in dict.fromkeys(each.op for each in node.op.input_tensors):
                reading[op] = list(dict.fromkeys([*reading.get(op, []), *readers]))
        for node in self.nodes:
            if node.is_in_scan and any(node.op.shape[:1] == op.shape[:1] for op in self._scans):
                node.extents[0] = 1
            self.describe(node)
        # These have a rule of their own, and are in no group.
        self.scatters = [each for each in self.nodes if each.scattered]
        self.nodes = [each for each in self.nodes if not each.scattered]

    @property
    def _scans(self) -> list[ScanOp]:
        return [each.op for each in self.schedule.stages if isinstance(each.op, ScanOp)]

    def new_node(self, stage: Stage) -> Node:
        op = indexed(stage.op)
        ranges = root_ranges(op)
        positions: dict[Var, int] = {e.var: at for at, e in enumerate(op.axis + op.reduce_axis)}
        middles: dict[Var, int] = {}
        extents, needs, forms = [], [], []
        for axis, span in ranges.items():
            extents.append(self.sizes.of(span.extent, middles))
            if op.tag == RAGGED and extents[-1] >= 2**31 - 1:
                extents[-1] = _TYPICAL_SPARSE_ROW
            middles[axis.var] = extents[-1] // 2
            # A start that moves with a spatial axis is only an offset in the indices.
            used = span.extent.variables | (span.min.variables - {e.var for e in op.axis})
            needs.append(frozenset(positions[e] for e in used if e in positions))
            if not varies(span.extent):
                position = Linear.of(position_of(axis))
                forms += [position, Linear.of(span.extent) - 1 - position]
        body = op.body
        if isinstance(reduction := op.body[0], Reduce):
            # Each axis counts from zero.
            starts = {
                a: Binary(Op.ADD, span.min, position_of(a))
                for a, span in ranges.items()
                if a.reduces
            }
            terms = map(axis_binding(dict(starts)), (*reduction.source, reduction.condition))
            body = [*terms, *reduction.operands[: 2 * len(reduction.axis)], *reduction.init]
        is_exact = [isinstance(span.extent, IntImm) for span in ranges.values()]
        node = Node(stage, op, extents, is_exact, needs, body, Facts().given(forms))
        node.has_given_sizes = all(e.extent.variables <= self.sizes.given for e in ranges.values())
        return node

    def _inline(self, node: Node, readers: list[Node], is_forced: bool) -> bool:
        """Inline a stage if computing it at each use costs no more than storing it."""
        is_kept = node.op.reduction is not None or node.has_calls or node.stage.plan.is_packed
        if is_kept or not readers:
            return False
        if not node.is_in_scan and any(each.is_in_scan for each in readers):
            self.describe(node)
            if any(
                e.stride(0) == 1 and e.stride(node.rank - 1) not in (0, 1) for e in node.accesses
            ):
                return False  # Each step would read a column. Transposed whole, it reads a row.
        outputs = node.stage.origin_op.outputs
        uses = {e: [load for load in loads(e.body) if load.source in outputs] for e in readers}
        size, nodes = math.prod(node.extents), sum(1 for _ in post_order(node.body))
        repeats = sum(self._evaluations(e, load) for e in readers for load in uses[e]) / size
        cost = operation_count(node.body) + max(len(loads(node.body)) - 1, 0)
        if node.op.num_outputs > 1:
            repeats /= node.op.num_outputs
        for reader, own in uses.items():
            if (
                cost
                and sum(1 for _ in post_order(reader.body)) + nodes * len(own) > _MOST_INLINED_NODES
            ):
                return False
        if not is_forced and cost * (repeats - 1) > self._storing:
            return False
        for reader in readers:
            expand = load_rewriter(lambda load, facts=reader.facts: _expanded(node, load, facts))  # type: ignore[misc]
            reader.body = [expand(each) for each in reader.body]
        self.inlined[node.stage] = (
            "it is computed as it is packed"
            if is_forced
            else "each element is used about once"
            if repeats < 1.5
            else "computing it again is cheaper than storing it"
        )
        return True

    @staticmethod
    def _evaluations(reader: Node, load: Load) -> int:
        """How often the reader would compute it: not in the inner loops that it ignores."""
        used = [at for var, at in reader.positions.items() if var in load.variables]
        if reader.scattered:
            loops = {*used, *reader.reduce_axes} - reader.scattered
            return math.prod(reader.extents[at] for at in loops)
        is_hoisted = reader.op.reduction is None or max(used, default=0) < reader.rank
        return math.prod(
            reader.extents[: max(used, default=-1) + 1] if is_hoisted else reader.extents
        )

    def shape(self, tensor: Tensor) -> list[int]:
        node = self.node_of.get(tensor.op)
        return node.extents[: node.rank] if node else [self.sizes.of(each) for each in tensor.shape]

    def strides(self, tensor: Tensor) -> list[int]:
        """Those that are not known are made up, and differ from any product of sizes."""
        order, unit = list(range(tensor.ndim)), self.unit_strides.get(tensor)
        strides, stride = [0] * tensor.ndim, 67 if unit == -1 else 1
        if unit is not None and unit >= 0:
            order.append(order.pop(unit))
        for at in reversed(order):
            strides[at] = stride
            is_known = unit is None and isinstance(tensor.shape[at], IntImm)
            stride = stride * self.sizes.of(tensor.shape[at]) + (0 if is_known else 67)
        return strides

    def copy_of(self, node: Node, unit_stride: int) -> Node:
        """The stage as a copy of a tensor of its shape, which is contiguous along `unit_stride`."""
        op = indexed(node.stage.op)
        source = PlaceholderOp(op.name, op.shape, [op.outputs[0].dtype]).output(0)
        if unit_stride != node.rank - 1:
            self.unit_strides[source] = unit_stride
        spatial = node.extents[: node.rank], node.is_exact[: node.rank], node.needs[: node.rank]
        copy = Node(
            node.stage, op, *spatial, [Load(source, [*map(position_of, op.axis)])], node.facts
        )
        self.describe(copy)
        return copy

    def describe(self, node: Node) -> None:
        positions, reduction = node.positions, node.op.reduction
        body = [load_rewriter(lambda load: _simplified(load, node.facts))(e) for e in node.body]
        certain = set(certain_loads(body))
        node.accesses = [
            access_of(load, self.strides(load.source), positions, node.facts, load not in certain)
            for load in loads(body)
            if isinstance(load.source, Tensor)
        ]
        node.operations, values = operation_count(body), values_in(body)
        node.operations_by_axes = {}
        for each in values:
            used = frozenset(positions[var] for var in each.variables if var in positions)
            node.operations_by_axes[used] = node.operations_by_axes.get(used, 0) + weight_of(each)
        if reduction is not None:
            is_fused = is_product(reduction.source[0]) and reduction.combiner.plain_sums
            node.operations += operation_count(reduction.combiner.results) - bool(is_fused)
        dtypes = [e.dtype for e in values if e.has_loads and not e.dtype.is_bool]
        node.value_bytes = max(
            max(each.scalar.bytes, 4 * each.is_float)
            for each in (*dtypes, *(e.dtype for e in node.op.outputs))
        )
        outside = post_order(body, lambda each: () if isinstance(each, Load) else each.operands)
        node.valued_axes = frozenset(
            positions[e] for e in outside if isinstance(e, AxisVar) and e in positions
        )


def _simplified(load: Load, facts: Facts) -> Load:
    return Load(load.source, [simplify(index, facts) for index in load.indices])


def _expanded(node: Node, load: Load, facts: Facts) -> Expr:
    source = load.source
    if not isinstance(source, Tensor) or source.op is not node.stage.origin_op:
        return load
    bind = axis_binding(dict(zip(node.op.axis, load.indices, strict=True)))
    return load_rewriter(lambda each: _simplified(each, facts))(bind(node.body[source.value_index]))
