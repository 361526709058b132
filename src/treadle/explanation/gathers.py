"""Find CPU vector code that still runs lane by lane: gathers, scatters and calls to C."""

from collections.abc import Iterator

from treadle.codegen.llvm.arithmetic import is_in_the_c_library
from treadle.codegen.llvm.expressions import nearby_lanes
from treadle.codegen.llvm.vector_math import FUNCTIONS
from treadle.explanation.reports import Loss
from treadle.explanation.study import Study
from treadle.explanation.words import amount
from treadle.ir.expr import Call, IntImm, Ramp
from treadle.ir.stmt import If
from treadle.ir.walk import expressions, loads, post_order
from treadle.passes.transposes import COLUMN
from treadle.passes.traversal import accesses_of


def gathers(study: Study) -> Iterator[Loss]:
    words, sites = study.words, () if study.on_gpu else study.final_sites
    # An operand that is transposed in registers is still gathered along its edge.
    reported = {
        (site.owner, words.name(row.source), False)
        for site in sites
        for node in post_order(expressions(site.stmt))
        if isinstance(node, Call) and node.name == COLUMN
        for row in loads(node.operands[:1])
    }
    for site in sites:
        stmt, guards = site.stmt, (each.stmt for each in site.path()[:-1])
        is_masked = any(isinstance(each, If) and each.condition.dtype.lanes > 1 for each in guards)
        for access, writes in accesses_of(stmt):
            index, name = access.indices[0], words.name(access.source)
            if access.source.dtype.lanes > 1 or index.dtype.lanes == 1:
                continue
            if not writes and (access.speculative or not is_masked) and nearby_lanes(index):
                continue
            why = "data picks them" if index.has_loads else "they are not evenly spaced"
            if isinstance(index, Ramp):
                if isinstance(index.stride, IntImm) and -1 <= index.stride.value <= 1:
                    continue
                why = f"they are {amount(words.size(index.stride), 'element')} apart"
            if (key := (site.owner, name, writes)) not in reported:
                reported.add(key)
                yield Loss(
                    "gather",
                    words.stage(site.owner),
                    f"the lanes of {name} are {'stored' if writes else 'loaded'} one by one: {why}",
                    f"vectorize along the last dimension of {name}, or use a transposed copy",
                )


def calls_by_lane(study: Study) -> Iterator[Loss]:
    found = {
        (site.owner, node.name, node.operands[0].dtype.scalar): None
        for site in (() if study.on_gpu else study.final_sites)
        for node in post_order(expressions(site.stmt))
        if isinstance(node, Call) and node.dtype.lanes > 1 and node.operands[0].dtype.is_float
    }
    for owner, name, dtype in found:
        if name != COLUMN and is_in_the_c_library(name, dtype):
            yield Loss(
                "scalar loop",
                study.words.stage(owner),
                f"{name} stays scalar: the C library is called for each lane",
                f"these run on vectors: {', '.join(sorted(FUNCTIONS))} and sqrt",
            )
