"""Gives intrinsics the `data_alignment` that they declare.

The host tests the addresses of a kernel's parameters, and the kernel aligns what it declares.
"""

from dataclasses import replace

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import ceil_divide, linear
from treadle.ir.dtypes import INDEX, INT32
from treadle.ir.expr import ONE, ZERO, Address, Binary, Cast, Expr, IntImm, Op, Var
from treadle.ir.kernel import MOST_ALIGNMENT, Fragments
from treadle.ir.memory import Buffer, Thread
from treadle.ir.stmt import For, Let, OnDevice, Stmt
from treadle.ir.walk import (
    all_expressions,
    declared_buffers,
    map_all_expressions,
    pointers,
    post_order,
    replace_buffers,
    rewrite,
    statements,
)


def _tested(node: Expr) -> tuple[Buffer, int] | None:
    """The buffer and the alignment, if `node` is how far an address is from being aligned."""
    match node:
        case Binary(Op.FLOORMOD, Address(Buffer() as buffer), IntImm(value=alignment)):
            return buffer, alignment
    return None


def settle_alignments(kernel: OnDevice) -> Stmt:
    """`kernel` with no test of an address, inside the host code that makes those that remain."""
    nodes = post_order(all_expressions(kernel.body))
    tests = [(node, *found) for node in nodes if (found := _tested(node))]
    if not tests:
        return kernel
    declared = set(declared_buffers(kernel.body))
    loops = (each for each in statements(kernel.body) if isinstance(each, For))
    has_virtual_threads = any(each.thread is Thread.VIRTUAL for each in loops)

    def can_align(buffer: Buffer, alignment: int) -> bool:
        count = buffer.element_count
        # Copies of it lie end to end.
        has_copies = buffer.double_buffered or has_virtual_threads
        is_whole = isinstance(count, IntImm) and count.value * buffer.dtype.bytes % alignment == 0
        return alignment <= MOST_ALIGNMENT and (is_whole or not has_copies)

    values: dict[int, Expr] = {}
    lets = []
    for node, buffer, alignment in tests:
        if buffer in declared:
            values[node.serial] = ZERO if can_align(buffer, alignment) else ONE
        else:
            lets.append((var := Var(f"{buffer.name}.misalignment", INT32, kernel.source), node))
            values[node.serial] = Cast(INDEX, var)
    body = map_all_expressions(kernel.body, lambda e: rewrite(e, lambda n: values.get(n.serial, n)))
    # The scratch buffers of a padded tail are passed with no test.
    passed = {each.element.source for each in pointers(all_expressions(body))}
    most = min(max(alignment for *_, alignment in tests), MOST_ALIGNMENT)
    aligned = {
        each: replace(each, base_alignment=most)
        for each in declared & {*passed, *(buffer for _, buffer, _ in tests)}
        if not isinstance(each, Fragments)
    }
    stmt: Stmt = replace(kernel, body=replace_buffers(body, aligned))
    for var, value in lets:
        stmt = Let(var, Cast(INT32, value), stmt)
    return stmt


def pad_aligned_buffers(body: Stmt, facts: Facts) -> Stmt:
    """Round up these flat buffers, so that each thread's slice of a spilled one is aligned too."""
    padded = {}
    for buffer in declared_buffers(body):
        if (unit := buffer.base_alignment // buffer.dtype.bytes) > 1:
            count = ceil_divide(linear(buffer.element_count, facts), Linear.of(unit), facts) * unit
            padded[buffer] = replace(buffer, shape=(count.expr(),), strides=None)
    return replace_buffers(body, padded)
