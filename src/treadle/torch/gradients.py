"""Matching the arguments of backward kernels, by name, to those of the forward kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.codegen.signature import Parameter
from treadle.errors import ArgumentError
from treadle.torch.kernels import Variants

GRADIENT = "grad_"


@dataclass(frozen=True)
class ArgumentMap:
    """Each dictionary maps positions in a backward kernel to positions in the forward one."""

    kernel: Variants
    # The forward arguments that it reads, inputs and outputs alike.
    values: dict[int, int]
    # The outputs whose gradients it reads.
    incoming: dict[int, int]
    # The inputs whose gradients it writes.
    outgoing: dict[int, int]


def _describe(parameter: Parameter) -> str:
    if parameter.shape is None:
        return f"a {parameter.dtype} scalar"
    return f"a {parameter.dtype.scalar} tensor of the shape {parameter.shape}"


def _is_alike(first: Parameter, second: Parameter) -> bool:
    """Symbolic sizes are left to the kernel, which checks them at each call."""
    pairs = zip(first.sizes, second.sizes, strict=False)
    return (
        (first.dtype.scalar, first.rank) == (second.dtype.scalar, second.rank)
        and (first.shape is None) == (second.shape is None)
        and all(one == other for one, other in pairs if one.isdigit() and other.isdigit())
    )


def _allowed_names(forward: Variants, is_output: bool) -> list[tuple[str, int, bool]]:
    """Each name that a backward argument may have: (name, forward position, is a gradient)."""
    named = list(enumerate(forward.parameters))
    gradients = [
        (GRADIENT + each.name, at, True)
        for at, each in named
        if each.shape is not None and each.dtype.is_float and each.is_output != is_output
    ]
    return gradients if is_output else [(each.name, at, False) for at, each in named] + gradients


def _match(forward: Variants, backward: Variants) -> ArgumentMap:
    for at in backward.read_first:
        name = backward.parameters[at].name
        raise ArgumentError(
            f"the backward kernel {backward.name} reads its output {name} before it writes it, "
            "but a gradient is a new tensor",
            hint=f"clear {name} in the kernel",
        )
    mapping = ArgumentMap(backward, {}, {}, {})
    for position, parameter in enumerate(backward.parameters):
        what = f"the {'output' if parameter.is_output else 'input'} {parameter.name}"
        what += f" of the backward kernel {backward.name}"
        allowed = _allowed_names(forward, parameter.is_output)
        found = [each for each in allowed if each[0] == parameter.name]
        if len(found) > 1:
            raise ArgumentError(
                f"{what} could stand for any of {len(found)} arguments of {forward.name}",
                hint="give each tensor and variable a name= of its own",
            )
        if not found:
            choices = ", ".join(name for name, _, _ in allowed)
            unread = "" if parameter.is_output else f", or also list it for {forward.name}"
            raise ArgumentError(
                f"{what} stands for nothing in {forward.name}",
                hint=f"name it one of {choices}{unread}"
                if choices
                else "only an input tensor of floats has a gradient",
            )
        ((_, at, is_gradient),) = found
        if not _is_alike(parameter, original := forward.parameters[at]):
            raise ArgumentError(
                f"{what} is {_describe(parameter)}, but {original.name} in {forward.name} is "
                f"{_describe(original)}"
            )
        reads = mapping.incoming if is_gradient else mapping.values
        (mapping.outgoing if parameter.is_output else reads)[position] = at
    return mapping


def match_arguments(forward: Variants, backward: Sequence[Variants]) -> list[ArgumentMap]:
    mappings = [_match(forward, each) for each in backward]
    written = [at for each in mappings for at in each.outgoing.values()]
    for at in written:
        if written.count(at) > 1:
            raise ArgumentError(
                f"{GRADIENT}{forward.parameters[at].name} is written more than once",
                hint="keep one kernel for it, with the same arguments on each device",
            )
    return mappings
