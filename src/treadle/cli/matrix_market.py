"""Reading Matrix Market files as SciPy CSR arrays.

SciPy converts the numbers, but it trusts its input: it reads `1,5` and `1D3` as 1, pads a short
symmetric array with zeros, allocates whatever the header declares, and crashes on a NUL byte. So it
sees only text whose form has been checked here.
"""

from __future__ import annotations

import gzip
import io
import os
import re
import zlib
from dataclasses import dataclass

import numpy as np
import scipy.io
from scipy.sparse import coo_array, csr_array

from treadle.errors import TreadleError

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_CHARACTERS = 1 << 20
_QUOTED_CHARACTERS = 60

_BANNER = re.compile(r"\s*%%?MatrixMarket\b(.*)", re.ASCII | re.IGNORECASE)
_BANNER_WORDS = {
    "object": ("matrix",),
    "format": ("coordinate", "array"),
    "field": ("real", "double", "integer", "unsigned-integer", "pattern"),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}
_COMMENT = re.compile(r"%(?<!\S%).*")  # Not the sign in `50%`.
_FILLED_LINE = re.compile(r"[^ \t\n].*")
_INDEX = r"\+?\d{1,18}"  # So that it fits in 64 bits.
_WHOLE = r"[+-]?\d+(?:\.0*)?"
_REAL = r"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eEdD][+-]?\d+)?|(?i:inf|infinity|nan))"
# SciPy knows neither Fortran's exponent letter nor a leading plus.
_RESPELLING = bytes.maketrans(b"dD", b"ee"), b"+"


class _BadFile(Exception):
    """Why a file cannot be read, without the file's name."""


@dataclass(frozen=True, slots=True)
class _Header:
    layout: str
    field: str
    symmetry: str
    rows: int
    columns: int
    entries: int
    size_line: int


def read_matrix(path: str | os.PathLike[str]) -> csr_array[np.float64]:
    """Read a real, integer or pattern file, plain or gzipped.

    Values become float64, pattern entries are 1, and repeated entries add up. A bad file raises a
    `TreadleError` whose message is one line.
    """
    try:
        header, body = _split_header(_read_text(path))
        _check_size(header)
        _check_entries(header, body)
        return _convert(header, body)
    except _BadFile as error:
        cause = str(error)
    except EOFError:
        cause = "the gzip data is truncated"
    except (gzip.BadGzipFile, zlib.error) as error:
        cause = f"the gzip data is damaged ({error})"
    except OSError as error:
        cause = error.strerror or str(error)
    except MemoryError:
        cause = "the matrix does not fit in memory"
    raise TreadleError(f"{display_name(path)}: {cause}")


def display_name(path: str | os.PathLike[str]) -> str:
    """The path as it can be shown within one line."""
    name = os.fspath(path)
    return name if name and name.isprintable() else repr(name)


def allocation_limit() -> int:
    """The most bytes that one array made from a file may take, leaving room for its copies.

    Waiting for `MemoryError` is not enough: the system grants the memory, then kills the process.
    """
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 16


def _read_text(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_MAGIC) else file
        # Comments may be in any encoding. Elsewhere a replaced byte fails the checks.
        with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace") as text:
            chunks = [text.read(_CHUNK_CHARACTERS)]
            _check_start(chunks[0])
            while chunk := text.read(_CHUNK_CHARACTERS):
                chunks.append(chunk)
                if len(chunks) * _CHUNK_CHARACTERS > allocation_limit():
                    raise _BadFile("the file is too large for this machine's memory")
    return "".join(chunks)


def _check_start(start: str) -> None:
    """Refuse another kind of file before reading all of it."""
    if _BANNER.match(start):
        return
    if not start.strip():
        raise _BadFile("the file is empty")
    if "\0" in start:
        raise _BadFile("not a Matrix Market file: it is binary (such as an archive) or UTF-16")
    found = _quote(start.lstrip().partition("\n")[0])
    raise _BadFile(f"not a Matrix Market file: it starts with {found}, not '%%MatrixMarket'")


def _split_header(text: str) -> tuple[_Header, str]:
    """The header, and all after it without comments, from the end of the size line."""
    banner = _BANNER.match(text)
    assert banner, "checked as the file was read"
    layout, field, symmetry = _banner_words(banner[1])

    text = _COMMENT.sub("", text)
    size = _FILLED_LINE.search(text)
    if size is None:
        raise _BadFile("the file ends before the line that gives the matrix's size")
    line = 1 + text.count("\n", 0, size.start())
    names = ["rows", "columns", "entries"] if layout == "coordinate" else ["rows", "columns"]
    words = size[0].split()
    if len(words) != len(names) or not all(re.fullmatch(_INDEX, word, re.ASCII) for word in words):
        raise _BadFile(
            f"line {line}: expected the size as '{' '.join(names)}' "
            f"(whole numbers of up to 18 digits), found {_quote(size[0])}"
        )
    rows, columns, *declared = map(int, words)
    entries = declared[0] if declared else _array_entries(rows, columns, symmetry)
    return _Header(layout, field, symmetry, rows, columns, entries, line), text[size.end() :] + "\n"


