"""An explanation as HTML, with no script and nothing to fetch."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from treadle.explanation import drawings
from treadle.explanation.elements import Child, tag
from treadle.explanation.findings import Findings
from treadle.explanation.footprints import FootprintFinder
from treadle.explanation.kernels import is_wasteful
from treadle.explanation.listing import Line, Listing
from treadle.explanation.owners import Site
from treadle.explanation.reports import GuardReport, KernelReport, LoopReport, Loss, Traffic
from treadle.explanation.text import launch_shape, loop_origin, shared_memory, time_share
from treadle.explanation.words import amount, figure, printable
from treadle.lowering.stages import LoweredStage

_COLOURS = 8
# Later nests have their code and their facts, but no pictures of elements.
_MOST_DRAWN_NESTS = 40
_MOST_OPEN_LOSSES, _MOST_ACCESSES = 6, 24
_KEYWORDS = re.compile(r"^(for|if|else|while|with|barrier)\b")
# Nothing loads and nothing runs, whatever the page holds.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_PAGE_STYLE = (
    "body{margin:0;background:#f5f6f8}@media(prefers-color-scheme:dark){body{background:#14171c}}"
)


@functools.cache
def _styles() -> str:
    return resources.files(__package__).joinpath("page.css").read_text("utf-8")


def _style(text: str) -> Element:
    element = Element("style")
    element.text = text
    return element


def _html(root: Element) -> str:
    return tostring(root, encoding="unicode", method="html")


def fragment(findings: Findings) -> str:
    """For a notebook, which may show it many times, so it has no anchors."""
    return _html(tag("div", "root", _style(_styles()), _Writer(findings, None).article()))


def document(explanations: Sequence[Findings], title: str) -> str:
    head = tag(
        "head",
        "",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", "", f"{title}, explained"),
        _style(_styles() + _PAGE_STYLE),
    )
    contents: Child = None
    if len(explanations) != 1:
        names = [f"{each.study.function.name} for {each.study.target}" for each in explanations]
        links = [tag("a", "chip code", name, href=f"#f{at}") for at, name in enumerate(names)]
        contents = tag("nav", "contents", tag("h1", "name", title), links or "Nothing was built.")
    articles = [_Writer(each, f"f{at}").article() for at, each in enumerate(explanations)]
    body = tag("body", "", tag("main", "root page", contents, articles))
    return f"<!DOCTYPE html>\n{_html(tag('html', '', head, body, lang='en'))}\n"


def _fields(*fields: tuple[str, Sequence[Child]]) -> Element:
    rows = [
        [tag("div", "label", label), tag("div", "value", [tag("div", "", each) for each in given])]
        for label, values in fields
        if (given := [each for each in values if each is not None and each != ""])
    ]
    return tag("div", "fields", rows)


def _code(text: str) -> Element | None:
    return tag("span", "code", text) if text else None


def _loops(loops: Sequence[LoopReport]) -> Element | None:
    rows = [
        [
            tag("span", "code", f"{e.name} < {e.extent}"),
            tag(
                "span", "", tag("span", "faint" if e.binding == "serial" else "binding", e.binding)
            ),
            tag("span", "faint", loop_origin(e)),
        ]
        for e in loops
    ]
    return tag("div", "loops", rows) if rows else None


def _guard(guard: GuardReport) -> Child:
    fate = f" ({guard.fate})" if guard.fate else ""
    return [_code(guard.condition), tag("div", "faint", guard.reason + fate)]


def _traffic(traffic: Sequence[Traffic]) -> Element | None:
    """For each buffer and each stage, the access that is made most often."""
    commonest = {
        (e.stage, e.buffer, e.writes): e for e in sorted(traffic, key=lambda e: e.requests)
    }
    rows = []
    for key in list(dict.fromkeys((e.stage, e.buffer, e.writes) for e in traffic))[:_MOST_ACCESSES]:
        each = commonest[key]
        cost, share = "depends on data", 0.0
        if each.cost is not None and each.least is not None:
            unit = "transactions" if each.is_shared else "sectors"
            cost = f"{unit}: {figure(each.cost)}, at best {figure(each.least)}"
            share = each.least / each.cost
        what = [_code(each.buffer), " written" if each.writes else f" read for {each.stage}"]
        bar = tag("span", "poor" if is_wasteful(each) else "good", style=f"width:{share:.0%}")
        rows += [
            tag("span", "", what, title=printable(each.access)),
            tag("span", "bar", bar),
            tag("span", "faint", cost),
        ]
    return tag("div", "traffic", rows) if rows else None


def _kernel(kernel: KernelReport) -> Element:
    fields = _fields(
        ("launch", [launch_shape(kernel)]),
        ("shared", shared_memory(kernel)),
        ("per warp", [_traffic(kernel.traffic)]),
        ("remark", kernel.remarks),
    )
    return tag("div", "card", tag("h4", "heading", "Kernel ", _code(kernel.name)), fields)


class _Writer:
    def __init__(self, findings: Findings, anchor: str | None) -> None:
        self._findings, self._study, self._anchor = findings, findings.study, anchor
        self._numbers = {stage: at for at, stage in enumerate(findings.stages)}
        self._by_name = {report.name: stage for stage, report in findings.stages.items()}
        self._roots = self._find_roots()
        self._footprints = FootprintFinder(self._study)

    def _find_roots(self) -> dict[LoweredStage | None, LoweredStage | None]:
        """For each stage, the one at the root whose code it is part of."""
        layout = self._study.layout
        roots: dict[LoweredStage | None, LoweredStage | None] = {None: None}
        readers: dict[object, LoweredStage] = {}
        for stage in reversed(layout.program.stages) if layout else ():
            nest = layout.regions.nests.get(stage) if layout else None
            reader = next((readers[each] for each in stage.tensors if each in readers), None)
            outer = reader if nest is None else nest.host.stage if nest.host else None
            roots[stage] = stage if outer is None else roots[outer]
            readers |= dict.fromkeys(stage.op.input_tensors, stage)
        return roots

    def _colour(self, stage: LoweredStage | None) -> str:
        # The last stage, which is most often the result, always has the first colour.
        return f"colour{(len(self._numbers) - 1 - self._numbers.get(stage, 0)) % _COLOURS}"

    def _id(self, stage: LoweredStage | None) -> str | None:
        return self._anchor and f"{self._anchor}s{self._numbers.get(stage, 0)}"

    def _link(self, stage: LoweredStage | None) -> str | None:
        return self._anchor and f"#{self._id(stage)}"

    def article(self) -> Element:
        findings, study = self._findings, self._study
        counts = [amount(len(findings.stages), "stage"), amount(len(findings.kernels), "kernel")]
        chips = [
            tag("span", "chip", each) for each in (str(study.target), *counts[: 1 + study.on_gpu])
        ]
        signature = tag("div", "signature code", study.listing.signature)
        header = tag("header", "header", tag("h2", "name", study.function.name), chips, signature)
        caveats = [tag("div", "caveat", each) for each in findings.caveats]
        losses, left = tag("div", "card", tag("h3", "heading", "Lost speed"), self._losses()), []
        if study.layout is not None and study.layout.program.stages:
            drawing = drawings.stage_graph(findings, study.layout, self._colour, self._link)
            left.append(tag("div", "card", tag("h3", "heading", "Stages"), drawing))
        if findings.choices:
            choices: list[Child] = [
                [tag("b", "code", each.name), [tag("div", "", text) for text in each.reasons]]
                for each in findings.choices
            ]
            heading = tag("h3", "heading", "Why it has this schedule")
            left.append(tag("div", "card", heading, choices))
        proof = _fields(*findings.proof.items())
        left.append(tag("div", "card", tag("h3", "heading", "Safety"), proof))
        overview = tag("div", "pair", tag("div", "stack", left), losses)
        parts = header, caveats, overview, self._nests()
        return tag("article", "function", *parts, id=self._anchor)

    def _loss(self, loss: Loss) -> Element:
        stage = self._by_name.get(loss.stage)
        return tag(
            "div",
            "loss",
            tag("b", "", loss.kind.capitalize()),
            " in ",
            tag("a", f"stage code {self._colour(stage)}", loss.stage, href=self._link(stage)),
            tag("span", "factor", f"{figure(loss.factor)}x") if loss.factor else None,
            tag("span", "factor", time_share(loss.share)) if loss.share else None,
            tag("div", "", loss.message),
            tag("div", "faint", f"Hint: {loss.hint}"),
            [tag("div", "code", line) for line in loss.code],
        )

    def _losses(self) -> Child:
        losses = list(map(self._loss, self._findings.losses))
        if len(losses) > _MOST_OPEN_LOSSES:
            rest = losses[_MOST_OPEN_LOSSES:]
            losses[_MOST_OPEN_LOSSES:] = [
                tag("details", "", tag("summary", "", f"{len(rest):,} more"), rest)
            ]
        return losses or tag("div", "faint", f"{self._findings.no_losses.capitalize()}.")

    def _by_root(self, lines: Sequence[Line]) -> dict[LoweredStage | None, list[Line]]:
        groups: dict[LoweredStage | None, list[Line]] = defaultdict(list)
        root = self._roots[next(iter(self._findings.stages), None)]
        for line in lines:
            root = root if line.owner is None else self._roots[line.owner]
            groups[root].append(line)
        return groups

    def _device_lines(self) -> list[Line]:
        """The kernels once their barriers are in, while accesses still have dimensions."""
        study, function = self._study, self._study.trace.arranged
        if function is None or not study.on_gpu:
            return []
        return Listing(function, study.owners.sites(function.body), study.owners).rows

    def _nests(self) -> Iterator[Element]:
        findings, study = self._findings, self._study
        lines, device_lines = map(self._by_root, (study.listing.rows, self._device_lines()))
        members: dict[LoweredStage | None, list[LoweredStage | None]] = defaultdict(list)
        sites: dict[LoweredStage | None, list[Site]] = defaultdict(list)
        kernels: dict[LoweredStage | None, list[KernelReport]] = defaultdict(list)
        for stage in findings.stages:
            members[self._roots[stage]].append(stage)
        for site in study.sites:
            sites[self._roots[site.owner]].append(site)
        for kernel in findings.kernels:
            kernels[self._roots[self._by_name.get(kernel.stage)]].append(kernel)
        for position, root in enumerate(stage for stage in findings.stages if stage in members):
            code = [tag("h3", "heading", "Loop nest of ", _code(findings.stages[root].name))]
            code.append(self._listing(lines[root]))
            if device_lines[root]:
                title = tag("summary", "", f"As it runs on {study.target}, with its barriers")
                code.append(tag("details", "", title, self._listing(device_lines[root])))
            facts = [self._touched(sites[root])] if position < _MOST_DRAWN_NESTS else []
            facts += [*map(_kernel, kernels[root]), *map(self._stage, members[root])]
            yield tag(
                "section", "pair", tag("div", "card beside", code), tag("div", "stack", facts)
            )

    def _listing(self, lines: Sequence[Line]) -> Element:
        rows = []
        for line in lines:
            text = line.text.lstrip(" ")
            depth = (len(line.text) - len(text)) // 4
            before, *rest = _KEYWORDS.split(text)
            parts = [before, tag("b", "", rest[0]), f"{rest[1]} "] if rest else [before]
            comment = tag("span", "comment", f"# {line.comment}") if line.comment else None
            kinds = f"line {self._colour(line.owner)}"
            rows.append(tag("div", kinds, parts, comment, style=f"--depth:{depth}"))
        return tag("div", "listing code", rows or "pass")

    def _touched(self, sites: Sequence[Site]) -> Element | None:
        found = self._footprints.find(sites)
        if found is None or not (found.pictures or found.remark):
            return None
        keys = [("outer", found.outer), ("inner", found.inner)][found.outer == found.inner :]
        legend = [tag("span", "key", tag("i", kind), name) for kind, name in keys]
        return tag(
            "div",
            "card",
            tag("h4", "heading", "Elements touched", legend),
            tag("div", "footprints", map(drawings.footprint, found.pictures)),
            tag("div", "small", found.remark) if found.remark else None,
        )

    def _stage(self, stage: LoweredStage | None) -> Element:
        findings, layout, colour = self._findings, self._study.layout, self._colour(stage)
        report = findings.stages[stage]
        nest = layout.regions.nests.get(stage) if layout and stage else None
        has_tree = nest is not None and nest.stage.plan.relations
        tree = drawings.axis_tree(findings, nest, colour) if nest and has_tree else None
        fields = _fields(
            ("formula", [_code(report.formula)]),
            ("computed", [report.place, report.work]),
            ("region", [_code(report.region)]),
            ("because", report.causes),
            ("buffer", report.buffers),
            ("axes", [tree]),
            ("loops", [_loops(report.loops)]),
            ("element", [_code(report.element)]),
            ("guards", list(map(_guard, report.guards))),
            ("barriers", report.barriers),
        )
        source = tag("span", "source", str(report.source))
        title = tag("h4", "heading", tag("span", "stage code", report.name), source)
        return tag("div", f"card edged {colour}", title, fields, id=self._id(stage))
