"""Putting a test ahead of each access that was not proved safe."""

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
from treadle.passes.checks.hoist import Hoister, Test
from treadle.passes.checks.plan import Plan, Site
from treadle.passes.checks.races import Claims
from treadle.passes.checks.shadows import cleared, cleared_by_a_kernel, number_along
from treadle.passes.checks.touches import Touch, atomic_element, tile_corners, touches_of
from treadle.passes.checks.written import Marks
from treadle.passes.effects import with_effects_first
from treadle.proof.results import Result


def insert_checks(function: Function, plan: Plan, on_gpu: bool, hoists: bool) -> Function:
    """On a GPU the checks inside kernels still need a way to report, which `device.py` gives."""

    def inserted(skipped: Collection[Site]) -> tuple[Stmt, Collection[Site]]:
        inserter = _Inserter(plan, on_gpu, skipped)
        body = inserter.visit(function.body)
        if not hoists:
            return body, skipped
        hoister = Hoister(replace(function, body=body), inserter.tests, on_gpu)
        return hoister.body, hoister.sites_in_kernels()

    body, left = inserted(plan.bounds.keys() if on_gpu else ())
    if on_gpu and len(left) < len(plan.bounds):
        # What the host tests before the launch needs no guard in the kernel.
        body = inserted(left)[0]
    return replace(function, body=body)


def with_plain_indices(function: Function, unknown: Sequence[Result]) -> Function:
    """A test computes an index a second time, so a call with effects must first be given a name."""
    at_risk = {each.accesses[0].stmt for each in unknown if each.accesses}
    lifted = {old: new for old in at_risk if (new := _with_named_calls(old)) is not old}

    def visit(stmt: Stmt) -> Stmt:
        done = map_bodies(stmt, visit)
        return _with_named_calls(done) if stmt in lifted else done

    return replace(function, body=visit(function.body)) if lifted else function


def _with_named_calls(stmt: Stmt) -> Stmt:
    if not isinstance(stmt, While):
        return with_effects_first(stmt)
    repeated = calls(e for each in touches_of(stmt) for e in (each.element, each.condition))
    if (call := next((each for each in repeated if not each.is_pure), None)) is None:
        return stmt
    # The condition's calls are made again in each iteration, so a flag holds its value.
    flag = Buffer("goes_on", (), BOOL, call.source, LOCAL)
    first, again = (with_effects_first(Store(flag, (), stmt.condition)) for _ in range(2))
    return block([first, While(Load(flag, ()), block([stmt.body, again]))], [flag])


def _only_if(condition: Expr, stmts: Sequence[Stmt]) -> list[Stmt]:
    return [If(condition, block(stmts))] if stmts and condition is not TRUE else list(stmts)


