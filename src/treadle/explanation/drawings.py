"""The pictures: the graph of stages, a stage's tree of axes, and the elements that are touched."""

import itertools
from collections.abc import Callable, Hashable
from xml.etree.ElementTree import Element

import numpy as np

from treadle.arith.simplify import simplify
from treadle.explanation.elements import tag
from treadle.explanation.findings import Findings
from treadle.explanation.footprints import Cells, Footprint
from treadle.explanation.graphs import Node, graph
from treadle.ir.expr import Indexable
from treadle.lowering.nest import Nest
from treadle.lowering.record import Layout
from treadle.lowering.stages import LoweredStage
from treadle.schedule.relations import Fuse, Split, ends
from treadle.tensor.operation import PlaceholderOp

# The side of a picture of elements, the largest cell, and the smallest that is outlined.
_SIDE, _LARGEST_CELL, _SMALLEST_RULED = 150, 14, 4


def stage_graph(
    findings: Findings,
    layout: Layout,
    colour: Callable[[LoweredStage], str],
    link: Callable[[LoweredStage], str | None],
) -> Element:
    words, nests = findings.study.words, layout.regions.nests
    nodes: dict[Hashable, Node] = {}
    edges: list[tuple[Hashable, Hashable]] = []
    makers: dict[Indexable, Hashable] = {}
    for stage in layout.program.stages:
        declared = () if stage.tensors else stage.declared.input_tensors
        for tensor in (*stage.op.input_tensors, *declared):
            if isinstance(tensor.op, PlaceholderOp) and tensor not in makers:
                name, detail = tensor.name, "the scan's earlier rows"
                if tensor in layout.whole:
                    name, detail = words.name(tensor), words.element(tensor.dtype, tensor.shape)
                nodes[tensor], makers[tensor] = Node(name, detail, "input"), tensor
            edges += [(makers[tensor], stage)] if tensor in makers else []
        nest, kinds = nests.get(stage), colour(stage)
        if nest is None:
            detail, kinds = "inlined" if stage.inlined else "never computed", f"{kinds} absent"
        elif nest.host is None:
            detail = "at the root"
        else:
            loops = nest.host.loops[: nest.placement.level]
            detail = f"at {words.loop(loops[-1].var) if loops else words.stage(nest.host.stage)}"
            detail = detail if nest.scope.is_device_memory else f"{nest.scope.name}, {detail}"
        report = findings.stages[stage]
        nodes[stage] = Node(
            report.name, detail, kinds, link(stage), f"{report.name}: {report.place}"
        )
        makers |= dict.fromkeys(stage.tensors or stage.declared.outputs, stage)
    return graph(nodes, edges, "The stages, and which reads which")


def axis_tree(findings: Findings, nest: Nest, colour: str) -> Element:
    """The loops are on the right, outermost first."""
    words, plan = findings.study.words, nest.stage.plan
    nodes: dict[Hashable, Node] = {}
    edges: list[tuple[Hashable, Hashable]] = []
    for relation in plan.relations:
        consumed, made = ends(relation)
        edges += itertools.product(consumed, made)
        match relation:
            case Split(size=size, sizes_inner=sizes_inner):
                fate = f"split {'by' if sizes_inner else 'into'} {words.text(size)}"
            case _:
                fate = "fused" if isinstance(relation, Fuse) else "rebased"
        for axis in consumed:
            extent = words.text(simplify(nest.extents[axis], nest.placement.facts))
            tooltip = f"{axis.name} {plan.fates.get(axis, fate)}"
            nodes[axis] = Node(axis.name, f"{extent}, {fate}", "input", tooltip=tooltip)
    for loop, report in zip(nest.loops, findings.stages[nest.stage].loops, strict=True):
        is_plain = report.binding == "serial"
        detail = str(report.extent) + ("" if is_plain else f", {report.binding}")
        nodes[loop.axis] = Node(report.name, detail, colour + ("" if is_plain else " marked"))
    return graph(nodes, edges, "How the loops derive from the axes")


def _outline(cells: Cells) -> str:
    """A path of rectangles: each run of cells, over all the rows that repeat it."""
    path, top = [], 0
    for _, group in itertools.groupby(cells, np.ndarray.tobytes):
        rows = list(group)
        edges = np.flatnonzero(np.diff(rows[0], prepend=False, append=False))
        for start, end in edges.reshape(-1, 2):
            path.append(f"M{start} {top}H{end}v{len(rows)}H{start}z")
        top += len(rows)
    return "".join(path)


def footprint(picture: Footprint) -> Element:
    rows, columns = picture.outer.shape
    cell = min(_SIDE / max(rows, columns), _LARGEST_CELL)
    rules = [f"M0 {at}H{columns}" for at in range(1, rows)]
    rules += [f"M{at} 0V{rows}" for at in range(1, columns)]
    # The short side of a long strip is stretched, so that its cells can be seen.
    height, width = (
        round(max(n * cell, min(n * _LARGEST_CELL, _SIDE / 3))) for n in (rows, columns)
    )
    verb = "written" if picture.writes else "read"
    drawing = tag(
        "svg",
        "cells unsure" if picture.remark else "cells",
        tag("path", "outer", d=_outline(picture.outer)),
        tag("path", "inner", d=_outline(picture.inner)),
        tag("path", "rules", d="".join(rules)) if cell >= _SMALLEST_RULED else None,
        viewBox=f"0 0 {columns} {rows}",
        width=width,
        height=height,
        preserveAspectRatio="none",
        role="img",
        aria_label=f"The elements that are {verb}",
    )
    spans = ["*"] * len(picture.shape)
    for at, shown in zip(picture.dimensions[::-1], (picture.columns, picture.rows), strict=False):
        spans[at] = f"{shown.start}:{shown.stop}"
    return tag(
        "figure",
        "footprint",
        tag("figcaption", "", tag("b", "code", picture.name), f" {verb}"),
        drawing,
        tag("div", "small code", f"[{', '.join(spans)}]"),
        tag("div", "small", f"of {' x '.join(map(str, picture.shape))}"),
        tag("div", "small", picture.remark) if picture.remark else None,
    )
