"""A program's description as the `te` source text that declares it."""

from .language import Apply, Cast, Choice, Const, Load, Var

NOT_COMMUTATIVE = ("last_nonzero", "compose_affine")
CUSTOM_REDUCERS = {
    "argmax": """\
argmax = te.comm_reducer(
    lambda a, b: (tir.Select(b[1] > a[1], b[0], a[0]), tir.Select(b[1] > a[1], b[1], a[1])),
    lambda where, what: (tir.const(-1, where), te.min_value(what)),
)""",
    "last_argmax": """\
def later_best(a, b):
    wins = te.any(b[1] > a[1], te.all(b[1] == a[1], b[0] > a[0]))
    return tir.Select(wins, b[0], a[0]), tir.Select(wins, b[1], a[1])
last_argmax = te.comm_reducer(later_best, lambda t, u: (te.min_value(t), te.min_value(u)))""",
    "last_nonzero": """\
last_nonzero = te.comm_reducer(lambda a, b: tir.Select(b != 0, b, a), lambda t: tir.const(0, t))""",
    "compose_affine": """\
compose_affine = te.comm_reducer(
    lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]),
    lambda slope, offset: (tir.const(1, slope), tir.const(0, offset)),
)""",
}


def declare(program):
    """Statements that declare the program and create its schedule, `s`."""
    for var in program.variables:
        yield f'{var.name} = te.var("{var.name}", "{var.dtype}")'
    for tensor in program.inputs:
        yield placeholder_text(tensor)
    used = [stage.reduction.reducer for stage in program.stages if stage.reduction]
    yield from (text for name, text in CUSTOM_REDUCERS.items() if name in used)
    yield from map(stage_text, program.stages)
    outputs = ", ".join(f"{stage.tensors[0].name}.op" for stage in program.outputs)
    yield f"s = te.create_schedule([{outputs}])"


def placeholder_text(tensor):
    name, shape = tensor.name, tuple_text(tensor.shape)
    return f'{name} = te.placeholder({shape}, "{tensor.dtype}", name="{name}")'


def stage_text(stage):
    parameters = ", ".join(axis.var.name for axis in stage.axes)
    lines = [f"def {stage.name}_at({parameters}):"]
    for axis in stage.reduce_axes:
        name, bounds = axis.var.name, tuple_text([axis.begin, axis.end])
        lines.append(f'    {name} = te.reduce_axis({bounds}, name="{name}")')
    result = _reduction(stage) if stage.reduction else ", ".join(map(typed, stage.body))
    for axis in stage.reduce_axes:  # te.max(x, k) would reduce over k.
        result = result.replace(f", {axis.var.name})", f", {axis.var.name}.var)")
    names = ", ".join(tensor.name for tensor in stage.tensors)
    shape = tuple_text(stage.declared_shape)
    lines.append(f"    return {result}")
    lines.append(f'{names} = te.compute({shape}, {stage.name}_at, name="{stage.name}")')
    return "\n".join(lines)


def _reduction(stage):
    reduction, own = stage.reduction, [axis.var for axis in stage.reduce_axes]
    terms = [f"{expr.name}.var" if expr in own else typed(expr) for expr in stage.body]
    arguments = [
        terms[0] if len(terms) == 1 else f"({', '.join(terms)})",
        f"axis=[{', '.join(var.name for var in own)}]",
    ]
    if reduction.where:
        arguments.append(f"where={typed(reduction.where)}")
    if reduction.init:
        arguments.append(f"init={typed(reduction.init)}")
    prefix = "" if reduction.reducer in CUSTOM_REDUCERS else "te."
    return f"{prefix}{reduction.reducer}({', '.join(arguments)})"


def tuple_text(items):
    return f"({', '.join(map(_text, items))}{',' if len(items) == 1 else ''})"


def _literal(const):
    kind = {"b": bool, "f": float}.get(const.dtype[0], int)
    return repr(kind(const.value))


def typed(expr):
    """Text that gives an expression, where a bare literal would give a Python number."""
    if isinstance(expr, Const):
        return f'tir.const({_literal(expr)}, "{expr.dtype}")'
    return _text(expr)


def _operand(expr, spell):
    is_infix = isinstance(expr, Apply) and not expr.operator.isalpha()
    return f"({spell(expr)})" if is_infix else spell(expr)


def _text(expr):
    match expr:
        case Const(_, "int32" | "float32"):
            return _literal(expr)
        case Const():
            return typed(expr)
        case Var(name):
            return name
        case Load(tensor, ()):
            return f"{tensor.name}()"
        case Load(tensor, indices):
            return f"{tensor.name}[{', '.join(map(_text, indices))}]"
        case Cast(operand, dtype):
            return f'{_operand(operand, typed)}.astype("{dtype}")'
        case Choice(spelling, condition, then, otherwise):
            return f"{spelling}({typed(condition)}, {_text(then)}, {_text(otherwise)})"
        case Apply(name, operands):
            spell = typed if all(isinstance(x, Const) for x in operands) else _text
            if name.isalpha():
                return f"te.{name}({', '.join(map(spell, operands))})"
            texts = [_operand(x, spell) for x in operands]
            return name + texts[0] if len(texts) == 1 else f" {name} ".join(texts)
    raise TypeError(expr)
