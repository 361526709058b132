"""The examples run as they stand. Each checks its own numbers, and says so last."""

import runpy

import pytest
from support.paths import ROOT

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    "name",
    [
        "vector_sum",
        "tiled_product",
        "convolution",
        "spmm",
        "reduction_across_threads",
        "tensorize",
        "tuned_product",
    ],
)
def test_an_example_runs(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert " match" in capsys.readouterr().out.splitlines()[-1]
