"""Calling a kernel on PyTorch tensors, with a variant for each device that it was built for."""

import os
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from treadle.codegen.signature import Parameter
from treadle.errors import ArgumentError, Source, TreadleError
from treadle.runtime.gpu_module import GpuKernel
from treadle.runtime.kernel import Kernel
from treadle.runtime.module import Module

_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
)


def blame_caller(error: TreadleError) -> None:
    """Point an error at the user's line, past the frames of PyTorch's dispatcher."""
    if error.source.file.startswith(_LIBRARIES):
        for frame, line in traceback.walk_stack(None):
            if not frame.f_code.co_filename.startswith(_LIBRARIES):
                error.source = Source(frame.f_code.co_filename, line)
                return


def dtype_of(parameter: Parameter) -> Any:
    return getattr(torch, str(parameter.dtype.scalar))


class Variants:
    """One kernel for each device, all with the same arguments. Arguments are keyed by position."""

    def __init__(self, first: Kernel) -> None:
        self.name = first.name
        self.parameters: Sequence[Parameter] = first._parameters
        self.inputs = [at for at, each in enumerate(self.parameters) if not each.is_output]
        self.outputs = [at for at, each in enumerate(self.parameters) if each.is_output]
        # The inputs that the kernel writes.
        self.updated: list[int] = []
        self._kernels: dict[str, Kernel] = {}
        if not self.outputs:
            raise ArgumentError(
                f"{self.name} has no output, so an operator would have nothing to return",
                hint="list its result among the arguments of build",
            )

    def add(self, kernel: Kernel) -> None:
        kind = kernel._target_kind if isinstance(kernel, GpuKernel) else "cpu"
        if kind not in ("cpu", "cuda"):
            raise ArgumentError(
                f"{kernel.name} was built for {kind}, where PyTorch has no tensors",
                hint='build it for "llvm" or "cuda"',
            )
        if kind in self._kernels:
            raise ArgumentError(
                f"{self.name} and {kernel.name} have the same arguments, and both are for {kind}",
                hint="give one kernel for each device",
            )
        self._kernels[kind] = kernel

    @property
    def read_first(self) -> list[int]:
        """The outputs whose old values a kernel is known to read."""
        variants = [each._parameters for each in self._kernels.values()]
        return [at for at in self.outputs if any(each[at].is_read_first for each in variants)]

    def update_in_place(self, names: object) -> None:
        """Make inputs of these outputs, and of those that are read first."""
        positions = set(self.read_first)
        for name in names if isinstance(names, list | tuple | set) else [names]:
            found = [at for at in self.outputs if self.parameters[at].name == name]
            if len(found) != 1:
                known = ", ".join(self.parameters[at].name for at in self.outputs)
                raise ArgumentError(
                    f"updates= names {name!r}, but {self.name} has {len(found)} outputs so called",
                    hint=f"its outputs are {known}",
                )
            positions.update(found)
        self.updated = sorted(positions)
        self.inputs = sorted({*self.inputs, *positions})
        self.outputs = [at for at in self.outputs if at not in positions]
        self.parameters = [
            replace(each, is_output=at in self.outputs) for at, each in enumerate(self.parameters)
        ]

    def device_for(self, given: Mapping[int, Any]) -> Any:
        """Where the outputs go. This also refuses tensors of another dtype."""
        tensors = {at: each for at, each in given.items() if self.parameters[at].shape is not None}
        for at, tensor in tensors.items():
            if tensor is None or tensor.layout != torch.strided:
                raise ArgumentError(
                    f"the argument {self.parameters[at].name} of {self.name} must be a dense "
                    f"tensor, not {tensor if tensor is None else tensor.layout}",
                    hint="" if tensor is None else "pass its .to_dense()",
                )
        first = next(iter(tensors), None)
        device = torch.device(next(iter(self._kernels))) if first is None else tensors[first].device
        for at, tensor in tensors.items():
            wanted = self.parameters[at]
            what = f"the argument {wanted.name} of {self.name}"
            if tensor.dtype != dtype_of(wanted):
                raise ArgumentError(
                    f"{what} must have the dtype {dtype_of(wanted)}, not {tensor.dtype}",
                    hint=f"convert it with .to({dtype_of(wanted)}), or declare that dtype",
                )
            if tensor.device != device:
                raise ArgumentError(
                    f"{what} is on {tensor.device}, but the arguments before it are on {device}",
                    hint=f'move it with .to("{device}")',
                )
        if device.type not in (*self._kernels, "meta"):
            raise ArgumentError(
                f"{self.name} was built for {' and '.join(self._kernels)}, but its arguments are "
                f"on {device}",
                hint="move them, or give custom_op a list with a kernel for each device",
            )
        return device

    def new_outputs(self, shapes: Mapping[int, Sequence[Any]], device: Any) -> dict[int, Any]:
        """Those that the kernel may not write in full start as zeros."""
        kernel = self._kernels.get(device.type)
        parameters = self.parameters if kernel is None else kernel._parameters
        return {
            at: (torch.empty if parameters[at].is_overwritten else torch.zeros)(
                shape, dtype=dtype_of(parameters[at]), device=device
            )
            for at, shape in shapes.items()
        }

    def run(self, arguments: Mapping[int, Any], device: Any) -> None:
        given = [arguments[at] for at in range(len(self.parameters))]
        for at, each in enumerate(self.parameters):
            if each.shape is not None:
                tensor = given[at].detach()
                given[at] = tensor if at in self.updated else tensor.contiguous()
        self._kernels[device.type](*given)


def grouped(given: object, role: str) -> list[Variants]:
    """The kernels in a module, a kernel or a list of those, grouped by their arguments."""
    groups: dict[tuple[Parameter, ...], Variants] = {}
    for each in given if isinstance(given, list | tuple) else [given]:
        kernel = each[each.entry_name] if isinstance(each, Module) else each
        if not isinstance(kernel, Kernel):
            raise ArgumentError(
                f"the {role} of an operator must be a built module or one of its functions, "
                f"not {type(each).__name__}",
                hint="pass what treadle.build or load_module returns",
            )
        # What the symbolic sizes are called does not matter.
        key = tuple(replace(parameter, shape=None) for parameter in kernel._parameters)
        groups.setdefault(key, Variants(kernel)).add(kernel)
    return list(groups.values())
