"""The rules of the test suite's own layout."""

import ast

import pytest
from support.paths import TESTS


def imported_names(path):
    """Every part of every dotted name that a file imports."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in [getattr(node, "module", None) or "", *(each.name for each in node.names)]:
                yield from name.split(".")


@pytest.mark.slow
def test_nothing_imports_a_test_module():
    """Shared code belongs in support/."""
    modules = {path.stem for path in TESTS.rglob("test_*.py")}
    imports = {path: modules.intersection(imported_names(path)) for path in TESTS.rglob("*.py")}
    assert modules and {path: names for path, names in imports.items() if names} == {}
