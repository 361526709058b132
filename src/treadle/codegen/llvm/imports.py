"""Resolves the C symbols that a function calls, in its `import_llvm` code or in this process."""

import codecs
import ctypes
import difflib
import hashlib
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from treadle.codegen.llvm.machine import Attachment
from treadle.codegen.llvm.trials import Job, attempt
from treadle.errors import ArgumentError, ExpressionError, Source, TargetError
from treadle.ir.calls import Extern
from treadle.target.cpu import Processor

_RTLD_DL_SYMENT, _STT_OBJECT = 1, 1
_LOAD_HINT = "load its library first, with ctypes.CDLL(path, ctypes.RTLD_GLOBAL)"


@dataclass(frozen=True)
class Definition:
    """A function that is linked into the module. Types and attributes are in LLVM's spelling."""

    symbol: str
    result: str
    parameters: tuple[str, ...]
    attributes: tuple[frozenset[str], ...]
    is_variadic: bool = False
    convention: str = ""


@dataclass(frozen=True)
class Library:
    """The definitions that one function's `import_llvm` pragmas provide."""

    attachment: Attachment | None = None
    definitions: dict[str, Definition] = field(default_factory=dict)
    # Every function that they define, called or not.
    names: Sequence[str] = ()

    def find(self, call: Extern) -> Definition | None:
        """The imported function, or None for one of this process."""
        if call.name in self.definitions:
            return self.definitions[call.name]
        if (address := symbol_address(call.name)) is None:
            similar = difflib.get_close_matches(call.name, self.names, 3, 0.0)
            raise ExpressionError(
                f"unknown symbol {call.name!r}: neither an import_llvm pragma nor this process "
                "defines it",
                source=call.source,
                hint=f"the imports define {', '.join(similar)}"
                if similar
                else f"give its code to the import_llvm pragma, or {_LOAD_HINT}",
            )
        if _is_data(address):
            raise ExpressionError(
                f"the symbol {call.name!r} is a variable, so it cannot be called",
                source=call.source,
            )
        return None


def symbol_address(name: str, library: ctypes.CDLL | None = None) -> int | None:
    """Where `library`, or by default this process, defines a symbol."""
    if not name.isprintable():
        return None
    try:
        return ctypes.addressof(ctypes.c_char.in_dll(library or ctypes.CDLL(None), name))
    except ValueError:
        return None


def _is_data(address: int) -> bool:
    """Whether the symbol at `address` is a variable. Only glibc can tell."""
    describe = getattr(ctypes.CDLL(None), "dladdr1", None)
    info, entry = (ctypes.c_void_p * 4)(), ctypes.POINTER(ctypes.c_uint8)()
    if describe is not None:
        describe(ctypes.c_void_p(address), info, ctypes.byref(entry), _RTLD_DL_SYMENT)
    return bool(entry) and entry[4] & 0xF == _STT_OBJECT


def _contents(given: str, source: Source) -> str | bytes:
    """Text, or the bytes of bitcode."""
    is_path = given.endswith((".ll", ".bc")) and "\n" not in given
    what = repr(given) if is_path else "the text"
    try:
        data = Path(given).read_bytes() if is_path else given.encode()
        if is_path and given.endswith(".bc"):
            return data
        # PowerShell's > writes UTF-16, and some editors add a byte-order mark.
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
        if "\0" in text:
            raise ValueError("it holds a null character")
        return text
    except (OSError, ValueError) as error:
        raise ArgumentError(
            f"import_llvm cannot read {what}: {getattr(error, 'strerror', error)}",
            source=source,
            hint=f"give it LLVM text, or a .ll or .bc file; a relative path is from {os.getcwd()}",
        ) from None


def load_library(
    imports: Sequence[tuple[str, Source]], called: Collection[str], processor: Processor
) -> Library:
    """The functions among `called` that `imports` define, with whatever those need."""
    sources: dict[str | bytes, Source] = {}
    for given, source in imports:
        sources.setdefault(_contents(given, source), source)
    if not sources:
        return Library()
    parts, lines = tuple(sources), list(sources.values())
    prefix = f"imported.{hashlib.sha256(repr(parts).encode()).hexdigest()[:8]}."
    alone: list[Job] = [("read", (part,)) for part in parts]
    together: list[Job] = [("read", parts[: count + 1]) for count in range(len(parts))]
    *reads, built = attempt(
        [*alone, *together, ("library", parts, tuple(sorted(called)), prefix)], processor
    )
    for position, outcome in enumerate(reads):
        if not outcome.succeeded and position < len(parts):
            raise ArgumentError(
                f"import_llvm cannot use this code: {outcome.diagnostic}",
                source=lines[position],
                hint="give it LLVM text for this machine, as from clang -O2 -S -emit-llvm, or the "
                "path of a .ll or .bc file",
            )
        if not outcome.succeeded:
            earlier = dict.fromkeys(map(str, lines[: position - len(parts)]))
            raise ArgumentError(
                f"this code clashes with what was imported at {', '.join(earlier)}: "
                f"{outcome.diagnostic}",
                source=lines[position - len(parts)],
                hint="rename one of the definitions, or import the very same text",
            )
    if not built.succeeded:
        raise TargetError(
            f"the imported code cannot be compiled for {processor.name}: {built.diagnostic}",
            source=lines[0],
            hint="use only instructions that the target has, or choose another with -mcpu",
        )
    text, names, kept, needed = built.value
    for name in needed:
        if symbol_address(name.removeprefix("\1")) is None:
            raise ExpressionError(
                f"unknown symbol {name!r}: imported code uses it, but nothing defines it",
                source=next(
                    (line for part, line in sources.items() if name in str(part)), lines[0]
                ),
                hint=f"import its code too, or {_LOAD_HINT}",
            )
    definitions = {name: Definition(**fields) for name, fields in kept.items()}
    symbols = tuple(each.symbol for each in definitions.values())
    return Library(Attachment(text, symbols, lines[0]) if kept else None, definitions, names)
