"""The GPU's rules. From the outputs back, each stage that is stored becomes one kind of kernel."""

import math
from collections.abc import Collection, Mapping

from treadle.autoscheduler.gpu import products, rows, tensor_cores, tiles
from treadle.autoscheduler.gpu.attention import schedule_attention
from treadle.autoscheduler.gpu.threads import BLOCK, bind, fused
from treadle.autoscheduler.graph import Graph, Node
from treadle.autoscheduler.plans import Chooser
from treadle.autoscheduler.scatter import schedule_scatter_for_gpu
from treadle.ir.expr import Var
from treadle.lowering.coverage import valid_everywhere
from treadle.schedule.schedule import Schedule
from treadle.schedule.stage import Stage
from treadle.target.gpu import Gpu
from treadle.tensor.nesting import RAGGED
from treadle.tensor.operation import Tensor, producers_first
from treadle.tensor.scan import ScanOp

# Writing an element to device memory and reading it again costs about this many operations.
_STORING = 40
# A product's block fetches an operand's element once for about this many uses.
_USES_PER_FETCH = 128
_MOST_MEMBERS = 12


class GpuScheduler:
    def __init__(
        self,
        schedule: Schedule,
        gpu: Gpu,
        unit_strides: Mapping[Tensor, int],
        sizes: Mapping[Var, int] | None,
        chooser: Chooser,
    ) -> None:
        self._schedule, self._gpu, self._chooser = schedule, gpu, chooser
        self._unit_strides, self._sizes = unit_strides, sizes
        self._valid = valid_everywhere(producers_first(schedule.outputs), schedule.outputs)
        self._done = schedule_attention(schedule, gpu, sizes or {})
        self._analyse(())
        forced = [stage for each in self._products.values() for stage in self._fetched(each)]
        is_split = False
        for node in self._graph.nodes:
            if node not in self._products and not self._is_plain(node):
                is_split |= self._note(node.stage, rows.split_terms(node, self._graph, gpu))
        if forced or is_split:
            self._analyse(forced)

    def _note(self, stage: Stage, reason: str | None) -> bool:
        self._schedule.reasons += [(stage.origin_op, reason)] if reason else []
        return bool(reason)

    def _analyse(self, forced: Collection[Stage]) -> None:
        known = self._unit_strides, forced, self._sizes, self._done, _STORING
        self._graph = graph = Graph(self._schedule, *known)
        # Padded tiles may compute elements that no reader asks for.
        self._products = {
            node: found
            for node in graph.nodes
            if not self._is_plain(node) and node.stage.origin_op in self._valid
            if (found := products.product_of(node)) is not None
        }

    def _fetched(self, product: products.Product) -> list[Stage]:
        """The producers that are cheaper to compute at each fetch than to store."""
        found, node = [], product.node
        for access in node.accesses:
            producer = self._graph.node_of.get(access.tensor.op)
            if producer is not None and producer.readers == [node]:
                fetches = math.prod(node.extents) / math.prod(producer.extents) / _USES_PER_FETCH
                if producer.operations * (fetches - 1) <= _STORING:
                    found.append(producer.stage)
        return found

    @staticmethod
    def _is_plain(node: Node) -> bool:
        """Whether only a thread for each element is sure to suit it."""
        tensors = (*node.op.outputs, *(each.tensor for each in node.accesses))
        is_odd = any(each.op.tag == RAGGED or each.dtype.lanes > 1 for each in tensors)
        return is_odd or node.is_in_scan or node.has_calls

    def _candidates(self, root: Node, placed: set[Node]) -> list[Node]:
        """The producers that only the root reads, directly or not. Consumers come first."""
        inside, found = {root}, list[Node]()
        for node in self._graph.nodes:
            is_free = not (node in placed or node in self._products or self._is_plain(node))
            may_move = is_free and (not node.is_pinned or node.may_write_through)
            if may_move and node.readers and inside.issuperset(node.readers):
                inside.add(node)
                found.append(node)
        return found[:_MOST_MEMBERS]

    def apply(self) -> None:
        graph, placed = self._graph, set[Node]()
        for stage, reason in reversed(graph.inlined.items()):
            stage.compute_inline()
            self._note(stage, f"it is inlined: {reason}")
        for node in reversed(graph.scatters):
            self._note(node.stage, schedule_scatter_for_gpu(node, graph))
        for node in (each for each in graph.nodes if each.op.tag != RAGGED):
            if node not in placed:
                placed.update([node, *self._kernel(node, placed)])

    def _kernel(self, root: Node, placed: set[Node]) -> list[Node]:
        """Gives the producers that are computed in it."""
        graph, gpu, chooser, stage = self._graph, self._gpu, self._chooser, root.stage
        if self._is_plain(root):
            scans = [each.op for each in self._schedule.stages if isinstance(each.op, ScanOp)]
            is_update = any(stage.op is each.op for op in scans for each in op.update)
            block, thread = stage.split(fused(stage, stage.op.axis[is_update:]), BLOCK)
            bind(stage, block_x=block, thread_x=thread)
            self._note(stage, "each of its elements has a thread")
            return []
        for node, product in self._products.items():
            if node is root or (root not in self._products and products.epilogue_axes(root, node)):
                if dtype := tensor_cores.operand_dtype(product, gpu):
                    known = product, root, dtype, graph, gpu, chooser
                    self._note(node.stage, tensor_cores.schedule_on_tensor_cores(*known))
                else:
                    reason = products.schedule_product(product, root, graph, gpu, chooser)
                    self._note(node.stage, reason)
                return [node]
        candidates = self._candidates(root, placed)
        found = rows.rows_of(root, candidates)
        is_long = any(rows.runs_along(each) for each in (root, *found.members))
        if not is_long and (tiled := tiles.tiles_of(root, candidates, graph)) is not None:
            self._note(stage, tiles.schedule_tiles(tiled, graph))
            return tiled.members
        self._note(stage, rows.schedule_rows(found, graph, gpu, chooser))
        for node in found.members:
            self._note(node.stage, f"it is computed for each row of {root.name}, in registers")
        return found.members
