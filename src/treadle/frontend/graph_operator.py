"""The operator that stands for a formula's kernel in the graphs of torch.compile.

Inductor keeps code on disk by the text of a graph. So a node holds all that the code depends on:
the digest of its formula, and its results' shapes and dtypes.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from treadle.errors import ArgumentError
from treadle.frontend import autograd, kernels, symbolic
from treadle.frontend.formulas import Formula

# A graph holds only a name, so nothing tells when its formula may be dropped.
_formulas: dict[str, Formula] = {}
_names = weakref.WeakKeyDictionary[Formula, str]()


def _name_of(formula: Formula) -> str:
    if formula not in _names:
        program = formula.program((None,) * len(formula.inputs))
        _names[formula] = name = f"{formula.name}-{kernels.identity(program)}"
        _formulas.setdefault(name, formula)
    return _names[formula]


def _formula(name: str) -> Formula:
    if name not in _formulas:
        raise ArgumentError(
            f"this graph calls {name.rpartition('-')[0]}, which was not traced in this process",
            hint="compile or export the model again",
        )
    return _formulas[name]


def _real(
    name: str, tensors: list[Any], ints: list[int], floats: list[float], held: list[Any], *rest: Any
) -> list[Any]:
    formula = _formula(name)
    whole, real = iter(ints), iter(floats or [each.item() for each in held])
    scalars = tuple([next(real if each.dtype.is_float else whole) for each in formula.scalars])
    return autograd.run(formula, scalars, tensors, rest[-1])


def _fake(name: str, *rest: Any) -> list[Any]:
    *_, sizes, device = rest
    remaining = iter(sizes)
    return [
        torch.empty(
            [next(remaining) for _ in range(each.ndim + (each.dtype.lanes > 1))],
            dtype=getattr(torch, str(each.dtype.scalar)),
            device=device,
        )
        for each in _formula(name).results
    ]


_operator = torch.library.custom_op(
    "treadle::jit_formula",
    _real,
    mutates_args=(),
    schema="(str name, Tensor[] tensors, SymInt[] ints, float[] floats, Tensor[] held_floats, "
    "SymInt[] result_sizes, Device device) -> Tensor[]",
)
_operator.register_fake(_fake)


def run(
    formula: Formula, scalars: autograd.Scalars, tensors: Sequence[Any], device: Any
) -> list[Any]:
    """As `autograd.run`, for tensors and numbers that are being traced."""
    values = dict(zip(formula.scalars, scalars, strict=True))
    ints = [value for var, value in values.items() if not var.dtype.is_float]
    floats, held = [value for var, value in values.items() if var.dtype.is_float], []
    if any(isinstance(each, torch.SymFloat) for each in floats):
        # PyTorch compiles for each value of a float, unless it meets only arithmetic on tensors.
        floats, held = [], [torch.ones((), dtype=torch.float64, device="cpu") * e for e in floats]
    sizes = [size for each in formula.results for size in symbolic.shape_of(each, values)]
    return list(_operator(_name_of(formula), list(tensors), ints, floats, held, sizes, device))
