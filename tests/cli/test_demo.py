"""The `treadle` command and its demo."""

import gzip
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import treadle
from treadle.cli import demo, main
from treadle.errors import TreadleError

COMMAND = [sys.executable, "-m", "treadle"]


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(demo.demo_formula, "run", lambda _: None)
    monkeypatch.setattr(demo, "PRIME_SIZE", 37)
    monkeypatch.setattr(demo, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(demo, "_TIMING_SECONDS", 0)


@pytest.fixture
def matrix_file(tmp_path):
    def write(rows, columns, *entries):
        banner = "%%MatrixMarket matrix coordinate real general"
        text = "\n".join([banner, f"{rows} {columns} {len(entries)}", *entries])
        path = tmp_path / "m.mtx.gz"
        path.write_bytes(gzip.compress(text.encode()))
        return str(path)

    return write


@pytest.mark.slow
def test_an_unwritten_formula_fails_the_demo(monkeypatch, capsys):
    monkeypatch.setattr(treadle, "build", lambda *_: lambda *arrays: None)
    assert main(["demo"]) == 1
    assert "layer differs from NumPy's" in capsys.readouterr().err


@pytest.mark.slow
def test_the_demo_runs_with_no_file():
    finished = subprocess.run([*COMMAND, "demo"], capture_output=True, text=True, check=False)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert re.search(r"under treadle.jit +[\d.]+ ms +[\d.]+x", finished.stdout)
    assert "it is a contraction" in finished.stdout
    table = finished.stdout.split("\n\n")[-2].splitlines()
    assert len({len(line) for line in table}) == 1
    times = r"( +[\d.]+){3}"
    assert re.fullmatch(rf"sparse x dense, width 128, float32{times} +SciPy +[\d.]+x", table[1])
    assert re.fullmatch(rf"dense x dense, size 1009, float32{times} +NumPy +[\d.]+x", table[2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((67, 3, "1 3 2.5", "67 1 -1", "67 2 0", "67 1 4"), "width 128, float32"),
        ((0, 0), "0 x 0, 0 entries"),
        ((3, 0), "3 x 0, 0 entries"),
        ((3, 4), "3 x 4, 0 entries"),
        ((1, 3, "1 1 1e20", "1 2 1", "1 3 -1e20"), "width 128, float32"),
        ((1, 3, "1 1 1.7e308", "1 2 1.7e308", "1 3 -1.7e308"), "width 128, float64"),
        ((2, 2, "1 1 1e-60", "2 1 1e-320", "2 2 5e-324"), "width 128, float64"),
        ((3, 2, "1 1 inf", "1 2 -inf", "2 1 nan", "3 2 1"), "width 128, float64"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_unusual_matrices_are_multiplied(quick, matrix_file, capsys, matrix, shown):
    assert main(["demo", matrix_file(*matrix)]) == 0
    assert shown in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("size", "width"), [(100, 4), (1000, 1)])
def test_the_width_shrinks_to_save_memory(quick, matrix_file, monkeypatch, capsys, size, width):
    monkeypatch.setattr(demo, "_DENSE_VALUES", 1000)
    assert main(["demo", matrix_file(size, size, f"{size} {size} 2")]) == 0
    assert f"The width is {width} instead of 128" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("matrix", "cause"), [((2, 2, "1 1 x"), "line 3"), ((2, 10**15, "1 1 1"), "memory")]
)
def test_a_bad_file_gets_one_line(matrix_file, capsys, matrix, cause):
    path = matrix_file(*matrix)
    assert main(["demo", path]) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert re.fullmatch(rf"treadle: {re.escape(path)}: .*{cause}.*\n", err)


@pytest.mark.parametrize("value", ["1", "0", "nan", "inf"])
def test_an_unwritten_result_fails_the_demo(quick, matrix_file, monkeypatch, capsys, value):
    monkeypatch.setattr(treadle, "build", lambda *_: lambda *arrays: None)
    assert main(["demo", matrix_file(1, 1, f"1 1 {value}")]) == 1
    assert "128 of 128 elements differ from SciPy's" in capsys.readouterr().err


def test_one_lost_term_of_the_dense_product_is_noticed():
    product = demo.dense_product(demo.PRIME_SIZE)
    expected, tolerance = demo.reference(product)
    result = product.left @ product.right
    demo.check(product, result, expected, tolerance)
    result -= np.outer(product.left[:, -1], product.right[-1])
    with pytest.raises(TreadleError, match=f"{result.size:,} of {result.size:,} elements"):
        demo.check(product, result, expected, tolerance)


@pytest.mark.parametrize("neighbour", ["1e25", "inf"])
def test_a_large_row_does_not_hide_an_error_in_a_small_one(matrix_file, neighbour):
    matrix = demo.read_matrix(matrix_file(2, 1, f"1 1 {neighbour}", "2 1 1e-25"))
    product = demo.sparse_product(matrix.astype(np.float32), 8)
    result = product.left @ product.right
    result[1, 5] *= 1.00001
    with pytest.raises(TreadleError, match=r"1 of 16 elements .* \[1, 5\]"):
        demo.check(product, result, *demo.reference(product))


def test_the_generated_matrix_is_repeatable_and_uneven():
    matrix = demo.generate_matrix()
    assert (matrix != demo.generate_matrix()).nnz == 0
    lengths = np.diff(matrix.indptr)
    assert lengths.min() == 0
    assert lengths.max() > 50 * lengths.mean()


@pytest.mark.slow
def test_the_version_is_printed_without_loading_scipy():
    command = [sys.executable, "-X", "importtime", "-m", "treadle", "--version"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.fullmatch(r"treadle \d\S+\n", finished.stdout)
    assert "scipy" not in finished.stderr


def test_an_interrupt_is_quiet(monkeypatch, capsys):
    def interrupted(path):
        raise KeyboardInterrupt

    monkeypatch.setattr(demo, "run", interrupted)
    assert main(["demo"]) == 130
    assert capsys.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.parametrize("argument", ["demo", "--help"])
def test_a_closed_pipe_is_quiet(argument):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        finished = subprocess.run(
            [*COMMAND, argument], stdout=pipe, stderr=subprocess.PIPE, check=False
        )
    assert finished.stderr == b""
