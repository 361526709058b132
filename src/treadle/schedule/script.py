"""Print the recorded calls of a schedule as Python source that rebuilds it."""

import keyword
import math
import numbers
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from treadle.errors import ScheduleError
from treadle.ir.dtypes import INT32
from treadle.ir.expr import Binary, Call, Cast, Expr, FloatImm, IntImm, Load, Operand, Select, Var
from treadle.ir.walk import deep_recursion
from treadle.schedule.group import Group
from treadle.schedule.history import Step
from treadle.schedule.stage import Stage
from treadle.tensor.axis import AxisVar, IterVar, ThreadVar
from treadle.tensor.intrinsic import TensorIntrin
from treadle.tensor.operation import ComputeOp, Operation, Tensor, producers_first
from treadle.tensor.scan import ScanOp

RESERVED = "s", "te", "intrinsics", "stage", "_"


def script_of(outputs: Sequence[Operation], history: Sequence[Step]) -> str:
    with deep_recursion():
        return _Writer(outputs, history).text


def calls_of(
    outputs: Sequence[Operation],
    history: Sequence[Step],
    names: Mapping[Tensor, str],
    taken: Iterable[str],
) -> str:
    """The same without its heading, for code that has these tensors and uses the names `taken`."""
    with deep_recursion():
        return _Writer(outputs, history, names, taken).body


def identifier(name: str) -> str:
    # Python reads identifiers in this normal form, so two spellings would be one variable.
    text = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", name))
    if keyword.iskeyword(text) or text == "__debug__":
        return f"{text}_"
    return text if text.isidentifier() else "t" + re.sub(r"[^A-Za-z0-9_]", "", text)


def _targets(names: Sequence[str]) -> str:
    """The left side of an assignment that unpacks."""
    return ", ".join(names) if len(names) > 1 else f"({names[0]},)"


