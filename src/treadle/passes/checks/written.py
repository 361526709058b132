"""Check at run time that an element of a temporary is written before it is read."""

from collections.abc import Sequence

from treadle.errors import Source
from treadle.ir.dtypes import UINT8, UINT64
from treadle.ir.expr import Binary, Expr, Load, Op, Var
from treadle.ir.memory import GLOBAL, THREAD_AXES, Buffer, Scope, Sharing
from treadle.ir.ops import binary, broadcast, cast, const
from treadle.ir.stmt import Barrier, OnDevice, Stmt, Store, block
from treadle.passes.checks.accesses import Access
from treadle.passes.checks.shadows import cleared, cleared_by_a_kernel, number_along, shadow_of

_HINT = "write the element first, and keep each read inside its tensor's shape"
_ODD = 0x9E3779B97F4A7C15


class InitChecker:
    """Shadow memory for one declaration of a buffer. Each store leaves a stamp in it."""

    def __init__(self, buffer: Buffer, kernel: OnDevice | None, loops: Sequence[Var], on_gpu: bool):
        """`loops` are the variables of the kernel's loops around the declaration."""
        self._is_on_host = on_gpu and kernel is None
        # Clearing this needs a barrier, so it is done once, and each iteration has its own stamp.
        self.is_shared = kernel is not None and buffer.scope.sharing is Sharing.BLOCK
        scope = Scope(GLOBAL.name, Sharing.BLOCK) if self.is_shared else buffer.scope
        self.shadow = shadow_of(buffer, "written", UINT64 if self.is_shared else UINT8, scope)
        self._stamp = const(1, self.shadow.dtype)
        for var in loops if self.is_shared else ():
            self._stamp = binary(Op.ADD, self._stamp * const(_ODD, UINT64), cast(var, UINT64))
        self._kernel = kernel

    def clearing(self) -> Stmt:
        if self._kernel is None or not self.is_shared:
            return cleared_by_a_kernel(self.shadow) if self._is_on_host else cleared(self.shadow)
        share = number_along(self._kernel, THREAD_AXES)
        why = "the shadow memory of a checked build is cleared"
        return block([cleared(self.shadow, share), Barrier(why)])

    def _stamps(self, offset: Expr) -> Expr:
        return broadcast(self._stamp, offset.dtype.lanes)

    def mark(self, access: Access) -> Stmt:
        return Store(self.shadow, (access.offset,), self._stamps(access.offset))

    def is_marked(self, access: Access) -> Expr:
        return Binary(Op.EQ, Load(self.shadow, [access.offset]), self._stamps(access.offset))

    def check(self, access: Access, source: Source) -> Stmt:
        fault = f"is read at {source} before anything is stored there"
        return access.check(self.is_marked(access), fault, source, _HINT)
