"""The examples run as they stand. Each checks its own numbers, and says so last."""

import re
import runpy
from functools import partial

import numpy as np
import pytest
import scipy.io
import scipy.sparse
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


def test_the_graph_network_learns_as_its_twin_does(tmp_path, capsys, rng, request):
    torch = pytest.importorskip("torch")
    # On a busy machine, PyTorch's threads spend far longer waiting for each other than working.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    main, path = runpy.run_path(str(EXAMPLES / "graph_network.py"))["main"], tmp_path / "ring.mtx"
    # A directed ring, in which a node links to some of those near it.
    gaps = (np.arange(160)[:, None] - np.arange(160) + 4) % 160
    scipy.io.mmwrite(
        path, scipy.sparse.coo_array(1.0 * (gaps < 9) * (rng.random(gaps.shape) < 0.7))
    )
    main([str(path), "--steps", "30"])
    printed = capsys.readouterr()
    first, last = map(int, re.findall(r"(\d+)% of unlabelled", printed.out))
    assert first < 60 and last > 75 and "losses match" in printed.out and "30/30" in printed.err
    scipy.io.mmwrite(path, scipy.sparse.coo_array(np.ones((2, 3))))
    with pytest.raises(SystemExit):
        main([str(path)])
    assert "is square" in capsys.readouterr().err