class _Inserter:
    """A GPU thread goes on after a failed test, so it must skip the accesses of `skipped`."""

    def __init__(self, plan: Plan, on_gpu: bool, skipped: Collection[Site]) -> None:
        self._plan, self._on_gpu, self._skipped = plan, on_gpu, skipped
        self.tests: dict[Stmt, Test] = {}
        self._marks: dict[Buffer, Marks] = {}
        self._claims: dict[Buffer, Claims] = {}
        self._kernel: OnDevice | None = None
        self._steps: list[Var] = []
        self._shared_marks: list[Marks] = []

    def visit(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, Block):
            return self._block(stmt)
        tests, safe = self._tested(stmt)
        if isinstance(stmt, For | OnDevice):
            return block([*tests, self._loop(stmt, safe)])
        safe = map_bodies(safe, self.visit) if not isinstance(stmt, Store | Evaluate) else safe
        if isinstance(safe, While):
            safe = replace(safe, body=block([safe.body, *self._tested(stmt)[0]]))
        return block([*tests, safe])

    def _block(self, stmt: Block) -> Stmt:
        watched = [each for each in stmt.buffers if each in self._plan.marked]
        marks = [Marks(each, self._kernel, self._steps, self._on_gpu) for each in watched]
        self._marks |= zip(watched, marks, strict=True)
        self._shared_marks += [each for each in marks if each.is_shared]
        own = [each for each in marks if not each.is_shared]
        stmts = [*(each.clearing() for each in own), *[self.visit(each) for each in stmt.stmts]]
        return block(stmts, [*stmt.buffers, *(each.shadow for each in own)])

    def _loop(self, loop: For | OnDevice, safe: Stmt) -> Stmt:
        outer = self._claims, self._kernel, self._steps
        claims = {b: self._new_claims(loop, b) for b in self._plan.contested.get(loop, ())}
        self._claims = self._claims | claims
        if isinstance(loop, OnDevice):
            self._kernel, self._steps, self._shared_marks = loop, [], []
        else:
            self._steps = [*self._steps, loop.var]
        body = self.visit(loop.body)
        self._claims, self._kernel, self._steps = outer
        if isinstance(loop, OnDevice):
            shared = self._shared_marks
            body = block([*(e.clearing() for e in shared), body], [e.shadow for e in shared])
        stmt = map_bodies(safe, lambda _: body)
        if isinstance(stmt, For) and stmt.kind is LoopKind.VECTORIZED and not self._on_gpu:
            has_atomics = any(each.has_calls for each in all_expressions(body))
            stmt = replace(stmt, kind=LoopKind.SERIAL) if has_atomics else stmt
        shadows = [shadow for each in claims.values() for shadow in each.shadows.values()]
        return block(
            [*map(cleared_by_a_kernel if self._on_gpu else cleared, shadows), stmt], shadows
        )

    def _new_claims(self, loop: For | OnDevice, buffer: Buffer) -> Claims:
        uses = self._plan.contested[loop][buffer]
        if isinstance(loop, For):
            return Claims(buffer, uses, loop.var, f"steps of {loop.var.name}")
        axes = BLOCK_AXES if loop in self._plan.with_barriers else (*THREAD_AXES, *BLOCK_AXES)
        return Claims(buffer, uses, number_along(loop, axes)[0].expr(), f"threads of {loop.stage}")

    def _tested(self, stmt: Stmt) -> tuple[list[Stmt], Stmt]:
        """The tests of a statement's own accesses, and the statement to run after them."""
        if stmt not in self._plan.statements and not (self._marks or self._claims):
            return [], stmt
        safe, tests = self._protection(stmt), list[Stmt]()
        guard: Expr = TRUE
        for given in touches_of(stmt):
            source = stmt.buffer.source if isinstance(stmt, Store) else given.buffer.source
            element = Load(given.buffer, [safe(index) for index in given.element.indices])
            value = None if given.value is None else safe(given.value)
            touch = Touch(element, safe(given.condition), given.reads, given.writes, value)
            site, own, rest = (stmt, given.element), list[Stmt](), list[Stmt]()
            if site in self._plan.bounds:
                own += self._bounds_test(site, touch, source)
            if (marks := self._marks.get(touch.buffer)) is not None:
                if touch.reads and site in self._plan.reads:
                    rest.append(marks.test(touch, source))
                elif not touch.reads:
                    rest.append(marks.mark(touch))
            if (claims := self._claims.get(touch.buffer)) is not None:
                rest.append(claims.test(touch, source))
            guard = self._guard(site, touch)
            tests += _only_if(touch.condition, own + _only_if(guard, rest))
        result, guard = map_expressions(stmt, safe), guard if isinstance(stmt, Store) else TRUE
        if isinstance(stmt, Evaluate) and (tile := tile_corners(stmt.value)) is not None:
            site = stmt, tile[0]
            for corner in tile[1] if site in self._plan.bounds else ():
                touch = replace(corner, element=Load(corner.buffer, [safe(corner.offset)]))
                tests += self._bounds_test(site, touch, corner.buffer.source)
                guard = binary(Op.AND, guard, self._guard(site, touch))
        return tests, block(_only_if(guard, [result]))

    def _bounds_test(self, site: Site, touch: Touch, source: Source) -> list[Stmt]:
        dimensions = self._plan.bounds[site]
        check = touch.bounds_check(dimensions, source)
        if check.condition is TRUE:
            return []
        self.tests[check] = Test.of(site, check, touch.limits(dimensions))
        return [check]

    def _guard(self, site: Site, touch: Touch) -> Expr:
        return touch.inside(self._plan.bounds[site]) if site in self._skipped else TRUE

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
            touch = Touch(moved(element), TRUE, True, False)
            inside = self._guard((stmt, element), touch)
            if site in plan.reads:
                inside = binary(Op.AND, inside, self._marks[touch.buffer].is_marked(touch))
            made = node.with_operands([safe(each) for each in node.operands])
            return Select(inside, made, const(0, node.dtype))

        def moved(element: Load) -> Load:
            return Load(element.source, [safe(index) for index in element.indices])

        def safe(expr: Expr) -> Expr:
            return rewrite(expr, before=protected, memo=memo) if self._on_gpu else expr

        return safe
