"""`te.einsum` and the `@` operator."""

import functools
import operator
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.errors import ExpressionError
from treadle.ir.dtypes import FLOAT32, DType, promote
from treadle.ir.expr import ZERO, Expr, IntImm
from treadle.ir.ops import cast
from treadle.tensor.axis import reduce_axis
from treadle.tensor.reduction import sum_reducer
from treadle.tensor.sizes import broadcast_size
from treadle.tensor.whole import WholeTensor, described

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
# A symbolic size counts as this when the order of the products is chosen.
_TYPICAL_SIZE = 256
# A tensor, and the label of each of its dimensions. One that is stretched from 1 has the label "1".
_Term = tuple[WholeTensor, str]


def _labels(subscripts: str, tensors: Sequence[WholeTensor]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with letters in place of `...`."""
    left, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if not all(_TERM.fullmatch(each) for each in (*terms, result)):
        raise ExpressionError(
            f"cannot read the subscripts {subscripts!r}", hint='write them as in "ik,kj->ij"'
        )
    if len(terms) != len(tensors):
        raise ExpressionError(f"{subscripts!r} names {len(terms)} operands, not {len(tensors)}")
    spare, counts = [e for e in string.ascii_letters if e not in subscripts], []
    for term, tensor in zip(terms, tensors, strict=True):
        counts.append(tensor.ndim - len(term.replace("...", "")))
        if counts[-1] < 0 or (counts[-1] and "..." not in term):
            raise ExpressionError(f"the subscripts {term!r} do not fit {described(tensor)}")
    batch = "".join(spare[: max(counts)])
    if not arrow:
        uses = Counter(left.replace(".", "").replace(",", ""))
        result = "..." + "".join(sorted(label for label in uses if uses[label] == 1))
    named = result.replace("...", "")
    if len(set(named)) < len(named) or not set(named) <= set(left):
        raise ExpressionError(
            f"each label of the result in {subscripts!r} must stand there once, and in an operand"
        )
    spelled = [
        e.replace("...", batch[len(batch) - n :]) for e, n in zip(terms, counts, strict=True)
    ]
    return spelled, result.replace("...", batch)


def _sizes(what: str, terms: Sequence[_Term]) -> tuple[dict[str, Expr], list[_Term]]:
    """Each label's size, and the terms with their stretched dimensions marked."""
    sizes, marked = {}, [list(labels) for _, labels in terms]
    for label in dict.fromkeys("".join(labels for _, labels in terms)):
        places = [(n, at) for n, e in enumerate(marked) for at in range(len(e)) if e[at] == label]
        found = broadcast_size([terms[n][0].shape[at] for n, at in places])
        if found is None:
            names = " and ".join(f"dimension {at} of {described(terms[n][0])}" for n, at in places)
            raise ExpressionError(f"{what} needs equal sizes in {names}")
        sizes[label] = found[0]
        for (n, at), is_stretched in zip(places, found[1], strict=True):
            marked[n][at] = "1" if is_stretched else label
    return sizes, [(e[0], "".join(labels)) for e, labels in zip(terms, marked, strict=True)]


def _product(
    name: str, terms: Sequence[_Term], result: str, sizes: dict[str, Expr], dtype: DType
) -> Any:
    """One stage that multiplies the terms, and sums over the labels that `result` lacks."""
    labels = dict.fromkeys("".join(each for _, each in terms).replace("1", ""))
    summed = {e: reduce_axis((0, sizes[e]), e) for e in labels if e not in result}
    # As in PyTorch, a product of 16-bit floats is not rounded before it is added.
    wide = FLOAT32 if dtype.is_float and dtype.bits == 16 and summed else dtype

    def element(*axes: Any) -> Expr:
        index = {"1": ZERO, **summed, **dict(zip(result, axes, strict=True))}
        factors = [cast(tensor(*[index[e] for e in own]), wide) for tensor, own in terms]
        product = functools.reduce(operator.mul, factors)
        return cast(sum_reducer(product, axis=[*summed.values()]) if summed else product, dtype)

    return terms[0][0].declare(name, [sizes[e] for e in result], element, "einsum")


def _order(terms: Sequence[_Term], result: str, sizes: dict[str, Expr]) -> list[Sequence[int]]:
    """Which operands to multiply at each step. Their product goes last in the list."""
    if len(terms) < 3:
        return [range(len(terms))]
    counts = {e: n.value if isinstance(n, IntImm) else _TYPICAL_SIZE for e, n in sizes.items()}
    labels = [own.replace("1", "") for _, own in terms]
    stand_ins = [np.broadcast_to(False, [counts[e] for e in own]) for own in labels]
    present = "".join(e for e in result if e in "".join(labels))
    # Without a limit on memory, NumPy never resorts to one deep loop nest.
    path = np.einsum_path(f"{','.join(labels)}->{present}", *stand_ins, optimize=("greedy", 2**62))
    return list(path[0][1:])


def _contraction(name: str, what: str, given: Sequence[_Term], result: str) -> Any:
    sizes, terms = _sizes(what, given)
    dtype = functools.reduce(promote, [tensor.dtype for tensor, _ in terms])
    *steps, _ = _order(terms, result, sizes)
    for step in steps:
        chosen, terms = (
            [terms[at] for at in step],
            [e for at, e in enumerate(terms) if at not in step],
        )
        needed = result + "".join(labels for _, labels in terms).replace("1", "")
        kept = "".join(dict.fromkeys(e for _, labels in chosen for e in labels if e in needed))
        terms.append((_product(name, chosen, kept, sizes, dtype), kept))
    return _product(name, terms, result, sizes, dtype)


def _require_tensors(what: str, operands: Sequence[object]) -> None:
    for each in operands:
        if not isinstance(each, WholeTensor):
            raise ExpressionError(f"{what} takes tensors, not a {type(each).__name__}")


def einsum(subscripts: str, *operands: Any) -> Any:
    """A sum of products, as `numpy.einsum` writes it. Operands are multiplied two at a time."""
    if not isinstance(subscripts, str) or not operands:
        raise ExpressionError(
            "einsum takes subscripts and then tensors", hint='write te.einsum("ik,kj->ij", a, b)'
        )
    _require_tensors("einsum", operands)
    labels, result = _labels(subscripts, operands)
    terms = list(zip(operands, labels, strict=True))
    return _contraction("T_einsum", f"einsum {subscripts!r}", terms, result)


def matmul(a: Any, b: Any) -> Any:
    """`a @ b`, with NumPy's rules for vectors and for stacks of matrices."""
    _require_tensors("@", (a, b))
    if not (a.ndim and b.ndim):
        raise ExpressionError(f"@ cannot take the scalar {(b if a.ndim else a).name}", hint="use *")
    inner = a.shape[-1], b.shape[-min(b.ndim, 2)]
    if (found := broadcast_size(inner)) is None or found[1][0] != found[1][1]:
        raise ExpressionError(
            f"cannot multiply {described(a)} by {described(b)}: the inner sizes {inner[0]} and "
            f"{inner[1]} differ"
        )
    rows, columns = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    labels, result = _labels(f"...{rows}k,...k{columns}->...{rows}{columns}", (a, b))
    return _contraction("T_matmul", "@", list(zip((a, b), labels, strict=True)), result)
