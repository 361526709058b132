"""HTML and SVG as trees, so that no text is ever taken for markup."""

from collections.abc import Iterable
from typing import TypeAlias
from xml.etree.ElementTree import Element

from treadle.explanation.words import printable

Child: TypeAlias = Element | str | Iterable["Child"] | None


def tag(name: str, kinds: str = "", *children: Child, **attributes: object) -> Element:
    """`kinds` are classes, which get a prefix so that a notebook's own styles do not apply."""
    element = Element(name)
    if kinds:
        element.set("class", " ".join(f"treadle-{kind}" for kind in kinds.split()))
    for key, value in attributes.items():
        if value is not None:
            element.set(
                key.replace("_", "-"), f"{value:.5g}" if type(value) is float else str(value)
            )
    _append(element, children)
    return element


def _append(parent: Element, child: Child) -> None:
    if isinstance(child, Element):
        parent.append(child)
    elif isinstance(child, str) and len(parent):
        parent[-1].tail = (parent[-1].tail or "") + printable(child)
    elif isinstance(child, str):
        parent.text = (parent.text or "") + printable(child)
    elif child is not None:
        for each in child:
            _append(parent, each)
