"""Check that a product of sizes does not overflow the int32 that it is used as."""

from treadle.arith.indexing import PLAIN_FACTOR, is_narrowed
from treadle.arith.linear import Linear, factors
from treadle.ir.dtypes import INT32
from treadle.ir.expr import Binary, Expr, Op, index_constant
from treadle.ir.stmt import Check, Complaint, Function
from treadle.ir.walk import all_expressions, outer_variables, post_order


def count_checks(function: Function) -> list[Check]:
    """Checks for the start of a call. `function` comes straight from lowering."""
    sizes = {var for var in outer_variables(function.body) if var.is_size}
    counts = [e.operands[0] for e in post_order(all_expressions(function.body)) if is_narrowed(e)]
    return [_check(each) for each in counts if each.variables <= sizes and _is_product(each)]


def _is_product(count: Expr) -> bool:
    """With a large factor it is a hash, which is meant to wrap."""
    terms = Linear.of(count).terms
    is_modest = all(abs(scale) <= PLAIN_FACTOR for scale in terms.values())
    return is_modest and not count.has_loads and any(len(factors(atom)) > 1 for atom in terms)


def _check(count: Expr) -> Check:
    least, greatest = map(index_constant, INT32.limits)
    fits = Binary(Op.AND, Binary(Op.GE, count, least), Binary(Op.LE, count, greatest))
    complaint = Complaint(
        (f"{count} is used as an int32, but it is ", ", which does not fit"),
        min(count.variables, key=lambda var: var.serial).source,
        f'convert it before it is stored or meets data, as in ({count}).astype("int64")',
        is_about_sizes=True,
    )
    return Check(fits, complaint, (count,))
