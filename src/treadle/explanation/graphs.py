"""Draw a directed acyclic graph in columns, from left to right."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from treadle.explanation.elements import tag
from treadle.explanation.words import printable

_HEIGHT, _ROW_GAP, _COLUMN_GAP, _PADDING, _MARGIN = 36, 8, 40, 9, 3
# The widths of a character in the two lines of a box.
_TITLE_WIDTH, _DETAIL_WIDTH = 7.3, 6.1
_LONGEST_LABEL = 32
# An edge keeps clear of the boxes in the columns that it crosses, until this many places are kept.
_MOST_WAYPOINTS = 4000


@dataclass(frozen=True)
class Node:
    title: str
    detail: str
    kinds: str
    link: str | None = None
    tooltip: str = ""


@dataclass(eq=False)
class _Slot:
    """The place of a node in a column, or of an edge that passes through it."""

    node: Node | None
    after: list["_Slot"]
    left: float = 0
    right: float = 0
    middle: float = 0

    @property
    def height(self) -> float:
        return _HEIGHT if self.node else 2


def _short(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"


def _width(node: Node | None) -> float:
    if node is None:
        return 0
    title, detail = len(_short(node.title)), len(_short(node.detail))
    return max(title * _TITLE_WIDTH, detail * _DETAIL_WIDTH) + 2 * _PADDING


def _columns(
    nodes: Mapping[Hashable, Node], edges: Sequence[tuple[Hashable, Hashable]]
) -> list[list[_Slot]]:
    """From the last column to the first. Each node stands as far right as it can."""
    targets: dict[Hashable, list[Hashable]] = defaultdict(list)
    for source, target in dict.fromkeys(edges):
        targets[source].append(target)
    slots = {key: _Slot(node, []) for key, node in nodes.items()}
    ranks: dict[Hashable, int] = {}
    for key in reversed(list(nodes)):
        ranks[key] = max([ranks[each] + 1 for each in targets[key]], default=0)
    columns: list[list[_Slot]] = [[] for _ in range(max(ranks.values()) + 1)]
    room = _MOST_WAYPOINTS
    for key, slot in slots.items():
        columns[ranks[key]].append(slot)
        for target in targets[key]:
            following, between = slots[target], range(ranks[target] + 1, ranks[key])
            for rank in between if len(between) <= room else ():
                following, room = _Slot(None, [following]), room - 1
                columns[rank].append(following)
            slot.after.append(following)
    return columns


def _stack(column: list[_Slot]) -> None:
    """Put each slot level with those that it leads to, as far as its neighbours allow."""
    for slot in column:
        slot.middle = sum(each.middle for each in slot.after) / max(len(slot.after), 1)
    column.sort(key=lambda slot: slot.middle)
    wanted = sum(slot.middle for slot in column)
    for above, below in itertools.pairwise(column):
        below.middle = max(
            below.middle, above.middle + (above.height + below.height) / 2 + _ROW_GAP
        )
    drift = (sum(slot.middle for slot in column) - wanted) / len(column)
    for slot in column:
        slot.middle -= drift


def _edges(slot: _Slot) -> Iterator[Element]:
    for end in slot.after:
        bend, level, start = (slot.right + end.left) / 2, end.middle, slot.middle
        path = f"M{slot.right:.0f} {start:.0f}C{bend:.0f} {start:.0f} {bend:.0f} {level:.0f} "
        if end.node is None:
            yield tag("path", "edge", d=f"{path}{end.left:.0f} {level:.0f}H{end.right:.0f}")
        else:
            yield tag("path", "edge", d=f"{path}{end.left - 5:.0f} {level:.0f}")
            yield tag("path", "arrow", d=f"M{end.left:.0f} {level:.0f}l-6 -3.5v7z")


def _box(slot: _Slot, node: Node) -> Element:
    left, top = round(slot.left), round(slot.middle - _HEIGHT / 2)
    group = tag(
        "g",
        f"node {node.kinds}",
        tag("title", "", node.tooltip or f"{node.title}: {node.detail}"),
        tag("rect", x=left, y=top, width=round(slot.right) - left, height=_HEIGHT, rx=6),
        tag("text", "node-title", _short(node.title), x=left + _PADDING, y=top + 15),
        tag("text", "node-detail", _short(node.detail), x=left + _PADDING, y=top + 29),
    )
    return group if node.link is None else tag("a", "", group, href=node.link)


def graph(
    nodes: Mapping[Hashable, Node], edges: Sequence[tuple[Hashable, Hashable]], label: str
) -> Element:
    """Every edge leads to a later node. Those that lead nowhere keep their order, top down."""
    columns = _columns(nodes, edges)
    for column in columns:
        _stack(column)
    slots = [slot for column in columns for slot in column]
    top = min(slot.middle - slot.height / 2 for slot in slots) - _MARGIN
    left: float = _MARGIN
    for column in reversed(columns):
        right = left + max(_width(slot.node) for slot in column)
        for slot in column:
            slot.left, slot.right, slot.middle = left, right, slot.middle - top
        left = right + _COLUMN_GAP
    width = round(left - _COLUMN_GAP + _MARGIN)
    height = round(max(slot.middle + slot.height / 2 for slot in slots) + _MARGIN)
    # It may shrink a little to fit, and then scrolls.
    least = f"min-width:{round(width * 0.72)}px;max-width:{width}px"
    drawing = tag(
        "svg",
        "graph",
        map(_edges, slots),
        (_box(slot, slot.node) for slot in slots if slot.node),
        viewBox=f"0 0 {width} {height}",
        style=least,
        role="img",
        aria_label=label,
    )
    return tag("div", "scroll", drawing)
