"""`tvm.contrib.clang`: compiling C++ to LLVM text, for the import_llvm pragma."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from treadle.compat.contrib.native_code import run_compiler, through_library
from treadle.errors import TargetError
from treadle.runtime import drafts, files

__all__ = ["create_llvm", "find_clang"]

_INSTALL = "install clang (on Debian or Ubuntu: apt install clang)"
_SUFFIXES = (".c", ".cc", ".cpp", ".cxx")


def find_clang(required: bool = True) -> list[str]:
    """The clang programs on PATH, the unnumbered one first and then the newest."""
    names = {path.name for folder in os.get_exec_path() for path in Path(folder).glob("clang-*")}
    numbers = [int(name[6:]) for name in names if re.fullmatch("clang-[0-9]+", name)]
    wanted = ["clang", *(f"clang-{number}" for number in sorted(numbers, reverse=True))]
    found = list(filter(None, map(shutil.which, wanted)))
    if required and not found:
        raise TargetError("cannot find clang on PATH", hint=_INSTALL)
    return found


def _source_file(given: Any, folder: str, position: int) -> str:
    """Each input is the path of a source file, or C++ text."""
    if isinstance(given, os.PathLike) or (given.endswith(_SUFFIXES) and "\n" not in given):
        files.read(given)
        return os.path.abspath(files.name_of(given))
    path = os.path.join(folder, f"input{position}.cc")
    files.write(path, given)
    return path


def _joined(texts: list[str]) -> str:
    if len(texts) == 1:
        return texts[0]
    import llvmlite.binding as llvm

    context = llvm.create_context()
    first, *others = (llvm.parse_assembly(each, context) for each in texts)
    for other in others:
        first.link_in(other)
    return str(first)


def create_llvm(
    inputs: Any, output: files.Path | None = None, options: Any = None, cc: str | None = None
) -> str:
    """LLVM text that defines the `extern "C"` functions of `inputs`. It also goes to `output`.

    Without clang, g++ compiles them to a library, and the text calls that. Such functions are not
    inlined, and exist only in this process.
    """
    clang, other = cc or next(iter(find_clang(False)), None), shutil.which("g++")
    flags = ["-O2", *(options.split() if isinstance(options, str) else options or ())]
    with drafts.temporary_folder() as folder:
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        sources = [_source_file(each, folder, at) for at, each in enumerate(given)]
        if clang is not None:
            command = [clang, *flags, "-S", "-emit-llvm", "-o", "-"]
            text = _joined([run_compiler([*command, each]) for each in sources])
        elif other is not None:
            text = through_library([other, *flags], sources, folder)
        else:
            raise TargetError("compiling C++ for import_llvm needs clang", hint=_INSTALL)
    if output is not None:
        files.write(output, text)
    return text
