"""Turns the user's names into C identifiers that clash with nothing.

A name could clash with three things, and only the first needs a list.

- A keyword, or one of the few macros that look like plain words. It is numbered, as a duplicate is.
- A function, type or variable of the headers. A local may shadow any that the kernels do not
  mention. So the user's names are marked with backticks, and `resolve` numbers those that also
  appear unmarked.
- A macro. Every other name that looks like a macro gets an `#undef` ahead of the kernels.
"""

import contextlib
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator

_LONGEST = 48
_MARK = "`"
_WORD = re.compile(r"(?<![.\w])\w+")
_COMMENT = re.compile("//.*")
LIKE_A_MACRO = re.compile(r"(?!(block|thread)Idx_).+[A-Z]|cl(es)?_|pocl_|atom(ic)?_")

_C_KEYWORDS = """
    alignas alignof asm auto bool break case char const constexpr continue default defined do double
    else enum extern false float for goto if inline int long nullptr register restrict return short
    signed sizeof static static_assert struct switch thread_local true typedef typeof typeof_unqual
    union unsigned void volatile while
"""
_CPP_KEYWORDS = """
    and and_eq bitand bitor catch char8_t char16_t char32_t class co_await co_return co_yield compl
    concept const_cast consteval constinit decltype delete dynamic_cast explicit export friend
    mutable namespace new noexcept not not_eq operator or or_eq private protected public
    reinterpret_cast requires static_cast template this throw try typeid typename using virtual
    wchar_t xor xor_eq
"""
_PLAIN_MACROS = "L_tmpnam P_tmpdir errno i386 linux math_errhandling stderr stdin stdout unix"
RESERVED = frozenset(f"{_C_KEYWORDS} {_CPP_KEYWORDS} {_PLAIN_MACROS}".split())


def _spelling(character: str) -> str:
    if character.isascii():
        return character if character.isalnum() else "_"
    if unicodedata.combining(character):
        return ""
    if letter := re.search(
        r" LETTER (?:\w+ )*?(\w+)(?: WITH .*)?$", unicodedata.name(character, "")
    ):
        return letter[1].capitalize() if character.isupper() else letter[1].lower()
    return f"u{ord(character):04x}" if character.isalnum() else "_"


def identifier(name: str, fallback: str = "unnamed") -> str:
    """The nearest ASCII identifier. C reserves leading and doubled underscores."""
    spelt = "".join(map(_spelling, unicodedata.normalize("NFKD", name[: 4 * _LONGEST])))
    word = re.sub("_+", "_", spelt).lstrip("_")[:_LONGEST].rstrip("_") or fallback
    return f"v{word}" if word[0].isdigit() else word


def unused(word: str, taken: Collection[str]) -> str:
    name, count = word, 0
    while name in taken:
        count += 1
        name = f"{word}_{count}"
    return name


def kernel_symbols(names: Iterable[str], taken: Collection[str]) -> list[str]:
    """Distinct symbols. Each keeps or gains "_kernel", so that no header's function clashes."""
    symbols: list[str] = []
    for name in names:
        match = re.fullmatch(r"(?s)(.*)_kernel((?:_[a-z0-9]{1,16}){0,2})", name)
        stem, variant = match.groups() if match else (name, "")
        symbols.append(unused(f"{identifier(stem)}_kernel{variant}", {*taken, *symbols}))
    return symbols


class Names:
    """The identifiers of one kernel. Each differs from all the others that are in scope."""

    def __init__(self, keywords: Collection[str]) -> None:
        self._in_scope = set(keywords)
        self._declared: list[str] = []
        self._counts: dict[str, int] = {}

    def declare(self, wanted: str) -> str:
        name = word = identifier(wanted)
        while name in self._in_scope:
            self._counts[word] = self._counts.get(word, 0) + 1
            name = f"{word}_{self._counts[word]}"
        self._in_scope.add(name)
        self._declared.append(name)
        return f"{_MARK}{name}{_MARK}"

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        outside, counts = len(self._declared), dict(self._counts)
        yield
        self._in_scope.difference_update(self._declared[outside:])
        del self._declared[outside:]
        self._counts = counts


def resolve(text: str, keywords: Collection[str]) -> tuple[str, set[str]]:
    """The text without its marks, and the names that stood between them."""
    pieces = text.split(_MARK)
    ours = set(_WORD.findall(_COMMENT.sub("", " ".join(pieces[::2]))))
    theirs = set(pieces[1::2])
    taken = {*ours, *theirs, *keywords}
    renamed = {}
    for name in sorted(ours & theirs):
        renamed[name] = unused(name, taken)
        taken.add(renamed[name])
    pieces[1::2] = [renamed.get(name, name) for name in pieces[1::2]]
    return "".join(pieces), set(pieces[1::2])
