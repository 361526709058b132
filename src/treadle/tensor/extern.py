"""`te.extern`: operations whose code is written by hand."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle.errors import ExpressionError
from treadle.ir.dtypes import as_dtype
from treadle.ir.equality import declaring_formula
from treadle.ir.printer import format_shape
from treadle.ir.stmt import Stmt
from treadle.tensor.arguments import as_list
from treadle.tensor.buffers import DeclaredBuffer, decl_buffer
from treadle.tensor.declare import as_shape
from treadle.tensor.operation import Operation, Tensor
from treadle.tensor.sizes import is_same_size
from treadle.tensor.statements import as_statement
from treadle.tensor.tags import resolved_tag


class ExternOp(Operation):
    """A statement that reads whole tensors and writes whole tensors."""

    def __init__(
        self,
        name: str,
        inputs: Sequence[Tensor],
        buffers: tuple[Sequence[DeclaredBuffer], Sequence[DeclaredBuffer]],
        body: Stmt,
        tag: str,
        attrs: Mapping[str, Any] | None,
    ) -> None:
        self.inputs, self.body = list(inputs), body
        self.input_placeholders, self.output_placeholders = map(list, buffers)
        outputs = self.output_placeholders
        super().__init__(name, outputs[0].shape, [each.dtype for each in outputs], tag, attrs)
        for tensor, buffer in zip(self.outputs, outputs, strict=True):
            tensor.shape = buffer.shape

    @property
    def input_tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(self.inputs))


def check_fits(buffer: object, name: str, shape: Sequence[Any], dtype: str) -> DeclaredBuffer:
    """Return `buffer`, after checking that it has this shape and dtype."""
    if not isinstance(buffer, DeclaredBuffer):
        raise ExpressionError(
            f"the buffer for {name} must come from tir.decl_buffer, not {buffer!r}"
        )
    same_rank = len(buffer.shape) == len(shape)
    if buffer.dtype != dtype or not same_rank or not all(map(is_same_size, buffer.shape, shape)):
        raise ExpressionError(
            f"{name} is {dtype} of shape {format_shape(shape)}, but its buffer {buffer.name} "
            f"({buffer.source}) is {buffer.dtype} of shape {format_shape(buffer.shape)}",
            hint=f"declare it with tir.decl_buffer({name}.shape, {name}.dtype, ...)",
        )
    return buffer


def _buffers(given: Any, wanted: list[tuple[str, Any, Any]], what: str) -> list[DeclaredBuffer]:
    if given is None:
        return [decl_buffer(shape, dtype, name) for name, shape, dtype in wanted]
    if len(as_list(given)) != len(wanted):
        raise ExpressionError(f"{what} needs {len(wanted)} buffers, not {len(as_list(given))}")
    return [check_fits(buffer, *each) for buffer, each in zip(as_list(given), wanted, strict=True)]


def extern(
    shape: Any,
    inputs: Sequence[Tensor],
    fcompute: Callable[[list[DeclaredBuffer], list[DeclaredBuffer]], Any],
    name: str = "extern",
    dtype: object = None,
    in_buffers: Any = None,
    out_buffers: Any = None,
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """Declare a tensor that the statement `fcompute(ins, outs)` writes; a list for many shapes."""
    inputs = as_list(inputs)
    for each in inputs:
        if not isinstance(each, Tensor):
            raise ExpressionError(f"the inputs of {name} must be tensors, not {each!r}")
    has_several = isinstance(shape, tuple | list) and any(
        isinstance(s, tuple | list) for s in shape
    )
    shapes = [as_shape(each, name) for each in (shape if has_several else [shape])]
    if dtype is None and out_buffers is not None:
        dtype = [getattr(each, "dtype", "float32") for each in as_list(out_buffers)]
    if dtype is None:
        if len(found := {each.dtype for each in inputs}) != 1:
            raise ExpressionError(
                f"the dtype of {name} cannot be told from its inputs", hint='pass dtype="float32"'
            )
        (dtype,) = found
    dtypes = [as_dtype(each) for each in as_list(dtype)]
    dtypes *= len(shapes) if len(dtypes) == 1 else 1
    if len(dtypes) != len(shapes):
        raise ExpressionError(f"{name} has {len(shapes)} shapes, but {len(dtypes)} dtypes")
    names = [name] if len(shapes) == 1 else [f"{name}.v{at}" for at in range(len(shapes))]
    ins = _buffers(
        in_buffers, [(t.name, t.shape, t.dtype) for t in inputs], f"in_buffers of {name}"
    )
    made = list(zip(names, shapes, dtypes, strict=True))
    outs = _buffers(out_buffers, made, f"out_buffers of {name}")
    if not set(outs).isdisjoint(ins) or len(set(outs)) < len(outs):
        raise ExpressionError(
            f"an output of {name} has the same buffer as another of its tensors",
            hint="give each output a buffer of its own, and copy into it what it starts from",
        )
    with declaring_formula():
        written = fcompute(list(ins), list(outs))
    body = as_statement(written, f"what the function of {name} returns")
    op = ExternOp(name, inputs, (ins, outs), body, resolved_tag(tag), attrs)
    return op.output(0) if op.num_outputs == 1 else list(op.outputs)
