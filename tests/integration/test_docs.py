"""The manual's examples run, print what they show, and link to pages that exist."""

import re

import pytest
from support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda p: p.name
)
def test_the_examples_of_a_page_run_in_order(page, capsys):
    names = {}
    for optional in re.findall(r"(?m)^import (torch|jax|cupy)$", page.read_text("utf-8")):
        pytest.importorskip(optional)
    for code, shown in EXAMPLE.findall(page.read_text("utf-8")):
        exec(compile(code, page.name, "exec"), names)
        printed = capsys.readouterr().out
        assert not shown or printed == shown


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\(([^)#:]+)[^):]*\)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_ci_runs_the_readmes_test_command():
    command = re.search(r"^pip install .*pytest$", PAGES[0].read_text("utf-8"), re.MULTILINE)[0]
    assert command in (ROOT / ".ci" / "run").read_text("utf-8").splitlines()
