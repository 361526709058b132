"""Reads little-endian 64-bit ELF files, and adds and verifies a whole-file checksum."""

import hashlib
import struct
from typing import NamedTuple

MAGIC = b"\x7fELF"
HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
# The types of sections.
SYMBOLS, STRINGS, RELOCATIONS, NO_BITS, GROUP = 2, 3, 4, 8, 17
LOCAL, GLOBAL = 0, 1
SHARED_LIBRARY = 3

_CHECKSUM_MAGIC = b"\x89treadle seal\r\n\x1a"
_CHECKSUM_BYTES = len(_CHECKSUM_MAGIC) + hashlib.sha256().digest_size


class Unreadable(Exception):
    """What is wrong with a file, as the end of a sentence that begins with "it"."""


class Header(NamedTuple):
    identity: bytes
    kind: int
    machine: int
    version: int
    entry: int
    segments_at: int
    sections_at: int
    flags: int
    size: int
    segment_size: int
    segment_count: int
    section_size: int
    section_count: int
    names: int


class Section(NamedTuple):
    name: bytes
    kind: int
    flags: int = 0
    data: bytes = b""
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 1
    entry_size: int = 0


class Symbol(NamedTuple):
    name: bytes
    binding: int
    kind: int
    visibility: int
    # Zero if it is undefined.
    section: int
    value: int
    size: int


def _string(table: bytes, start: int) -> bytes:
    return table[start : table.find(b"\0", start)]


def _part(data: bytes, start: int, size: int) -> bytes:
    if start + size > len(data):
        raise Unreadable(f"is cut short or damaged: it has only {len(data):,} bytes")
    return data[start : start + size]


class Elf:
    def __init__(self, data: bytes) -> None:
        self.header = header = Header(*HEADER.unpack(_part(data, 0, HEADER.size)))
        if header.identity[:6] != MAGIC + b"\2\1":
            raise Unreadable("is not an ELF file for a little-endian 64-bit processor")
        _part(data, header.segments_at, header.segment_count * header.segment_size)
        table = _part(data, header.sections_at, header.section_count * SECTION.size)
        rows = list(SECTION.iter_unpack(table))
        if header.names >= len(rows):
            raise Unreadable("has no table of sections")
        names = _part(data, *rows[header.names][4:6])
        self.sections: list[Section] = []
        for name, kind, flags, _, start, size, *rest in rows:
            contents = b"" if kind == NO_BITS else _part(data, start, size)
            self.sections.append(Section(_string(names, name), kind, flags, contents, size, *rest))

    def symbols(self) -> list[Symbol]:
        (table,) = (each for each in self.sections if each.kind == SYMBOLS)
        names = self.sections[table.link].data
        return [
            Symbol(_string(names, name), info >> 4, info & 0xF, *rest)
            for name, info, *rest in SYMBOL.iter_unpack(table.data)
        ]

    def needed(self) -> list[str]:
        """The symbols that it cannot do without, and does not define."""
        found = (each for each in self.symbols() if each.binding == GLOBAL and not each.section)
        return [each.name.decode() for each in found if each.name != b"_GLOBAL_OFFSET_TABLE_"]


def with_checksum(data: bytes) -> bytes:
    """The file with a checksum of all of it, which lies just before the table of sections.

    There it belongs to no section, so `strip` and linkers drop it as they change what it covers.
    And the table comes last, so cutting off any of the file cannot leave a valid, unchecked one.
    """
    header = Elf(data).header
    table = _part(data, header.sections_at, header.section_count * SECTION.size)
    body = data[HEADER.size :].removesuffix(table)
    body += bytes(-len(body) % 8)
    moved = header._replace(sections_at=HEADER.size + len(body) + _CHECKSUM_BYTES)
    body = HEADER.pack(*moved) + body
    return body + _CHECKSUM_MAGIC + hashlib.sha256(body + table).digest() + table


def verify_checksum(data: bytes, header: Header) -> None:
    """A file without a checksum passes."""
    start, end = max(header.sections_at - _CHECKSUM_BYTES, 0), header.sections_at
    stored, digest = data[start:end], hashlib.sha256(data[:start] + data[end:]).digest()
    if (_CHECKSUM_MAGIC in data or stored.endswith(digest)) and stored != _CHECKSUM_MAGIC + digest:
        raise Unreadable("is damaged: its checksum does not match")
