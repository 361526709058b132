"""Products of vectors and matrices."""

import string
from typing import Any

from treadle import te
from treadle.errors import ExpressionError
from treadle.ir.dtypes import DType
from treadle.ir.ops import cast
from treadle.oplib.checks import check_shape, check_tensor, integer, is_several, listed, require
from treadle.oplib.shapes import flatten
from treadle.oplib.stages import common_dtype, stage, with_bias, working
from treadle.tensor.operation import Tensor
from treadle.tensor.sizes import broadcast_size, is_same_size
from treadle.tensor.whole import described, dimensions


def matmul(a: Tensor, b: Tensor) -> Any:
    """`a @ b`, with NumPy's rules for vectors and for stacks of matrices."""
    check_tensor(a, "a of matmul", 1)
    check_tensor(b, "b of matmul", 1)
    return a @ b


def contraction(name: str, subscripts: str, a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    """One stage that multiplies in `dtype` and sums over k, as in "bik,bjk->bij".

    Another label that both operands have may be stretched from 1.
    """
    operands, result = subscripts.split("->")
    terms = list(zip((a, b), operands.split(","), strict=True))
    sizes, stretched = {}, set()
    for label in f"{result}k":
        holders = [(n, own.index(label)) for n, (_, own) in enumerate(terms) if label in own]
        given = [terms[n][0].shape[at] for n, at in holders]
        found = broadcast_size(given)
        if found is None or (label == "k" and not is_same_size(*given)):
            raise ExpressionError(
                f"{name} cannot multiply {described(a)} by {described(b)}: the sizes {given[0]} "
                f"and {given[1]} differ"
            )
        sizes[label] = found[0]
        if label != "k" and len(holders) > 1:
            stretched |= {(n, label) for (n, _), one in zip(holders, found[1], strict=True) if one}
    k = te.reduce_axis((0, sizes["k"]), "k")

    def element(*axes: Any) -> Any:
        index = {"k": k, **dict(zip(result, axes, strict=True))}
        left, right = (
            cast(tensor(*[0 if (n, e) in stretched else index[e] for e in own]), dtype)
            for n, (tensor, own) in enumerate(terms)
        )
        return te.sum(left * right, axis=k)

    return stage(name, [sizes[e] for e in result], element, name, result)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    check_tensor(input, "input of linear", 1)
    check_tensor(weight, "weight of linear", 1, 2)
    check_shape(bias, "bias of linear", weight.shape[:-1])
    rows = f"{string.ascii_uppercase[: max(input.ndim - 2, 0)]}i"[: input.ndim - 1]
    columns, dtype = "j" * (weight.ndim - 1), common_dtype(input, weight, bias)
    subscripts = f"{rows}k,{columns}k->{rows}{columns}"
    total = contraction("linear", subscripts, input, weight, working(dtype))
    return with_bias("linear", total, bias, -1, dtype)


def outer(a: Tensor, b: Tensor) -> Tensor:
    """Each element of `a` times each of `b`. Both are flattened first."""
    check_tensor(a, "a of outer")
    check_tensor(b, "b of outer")
    left, right = (each if each.ndim == 1 else flatten(each) for each in (a, b))
    return stage(
        "outer", left.shape + right.shape, lambda i, j: left(i) * right(j), "broadcast", "ij"
    )


def tensordot(a: Tensor, b: Tensor, axes: Any = 2) -> Any:
    """Sum over the last `axes` dimensions of `a` and the first of `b`, or two lists of them."""
    check_tensor(a, "a of tensordot")
    check_tensor(b, "b of tensordot")
    if not is_several(axes):
        number = integer(axes, "axes of tensordot", 0)
        axes = range(-number, 0), range(number)
    require(len(axes) == 2, f"axes of tensordot must be an integer or a pair, not {axes!r}")
    left, right = (
        dimensions(e, listed(own), "tensordot") for e, own in zip((a, b), axes, strict=True)
    )
    sizes = [a.shape[at] for at in left], [b.shape[at] for at in right]
    require(
        len(left) == len(right) and all(map(is_same_size, *sizes)),
        f"axes of tensordot pairs {left} of {described(a)} with {right} of {described(b)}, "
        "whose sizes differ",
    )
    first, second = string.ascii_lowercase[: a.ndim], list(string.ascii_uppercase[: b.ndim])
    for i, j in zip(left, right, strict=True):
        second[j] = first[i]
    result = [e for e in (*first, *second) if (e in first) != (e in second)]
    return te.einsum(f"{first},{''.join(second)}->{''.join(result)}", a, b)


def dot(a: Tensor, b: Tensor) -> Any:
    """As `numpy.dot`: sum over the last dimension of `a`, and the last but one of `b`."""
    check_tensor(a, "a of dot")
    check_tensor(b, "b of dot")
    return tensordot(a, b, (-1, -min(b.ndim, 2)) if a.ndim and b.ndim else 0)
