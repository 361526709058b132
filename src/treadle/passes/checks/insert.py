"""Insert a run-time check ahead of each access that was not proved safe."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from treadle.errors import Source
from treadle.ir.calls import Pointer
from treadle.ir.dtypes import BOOL
from treadle.ir.expr import TRUE, Expr, Load, Op, Select, Var
from treadle.ir.memory import BLOCK_AXES, LOCAL, THREAD_AXES, Buffer
from treadle.ir.ops import binary, const
from treadle.ir.stmt import (
    Block,
    Evaluate,
    For,
    Function,
    If,
    LoopKind,
    OnDevice,
    Stmt,
    Store,
    While,
    block,
)
from treadle.ir.walk import all_expressions, calls, map_bodies, map_expressions, rewrite
from treadle.passes.checks.accesses import Access, accesses_in_order, atomic_element, tile_corners
from treadle.passes.checks.hoist import BoundsCheck, Hoister
from treadle.passes.checks.plan import Plan, Site
from treadle.passes.checks.races import RaceChecker
from treadle.passes.checks.shadows import cleared, cleared_by_a_kernel, number_along
from treadle.passes.checks.written import InitChecker
from treadle.passes.effects import with_effects_first
from treadle.proof.results import Result


def insert_checks(function: Function, plan: Plan, on_gpu: bool, hoists: bool) -> Function:
    """On a GPU the checks inside kernels still need a way to report, which `device.py` gives."""

    def inserted(skipped: Collection[Site]) -> tuple[Stmt, Collection[Site]]:
        inserter = _Inserter(plan, on_gpu, skipped)
        body = inserter.visit(function.body)
        if not hoists:
            return body, skipped
        hoister = Hoister(replace(function, body=body), inserter.checks, on_gpu)
        return hoister.body, hoister.sites_in_kernels()

    body, left = inserted(plan.bounds.keys() if on_gpu else ())
    if on_gpu and len(left) < len(plan.bounds):
        # What the host checks before the launch needs no guard in the kernel.
        body = inserted(left)[0]
    return replace(function, body=body)


def with_plain_indices(function: Function, unknown: Sequence[Result]) -> Function:
    """A check computes an index a second time, so first bind calls with effects to variables."""
    at_risk = {each.accesses[0].stmt for each in unknown if each.accesses}
    lifted = {old: new for old in at_risk if (new := _with_named_calls(old)) is not old}

    def visit(stmt: Stmt) -> Stmt:
        done = map_bodies(stmt, visit)
        return _with_named_calls(done) if stmt in lifted else done

    return replace(function, body=visit(function.body)) if lifted else function


def _with_named_calls(stmt: Stmt) -> Stmt:
    if not isinstance(stmt, While):
        return with_effects_first(stmt)
    repeated = calls(e for each in accesses_in_order(stmt) for e in (each.element, each.condition))
    if (call := next((each for each in repeated if not each.is_pure), None)) is None:
        return stmt
    # The condition's calls are made again in each iteration, so a flag holds its value.
    flag = Buffer("goes_on", (), BOOL, call.source, LOCAL)
    first, again = (with_effects_first(Store(flag, (), stmt.condition)) for _ in range(2))
    return block([first, While(Load(flag, ()), block([stmt.body, again]))], [flag])


def _only_if(condition: Expr, stmts: Sequence[Stmt]) -> list[Stmt]:
    return [If(condition, block(stmts))] if stmts and condition is not TRUE else list(stmts)


class _Inserter:
    """A GPU thread goes on after a failed check, so it must skip the accesses in `skipped`."""

    def __init__(self, plan: Plan, on_gpu: bool, skipped: Collection[Site]) -> None:
        self._plan, self._on_gpu, self._skipped = plan, on_gpu, skipped
        self.checks: dict[Stmt, BoundsCheck] = {}
        self._marks: dict[Buffer, InitChecker] = {}
        self._races: dict[Buffer, RaceChecker] = {}
        self._kernel: OnDevice | None = None
        self._loop_vars: list[Var] = []
        self._shared_marks: list[InitChecker] = []

    def visit(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, Block):
            return self._block(stmt)
        checks, safe = self._checked(stmt)
        if isinstance(stmt, For | OnDevice):
            return block([*checks, self._loop(stmt, safe)])
        safe = map_bodies(safe, self.visit) if not isinstance(stmt, Store | Evaluate) else safe
        if isinstance(safe, While):
            safe = replace(safe, body=block([safe.body, *self._checked(stmt)[0]]))
        return block([*checks, safe])

    def _block(self, stmt: Block) -> Stmt:
        watched = [each for each in stmt.buffers if each in self._plan.marked]
        marks = [InitChecker(each, self._kernel, self._loop_vars, self._on_gpu) for each in watched]
        self._marks |= zip(watched, marks, strict=True)
        self._shared_marks += [each for each in marks if each.is_shared]
        own = [each for each in marks if not each.is_shared]
        stmts = [*(each.clearing() for each in own), *[self.visit(each) for each in stmt.stmts]]
        return block(stmts, [*stmt.buffers, *(each.shadow for each in own)])

    def _loop(self, loop: For | OnDevice, safe: Stmt) -> Stmt:
        outer = self._races, self._kernel, self._loop_vars
        races = {b: self._race_checker(loop, b) for b in self._plan.racy.get(loop, ())}
        self._races = self._races | races
        if isinstance(loop, OnDevice):
            self._kernel, self._loop_vars, self._shared_marks = loop, [], []
        else:
            self._loop_vars = [*self._loop_vars, loop.var]
        body = self.visit(loop.body)
        self._races, self._kernel, self._loop_vars = outer
        if isinstance(loop, OnDevice):
            shared = self._shared_marks
            body = block([*(e.clearing() for e in shared), body], [e.shadow for e in shared])
        stmt = map_bodies(safe, lambda _: body)
        if isinstance(stmt, For) and stmt.kind is LoopKind.VECTORIZED and not self._on_gpu:
            has_atomics = any(each.has_calls for each in all_expressions(body))
            stmt = replace(stmt, kind=LoopKind.SERIAL) if has_atomics else stmt
        shadows = [shadow for each in races.values() for shadow in each.shadows.values()]
        return block(
            [*map(cleared_by_a_kernel if self._on_gpu else cleared, shadows), stmt], shadows
        )

    def _race_checker(self, loop: For | OnDevice, buffer: Buffer) -> RaceChecker:
        uses = self._plan.racy[loop][buffer]
        if isinstance(loop, For):
            return RaceChecker(buffer, uses, loop.var, f"iterations of {loop.var.name}")
        axes = BLOCK_AXES if loop in self._plan.with_barriers else (*THREAD_AXES, *BLOCK_AXES)
        thread = number_along(loop, axes)[0].expr()
        return RaceChecker(buffer, uses, thread, f"threads of {loop.stage}")

    def _checked(self, stmt: Stmt) -> tuple[list[Stmt], Stmt]:
        """The checks of a statement's own accesses, and the statement to run after them."""
        if stmt not in self._plan.statements and not (self._marks or self._races):
            return [], stmt
        safe, checks = self._protection(stmt), list[Stmt]()
        guard: Expr = TRUE
        for given in accesses_in_order(stmt):
            source = stmt.buffer.source if isinstance(stmt, Store) else given.buffer.source
            element = Load(given.buffer, [safe(index) for index in given.element.indices])
            value = None if given.value is None else safe(given.value)
            access = Access(element, safe(given.condition), given.reads, given.writes, value)
            site, own, rest = (stmt, given.element), list[Stmt](), list[Stmt]()
            if site in self._plan.bounds:
                own += self._bounds_check(site, access, source)
            if (marks := self._marks.get(access.buffer)) is not None:
                if access.reads and site in self._plan.reads:
                    rest.append(marks.check(access, source))
                elif not access.reads:
                    rest.append(marks.mark(access))
            if (races := self._races.get(access.buffer)) is not None:
                rest.append(races.check(access, source))
            guard = self._guard(site, access)
            checks += _only_if(access.condition, own + _only_if(guard, rest))
        result, guard = map_expressions(stmt, safe), guard if isinstance(stmt, Store) else TRUE
        if isinstance(stmt, Evaluate) and (tile := tile_corners(stmt.value)) is not None:
            site = stmt, tile[0]
            for corner in tile[1] if site in self._plan.bounds else ():
                access = replace(corner, element=Load(corner.buffer, [safe(corner.offset)]))
                checks += self._bounds_check(site, access, corner.buffer.source)
                guard = binary(Op.AND, guard, self._guard(site, access))
        return checks, block(_only_if(guard, [result]))

    def _bounds_check(self, site: Site, access: Access, source: Source) -> list[Stmt]:
        dimensions = self._plan.bounds[site]
        check = access.bounds_check(dimensions, source)
        if check.condition is TRUE:
            return []
        self.checks[check] = BoundsCheck.of(site, check, access.limits(dimensions))
        return [check]

    def _guard(self, site: Site, access: Access) -> Expr:
        return access.inside(self._plan.bounds[site]) if site in self._skipped else TRUE

    def _protection(self, stmt: Stmt) -> Callable[[Expr], Expr]:
        """A function that gives zero for each load that a GPU thread must skip."""
        plan, memo = self._plan, dict[int, Expr]()

        def protected(node: Expr) -> Expr | None:
            if isinstance(node, Pointer):
                return node.with_operands([moved(node.element), *node.operands[1:]])
            element = node if isinstance(node, Load) else atomic_element(node)
            site = stmt, element
            if element is None or (site not in self._skipped and site not in plan.reads):
                return None if node.has_loads else node
            access = Access(moved(element), TRUE, True, False)
            inside = self._guard((stmt, element), access)
            if site in plan.reads:
                inside = binary(Op.AND, inside, self._marks[access.buffer].is_marked(access))
            made = node.with_operands([safe(each) for each in node.operands])
            return Select(inside, made, const(0, node.dtype))

        def moved(element: Load) -> Load:
            return Load(element.source, [safe(index) for index in element.indices])

        def safe(expr: Expr) -> Expr:
            return rewrite(expr, before=protected, memo=memo) if self._on_gpu else expr

        return safe
