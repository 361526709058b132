"""Inspect the Python frame that called a special method of an expression.

Python calls `__index__` alike for `range(n)`, `math.exp(x)` and `table[i]`, and `__bool__` alike
for a user's `if` and for the compiler's own search of a list. Only the calling frame tells.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

# These libraries act for whoever called them.
_LIBRARIES = sys.stdlib_module_names | {"numpy", "torch"}
_NAMES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


def user_frame(frame: FrameType | None) -> FrameType | None:
    """The nearest frame outside the standard library, NumPy and PyTorch; None if it is ours."""
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _LIBRARIES:
            return None if package == "treadle" else frame
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=16)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, last_line, column, last_column = (each or 0 for each in instruction.positions or [0] * 4)
    return (line, column), (last_line, last_column)


def _running(frame: FrameType) -> list[dis.Instruction]:
    """The bytecode of the innermost running expression, up to the current instruction."""
    done = [e for e in _instructions(frame.f_code) if e.offset <= frame.f_lasti]
    start, end = _span(done[-1])
    return [each for each in done if start <= _span(each)[0] and _span(each)[1] <= end]


def assigned_name(frame: FrameType | None) -> str | None:
    """The variable that the result of the running call is about to be assigned to."""
    if frame is None:
        return None
    following = (each for each in _instructions(frame.f_code) if each.offset > frame.f_lasti)
    store = next((each for each in following if each.opname not in ("CALL", "EXTENDED_ARG")), None)
    if store is None or not store.opname.startswith(("STORE_FAST", "STORE_DEREF")):
        return None
    return str(store.argval[0] if isinstance(store.argval, tuple) else store.argval)


def operation(frame: FrameType | None) -> str:
    """The running operation: "in", "[]", the callee's name ("()" if it has none), or else ""."""
    if frame is None:
        return ""
    *parts, last = _running(frame)
    if last.opname == "CONTAINS_OP":
        return "in"
    if last.opname.endswith(("_SUBSCR", "_SLICE")) or last.argrepr == "[]":
        return "[]"
    if "CALL" not in last.opname:
        return ""
    # The function's name is the longest dotted name that starts where the call does.
    names = [e for e in parts if e.opname.startswith(_NAMES + _ATTRIBUTES)]
    return next((str(e.argval) for e in names[::-1] if _span(e)[0] == _span(last)[0]), "()")


def has_literal_table(frame: FrameType, with_constant_keys: bool) -> bool:
    """Whether the running expression contains a set or dict literal."""
    kinds = ["BUILD_CONST_KEY_MAP", *([] if with_constant_keys else ["BUILD_MAP", "BUILD_SET"])]
    parts = _running(frame)[:-1]
    return any(each.opname in kinds and each.arg for each in parts) or _is_lone_entry(parts)


def _is_lone_entry(parts: list[dis.Instruction]) -> bool:
    """Whether they start with a dict of one constant key, which Python builds like any dict."""
    starts = [_span(each)[0] for each in parts]
    if not parts or parts[0].opname != "LOAD_CONST" or starts.count(starts[0]) > 1:
        return False
    outermost = (each for each, start in zip(parts, starts, strict=True) if start == min(starts))
    return any(each.opname == "BUILD_MAP" and each.arg == 1 for each in outermost)


def named_values(frame: FrameType) -> Iterator[object]:
    """The constants, variables and attributes that the running expression mentions."""
    value: object = None
    for each in _running(frame):
        if each.opname == "LOAD_CONST":
            yield (value := each.argval)
        elif each.opname.startswith(_NAMES):
            for name in [each.argval] if isinstance(each.argval, str) else each.argval:
                yield (value := frame.f_locals.get(name, frame.f_globals.get(name)))
        elif each.opname in _ATTRIBUTES:
            yield (value := inspect.getattr_static(value, each.argval, None))
