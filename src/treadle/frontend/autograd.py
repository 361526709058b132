"""Run a `Formula` on PyTorch tensors, as a step that autograd can differentiate to any order."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from treadle.errors import ArgumentError
from treadle.frontend import arrays
from treadle.frontend.formulas import Formula
from treadle.frontend.variants import unit_stride
from treadle.runtime.libraries import call_untraced

Scalars = tuple[Any, ...]


def _layout(tensor: Any) -> int | None:
    strides = tuple(each * tensor.itemsize for each in tensor.stride())
    return unit_stride(
        arrays.ArraySpec(tuple(tensor.shape), strides, np.dtype(f"V{tensor.itemsize}"))
    )


@functools.lru_cache(1024)
def _results(formula: Formula, sizes: Scalars) -> list[tuple[tuple[int, ...], Any]]:
    dtypes = (getattr(torch, str(each.dtype.scalar)) for each in formula.results)
    return list(zip(formula.result_shapes(sizes), dtypes, strict=True))


Run = Callable[[Formula, Scalars, Sequence[Any], Any], list[Any]]


def run(formula: Formula, scalars: Scalars, tensors: Sequence[Any], device: Any) -> list[Any]:
    """Autograd does not see this."""
    layouts = tuple([None if each.is_contiguous() else _layout(each) for each in tensors])
    sizes = tuple([each if type(each) is int else 0 for each in scalars])
    results = [
        torch.empty(shape, dtype=dtype, device=device) for shape, dtype in _results(formula, sizes)
    ]
    formula.kernel(layouts)(*tensors, *scalars, *results)
    return results


class JitFunction(torch.autograd.Function):  # type: ignore[misc]
    """Its name is what a result's `grad_fn` shows."""

    @staticmethod
    def forward(ctx: Any, step: tuple[Formula, Scalars, Any, Run], *tensors: Any) -> Any:
        formula, ctx.scalars, ctx.device, ctx.run = step
        ctx.training = training = formula.training(ctx.needs_input_grad[1:])
        results = ctx.run(training.forward, ctx.scalars, tensors, ctx.device)
        everything = *tensors, *results
        ctx.save_for_backward(*[everything[at] for at in training.kept])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *heads: Any) -> Any:
        return call_untraced(_backward, ctx, heads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ArgumentError(
            f"an argument of {ctx.training.forward.name} has a tangent, but Treadle has no "
            "forward-mode derivatives",
            hint="use .backward(), torch.autograd.grad or te.gradient",
        )


def _backward(ctx: Any, heads: Sequence[Any]) -> tuple[Any, ...]:
    present = tuple([each is not None for each in heads])
    formula, reads, used, targets, passed = ctx.training.backward(present)
    gradients: list[Any] = [None] * len(ctx.needs_input_grad)
    for at, head in passed.items():
        gradients[at + 1] = heads[head]
    if formula is not None:
        kept = ctx.saved_tensors
        for at in used:
            arrays.refuse_transformed(heads[at], "the gradient of a result")
        # A head's layout depends on what follows, and is not worth a kernel of its own.
        given = [
            *(kept[at] for at in reads),
            *(heads[at].resolve_neg().contiguous() for at in used),
        ]
        results = apply(formula, ctx.scalars, given, ctx.device, ctx.run)
        for at, each in zip(targets, results, strict=True):
            gradients[at + 1] = each
    return tuple(gradients)


def apply(
    formula: Formula, scalars: Scalars, tensors: Sequence[Any], device: Any, run: Run = run
) -> Sequence[Any]:
    if torch.is_grad_enabled() and any([each.requires_grad for each in tensors]):  # noqa: C419
        results: Sequence[Any] = JitFunction.apply((formula, scalars, device, run), *tensors)
        return results[: len(formula.results)]
    return run(formula, scalars, tensors, device)
