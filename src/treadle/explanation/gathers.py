"""Vector accesses on a CPU whose lanes are not side by side."""

from collections.abc import Iterator

from treadle.codegen.llvm.memory import WIDEST_SHUFFLED_STRIDE
from treadle.explanation.reports import Loss
from treadle.explanation.study import Study
from treadle.ir.expr import IntImm, Load, Ramp
from treadle.ir.stmt import Store
from treadle.ir.walk import expressions, loaded_values


def gathers(study: Study) -> Iterator[Loss]:
    words, told = study.words, set()
    for site in () if study.on_gpu else study.final_sites:
        stmt = site.stmt
        accesses = [(load, False) for load in loaded_values(expressions(stmt))]
        accesses += [(Load(stmt.buffer, stmt.indices), True)] if isinstance(stmt, Store) else []
        for access, writes in accesses:
            index, name = access.indices[0], words.name(access.source)
            if access.source.dtype.lanes > 1 or index.dtype.lanes == 1:
                continue
            why = "data picks them" if index.has_loads else "they are not evenly spaced"
            if isinstance(index, Ramp):
                widest = 1 if writes else WIDEST_SHUFFLED_STRIDE
                if isinstance(index.stride, IntImm) and -1 <= index.stride.value <= widest:
                    continue
                why = f"they are {words.text(index.stride)} elements apart"
            if (key := (site.owner, name, writes)) not in told:
                told.add(key)
                yield Loss(
                    "gather",
                    words.stage(site.owner),
                    f"the lanes of {name} are {'stored' if writes else 'loaded'} one by one: {why}",
                    f"vectorize along the last dimension of {name}, or use a transposed copy",
                )
