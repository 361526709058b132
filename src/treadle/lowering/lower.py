"""From a schedule and its arguments to a function. Nothing here knows the target."""

from collections.abc import Sequence

from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index
from treadle.arith.simplify import simplify
from treadle.errors import ArgumentError
from treadle.ir.expr import Var
from treadle.ir.memory import Buffer
from treadle.ir.stmt import Function
from treadle.lowering.bounds import Regions
from treadle.lowering.emit import Emitter
from treadle.lowering.needs import needed_boxes
from treadle.lowering.passes.simplify import facts_of_arguments, simplify_statement
from treadle.lowering.release import release_producers
from treadle.lowering.storage import Storage
from treadle.lowering.units import program_of
from treadle.schedule.schedule import Schedule, producers_first
from treadle.tensor.operation import ComputeOp, PlaceholderOp, Tensor


def _check_inputs(schedule: Schedule, given: dict[Tensor, Buffer]) -> None:
    for stage in schedule.stages:
        for tensor in stage.op.input_tensors:
            if isinstance(tensor.op, PlaceholderOp) and tensor not in given:
                twin = next((each for each in given if each.name == tensor.name), None)
                hint = f"add {tensor.name} to the list of arguments"
                if twin is not None:
                    hint += f"; the {twin.name} there is another one, from {twin.op.source}"
                raise ArgumentError(
                    f"{stage.name} reads the placeholder {tensor.name} (declared at "
                    f"{tensor.op.source}), which is not among the arguments",
                    hint=hint,
                )


def lower_schedule(schedule: Schedule, args: Sequence[Tensor | Var], name: str) -> Function:
    buffers = {
        arg: Buffer(
            arg.name,
            tuple(simplify(to_index(size), Facts()) for size in arg.shape),
            arg.dtype,
            arg.op.source,
        )
        for arg in args
        if isinstance(arg, Tensor)
    }
    _check_inputs(schedule, buffers)
    params = tuple(buffers[arg] if isinstance(arg, Tensor) else arg for arg in args)
    facts = facts_of_arguments(params)

    program = program_of(schedule, buffers)
    whole = {*schedule.outputs, *(tensor.op for tensor in buffers)}
    whole |= {op.origin.op for op in whole if isinstance(op, ComputeOp) and op.origin}
    needed = needed_boxes(producers_first(schedule.outputs), whole, facts)
    regions = Regions(program, needed, facts)
    given = {program.delivered.get(tensor, tensor): buffer for tensor, buffer in buffers.items()}
    storage = Storage(regions.nests.values(), given, facts)
    body = Emitter(regions, storage).program()
    if any(unit.plan.launched for unit in program.units):
        # Before any guard is used in a proof, since some producers will leave it.
        body = release_producers(body, storage, facts)
    body = simplify_statement(body, facts)
    return Function(name, params, frozenset(buffers[each] for each in program.delivered), body)
