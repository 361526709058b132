"""`treadle info`: the targets and devices that work here, and how to get the rest."""

import importlib.metadata
import importlib.util
import itertools
import platform
import shutil
from collections.abc import Callable, Iterator

import treadle
from treadle import cache
from treadle.codegen import nvrtc
from treadle.compat.about import libinfo
from treadle.compat.contrib.clang import find_clang
from treadle.errors import TreadleError
from treadle.runtime.device import Device, require
from treadle.target.cpu import host_processor

# What it is, whether it works, and the details or the way to get it.
Row = tuple[str, bool, str]


def _message(error: TreadleError) -> str:
    return f"{error.message}; {error.hint}" if error.hint else error.message


def _targets() -> Iterator[Row]:
    processor = host_processor()
    yield "llvm", True, f"{processor.name}, with {8 * processor.vector_bytes}-bit vectors"
    yield "c", True, "gives C text, and runs as llvm does"
    try:
        version, known = ".".join(map(str, nvrtc.version())), nvrtc.architectures()
        yield "cuda", True, f"NVRTC {version} compiles for sm_{min(known)} to sm_{max(known)}"
    except TreadleError as error:
        yield "cuda", True, f"for the simulator only: {_message(error)}"
    yield "opencl", True, "gives OpenCL C, which the device compiles"


def _each_device(make: Callable[[int], Device]) -> Iterator[Row]:
    try:
        require(make(0))
    except TreadleError as error:
        yield str(make(0)), False, _message(error).partition(" is not available: ")[2]
    for device in itertools.takewhile(lambda each: each.exist, map(make, itertools.count())):
        yield str(device), True, f"{device.device_name}, version {device.compute_version}"


def _devices() -> Iterator[Row]:
    yield "cpu(0)", True, host_processor().name
    yield from _each_device(treadle.cuda)
    yield from _each_device(treadle.opencl)
    yield "simulator(0)", True, "runs CUDA kernels on the CPU; treadle run --simulate uses it"


def _tools() -> Iterator[Row]:
    linker = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    yield "linker", bool(linker), linker or "to export a .so, install gcc; .o and .tar need none"
    clang = next(iter(find_clang(required=False)), None)
    yield "clang", bool(clang), clang or "to inline C++ through import_llvm, install clang"
    for name, use in ("xgboost", "a model-guided search"), ("distributed", "tuning on a cluster"):
        is_there = importlib.util.find_spec(name) is not None
        yield name, is_there, f"for {use}" + ', run pip install ".[tune]"' * (not is_there)
    try:
        yield "torch", True, importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        yield "torch", False, "for treadle.torch, run pip install torch"
    try:
        status = cache.status()
        problem = status.problem if status.enabled else "to turn it on, unset TREADLE_CACHE"
        yield "cache", problem is None, problem or str(status.folder)
    except TreadleError as error:
        yield "cache", False, _message(error)


def show() -> None:
    print(
        f"treadle {treadle.__version__}, Python {platform.python_version()}, "
        f"LLVM {libinfo()['LLVM_VERSION']}, {platform.system()} {platform.machine()}"
    )
    for title, rows in ("Targets", _targets()), ("Devices", _devices()), ("Tools", _tools()):
        print(f"\n{title}")
        for name, works, details in rows:
            print(f"  {name:<13} {'yes' if works else 'no':<4} {' '.join(details.split())}")
