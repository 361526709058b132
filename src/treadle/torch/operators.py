"""Registering kernels with `torch.library`.

A backward kernel is an operator too, so that `torch.compile` can trace the backward pass.
"""

import collections
import functools
import hashlib
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from treadle.codegen.signature import Parameter
from treadle.errors import ArgumentError, TreadleError
from treadle.torch.gradients import GRADIENT, ArgumentMap, match_arguments
from treadle.torch.kernels import Variants, blame_caller, grouped
from treadle.torch.shapes import Shapes

_IDENTIFIER = "[A-Za-z_][A-Za-z0-9_]*"
# Gives the shapes of the outputs from the inputs, any further arguments, and whether it is traced.
ShapeRule = Callable[[Mapping[int, Any], Sequence[Any], bool], Mapping[int, Sequence[Any]]]

_times_used = collections.Counter[str]()


def _schema_type(parameter: Parameter) -> str:
    if parameter.shape is not None:
        return "Tensor"
    return (
        "float" if parameter.dtype.is_float else "bool" if parameter.dtype == "bool" else "SymInt"
    )


def _schema(kernel: Variants, shape_count: int) -> tuple[str, list[str]]:
    """With the names that it gives to the updated arguments."""
    inputs = [kernel.parameters[at] for at in kernel.inputs]
    types = [*map(_schema_type, inputs), *["SymInt[]"] * shape_count]
    names = [each.name for each in inputs] + [f"shape{at}" for at in range(shape_count)]
    if len(set(names)) < len(names) or not all(map(_is_plain_name, names)):
        names = [f"argument{at}" for at in range(len(names))]
    places = [kernel.inputs.index(at) for at in kernel.updated]
    for at in places:
        types[at] = f"Tensor(a{at}!)"
    arguments = ", ".join(f"{kind} {name}" for kind, name in zip(types, names, strict=True))
    results = ", ".join(["Tensor"] * len(kernel.outputs))
    returned = results if len(kernel.outputs) == 1 else f"({results})"
    return f"({arguments}) -> {returned}", [names[at] for at in places]


def _is_plain_name(name: str) -> bool:
    if not re.fullmatch(_IDENTIFIER, name) or keyword.iskeyword(name):
        return False
    try:
        torch._C.parse_schema(f"f(Tensor {name}) -> Tensor")  # It has keywords of its own.
    except RuntimeError:
        return False
    return True


def _register(name: str, kernel: Variants, shapes: ShapeRule, shape_count: int = 0) -> Any:
    def implementation(is_traced: bool) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            given = dict(zip(kernel.inputs, args, strict=False))
            further = args[len(kernel.inputs) :]
            try:
                device = kernel.device_for(given)
                outputs = kernel.new_outputs(shapes(given, further, is_traced), device)
                if not is_traced:
                    kernel.run(given | outputs, device)
            except TreadleError as error:
                blame_caller(error)
                raise
            results = tuple(outputs.values())
            return results[0] if len(results) == 1 else results or None

        return call

    schema, updated = _schema(kernel, shape_count)
    operator = torch.library.custom_op(
        name, implementation(False), mutates_args=updated, schema=schema
    )
    operator.register_fake(implementation(True))
    _refuse_lost_derivatives(name, kernel, operator)
    # A copy of a model must share it, since the dispatcher knows it by its name.
    operator.__deepcopy__ = lambda memo: operator
    return operator


def _refuse_lost_derivatives(name: str, kernel: Variants, operator: Any) -> None:
    """In forward mode, or through an update, PyTorch would silently take them to be zero."""
    if not hasattr(torch.library, "get_kernel"):
        return

    def guarded(usual: Any, keys: Any, *args: Any) -> Any:
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        if kernel.updated and torch.is_grad_enabled() and any(e.requires_grad for e in tensors):
            error = ArgumentError(
                f"an argument of {kernel.name} requires grad, but autograd cannot follow its "
                f"update of {kernel.parameters[kernel.updated[0]].name}",
                hint="call it under torch.no_grad(), or pass that tensor's .detach()",
            )
            blame_caller(error)
            raise error
        if any(forward_ad.unpack_dual(each).tangent is not None for each in tensors):
            error = ArgumentError(
                f"{kernel.name} has no forward-mode derivative",
                hint="use .backward() or torch.autograd.grad",
            )
            blame_caller(error)
            raise error
        return usual.call_boxed(keys, *args)

    for key in ("AutogradCPU", "AutogradCUDA"):
        usual = torch.library.get_kernel(name, key)
        # The operator's own library is dropped with it, when another operator takes the name.
        operator._lib.impl(name, functools.partial(guarded, usual), key, with_keyset=True)


def _listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple) else (results,)


