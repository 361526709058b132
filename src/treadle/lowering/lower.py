"""The entry points of lowering: from a schedule or a `PrimFunc` to an IR function."""

from collections.abc import Collection, Sequence

from treadle.arith.facts import Facts, negation
from treadle.arith.indexing import to_index
from treadle.arith.simplify import at_least_zero, simplify
from treadle.errors import ArgumentError, Source
from treadle.ir.expr import Indexable, Var
from treadle.ir.memory import Buffer
from treadle.ir.ops import conjunction
from treadle.ir.stmt import Function, If, Stmt, block
from treadle.ir.walk import written_buffers
from treadle.lowering.bounds import Regions
from treadle.lowering.emit import Emitter
from treadle.lowering.externs import binds_threads, lower_handwritten
from treadle.lowering.handwritten import imports_of
from treadle.lowering.imports import sharing_repeats
from treadle.lowering.program import program_of
from treadle.lowering.record import Layout, Record
from treadle.lowering.required_regions import RequiredRegions
from treadle.lowering.scans import rows_of
from treadle.lowering.storage import Storage, at_least_empty
from treadle.lowering.views import BufferView
from treadle.lowering.windows import rows_to_keep
from treadle.passes.gpu.cooperative_fetch import hoist_cooperative_fetches
from treadle.passes.reasons import Reason
from treadle.passes.simplify import facts_of_arguments, simplify_statement
from treadle.schedule.gpu_default import bind_thread_per_element
from treadle.schedule.schedule import Schedule
from treadle.tensor.extern import ExternOp
from treadle.tensor.operation import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first
from treadle.tensor.scan import ScanOp
from treadle.tir.prim_func import PrimFunc


def states_of(schedule: Schedule) -> dict[Tensor, Tensor]:
    """Each state placeholder of a scan, with the result that it stands for."""
    states: dict[Tensor, Tensor] = {}
    for op in (stage.op for stage in schedule.stages if isinstance(stage.op, ScanOp)):
        for state, result in zip(op.state_placeholder, op.outputs, strict=True):
            if states.setdefault(state, result) is not result:
                raise ArgumentError(
                    f"{state.name} is the state of both {states[state].op.name} and {op.name}",
                    source=op.source,
                    hint="give each scan a placeholder of its own",
                )
    return states


def _check_inputs(
    schedule: Schedule, given: Collection[Tensor], states: dict[Tensor, Tensor]
) -> None:
    for state, result in states.items():
        if state in given:
            raise ArgumentError(
                f"{state.name} is the state of {result.op.name}, so it is not an input",
                hint=f"list {result.name}, which te.scan returned, in its place",
            )
    for stage in schedule.stages:
        for tensor in stage.op.input_tensors:
            is_input = isinstance(tensor.op, PlaceholderOp) and tensor not in states
            if is_input and tensor not in given:
                namesake = next((each for each in given if each.name == tensor.name), None)
                hint = f"add {tensor.name} to the list of arguments"
                if namesake is not None:
                    hint += f"; the {namesake.name} there is another one, from {namesake.op.source}"
                raise ArgumentError(
                    f"{stage.name} reads the placeholder {tensor.name} (declared at "
                    f"{tensor.op.source}), which is not among the arguments",
                    hint=hint,
                )


def _whole_buffer(like: Indexable, source: Source) -> Buffer:
    shape = tuple(simplify(to_index(size), Facts()) for size in like.shape)
    return Buffer(like.name, shape, like.dtype, source)


def _kept_whole(schedule: Schedule) -> list[Tensor]:
    """The tensors that scans write, and that hand-written code reads or writes."""
    ops = [stage.op for stage in schedule.stages if isinstance(stage.op, ScanOp | ExternOp)]
    inputs = [tensor for op in ops if isinstance(op, ExternOp) for tensor in op.input_tensors]
    tensors = [*inputs, *(tensor for op in ops for tensor in op.outputs)]
    return [each for each in dict.fromkeys(tensors) if not isinstance(each.op, PlaceholderOp)]


def _imports(schedule: Schedule) -> tuple[tuple[str, Source], ...]:
    found = []
    for stage in schedule.stages:
        parts = [stage.op.body] if isinstance(stage.op, ExternOp) else []
        for options in stage.plan.options.values():
            parts += options.tensorization.intrinsic.parts if options.tensorization else []
        found += [*stage.plan.imports, *imports_of(block(parts))]
    return sharing_repeats(found)