def _float(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


class _Writer:
    def __init__(
        self,
        outputs: Sequence[Operation],
        history: Sequence[Step],
        names: Mapping[Tensor, str] | None = None,
        taken: Iterable[str] = (),
    ) -> None:
        names = names or {}
        self._uses = dict.fromkeys((*RESERVED, *names.values(), *taken), 1)
        # By id: the variable of each group, intrinsic, scalar and axis variable.
        self._names: dict[int, str] = {}
        # For each operation, a variable that holds one of its tensors, and which one.
        self._tensors = {tensor.op: (name, tensor.value_index) for tensor, name in names.items()}
        held = {*self._tensors, *outputs}
        self._declared = dict.fromkeys(producers_first(outputs))
        self._sizes = {
            id(size): (op.output(0), dimension)
            for op in reversed(self._declared)
            for dimension, size in enumerate(op.output(0).shape)
        }
        # What the script cannot make, and takes from the code around it.
        self._given = [
            self._tensors[op][0]
            if op in self._tensors
            else self._name_tensor(op.results[0], op.name)
            for op in outputs
        ]
        results, self._imports = ", ".join(f"{name}.op" for name in self._given), {"te"}
        self._lines: list[str] = []
        for step in history:
            self._write(step)
        lines = [f"s = te.create_schedule({results if len(outputs) == 1 else f'[{results}]'})"]
        others = {op: name for op, (name, _) in self._tensors.items() if op not in held}
        if not others.keys().isdisjoint(self._declared):
            stages = [others.get(op, "_") for op in self._declared]
            lines.append(f"{_targets(stages)} = (stage.op.output(0) for stage in s.stages)")
        self.body = "\n".join([*lines, *self._lines, ""])
        imports = f"from treadle import {', '.join(sorted(self._imports))}"
        self.text = f"# Needs: {', '.join(self._given)}\n{imports}\n\n{self.body}"

    def _fresh(self, wanted: str) -> str:
        name = base = identifier(wanted)
        while name in self._uses:
            self._uses[base] += 1
            name = f"{base}_{self._uses[base]}"
        self._uses[name] = 1
        return name

    def _name(self, thing: object, wanted: str) -> str:
        if id(thing) not in self._names:
            self._names[id(thing)] = self._fresh(wanted)
        return self._names[id(thing)]

    def _define(self, thing: object, wanted: str, value: str | None) -> str:
        """Define a variable once. If `value` is None, it is an input of the script."""
        if id(thing) not in self._names:
            name = self._name(thing, wanted)
            if value is None:
                self._given.append(name)
            else:
                self._lines.append(f"{name} = {value}")
        return self._names[id(thing)]

    def _name_tensor(self, tensor: Tensor, wanted: str) -> str:
        name = self._fresh(wanted)
        self._tensors.setdefault(tensor.op, (name, tensor.value_index))
        return name

    def _any_tensor_of(self, op: Operation) -> str:
        if op not in self._tensors:
            self._name_tensor(op.output(0), op.name)
        return self._tensors[op][0]

    def _write(self, step: Step) -> None:
        self._step = step
        receiver = "s" if step.receiver is None else self._value(step.receiver)
        arguments = [self._value(each) for each in step.arguments]
        arguments += [f"{key}={self._value(each)}" for key, each in step.keywords.items()]
        call = f"{receiver}.{step.primitive}({', '.join(arguments)})"
        if isinstance(step.result, tuple | list):
            call = f"{_targets([self._result(each) for each in step.result])} = {call}"
        elif step.result is not None:
            call = f"{self._result(step.result)} = {call}"
        self._lines.append(call)

    def _result(self, result: object) -> str:
        if isinstance(result, Tensor):
            return self._name_tensor(result, result.name)
        if isinstance(result, IterVar):
            return self._name(result.var, result.name)
        return self._name(result, "group")

    def _value(self, value: object) -> str:
        match value:
            case Stage():
                return f"s[{self._any_tensor_of(value.origin_op)}]"
            case Group():
                return self._names[id(value)]
            case Operation():
                return self._any_tensor_of(value)
            case Tensor():
                name = self._any_tensor_of(value.op)
                is_held = self._tensors[value.op][1] == value.value_index
                return name if is_held else f"{name}.op.output({value.value_index})"
            case IterVar() if value.thread is not None:
                return self._thread_axis(value)
            case IterVar():
                return self._loop(value.var)
            case TensorIntrin(recipe=None):
                return self._define(value, value.name, None)
            case TensorIntrin(recipe=(function, keywords)):
                self._imports.add("intrinsics")
                given = ", ".join(f"{key}={self._value(each)}" for key, each in keywords.items())
                return self._define(value, function, f"intrinsics.{function}({given})")
            case Operand():
                return self._expression(value.as_expr())
            case list():
                return f"[{', '.join(map(self._value, value))}]"
            case str():
                text = repr(str(value))
                return text if "'" in value or '"' in value else f'"{text[1:-1]}"'
            case None | bool():
                return repr(value)
            case numbers.Real():
                number = float(value)
                return str(int(number)) if number.is_integer() else _float(number)
        return self._value(str(value))

    def _thread_axis(self, axis: IterVar) -> str:
        if id(axis.var) in self._names:
            return self._names[id(axis.var)]
        arguments = [self._value(str(axis.thread))]
        if axis.dom is not None:
            begin, end = axis.dom.min, axis.dom.min + axis.dom.extent
            arguments.insert(0, f"({self._value(begin)}, {self._value(end)})")
        if axis.name != str(axis.thread):
            arguments.append(f"name={self._value(axis.name)}")
        wanted = axis.name.replace("Idx.", "_")
        return self._define(axis.var, wanted, f"te.thread_axis({', '.join(arguments)})")

    def _loop(self, var: Var) -> str:
        """The variable of a loop. If no call returned it, it is read from the stage's `op`."""
        op = self._step.op
        if id(var) not in self._names:
            owner = f"{self._value(self._step.host)}.op"
            if isinstance(op, ScanOp):
                self._define(op.scan_axis.var, op.scan_axis.name, f"{owner}.scan_axis")
            for field in ("axis", "reduce_axis") if isinstance(op, ComputeOp) else ():
                if any(axis.var is var for axis in getattr(op, field)):
                    names = [self._name(axis.var, axis.name) for axis in getattr(op, field)]
                    self._lines.append(f"{_targets(names)} = {owner}.{field}")
        return self._define(var, var.name, None)

    def _expression(self, node: Expr, is_operand: bool = False) -> str:
        def operands() -> str:
            return ", ".join(map(self._expression, node.operands))

        match node:
            case IntImm() if node.dtype is INT32:
                return str(node.value)
            case IntImm() | FloatImm():
                number = _float(node.value) if isinstance(node, FloatImm) else node.value
                return f'te.const({number}, "{node.dtype}")'
            case ThreadVar() if id(node) not in self._names:
                return f'te.thread_axis("{node.thread}").var'
            case AxisVar():
                return f"{self._loop(node)}.var"
            case Var() if id(node) in self._sizes and id(node) not in self._names:
                tensor, dimension = self._sizes[id(node)]
                return self._define(node, node.name, f"{self._value(tensor)}.shape[{dimension}]")
            case Var():
                return self._define(node, node.name, None)
            case Cast():
                return f'{self._expression(node.value, True)}.astype("{node.dtype}")'
            case Binary() if node.op.isalpha():
                return f"te.{node.op}({operands()})"
            case Binary():
                text = f" {node.op} ".join(self._expression(each, True) for each in node.operands)
                return f"({text})" if is_operand else text
            case Select():
                return f"te.if_then_else({operands()})"
            case Call("negative"):
                return f"(-{self._expression(node.operands[0], True)})"
            case Call():
                return f"te.{node.name}({operands()})"
            case Load():
                return f"{self._value(node.source)}[{operands() or '()'}]"
        raise ScheduleError(
            f"script cannot write the expression {node} as Python",
            hint="use arithmetic on sizes and axes in the arguments of primitives",
        )
