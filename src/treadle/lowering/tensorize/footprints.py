"""The memory footprint of each pointer that an intrinsic is passed, for the verifier."""

from collections.abc import Mapping, Sequence

from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index, with_indices
from treadle.ir.calls import Footprint
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Binary, Expr, Indexable, Load, Op, Select, Var
from treadle.ir.stmt import For, LoopKind, Stmt
from treadle.ir.walk import statements
from treadle.lowering.tensorize.requirements import Views
from treadle.tensor.axis import IterVar
from treadle.tensor.indexed import axis_binding, root_ranges, variable_binding
from treadle.tensor.intrinsic import TensorIntrin
from treadle.tensor.reduction import Reduce


def footprints_of(
    intrinsic: TensorIntrin, code: Stmt, views: Views, values: Mapping[Var, Expr]
) -> dict[Indexable, tuple[Footprint, Sequence[Expr]]]:
    """For `code`, which is one of the intrinsic's statements."""
    kinds = {each.kind for each in statements(code) if isinstance(each, For)}
    # Nothing tells which part of the pattern each of its own threads takes.
    if kinds & {LoopKind.PARALLEL, LoopKind.BOUND}:
        return {}
    op, ranges = intrinsic.op, root_ranges(intrinsic.op)
    used = {var for expr in (*op.body, *op.shape) for var in expr.variables}
    given = {var: values[var] for var in values if var in used and not var.dtype.is_float}
    free = {var: Var(var.name, value.dtype) for var, value in given.items()}
    known, positions, axes = variable_binding(free), dict[IterVar, Expr](), []
    for axis, span in ranges.items():
        offset, bind = Var(axis.name, INDEX), axis_binding(positions)
        axes.append((offset, known(bind(span.extent))))
        positions[axis] = Binary(Op.ADD, bind(span.min), offset)
    at_point = axis_binding(positions)
    terms = [
        known(at_point(e)) for body in op.body for e in _terms(with_indices(body, used, Facts()))
    ]
    here = [known(at_point(to_index(axis.var))) for axis in op.axis]
    bound = {*free.values(), *(offset for offset, _ in axes)}
    mentioned = {var for expr in (*terms, *(n for _, n in axes)) for var in expr.variables}
    if not all(var.dtype.is_float for var in mentioned - bound):
        return {}
    found: dict[Indexable, tuple[Footprint, Sequence[Expr]]] = {}
    for declared, view in views.items():
        tensor = intrinsic.tensor_of(declared)
        is_output = tensor not in intrinsic.inputs
        footprint = Footprint(
            tensor,
            tuple(free.values()),
            tuple(axes[: len(here)] if is_output else axes),
            (Load(tensor, here),) if is_output else tuple(terms),
            view.matrix,
            reads=not is_output or code is intrinsic.reduce_update,
            writes=is_output,
            takes_a_warp=intrinsic.needs_a_warp,
        )
        # On a GPU, a buffer of vectors gets one more dimension.
        if view.buffer.dtype.lanes == 1:
            found[declared] = footprint, [*(each.expr() for each in view.start), *given.values()]
    return found


def _terms(body: Expr) -> list[Expr]:
    if not isinstance(body, Reduce):
        return [body]
    return [Select(body.condition, term, False) for term in body.source]