def _banner_words(banner: str) -> tuple[str, str, str]:
    words = banner.lower().split()
    if len(words) != len(_BANNER_WORDS):
        raise _BadFile(
            "the header needs four words after %%MatrixMarket, such as "
            f"'matrix coordinate real general', but has {_quote(banner)}"
        )
    for word, (role, choices) in zip(words, _BANNER_WORDS.items(), strict=True):
        if word not in choices:
            raise _BadFile(
                f"the header's {role} {_quote(word)} is not supported (only {', '.join(choices)})"
            )
    _, layout, field, symmetry = words
    if (layout, field) == ("array", "pattern"):
        raise _BadFile("the header says array and pattern, but a pattern needs coordinate format")
    return layout, field, symmetry


def _array_entries(rows: int, columns: int, symmetry: str) -> int:
    if symmetry == "general":
        return rows * columns
    below_diagonal = rows * (rows - 1) // 2
    return below_diagonal if symmetry == "skew-symmetric" else below_diagonal + rows


def _check_size(header: _Header) -> None:
    size = f"{header.rows:,} x {header.columns:,}"
    if header.symmetry != "general" and header.rows != header.columns:
        raise _BadFile(f"a {header.symmetry} matrix must be square, but this one is {size}")
    # CSR keeps an offset for every row, even an empty one.
    if header.rows * np.dtype(np.int64).itemsize > allocation_limit():
        raise _BadFile(f"a {size} matrix is too large for this machine's memory")


def _check_entries(header: _Header, body: str) -> None:
    parts = {"row": _INDEX, "column": _INDEX} if header.layout == "coordinate" else {}
    if header.field.endswith("integer"):
        parts["integer"] = _WHOLE
    elif header.field != "pattern":
        parts["value"] = _REAL
    entry = r"[ \t]+".join(parts.values())
    if bad := re.search(rf"\n(?![ \t]*(?:{entry}[ \t]*)?\n)(.+)", body, re.ASCII):
        line = header.size_line + body.count("\n", 0, bad.start(1))
        hint = " (the decimal mark is a point, and spaces separate)" if "," in bad[1] else ""
        raise _BadFile(
            f"line {line}: expected '{' '.join(parts)}' as the header says {header.layout} "
            f"{header.field}, found {_quote(bad[1])}{hint}"
        )
    found = sum(1 for _ in _FILLED_LINE.finditer(body))
    if found != header.entries:
        raise _BadFile(
            f"too {'few' if found < header.entries else 'many'} entries: "
            f"line {header.size_line} calls for {header.entries:,}, but the file has {found:,}"
        )


def _convert(header: _Header, body: str) -> csr_array[np.float64]:
    if header.entries == 0:  # SciPy divides by zero on an array with no rows.
        return csr_array((header.rows, header.columns), dtype=np.float64)
    # Integers are read as reals, so that neither large ones nor sums of repeated ones wrap.
    field = "pattern" if header.field == "pattern" else "real"
    size = f"{header.rows} {header.columns}"
    if header.layout == "array":
        return _parse(header, f"array {field} {header.symmetry}", size, body).tocsr()
    stored = _parse(header, f"coordinate {field} general", f"{size} {header.entries}", body)
    return (stored if header.symmetry == "general" else _mirror(stored, header.symmetry)).tocsr()


def _parse(header: _Header, kind: str, size: str, body: str) -> coo_array[np.float64]:
    # The padding keeps the line numbers in SciPy's messages true.
    padding = "%\n" * (header.size_line - 2)
    head = f"%%MatrixMarket matrix {kind}\n{padding}{size}"
    stream = io.BytesIO(head.encode() + body.encode().translate(*_RESPELLING))
    try:
        return coo_array(scipy.io.mmread(stream, spmatrix=False), dtype=np.float64)
    except (ValueError, OverflowError) as error:
        raise _BadFile(
            f"{str(error).lower().rstrip('.')} "
            f"(the matrix is {header.rows:,} x {header.columns:,}, and indices start at 1)"
        ) from None


def _mirror(stored: coo_array[np.float64], symmetry: str) -> coo_array[np.float64]:
    """Add the implied triangle. SciPy would double the entries of a file that has both."""
    row, column, value = stored.row, stored.col, stored.data
    implied = row != column
    if (row < column).any() and (row > column).any():
        present = csr_array((implied, (row, column)), shape=stored.shape)
        both_rows, both_columns = present.multiply(present.T).nonzero()
        if both_rows.size:
            i, j = both_rows[0] + 1, both_columns[0] + 1
            raise _BadFile(
                f"entries ({i}, {j}) and ({j}, {i}) are both given, but a {symmetry} file holds "
                "only one of each pair; write 'general' in the header if the matrix is complete"
            )
    sign = 1
    if symmetry == "skew-symmetric":
        sign = -1
        if (on_diagonal := row[~implied & (value != 0)] + 1).size:
            i = on_diagonal[0]
            raise _BadFile(f"entry ({i}, {i}) is not zero, but the matrix is skew-symmetric")
    positions = np.append(row, column[implied]), np.append(column, row[implied])
    return coo_array((np.append(value, sign * value[implied]), positions), shape=stored.shape)


def _quote(text: str) -> str:
    text = text.strip(" \t")
    return repr(text[:_QUOTED_CHARACTERS]) + ("..." if len(text) > _QUOTED_CHARACTERS else "")
