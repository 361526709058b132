"""The fallback without clang: build C++ as a library, and generate LLVM stubs that call it."""

import ctypes
import hashlib
import os
import re
import subprocess
import uuid
from collections.abc import Sequence

from treadle.errors import ArgumentError, TargetError
from treadle.runtime import files

_LONGEST_LOG = 4000
# Lines of assembly that depend on a function's neighbours, and not on what it does.
_BOOKKEEPING = r"(?m)^\s*\.(p2align|align|globl|type|size|section|text|ident|cfi_|LF|LH|LCOLD).*\n"
# Lets the compiler itself say what each function takes and gives, in LLVM's spelling.
_DESCRIBE = """
#include <cstring>
#include <type_traits>
namespace treadle_import {
template <class T> const char* spelling() {
  if constexpr (std::is_void_v<T>) return "void";
  else if constexpr (std::is_pointer_v<T> || std::is_reference_v<T>) return "ptr";
  else if constexpr (std::is_same_v<T, bool>) return "i1";
  else if constexpr (std::is_same_v<T, float>) return "float";
  else if constexpr (std::is_same_v<T, double>) return "double";
  else if constexpr (!std::is_integral_v<T> || sizeof(T) > 8) return "?";
  else if constexpr (sizeof(T) >= 4) return sizeof(T) == 4 ? "i32" : "i64";
  else if constexpr (std::is_signed_v<T>) return sizeof(T) == 1 ? "i8 signext" : "i16 signext";
  else return sizeof(T) == 1 ? "i8 zeroext" : "i16 zeroext";
}
template <class Result, class... Parameters> const char* describe(Result (*)(Parameters...)) {
  static char text[16 * (1 + sizeof...(Parameters))];
  std::strcpy(text, spelling<Result>());
  (std::strcat(std::strcat(text, ","), spelling<Parameters>()), ...);
  return text;
}
inline const char* describe(...) { return "?"; }
}
#define TREADLE_IMPORT(symbol, name) extern "C" { \\
  __attribute__((visibility("default"))) const char* symbol##_types() { \\
    return treadle_import::describe(name); } \\
  __attribute__((visibility("default"))) void* symbol = (void*)name; }
"""


def run_compiler(command: Sequence[str]) -> str:
    """Run a compiler, and return its standard output."""
    try:
        ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError as error:
        raise TargetError(
            f"cannot run {command[0]}: {error.strerror}", hint="install clang, or leave out cc="
        ) from None
    if ended.returncode:
        log = ended.stderr.decode(errors="replace")[:_LONGEST_LOG].rstrip()
        raise ArgumentError(f"{os.path.basename(command[0])} cannot compile this code:\n{log}")
    return ended.stdout.decode()


def _c_functions(assembly: str) -> list[str]:
    functions = re.findall(r"(?m)^\s*\.type\s+(?!_Z)(\w+), *[@%]function", assembly)
    return [name for name in functions if re.search(rf"(?m)^\s*\.globl\s+{name}$", assembly)]


def _code_digest(name: str, assembly: str) -> str | None:
    """A hash of a function and all that it uses. None if that includes a variable."""
    _, *parts = re.split(r"(?m)^((?!\.L)[\w.$]+|\.LC\d+):$", assembly)
    blocks, found, pending = dict(zip(parts[::2], parts[1::2], strict=True)), {}, [name]
    variables = re.findall(r"(?m)^\s*\.(?:comm\s+|type\s+(?=.*object))([\w.$]+),", assembly)
    for each in pending:
        if each in variables:
            return None
        if each in blocks and each not in found:
            found[each] = re.sub(_BOOKKEEPING, "", blocks[each])
            pending += [*re.findall(r"[\w.][\w.$]*", found[each]), f"{each}.cold"]
    text = "".join(found.values())
    labels = list(dict.fromkeys(re.findall(r"\.L\w+", text)))
    text = re.sub(r"\.L\w+", lambda label: f".L{labels.index(label[0])}", text)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _forwarder(name: str, symbol: str, types: str) -> str:
    result, *kinds = ("i1 zeroext" if each == "i1" else each for each in types.split(","))
    result = result.partition(" ")[0]
    operands = ", ".join(f"{each} %operand{at}" for at, each in enumerate(kinds))
    call = f"call {result} %function({operands})"
    body = (
        f"{call}\n  ret void" if result == "void" else f"%result = {call}\n  ret {result} %result"
    )
    return (
        f"@{symbol} = external global ptr\n"
        f"define {result} @{name}({operands}) {{\n"
        f"  %function = load ptr, ptr @{symbol}\n  {body}\n}}\n"
    )


def through_library(compiler: Sequence[str], sources: Sequence[str], folder: str) -> str:
    """Load the sources as a library, and give text that forwards to each of its C functions.

    A script may define one name in several ways, so two symbols are equal only for the same code.
    """
    prefix, command = f"treadle_{uuid.uuid4().hex}_", [*compiler, "-std=gnu++17", "-fPIC"]
    symbols, units = dict[str, str](), []
    for position, source in enumerate(sources):
        unit, text = os.path.join(folder, f"unit{position}.cc"), files.read(source)
        text = b'extern "C" {\n%s\n}' % text if source.endswith(".c") else text
        command += ["-iquote", os.path.dirname(source)]
        files.write(unit, text)
        assembly, exports = run_compiler([*command, "-S", "-o", "-", unit]), ""
        for name in _c_functions(assembly):
            code = _code_digest(name, assembly) if len(sources) == 1 else None
            symbols[name] = f"treadle_{code}_{name}" if code else prefix + name
            exports += f"TREADLE_IMPORT({symbols[name]}, {name})\n"
        files.write(unit, text + (_DESCRIBE + exports).encode())
        units.append(unit)
    path = os.path.join(folder, f"{prefix}.so")
    run_compiler([*command, "-shared", "-fvisibility=hidden", "-o", path, *units])
    try:
        library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise ArgumentError(f"the compiled code cannot be loaded: {error}") from None
    texts = []
    for name, symbol in symbols.items():
        types = ctypes.CFUNCTYPE(ctypes.c_char_p)((f"{symbol}_types", library))().decode()
        # A kernel can pass nothing else, so it cannot call the others.
        if "?" not in types:
            texts.append(_forwarder(name, symbol, types))
    return "\n".join(texts)
