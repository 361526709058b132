"""Prints one GPU kernel: its parameters, thread indices, shared memory and body."""

import math

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.codegen.c.casts import Casts
from treadle.codegen.c.expressions import Symbols
from treadle.codegen.c.names import Names, identifier
from treadle.codegen.c.ranges import Ranges
from treadle.codegen.c.statements import Statements, bounded
from treadle.codegen.c.syntax import Code, infix
from treadle.ir.dtypes import BOOL, INDEX, INT32, INT64, as_dtype
from treadle.ir.expr import IntImm, Shuffle
from treadle.ir.kernel import WARP_SIZE, DeviceKernel
from treadle.ir.memory import BLOCK_AXES, THREAD_AXES, Thread
from treadle.ir.stmt import Barrier, For, Let, Stmt
from treadle.ir.walk import all_expressions, calls, statements

_WIDEST_LINE = 100


def has_barrier(root: Stmt) -> bool:
    return any(isinstance(stmt, Barrier) for stmt in statements(root))


class KernelPrinter:
    """`text` is the function, with the user's names still marked. See `names.py`."""

    def __init__(self, kernel: DeviceKernel, symbol: str, casts: Casts) -> None:
        self._kernel, self._casts, self._dialect = kernel, casts, casts.gpu
        self._names = Names(casts.dialect.keywords)
        self._symbols = Symbols(self._names)
        self._body = Statements(casts, self._symbols, kernel.body)
        constants = [size.value for size in kernel.block if isinstance(size, IntImm)]
        # A block with no threads is never launched, but must compile.
        self._block = [max(size, 1) for size in constants] if len(constants) == 3 else None

        parameters = self._parameters()
        ranges = Ranges(self._launch_facts())
        self._declare_indices()
        self._declare_shared(ranges)
        self._declare_warp_mask()
        self._print_body(ranges)

        has_loops = any(isinstance(each, For) for each in statements(self._kernel.body))
        head = self._dialect.kernel_head(self._block, self._most_threads(ranges), has_loops)
        head = f"{head} {symbol}("
        joined = ", ".join(parameters)
        if len(head + joined) > _WIDEST_LINE:
            joined = ",".join(f"\n    {each}" for each in parameters)
        comment = f"// Computes {identifier(kernel.stage)}."
        self.text = "\n".join([comment, f"{head}{joined}) {{", *self._body.lines, "}"])

    def _print_body(self, ranges: Ranges) -> None:
        self._body.emit(self._kernel.body, ranges)

    def _parameters(self) -> list[str]:
        kernel, casts, dialect = self._kernel, self._casts, self._dialect
        # An impure call may be a memory fence, or contain one.
        has_effects = any(not each.is_pure for each in calls(all_expressions(kernel.body)))
        may_fence = has_effects or has_barrier(kernel.body)
        parameters = []
        for buffer in kernel.buffers:
            name = self._symbols.buffers[buffer] = self._names.declare(buffer.name)
            is_written = buffer in kernel.written
            pointer = f"{'const ' * (not is_written)}{casts.stored_type(buffer.dtype)}*"
            # A compiler may move the accesses of a restricted pointer across a barrier.
            restrict = "" if is_written and may_fence else f" {dialect.restrict}"
            parameters.append(f"{dialect.global_pointer}{pointer}{restrict} {name}")
        for var in kernel.scalars:
            name, dtype = self._names.declare(var.name), INT64 if var.dtype is INDEX else var.dtype
            self._symbols.variables[var] = Code(name, dtype)
            spelling = dialect.bool_parameter if dtype is BOOL else casts.type(dtype)
            parameters.append(f"{spelling} {name}")
        if kernel.dynamic_offsets is not None and dialect.shared_memory_parameter:
            parameters.append(dialect.shared_memory_parameter)
        return parameters

    def _launch_facts(self) -> Facts:
        """No buffer has a negative size, and each index lies within the launch."""
        kernel = self._kernel
        sizes = {size.serial: size for buffer in kernel.buffers for size in buffer.shape}
        facts = Facts().given(map(Linear.of, sizes.values()))
        extents = zip((*BLOCK_AXES, *THREAD_AXES), (*kernel.grid, *kernel.block), strict=True)
        for thread, extent in extents:
            if (var := kernel.indices.get(thread)) is not None:
                facts = facts.within(var, extent)
                facts = bounded(facts, var, 0, self._dialect.largest_extent(thread) - 1)
        return facts

    def _most_threads(self, ranges: Ranges) -> int:
        most = math.prod(max(ranges.of(size)[1], 1) for size in self._kernel.block)
        return min(most, self._dialect.largest_extent(Thread.THREAD_X))

    def _declare_indices(self) -> None:
        used = {var for expr in all_expressions(self._kernel.body) for var in expr.variables}
        for thread in (*BLOCK_AXES, *THREAD_AXES):
            if (var := self._kernel.indices.get(thread)) is not None and var in used:
                name = self._names.declare(var.name)
                self._symbols.variables[var] = Code(name, INT32)
                self._body.line(f"const int {name} = {self._dialect.thread_index(thread)};")

    def _declare_shared(self, ranges: Ranges) -> None:
        kernel, dialect = self._kernel, self._dialect
        if kernel.dynamic_offsets is None:
            aligned = dialect.aligned.format(kernel.shared_alignment)
            for buffer in kernel.shared:
                # Alignment lets the compiler merge neighbouring reads, too.
                self._body.declare_array(buffer, dialect.shared_array + aligned)
            return
        if kernel.shared and dialect.shared_memory_declaration:
            self._body.line(dialect.shared_memory_declaration)
        for buffer, offset in zip(kernel.shared, kernel.dynamic_offsets, strict=True):
            (skipped,) = self._body.values(ranges, offset)
            start = infix("+", Code(dialect.shared_memory_bytes, INT64), skipped, INT64)
            name = self._symbols.buffers[buffer] = self._names.declare(buffer.name)
            pointer = f"{dialect.shared_pointer}{self._casts.stored_type(buffer.dtype)}*"
            self._body.line(f"{pointer} const {name} = ({pointer})({start.text});")

    def _declare_warp_mask(self) -> None:
        """A shuffle must name exactly the lanes that exist, and the last warp may lack some."""
        lets = (stmt for stmt in statements(self._kernel.body) if isinstance(stmt, Let))
        if not any(isinstance(let.value, Shuffle) for let in lets):
            return
        unsigned = as_dtype("uint32")
        threads = None if self._block is None else math.prod(self._block)
        if threads is not None and (threads < WARP_SIZE or threads % WARP_SIZE == 0):
            mask = hex((1 << min(threads, WARP_SIZE)) - 1)
        else:
            mask = self._names.declare("warp_mask")
            helper = self._casts.helpers.use("lanes_of_warp", unsigned, "lanes_of_warp")
            self._body.line(f"const unsigned {mask} = {helper}();")
        self._symbols.warp_mask = Code(mask, unsigned)
