"""Joining object files into one, without a linker.

Sections stay apart and unchanged, so this only renumbers them and their symbols.
"""

import struct
from collections.abc import Collection, Iterable, Mapping, Sequence

from treadle.runtime.shipping import elf
from treadle.runtime.shipping.elf import Elf, Section, Symbol

_RELOCATION = struct.Struct("<QIIq")
_WORD = struct.Struct("<I")
_DATA, _OBJECT = 1, 1
_IN_MEMORY, _FOLLOWS_LINK, _RETAINED = 0x2, 0x80, 0x20_0000
# A linker heeds `_RETAINED` only in a file that says it is for GNU.
_ABI_AT, _GNU = 7, b"\3"
_DEFAULT, _PROTECTED = 0, 3
_FIRST_RESERVED = 0xFF00
# The merged file starts with these sections, after the null one.
_SYMBOLS_AT, _STRINGS_AT = 1, 2
_NO_SYMBOL = Symbol(b"", elf.LOCAL, 0, 0, 0, 0, 0)


def _renumbered(section: Section, places: Mapping[int, int], numbers: Sequence[int]) -> Section:
    """`places` are the new numbers of its file's sections, and `numbers` of its symbols."""
    if section.kind == elf.RELOCATIONS:
        rows = _RELOCATION.iter_unpack(section.data)
        data = b"".join(_RELOCATION.pack(at, how, numbers[to], add) for at, how, to, add in rows)
        return section._replace(data=data, link=_SYMBOLS_AT, info=places[section.info])
    if section.kind == elf.GROUP:
        # Its code is private, so drop the COMDAT flag, by which a linker merges like names.
        _, *members = (word for (word,) in _WORD.iter_unpack(section.data))
        data = b"".join(map(_WORD.pack, [0, *(places[each] for each in members)]))
        return section._replace(data=data, link=_SYMBOLS_AT, info=numbers[section.info])
    return section._replace(link=places[section.link] if section.flags & _FOLLOWS_LINK else 0)


def _file(model: elf.Header, sections: list[Section], symbols: Sequence[Symbol]) -> bytes:
    strings, starts = bytearray(), {}
    names = [each.name for each in sections] + [each.name for each in symbols]
    for name in dict.fromkeys([b"", b".symtab", b".strtab", *names]):
        starts[name] = len(strings)
        strings += name + b"\0"
    table = b"".join(
        elf.SYMBOL.pack(starts[name], binding << 4 | kind, *rest)
        for name, binding, kind, *rest in symbols
    )
    first_global = sum(each.binding == elf.LOCAL for each in symbols)
    own = [
        Section(
            b".symtab", elf.SYMBOLS, 0, table, 0, _STRINGS_AT, first_global, 8, elf.SYMBOL.size
        ),
        Section(b".strtab", elf.STRINGS, data=bytes(strings)),
    ]
    body, rows = bytearray(elf.HEADER.size), [bytes(elf.SECTION.size)]
    for name, kind, flags, data, size, *rest in [*own, *sections]:
        body += bytes(-len(body) % 16)
        rows.append(
            elf.SECTION.pack(starts[name], kind, flags, 0, len(body), len(data) or size, *rest)
        )
        body += data
    body += bytes(-len(body) % 8)
    identity = model.identity[:_ABI_AT] + _GNU + model.identity[_ABI_AT + 1 :]
    header = model._replace(
        identity=identity, sections_at=len(body), section_count=len(rows), names=_STRINGS_AT
    )
    return b"".join([elf.HEADER.pack(*header), body[elf.HEADER.size :], *rows])


def data_file(model: bytes, section: bytes, contents: Mapping[str, bytes]) -> bytes:
    """An object for the same machine as `model`, with read-only data that a linker always keeps."""
    sections, symbols = [], [_NO_SYMBOL]
    for place, (name, data) in enumerate(contents.items(), _STRINGS_AT + 1):
        sections.append(Section(section, _DATA, _IN_MEMORY | _RETAINED, data, alignment=16))
        symbols.append(Symbol(name.encode(), elf.GLOBAL, _OBJECT, _DEFAULT, place, 0, len(data)))
    return _file(Elf(model).header, sections, symbols)


def merge(objects: Iterable[bytes], public: Collection[str], protected: Collection[str]) -> bytes:
    """Every other definition becomes private, so no two of them may have one name.

    The object's own uses of a `protected` symbol stay with it, whatever else has that name.
    """
    files = [Elf(each) for each in objects]
    places: list[dict[int, int]] = []
    # A private symbol is known by its file and its position, and any other by its name.
    keys: list[list[object]] = []
    symbols: dict[object, Symbol] = {None: _NO_SYMBOL}
    for file in files:
        dropped = 0, elf.SYMBOLS, elf.STRINGS
        kept = [at for at, each in enumerate(file.sections) if each.kind not in dropped]
        start = _STRINGS_AT + 1 + sum(map(len, places))
        places.append({old: new for new, old in enumerate(kept, start)})
        keys.append([None])
        for position, symbol in enumerate(file.symbols()[1:]):
            key: object = (len(keys), position) if symbol.binding == elf.LOCAL else symbol.name
            keys[-1].append(key)
            if symbol.section:
                is_special = symbol.section >= _FIRST_RESERVED
                symbols[key] = (
                    symbol if is_special else symbol._replace(section=places[-1][symbol.section])
                )
            else:
                symbols.setdefault(key, symbol)
    for key, symbol in symbols.items():
        name = symbol.name.decode(errors="replace")
        if symbol.section and symbol.binding != elf.LOCAL and name not in public:
            private = symbol._replace(binding=elf.LOCAL)
            symbols[key] = symbol._replace(visibility=_PROTECTED) if name in protected else private
    order = sorted(symbols, key=lambda key: symbols[key].binding != elf.LOCAL)
    numbers = {key: number for number, key in enumerate(order)}
    sections: list[Section] = []
    for file, own_places, own_keys in zip(files, places, keys, strict=True):
        own_numbers = [numbers[key] for key in own_keys]
        sections += [_renumbered(file.sections[at], own_places, own_numbers) for at in own_places]
    return _file(files[0].header, sections, [symbols[key] for key in order])
