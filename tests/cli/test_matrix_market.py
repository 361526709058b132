"""A Matrix Market file is read exactly, or refused in one line that names it and the cause."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.cli import matrix_market
from treadle.cli.matrix_market import read_matrix
from treadle.errors import TreadleError


def mtx(kind: str, *lines: str) -> bytes:
    return "\n".join([f"%%MatrixMarket matrix {kind}", *lines, ""]).encode()


def one_entry(line: str, field: str = "real") -> bytes:
    return mtx(f"coordinate {field} general", "2 2 1", line)


def read(folder: Path, content: bytes, name: str = "m.mtx") -> scipy.sparse.csr_array:
    (folder / name).write_bytes(content)
    return read_matrix(folder / name)


SAMPLE = mtx("coordinate real general", "% a comment", "3 2 3", "1 1 1.5", "3 2 -2e3", "1 2 0")
SAMPLE_VALUES = [[1.5, 0], [0, 0], [0, -2000]]
GZIPPED = gzip.compress(SAMPLE, mtime=0)


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.coo_array])
def test_reads_what_scipy_writes(tmp_path, layout, dtype, symmetry):
    random = np.random.default_rng(0)
    values = (random.normal(0, 9, (7, 7)) * (random.random((7, 7)) < 0.4)).astype(dtype)
    values = {
        "general": values[:, :5],
        "symmetric": values + values.T,
        "skew-symmetric": values - values.T,
    }[symmetry]
    scipy.io.mmwrite(tmp_path / "m.mtx", layout(values), symmetry=symmetry)
    matrix = read_matrix(tmp_path / "m.mtx")
    assert (matrix.format, matrix.dtype) == ("csr", np.float64)
    np.testing.assert_array_equal(matrix.toarray(), values)


SPELLINGS = {
    "plain": SAMPLE,
    "gzipped": GZIPPED,
    "gzipped in two members": gzip.compress(SAMPLE[:70]) + gzip.compress(SAMPLE[70:]),
    "no last newline": SAMPLE.rstrip(),
    "a space instead of the last newline": SAMPLE.rstrip() + b" ",
    "byte-order mark": b"\xef\xbb\xbf" + SAMPLE,
    "CRLF": SAMPLE.replace(b"\n", b"\r\n"),
    "CR": SAMPLE.replace(b"\n", b"\r"),
    "upper case": SAMPLE.upper(),
    "lower case": SAMPLE.lower(),
    "tabs": SAMPLE.replace(b" ", b"\t"),
    "blank lines and indents": b"\n" + SAMPLE.replace(b"\n", b" \n \n  "),
    "Latin-1 comment": SAMPLE.replace(b"a comment", b"caf\xe9"),
    "comments among entries": SAMPLE.replace(b"1.5\n", b"1.5 % first\n% next\n"),
    "Fortran exponent": SAMPLE.replace(b"-2e3", b"-.2D+04"),
    "plus signs": SAMPLE.replace(b"1 1 1.5", b"+1 +1 +1.5"),
}


@pytest.mark.parametrize("name", ["m.mtx", "m.mtx.gz"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_neither_spelling_nor_name_changes_the_matrix(tmp_path, spelling, name):
    assert read(tmp_path, SPELLINGS[spelling], name).toarray().tolist() == SAMPLE_VALUES


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (mtx("coordinate pattern symmetric", "2 2 2", "1 1", "2 1"), [[1, 1], [1, 0]]),
        (mtx("coordinate real symmetric", "2 2 1", "1 2 3"), [[0, 3], [3, 0]]),
        (
            mtx("coordinate real symmetric", "3 3 3", "1 2 3", "3 1 4", "2 2 5"),
            [[0, 3, 4], [3, 5, 0], [4, 0, 0]],
        ),
        (mtx("coordinate real hermitian", "2 2 1", "2 1 3"), [[0, 3], [3, 0]]),
        (mtx("coordinate real skew-symmetric", "2 2 2", "1 1 0", "2 1 3"), [[0, -3], [3, 0]]),
        (mtx("coordinate real general", "1 1 2", "1 1 2", "1 1 3"), [[5]]),
        (mtx("coordinate integer general", "1 1 2", *[f"1 1 {2**62}"] * 2), [[2.0**63]]),
        (mtx("array integer general", "1 2", f"{10**20}", "3.0"), [[1e20, 3]]),
        (mtx("array real general", "1 3", "-Infinity", "NaN", "inf"), [[-np.inf, np.nan, np.inf]]),
        (mtx("array real general", "1 2", "5e-324", "1.7e308"), [[5e-324, 1.7e308]]),
        (mtx("array real skew-symmetric", "1 1"), [[0]]),
        (mtx("coordinate real general", "2 3 0"), np.zeros((2, 3))),
        (mtx("coordinate pattern symmetric", "0 0 0"), np.zeros((0, 0))),
        (mtx("array real general", "0 0"), np.zeros((0, 0))),
        (mtx("array real general", "0 3"), np.zeros((0, 3))),
    ],
)
def test_unusual_matrices(tmp_path, content, expected):
    actual = read(tmp_path, content).toarray()
    np.testing.assert_array_equal(actual, np.array(expected, np.float64), strict=True)


def test_columns_cost_no_memory(tmp_path):
    matrix = read(tmp_path, mtx("coordinate real general", f"1 {10**15} 1", f"1 {10**15} 2"))
    assert matrix.indices.tolist() == [10**15 - 1]


BAD_FILES = [
    (b"", "empty"),
    (gzip.compress(b"", mtime=0), "empty"),
    (bytes(range(256)), "binary"),
    (SAMPLE.decode().encode("utf-16"), "UTF-16"),
    (b"<html>" + b"x" * 10_000, "not a Matrix Market file: it starts with '<html>"),
    (GZIPPED[:-12], "gzip data is truncated"),
    (GZIPPED[:-8] + bytes(8), "gzip data is damaged"),
    (GZIPPED[:10] + b"\xff" * 20, "gzip data is damaged"),
    (mtx("coordinate real", "1 1 0"), "four words"),
    (mtx("sparse real general", "1 1 0"), "format 'sparse'"),
    (mtx("coordinate complex general", "1 1 1", "1 1 1 1"), "'complex' is not supported"),
    (mtx("array pattern general", "1 1"), "pattern needs coordinate"),
    (mtx("coordinate real general", "% only this"), "ends before"),
    (mtx("coordinate real general", "2 2"), "line 2: expected the size"),
    (mtx("coordinate real general", "-2 2 0"), "line 2: expected the size"),
    (mtx("coordinate real general", f"{10**30} 2 0"), "18 digits"),
    (mtx("coordinate real general", f"{10**15} 2 0"), "memory"),
    (mtx("coordinate real general", f"2 2 {10**15}", "1 1 1"), "too few entries"),
    (mtx("array real general", "1000000 1000000", "1"), "too few entries"),
    (mtx("array real symmetric", "2 2", "1", "2"), "calls for 3, but the file has 2"),
    (mtx("array real skew-symmetric", "2 2", "1", "2"), "too many entries"),
    (mtx("array real general", "2 2", "1 2", "3 4"), "line 3: expected 'value'"),
    (mtx("array real symmetric", "2 3", "1", "2", "3"), "must be square"),
    (mtx("coordinate real symmetric", "2 2 2", "1 2 1", "2 1 1"), "(1, 2) and (2, 1)"),
    (mtx("coordinate real skew-symmetric", "2 2 1", "2 2 1"), "(2, 2) is not zero"),
    (SAMPLE + b"2 2 1\n", "too many entries"),
    (SAMPLE.replace(b"3 2 -2e3", b"\n% note\n4 2 1"), "line 7: row index out of bounds"),
    (one_entry("1 0 1"), "indices start at 1"),
    (one_entry(f"{2**32 + 1} 1 1"), "line 3"),
    (one_entry("1 1 1,5"), "decimal mark"),
    (one_entry("1 1 1.5", "integer"), "line 3: expected 'row column integer'"),
    (one_entry("1 1 5", "pattern"), "line 3: expected 'row column'"),
    *[
        (one_entry(line), f"found {line!r}")
        for line in [
            *["1 1", "1 1.5", "1 1.5 2", "1 1 1 1", "-1 1 1", "1 1 abc", "1 1 1\0.5", "1 1 0x10"],
            *["1 1 1e", "1 1 1.5-300", "1 1 1.2.3", "1 1 1_000", "1 1 50%", "1 1 \u0663"],
        ]
    ],
]


def assert_one_line(error: TreadleError, path: Path, cause: str = "") -> None:
    assert error.message.startswith(f"{path}: ")
    assert cause in error.message.removeprefix(str(path))
    assert error.message.isprintable()
    assert len(error.message) < len(str(path)) + 500


@pytest.mark.parametrize(("content", "cause"), BAD_FILES, ids=[cause for _, cause in BAD_FILES])
def test_a_bad_file_gets_one_line(tmp_path, content, cause):
    with pytest.raises(TreadleError) as caught:
        read(tmp_path, content)
    assert_one_line(caught.value, tmp_path / "m.mtx", cause)


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), ("", "Is a directory")])
def test_a_bad_path_gets_one_line(tmp_path, name, cause):
    with pytest.raises(TreadleError) as caught:
        read_matrix(tmp_path / name)
    assert_one_line(caught.value, tmp_path / name, cause)


def test_a_newline_in_the_name_is_escaped(tmp_path):
    with pytest.raises(TreadleError, match=r"two\\nlines"):
        read_matrix(tmp_path / "two\nlines")


def test_decompression_stops_before_memory_runs_out(tmp_path, monkeypatch):
    monkeypatch.setattr(matrix_market, "allocation_limit", lambda: 2_000_000)
    with pytest.raises(TreadleError, match="file is too large"):
        read(tmp_path, gzip.compress(SAMPLE + b" " * 5_000_000))


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    start=st.integers(SAMPLE.index(b"3 2 3"), len(SAMPLE)),
    removed=st.integers(0, 2),
    inserted=st.text("0129 \t\n.,+-eE\0x", max_size=3),
)
def test_a_damaged_file_is_refused_or_read_as_written(tmp_path_factory, start, removed, inserted):
    content = SAMPLE[:start] + inserted.encode() + SAMPLE[start + removed :]
    folder = tmp_path_factory.getbasetemp()
    try:
        matrix = read(folder, content)
    except TreadleError as error:
        assert_one_line(error, folder / "m.mtx")
        return
    size, *entries = (line.split() for line in content.splitlines()[2:] if line.strip())
    expected = np.zeros((int(size[0]), int(size[1])))
    for row, column, value in entries:
        expected[int(row) - 1, int(column) - 1] += float(value)
    np.testing.assert_array_equal(matrix.toarray(), expected, strict=True)
