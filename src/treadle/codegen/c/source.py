"""Joins the kernels of a module into one source file."""

from collections.abc import Sequence

from treadle.codegen.c.calls import foreign_calls
from treadle.codegen.c.casts import Casts
from treadle.codegen.c.cuda import Cuda
from treadle.codegen.c.dialect import Dialect
from treadle.codegen.c.kernels import KernelPrinter
from treadle.codegen.c.names import LIKE_A_MACRO, kernel_symbols, resolve
from treadle.codegen.c.opencl import OpenCl
from treadle.codegen.device_code import DeviceCode
from treadle.ir.kernel import DeviceKernel
from treadle.ir.walk import deep_recursion
from treadle.target import Target

_DIALECTS: dict[str, Dialect] = {"cuda": Cuda(), "opencl": OpenCl()}


def device_code(
    kernels: Sequence[DeviceKernel], target: Target, printer: type[KernelPrinter] = KernelPrinter
) -> DeviceCode:
    """CUDA C++ or OpenCL C, with only the headers and helper functions that the kernels use."""
    dialect = _DIALECTS[target.kind.name]
    callees = {call.name for call in foreign_calls(kernels)}
    casts = Casts(dialect, callees)
    symbols = kernel_symbols((each.name for each in kernels), dialect.keywords | callees)
    with deep_recursion():
        printed = [printer(*each, casts) for each in zip(kernels, symbols, strict=True)]
    source = joined(casts, [each.text for each in printed], symbols)
    return DeviceCode(target, tuple(kernels), source, tuple(symbols))


def joined(
    casts: Casts, texts: Sequence[str], symbols: Sequence[str], built_ins: Sequence[str] = ()
) -> str:
    """A whole file: the preamble and helpers, and then the functions named `symbols`."""
    dialect = casts.dialect
    functions, names = resolve("\n\n".join(texts), dialect.keywords)
    undefined = [f"#undef {x}" for x in sorted({*names, *symbols}) if LIKE_A_MACRO.match(x)]
    if undefined:
        undefined.insert(0, "// The program's own names, in case a header has taken one.")
    sections = [
        "\n".join(dialect.preamble(casts.dtypes_used, casts.features)),
        *built_ins,
        *casts.helpers.definitions.values(),
        "\n".join(undefined),
        functions,
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