class _Derivative:
    """The autograd formula. Arguments are keyed by their position in the forward kernel."""

    def __init__(self, name: str, forward: Variants, mappings: Sequence[ArgumentMap]) -> None:
        self._forward = forward
        self._steps = [
            (each, self._operator(f"{name}_backward{number}", each.kernel))
            for number, each in enumerate(mappings)
        ]

    @staticmethod
    def _operator(name: str, kernel: Variants) -> Any:
        """It is told its outputs' shapes, which are those of the forward inputs."""

        def shapes(given: object, told: Sequence[Any], is_traced: bool) -> dict[int, Any]:
            return dict(zip(kernel.outputs, told, strict=True))

        return _register(name, kernel, shapes, len(kernel.outputs))

    def _needed(self, ctx: Any) -> list[tuple[ArgumentMap, Any]]:
        return [
            step for step in self._steps if not ctx.wanted.isdisjoint(step[0].outgoing.values())
        ]

    def remember(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        forward = self._forward
        values = dict(zip(forward.inputs, inputs, strict=True))
        ctx.wanted = {at for at, each in values.items() if getattr(each, "requires_grad", False)}
        values.update(zip(forward.outputs, _listed(output), strict=True))
        tensors = {at for at, each in enumerate(forward.parameters) if each.shape is not None}
        read = {at for mapping, _ in self._needed(ctx) for at in mapping.values.values()}
        ctx.saved_positions = sorted(read & tensors)
        ctx.save_for_backward(*[values[at] for at in ctx.saved_positions])
        ctx.scalars = {at: values[at] for at in read - tensors}
        ctx.shapes = {at: values[at].shape for at in tensors}

    def gradients(self, ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        forward, steps = self._forward, self._needed(ctx)
        if missing := ctx.wanted.difference(*(mapping.outgoing.values() for mapping, _ in steps)):
            name = forward.parameters[min(missing)].name
            error = ArgumentError(
                f"the argument {name} of {forward.name} requires grad, but no backward kernel "
                f"writes {GRADIENT}{name}",
                hint="give custom_op one as backward=, or pass that tensor's .detach()",
            )
            blame_caller(error)
            raise error
        values = ctx.scalars | dict(zip(ctx.saved_positions, ctx.saved_tensors, strict=True))
        received, found = dict(zip(forward.outputs, incoming, strict=True)), dict[int, Any]()
        for mapping, operator in steps:
            arguments = [
                values[mapping.values[at]]
                if at in mapping.values
                else received[mapping.incoming[at]]
                for at in mapping.kernel.inputs
            ]
            results = operator(*arguments, *[ctx.shapes[at] for at in mapping.outgoing.values()])
            found.update(zip(mapping.outgoing.values(), _listed(results), strict=True))
        return tuple(found[at] if at in ctx.wanted else None for at in forward.inputs)


def _default_name(forward: Variants, backward: Sequence[Variants]) -> str:
    """torch.compile keeps graphs on disk by their operators' names, so this hashes the shapes."""
    signatures = repr([each.parameters for each in (forward, *backward)])
    digest = hashlib.sha256(signatures.encode()).hexdigest()[:12]
    name = f"treadle::op_{re.sub('[^A-Za-z0-9]', '_', forward.name)}_{digest}"
    _times_used[name] += 1
    return f"{name}_{_times_used[name]}"


def define(kernel: object, backward: object, name: str | None, updates: object) -> Any:
    groups = grouped(kernel, "kernel")
    if len(groups) != 1:
        raise ArgumentError(
            "the kernels of an operator must have the same arguments"
            if groups
            else "custom_op was given no kernel",
            hint="give one kernel, or build the same arguments for the CPU and for CUDA",
        )
    (forward,) = groups
    forward.update_in_place(updates)
    if forward.updated and backward is not None:
        updated = forward.parameters[forward.updated[0]].name
        raise ArgumentError(
            f"{forward.name} updates {updated} in place, so it can have no backward kernel",
            hint=f"clear {updated} in the kernel, or copy it from an input",
        )
    shapes = Shapes(forward.name, forward.parameters)
    mappings = match_arguments(
        forward, [] if backward is None else grouped(backward, "backward kernel")
    )
    if name is None:
        name = _default_name(forward, [each.kernel for each in mappings])
    parts = name.split("::") if isinstance(name, str) else []
    if len(parts) not in (1, 2) or not all(map(_is_plain_name, parts)):
        raise ArgumentError(
            f"an operator cannot be called {name!r}", hint='use a name such as "mylib::spmm"'
        )
    name = "::".join(["treadle", *parts][-2:])
    try:
        operator = _register(
            name, forward, lambda given, _, traced: shapes.of_outputs(given, traced)
        )
    except (RuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ArgumentError(
            f"PyTorch cannot define the operator {name}: {reason}", hint="choose another name="
        ) from error
    if not forward.updated:
        derivative = _Derivative(name, forward, mappings)
        operator.register_autograd(derivative.gradients, setup_context=derivative.remember)
    return operator
