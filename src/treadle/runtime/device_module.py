"""The device's half of a GPU module, for people to read and to save."""

from __future__ import annotations

import functools

from treadle.codegen import nvrtc
from treadle.codegen.device_code import DeviceCode
from treadle.errors import ArgumentError
from treadle.runtime import files
from treadle.runtime.device import default_arch


class DeviceModule:
    """What `imported_modules[0]` is."""

    def __init__(self, code: DeviceCode) -> None:
        self._code = code
        self.type_key = code.target.kind.name
        self._is_cuda = self.type_key == "cuda"

    @functools.cached_property
    def _binary(self) -> nvrtc.CudaBinary:
        arch = self._code.target.attrs.get("arch") or default_arch()
        return nvrtc.compile_cuda(self._code.source, arch)

    def get_source(self, fmt: str = "") -> str:
        """CUDA C++ ("cu", the default) or what NVRTC makes of it ("ptx"), or OpenCL C ("cl")."""
        if fmt not in (("", "cu", "ptx") if self._is_cuda else ("", "cl")):
            raise ArgumentError(
                f"a module for {self.type_key} has no source format {fmt!r}",
                hint='use "cu" or "ptx"' if self._is_cuda else 'use "cl"',
            )
        return self._binary.ptx if fmt == "ptx" else self._code.source

    def save(self, file_name: files.Path, fmt: str = "") -> None:
        """Write "cu", "ptx" or "cubin" for CUDA, or "cl". Without `fmt` the suffix chooses."""
        formats = ("cu", "ptx", "cubin") if self._is_cuda else ("cl",)
        hint = "use .cu, .ptx or .cubin" if self._is_cuda else "use .cl"
        fmt = files.chosen_format(file_name, fmt, formats, hint)
        files.write(file_name, self._binary.cubin if fmt == "cubin" else self.get_source(fmt))

    def __repr__(self) -> str:
        return f"<treadle {self.type_key} code with {', '.join(self._code.symbols)}>"
