"""Print a `jit` function's program as Python that declares it and makes its schedule."""

import contextlib
import inspect
import re
import textwrap
from collections.abc import Iterable
from typing import Any

from treadle import te
from treadle.errors import ExpressionError
from treadle.frontend.arguments import Call, Verbatim
from treadle.frontend.kernels import Program
from treadle.ir.dtypes import as_dtype
from treadle.ir.expr import Var
from treadle.schedule.schedule import Schedule
from treadle.schedule.script import RESERVED, calls_of, identifier
from treadle.schedule.stage import Stage
from treadle.tensor.operation import Operation, Tensor

_COMMENT_WIDTH = 96


class _Names:
    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = {*RESERVED, "args", "binds", "tir", *taken}

    def fresh(self, wanted: str) -> str:
        base = name = identifier(wanted).strip("_") or "t"
        base, number = identifier(base), 1
        while name in self.taken or name != identifier(name):
            name = f"{base}_{(number := number + 1)}"
        self.taken.add(name)
        return name


def _tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _spelled(name: str, value: Any) -> Any:
    """A constant whose `repr` is Python. One that has no such text goes by its parameter's name."""
    if isinstance(value, type) or type(value).__name__.endswith(("dtype", "DType", "ScalarMeta")):
        with contextlib.suppress(ExpressionError):
            return str(as_dtype(value))
    own = str(getattr(value, "__name__", ""))
    if own and getattr(te, own, None) is value:
        return Verbatim(f"te.{own}")
    return Verbatim(name) if repr(value).startswith("<") else value


def _call_text(function: str, bound: inspect.BoundArguments, is_method: bool) -> str:
    parts, is_named = list[str](), False
    if is_method:
        function = f"self.{function}"
    for name, given in list(bound.arguments.items())[is_method:]:
        parameter, value = bound.signature.parameters[name], _spelled(name, given)
        if parameter.kind is parameter.VAR_POSITIONAL:
            parts += map(repr, value)
        elif parameter.kind is parameter.VAR_KEYWORD:
            parts += [f"{key}={each!r}" for key, each in value.items()]
        else:
            has_rest = any(e.kind is e.VAR_POSITIONAL for e in bound.signature.parameters.values())
            is_fixed = parameter.kind is parameter.POSITIONAL_ONLY or (
                has_rest and parameter.kind is not parameter.KEYWORD_ONLY
            )
            is_optional = parameter.default is not parameter.empty
            is_named = not is_fixed and (
                is_named or is_optional or parameter.kind is parameter.KEYWORD_ONLY
            )
            parts.append(f"{name}={value!r}" if is_named else repr(value))
    return f"{function}({', '.join(parts)})"


def _comments(name: str, reasons: Iterable[str]) -> list[str]:
    from treadle.explanation.words import printable

    text = printable(f"{name}: {'; '.join(dict.fromkeys(reasons))}.")
    return [f"# {line}" for line in textwrap.wrap(text, _COMMENT_WIDTH)]


def _with_reasons(body: str, schedule: Schedule) -> str:
    """Put the reasons for each stage ahead of its first call, under the name that the call uses."""
    waiting: dict[Operation, list[str]] = {}
    for op, reason in schedule.reasons:
        waiting.setdefault(op, []).append(reason)
    first, *rest = body.splitlines()
    lines, unread = [first], iter(rest)
    for step in schedule.graph.history:
        # A call comes after the lines that name its arguments.
        own, pattern = [], re.compile(rf"(?:^|= )(?:s\[(\w+)\]|\w+)\.{step.primitive}\((\w*)")
        for line in unread:
            if line.endswith(" in s.stages)"):
                lines.append(line)
                continue
            own.append(line)
            if call := pattern.search(line):
                stage = step.receiver or step.host
                if isinstance(stage, Stage) and (reasons := waiting.pop(stage.origin_op, None)):
                    lines += ["", *_comments(call[1] or call[2] or stage.name, reasons)]
                break
        lines += own
    lines += unread
    for op, reasons in waiting.items():
        lines += ["", *_comments(op.name, reasons)]
    return "\n".join([*lines, *[""] * bool(schedule.reasons), ""])


def script(call: Call, program: Program, schedule: Schedule) -> str:
    """It leaves `s` and `args`, and `binds` if an array is strided. A float is a constant in it."""
    trace, function = program.trace, identifier(call.function)
    names, lines = _Names([function, "self"]), list[str]()
    sizes = dict.fromkeys(e for each in trace.inputs for e in each.shape if isinstance(e, Var))
    integers = {at: var for at, var in trace.scalars.items() if var.dtype.is_integer}
    variables: dict[Any, str] = {}
    for var in (*sizes, *integers.values()):
        variables[var] = name = names.fresh("n" if var in sizes else var.name)
        lines.append(
            f'{name} = te.{"size_var" if var in sizes else "var"}("{name}", "{var.dtype}")'
        )
    tensors: dict[Tensor, str] = {}
    for each in trace.inputs:
        shape = _tuple([variables[e] if isinstance(e, Var) else str(e) for e in each.shape])
        tensors[each] = name = names.fresh(each.name)
        lines.append(f'{name} = te.placeholder({shape}, "{each.dtype}", name="{name}")')
    tensors |= {each: names.fresh(each.name) for each in trace.results}
    scalars = [
        Verbatim(variables[integers[at]]) if at in integers else _number(each.value, each.dtype)
        for at, each in enumerate(call.scalars)
    ]
    bound = call.with_values([Verbatim(tensors[each]) for each in trace.inputs], scalars)
    results = [tensors[each] for each in trace.results]
    targets = results[0] if trace.pack is None else _tuple(results)
    lines.append(f"{targets} = {_call_text(function, bound, call.is_method)}")
    args = [
        *(tensors[e] for e in trace.inputs),
        *(variables[e] for e in integers.values()),
        *results,
    ]
    body = calls_of(schedule.outputs, schedule.graph.history, tensors, names.taken)
    body = _with_reasons(body, schedule)
    ending = [f"args = [{', '.join(args)}]"]
    if binds := program.binds:
        ending.append("binds = {")
        for tensor, buffer in binds.items():
            strides = ", ".join('te.var("stride")' if e.variables else "1" for e in buffer.strides)
            name = tensors[tensor]
            ending.append(
                f"    {name}: tir.decl_buffer({name}.shape, {name}.dtype, strides=[{strides}]),"
            )
        ending.append("}")
    imports = ["intrinsics"] * ("intrinsics." in body) + ["te"] + ["tir"] * bool(binds)
    heading = f"from treadle import {', '.join(imports)}"
    return "\n".join([heading, "", *lines, "", body + "\n".join(ending), ""])


def _number(value: Any, dtype: str | None) -> Any:
    number = repr(float(value)) if dtype is None or "float" in dtype else repr(value)
    number = f'float("{number}")' if number.lstrip("-") in ("inf", "nan") else number
    is_typed = dtype is not None and "float" in dtype
    return Verbatim(f'te.const({number}, "{dtype}")' if is_typed else number)
