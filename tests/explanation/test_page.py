"""The HTML page of an explanation is self-contained, escapes names, and draws the right regions."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest
from support.common import matmul
from support.explanations import transposition

from treadle import te
from treadle.errors import ArgumentError
from treadle.explanation import explain, page

TAGS = """html head meta title style body main nav article header section div span details summary
h1 h2 h3 h4 a b i figure figcaption svg g path rect text"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def having(self, kind):
        return [e for _, e in self.elements if f"treadle-{kind}" in e.get("class", "").split()]


def cells(path, shape):
    """The cells that a path of rectangles covers."""
    covered = np.zeros(shape, bool)
    for left, top, right, height in re.findall(r"M(\d+) (\d+)H(\d+)v(\d+)", path["d"]):
        covered[int(top) : int(top) + int(height), int(left) : int(right)] = True
    return covered


def pictures(explanation):
    """For each picture, the cells of the block and of the thread."""
    shown = Page(explanation.html())
    shapes = [tuple(map(int, each["viewbox"].split()[:1:-1])) for each in shown.having("cells")]
    paths = ([each for each in shown.having(kind) if "d" in each] for kind in ("outer", "inner"))
    return [(cells(a, shape), cells(b, shape)) for shape, a, b in zip(shapes, *paths, strict=True)]


def marked(shape, *index):
    array = np.zeros(shape, bool)
    array[index] = True
    return array


def test_a_page_needs_nothing_else_and_its_links_lead_somewhere():
    html = page([explain(*transposition(96)), explain(*matmul(4, 4, 4))], "two")
    shown = Page(html)
    assert {name for name, _ in shown.elements} <= set(TAGS.split())
    assert not re.search(r"https?:|url\(|@import|\bsrc=", html)
    ids = [each["id"] for _, each in shown.elements if "id" in each]
    links = {each["href"] for _, each in shown.elements if "href" in each}
    assert len(ids) == len(set(ids)) and links and links <= {f"#{each}" for each in ids}
    assert "Nothing was built." in page([])
    with pytest.raises(ArgumentError, match="list of what"):
        page(explain(*matmul(4, 4, 4)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ['</style><script>alert("x")</script>', '"><img onerror=x>&amp;', "\x1b[2J\n\ud800{}"]
)
def test_names_stay_text(name):
    n = te.var(name)
    x, k = te.placeholder((n, 9), name=name), te.reduce_axis((0, 9), name)
    middle = te.compute(x.shape, lambda i, j: te.exp(x[i, j]), name=name)
    y = te.compute((n,), lambda i: te.sum(middle[i, k] + middle[0, k], axis=k), name=name)
    s = te.create_schedule(y.op)
    s[middle].compute_at(s[y], s[y].split(k, 4)[0])
    explanation = explain(s, [x, y], name=name)
    assert str(explanation).replace("\n", "").isprintable()
    for html in (page([explanation] * 2, name), explanation._repr_html_()):
        shown = Page(html.encode().decode())
        assert {tag for tag, _ in shown.elements} <= set(TAGS.split())
        assert not any(key.startswith("on") for _, each in shown.elements for key in each)
        assert repr(name)[1:-1].replace("\\'", "'") in "".join(shown.texts)


def test_a_notebook_gets_no_style_or_anchor_that_reaches_outside():
    html = explain(*transposition(96))._repr_html_()
    assert not re.search(r"<(html|head|body)\b| id=| href=", html)
    styles = re.sub(r"/\*.*?\*/", "", re.search(r"<style>(.*)</style>", html, re.DOTALL)[1])
    groups = [each for each in re.findall(r"([^{}]+)\{", styles) if "@" not in each]
    selectors = [each.strip() for group in groups for each in group.split(",")]
    assert len(selectors) > 40 and all(each.startswith(".treadle-") for each in selectors)


def test_the_graph_and_the_trees_have_every_stage_and_axis():
    html = explain(*transposition(96)).html()
    graph, tile_tree, y_tree = re.findall(r'<svg class="treadle-graph".*?</svg>', html)

    def parts(drawing):
        titles = re.findall(r'node-title"[^>]*>([^<]*)', drawing)
        return sorted(titles), drawing.count("treadle-arrow")

    assert parts(graph) == (["x", "x.shared", "y"], 2)
    assert parts(tile_tree) == (["ax0", "ax0.inner", "ax0.outer", "ax1"], 2)
    assert len(parts(y_tree)[0]) == 8 and parts(y_tree)[1] == 6


def test_the_elements_of_a_block_and_of_a_thread():
    """Block (1, 1) and thread (1, 1), which takes every eighth row."""
    read, filled, drained, written = pictures(explain(*transposition(96)))
    for outer, inner in (read, written):
        assert (outer == marked((96, 96), slice(32, 64), slice(32, 64))).all()
        assert (inner == marked((96, 96), slice(33, 64, 8), 33)).all()
    assert filled[0].all() and (filled[1] == marked((32, 32), slice(1, 32, 8), 1)).all()
    assert drained[0].all() and (drained[1] == filled[1].T).all()


def test_the_elements_of_an_iteration_on_a_cpu():
    s, (a, b, c) = matmul(12, 10, 15)
    s[c].parallel(s[c].tile(*c.op.axis, 4, 5)[0])
    written, _, of_a, of_b = pictures(explain(s, [a, b, c]))
    assert (written[0] == marked((12, 15), slice(4, 8))).all()
    assert (written[1] == marked((12, 15), slice(4, 8), slice(5, 10))).all()
    assert (of_a[1] == marked((12, 10), slice(4, 8))).all()
    assert of_b[0].all() and (of_b[1] == marked((10, 15), slice(None), slice(5, 10))).all()


def test_saving(tmp_path):
    explanation = explain(*transposition(96))
    explanation.save(tmp_path / "a.html")
    explanation.save(str(tmp_path / "a.txt"))
    assert (tmp_path / "a.html").read_text("utf-8") == explain(*transposition(96)).html()
    assert (tmp_path / "a.txt").read_text("utf-8") == f"{explanation}\n"
    with pytest.raises(ArgumentError, match="cannot save"):
        explanation.save(tmp_path / "missing" / "a.html")
