"""Lets one `import_llvm` text repeat the definitions of an earlier one."""

import re
from collections.abc import Sequence

from treadle.errors import Source

_NAME = r'@(?:[-\w$.]+|"[^"]*")'
# A function, from its first line to the brace in the first column, or a variable.
_DEFINITION = re.compile(
    rf"(?m)^(?:define [^@\n]*(?P<function>{_NAME})\(.*\{{$(?s:.*?)^\}}|(?P<variable>{_NAME}) = .*)"
)
# The start of one that has no linkage of its own, and so would clash with its twin.
_EXCLUSIVE = re.compile(
    rf"(define |{_NAME} = )(?!private|internal|available_|linkonce|weak|common|appending|extern)"
)


def _meaning(name: str, definitions: dict[str, str]) -> dict[str, str]:
    """A definition and all that it uses. Attributes and metadata are numbered for each file."""
    found, pending = dict[str, str](), [name]
    while pending:
        if (each := pending.pop()) in definitions and each not in found:
            found[each] = re.sub(r"(?<= )([#!])\d+", r"\1", definitions[each])
            pending += re.findall(_NAME, found[each])
    return found


def sharing_repeats(imports: Sequence[tuple[str, Source]]) -> tuple[tuple[str, Source], ...]:
    """The imports, in which a repeated definition yields to the first. Unequal ones still clash."""
    first: dict[str, dict[str, str]] = {}
    changed: dict[str, str] = {}
    for text in dict.fromkeys(text for text, _ in imports):
        definitions = {e["function"] or e["variable"]: e[0] for e in _DEFINITION.finditer(text)}
        changed[text] = text
        for name, definition in definitions.items():
            if (start := _EXCLUSIVE.match(definition)) is None:
                continue
            meaning = _meaning(name, definitions)
            if name in first and first[name] == meaning:
                yielding = f"{start[0]}weak_odr {definition[start.end() :]}"
                changed[text] = changed[text].replace(definition, yielding)
            first.setdefault(name, meaning)
    return tuple((changed[text], source) for text, source in imports)
