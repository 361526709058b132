"""Find whether a kernel depends on what its outputs held before the call.

Whoever allocates the outputs must know, as `treadle.torch.custom_op` does. A formula writes every
element, but hand-written code may add to an output, or write only part of it.
"""

from collections.abc import Sequence
from dataclasses import replace

from treadle.codegen.llvm.entry import CompiledModule, EntryPoint
from treadle.codegen.signature import Parameter
from treadle.driver.lower import LoweredFunction
from treadle.ir.expr import Load, Var
from treadle.ir.memory import Buffer
from treadle.ir.stmt import Block, Function, Store
from treadle.ir.walk import (
    all_expressions,
    certain_loads,
    loaded_values,
    pointers,
    replace_buffers,
    statements,
)
from treadle.proof.prove import prove
from treadle.proof.report import Kind

# No name of the user's is likely to be this one.
_PROBE = "the output, as a temporary"


def _is_only_updated(function: Function, output: Buffer) -> bool:
    """Then its first store reads an old value, even where data decides which, as in a histogram."""
    stores = [e for e in statements(function.body) if isinstance(e, Store) and e.buffer is output]
    escapes = any(
        each.element.source is output for each in pointers(all_expressions(function.body))
    )
    updates = (
        any(load is Load(output, each.indices) for load in certain_loads([each.value]))
        for each in stores
    )
    return bool(stores) and not escapes and all(updates)


def _has_unwritten_read(function: Function, output: Buffer) -> bool:
    probe = replace(output, name=_PROBE)
    body = Block((replace_buffers(function.body, {output: probe}),), (probe,))
    report = prove(replace(function, body=body), only=[_PROBE]).report
    return any(e.kind is Kind.INITIALISATION and e.witness is not None for e in report.obligations)


def _described(
    parameter: Parameter, param: Buffer | Var, lowered: LoweredFunction, verifies: bool
) -> Parameter:
    function = lowered._function
    if not parameter.is_output or isinstance(param, Var):
        return parameter
    if param in lowered._by_formula:
        return replace(parameter, is_overwritten=True)
    if all(each.source is not param for each in loaded_values(all_expressions(function.body))):
        return parameter
    is_read = _is_only_updated(function, param) or (
        verifies and _has_unwritten_read(function, param)
    )
    return replace(parameter, is_read_first=is_read)


def with_output_use(
    compiled: CompiledModule, functions: Sequence[LoweredFunction], verifies: bool
) -> CompiledModule:
    """`compiled`, which was made from `functions`, with what is known of each output."""

    def described(entry: EntryPoint, lowered: LoweredFunction) -> EntryPoint:
        pairs = zip(entry.parameters, lowered._function.params, strict=True)
        return replace(entry, parameters=[_described(*each, lowered, verifies) for each in pairs])

    pairs = zip(compiled.entries, functions, strict=True)
    return replace(compiled, entries=[described(*each) for each in pairs])
