"""docs/semantics.md covers every primitive. test_docs.py runs its examples."""

import re

import pytest
from support.paths import ROOT

from treadle import te

PAGE = (ROOT / "docs" / "semantics.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"^### (\w+)\n(.*?)(?=^##|\Z)", PAGE, re.DOTALL | re.MULTILINE))
NOT_PRIMITIVES = {"computation", "position", "script", "rewrite", "normalize"}
METHODS = {
    name
    for kind in (te.Stage, te.Schedule)
    for name, value in vars(kind).items()
    if callable(value) and not name.startswith("_")
}


@pytest.mark.parametrize("primitive", sorted(METHODS - NOT_PRIMITIVES))
def test_a_primitive_has_its_rule_and_an_example(primitive):
    section = SECTIONS[primitive]
    assert "**Legal**" in section
    assert re.search(rf"with change\(.*\.{primitive}\(.*```text\n", section, re.DOTALL)
