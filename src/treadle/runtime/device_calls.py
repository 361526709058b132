"""Checks at build time that the device's compiler knows the functions that kernels call."""

import re

from treadle.codegen.c.calls import foreign_calls
from treadle.codegen.device_code import DeviceCode
from treadle.codegen.nvrtc import compile_cuda
from treadle.errors import DeviceError, TargetError
from treadle.runtime.device import backend_of, default_arch, opencl

_MOST_LINES_QUOTED = 4


def _compile(code: DeviceCode) -> None:
    if code.target.kind.name == "cuda":
        compile_cuda(code.source, code.target.attrs.get("arch") or default_arch())
    elif opencl().exist:
        backend_of(opencl()).load(code)


def check_device_calls(code: DeviceCode) -> None:
    """Building needs no compiler, so without one nothing is checked."""
    found = foreign_calls(code.kernels)
    if not found:
        return
    try:
        _compile(code)
    except TargetError:
        return
    except DeviceError as error:
        # What comes before the first error is about the build as a whole.
        log = error.message.partition("\n")[2]
        start = re.search(r"(?im)^.*\b(error|cannot find)\b", log)
        log = log[start.start() :] if start else log
        names = {call.name for call in found}
        # PoCL puts a prefix on its built-in functions.
        words = (word.removeprefix("_cl_") for word in re.findall(r"\w+", log))
        name = next((word for word in words if word in names), None)
        if name is None:
            raise
        first, *others = dict.fromkeys(call.source for call in found if call.name == name)
        elsewhere = f" (here or at {', '.join(map(str, others))})" if others else ""
        raise DeviceError(
            f"the compiler for {code.target.kind.name} has no device function {name} that takes "
            f"these arguments{elsewhere}:\n" + "\n".join(log.splitlines()[:_MOST_LINES_QUOTED]),
            source=first,
            hint="a kernel can call only the device's built-in functions: check the name, and the "
            "number and the dtypes of the arguments",
        ) from None