def lower_schedule(
    schedule: Schedule,
    args: Sequence[Tensor | Var],
    name: str,
    stretched: Collection[Tensor],
    record: Record,
) -> Function:
    """`stretched` inputs broadcast their dimensions of size 1."""
    buffers = {arg: _whole_buffer(arg, arg.op.source) for arg in args if isinstance(arg, Tensor)}
    _check_inputs(schedule, buffers, states_of(schedule))
    params = tuple(buffers[arg] if isinstance(arg, Tensor) else arg for arg in args)
    outputs = [b for tensor, b in buffers.items() if not isinstance(tensor.op, PlaceholderOp)]
    facts = facts_of_arguments(params)
    body = _body(schedule, buffers, stretched, facts, record)
    body = record.after("simplifying", simplify_statement(body, facts))
    for state in states_of(schedule).values():
        if state not in buffers and record.layout is not None:
            buffer = record.layout.storage.buffers[state]
            buffer.kept_rows = rows_to_keep(body, buffer, facts)
    return Function(name, params, frozenset(outputs), body, _imports(schedule))


def _body(
    schedule: Schedule,
    buffers: dict[Tensor, Buffer],
    stretched: Collection[Tensor],
    facts: Facts,
    record: Record,
) -> Stmt:
    own = {t: _whole_buffer(t, t.op.source) for t in _kept_whole(schedule) if t not in buffers}
    for buffer in own.values():
        buffer.shape = tuple(at_least_empty(size, facts).expr() for size in buffer.shape)
    buffers, states = buffers | own, states_of(schedule)

    program = program_of(schedule, buffers, stretched)
    whole = {*schedule.outputs, *(tensor.op for tensor in buffers)}
    whole |= {t.op for e in program.stages if e.plan.reads_whole for t in e.op.input_tensors}
    whole |= {op.origin.op for op in whole if isinstance(op, ComputeOp) and op.origin}
    # A padded cache has no guards, so what it reads must be there for all of its tensor.
    padded = {op for e in program.stages if e.plan.whole_dimensions for op in e.declared.outputs}
    whole |= {e.declared for e in program.stages if not padded.isdisjoint(e.op.input_tensors)}
    rows = {e.declared: rows_of(e.home, e.op, facts) for e in program.stages if e.home is not None}
    declared = list(dict.fromkeys([*producers_first(schedule.outputs), *rows]))
    required = RequiredRegions(declared, whole, rows, facts)
    regions = Regions(program, required.boxes, facts)
    given = {program.delivered.get(tensor, tensor): buffer for tensor, buffer in buffers.items()}
    given |= {state: buffers[result] for state, result in states.items()}
    storage = Storage(regions.nests.values(), given, facts)
    record.layout = Layout(program, required, regions, storage, buffers)
    body = Emitter(regions, storage, buffers, facts).program(list(own.values()))
    record.after("writing out the stages", body)
    # This must come before simplifying, which assumes guards that some producers are moved out of.
    body = hoist_cooperative_fetches(body, facts, storage.common_axes, storage.deliveries)
    record.after("shaping the kernels", body)
    fallbacks = [
        If(
            negation(conjunction(at_least_zero(form, facts) for form in stage.read_when)),
            fallback,
            reason=Reason(
                f"its readers are empty, but the caller must still get {stage.name}", stage
            ),
        )
        for stage in program.stages
        if stage.read_when
        for fallback in [_fallback(stage.declared, buffers, stretched, facts, binds_threads(body))]
    ]
    return record.after("adding fallback kernels", block([body, *fallbacks])) if fallbacks else body


def _fallback(
    op: Operation,
    buffers: dict[Tensor, Buffer],
    stretched: Collection[Tensor],
    facts: Facts,
    on_gpu: bool,
) -> Stmt:
    """Kernels that compute the argument `op` from the inputs, for when its readers are empty."""
    schedule = Schedule([op])
    for stage in schedule.stages if on_gpu else ():
        if isinstance(stage.op, ComputeOp):
            bind_thread_per_element(stage)
    given = {t: b for t, b in buffers.items() if t.op is op or isinstance(t.op, PlaceholderOp)}
    return _body(schedule, given, stretched, facts, Record())


def lower_function(function: PrimFunc, name: str, record: Record) -> Function:
    real = {e: _whole_buffer(e, e.source) for e in function.params if not isinstance(e, Var)}
    params = tuple(each if isinstance(each, Var) else real[each] for each in function.params)
    facts = facts_of_arguments(params)
    views: dict[Indexable, BufferView] = {
        old: BufferView.whole(new, True) for old, new in real.items()
    }
    body = lower_handwritten(function.body, views, facts, name, function.source)
    record.after("normalizing the hand-written code", body)
    body = record.after("shaping the kernels", hoist_cooperative_fetches(body, facts, {}, {}))
    body = record.after("simplifying", simplify_statement(body, facts))
    outputs = frozenset(each for each in real.values() if each in written_buffers(body))
    return Function(name, params, outputs, body, sharing_repeats(imports_of(function.body)))
