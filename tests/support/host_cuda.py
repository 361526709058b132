"""Running CUDA text as host C++, under AddressSanitizer and UBSan.

    compile_together(*modules)           # optional: one run of g++ for all of them
    run_on_host(module, a, b, out, 3)    # NumPy arrays, which are written in place, and scalars

A fault raises DeviceError with the sanitizer's report. Without g++ the test is skipped.
"""

import contextlib
import functools
import itertools
import os
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import treadle
from treadle.errors import DeviceError
from treadle.runtime import device
from treadle.runtime.backend import Backend, Memory, Properties

_FLAGS = [
    *("-std=c++17", "-g1", "-w", "-fno-strict-aliasing"),
    *("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"),
    f"-I{Path(__file__).parent}",
]
_SANITIZER = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
_KERNEL = re.compile(r"__launch_bounds__\((\d+)(?:, 1)?\) (\w+)\(([^)]*)\)")
_numbers = itertools.count(1)
# For each source, its program, and the number and the launch bound of each of its kernels.
_programs = {}


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="host-cuda-")


def _build(text):
    program = Path(_folder().name, f"kernels{next(_numbers)}")
    program.with_suffix(".cpp").write_text(text)
    command = ["g++", *_FLAGS, program.with_suffix(".cpp"), "-o", program]
    return program, subprocess.run(command, capture_output=True, text=True, check=False)


def _as_host_code(source):
    source = re.sub(r'#include <(cuda_\w+|mma)\.h>|extern "C" ', "", source)
    dynamic = r"extern __shared__ .* (\w+)\[\];"
    return re.sub(dynamic, r"unsigned char* const \1 = ::host::dynamic_shared;", source)


def _source(module):
    return module if isinstance(module, str) else module.imported_modules[0].get_source()


def compile_together(*modules):
    """Compile CUDA modules, or sources, ahead of their runs."""
    sources = [each for each in dict.fromkeys(map(_source, modules)) if each not in _programs]
    if not sources:
        return
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    parts, calls, tables = ['#include "host_cuda.h"'], [], []
    for number, source in enumerate(sources):
        parts.append(f"namespace module{number} {{\n{_as_host_code(source)}}}")
        tables.append({})
        for bound, symbol, parameters in _KERNEL.findall(source):
            tables[-1][symbol] = len(calls), int(bound)
            count = parameters.count(",") + bool(parameters)
            arguments = ", ".join(f"given[{at}]" for at in range(count))
            calls.append(f"[](host::Argument* given) {{ module{number}::{symbol}({arguments}); }},")
    parts += ["void (*const kernels[])(host::Argument*) = {", *calls, "nullptr};"]
    parts.append("int main() { return host::serve(kernels); }\n")
    program, result = _build("\n".join(parts))
    if result.returncode and _build("int main() {}")[1].returncode:
        pytest.skip("needs the sanitizers of g++")
    assert result.returncode == 0, result.stderr[:4000]
    _programs.update({s: (program, table) for s, table in zip(sources, tables, strict=True)})


class _Memory(Memory):
    def __init__(self, size):
        self.size, self.address = size, 16 * next(_numbers)
        self.data = np.full(size, 0xA5, np.uint8)

    def upload(self, data):
        self.data[:] = data

    def download(self, into):
        into[:] = self.data

    def copy_from(self, other):
        self.data[:] = other.data


def _launch(program, number, bound, shape, buffers, scalars):
    """One process for each launch, in which every buffer has an allocation of its own."""
    if np.prod(shape.block) > bound:
        raise DeviceError(f"a block of {shape.block} is beyond __launch_bounds__({bound})")
    arguments = [each.data.tobytes() for each in buffers] + [each.tobytes() for each in scalars]
    head = number, *shape.grid, *shape.block, shape.dynamic_shared_bytes, len(arguments)
    sized = (struct.pack("q", len(each)) + each for each in arguments)
    result = subprocess.run(
        [program],
        input=struct.pack("9q", *head) + b"".join(sized),
        capture_output=True,
        env=os.environ | _SANITIZER,
        check=False,
    )
    if result.returncode:
        raise DeviceError(result.stderr.decode(errors="replace")[:4000])
    start = 0
    for each in buffers:
        each.upload(np.frombuffer(result.stdout[start : start + each.size], np.uint8))
        start += each.size


class HostCuda(Backend):
    target_kind = "cuda"
    properties = Properties("host C++", 1024, (1024, 1024, 64), 227 << 10, 32, "9.0")

    def allocate(self, size):
        return _Memory(size)

    def load(self, code):
        compile_together(code.source)
        program, table = _programs[code.source]
        return [functools.partial(_launch, program, *table[symbol]) for symbol in code.symbols]

    def sync(self):
        """A launch has finished when it returns."""


HOST = HostCuda()


@contextlib.contextmanager
def host_device():
    """A device for `treadle.nd`. It takes the simulator's place while the block lasts."""
    with mock.patch.dict(device._OPENERS, {device.SIMULATOR: lambda _: HOST}):
        yield treadle.simulator()


def run_on_host(function, *arguments):
    """Call a CUDA module, or one of its functions, as a CPU kernel is called."""
    with host_device() as host:
        moved = [treadle.nd.array(a, host) if isinstance(a, np.ndarray) else a for a in arguments]
        function(*moved)
        for given, array in zip(arguments, moved, strict=True):
            if isinstance(given, np.ndarray) and given.flags.writeable:
                given[...] = array.numpy()
